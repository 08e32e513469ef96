"""The figures of one prompt, from its samples."""

import collections
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pydecode.evaluate._reports.answers import Mark

OF_TEXTS = ("distinct_1", "distinct_2", "repetition", "length", "cut_off")
IN_TOKENS = "length"  # every other figure is a share
_REPEATED = 4  # words in a row


class Marked(NamedTuple):
    """A record, as far as a report reads it. One that failed has no text and no reply."""

    text: str | None
    reply: str | None
    length: int
    is_cut_off: bool
    mark: Mark


def of_answers(samples: Sequence[Mark], pass_at: Sequence[int]) -> dict[str, float]:
    """Return how often the samples are right: one, and any of k."""
    count, wrong = len(samples), sum(not one.is_right for one in samples)
    figures = {"accuracy": (count - wrong) / count}
    for k in pass_at:
        # The chance that k of them, drawn without replacement, are all wrong (Chen et al. 2021).
        missed = math.comb(wrong, k) / math.comb(count, k) if k <= count else math.nan
        figures[f"pass@{k}"] = 1 - missed
    return figures


def majority(samples: Sequence[Mark]) -> float:
    """Return whether the answer that most samples give is right."""
    votes = collections.Counter(one.answer for one in samples if one.answer is not None)
    most = max(votes.values(), default=None)
    # A tie counts as the chance of a right pick from it.
    leaders = {answer for answer, count in votes.items() if count == most}
    winners = [one.is_right for one in samples if one.answer in leaders]
    return fmean(winners or [0])


def of_texts(samples: Sequence[Marked]) -> dict[str, float]:
    """Return `OF_TEXTS`, of the samples that did not fail. With none, they are NaN."""
    if not (made := [one for one in samples if one.text is not None]):
        return dict.fromkeys(OF_TEXTS, math.nan)
    texts = [(one.text or "").split() for one in made]
    repeats = (1 - _distinct([words], _REPEATED) for words in texts)
    return {
        "distinct_1": _distinct(texts, 1),
        "distinct_2": _distinct(texts, 2),
        "repetition": fmean(0 if math.isnan(share) else share for share in repeats),
        "length": fmean(one.length for one in made),
        "cut_off": fmean(one.is_cut_off for one in made),
    }


def _distinct(texts: Sequence[Sequence[str]], size: int) -> float:
    grams = [tuple(words[at : at + size]) for words in texts for at in range(len(words) - size + 1)]
    return len(set(grams)) / len(grams) if grams else math.nan
