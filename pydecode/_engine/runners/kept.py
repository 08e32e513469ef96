"""The prefix cache of a runner that stays open: what rows leave behind for later prompts."""

import collections
from collections.abc import Iterable

from pydecode._engine.runners.tree import PrefixTree, Slots, last_slot

# Each checkpoint takes time in every step. So there are at most so many, and so many more for each
# of the most rows that have run at once.
_MOST_CHECKPOINTS = 512
_CHECKPOINTS_PER_ROW = 12
# A model that needs checkpoints must guess where a later prompt will leave a row's tokens.
# That may be so many tokens before its prompt's end: a prompt that comes again needs the logits of
# its last token, and a chat template may leave the opening of the thinking out of earlier turns.
_BEFORE_PROMPTS_END = (12, 4, 1)
# Or it may be shortly before the row's end, where a stop string or white space is cut from the
# text. So a row has a checkpoint at each of the last two multiples of this length. And it may be
# anywhere before, where the text is tokenised otherwise than it was drawn. So a few of those stay.
_STRIDE = 4


class KeptPrefixes:
    """Holds prefixes in a tree. The least recently used go first.

    If the model `needs_checkpoints`, each prefix is one. Until `is_on`, it holds nothing.
    """

    def __init__(self, tree: PrefixTree, window: int, *, needs_checkpoints: bool) -> None:
        self.is_on = False
        self._tree = tree
        self._needs_checkpoints = needs_checkpoints
        # A prefix is known by its last slot, and its checkpoint needs those in its window.
        self._tail_length = max(window, 1)
        self._most_rows = 0
        self._held = collections.OrderedDict[int, Slots]()  # by their last slots, oldest first

    def __len__(self) -> int:
        return len(self._held)

    def newest_first(self) -> list[Slots]:
        """Return the last slots of all prefixes, as far back as a window reaches."""
        return list(reversed(self._held.values()))

    def keep(self, prefix: Slots) -> None:
        """Hold a prefix that is in the tree, as the one that was used last."""
        if not self.is_on or not len(prefix):
            return
        slot = last_slot(prefix)
        if slot not in self._held:
            self._held[slot] = self._tree.hold(prefix[-self._tail_length :].copy())
        self._held.move_to_end(slot)
        most_checkpoints = _MOST_CHECKPOINTS + _CHECKPOINTS_PER_ROW * self._most_rows
        if self._needs_checkpoints and len(self._held) > most_checkpoints:
            self.free_oldest()

    def note_rows(self, count: int) -> None:
        """Take note that so many rows run."""
        self._most_rows = max(self._most_rows, count)

    def note_use(self, cached: Slots) -> None:
        """Take note that a prompt begins with these slots, and so may need the last checkpoint."""
        if not self._needs_checkpoints:
            return
        for slot in reversed(cached.tolist()):
            if slot in self._held:
                self._held.move_to_end(slot)
                return

    def keep_branches(self, prompt: Slots, lengths: Iterable[int]) -> None:
        """Hold the starts of a prompt from which others are known to go on."""
        if self._needs_checkpoints:
            for length in lengths:
                self.keep(prompt[:length])

    def keep_prompt(self, prompt: Slots) -> None:
        """Hold the starts of a prompt from which its next turn is likely to go on."""
        if not self._needs_checkpoints:
            self.keep(prompt)
            return
        for distance in _BEFORE_PROMPTS_END:
            self.keep(prompt[:-distance])

    def follow(self, row: Slots, prompt_length: int) -> None:
        """Move a row's checkpoints along, after it has grown by a token."""
        strides, rest = divmod(len(row) - prompt_length, _STRIDE)
        if not (self.is_on and self._needs_checkpoints) or rest:
            return
        self.keep(row)
        for distance in _BEFORE_PROMPTS_END:  # however long the reply, its next turn may need these
            slot = last_slot(row[: max(prompt_length - distance, 0)])
            if slot in self._held:
                self._held.move_to_end(slot)
        passed = last_slot(row[: -2 * _STRIDE])
        if strides > 2 and not _stays(strides - 2) and passed in self._held:
            self._tree.release(self._held.pop(passed))

    def free_oldest(self) -> None:
        """Let go of one prefix."""
        _, prefix = self._held.popitem(last=False)
        self._tree.release(prefix)

    def free_all(self) -> None:
        """Let go of all prefixes."""
        while self._held:
            self.free_oldest()

    def forget(self) -> None:
        """Take note that the tree has been cleared."""
        self._held.clear()


def _stays(strides: int) -> bool:
    """Say whether a checkpoint stays so far into a reply: at 2, 4, 6, 8, 12, 16, 24, 32..."""
    spacing = 1 << max(strides.bit_length() - 2, 1)
    return strides % spacing == 0
