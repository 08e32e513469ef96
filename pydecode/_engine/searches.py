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
from pydecode._rows.beam_tree import BeamTree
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


class Batched:
    """A search over requests that agree on their beams, their mask and what they report."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.events: list[Token] = []

    def begin(self, runner: Any) -> Any:
        """Have the model read each prompt once, whatever the number of its rows."""
        prompts = [request.prompt.ids for request in self.requests]
        return check_logits(runner.start(prompts), len(prompts))

    def answer(self, logits: Any, /) -> tuple[Array, Array]:
        """Step under the caller's mask."""
        mask_fn = self.requests[0].mask_fn
        mask = None if mask_fn is None else mask_fn(self._indices(), self.sequences())
        try:
            return self.choose(logits, mask)
        except LogitsError as error:
            prompts = self._indices()[error.rows].tolist()
            error.add_note(f"The live rows {show(error.rows)} belong to prompts {show(prompts)}.")
            raise

    def _indices(self) -> Array:
        return np.array([request.index for request in self.owners()], np.int64)

    def owners(self) -> list[Request]:
        """Return the request of each live row."""
        raise NotImplementedError

    def sequences(self) -> list[Array]:
        """Return the live rows, prompt included."""
        raise NotImplementedError

    def choose(self, logits: Any, mask: Any) -> tuple[Array, Array]:
        """Do the work of `answer`."""
        raise NotImplementedError

    def ended(self) -> list[Outcome]:
        """Hand back the requests that ended in the last step."""
        raise NotImplementedError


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
        elif any(tuple(tokens[-len(stop) :]) == stop for stop in request.stop) or (
            request.has_stop_checks and request.stops_at(tokens)
        ):
            self.reason = "stop"
        elif len(tokens) >= request.limit:
            self.reason = request.full
        logprob = self.logprobs[-1] if self.logprobs else None
        return Token(request.index, self.number, token, logprob, self.reason)

    def result(self) -> Generation:
        report = self.request.reporting.generation
        return report(self.tokens, self.reason or "length", self.logprobs, self.tops)


class Samples(Batched):
    """Independent samples, greedy or drawn. All their rows go to the core in one call.

    A prompt's row forks into its samples at the first step, unless the model has `forked` it.
    """

    def __init__(self, requests: Sequence[Request], *, forked: bool = False) -> None:
        super().__init__(requests)
        self._open = {}
        for request in requests:
            eos = frozenset(as_ids(request.config.eos_token_id))
            self._open[request] = [_Sample(request, number, eos) for number in request.samples]
        self._live = [row for rows in self._open.values() for row in rows]
        self.rows = rows_of([(row.request, row.number) for row in self._live])
        # The model's row that each live row reads, while some still share one.
        self._sources: Array | None = None
        if len(self._live) > len(requests) and not forked:
            self._sources = np.arange(len(requests)).repeat([len(r.samples) for r in requests])

    def owners(self) -> list[Request]:
        return [row.request for row in self._live]

    def sequences(self) -> list[Array]:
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
        self.events = list(map(_Sample.add, self._live, tokens.tolist()))
        for row, event in zip(self._live, self.events, strict=True):
            if row.request.on_token is not None:
                row.request.on_token(event)
        going = [place for place, row in enumerate(self._live) if row.reason is None]
        self.keep(going)
        return tokens[going], parents[going]

    def _draw(self, logits: Any, mask: Any, names: Sequence[int]) -> Array:
        kind, top = self.requests[0].reporting
        if kind is None:
            return core.draw(self.rows, logits, mask, True, names=names)  # type: ignore[no-any-return]
        if kind == "raw":
            open_blas()
        tokens, *rest = core.draw(self.rows, logits, mask, True, top, kind == "processed")
        for row, logprob, *best in zip(self._live, *(part.tolist() for part in rest), strict=True):
            row.logprobs.append(logprob)
            row.tops.append(dict(zip(*best, strict=True)))
        return tokens  # type: ignore[no-any-return]

    def keep(self, places: Sequence[int]) -> None:
        """Go on with only the live rows at these places, which are in order."""
        if len(places) < len(self._live):
            self._live = [self._live[place] for place in places]
            core.keep(self.rows, places)

    def ended(self) -> list[Outcome]:
        going = set(self.owners())
        over = [request for request in self._open if request not in going]
        return [Outcome(r, list(map(_Sample.result, self._open.pop(r)))) for r in over]


class Beams(BeamSearch, Batched):
    """One beam search for each request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        def stops(place: int, tokens: list[int]) -> bool:
            return requests[place].stops_at(tokens)

        Batched.__init__(self, requests)
        assert requests[0].beams is not None
        self.tree = BeamTree(rows_of([(request, 0) for request in requests]), requests[0].beams)
        asks = any(request.has_stop_checks for request in requests)
        self._begin(self.tree, requests[0].reporting, stops if asks else None)

    choose = BeamSearch._step

    def owners(self) -> list[Request]:
        return [self.requests[place] for place in self.prompt_indices()]

    def ended(self) -> list[Outcome]:
        return list(map(Outcome, self.requests, self.results())) if self.done else []


class Given(Batched):
    """Scoring: a search whose tokens are given, so that the model reads them all in one step."""

    def begin(self, runner: Any) -> Any:
        return runner.score([request.prompt for request in self.requests])

    def answer(self, scores: list[tuple[list[float], bool]], /) -> tuple[Array, Array]:
        self._scores = scores
        return NO_ROWS

    def ended(self) -> list[Outcome]:
        outcomes = []
        for request, (logprobs, is_greedy) in zip(self.requests, self._scores, strict=True):
            found = request.reporting.generation(request.prompt.given or [], "length", logprobs, [])
            outcomes.append(Outcome(request, [found], is_greedy=is_greedy))
        return outcomes
