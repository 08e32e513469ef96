"""The packed runner's KV cache: for each layer, a pool with one slot for each token that is held.

The prefix tree decides which token has which slot. The pool owns the memory, and answers the
twin's calls of attention.
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.attention import NO_WINDOW, AttentionSettings, MaskRule, PackedAttention
from pydecode.hf._model.tensors import as_array, as_tensor

_MIN_GROWTH = 256  # slots

# Names a call of attention within a forward pass: the module's `layer_idx`, and how many calls
# have had that index so far. A model that loops over its layers needs new pools for each round.
LayerId = tuple[int | None, int]


@dataclasses.dataclass
class LayerPools:
    """One layer's keys and values, each ``[kv_heads, slots, head_dim]``."""

    keys: Tensor
    values: Tensor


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
        self._arrays: dict[LayerId, tuple[Array, Array]] = {}  # the same memory, for fused layers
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
        self._arrays.clear()

    def begin(self, packed: PackedInput) -> None:
        """Get ready for a call of the model on these tokens."""
        self._attention = PackedAttention(packed, in_core=self._in_core)
        self._calls_by_layer = collections.Counter[int | None]()
        self._rope_tensors: tuple[Tensor, Tensor] | None = None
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
        self._arrays.clear()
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

    def attend_arrays(
        self, module: Any, queries: Array, keys: Array, values: Array, attention_mask: object
    ) -> Array:
        """Do `attend` for a fused layer, on arrays of ``[heads, tokens, head_dim]``."""
        settings = self.settings(queries.shape[-1], attention_mask, module.scaling, {})
        layer_id = self._next_layer_id(module)
        if layer_id not in self._arrays:
            pools = self._pools_for(layer_id, as_tensor(keys), as_tensor(values))
            self._arrays[layer_id] = as_array(pools.keys), as_array(pools.values)
        key_pool, value_pool = self._arrays[layer_id]
        return self._attention.attend_arrays(queries, keys, values, key_pool, value_pool, settings)

    def settings(
        self, head_dim: int, mask: object, scaling: float | None, options: Mapping[str, Any]
    ) -> AttentionSettings:
        """Return what the arguments of a call of attention ask for."""
        scale = head_dim**-0.5 if scaling is None else scaling
        window = mask.window if isinstance(mask, MaskRule) else NO_WINDOW
        softcap = options.get("softcap") if self._applies_softcap else None
        sinks = options.get("s_aux")
        return AttentionSettings(scale, window, softcap or 0.0, sinks)

    def rope_arrays(self, cos_and_sin: tuple[Tensor, Tensor]) -> tuple[Array, Array]:
        """Return RoPE's cosines and sines as arrays, converted once for all fused layers."""
        if cos_and_sin is not self._rope_tensors:
            cos, sin = self._rope_tensors = cos_and_sin
            self._rope_arrays = as_array(cos.contiguous())[0], as_array(sin.contiguous())[0]
        return self._rope_arrays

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

    def _next_layer_id(self, module: Module) -> LayerId:
        self.layers.clear()
        self._arrays.clear()
        return super()._next_layer_id(module)
