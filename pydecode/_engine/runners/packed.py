"""The packed runner: continuous batching with no padding, and with common prefixes stored once.

The model's KV cache is a pool of slots, one for each token. `tree.py` decides which slots a
sequence has, and `packing.py` sends the tokens of the unwritten ones through the model. This
module ties them to the runner's contract, and keeps the cache within its budget.
"""

import dataclasses
import threading
import warnings
from collections.abc import Sequence

import numpy as np

from pydecode._engine.request import Request, refuse_empty
from pydecode._engine.runner import ModelStep, NewSequences, Purpose, SequenceGroup
from pydecode._engine.runners import queue_order
from pydecode._engine.runners.last_prompt import LastPrompt
from pydecode._engine.runners.packing import PooledModel, Wanted, read_packed
from pydecode._engine.runners.read_ahead import (
    MOST_TOKENS_WITH_DRAFTS,
    KnownLogits,
    known_from_call,
    logits_at_hand,
)
from pydecode._engine.runners.tree import NO_SLOTS, PrefixTree, Slots, last_slot
from pydecode._inputs.arrays import Array, Pending
from pydecode._inputs.logits import Logits

# To guess whether a whole call fits in the cache at once, each sample counts as so many tokens.
_TOKENS_PER_SAMPLE = 8


@dataclasses.dataclass(eq=False, slots=True)
class PackedSequence:
    """The tokens in `slots`, which it holds in the tree, and then `new_token` if there is one.

    A new token gets its slot only at the next step. By then the scheduler has made room for it, so
    no slot past the budget is handed out.
    """

    slots: Slots
    new_token: int | None = None
    known: KnownLogits | None = None
    has_been_stepped: bool = True


class PackedRunner:
    """A runner that sequences can join at any step.

    `budget` is the number of slots that it allows. The scheduler runs one group even if that needs
    more, and then `over_budget_warning` is given, once.

    When the user changes the model in mid-call, running sequences keep their keys and values, as in
    transformers' cache. Nothing else that was computed before is used again.
    """

    def __init__(
        self, model: PooledModel, budget: int, over_budget_warning: str | None = None
    ) -> None:
        self._model = model
        self._budget = budget
        self._over_budget_warning = over_budget_warning
        # Whether another thread existed when the model was last checked, and so may change it.
        self._has_other_threads = True
        self._start_empty()

    def _start_empty(self) -> None:
        self._tree = PrefixTree()
        self._last_prompt = LastPrompt(self._tree)
        self._new_token_count = 0  # of the sequences whose `new_token` has no slot yet
        self._draft_slots: list[
            Slots
        ] = []  # each sequence with its draft, from the last model call

    def clear(self) -> None:
        """Free all sequences. After an error, the tree may count on slots that were not written."""
        self._start_empty()
        self._model.clear()

    # What fits

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Let each sample start by itself. If some must wait, put common prefixes side by side."""
        tokens = sum(
            len(request.prompt.history) + _TOKENS_PER_SAMPLE * len(request.samples)
            for request in requests
        )
        if batch_size is not None or self._slots_needed() + tokens > self._budget:
            requests = queue_order.by_shared_prefix(requests, batch_size)
        return queue_order.in_groups(requests, most_samples=1)

    def can_add(self, new: NewSequences, spare_tokens: int) -> bool:
        """Say whether these fit in the budget. A prefix that is in the cache costs nothing."""
        self._free_drafts()
        first, *others = new.generated
        new_slots = self._last_prompt.new_slots_for(np.concatenate([new.prompt.history, first]))
        new_slots += sum(map(len, others))  # at most, since beams share much
        return self._slots_needed() + new_slots + spare_tokens <= self._budget

    def has_room(self, spare_tokens: int) -> bool:
        """Say whether so many more tokens fit in the budget, once all that can go has gone."""
        self._free_drafts()
        if self._slots_needed() + spare_tokens > self._budget:
            self._last_prompt.free_unshared()
        return self._slots_needed() + spare_tokens <= self._budget

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Return a fixed number. A drafted token is no row, so the batch size does not count."""
        return MOST_TOKENS_WITH_DRAFTS

    def _slots_needed(self) -> int:
        return len(self._tree) + self._new_token_count

    def _free_drafts(self) -> None:
        """Free the slots of drafted tokens, but for those that a sequence has taken over."""
        while self._draft_slots:
            self._tree.release(self._draft_slots.pop())

    # Adding, extending and dropping sequences

    def add(self, new: NewSequences) -> list[PackedSequence]:
        """Give sequences their slots. The next step prefills those that are not written yet."""
        refuse_empty(new.name, new.prompt.history)
        sequences = []
        for generated in new.generated:
            self._last_prompt.replace(np.concatenate([new.prompt.history, generated]))
            slots = self._tree.hold(self._last_prompt.slots)
            sequences.append(PackedSequence(slots, has_been_stepped=False))
        return sequences

    def extend(
        self, sequences: Sequence[PackedSequence], tokens: Array, parents: Array
    ) -> list[PackedSequence]:
        """Replace sequences by their continuations, which share their parents' slots."""
        continuations = []
        for token, place in zip(tokens.tolist(), parents.tolist(), strict=True):
            parent = sequences[place]
            known = None if parent.known is None else parent.known.after(token)
            continuations.append(PackedSequence(self._tree.hold(parent.slots), token, known))
        self._new_token_count += len(continuations)
        self.drop(sequences)
        return continuations

    def drop(self, sequences: Sequence[PackedSequence]) -> None:
        """Free the slots that only these sequences hold."""
        for sequence in sequences:
            self._tree.release(sequence.slots)
            sequence.known = None
            if sequence.new_token is not None:
                self._new_token_count -= 1

    def with_logits(self, sequences: Sequence[PackedSequence]) -> list[int]:
        """Return the places of those whose logits are known from the last call of the model."""
        return [place for place, sequence in enumerate(sequences) if sequence.known is not None]

    # Stepping

    def step(self, step: ModelStep[PackedSequence]) -> Logits:
        """Return the next-token logits of the step's sequences."""
        model_has_changed = self._catch_up_with_model(step)
        if model_has_changed:
            self._stop_reusing(step.sequences)
        for sequence in step.sequences:
            self._give_slot_to_new_token(sequence)
            sequence.has_been_stepped = True

        at_hand = logits_at_hand([sequence.known for sequence in step.sequences])
        if at_hand is not None:
            return at_hand
        self._free_drafts()
        return self._run_model(step)

    def _give_slot_to_new_token(self, sequence: PackedSequence) -> None:
        """Extend a sequence in the tree. If its draft had this token, the slot is written."""
        if sequence.new_token is not None:
            without_token = sequence.slots
            sequence.slots = self._tree.hold(without_token, [sequence.new_token])
            self._tree.release(without_token)
            sequence.new_token = None
            self._new_token_count -= 1

    def _run_model(self, step: ModelStep[PackedSequence]) -> Logits:
        """Compute the logits after each sequence, and after each token of its draft."""
        prefixes = [sequence.slots for sequence in step.sequences]
        for sequence, draft in zip(step.sequences, step.drafts, strict=False):
            with_draft = self._tree.hold(sequence.slots, draft)
            self._draft_slots.append(with_draft)
            prefixes += [
                with_draft[: end + 1] for end in range(len(sequence.slots), len(with_draft))
            ]
        if self._over_budget_warning is not None and len(self._tree) > self._budget:
            warning, self._over_budget_warning = self._over_budget_warning, None
            warnings.warn(warning, stacklevel=1)

        may_be_pending = step.purpose is not Purpose.ANYTHING
        self._model.defer(on=may_be_pending)
        if not may_be_pending and isinstance(self._last_prompt.logits, Pending):
            self._last_prompt.logits = None
        logits = self._logits_after(prefixes)

        count = len(step.sequences)
        for sequence, known in zip(
            step.sequences, known_from_call(logits, count, step.drafts), strict=True
        ):
            sequence.known = known
        return logits if len(prefixes) == count else logits.select(np.arange(count))

    def _logits_after(self, prefixes: list[Slots]) -> Logits:
        """Return a row for each prefix. Keep the last prompt's, for samples that join late."""
        last_prompt = self._last_prompt
        is_last_prompt = np.array(list(map(last_slot, prefixes))) == last_slot(last_prompt.slots)
        kept_logits = last_prompt.logits if is_last_prompt.any() else None
        needs_model = np.ones(len(prefixes), bool) if kept_logits is None else ~is_last_prompt

        wanted = [Wanted(prefixes[place], 1) for place in np.flatnonzero(needs_model).tolist()]
        packed = read_packed(self._model, self._tree, wanted)
        chunks = list(packed.chunks)
        if kept_logits is not None:
            chunks.append(kept_logits)
        output = chunks[0] if len(chunks) == 1 else self._model.join(chunks)

        rows = np.full(len(prefixes), output.shape[0] - 1)  # where the kept row is, if there is one
        rows[needs_model] = packed.rows
        logits = Logits(output, rows)
        if kept_logits is None and is_last_prompt.any():
            last_prompt.logits = logits.select(np.flatnonzero(is_last_prompt)[:1]).gathered()
        is_in_order = np.array_equal(rows, np.arange(output.shape[0]))
        return Logits(output) if is_in_order else logits

    # When the user changes the model

    def _catch_up_with_model(self, step: ModelStep[PackedSequence]) -> bool:
        """Check the model if anything could have changed it, and say whether something has."""
        if step.after_user_code and step.purpose is not Purpose.GUESS:
            # An edit of the weights in place may leave no trace that `refresh` could find.
            self._model.drop_sketch()
            self._last_prompt.logits = None
        if not (step.after_user_code or self._has_other_threads):
            return False
        self._has_other_threads = _other_threads_exist()
        return self._model.refresh()

    def _stop_reusing(self, sequences: Sequence[PackedSequence]) -> None:
        """Keep what the old model computed from all but the running sequences that hold it."""
        self._free_drafts()
        self._last_prompt.forget()
        self._tree.stop_sharing()
        for sequence in sequences:
            sequence.known = None
        # Those that were just added may share slots that the old model wrote. All let go before
        # any takes new ones, so that the cache does not grow.
        joining = [sequence for sequence in sequences if not sequence.has_been_stepped]
        tokens_of_each = [self._tree.tokens(sequence.slots) for sequence in joining]
        for sequence in joining:
            self._tree.release(sequence.slots)
        for sequence, tokens in zip(joining, tokens_of_each, strict=True):
            sequence.slots = self._tree.hold(NO_SLOTS, tokens)


def _other_threads_exist() -> bool:
    """Say whether another thread could change a model. A progress bar leaves one that cannot."""
    threads = [
        thread
        for thread in threading.enumerate()
        if not type(thread).__module__.startswith("tqdm.")
    ]
    return len(threads) > 1
