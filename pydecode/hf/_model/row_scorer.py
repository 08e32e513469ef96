"""Scoring on padded batches of whole rows, with no KV cache. It works for any model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from pydecode._engine.runners.static import PaddedSize
from pydecode._engine.scoring import ScoredText
from pydecode.hf._model.architecture import LOGITS_AT_ONCE, Architecture
from pydecode.hf._model.batch_probe import scoring_batching
from pydecode.hf._model.split_model import SplitModel
from pydecode.hf._model.text_scores import ScoredBatch, TextScore, from_logits_in_parts


class _ModelInput(NamedTuple):
    """One row of a batch. Choices that differ only in their last token share one."""

    decoder_ids: tuple[int, ...]
    encoder_ids: tuple[int, ...]

    @property
    def lengths(self) -> tuple[int, int]:
        return len(self.decoder_ids), len(self.encoder_ids)


def _input_of(text: ScoredText) -> _ModelInput:
    return _ModelInput(text.decoder_ids, text.encoder_ids)


class RowScorer:
    """A `Scorer` that reads each row whole."""

    @torch.no_grad()
    def __init__(self, architecture: Architecture, temperature: float) -> None:
        self._architecture = architecture
        self._temperature = temperature
        self._split_model = SplitModel.probe(architecture, temperature)
        self._batching = scoring_batching(architecture)

    def scores(self, texts: Sequence[ScoredText], batch_size: int) -> Iterator[ScoredBatch]:
        """Yield the texts with their scores."""
        for batch in _batches_by_length(texts, batch_size):
            yield list(zip(batch, self.score_batch(batch), strict=True))

    @torch.no_grad()
    def score_batch(self, texts: Sequence[ScoredText]) -> list[TextScore]:
        """Score texts. The longest must come first, and those that share a row together."""
        texts_of_row: dict[_ModelInput, list[ScoredText]] = {}
        for text in texts:
            texts_of_row.setdefault(_input_of(text), []).append(text)
        scores: list[TextScore] = []
        for rows in self._rows_of_each_call(list(texts_of_row)):
            scores += self._score_rows({row: texts_of_row[row] for row in rows})
        return scores

    def _rows_of_each_call(self, rows: list[_ModelInput]) -> Iterator[list[_ModelInput]]:
        """Split a batch where the model cannot be padded, or its logits would be too many."""
        # A model that is split makes its logits later, a few rows at a time.
        logits_per_token = 0 if self._split_model else self._architecture.vocab_size or 0
        part = rows[:1]
        for row in rows[1:]:
            longest = part[0]
            logit_count = (len(part) + 1) * len(longest.decoder_ids) * logits_per_token
            if not self._can_join(row, part) or logit_count > 4 * LOGITS_AT_ONCE:
                yield part
                part = []
            part.append(row)
        yield part

    def _can_join(self, row: _ModelInput, others: list[_ModelInput]) -> bool:
        """Say whether the model allows one more row in a call."""
        lengths = {other.lengths for other in (row, *others)}
        if len(lengths) == 1:
            return self._batching.shares_calls
        return self._batching.may_pad_to(max(map(max, lengths)))

    def _score_rows(self, texts_of_row: dict[_ModelInput, list[ScoredText]]) -> list[TextScore]:
        """Call the model once, and score the texts of each row."""
        inputs = self._architecture.whole_rows(
            [row.decoder_ids for row in texts_of_row], [row.encoder_ids for row in texts_of_row]
        )
        width = max(len(row.decoder_ids) for row in texts_of_row)
        # For each text, its row and the columns that predict its tokens. Those count from the
        # right, because prompt tuning puts positions of its own in front.
        spans: list[tuple[int, list[int]]] = []
        tokens: list[int] = []
        for place, (row, texts) in enumerate(texts_of_row.items()):
            end = len(row.decoder_ids) - width
            for text in texts:
                spans.append((place, list(range(end - len(text.continuation), end))))
                tokens += text.continuation
        targets = torch.tensor(tokens, device="cpu")
        lengths = [len(columns) for _, columns in spans]

        if self._split_model is not None:
            with self._architecture.from_no_state():
                hidden = self._split_model.hidden_states(inputs)
            wanted_hidden = torch.cat([hidden[place, columns] for place, columns in spans])
            return self._split_model.score(wanted_hidden, targets, lengths)
        first_column = min(columns[0] for _, columns in spans)
        logits = self._architecture.run(keep=-first_column, **inputs, use_cache=False).logits
        logits_of_each = (logits[place, columns] for place, columns in spans)
        targets_of_each = torch.split(targets, lengths)
        scores = from_logits_in_parts(logits_of_each, targets_of_each, self._temperature)
        return scores.by_text(lengths)


def _batches_by_length(texts: Sequence[ScoredText], batch_size: int) -> Iterator[list[ScoredText]]:
    """Yield batches of texts of like length. The longest come first, so a lack of memory shows."""

    def lengths_and_tokens(text: ScoredText) -> tuple[tuple[int, int], _ModelInput]:
        row = _input_of(text)
        return row.lengths, row

    batch: list[ScoredText] = []
    size = PaddedSize()
    for text in sorted(texts, key=lengths_and_tokens, reverse=True):
        shares_a_row = bool(batch) and _input_of(text) == _input_of(batch[-1])
        new_rows = 0 if shares_a_row else 1
        length = len(text.prompt.ids) + len(text.continuation)
        size = size.plus(new_rows, length)
        if batch and (size.rows > batch_size or size.is_mostly_padding):
            yield batch
            batch = []
            size = PaddedSize().plus(new_rows, length)
        batch.append(text)
    if batch:
        yield batch
