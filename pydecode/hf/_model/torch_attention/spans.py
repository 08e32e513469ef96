"""A call's tokens as spans, each of which is consecutive tokens of one sequence."""

from typing import NamedTuple

import numpy as np

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array

# The most keys that a call of attention gathers, unless one span has more. A prefix that the pool
# holds once is gathered for each row, so the budget does not bound that.
MOST_GATHERED = 2**18


class Spans(NamedTuple):
    """A number for each span. A span's last query sees its last key."""

    first_queries: Array  # places among the packed tokens
    query_counts: Array
    first_keys: Array  # places in the table of slots
    key_counts: Array  # of all that any of its queries sees

    def take(self, places: list[int]) -> "Spans":
        """Return some of the spans."""
        return Spans(*(numbers[places] for numbers in self))


def spans_of(packed: PackedInput, window: int) -> Spans:
    """Cut the tokens into spans, in their order."""
    positions = packed.positions.astype(np.int64)
    is_new_sequence = np.diff(packed.starts, prepend=-1) != 0
    skips_positions = np.diff(positions, prepend=0) != 1
    first_queries = np.flatnonzero(is_new_sequence | skips_positions)
    query_counts = np.diff(first_queries, append=len(positions))
    oldest_seen = np.maximum(positions[first_queries] + 1 - window, 0)
    key_counts = positions[first_queries] + query_counts - oldest_seen
    return Spans(
        first_queries, query_counts, packed.starts[first_queries] + oldest_seen, key_counts
    )
