"""The runners of a call that transformers has prepared: packed if it allows, or else as it is."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from pydecode._engine.runner import Purpose
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._inputs.arrays import Array, like
from pydecode.hf._internals import Feed
from pydecode.hf._model import support
from pydecode.hf._model.architecture import last_logits
from pydecode.hf._model.cache import CacheRows, gathered, let_grow


class PackedBatch:
    """Has a row for each of `prompts`, which lack their padding."""

    freedom = support.Freedom.FULL
    decoding = contextlib.nullcontext
    ids: torch.Tensor

    def __init__(self, batch: FixedBatch, prompts: list[Array]) -> None:
        self._batch, self._prompts = batch, prompts
        self._runs_user_code = True

    def start(self, ids: torch.Tensor) -> Any:
        """Return the next logits of every row."""
        self._batch.purpose = Purpose.ANYTHING  # an earlier call may have had this batch
        return self._batch.start(self._prompts).gathered()

    def expect_no_user_code(self, *, only_draws: bool) -> None:
        """Promise that none runs between steps, and say whether logits may then be pending."""
        self._runs_user_code = False
        self._batch.purpose = Purpose.DRAW if only_draws else Purpose.ANYTHING

    def advance(self, tokens: Array, parents: Array) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        return self._batch.advance(tokens, parents, after_user_code=self._runs_user_code).gathered()


class PreparedBatch:
    """Each prompt at first has `copies` rows. `given` holds the inputs before they were repeated.

    `watch` is called with the model's outputs and the next logits, at each step. The caller keeps
    `ids` at the rows' whole sequences, which its own callbacks may edit.
    """

    def __init__(
        self, feed: Feed, given: dict[str, Any], copies: int, watch: Callable[[Any, Any], None]
    ) -> None:
        self._feed, self._given, self._copies, self._watch = feed, given, copies, watch
        self.decoding, self._is_new = feed.decoding, True

    @functools.cached_property
    def freedom(self) -> support.Freedom:
        """What `advance` may do to the rows. With none, they only swap places."""
        return support.freedom_in_generate(self._feed, self._given)

    def start(self, ids: torch.Tensor) -> torch.Tensor:
        """Run the prompts, each only once if it can, and return the next logits of every row."""
        feed, self.ids, self._count = self._feed, ids, len(ids)
        copies = self._copies if self._copies > 1 and self.freedom else 1
        self._rows = CacheRows(len(ids) // copies)
        if copies == 1:
            return self._took(feed.read_prompts(ids))
        repeated = {name: feed.inputs[name] for name in self._given.keys() & feed.inputs.keys()}
        feed.inputs |= {name: self._given[name] for name in repeated}
        outputs = feed.read_prompts(ids[::copies])
        feed.inputs |= repeated
        parents = [row // copies for row in range(len(ids))]
        logits = self._took(outputs, parents)
        self._rows.gather(feed.cache, parents, grows=False)
        return logits

    def advance(self, tokens: Array, parents: Array) -> torch.Tensor:
        """Continue row ``parents[r]`` with the last of `ids`, and return the new rows' logits."""
        feed, rows, count, self._count = self._feed, parents.tolist(), self._count, len(parents)
        if self._is_new and self.freedom >= support.Freedom.WITHIN_CONTEXT:
            let_grow(feed.cache)
        self._is_new = False
        if rows != list(range(count)) and not self.freedom:
            feed.reorder(like(self.ids, parents))
        elif self._rows.gather(feed.cache, rows):
            names = support.ROW_INPUTS & feed.inputs.keys()
            feed.inputs |= {name: gathered(feed.inputs[name], rows, count) for name in names}
        return self._took(feed.read_newest(self.ids))

    def _took(self, outputs: Any, rows: list[int] | None = None) -> torch.Tensor:
        self._feed.move_on(outputs)
        logits = last_logits(outputs) if rows is None else outputs.logits[rows, -1]
        self._watch(outputs, logits)
        return logits
