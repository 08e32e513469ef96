"""The live rows behind `hf.Model.start` and `advance`: packed, fused, padded, or separate."""

import collections
import copy
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import Logits
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.cache import CacheRows, gather_rows, let_grow
from pydecode.hf._model.route import Route
from pydecode.hf._model.seq2seq import FusedTwin, PooledDecoder, tokens_of

_CACHE_PROBE_LENGTH = 8

TokenRows = list[list[int]]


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
    architecture = route.accelerated
    if support.can_pad(architecture.inner):
        encoder_inputs = _run_encoder(architecture, prompts)
        fused = fused_rows(architecture, encoder_inputs)
        if fused is not None:
            return fused, fused.prefill(np.array(decoder_prompts, np.int64))
        padded = PaddedRows(architecture, decoder_prompts or prompts, encoder_inputs)
        logits = padded.next_logits()
        if support.cache_is_covered(padded.cache):  # which shows only once the model has run
            return padded, logits
    separate = SeparateRows(architecture, prompts, decoder_prompts)
    return separate, separate.next_logits()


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


class PaddedRows:
    """Rows that are padded on the left, and share transformers' KV cache and each call.

    `encoder_inputs` tell each step of an encoder's pass, and `prompts` then start the decoder. With
    `is_single_row`, nothing is assumed about the model's cache or its attention mask.
    """

    def __init__(
        self,
        architecture: Architecture,
        prompts: TokenRows,
        encoder_inputs: dict[str, Any],
        *,
        is_single_row: bool = False,
    ) -> None:
        self._architecture = architecture
        self._is_single_row = is_single_row
        self._encoder_inputs = encoder_inputs
        # Under an activated LoRA, how many of each row's last tokens it acts on, if on any.
        self._alora_offsets: list[int | None] = []
        if invocation := architecture.invocation:
            self._alora_offsets = [_length_from_last(invocation, prompt) for prompt in prompts]
        self._ids, self._mask = architecture.pad(prompts, left=True)
        self._cache_rows = CacheRows(len(prompts))
        self.cache: Any = None

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        self.append(tokens, parents)
        return self.next_logits()

    def append(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, without running the model yet."""
        if not self._is_single_row:
            let_grow(self.cache)
            prompts_changed = self._cache_rows.gather(self.cache, parents)
            if prompts_changed:
                self._encoder_inputs = gather_rows(self._encoder_inputs, parents, len(self._ids))
        if self._alora_offsets:
            offsets = [self._alora_offsets[parent] for parent in parents]
            self._alora_offsets = [None if offset is None else offset + 1 for offset in offsets]
        column = self._architecture.tensor(tokens)[:, None]
        self._ids = torch.cat([self._ids[parents], column], dim=1)
        self._mask = torch.cat([self._mask[parents], torch.ones_like(column)], dim=1)

        # Past LongRoPE's switch, the cached keys have been rotated with the wrong frequencies.
        # Past the context, the row that needed this much padding has left, and some models size
        # their attention mask by the context.
        old_width = self._ids.shape[1] - 1
        if old_width in (self._architecture.rope_switch, self._architecture.context_length):
            self._drop_cache()

    def _drop_cache(self) -> None:
        """Have the rows read again from their start, without the columns that none uses."""
        width = int(self._mask.sum(dim=1).max())
        self._ids = self._ids[:, -width:]
        self._mask = self._mask[:, -width:]
        self.cache = None

    def next_logits(self, *, use_cache: bool = True) -> Tensor:
        """Read the tokens that the cache lacks, and return each row's next logits."""
        parameters = self._architecture.parameters
        is_encoder_decoder = self._architecture.is_encoder_decoder
        width = self._ids.shape[1]
        first_new = 0 if self.cache is None else width - 1
        ids_name = "decoder_input_ids" if is_encoder_decoder else "input_ids"
        inputs = {ids_name: self._ids[:, first_new:].contiguous(), **self._encoder_inputs}
        if self._alora_offsets:  # PEFT would look for the invocation in the newest token alone
            inputs["alora_offsets"] = self._alora_offsets
        if self._is_single_row:
            # It gets no mask: it has no padding, and models disagree on the mask's width.
            if "cache_position" in parameters:
                inputs["cache_position"] = torch.arange(first_new, width, device=self._ids.device)
        elif not is_encoder_decoder:  # whose decoder's rows are all equally long
            inputs["attention_mask"] = self._mask
            if "position_ids" in parameters:
                inputs["position_ids"] = (self._mask.cumsum(dim=1)[:, first_new:] - 1).clamp(min=0)
        logits, self.cache = self._architecture.forward(self.cache, use_cache=use_cache, **inputs)
        return logits

    def with_tokens(self, tokens: list[int], cache: object = None) -> "PaddedRows":
        """Return a single row of other tokens, which shares this one's pass of the encoder."""
        row = copy.copy(self)
        row._ids = self._architecture.tensor([tokens])
        row._alora_offsets = []
        row.cache = cache
        return row


def _run_encoder(architecture: Architecture, prompts: TokenRows) -> dict[str, Any]:
    """Return the inputs that give an encoder's pass to each step of the decoder, if any."""
    if not architecture.is_encoder_decoder:
        return {}
    ids, mask = architecture.pad(prompts, left=False)
    encoder = architecture.model.get_encoder()
    outputs = encoder(input_ids=ids, attention_mask=mask, return_dict=True)
    return {"encoder_outputs": outputs, "attention_mask": mask}


def _length_from_last(invocation: list[int], ids: list[int]) -> int | None:
    """Count the ids from the start of the last `invocation` on. Return None if there is none."""
    for start in reversed(range(len(ids))):
        if ids[start : start + len(invocation)] == invocation:
            return len(ids) - start
    return None


class SeparateRows:
    """For a model that no test covers: each row has its own cache, and a fork gets a deep copy.

    If a short probe shows that the cache does not hold all of the model's state, the model
    reads each whole row again at every step.
    """

    def __init__(
        self, architecture: Architecture, prompts: TokenRows, decoder_prompts: TokenRows | None
    ) -> None:
        self._rows = []
        for prompt, start in zip(prompts, decoder_prompts or prompts, strict=True):
            encoder_inputs = _run_encoder(architecture, [prompt])
            self._rows.append(PaddedRows(architecture, [start], encoder_inputs, is_single_row=True))
        self._use_cache = _cache_works(architecture, self._rows[0])

    def advance(self, tokens: list[int], parents: list[int]) -> Tensor:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        children_left = collections.Counter(parents)
        self._rows = [copy.copy(self._rows[parent]) for parent in parents]
        for row, token, parent in zip(self._rows, tokens, parents, strict=True):
            children_left[parent] -= 1
            if children_left[parent]:  # the last child takes its parent's cache over
                row.cache = copy.deepcopy(row.cache)
            row.append([token], parents=[0])
        return self.next_logits()

    def next_logits(self) -> Tensor:
        """Read the tokens that the caches lack, and return each row's next logits."""
        return torch.cat([row.next_logits(use_cache=self._use_cache) for row in self._rows])


def _cache_works(architecture: Architecture, template: PaddedRows) -> bool:
    """Say whether a copied cache gives the uncached logits, after another row has run."""
    if architecture.cache_name is None:
        return False
    vocab_size = architecture.target_vocab_size or _CACHE_PROBE_LENGTH
    length = min(_CACHE_PROBE_LENGTH, architecture.context_length or _CACHE_PROBE_LENGTH)
    ids = [(vocab_size // 2 + place) % vocab_size for place in range(length)]
    try:
        prefix = template.with_tokens(ids[:-1])
        prefix.next_logits()
        if not isinstance(prefix.cache, Cache):
            return False
        template.with_tokens(ids[::-1]).next_logits()  # overwrites any state outside the cache
        cached = template.with_tokens(ids, copy.deepcopy(prefix.cache)).next_logits()
    except Exception:  # its cache has a calling convention of its own; other faults recur below
        return False
    uncached = template.with_tokens(ids).next_logits(use_cache=False)
    is_finite = uncached.isfinite()
    error = (cached - uncached)[is_finite].float().norm()
    rounding = torch.finfo(architecture.inner.dtype).eps ** 0.5
    return bool(error <= rounding * uncached[is_finite].float().norm())
