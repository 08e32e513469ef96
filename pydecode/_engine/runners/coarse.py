"""A model's coarse copy reads on from the packed runner's sequences, in the same KV cache.

For a sequence's own tokens, it attends to the real keys and values, so it never prefills. Its own
go into slots that are free, and that stay free. The tree knows nothing of them, and takes any slot
that it hands out later for unwritten. So they are never mistaken for real ones, however a draft
ends, and there is nothing to undo.
"""

from collections.abc import Sequence

import numpy as np

from pydecode._engine.runners.packed import PackedSequence
from pydecode._engine.runners.packing import CoarseModel, PackedInput, PooledModel
from pydecode._engine.runners.tree import PrefixTree
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits


class CoarseBatch:
    """Rows that all take a token at each step. They last until the runner is used again."""

    def __init__(self, model: PooledModel, tree: PrefixTree) -> None:
        self._model = model
        self._tree = tree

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
        free_slots = self._tree.free_slots(len(sequences) * most_steps).reshape(-1, most_steps)
        tables = [
            np.concatenate([sequence.slots, its_free_slots])
            for sequence, its_free_slots in zip(sequences, free_slots, strict=True)
        ]
        lengths = np.array([len(table) for table in tables], np.int32)
        self._slots = np.concatenate(tables)
        self._starts = lengths.cumsum(dtype=np.int32) - lengths
        self._positions = lengths - most_steps
        return self._read(np.array([sequence.new_token for sequence in sequences], np.int64))

    def advance(self, tokens: Array) -> Logits:
        """Continue each row with its token, and return their logits."""
        self._positions = self._positions + 1
        return self._read(tokens)

    def _read(self, tokens: Array) -> Logits:
        assert self.copy is not None
        wanted = np.arange(len(tokens))
        packed = PackedInput(tokens, self._positions, self._starts, self._slots, wanted)
        return Logits(self.copy.read(packed))
