"""The two orders in which requests wait: for continuous batching, and for static batches."""

import collections
from collections.abc import Sequence

from pydecode._engine.request import Request
from pydecode._engine.runner import SequenceGroup


def by_shared_prefix(requests: Sequence[Request], batch_size: int | None) -> list[Request]:
    """Sort requests so that those whose prompts begin alike follow each other.

    A request that may take more steps than the whole call otherwise would comes first, since it
    would be left to run on alone.
    """
    ordered = sorted(requests, key=lambda request: request.prompt.sort_key)
    if batch_size is None:
        return ordered
    steps = sum(request.limit * len(request.samples) for request in requests) / batch_size
    longest = [request for request in ordered if request.limit > steps]
    return longest + [request for request in ordered if request.limit <= steps]


def longest_first(requests: Sequence[Request]) -> list[Request]:
    """Sort requests by kind, and then so that prompts of like length follow each other.

    The longest come first, so that a lack of memory shows at once.
    """

    def length_and_tokens(request: Request) -> tuple[int, int, list[int], list[int]]:
        prompt = request.prompt
        decoder_ids = prompt.history.tolist()
        encoder_ids = [] if prompt.start is None else prompt.ids.tolist()
        return len(decoder_ids), len(encoder_ids), decoder_ids, encoder_ids

    return by_kind(sorted(requests, key=length_and_tokens, reverse=True))


def by_kind(requests: Sequence[Request]) -> list[Request]:
    """Bring requests of one kind together, in their order. Those with guidance come last."""
    of_kind = collections.defaultdict(list)
    for request in sorted(requests, key=lambda request: request.guidance is not None):
        of_kind[request.kind].append(request)
    return [request for alike in of_kind.values() for request in alike]


def in_groups(requests: Sequence[Request], most_samples: int | None) -> list[SequenceGroup]:
    """Split each request into groups of at most so many samples. Beams are never split."""
    groups = []
    for request in requests:
        samples = request.samples
        size = len(samples) if request.beams or most_samples is None else most_samples
        firsts = range(0, len(samples), size)
        groups += [SequenceGroup(request, samples[first : first + size]) for first in firsts]
    return groups
