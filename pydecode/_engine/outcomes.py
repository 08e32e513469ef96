"""What the scheduler hands back: tokens as they are drawn, and requests as they end."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydecode._engine.request import Request
from pydecode._engine.runner import SequenceGroup
from pydecode._rows.reporting import Reports
from pydecode._rows.user_stages import message_of
from pydecode.results import Generation, Token


class Failure(NamedTuple):
    """Why some samples of a request have no result."""

    # As it was raised. It may speak of other requests' rows too.
    error: Exception
    # What it would have said had the request run alone. So this is the same in any batch.
    message: str
    # Whether it came from the samples' own callbacks or logits, and not from a whole step.
    names_rows: bool = True

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """Return the failure for an error that speaks of no other request."""
        return cls(error, message_of(error))


class Outcome(NamedTuple):
    """How some samples of a request ended, or all its beams."""

    request: Request
    samples: Sequence[int]
    generations: Sequence[Generation] = ()
    failure: Failure | None = None

    def results(self) -> list[Generation]:
        """Return each sample's result, with its text. Beam search may find fewer than asked for."""
        return [self.request.completed(generation) for generation in self.generations]


class FailedStep(NamedTuple):
    """An error that names no row, and the groups that were running. They have all left."""

    error: Exception
    groups: list[SequenceGroup]


@dataclasses.dataclass(slots=True)
class Progress:
    """What one step gave."""

    events: list[tuple[Request, Token]] = dataclasses.field(default_factory=list)
    ended: list[Outcome] = dataclasses.field(default_factory=list)
    failed_step: FailedStep | None = None

    def raise_any_error(self) -> None:
        """Raise the step's first error, for a caller to whom any failure ends the whole call.

        An error holds its frames, and so a model's tensors. If anything in those frames held the
        error, they would outlast an ``except`` block, in which a caller may try a smaller batch.
        So the engine keeps an error only in a `Progress`, and this empties it.
        """
        errors = [outcome.failure.error for outcome in self.ended if outcome.failure is not None]
        if self.failed_step is not None:
            errors.append(self.failed_step.error)
        if not errors:
            return
        self.ended.clear()
        self.failed_step = None
        del errors[1:]
        raise errors.pop()


def in_order(prompt_count: int, outcomes: Iterable[Outcome]) -> list[list[Generation]]:
    """Return the results of a whole call, for each prompt and each of its samples."""
    by_sample: list[dict[int, Generation]] = [{} for _ in range(prompt_count)]
    for outcome in outcomes:
        results = zip(outcome.samples, outcome.results(), strict=False)
        by_sample[outcome.request.index].update(results)
    return [[generations[sample] for sample in sorted(generations)] for generations in by_sample]


def without_tokens(request: Request) -> Outcome:
    """Return the outcome of a request that has no room for a single token."""
    scores = [0.0] if request.beams else [None] * len(request.samples)
    generations = [
        request.reporting.generation(Generation([], "length", score), Reports()) for score in scores
    ]
    return Outcome(request, request.samples, generations)
