"""The figures of one prompt, from its samples. docs/reports.md defines each."""

import collections
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pydecode.evaluate._reports.corpus_metrics import METRICS
from pydecode.evaluate._reports.grouping import GroupValues
from pydecode.evaluate._reports.marks import Mark

OF_TEXTS = ("distinct_1", "distinct_2", "repetition", "length", "cut_off")
IN_TOKENS = ("tokens", "majority_tokens", "length")
OF_SCORES = ("score", "majority_score")  # on the judge's own scale
_REPETITION_NGRAM = 4


class MarkedSample(NamedTuple):
    """A record, as far as a report reads it. One that failed has no text and no reply."""

    text: str | None
    reply: str | None
    length: int | None  # a program's text need not be made of the tokens that it generated
    tokens_spent: int
    is_cut_off: bool
    is_dropped: bool
    group: GroupValues
    mark: Mark


def is_share(measure: str) -> bool:
    """Say whether a measure is from 0 to 1, and so is shown in percent."""
    return measure not in (*IN_TOKENS, *OF_SCORES, *METRICS)


def accuracy(marks: Sequence[Mark]) -> float:
    """Return the share of right samples."""
    return fmean(mark.is_right for mark in marks)


def score(marks: Sequence[Mark], failed_score: float) -> float:
    """Return the mean of the judge's scores. A sample that it was not asked about has the other."""
    return fmean(failed_score if mark.score is None else mark.score for mark in marks)


def pass_at(marks: Sequence[Mark], k: int) -> float:
    """Return the chance that k samples, drawn without replacement, hold a right one."""
    wrong = sum(not mark.is_right for mark in marks)
    return 1 - math.comb(wrong, k) / math.comb(len(marks), k)  # Chen et al. 2021


def majority(marks: Sequence[Mark]) -> float:
    """Return 1 if the commonest answer is right. A tie counts as the chance of a right pick."""
    winners = _with_commonest_answer(marks)
    return accuracy(winners) if winners else 0.0


def majority_score(marks: Sequence[Mark], failed_score: float) -> float:
    """Return the mean score of the samples that give the commonest answer, or one of those."""
    winners = _with_commonest_answer(marks)
    return score(winners, failed_score) if winners else failed_score


def _with_commonest_answer(marks: Sequence[Mark]) -> list[Mark]:
    votes = collections.Counter(mark.answer for mark in marks if mark.answer is not None)
    most_votes = max(votes.values(), default=0)
    commonest = {answer for answer, count in votes.items() if count == most_votes}
    return [mark for mark in marks if mark.answer in commonest]


def of_texts(samples: Sequence[MarkedSample]) -> dict[str, float]:
    """Return `OF_TEXTS`, of the samples that did not fail. With none, they are NaN."""
    succeeded = [sample for sample in samples if sample.text is not None]
    if not succeeded:
        return dict.fromkeys(OF_TEXTS, math.nan)
    texts = [sample.text.split() for sample in samples if sample.text is not None]
    lengths = [sample.length for sample in succeeded if sample.length is not None]
    return {
        "distinct_1": _distinct_share(texts, 1),
        "distinct_2": _distinct_share(texts, 2),
        "repetition": fmean(map(_repetition, texts)),
        "length": fmean(lengths) if lengths else math.nan,
        "cut_off": fmean(sample.is_cut_off for sample in succeeded),
    }


def _repetition(words: Sequence[str]) -> float:
    """Return the share of a text's n-grams that it has had before."""
    if len(words) < _REPETITION_NGRAM:
        return 0.0
    return 1 - _distinct_share([words], _REPETITION_NGRAM)


def _distinct_share(texts: Sequence[Sequence[str]], n: int) -> float:
    """Return the share of distinct n-grams among all those of some lists of words."""
    ngrams = []
    for words in texts:
        ngrams += [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    return len(set(ngrams)) / len(ngrams) if ngrams else math.nan
