"""One row, run through the core once for each prefix of its config."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._explain.prefixes import Prefix, prefixes
from pydecode._inputs.arrays import Array
from pydecode._rows import core
from pydecode._rows.settings import PLAIN, compiled
from pydecode.config import SamplingConfig
from pydecode.errors import LogitsError


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """The distribution after one edit or stage. docs/explain.md describes the fields."""

    name: str
    settings: Mapping[str, Any]
    kept: int
    mass: float
    model_mass: float
    entropy: float
    probs: Array = dataclasses.field(repr=False)
    survivors: Array = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A row's stages, the model's own first, and the token that it draws."""

    config: SamplingConfig
    stages: tuple[Stage, ...]
    token: int
    scores: Array  # the model's logits: they rank the tokens whose probability rounds to 0

    def removed_by(self, token: int) -> str | None:
        """Name the stage that took a token out for good: a forced token returns from a ban."""
        alive = [place for place, stage in enumerate(self.stages) if stage.survivors[token]]
        place = alive[-1] + 1 if alive else 0
        return self.stages[place].name if place < len(self.stages) else None


def trace(rows: _core.Rows, logits: Array, mask: Array | None, index: int) -> Trace:
    """Trace the only row of `rows`, which is used up. Errors call it row `index`."""
    [config] = rows.each_config()
    steps = list(prefixes(config))
    _configure(rows, steps[-1].config if steps else PLAIN)
    token = int(core.draw(rows, logits, mask, False, names=[index]))

    _configure(rows, PLAIN)
    # NaN is allowed under the mask. The model alone then has no distribution.
    probs, scores = _write(rows, logits, None) or _write(rows, logits, mask) or _empty(logits)
    stages = [_stage(Prefix("model", {}, PLAIN), probs, scores, probs, probs)]
    for step in [Prefix("mask", {}, PLAIN)] * (mask is not None) + steps:
        _configure(rows, step.config)
        written = _write(rows, logits, mask) or _empty(logits)
        stages.append(_stage(step, *written, stages[-1].probs, probs))
    return Trace(config, tuple(stages), token, scores)


def _configure(rows: _core.Rows, config: SamplingConfig) -> None:
    # Past the cache, which would keep the answers of users' functions alive.
    rows.configure([compiled.__wrapped__(config)])


def _write(rows: _core.Rows, logits: Array, mask: Array | None) -> tuple[Array, Array] | None:
    """Return probabilities and processed logits, or None if this prefix leaves no token."""
    try:
        return core.write(rows, logits, mask, True), core.write(rows, logits, mask, False)
    except LogitsError:
        return None


def _empty(logits: Array) -> tuple[Array, Array]:
    return np.zeros(logits.shape, np.float32), np.full(logits.shape, -np.inf, np.float32)


def _stage(step: Prefix, probs: Array, scores: Array, previous: Array, model: Array) -> Stage:
    survivors = scores > -np.inf
    likely = probs[probs > 0].astype(np.float64)
    return Stage(
        name=step.name,
        settings=step.settings,
        kept=int(survivors.sum()),
        mass=_share(previous, survivors),
        model_mass=_share(model, survivors),
        entropy=abs(float(np.sum(likely * np.log(likely)))),
        probs=probs,
        survivors=survivors,
    )


def _share(probs: Array, survivors: Array) -> float:
    """Return the mass of the survivors: exactly 1 if they are all, despite rounding."""
    kept, lost = (float(probs[part].sum(dtype=np.float64)) for part in (survivors, ~survivors))
    return kept and kept / (kept + lost)
