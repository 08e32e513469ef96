"""Which state of the pool holds a model's convolutions and recurrences after which token."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pydecode._engine.runners.packing import NO_STATE, Segments
from pydecode._engine.runners.tree import Slots, Suffix, last_slot
from pydecode._inputs.arrays import Array

# Copies a state of the pool: from, to.
Move = Callable[[int, int], None]


class RecurrentStates:
    """Gives states to some slots of a prefix tree. It holds no tensor.

    Attributes
    ----------
    extent
        How many of the pool's first states the last `plan` needs.
    """

    def __init__(self) -> None:
        self._state_after: dict[int, int] = {}  # by slot
        self.extent = 0

    def __contains__(self, slot: int) -> bool:
        return slot in self._state_after

    def after(self, slots: Slots) -> int:
        """Return the state at a sequence's end, or `NO_STATE` if that is not kept."""
        return self._state_after.get(last_slot(slots), NO_STATE)

    def forget(self, slots: Slots) -> None:
        """Take note that these slots now stand for other tokens."""
        for slot in slots.tolist():
            self._state_after.pop(slot, None)

    def free_states(self) -> Iterator[int]:
        """Yield the states that are not in use, from the lowest. They stay free."""
        in_use = set(self._state_after.values())
        return itertools.filterfalse(in_use.__contains__, itertools.count())

    def plan(self, suffixes: Sequence[Suffix], kept: Sequence[Slots], move: Move) -> Segments:
        """Say how states pass through these suffixes, if they are read end to end.

        Afterwards only the `kept` sequences have one. The last segment to start from any other
        state works in it, so a row's step moves nothing, and a fork makes one copy less than it has
        branches. First, states `move` into the gaps that others have left, so the pool can shrink.
        """
        kept_slots = set(map(last_slot, kept))
        readers = collections.Counter(last_slot(suffix.before) for suffix in suffixes)
        stops = kept_slots | readers.keys()
        self._state_after = {slot: at for slot, at in self._state_after.items() if slot in stops}
        self._close_gaps(len(kept_slots), move)
        free_states = self.free_states()
        self.extent = max(self._state_after.values(), default=-1) + 1

        rows = []
        end = 0
        for suffix in suffixes:
            start = last_slot(suffix.before)
            for length, stop in _runs(suffix.new_slots, stops):
                source = self._state_after.get(start, NO_STATE)
                readers[start] -= 1
                if stop not in self._state_after:
                    is_spent = source != NO_STATE and not readers[start] and start not in kept_slots
                    target = self._state_after.pop(start) if is_spent else next(free_states)
                    self._state_after[stop] = target
                    self.extent = max(self.extent, target + 1)
                end += length
                rows.append((end, source, self._state_after[stop]))
                start = stop
                readers[start] += 1  # the suffix's next run, if it has one
            readers[start] -= 1
        return Segments(*np.array(rows, np.int32).T.copy())

    def _close_gaps(self, needed_count: int, move: Move) -> None:
        count = max(needed_count, len(self._state_after))
        outside = [slot for slot, state in self._state_after.items() if state >= count]
        for slot, free_state in zip(outside, self.free_states(), strict=False):
            move(self._state_after[slot], free_state)
            self._state_after[slot] = free_state


def _runs(slots: Slots, stops: set[int]) -> Iterator[tuple[int, int]]:
    """Cut slots after each of the `stops`, and yield the length and last slot of each piece."""
    first = 0
    for end, slot in enumerate(slots.tolist(), 1):
        if slot in stops or end == len(slots):
            yield end - first, slot
            first = end


def segments_between(whole: Segments, first: int, end: int) -> Segments:
    """Return the segments of the tokens from `first` up to `end`, for a call of their own."""
    first_segment = np.searchsorted(whole.ends, first, side="right")
    end_segment = np.searchsorted(whole.ends, end, side="left") + 1
    ends, sources, targets = (array[first_segment:end_segment] for array in whole)
    its_first_token = whole.ends[first_segment - 1] if first_segment else 0
    if its_first_token < first:  # an earlier call has left its state half-way
        sources = np.concatenate([targets[:1], sources[1:]])
    return Segments((np.minimum(ends, end) - first).astype(np.int32), sources, targets)


def one_token_each(sources: Array, targets: Array) -> Segments:
    """Return the segments of a call in which each token is from another sequence."""
    ends = np.arange(1, len(sources) + 1, dtype=np.int32)
    return Segments(ends, sources.astype(np.int32), targets.astype(np.int32))
