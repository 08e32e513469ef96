"""The core's activations, as the `forward` of a module."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.kernels.availability import is_torch_function
from pydecode.hf._model.tensors import call_on_tensor, can_read
from pydecode.hf._model.twin_obstacles import is_stock_code


class Activation(NamedTuple):
    """An activation of the core. A sigmoid gate is ``x * sigmoid(linear * x + cubic * x**3)``."""

    kind: int
    linear: float = 0.0
    cubic: float = 0.0

    def on_array(self, x: Array, threads: int) -> Array:
        """Apply the activation to a contiguous array."""
        out = np.empty_like(x)
        _core.activate(x, self, out, threads)
        return out


SILU = Activation(_core.SIGMOID_GATE, linear=1.0)
_TANH_GELU = Activation(
    _core.SIGMOID_GATE, linear=math.sqrt(8 / math.pi), cubic=math.sqrt(8 / math.pi) * 0.044715
)
# By the name of the activation's class.
_ACTIVATIONS = {
    "SiLU": SILU,
    "SiLUActivation": SILU,
    "NewGELUActivation": _TANH_GELU,
    "GELUTanh": _TANH_GELU,
    "FastGELUActivation": _TANH_GELU,
    "QuickGELUActivation": Activation(_core.SIGMOID_GATE, linear=1.702),
    "GELUActivation": Activation(_core.EXACT_GELU),
    "ReLU": Activation(_core.RELU),
}


class ActivationKernel:
    """SiLU, GELU or ReLU, which rounds every value alike.

    torch rounds the last few values of each thread's share differently, so a row's bits would
    depend on its batch.
    """

    def __init__(self, module: Module, function: Activation) -> None:
        self._torch_forward: Callable[[Tensor], Tensor] = module.forward
        self.function = function

    def __call__(self, input: Tensor) -> Tensor:
        if not can_read(input):
            return self._torch_forward(input)
        return call_on_tensor(self.function.on_array, input)


def activation_computed_by(activation: object) -> Activation | None:
    """Return the core's form of an activation that is a module or a function, if it has one."""
    if not isinstance(activation, Module):
        return SILU if is_torch_function(activation, "silu") else None
    function = _ACTIVATIONS.get(type(activation).__name__)
    if function is None or not is_stock_code(type(activation).forward):
        return None
    return function if _is_unmodified_activation(activation) else None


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
