"""Handing the inputs of a convolution or a recurrence to the core."""

from torch import Tensor

from pydecode._inputs.arrays import Array
from pydecode.hf._model.tensors import KERNEL_DTYPES, as_array, borrowed


def fit_the_core(first: Tensor, *others: Tensor) -> bool:
    """Say whether these are on the CPU, and share a dtype that the core knows."""
    is_known = first.is_cpu and first.dtype in KERNEL_DTYPES
    return is_known and all(other.dtype == first.dtype for other in others)


def as_vectors(tensor: Tensor) -> Array:
    """Return an array whose last items are adjacent. The core takes any other strides."""
    return as_array(tensor if tensor.stride(-1) == 1 else tensor.contiguous())


def as_floats(tensor: Tensor) -> Array:
    """Return the values of a small tensor, which may be a weight, as a vector of float32."""
    return borrowed(tensor.float()).reshape(-1)
