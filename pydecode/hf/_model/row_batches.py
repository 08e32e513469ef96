"""The live rows behind `hf.Model.start` and `advance`: packed, fused, padded, or grouped."""

from typing import Any, Protocol

import numpy as np
from torch import Tensor

from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.batch_probe import probed_batching
from pydecode.hf._model.cache import gather_rows
from pydecode.hf._model.padded_rows import GroupedRows, PaddedRows, TokenRows, run_encoder
from pydecode.hf._model.route import Route
from pydecode.hf._model.seq2seq import FusedTwin, PooledDecoder, tokens_of

# Older pickles look for it here by this name, and for `PaddedRows` too.
SeparateRows = GroupedRows


class RowBatch(Protocol):
    """Rows that have been read, with their KV cache."""

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""


def start_rows(
    route: Route, prompts: TokenRows, decoder_prompts: TokenRows | None
) -> tuple[RowBatch, Tensor]:
    """Prefill the fastest kind of batch that is known to be right. Return it, and its logits.

    If the model has an encoder, that reads the prompts, and `decoder_prompts` start the decoder.
    """
    if route.is_packed:
        packed = PackedRows(route.packed_batch, prompts)
        return packed, packed.prefill()
    route.warn_if_slower()
    architecture = route.accelerated
    batching = route.batching
    if batching.has_plain_cache:
        encoder_inputs = run_encoder(architecture, prompts)
        fused = fused_rows(architecture, encoder_inputs)
        if fused is not None:
            return fused, fused.prefill(np.array(decoder_prompts, np.int64))
        padded = PaddedRows(architecture, decoder_prompts or prompts, encoder_inputs)
        logits = padded.next_logits()
        if support.cache_is_covered(padded.cache):  # which shows only once the model has run
            return padded, logits
        batching = probed_batching(route.original)
    grouped = GroupedRows(architecture, prompts, decoder_prompts, batching)
    if not grouped.is_one_cached_batch:
        route.warn_if_slower(batching.obstacle)
    return grouped, grouped.next_logits()


class PackedRows:
    """Rows in the packed runner."""

    def __init__(self, batch: FixedBatch, prompts: TokenRows) -> None:
        self._batch = batch
        self._prompts = prompts
        self._steps: list[tuple[list[int], list[int]]] = []  # the arguments of each `advance`

    def prefill(self) -> Tensor:
        """Read the prompts, and return each row's next logits."""
        return _own_copy(self._batch.start([np.array(prompt) for prompt in self._prompts]))

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        self._steps.append((tokens, parents))
        return _own_copy(self._batch.advance(np.array(tokens), np.array(parents)))

    def sequences(self) -> TokenRows:
        """Return all tokens of each row, by following its parents back to its prompt."""
        row_count = len(self._steps[-1][0]) if self._steps else len(self._prompts)
        sequences = []
        for row in range(row_count):
            ancestor = row
            newest_first = []
            for tokens, parents in reversed(self._steps):
                newest_first.append(tokens[ancestor])
                ancestor = parents[ancestor]
            sequences.append(self._prompts[ancestor] + newest_first[::-1])
        return sequences


def _own_copy(logits: Logits) -> Tensor:
    """Return logits in a tensor that the user may change, since the runner may keep its own."""
    rows: Tensor = logits.gathered()
    return rows.clone()


class FusedRows:
    """The rows of a fused encoder-decoder model. Once the model changes, they are padded rows."""

    def __init__(
        self, architecture: Architecture, decoder: PooledDecoder, encoder_inputs: dict[str, Any]
    ) -> None:
        self._architecture = architecture
        self._rows: PooledDecoder | PaddedRows = decoder
        self._encoder_inputs = encoder_inputs

    def prefill(self, decoder_prompts: Array) -> Tensor:
        """Read what each prompt's decoder starts from, and return the next logits."""
        assert isinstance(self._rows, PooledDecoder)
        return self._rows.read(decoder_prompts)

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        if isinstance(self._rows, PooledDecoder) and self._architecture.model.is_outdated():
            self._rows = self.as_padded()
        if isinstance(self._rows, PaddedRows):
            return self._rows.advance(tokens, parents)
        self._rows.select(np.array(parents))
        return self._rows.read(np.array(tokens, np.int64)[:, None])

    def as_padded(self) -> "PaddedRows":
        """Return the same rows, with the same keys and values in transformers' own cache."""
        decoder = self._rows
        if isinstance(decoder, PaddedRows):
            return decoder
        prompt_count = len(self._encoder_inputs["encoder_outputs"][0])
        inputs = gather_rows(self._encoder_inputs, decoder.prompt_of_row.tolist(), prompt_count)
        padded = PaddedRows(self._architecture, decoder.ids.tolist(), inputs)
        padded.cache = decoder.stock_cache()
        return padded


def fused_rows(architecture: Architecture, encoder_inputs: dict[str, Any]) -> FusedRows | None:
    """Return a row for each prompt that an encoder has read, if the model and its inputs allow."""
    twin = architecture.model
    if not isinstance(twin, FusedTwin) or twin.fused is None or twin.is_outdated():
        return None
    states = encoder_inputs["encoder_outputs"][0]
    if states.ndim != 3 or not states.is_cpu or states.dtype is not architecture.inner.dtype:
        return None
    is_token = tokens_of(encoder_inputs.get("attention_mask"), states.shape[:2])
    if is_token is None:
        return None
    return FusedRows(architecture, PooledDecoder(twin.fused, states, is_token), encoder_inputs)
