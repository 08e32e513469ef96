"""What ends a row besides EOS: stop strings, stop sequences, and loops of repeated tokens."""

import bisect
import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Ending = bytes | tuple[int, ...]


class Endings:
    """A set of stop strings as bytes, or of stop sequences as tuples of tokens. None is empty.

    They are indexed by their last item, so a step costs the same however many there are.
    """

    def __init__(self, endings: Iterable[Ending] = ()) -> None:
        self._all = frozenset(endings)
        self._sorted = sorted(self._all)
        lengths_by_last = collections.defaultdict(set)
        for ending in self._all:
            lengths_by_last[ending[-1]].add(len(ending))
        self._lengths_by_last = {  # the longest first
            last: sorted(lengths, reverse=True) for last, lengths in lengths_by_last.items()
        }

    def __len__(self) -> int:
        return len(self._all)

    def max_length_ending_in(self, last: int) -> int:
        """Return the length of the longest ending whose last byte or token is this one, or 0."""
        lengths = self._lengths_by_last.get(last)
        return lengths[0] if lengths else 0

    def longest_match(self, items: Ending, end: int) -> int:
        """Return the length of the longest ending that ``items[:end]`` ends with, or 0."""
        for length in self._lengths_by_last.get(items[end - 1], ()):
            if length <= end and items[end - length : end] in self._all:
                return length
        return 0

    def is_proper_prefix(self, items: Ending) -> bool:
        """Say whether an ending begins with these items and is longer."""
        following = bisect.bisect_right(self._sorted, items)
        return following < len(self._sorted) and self._sorted[following][: len(items)] == items


class _LoopCheck(NamedTuple):
    """The row's length at which to look next for a loop with a pattern of one of these sizes."""

    due: int
    sizes: range


class Loops(NamedTuple):
    """The patterns that count as a loop when they come `min_count` times in a row."""

    max_pattern_size: int
    min_pattern_size: int
    min_count: int

    def watch(self, min_tokens: int = 0) -> "LoopWatch":
        """Return the watch of a row with no tokens, in which no loop counts before `min_tokens`."""
        checks = []
        smallest = self.min_pattern_size
        while smallest <= self.max_pattern_size:
            sizes = range(smallest, min(2 * smallest, self.max_pattern_size + 1))
            shortest_loop = smallest * self.min_count
            checks.append(_LoopCheck(due=max(shortest_loop, min_tokens), sizes=sizes))
            smallest *= 2
        return LoopWatch(self.min_count, checks, next_due=checks[0].due)


class LoopWatch(NamedTuple):
    """Looks for a loop at the end of one row, but only at lengths where there could be one.

    The pattern sizes are split into ranges that double. A check of a range costs about as many
    steps as its loops have tokens, and tells how many more tokens the nearest of them needs, which
    is mostly as many again. So each range costs a constant for each token of the row.
    """

    min_count: int
    checks: list[_LoopCheck]
    next_due: int  # that of the earliest check
    in_loop: bool = False

    def after(self, tokens: Sequence[int]) -> "LoopWatch":
        """Return the watch of the row once it has grown to these tokens."""
        length = len(tokens)
        if length < self.next_due:
            return self
        checks = []
        for check in self.checks:
            if check.due > length:
                checks.append(check)
            else:
                missing = _tokens_to_loop(tokens, check.sizes, self.min_count)
                checks.append(_LoopCheck(length + missing, check.sizes))
        next_due = min([check.due for check in checks])
        return LoopWatch(self.min_count, checks, next_due, in_loop=next_due <= length)


def _tokens_to_loop(tokens: Sequence[int], sizes: range, count: int) -> int:
    """Return the fewest further tokens that can complete a loop of one of these sizes, or 0."""
    backwards = tokens[-count * sizes[-1] :][::-1]
    repeated = _prefix_matches(backwards, sizes.stop)
    # In a loop, the last ``(count - 1) * size`` tokens each equal the one `size` before it.
    missing = min([(count - 1) * size - repeated[size] for size in sizes])
    return max(missing, 0)


def _prefix_matches(items: Sequence[int], stop: int) -> list[int]:
    """Return, for each shift under `stop`, how many items from there on repeat the first ones.

    This is the Z algorithm. The window is the match that reaches furthest: as it repeats the
    start, what is known of the start holds within it too.
    """
    matches = [0] * stop
    window_start = window_end = 0
    for shift in range(1, stop):
        matched = 0
        if shift < window_end:
            matched = min(matches[shift - window_start], window_end - shift)
        while shift + matched < len(items) and items[matched] == items[shift + matched]:
            matched += 1
        matches[shift] = matched
        if shift + matched > window_end:
            window_start, window_end = shift, shift + matched
    return matches
