"""Drafts: guesses at a sample's next tokens, which the model reads in the same step.

A search draws each token as it always does. Where it draws the guessed one, the runner has the next
logits already. So a draft saves steps, changes no token, and no setting needs to know of it.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Protocol

from pydecode._engine.request import Request
from pydecode._engine.samples import Sample

FROM_DRAFT = "This is from the draft model."


class Drafter(Protocol):
    """What guesses."""

    runs_user_code: bool

    def propose(self, samples: Sequence[Sample], limits: list[int]) -> list[list[int]]:
        """Return a guess at each sample's next tokens, no longer than its limit."""


def is_from_draft(error: Exception) -> bool:
    """Say whether a draft model raised this, so that no request is to blame."""
    return FROM_DRAFT in getattr(error, "__notes__", ())


def can_draft(request: Request) -> bool:
    """Say whether guesses can be made for a request, and be read."""
    prompt = request.prompt
    continues_its_prompt = prompt.start is None and len(prompt.ids) > 0
    return continues_its_prompt and request.beams is None and request.guidance is None


def warn_if_useless(requests: Sequence[Request], most_tokens: int) -> None:
    """Say where drafts cannot be used. `most_tokens` is the runner's limit for a drafted step."""
    if most_tokens == 0:
        warn_of_no_effect(
            "with this model, which is neither a function nor run by the packed runner"
        )
    elif not all(can_draft(request) for request in requests):
        warn_of_no_effect(
            "with beam search, distinct samples, guidance, an encoder or an empty prompt"
        )


def warn_of_no_effect(where: str) -> None:
    """Say that a call's draft does nothing."""
    warnings.warn(f"draft has no effect {where}. The tokens are the same.", stacklevel=1)


def drafts_for(
    drafter: Drafter, rows: Sequence[Sample | None], most_tokens: int, vocab: int
) -> list[list[int]]:
    """Return a draft for each row of a step, so that the step has at most `most_tokens` tokens.

    A row that is None is a beam, and gets an empty draft.
    """
    tokens_per_row = most_tokens // len(rows) - 1  # beside the row's own new token
    samples = {
        place: sample
        for place, sample in enumerate(rows)
        if sample is not None and can_draft(sample.request)
    }
    if tokens_per_row < 1 or not samples:
        return []
    # A sample's last token is never read.
    limits = [
        min(tokens_per_row, sample.request.limit - len(sample.tokens) - 1)
        for sample in samples.values()
    ]
    guesses = drafter.propose(list(samples.values()), limits)
    drafts: list[list[int]] = [[] for _ in rows]
    for (place, sample), guess in zip(samples.items(), guesses, strict=True):
        drafts[place] = _worth_reading(guess, sample.request, vocab)
    return drafts


def _worth_reading(guess: list[int], request: Request, vocab: int) -> list[int]:
    """Cut a guess before the first token that the model would never have to read."""
    return list(itertools.takewhile(lambda t: t < vocab and t not in request.eos, guess))
