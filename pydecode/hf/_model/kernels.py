"""The core's linear layers, activations and RMS norms, as the `forward` of a twin's modules."""

import copy
import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.errors import kernel_error
from pydecode.hf._model.tensors import KERNEL_DTYPES, as_array, as_tensor, borrowed, can_borrow


class Activation(NamedTuple):
    """An activation of the core. A sigmoid gate is ``x * sigmoid(linear * x + cubic * x**3)``."""

    kind: int
    linear: float = 0.0
    cubic: float = 0.0


_SILU = Activation(_core.SIGMOID_GATE, linear=1.0)
_TANH_GELU = Activation(
    _core.SIGMOID_GATE, linear=math.sqrt(8 / math.pi), cubic=math.sqrt(8 / math.pi) * 0.044715
)
# By the name of the activation's class.
_ACTIVATIONS = {
    "SiLU": _SILU,
    "SiLUActivation": _SILU,
    "NewGELUActivation": _TANH_GELU,
    "GELUTanh": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "QuickGELUActivation": Activation(_core.SIGMOID_GATE, linear=1.702),
    "GELUActivation": Activation(_core.EXACT_GELU),
    "ReLU": Activation(_core.RELU),
}
# The CPU features with which torch multiplies a dtype in matrix units.
_MATRIX_UNITS = {torch.bfloat16: ("amx_bf16", "sve_bf16"), torch.float16: ("amx_fp16",)}
# The functions of torch that the modules call and the kernels do not, each after its owner.
_BYPASSED_FUNCTIONS: tuple[tuple[types.ModuleType | type, str], ...] = (
    *((torch.nn.functional, name) for name in ("linear", "silu", "gelu", "relu", "layer_norm")),
    *((torch, name) for name in ("addmm", "tanh", "sigmoid", "pow", "rsqrt", "cat")),
    *((Tensor, name) for name in ("pow", "mean")),
)
_SHARES_TORCH_THREADS = _core.share_threads()


def obstacle(model: PreTrainedModel) -> str | None:
    """Say why the kernels cannot do a model's arithmetic, if they cannot."""
    if model.device.type != "cpu" or model.dtype not in KERNEL_DTYPES:
        return f"it is in {model.dtype} on {model.device}"
    if reason := interception():
        return reason
    has_threads = _SHARES_TORCH_THREADS or torch.get_num_threads() == 1
    if _core.current_isa() == "portable" or not has_threads:
        return "pydecode has no vector kernels or no threads here"
    return None


def has_matrix_units(dtype: torch.dtype) -> bool:
    """Say whether torch has units for this dtype that the kernels do not use."""
    if not hasattr(torch.cpu, "get_capabilities"):  # an older torch
        return False
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in _MATRIX_UNITS.get(dtype, ()))


def interception() -> str | None:
    """Say what would act on torch's operations just now, and be bypassed by the kernels."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    # For a plain tensor, `has_torch_function` is true only under a `TorchFunctionMode`.
    if replaced_functions() or torch.overrides.has_torch_function((torch.empty(0),)):
        return "other code intercepts torch's functions"
    return None


def replaced_functions() -> list[tuple[str, object]]:
    """Return the name and the replacement of each patched function that the kernels bypass."""
    return [
        (f"{owner.__name__}.{name}", getattr(owner, name))
        for owner, name in _BYPASSED_FUNCTIONS
        if not is_torch_function(getattr(owner, name), name)
    ]


def is_torch_function(function: object, name: str) -> bool:
    """Say whether this is torch's own function of that name, and no patch of it."""
    if isinstance(function, types.FunctionType):
        return function.__globals__ is vars(torch.nn.functional) and function.__name__ == name
    if isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)):
        return function.__name__ == name
    return False


def _call_on_tensor(kernel: Callable[[Array, int], Array], x: Tensor) -> Tensor:
    """Run a kernel's `_on_array` on a tensor, on as many threads as torch has."""
    try:
        return as_tensor(kernel(as_array(x.contiguous()), torch.get_num_threads()))
    except ValueError as error:
        raise kernel_error(error) from error


class LinearKernel:
    """A linear layer, which reads the module's weights where they lie."""

    def __init__(self, module: Linear | Conv1D) -> None:
        self._torch_forward: Callable[[Tensor], Tensor] = module.forward
        self._dtype = module.weight.dtype
        self._out_features = _out_features(module)
        self.weight = borrowed(module.weight)
        self.bias = None if module.bias is None else borrowed(module.bias)
        self.is_transposed = type(module) is Conv1D  # GPT-2's weights are [inputs, outputs]
        self.linear = _core.Linear(self.weight, self.bias, self.is_transposed)

    def coarse(self) -> "LinearKernel":
        """Return a kernel whose products are those of a new 4-bit copy of the weights."""
        kernel = copy.copy(self)
        kernel.linear = self.linear.coarse(torch.get_num_threads())
        return kernel

    def __call__(self, input: Tensor) -> Tensor:
        if input.dtype is not self._dtype or not input.numel():
            return self._torch_forward(input)
        return _call_on_tensor(self._on_array, input)

    def _on_array(self, x: Array, threads: int) -> Array:
        """Apply the layer to a contiguous array of its dtype."""
        out = np.empty((*x.shape[:-1], self._out_features), x.dtype)
        _core.product(x, self.linear, out, threads)
        return out


class ActivationKernel:
    """SiLU, GELU or ReLU, which rounds every value alike.

    torch rounds the last few values of each thread's share differently, so a row's bits would
    depend on its batch.
    """

    def __init__(self, module: Module) -> None:
        self._torch_forward: Callable[[Tensor], Tensor] = module.forward
        self.function = _ACTIVATIONS[type(module).__name__]

    def __call__(self, input: Tensor) -> Tensor:
        if input.dtype not in KERNEL_DTYPES or not input.numel() or not input.is_cpu:
            return self._torch_forward(input)
        return _call_on_tensor(self._on_array, input)

    def _on_array(self, x: Array, threads: int) -> Array:
        """Apply the activation to a contiguous array."""
        out = np.empty_like(x)
        _core.activate(x, self.function, out, threads)
        return out


class RMSNormKernel:
    """Llama's RMS norm, in one call where torch makes eight. Each family has a class of its own."""

    def __init__(self, module: Any) -> None:
        self._torch_forward: Callable[[Tensor], Tensor] = module.forward
        self._dtype: torch.dtype = module.weight.dtype
        self._weight = borrowed(module.weight)
        self._epsilon: float = module.variance_epsilon

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if (
            hidden_states.dtype is not self._dtype
            or hidden_states.shape[-1:] != self._weight.shape
            or not hidden_states.numel()
        ):
            return self._torch_forward(hidden_states)
        return _call_on_tensor(self._on_array, hidden_states)

    def _on_array(self, x: Array, threads: int) -> Array:
        """Apply the norm to a contiguous array of its dtype and width."""
        out = np.empty_like(x)
        _core.normalize(x, self._weight, self._epsilon, out, threads)
        return out


def kernel_for(module: Any) -> LinearKernel | ActivationKernel | RMSNormKernel | None:
    """Return the kernel that can do a module's work, if there is one."""
    # A subclass may compute anything, so only these very classes count.
    if type(module) is Linear or type(module) is Conv1D:
        return LinearKernel(module) if _can_borrow_linear(module) else None
    module_class: type = type(module)
    class_name = module_class.__name__
    if class_name in _ACTIVATIONS:
        return ActivationKernel(module) if _is_unmodified_activation(module) else None
    if class_name.endswith("RMSNorm") and _has_code_of_llama_norm(module_class):
        # The class of a parametrized module computes its weight anew at each access.
        is_parametrized = hasattr(module_class, "weight")
        if not is_parametrized and can_borrow(module.weight, ndim=1):
            return RMSNormKernel(module)
    return None


def _out_features(module: Linear | Conv1D) -> int:
    return module.weight.shape[1 if type(module) is Conv1D else 0]


def _can_borrow_linear(module: Linear | Conv1D) -> bool:
    """Say whether a layer's weight can be borrowed, and any bias with no cast and no broadcast."""
    weight, bias = module.weight, module.bias
    if not can_borrow(weight, ndim=2):
        return False
    if bias is None:
        return True
    return (
        can_borrow(bias, ndim=1)
        and bias.dtype == weight.dtype
        and len(bias) == _out_features(module)
    )


def _is_unmodified_activation(module: Module) -> bool:
    """Say whether an activation computes what its class's name says, and not in place."""
    # A GELU keeps the function that it calls: torch's, or else a method of its own.
    function = vars(module).get("act")
    if isinstance(function, functools.partial):
        is_gelu = is_torch_function(function.func, "gelu")
        is_tanh_form = _ACTIVATIONS[type(module).__name__] is _TANH_GELU
        return is_gelu and is_tanh_form and function.keywords == {"approximate": "tanh"}
    if is_torch_function(function, "gelu"):
        return type(module).__name__ == "GELUActivation"
    if function is not None and getattr(function, "__self__", None) is not module:
        return False
    return not getattr(module, "inplace", False)


@functools.cache
def _has_code_of_llama_norm(norm_class: type[Module]) -> bool:
    """Most families have a copy of `LlamaRMSNorm`, and some a variant. The bytecode tells which."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    code = inspect.unwrap(norm_class.forward).__code__
    llama_code = inspect.unwrap(LlamaRMSNorm.forward).__code__
    fields = ("co_code", "co_names", "co_consts")
    return all(getattr(code, field) == getattr(llama_code, field) for field in fields)
