"""The last prompt that entered a prefix tree, which is held so that the next can share its start.

Within one call, that is all the prefix cache there is beyond the live sequences. It is enough for
prompts that come in sorted order: each shares most with the one before it.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from pydecode._engine.runner import NO_TOKENS
from pydecode._engine.runners.tree import NO_SLOTS, PrefixTree, Slots
from pydecode._inputs.arrays import Array, common_length
from pydecode._inputs.logits import ModelOutput

# The most checkpoints that are kept for later prompts. One of Qwen3.5-0.8B takes 20 MB.
MOST_CHECKPOINTS = 4


class LastPrompt:
    """Holds the slots of one prompt, or of what is left of it once it has been cut.

    For a sequence that was preempted and is added again, the prompt includes its generated tokens.
    """

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._tokens = NO_TOKENS
        self.slots: Slots = NO_SLOTS
        # The one row of logits that follows it, if kept. Its later samples need no model call.
        self.logits: ModelOutput | None = None
        # The lengths up to which earlier prompts had its tokens, or later ones will.
        self._branches: set[int] = set()

    def checkpoints(self, count: int) -> list[Slots]:
        """Return up to so many of its prefixes, from which later prompts are likely to go on.

        They end where it branches from others, or at its own end. Those come first that lie
        furthest past the one before.
        """
        lengths = np.unique([0, *self._branches, len(self.slots)])
        best = np.argsort(-np.diff(lengths), kind="stable")[:count]
        return [self.slots[:length] for length in lengths[1:][best]]

    def move_to_cached_start(self, prompt: Array) -> None:
        """Hold instead as much of this prompt, which comes next, as has slots in the tree."""
        self._cut(common_length(self._tokens, prompt))
        rest = prompt[len(self.slots) :].tolist()
        self._lengthen(prompt[: len(self.slots) + self._tree.cached_length(self.slots, rest)])

    def replace(self, prompt: Array, branches: Sequence[int] = ()) -> None:
        """Hold this prompt instead, with its `branches_ahead` if those are known."""
        self._cut(common_length(self._tokens, prompt))
        self._branches.update(branches)
        self._lengthen(prompt)

    def _lengthen(self, prompt: Array) -> None:
        rest = prompt[len(self.slots) :].tolist()
        if rest:
            self._set(self._tree.hold(self.slots, rest), prompt.copy())

    def free_unshared(self) -> None:
        """Free the slots that no other sequence holds."""
        self._cut(self._tree.shared_length(self.slots))

    def forget(self) -> None:
        """Hold nothing."""
        self._cut(0)

    def _cut(self, length: int) -> None:
        self._branches = {branch for branch in self._branches if branch < length} | {length}
        if length < len(self.slots):
            self._set(self._tree.hold(self.slots[:length]), self._tokens[:length])

    def _set(self, held_slots: Slots, tokens: Array) -> None:
        self._tree.release(self.slots)
        self.slots = held_slots
        self._tokens = tokens
        self.logits = None


def branches_ahead(prompts: Sequence[Array]) -> list[list[int]]:
    """Return for each prompt the rising lengths of its starts, from which later prompts go on."""
    of_each: list[list[int]] = [[]]
    for later, prompt in itertools.pairwise(reversed(prompts)):
        length = common_length(prompt, later)
        of_each.append([*(branch for branch in of_each[-1] if branch < length), length])
    return of_each[::-1][: len(prompts)]
