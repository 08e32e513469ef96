"""Common decoder layers on arrays. On few rows, torch's small operations take much of a step.

Each gives the bits of the layer's own code around the core's kernels, which the probe checks.
"""

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.kernels import Activation, Norm, Product, as_array, as_tensor
from pydecode.hf._model.obstacles import is_stock_code


class _LayerNorm:
    """torch's own, which is one operation already."""

    def __init__(self, layer: Any) -> None:
        self._forward = layer.forward

    def on_array(self, x: Array, threads: int) -> Array:
        return as_array(self._forward(as_tensor(x)))


class _Fused:
    """The `forward` of a layer of a packed twin."""

    ATTENTION: ClassVar[str]
    FUNCTIONS: ClassVar[tuple[str, ...]] = ()  # those in the model's file whose work it does
    PARTS: ClassVar[dict[str, type]]

    def __init__(self, layer: Any, parts: list[Any], dtype: torch.dtype) -> None:
        # A copy, as a cycle would keep the cache until the next collection.
        self._layer = object.__new__(type(layer))
        vars(self._layer).update(vars(layer))
        self._attention = getattr(layer, self.ATTENTION)
        self._dtype = dtype
        self._parts = [part.on_array for part in parts]

    def _own(self, *arguments: Any, **options: Any) -> Any:
        return type(self._layer).forward(self._layer, *arguments, **options)

    def _attend(self, vectors: list[Array], mask: Any) -> Array:
        """Take queries, keys and values of ``[tokens, heads, size]``, and give a row a token."""
        pool = self._attention._pydecode
        mixed = pool.attend_arrays(self._attention, [one.swapaxes(0, 1) for one in vectors], mask)
        return mixed.reshape(len(mixed), -1)  # type: ignore[no-any-return]


class _Llama(_Fused):
    ATTENTION, FUNCTIONS = "self_attn", ("apply_rotary_pos_emb", "rotate_half")
    PARTS: ClassVar[dict[str, type]] = {
        "input_layernorm": Norm,
        "post_attention_layernorm": Norm,
        **{f"self_attn.{name}_proj": Product for name in "qkvo"},
        **{f"mlp.{name}_proj": Product for name in ("gate", "up", "down")},
        "mlp.act_fn": Activation,
    }

    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
        angles = options.get("position_embeddings") or ()
        if others or [one.dtype for one in (hidden_states, *angles)] != [self._dtype] * 3:
            return self._own(hidden_states, *others, **options)
        norm, later_norm, *projections, output, gate, up, down, activation = self._parts[:10]
        threads = torch.get_num_threads()
        given = as_array(hidden_states.contiguous())[0]
        cos, sin = self._attention._pydecode.rope_arrays(angles)

        normed, shape = norm(given, threads), (len(given), -1, self._attention.head_dim)
        vectors = [project(normed, threads).reshape(shape) for project in projections]
        for place, head_norm in enumerate(self._parts[10:]):
            vectors[place] = head_norm(vectors[place], threads)
        for vector in vectors[:2]:
            _core.rotate(vector, cos, sin, threads)
        state = output(self._attend(vectors, options.get("attention_mask")), threads)
        _core.combine(state, given, False, threads)

        normed = later_norm(state, threads)
        inner = activation(gate(normed, threads), threads)
        _core.combine(inner, up(normed, threads), True, threads)
        _core.combine(state, down(inner, threads), False, threads)
        return as_tensor(state[None])


class _Qwen3(_Llama):
    PARTS = _Llama.PARTS | {"self_attn.q_norm": Norm, "self_attn.k_norm": Norm}


class _GPT2(_Fused):
    ATTENTION = "attn"
    PARTS: ClassVar[dict[str, type]] = {
        **dict.fromkeys(["ln_1", "ln_2"], _LayerNorm),
        **dict.fromkeys(["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"], Product),
        "mlp.act": Activation,
    }

    def __call__(self, hidden_states: Tensor, *others: Any, **options: Any) -> Any:
        # The others are a cache, a mask and an encoder's states.
        if len(others) != 3 or others[2] is not None or hidden_states.dtype is not self._dtype:
            return self._own(hidden_states, *others, **options)
        norm, later_norm, project, output, up, down, activation = self._parts
        given, threads = as_array(hidden_states.contiguous())[0], torch.get_num_threads()

        shape = len(given), 3, -1, self._attention.head_dim
        vectors = project(norm(given, threads), threads).reshape(shape).swapaxes(0, 1)
        state = output(self._attend(list(vectors), others[1]), threads)
        _core.combine(state, given, False, threads)

        inner = activation(up(later_norm(state, threads), threads), threads)
        _core.combine(state, down(inner, threads), False, threads)
        return as_tensor(state[None])


# By the name of a layer's class. Mistral's and Qwen 2's differ from Llama's in biases and windows.
_KINDS: dict[str, type[_Fused]] = {
    **{f"{family}DecoderLayer": _Llama for family in ("Llama", "Mistral", "Qwen2")},
    "Qwen3DecoderLayer": _Qwen3,
    "GPT2Block": _GPT2,
}


def _part(module: Any) -> Any:
    return _LayerNorm(module) if type(module) is torch.nn.LayerNorm else vars(module).get("forward")


def fused_layer(layer: Any) -> _Fused | None:
    """Return a `forward` for a twin's layer, if it and each of its parts is of a known kind."""
    name = type(layer).__name__
    if name not in _KINDS:
        return None
    family = name.removesuffix("DecoderLayer").removesuffix("Block")
    home = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    if type(layer).__module__ != home:
        return None
    kind, code, modules = _KINDS[name], sys.modules[home], dict(layer.named_modules())
    parts = [_part(modules.get(name, layer)) for name in kind.PARTS]
    functions = (getattr(code, name, None) for name in kind.FUNCTIONS)
    weights = (weight for module in modules.values() for weight in module._parameters.values())
    dtypes = {weight.dtype for weight in weights if weight is not None}
    fits = (
        type(modules.get(kind.ATTENTION)) is getattr(code, f"{family}Attention", None)
        and type(modules.get("mlp")) is getattr(code, f"{family}MLP", None)
        and list(map(type, parts)) == list(kind.PARTS.values())
        and all(is_stock_code(getattr(type(one), "forward", one)) for one in functions)
        and len(dtypes) == 1
    )
    return kind(layer, parts, dtypes.pop()) if fits else None
