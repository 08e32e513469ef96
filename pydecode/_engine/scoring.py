"""Scoring over the prefix tree. The tokens are given, so there is no search and no step."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.runners.last_prompt import MOST_CHECKPOINTS, LastPrompt, branches_ahead
from pydecode._engine.runners.reading import PackedLogits, TreeReader, Wanted
from pydecode._inputs.arrays import Array

# Texts are held until their unread tokens fill about so many calls of the model.
_CALLS_HELD = 4
# So many continuations of one prompt count as one text of a batch, since the prompt is read once.
_CHOICES_AS_ONE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class ScoredText:
    """A prompt, and the tokens after it whose logprobs are wanted."""

    prompt: Prompt
    continuation: list[int]

    @functools.cached_property
    def decoder_ids(self) -> tuple[int, ...]:
        """What a causal model reads, or a decoder. The last token is only predicted."""
        return (*self.prompt.history.tolist(), *self.continuation[:-1])

    @functools.cached_property
    def encoder_ids(self) -> tuple[int, ...]:
        """What an encoder reads; nothing, for a causal model."""
        return () if self.prompt.start is None else tuple(self.prompt.ids.tolist())


def batches_by_prefix(texts: Sequence[ScoredText], batch_size: int) -> Iterator[list[ScoredText]]:
    """Yield batches of `batch_size` prompts with their continuations, in sorted order."""
    ordered = sorted(texts, key=lambda text: (text.prompt.sort_key, text.continuation))
    counted_as_one = []
    for _, of_prompt in itertools.groupby(ordered, key=lambda text: text.prompt.sort_key):
        choices = list(of_prompt)
        firsts = range(0, len(choices), _CHOICES_AS_ONE)
        counted_as_one += [choices[first : first + _CHOICES_AS_ONE] for first in firsts]
    for first in range(0, len(counted_as_one), batch_size):
        yield list(itertools.chain.from_iterable(counted_as_one[first : first + batch_size]))


def read_in_tree(
    reader: TreeReader, batches: Sequence[Sequence[ScoredText]]
) -> Iterator[tuple[Sequence[ScoredText], PackedLogits]]:
    """Yield a few texts at a time, with the logits before each token of their continuations.

    Texts that come in sorted order have each distinct prefix read once, also across batches. Each
    must fit in the budget. The caller must read all logits before it takes the next texts.
    """
    model, tree, budget = reader.model, reader.tree, reader.budget
    last_prompt = LastPrompt(tree)
    most_unwritten = _CALLS_HELD * model.most_tokens

    def is_full(text_count: int, next_ids: Array) -> bool:
        if tree.unwritten_count >= most_unwritten:
            return True
        last_prompt.cut_to_common_start(next_ids)
        slots = len(tree) + last_prompt.new_slots_for(next_ids)
        # The next text takes a checkpoint, and so does a prefix that later ones share.
        return not budget.holds(slots, text_count + 2, extents=reader.extents)

    branches: dict[ScoredText, list[int]] = {}
    if reader.needs_checkpoints:
        texts = list(itertools.chain.from_iterable(batches))
        ahead = branches_ahead([np.array(text.decoder_ids) for text in texts])
        branches = dict(zip(texts, ahead, strict=True))

    for batch in batches:
        if model.refresh():
            last_prompt.forget()
            tree.stop_sharing()
        first = 0
        while first < len(batch):
            held: list[Wanted] = []
            for text in batch[first:]:
                ids = np.array(text.decoder_ids)
                if held and is_full(len(held), ids):
                    break
                last_prompt.replace(ids, branches.get(text, ()))
                held.append(Wanted(tree.hold(last_prompt.slots), len(text.continuation)))
            room = budget.spare_checkpoints(
                MOST_CHECKPOINTS, len(tree), len(held), 0, reader.extents
            )
            yield batch[first : first + len(held)], reader.read(held, last_prompt.checkpoints(room))
            for wanted in held:
                tree.release(wanted.slots)
            first += len(held)
