"""Attention for packed tokens, over the KV cache pool: in the core, and in torch for any device.

Queries, keys and values are ``[heads, tokens, head_dim]``, and a layer's pools of keys and values
are ``[kv_heads, slots, head_dim]``. A result is ``[tokens, heads, head_dim]``.
"""

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pydecode import _core
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.tensors import as_array, as_tensor

NO_WINDOW = 2**31
# In torch, segments with up to this many keys count as equally long.
_SMALLEST_BUCKET = 64


class AttentionSettings(NamedTuple):
    """What tells one layer's attention from another's."""

    scale: float
    window: int = NO_WINDOW  # how many positions a token sees, its own included
    softcap: float = 0.0  # a score becomes softcap * tanh(score / softcap), unless this is 0
    sinks: Tensor | None = None  # for each head, one more score that has no value


class MaskRule(NamedTuple):
    """What a twin's layers get in place of an attention mask."""

    window: int
    # From which transformers would have made the mask: (row, head, query, key) -> is it visible.
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class _Bucket(NamedTuple):
    """Segments of like size, padded to one shape. A segment is consecutive tokens of a sequence."""

    tokens: Tensor  # [segments, queries]: places among the packed tokens
    slots: Tensor  # [segments, keys]
    visible: Tensor  # [segments, 1, 1, queries, keys]


class PackedAttention:
    """The attention of one call of the model, which all its layers share."""

    def __init__(self, packed: PackedInput, *, in_core: bool) -> None:
        self._packed = packed
        self._in_core = in_core
        self._buckets: dict[tuple[int, torch.device], list[_Bucket]] = {}  # by window and device

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_pool: Tensor,
        value_pool: Tensor,
        settings: AttentionSettings,
    ) -> Tensor:
        """Write the new keys and values to their slots, and let each token attend to its past."""
        if self._in_core:
            return self._attend_in_core(queries, keys, values, key_pool, value_pool, settings)
        self._write_slots(keys, values, key_pool, value_pool)
        return self._attend_in_torch(queries, key_pool, value_pool, settings)

    def _attend_in_core(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_pool: Tensor,
        value_pool: Tensor,
        settings: AttentionSettings,
    ) -> Tensor:
        # The core takes any strides, except along head_dim.
        query_array, key_array, value_array = [
            as_array(vectors if vectors.stride(2) == 1 else vectors.contiguous())
            for vectors in (queries, keys, values)
        ]
        head_count, token_count, _ = queries.shape
        out = np.empty((token_count, head_count, values.shape[2]), query_array.dtype)
        sinks = None
        if settings.sinks is not None:
            # The detour makes a copy: an array on the weight itself would pin its storage's size.
            sinks = settings.sinks.detach().double().float().numpy()
        _core.attend(
            query_array,
            key_array,
            value_array,
            as_array(key_pool),
            as_array(value_pool),
            self._packed.slots,
            self._packed.starts,
            self._packed.positions,
            settings.window,
            settings.scale,
            settings.softcap,
            sinks,
            out.swapaxes(0, 1),
            torch.get_num_threads(),
        )
        return as_tensor(out)

    @functools.cached_property
    def _new_slots(self) -> Tensor:
        """The slot of each packed token."""
        packed = self._packed
        return torch.from_numpy(packed.slots[packed.starts + packed.positions]).long()

    def _write_slots(
        self, keys: Tensor, values: Tensor, key_pool: Tensor, value_pool: Tensor
    ) -> None:
        self._new_slots = self._new_slots.to(keys.device)  # the next layer then finds it there
        key_pool.index_copy_(1, self._new_slots, keys)
        value_pool.index_copy_(1, self._new_slots, values)

    def _attend_in_torch(
        self, queries: Tensor, key_pool: Tensor, value_pool: Tensor, settings: AttentionSettings
    ) -> Tensor:
        head_count, token_count, _ = queries.shape
        kv_head_count = key_pool.shape[0]
        out = queries.new_empty((token_count, head_count, value_pool.shape[2]))
        window_and_device = settings.window, queries.device
        if window_and_device not in self._buckets:
            buckets = _make_buckets(self._packed, settings.window, queries.device)
            self._buckets[window_and_device] = buckets
        for bucket in self._buckets[window_and_device]:
            keys = key_pool[:, bucket.slots].transpose(0, 1)
            values = value_pool[:, bucket.slots].transpose(0, 1)
            # [kv_heads, group, segments, queries, head_dim], and then with the segments first.
            grouped = torch.unflatten(queries[:, bucket.tokens], 0, (kv_head_count, -1))
            grouped = grouped.permute(2, 0, 1, 3, 4)
            attended = _grouped_query_attention(grouped, keys, values, bucket.visible, settings)
            out[bucket.tokens] = attended.flatten(1, 2).transpose(1, 2)
        return out


def _grouped_query_attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, settings: AttentionSettings
) -> Tensor:
    """Attend with queries of ``[segments, kv_heads, group, queries, head_dim]``.

    The result has those axes too. Keys and values are ``[segments, kv_heads, keys, head_dim]``.
    The query heads of a group share a KV head, so they are laid end to end as more queries, and no
    key is repeated.
    """
    group_size, query_count = queries.shape[2:4]
    queries = queries.flatten(2, 3)
    visible = visible.expand(-1, -1, group_size, -1, -1).flatten(2, 3)
    if not settings.softcap and settings.sinks is None:
        out = functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=settings.scale
        )
        return torch.unflatten(out, 2, (group_size, query_count))

    scores = (queries @ keys.transpose(2, 3)).float() * settings.scale
    if settings.softcap:
        scores = torch.tanh(scores / settings.softcap) * settings.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if settings.sinks is not None:
        sinks = settings.sinks.float().reshape(-1, group_size).repeat_interleave(query_count, dim=1)
        log_total = torch.logaddexp(log_total, sinks[..., None])
    weights = (scores - log_total).exp().to(values.dtype)
    return torch.unflatten(weights @ values, 2, (group_size, query_count))


def _make_buckets(packed: PackedInput, window: int, device: torch.device) -> list[_Bucket]:
    """Cut the tokens into segments, and group those whose sizes are within a factor of two."""
    positions = packed.positions.astype(np.int64)
    is_new_sequence = np.diff(packed.starts, prepend=-1) != 0
    skips_positions = np.diff(positions, prepend=0) != 1
    first_tokens = np.flatnonzero(is_new_sequence | skips_positions)
    last_tokens = np.append(first_tokens[1:], len(positions)) - 1
    first_keys = np.maximum(positions[first_tokens] + 1 - window, 0)  # the oldest position seen

    query_spans = (last_tokens - first_tokens).tolist()
    key_spans = (positions[last_tokens] - first_keys).tolist()
    segments_by_size = collections.defaultdict(list)
    for segment, (query_span, key_span) in enumerate(zip(query_spans, key_spans, strict=True)):
        size_class = query_span.bit_length(), (key_span // _SMALLEST_BUCKET).bit_length()
        segments_by_size[size_class].append(segment)

    def on_device(indices: Array) -> Tensor:
        return torch.from_numpy(indices).to(device, torch.long)

    buckets = []
    for segments in segments_by_size.values():
        # Columns, with a row for each segment.
        first_token, last_token = first_tokens[segments, None], last_tokens[segments, None]
        first_key, last_key = first_keys[segments, None], positions[last_token]
        # A segment is padded with its own last token and slot, so no NaN can come from another.
        query_offsets = np.arange((last_token - first_token).max() + 1)
        tokens = np.minimum(first_token + query_offsets, last_token)
        key_positions = first_key + np.arange((last_key - first_key).max() + 1)
        slots = packed.slots[packed.starts[first_token] + np.minimum(key_positions, last_key)]

        query_at = on_device(positions[tokens][:, None, None, :, None])
        key_at = on_device(key_positions[:, None, None, None, :])
        visible = (key_at <= query_at) & (key_at > query_at - window)
        buckets.append(_Bucket(on_device(tokens), on_device(slots), visible))
    return buckets
