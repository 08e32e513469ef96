"""Making the core's rows, running them on logits, and wording their failures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, read_mask
from pydecode._inputs.logits import Logits, core_logits
from pydecode._inputs.per_row import UINT64_MAX, check_counts, token_rows, unsigned
from pydecode._rows import streams, user_stages
from pydecode._rows.settings import (
    Configs,
    RowSettings,
    all_compiled,
    refuse_endless,
    refuse_stateful,
)
from pydecode._rows.sketch import HeadLogits
from pydecode.config import SamplingConfig
from pydecode.errors import explain_rows
from pydecode.runtime import open_blas

# The core keeps four numbers for each row: the seed and the stream of its noise, the step of its
# first generated token, and its max_new_tokens. These are their columns in a table of rows.
SEED, STREAM, FIRST_STEP, LIMIT = range(4)
NO_LIMIT = UINT64_MAX


def new_rows(
    configs: Sequence[SamplingConfig],
    prompts: Sequence[ArrayLike],
    generated: Sequence[ArrayLike],
    numbers: ArrayLike,
    after: _core.Rows | None = None,
) -> _core.Rows:
    """Return a row for each line of `numbers`, alone or added `after` others.

    A single config serves all, and an empty list of tokens stands for empty rows.
    """
    rows = _core.Rows() if after is None else after
    table = np.asarray(numbers, np.uint64).reshape(-1)
    rows.extend(list(all_compiled(tuple(configs))), prompts, generated, table)
    return rows


def stored_rows(rows: _core.Rows) -> dict[str, Any]:
    """Return what a pickle holds of any rows, in plain types and configs."""
    prompts = [row.tolist() for row in rows.each_prompt()]
    return {"configs": rows.each_config(), "prompts": prompts, "numbers": rows.each_numbers()}


def restored_rows(state: Mapping[str, Any], generated: object = None) -> _core.Rows:
    """Return the rows of a pickled state, which may be damaged."""
    configs = state["configs"]
    if not all(isinstance(config, SamplingConfig) for config in configs):
        raise TypeError("it holds a config that is no SamplingConfig")
    prompts = token_rows("prompts", state["prompts"])
    check_counts({"prompts": len(prompts), "numbers": len(state["numbers"])}, len(configs))
    numbers = unsigned("numbers", state["numbers"]).reshape(4 * len(configs))
    return new_rows(configs, prompts, token_rows("generated", generated), numbers)


def numbers_of(rows: _core.Rows) -> Array:
    """Return each row's seed, stream, first step and limit, as uint64 of shape [rows, 4]."""
    return np.array(rows.each_numbers(), np.uint64).reshape(-1, 4)


def keep(rows: _core.Rows, places: ArrayLike) -> None:
    """Leave only the rows at these places, each with its stream."""
    sources = np.asarray(places, np.uint64)
    rows.select(sources, numbers_of(rows)[sources, STREAM])


def run(
    method: Callable[..., Any],
    logits: object,
    mask: object,
    *arguments: object,
    names: Sequence[int] = (),
) -> Any:
    """Call ``method(logits, mask, *arguments)``, a method of the core's `Rows` or `BeamState`.

    The logits and the mask may be of any kind. A failure of rows becomes the error that users see,
    which calls the rows by their `names`, if there are any.
    """
    for_core = core_logits(logits)
    if isinstance(for_core, tuple):
        array, rows = for_core
        shape: tuple[int, ...] = (len(rows), array.shape[-1])
    else:
        shape = for_core.shape
    try:
        return method(for_core, read_mask(mask, shape), *arguments)
    except _core.RowError as error:
        # The configs tell why a row has no token left. A beam never fails for that: it dies.
        owner = getattr(method, "__self__", None)
        configs = owner.each_config() if isinstance(owner, _core.Rows) else ()
        raise explain_rows(error, configs, masked=mask is not None, names=names) from None


def draw(
    rows: _core.Rows, logits: object, mask: object, advance: bool, names: Sequence[int] = ()
) -> Array:
    """Return the rows' tokens, and with `advance` add them to the rows' histories.

    Logits that are pending are computed only as far as need be.
    """
    pending = _still_pending(logits)
    tokens: Array | None = None
    if pending is not None:
        tokens = pending.layer.draw(rows, pending, mask, advance)
    if tokens is None:
        tokens = run(rows.draw, logits, mask, advance, names=names)
    return tokens


def _still_pending(logits: object) -> HeadLogits | None:
    """Return logits as pending ones, if they are, and if a draw would gain by that."""
    source = logits.source if isinstance(logits, Logits) else logits
    if not isinstance(source, HeadLogits) or source.is_computed:
        return None
    if not isinstance(logits, Logits):
        return source
    if len(logits) > 2 * len(source):  # many rows that share their logits are quicker with all
        return None
    pending: HeadLogits = logits.gathered()
    return pending


class RowLogprobs(NamedTuple):
    """For each row, the logprob of its token, and the best tokens with theirs."""

    chosen: Array
    top_tokens: Array
    top_logprobs: Array

    def top_of(self, row: int) -> dict[int, float]:
        """Return a row's best tokens, with their logprobs."""
        return dict(
            zip(self.top_tokens[row].tolist(), self.top_logprobs[row].tolist(), strict=True)
        )


class ReportedDraw(NamedTuple):
    """A token for each row, with what was asked to be known of it."""

    tokens: Array
    logprobs: RowLogprobs
    kept: list[Array] | None  # the tokens that could have been drawn


def draw_and_report(
    rows: _core.Rows,
    logits: object,
    mask: object,
    *,
    top: int,
    processed: bool,
    kept: bool,
    names: Sequence[int] = (),
) -> ReportedDraw:
    """Draw and advance. The logprobs are `processed` ones, or else those of the logits as given."""
    advance = True
    tokens, chosen, top_tokens, top_logprobs, kept_tokens = run(
        rows.draw, logits, mask, advance, top, processed, kept, names=names
    )
    return ReportedDraw(tokens, RowLogprobs(chosen, top_tokens, top_logprobs), kept_tokens)


def raw_logprobs(logits: Logits, tokens: Array, top: int) -> RowLogprobs:
    """Return what a draw reports of these tokens and of the `top` best, for logits as they are."""
    for_core = core_logits(logits)
    top_tokens = top_logprobs = np.empty((len(tokens), 0))
    open_blas()
    try:
        if top:
            top_tokens, top_logprobs = _core.top_logprobs(for_core, 1.0, top)
        return RowLogprobs(_core.token_logprobs(for_core, 1.0, tokens), top_tokens, top_logprobs)
    except _core.RowError as error:
        raise explain_rows(error) from None


class RowPlan:
    """A call's checked arguments, from which its rows are made once their number is known.

    `seed`, `stream`, `step` and `limit` are uint64 arrays: with no axis if one value serves all
    rows, and otherwise with a value for each. `counts` says how many values each argument holds
    that was given row by row.
    """

    def __init__(
        self,
        config: Configs,
        settings: Mapping[str, object],
        prompt: object = None,
        generated: object = None,
        seed: object = None,
        stream: object = None,
        step: object = None,
        max_new_tokens: object = None,
    ) -> None:
        refuse_endless(settings, endless=max_new_tokens is None)
        self.settings = RowSettings(config, settings)
        self.prompts = token_rows("prompt", prompt)
        self.generated = token_rows("generated", generated)
        self.stream = None if stream is None else unsigned("stream", stream)
        self.step = None if step is None else unsigned("step", step)
        limit = NO_LIMIT if max_new_tokens is None else max_new_tokens
        self.limit = unsigned("max_new_tokens", limit)
        self.seed = streams.read_seed(seed)

        self.counts: dict[str, int] = {}
        if self.prompts:
            self.counts["prompt"] = len(self.prompts)
        if self.generated:
            self.counts["generated"] = len(self.generated)
        numbers = {
            "seed": self.seed,
            "stream": self.stream,
            "step": self.step,
            "max_new_tokens": self.limit,
        }
        for name, values in numbers.items():
            if values is not None and values.ndim:
                self.counts[name] = len(values)
        self.counts |= self.settings.counts

    @property
    def count(self) -> int | None:
        """The number of rows, if any argument was given row by row."""
        return next(iter(self.counts.values()), None)

    def numbers(self, count: int) -> Array:
        """Return each row's seed, stream, first step and limit."""
        check_counts(self.counts, count)
        numbers = np.zeros((count, 4), np.uint64)
        if self.stream is None:
            seed_per_row = self.seed.ndim > 0
            numbers[:, STREAM] = streams.of_batch(self.prompts, count, seed_per_row=seed_per_row)
        else:
            numbers[:, STREAM] = self.stream
        numbers[:, SEED] = self.seed
        numbers[:, LIMIT] = self.limit
        if self.step is not None:
            numbers[:, FIRST_STEP] = self.step
            if self.generated:  # the core adds their number. Below 0, this wraps around.
                numbers[:, FIRST_STEP] -= np.array([len(row) for row in self.generated], np.uint64)
        return numbers

    def rows(
        self, count: int, *, after: _core.Rows | None = None, stateless: str | None = None
    ) -> _core.Rows:
        """Make `count` rows, alone or added `after` others.

        `stateless` names a call that keeps nothing from step to step, for the error that refuses a
        stage with state.
        """
        numbers = self.numbers(count)
        configs = self.settings.configs(count)
        if stateless and count:
            refuse_stateful(configs, stateless, "Use a Sampler")
        rows = new_rows(configs, self.prompts, self.generated, numbers, after)
        if stateless and count and any(config.order for config in configs):
            user_stages.refuse_state(rows, stateless)
        return rows
