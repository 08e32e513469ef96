"""Attention on spans that are padded to one shape, with what every device has."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.attention import AttentionSettings, LayerPools
from pydecode.hf._model.to_device import to_device
from pydecode.hf._model.torch_attention.spans import MOST_GATHERED, Spans, spans_of

# Spans share a bucket while at most a fifth of its pairs of query and key are padding, or so many.
# A launch on a GPU costs as much as many keys, and a further call on a CPU as much as few.
_FREE_PADDING = 2**16
_FREE_PADDING_ON_A_CPU = 2**9
# CUDA's attention copies a mask whose rows are no multiple of this.
_MASK_ALIGNMENT = 16
# The most scores, or entries of a mask that is repeated for a group's heads, that exist at a time.
_MOST_SCORES = 2**24


class _Bucket(NamedTuple):
    """Spans of like size, padded to one shape."""

    tokens: Tensor  # [spans * queries]: places among the packed tokens
    slots: Tensor  # [spans * keys]
    bias: Tensor  # [1, spans, queries, keys]: 0 for a key that the query sees, or else -inf


class _Gatherer:
    """Gathers from a pool into memory that all layers use in turn.

    On a CPU, new memory for each would take several times as long as their attention.
    """

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def __call__(self, pool: Tensor, bucket: _Bucket) -> Tensor:
        """Return ``[kv_heads, spans, keys, head_dim]``, which is good until the next call."""
        kv_heads, _, head_dim = pool.shape
        count = kv_heads * len(bucket.slots) * head_dim
        if self._memory is None or len(self._memory) < count:
            self._memory = pool.new_empty(count)
        gathered = self._memory[:count].view(kv_heads, -1, head_dim)
        torch.index_select(pool, 1, bucket.slots, out=gathered)
        return gathered.view(kv_heads, bucket.bias.shape[1], -1, head_dim)


class PaddedPlan:
    """The buckets of one call of the model, for one window. `like` has their dtype and device."""

    def __init__(
        self, packed: PackedInput, window: int, like: Tensor, *, saves_launches: bool = True
    ) -> None:
        tables = [packed.own_slots]
        free_padding = _FREE_PADDING if saves_launches else _FREE_PADDING_ON_A_CPU
        for spans in _spans_of_like_size(spans_of(packed, window), free_padding):
            tables += _padded_tables(spans, packed.slots)
        # Then the one bucket's queries and results need no gathering.
        self._is_in_order = np.array_equal(tables[1].ravel(), np.arange(len(packed.positions)))
        self.own_slots, *on_device = to_device(tables, like.device)
        self._gather_keys, self._gather_values = _Gatherer(), _Gatherer()
        self._buckets = [
            _Bucket(tokens.flatten(), slots.flatten(), _bias(own_keys, slots, window, like.dtype))
            for tokens, slots, own_keys in zip(*(on_device[i::3] for i in range(3)), strict=True)
        ]

    def attend(self, queries: Tensor, pools: LayerPools, settings: AttentionSettings) -> Tensor:
        """Let each token attend to its past, which the pools hold."""
        if self._is_in_order:
            return self._attend_in(self._buckets[0], queries, pools, settings)
        head_count, token_count, _ = queries.shape
        out = queries.new_empty((token_count, head_count, pools.values.shape[2]))
        for bucket in self._buckets:
            its_queries = queries.index_select(1, bucket.tokens)
            out[bucket.tokens] = self._attend_in(bucket, its_queries, pools, settings)
        return out

    def _attend_in(
        self, bucket: _Bucket, queries: Tensor, pools: LayerPools, settings: AttentionSettings
    ) -> Tensor:
        keys = self._gather_keys(pools.keys, bucket)
        values = self._gather_values(pools.values, bucket)
        return _attend_in_parts(queries, keys, values, bucket.bias, settings)


def _spans_of_like_size(spans: Spans, free_padding: int) -> Iterator[Spans]:
    """Group spans whose queries are within a factor of two in number, if the keys allow it."""
    query_counts, key_counts = spans.query_counts.tolist(), spans.key_counts.tolist()
    sizes = [
        (queries.bit_length(), keys) for queries, keys in zip(query_counts, key_counts, strict=True)
    ]
    places: list[int] = []
    pairs = padded_pairs = 0
    for place in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        query_class, most_keys = sizes[places[0] if places else place]
        pairs += query_counts[place] * key_counts[place]
        padded_pairs += query_counts[place] * most_keys
        is_wasteful = padded_pairs - pairs > max(pairs // 4, free_padding)
        is_full = bool(places) and (len(places) + 1) * most_keys > MOST_GATHERED
        if query_class != sizes[place][0] or is_wasteful or is_full:
            yield spans.take(sorted(places))
            places = []
            pairs = padded_pairs = query_counts[place] * key_counts[place]
        places.append(place)
    yield spans.take(sorted(places))


def _padded_tables(spans: Spans, slots: Array) -> list[Array]:
    """Return for each span its tokens, its keys' slots, and which of those keys is each token's.

    A span is padded with its own last token and slot, so no NaN can come from another.
    """
    first_queries, query_counts, first_keys, key_counts = (numbers[:, None] for numbers in spans)
    key_width = -(-key_counts.max() // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
    query_offsets = np.minimum(np.arange(query_counts.max()), query_counts - 1)
    key_offsets = np.minimum(np.arange(key_width), key_counts - 1)
    own_keys = key_counts - query_counts + query_offsets
    return [first_queries + query_offsets, slots[first_keys + key_offsets], own_keys]


def _bias(own_keys: Tensor, slots: Tensor, window: int, dtype: torch.dtype) -> Tensor:
    keys = torch.arange(slots.shape[1], device=slots.device)
    own_keys = own_keys[None, :, :, None]
    is_hidden = (keys > own_keys) | (keys <= own_keys - window)
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


def _attend_in_parts(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, settings: AttentionSettings
) -> Tensor:
    """Attend with ``[heads, spans * queries, head_dim]``, some of each span's queries at a time."""
    kv_heads = keys.shape[0]
    heads = queries.shape[0]
    _, span_count, query_count, key_count = bias.shape
    grouped = queries.view(kv_heads, heads // kv_heads, span_count, query_count, -1).transpose(1, 2)

    entries_of_a_pair = heads if settings.needs_scores else heads // kv_heads
    at_once = max(_MOST_SCORES // (entries_of_a_pair * span_count * key_count), 1)
    if query_count <= at_once:
        out = _grouped_query_attention(grouped, keys, values, bias, settings)
    else:
        parts = zip(grouped.split(at_once, 3), bias.split(at_once, 2), strict=True)  # type: ignore[no-untyped-call]
        out = torch.cat(
            [
                _grouped_query_attention(part, keys, values, its_bias, settings)
                for part, its_bias in parts
            ],
            dim=3,
        )
    return out.permute(1, 3, 0, 2, 4).reshape(span_count * query_count, heads, -1)


def _grouped_query_attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, settings: AttentionSettings
) -> Tensor:
    """Attend with queries of ``[kv_heads, spans, group, queries, head_dim]``.

    The result has those axes too. Keys and values are ``[kv_heads, spans, keys, head_dim]``. The
    query heads of a group share a KV head, so they are laid end to end as more queries, and no key
    is repeated.
    """
    group_size, query_count = queries.shape[2:4]
    queries = queries.flatten(2, 3)
    if group_size > 1 and query_count > 1:
        bias = bias.repeat(1, 1, group_size, 1)
    if not settings.needs_scores:
        out = functional.scaled_dot_product_attention(
            queries, keys, values, bias, scale=settings.scale
        )
        return torch.unflatten(out, 2, (group_size, query_count))

    scores = (queries @ keys.transpose(2, 3)).float()
    if settings.softcap:
        scores = scores.mul_(settings.scale / settings.softcap).tanh_()
    scores = torch.add(bias, scores, alpha=settings.softcap or settings.scale)
    if settings.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = settings.sinks.reshape(-1, 1, group_size, 1, 1)
        sinks = sinks.expand(-1, scores.shape[1], -1, query_count, -1).flatten(2, 3)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    return torch.unflatten(weights.to(values.dtype) @ values, 2, (group_size, query_count))
