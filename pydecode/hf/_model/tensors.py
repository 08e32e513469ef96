"""Sharing memory between torch's tensors and the NumPy arrays that the core takes.

NumPy has no bfloat16, so such values travel as uint16.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pydecode._inputs.arrays import Array
from pydecode.errors import kernel_error

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def as_array(tensor: Tensor) -> Array:
    """Return an array on a tensor's memory. For a weight, use `borrowed`."""
    if tensor.dtype is torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


def as_tensor(array: Array) -> Tensor:
    """Return a tensor on an array's memory. Allocating an array is quicker than a tensor."""
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype.kind == "u" else tensor


def can_read(x: Tensor) -> bool:
    """Say whether the kernels can take a layer's input, once that is contiguous."""
    return x.dtype in KERNEL_DTYPES and x.is_cpu and x.ndim > 0 and x.numel() > 0


def call_on_tensor(kernel: Callable[[Array, int], Array], x: Tensor) -> Tensor:
    """Run a function of a contiguous array and a number of threads, on as many as torch has."""
    try:
        return as_tensor(kernel(as_array(x.contiguous()), torch.get_num_threads()))
    except ValueError as error:
        raise kernel_error(error) from error


def own_parameter(module: Module, name: str) -> Tensor | None:
    """Return a module's weight, unless it is parametrized, and so computed anew at each access."""
    return None if hasattr(type(module), name) else getattr(module, name, None)


def borrowed(weight: Tensor) -> Array:
    """Return an array on a weight's memory, valid until that moves. A `Snapshot` notices a move."""
    weight = weight.detach()
    if weight.dtype is torch.bfloat16:
        weight = weight.view(torch.uint16)
    # Tensor.numpy would forbid for good that the storage is resized, as sharded training does.
    return np.from_dlpack(weight)


def is_dense(tensor: object) -> bool:
    """Say whether this is an ordinary tensor, whose values are those in its storage."""
    if type(tensor) is not torch.nn.Parameter and type(tensor) is not Tensor:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()


def can_borrow(weight: Tensor, *, ndim: int) -> bool:
    """Say whether the kernels can read a weight where it lies."""
    return (
        is_dense(weight)
        and weight.is_cpu
        and weight.dtype in KERNEL_DTYPES
        and weight.ndim == ndim
        and weight.is_contiguous()
        and weight.numel() > 0
        and _is_allocated(weight)
    )


def _is_allocated(weight: Tensor) -> bool:
    """Sharded training frees a storage, and leaves its tensor's shape as it was."""
    end = weight.storage_offset() * weight.element_size() + weight.nbytes
    return bool(end <= weight.untyped_storage().nbytes())
