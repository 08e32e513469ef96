"""Drafts: guesses at a sample's next tokens, which the model reads in the same step.

A search draws each token as it always does. Where it draws the guessed one, the runner has the next
logits already. So a draft saves steps, changes no token, and no setting needs to know of it.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pydecode._engine.pace import Costs, Pace
from pydecode._engine.request import Request
from pydecode._engine.runner import Purpose
from pydecode._engine.samples import Sample

FROM_DRAFT = "This is from the draft model."


class LiveSample(NamedTuple):
    """A sample that is running."""

    sample: Sample
    sequence: Any  # its handle in the runner
    trail: bytes  # the state of its stages, such as mirostat's


class DraftOrder(NamedTuple):
    """What a drafter is asked for before a step."""

    rows: list[LiveSample]
    limits: list[int]  # the most tokens in each row's draft, at least 1
    costs: Costs
    # How many steps the call would still take without drafts: for certain, and at most.
    sure_steps: float
    most_steps: float
    plain_purpose: Purpose  # that of this step, if it gets no drafts


class Drafter(Protocol):
    """What guesses."""

    @property
    def runs_user_code(self) -> bool:
        """Whether its guesses come from code that could change the model."""

    def propose(self, order: DraftOrder, pace: Pace) -> list[list[int]]:
        """Return a guess at each row's next tokens, as far as that should pay."""

    def free_memory(self) -> None:
        """Give back what it holds, since the model has run out of memory."""


def is_from_draft(error: Exception) -> bool:
    """Say whether a draft model raised this, so that no request is to blame."""
    return FROM_DRAFT in getattr(error, "__notes__", ())


def can_draft(request: Request) -> bool:
    """Say whether guesses can be made for a request, and be read."""
    prompt = request.prompt
    continues_its_prompt = prompt.start is None and len(prompt.ids) > 0
    return continues_its_prompt and request.beams is None and request.guidance is None


def warn_of_no_effect(where: str) -> None:
    """Say that a call's draft does nothing."""
    warnings.warn(f"draft has no effect {where}. The tokens are the same.", stacklevel=1)


class Drafting:
    """A drafter with its pace. It serves one runner, and may outlast a scheduler.

    Unless the user has asked for it, it does not warn of requests that it cannot serve.
    """

    def __init__(self, drafter: Drafter, pace: Pace, *, is_asked_for: bool = True) -> None:
        self.drafter = drafter
        self.pace = pace
        self._is_asked_for = is_asked_for

    def warn_if_useless(self, requests: Sequence[Request], most_tokens: int) -> None:
        """Say where drafts cannot be used. `most_tokens` is the runner's limit for a step."""
        if not self._is_asked_for:
            return
        if most_tokens == 0:
            warn_of_no_effect(
                "with this model, which is neither a function nor run by the packed runner"
            )
        elif not all(can_draft(request) for request in requests):
            warn_of_no_effect(
                "with beam search, distinct samples, guidance, an encoder or an empty prompt"
            )

    def drafts_for(
        self,
        rows: Sequence[LiveSample | None],
        most_tokens: int,
        vocab: int,
        *,
        more_wait: bool,
        plain_purpose: Purpose,
    ) -> list[list[int]]:
        """Return a draft for each row, so that the step has at most `most_tokens` tokens; or none.

        A row that is None is a beam. `more_wait` says whether requests are queued behind these.
        """
        started = self.pace.clock()
        tokens_per_row = most_tokens // len(rows) - 1  # beside the row's own new token
        # A sample's last token is never read.
        drafted = {
            place: row
            for place, row in enumerate(rows)
            if row is not None and can_draft(row.sample.request) and _tokens_left(row.sample) > 1
        }
        if not drafted:
            return []
        samples = [row.sample for row in drafted.values()]
        sure_steps = sum(map(_sure_tokens_left, samples)) / len(rows)
        costs = self.pace.costs(len(rows), most_tokens - len(rows), sure_steps)
        if costs is None:
            return []
        order = DraftOrder(
            rows=list(drafted.values()),
            limits=[min(tokens_per_row, _tokens_left(sample) - 1) for sample in samples],
            costs=costs,
            sure_steps=sure_steps,
            most_steps=float("inf") if more_wait else max(map(_tokens_left, samples)),
            plain_purpose=plain_purpose,
        )
        guesses = self.drafter.propose(order, self.pace)
        drafts: list[list[int]] = [[] for _ in rows]
        for place, sample, guess in zip(drafted, samples, guesses, strict=True):
            drafts[place] = _worth_reading(guess, sample.request, vocab)
        self.pace.note_drafting(self.pace.clock() - started)
        return drafts if any(drafts) else []


def _tokens_left(sample: Sample) -> int:
    return sample.request.limit - len(sample.tokens)


def _sure_tokens_left(sample: Sample) -> int:
    """Count the tokens that a sample still gets before anything could end it."""
    request = sample.request
    if len(request.stop) or request.stops_in_python:
        return 0
    if not request.eos:
        return _tokens_left(sample)
    least_tokens = min(request.config.min_new_tokens or 0, request.limit)
    return max(least_tokens - len(sample.tokens), 0)


def _worth_reading(guess: list[int], request: Request, vocab: int) -> list[int]:
    """Cut a guess before the first token that the model would never have to read."""
    return list(itertools.takewhile(lambda t: t < vocab and t not in request.eos, guess))
