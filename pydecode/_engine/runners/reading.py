"""Reading a prefix tree: its new tokens go through the model as one row, with no padding.

With full attention alone, the model can go on from any slot. With sliding windows or recurrent
states it can go on only from a checkpoint: a prefix whose last window and whose state are kept.
Each read says which prefixes are to be checkpoints after it, and frees the rest. A sequence whose
checkpoint is missing is read again, from the nearest one before it.
"""

import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pydecode._engine.runner import Tally
from pydecode._engine.runners.layout import CacheBudget, PoolSizes
from pydecode._engine.runners.packing import PackedInput, PooledModel
from pydecode._engine.runners.states import RecurrentStates, segments_between
from pydecode._engine.runners.tree import PrefixTree, Slots, Suffix
from pydecode._engine.runners.windows import WindowSlots
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import ModelOutput


class Wanted(NamedTuple):
    """A sequence, so many of whose last tokens need the logits that follow them."""

    slots: Slots
    token_count: int


class PackedLogits(NamedTuple):
    """The logits of some calls of the model, which run as `chunks` is read. All must be read."""

    chunks: Iterator[ModelOutput]
    # For each wanted token, its row among those of all chunks. Equal prefixes share a row.
    rows: Array


class TreeReader:
    """A model, with the tree of what its pools hold. `budget` is for its callers to keep to."""

    def __init__(self, model: PooledModel, budget: int) -> None:
        self.model = model
        self.tree = PrefixTree()
        self.budget = CacheBudget(model.layout, budget, model.most_tokens)
        self.tally = Tally()
        self._forget_checkpoints()

    def _forget_checkpoints(self) -> None:
        layout = self.budget.layout
        self.states = RecurrentStates() if layout.is_recurrent else None
        self.windows = WindowSlots(layout.window) if layout.window else None

    @property
    def needs_checkpoints(self) -> bool:
        """Whether the model cannot go on from just any slot."""
        return self.states is not None or self.windows is not None

    @property
    def extents(self) -> PoolSizes:
        """How far the pools of slots are in use, whose gaps are of no use to another pool.

        States leave no gaps.
        """
        if not self.needs_checkpoints:  # there is no other
            return PoolSizes()
        return PoolSizes(self.tree.extent, 0 if self.windows is None else self.windows.extent)

    def clear(self) -> None:
        """Free everything."""
        self.tree.clear()
        self._forget_checkpoints()
        self.model.clear()

    def read(self, sequences: Sequence[Wanted], kept: Sequence[Slots]) -> PackedLogits:
        """Have the model write all unwritten slots of these sequences, and give the wanted logits.

        Each distinct prefix is read once. A written slot is read again only if it needs logits, or
        lies between a checkpoint and one that does. Afterwards the sequences are the checkpoints,
        with those of the `kept` prefixes that were checkpoints before or have now been read.
        """
        suffixes: list[Suffix] = []
        place_of_slot: dict[int, int] = {}  # among all tokens that are read
        wanted_places: list[int] = []
        token_count = 0
        for slots, count in sequences:
            wanted_slots = slots[-count:].tolist()
            length = self._take_unwritten(slots)
            for index, slot in enumerate(wanted_slots):
                if slot not in place_of_slot:  # no earlier sequence gives its logits
                    length = max(length, count - index)
                    break
            if length:
                suffix = self._from_checkpoint(Suffix(slots, length), place_of_slot)
                suffixes.append(suffix)
                for place, slot in enumerate(suffix.new_slots.tolist(), token_count):
                    place_of_slot.setdefault(slot, place)
                token_count += suffix.length
            wanted_places += [place_of_slot[slot] for slot in wanted_slots]

        distinct_places, rows = np.unique(np.array(wanted_places, np.int64), return_inverse=True)
        if not suffixes:
            return PackedLogits(iter(()), rows)
        kept = [*(wanted.slots for wanted in sequences), *kept]
        whole = _end_to_end(self.tree, suffixes, distinct_places)
        if self.states is not None:
            segments = self.states.plan(suffixes, kept, self.model.copy_state)
            whole = whole._replace(segments=segments)
        if self.windows is not None:
            self.windows.plan(suffixes, kept)
        return PackedLogits(self._read_in_chunks(whole), rows)

    def _take_unwritten(self, slots: Slots) -> int:
        """Count a sequence's unwritten slots, which may have had checkpoints of other tokens."""
        count = self.tree.take_unwritten(slots)
        for checkpoints in (self.states, self.windows):
            if checkpoints is not None:
                checkpoints.forget(slots[len(slots) - count :])
        return count

    def _from_checkpoint(self, suffix: Suffix, being_read: Container[int]) -> Suffix:
        """Lengthen a suffix until it starts where the model can go on, once its turn comes."""
        if not self.needs_checkpoints:
            return suffix
        slots = suffix.slots
        start = len(slots) - suffix.length
        while start and (slot := int(slots[start - 1])) not in being_read:
            if self.states is not None and slot not in self.states:
                start -= 1
                continue
            intact = start if self.windows is None else self.windows.intact_length(slots[:start])
            if intact == start:
                break
            start = intact
        if self.windows is not None:
            self.windows.promise(slots[start:])
        return Suffix(slots, len(slots) - start)

    def _read_in_chunks(self, whole: PackedInput) -> Iterator[ModelOutput]:
        """Do a chunked prefill, in chunks of about one size. Yield the logits that they give."""
        model = self.model
        total = len(whole.tokens)
        chunk_size = math.ceil(total / math.ceil(total / model.most_tokens))
        wanted = whole.wanted  # those that are still to come
        first = 0
        while first < total:
            if first:
                self.tally.between_chunks()
            end = min(first + chunk_size, total)
            if len(wanted) > model.most_wanted:
                end = min(end, int(wanted[model.most_wanted]))
            wanted_count = np.searchsorted(wanted, end)
            chunk = _tokens_between(whole, first, end, wanted[:wanted_count])
            if self.needs_checkpoints:
                chunk = self._with_checkpoints(chunk, first)
            self.tally.tokens_read += end - first
            if wanted_count:
                yield model.read(chunk)  # in no variable, which would keep them in the next call
            else:
                model.read(chunk)
            first = end
            wanted = wanted[wanted_count:]

    def _with_checkpoints(self, chunk: PackedInput, first: int) -> PackedInput:
        """Give a chunk's tokens their window slots, and tell the model what its pools must hold."""
        if self.windows is not None:
            before = chunk.slots[: chunk.positions[0]]
            self.windows.assign(chunk.own_slots, first, going_on_from=before)
            chunk = chunk._replace(window_slots=self.windows.table(chunk.slots))
        states = 0 if self.states is None else self.states.extent
        return chunk._replace(in_use=self.extents._replace(states=states))


def _end_to_end(tree: PrefixTree, suffixes: list[Suffix], wanted: Array) -> PackedInput:
    """Lay the suffixes end to end."""
    slots = np.concatenate([suffix.slots for suffix in suffixes])
    sequence_lengths = np.array([len(suffix.slots) for suffix in suffixes])
    suffix_lengths = np.array([suffix.length for suffix in suffixes])
    sequence_starts = sequence_lengths.cumsum() - sequence_lengths
    starts = sequence_starts.repeat(suffix_lengths)
    # A suffix ends at its sequence's last position, so its positions are its places plus this.
    position_offsets = sequence_lengths - suffix_lengths.cumsum()
    positions = np.arange(len(starts)) + position_offsets.repeat(suffix_lengths)
    tokens = np.array(tree.tokens(slots[starts + positions]))
    return PackedInput(tokens, positions, starts, slots, wanted)


def _tokens_between(whole: PackedInput, first: int, end: int, wanted: Array) -> PackedInput:
    """Return some of the tokens, with only their own sequences' part of the table of slots."""
    table_start = whole.starts[first]
    table_end = whole.starts[end - 1] + whole.positions[end - 1] + 1
    return PackedInput(
        tokens=whole.tokens[first:end],
        positions=whole.positions[first:end].astype(np.int32),
        starts=(whole.starts[first:end] - table_start).astype(np.int32),
        slots=whole.slots[table_start:table_end],
        wanted=wanted - first,
        segments=None if whole.segments is None else segments_between(whole.segments, first, end),
    )
