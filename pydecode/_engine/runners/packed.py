"""The packed runner: continuous batching with no padding, and with common prefixes stored once.

The model's KV cache is a pool of slots, one for each token. A `PrefixTree` gives each distinct
prefix one slot, and frees it when no sequence holds it any more. `HeldSequences` keeps them within
the budget. A `TreeReader` sends the tokens of all unwritten slots through the model, as one flat
input. This module ties them to the runner's contract.

A step's `Purpose` says who reads its logits. For ANYTHING, all are computed. For a DRAW, or a draft
model's GUESS, they may be `Pending`: hidden states, from which a draw computes only what it needs.
"""

import threading
import warnings
from collections.abc import Sequence

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.runner import ModelStep, NewSequences, Purpose, SequenceGroup, Tally
from pydecode._engine.runners import queue_order
from pydecode._engine.runners.held import HeldSequences, PackedSequence
from pydecode._engine.runners.packing import PooledModel
from pydecode._engine.runners.read_ahead import (
    MOST_TOKENS_WITH_DRAFTS,
    known_from_call,
    logits_at_hand,
)
from pydecode._engine.runners.reading import PackedLogits, TreeReader, Wanted
from pydecode._engine.runners.tree import Slots, last_slot
from pydecode._inputs.arrays import Array, Pending
from pydecode._inputs.logits import Logits


class PackedRunner:
    """A runner that sequences can join at any step.

    `budget` is the memory that it allows, in tokens. The scheduler runs one group even if that
    needs more, and then `over_budget_warning` is given, once. `reader` is for a `CoarseBatch`,
    which changes nothing in it, and `held` for scoring between two steps.

    The user may change the model in mid-call. Once the model notices that, running sequences keep
    their keys and values, as in transformers' cache, and no other sequence gets to share them.
    """

    def __init__(
        self, model: PooledModel, budget: int, over_budget_warning: str | None = None
    ) -> None:
        self.model = model
        self.reader = TreeReader(model, budget)
        self.held = HeldSequences(self.reader)
        self.tree = self.reader.tree
        self._over_budget_warning = over_budget_warning
        # Whether another thread existed when the model was last checked, and so may change it.
        self._has_other_threads = True
        # In a draft model, the sequences of each step since some last joined. The next that join
        # go on from one of these.
        self._guessed: list[Slots] = []

    def stay_open(self, tally: Tally) -> None:
        """Keep prompts and ended sequences, for as long as there is room."""
        self.reader.tally = tally
        self.held.kept.is_on = True

    def clear(self) -> None:
        """Free all sequences."""
        self._guessed = []
        self.held.clear()

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Make one group for each sample. If some must wait, put common prefixes side by side."""
        tokens = sum(len(request.prompt.history) for request in requests)
        rows = sum(len(request.samples) for request in requests)
        if batch_size is not None or not self.held.fit_at_once(tokens, rows):
            requests = queue_order.by_shared_prefix(requests, batch_size)
        self.held.expect([request.prompt for request in requests])
        return queue_order.in_groups(requests, most_samples=1)

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Say whether these fit in the budget. A prefix that is in the cache costs nothing."""
        return self.held.make_room_for(new, rows)

    def make_room(self, spare_tokens: int) -> bool:
        """Say whether so many more tokens fit in the budget."""
        return self.held.make_room(spare_tokens)

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Return a fixed number. A drafted token is no row, so the batch size does not count."""
        return MOST_TOKENS_WITH_DRAFTS

    def add(self, new: NewSequences) -> list[PackedSequence]:
        """Give sequences their slots. The next step prefills those that are not written yet."""
        sequences = self.held.add(new)
        self._guessed = []
        return sequences

    def extend(
        self, sequences: Sequence[PackedSequence], tokens: Array, parents: Array
    ) -> list[PackedSequence]:
        """Replace sequences by their continuations, which share their parents' slots."""
        return self.held.extend(sequences, tokens, parents)

    def drop(self, sequences: Sequence[PackedSequence]) -> None:
        """Let go of these sequences."""
        self.held.drop(sequences)

    def with_logits(self, sequences: Sequence[PackedSequence]) -> list[int]:
        """Return the places of those whose logits are known from the last call of the model."""
        return [place for place, sequence in enumerate(sequences) if sequence.known is not None]

    def step(self, step: ModelStep[PackedSequence]) -> Logits:
        """Return the next-token logits of the step's sequences."""
        # A guess from old weights can only be rejected, so a draft model keeps its copies.
        if step.after_user_code and step.purpose is not Purpose.GUESS:
            self._forget_copies_of_output()
        if step.after_user_code or self._has_other_threads:  # or no code can have changed the model
            self._has_other_threads = _other_threads_exist()
            self.held.catch_up()
        unshared_tokens = sum(map(len, step.drafts))  # what the model would read with no cache
        for sequence in step.sequences:
            self.held.give_slot_to_new_token(sequence)
            unshared_tokens += len(sequence.slots) if sequence.is_joining else 1
            sequence.is_joining = False

        at_hand = logits_at_hand([sequence.known for sequence in step.sequences])
        if at_hand is not None:
            return at_hand
        self.held.free_drafts()
        with self.reader.tally.in_place_of(unshared_tokens):
            return self._run_model(step)

    def _forget_copies_of_output(self) -> None:
        """Forget what is cheap to make again, since `refresh` can miss an edit in place."""
        self.model.drop_sketch()  # a copy of the output layer in 8 bits, for pending logits
        self.held.last_prompt.logits = None

    def _run_model(self, step: ModelStep[PackedSequence]) -> Logits:
        """Compute the logits after each sequence, and after each token of its draft."""
        prefixes = [sequence.slots for sequence in step.sequences]
        if step.drafts:
            for sequence, draft in zip(step.sequences, step.drafts, strict=True):
                prefixes += self.held.hold_draft(sequence, draft)
        count = len(step.sequences)
        drafted = len(prefixes) - count
        fits = self.reader.budget.holds(len(self.tree), count, drafted)
        if self._over_budget_warning is not None and not fits:
            warning, self._over_budget_warning = self._over_budget_warning, None
            warnings.warn(warning, stacklevel=1)

        may_be_pending = step.purpose is not Purpose.ANYTHING
        self.model.defer(on=may_be_pending)
        if not may_be_pending and isinstance(self.held.last_prompt.logits, Pending):
            self.held.last_prompt.logits = None  # this step's reader needs real ones
        cached = self.held.cached_checkpoints(drafted, first=self._guessed)
        if self.reader.needs_checkpoints and step.purpose is Purpose.GUESS:
            self._guessed += prefixes
        logits = self._logits_after(prefixes, kept=[*prefixes, *cached])

        known_of_each = known_from_call(logits, count, step.drafts)
        for sequence, known in zip(step.sequences, known_of_each, strict=True):
            sequence.known = known
        return logits if len(prefixes) == count else logits.select(np.arange(count))

    def _logits_after(self, prefixes: list[Slots], kept: list[Slots]) -> Logits:
        """Return one row of logits for each prefix.

        The samples of a prompt may join at different steps. So the row after the last prompt is
        kept when it is computed, and stands in for the model when it is wanted again.
        """
        last_prompt = self.held.last_prompt
        prompts_slot = last_slot(last_prompt.slots)
        is_last_prompt = np.array([last_slot(prefix) == prompts_slot for prefix in prefixes])
        if not is_last_prompt.any():
            return self._computed_logits(prefixes, kept)

        if last_prompt.logits is None:
            logits = self._computed_logits(prefixes, kept)
            its_row = logits.select(np.flatnonzero(is_last_prompt)[:1])
            last_prompt.logits = its_row.gathered()  # a copy, so the other rows can be freed
            return logits

        # Prefix i gets row ``rows[i]`` of one array: the kept row, and then the model's new ones.
        rows = np.zeros(len(prefixes), np.int64)
        other_places = np.flatnonzero(~is_last_prompt)
        if not len(other_places):
            return Logits(last_prompt.logits, rows)
        others = self._read([prefixes[place] for place in other_places.tolist()], kept)
        rows[other_places] = 1 + others.rows
        return Logits(self.model.join([last_prompt.logits, *others.chunks]), rows)

    def _computed_logits(self, prefixes: list[Slots], kept: list[Slots]) -> Logits:
        """Have the model give a row for each prefix. Equal prefixes share theirs."""
        packed = self._read(prefixes, kept)
        chunks = list(packed.chunks)
        output = chunks[0] if len(chunks) == 1 else self.model.join(chunks)
        is_in_order = np.array_equal(packed.rows, np.arange(output.shape[0]))
        return Logits(output) if is_in_order else Logits(output, packed.rows)

    def _read(self, prefixes: list[Slots], kept: list[Slots]) -> PackedLogits:
        last_tokens = [Wanted(prefix, token_count=1) for prefix in prefixes]
        return self.reader.read(last_tokens, kept)


def _other_threads_exist() -> bool:
    """Say whether another thread could change a model. A progress bar leaves one that cannot."""
    threads = [
        thread
        for thread in threading.enumerate()
        if not type(thread).__module__.startswith("tqdm.")
    ]
    return len(threads) > 1
