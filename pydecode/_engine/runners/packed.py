"""The packed runner: continuous batching with no padding, and with common prefixes stored once.

The model's KV cache is a pool of slots, one for each token. A `PrefixTree` gives each distinct
prefix one slot, and frees it when no sequence holds it any more. A `TreeReader` sends the tokens
of all unwritten slots through the model, as one flat input. This module ties the two to the
runner's contract, and keeps the cache within its budget.

Besides the scheduler's sequences, three things hold slots. All are only cached, and give way:

- the last prompt that was added, so that the next can share its start after its rows have ended.
  If a preempted sequence came back last, its generated tokens count as part of that prompt;
- the drafts of the model's last call, in case their tokens are drawn;
- in a runner that stays open, the `KeptPrefixes` of earlier sequences.

If the model needs checkpoints, each sequence and each drafted token is one. So are a few prefixes
of the last prompt, or else the kept ones, while there is room.

A step's `Purpose` says who reads its logits. For ANYTHING, all are computed. For a DRAW, or a draft
model's GUESS, they may be `Pending`: hidden states, from which a draw computes only what it needs.
"""

import dataclasses
import threading
import warnings
import weakref
from collections.abc import Sequence

import numpy as np

from pydecode._engine.request import Prompt, Request, refuse_empty
from pydecode._engine.runner import ModelStep, NewSequences, Purpose, SequenceGroup, Tally
from pydecode._engine.runners import queue_order
from pydecode._engine.runners.kept import KeptPrefixes
from pydecode._engine.runners.last_prompt import MOST_CHECKPOINTS, LastPrompt, branches_ahead
from pydecode._engine.runners.packing import PooledModel
from pydecode._engine.runners.read_ahead import (
    MOST_TOKENS_WITH_DRAFTS,
    KnownLogits,
    known_from_call,
    logits_at_hand,
)
from pydecode._engine.runners.reading import PackedLogits, TreeReader, Wanted
from pydecode._engine.runners.tree import NO_SLOTS, Slots, last_slot
from pydecode._inputs.arrays import Array, Pending
from pydecode._inputs.logits import Logits

# Sequences join only if every row then has room for so many more tokens. With less, they would soon
# be preempted again.
_HEADROOM = 8


@dataclasses.dataclass(eq=False, slots=True)
class PackedSequence:
    """The tokens in `slots`, which it holds in the tree, and then `new_token` if there is one."""

    slots: Slots
    prompt_length: int
    # This gets its slot only at the next step, once the scheduler has preempted what it must.
    # Before that, the slot could lie past the budget, and the pool would grow for nothing.
    new_token: int | None = None
    # Its next logits, if the model's last call gave them: after a step, or along an accepted draft.
    known: KnownLogits | None = None
    # Whether it was added since the last step, and so has yet to be prefilled.
    is_joining: bool = False


class PackedRunner:
    """A runner that sequences can join at any step.

    `budget` is the memory that it allows, in tokens. The scheduler runs one group even if that
    needs more, and then `over_budget_warning` is given, once. `reader` is for a `CoarseBatch`,
    which changes nothing in it.

    The user may change the model in mid-call. Once the model notices that, running sequences keep
    their keys and values, as in transformers' cache, and no other sequence gets to share them.
    """

    def __init__(
        self, model: PooledModel, budget: int, over_budget_warning: str | None = None
    ) -> None:
        self.model = model
        self.reader = TreeReader(model, budget)
        self.tree = self.reader.tree
        self._budget = self.reader.budget
        self._over_budget_warning = over_budget_warning
        # Whether another thread existed when the model was last checked, and so may change it.
        self._has_other_threads = True
        # Of the prompts in the queue, if the model needs checkpoints.
        self._branches_ahead = weakref.WeakKeyDictionary[Prompt, list[int]]()
        self._kept = KeptPrefixes(self.tree, needs_checkpoints=self.reader.needs_checkpoints)
        self._start_empty()

    def stay_open(self, tally: Tally) -> None:
        """Keep prompts and ended sequences, for as long as there is room."""
        self.reader.tally = tally
        self._kept.is_on = True

    def _start_empty(self) -> None:
        self._last_prompt = LastPrompt(self.tree)
        self._kept.forget()
        self.sequences: dict[PackedSequence, None] = {}
        self._new_token_count = 0  # of the sequences whose `new_token` has no slot yet
        # Each sequence with its draft, from the last call of the model.
        self._draft_slots: list[Slots] = []
        # In a draft model, the sequences of each step since some last joined. The next that join
        # go on from one of these.
        self._guessed: list[Slots] = []

    def clear(self) -> None:
        """Free all sequences. After an error, the tree may count on slots that were not written."""
        self._start_empty()
        self.reader.clear()

    # What fits

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Make one group for each sample. If some must wait, put common prefixes side by side."""
        tokens = sum(
            len(request.prompt.history) + _HEADROOM * len(request.samples) for request in requests
        )
        rows = len(self.sequences) + sum(len(request.samples) for request in requests)
        if batch_size is not None or not self._budget.holds(self._slots_needed() + tokens, rows):
            requests = queue_order.by_shared_prefix(requests, batch_size)
        self.expect([request.prompt for request in requests])
        return queue_order.in_groups(requests, most_samples=1)

    def expect(self, prompts: Sequence[Prompt]) -> None:
        """Take note that these will be added in this order, to have checkpoints where they part."""
        if self.reader.needs_checkpoints:
            branches = branches_ahead([prompt.history for prompt in prompts])
            self._branches_ahead.update(zip(prompts, branches, strict=True))

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Say whether these fit in the budget. A prefix that is in the cache costs nothing.

        Whatever the answer, this frees the part of the last prompt that they do not share, and any
        kept prefixes that are in their way.
        """
        self._free_drafts()
        # Only a group that was preempted has generated any tokens. The first of its samples or
        # beams is priced exactly, and the others as if they shared nothing but the prompt.
        first, *others = new.generated
        tokens = np.concatenate([new.prompt.history, first])
        self._last_prompt.move_to_cached_start(tokens)
        self._kept.note_use(self._last_prompt.slots)
        new_slots = len(tokens) - len(self._last_prompt.slots) + sum(map(len, others))
        new_slots += new.extra_tokens  # of a negative prompt, which is added with them
        # With one checkpoint more, which the rows must leave to the prefix that they share.
        return self._make_room(new_slots + _HEADROOM * rows, checkpoints=rows + 1)

    def make_room(self, spare_tokens: int) -> bool:
        """Say whether so many more tokens fit in the budget, once what is only cached has gone."""
        self._free_drafts()
        if self._make_room(0, len(self.sequences), drafted=spare_tokens):
            return True
        self._last_prompt.free_unshared()
        return self._make_room(0, len(self.sequences), drafted=spare_tokens)

    def _make_room(self, new_slots: int, checkpoints: int, drafted: int = 0) -> bool:
        """Free kept prefixes until these fit beside the rest, and say whether they do."""
        while not self._budget.holds(
            self._slots_needed() + new_slots + drafted,
            checkpoints + len(self._kept),
            drafted,
            self.reader.extents,
        ):
            if not self._kept:
                return False
            self._kept.free_oldest()
        return True

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Return a fixed number. A drafted token is no row, so the batch size does not count."""
        return MOST_TOKENS_WITH_DRAFTS

    def _slots_needed(self) -> int:
        return len(self.tree) + self._new_token_count

    def _free_drafts(self) -> None:
        """Let go of the last drafts. A token that was drawn stays, as its sequence holds it too.

        One that is still a sequence's `new_token` loses its slot, and is merely read again.
        """
        while self._draft_slots:
            self.tree.release(self._draft_slots.pop())

    # Adding, extending and dropping sequences

    def add(self, new: NewSequences) -> list[PackedSequence]:
        """Give sequences their slots. The next step prefills those that are not written yet."""
        refuse_empty(new.name, new.prompt.history)
        prompt_length = len(new.prompt.history)
        cached_length = 0
        if self._kept:  # an empty batch takes sequences without asking for room
            self.make_room_for(new, len(self.sequences) + len(new.generated))
            cached_length = len(self._last_prompt.slots)
        sequences = []
        branches = self._branches_ahead.get(new.prompt, ())
        for generated in new.generated:
            self._last_prompt.replace(np.concatenate([new.prompt.history, generated]), branches)
            slots = self.tree.hold(self._last_prompt.slots)
            sequences.append(PackedSequence(slots, prompt_length, is_joining=True))
            self._kept.keep_branches(slots, [cached_length, *branches])
            self._kept.keep_prompt(slots[: prompt_length - new.scored_tokens])
        self.sequences |= dict.fromkeys(sequences)
        self._guessed = []
        return sequences

    def extend(
        self, sequences: Sequence[PackedSequence], tokens: Array, parents: Array
    ) -> list[PackedSequence]:
        """Replace sequences by their continuations, which share their parents' slots."""
        continuations = []
        for token, place in zip(tokens.tolist(), parents.tolist(), strict=True):
            parent = sequences[place]
            known = None if parent.known is None else parent.known.after(token)
            slots = self.tree.hold(parent.slots)
            continuations.append(PackedSequence(slots, parent.prompt_length, token, known))
        self._new_token_count += len(continuations)
        self.sequences |= dict.fromkeys(continuations)
        if self._kept.is_on:
            self._keep_ended(sequences, parents)
        self._release(sequences)
        return continuations

    def _keep_ended(self, sequences: Sequence[PackedSequence], parents: Array) -> None:
        """Keep those that have no continuation, unless they are beams that have lost to a fork."""
        continued = set(parents.tolist())
        if len(continued) == len(parents):
            for place, sequence in enumerate(sequences):
                if place not in continued:
                    self._kept.keep(sequence.slots)

    def drop(self, sequences: Sequence[PackedSequence]) -> None:
        """Free the slots that only these sequences hold, or keep them for later prompts."""
        for sequence in sequences:
            self._kept.keep(sequence.slots)
        self._release(sequences)

    def _release(self, sequences: Sequence[PackedSequence]) -> None:
        for sequence in sequences:
            del self.sequences[sequence]
            self.tree.release(sequence.slots)
            sequence.known = None
            if sequence.new_token is not None:
                self._new_token_count -= 1

    def with_logits(self, sequences: Sequence[PackedSequence]) -> list[int]:
        """Return the places of those whose logits are known from the last call of the model."""
        return [place for place, sequence in enumerate(sequences) if sequence.known is not None]

    # Stepping

    def step(self, step: ModelStep[PackedSequence]) -> Logits:
        """Return the next-token logits of the step's sequences."""
        # A guess from old weights can only be rejected, so a draft model keeps its copies.
        if step.after_user_code and step.purpose is not Purpose.GUESS:
            self._forget_copies_of_output()
        self._catch_up(after_user_code=step.after_user_code)
        for sequence in step.sequences:
            self._give_slot_to_new_token(sequence)

        at_hand = logits_at_hand([sequence.known for sequence in step.sequences])
        if at_hand is not None:
            return at_hand
        self._free_drafts()
        tally = self.reader.tally
        tokens = self._take_tokens_to_read(step.sequences) + sum(map(len, step.drafts))
        read_before = tally.tokens_read
        logits = self._run_model(step)
        tally.tokens_reused += max(tokens - (tally.tokens_read - read_before), 0)
        return logits

    def read(self, sequences: Sequence[PackedSequence], counts: Sequence[int]) -> PackedLogits:
        """Return the logits after so many last tokens of sequences that have just been added.

        The other sequences stay as they are. If this raises, or its chunks do, `clear` comes next.
        """
        self._catch_up(after_user_code=True)
        self._free_drafts()
        self.model.defer(on=False)
        kept = [sequence.slots for sequence in self.sequences]
        kept += self._cached_checkpoints(len(self.sequences), drafted=0)
        pairs = zip(sequences, counts, strict=True)
        logits = self.reader.read([Wanted(each.slots, count) for each, count in pairs], kept)
        tokens = self._take_tokens_to_read(sequences)
        self.reader.tally.tokens_reused += max(tokens - logits.token_count, 0)
        return logits

    def _take_tokens_to_read(self, sequences: Sequence[PackedSequence]) -> int:
        """Count what the model would now read if they shared nothing. They have then joined."""
        count = 0
        for sequence in sequences:
            count += len(sequence.slots) if sequence.is_joining else 1
            sequence.is_joining = False
        return count

    def _give_slot_to_new_token(self, sequence: PackedSequence) -> None:
        """Extend a sequence in the tree. If its draft had this token, the slot is written."""
        if sequence.new_token is not None:
            without_token = sequence.slots
            sequence.slots = self.tree.hold(without_token, [sequence.new_token])
            self.tree.release(without_token)
            sequence.new_token = None
            self._new_token_count -= 1
            self._kept.follow(sequence.slots, sequence.prompt_length)

    def _run_model(self, step: ModelStep[PackedSequence]) -> Logits:
        """Compute the logits after each sequence, and after each token of its draft."""
        prefixes = [sequence.slots for sequence in step.sequences]
        if step.drafts:
            for sequence, draft in zip(step.sequences, step.drafts, strict=True):
                prefixes += self._hold_draft(sequence, draft)
        count = len(step.sequences)
        drafted = len(prefixes) - count
        fits = self._budget.holds(len(self.tree), count, drafted)
        if self._over_budget_warning is not None and not fits:
            warning, self._over_budget_warning = self._over_budget_warning, None
            warnings.warn(warning, stacklevel=1)

        may_be_pending = step.purpose is not Purpose.ANYTHING
        self.model.defer(on=may_be_pending)
        if not may_be_pending and isinstance(self._last_prompt.logits, Pending):
            self._last_prompt.logits = None  # this step's reader needs real ones
        cached = self._cached_checkpoints(count, drafted)
        if self.reader.needs_checkpoints and step.purpose is Purpose.GUESS:
            self._guessed += prefixes
        logits = self._logits_after(prefixes, kept=[*prefixes, *cached])

        known_of_each = known_from_call(logits, count, step.drafts)
        for sequence, known in zip(step.sequences, known_of_each, strict=True):
            sequence.known = known
        return logits if len(prefixes) == count else logits.select(np.arange(count))

    def _cached_checkpoints(self, rows: int, drafted: int) -> list[Slots]:
        """Return the checkpoints that stay through a call of the model, beside its rows' own."""
        if not self.reader.needs_checkpoints:
            return []
        if self._kept.is_on:
            wished = self._kept.newest_first()
        else:
            wished = [*self._guessed, *self._last_prompt.checkpoints(MOST_CHECKPOINTS)]
        extents = self.reader.extents
        room = self._budget.spare_checkpoints(len(wished), len(self.tree), rows, drafted, extents)
        return wished[:room]

    def _hold_draft(self, sequence: PackedSequence, draft: Sequence[int]) -> list[Slots]:
        """Give a draft its slots, and return the sequence as far as each of the draft's tokens."""
        with_draft = self.tree.hold(sequence.slots, draft)
        self._draft_slots.append(with_draft)
        return [with_draft[: end + 1] for end in range(len(sequence.slots), len(with_draft))]

    def _logits_after(self, prefixes: list[Slots], kept: list[Slots]) -> Logits:
        """Return one row of logits for each prefix.

        The samples of a prompt may join at different steps. So the row after the last prompt is
        kept when it is computed, and stands in for the model when it is wanted again.
        """
        last_prompt = self._last_prompt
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

    # When the user changes the model

    def _forget_copies_of_output(self) -> None:
        """Forget what is cheap to make again, since `refresh` can miss an edit in place."""
        self.model.drop_sketch()  # a copy of the output layer in 8 bits, for pending logits
        self._last_prompt.logits = None

    def _catch_up(self, *, after_user_code: bool) -> None:
        """Have the model look for changes, unless no code has run that could have made any."""
        if after_user_code or self._has_other_threads:
            self._has_other_threads = _other_threads_exist()
            if self.model.refresh():
                self._stop_sharing_old_slots()

    def _stop_sharing_old_slots(self) -> None:
        """Leave what the old model computed to the running sequences, and forget all its logits."""
        self._free_drafts()
        self._last_prompt.forget()
        self._kept.free_all()
        self.tree.stop_sharing()
        for sequence in self.sequences:
            sequence.known = None
        # Those that are joining may have found slots that the old model wrote, so they get new
        # ones. All let go first, so that the new slots are the freed ones where they can be.
        joining = [sequence for sequence in self.sequences if sequence.is_joining]
        tokens_of_each = [self.tree.tokens(sequence.slots) for sequence in joining]
        for sequence in joining:
            self.tree.release(sequence.slots)
        for sequence, tokens in zip(joining, tokens_of_each, strict=True):
            sequence.slots = self.tree.hold(NO_SLOTS, tokens)


def _other_threads_exist() -> bool:
    """Say whether another thread could change a model. A progress bar leaves one that cannot."""
    threads = [
        thread
        for thread in threading.enumerate()
        if not type(thread).__module__.startswith("tqdm.")
    ]
    return len(threads) > 1
