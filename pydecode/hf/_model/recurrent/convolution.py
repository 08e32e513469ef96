"""The short causal convolution of packed tokens, in which each channel has its own taps.

A state is a sequence's last inputs, ``[taps - 1, channels]``, the oldest first.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from pydecode import _core
from pydecode._engine.runners.packing import Segments
from pydecode.hf._model.recurrent.arrays import as_vectors
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.waves import Group, Waves
from pydecode.hf._model.tensors import as_array, as_tensor, borrowed, can_borrow

_SILU_CLASSES = ("SiLU", "SiLUActivation")


def convolve(
    pool: StatePool,
    layer: int | None,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
) -> Tensor:
    """Convolve inputs of ``[tokens, channels]``, in the dtype of a weight ``[channels, 1, taps]``.

    `activation` is a name in transformers' ``ACT2FN``.
    """
    channels, _, taps = weight.shape
    states = pool.next_states(layer, (taps - 1, channels), weight.dtype, inputs.device)
    x = inputs.to(weight.dtype)
    if pool.in_core and _can_borrow(weight, bias):
        # Unlike an index, `get` gives the activation's class, and makes no module.
        is_silu = getattr(ACT2FN.get(activation), "__name__", None) in _SILU_CLASSES
        out = _convolve_in_core(pool.segments, states, x, weight, bias, applies_silu=is_silu)
        if is_silu:
            activation = None
    else:
        out = _convolve_in_torch(pool.waves(x.device), states, x, weight, bias)
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.to(inputs.dtype)


def _can_borrow(weight: Tensor, bias: Tensor | None) -> bool:
    if bias is not None and not (can_borrow(bias, ndim=1) and bias.dtype == weight.dtype):
        return False
    return can_borrow(weight, ndim=3)


def _convolve_in_core(
    segments: Segments,
    states: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    applies_silu: bool,
) -> Tensor:
    x_array = as_vectors(x)
    out = np.empty(x.shape, x_array.dtype)
    _core.convolve(
        x_array,
        borrowed(weight)[:, 0],
        None if bias is None else borrowed(bias),
        applies_silu,
        as_array(states),
        segments,
        out,
        torch.get_num_threads(),
    )
    return as_tensor(out)


def _convolve_in_torch(
    waves: Waves, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    channels, _, taps = weight.shape

    def advance(group: Group, earlier: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat((earlier, new), dim=1)
        out = functional.conv1d(window.transpose(1, 2), weight, bias, groups=channels)
        if group.is_padding is None:
            last = window[:, new.shape[1] :]
        else:
            places = group.lengths[:, None] + torch.arange(taps - 1, device=window.device)
            last = window.gather(1, places[..., None].expand(-1, -1, channels))
        return out.transpose(1, 2), last

    return waves.run(advance, states, x)
