"""Which window slot holds which token's keys and values, in the layers with a sliding window."""

from collections.abc import Sequence

import numpy as np

from pydecode._engine.runners.tree import Slots, Suffix

# In place of a window slot.
_MISSING = -1
_PROMISED = -2  # its token is among those that are about to be read


class WindowSlots:
    """Gives window slots to the slots of a prefix tree that can still be seen. It holds no tensor.

    Attributes
    ----------
    extent
        How many of the pool's first window slots are needed.
    """

    def __init__(self, window: int) -> None:
        self._window = window
        self._of_slot = np.empty(0, np.int32)
        # For each slot: the last place in the read that goes on from a window in which it lies.
        self._needed_until = np.empty(0, np.int64)
        self.extent = 0

    def forget(self, slots: Slots) -> None:
        """Take note that these slots now stand for other tokens. Each must come here first."""
        lacking = int(slots.max(initial=-1)) + 1 - len(self._of_slot)
        if lacking > 0:
            more = np.full(lacking + len(self._of_slot), _MISSING, np.int32)
            self._of_slot = np.concatenate([self._of_slot, more])
        self._of_slot[slots] = _MISSING

    def promise(self, slots: Slots) -> None:
        """Take note that these tokens will be read before any that are planned after them."""
        self._of_slot[slots[self._of_slot[slots] == _MISSING]] = _PROMISED

    def intact_length(self, slots: Slots) -> int:
        """Return the longest start of a sequence whose next token would find its whole window."""
        missing = np.flatnonzero(self._of_slot[slots] == _MISSING)
        if not len(missing):
            return len(slots)
        lengths = np.append(missing, len(slots))
        is_intact = np.diff(lengths, prepend=-self._window) >= self._window
        return int(lengths[is_intact][-1])

    def plan(self, suffixes: Sequence[Suffix], kept: Sequence[Slots]) -> None:
        """Get ready to read suffixes end to end, after which the `kept` sequences go on."""
        self._needed_until = np.full(len(self._of_slot), -1)
        first = 0
        for suffix in suffixes:
            self._needed_until[suffix.before[-self._window :]] = first
            first += suffix.length
        visible = np.concatenate([slots[-self._window :] for slots in kept])
        self._needed_until[visible[visible < len(self._of_slot)]] = first  # some may be unread

    def assign(self, new_slots: Slots, first: int, going_on_from: Slots) -> None:
        """Make room for the plan's tokens from place `first` on, and free what none will see."""
        is_needed = self._needed_until >= first
        is_needed[new_slots] = True
        is_needed[going_on_from[-self._window :]] = True
        self._of_slot[~is_needed] = _MISSING
        lacking = np.unique(new_slots[self._of_slot[new_slots] < 0])
        self._of_slot[lacking] = self.free_slots(len(lacking))
        self.extent = int(self._of_slot.max()) + 1

    def free_slots(self, count: int) -> Slots:
        """Return the lowest window slots that are not in use. They stay free."""
        is_free = np.ones(self.extent + count, bool)
        is_free[self._of_slot[self._of_slot >= 0]] = False
        return np.flatnonzero(is_free)[:count].astype(np.int32)

    def table(self, slots: Slots) -> Slots:
        """Return the window slots of these slots. One that is out of sight gets any."""
        return np.maximum(self._of_slot.take(slots, mode="clip"), 0)
