"""The prefix tree: which token of which sequence each slot of a KV cache holds.

A slot has room for the keys and values of one token. They depend on that token and on all before
it, so each distinct prefix gets one slot, which all sequences that begin with it share. A sequence
is the array of its slots. Forking one, or reordering beams, moves no tensor.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydecode._inputs.arrays import Array

# The slots of a sequence's tokens, in order.
Slots = Array
NO_SLOTS: Slots = np.empty(0, np.int32)
# In place of a slot, for the empty prefix.
_ROOT = -1


def last_slot(slots: Slots) -> int:
    """Return the slot that stands for a whole sequence."""
    return int(slots[-1]) if len(slots) else _ROOT


class Suffix(NamedTuple):
    """A sequence, so many of whose last tokens the model reads."""

    slots: Slots
    length: int

    @property
    def before(self) -> Slots:
        """The prefix from which it goes on."""
        return self.slots[: -self.length]

    @property
    def new_slots(self) -> Slots:
        """The slots that are read."""
        return self.slots[-self.length :]


class PrefixTree:
    """Hands out slots, and counts references: a slot is freed with the last sequence that has it.

    It holds no keys or values. A new slot is unwritten until the model has read its token.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Free all slots."""
        # For each slot: its parent's slot and its token.
        self._edges: list[tuple[int, int]] = []
        # For each slot: how many children it has, and held sequences that end in it.
        self._references: list[int] = []
        self._slot_of_edge: dict[tuple[int, int], int] = {}
        self._free: list[int] = []  # a heap, so that the cache's low end fills first
        self._unwritten: set[int] = set()
        self._extent = 0  # no slot from here on is in use

    def __len__(self) -> int:
        """Count the slots that are in use."""
        return len(self._edges) - len(self._free)

    @property
    def extent(self) -> int:
        """How many of the first slots it takes to include all that are in use."""
        while self._extent and not self._references[self._extent - 1]:
            self._extent -= 1
        return self._extent

    @property
    def unwritten_count(self) -> int:
        """How many slots the model has yet to write."""
        return len(self._unwritten)

    def tokens(self, slots: Slots) -> list[int]:
        """Return the tokens in these slots."""
        return [self._edges[slot][1] for slot in slots.tolist()]

    def cached_length(self, prefix: Slots, tokens: Sequence[int]) -> int:
        """Return how many of these tokens have slots already, after a prefix."""
        slot = last_slot(prefix)
        for count, token in enumerate(tokens):
            if (slot, token) not in self._slot_of_edge:
                return count
            slot = self._slot_of_edge[slot, token]
        return len(tokens)

    def shared_length(self, slots: Slots) -> int:
        """Return how much of a held sequence would stay if it were released."""
        length = len(slots)
        while length and self._references[slots[length - 1]] == 1:
            length -= 1
        return length

    def free_slots(self, count: int) -> Slots:
        """Return the lowest slots that are not in use. They stay free."""
        slots = heapq.nsmallest(count, self._free)
        slots += range(len(self._edges), len(self._edges) + count - len(slots))
        return np.array(slots, np.int32)

    def hold(self, prefix: Slots, tokens: Sequence[int] = ()) -> Slots:
        """Return the sequence of a prefix that is in the tree and these tokens, until `release`."""
        slots = prefix
        if tokens:
            slots = np.empty(len(prefix) + len(tokens), np.int32)
            slots[: len(prefix)] = prefix
        slot = last_slot(prefix)
        for position, token in enumerate(tokens, len(prefix)):
            edge = slot, token
            slot = self._slot_of_edge[edge] if edge in self._slot_of_edge else self._allocate(edge)
            slots[position] = slot
        if slot != _ROOT:
            self._references[slot] += 1
        return slots

    def _allocate(self, edge: tuple[int, int]) -> int:
        if self._free:
            slot = heapq.heappop(self._free)
            self._edges[slot] = edge
        else:
            slot = len(self._edges)
            self._edges.append(edge)
            self._references.append(0)
        parent, _ = edge
        if parent != _ROOT:
            self._references[parent] += 1
        self._slot_of_edge[edge] = slot
        self._unwritten.add(slot)
        self._extent = max(self._extent, slot + 1)
        return slot

    def release(self, slots: Slots) -> None:
        """Undo one `hold`, and free the slots that only this sequence needed."""
        slot = last_slot(slots)
        while slot != _ROOT:
            self._references[slot] -= 1
            if self._references[slot]:
                break
            edge = self._edges[slot]
            if self._slot_of_edge.get(edge) == slot:  # not so after `stop_sharing`
                del self._slot_of_edge[edge]
            self._unwritten.discard(slot)
            heapq.heappush(self._free, slot)
            slot, _ = edge

    def stop_sharing(self) -> None:
        """Leave the present slots to the sequences that hold them. No other will find them."""
        self._slot_of_edge.clear()

    def take_unwritten(self, slots: Slots) -> int:
        """Count the unwritten slots at a sequence's end. The caller must now have them written."""
        count = 0
        while count < len(slots):
            slot = int(slots[-1 - count])
            if slot not in self._unwritten:
                break
            self._unwritten.remove(slot)
            count += 1
        return count
