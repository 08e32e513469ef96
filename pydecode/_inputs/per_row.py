"""What users pass for each row of a batch: token ids and numbers."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, view_integers
from pydecode._inputs.limits import check_depth
from pydecode._inputs.scalars import integer, plain, show

UINT64_MAX = 2**64 - 1


def token_rows(name: str, value: object) -> list[Array]:
    """Return each row's ids without padding. A flat list is one row; None or [] gives none."""
    if value is None:
        return []
    if hasattr(value, "shape") and getattr(value, "dtype", None) != np.dtype(object):
        parts = _rows_of_array(name, value)
    else:
        parts = _items_of_list(name, value)
    if any(part.ndim == 0 for part in parts):
        raise TypeError(f"{name} mixes single ids with lists. Pass one list of ids for each row.")
    rows = []
    for part in parts:
        if part.ndim == 1:
            rows.append(_without_padding(name, part))
        else:  # an item of a list may hold several rows
            rows.extend(token_rows(name, part))
    return rows


def _rows_of_array(name: str, value: object) -> list[Array]:
    """Return the vectors along an array's last axis."""
    array = view_integers(name, value)
    if array.ndim == 0:
        raise TypeError(f"{name} must be a list of token ids, got {show(array.tolist())}.")
    if array.shape == (0,):
        return []
    return list(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]))


def _items_of_list(name: str, value: object) -> list[Array]:
    """Return each item of a list, or of another iterable, as an array. A flat list is one item."""
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        hint = ""
        if isinstance(value, str):
            hint = " Encode text with the tokenizer first."
        elif isinstance(value, Mapping):
            hint = " Pass its input_ids."
        raise TypeError(f"{name} must be lists of token ids, got {show(value)}.{hint}")
    items = value if isinstance(value, list | tuple | range) else list(value)
    if items and is_scalar(items[0]):
        items = [items]
    for item in items:
        if isinstance(item, range):  # it may be far too long to make an array of
            _check_length(name, len(item))
    return [view_integers(name, item) for item in items]


def is_scalar(value: object) -> bool:
    """Say whether this is one value rather than a list or array of them."""
    if hasattr(value, "ndim"):
        return bool(value.ndim == 0)
    return not isinstance(value, list | tuple | range)


def _without_padding(name: str, row: Array) -> Array:
    """Return a row as int64 without its negative ids, checked against the core's limits."""
    if row.size == 0:
        return np.empty(0, np.int64)
    if row.size > _core.MAX_HISTORY:  # counted in chunks, to refuse it without a copy
        length = 0
        for chunk in np.array_split(row, row.size // _core.MAX_HISTORY + 1):
            length += int(np.count_nonzero(chunk >= 0))
            _check_length(name, length)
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


def flatten(values: object) -> list[Any]:
    """Return the items of an array or nested list, in order."""
    items = list(plain(values))
    if all(map(is_scalar, items)):
        return items
    check_depth("a list of values", items)
    flat = []
    for item in items:
        if is_scalar(item):
            flat.append(item)
        else:
            flat.extend(flatten(item))
    return flat


def unsigned(name: str, value: object, high: int = UINT64_MAX) -> Array:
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
            noun = "row" if count == 1 else "rows"
            raise ValueError(
                f"{name} is given for {count} {noun}, but the batch has {rows}. "
                "Pass one for each row."
            )
