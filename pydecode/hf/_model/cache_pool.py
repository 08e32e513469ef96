"""The packed runner's cache: each layer's keys and values, and the recurrent states.

The engine decides which token has which slot. The pool owns the memory, and answers the twin's
calls of attention.
"""

import collections
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.attention import (
    NO_WINDOW,
    AttentionSettings,
    CoreAttention,
    LayerPools,
    MaskRule,
    PackedAttention,
)
from pydecode.hf._model.capacities import next_capacities
from pydecode.hf._model.mid_call import changed_in_mid_call
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.tensors import as_array
from pydecode.hf._model.torch_attention.choice import TorchAttention

# Names a call of attention within a forward pass: the module's `layer_idx`, and how many calls
# have had that index so far. A model that loops over its layers needs new pools for each round.
LayerId = tuple[int | None, int]

# A layer's keys and values as a `_core.Stack` takes them, and then any table of slots of its own.
FusedPools = tuple[Array, ...]

# For a pool that holds whole sequences in ordinary slots, and whose budget counts those.
_SLOTS_ALONE = CacheLayout(PoolSizes(slots=1))


class PoolShape(NamedTuple):
    """An attention module of a fused model, with the sizes of its heads and of its window."""

    module: Module
    kv_heads: int
    head_dim: int
    window: int = NO_WINDOW


class _Written(NamedTuple):
    """The keys and values that a layer has written in this call. Later layers may share them."""

    key: weakref.ref[Tensor]
    value: weakref.ref[Tensor]
    window: int
    pools: LayerPools


class CachePool:
    """The keys, values and states of all layers. A layer gets its pools when it first attends.

    They grow as they fill, though not past the memory of `budget` tokens until they have to.
    `attach` comes before the first call of each twin, and `begin` before every call.
    """

    def __init__(self, budget: int, layout: CacheLayout = _SLOTS_ALONE) -> None:
        self._budget = budget
        self.layout = layout
        self.states = StatePool()
        self.clear()

    def clear(self) -> None:
        """Give back its memory."""
        self.layers: dict[LayerId, LayerPools] = {}
        self.states.clear()
        # The same memory for a fused model, and whether each layer has window slots.
        self._arrays: tuple[tuple[Array, Array], ...] = ()
        self._are_windowed: list[bool] = []
        self._written: list[_Written] = []
        self._capacities = PoolSizes()
        self._is_from_earlier_twin = False

    def attach(self, *, in_core: bool, applies_softcap: bool, saves_launches: bool = False) -> None:
        """Get ready for a new twin, which goes on from what any earlier one has left."""
        self._in_core = in_core
        self._saves_launches = saves_launches
        self._applies_softcap = applies_softcap
        self._is_from_earlier_twin = bool(self.layers)
        self._arrays = ()
        self.states.attach(in_core=in_core)

    def begin(self, packed: PackedInput) -> None:
        """Get ready for a call of the model on these tokens."""
        self._attend_with(packed)
        self._has_all_tokens = True
        self._calls_by_layer = collections.Counter[int | None]()
        self._written = []
        reached = PoolSizes(
            int(packed.slots.max()) + 1,
            0 if packed.window_slots is None else int(packed.window_slots.max()) + 1,
            0 if packed.segments is None else int(packed.segments.targets.max()) + 1,
        )
        needed = PoolSizes(*map(max, reached, packed.in_use or self._capacities))
        if any(need > capacity for need, capacity in zip(needed, self._capacities, strict=True)):
            self._grow(needed)
        if packed.segments is not None:
            self.states.begin(packed.segments)

    def keep_only(self, places: Array) -> None:
        """Take note that only these tokens go on, through layers that share earlier ones' keys."""
        packed = self._packed
        self._attend_with(
            packed._replace(positions=packed.positions[places], starts=packed.starts[places])
        )
        self._has_all_tokens = False

    def _attend_with(self, packed: PackedInput) -> None:
        self._packed = packed
        self._attention = self._window_attention = self._attention_for(packed)
        if packed.window_slots is not None:
            self._window_attention = self._attention_for(packed._replace(slots=packed.window_slots))

    def _attention_for(self, packed: PackedInput) -> PackedAttention:
        if self._in_core:
            return CoreAttention(packed)
        return TorchAttention(packed, saves_launches=self._saves_launches)

    def _grow(self, needed: PoolSizes) -> None:
        """Resize the pools, one tensor at a time. To let one grow, others may have to shrink."""
        self._capacities = next_capacities(
            self._capacities, needed, self.layout, self._budget, spare_is_free=self._in_core
        )
        self._arrays = ()
        self.states.resize(min(self._capacities.states, self.states.capacity))
        for pools in self.layers.values():
            pools.keys = self._resized(pools.keys, pools.is_windowed)
            pools.values = self._resized(pools.values, pools.is_windowed)
        self.states.resize(self._capacities.states)

    def _capacity(self, is_windowed: bool) -> int:
        return self._capacities.window_slots if is_windowed else self._capacities.slots

    def _resized(self, pool: Tensor, is_windowed: bool) -> Tensor:
        capacity = self._capacity(is_windowed)
        if capacity == pool.shape[1]:
            return pool
        resized = self._new_pool(pool, capacity)
        resized[:, : pool.shape[1]] = pool[:, :capacity]
        return resized

    def _new_pool(self, like: Tensor, capacity: int) -> Tensor:
        kv_heads, _, head_dim = like.shape
        return like.new_empty((kv_heads, capacity, head_dim))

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
        new = None
        pools = self._shared_pools(key, value, settings.window)
        if pools is None:
            if not self._has_all_tokens:
                raise RuntimeError("a layer has keys of its own after those that share theirs")
            new = key[0].to(value.dtype), value[0]
            pools = self._pools_for(self._next_layer_id(module), *new, settings.window)
            self._written.append(
                _Written(weakref.ref(key), weakref.ref(value), settings.window, pools)
            )
        attention = self._window_attention if pools.is_windowed else self._attention
        return attention.attend(query[0].to(value.dtype), new, pools, settings)[None]

    def _shared_pools(self, key: Tensor, value: Tensor, window: int) -> LayerPools | None:
        """Return the pools of an earlier layer that had these very tensors, as in Gemma 4."""
        self._written = [one for one in self._written if one.key() is not None]
        for one in self._written:
            if one.key() is key and one.value() is value and one.window == window:
                return one.pools
        return None

    def arrays(self, shapes: Sequence[PoolShape], dtype: torch.dtype) -> tuple[FusedPools, ...]:
        """Return the pools of all layers of a fused model, which attends by itself."""
        if not self._arrays:
            layers = [self._fused_pools(shape, dtype) for shape in shapes]
            self._arrays = tuple(map(_as_arrays, layers))
            self._are_windowed = [pools.is_windowed for pools in layers]
        window_slots = self._packed.window_slots
        if window_slots is None:
            return self._arrays
        pairs = zip(self._arrays, self._are_windowed, strict=True)
        return tuple((*pair, window_slots) if is_windowed else pair for pair, is_windowed in pairs)

    def _fused_pools(self, shape: PoolShape, dtype: torch.dtype) -> LayerPools:
        like = torch.empty((shape.kv_heads, 1, shape.head_dim), dtype=dtype, device="cpu")
        return self._pools_for(self._next_layer_id(shape.module), like, like, shape.window)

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

    def _pools_for(
        self, layer_id: LayerId, keys: Tensor, values: Tensor, window: int
    ) -> LayerPools:
        """Return the pools that take a layer's new keys and values."""
        fits_window_slots = window <= self.layout.window
        if self._is_from_earlier_twin:
            pools = self.layers[layer_id] = _converted(self.layers.get(layer_id), keys, values)
            if pools.is_windowed and not fits_window_slots:
                raise changed_in_mid_call("its sliding window takes in keys that have been freed")
        elif layer_id not in self.layers:
            capacity = self._capacity(fits_window_slots)
            self.layers[layer_id] = LayerPools(
                self._new_pool(keys, capacity), self._new_pool(values, capacity), fits_window_slots
            )
        return self.layers[layer_id]


def _as_arrays(pools: LayerPools) -> tuple[Array, Array]:
    return as_array(pools.keys), as_array(pools.values)


def _converted(pools: LayerPools | None, keys: Tensor, values: Tensor) -> LayerPools:
    """Return an earlier twin's pools in the dtype and on the device of the new keys and values."""
    if pools is None:
        raise changed_in_mid_call("it has a layer that has not read the earlier tokens")
    for pool, new in ((pools.keys, keys), (pools.values, values)):
        if pool[:, 0].shape != new[:, 0].shape:
            raise changed_in_mid_call("its attention has other heads than those in the KV cache")
    return LayerPools(pools.keys.to(keys), pools.values.to(values), pools.is_windowed)


class OneLayerPool(CachePool):
    """Holds only the layer that is running, which is enough for a text that is read in one call."""

    def arrays(self, shapes: Sequence[PoolShape], dtype: torch.dtype) -> tuple[FusedPools, ...]:
        """Return one pair of keys and values for all the layers that have the same heads."""
        by_heads = {(shape.kv_heads, shape.head_dim): shape for shape in shapes}
        pairs = {
            heads: _as_arrays(self._fused_pools(shape, dtype)) for heads, shape in by_heads.items()
        }
        return tuple(pairs[shape.kv_heads, shape.head_dim] for shape in shapes)

    def _next_layer_id(self, module: Module) -> LayerId:
        self.layers.clear()
        return super()._next_layer_id(module)
