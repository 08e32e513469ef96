"""Scoring over the prefix tree. The tokens are given, so there is no search and no step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.runner import NewSequences
from pydecode._engine.runners.held import HeldSequences, PackedSequence
from pydecode._engine.runners.reading import PackedLogits, Wanted

# Texts are held until their unread tokens fill about so many calls of the model.
_CALLS_HELD = 4
# So many continuations of one prompt count as one text of a batch, since the prompt is read once.
_CHOICES_AS_ONE = 16

_ResultT = TypeVar("_ResultT")


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely one continuation is.

    Attributes
    ----------
    tokens : list of int
        The tokens that hold any of the continuation.
    logprobs : list of float
        One for each token.
    logprob : float
        Their sum.
    is_greedy : bool
        Whether each token is the model's first choice.
    """

    __module__ = "pydecode.evaluate.scoring"  # as pickles name it

    tokens: list[int]
    logprobs: list[float]
    logprob: float
    is_greedy: bool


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
    held: HeldSequences,
    batches: Sequence[Sequence[ScoredText]],
    use_logits: Callable[[Sequence[ScoredText], PackedLogits], list[_ResultT]],
) -> Iterator[list[_ResultT]]:
    """Read a few texts at a time, and yield what `use_logits` makes of them.

    It gets the logits before each token of their continuations, and must read all. Texts that come
    in sorted order have each distinct prefix read once, also across batches. Each must fit in the
    budget. A runner may step other sequences in between. While those leave no room, this yields
    empty lists.
    """
    prompts = {text: Prompt(np.array(text.decoder_ids)) for batch in batches for text in batch}
    held.expect(list(prompts.values()))
    reader = held.reader
    most_unwritten = _CALLS_HELD * reader.model.most_tokens
    for batch in batches:
        first = 0
        while first < len(batch):
            held.catch_up()
            sequences: list[PackedSequence] = []
            for text in batch[first:]:
                new = NewSequences(prompts[text])
                if sequences and reader.tree.unwritten_count >= most_unwritten:
                    break
                rows, scored = len(held.sequences) + 1, len(sequences) + 1
                if held.sequences and not held.make_room_for(new, rows, scored=scored):
                    break
                sequences += held.add(new, scored_tokens=len(text.continuation) - 1)
            texts = batch[first : first + len(sequences)]
            first += len(sequences)
            with reader.tally.in_place_of(sum(len(text.decoder_ids) for text in texts)):
                results = use_logits(texts, _read(held, sequences, texts)) if texts else []
            held.drop(sequences)
            yield results


def _read(
    held: HeldSequences, sequences: Sequence[PackedSequence], texts: Sequence[ScoredText]
) -> PackedLogits:
    """Read the sequences of some texts, and leave all others their checkpoints."""
    held.free_drafts()
    held.reader.model.defer(on=False)
    wanted = [
        Wanted(sequence.slots, len(text.continuation))
        for sequence, text in zip(sequences, texts, strict=True)
    ]
    kept = [sequence.slots for sequence in held.sequences]
    return held.reader.read(wanted, kept + held.cached_checkpoints())
