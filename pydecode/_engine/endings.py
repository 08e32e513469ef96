"""What ends a row: stop strings or sequences, whose number does not count in a step, and loops."""

import bisect
import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Endings:
    """Byte strings, or tuples of tokens. None is empty."""

    def __init__(self, endings: Iterable[Any] = ()) -> None:
        self._all = frozenset(endings)
        self._sorted = sorted(self._all)
        lengths = collections.defaultdict(set)
        for ending in self._all:
            lengths[ending[-1]].add(len(ending))
        self._lengths = {last: sorted(own, reverse=True) for last, own in lengths.items()}

    def __len__(self) -> int:
        return len(self._all)

    def reach(self, last: int) -> int:
        """Return the length of the longest that ends with this item, or 0."""
        return self._lengths.get(last, (0,))[0]

    def longest(self, items: Any, end: int) -> int:
        """Return the length of the longest that ``items[:end]`` ends with, or 0."""
        for length in self._lengths.get(items[end - 1], ()):
            if length <= end and items[end - length : end] in self._all:
                return length
        return 0

    def may_grow(self, items: Any) -> bool:
        """Say whether a longer one begins with these items."""
        place = bisect.bisect_right(self._sorted, items)
        return place < len(self._sorted) and self._sorted[place][: len(items)] == items


class Loops(NamedTuple):
    """The patterns that count as a loop when they come `min_count` times in a row."""

    max_pattern_size: int
    min_pattern_size: int
    min_count: int

    def watch(self, min_tokens: int = 0) -> "LoopWatch":
        """Return the watch of a row with no tokens, in which no loop counts before `min_tokens`."""
        ranges = []
        least = self.min_pattern_size
        while least <= self.max_pattern_size:
            sizes = range(least, min(2 * least, self.max_pattern_size + 1))
            ranges.append((max(least * self.min_count, min_tokens), sizes))
            least *= 2
        return LoopWatch(self.min_count, ranges, next_look=ranges[0][0])


class LoopWatch(NamedTuple):
    """Looks for a loop at the end of one row, but only where there could be one.

    The pattern sizes are split into ranges that double. A look at a range costs about as many
    steps as its loops have tokens, and tells how many more tokens the nearest of them needs, which
    is mostly as many again. So each range costs a constant for each token of the row.
    """

    min_count: int
    ranges: list[tuple[int, range]]  # the row's length at which to look next, and the sizes
    next_look: int
    in_loop: bool = False

    def after(self, tokens: Sequence[int]) -> "LoopWatch":
        """Return the watch of the row once it has grown to these tokens."""
        length = len(tokens)
        if length < self.next_look:
            return self
        ranges = []
        for due, sizes in self.ranges:
            if due > length:
                ranges.append((due, sizes))
            else:
                ranges.append((length + _tokens_to_loop(tokens, sizes, self.min_count), sizes))
        next_look = min(due for due, _ in ranges)
        return LoopWatch(self.min_count, ranges, next_look, in_loop=next_look <= length)


def _tokens_to_loop(tokens: Sequence[int], sizes: range, count: int) -> int:
    """Return the fewest further tokens that can complete a loop of one of these sizes, or 0."""
    backwards = tokens[-count * sizes[-1] :][::-1]
    # The Z algorithm: `matches[size]` tokens at the end equal those that stand `size` before them.
    matches = [0] * sizes.stop
    known_from = known_to = 0
    for size in range(1, sizes.stop):
        matched = min(matches[size - known_from], known_to - size) if size < known_to else 0
        while size + matched < len(backwards) and backwards[matched] == backwards[size + matched]:
            matched += 1
        matches[size] = matched
        if size + matched > known_to:
            known_from, known_to = size, size + matched
    return max(min((count - 1) * size - matches[size] for size in sizes), 0)
