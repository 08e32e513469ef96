"""Scoring with a packed model, over the tree of the texts' prefixes."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.runners.reading import PackedLogits
from pydecode._engine.scoring import ScoredText, batches_by_prefix, read_in_tree
from pydecode._inputs.arrays import Pending
from pydecode.hf._model.cache_pool import OneLayerPool
from pydecode.hf._model.packed import PackedModel, single_sequence
from pydecode.hf._model.route import Route
from pydecode.hf._model.row_scorer import RowScorer
from pydecode.hf._model.text_scores import (
    ScoredBatch,
    TextScore,
    TokenScores,
    from_logits,
    from_logits_in_parts,
)

# Each given token gets a copy of the logits before it, so many at a time.
_ROWS_GATHERED = 32


class TreeScorer:
    """A `Scorer` that reads each distinct prefix once, in a runner of its own or a shared one."""

    def __init__(self, route: Route, temperature: float, runner: PackedRunner | None) -> None:
        self._route = route
        self._temperature = temperature
        self._shared_runner = runner

    def scores(self, texts: Sequence[ScoredText], batch_size: int) -> Iterator[ScoredBatch]:
        """Yield the texts with their scores. Those that do not fit in the KV cache come last."""
        runner = self._shared_runner or self._route.packed_runner(self._route.budget)

        def fits(text: ScoredText) -> bool:
            return runner.reader.budget.holds(len(text.decoder_ids), checkpoints=1)

        batches = [list(filter(fits, batch)) for batch in batches_by_prefix(texts, batch_size)]
        yield from read_in_tree(runner.held, batches, self._score_from)
        if runner is not self._shared_runner:
            runner.clear()
        for text in texts:
            if not fits(text):
                yield [(text, self._score_without_cache(text))]

    def _score_from(self, texts: Sequence[ScoredText], packed: PackedLogits) -> ScoredBatch:
        """Score texts from their logits, which the model makes a chunk at a time."""
        targets = torch.from_numpy(np.concatenate([text.continuation for text in texts]))
        logprobs = torch.empty(len(targets), dtype=torch.float32, device="cpu")
        is_best = torch.empty(len(targets), dtype=torch.bool, device="cpu")
        first_row = 0
        for chunk in packed.chunks:
            row_in_chunk = packed.rows - first_row  # for each target
            first_row += chunk.shape[0]
            served = np.flatnonzero((row_in_chunk >= 0) & (row_in_chunk < chunk.shape[0]))
            for first in range(0, len(served), _ROWS_GATHERED):
                places = served[first : first + _ROWS_GATHERED]
                scores = from_logits(
                    chunk[row_in_chunk[places]], targets[places], self._temperature
                )
                logprobs[places] = scores.logprobs
                is_best[places] = scores.is_best
            del chunk  # before the model makes the next
        lengths = [len(text.continuation) for text in texts]
        return list(zip(texts, TokenScores(logprobs, is_best).by_text(lengths), strict=True))

    def _score_without_cache(self, text: ScoredText) -> TextScore:
        """Score a text in one call of the model, so that no layer's keys and values are kept."""
        if not self._route.arithmetic.in_core:  # torch's attention on a pool would need more memory
            return self._row_scorer.score_batch([text])[0]
        tokens = np.array(text.decoder_ids)
        targets = torch.tensor(text.continuation, device="cpu")
        model = PackedModel(self._route.original, OneLayerPool(len(tokens)), self._route.arithmetic)
        # From its second call on, a model that allows it leaves logits to be computed in parts.
        model.defer(on=True)
        model.read(single_sequence(tokens[:1], wanted_count=1))
        logits = model.read(single_sequence(tokens, wanted_count=len(targets)))

        size = model.most_wanted
        parts = (_computed(logits[first : first + size]) for first in range(0, len(targets), size))
        scores = from_logits_in_parts(parts, torch.split(targets, size), self._temperature)
        return scores.by_text([len(targets)])[0]

    @functools.cached_property
    def _row_scorer(self) -> RowScorer:
        return RowScorer(self._route.original, self._temperature)


def _computed(logits: Tensor | Pending) -> Tensor:
    return logits.computed() if isinstance(logits, Pending) else logits
