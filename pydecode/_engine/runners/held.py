"""Who holds slots in a packed model's KV cache, and how they keep within its budget.

Sequences come first. Three more things hold slots, which are only cached, and give way:

- the last prompt that was added, so that the next can share its start after its rows have ended.
  If a preempted sequence came back last, its generated tokens count as part of that prompt;
- the drafts of the model's last call, in case their tokens are drawn;
- in a runner that stays open, the `KeptPrefixes` of earlier sequences.

If the model needs checkpoints, each sequence and each drafted token is one. So are a few prefixes
of the last prompt, or else the kept ones, while there is room.
"""

import dataclasses
import weakref
from collections.abc import Sequence

import numpy as np

from pydecode._engine.request import Prompt, refuse_empty
from pydecode._engine.runner import NewSequences
from pydecode._engine.runners.kept import KeptPrefixes
from pydecode._engine.runners.last_prompt import MOST_CHECKPOINTS, LastPrompt, branches_ahead
from pydecode._engine.runners.read_ahead import KnownLogits
from pydecode._engine.runners.reading import TreeReader
from pydecode._engine.runners.tree import NO_SLOTS, Slots
from pydecode._inputs.arrays import Array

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


class HeldSequences:
    """The sequences in a reader's tree, and what is cached beside them."""

    def __init__(self, reader: TreeReader) -> None:
        self.reader = reader
        self._tree = reader.tree
        self._budget = reader.budget
        # Of the prompts in the queue, if the model needs checkpoints.
        self._branches_ahead = weakref.WeakKeyDictionary[Prompt, list[int]]()
        self.kept = KeptPrefixes(
            self._tree, self._budget.layout.window, needs_checkpoints=reader.needs_checkpoints
        )
        self._start_empty()

    def _start_empty(self) -> None:
        self.last_prompt = LastPrompt(self._tree)
        self.kept.forget()
        self.sequences: dict[PackedSequence, None] = {}
        self._new_token_count = 0  # of the sequences whose `new_token` has no slot yet
        # Each sequence with its draft, from the last call of the model.
        self._draft_slots: list[Slots] = []

    def clear(self) -> None:
        """Free everything. After an error, the tree may count on slots that were not written."""
        self._start_empty()
        self.reader.clear()

    # What fits

    def fit_at_once(self, prompt_tokens: int, rows: int) -> bool:
        """Say whether so many more rows fit for certain, whatever their prompts share."""
        slots = self._slots_needed() + prompt_tokens + _HEADROOM * rows
        return self._budget.holds(slots, len(self.sequences) + rows)

    def make_room_for(self, new: NewSequences, rows: int, *, scored: int = 0) -> bool:
        """Say whether these fit in the budget. A prefix that is in the cache costs nothing.

        There will then be so many `rows`, of which so many are only `scored`, and do not grow.
        Whatever the answer, this frees the part of the last prompt that they do not share, and any
        kept prefixes that are in their way.
        """
        self.free_drafts()
        # Only a group that was preempted has generated any tokens. The first of its samples or
        # beams is priced exactly, and the others as if they shared nothing but the prompt.
        first, *others = new.generated
        tokens = np.concatenate([new.prompt.history, first])
        self.last_prompt.move_to_cached_start(tokens)
        self.kept.note_use(self.last_prompt.slots)
        new_slots = len(tokens) - len(self.last_prompt.slots) + sum(map(len, others))
        new_slots += new.extra_tokens  # of a negative prompt, which is added with them
        # With one checkpoint more, which the rows must leave to the prefix that they share.
        return self._free_kept_for(new_slots + _HEADROOM * (rows - scored), checkpoints=rows + 1)

    def make_room(self, spare_tokens: int) -> bool:
        """Say whether so many more tokens fit in the budget, once what is only cached has gone."""
        self.free_drafts()
        if self._free_kept_for(0, len(self.sequences), drafted=spare_tokens):
            return True
        self.last_prompt.free_unshared()
        return self._free_kept_for(0, len(self.sequences), drafted=spare_tokens)

    def _free_kept_for(self, new_slots: int, checkpoints: int, drafted: int = 0) -> bool:
        """Free kept prefixes until these fit beside the rest, and say whether they do."""
        while not self._budget.holds(
            self._slots_needed() + new_slots + drafted,
            checkpoints + len(self.kept),
            drafted,
            self.reader.extents,
        ):
            if not self.kept:
                return False
            self.kept.free_oldest()
        return True

    def _slots_needed(self) -> int:
        return len(self._tree) + self._new_token_count

    # Checkpoints

    def expect(self, prompts: Sequence[Prompt]) -> None:
        """Take note that these will be added in this order, to have checkpoints where they part."""
        if self.reader.needs_checkpoints:
            branches = branches_ahead([prompt.history for prompt in prompts])
            self._branches_ahead.update(zip(prompts, branches, strict=True))

    def cached_checkpoints(self, drafted: int = 0, first: Sequence[Slots] = ()) -> list[Slots]:
        """Return those that stay through a call of the model, beside the sequences and drafts."""
        if not self.reader.needs_checkpoints:
            return []
        if self.kept.is_on:
            wished = [*first, *self.kept.newest_first()]
        else:
            wished = [*first, *self.last_prompt.checkpoints(MOST_CHECKPOINTS)]
        room = self._budget.spare_checkpoints(
            len(wished), len(self._tree), len(self.sequences), drafted, self.reader.extents
        )
        return wished[:room]

    # Adding, extending and dropping sequences

    def add(self, new: NewSequences, scored_tokens: int = 0) -> list[PackedSequence]:
        """Give sequences their slots. Later prompts go on from before any that are scored."""
        refuse_empty(new.name, new.prompt.history)
        prompt_length = len(new.prompt.history) - scored_tokens
        cached_length = 0
        if self.kept:  # an empty batch takes sequences without asking for room
            self.make_room_for(new, len(self.sequences) + len(new.generated))
            cached_length = len(self.last_prompt.slots)
        self.kept.note_rows(len(self.sequences) + len(new.generated))
        sequences = []
        branches = self._branches_ahead.get(new.prompt, ())
        for generated in new.generated:
            self.last_prompt.replace(np.concatenate([new.prompt.history, generated]), branches)
            slots = self._tree.hold(self.last_prompt.slots)
            sequences.append(PackedSequence(slots, prompt_length, is_joining=True))
            self.kept.keep_branches(slots, [cached_length, *branches])
            self.kept.keep_prompt(slots[:prompt_length])
        self.sequences |= dict.fromkeys(sequences)
        return sequences

    def extend(
        self, sequences: Sequence[PackedSequence], tokens: Array, parents: Array
    ) -> list[PackedSequence]:
        """Replace sequences by their continuations, which share their parents' slots."""
        continuations = []
        for token, place in zip(tokens.tolist(), parents.tolist(), strict=True):
            parent = sequences[place]
            known = None if parent.known is None else parent.known.after(token)
            slots = self._tree.hold(parent.slots)
            continuations.append(PackedSequence(slots, parent.prompt_length, token, known))
        self._new_token_count += len(continuations)
        self.sequences |= dict.fromkeys(continuations)
        if self.kept.is_on:
            self._keep_ended(sequences, parents)
        self._release(sequences)
        return continuations

    def _keep_ended(self, sequences: Sequence[PackedSequence], parents: Array) -> None:
        """Keep those that have no continuation, unless they are beams that have lost to a fork."""
        continued = set(parents.tolist())
        if len(continued) == len(parents):
            for place, sequence in enumerate(sequences):
                if place not in continued:
                    self.kept.keep(sequence.slots)

    def drop(self, sequences: Sequence[PackedSequence]) -> None:
        """Free the slots that only these sequences hold, or keep them for later prompts."""
        for sequence in sequences:
            self.kept.keep(sequence.slots)
        self._release(sequences)

    def _release(self, sequences: Sequence[PackedSequence]) -> None:
        for sequence in sequences:
            del self.sequences[sequence]
            self._tree.release(sequence.slots)
            sequence.known = None
            if sequence.new_token is not None:
                self._new_token_count -= 1

    def give_slot_to_new_token(self, sequence: PackedSequence) -> None:
        """Extend a sequence in the tree. If its draft had this token, the slot is written."""
        if sequence.new_token is not None:
            without_token = sequence.slots
            sequence.slots = self._tree.hold(without_token, [sequence.new_token])
            self._tree.release(without_token)
            sequence.new_token = None
            self._new_token_count -= 1
            self.kept.follow(sequence.slots, sequence.prompt_length)

    # Drafts

    def hold_draft(self, sequence: PackedSequence, draft: Sequence[int]) -> list[Slots]:
        """Give a draft its slots, and return the sequence as far as each of the draft's tokens."""
        with_draft = self._tree.hold(sequence.slots, draft)
        self._draft_slots.append(with_draft)
        return [with_draft[: end + 1] for end in range(len(sequence.slots), len(with_draft))]

    def free_drafts(self) -> None:
        """Let go of the last drafts. A token that was drawn stays, as its sequence holds it too.

        One that is still a sequence's `new_token` loses its slot, and is merely read again.
        """
        while self._draft_slots:
            self._tree.release(self._draft_slots.pop())

    # When the user changes the model

    def catch_up(self) -> None:
        """If the model has changed, leave what it computed to the running sequences alone."""
        if not self.reader.model.refresh():
            return
        self.free_drafts()
        self.last_prompt.forget()
        self.kept.free_all()
        self._tree.stop_sharing()
        for sequence in self.sequences:
            sequence.known = None
        # Those that are joining may have found slots that the old model wrote, so they get new
        # ones. All let go first, so that the new slots are the freed ones where they can be.
        joining = [sequence for sequence in self.sequences if sequence.is_joining]
        tokens_of_each = [self._tree.tokens(sequence.slots) for sequence in joining]
        for sequence in joining:
            self._tree.release(sequence.slots)
        for sequence, tokens in zip(joining, tokens_of_each, strict=True):
            sequence.slots = self._tree.hold(NO_SLOTS, tokens)
