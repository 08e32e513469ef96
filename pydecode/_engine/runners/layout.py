"""What a packed model keeps for its sequences, and how much memory that takes.

There are three pools. A layer with full attention has a slot for every token. A layer with a
sliding window has a window slot for each token that some sequence can still see. Convolutions and
recurrences have a state for each sequence, whatever its length.
"""

from typing import NamedTuple

# Where memory is counted in tokens, a state is spread over so many.
_TOKENS_FOR_A_STATE = 256


class PoolSizes(NamedTuple):
    """A number for each of the three pools."""

    slots: int = 0
    window_slots: int = 0
    states: int = 0


_EMPTY = PoolSizes()


class CacheLayout(NamedTuple):
    """The bytes that an entry takes in each pool, over all layers, and the widest window."""

    entry_bytes: PoolSizes
    window: int = 0

    @property
    def is_recurrent(self) -> bool:
        """Whether sequences have a state."""
        return self.entry_bytes.states > 0

    @property
    def token_bytes(self) -> int:
        """The unit of a budget: what a token takes in a row of a usual length."""
        slot, window_slot, state = self.entry_bytes
        return max(slot + window_slot + state // _TOKENS_FOR_A_STATE, 1)

    def bytes_of(self, entries: PoolSizes) -> int:
        """Return the memory that so many entries take."""
        return sum(count * size for count, size in zip(entries, self.entry_bytes, strict=True))


class CacheBudget(NamedTuple):
    """The memory of so many `tokens`, for a model that reads at most `tokens_at_once`."""

    layout: CacheLayout
    tokens: int
    tokens_at_once: int

    def holds(
        self, slots: int, checkpoints: int, drafted: int = 0, extents: PoolSizes = _EMPTY
    ) -> bool:
        """Say whether a tree of so many slots fits, with so many places to go on from.

        Each `drafted` token is one more such place, right after another. No pool counts as smaller
        than its `extents`.
        """
        visible = checkpoints * self.layout.window + self.tokens_at_once
        entries = PoolSizes(slots, min(slots, visible), checkpoints + drafted)
        taken = self.layout.bytes_of(PoolSizes(*map(max, entries, extents)))
        return taken <= self.tokens * self.layout.token_bytes

    def spare_checkpoints(
        self, most: int, slots: int, checkpoints: int, drafted: int, extents: PoolSizes
    ) -> int:
        """Return how many more checkpoints it `holds`, up to `most`."""
        while most and not self.holds(slots, checkpoints + most, drafted, extents):
            most -= 1
        return most
