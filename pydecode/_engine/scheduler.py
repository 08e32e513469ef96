"""The one decoding loop: admit requests, run the model, step their search, hand back what ended."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydecode._engine.continuous import Continuous, in_order
from pydecode._engine.packed_runner import PackedRunner
from pydecode._engine.request import Prompt, Request
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import check_logits, opened
from pydecode._engine.searches import Beams, Given, Outcome, Samples, Search
from pydecode._inputs.runner_options import read_batch_size
from pydecode.results import Generation, Token

# So many continuations of one prompt count as one row, for a scorer that reads the prompt once.
_CHOICES_IN_A_ROW = 16


class Progress(NamedTuple):
    """What one step gave."""

    events: Sequence[Token]
    ended: Sequence[Outcome]


def drive(runner: Any, search: Search) -> Iterator[None]:
    """Run the model and a search in turns, and pause after each step."""
    tokens, parents = search.answer(search.begin(runner))
    yield
    while len(tokens):
        tokens, parents = search.answer(check_logits(runner.advance(tokens, parents), len(tokens)))
        yield


def schedule(
    runner: Any, requests: Sequence[Request], batch_size: int | None = None, *, alone: bool = False
) -> Iterator[Progress]:
    """Decode requests, as far as the steps are read.

    Without `batch_size`, they are those of one call, and run together in their order. With
    `alone`, a request that cannot be decoded fails alone, and its outcome says why.
    """
    if idle := [_without_tokens(request) for request in requests if not request.limit]:
        yield Progress((), idle)
    if not (running := [request for request in requests if request.limit]):
        return
    runner = opened(runner)
    packed = isinstance(runner, PackedRunner)
    waiting = collections.deque(_batches(runner, running, batch_size))
    while waiting and (batch := waiting.popleft()):
        first, unfinished = batch[0], dict.fromkeys(batch)
        kind = Given if first.prompt.given else Beams if first.beams else Samples
        queue = collections.deque(batch if packed else ())  # those that have yet to run
        try:
            search = Continuous(queue, batch_size) if packed else kind(batch)
            for _ in drive(runner, search):
                if first.on_token is not None:
                    for event in search.events:
                        first.on_token(event)
                ended = search.ended()
                for outcome in ended:
                    del unfinished[outcome.request]
                yield Progress(search.events, ended)
        except ValueError as error:
            if not alone:
                raise
            if len(batch) == 1:
                yield Progress((), [Outcome(first, error=str(error))])
                continue
            later = set(queue)
            suspects = [[request] for request in unfinished if request not in later]
            waiting.extendleft(reversed([*suspects, *[list(queue)] * bool(queue)]))


def results(
    runner: Any, requests: Sequence[Request], batch_size: Any = None
) -> list[list[Generation]]:
    """Decode the requests of one call, and return the results of each."""
    found: dict[int, dict[int, Generation]] = {request.index: {} for request in requests}
    for step in schedule(runner, requests, read_batch_size(batch_size)):
        for one in step.ended:
            found[one.request.index].update(zip(one.request.samples, one.results(), strict=False))
    return [[own[number] for number in sorted(own)] for own in found.values()]


def events(runner: Any, requests: Sequence[Request], batch_size: Any = None) -> Iterator[Token]:
    """Decode the requests of one call, and yield each token as it is drawn."""
    steps = schedule(runner, requests, read_batch_size(batch_size))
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
    return Outcome(request, [report(Generation([], "length", score), [], []) for score in scores])


def _batches(runner: Any, requests: list[Request], size: int | None) -> Iterable[list[Request]]:
    """Return the requests of each search. That of a packed runner admits its own."""
    if isinstance(runner, PackedRunner):
        return [in_order(runner, requests, size)]
    if size is None:
        return [requests]
    return (_with_choices if hasattr(runner, "shares_prompts") else _admit)(requests, size)


def _with_choices(requests: Sequence[Request], size: int) -> Iterator[list[Request]]:
    """Yield batches of `size` prompts, each with its continuations, in sorted order."""
    keyed = sorted((request.prompt.sort_key, place) for place, request in enumerate(requests))
    rows = []
    for _, group in itertools.groupby(keyed, lambda item: item[0][0]):
        while row := [requests[place] for _, place in itertools.islice(group, _CHOICES_IN_A_ROW)]:
            rows.append(row)
    for start in range(0, len(rows), size):
        yield list(itertools.chain(*rows[start : start + size]))


def _admit(requests: Sequence[Request], size: int) -> Iterator[list[Request]]:
    """Yield batches of at most `size` rows, whose prompts are of like length.

    The longest come first, so that a lack of memory shows at once. Samples are spread over
    batches if need be, but a prompt's beams never are.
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
        used = 0
        for request in group:
            rows = request.beams.num_beams if request.beams else len(request.samples)
            if batch and request.prompt.given and request.prompt.read == batch[-1].prompt.read:
                rows = 0  # choices that differ in their last token share a row
            if batch and used + rows > size:
                yield batch
                batch, used = [], 0
            batch.append(request)
            used += rows
        yield batch
