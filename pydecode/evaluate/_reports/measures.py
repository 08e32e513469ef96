"""The figures of one prompt, from its samples. docs/reports.md defines each."""

import collections
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pydecode.evaluate._reports.marks import Mark

OF_TEXTS = ("distinct_1", "distinct_2", "repetition", "length", "cut_off")
IN_TOKENS = "length"  # every other figure is a share
_REPETITION_NGRAM = 4


class MarkedSample(NamedTuple):
    """A record, as far as a report reads it. One that failed has no text and no reply."""

    text: str | None
    reply: str | None
    length: int
    is_cut_off: bool
    mark: Mark


def of_answers(marks: Sequence[Mark], pass_at: Sequence[int]) -> dict[str, float]:
    """Return the accuracy, and pass@k for each k. That is NaN with fewer than k samples."""
    total = len(marks)
    right = sum(mark.is_right for mark in marks)
    figures = {"accuracy": right / total}
    for k in pass_at:
        if k > total:
            figures[f"pass@{k}"] = math.nan
        else:
            # The chance that k of them, drawn without replacement, are wrong (Chen et al. 2021).
            all_wrong = math.comb(total - right, k) / math.comb(total, k)
            figures[f"pass@{k}"] = 1 - all_wrong
    return figures


def majority(marks: Sequence[Mark]) -> float:
    """Return 1 if the commonest answer is right. A tie counts as the chance of a right pick."""
    votes = collections.Counter(mark.answer for mark in marks if mark.answer is not None)
    if not votes:
        return 0.0
    most_votes = max(votes.values())
    commonest = {answer for answer, count in votes.items() if count == most_votes}
    return fmean(mark.is_right for mark in marks if mark.answer in commonest)


def of_texts(samples: Sequence[MarkedSample]) -> dict[str, float]:
    """Return `OF_TEXTS`, of the samples that did not fail. With none, they are NaN."""
    succeeded = [sample for sample in samples if sample.text is not None]
    if not succeeded:
        return dict.fromkeys(OF_TEXTS, math.nan)
    texts = [sample.text.split() for sample in samples if sample.text is not None]
    return {
        "distinct_1": _distinct_share(texts, 1),
        "distinct_2": _distinct_share(texts, 2),
        "repetition": fmean(map(_repetition, texts)),
        "length": fmean(sample.length for sample in succeeded),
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
