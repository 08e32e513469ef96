"""The two drafters, and the estimate of how many of their tokens are worth reading."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.drafts import FROM_DRAFT, warn_of_no_effect
from pydecode._engine.request import Request
from pydecode._engine.runner import Purpose, Runner
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._engine.samples import Sample, core_rows
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits
from pydecode._rows import core

# As shares of a step on few rows: one more token in it, and a step of a draft model.
_TOKEN_COST = 0.1
_DRAFT_STEP_COST = 0.25
# Where the estimates start. How often a token follows as it did before, after a match of 1, 2, ...
# tokens; and how often a draft model draws the same token.
_CHANCES_BY_MATCH = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7)
_MODEL_CHANCE = 0.7
# A starting chance counts as so many guesses. Each step keeps this share of the real counts.
_PRIOR_WEIGHT = 2
_DECAY = 0.97


class _Guess(NamedTuple):
    sample: Sample
    position: int  # of its first token, among the sample's generated ones
    tokens: list[int]
    first_class: int


class AcceptanceRates:
    """How often guessed tokens came true lately. Without news, that returns to the priors.

    There is a rate for each class of token. Each further token of a guess is of the next class,
    up to the last.
    """

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits = [0.0] * len(priors)
        self._tries = [0.0] * len(priors)
        self._open_guesses: list[_Guess] = []

    def tokens_worth_reading(self, first_class: int, limit: int, rows: int, cost: float) -> int:
        """Count the tokens of a guess that should save more than their `cost`, up to a limit.

        A token that is right saves its row's share of a step.
        """
        saving = 1 / rows + _TOKEN_COST
        chance = 1.0
        for count in range(limit):
            token_class = min(first_class + count, len(self._priors) - 1)
            hits = self._hits[token_class] + self._priors[token_class] * _PRIOR_WEIGHT
            chance *= hits / (self._tries[token_class] + _PRIOR_WEIGHT)
            if chance * saving <= cost:
                return count
        return limit

    def note_guess(self, sample: Sample, tokens: list[int], first_class: int) -> None:
        """Keep a guess, for `learn` to compare with what follows."""
        self._open_guesses.append(_Guess(sample, len(sample.tokens), tokens, first_class))

    def learn(self) -> None:
        """Count each open guess up to its first wrong token."""
        self._hits = [count * _DECAY for count in self._hits]
        self._tries = [count * _DECAY for count in self._tries]
        for guess in self._open_guesses:
            drawn_tokens = guess.sample.tokens[guess.position :]
            for offset, (guessed, drawn) in enumerate(
                zip(guess.tokens, drawn_tokens, strict=False)
            ):
                token_class = min(guess.first_class + offset, len(self._priors) - 1)
                self._tries[token_class] += 1
                if guessed != drawn:
                    break
                self._hits[token_class] += 1
        self._open_guesses = []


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


class Lookup:
    """Prompt lookup: guesses that a sequence goes on as it did when its last tokens came before."""

    runs_user_code = False

    def __init__(self) -> None:
        self._rates = AcceptanceRates(_CHANCES_BY_MATCH)

    def propose(self, samples: Sequence[Sample], limits: list[int]) -> list[list[int]]:
        """Return a guess at each sample's next tokens, no longer than its limit."""
        self._rates.learn()
        return [
            self._guess(sample, limit, rows=len(samples))
            for sample, limit in zip(samples, limits, strict=True)
        ]

    def _guess(self, sample: Sample, limit: int, rows: int) -> list[int]:
        sequence = sample.sequence()
        matched, place = _longest_repeat(sequence)
        if not matched:
            return []
        # What followed may be shorter than a draft, and then comes round again.
        tokens: list[int] = np.resize(sequence[place : place + limit + 1], limit + 1).tolist()
        self._rates.note_guess(sample, tokens, matched - 1)  # which teaches even if it is not read
        return tokens[: self._rates.tokens_worth_reading(matched - 1, limit, rows, _TOKEN_COST)]


class DraftModel:
    """Draws from another model with each sample's own noise, so that the same token often wins."""

    def __init__(
        self, runner: Runner[Any], vocab: int | None, context: int | None, *, runs_user_code: bool
    ) -> None:
        self.runs_user_code = runs_user_code
        self._batch = FixedBatch(runner)
        self._batch.purpose = Purpose.GUESS
        self._vocab = vocab or np.inf
        self._context = context or np.inf
        self._rates = AcceptanceRates([_MODEL_CHANCE])
        self._without_user_stages = functools.lru_cache(maxsize=64)(_without_user_stages)
        self._has_warned = False

    def propose(self, samples: Sequence[Sample], limits: list[int]) -> list[list[int]]:
        """Return a guess at each sample's next tokens, no longer than its limit."""
        self._rates.learn()
        rows = len(samples)
        cost = _TOKEN_COST + _DRAFT_STEP_COST / rows
        length = self._rates.tokens_worth_reading(0, max(limits), rows, cost)
        places = [
            place
            for place, sample in enumerate(samples)
            if length > 0 and limits[place] > 0 and self._can_read(sample.sequence(), length)
        ]
        drafts: list[list[int]] = [[] for _ in samples]
        if places:
            guesses = self._draw([samples[place] for place in places], length)
            for place, guess in zip(places, guesses, strict=True):
                drafts[place] = guess[: limits[place]]
                self._rates.note_guess(samples[place], drafts[place], 0)
        return drafts

    def _can_read(self, sequence: Array, more_tokens: int) -> bool:
        if sequence.max() >= self._vocab:
            self._warn(f"on a row with a token past its model's {self._vocab} tokens")
            return False
        if len(sequence) + more_tokens > self._context:
            self._warn(f"on a row that outgrows its model's context of {self._context} tokens")
            return False
        return True

    def _draw(self, samples: list[Sample], length: int) -> list[list[int]]:
        """Return up to `length` tokens that the draft model draws after each sample."""
        rows = core_rows(
            [(self._without_user_stages(sample.request), sample.number) for sample in samples],
            [np.array(sample.tokens, np.int64) for sample in samples],
        )
        tokens = None
        for _ in range(length):
            logits = self._next_logits(samples, tokens)
            try:
                tokens = core.draw(rows, logits, None, advance=True)
            except ValueError as error:  # the settings may suit the target's logits alone
                self._warn(f"where its model's logits give no token ({str(error).rstrip('.')})")
                break
            if any(rows.each_finished()) or tokens.max() >= self._vocab:
                break
        return [
            generated[len(sample.tokens) :].tolist()
            for sample, generated in zip(samples, rows.each_generated(), strict=True)
        ]

    def _next_logits(self, samples: list[Sample], tokens: Array | None) -> Logits:
        """Return the logits after the samples, or after the last draw's `tokens`."""
        try:
            if tokens is None:
                logits = self._batch.move_to([sample.sequence() for sample in samples])
            else:
                parents = np.arange(len(tokens))
                logits = self._batch.advance(tokens, parents, after_user_code=False)
            return logits.final(None)
        except Exception as error:
            error.add_note(FROM_DRAFT)
            raise

    def _warn(self, where: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_of_no_effect(where)


def _without_user_stages(request: Request) -> Request:
    """Leave out a user's stages, which must see only the steps that are really taken."""
    order = [stage for stage in request.config.order or () if not callable(stage)]
    return dataclasses.replace(request, config=request.config.replace(order=order or None))
