"""Common decoder layers, run on arrays from end to end.

On few rows, torch's small operations take much of a step. A fused layer has none. It gives the bits
that the layer's own code gives around the core's kernels, which the probe checks.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.cache_pool import CachePool
from pydecode.hf._model.kernels import ActivationKernel, LinearKernel, RMSNormKernel
from pydecode.hf._model.obstacles import is_stock_code
from pydecode.hf._model.tensors import as_array, as_tensor

# A kernel's `on_array`, which takes its input and a number of threads.
_ArrayKernel = Callable[[Array, int], Array]
# What `_core.combine(values, other, operation, threads)` does to `values`, in place.
_ADD, _MULTIPLY = False, True


class _TorchLayerNorm:
    """torch's layer norm, which is one operation already, in the form of a kernel."""

    def __init__(self, module: Module) -> None:
        self._forward = module.forward

    def on_array(self, x: Array, threads: int) -> Array:
        return as_array(self._forward(as_tensor(x)))


_Kernel = LinearKernel | ActivationKernel | RMSNormKernel | _TorchLayerNorm


class FusedLayer:
    """The `forward` of a decoder layer in a packed twin. Its batch is one row of tokens."""

    # The name of the layer's attention module.
    ATTENTION: ClassVar[str]
    # The path of each module whose work it does, and the kernel that this module must have.
    KERNELS: ClassVar[dict[str, type[_Kernel]]]
    # The functions in the model's file whose work it does.
    FUNCTIONS: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, layer: Module, kernels: Mapping[str, _ArrayKernel], dtype: torch.dtype
    ) -> None:
        # A shallow copy, as a reference cycle would keep the KV cache until the next collection.
        self._unfused_layer = object.__new__(type(layer))
        vars(self._unfused_layer).update(vars(layer))
        self._attention = getattr(layer, self.ATTENTION)
        self._dtype = dtype
        self._take_kernels(kernels)

    def _take_kernels(self, kernels: Mapping[str, _ArrayKernel]) -> None:
        """Keep the kernels that `KERNELS` names."""
        raise NotImplementedError

    def _unfused_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the layer's own code, for a call that the fused form does not cover."""
        return type(self._unfused_layer).forward(self._unfused_layer, *args, **kwargs)

    def _attend(self, queries: Array, keys: Array, values: Array, mask: object) -> Array:
        """Attend with arrays of ``[tokens, heads, head_dim]``, and return a row for each token."""
        pool: CachePool = self._attention._pydecode
        attended = pool.attend_arrays(
            self._attention,
            queries.swapaxes(0, 1),
            keys.swapaxes(0, 1),
            values.swapaxes(0, 1),
            mask,
        )
        return attended.reshape(len(attended), -1)


class _FusedLlamaLayer(FusedLayer):
    """RMS norms, RoPE and a gated MLP."""

    ATTENTION = "self_attn"
    KERNELS: ClassVar[dict[str, type[_Kernel]]] = {
        "input_layernorm": RMSNormKernel,
        "self_attn.q_proj": LinearKernel,
        "self_attn.k_proj": LinearKernel,
        "self_attn.v_proj": LinearKernel,
        "self_attn.o_proj": LinearKernel,
        "post_attention_layernorm": RMSNormKernel,
        "mlp.gate_proj": LinearKernel,
        "mlp.up_proj": LinearKernel,
        "mlp.act_fn": ActivationKernel,
        "mlp.down_proj": LinearKernel,
    }
    FUNCTIONS = ("apply_rotary_pos_emb", "rotate_half")

    def _take_kernels(self, kernels: Mapping[str, _ArrayKernel]) -> None:
        self._attention_norm = kernels["input_layernorm"]
        self._q_proj = kernels["self_attn.q_proj"]
        self._k_proj = kernels["self_attn.k_proj"]
        self._v_proj = kernels["self_attn.v_proj"]
        self._q_norm = kernels.get("self_attn.q_norm")
        self._k_norm = kernels.get("self_attn.k_norm")
        self._o_proj = kernels["self_attn.o_proj"]
        self._mlp_norm = kernels["post_attention_layernorm"]
        self._gate_proj = kernels["mlp.gate_proj"]
        self._up_proj = kernels["mlp.up_proj"]
        self._activation = kernels["mlp.act_fn"]
        self._down_proj = kernels["mlp.down_proj"]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rope: Any = kwargs.get("position_embeddings")  # the cosines and the sines
        if args or rope is None or len(rope) != 2:
            return self._unfused_forward(hidden_states, *args, **kwargs)
        if not (hidden_states.dtype is rope[0].dtype is rope[1].dtype is self._dtype):
            return self._unfused_forward(hidden_states, *args, **kwargs)
        threads = torch.get_num_threads()
        residual = as_array(hidden_states.contiguous())[0]
        cos, sin = self._attention._pydecode.rope_arrays(rope)

        normed = self._attention_norm(residual, threads)
        by_head = len(residual), -1, self._attention.head_dim
        queries = self._q_proj(normed, threads).reshape(by_head)
        keys = self._k_proj(normed, threads).reshape(by_head)
        values = self._v_proj(normed, threads).reshape(by_head)
        if self._q_norm is not None and self._k_norm is not None:
            queries, keys = self._q_norm(queries, threads), self._k_norm(keys, threads)
        _core.rotate(queries, cos, sin, threads)
        _core.rotate(keys, cos, sin, threads)
        attended = self._attend(queries, keys, values, kwargs.get("attention_mask"))
        hidden = self._o_proj(attended, threads)
        _core.combine(hidden, residual, _ADD, threads)

        normed = self._mlp_norm(hidden, threads)
        gated = self._activation(self._gate_proj(normed, threads), threads)
        _core.combine(gated, self._up_proj(normed, threads), _MULTIPLY, threads)
        _core.combine(hidden, self._down_proj(gated, threads), _ADD, threads)
        return as_tensor(hidden[None])


class _FusedQwen3Layer(_FusedLlamaLayer):
    """Llama's layer, with an RMS norm on each head's query and key."""

    KERNELS: ClassVar[dict[str, type[_Kernel]]] = {
        **_FusedLlamaLayer.KERNELS,
        "self_attn.q_norm": RMSNormKernel,
        "self_attn.k_norm": RMSNormKernel,
    }


class _FusedGPT2Layer(FusedLayer):
    """Layer norms, one projection for queries, keys and values, and a plain MLP."""

    ATTENTION = "attn"
    KERNELS: ClassVar[dict[str, type[_Kernel]]] = {
        "ln_1": _TorchLayerNorm,
        "attn.c_attn": LinearKernel,
        "attn.c_proj": LinearKernel,
        "ln_2": _TorchLayerNorm,
        "mlp.c_fc": LinearKernel,
        "mlp.act": ActivationKernel,
        "mlp.c_proj": LinearKernel,
    }

    def _take_kernels(self, kernels: Mapping[str, _ArrayKernel]) -> None:
        self._attention_norm = kernels["ln_1"]
        self._qkv_proj = kernels["attn.c_attn"]
        self._o_proj = kernels["attn.c_proj"]
        self._mlp_norm = kernels["ln_2"]
        self._up_proj = kernels["mlp.c_fc"]
        self._activation = kernels["mlp.act"]
        self._down_proj = kernels["mlp.c_proj"]

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3:  # an older release of transformers
            return self._unfused_forward(hidden_states, *args, **kwargs)
        _cache, mask, encoder_states = args
        if encoder_states is not None or hidden_states.dtype is not self._dtype:
            return self._unfused_forward(hidden_states, *args, **kwargs)
        threads = torch.get_num_threads()
        residual = as_array(hidden_states.contiguous())[0]

        qkv = self._qkv_proj(self._attention_norm(residual, threads), threads)
        qkv = qkv.reshape(len(residual), 3, -1, self._attention.head_dim)
        attended = self._attend(qkv[:, 0], qkv[:, 1], qkv[:, 2], mask)
        hidden = self._o_proj(attended, threads)
        _core.combine(hidden, residual, _ADD, threads)

        normed = self._mlp_norm(hidden, threads)
        activated = self._activation(self._up_proj(normed, threads), threads)
        _core.combine(hidden, self._down_proj(activated, threads), _ADD, threads)
        return as_tensor(hidden[None])


class _Family(NamedTuple):
    """A family of models whose decoder layer has a fused form."""

    name: str  # as the names of its classes begin
    fused_class: type[FusedLayer]


# By the name of a layer's class. Mistral's and Qwen 2's differ from Llama's in biases and windows.
_FAMILIES = {
    "LlamaDecoderLayer": _Family("Llama", _FusedLlamaLayer),
    "MistralDecoderLayer": _Family("Mistral", _FusedLlamaLayer),
    "Qwen2DecoderLayer": _Family("Qwen2", _FusedLlamaLayer),
    "Qwen3DecoderLayer": _Family("Qwen3", _FusedQwen3Layer),
    "GPT2Block": _Family("GPT2", _FusedGPT2Layer),
}


def fused_layer(layer: Module) -> FusedLayer | None:
    """Return a `forward` for a twin's module, if it is a known decoder layer with known parts."""
    family = _FAMILIES.get(type(layer).__name__)
    if family is None:
        return None
    modules = dict(layer.named_modules())
    if not _has_stock_code(layer, modules, family):
        return None

    kernels = {}
    for path, kernel_class in family.fused_class.KERNELS.items():
        kernel = _kernel_of(modules[path]) if path in modules else None
        if not isinstance(kernel, kernel_class):
            return None
        kernels[path] = kernel.on_array

    dtypes = set()
    for module in modules.values():
        for weight in module._parameters.values():
            if weight is not None:
                dtypes.add(weight.dtype)
    if len(dtypes) != 1:
        return None
    return family.fused_class(layer, kernels, dtypes.pop())


def _has_stock_code(layer: Module, modules: Mapping[str, Module], family: _Family) -> bool:
    """Say whether a layer, its attention, its MLP and their functions are transformers' own."""
    folder = family.name.lower()
    if type(layer).__module__ != f"transformers.models.{folder}.modeling_{folder}":
        return False
    model_file = sys.modules[type(layer).__module__]
    for path, suffix in ((family.fused_class.ATTENTION, "Attention"), ("mlp", "MLP")):
        if type(modules.get(path)) is not getattr(model_file, family.name + suffix, None):
            return False
    for name in family.fused_class.FUNCTIONS:
        function = getattr(model_file, name, None)
        # A function that transformers has decorated may be a module, whose `forward` has the code.
        if not is_stock_code(getattr(type(function), "forward", function)):
            return False
    return True


def _kernel_of(module: Module) -> object:
    """Return the kernel that a twin's module has as its `forward`, or else None."""
    if type(module) is torch.nn.LayerNorm:
        return _TorchLayerNorm(module)
    return vars(module).get("forward")
