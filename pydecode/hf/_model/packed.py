"""A model that reads one row of tokens from many sequences, through attention that is ours."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.errors import own_fault
from pydecode.hf import _internals
from pydecode.hf._model.architecture import LOGITS_AT_ONCE, Architecture
from pydecode.hf._model.attention import NO_WINDOW, Attention, Form
from pydecode.hf._model.deferred import deferred_head, joined
from pydecode.hf._model.fused import fused_layer
from pydecode.hf._model.kernels import as_array, as_tensor
from pydecode.hf._model.snapshot import Snapshot
from pydecode.hf._model.twin import twin_of

_NAME = "pydecode"
# Enough for the products to run at full speed. More would only take memory.
_MOST_TOKENS = {"cpu": 512}
_MOST_TOKENS_ELSEWHERE = 2048
_LEAST_GROWTH = 256

# A call of attention: its module's place in transformers' cache, and a count of that place's calls.
LayerKey = tuple[int | None, int]


class Arithmetic(NamedTuple):
    """How much of a twin's work the core does."""

    in_core: bool  # attention, products, activations and norms
    fuses: bool = False  # whole layers, where it can


def cannot_follow(reason: str) -> RuntimeError:
    """Return the error for a change in mid-call, after which the model cannot be packed."""
    return RuntimeError(
        f"the model was changed between two steps of the packed runner: now {reason}. "
        "Make that change first, or pass runner='plain'."
    )


class Reach(NamedTuple):
    """What a twin's layers get in place of a mask."""

    window: int
    function: Callable[..., Any]  # from which transformers would have made the mask


def _reach(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Reach:
    return Reach(local_size or NO_WINDOW, mask_function)


def _attend(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module._pydecode.attend(module, *arguments, **options), None


_library: Any = transformers
_library.AttentionInterface.register(_NAME, _attend)
_library.AttentionMaskInterface.register(_NAME, _reach)


class CachePool:
    """The keys and values of each call of attention that the model makes for a piece.

    It grows as it fills, though not past `budget` slots until it has to.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()

    def clear(self) -> None:
        """Give back its memory."""
        self.layers: dict[LayerKey, list[Tensor]] = {}
        self._arrays: dict[LayerKey, list[Array]] = {}  # the same memory, for fused layers
        self._capacity = 0
        self._is_inherited = False

    def serve(self, *, in_core: bool, caps: bool) -> None:
        """Get ready for a new twin, which goes on from the keys and values of any earlier one."""
        self._in_core, self._caps = in_core, caps
        self._is_inherited = bool(self.layers)
        self._arrays.clear()

    def begin(self, piece: PackedInput) -> None:
        """Get ready for the model to read a piece."""
        self._attention = Attention(piece, in_core=self._in_core)
        self._calls = collections.Counter[int | None]()
        self._rope: tuple[object, list[Array]] = None, []
        self.wanted = torch.from_numpy(piece.wanted)
        if (needed := int(piece.slots.max()) + 1) > self._capacity:
            # On a CPU, what is not written takes no memory.
            is_free = self._in_core and needed <= self._budget
            roomy = needed + max(3 * needed if is_free else needed // 4, _LEAST_GROWTH)
            self._capacity = roomy if needed > self._budget else min(roomy, self._budget)
            self._arrays.clear()
            for pools in self.layers.values():
                for index, old in enumerate(pools):
                    pools[index] = self._empty(old)
                    pools[index][:, : old.shape[1]] = old

    def _empty(self, like: Tensor) -> Tensor:
        return like.new_empty((len(like), self._capacity, like.shape[2]))

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> Tensor:
        """Do what a function of transformers' ``AttentionInterface`` does."""
        vectors = [one[0].to(value.dtype) for one in (query, key, value)]
        form = self.form(query, attention_mask, scaling, options)
        pools = self._pools(self._next_key(module), vectors[1:])
        return self._attention(vectors, pools, form)[None]

    def attend_arrays(self, module: Any, vectors: list[Array], mask: Any) -> Array:
        """Do `attend` for a fused layer, on arrays of ``[heads, tokens, size]``."""
        form = self.form(vectors[0], mask, module.scaling, {})
        key = self._next_key(module)
        if key not in self._arrays:
            pools = self._pools(key, list(map(as_tensor, vectors[1:])))
            self._arrays[key] = list(map(as_array, pools))
        return self._attention.on_arrays(vectors, self._arrays[key], form)

    def rope_arrays(self, angles: tuple[Tensor, Tensor]) -> list[Array]:
        """Return the piece's cosines and sines as arrays, which all fused layers then share."""
        if self._rope[0] is not angles:
            self._rope = angles, [as_array(part.contiguous())[0] for part in angles]
        return self._rope[1]

    def _next_key(self, module: Any) -> LayerKey:
        layer = getattr(module, "layer_idx", None)
        self._calls[layer] += 1
        return layer, self._calls[layer]

    def _pools(self, key: LayerKey, new: list[Tensor]) -> list[Tensor]:
        """Return the pools that take a layer's new keys and values."""
        if self._is_inherited:
            self.layers[key] = self._converted(self.layers.get(key), new)
        elif key not in self.layers:
            self.layers[key] = list(map(self._empty, new))
        return self.layers[key]

    @staticmethod
    def _converted(pools: list[Tensor] | None, new: list[Tensor]) -> list[Tensor]:
        """Return an earlier twin's pools in the dtype and on the device of the new vectors."""
        if pools is None:
            raise cannot_follow("it has a layer that has not read the earlier tokens")
        pairs = list(zip(pools, new, strict=True))
        if any(pool[:, 0].shape != vectors[:, 0].shape for pool, vectors in pairs):
            raise cannot_follow("its attention has other heads than those in the KV cache")
        return [pool.to(vectors) for pool, vectors in pairs]

    def form(self, query: Any, mask: Any, scaling: float | None, options: Any) -> Form:
        """Return what the arguments of a call of attention ask for."""
        return Form(
            query.shape[-1] ** -0.5 if scaling is None else scaling,
            mask.window if isinstance(mask, Reach) else NO_WINDOW,
            (self._caps and options.get("softcap")) or 0.0,
            options.get("s_aux"),
        )

    def keep_wanted(self, head: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        """Let only the places that need logits reach the output layer."""
        return inputs[0][:, self.wanted.to(inputs[0].device)]


class OneLayerPool(CachePool):
    """Holds only the layer in hand, which is enough for a text that is read in one piece."""

    def _next_key(self, module: Any) -> LayerKey:
        self.layers.clear()
        self._arrays.clear()
        return super()._next_key(module)


class PackedModel:
    """A twin of a model, with its pool.

    Once the model has changed, `reconsider` gives the arithmetic of its next twin, or raises.
    """

    def __init__(
        self,
        architecture: Architecture,
        pool: CachePool,
        arithmetic: Arithmetic,
        reconsider: Callable[[], Arithmetic] | None = None,
    ) -> None:
        self._architecture, self.pool, self._reconsider = architecture, pool, reconsider
        self._defers = False
        self._make_twin(arithmetic)

    def _make_twin(self, arithmetic: Arithmetic) -> None:
        model = self._architecture.inner
        self._snapshot = Snapshot(self._architecture.model)
        # The releases whose sdpa accepts a cap leave it out.
        self.pool.serve(in_core=arithmetic.in_core, caps=_internals.attention(model) != "sdpa")
        self.twin = twin_of(model, with_kernels=arithmetic.in_core, attention=_NAME)
        head = self.twin.get_output_embeddings()
        self.is_fused = False
        for module in self.twin.modules():
            vars(module)["_pydecode"] = self.pool
            if arithmetic.fuses and (forward := fused_layer(module)):
                vars(module)["forward"], self.is_fused = forward, True
            if "forward" in vars(module) and module is not head:
                vars(module)["_compiled_call_impl"] = module.forward  # skips the search for hooks
        head.register_forward_pre_hook(self.pool.keep_wanted)
        self._head = deferred_head(head)
        self._device = model.device
        self.most_tokens = _MOST_TOKENS.get(self._device.type, _MOST_TOKENS_ELSEWHERE)
        self.most_wanted = max(LOGITS_AT_ONCE // (self._architecture.vocab_size or 1), 1)

    def defer(self, *, on: bool) -> None:
        """Say whether results may be pending, as only tokens will be drawn from them."""
        self._defers = on

    def drop_sketch(self) -> None:
        """Forget what was made from the weights, as they may have been edited."""
        if self._head:
            self._head.drop_sketch()

    def refresh(self) -> bool:
        """Catch up with the model, and say whether it has changed."""
        if self._snapshot.differs():
            assert self._reconsider is not None
            self._make_twin(self._reconsider())
            return True
        if self._snapshot.take_edits():
            self.drop_sketch()
            return True
        return False

    @torch.inference_mode()
    def read(self, piece: PackedInput, /) -> Any:
        """Write the tokens' slots, and return the wanted logits."""
        self.pool.begin(piece)
        ids = torch.from_numpy(piece.tokens.astype(np.int64)[None]).to(self._device)
        positions = torch.from_numpy(piece.positions.astype(np.int64)[None]).to(self._device)
        inputs = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
        if "cache_position" in self._architecture.parameters:
            inputs["cache_position"] = positions[0]
        if self._head:
            self._head.begin(on=self._defers)
        try:
            output = self.twin(input_ids=ids, **inputs, use_cache=False, return_dict=True)
        except ValueError as error:  # the ids and lengths were checked before they came here
            raise own_fault(error) from error
        logits = self._head.end(output.logits) if self._head else output.logits[0]
        return self.read(piece) if logits is None else logits

    def clear(self) -> None:
        """Forget all slots."""
        self.pool.clear()

    def join(self, logits: list[Any], /) -> Any:
        """Return the rows of several results as one."""
        return joined(logits)
