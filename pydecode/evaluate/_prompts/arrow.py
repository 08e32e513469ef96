"""The rows of Arrow's record batches, as a JSONL file of the same rows would hold them.

Arrow gives each object of a column the keys of all the others, as nulls. The column's type tells
those from the nulls that were written: in a list, a map or JSON text, a null is always the user's.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]
import pyarrow.compute as pc  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS, MAX_DEPTH
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import Sparse, check_columns
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, as_json, is_gap, is_whole

ROWS_AT_ONCE = 256
TOO_LONG = f"it has more than {MAX_CHARACTERS} characters. Shorten or remove it."
BYTES_A_CHARACTER = 4  # at the most, in UTF-8
_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)

Convert = Callable[[Any], Any]
TableRows = Iterator[Sparse | ValueError]


def stream_rows(source: Any) -> TableRows:
    """Yield the rows of anything that offers Arrow's stream of batches."""
    if isinstance(source, pa.Table):
        integers = integer_columns(source.schema, lambda name: source[name].chunks)
        return rows(source.schema, source.to_batches(ROWS_AT_ONCE), integers)
    reader = pa.RecordBatchReader.from_stream(source)
    return rows(reader.schema, reader)


def column_rows(name: str, column: Any) -> TableRows:
    """Yield each cell of a column as a row that has just that field."""
    return stream_rows(pa.table({name: column}))


def rows(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], integers: Collection[str] = ()
) -> TableRows:
    """Yield each row or why it cannot be read, up to the first that is too long.

    The columns `integers` hold those as floats.
    """
    check_columns(schema.names)
    converters: dict[str, Convert] = {}
    for field in schema:
        if not field.name.startswith(PANDAS_INDEX):
            with json_files.blame(f"the column {show(field.name)}"):
                converters[field.name] = int if field.name in integers else _converter(field.type)
    counters = _counting_indices(schema)
    for batch in batches:
        for piece in pieces(batch):
            if piece is None:
                yield ValueError(TOO_LONG)
                return
            for stored in _python_rows(piece):
                counted = {name: next(counter) for name, counter in counters.items()}
                try:
                    cells = counted | _cells(stored, converters)
                except ValueError as error:
                    yield error
                else:
                    yield Sparse(cells, [*counters, *converters], stored)


def _python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns[name] = column.to_pylist()
        except (OverflowError, ValueError) as error:  # a date past the year 9999, or no UTF-8
            raise ValueError(
                f"the column {show(name)} has a value that cannot be read ({error}). Correct "
                "that, or drop the column."
            ) from None
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _cells(stored: dict[str, Any], converters: dict[str, Convert]) -> dict[str, Any]:
    cells = {}
    for name, convert in converters.items():
        try:
            value = None if stored[name] is None else convert(stored[name])
        except ValueError as error:
            raise ValueError(f"the cell of {name}: {error}") from None
        if not is_gap(value):
            cells[name] = value
    return cells


def _counting_indices(schema: pa.Schema) -> dict[str, Iterator[int]]:
    """Return a data frame's index that has a name and only counts, for which no column is kept."""
    counters: dict[str, Iterator[int]] = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") not in (None, *schema.names):
            counters[str(index["name"])] = itertools.count(index["start"], index["step"])
    return counters


def integer_columns(
    schema: pa.Schema, chunks_of: Callable[[str], Iterable[pa.Array]]
) -> Collection[str]:
    """Name the columns of whole numbers with a gap, which pandas can only hold as floats."""
    check_columns(schema.names)
    names = []
    for column in (schema.pandas_metadata or {}).get("columns", ()):
        name = column.get("field_name")
        if column.get("numpy_type") != "float64" or name not in schema.names:
            continue
        if schema.field(name).type == pa.float64() and _are_whole_with_a_gap(chunks_of(name)):
            names.append(name)
    return names


def dataset_integer_columns(table: pa.Table) -> Collection[str]:
    """Name those columns in a `Dataset`'s table, from which pandas' metadata has been dropped."""
    return [
        field.name
        for field, column in zip(table.schema, table.columns, strict=True)
        if field.type == pa.float64()
        and any(map(_has_gaps_from_pandas, column.chunks))
        and _are_whole_with_a_gap(column.chunks)
    ]


def _has_gaps_from_pandas(floats: pa.Array) -> bool:
    """Arrow takes over pandas' memory, so that a NaN still lies under each null. Its own are 0."""
    if not floats.null_count:
        return False
    stored = np.frombuffer(floats.buffers()[1], np.float64, floats.offset + len(floats))
    return bool(np.isnan(stored[floats.offset :][np.asarray(floats.is_null())]).all())


def _are_whole_with_a_gap(chunks: Iterable[pa.Array]) -> bool:
    has_gap = False
    for chunk in chunks:
        if not all(map(is_whole, chunk.drop_null().unique().to_pylist())):
            return False
        has_gap = has_gap or chunk.null_count > 0
    return has_gap


def _converter(kind: pa.DataType, depth: int = 0) -> Convert:
    """Return what turns a value of this type, as `to_pylist` gives it, into JSON's."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested too deeply: the most is {MAX_DEPTH} levels.")
    if isinstance(kind, pa.JsonType):
        return json_files.parse
    if isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        return _converter(kind.storage_type, depth)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _converter(kind.value_type, depth)
    if isinstance(kind, pa.StructType):
        return _struct_converter(kind, depth)
    if isinstance(kind, pa.MapType):
        return functools.partial(_map, _converter(kind.item_type, depth + 1))
    if isinstance(kind, _LISTS):
        return functools.partial(_list, _converter(kind.value_type, depth + 1))
    if kind in (pa.float16(), pa.float32()):
        narrow = np.float16 if kind == pa.float16() else np.float32
        return lambda number: as_json(narrow(number))
    return as_json


def _struct_converter(kind: pa.StructType, depth: int) -> Convert:
    converters = {}
    for field in kind:
        if field.name in converters:
            raise ValueError(f"two fields of its objects are named {show(field.name)}. Keep one.")
        converters[field.name] = _converter(field.type, depth + 1)
    # A key that has no value in any row was not filled in from another row. In a chat message it
    # may still come from another role's message, and means nothing.
    is_message = "role" in converters
    written = {field.name for field in kind if field.type == pa.null() and not is_message}

    def convert(struct: dict[str, Any]) -> dict[str, Any]:
        return {
            key: None if value is None else converters[key](value)
            for key, value in struct.items()
            if value is not None or key in written
        }

    return convert


def _list(convert: Convert, items: list[Any]) -> list[Any]:
    return [None if item is None else convert(item) for item in items]


def _map(convert: Convert, pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    return json_files.without_repeats(
        [(str(as_json(key)), None if item is None else convert(item)) for key, item in pairs]
    )


def pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
    """Cut a batch into pieces that are small as Python values. None is a row that is too long."""
    if batch.num_rows <= ROWS_AT_ONCE and sum(map(characters, batch.columns)) <= MAX_CHARACTERS:
        yield batch
    elif batch.num_rows == 1:
        yield None
    else:
        half = batch.num_rows // 2
        yield from pieces(batch.slice(0, half))
        yield from pieces(batch.slice(half))


def characters(array: pa.Array) -> int:
    """Return how many characters an array's values take as JSON at the least, building none."""
    kind = array.type
    count: int = len(array) - array.null_count
    if not count:
        return 0
    if isinstance(kind, pa.BaseExtensionType):
        return characters(array.storage)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        # Many views may share one text. Each is 16 bytes, and starts with its length in bytes.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * (array.offset + len(array)))
        lengths = views[4 * array.offset :: 4][np.asarray(array.is_valid())]
        if (least := int(lengths.sum()) // BYTES_A_CHARACTER) > MAX_CHARACTERS:
            return least
    if isinstance(kind, pa.DictionaryType):
        lengths = _text_lengths(array.dictionary)
        return count if lengths is None else _total(lengths.take(array.indices))
    if isinstance(kind, pa.StructType):
        total = count * len("{}")
        for field, values in zip(kind, array.flatten(), strict=True):
            total += (len(values) - values.null_count) * len(field.name) + characters(values)
        return total
    if isinstance(kind, pa.MapType):
        return characters(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if isinstance(kind, _LISTS):
        items = array.flatten()
        nulls: int = items.null_count
        return len(items) + nulls * len("null") + characters(items)  # with its commas
    lengths = _text_lengths(array)
    return count if lengths is None else _total(lengths)


def _text_lengths(array: pa.Array) -> pa.Array | None:
    """Return the length of each text or run of bytes, or None for an array of anything else."""
    if pa.types.is_string_view(array.type):
        return pc.utf8_length(array.cast(pa.large_string()))
    if pa.types.is_binary_view(array.type):
        return pc.binary_length(array.cast(pa.large_binary()))
    if array.type in (pa.string(), pa.large_string()):
        return pc.utf8_length(array)
    if array.type in (pa.binary(), pa.large_binary()):
        return pc.binary_length(array)
    return None


def _total(lengths: pa.Array) -> int:
    return int(pc.sum(lengths, min_count=0).as_py())
