"""Prompt lookup: guessing that a sequence goes on as it did when its last tokens came before."""

import numpy as np

from pydecode._engine.drafters.acceptance import AcceptanceRates
from pydecode._engine.drafters.lengths import lengths_worth_reading
from pydecode._engine.drafts import DraftOrder
from pydecode._engine.pace import Pace
from pydecode._engine.samples import Sample
from pydecode._inputs.arrays import Array

# Where the estimates start: how often a token follows as it did before, after a match of 1, 2, ...
# tokens. Each counts as so many guesses.
_CHANCES_BY_MATCH = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7)
_PRIOR_WEIGHT = 2


class Lookup:
    """The drafter of ``draft="lookup"``."""

    runs_user_code = False

    def __init__(self) -> None:
        self._rates = AcceptanceRates(_CHANCES_BY_MATCH, _PRIOR_WEIGHT)

    def propose(self, order: DraftOrder, pace: Pace) -> list[list[int]]:
        """Return a guess at each row's next tokens, as far as that should pay."""
        self._rates.learn()
        guesses, chances = [], []
        for row, limit in zip(order.rows, order.limits, strict=True):
            tokens, token_chances = self._guess(row.sample, limit)
            guesses.append(tokens)
            chances.append(token_chances)
        lengths = lengths_worth_reading(chances, order.costs)
        return [tokens[:length] for tokens, length in zip(guesses, lengths, strict=True)]

    def free_memory(self) -> None:
        """Do nothing, as it holds next to none."""

    def _guess(self, sample: Sample, limit: int) -> tuple[list[int], list[float]]:
        """Return up to `limit` tokens, and for each the chance that it will be accepted."""
        sequence = sample.sequence()
        matched, place = _longest_repeat(sequence)
        if not matched:
            return [], []
        # What followed may be shorter than a draft, and then comes round again.
        tokens: list[int] = np.resize(sequence[place : place + limit + 1], limit + 1).tolist()
        # Each token that is right makes the match one longer.
        classes = [min(matched + count, len(_CHANCES_BY_MATCH)) - 1 for count in range(limit + 1)]
        self._rates.note_guess(sample, tokens, classes)  # which teaches even if it is not read
        return tokens[:limit], self._rates.chances(classes[:limit])


def _longest_repeat(sequence: Array) -> tuple[int, int]:
    """Return the length of the longest suffix that came before, and the place after it last did."""
    length = last_end = 0
    ends = np.flatnonzero(sequence[:-1] == sequence[-1]) + 1  # of the earlier occurrences
    while len(ends) and length < 2 * len(_CHANCES_BY_MATCH):
        length += 1
        last_end = int(ends[-1])
        ends = ends[ends > length]
        ends = ends[sequence[ends - length - 1] == sequence[-length - 1]]
    return length, last_end
