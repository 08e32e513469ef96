"""The parts of a `_core.Stack`, and reading them from the modules of a twin.

The core reads these tuples by position. csrc/model/layer.h says what it does with them.
"""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.attention import NO_WINDOW
from pydecode.hf._model.kernels import Activation, ActivationKernel, LinearKernel, RMSNormKernel
from pydecode.hf._model.tensors import borrowed, can_borrow
from pydecode.hf._model.twin_obstacles import is_stock_code


class Norm(NamedTuple):
    """An RMS norm, or a layer norm if it `centres`."""

    weight: Array
    bias: Array | None
    epsilon: float
    centres: bool


class Attention(NamedTuple):
    """What a sublayer that attends does between its projections."""

    head_dim: int
    kv_heads: int
    scale: float
    window: int = NO_WINDOW
    is_cross: bool = False
    q_norm: Norm | None = None
    k_norm: Norm | None = None


class Sublayer(NamedTuple):
    """Attention, or a feed-forward network if it has an `activation`."""

    norm: Norm | None  # of its input
    inputs: tuple[_core.Linear, ...]
    output: _core.Linear
    attention: Attention | None = None
    activation: Activation | None = None


class Context(NamedTuple):
    """The keys that tokens see: positions p up to ``last_seen[t]``, in ``slots[starts[t] + p]``."""

    slots: Array
    starts: Array
    last_seen: Array


class CannotFuseError(Exception):
    """A module is not what its place in a stack needs."""


# What reading a stack raises if the model is another than it seems. An attribute may be missing in
# another release of transformers, and the core refuses sizes or dtypes that do not agree.
UNKNOWN_STACK_ERRORS = (CannotFuseError, AttributeError, IndexError, TypeError, ValueError)


def linear_of(module: Module) -> _core.Linear:
    """Return the weights that a twin's linear layer multiplies by."""
    kernel = vars(module).get("forward")
    if not isinstance(kernel, LinearKernel):
        raise CannotFuseError
    return kernel.linear


def linears_of(*modules: Module) -> tuple[_core.Linear, ...]:
    """Return `linear_of` each module."""
    return tuple(map(linear_of, modules))


def activation_of(module: Module) -> Activation:
    """Return the function that a twin's activation computes."""
    kernel = vars(module).get("forward")
    if not isinstance(kernel, ActivationKernel):
        raise CannotFuseError
    return kernel.function


def norm_of(module: Any) -> Norm:
    """Return what a twin's layer norm, or its RMS norm of Llama's kind, computes."""
    if isinstance(vars(module).get("forward"), RMSNormKernel):
        return rms_norm_of(module)
    if type(module) is not torch.nn.LayerNorm:
        raise CannotFuseError
    bias = None if module.bias is None else _vector(module.bias)
    return Norm(_vector(module.weight), bias, module.eps, centres=True)


def rms_norm_of(module: Any) -> Norm:
    """Return what a module computes that is known to be an RMS norm."""
    return Norm(_vector(module.weight), None, module.variance_epsilon, centres=False)


def require_plain_dropouts(twin: Module) -> None:
    """Raise if another module stands in the place of a dropout, which a stack leaves out."""
    for module in twin.modules():
        for name, child in module._modules.items():
            is_dropout = name == "drop" or name.endswith("dropout")
            if is_dropout and type(child) not in (torch.nn.Dropout, torch.nn.Identity):
                raise CannotFuseError


def _vector(weight: torch.Tensor) -> Array:
    if not can_borrow(weight, ndim=1):
        raise CannotFuseError
    return borrowed(weight)


class ModelFile:
    """The file of transformers that defines a family of models, such as "Llama"."""

    def __init__(self, family: str, folder: str) -> None:
        self._family = family
        self._name = f"transformers.models.{folder}.modeling_{folder}"

    def require_class(self, module: Module, *suffixes: str) -> None:
        """Raise unless a module has one of the family's own classes, such as its "MLP"."""
        file = sys.modules.get(self._name)
        if type(module) not in [getattr(file, self._family + name, None) for name in suffixes]:
            raise CannotFuseError

    def require_stock_functions(self, names: Iterable[str]) -> None:
        """Raise if one of these functions, whose work a stack does, has been patched."""
        for name in names:
            function = getattr(sys.modules[self._name], name, None)
            # One that transformers has decorated may be a module, whose `forward` has the code.
            code = getattr(type(function), "forward", function)
            if function is not None and not is_stock_code(code):
                raise CannotFuseError
