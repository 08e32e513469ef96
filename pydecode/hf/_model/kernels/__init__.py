"""The core's linear layers, activations, norms and experts, as the `forward` of modules."""

from typing import Any

from torch.nn import Linear
from transformers.pytorch_utils import Conv1D

from pydecode.hf._model.kernels.activations import (
    Activation,
    ActivationKernel,
    activation_computed_by,
)
from pydecode.hf._model.kernels.availability import (
    has_matrix_units,
    interception,
    is_torch_function,
    obstacle,
    replaced_functions,
)
from pydecode.hf._model.kernels.experts import ExpertsKernel, experts_kernel_for
from pydecode.hf._model.kernels.inline import install_inline_kernels, without_inline_kernels
from pydecode.hf._model.kernels.linear import LinearKernel, can_borrow_linear
from pydecode.hf._model.kernels.norms import NormKernel, RMSNormKernel, norm_kernel_for

__all__ = [
    "Activation",
    "ActivationKernel",
    "LinearKernel",
    "RMSNormKernel",
    "has_matrix_units",
    "install_inline_kernels",
    "interception",
    "is_torch_function",
    "kernel_for",
    "obstacle",
    "replaced_functions",
    "without_inline_kernels",
]


def kernel_for(module: Any) -> LinearKernel | ActivationKernel | NormKernel | ExpertsKernel | None:
    """Return the kernel that can do a module's work, if there is one."""
    # A subclass may compute anything, so only these very classes count.
    if type(module) is Linear or type(module) is Conv1D:
        return LinearKernel(module) if can_borrow_linear(module) else None
    if function := activation_computed_by(module):
        return ActivationKernel(module, function)
    return norm_kernel_for(module) or experts_kernel_for(module)
