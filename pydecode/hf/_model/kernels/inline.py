"""The core's form of functions that a module calls inline, as ``F.silu(x)`` or ``b.sigmoid()``.

torch computes SiLU, the sigmoid and softplus by other code for the values at the end of a row or of
a thread's share, and orders a product's sums by its shape. So a token's bits would depend on its
batch. Its tanh has no such fault, but is slow over a whole vocabulary. Its exp, sin, cos, softmax,
top-k and sums along the last axis give a row the same bits in any batch, and stay with it.

A `TorchFunctionMode` sends those functions to the core. It slows every other operation a little,
so it is on only in the own code of the modules that name one, and only in the calling thread.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import Module

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.kernels import own_mode
from pydecode.hf._model.kernels.activations import SILU, Activation
from pydecode.hf._model.tensors import borrowed, call_on_tensor, can_borrow, can_read

_Forward = Callable[..., Any]


def _is_activation(x: object) -> bool:
    """Say whether this is a tensor that the step has made. `as_array` is not for weights."""
    return type(x) is Tensor and x.is_inference() and can_read(x)


def _activate(function: Activation, *args: Any, **kwargs: Any) -> Tensor | None:
    is_plain_call = len(args) == 1 and kwargs in ({}, {"inplace": False})
    if not is_plain_call or not _is_activation(args[0]):
        return None
    return call_on_tensor(function.on_array, args[0])


def _multiply(*args: Any, **kwargs: Any) -> Tensor | None:
    """Compute ``F.linear(x, weight)``, as the router of a mixture of experts calls it."""
    if len(args) != 2 or kwargs:
        return None
    x, weight = args
    if not _is_activation(x) or not can_borrow(weight, ndim=2):
        return None
    if x.dtype is not weight.dtype or x.shape[-1] != weight.shape[1]:
        return None
    bias, is_transposed = None, False
    linear = _core.Linear(borrowed(weight), bias, is_transposed)

    def on_array(rows: Array, threads: int) -> Array:
        out = np.empty((*rows.shape[:-1], len(weight)), rows.dtype)
        _core.product(rows, linear, out, threads)
        return out

    return call_on_tensor(on_array, x)


# By the name of torch's function or method. Each returns None for a call that it leaves to torch.
_STAND_INS: dict[str, Callable[..., Tensor | None]] = {
    "silu": functools.partial(_activate, SILU),
    "sigmoid": functools.partial(_activate, Activation(_core.SIGMOID)),
    "softplus": functools.partial(_activate, Activation(_core.SOFTPLUS)),
    "tanh": functools.partial(_activate, Activation(_core.TANH)),
    "linear": _multiply,
}


class _InlineKernels(own_mode.OwnMode):
    """While this is on, torch hands it each call, and turns it off for as long as that takes."""

    def __torch_function__(
        self,
        func: _Forward,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        stand_in = _STAND_INS.get(func.__name__)
        if stand_in is not None and own_mode.is_on():
            result = stand_in(*args, **(kwargs or {}))
            if result is not None:
                return result
        return func(*args, **kwargs) if kwargs else func(*args)


_MODE = _InlineKernels()


def _with_mode_turned(function: _Forward, *, on: bool) -> _Forward:
    turn_on = functools.partial(own_mode.turn_on, _MODE)
    enter, leave = (turn_on, own_mode.turn_off) if on else (own_mode.turn_off, turn_on)

    def call(*args: Any, **kwargs: Any) -> Any:
        if own_mode.is_on() is on:
            return function(*args, **kwargs)
        try:
            enter()
            return function(*args, **kwargs)
        finally:
            leave()

    return call


def without_inline_kernels(function: _Forward) -> _Forward:
    """Spare a function that a module calls the mode's cost, as it has no need of the mode."""
    return _with_mode_turned(function, on=False)


def install_inline_kernels(twin: Module) -> None:
    """Send the inline functions of a twin's modules to the core. Set any other `forward` first."""
    modules = list(twin.modules())
    classes = {cls for cls in set(map(type, modules)) if _names_a_function(cls)}
    callers = [module for module in modules if type(module) in classes]
    for module in callers:
        _wrap_call(module, on=True)
    for module in callers:
        for child in module.children():
            # The others have few operations, and the output layer's `forward` is replaced later.
            if child._modules or child._compiled_call_impl:
                _wrap_call(child, on=False)


def _names_a_function(module_class: type[Module]) -> bool:
    """Say whether a model's own class has such a name in its `forward`, or in a method of that."""
    if not module_class.__module__.startswith("transformers.models."):
        return False
    names: set[str] = set()
    methods = ["forward"]
    while methods:
        method = inspect.getattr_static(module_class, methods.pop(), None)
        if isinstance(method, types.FunctionType):
            new_names = set(inspect.unwrap(method).__code__.co_names) - names
            names |= new_names
            methods += new_names
    return not names.isdisjoint(_STAND_INS)


def _wrap_call(module: Module, *, on: bool) -> None:
    attributes = vars(module)
    name = "_compiled_call_impl" if module._compiled_call_impl else "forward"
    attributes[name] = _with_mode_turned(attributes.get(name) or _forward_of_class(module), on=on)


def _forward_of_class(module: Module) -> _Forward:
    function = type(module).forward
    reference = weakref.ref(module)  # a cycle would keep the weights until the next collection
    return lambda *args, **kwargs: function(reference(), *args, **kwargs)
