"""Attention on spans as they are, by torch's variable-length flash attention for GPUs."""

import importlib

import numpy as np
from torch import Tensor

from pydecode._engine.runners.packing import PackedInput
from pydecode.hf._model.attention import NO_WINDOW, AttentionSettings, LayerPools
from pydecode.hf._model.to_device import to_device
from pydecode.hf._model.torch_attention.spans import spans_of

_UNLIMITED = -1  # a side of torch's window


class VarlenPlan:
    """The spans of one call of the model, for one window. `like` has their device."""

    def __init__(self, packed: PackedInput, window: int, like: Tensor) -> None:
        self._function = importlib.import_module("torch.nn.attention.varlen").varlen_attn
        spans = spans_of(packed, window)
        query_bounds = np.append(spans.first_queries, len(packed.positions))
        key_bounds = np.append(0, spans.key_counts.cumsum())
        offsets = np.repeat(spans.first_keys - key_bounds[:-1], spans.key_counts)
        slots = packed.slots[np.arange(key_bounds[-1]) + offsets]
        tables = [packed.own_slots, slots, query_bounds, key_bounds]
        self.own_slots, self._slots, *bounds = to_device(tables, like.device)
        self._bounds = [one.int() for one in bounds]
        self._longest = int(spans.query_counts.max()), int(spans.key_counts.max())
        self._window = (_UNLIMITED if window == NO_WINDOW else window - 1), 0

    def attend(self, queries: Tensor, pools: LayerPools, settings: AttentionSettings) -> Tensor:
        """Let each token attend to its past, which the pools hold. There is no cap and no sink."""
        keys = pools.keys.index_select(1, self._slots)
        values = pools.values.index_select(1, self._slots)
        out: Tensor = self._function(
            *(vectors.transpose(0, 1) for vectors in (queries, keys, values)),
            *self._bounds,
            *self._longest,
            scale=settings.scale,
            window_size=self._window,
            enable_gqa=len(queries) != len(keys),
        )
        return out
