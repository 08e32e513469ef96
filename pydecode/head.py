"""Log-probabilities straight from hidden states."""

from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import as_float32, like, read_logits, refuse_gradient, untraced
from pydecode.errors import LogitsError
from pydecode.logprobs import read_targets, read_temperature
from pydecode.runtime import open_blas

# How many values of the hidden states are copied at a time: 8 MiB of them.
_VALUES_AT_ONCE = 2**21


@untraced
def head_logprobs(
    hidden: Any, weight: Any, tokens: Any, *, bias: Any = None, temperature: float = 1.0
) -> Any:
    """Return ``token_logprobs(hidden @ weight.T + bias, tokens)`` without holding those logits.

    It works in float32 tiles of one shape, so a row's result depends neither on how many rows
    follow it nor on the number of threads. Its place in the batch can change the last bits,
    because BLAS adds in another order there. Fewer than 128 rows take as long as 128.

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
    states, matrix = read_logits(hidden, "hidden"), read_logits(weight, "weight")
    width = states.shape[-1]
    if matrix.ndim != 2 or matrix.shape[1] != width or not matrix.size:
        hint = " Pass its transpose." if matrix.ndim == 2 and matrix.shape[0] == width else ""
        raise ValueError(
            f"weight must have shape [vocab, {width}], got {list(matrix.shape)}.{hint}"
        )
    if len(matrix) > _core.MAX_VOCAB:
        raise ValueError(f"weight has {len(matrix)} tokens; the most is {_core.MAX_VOCAB}.")
    offsets = None if bias is None else read_logits(bias, "bias")
    if offsets is not None and offsets.shape != matrix.shape[:1]:
        raise ValueError(f"bias must have shape [{len(matrix)}], got {list(offsets.shape)}.")
    offsets = None if offsets is None else as_float32(offsets)
    shape = states.shape[:-1]
    ids = read_targets(tokens, shape, len(matrix))
    temperature = read_temperature(temperature)

    open_blas()
    tile = _core.HEAD_ROWS
    at_once = min(max(_VALUES_AT_ONCE // width // tile, 1), 32) * tile
    wanted = np.flatnonzero(ids >= 0)
    result = np.zeros(len(ids), np.float32)
    for first in range(0, len(wanted), at_once):
        rows = wanted[first : first + at_once]
        padded = np.zeros((-(-len(rows) // tile) * tile, width), np.float32)
        padded[: len(rows)] = as_float32(states[np.unravel_index(rows, shape) if shape else None])
        found = _core.head_logprobs(padded.reshape(-1), matrix, offsets, ids[rows], temperature)
        with np.errstate(over="ignore"):
            result[rows] = found
    if failed := np.flatnonzero(np.isnan(result)).tolist():
        raise LogitsError(
            f"row {failed[0]} has no log-probabilities: its logits hold NaN or +inf, or are all "
            "-inf. Check hidden, weight and bias for values that are not finite.",
            failed,
        )
    return like(hidden, result.reshape(shape))
