"""Guesses at a sample's next tokens, and how many of them are worth reading."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from pydecode._engine.request import Request
from pydecode._engine.runner import as_runner, check_logits, opened
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.searches import Sample, rows_of
from pydecode._inputs.arrays import Array
from pydecode._inputs.scalars import show
from pydecode._rows import core

LOOKUP = "lookup"
_FROM_DRAFT = "This is from the draft model."
# As shares of a step on few rows: one more token in it, and a step of a draft model.
_TOKEN_COST, _DRAFT_STEP_COST = 0.1, 0.25
# How often a token follows as it did before, after a match of 1, 2, ... tokens. These are only
# where the estimates start.
_CHANCES_BY_MATCH = (0.1, 0.25, 0.4, 0.5, 0.6, 0.7)
_MODEL_CHANCE = 0.7
_PRIOR_WEIGHT, _REMEMBERED = 2, 0.97


class Drafter(Protocol):
    """What guesses."""

    runs_user_code: bool

    def propose(self, samples: Sequence[Sample], most: list[int]) -> list[list[int]]:
        """Return up to so many next tokens for each sample."""


def read_draft(draft: Any) -> Any:
    """Return a call's `draft`, if it is None, LOOKUP or a model."""
    if draft is None or (isinstance(draft, str) and draft == LOOKUP):
        return draft
    if isinstance(draft, str):
        raise ValueError(
            f"draft must be {LOOKUP!r} or a model, got {show(draft)}. Load a model first: only "
            "run and the commands take a name."
        )
    as_runner(draft, "draft")
    return draft


def drafter_for(draft: Any) -> Drafter:
    """Return the drafter of one call, for what `read_draft` gave."""
    return Lookup() if isinstance(draft, str) else DraftModel(draft)


def is_from_draft(error: Exception) -> bool:
    """Say whether a draft model raised this, so that no request is to blame."""
    return _FROM_DRAFT in getattr(error, "__notes__", ())


class _Odds:
    """How often each kind of guess came true lately. Without news, that returns to the prior."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits, self._tries = [0.0] * len(priors), [0.0] * len(priors)
        self._open: list[tuple[Sample, int, list[int], int]] = []

    def _kind(self, kind: int) -> int:
        return min(kind, len(self._priors) - 1)

    def worth(self, kind: int, most: int, rows: int, cost: float) -> int:
        """Count the tokens of a guess that should save more than they cost.

        The first is of this `kind`, and each further one of the next. A token that is right saves
        its row's share of a step.
        """
        chance = 1.0
        for count in range(most):
            at = self._kind(kind + count)
            prior = self._priors[at] * _PRIOR_WEIGHT
            chance *= (self._hits[at] + prior) / (self._tries[at] + _PRIOR_WEIGHT)
            if chance * (1 / rows + _TOKEN_COST) <= cost:
                return count
        return most

    def guessed(self, sample: Sample, tokens: list[int], kind: int) -> None:
        """Note a guess, for `learn` to compare with what follows."""
        self._open.append((sample, len(sample.tokens), tokens, kind))

    def learn(self) -> None:
        """Count each guess up to its first wrong token."""
        self._hits = [count * _REMEMBERED for count in self._hits]
        self._tries = [count * _REMEMBERED for count in self._tries]
        for sample, length, guess, first in self._open:
            pairs = zip(guess, sample.tokens[length:], strict=False)
            for kind, (guessed, drawn) in enumerate(pairs, first):
                self._tries[self._kind(kind)] += 1
                if guessed != drawn:
                    break
                self._hits[self._kind(kind)] += 1
        self._open = []


def _longest_repeat(sequence: Array) -> tuple[int, int]:
    """Return the length of the longest end that came before, and the place after it last did."""
    length, places = 0, np.flatnonzero(sequence[:-1] == sequence[-1]) + 1
    last = 0
    while len(places) and length < 2 * len(_CHANCES_BY_MATCH):
        length, last = length + 1, int(places[-1])
        places = places[places > length]
        places = places[sequence[places - length - 1] == sequence[-length - 1]]
    return length, last


class Lookup:
    """Guesses that a sequence goes on as it did after its last tokens came before."""

    runs_user_code = False

    def __init__(self) -> None:
        self._odds = _Odds(_CHANCES_BY_MATCH)

    def propose(self, samples: Sequence[Sample], most: list[int]) -> list[list[int]]:
        """Return up to so many next tokens for each sample."""
        self._odds.learn()
        return [self._guess(*one, len(samples)) for one in zip(samples, most, strict=True)]

    def _guess(self, sample: Sample, most: int, rows: int) -> list[int]:
        [sequence] = sample.sequences()
        length, place = _longest_repeat(sequence)
        if not length:
            return []
        # What followed may be shorter than a draft, and then comes round again.
        tokens: list[int] = np.resize(sequence[place : place + most + 1], most + 1).tolist()
        self._odds.guessed(sample, tokens, length - 1)  # which teaches even if it is not read
        return tokens[: self._odds.worth(length - 1, most, rows, _TOKEN_COST)]


class DraftModel:
    """Draws from another model with each sample's own noise, so that the same token often wins."""

    def __init__(self, model: Any) -> None:
        self._vocab = getattr(model, "vocab_size", None) or np.inf
        self._context = getattr(model, "context_length", None) or np.inf
        self._runner, self._odds = opened(as_runner(model)), _Odds([_MODEL_CHANCE])
        self._start = self._runner.start
        self.runs_user_code = not isinstance(self._runner, PackedRunner)
        if isinstance(self._runner, PackedRunner):
            self._start = self._runner.move_to
            self._runner.defer(on=True)  # an outdated sketch could only spoil a guess
        self._without_functions = functools.lru_cache(maxsize=64)(_without_functions)
        self._has_warned = False

    def _warn(self, where: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"draft has no effect {where}. The tokens are the same.", stacklevel=1)

    def _can_read(self, sequence: Array, count: int) -> bool:
        if sequence.max() >= self._vocab:
            self._warn(f"on a row with a token past its model's {self._vocab} tokens")
        elif len(sequence) + count > self._context:
            self._warn(f"on a row that outgrows its model's context of {self._context} tokens")
        else:
            return True
        return False

    def propose(self, samples: Sequence[Sample], most: list[int]) -> list[list[int]]:
        """Return up to so many next tokens for each sample."""
        self._odds.learn()
        rows, drafts = len(samples), [list[int]() for _ in samples]
        count = self._odds.worth(0, max(most), rows, _TOKEN_COST + _DRAFT_STEP_COST / rows)
        sequences = {
            place: sequence
            for place, sample in enumerate(samples if count else ())
            for sequence in sample.sequences()
            if most[place] and self._can_read(sequence, count)
        }
        if sequences:
            chosen = [samples[place] for place in sequences]
            drawn = self._draw(chosen, list(sequences.values()), count)
            for place, sample, tokens in zip(sequences, chosen, drawn, strict=True):
                drafts[place] = tokens[len(sample.tokens) :][: most[place]].tolist()
                self._odds.guessed(sample, drafts[place], 0)
        return drafts

    def _draw(self, samples: list[Sample], sequences: list[Array], count: int) -> list[Array]:
        """Return the samples' generated tokens, with up to `count` more."""
        own = [(self._without_functions(one.request), one.number) for one in samples]
        rows = rows_of(own, [np.array(one.tokens, np.int64) for one in samples])
        tokens = None
        for _ in range(count):
            logits = self._logits(sequences, tokens)
            try:
                tokens = core.draw(rows, logits, None, advance=True)
            except ValueError as error:  # the settings may suit the target's logits alone
                self._warn(f"where its model's logits give no token ({str(error).rstrip('.')})")
                break
            if any(rows.each_finished()) or tokens.max() >= self._vocab:
                break
        return rows.each_generated()

    def _logits(self, sequences: list[Array], tokens: Array | None) -> Any:
        try:
            if tokens is None:
                return check_logits(self._start(sequences), len(sequences))
            return check_logits(self._runner.advance(tokens, np.arange(len(tokens))), len(tokens))
        except Exception as error:
            error.add_note(_FROM_DRAFT)
            raise


def _without_functions(request: Request) -> Request:
    """Leave out a user's stages, which must see only the steps that are really taken."""
    order = [stage for stage in request.config.order or () if not callable(stage)]
    return dataclasses.replace(request, config=request.config.replace(order=order or None))
