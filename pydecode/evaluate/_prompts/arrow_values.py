"""Turning the values of an Arrow type into JSON's.

Arrow gives each object of a column the keys of all the others, as nulls. The column's type tells
those from the nulls that were written: in a list, a map or JSON text, a null is always the user's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_DEPTH
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.json_values import as_json

LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)

# Takes a value that is not null, as `to_pylist` gives it.
Converter = Callable[[Any], object]


def converter_for(data_type: pa.DataType, depth: int = 0) -> Converter:
    """Return the function that turns a value of this type into JSON's."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested too deeply: the most is {MAX_DEPTH} levels.")
    if isinstance(data_type, pa.JsonType):
        return json_files.parse
    if isinstance(data_type, pa.BaseExtensionType) and pa.types.is_nested(data_type.storage_type):
        return converter_for(data_type.storage_type, depth)
    if isinstance(data_type, pa.DictionaryType | pa.RunEndEncodedType):
        return converter_for(data_type.value_type, depth)
    if isinstance(data_type, pa.StructType):
        return _struct_converter(data_type, depth)
    if isinstance(data_type, pa.MapType):
        return functools.partial(_convert_map, converter_for(data_type.item_type, depth + 1))
    if isinstance(data_type, LIST_TYPES):
        return functools.partial(_convert_list, converter_for(data_type.value_type, depth + 1))
    # `to_pylist` widens these. Narrowed again, each gives its shortest decimal.
    if data_type == pa.float16():
        return lambda number: as_json(np.float16(number))
    if data_type == pa.float32():
        return lambda number: as_json(np.float32(number))
    return as_json


def _struct_converter(struct_type: pa.StructType, depth: int) -> Converter:
    """Return a converter that drops the keys which Arrow filled in."""
    converters = {}
    for field in struct_type:
        if field.name in converters:
            raise ValueError(f"two fields of its objects are named {show(field.name)}. Keep one.")
        converters[field.name] = converter_for(field.type, depth + 1)
    # A key that has no value in any row was not filled in from another row. In a chat message it
    # may still come from another role's message, and means nothing.
    written_nulls = set()
    if "role" not in converters:
        written_nulls = {field.name for field in struct_type if field.type == pa.null()}

    def convert(struct: dict[str, object]) -> dict[str, object]:
        converted = {}
        for key, value in struct.items():
            if value is not None:
                converted[key] = converters[key](value)
            elif key in written_nulls:
                converted[key] = None
        return converted

    return convert


def _convert_list(convert: Converter, items: list[object]) -> list[object]:
    return [None if item is None else convert(item) for item in items]


def _convert_map(convert: Converter, pairs: list[tuple[object, object]]) -> dict[str, object]:
    return json_files.without_repeats(
        [(str(as_json(key)), None if item is None else convert(item)) for key, item in pairs]
    )
