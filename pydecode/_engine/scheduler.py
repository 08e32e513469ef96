"""The one decoding loop: admit requests, run the model, step their search, hand back what ended."""

import collections
import dataclasses
import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydecode._engine.continuous import Continuous, in_order
from pydecode._engine.drafted import Drafted
from pydecode._engine.drafters import Drafter, drafter_for, is_from_draft, read_draft
from pydecode._engine.guided import Guided
from pydecode._engine.request import Prompt, Request, needs_only_tokens
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import check_logits, for_drafts, opened
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.searches import Beams, Given, Outcome, Samples, Search
from pydecode._engine.team import torchs_team
from pydecode._inputs.runner_options import read_batch_size
from pydecode._rows.settings import Reports
from pydecode._rows.user_stages import message_of
from pydecode.results import Generation, Token

# So many continuations of one prompt count as one row, for a scorer that reads the prompt once.
_CHOICES_IN_A_ROW = 16
_LITTLE_PADDING = 2048  # tokens in a batch
_NO_MEMORY = re.compile(
    r"out ?of ?memory|(can.{1,3}t|not) allocate|bad_alloc|_ALLOC_", re.IGNORECASE
)


class Progress(NamedTuple):
    """What one step gave."""

    events: Sequence[Token]
    ended: Sequence[Outcome]


def drive(runner: Any, search: Search) -> Iterator[None]:
    """Run the model and a search in turns, and pause after each step."""
    with torchs_team():
        tokens, parents = search.answer(search.begin(runner))
    advance = search.advance if isinstance(search, Continuous) else None
    starts = getattr(runner, "_times_started", None)  # which a transformers model counts
    yield
    while len(tokens):
        if getattr(runner, "_times_started", None) != starts:
            raise RuntimeError(
                "the model was started again while this generation was open, and has lost its "
                "rows. Give each generation in progress a Model of its own."
            )
        with torchs_team():
            logits = (advance or runner.advance)(tokens, parents)
            tokens, parents = search.answer(check_logits(logits, len(tokens)))
        del logits
        yield


def schedule(
    runner: Any,
    requests: Sequence[Request],
    batch_size: int | None = None,
    draft: Any = None,
    *,
    alone: bool = False,
    read_by_user: bool = False,
) -> Iterator[Progress]:
    """Decode requests, as far as the steps are read.

    Without `batch_size`, they are those of one call, and run together in their order if that does
    not waste much padding. With `alone`, a search that fails or runs out of memory is tried again
    in halves, until the request at fault fails alone. Its outcome says why. `draft` is from
    `read_draft`. With `read_by_user`, the user's code runs wherever this yields.
    """
    if idle := [_without_tokens(request) for request in requests if not request.limit]:
        yield Progress((), idle)
    if not (running := [request for request in requests if request.limit]):
        return
    runner = opened(runner)
    drafting = _drafting(runner, running, draft)
    runners = {"drafted": drafting or runner, "plain": runner, "guided": runner}
    undrafted: set[Request] = set()

    def way_of(request: Request) -> str:
        is_drafted = drafting and _may_draft(request) and request not in undrafted
        return "guided" if request.guidance else "drafted" if is_drafted else "plain"

    waiting = collections.deque(
        batch
        for way, own in runners.items()
        if (kind := [request for request in running if way_of(request) == way])
        for batch in _batches(own, kind, batch_size)
    )
    while waiting and (batch := waiting.popleft()):
        first, unfinished = batch[0], dict.fromkeys(batch)
        own = runners[way := way_of(first)]
        # Those that have yet to run.
        queue = collections.deque(batch if isinstance(own, PackedRunner) else ())
        try:
            drafter = drafter_for(draft) if way == "drafted" else None
            search = _search(own, batch, queue, batch_size, drafter)
            has_user_code = read_by_user or calls_user_code(batch, drafter)
            if isinstance(own, PackedRunner):
                own.after_user_code()  # a run keeps its runner while it reads more prompts
                own.defer(on=needs_only_tokens(batch) and not has_user_code)
                if not has_user_code:
                    own.expect_no_user_code()
            for _ in drive(Guided(own, batch) if first.guidance else own, search):
                if first.on_token is not None:
                    for event in search.events:
                        first.on_token(event)
                ended = search.ended()
                for outcome in ended:
                    del unfinished[outcome.request]
                yield Progress(search.events, ended)
                if has_user_code and isinstance(own, PackedRunner):
                    own.after_user_code()
        except Exception as error:
            is_theirs = isinstance(error, ValueError) or _is_out_of_memory(error)
            if not (alone and is_theirs) or is_from_draft(error):
                raise
            later = set(queue)
            suspects = [one for one in unfinished if one not in later] or [queue.popleft()]
            # Alone among others that wait, a request may have failed as one of them joined.
            retries = _halves(suspects) or [suspects] * (len(batch) > 1)
            if not retries and way == "drafted":  # the model may have refused a mere guess
                undrafted.add(first)
                retries = [suspects]
            waiting.extendleft(reversed([*retries, *[list(queue)] * bool(queue)]))
            if not retries:
                cause = ("" if isinstance(error, ValueError) else "out of memory: ") + message_of(
                    error
                )
                yield Progress((), [Outcome(first, error=cause)])


def calls_user_code(requests: Iterable[Request], drafter: Drafter | None = None) -> bool:
    """Say whether decoding calls a function of the user's, which could edit the model."""
    if drafter is not None and drafter.runs_user_code:
        return True
    for request in requests:
        callbacks = request.on_token, request.stop_fn, request.mask_fn
        if any(map(callable, (*callbacks, *(request.config.order or ())))):
            return True
    return False


def _search(
    runner: Any, batch: list[Request], queue: Any, size: int | None, drafter: Drafter | None
) -> Continuous | Given | Beams | Samples:
    if not isinstance(runner, PackedRunner):
        return (Given if batch[0].prompt.given else Beams if batch[0].beams else Samples)(batch)
    return Continuous(queue, size) if drafter is None else Drafted(queue, size, drafter)


def _may_draft(request: Request) -> bool:
    is_continued = request.prompt.start is None and len(request.prompt.ids) > 0
    return is_continued and not (request.beams or request.guidance)


def _drafting(runner: Any, requests: list[Request], draft: Any) -> PackedRunner | None:
    """Return the runner for drafts, if they are asked for. Say where they cannot be used."""
    drafting = None if draft is None else for_drafts(runner)
    if draft is not None and not (drafting and all(map(_may_draft, requests))):
        where = "beam search, distinct samples, guidance, an encoder or an empty prompt"
        if not drafting:
            where = "this model, which is neither a function nor run by the packed runner"
        warnings.warn(f"draft has no effect with {where}. The tokens are the same.", stacklevel=1)
    return drafting


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch has no class of error for it."""
    said = isinstance(error, RuntimeError) and _NO_MEMORY.search(f"{error!r}")
    return isinstance(error, MemoryError) or bool(said)


def _halves(requests: list[Request]) -> list[list[Request]]:
    """Split the requests of a search that failed, or else the samples of its one request."""
    if len(requests) > 1:
        return [requests[: len(requests) // 2], requests[len(requests) // 2 :]]
    if requests[0].beams or len(samples := requests[0].samples) < 2:
        return []
    parts = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    return [[dataclasses.replace(requests[0], samples=part)] for part in parts]


def results(
    runner: Any, requests: Sequence[Request], batch_size: Any = None, draft: Any = None
) -> list[list[Generation]]:
    """Decode the requests of one call, and return the results of each."""
    found: dict[int, dict[int, Generation]] = {request.index: {} for request in requests}
    for step in schedule(runner, requests, read_batch_size(batch_size), read_draft(draft)):
        for one in step.ended:
            found[one.request.index].update(zip(one.request.samples, one.results(), strict=False))
    return [[own[number] for number in sorted(own)] for own in found.values()]


def events(
    runner: Any,
    requests: Sequence[Request],
    batch_size: Any = None,
    draft: Any = None,
    *,
    read_by_user: bool = True,
) -> Iterator[Token]:
    """Decode the requests of one call, and yield each token as it is drawn."""
    size, draft = read_batch_size(batch_size), read_draft(draft)
    steps = schedule(runner, requests, size, draft, read_by_user=read_by_user)
    return (event for step in steps for event in step.events)


def scores(runner: Any, prompts: list[Prompt], size: int) -> Iterator[tuple[int, Any, bool]]:
    """Yield each prompt's place, its given tokens' logprobs, and whether they are the best ones."""
    lengths = [len(prompt.given or ()) for prompt in prompts]
    requests = resolve(prompts, max_new_tokens=lengths, stream=0, logprobs="raw")
    for step in schedule(runner, requests, size):
        yield from ((one.request.index, one.found[0].logprobs, one.is_greedy) for one in step.ended)


def _without_tokens(request: Request) -> Outcome:
    scores = [0.0] if request.beams else [None] * len(request.samples)
    report = request.reporting.generation
    return Outcome(
        request, [report(Generation([], "length", score), Reports()) for score in scores]
    )


def _batches(runner: Any, requests: list[Request], size: int | None) -> Iterable[list[Request]]:
    """Return the requests of each search. That of a packed runner admits its own."""
    if isinstance(runner, PackedRunner):
        return [in_order(runner, requests, size)]
    if hasattr(runner, "shares_prompts"):
        return _with_choices(requests, size or len(requests))
    pads, lengths = hasattr(runner, "_pads_rows"), list(map(_length, requests))
    if size is None and not (pads and _is_mostly_padding(max(lengths), len(lengths), sum(lengths))):
        return [requests]
    return _admit(requests, size or sys.maxsize, pads)


def _length(request: Request) -> int:
    return len(request.prompt.ids) + len(request.prompt.given or ())


def _is_mostly_padding(width: int, rows: int, tokens: int) -> bool:
    return width * rows > 1.5 * tokens + _LITTLE_PADDING


def _with_choices(requests: Sequence[Request], size: int) -> Iterator[list[Request]]:
    """Yield batches of `size` prompts, each with its continuations, in sorted order."""
    keyed = sorted((request.prompt.sort_key, place) for place, request in enumerate(requests))
    rows = []
    for _, group in itertools.groupby(keyed, lambda item: item[0][0]):
        while row := [requests[place] for _, place in itertools.islice(group, _CHOICES_IN_A_ROW)]:
            rows.append(row)
    for start in range(0, len(rows), size):
        yield list(itertools.chain(*rows[start : start + size]))


def _admit(requests: Sequence[Request], size: int, pads: bool) -> Iterator[list[Request]]:
    """Yield batches of at most `size` rows, whose prompts are of like length.

    The longest come first, so that a lack of memory shows at once. Samples are spread over
    batches if need be, but a prompt's beams never are. If the runner `pads`, a long prompt does
    not share a batch with many short ones.
    """
    groups = collections.defaultdict(list)
    reads = {request: (*map(len, request.prompt.read), request.prompt.read) for request in requests}
    for request in sorted(requests, key=reads.__getitem__, reverse=True):
        each = len(request.samples) if request.beams else size
        for start in range(0, len(request.samples), each):
            part = dataclasses.replace(request, samples=request.samples[start : start + each])
            groups[request.beams, request.reporting].append(part)
    for group in groups.values():
        batch: list[Request] = []
        used = width = tokens = 0
        for request in group:
            rows = request.beams.num_beams if request.beams else len(request.samples)
            if batch and request.prompt.given and request.prompt.read == batch[-1].prompt.read:
                rows = 0  # choices that differ in their last token share a row
            length = _length(request)
            is_wasteful = _is_mostly_padding(
                max(width, length), used + rows, tokens + rows * length
            )
            if batch and (used + rows > size or (pads and is_wasteful)):
                yield batch
                batch, used, width, tokens = [], 0, 0, 0
            batch.append(request)
            used, width, tokens = used + rows, max(width, length), tokens + rows * length
        yield batch
