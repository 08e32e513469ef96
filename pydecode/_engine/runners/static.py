"""The runner for a model with `start` and `advance`: static batching.

Such a model holds one batch. Its rows can fork and leave, but none can join until all have left.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from pydecode._engine.request import Prompt, Request
from pydecode._engine.runner import ModelStep, NewSequences, SequenceGroup, Tally
from pydecode._engine.runners import queue_order
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits, checked_output

# A batch may hold half as much padding as it has tokens, and this many tokens of padding besides.
_LITTLE_PADDING = 2048


class SteppedModel(Protocol):
    """A model that keeps its own state, such as a KV cache.

    It may also have `vocab_size`, `context_length` and `decoder_prompts`.
    """

    def start(self, prompts: list[Array], /) -> Any:
        """Return the logits of each prompt's next token."""

    def advance(self, tokens: Array, parents: Array, /) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""


@dataclasses.dataclass(frozen=True)
class PaddedSize:
    """The size of a batch whose rows are padded to the longest."""

    rows: int = 0
    longest: int = 0
    tokens: int = 0  # without the padding

    def plus(self, rows: int, length: int) -> "PaddedSize":
        """Return the size with so many more rows of one length."""
        return PaddedSize(self.rows + rows, max(self.longest, length), self.tokens + rows * length)

    @property
    def is_mostly_padding(self) -> bool:
        """Whether its rows had better run apart."""
        return self.rows * self.longest > 1.5 * self.tokens + _LITTLE_PADDING


@dataclasses.dataclass(eq=False)
class _Prefill:
    """What one row of the model's next `start` reads."""

    prompt: Prompt
    ids: Array


@dataclasses.dataclass(eq=False, slots=True)
class StaticSequence:
    """The model's row `row`, followed by `token` if the model has yet to read one."""

    row: int = 0
    token: int | None = None
    prefill: _Prefill | None = None  # until its batch has started


class StaticRunner:
    """Runs one batch after another.

    If the model `pads` its rows, a long prompt does not share a batch with many short ones.
    """

    def __init__(self, model: SteppedModel, *, pads: bool) -> None:
        self._model = model
        self._pads = pads
        self._tally = Tally()
        self.clear()

    def stay_open(self, tally: Tally) -> None:
        """Only count: the model's cache is its own, and lasts for one batch."""
        self._tally = tally

    def clear(self) -> None:
        """Free all sequences."""
        self._running = 0  # the number of sequences in the model's batch
        self._logits: Logits | None = None  # of the model's rows
        # Of the sequences that have been added for the next batch:
        self._next_size = PaddedSize()
        self._next_kind: Hashable = None

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Return the requests in the order for static batches."""
        return static_queue(requests, batch_size, pads=self._pads)

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Allow sequences into a batch that has not started, if they are like those in it."""
        if self._running or new.kind != self._next_kind:
            return False
        if not self._pads:
            return True
        return not self._next_size.plus(new.reserved_rows, len(new.prompt.ids)).is_mostly_padding

    def make_room(self, spare_tokens: int) -> bool:
        """Say yes: the model sees to its own memory."""
        return True

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Return 0: `advance` takes one token for each row."""
        return 0

    def add(self, new: NewSequences) -> list[StaticSequence]:
        """Take in sequences for the next batch. Those that are just the prompt share a row."""
        self._next_kind = new.kind
        if self._pads and new.reserved_rows:
            self._next_size = self._next_size.plus(new.reserved_rows, len(new.prompt.ids))
        prompt_alone = _Prefill(new.prompt, new.prompt.ids)
        sequences = []
        for generated in new.generated:
            prefill = prompt_alone
            if len(generated):
                prefill = _Prefill(new.prompt, np.concatenate([new.prompt.ids, generated]))
            sequences.append(StaticSequence(prefill=prefill))
        return sequences

    def step(self, step: ModelStep[StaticSequence]) -> Logits:
        """Return the next-token logits of the step's sequences."""
        sequences = step.sequences
        if sequences[0].prefill is not None:
            return self._start(sequences)
        if sequences[0].token is not None:
            return self._advance(sequences)
        return self._kept_logits(sequences)

    def _start(self, sequences: Sequence[StaticSequence]) -> Logits:
        row_of: dict[_Prefill, int] = {}
        for sequence in sequences:
            assert sequence.prefill is not None
            if sequence.prefill in row_of:
                self._tally.tokens_reused += len(sequence.prefill.ids)
            else:
                self._tally.tokens_read += len(sequence.prefill.ids)
            sequence.row = row_of.setdefault(sequence.prefill, len(row_of))
            sequence.prefill = None
        options = {}
        if any(prefill.prompt.is_start_given for prefill in row_of):
            options["decoder_start_token_id"] = [prefill.prompt.history[0] for prefill in row_of]
        self.clear()
        self._running = len(sequences)
        output = self._model.start([prefill.ids for prefill in row_of], **options)
        self._logits = checked_output(output, len(row_of))
        return self._logits if len(row_of) == len(sequences) else self._kept_logits(sequences)

    def _advance(self, sequences: Sequence[StaticSequence]) -> Logits:
        tokens = np.array([sequence.token for sequence in sequences], np.int64)
        parents = np.array([sequence.row for sequence in sequences], np.int64)
        for row, sequence in enumerate(sequences):
            sequence.row = row
            sequence.token = None
        self._tally.tokens_read += len(sequences)
        self._logits = None  # so that two steps' logits are never held at once
        self._logits = checked_output(self._model.advance(tokens, parents), len(sequences))
        return self._logits

    def _kept_logits(self, sequences: Sequence[StaticSequence]) -> Logits:
        assert self._logits is not None
        return self._logits.select(np.array([sequence.row for sequence in sequences]))

    def extend(
        self, sequences: Sequence[StaticSequence], tokens: Array, parents: Array
    ) -> list[StaticSequence]:
        """Replace sequences by their continuations. The model learns of that at the next step."""
        self._running += len(tokens) - len(sequences)
        return [
            StaticSequence(sequences[parent].row, token)
            for token, parent in zip(tokens.tolist(), parents.tolist(), strict=True)
        ]

    def with_logits(self, sequences: Sequence[StaticSequence]) -> list[int]:
        """Return the places of those that have not been extended since the model ran."""
        return [
            place
            for place, sequence in enumerate(sequences)
            if sequence.token is None and sequence.prefill is None
        ]

    def drop(self, sequences: Sequence[StaticSequence]) -> None:
        """Leave these sequences out of the model's next step."""
        self._running -= sum(sequence.prefill is None for sequence in sequences)


def static_queue(
    requests: Sequence[Request], batch_size: int | None, *, pads: bool
) -> list[SequenceGroup]:
    """Keep the call's order if all can run at once. A request's samples start together."""
    ordered = queue_order.by_kind(requests)
    if batch_size is not None or (pads and _wastes_padding(ordered)):
        ordered = queue_order.longest_first(requests)
    return queue_order.in_groups(ordered, most_samples=batch_size)


def _wastes_padding(requests: Sequence[Request]) -> bool:
    """Say whether a batch would become mostly padding, if these requests joined in this order."""
    size = PaddedSize()
    for request in requests:
        rows = SequenceGroup(request, request.samples).reserved_rows
        size = size.plus(rows, len(request.prompt.ids))
        if size.is_mostly_padding:
            return True
    return False
