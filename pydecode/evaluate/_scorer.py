"""Running a transformers model over given tokens, in batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pydecode.evaluate._output_layer import LOGITS_AT_ONCE, OutputLayer, Scored, from_logits
from pydecode.hf._architecture import Architecture
from pydecode.hf._cache_rows import model_is_covered
from pydecode.hf._steppers import _pad

Ids = tuple[int, ...]


class Pair(NamedTuple):
    """`tokens` to score after a `context` that is not empty. An encoder reads `source`."""

    context: Ids
    tokens: Ids
    source: Ids = ()

    @property
    def row(self) -> _Row:
        """What the model has to read. Choices that differ in their last token share it."""
        return _Row((self.context + self.tokens)[:-1], self.source)


class _Row(NamedTuple):
    ids: Ids
    source: Ids


class Scorer:
    """Scores pairs by the cheapest route that gives the model's own logprobs."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        with torch.no_grad():
            self._layer = OutputLayer.probe(architecture)

    def score(
        self, pairs: Sequence[Pair], batch_size: int
    ) -> Iterator[tuple[int, list[float], bool]]:
        """Yield each pair's index, its tokens' logprobs and whether they are the greedy ones."""
        readers: dict[_Row, list[int]] = {}
        for index, pair in enumerate(pairs):
            if pair.tokens:
                readers.setdefault(pair.row, []).append(index)
            else:
                yield index, [], True
        for rows in self._batches(list(readers), batch_size):
            members = [(place, index) for place, row in enumerate(rows) for index in readers[row]]
            wanted = [(place, pairs[index].tokens) for place, index in members]
            with torch.no_grad():
                logprobs, greedy = self._run(rows, wanted)
            parts = torch.split(logprobs, [len(tokens) for _, tokens in wanted])
            for (_, index), part, is_greedy in zip(members, parts, greedy, strict=True):
                yield index, part.tolist(), is_greedy

    def _batches(self, rows: list[_Row], batch_size: int) -> Iterator[list[_Row]]:
        """Group rows of like length, the longest first, so that a lack of memory shows at once."""
        may_pad = model_is_covered(self._architecture)
        vocab = 0 if self._layer else self._architecture.vocab_size or 0
        batch: list[_Row] = []
        for row in sorted(rows, key=_shape, reverse=True):
            if batch and (
                len(batch) == batch_size
                or not (may_pad or _shape(row) == _shape(batch[0]))
                or (len(batch) + 1) * len(batch[0].ids) * vocab > 4 * LOGITS_AT_ONCE
            ):
                yield batch
                batch = []
            batch.append(row)
        if batch:
            yield batch

    def _run(self, rows: list[_Row], wanted: list[tuple[int, Ids]]) -> Scored:
        """Score each of `wanted`: a row's place in the batch, and the tokens that end it."""
        architecture = self._architecture
        ids, mask = _pad(architecture, [list(row.ids) for row in rows], left=False)
        # A causal model's pad id can lie outside its vocabulary, and any id will do.
        inputs = {"input_ids": ids * mask, "attention_mask": mask}
        if architecture.is_encoder_decoder:
            source, mask = _pad(architecture, [list(row.source) for row in rows], left=False)
            inputs = {"input_ids": source, "attention_mask": mask, "decoder_input_ids": ids}
        # Columns count from the right, because prompt tuning puts positions of its own in front.
        places: list[int] = []
        columns: list[int] = []
        for place, tokens in wanted:
            end = len(rows[place].ids) - ids.shape[1]
            places += [place] * len(tokens)
            columns += range(end - len(tokens), end)
        targets = torch.tensor([token for _, tokens in wanted for token in tokens])
        lengths = [len(tokens) for _, tokens in wanted]
        if self._layer is not None:
            hidden = self._layer.hidden_states(inputs)[places, columns]
            return self._layer.score(hidden, targets, lengths)

        keep: dict[str, Any] = {}
        if "logits_to_keep" in architecture.parameters:
            keep["logits_to_keep"] = -min(columns)
        logits = architecture.model(**inputs, **keep, use_cache=False, return_dict=True).logits
        logprobs, greedy = [], []
        for (place, _), part in zip(wanted, torch.split(targets, lengths), strict=True):
            end = logits.shape[1] - ids.shape[1] + len(rows[place].ids)
            values, best = from_logits(logits[place, end - len(part) : end], part)
            logprobs.append(values)
            greedy.append(bool(best.all()))
        return torch.cat(logprobs), greedy


def _shape(row: _Row) -> tuple[int, int]:
    return len(row.ids), len(row.source)
