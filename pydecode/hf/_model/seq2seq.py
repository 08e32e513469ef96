"""An encoder-decoder model whose stacks run in the core, on tokens with no padding.

The decoder's keys and values lie in a pool of slots, so forking a row or swapping beams moves no
tensor. Those of cross-attention are stored once for all rows of a prompt.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.cache_pool import CachePool, FusedPools, OneLayerPool
from pydecode.hf._model.seq2seq_stacks import FusedSeq2Seq, Seq2SeqStack, fused_seq2seq
from pydecode.hf._model.stack import Context
from pydecode.hf._model.tensors import as_array, as_tensor
from pydecode.hf._model.twin import KernelTwin

# The encoder reads whole prompts, about this many tokens at a time. More would only take memory.
_ENCODER_TOKENS = 512


def _new_pool(pool_class: type[CachePool]) -> CachePool:
    pool = pool_class(budget=sys.maxsize)
    pool.attach(in_core=True, applies_softcap=False)
    return pool


class _FusedEncoder:
    """Stands in for the call of an encoder. The states of padding are zeros."""

    def __init__(self, stack: Seq2SeqStack, unfused: Module) -> None:
        self._stack = stack
        self._unfused = unfused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lengths = None if args else _prompt_lengths(**kwargs)
        if lengths is None:
            return self._unfused(*args, **kwargs)
        ids = kwargs["input_ids"]
        embeddings = self._stack.embed(ids, first_position=0)
        states: Any = torch.zeros_like(embeddings)
        is_token = torch.from_numpy(np.arange(ids.shape[1]) < lengths[:, None])
        pool = _new_pool(OneLayerPool)
        for rows in _groups(lengths):
            tokens = is_token[rows]
            packed = _end_to_end(ids[rows][tokens].numpy(), lengths[rows])
            pool.begin(packed)
            states[rows][tokens] = self._stack.run(
                embeddings[rows][tokens],
                packed,
                last_seen=np.repeat(lengths[rows] - 1, lengths[rows]),
                pools=pool.arrays(self._stack.pool_shapes, embeddings.dtype),
            )
        return BaseModelOutput(last_hidden_state=states)


def _prompt_lengths(
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    return_dict: bool = False,
    **options: object,
) -> Array | None:
    """Return the length of each prompt, if a call has nothing but ids, padded on the right."""
    has_options = any(option is not None and option is not False for option in options.values())
    if input_ids is None or input_ids.ndim != 2 or has_options or not return_dict:
        return None
    is_token = tokens_of(attention_mask, input_ids.shape)
    if is_token is None or (is_token[:, 1:] > is_token[:, :-1]).any():
        return None
    lengths: Array = is_token.sum(axis=1, dtype=np.int32)
    return lengths


def tokens_of(mask: Tensor | None, shape: tuple[int, ...]) -> Array | None:
    """Return which places of a batch hold tokens, if the mask is a plain one with no empty row."""
    is_token: Array = np.ones(shape, bool)
    if mask is not None:
        if mask.shape != shape or not ((mask == 0) | (mask == 1)).all():
            return None
        is_token = (mask == 1).numpy(force=True)
    return is_token if is_token.size and is_token.any(axis=1).all() else None


def _groups(lengths: Array) -> Iterator[slice]:
    """Cut prompts into runs that the encoder reads together."""
    first = tokens = 0
    for row, length in enumerate(lengths.tolist()):
        if tokens >= _ENCODER_TOKENS:
            yield slice(first, row)
            first, tokens = row, 0
        tokens += length
    yield slice(first, len(lengths))


def _end_to_end(tokens: Array, lengths: Array) -> PackedInput:
    """Pack whole sequences into the first slots. All their tokens are wanted."""
    places = np.arange(len(tokens), dtype=np.int32)
    starts = np.repeat(lengths.cumsum(dtype=np.int32) - lengths, lengths)
    return PackedInput(tokens, places - starts, starts, slots=places, wanted=places)


class FusedTwin(KernelTwin):
    """The twin of an encoder-decoder model. Its encoder is fused, and a `PooledDecoder` runs it.

    Attributes
    ----------
    fused
        Its stacks, or None if the model turns out to have none.
    """

    def __init__(self, model: PreTrainedModel, wrapper: Module | None = None) -> None:
        super().__init__(model, wrapper)
        self.fused = fused_seq2seq(self._twin)

    def is_outdated(self) -> bool:
        """Say whether the model has changed, after which the stacks must not run."""
        return self._snapshot.differs()

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder to call now."""
        if self.fused is None or args or kwargs or self.is_outdated():
            return super().get_encoder(*args, **kwargs)
        twin: Any = self._twin
        unfused = twin.get_encoder()
        # A copy, as transformers reads the signature of its `forward`. Calls go straight to this.
        encoder = object.__new__(type(unfused))
        vars(encoder).update(vars(unfused))
        encoder._compiled_call_impl = _FusedEncoder(self.fused.encoder, unfused)
        return encoder


class PooledDecoder:
    """The rows of a decoder, which are all equally long, with their KV cache.

    It starts with an empty row for each prompt. `encoder_states` is ``[prompts, width, size]``, and
    `is_token` says which of those are no padding.

    Attributes
    ----------
    ids
        ``[rows, length]``: all that has been read.
    prompt_of_row
        The prompt that each row continues.
    """

    def __init__(self, fused: FusedSeq2Seq, encoder_states: Tensor, is_token: Array) -> None:
        self._fused = fused
        self._pool = _new_pool(CachePool)
        self._slots = np.empty((len(is_token), 0), np.int32)  # of each row's positions
        self.ids = np.empty((len(is_token), 0), np.int64)
        self.prompt_of_row = np.arange(len(is_token))

        self._is_token = is_token
        self._prompt_lengths = is_token.sum(axis=1, dtype=np.int32)
        self._prompt_starts = self._prompt_lengths.cumsum(dtype=np.int32) - self._prompt_lengths
        states = encoder_states[torch.from_numpy(is_token)]
        self._cross_slots = np.arange(len(states), dtype=np.int32)
        self._cross_pools = [
            (_by_head(keys(states), head_dim), _by_head(values(states), head_dim))
            for keys, values, head_dim in fused.decoder.cross_projections
        ]

    def select(self, parents: Array) -> None:
        """Make row r what row ``parents[r]`` was."""
        self._slots = self._slots[parents]
        self.ids = self.ids[parents]
        self.prompt_of_row = self.prompt_of_row[parents]

    def read(self, ids: Array) -> Tensor:
        """Add ``ids[r]`` to each row r, and return the logits of the rows' next tokens."""
        stack = self._fused.decoder
        embeddings = stack.embed(torch.from_numpy(ids), first_position=self.ids.shape[1])
        packed = self._append(ids)
        self._pool.begin(packed)
        self_pools = self._pool.arrays(stack.pool_shapes, embeddings.dtype)
        pools: list[FusedPools] = []
        for layer_pools in zip(self_pools, self._cross_pools, strict=True):
            pools += layer_pools
        prompts = self.prompt_of_row.repeat(ids.shape[1])  # of each token
        cross_context = Context(
            self._cross_slots, self._prompt_starts[prompts], self._prompt_lengths[prompts] - 1
        )
        states = stack.run(
            embeddings.flatten(0, 1), packed, packed.positions, tuple(pools), cross_context
        )
        return self._fused.logits(states)

    def _append(self, ids: Array) -> PackedInput:
        """Give each new token a slot that no row holds."""
        row_count, new_count = ids.shape
        is_free = np.ones(self._slots.size + ids.size, bool)  # so many that enough are free
        is_free[self._slots[self._slots < len(is_free)]] = False
        new_slots = np.flatnonzero(is_free)[: ids.size].astype(np.int32)
        self._slots = np.hstack([self._slots, new_slots.reshape(ids.shape)])
        self.ids = np.hstack([self.ids, ids])
        length = self.ids.shape[1]
        rows = np.arange(row_count, dtype=np.int32)
        return PackedInput(
            tokens=ids.ravel(),
            positions=np.tile(np.arange(length - new_count, length, dtype=np.int32), row_count),
            starts=(rows * length).repeat(new_count),
            slots=self._slots.ravel(),
            wanted=(rows + 1) * new_count - 1,
        )

    def stock_cache(self) -> EncoderDecoderCache:
        """Return a copy of the rows' keys and values, in transformers' own padded cache."""
        self_cache, cross_cache = DynamicCache(), DynamicCache()
        for layer, pools in enumerate(self._pool.layers.values()):
            keys, values = _by_row(pools.keys, self._slots), _by_row(pools.values, self._slots)
            self_cache.update(keys, values, layer)
        # Padding gets the slot of some token, and the mask hides it.
        cross_slots = (self._is_token.cumsum() - 1).reshape(self._is_token.shape)
        cross_slots = cross_slots[self.prompt_of_row]
        for layer, pair in enumerate(self._cross_pools):
            keys, values = (_by_row(as_tensor(pool), cross_slots) for pool in pair)
            cross_cache.update(keys, values, layer)
        return EncoderDecoderCache(self_cache, cross_cache)


def _by_head(vectors: Tensor, head_dim: int) -> Array:
    """Turn a row for each token into a pool of ``[heads, slots, head_dim]``."""
    return np.ascontiguousarray(
        as_array(vectors).reshape(len(vectors), -1, head_dim).swapaxes(0, 1)
    )


def _by_row(pool: Tensor, slots: Array) -> Tensor:
    """Turn a pool into ``[rows, heads, positions, head_dim]``."""
    return pool[:, slots].transpose(0, 1).contiguous()
