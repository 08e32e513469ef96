"""The searches. Each answers the logits of some requests' rows with `(tokens, parents)`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pydecode import _core
from pydecode._engine.request import Request
from pydecode._engine.runner import check_logits
from pydecode._inputs.arrays import Array, is_tensor
from pydecode._inputs.fields import as_ids
from pydecode._inputs.scalars import show
from pydecode._rows import core, streams
from pydecode.beam import BeamSearch
from pydecode.errors import LogitsError
from pydecode.results import FinishReason, Generation, Token
from pydecode.runtime import open_blas

NO_ROWS = np.empty(0, np.int64), np.empty(0, np.int64)


class Search(Protocol):
    """What the scheduler steps."""

    def begin(self, runner: Any) -> Any:
        """Have the model read the prompts, and return its output."""

    def answer(self, logits: Any, /) -> tuple[Array, Array]:
        """Return the tokens and parents of the rows that go on: none, at the end."""


class Outcome(NamedTuple):
    """How a request ended. `is_greedy` says whether all given tokens are the model's best."""

    request: Request
    found: Sequence[Generation] = ()
    error: str | None = None
    is_greedy: bool = True

    def results(self) -> list[Generation]:
        """Return a result for each of the request's samples; beam search may find fewer."""
        return list(map(self.request.completed, self.found))


def rows_of(samples: Sequence[tuple[Request, int]], generated: Sequence[Array] = ()) -> _core.Rows:
    """Return the core's row for each of these samples of requests."""
    return core.new_rows(
        [request.config for request, _ in samples],
        [request.prompt.history for request, _ in samples],
        generated,
        [(r.seed, streams.of_sample(r.stream, sample), 0, r.limit) for r, sample in samples],
    )


def _begin(search: "Samples | Beams", runner: Any) -> Any:
    """Have the model read each prompt once, whatever the number of its rows."""
    prompts = [request.prompt.ids for request in search.requests]
    return check_logits(runner.start(prompts), len(prompts))


def _answer(search: "Samples | Beams", logits: Any, /) -> tuple[Array, Array]:
    """Step under the caller's mask, and say whose rows fail."""
    mask_fn = search.requests[0].mask_fn
    mask = None if mask_fn is None else mask_fn(search.owners(), search.sequences())
    try:
        return search.choose(logits, mask)
    except LogitsError as error:
        prompts = search.owners()[error.rows].tolist()
        error.add_note(f"The live rows {show(error.rows)} belong to prompts {show(prompts)}.")
        raise


@dataclasses.dataclass
class _Sample:
    request: Request
    number: int
    eos: frozenset[int]
    reason: FinishReason | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    tops: list[dict[int, float]] = dataclasses.field(default_factory=list)

    def add(self, token: int) -> Token:
        request, tokens = self.request, self.tokens
        tokens.append(token)
        if token in self.eos:
            self.reason = "eos"
        elif any(tuple(tokens[-len(s) :]) == s for s in request.stop) or request.stops_at(tokens):
            self.reason = "stop"
        elif len(tokens) >= request.limit:
            self.reason = request.full
        logprob = self.logprobs[-1] if self.logprobs else None
        return Token(request.index, self.number, token, logprob, self.reason)

    def result(self) -> Generation:
        bare = Generation(self.tokens, self.reason or "length")
        return self.request.reporting.generation(bare, self.logprobs, self.tops)


class Samples:
    """Independent samples, greedy or drawn. All their rows go to the core in one call.

    A prompt's row forks into its samples at the first step, unless the model has `forked` it.
    """

    begin, answer = _begin, _answer

    def __init__(self, requests: Sequence[Request], *, forked: bool = False) -> None:
        self.requests, self._open = requests, {}
        self.events: list[Token] = []
        for request in requests:
            eos = frozenset(as_ids(request.config.eos_token_id))
            self._open[request] = [_Sample(request, number, eos) for number in request.samples]
        self._live = [row for rows in self._open.values() for row in rows]
        self.rows = rows_of([(row.request, row.number) for row in self._live])
        # The model's row that each live row reads, while some still share one.
        self._sources: Array | None = None
        if len(self._live) > len(requests) and not forked:
            self._sources = np.arange(len(requests)).repeat([len(r.samples) for r in requests])

    def owners(self) -> Array:
        """Return the index of each live row's request."""
        return np.array([row.request.index for row in self._live], np.int64)

    def sequences(self) -> list[Array]:
        """Return the live rows, prompt included."""
        return [
            np.concatenate([row.request.prompt.history, np.array(row.tokens, np.int64)])
            for row in self._live
        ]

    def choose(self, logits: Any, mask: Any, names: Sequence[int] = ()) -> tuple[Array, Array]:
        """Draw. Errors call the live rows by `names`, if there are any."""
        parents = np.arange(len(self._live)) if self._sources is None else self._sources
        if self._sources is not None:
            logits = logits[parents.tolist() if is_tensor(logits) else parents]
        tokens = self._draw(logits, mask, names)
        self._sources = None
        self.events = [r.add(token) for r, token in zip(self._live, tokens.tolist(), strict=True)]
        going = [place for place, row in enumerate(self._live) if row.reason is None]
        self.keep(going)
        return tokens[going], parents[going]

    def _draw(self, logits: Any, mask: Any, names: Sequence[int]) -> Any:
        kind, top = self.requests[0].reporting
        if kind is None:
            return core.run(self.rows.draw, logits, mask, True, names=names)
        if kind == "raw":
            open_blas()
        tokens, *rest = core.run(self.rows.draw, logits, mask, True, top, kind == "processed")
        for row, logprob, *best in zip(self._live, *(part.tolist() for part in rest), strict=True):
            row.logprobs.append(logprob)
            row.tops.append(dict(zip(*best, strict=True)))
        return tokens

    def keep(self, places: Sequence[int]) -> None:
        """Go on with only the live rows at these places, which are in order."""
        if len(places) < len(self._live):
            self._live = [self._live[place] for place in places]
            core.keep(self.rows, places)

    def ended(self) -> list[Outcome]:
        """Hand back the requests that ended in the last step."""
        going = {row.request for row in self._live}
        over = [request for request in self._open if request not in going]
        return [Outcome(r, list(map(_Sample.result, self._open.pop(r)))) for r in over]


class Beams(BeamSearch):
    """One beam search for each request."""

    begin, answer, choose, events = _begin, _answer, BeamSearch._step, ()

    def __init__(self, requests: Sequence[Request]) -> None:
        def stops(place: int, tokens: list[int]) -> bool:
            return requests[place].stops_at(tokens)

        self.requests, first = requests, requests[0]
        assert first.beams is not None
        rows = rows_of([(request, 0) for request in requests])
        asks = any(r.stop_fn or (r.prompt.reader and r.prompt.reader.stops) for r in requests)
        self._start(rows, first.beams, first.reporting, stops if asks else None)

    def owners(self) -> Array:
        return np.array([self.requests[place].index for place in self.prompt_indices()], np.int64)

    def ended(self) -> list[Outcome]:
        return list(map(Outcome, self.requests, self.results())) if self.done else []


@dataclasses.dataclass
class Given:
    """Scoring: a search whose tokens are given, so that the model reads them all in one step."""

    requests: Sequence[Request]
    events = ()

    def begin(self, runner: Any) -> Any:
        return runner.score([request.prompt for request in self.requests])

    def answer(self, scores: list[tuple[list[float], bool]], /) -> tuple[Array, Array]:
        self._outcomes = []
        for one, (logprobs, best) in zip(self.requests, scores, strict=True):
            found = Generation(one.prompt.given or [], "length", logprobs=logprobs)
            self._outcomes.append(Outcome(one, [found], is_greedy=best))
        return NO_ROWS

    def ended(self) -> list[Outcome]:
        return self._outcomes
