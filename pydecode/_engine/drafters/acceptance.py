"""How often guessed tokens come true."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pydecode._engine.samples import Sample

# Each step keeps this share of the counts. One without guesses keeps more, so that a drafter which
# has backed off tries again only now and then.
_KEPT_AFTER_GUESSES = 0.97
_KEPT_OTHERWISE = 0.99


class _Guess(NamedTuple):
    sample: Sample
    position: int  # of its first token, among the sample's generated ones
    tokens: Sequence[int]
    classes: Sequence[int]


class AcceptanceRates:
    """How often the guessed tokens of each class came true lately, after right ones.

    Without news, the rates return to their priors, which count as `prior_weight` guesses each.
    """

    def __init__(self, priors: Sequence[float], prior_weight: float) -> None:
        self._priors = priors
        self._prior_weight = prior_weight
        self._hits = [0.0] * len(priors)
        self._tries = [0.0] * len(priors)
        self._open_guesses: list[_Guess] = []

    def rate(self, token_class: int) -> float:
        """Return the chance that a token of this class is right, if those before it are."""
        hits = self._hits[token_class] + self._priors[token_class] * self._prior_weight
        return hits / (self._tries[token_class] + self._prior_weight)

    def chances(self, classes: Sequence[int]) -> list[float]:
        """Return for each token of a guess the chance that it and all before it are right."""
        return list(itertools.accumulate(map(self.rate, classes), operator.mul))

    def note_guess(self, sample: Sample, tokens: Sequence[int], classes: Sequence[int]) -> None:
        """Keep a guess, with the class of each token, for `learn` to compare with what follows."""
        self._open_guesses.append(_Guess(sample, len(sample.tokens), tokens, classes))

    def learn(self) -> None:
        """Count each open guess up to its first wrong token."""
        kept = _KEPT_AFTER_GUESSES if self._open_guesses else _KEPT_OTHERWISE
        self._hits = [count * kept for count in self._hits]
        self._tries = [count * kept for count in self._tries]
        for sample, position, tokens, classes in self._open_guesses:
            drawn_tokens = sample.tokens[position : position + len(tokens)]
            for guessed, drawn, token_class in zip(tokens, drawn_tokens, classes, strict=False):
                self._tries[token_class] += 1
                if guessed != drawn:
                    break
                self._hits[token_class] += 1
        self._open_guesses = []
