"""Continuous batching: requests take the rows that others leave, within the runner's budget."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.runner import refuse_empty
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.searches import NO_ROWS, Beams, Choosing, Outcome, Sample, Samples
from pydecode._inputs.arrays import Array, read_mask
from pydecode.results import Token

# A request joins only if each row still has room for so many tokens, or it would soon be put back.
_HEADROOM = 8


def in_order(runner: PackedRunner, requests: Sequence[Request], size: int | None) -> list[Request]:
    """Return a request for each sample. If some must wait, those that begin alike come together."""
    tokens = sum(len(one.prompt.history) + _HEADROOM * len(one.samples) for one in requests)
    if size is not None or not runner.has_room(tokens):
        requests = sorted(requests, key=lambda request: request.prompt.sort_key)
    if size is not None:  # one that may outlast all the others together must not start late
        steps = sum(one.limit * len(one.samples) for one in requests) / size
        requests = sorted(requests, key=lambda request: request.limit <= steps)
    return [
        dataclasses.replace(request, samples=samples)
        for request in requests
        for samples in ([request.samples] if request.beams else ([n] for n in request.samples))
    ]


class Continuous(Choosing):
    """A search over at most `size` rows: first those of all samples, then each request's beams.

    When the budget is spent, the youngest request goes back to the queue with all that it has
    found, and its tokens are read again later. The oldest always runs.
    """

    def __init__(self, queue: collections.deque[Request], size: int | None) -> None:
        self.requests, self._waiting, self._size = list(queue), queue, size
        self.events: list[Token] = []
        self._samples = Samples([])
        self._live: dict[Request, Beams | None] = {}  # from the oldest on
        self._put_back: dict[Request, Beams | Sample] = {}
        self._ended: list[Outcome] = []

    def begin(self, runner: PackedRunner) -> Any:
        self._runner = runner
        return runner.advance_shared(*self._refilled([NO_ROWS]))

    def advance(self, tokens: Array, parents: Array) -> Any:
        """Return the logits of the rows that `choose` gave."""
        return self._runner.advance_shared(tokens, parents)

    @property
    def _beams(self) -> list[Beams]:
        return [search for search in self._live.values() if search is not None]

    @property
    def _searches(self) -> list[Samples | Beams]:
        return [self._samples, *self._beams]

    def owners(self) -> Array:
        return self._owners

    def sequences(self) -> list[Array]:
        return [row for search in self._searches for row in search.sequences()]

    def choose(self, logits: Any, mask: Any) -> tuple[Array, Array]:
        mask = read_mask(mask, tuple(logits.shape))
        found, ended, first = [], [], 0
        self._samples.events = []
        for search in self._searches:
            rows, first = slice(first, first + len(search)), first + len(search)
            tokens, parents = NO_ROWS
            if len(search):
                part = logits[rows], None if mask is None else mask[rows]
                tokens, parents = search.choose(*part, names=range(rows.start, rows.stop))
            if len(tokens) or search is self._samples:
                found.append((tokens, parents + rows.start))
            ended += search.ended()
        self._close(ended)
        return self._refilled(found)

    def _close(self, ended: list[Outcome]) -> None:
        """Take note of what a step gave."""
        for outcome in ended:
            del self._live[outcome.request]
        self.events, self._ended = self._samples.events, ended

    def ended(self) -> list[Outcome]:
        return self._ended

    def _refilled(self, found: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        """Return the next rows, given those that go on: of the samples, and of each of `_beams`."""
        runner = self._runner
        rows = sum(len(tokens) for tokens, _ in found)
        while True:
            runner.keep(np.concatenate([parents for _, parents in found]))
            if runner.has_room(rows) or len(self._live) < 2:
                break
            rows -= self._put_back_youngest(found)
        used = len(self._samples) + sum(one.width for one in self._beams)
        joining: list[Sample] = []
        joined: list[tuple[Array, Array]] = []
        while self._waiting:
            request = self._waiting[0]
            used += request.beams.num_beams if request.beams else 1
            if self._live and self._size is not None and used > self._size:
                break
            state = self._put_back.get(request)
            sequences = [request.prompt.history] if state is None else state.sequences()
            own = (len(sequences) - 1) * (len(sequences[0]) - len(request.prompt.history))
            if self._live and not runner.has_room(own + _HEADROOM * used, sequences[0]):
                break
            self._put_back.pop(self._waiting.popleft(), None)
            refuse_empty(f"prompt {request.index}", sequences[0])
            added = [runner.add_of(request, row) for row in sequences]
            new = np.array([row[-1] for row in sequences]), np.array(added)
            if isinstance(state, Beams) or request.beams:
                self._live[request] = state if isinstance(state, Beams) else Beams([request])
                found.append(new)
            else:
                self._live[request] = None
                joining.append(state or Sample(request, request.samples[0]))
                joined.append(new)
        self._samples.join(joining)
        beams = [np.full(len(one), one.requests[0].index) for one in self._beams]
        self._owners: Array = np.concatenate([self._samples.owners(), *beams])
        tokens, parents = zip(found[0], *joined, *found[1:], strict=True)
        return np.concatenate(tokens), np.concatenate(parents)

    def _put_back_youngest(self, found: list[tuple[Array, Array]]) -> int:
        """Take its rows, which are the last of their kind, out of `found`, and count them."""
        request, beams = self._live.popitem()
        self._waiting.appendleft(request)
        if beams is not None:
            self._put_back[request] = beams
            return len(found.pop()[0])
        self._put_back[request] = self._samples.pop()
        found[0] = found[0][0][:-1], found[0][1][:-1]
        return 1
