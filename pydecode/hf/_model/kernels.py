"""The core's products, activations and norms, as the `forward` of a twin's layers."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.errors import own_fault

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The CPU features with which torch multiplies a dtype in matrix units.
_MATRIX_UNITS = {torch.bfloat16: ("amx_bf16", "sve_bf16"), torch.float16: ("amx_fp16",)}
# The factors of x and of its cube in x * sigmoid(...), by the name of the activation's class.
_TANH_GELU = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
_GATES = {
    **dict.fromkeys(["SiLU", "SiLUActivation"], (1.0, 0.0)),
    **dict.fromkeys(["NewGELUActivation", "GELUTanh", "FastGELUActivation"], _TANH_GELU),
    "QuickGELUActivation": (1.702, 0.0),
}
# What the layers call whose work the kernels do.
_FUNCTIONS: tuple[tuple[Any, str], ...] = (
    *((torch.nn.functional, name) for name in ("linear", "silu", "gelu")),
    *((torch, name) for name in ("addmm", "tanh", "sigmoid", "pow", "rsqrt", "cat")),
    *((Tensor, name) for name in ("pow", "mean")),
)
_HAS_THREADS = _core.share_threads()


def obstacle(model: Any) -> str | None:
    """Say why torch should do a model's arithmetic, if it should."""
    if model.device.type != "cpu" or model.dtype not in _DTYPES:
        return f"it is in {model.dtype} on {model.device}"
    if reason := interception():
        return reason
    if _core.current_isa() == "portable" or not (_HAS_THREADS or torch.get_num_threads() == 1):
        return "pydecode has no vector kernels or no threads here"
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    if any(features.get(name) for name in _MATRIX_UNITS.get(model.dtype, ())):
        return f"this CPU has matrix units for {model.dtype}"
    return None


def interception() -> str | None:
    """Say what would act on torch's operations just now, and not on the kernels."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if replaced_functions() or torch.overrides.has_torch_function((torch.empty(0),)):
        return "other code intercepts torch's functions"
    return None


def replaced_functions() -> list[tuple[str, Any]]:
    """Return the name and the replacement of each function that the kernels would not call."""
    return [
        (f"{owner.__name__}.{name}", getattr(owner, name))
        for owner, name in _FUNCTIONS
        if not is_torch_function(getattr(owner, name), name)
    ]


def is_torch_function(function: Any, name: str) -> bool:
    """Say whether this is torch's own function of that name."""
    if isinstance(function, types.FunctionType):
        is_torchs = function.__globals__ is vars(torch.nn.functional)
    else:
        is_torchs = isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType))
    return is_torchs and function.__name__ == name


def as_array(tensor: Tensor) -> Array:
    """Return a tensor's memory as the core takes it."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def as_tensor(array: Array) -> Tensor:
    """Wrap a result. Making it as an array is quicker than as a tensor."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype.kind == "u" else tensor


def borrowed(weight: Tensor) -> Array:
    """Return a weight's memory, which is valid until it moves. A `Snapshot` notices that."""
    # Tensor.numpy would forbid for good that the storage is resized, as sharded training does.
    weight = weight.detach()
    return np.from_dlpack(weight.view(torch.uint16) if weight.dtype is torch.bfloat16 else weight)


def is_dense(tensor: Any) -> bool:
    """Say whether this is an ordinary tensor, whose values are those in its storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )


def _can_borrow(weight: Any, axes: int) -> bool:
    """Say whether the kernels can read a weight where it lies."""
    return bool(
        is_dense(weight)
        and weight.is_cpu
        and weight.dtype in _DTYPES
        and weight.ndim == axes
        and weight.is_contiguous()
        and weight.numel() > 0
        and _is_allocated(weight)
    )


def _is_allocated(weight: Tensor) -> bool:
    """Sharded training frees a storage, and leaves its tensor's shape as it was."""
    end = weight.storage_offset() * weight.element_size() + weight.nbytes
    return bool(end <= weight.untyped_storage().nbytes())


def forward_for(layer: Any) -> "Product | Activation | Norm | None":
    """Return what does a layer's work in the core, if anything does."""
    kind: Any = type(layer)
    if kind in (torch.nn.Linear, Conv1D):
        return Product(layer) if _is_plain_product(layer) else None
    if kind.__name__ in _GATES:
        return Activation(layer) if _is_plain_activation(layer) else None
    if kind.__name__.endswith("RMSNorm") and _is_llamas_norm(kind):
        is_parametrized = hasattr(kind, "weight")  # its class then computes it at each access
        return Norm(layer) if not is_parametrized and _can_borrow(layer.weight, 1) else None
    return None


def _is_plain_activation(layer: Any) -> bool:
    """Say whether an activation is as it was built. GELUTanh keeps the function that it calls."""
    act = vars(layer).get("act")
    if isinstance(act, functools.partial):
        return is_torch_function(act.func, "gelu") and act.keywords == {"approximate": "tanh"}
    is_own = act is None or getattr(act, "__self__", None) is layer
    return is_own and not getattr(layer, "inplace", False)


def _is_plain_product(layer: Any) -> bool:
    """Say whether a layer's weight can be borrowed, and any bias with no cast and no broadcast."""
    weight, bias = layer.weight, layer.bias
    if not _can_borrow(weight, 2):
        return False
    if bias is None:
        return True
    outputs = weight.shape[1 if type(layer) is Conv1D else 0]
    return _can_borrow(bias, 1) and bias.dtype == weight.dtype and len(bias) == outputs


def _on_tensor(kernel: Callable[[Array, int], Array], x: Tensor) -> Tensor:
    try:
        return as_tensor(kernel(as_array(x.contiguous()), torch.get_num_threads()))
    except ValueError as error:
        raise own_fault(error) from error


@functools.cache
def _is_llamas_norm(kind: Any) -> bool:
    """Most models have a copy of this class, and some a variant. Their code tells which."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    own, llamas = (inspect.unwrap(one.forward).__code__ for one in (kind, LlamaRMSNorm))
    parts = ("co_code", "co_names", "co_consts")
    return all(getattr(own, part) == getattr(llamas, part) for part in parts)


class Product:
    """A linear layer, on its own weights. It runs on as many threads as torch does."""

    def __init__(self, layer: Any) -> None:
        weight, bias, transposed = layer.weight, layer.bias, type(layer) is Conv1D
        self._layer, self._dtype, self._outputs = layer, weight.dtype, weight.shape[transposed]
        self.weights = borrowed(weight), None if bias is None else borrowed(bias), transposed

    def __call__(self, input: Tensor) -> Any:
        if input.dtype is not self._dtype or not input.numel():
            return self._layer.forward(input)
        return _on_tensor(self.on_array, input)

    def on_array(self, x: Array, threads: int) -> Array:
        """Do the work on a contiguous array of the layer's dtype."""
        out = np.empty((*x.shape[:-1], self._outputs), x.dtype)
        _core.product(x, *self.weights, out, threads)
        return out


class Activation:
    """torch rounds the end of a thread's share differently, which ties a row to its batch."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._factors = layer, _GATES[type(layer).__name__]

    def __call__(self, input: Tensor) -> Any:
        if input.dtype not in _DTYPES or not (input.numel() and input.is_cpu):
            return self._layer.forward(input)
        return _on_tensor(self.on_array, input)

    def on_array(self, x: Array, threads: int) -> Array:
        """Do the work on a contiguous array."""
        _core.activate(x, *self._factors, out := np.empty_like(x), threads)
        return out


class Norm:
    """Llama's RMS norm, in one call where torch makes eight."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._dtype = layer, layer.weight.dtype
        self._weights = borrowed(layer.weight), layer.variance_epsilon

    def __call__(self, hidden_states: Tensor) -> Any:
        fits = hidden_states.shape[-1:] == self._weights[0].shape
        if hidden_states.dtype is not self._dtype or not (fits and hidden_states.numel()):
            return self._layer.forward(hidden_states)
        return _on_tensor(self.on_array, hidden_states)

    def on_array(self, x: Array, threads: int) -> Array:
        """Do the work on a contiguous array of the layer's dtype and width."""
        _core.normalize(x, *self._weights, out := np.empty_like(x), threads)
        return out
