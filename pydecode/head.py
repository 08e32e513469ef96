"""Tokens and log-probabilities straight from hidden states."""

import functools
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, as_float32, like, read_logits, refuse_gradient, untraced
from pydecode._rows.sketch import HeadLogits, SketchedLayer
from pydecode.errors import LogitsError
from pydecode.logprobs import read_targets, read_temperature
from pydecode.runtime import get_num_threads, open_blas

# How many values of the hidden states are copied at a time: 8 MiB of them.
_VALUES_AT_ONCE = 2**21


class Head:
    """A model's output layer, from which a token can be drawn without computing most logits.

    ``head(hidden)`` stands for ``head.logits(hidden)`` in `sample` and `Sampler.step`, and gives
    exactly the same tokens. docs/head.md says which settings make that quicker.

    A `Head` is a snapshot: it copies the weights, so make a new one after they change. Its first
    draw adds a sketch of them, with one byte for each. Threads may share it.

    Parameters
    ----------
    weight : array, shape [vocab, width]
        The output matrix, as ``model.lm_head.weight`` holds it, in any floating type.
    bias : array, shape [vocab], optional

    Examples
    --------
    >>> import pydecode
    >>> head = pydecode.Head([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
    >>> head.logits([[0.5, 9.0]])
    array([[ 0.5,  9. , -0.5, -9. ]], dtype=float32)
    >>> pydecode.sample(head([[0.5, 9.0]]), top_p=0.9, seed=0)
    array([1])
    """

    @untraced
    def __init__(self, weight: Any, bias: Any = None) -> None:
        parts = [part for part in _read_layer(weight, bias) if part is not None]
        if parts[0].itemsize != 2 or parts[0].dtype != parts[-1].dtype:
            parts = list(map(as_float32, parts))
        matrix, *offsets = (np.array(part, order="C") for part in parts)
        self._layer = SketchedLayer(matrix, offsets[0] if offsets else None, get_num_threads)

    @untraced
    def __call__(self, hidden: Any) -> Any:
        """Return a stand-in for the logits of hidden states, ``[..., width]``.

        Any function of pydecode's that takes logits takes it, and computes what it needs.
        """
        states, width = read_logits(hidden, "hidden"), self._layer.weight.shape[1]
        if states.shape[-1] != width:
            raise ValueError(
                f"hidden must have shape [..., {width}], got {list(states.shape)}. Pass what the "
                "output layer reads: the last hidden state, after the final norm."
            )
        own = np.array(as_float32(states), order="C")
        return HeadLogits(self._layer, own, functools.partial(like, hidden), hidden)

    @untraced
    def logits(self, hidden: Any) -> Any:
        """Return ``hidden @ weight.T + bias`` in float32, as the kind of array that `hidden` is.

        A row's bits depend neither on the other rows nor on the number of threads.
        """
        refuse_gradient("Head.logits", "hidden", hidden)
        return self(hidden).computed()

    def __repr__(self) -> str:
        vocab, width = self._layer.weight.shape
        return f"<Head of {vocab} tokens and width {width}>"

    def __reduce__(self) -> Any:
        parts = self._layer.weight, self._layer.bias
        return Head, tuple(as_float32(part) for part in parts if part is not None)


def _read_layer(weight: Any, bias: Any, width: int | None = None) -> tuple[Array, Array | None]:
    if hasattr(weight, "weight"):
        raise TypeError("weight is a layer. Pass its .weight, and its .bias as bias.")
    matrix = read_logits(weight, "weight")
    if matrix.ndim != 2 or width not in (None, matrix.shape[1]) or not matrix.size:
        hint = " Pass its transpose." if matrix.ndim == 2 and matrix.shape[0] == width else ""
        shape = f"[vocab, {'width' if width is None else width}]"
        raise ValueError(f"weight must have shape {shape}, got {list(matrix.shape)}.{hint}")
    if len(matrix) > _core.MAX_VOCAB:
        raise ValueError(f"weight has {len(matrix)} tokens; the most is {_core.MAX_VOCAB}.")
    offsets = None if bias is None else read_logits(bias, "bias")
    if offsets is not None and offsets.shape != matrix.shape[:1]:
        raise ValueError(f"bias must have shape [{len(matrix)}], got {list(offsets.shape)}.")
    return matrix, offsets


@untraced
def head_logprobs(
    hidden: Any, weight: Any, tokens: Any, *, bias: Any = None, temperature: float = 1.0
) -> Any:
    """Return ``token_logprobs(hidden @ weight.T + bias, tokens)`` without holding those logits.

    It sums in float32, in one order, so a row's result depends neither on the other rows nor on the
    number of threads.

    Parameters
    ----------
    hidden : array, shape [..., width]
    weight : array, shape [vocab, width]
        The output matrix, as ``model.lm_head.weight`` holds it, in any floating type.
    tokens : integer array, shape ``hidden.shape[:-1]``
        A negative id is padding: it gives 0 and costs nothing.
    bias : array, shape [vocab], optional
    temperature : float

    Examples
    --------
    >>> import pydecode
    >>> pydecode.head_logprobs([[1.0, 0.0]], [[2.0, 5.0], [2.0, -5.0]], [1])
    array([-0.6931472], dtype=float32)
    """
    for name, value in (("hidden", hidden), ("weight", weight), ("bias", bias)):
        refuse_gradient("head_logprobs", name, value)
    states = read_logits(hidden, "hidden")
    width = states.shape[-1]
    matrix, offsets = _read_layer(weight, bias, width)
    offsets = None if offsets is None else as_float32(offsets)
    shape = states.shape[:-1]
    ids = read_targets(tokens, shape, len(matrix))
    temperature = read_temperature(temperature)

    open_blas()
    at_once = min(max(_VALUES_AT_ONCE // width, 128), 4096)
    wanted = np.flatnonzero(ids >= 0)
    result = np.zeros(len(ids), np.float32)
    for first in range(0, len(wanted), at_once):
        rows = wanted[first : first + at_once]
        part = as_float32(states[np.unravel_index(rows, shape) if shape else None]).reshape(-1)
        found = _core.head_logprobs(part, matrix, offsets, ids[rows], temperature)
        with np.errstate(over="ignore"):
            result[rows] = found
    if failed := np.flatnonzero(np.isnan(result)).tolist():
        raise LogitsError(
            f"row {failed[0]} has no log-probabilities: its logits hold NaN or +inf, or are all "
            "-inf. Check hidden, weight and bias for values that are not finite.",
            failed,
        )
    return like(hidden, result.reshape(shape))
