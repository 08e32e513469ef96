"""The core's product, as the `forward` of a linear layer."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear
from transformers.pytorch_utils import Conv1D

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode.hf._model.tensors import borrowed, call_on_tensor, can_borrow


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
        return call_on_tensor(self._on_array, input)

    def _on_array(self, x: Array, threads: int) -> Array:
        """Apply the layer to a contiguous array of its dtype."""
        out = np.empty((*x.shape[:-1], self._out_features), x.dtype)
        _core.product(x, self.linear, out, threads)
        return out


def _out_features(module: Linear | Conv1D) -> int:
    return module.weight.shape[1 if type(module) is Conv1D else 0]


def can_borrow_linear(module: Linear | Conv1D) -> bool:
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
