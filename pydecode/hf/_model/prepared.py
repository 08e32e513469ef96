"""The runner for a call that transformers has prepared, whatever its inputs and its cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pydecode._inputs.arrays import Array
from pydecode.hf._internals import Feed
from pydecode.hf._model.architecture import last_logits
from pydecode.hf._model.cache import CacheRows, gathered
from pydecode.hf._model.support import ROW_INPUTS, Freedom, freedom_in_generate


class PreparedBatch:
    """Each prompt at first has `copies` rows. `given` holds the inputs before they were repeated.

    `watch` is called with the model's outputs and the next logits, at each step.
    """

    def __init__(
        self, feed: Feed, given: dict[str, Any], copies: int, watch: Callable[[Any, Any], None]
    ) -> None:
        self._feed, self._given, self._copies, self._watch = feed, given, copies, watch

    @functools.cached_property
    def freedom(self) -> Freedom:
        """What `advance` may do to the rows. With none, they only swap places."""
        feed = self._feed
        return freedom_in_generate(feed.model, feed.config, feed.cache, feed.inputs, self._given)

    def start(self, ids: torch.Tensor) -> torch.Tensor:
        """Run the prompts, each only once if it can, and return the next logits of every row."""
        feed, self._ids = self._feed, ids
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
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        feed, ids, rows = self._feed, self._ids, parents.tolist()
        if rows != list(range(len(ids))) and not self.freedom:
            feed.reorder(torch.from_numpy(parents).to(ids.device))
        elif self._rows.gather(feed.cache, rows):
            names = ROW_INPUTS & feed.inputs.keys()
            feed.inputs |= {name: gathered(feed.inputs[name], rows, len(ids)) for name in names}
        self._ids = torch.cat([ids[rows], torch.from_numpy(tokens).to(ids.device)[:, None]], dim=1)
        return self._took(feed.read_newest(self._ids))

    def _took(self, outputs: Any, rows: list[int] | None = None) -> torch.Tensor:
        self._feed.move_on(outputs)
        logits = last_logits(outputs) if rows is None else outputs.logits[rows, -1]
        self._watch(outputs, logits)
        return logits
