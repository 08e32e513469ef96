"""The runner with which a function of whole sequences reads drafts.

A function keeps no state. So a sequence can join at any step, and each token of a draft is one
more row of the call.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.runner import ModelStep, NewSequences, SequenceGroup, Tally
from pydecode._engine.runners import queue_order
from pydecode._engine.runners.read_ahead import (
    MOST_TOKENS_WITH_DRAFTS,
    KnownLogits,
    known_from_call,
    logits_at_hand,
)
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits, checked_output

# From a list of sequences of token ids to the logits of each one's next token.
ModelFunction = Callable[[list[Array]], object]


@dataclasses.dataclass(eq=False, slots=True)
class WholeSequence:
    """All tokens of a sequence."""

    tokens: Array
    known: KnownLogits | None = None


class FunctionRunner:
    """Calls a function once in a step, with each distinct sequence once."""

    def __init__(self, function: ModelFunction) -> None:
        self._function = function
        self._tally = Tally()

    def stay_open(self, tally: Tally) -> None:
        """Only count: there is no cache."""
        self._tally = tally

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Let each sample start by itself, as soon as a row is free."""
        if batch_size is not None:
            requests = queue_order.by_shared_prefix(requests, batch_size)
        return queue_order.in_groups(requests, most_samples=1)

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Say yes: there is no cache to fill."""
        return True

    def make_room(self, spare_tokens: int) -> bool:
        """Say yes: there is no cache to fill."""
        return True

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Keep within the batch size, since each drafted token is a row."""
        return min(MOST_TOKENS_WITH_DRAFTS, batch_size or MOST_TOKENS_WITH_DRAFTS)

    def add(self, new: NewSequences) -> list[WholeSequence]:
        """Take in sequences."""
        return [WholeSequence(np.concatenate([new.prompt.ids, tokens])) for tokens in new.generated]

    def step(self, step: ModelStep[WholeSequence]) -> Logits:
        """Return the next-token logits of the step's sequences."""
        at_hand = logits_at_hand([sequence.known for sequence in step.sequences])
        if at_hand is not None:
            return at_hand
        rows = [sequence.tokens for sequence in step.sequences]
        for sequence, draft in zip(step.sequences, step.drafts, strict=False):
            rows += [np.append(sequence.tokens, draft[: end + 1]) for end in range(len(draft))]
        logits = self._call(rows)
        count = len(step.sequences)
        for sequence, known in zip(
            step.sequences, known_from_call(logits, count, step.drafts), strict=True
        ):
            sequence.known = known
        return logits.select(np.arange(count))

    def _call(self, rows: list[Array]) -> Logits:
        distinct = {row.tobytes(): row for row in rows}
        place_of = {key: place for place, key in enumerate(distinct)}
        self._tally.tokens_read += sum(map(len, distinct.values()))
        output = self._function([row.copy() for row in distinct.values()])
        # These logits are kept for later steps, and the function may write to its array again.
        copied = checked_output(output, len(distinct)).select(np.arange(len(distinct))).gathered()
        return Logits(copied, np.array([place_of[row.tobytes()] for row in rows]))

    def extend(
        self, sequences: Sequence[WholeSequence], tokens: Array, parents: Array
    ) -> list[WholeSequence]:
        """Return the continuations of sequences."""
        continuations = []
        for token, place in zip(tokens.tolist(), parents.tolist(), strict=True):
            parent = sequences[place]
            known = None if parent.known is None else parent.known.after(token)
            continuations.append(WholeSequence(np.append(parent.tokens, token), known))
        return continuations

    def with_logits(self, sequences: Sequence[WholeSequence]) -> list[int]:
        """Return the places of those whose logits are known."""
        return [place for place, sequence in enumerate(sequences) if sequence.known is not None]

    def drop(self, sequences: Sequence[WholeSequence]) -> None:
        """Do nothing: a handle holds all there is to a sequence."""

    def clear(self) -> None:
        """Do nothing: a handle holds all there is to a sequence."""
