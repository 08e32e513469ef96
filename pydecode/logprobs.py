"""Log-probabilities of plain logits, in float32.

Each function takes logits as `sample` does. A `temperature` must be above 0. None has a gradient.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import (
    Array,
    is_tensor,
    like,
    read_integers,
    read_logits,
    refuse_gradient,
    to_numpy,
    untraced,
)
from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.logits import Logits, core_logits
from pydecode._inputs.per_row import check_counts, flatten, is_scalar
from pydecode._inputs.scalars import integer, real
from pydecode.errors import explain_rows
from pydecode.runtime import open_blas


@untraced
def log_softmax(
    logits: ArrayLike, *, out: ArrayLike | None = None, temperature: float = 1.0
) -> ArrayLike:
    """Return the log-probabilities of every token.

    Parameters
    ----------
    out : float32 array or tensor shaped like `logits`, optional
        Where to write them. It may be `logits` itself. If the call fails, it is left as it was.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.log_softmax([0.0, 0.0])
    array([-0.6931472, -0.6931472], dtype=float32)
    """
    array = _read("log_softmax", logits)
    if out is None:
        result = np.empty(array.shape, np.float32)
        return like(logits, _run(_core.log_softmax, array, temperature, result))
    target = _writable(out, array.shape)
    if target is None or _overlaps_partly(target, array):
        temporary = log_softmax(logits, temperature=temperature)
        out[...] = like(out, to_numpy("logits", temporary))
        return out
    has_several_rows = array.size > array.shape[-1]
    if has_several_rows:  # a later row must not fail after an earlier one is written
        _run(_core.check_rows, array, temperature)
    _run(_core.log_softmax, array, temperature, target)
    if is_tensor(out):
        out[..., :0] = 0  # an empty write, which tells autograd that the tensor changed
    return out


@untraced
def logsumexp(logits: ArrayLike, *, temperature: float = 1.0) -> ArrayLike:
    """Return each row's ``log(sum(exp(logits / temperature)))``.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.logsumexp([[0.0, 0.0], [1000.0, 0.0]]).tolist()
    [0.693..., 1000.0]
    """
    return like(logits, _run(_core.logsumexp, _read("logsumexp", logits), temperature))


@untraced
def entropy(logits: ArrayLike, *, temperature: float = 1.0) -> ArrayLike:
    """Return the entropy of each row's softmax, in nats.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.entropy([[5.0, 5.0], [0.0, float("-inf")]])
    array([0.6931472, 0.       ], dtype=float32)
    """
    return like(logits, _run(_core.entropy, _read("entropy", logits), temperature))


@untraced
def token_logprobs(logits: ArrayLike, tokens: ArrayLike, *, temperature: float = 1.0) -> ArrayLike:
    """Return the log-probability of one token in each row.

    A negative id is padding: it gives 0, and its row is not read.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.token_logprobs([[0.0, 0.0], [1.0, 2.0]], [1, -100])
    array([-0.6931472,  0.       ], dtype=float32)
    """
    array = _read("token_logprobs", logits)
    ids = read_targets(tokens, array.shape[:-1], array.shape[-1])
    return like(logits, _run(_core.token_logprobs, array, temperature, ids))


@untraced
def top_logprobs(
    logits: ArrayLike, k: int, *, temperature: float = 1.0
) -> tuple[ArrayLike, ArrayLike]:
    """Return each row's `k` best tokens and their log-probabilities, best first.

    Examples
    --------
    >>> import pydecode
    >>> tokens, logprobs = pydecode.top_logprobs([1.0, 3.0, 2.0], 2)
    >>> tokens, logprobs.round(2)
    (array([1, 2]), array([-0.41, -1.41], dtype=float32))
    """
    array = _read("top_logprobs", logits)
    k = integer("k", k, 0, array.shape[-1])
    tokens, values = _run(_core.top_logprobs, array, temperature, k)
    return like(logits, tokens), like(logits, values)


@untraced
def guided_logits(
    logits: ArrayLike, negative_logits: ArrayLike, guidance_scale: float | ArrayLike
) -> ArrayLike:
    """Return ``u + guidance_scale * (c - u)``, with c and u the log-softmaxes of the two.

    This is classifier-free guidance, for a loop of your own. The scale may be one per row. A token
    that is -inf in `logits` stays so.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> guided = pydecode.guided_logits(np.log([0.5, 0.5]), np.log([0.8, 0.2]), 2)
    >>> pydecode.probs(guided).round(2)
    array([0.2, 0.8], dtype=float32)
    """
    array = _read("guided_logits", logits)
    refuse_gradient("guided_logits", "negative_logits", negative_logits)
    negative = read_logits(negative_logits, "negative_logits")
    if negative.shape != array.shape:
        raise ValueError(
            f"negative_logits must have the shape of logits, {array.shape}, got {negative.shape}."
        )
    rows = math.prod(array.shape[:-1])
    read_scale = OPTIONS["guidance_scale"].check
    if is_scalar(guidance_scale):
        scales = [read_scale(guidance_scale)] * rows
    else:
        scales = [read_scale(scale) for scale in flatten(guidance_scale)]
    check_counts({"guidance_scale": len(scales)}, rows)
    return like(logits, guide(array, negative, scales))


def guide(
    logits: Logits | Array, negative: Logits | Array, scales: list[float], least: float = 0.0
) -> Array:
    """Do `guided_logits`, and ban the tokens with under `least` of the best one's probability."""
    try:
        return _core.guide(
            core_logits(logits), core_logits(negative), np.array(scales, np.float32), least
        )
    except _core.RowError as error:
        raise explain_rows(error) from None


def read_targets(tokens: ArrayLike, shape: tuple[int, ...], vocab: int) -> Array:
    """Return one token id for each row, as a vector."""
    ids = read_integers("tokens", tokens)
    if ids.shape != shape:
        raise ValueError(f"tokens must have shape {shape}, one id for each row, got {ids.shape}.")
    if ids.size and ids.max() >= vocab:
        raise ValueError(
            f"token id {ids.max()} in tokens is outside the vocabulary, which has {vocab} tokens."
        )
    return ids.reshape(-1)


def read_temperature(temperature: object) -> float:
    """Return a temperature at which log-probabilities exist."""
    value = real("temperature", temperature)
    if not 0 < value < math.inf:
        raise ValueError(f"temperature must be finite and above 0 for logprobs, got {value:g}.")
    return value


def _read(function: str, logits: ArrayLike) -> Array:
    """Read the logits of the public `function` of this name."""
    refuse_gradient(function, "logits", logits)
    return read_logits(logits)


def _overlaps_partly(target: Array, source: Array) -> bool:
    """Say whether writing to `target` could change values of `source` that are yet to be read."""
    if not np.may_share_memory(target, source):
        return False
    is_same_view = target.__array_interface__ == source.__array_interface__
    return not is_same_view


def _writable(out: ArrayLike, shape: tuple[int, ...]) -> Array | None:
    """Check `out`, and return its memory if the core can write there directly."""
    float32 = sys.modules["torch"].float32 if is_tensor(out) else np.float32
    if not (is_tensor(out) or isinstance(out, np.ndarray)) or out.dtype != float32:
        got = getattr(out, "dtype", type(out).__name__)
        raise TypeError(f"out must be a float32 array or tensor, got {got}.")
    if tuple(out.shape) != shape:
        raise ValueError(f"out must have the shape of logits, {shape}, got {tuple(out.shape)}.")
    refuse_gradient("log_softmax", "out", out)
    if is_tensor(out) and not out.is_cpu:
        return None
    array: Array = out.detach().numpy() if is_tensor(out) else out
    if not array.flags.writeable:
        raise ValueError("out is read-only. Pass an array that can be written.")
    return array if array.flags.carray else None


def _run(
    function: Callable[..., Any], array: Array, temperature: object, *arguments: object
) -> Any:
    """Call one of the core's functions of logits and a temperature, and word its failure."""
    open_blas()
    try:
        return function(array, read_temperature(temperature), *arguments)
    except _core.RowError as error:
        raise explain_rows(error) from None
