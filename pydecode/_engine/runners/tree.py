"""Which tokens a pool of keys and values holds, and which of them the model has yet to read."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pydecode._inputs.arrays import Array

# The slots of a sequence's tokens, in order.
Slots = Array
NO_SLOTS: Slots = np.empty(0, np.int32)
_ROOT = -1


class PackedInput(NamedTuple):
    """The tokens of one call of the model.

    Position p of token t's sequence is in the pool's slot ``slots[starts[t] + p]``. The tokens at
    the places in `wanted` need logits.
    """

    tokens: Array
    positions: Array
    starts: Array
    slots: Slots
    wanted: Array


class PooledModel(Protocol):
    """A model whose keys and values lie in a pool."""

    most_tokens: int  # in a piece
    most_wanted: int

    def read(self, piece: PackedInput, /) -> Any:
        """Write the tokens' slots, and return the wanted logits."""

    def clear(self) -> None:
        """Forget all slots."""

    def join(self, logits: list[Any], /) -> Any:
        """Return the rows of several results as one."""

    def defer(self, *, on: bool) -> None:
        """Say whether results may be pending, as only tokens will be drawn from them."""

    def drop_sketch(self) -> None:
        """Forget what was made from the weights, as they may have been edited."""

    def refresh(self) -> bool:
        """Catch up with the model, and say whether it has changed.

        This must come before `read`, if any code of the user's has run since the last time.
        """


def last_slot(slots: Slots) -> int:
    """Return the slot that stands for a whole sequence."""
    return int(slots[-1]) if len(slots) else _ROOT


class PrefixTree:
    """Gives each distinct prefix one slot, while a sequence that begins with it is held."""

    def __init__(self) -> None:
        self._slot_of: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._keys: list[tuple[int, int]] = []
        self._holds: list[int] = []  # its children, and the held sequences that end there
        self._free: list[int] = []  # a heap, so that the pool's low end fills first
        self._unread: set[int] = set()

    def __len__(self) -> int:
        return len(self._keys) - len(self._free)

    def stop_sharing(self) -> None:
        """Leave the present slots to the sequences that hold them. No other will find them."""
        self._slot_of.clear()

    @property
    def unread(self) -> int:
        """How many of its slots the model has yet to write."""
        return len(self._unread)

    def tokens(self, slots: Slots) -> list[int]:
        """Return the tokens in these slots."""
        return [self._keys[slot][1] for slot in slots.tolist()]

    def after(self, slots: Slots, token: int) -> int | None:
        """Return the slot of a token that follows a sequence, if the tree has it."""
        return self._slot_of.get((last_slot(slots), token))

    def known(self, slots: Slots, tokens: Sequence[int]) -> int:
        """Return how many of these tokens the tree has after a sequence."""
        slot = last_slot(slots)
        for count, token in enumerate(tokens):
            if (slot := self._slot_of.get((slot, token), _ROOT)) == _ROOT:
                return count
        return len(tokens)

    def hold(self, slots: Slots, tokens: Sequence[int] = ()) -> Slots:
        """Return a sequence that continues one in the tree. It stays until it is released."""
        slot = last_slot(slots)
        longer = np.empty(len(slots) + len(tokens), np.int32)
        longer[: len(slots)] = slots
        for place, token in enumerate(tokens, len(slots)):
            key = slot, token
            longer[place] = slot = self._slot_of[key] if key in self._slot_of else self._new(key)
        if slot != _ROOT:
            self._holds[slot] += 1
        return longer

    def _new(self, key: tuple[int, int]) -> int:
        if self._free:
            slot = heapq.heappop(self._free)
            self._keys[slot] = key
        else:
            slot = len(self._keys)
            self._keys.append(key)
            self._holds.append(0)
        if key[0] != _ROOT:
            self._holds[key[0]] += 1
        self._slot_of[key] = slot
        self._unread.add(slot)
        return slot

    def shared(self, slots: Slots) -> int:
        """Return how much of a held sequence would stay if it were released."""
        length = len(slots)
        while length and self._holds[slots[length - 1]] == 1:
            length -= 1
        return length

    def release(self, slots: Slots) -> None:
        """Free what only this sequence needed."""
        slot = last_slot(slots)
        while slot != _ROOT:
            self._holds[slot] -= 1
            if self._holds[slot]:
                break
            if self._slot_of.get(self._keys[slot]) == slot:
                del self._slot_of[self._keys[slot]]
            heapq.heappush(self._free, slot)
            slot = self._keys[slot][0]

    def read(
        self, model: PooledModel, sequences: Sequence[tuple[Slots, int]]
    ) -> tuple[Array, Iterator[Any]]:
        """Have a model read what is new in these sequences, and any other slot that needs logits.

        Each comes with the number of its last tokens that do. Return the row of each such token,
        and the rows of logits in parts. The model runs as those are taken, and all must be.
        """
        place_of: dict[int, int] = {}
        tails, places, total = [], [], 0
        for slots, wanted in sequences:
            count, needed = 0, slots[-wanted:].tolist()
            while count < len(slots) and (slot := int(slots[-1 - count])) in self._unread:
                self._unread.remove(slot)
                count += 1
            count = max([count, *(wanted - i for i, s in enumerate(needed) if s not in place_of)])
            if count:
                tails.append((slots, count))
                for place, slot in enumerate(slots[-count:].tolist(), total):
                    place_of.setdefault(slot, place)
                total += count
            places += [place_of[slot] for slot in needed]
        distinct, rows = np.unique(np.array(places, np.int64), return_inverse=True)
        return rows, self._in_pieces(model, tails, distinct) if tails else iter(())

    def _in_pieces(
        self, model: PooledModel, tails: list[tuple[Slots, int]], wanted: Array
    ) -> Iterator[Any]:
        """Read so many last tokens of each sequence, and yield the logits at these places."""
        table = np.concatenate([slots for slots, _ in tails])
        lengths, counts = np.array([(len(slots), count) for slots, count in tails]).T
        starts = (lengths.cumsum() - lengths).repeat(counts)
        positions = np.arange(len(starts)) + (lengths - counts.cumsum()).repeat(counts)
        tokens = np.array(self.tokens(table[starts + positions]))
        pieces = -(-len(tokens) // model.most_tokens)
        size, first = -(-len(tokens) // pieces), 0
        while first < len(tokens):
            end = min([first + size, len(tokens), *wanted[model.most_wanted :][:1].tolist()])
            part, offset, asked = slice(first, end), starts[first], np.searchsorted(wanted, end)
            numbers = positions[part].astype(np.int32), (starts[part] - offset).astype(np.int32)
            slots = table[offset : starts[end - 1] + positions[end - 1] + 1]
            piece = PackedInput(tokens[part], *numbers, slots, wanted[:asked] - first)
            if asked:
                yield model.read(piece)  # with no name, which would keep them past the next
            else:
                model.read(piece)
            first, wanted = end, wanted[asked:]
