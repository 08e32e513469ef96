"""NumPy, torch, JAX and DLPack arrays in; the caller's kind out."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.scalars import show

Array = NDArray[Any]
_P = ParamSpec("_P")
_R = TypeVar("_R")

# What the core reads as it is.
NATIVE_FLOATS = frozenset(map(np.dtype, (np.float32, np.float16, np.float64)))


class _Bfloat16(np.ndarray[Any, Any]):
    """NumPy has no bfloat16, so the core takes its bits as uint16. This marks them."""


class Pending:
    """Logits that have not been computed. Whatever reads them as an array computes them."""

    wrap: Callable[[Array], ArrayLike]  # gives a result the kind of array that they would be
    source: ArrayLike | None  # the caller's hidden states, if they come from any

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the logits."""
        raise NotImplementedError

    def computed(self) -> ArrayLike:
        """Return the logits."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> ArrayLike:
        """Return some rows, which are still pending if they can be."""
        raise NotImplementedError


def is_tensor(value: object) -> bool:
    """Say whether this is a torch tensor, without importing torch."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and isinstance(value, tensor)


def untraced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make ``torch.compile`` call a function as it is, and not translate its NumPy to torch."""
    # Once torch's compiler is imported, this holds the function as `compiler.disable` wraps it.
    # Stored runs hash the names in this closure, where a user's stage calls such a function.
    disabled: list[Callable[_P, _R]] = []

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not disabled:
            if not hasattr(sys.modules.get("torch._dynamo"), "disable"):  # nothing is compiled yet
                return function(*args, **kwargs)
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def _from_dlpack(value: ArrayLike) -> ArrayLike:
    """Return another library's array as NumPy's or torch's. Anything else passes."""
    if isinstance(value, np.ndarray) or is_tensor(value) or not hasattr(value, "__dlpack__"):
        return value
    if hasattr(value, "__array__"):
        with contextlib.suppress(TypeError):  # as from an array on a GPU
            return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        # NumPy's DLPack has no bfloat16 and no GPU; torch's has both.
        if not find_spec("torch"):
            raise
        return import_module("torch").from_dlpack(value)


def to_numpy(name: str, value: ArrayLike) -> Array:
    """Return any array or nested list as a NumPy array, sharing its memory where possible."""
    value = _from_dlpack(value)
    if is_tensor(value):
        return np.asarray(value.numpy(force=True))
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost. Use its .filled().")
    try:
        return np.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of {name} must all have the same length.") from None


def read_logits(logits: ArrayLike, name: str = "logits") -> Array:
    """Return logits as an array that the core reads, without a copy where it can."""
    is_native = type(logits) is np.ndarray and logits.dtype in NATIVE_FLOATS
    if is_native and logits.ndim and logits.shape[-1] <= _core.MAX_VOCAB:
        ready: Array = logits
        return ready
    if isinstance(logits, _Bfloat16):
        return logits
    if isinstance(logits, Pending):
        logits = logits.computed()
    if isinstance(logits, list | tuple) and logits:
        logits = _stacked(name, logits)
    if hasattr(logits, "logits"):
        if callable(logits):
            raise TypeError(f"{name} is a Head. Call it on hidden states: head(hidden).")
        raise TypeError(
            f"{name} is a model's whole output. Pass its .logits, for one step .logits[:, -1]."
        )
    logits = _from_dlpack(logits)
    if is_tensor(logits):
        torch = sys.modules["torch"]
        if logits.dtype == torch.bfloat16:
            # NumPy has no such dtype, so the bits travel as uint16, in a class that says so.
            bits = logits.detach().view(torch.int16).numpy(force=True)
            return _refusing_a_scalar(name, bits.view(np.uint16, _Bfloat16))
        if logits.dtype.is_floating_point and logits.dtype.itemsize == 1:  # NumPy has no float8
            logits = logits.float()
    array = to_numpy(name, logits)
    if array.ndim and array.shape[-1] > _core.MAX_VOCAB:  # before any copy
        raise ValueError(
            f"the last axis of {name} is the vocabulary, which can hold at most "
            f"{_core.MAX_VOCAB} tokens, got {array.shape[-1]}."
        )
    if array.dtype not in NATIVE_FLOATS:
        array = _in_core_dtype(name, array, type(logits))
    return _refusing_a_scalar(name, array)


def _stacked(name: str, parts: Sequence[object]) -> ArrayLike:
    """Stack a list of tensors, and refuse the tuple that a model returns. Other lists pass."""
    first_shape = getattr(parts[0], "shape", ())
    if len(first_shape) > 1 and any(getattr(part, "shape", None) != first_shape for part in parts):
        raise TypeError(
            f"{name} is a {type(parts).__name__} of unlike parts, such as logits and a loss. "
            "Pass the logits alone: for the next token, of shape [rows, vocab]."
        )
    if all(map(is_tensor, parts)):
        return sys.modules["torch"].stack(list(parts))
    return parts


def _in_core_dtype(name: str, array: Array, passed_type: type) -> Array:
    """Return an array whose dtype is none of `NATIVE_FLOATS` in one that the core reads."""
    if array.dtype.name == "bfloat16":  # of ml_dtypes, which JAX uses
        return array.view(np.uint16, _Bfloat16)
    if array.dtype.kind in "iuf" or array.dtype.name.startswith("float"):
        with np.errstate(over="ignore"):
            return array.astype(np.float32)
    raise TypeError(
        f"{name} must be an array of real numbers, got {passed_type.__name__} of {array.dtype}."
    )


def pending_or_array(logits: ArrayLike, name: str = "logits") -> Pending | Array:
    """Do `read_logits`, but leave pending ones as they are."""
    return logits if isinstance(logits, Pending) else read_logits(logits, name)


def as_float32(array: Array) -> Array:
    """Return an array that the core reads as float32."""
    if array.dtype == np.uint16:  # the bits of bfloat16, which are the upper half of a float32
        return (np.asarray(array).astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def _refusing_a_scalar(name: str, array: Array) -> Array:
    """Return an array that has at least one axis, or refuse it."""
    if array.ndim == 0:
        raise ValueError(f"{name} must have the shape [..., vocab], got a single number.")
    return array


def read_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Return a mask with one row for each row of logits of this shape."""
    if mask is None:
        return None
    array = to_numpy("mask", mask)
    vocab = shape[-1]
    is_packed = array.dtype.kind in "iu" and array.dtype.itemsize == 4
    if not is_packed and array.dtype != np.bool_:
        raise TypeError(
            f"mask must be booleans (True allows) or a packed int32 bitmask, got {array.dtype}. "
            "For zeros and ones, pass mask != 0."
        )
    if array.ndim == 0 or (not is_packed and array.shape[-1] != vocab):
        raise ValueError(f"mask has shape {array.shape}, but logits has shape {shape}.")
    if is_packed and _has_a_flag_per_token(array, vocab):
        raise ValueError(
            "an int32 mask is read as a packed bitmask, 32 tokens to a number, but this one has "
            "a 0 or 1 for each token. Pass mask != 0."
        )
    if not array.dtype.isnative:
        array = array.astype(np.uint32)
    if array.shape[:-1] == shape[:-1]:
        return array
    if array.size == array.shape[-1]:  # one row serves all
        return np.broadcast_to(array.reshape(-1), shape[:-1] + array.shape[-1:])
    raise ValueError(
        f"mask has shape {array.shape}, but logits has shape {shape}. Pass one row of the mask "
        "for each row of logits, or one for all."
    )


def _has_a_flag_per_token(mask: Array, vocab: int) -> bool:
    """Say whether an integer mask is far too long for a bitmask, and holds only zeros and ones."""
    is_far_too_long = mask.shape[-1] > max(vocab // 2, 1)
    return is_far_too_long and mask.size > 0 and not (mask >> 1).any()


def view_integers(name: str, value: ArrayLike) -> Array:
    """Return an array or nested list of integers as an array, of whatever integer type it has."""
    array = to_numpy(name, value)
    if array.dtype.kind == "O" and all(type(item) is int for item in array.flat):
        raise ValueError(f"{name} holds an integer that is far too large.")
    if array.size and array.dtype.kind not in "iu":
        hint = " Encode text with the tokenizer first." if array.dtype.kind in "US" else ""
        raise TypeError(f"{name} must hold integers, got {show(value)}.{hint}")
    return array


def read_integers(name: str, value: ArrayLike) -> Array:
    """Return an array or nested list of integers as int64."""
    array = view_integers(name, value)
    if array.dtype.kind == "u" and array.size and array.max() >= 2**63:
        raise ValueError(f"{name} holds {array.max()}, which is far too large.")
    return array.astype(np.int64, copy=False)


def like(source: ArrayLike, result: ArrayLike) -> ArrayLike:
    """Return a result as the kind of array that `source` is, on its device."""
    if is_tensor(source):
        tensor = sys.modules["torch"].from_numpy(np.asarray(result))
        return tensor if source.is_cpu else tensor.to(source.device)
    if isinstance(source, Pending):
        return source.wrap(np.asarray(result))
    return result[()] if result.ndim == 0 else result  # a scalar in place of a 0-d array


class HostBuffer:
    """Brings each step's logits from a GPU into one pinned buffer, which the next step reuses."""

    _buffer: Any = None  # a tensor of bytes

    def __call__(self, output: ArrayLike) -> ArrayLike:
        """Return a model's output in the host's memory. Only a tensor can lie elsewhere."""
        if not is_tensor(output) or output.is_cpu:
            return output
        if not output.is_cuda:
            return output.cpu()
        if self._buffer is None or len(self._buffer) < output.nbytes:
            torch = sys.modules["torch"]
            with torch.inference_mode(False):
                self._buffer = torch.empty(
                    output.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True
                )
        pinned = self._buffer[: output.nbytes].view(output.dtype).view(output.shape)
        return pinned.copy_(output.detach())


def refuse_gradient(function: str, name: str, value: Any) -> None:
    """Refuse a tensor whose gradient the caller may be counting on."""
    if isinstance(value, Pending):
        name = "hidden"
        value = value.source
    if is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            f"{function} has no gradient, but {name} requires one. Pass {name}.detach(), call it "
            "under torch.no_grad(), or use torch's own function for training."
        )


def common_length(first: Array, second: Array) -> int:
    """Count the items with which two vectors both begin."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
