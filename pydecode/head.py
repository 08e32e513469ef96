"""Tokens and log-probabilities straight from hidden states."""

import functools

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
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
    def __init__(self, weight: ArrayLike, bias: ArrayLike | None = None) -> None:
        matrix, offsets = _read_layer(weight, bias)
        # The core takes both in one dtype. Half precision stays so, and all else becomes float32.
        stays_half = matrix.itemsize == 2 and (offsets is None or offsets.dtype == matrix.dtype)

        def snapshot(array: Array) -> Array:
            return np.array(array if stays_half else as_float32(array), order="C")

        self._layer = SketchedLayer(
            snapshot(matrix), None if offsets is None else snapshot(offsets), get_num_threads
        )

    @untraced
    def __call__(self, hidden: ArrayLike) -> ArrayLike:
        """Return a stand-in for the logits of hidden states, ``[..., width]``.

        Any function of pydecode's that takes logits takes it, and computes what it needs.
        """
        states = read_logits(hidden, "hidden")
        width = self._layer.weight.shape[1]
        if states.shape[-1] != width:
            raise ValueError(
                f"hidden must have shape [..., {width}], got {list(states.shape)}. Pass what the "
                "output layer reads: the last hidden state, after the final norm."
            )
        snapshot = np.array(as_float32(states), order="C")
        wrap = functools.partial(like, hidden)
        return HeadLogits(self._layer, snapshot, wrap=wrap, source=hidden)

    @untraced
    def logits(self, hidden: ArrayLike) -> ArrayLike:
        """Return ``hidden @ weight.T + bias`` in float32, as the kind of array that `hidden` is.

        A row's bits depend neither on the other rows nor on the number of threads.
        """
        refuse_gradient("Head.logits", "hidden", hidden)
        return self(hidden).computed()

    def __repr__(self) -> str:
        vocab, width = self._layer.weight.shape
        return f"<Head of {vocab} tokens and width {width}>"

    def __reduce__(self) -> tuple[type["Head"], tuple[Array, ...]]:
        weight = as_float32(self._layer.weight)
        if self._layer.bias is None:
            return Head, (weight,)
        return Head, (weight, as_float32(self._layer.bias))


def _read_layer(
    weight: object, bias: object, width: int | None = None
) -> tuple[Array, Array | None]:
    """Return an output layer's weight and bias, checked against any `width` of hidden states."""
    if hasattr(weight, "weight"):
        raise TypeError("weight is a layer. Pass its .weight, and its .bias as bias.")
    matrix = read_logits(weight, "weight")
    if matrix.ndim != 2 or not matrix.size or (width is not None and matrix.shape[1] != width):
        hint = " Pass its transpose." if matrix.ndim == 2 and matrix.shape[0] == width else ""
        expected = "[vocab, width]" if width is None else f"[vocab, {width}]"
        raise ValueError(f"weight must have shape {expected}, got {list(matrix.shape)}.{hint}")
    vocab = len(matrix)
    if vocab > _core.MAX_VOCAB:
        raise ValueError(f"weight has {vocab} tokens; the most is {_core.MAX_VOCAB}.")
    if bias is None:
        return matrix, None
    offsets = read_logits(bias, "bias")
    if offsets.shape != (vocab,):
        raise ValueError(f"bias must have shape [{vocab}], got {list(offsets.shape)}.")
    return matrix, offsets


@untraced
def head_logprobs(
    hidden: ArrayLike,
    weight: ArrayLike,
    tokens: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    temperature: float = 1.0,
) -> ArrayLike:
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
    batch_shape = states.shape[:-1]
    width = states.shape[-1]
    matrix, offsets = _read_layer(weight, bias, width)
    if offsets is not None:
        offsets = as_float32(offsets)
    targets = read_targets(tokens, batch_shape, len(matrix))
    temperature = read_temperature(temperature)

    open_blas()
    rows_at_once = min(max(_VALUES_AT_ONCE // width, 128), 4096)
    unpadded_rows = np.flatnonzero(targets >= 0)
    logprobs = np.zeros(len(targets), np.float32)
    for start in range(0, len(unpadded_rows), rows_at_once):
        rows = unpadded_rows[start : start + rows_at_once]
        # A reshape to [rows, width] could copy all the states, so they are picked in their shape.
        chunk = states[np.unravel_index(rows, batch_shape)] if batch_shape else states
        flat_chunk = as_float32(chunk).reshape(-1)
        in_float64 = _core.head_logprobs(flat_chunk, matrix, offsets, targets[rows], temperature)
        with np.errstate(over="ignore"):
            logprobs[rows] = in_float64
    failed = np.flatnonzero(np.isnan(logprobs)).tolist()
    if failed:
        raise LogitsError(
            f"row {failed[0]} has no log-probabilities: its logits hold NaN or +inf, or are all "
            "-inf. Check hidden, weight and bias for values that are not finite.",
            failed,
        )
    return like(hidden, logprobs.reshape(batch_shape))
