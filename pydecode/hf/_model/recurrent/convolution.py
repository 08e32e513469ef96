"""The short causal convolution of packed tokens, in which each channel has its own taps.

A state is a sequence's last inputs, ``[taps - 1, channels]``, the oldest first.
"""

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.waves import Group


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

    def advance(group: Group, earlier: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat((earlier, new), dim=1)
        out = functional.conv1d(window.transpose(1, 2), weight, bias, groups=channels)
        if group.is_padding is None:
            last = window[:, new.shape[1] :]
        else:
            places = group.lengths[:, None] + torch.arange(taps - 1, device=window.device)
            last = window.gather(1, places[..., None].expand(-1, -1, channels))
        return out.transpose(1, 2), last

    out = pool.waves(inputs.device).run(advance, states, inputs.to(weight.dtype))
    if activation is not None:
        out = ACT2FN[activation](out)
    return out.to(inputs.dtype)
