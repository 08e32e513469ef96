"""A figure over some conversations, and its standard error. A lone prompt is a conversation too."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pydecode.evaluate._reports.corpus_metrics import CorpusMetric
from pydecode.evaluate._reports.marks import Segment


class Estimate(NamedTuple):
    """A figure, and for each conversation a term. Its standard error is that of their mean."""

    value: float
    terms: list[float]


def standard_error(terms: Sequence[float]) -> float:
    """Return the standard error of a mean. That is NaN for fewer than two terms."""
    count = len(terms)
    if count < 2:
        return math.nan
    mean = fmean(terms)
    return math.sqrt(math.fsum((term - mean) ** 2 for term in terms) / (count - 1) / count)


class MeanEstimator:
    """The mean of a value that conversations have. One whose value is NaN has no part in it."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = {key: value for key, value in values.items() if not math.isnan(value)}
        self.conversations = list(self._values)

    def over(self, conversations: Sequence[str]) -> Estimate:
        """Return the mean over some of its `conversations`."""
        terms = [self._values[conversation] for conversation in conversations]
        return Estimate(fmean(terms) if terms else math.nan, terms)


class CorpusEstimator:
    """A metric of the corpus of all conversations' segments. Its error is the jackknife's."""

    def __init__(self, metric: CorpusMetric, segments: Mapping[str, Sequence[Segment]]) -> None:
        corpus = [segment for conversation in segments.values() for segment in conversation]
        metric.check(corpus)
        self._metric = metric
        self._counts = {
            key: np.sum([metric.counts(segment) for segment in conversation], axis=0)
            for key, conversation in segments.items()
        }
        self.conversations = list(segments)
        self.signature = metric.signature(corpus)

    def over(self, conversations: Sequence[str]) -> Estimate:
        """Return the score of some of its `conversations`, with Tukey's pseudo-values as terms."""
        if not conversations:
            return Estimate(math.nan, [])
        counts = [self._counts[conversation] for conversation in conversations]
        total = np.sum(counts, axis=0)
        score = self._metric.score(total.tolist())
        scores_without = [self._metric.score((total - left_out).tolist()) for left_out in counts]
        terms = [score + (len(counts) - 1) * (score - without) for without in scores_without]
        return Estimate(score, terms)


Estimator = MeanEstimator | CorpusEstimator
