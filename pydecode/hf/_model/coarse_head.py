"""The output layer of a 4-bit copy, whose best logits come from the real weights.

In 4 bits alone, that layer would spoil about half as many guesses as all the others together.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._inputs.arrays import Array, as_float32
from pydecode._inputs.logits import Logits
from pydecode._rows import core
from pydecode.hf._model.kernels import LinearKernel
from pydecode.hf._model.tensors import as_array

# So many of each row's logits are computed again.
_BEST_TOKENS = 32


class CoarseHead:
    """The `forward` of a coarse twin's output layer. It gives float32."""

    def __init__(self, coarse: LinearKernel, layer: Any) -> None:
        self._coarse = coarse
        self._exact = LinearKernel(layer)
        self._dtype = layer.weight.dtype
        # Hidden states have a common part, which in GPT-2 is so large that its error would drown
        # the rest. So the first state gets exact logits, and others only their difference from it.
        self._first_state: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        if input.dtype is not self._dtype:
            return self._coarse(input)
        states = input.reshape(-1, input.shape[-1]).contiguous()
        logits = self._rough_logits(states)
        try:
            any_tokens = np.zeros(len(logits), np.int64)
            count = min(_BEST_TOKENS, logits.shape[1])
            best = core.raw_logprobs(Logits(logits), any_tokens, count).top_tokens
        except ValueError:  # the logits are NaN, so that the draft ends here
            pass
        else:
            for state, row, tokens in zip(as_array(states), logits, best, strict=True):
                self._refine(state, row, tokens)
        return torch.from_numpy(logits).reshape(*input.shape[:-1], -1)

    def _rough_logits(self, states: Tensor) -> Array:
        if self._first_state is None:
            self._try_as_first_state(states[0])
        if self._first_state is None:
            return _product(self._coarse, states)
        with np.errstate(all="ignore"):
            logits: Array = _product(self._coarse, states - self._first_state) + self._first_logits
        return logits

    def _try_as_first_state(self, state: Tensor) -> None:
        """Keep a state with its exact logits, unless one of those would spoil all later ones."""
        bias = None  # the coarse product adds it
        self._first_logits = _exact_logits(
            as_array(state), self._exact.weight, bias, torch.get_num_threads()
        )
        if np.isfinite(self._first_logits).all():
            self._first_state = state.clone()

    def _refine(self, state: Array, logits: Array, tokens: Array) -> None:
        """Replace a state's logits of these tokens by exact ones."""
        bias = None if self._exact.bias is None else self._exact.bias[tokens]
        logits[tokens] = _exact_logits(state, self._exact.weight[tokens], bias, threads=1)


def _exact_logits(state: Array, weight: Array, bias: Array | None, threads: int) -> Array:
    """Return one state's logits for these rows of the real weights, in float32."""
    is_transposed = False
    logits = np.empty(len(weight), state.dtype)
    _core.product(state, _core.Linear(weight, bias, is_transposed), logits, threads)
    return as_float32(logits)


def _product(kernel: LinearKernel, states: Tensor) -> Array:
    return as_float32(as_array(kernel(states)))


def install_coarse_head(twins_layer: Any, models_layer: Any) -> None:
    """Make a `CoarseHead` the `forward` of a coarse twin's output layer, if that has a kernel."""
    coarse = vars(twins_layer).get("forward")
    if isinstance(coarse, LinearKernel) and not coarse.is_transposed:
        vars(twins_layer)["forward"] = CoarseHead(coarse, models_layer)
