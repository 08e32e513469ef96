"""The core's mixture of experts, as the `forward` of a module with stacked weights."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf import _internals
from pydecode.hf._model.kernels.activations import Activation, activation_computed_by
from pydecode.hf._model.kernels.stock_classes import StockClass
from pydecode.hf._model.tensors import (
    as_array,
    borrowed,
    call_on_tensor,
    can_borrow,
    can_read,
    own_parameter,
)
from pydecode.hf._model.twin_obstacles import is_stock_code

_EAGER_EXPERTS = StockClass("mixtral", "MixtralExperts")
# transformers' other implementations that compute the same, up to rounding.
_SHARED_IMPLEMENTATIONS = ("auto", "grouped_mm", "batched_mm")
# What its decorator `use_experts_implementation` notes in a module whose layout the core reads.
_LAYOUT = {"has_gate": True, "is_concatenated": True, "is_transposed": False, "has_bias": False}


class _StackedExperts(NamedTuple):
    """Experts as the core takes them."""

    gate_up: Array  # [experts, 2 * inner width, width]
    down: Array  # [experts, width, inner width]
    function: Activation


class ExpertsKernel:
    """All experts of a layer in one call, which reads their weights where they lie."""

    def __init__(self, module: Any, experts: _StackedExperts) -> None:
        self._module = module
        self._torch_forward: Callable[[Tensor, Tensor, Tensor], Tensor] = module.forward
        self._experts = experts
        self._dtype: torch.dtype = module.down_proj.dtype

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        fits = (
            hidden_states.dtype is self._dtype
            and hidden_states.ndim == 2
            and top_k_index.dtype is torch.int64
            and can_read(top_k_weights)
        )
        # A `Snapshot` does not notice a patch of the functions that `forward` hands its work to.
        if not fits or not _has_stock_implementation(self._module):
            return self._torch_forward(hidden_states, top_k_index, top_k_weights)
        choices = top_k_index.contiguous().numpy()
        shares = as_array(top_k_weights.contiguous())

        def on_array(x: Array, threads: int) -> Array:
            out = np.empty_like(x)
            _core.mix_experts(x, choices, shares, self._experts, out, threads)
            return out

        return call_on_tensor(on_array, hidden_states)


def experts_kernel_for(module: Any) -> ExpertsKernel | None:
    """Return the kernel of a module that is a stack of gated MLPs without biases."""
    attributes = vars(module)
    if any(attributes.get(name) is not value for name, value in _LAYOUT.items()):
        return None
    if attributes.get("has_post_expert_norm") or attributes.get("_is_expert_parallel"):
        return None
    gate_up, down = own_parameter(module, "gate_up_proj"), own_parameter(module, "down_proj")
    if gate_up is None or down is None or not _are_stacked_weights(gate_up, down):
        return None
    function = activation_computed_by(getattr(module, "act_fn", None))
    if function is None or not _has_stock_implementation(module):
        return None
    if not _EAGER_EXPERTS.has_code_of(type(module)) and _is_eager(module):
        return None
    return ExpertsKernel(module, _StackedExperts(borrowed(gate_up), borrowed(down), function))


def _are_stacked_weights(gate_up: Tensor, down: Tensor) -> bool:
    if not can_borrow(gate_up, ndim=3) or not can_borrow(down, ndim=3):
        return False
    count, width, inner_width = down.shape
    return gate_up.dtype == down.dtype and gate_up.shape == (count, 2 * inner_width, width)


def _is_eager(module: Any) -> bool:
    """Say whether a module runs the code of its own class, and not one that all families share."""
    return _internals.experts_implementation(module) in (None, "eager")


def _has_stock_implementation(module: Any) -> bool:
    """Say whether a module's `forward` hands its work to code that the core can stand in for."""
    name = _internals.experts_implementation(module)
    function = sys.modules["transformers.integrations.moe"].ALL_EXPERTS_FUNCTIONS.get(name)
    if _is_eager(module):
        return function is None
    is_stock = name in _SHARED_IMPLEMENTATIONS and is_stock_code(function)
    return is_stock and _internals.has_default_gate(module)
