"""The packed runner's KV cache: for each layer, a pool with one slot for each token that is held.

The prefix tree decides which token has which slot. The pool owns the memory, and answers the
twin's calls of attention.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.attention import NO_WINDOW, AttentionSettings, MaskRule, PackedAttention
from pydecode.hf._model.tensors import as_array

_MIN_GROWTH = 256  # slots

# Names a call of attention within a forward pass: the module's `layer_idx`, and how many calls
# have had that index so far. A model that loops over its layers needs new pools for each round.
LayerId = tuple[int | None, int]


@dataclasses.dataclass
class LayerPools:
    """One layer's keys and values, each ``[kv_heads, slots, head_dim]``."""

    keys: Tensor
    values: Tensor


class PoolShape(NamedTuple):
    """An attention module of a fused model, and the size of a token's keys and of its values."""

    module: Module
    kv_heads: int
    head_dim: int


def changed_in_mid_call(reason: str) -> RuntimeError:
    """Return the error for a change between two steps, after which the model cannot be packed."""
    return RuntimeError(
        f"the model was changed between two steps of the packed runner: now {reason}. "
        "Make that change first, or pass runner='plain'."
    )


class CachePool:
    """The keys and values of all layers. A layer gets its pools when it first attends.

    They grow as they fill, though not past `budget` slots until they have to. `attach` comes
    before the first call of each twin, and `begin` before every call.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        """Give back its memory."""
        self.layers: dict[LayerId, LayerPools] = {}
        self._arrays: tuple[tuple[Array, Array], ...] = ()  # the same memory, for a fused model
        self._capacity = 0  # slots
        self._is_from_earlier_twin = False

    @property
    def slot_bytes(self) -> int:
        """The memory that one token's keys and values take, in all layers."""
        return sum(
            pools.keys[:, 0].nbytes + pools.values[:, 0].nbytes for pools in self.layers.values()
        )

    def attach(self, *, in_core: bool, applies_softcap: bool) -> None:
        """Get ready for a new twin, which goes on from the keys and values of any earlier one."""
        self._in_core = in_core
        self._applies_softcap = applies_softcap
        self._is_from_earlier_twin = bool(self.layers)
        self._arrays = ()

    def begin(self, packed: PackedInput) -> None:
        """Get ready for a call of the model on these tokens."""
        self._attention = PackedAttention(packed, in_core=self._in_core)
        self._calls_by_layer = collections.Counter[int | None]()
        slots_needed = int(packed.slots.max()) + 1
        if slots_needed > self._capacity:
            self._grow(slots_needed)

    def _grow(self, slots_needed: int) -> None:
        is_within_budget = slots_needed <= self._budget
        # On a CPU, slots that are not written take no memory, so there it grows in fewer steps.
        spare = 3 * slots_needed if self._in_core and is_within_budget else slots_needed // 4
        self._capacity = slots_needed + max(spare, _MIN_GROWTH)
        if is_within_budget:
            self._capacity = min(self._capacity, self._budget)
        self._arrays = ()
        for pools in self.layers.values():  # each old pool is freed before the next one grows
            pools.keys = self._grown(pools.keys)
            pools.values = self._grown(pools.values)

    def _grown(self, pool: Tensor) -> Tensor:
        grown = self._new_pool(pool)
        grown[:, : pool.shape[1]] = pool
        return grown

    def _new_pool(self, like: Tensor) -> Tensor:
        kv_heads, _, head_dim = like.shape
        return like.new_empty((kv_heads, self._capacity, head_dim))

    def attend(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        scaling: float | None = None,
        **options: Any,
    ) -> Tensor:
        """Do what a function of transformers' ``AttentionInterface`` does, for one row."""
        settings = self.settings(query.shape[-1], attention_mask, scaling, options)
        values = value[0]
        queries, keys = query[0].to(values.dtype), key[0].to(values.dtype)
        pools = self._pools_for(self._next_layer_id(module), keys, values)
        out = self._attention.attend(queries, keys, values, pools.keys, pools.values, settings)
        return out[None]

    def arrays(
        self, shapes: Sequence[PoolShape], dtype: torch.dtype
    ) -> tuple[tuple[Array, Array], ...]:
        """Return the keys and values of all layers of a fused model, which attends by itself."""
        if not self._arrays:
            self._arrays = tuple(self._layer_arrays(shape, dtype) for shape in shapes)
        return self._arrays

    def _layer_arrays(self, shape: PoolShape, dtype: torch.dtype) -> tuple[Array, Array]:
        like = torch.empty((shape.kv_heads, 1, shape.head_dim), dtype=dtype, device="cpu")
        pools = self._pools_for(self._next_layer_id(shape.module), like, like)
        return as_array(pools.keys), as_array(pools.values)

    def settings(
        self, head_dim: int, mask: object, scaling: float | None, options: Mapping[str, Any]
    ) -> AttentionSettings:
        """Return what the arguments of a call of attention ask for."""
        scale = head_dim**-0.5 if scaling is None else scaling
        window = mask.window if isinstance(mask, MaskRule) else NO_WINDOW
        softcap = options.get("softcap") if self._applies_softcap else None
        sinks = options.get("s_aux")
        return AttentionSettings(scale, window, softcap or 0.0, sinks)

    def _next_layer_id(self, module: Module) -> LayerId:
        index = getattr(module, "layer_idx", None)
        self._calls_by_layer[index] += 1
        return index, self._calls_by_layer[index]

    def _pools_for(self, layer_id: LayerId, keys: Tensor, values: Tensor) -> LayerPools:
        """Return the pools that take a layer's new keys and values."""
        if self._is_from_earlier_twin:
            self.layers[layer_id] = _converted(self.layers.get(layer_id), keys, values)
        elif layer_id not in self.layers:
            self.layers[layer_id] = LayerPools(self._new_pool(keys), self._new_pool(values))
        return self.layers[layer_id]


def _converted(pools: LayerPools | None, keys: Tensor, values: Tensor) -> LayerPools:
    """Return an earlier twin's pools in the dtype and on the device of the new keys and values."""
    if pools is None:
        raise changed_in_mid_call("it has a layer that has not read the earlier tokens")
    for pool, new in ((pools.keys, keys), (pools.values, values)):
        if pool[:, 0].shape != new[:, 0].shape:
            raise changed_in_mid_call("its attention has other heads than those in the KV cache")
    return LayerPools(pools.keys.to(keys), pools.values.to(values))


class OneLayerPool(CachePool):
    """Holds only the layer that is running, which is enough for a text that is read in one call."""

    def arrays(
        self, shapes: Sequence[PoolShape], dtype: torch.dtype
    ) -> tuple[tuple[Array, Array], ...]:
        """Return one pair of keys and values for all the layers that have the same heads."""
        by_heads = {(shape.kv_heads, shape.head_dim): shape for shape in shapes}
        pairs = {heads: self._layer_arrays(shape, dtype) for heads, shape in by_heads.items()}
        return tuple(pairs[shape.kv_heads, shape.head_dim] for shape in shapes)

    def _next_layer_id(self, module: Module) -> LayerId:
        self.layers.clear()
        return super()._next_layer_id(module)
