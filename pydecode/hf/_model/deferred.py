"""A twin's output layer, which can leave its logits for a draw to compute as far as it needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydecode._rows.sketch import HeadLogits, SketchedLayer
from pydecode.hf import _internals
from pydecode.hf._model.kernels import Product, as_array, as_tensor

# A sketch costs about as much as this many steps gain from it, and a row may end at any step.
_PATIENCE = 3


class DeferredHead:
    """The `forward` of a twin's output layer, whose product the core does.

    Some models change their logits after that layer. So once it is `on`, it first gives real ones,
    and then stand-ins for as long as the model hands each back untouched.
    """

    def __init__(self, product: Product, weight: Tensor) -> None:
        self._product, self._dtype, self._vocab = product, weight.dtype, len(weight)
        _, _, is_transposed = product.weights
        self._is_possible = not is_transposed
        self._is_on = self._is_trusted = False
        self._layer: SketchedLayer | None = None
        self._calls: list[tuple[Tensor, Tensor, int]] = []

    def drop_sketch(self) -> None:
        """Forget what was made from the weights, as they may have been edited."""
        self._layer = None

    def begin(self, *, on: bool) -> None:
        """Get ready for a call of the model."""
        self._is_on, self._calls = on and self._is_possible, []

    def __call__(self, input: Tensor) -> Any:
        if not (self._is_on and input.dtype is self._dtype and input.numel()):
            return self._product(input)
        shape = (*input.shape[:-1], self._vocab)
        with torch.inference_mode(False):  # so that torch counts its changes
            if self._is_trusted:
                out = torch.empty(1, dtype=input.dtype).expand(shape)
            else:
                out = torch.empty(shape, dtype=input.dtype)
        if not self._is_trusted:
            out.copy_(self._product(input))
        self._calls.append((input, out, _internals.version(out)))
        return out

    def end(self, logits: Tensor) -> Any:
        """Return the rows of the model's logits; or None, if it has to be called again."""
        if not self._calls:
            return logits[0]
        (hidden, out, version), *others = self._calls
        self._calls, was_real = [], not self._is_trusted
        is_untouched = logits is out and _internals.version(out) == version and not others
        self._is_possible = self._is_trusted = is_untouched
        if was_real or not is_untouched:
            return logits[0] if was_real else None
        if self._layer is None:
            weight, bias, _ = self._product.weights
            self._layer = SketchedLayer(weight, bias, torch.get_num_threads, _PATIENCE)
        return HeadLogits(self._layer, as_array(hidden[0].contiguous()), as_tensor)


def deferred_head(module: Any) -> DeferredHead | None:
    """Give a twin's output layer such a `forward`, if it can have one."""
    if not isinstance(product := vars(module).get("forward"), Product):
        return None
    vars(module)["forward"] = head = DeferredHead(product, module.weight)
    return head


def joined(parts: list[Any]) -> Any:
    """Return the rows of several tensors or stand-ins as one."""
    first = parts[0]
    if all(isinstance(part, HeadLogits) and part.layer is first.layer for part in parts):
        return HeadLogits(first.layer, np.concatenate([part.states for part in parts]), first.wrap)
    return torch.cat([part.computed() if isinstance(part, HeadLogits) else part for part in parts])
