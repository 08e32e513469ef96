"""The wrappers that trainers put around a model's `forward`, and what a twin does in their place.

A twin runs its class's `forward`, so a wrapper may be left out only if all that it does is known.
No probe could show that of other code, which may act only at some length or step, or count calls.

- TRL's hands every call on, unless that asks for its fused loss.
- One of accelerate's widens the outputs to float32, which changes no value.
- Its other one is torch's autocast. A twin enters that too, unless it has the kernels.
"""

import contextlib
import copy
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from pydecode.hf._model.architecture import Architecture, autocast_dtype
from pydecode.hf._model.slowdowns import Obstacle

# Each wrapper's module and name. `functools.wraps` hides these, but not in the globals and code.
_AUTOCAST = ("torch.amp.autocast_mode", "decorate_autocast")
_OUTPUTS_TO_FLOAT32 = ("accelerate.utils.operations", "forward")
_FUSED_LOSS = ("trl.trainer.utils", "_fused_forward")


def has_unknown_forward(module: Module) -> bool:
    """Say whether a module's `forward` is more than its class's, in the known wrappers."""
    return _autocasts_around(module) is None


def _autocasts_around(module: Module) -> list[torch.autocast] | None:
    """Return the autocasts of a module's wrappers, outermost first, or None if one is unknown."""
    if "forward" not in vars(module):
        return []
    # When accelerate takes its wrappers off, those of transformers' decorators go with them.
    own_forwards = type(module).forward, inspect.unwrap(type(module).forward)
    autocasts: list[torch.autocast] = []
    forward = vars(module)["forward"]
    origin = None
    while True:
        # In a deep copy of a wrapped model, a method may still be bound to the original.
        if isinstance(forward, types.MethodType) and forward.__self__ is module:
            forward = forward.__func__
        if not isinstance(forward, types.FunctionType):
            return None
        if forward in own_forwards:
            return autocasts

        is_inside_accelerates = origin == _OUTPUTS_TO_FLOAT32  # any other autocast is the user's
        origin = forward.__globals__.get("__name__"), forward.__code__.co_name
        if origin not in (_AUTOCAST, _OUTPUTS_TO_FLOAT32, _FUSED_LOSS):
            return None
        closure = {name: cell.cell_contents for name, cell in _cells_of(forward).items()}
        is_autocast = type(closure.get("autocast_instance")) is torch.autocast
        if origin == _AUTOCAST and is_autocast and is_inside_accelerates:
            autocasts.append(closure["autocast_instance"])
            forward = closure.get("func")
        elif origin == _OUTPUTS_TO_FLOAT32:
            forward = getattr(closure.get("model_forward"), "model_forward", None)
        elif origin == _FUSED_LOSS and _hands_calls_on(forward, module):
            forward = closure.get("original_forward")
        else:
            return None


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    """Return the variables of a function's closure, by name."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _hands_calls_on(fused_forward: types.FunctionType, module: Module) -> bool:
    """Say whether the installed release's wrapper leaves a plain call and its result alone.

    A copy of it is tried on placeholders, with a function that records in place of the model's.
    """
    inputs = {name: object() for name in ("input_ids", "attention_mask", "position_ids")}
    output = object()
    calls = []

    def record(*args: object, **kwargs: object) -> object:
        calls.append((args, kwargs))
        return output

    cells = _cells_of(fused_forward)
    if "original_forward" not in cells:
        return False
    cells["original_forward"] = types.CellType(record)
    trial = types.FunctionType(
        fused_forward.__code__, fused_forward.__globals__, closure=tuple(cells.values())
    )
    trial.__kwdefaults__ = fused_forward.__kwdefaults__
    try:
        return trial(module, **inputs) is output and calls == [((), inputs)]
    except Exception:  # it has worked on a placeholder
        return False


class WrapperAutocast:
    """The autocast that the wrappers of a model turn on in each call of it, if they do."""

    def __init__(self, architecture: Architecture) -> None:
        self._model = architecture.inner
        self._autocasts = _autocasts_around(architecture.inner) or []
        if architecture.model is not architecture.inner:  # PEFT's model is called first
            self._autocasts[:0] = _autocasts_around(architecture.model) or []

    @contextlib.contextmanager
    def for_twin(self, *, with_kernels: bool) -> Iterator[None]:
        """Enter it, unless the twin has the kernels: those compute in the weights' own dtype."""
        with contextlib.ExitStack() as stack:
            if not with_kernels:
                for autocast in self._autocasts:
                    stack.enter_context(copy.copy(autocast))  # it keeps state while it is entered
            yield

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype to which it casts the model's products, or None if it casts none."""
        if not self._autocasts:
            return None
        with self.for_twin(with_kernels=False):
            return autocast_dtype(self._model)

    def kernel_obstacle(self) -> Obstacle | None:
        """Say why the model cannot do without it, as it would with the kernels."""
        dtype = self.dtype
        if dtype is None:
            return None
        weight_dtypes = {
            weight.dtype
            for name, weight in self._model.named_parameters()
            if weight.is_floating_point() and ".lora_" not in name  # LoRA casts its own inputs
        }
        if weight_dtypes in ({torch.float32}, {dtype}):
            return None
        names = " and ".join(sorted(map(str, weight_dtypes)))
        cause = f"its weights in {names} need the autocast around its forward"
        return Obstacle(cause, f"Load all of them in float32, or all in {dtype}.")


def without_wrappers(architecture: Architecture) -> Architecture:
    """Return the model that a probe is to compare a twin with, so that both round alike."""
    if not any("forward" in vars(module) for module in (architecture.model, architecture.inner)):
        return architecture
    model: Any = object.__new__(type(architecture.inner))
    vars(model).update(vars(architecture.inner))
    vars(model).pop("forward", None)
    unwrapped = copy.copy(architecture)
    unwrapped.model = model
    return unwrapped
