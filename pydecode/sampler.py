"""Sampler: many steps, with the history kept in C."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import (
    NATIVE_FLOATS,
    Array,
    like,
    pending_or_array,
    read_integers,
    untraced,
)
from pydecode._inputs.per_row import UINT64_MAX, check_counts, is_scalar, token_rows, unsigned
from pydecode._inputs.scalars import choice, integer, plain
from pydecode._inputs.stored import damaged, without_version
from pydecode._rows import core, streams, user_stages
from pydecode._rows.core import LIMIT, NO_LIMIT, SEED, STREAM, RowPlan, numbers_of
from pydecode._rows.locks import lock_for
from pydecode._rows.settings import Configs, RowSettings, compiled, refuse_endless
from pydecode._rows.streams import Seed
from pydecode.config import SamplingConfig
from pydecode.errors import explain_rows
from pydecode.results import Step
from pydecode.runtime import open_blas

# Version 1, which is still read, has no "states".
FORMAT_VERSION = 2


class Sampler:
    """Draw tokens step after step, and remember them for the penalties and the noise.

    A step equals `sample` with the same history. A call that fails changes nothing. Calls from
    several threads run one after the other. It can be pickled and copied.

    Parameters
    ----------
    config, prompt, generated, seed, stream, **settings
        As for `sample`. If none is given row by row, the first step fixes the number of rows.
    max_new_tokens : int, or one per row, optional
        A row is finished after this many tokens, as it is after an EOS token.

    Examples
    --------
    >>> import pydecode
    >>> sampler = pydecode.Sampler(prompt=[[0], [1]], temperature=0, no_repeat_ngram_size=1)
    >>> logits = [[3.0, 2.0, 1.0, 0.0]] * 2
    >>> sampler.step(logits), sampler.step(logits)
    (array([1, 0]), array([2, 2]))
    >>> sampler.generated
    [array([1, 2]), array([0, 2])]
    """

    @untraced
    def __init__(
        self,
        config: Configs = None,
        *,
        prompt: ArrayLike | None = None,
        generated: ArrayLike | None = None,
        seed: Seed = None,
        stream: int | ArrayLike | None = None,
        max_new_tokens: int | ArrayLike | None = None,
        **settings: Any,
    ) -> None:
        plan = RowPlan(
            config,
            settings,
            prompt=prompt,
            generated=generated,
            seed=seed,
            stream=stream,
            max_new_tokens=max_new_tokens,
        )
        self._lock = lock_for(self)
        self._rows = plan.rows(plan.count or 0)
        # Dropped rows and forks count too. While it is 0, the next step makes the rows.
        self._rows_ever_held = len(self._rows)
        self._forks = 0
        # What a row starts from when it joins later. An argument that was given row by row has an
        # axis, and says nothing about such a row.
        self._config = plan.settings.shared
        self._seed = streams.fresh_seed() if plan.seed.ndim else int(plan.seed)
        self._stream = None if plan.stream is None or plan.stream.ndim else int(plan.stream)
        self._limit = NO_LIMIT if plan.limit.ndim else int(plan.limit)

    def step(self, logits: ArrayLike, mask: ArrayLike | None = None) -> ArrayLike:
        """Draw a token for each row, and remember it.

        A finished row's logits are not read, and it gives `pad_token_id`.
        """
        with self._lock:
            # The fast path: an array that the core reads as it is, and rows that exist.
            is_native = type(logits) is np.ndarray and logits.dtype in NATIVE_FLOATS
            if is_native and mask is None and self._rows_ever_held:
                try:
                    return self._rows.draw(logits, None, True)  # no mask, and the rows advance
                except _core.RowError as error:
                    raise explain_rows(error, self._rows.each_config()) from None
        return self._step_converting(logits, mask)

    @untraced
    def _step_converting(self, logits: ArrayLike, mask: ArrayLike | None) -> ArrayLike:
        """Do `step` for any kind of logits, and return the tokens as that kind of array."""
        array = pending_or_array(logits)
        with self._rows_for(math.prod(array.shape[:-1])) as rows:
            tokens = core.draw(rows, array, mask, advance=True)
        return like(logits, tokens)

    @untraced
    def step_with_logprobs(
        self, logits: ArrayLike, mask: ArrayLike | None = None, top: int = 0, kind: str = "raw"
    ) -> Step:
        """Do a `step`, and also return logprobs. A finished row's is 0.

        Parameters
        ----------
        top : int
            How many of each row's best tokens to return too.
        kind : {"raw", "processed"}
            The model's own logprobs, or those of the distribution that was drawn from, which
            importance ratios need.
        """
        processed = choice("kind", kind, ("raw", "processed")) == "processed"
        top = integer("top", top, 0, _core.MAX_VOCAB)
        if not processed:
            open_blas()
        array = pending_or_array(logits)
        advance = True
        list_kept_tokens = False
        with self._rows_for(math.prod(array.shape[:-1])) as rows:
            tokens, logprobs, top_tokens, top_logprobs, _ = core.run(
                rows.draw, array, mask, advance, top, processed, list_kept_tokens
            )
        return Step(
            like(logits, tokens),
            like(logits, logprobs),
            like(logits, top_tokens),
            like(logits, top_logprobs),
        )

    @contextlib.contextmanager
    def _rows_for(self, count: int) -> Iterator[_core.Rows]:
        """Give the rows. If there were never any, make `count`, and keep them if all goes well."""
        with self._lock:
            if self._rows_ever_held:
                yield self._rows
                return
            plan = RowPlan(
                self._config, {}, seed=self._seed, stream=self._stream, max_new_tokens=self._limit
            )
            rows = plan.rows(count)
            yield rows
            self._rows = rows
            self._rows_ever_held = count

    @untraced
    def accept(self, tokens: ArrayLike) -> None:
        """Remember tokens that were chosen elsewhere.

        `tokens` holds one id for each row, or a list of ids for each. Negative ids are padding.
        Nothing is added to a row once it is finished.
        """
        is_one_id_per_row = is_scalar(tokens) or (len(tokens) > 0 and is_scalar(tokens[0]))
        if is_one_id_per_row:
            tokens = read_integers("tokens", tokens).reshape(-1, 1)
        per_row = token_rows("tokens", tokens)
        with self._rows_for(len(per_row)) as rows:
            check_counts({"tokens": len(per_row)}, len(rows))
            rows.accept(per_row)

    @untraced
    def rewind(self, n: int | ArrayLike) -> None:
        """Forget each row's last `n` generated tokens. `n` may be one per row."""
        counts = unsigned("n", n)
        with self._lock:
            if counts.ndim:
                check_counts({"n": len(counts)}, len(self._rows))
            elif counts and not self._rows_ever_held:
                raise ValueError(f"cannot rewind {counts} tokens: none was generated yet.")
            self._rows.rewind(np.broadcast_to(counts, len(self._rows)))
            user_stages.rewind(self._rows)

    @untraced
    def update(self, *, rows: ArrayLike | None = None, **settings: Any) -> None:
        """Change settings in mid-generation, for these `rows` or for all.

        A number may be one per chosen row. A change to all rows also holds for those added later.
        """
        with self._lock:
            new_defaults = RowSettings(self._config, settings)
            with self._rows_for(new_defaults.count or 0) as batch:
                chosen = list(range(len(batch))) if rows is None else self._indices(rows).tolist()
                refuse_endless(settings, endless=NO_LIMIT in self._limits(batch, chosen))

                configs = batch.each_config()
                changed = RowSettings([configs[row] for row in chosen], settings)
                for row, config in zip(chosen, changed.configs(len(chosen)), strict=True):
                    configs[row] = config

                config_for_later_rows = new_defaults.shared if rows is None else self._config
                if not self._rows_ever_held:
                    compiled(config_for_later_rows)  # which checks it, as no row may do so yet
                batch.configure([compiled(config) for config in configs])
                self._config = config_for_later_rows

    def _limits(self, batch: _core.Rows, rows: list[int]) -> list[int]:
        """Return the length limits of some rows or, before there are any, the one they will get."""
        if not self._rows_ever_held:
            return [self._limit]
        limits: list[int] = numbers_of(batch)[rows, LIMIT].tolist()
        return limits

    @untraced
    def select(self, rows: ArrayLike, stream: int | ArrayLike | None = None) -> None:
        """Drop, reorder or fork rows: new row i is old row ``rows[i]``.

        `rows` may also be one boolean for each row. A row's first copy keeps its stream and each
        further one gets a new stream, unless `stream` gives them all.
        """
        with self._lock:
            sources = self._indices(rows)
            new_streams = numbers_of(self._rows)[sources, STREAM]
            forks = _repeats(sources)
            for fork_number, row in enumerate(forks, start=self._forks + 1):
                new_streams[row] = streams.of_fork(int(new_streams[row]), fork_number)
            if stream is not None:
                named_streams = unsigned("stream", stream)
                if named_streams.ndim:
                    check_counts({"stream": len(named_streams)}, len(sources))
                new_streams[:] = named_streams
            self._rows.select(sources.astype(np.uint64), new_streams)
            self._rows_ever_held += len(forks)
            self._forks += len(forks)

    @untraced
    def add(
        self,
        config: Configs = None,
        *,
        prompt: ArrayLike,
        generated: ArrayLike | None = None,
        seed: Seed = None,
        stream: int | ArrayLike | None = None,
        max_new_tokens: int | ArrayLike | None = None,
        **settings: Any,
    ) -> None:
        """Let rows join the batch, after those that it has.

        The arguments are the constructor's. Without `config`, `seed` or `max_new_tokens`, the new
        rows take the one that the sampler was given for all rows.
        """
        with self._lock:
            if max_new_tokens is None and self._limit != NO_LIMIT:
                max_new_tokens = self._limit
            plan = RowPlan(
                self._config if config is None else config,
                settings,
                prompt=prompt,
                generated=generated,
                seed=self._seed if seed is None else seed,
                stream=stream,
                max_new_tokens=max_new_tokens,
            )
            if prompt is None:
                raise TypeError("add needs a prompt for each new row; [[]] is an empty one.")
            count = plan.count or 0
            if seed is None and stream is None:
                plan.stream = streams.of_joining(plan.prompts, count, self._rows_ever_held)
            plan.rows(count, after=self._rows)
            self._rows_ever_held += count

    @property
    def generated(self) -> list[Array]:
        """Each row's generated tokens."""
        with self._lock:
            return self._rows.each_generated()

    @property
    def finished(self) -> Array:
        """Whether each row has ended, by an EOS token or by `max_new_tokens`."""
        with self._lock:
            return np.array(self._rows.each_finished(), bool)

    @property
    def seed(self) -> int | Array:
        """The seed, also when it was drawn; one per row if the rows have their own."""
        with self._lock:
            seeds = numbers_of(self._rows)[:, SEED]
        return self._seed if (seeds == np.uint64(self._seed)).all() else seeds

    def _indices(self, rows: ArrayLike) -> Array:
        """Read a `rows` argument, which holds indices or one boolean for each row."""
        count = len(self._rows)
        flags = np.asarray(plain(rows))
        if flags.dtype == np.bool_:
            check_counts({"rows": flags.size}, count)
            return np.flatnonzero(flags)
        indices = np.atleast_1d(read_integers("rows", rows))
        if indices.ndim != 1 or ((indices < 0) | (indices >= count)).any():
            raise ValueError(
                f"rows must be a list of indices into the sampler's {count} rows, from 0, got "
                f"{np.array2string(indices, threshold=20)}."
            )
        return indices

    def __repr__(self) -> str:
        return f"<Sampler of {len(self._rows)} rows, {self._config!r}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {
                "format_version": FORMAT_VERSION,
                "states": [user_stages.stored(memory) for memory in self._rows.each_memory()],
                "config": self._config,
                "seed": self._seed,
                "stream": self._stream,
                "limit": self._limit,
                "held": self._rows_ever_held,
                "forks": self._forks,
                **core.stored_rows(self._rows),
                "generated": [row.tolist() for row in self._rows.each_generated()],
                "finished": self._rows.each_finished(),
                "trails": self._rows.each_trail(),
            }

    def __setstate__(self, stored: dict[str, Any]) -> None:
        state = without_version(stored, FORMAT_VERSION, "this Sampler")
        with damaged("Sampler"):
            rows = core.restored_rows(state, state["generated"])
            config = state["config"]
            per_row = ("generated", "finished", "trails")
            check_counts({name: len(state[name]) for name in per_row}, len(rows))
            if not isinstance(config, SamplingConfig):
                raise TypeError("its config is no SamplingConfig")
            if stored["format_version"] == 1:
                state["states"] = [()] * len(rows)
            _restore_progress(rows, state)
            seed = integer("seed", state["seed"], 0, UINT64_MAX)
            limit = integer("limit", state["limit"], 0, UINT64_MAX)
            rows_ever_held = integer("held", state["held"], len(rows), UINT64_MAX)
            forks = integer("forks", state["forks"], 0, UINT64_MAX)
            stream = state["stream"]
            if stream is not None:
                stream = integer("stream", stream, 0, UINT64_MAX)
        self._lock = lock_for(self)
        self._rows = rows
        self._rows_ever_held = rows_ever_held
        self._forks = forks
        self._config = config
        self._seed = seed
        self._stream = stream
        self._limit = limit


def _repeats(indices: Array) -> Array:
    """Return the places of the indices that have occurred before."""
    _, first_places = np.unique(indices, return_index=True)
    is_repeat = np.ones(len(indices), bool)
    is_repeat[first_places] = False
    return np.flatnonzero(is_repeat)


def _restore_progress(rows: _core.Rows, state: dict[str, Any]) -> None:
    """Give restored rows what their tokens do not tell: who has ended, and their stages' state."""
    rows.set_finished(state["finished"])
    for row, trail in enumerate(state["trails"]):  # mirostat's or adaptive-p's state at each step
        rows.set_trail(row, trail)
    rows.set_memories([user_stages.restored(states) for states in state["states"]])
