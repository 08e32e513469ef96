"""Attention for packed tokens, over the KV cache pool, and the core's form of it.

Queries, keys and values are ``[heads, tokens, head_dim]``, and a layer's pools of keys and values
are ``[kv_heads, slots, head_dim]``. A result is ``[tokens, heads, head_dim]``.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.tensors import as_array, as_tensor

NO_WINDOW = 2**31


class AttentionSettings(NamedTuple):
    """What tells one layer's attention from another's."""

    scale: float
    window: int = NO_WINDOW  # how many positions a token sees, its own included
    softcap: float = 0.0  # a score becomes softcap * tanh(score / softcap), unless this is 0
    sinks: Tensor | None = None  # for each head, one more score that has no value

    @property
    def needs_scores(self) -> bool:
        """Whether it acts on the scores in a way that torch's own attention cannot."""
        return bool(self.softcap) or self.sinks is not None


class MaskRule(NamedTuple):
    """What a twin's layers get in place of an attention mask."""

    window: int
    # From which transformers would have made the mask: (row, head, query, key) -> is it visible.
    function: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass
class LayerPools:
    """One layer's keys and values. If it `is_windowed`, they lie in window slots."""

    keys: Tensor
    values: Tensor
    is_windowed: bool = False


class PackedAttention(Protocol):
    """The attention of one call of the model, for all layers that have the same kind of slots."""

    def attend(
        self,
        queries: Tensor,
        new: tuple[Tensor, Tensor] | None,
        pools: LayerPools,
        settings: AttentionSettings,
    ) -> Tensor:
        """Write any `new` keys and values to their slots, and let each token attend to its past."""


class CoreAttention:
    """The `PackedAttention` of the core."""

    def __init__(self, packed: PackedInput) -> None:
        self._packed = packed

    def attend(
        self,
        queries: Tensor,
        new: tuple[Tensor, Tensor] | None,
        pools: LayerPools,
        settings: AttentionSettings,
    ) -> Tensor:
        """Write any `new` keys and values to their slots, and let each token attend to its past."""
        query_array = _readable(queries)
        head_count, token_count, _ = queries.shape
        out = np.empty((token_count, head_count, pools.values.shape[2]), query_array.dtype)
        sinks = None
        if settings.sinks is not None:
            # A copy, since an array on the weight itself would pin its storage's size.
            sinks = settings.sinks.detach().to(torch.float32, copy=True).numpy()
        _core.attend(
            query_array,
            None if new is None else tuple(map(_readable, new)),
            as_array(pools.keys),
            as_array(pools.values),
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


def _readable(vectors: Tensor) -> Array:
    """Return vectors as the core takes them: with any strides, except along head_dim."""
    return as_array(vectors if vectors.stride(2) == 1 else vectors.contiguous())
