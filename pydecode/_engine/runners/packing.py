"""Packing: the new tokens of many sequences go through the model as one row, with no padding."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pydecode._engine.runners.tree import PrefixTree, Slots
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import ModelOutput

# In place of a state, before a sequence's first token: all zeros.
NO_STATE = -1


class Segments(NamedTuple):
    """How a call's tokens carry a recurrent state. A segment is consecutive tokens of a sequence.

    Segment s ends before token ``ends[s]``. It starts from the pool's state ``sources[s]``, and
    leaves its own in ``targets[s]``, which may be the same. Segments act as if in turn: one may
    start from what an earlier one left, or overwrite what an earlier one started from.
    """

    ends: Array
    sources: Array
    targets: Array


class PackedInput(NamedTuple):
    """The tokens of one call of the model.

    Token t stands at ``positions[t]`` in its sequence, and position p of that sequence is in the KV
    cache's slot ``slots[starts[t] + p]``. The tokens at the places in `wanted` need logits.
    """

    tokens: Array
    positions: Array
    starts: Array
    slots: Slots
    wanted: Array


class CoarseForecast(NamedTuple):
    """What to expect of a model's coarse copy. Costs are in steps of the model itself."""

    acceptance: float  # how often it draws the model's token
    making: float
    step: float
    forgone_sketch: float  # what a sketch of the output layer saves a step without drafts


class CoarseModel(Protocol):
    """A model's linear layers in 4 bits, around its other weights and its pool of slots."""

    @property
    def forecast(self) -> CoarseForecast:
        """What to expect of it, before anything is measured."""

    @property
    def is_made(self) -> bool:
        """Whether it can read."""

    def is_outdated(self) -> bool:
        """Say whether the user's model has changed, so that neither `make` nor `read` may run."""

    def make(self) -> None:
        """Quantise the weights."""

    def free(self) -> None:
        """Undo `make`."""

    def read(self, packed: PackedInput, /) -> ModelOutput:
        """Write the tokens' slots, and return the wanted logits."""


class PooledModel(Protocol):
    """A model that reads packed tokens, and keeps their keys and values in a pool of slots."""

    most_tokens: int  # in one call
    most_wanted: int  # rows of logits from one call

    @property
    def coarse(self) -> CoarseModel | None:
        """Its coarse copy, if it can have one. `refresh` may put a new one in its place."""

    def read(self, packed: PackedInput, /) -> ModelOutput:
        """Write the tokens' slots, and return the wanted logits."""

    def clear(self) -> None:
        """Forget all slots."""

    def join(self, logits: list[ModelOutput], /) -> ModelOutput:
        """Return the rows of several results as one."""

    def defer(self, *, on: bool) -> None:
        """Say whether results may be pending, as only tokens will be drawn from them."""

    def drop_sketch(self) -> None:
        """Forget the copy of the output layer that pending logits use. It may be out of date."""

    def refresh(self) -> bool:
        """Catch up with the user's model, and say whether that has changed.

        This must come before `read`, if any code of the user's has run since the last time.
        """


class Wanted(NamedTuple):
    """A sequence, so many of whose last tokens need the logits that follow them."""

    slots: Slots
    token_count: int


class _Suffix(NamedTuple):
    """A sequence, so many of whose last tokens the model reads."""

    slots: Slots
    length: int


class PackedLogits(NamedTuple):
    """The logits of some calls of the model, which run as `chunks` is read. All must be read."""

    chunks: Iterator[ModelOutput]
    # For each wanted token, its row among those of all chunks. Equal prefixes share a row.
    rows: Array


def read_packed(model: PooledModel, tree: PrefixTree, sequences: Sequence[Wanted]) -> PackedLogits:
    """Have the model write all unwritten slots of these sequences, and give the wanted logits.

    Each distinct prefix is read once. A written slot is read again only if it needs logits.
    """
    suffixes: list[_Suffix] = []
    place_of_slot: dict[int, int] = {}  # among all tokens that are read
    wanted_places: list[int] = []
    token_count = 0
    for slots, count in sequences:
        wanted_slots = slots[-count:].tolist()
        length = tree.take_unwritten(slots)
        for index, slot in enumerate(wanted_slots):
            if slot not in place_of_slot:  # no earlier sequence gives its logits
                length = max(length, count - index)
                break
        if length:
            suffixes.append(_Suffix(slots, length))
            for place, slot in enumerate(slots[-length:].tolist(), token_count):
                place_of_slot.setdefault(slot, place)
            token_count += length
        wanted_places += [place_of_slot[slot] for slot in wanted_slots]

    distinct_places, rows = np.unique(np.array(wanted_places, np.int64), return_inverse=True)
    if not suffixes:
        return PackedLogits(iter(()), rows)
    return PackedLogits(_read_in_chunks(model, _packed(tree, suffixes, distinct_places)), rows)


def _packed(tree: PrefixTree, suffixes: list[_Suffix], wanted: Array) -> PackedInput:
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


def _read_in_chunks(model: PooledModel, whole: PackedInput) -> Iterator[ModelOutput]:
    """Do a chunked prefill, in chunks of about one size. Yield the logits that they give."""
    total = len(whole.tokens)
    chunk_size = math.ceil(total / math.ceil(total / model.most_tokens))
    wanted = whole.wanted  # those that are still to come
    first = 0
    while first < total:
        end = min(first + chunk_size, total)
        if len(wanted) > model.most_wanted:
            end = min(end, int(wanted[model.most_wanted]))
        wanted_count = np.searchsorted(wanted, end)
        # The chunk gets only its own sequences' part of the table of slots.
        table_start = whole.starts[first]
        table_end = whole.starts[end - 1] + whole.positions[end - 1] + 1
        chunk = PackedInput(
            tokens=whole.tokens[first:end],
            positions=whole.positions[first:end].astype(np.int32),
            starts=(whole.starts[first:end] - table_start).astype(np.int32),
            slots=whole.slots[table_start:table_end],
            wanted=wanted[:wanted_count] - first,
        )
        if wanted_count:
            yield model.read(chunk)  # in no variable, which would keep them during the next call
        else:
            model.read(chunk)
        first = end
        wanted = wanted[wanted_count:]
