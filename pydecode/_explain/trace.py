"""One row, run through the core on ever longer prefixes of its config's edits and stages.

The core gives only a row's final distribution. So the one after each stage comes from a config that
stops at that stage, and no sampler is written a second time in Python.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode._inputs.fields import specs
from pydecode._rows import core
from pydecode._rows.settings import PLAIN, compiled
from pydecode._rows.user_stages import Function, name_of
from pydecode.config import LAST_STAGES, STAGES, SamplingConfig
from pydecode.errors import LogitsError

# Fields that only tune edits, and the edits that read them. Each other field without a stage is an
# edit, and the fields are in the order in which the core applies them.
_OPTIONS = {
    "repetition_scope": ("repetition_penalty",),
    "frequency_scope": ("frequency_penalty", "presence_penalty"),
    "penalty_window": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    **dict.fromkeys(
        ("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_window"),
        ("dry_multiplier",),
    ),
    **dict.fromkeys(
        ("thinking_start_ids", "thinking_end_ids", "thinking_close_ids"), ("thinking_budget",)
    ),
    "eos_token_id": ("min_new_tokens", "min_length"),
    "pad_token_id": (),
}


class Prefix(NamedTuple):
    """An edit or stage, its own settings, and the config that stops after it."""

    name: str
    settings: dict[str, Any]
    config: SamplingConfig


def prefixes(config: SamplingConfig) -> Iterator[Prefix]:
    """Yield one prefix for each edit and stage that is on. The last acts as `config` does."""
    fields = specs(SamplingConfig)
    # Some settings do nothing by themselves, so every prefix can have them.
    common = [name for name in fields if fields[name].stage == "all" or name in _OPTIONS]
    settings_so_far = _changed_settings(config, common)
    settings_so_far.pop("order", None)

    edits = [name for name in fields if not fields[name].stage and name not in _OPTIONS]
    for edit in _changed_settings(config, edits):
        options = [name for name, readers in _OPTIONS.items() if edit in readers]
        settings = _changed_settings(config, [edit, *options])
        settings_so_far |= settings
        yield Prefix(edit, settings, SamplingConfig(order=(), **settings_so_far))

    stages_on = config._stages_on()
    order: list[str | Function] = []
    for stage in (*(config.order or STAGES), *LAST_STAGES):
        if callable(stage):
            stage_name = name_of(stage)
            settings = {}
            order.append(_called_once(stage))
        elif stage in stages_on:
            stage_name = stage
            stage_fields = [name for name in fields if fields[name].stage == stage]
            settings = _changed_settings(config, stage_fields)
            if stage in STAGES:  # one of LAST_STAGES has no place in an order
                order.append(stage)
        else:
            continue
        settings_so_far |= settings
        yield Prefix(stage_name, settings, SamplingConfig(order=order, **settings_so_far))


def _changed_settings(config: SamplingConfig, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named settings that are not at their defaults."""
    changed = config._changed
    return {name: changed[name] for name in names if name in changed}


def _called_once(function: Function) -> Function:
    """Give every prefix the first result of a user's stage, which may be random or count calls."""
    results: list[object] = []

    @functools.wraps(function, updated=())
    def stage(*arguments: object, **keywords: object) -> object:
        if not results:
            results.append(function(*arguments, **keywords))
        return results[0]

    stage.__name__ = name_of(function)
    return stage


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
        """Name the stage that took a token out for good, or None if it is still in.

        That need not be the first to remove it, since a forced token returns from a ban.
        """
        remover = None
        for stage in reversed(self.stages):
            if stage.survivors[token]:
                break
            remover = stage.name
        return remover


class Reshaping(NamedTuple):
    """A change to the model's logits before the sampler got them: guidance, for example.

    `before` holds the logits as they were until then.
    """

    name: str
    settings: dict[str, Any]
    before: Array


class _Distribution(NamedTuple):
    """A row's probabilities, and its processed logits, which are -inf for a removed token."""

    probs: Array
    logits: Array


def trace(
    rows: _core.Rows,
    logits: Array,
    mask: Array | None,
    row_number: int,
    mask_name: str = "mask",
    reshapings: Sequence[Reshaping] = (),
) -> Trace:
    """Trace the only row of `rows`, which is used up. Errors call it row `row_number`.

    `logits` are those that the sampler gets, after any `reshapings`.
    """
    [config] = rows.each_config()
    config_prefixes = list(prefixes(config))
    # The last prefix stands in for the config, so that users' stages are called only this once.
    _configure(rows, config_prefixes[-1].config if config_prefixes else PLAIN)
    advance = False
    token = int(core.run(rows.draw, logits, mask, advance, names=[row_number]))

    _configure(rows, PLAIN)
    model_logits, *reshaped_logits = [reshaping.before for reshaping in reshapings] + [logits]
    model = _distribution(rows, model_logits, mask=None)
    if not model.probs.any():  # a logit may be NaN where the mask bans its token
        model = _distribution(rows, model_logits, mask)

    stages: list[Stage] = []

    def add_stage(name: str, settings: dict[str, Any], after: _Distribution) -> None:
        previous_probs = stages[-1].probs if stages else model.probs
        stages.append(_summarise(name, settings, after, previous_probs, model.probs))

    add_stage("model", {}, model)
    for reshaping, reshaped in zip(reshapings, reshaped_logits, strict=True):
        add_stage(reshaping.name, reshaping.settings, _distribution(rows, reshaped, mask=None))
    if mask is not None:
        add_stage(mask_name, {}, _distribution(rows, logits, mask))
    for prefix in config_prefixes:
        _configure(rows, prefix.config)
        add_stage(prefix.name, prefix.settings, _distribution(rows, logits, mask))
    return Trace(config, tuple(stages), token, scores=model.logits)


def _configure(rows: _core.Rows, config: SamplingConfig) -> None:
    # This goes round the cache of compiled configs, which would keep users' results alive.
    rows.configure([compiled.__wrapped__(config)])


def _distribution(rows: _core.Rows, logits: Array, mask: Array | None) -> _Distribution:
    """Run the row's present config. Where the core refuses the logits, no token is left."""

    def write(*, as_probs: bool) -> Array:
        written: Array = core.run(rows.write, logits, mask, as_probs)
        return written

    try:
        return _Distribution(probs=write(as_probs=True), logits=write(as_probs=False))
    except LogitsError:
        return _Distribution(
            probs=np.zeros(logits.shape, np.float32),
            logits=np.full(logits.shape, -np.inf, np.float32),
        )


def _summarise(
    name: str,
    settings: dict[str, Any],
    after: _Distribution,
    previous_probs: Array,
    model_probs: Array,
) -> Stage:
    """Describe the distribution after a stage, against the one before it and the model's own."""
    survivors = after.logits > -np.inf
    positive_probs = after.probs[after.probs > 0].astype(np.float64)
    return Stage(
        name=name,
        settings=settings,
        kept=int(survivors.sum()),
        mass=_surviving_mass(previous_probs, survivors),
        model_mass=_surviving_mass(model_probs, survivors),
        entropy=abs(float(np.sum(positive_probs * np.log(positive_probs)))),
        probs=after.probs,
        survivors=survivors,
    )


def _surviving_mass(probs: Array, survivors: Array) -> float:
    """Return the mass of the survivors: exactly 1 if they are all, despite rounding."""
    kept = float(probs[survivors].sum(dtype=np.float64))
    lost = float(probs[~survivors].sum(dtype=np.float64))
    return kept / (kept + lost) if kept else 0.0
