"""A model's coarse copy reads on from the packed runner's sequences, in the same KV cache.

For a sequence's own tokens, it attends to the real keys and values, so it never prefills. Its own
go into slots that are free, and that stay free. The tree knows nothing of them, and takes any slot
that it hands out later for unwritten. So they are never mistaken for real ones, however a draft
ends, and there is nothing to undo. The same goes for its window slots and its recurrent states.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pydecode._engine.runners.held import PackedSequence
from pydecode._engine.runners.packing import CoarseModel, PackedInput
from pydecode._engine.runners.reading import TreeReader
from pydecode._engine.runners.states import one_token_each
from pydecode._engine.runners.tree import Slots
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits


class CoarseBatch:
    """Rows that all take a token at each step. They last until the runner is used again."""

    def __init__(self, reader: TreeReader) -> None:
        self._reader = reader
        self._model = reader.model

    @property
    def copy(self) -> CoarseModel | None:
        """That of the model as the runner last saw it, if it can have one."""
        return self._model.coarse

    def make_copy(self) -> None:
        """Quantise the weights."""
        assert self.copy is not None
        self.drop_sketch()
        self.copy.make()

    def drop_sketch(self) -> None:
        """Free the model's sketch of its output layer, for which steps with drafts have no use."""
        self._model.drop_sketch()

    def start(self, sequences: Sequence[PackedSequence], most_steps: int) -> Logits:
        """Return the next logits of sequences that have been extended since their last step.

        Each takes `most_steps` free slots, for which the runner must have made room.
        """
        reader = self._reader
        tables = [sequence.slots for sequence in sequences]
        new_count = len(sequences) * most_steps
        lengths = np.array([len(table) + most_steps for table in tables], np.int32)
        packed = PackedInput(
            tokens=np.array([sequence.new_token for sequence in sequences], np.int64),
            positions=lengths - most_steps,
            starts=lengths.cumsum(dtype=np.int32) - lengths,
            slots=_lengthened(tables, reader.tree.free_slots(new_count)),
            wanted=np.arange(len(sequences)),
        )
        if reader.windows is not None:
            window_tables = [reader.windows.table(table) for table in tables]
            window_slots = _lengthened(window_tables, reader.windows.free_slots(new_count))
            packed = packed._replace(window_slots=window_slots)
        if reader.states is not None:
            sources = np.array([reader.states.after(table) for table in tables])
            targets = np.array(list(itertools.islice(reader.states.free_states(), len(tables))))
            packed = packed._replace(segments=one_token_each(sources, targets))
        return self._read(packed)

    def advance(self, tokens: Array) -> Logits:
        """Continue each row with its token, and return their logits."""
        packed = self._last_input._replace(tokens=tokens, positions=self._last_input.positions + 1)
        if packed.segments is not None:
            states = packed.segments.targets
            packed = packed._replace(segments=one_token_each(states, states))
        return self._read(packed)

    def _read(self, packed: PackedInput) -> Logits:
        assert self.copy is not None
        self._last_input = packed
        return Logits(self.copy.read(packed))


def _lengthened(tables: list[Slots], free_slots: Slots) -> Slots:
    """Lay tables of slots end to end, each followed by its share of the free ones."""
    shares = np.split(free_slots, len(tables))
    return np.concatenate(list(itertools.chain.from_iterable(zip(tables, shares, strict=True))))
