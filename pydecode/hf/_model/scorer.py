"""Scoring tokens that are given: over a tree of prefixes if the model is packed, or in batches."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.scoring import ScoredText
from pydecode.hf._model.route import Route
from pydecode.hf._model.row_scorer import RowScorer
from pydecode.hf._model.text_scores import ScoredBatch, TextScore
from pydecode.hf._model.tree_scorer import TreeScorer


class Scorer(Protocol):
    """What scores the texts of one call."""

    def scores(self, texts: Sequence[ScoredText], batch_size: int) -> Iterator[ScoredBatch]:
        """Yield the texts with their scores, in any order. Each continuation has a token.

        An empty batch means that other rows of its runner must end first.
        """


def scorer_for(
    route: Route, temperature: float = 1.0, runner: PackedRunner | None = None
) -> Scorer:
    """Return the scorer of one call. A packed model may have a `runner` open already."""
    route.warn_if_slower()
    if route.is_packed:
        return TreeScorer(route, temperature, runner)
    route.refuse_if_kernels_are_needed("a model that is not packed scores text in torch")
    return RowScorer(route.original, temperature)


def score_texts(
    scorer: Scorer, texts: Sequence[ScoredText], batch_size: int
) -> Iterator[tuple[int, TextScore]]:
    """Yield each text's place with its score, as soon as that is known."""
    place_of = {}
    for place, text in enumerate(texts):
        if text.continuation:
            place_of[text] = place
        else:
            yield place, TextScore([], is_greedy=True)
    for batch in scorer.scores(list(place_of), batch_size):
        for text, score in batch:
            yield place_of[text], score
