"""What users pass for each row of a batch: token ids and numbers."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, view_integers
from pydecode._inputs.limits import check_depth
from pydecode._inputs.scalars import integer, plain, show

UINT64_MAX = 2**64 - 1


def token_rows(name: str, value: Any) -> list[Array]:
    """Return each row's ids without padding. A flat list is one row; None or [] gives none."""
    if value is None:
        return []
    if hasattr(value, "shape") and getattr(value, "dtype", None) != np.dtype(object):
        array = view_integers(name, value)
        if array.ndim == 0:
            raise TypeError(f"{name} must be a list of token ids, got {show(array.tolist())}.")
        if array.shape == (0,):
            return []
        rows = list(array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1]))
    elif isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        hint = " Encode text with the tokenizer first." if isinstance(value, str) else ""
        hint = " Pass its input_ids." if isinstance(value, Mapping) else hint
        raise TypeError(f"{name} must be lists of token ids, got {show(value)}.{hint}")
    else:
        items = value if isinstance(value, list | tuple | range) else list(value)
        if items and is_scalar(items[0]):
            items = [items]
        for item in items:
            _check_length(name, len(item) if isinstance(item, range) else 0)
        rows = [view_integers(name, item) for item in items]
    if any(row.ndim == 0 for row in rows):
        raise TypeError(f"{name} mixes single ids with lists. Pass one list of ids for each row.")
    nested = (token_rows(name, row) if row.ndim > 1 else [_clean(name, row)] for row in rows)
    return [row for some in nested for row in some]


def is_scalar(value: Any) -> bool:
    """Say whether this is one value rather than a list or array of them."""
    if hasattr(value, "ndim"):
        return bool(value.ndim == 0)
    return not isinstance(value, list | tuple | range)


def _clean(name: str, row: Array) -> Array:
    if row.size == 0:
        return np.empty(0, np.int64)
    if row.size > _core.MAX_HISTORY:  # counted in pieces, to refuse it without a copy
        pieces = np.array_split(row, row.size // _core.MAX_HISTORY + 1)
        for length in itertools.accumulate(np.count_nonzero(piece >= 0) for piece in pieces):
            _check_length(name, int(length))
    if row.min() < 0:
        row = row[row >= 0]
    if row.size and row.max() >= _core.MAX_VOCAB:
        raise ValueError(
            f"token id {row.max()} in {name} is outside the vocabulary, which can hold at most "
            f"{_core.MAX_VOCAB} tokens."
        )
    return row.astype(np.int64, copy=False)


def _check_length(name: str, length: int) -> None:
    if length > _core.MAX_HISTORY:
        raise ValueError(f"a row of {name} is too long: the most is {_core.MAX_HISTORY} tokens.")


def flatten(values: Any) -> list[Any]:
    """Return the items of an array or nested list, in order."""
    items = list(plain(values))
    if all(map(is_scalar, items)):
        return items
    check_depth("a list of values", items)
    return [one for item in items for one in ([item] if is_scalar(item) else flatten(item))]


def unsigned(name: str, value: Any, high: int = UINT64_MAX) -> Array:
    """Return one number as a 0-d uint64 array, or one for each row as a vector."""
    if is_scalar(value):
        return np.array(integer(name, value, 0, high), np.uint64)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
        for extreme in (value.min(), value.max()):
            integer(name, extreme, 0, high)
        return value.astype(np.uint64).reshape(-1)
    return np.array([integer(name, item, 0, high) for item in flatten(value)], np.uint64)


def check_counts(counts: Mapping[str, int], rows: int) -> None:
    """Refuse a per-row argument that does not have one value for each row."""
    for name, count in counts.items():
        if count != rows:
            raise ValueError(
                f"{name} is given for {count} row{'s' * (count != 1)}, but the batch has {rows}. "
                "Pass one for each row."
            )
