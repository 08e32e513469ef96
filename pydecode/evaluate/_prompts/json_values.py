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
    return _scalar_as_json(value, depth)


def _scalar_as_json(value: object, depth: int) -> object:
    """Convert the numbers, dates and marks of a gap that JSON lacks, and tensors."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, np.float16 | np.float32):
        return float(str(value))  # 0.7, as it was written, and not 0.699999988
    if isinstance(value, np.datetime64 | np.timedelta64) and "[ns]" in value.dtype.name:
        value = value.astype(value.dtype.name.replace("ns", "us"))  # or it gives a bare integer
    if isinstance(value, datetime.datetime) and value.isoformat().endswith("T00:00:00"):
        return value.date().isoformat()  # Arrow and pandas read a date as its midnight
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):  # pandas has a subclass, which it spells otherwise
        return str(datetime.timedelta(value.days, value.seconds, value.microseconds))
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), depth + 1)
    return value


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
