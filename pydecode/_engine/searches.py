"""The searches. Each answers the logits of some requests' rows with `(tokens, parents)`."""

import dataclasses
import functools
from collections.abc import Callable, MutableSequence, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pydecode import _core
from pydecode._engine.endings import LoopWatch
from pydecode._engine.masks import Cursor, children, mask_of
from pydecode._engine.request import Request
from pydecode._engine.runner import check_logits
from pydecode._inputs.arrays import Array, HostBuffer, picked, unguided
from pydecode._inputs.scalars import show
from pydecode._rows import core, streams, user_stages
from pydecode._rows.settings import Reports
from pydecode.beam import BeamSearch
from pydecode.errors import LogitsError
from pydecode.logprobs import raw_logprobs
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


def rows_of(
    samples: Sequence[tuple[Request, int]],
    generated: Sequence[Array] = (),
    after: _core.Rows | None = None,
) -> _core.Rows:
    """Return the core's row for each of these samples of requests."""
    return core.new_rows(
        [request.core_config for request, _ in samples],
        [request.prompt.history for request, _ in samples],
        generated,
        [(r.seed, streams.of_sample(r.stream, sample), 0, r.limit) for r, sample in samples],
        after,
    )


class Choosing:
    """What the searches that choose their tokens share."""

    requests: Sequence[Request]
    owners: Callable[[], Array]  # the index of each live row's request
    sequences: Callable[[], list[Array]]  # the live rows, prompt included
    choose: Callable[..., tuple[Array, Array]]
    _within: Any = None  # of a model whose logits depend on the mask, as a contrast's do

    @functools.cached_property
    def _on_host(self) -> HostBuffer:
        return HostBuffer()

    def begin(self, runner: Any) -> Any:
        """Have the model read each prompt once, whatever the number of its rows."""
        self._within = getattr(runner, "_within", None)
        prompts, starts = [request.prompt for request in self.requests], {}
        if any(prompt.own_start for prompt in prompts):
            starts["decoder_start_token_id"] = [prompt.history[0] for prompt in prompts]
        return check_logits(runner.start([one.ids for one in prompts], **starts), len(prompts))

    def answer(self, logits: Any, /) -> tuple[Array, Array]:
        """Step under the caller's mask, and say whose rows fail."""
        mask_fn = self.requests[0].mask_fn
        mask = None if mask_fn is None else mask_fn(self.owners(), self.sequences())
        try:
            return self.choose(self._on_host(logits), mask)
        except LogitsError as error:
            prompts = self.owners()[error.rows].tolist()
            error.add_note(f"The live rows {show(error.rows)} belong to prompts {show(prompts)}.")
            raise


@dataclasses.dataclass
class Sample:
    """One of a request's samples, as far as it has come."""

    request: Request
    number: int
    reason: FinishReason | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    reports: Reports = dataclasses.field(default_factory=Reports)
    # The state of its stages, while the core has no row for it.
    trail: bytes = b""
    memory: user_stages.Memory | None = None

    def __post_init__(self) -> None:
        self.cursor = self.request.cursor()
        self._watch = self.request.loop_watch()

    def sequences(self) -> list[Array]:
        """Return its one row, prompt included."""
        return [np.concatenate([self.request.prompt.history, np.array(self.tokens, np.int64)])]

    def add(self, token: int) -> Token:
        request, tokens = self.request, self.tokens
        tokens.append(token)
        if self._watch is not None:
            self._watch = self._watch.after(tokens)
        self.reason = request.reason_to_end(tokens, self._watch)
        if self.reason is None and len(tokens) >= request.limit:
            self.reason = request.full
        if self.cursor is not None:
            self.cursor = None if self.reason else self.cursor.after(token)
        logprob = request.reporting.logprobs(self.reports)[-1] if request.reporting.kind else None
        return Token(request.index, self.number, token, logprob, self.reason)

    def result(self) -> Generation:
        bare = Generation(self.tokens, self.reason or "length")
        return self.request.reporting.generation(bare, self.reports)


class Samples(Choosing):
    """Independent samples, greedy or drawn. All their rows go to the core in one call.

    A prompt's row forks into its samples at the first step, unless the model has `forked` it.
    """

    def __init__(self, requests: Sequence[Request], *, forked: bool = False) -> None:
        self.requests, self.rows = requests, _core.Rows()
        self.events: list[Token] = []
        self._open: dict[Request, list[Sample]] = {}
        self.live: list[Sample] = []
        self.join([Sample(request, number) for request in requests for number in request.samples])
        # The model's row that each live row reads, while some still share one.
        self._sources: Array | None = None
        if len(self.live) > len(requests) and not forked:
            self._sources = np.arange(len(requests)).repeat([len(r.samples) for r in requests])

    def __len__(self) -> int:
        return len(self.live)

    def join(self, samples: list[Sample]) -> None:
        """Add rows after the live ones."""
        if not samples:
            return
        begun = any(row.tokens for row in samples)
        generated = [np.array(row.tokens, np.int64) for row in samples] if begun else []
        rows_of([(row.request, row.number) for row in samples], generated, self.rows)
        if any(row.memory for row in samples):
            earlier = self.rows.each_memory()[: len(self.live)]
            self.rows.set_memories(earlier + [row.memory for row in samples])
        for row in samples:
            if row.trail:
                self.rows.set_trail(len(self.live), row.trail)
            self.live.append(row)
            self._open.setdefault(row.request, []).append(row)

    def pop(self) -> Sample:
        """Take out the last row, which is its request's only one. It can join again."""
        row = self.live[-1]
        row.trail, row.memory = self.rows.each_trail()[-1], self.rows.each_memory()[-1]
        self.keep(range(len(self.live) - 1))
        del self._open[row.request]
        return row

    def owners(self) -> Array:
        return np.array([row.request.index for row in self.live], np.int64)

    def sequences(self) -> list[Array]:
        rows = zip(self.live, self.rows.each_generated(), strict=True)
        return [np.concatenate([row.request.prompt.history, tokens]) for row, tokens in rows]

    def choose(self, logits: Any, mask: Any, names: Sequence[int] = ()) -> tuple[Array, Array]:
        """Draw. Errors call the live rows by `names`, if there are any."""
        parents = np.arange(len(self.live)) if self._sources is None else self._sources
        if self._sources is not None:
            logits = picked(logits, parents)
        if (mask := self.mask(logits, mask)) is not None and self._within:
            logits = self._within(parents, mask)
        tokens = self._draw(logits, mask, names, range(len(self.live)))
        self._sources = None
        return self._added(tokens, parents)

    def choose_some(self, places: list[int], logits: Any, mask: Any) -> tuple[Array, Array]:
        """Draw for the live rows at these places, which alone have logits. Others get -1."""
        mask = mask_of([self.live[place].cursor for place in places], mask, tuple(logits.shape))
        waits, sources = np.ones(len(self.live), bool), np.zeros(len(self.live), np.int64)
        waits[places], sources[places] = False, np.arange(len(places))
        self.rows.set_finished(waits)  # which the core passes over
        spread = picked(logits, sources), None if mask is None else mask[sources]
        tokens = self._draw(*spread, sources.tolist(), places)
        self.rows.set_finished(np.zeros_like(waits))
        return self._added(np.where(waits, -1, tokens), np.arange(len(waits)))

    def _added(self, tokens: Array, parents: Array) -> tuple[Array, Array]:
        if any(memories := self.rows.each_memory()):
            self.rows.set_memories(list(map(user_stages.latest, memories)))
        pairs = zip(self.live, tokens.tolist(), strict=True)
        self.events = [row.add(token) for row, token in pairs if token >= 0]
        going = [place for place, row in enumerate(self.live) if row.reason is None]
        self.keep(going)
        return tokens[going], parents[going]

    def mask(self, logits: Any, given: Any = None) -> Any:
        """Return what the live rows' constraints leave of a mask for their logits."""
        return mask_of([row.cursor for row in self.live], given, tuple(logits.shape))

    def _draw(self, logits: Any, mask: Any, names: Sequence[int], places: Sequence[int]) -> Any:
        """Return a token for each live row, and report on those at these places."""
        kind, top, keeps = self.live[0].request.reporting
        if kind is None and not keeps:
            return core.draw(self.rows, logits, mask, advance=True, names=names)
        # A draw reports on one distribution, and the model's own may take a second look.
        own, processed = unguided(logits), keeps or kind != "raw"
        again = kind == "both" or (kind == "raw" and (processed or own is not None))
        if not processed:
            open_blas()
        how = True, 0 if again else top, processed, keeps
        tokens, logprobs, *best, kept = core.run(self.rows.draw, logits, mask, *how, names=names)
        columns = {"processed" if processed else "raw": logprobs.tolist(), "kept": kept}
        if again:
            drawn = np.zeros_like(tokens)
            drawn[places] = tokens[places]
            raw, *best = raw_logprobs(own or logits, drawn, top)
            columns["raw"] = raw.tolist()
        tops = zip(*(part.tolist() for part in best), strict=True)
        columns["tops"] = [dict(zip(*row, strict=True)) for row in tops] if top else None
        for name, column in columns.items():
            for place in places if column else ():
                getattr(self.live[place].reports, name).append(column[place])
        return tokens

    def keep(self, places: Sequence[int]) -> None:
        """Go on with only the live rows at these places, which are in order."""
        if len(places) < len(self.live):
            self.live = [self.live[place] for place in places]
            core.keep(self.rows, places)

    def ended(self) -> list[Outcome]:
        """Hand back the requests that ended in the last step."""
        going = {row.request for row in self.live}
        over = [request for request in self._open if request not in going]
        return [Outcome(r, list(map(Sample.result, self._open.pop(r)))) for r in over]


class Beams(BeamSearch, Choosing):
    """One beam search for each request."""

    events = ()

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests, first = requests, requests[0]
        assert first.beams is not None
        rows = rows_of([(request, 0) for request in requests])
        readers = (request.prompt.reader for request in requests)
        self._start(rows, first.beams, first.reporting, stop_fn=None)
        self._asks_candidates = any(r.stop_fn or r.loops for r in requests) or any(
            reader and reader.stops for reader in readers
        )
        self._watches = [request.loop_watch() for request in requests]  # of the live rows
        self._next_watches: dict[tuple[int, int], LoopWatch | None] = {}  # by row and token
        self._cursors: list[Cursor | None] = [request.cursor() for request in requests]
        # Under guidance, for each step the model's own logprobs by row and token.
        self._own: list[dict[tuple[int, int], float]] = []

    def choose(
        self, logits: Any, mask: Any, stops: Any = None, names: Sequence[int] = ()
    ) -> tuple[Array, Array]:
        """Step under the rows' constraints."""
        own = unguided(logits) if self._reporting.kind in ("raw", "both") else None
        known = len(self._nodes()) if own else 0
        if (mask := self.mask(logits, mask)) is not None and self._within:
            logits = self._within(np.arange(len(self)), mask)
        rows = self._step(logits, mask, stops, names)
        if self._asks_candidates:
            tokens, parents = (part.tolist() for part in rows)
            self._watches = [self._next_watches[pair] for pair in zip(parents, tokens, strict=True)]
            self._next_watches.clear()
        self._cursors = children(self._cursors, *rows) if any(self._cursors) else []
        if own is not None:
            new = self._nodes()[known:]
            raw, _, _ = raw_logprobs(own[new["row"]], new["token"].astype(np.int64), 0)
            self._own.append(dict(zip(new[["row", "token"]].tolist(), raw.tolist(), strict=True)))
        return rows

    def mask(self, logits: Any, given: Any = None) -> Any:
        """Return what the live rows' constraints leave of a mask for their logits."""
        return mask_of(self._cursors, given, tuple(logits.shape))

    def _raw(self, nodes: Array) -> list[float]:
        places = zip(self._own, nodes[["row", "token"]].tolist(), strict=False)
        return [step[place] for step, place in places] or super()._raw(nodes)

    def __len__(self) -> int:
        return len(self._tree)

    @property
    def width(self) -> int:
        """The most rows that it can have."""
        return len(self.requests) * self._options.num_beams

    def _ends(self, prompt: int, row: int, generated: MutableSequence[int], token: int) -> bool:
        generated.append(token)  # for a moment, as a copy would cost the row's length
        try:
            watch = self._watches[row]
            if watch is not None:
                watch = watch.after(generated)
            self._next_watches[row, token] = watch
            return self.requests[prompt].reason_to_end(generated, watch) is not None
        finally:
            generated.pop()

    def _name(self, prompt: int) -> int:
        return self.requests[prompt].index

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
