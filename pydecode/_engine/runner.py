"""The one contract between the scheduler and a model.

A runner holds sequences of tokens, with whatever the model keeps for them, such as a KV cache. It
hands out a handle for each sequence. A handle means nothing to the caller, who only gives it back,
and may use it as a key. A sequence lives like this:

    add  ->  step  ->  extend  ->  step  ->  extend  ->  ...  ->  drop

`step` gives its next-token logits, and `extend` puts its continuations in its place.
"""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from pydecode._engine.request import Guidance, Prompt, Request
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits

Handle = TypeVar("Handle")

NO_TOKENS: Array = np.empty(0, np.int64)


class NewSequences(NamedTuple):
    """Sequences that follow one prompt, and that a runner is asked to add."""

    prompt: Prompt
    # For each sequence, the tokens after the prompt. Only one that was preempted has any.
    generated: Sequence[Array] = (NO_TOKENS,)
    # How many rows of the batch they may come to fill. One sequence grows into several beams.
    reserved_rows: int = 1
    guidance: Guidance | None = None
    # How many more tokens come with them, such as a negative prompt's.
    extra_tokens: int = 0
    # Equal for the sequences of requests that are searched and reported on in the same way.
    kind: Hashable = None
    # What an error calls the prompt.
    name: str = "the prompt"


@dataclasses.dataclass(eq=False)
class SequenceGroup:
    """What waits in the queue: some samples of a request that start together, or its beams."""

    request: Request
    # The numbers of the samples, or the ranks of the beams to return.
    samples: Sequence[int]

    @property
    def reserved_rows(self) -> int:
        """The most rows that it fills."""
        beams = self.request.beams
        return len(self.samples) if beams is None else beams.num_beams


class Purpose(enum.Enum):
    """What the logits of a step are for."""

    # They may be reported, or read by the user's code. So they are computed in full.
    ANYTHING = enum.auto()
    # Tokens are drawn from them at once. They may be `Pending`: the output layer is left out, and
    # the draw computes only the few logits that could win.
    DRAW = enum.auto()
    # As DRAW, in a draft model. Logits that are out of date can only spoil a guess.
    GUESS = enum.auto()


@dataclasses.dataclass(slots=True)
class ModelStep(Generic[Handle]):
    """What one step asks of a runner."""

    sequences: Sequence[Handle]
    # Empty, or for each sequence a guess at its next tokens, which the model reads with it.
    drafts: Sequence[Sequence[int]] = ()
    purpose: Purpose = Purpose.ANYTHING
    # Whether the user's code may have run since the last step, and so may have changed the model.
    after_user_code: bool = True


@dataclasses.dataclass(slots=True)
class Tally:
    """Where a runner counts its work."""

    tokens_read: int = 0  # by the model
    tokens_reused: int = 0  # of prompts, which it did not have to read
    # Called between the chunks of a long prefill. It may raise, to give up the step.
    between_chunks: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def in_place_of(self, tokens: int) -> Iterator[None]:
        """Count as reused what the model reads less than so many tokens, within this block."""
        read_before = self.tokens_read
        yield
        self.tokens_reused += max(tokens - (self.tokens_read - read_before), 0)


class Runner(Protocol[Handle]):
    """A model, as the scheduler sees it."""

    def stay_open(self, tally: Tally) -> None:
        """From now on, keep what sequences leave behind for later prompts, if it has a cache.

        The caller must give up the runner when the weights change, in whatever way.
        """

    def queue(self, requests: Sequence[Request], batch_size: int | None) -> list[SequenceGroup]:
        """Return the requests in groups, in the order in which this runner does them best."""

    def make_room_for(self, new: NewSequences, rows: int) -> bool:
        """Say whether these can join, after which so many rows will be growing.

        This may free what is only cached, but never a sequence.
        """

    def make_room(self, spare_tokens: int) -> bool:
        """Say whether the present sequences fit in memory, with room for so many more tokens.

        This may free what is only cached, but never a sequence.
        """

    def most_tokens_with_drafts(self, batch_size: int | None) -> int:
        """Return how many tokens drafts may fill a step up to; 0 if it cannot read drafts."""

    def add(self, new: NewSequences) -> list[Handle]:
        """Take in sequences, whether or not they fit. If this raises, nothing has changed."""

    def step(self, step: ModelStep[Handle]) -> Logits:
        """Return the next-token logits of the step's sequences, in their order.

        The step holds either all sequences, or only some that `with_logits` names. If this raises,
        all handles are void, and `clear` must come next.
        """

    def extend(self, sequences: Sequence[Handle], tokens: Array, parents: Array) -> list[Handle]:
        """Replace sequences that have been stepped by their continuations.

        Continuation r is ``sequences[parents[r]]`` followed by ``tokens[r]``. So this also forks,
        reorders and drops sequences.
        """

    def with_logits(self, sequences: Sequence[Handle]) -> list[int]:
        """Return the places of those whose logits a step can give without running the model.

        Such a sequence has not been extended since the model ran, or only along its draft.
        """

    def drop(self, sequences: Sequence[Handle]) -> None:
        """Free these sequences."""

    def clear(self) -> None:
        """Free all sequences, in whatever state an error has left them."""
