"""The core's RMS norms, as the `forward` of a module: one call where torch makes eight or more."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.kernels.activations import SILU, Activation, activation_computed_by
from pydecode.hf._model.kernels.stock_classes import StockClass
from pydecode.hf._model.tensors import (
    as_array,
    borrowed,
    call_on_tensor,
    can_borrow,
    can_read,
    own_parameter,
)

_LLAMA_NORM = StockClass("llama", "LlamaRMSNorm")
_ZERO_CENTRED_NORM = StockClass("gemma2", "Gemma2RMSNorm")
_PLAIN_NORM = StockClass("gemma4", "Gemma4RMSNorm")
_NORM_THEN_GATE = StockClass("qwen3_next", "Qwen3NextRMSNormGated")
_GATE_THEN_NORM = StockClass("mamba2", "Mamba2RMSNormGated")
_HELPER = "_norm"  # the method in which some norms divide by the RMS


class _NormSettings(NamedTuple):
    """A norm as the core takes it. csrc/model/pointwise.h says how each kind rounds."""

    kind: int
    weight: Array | None
    epsilon: float
    groups: int = 1  # equal parts of the last axis, each with an RMS of its own
    gate_function: Activation = SILU


class NormKernel:
    """An RMS norm of any kind, with the module's order of rounding."""

    def __init__(self, module: Any, settings: _NormSettings) -> None:
        self._torch_forward: Callable[..., Tensor] = module.forward
        self._settings = settings
        self._class = type(module)
        self._helper = getattr(self._class, _HELPER, None)
        self._weight_dtype = None if settings.weight is None else module.weight.dtype

    def __call__(self, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            if not self._takes(hidden_states):
                return self._torch_forward(hidden_states)
            return call_on_tensor(self._on_array, hidden_states)
        if (
            not self._takes(hidden_states)
            or not can_read(gate)
            or gate.shape != hidden_states.shape
        ):
            return self._torch_forward(hidden_states, gate)
        gate_array = as_array(gate.contiguous())
        return call_on_tensor(
            lambda x, threads: self._on_array(x, threads, gate_array), hidden_states
        )

    def _takes(self, x: Tensor) -> bool:
        """Say whether the module's own code would keep the input's dtype and shape."""
        # A `Snapshot` notices a patch of `forward`, but not one of its helper.
        if self._helper is not None and getattr(self._class, _HELPER) is not self._helper:
            return False
        weight = self._settings.weight
        if weight is None:
            return can_read(x)
        keeps_dtype = x.dtype is self._weight_dtype or x.dtype is torch.float32
        return keeps_dtype and x.shape[-1:] == weight.shape and x.numel() > 0

    def _on_array(self, x: Array, threads: int, gate: Array | None = None) -> Array:
        """Apply the norm to a contiguous array."""
        out = np.empty_like(x)
        _core.normalize(x, gate, self._settings, out, threads)
        return out


class RMSNormKernel(NormKernel):
    """Llama's norm, which is the one that fused layers have."""


def norm_kernel_for(module: Any) -> NormKernel | None:
    """Return the kernel of a module that has the code of a known norm."""
    class_name = type(module).__name__
    if class_name.endswith("RMSNormGated"):
        settings = _gated_norm(module)
    elif not class_name.endswith("RMSNorm"):
        return None
    elif hasattr(type(module), _HELPER):
        settings = _norm_with_helper(module)
    else:
        settings = _llama_norm(module)
    if settings is None:
        return None
    kernel_class = RMSNormKernel if settings.kind == _core.NORM_ROUNDED else NormKernel
    return kernel_class(module, settings)


def _weight_of(module: Any) -> Array | None:
    weight = own_parameter(module, "weight")
    return borrowed(weight) if weight is not None and can_borrow(weight, ndim=1) else None


def _llama_norm(module: Any) -> _NormSettings | None:
    weight = _weight_of(module)
    if weight is None or not _LLAMA_NORM.has_code_of(type(module)):
        return None
    return _NormSettings(_core.NORM_ROUNDED, weight, module.variance_epsilon)


def _norm_with_helper(module: Any) -> _NormSettings | None:
    if _HELPER in vars(module):
        return None
    weight, methods = _weight_of(module), ("forward", _HELPER)
    if not hasattr(module, "with_scale"):
        if weight is None or not _ZERO_CENTRED_NORM.has_code_of(type(module), methods):
            return None
        return _NormSettings(_core.NORM_ZERO_CENTRED, weight, module.eps)
    if not _PLAIN_NORM.has_code_of(type(module), methods) or (module.with_scale and weight is None):
        return None
    # Releases of transformers differ in this name.
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return _NormSettings(_core.NORM_PLAIN, weight if module.with_scale else None, epsilon)


def _gated_norm(module: Any) -> _NormSettings | None:
    weight = _weight_of(module)
    if weight is None:
        return None
    if hasattr(module, "group_size"):
        if not _GATE_THEN_NORM.has_code_of(type(module)) or len(weight) % module.group_size:
            return None
        groups = len(weight) // module.group_size
        return _NormSettings(_core.GATE_THEN_NORM, weight, module.variance_epsilon, groups)
    if not _NORM_THEN_GATE.has_code_of(type(module)):
        return None
    function = activation_computed_by(ACT2FN[getattr(module, "activation", "silu")])
    if function is None:
        return None
    return _NormSettings(
        _core.NORM_THEN_GATE, weight, module.variance_epsilon, gate_function=function
    )
