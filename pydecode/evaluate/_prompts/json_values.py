"""The values of Python, NumPy and pandas, as a JSONL file of the same rows would hold them."""

import datetime
import decimal
import math
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from pydecode._inputs.limits import MAX_DEPTH
from pydecode._inputs.scalars import plain

PANDAS_INDEX = "__index_level_"  # how the columns begin in which pandas stores a nameless index
EXACT_INTEGERS = 2**53  # a float64 holds every integer below this


def as_json(value: object, depth: int = 0) -> object:
    """Return a value in JSON's types at any depth. One that JSON has no form for stays as it is."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_DEPTH + 1:  # a row, and the deepest field that it may have
        raise ValueError(f"it is nested too deeply: the most is {MAX_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {plain(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [as_json(item, depth + 1) for item in value]
    return _library_value_as_json(value, depth)


def _library_value_as_json(value: object, depth: int) -> object:
    """Convert a missing value, a number, a time or a tensor of a type that JSON does not have."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, np.float16 | np.float32):
        return float(str(value))  # 0.7, as it was written, and not 0.699999988
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _time_as_text(value)
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        # Of nanoseconds, `tolist` gives a bare integer. Of microseconds, it gives Python's type.
        value = value.astype(value.dtype.name.replace("[ns]", "[us]"))
    if hasattr(value, "tolist"):  # NumPy's scalars, and tensors
        return as_json(value.tolist(), depth + 1)
    return value


def _time_as_text(value: datetime.date | datetime.time | datetime.timedelta) -> str:
    if isinstance(value, datetime.timedelta):  # pandas has a subclass, which it spells otherwise
        return str(datetime.timedelta(value.days, value.seconds, value.microseconds))
    # Arrow and pandas read a plain date as its midnight.
    return value.isoformat().removesuffix("T00:00:00")


def each_as_json(values: Iterable[object]) -> Iterator[object]:
    """Yield each value in JSON's types, or the `ValueError` that says why it cannot be."""
    for value in values:
        try:
            yield as_json(value)
        except ValueError as error:
            yield error


def without_null_keys(value: Any) -> Any:
    """Return a JSON value whose objects have lost the keys that hold a null."""
    if isinstance(value, dict):
        return {key: without_null_keys(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_null_keys(item) for item in value]
    return value


def is_gap(value: object) -> bool:
    """Say whether a value is a null, or the NaN that stands for one in a data frame."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_whole(number: float) -> bool:
    """Say whether a float may have been an integer, and is small enough to tell which."""
    return number.is_integer() and abs(number) < EXACT_INTEGERS
