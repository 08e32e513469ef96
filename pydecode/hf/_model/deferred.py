"""A twin's output layer, which can hand on its input in place of the logits.

A draw then computes only the logits that it needs, with the help of an int8 sketch of the layer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode._rows.sketch import HeadLogits, SketchedLayer
from pydecode.hf import _internals
from pydecode.hf._model.kernels import LinearKernel
from pydecode.hf._model.tensors import as_array, as_tensor

# A sketch costs about as much as this many steps gain from it, and a row may end at any step.
_STEPS_BEFORE_SKETCH = 3


class _HeadCall(NamedTuple):
    """What the output layer got and gave, in one call."""

    hidden: Tensor
    output: Tensor
    write_count: int  # of the output, when the layer returned it


class DeferredHead:
    """The `forward` of a twin's output layer. `begin` and `end` enclose each call of the model.

    Some models change their logits after that layer, as with a soft cap, and those cannot be
    deferred. So the first call that may defer gives real logits. If the model hands them back
    untouched, later calls give an empty placeholder, for as long as that comes back untouched too.
    """

    def __init__(self, kernel: LinearKernel, weight: Tensor) -> None:
        self._kernel = kernel
        self._dtype = weight.dtype
        self._vocab_size = len(weight)
        self._can_defer = not kernel.is_transposed
        self._defers = False  # in this call of the model
        self._gives_placeholders = False
        self._sketched_layer: SketchedLayer | None = None
        self._calls: list[_HeadCall] = []

    def drop_sketch(self) -> None:
        """Forget the sketch, as the weights may have been edited."""
        self._sketched_layer = None

    def begin(self, *, may_defer: bool) -> None:
        """Get ready for a call of the model."""
        self._defers = may_defer and self._can_defer
        self._calls = []

    def __call__(self, input: Tensor) -> Tensor:
        if not self._defers or input.dtype is not self._dtype or not input.numel():
            return self._kernel(input)
        shape = (*input.shape[:-1], self._vocab_size)
        with torch.inference_mode(False):  # so that torch counts the writes to the output
            if self._gives_placeholders:
                output = input.new_empty(1).expand(shape)
            else:
                output = input.new_empty(shape)
        if not self._gives_placeholders:
            output.copy_(self._kernel(input))
        self._calls.append(_HeadCall(input, output, _internals.write_count(output)))
        return output

    def end(self, logits: Tensor) -> Tensor | HeadLogits | None:
        """Take the model's logits, ``[1, tokens, vocab]``, and return their rows, real or pending.

        Return None if the model has worked on a placeholder. It then has to be called again.
        """
        calls, self._calls = self._calls, []
        if not calls:
            return logits[0]
        call = calls[0]
        is_untouched = (
            len(calls) == 1
            and logits is call.output
            and _internals.write_count(call.output) == call.write_count
        )
        gave_placeholder = self._gives_placeholders
        self._can_defer = self._gives_placeholders = is_untouched
        if not gave_placeholder:
            return logits[0]
        if not is_untouched:
            return None
        if self._sketched_layer is None:
            self._sketched_layer = SketchedLayer(
                self._kernel.weight, self._kernel.bias, torch.get_num_threads, _STEPS_BEFORE_SKETCH
            )
        return HeadLogits(self._sketched_layer, as_array(call.hidden[0].contiguous()), as_tensor)


def install_deferred_head(output_layer: Any) -> DeferredHead | None:
    """Make a `DeferredHead` the `forward` of a twin's output layer, if that has a kernel."""
    kernel = vars(output_layer).get("forward")
    if not isinstance(kernel, LinearKernel):
        return None
    head = DeferredHead(kernel, output_layer.weight)
    vars(output_layer)["forward"] = head
    return head


def join_logits(parts: list[Any]) -> Tensor | HeadLogits:
    """Return the rows of several logits as one. They stay pending if all are, with one sketch."""
    first = parts[0]
    if all(isinstance(part, HeadLogits) and part.layer is first.layer for part in parts):
        return HeadLogits(first.layer, np.concatenate([part.states for part in parts]), first.wrap)
    tensors: list[Any] = [
        part.computed() if isinstance(part, HeadLogits) else part for part in parts
    ]
    return torch.cat(tensors)
