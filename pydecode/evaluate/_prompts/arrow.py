"""The rows of Arrow's record batches, as a JSONL file of the same rows would hold them."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.arrow_sizes import ROW_TOO_LONG, ROWS_AT_ONCE, small_slices
from pydecode.evaluate._prompts.arrow_values import Converter, converter_for
from pydecode.evaluate._prompts.fields import TableRow, TableRows, check_columns
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, is_gap, is_whole


def stream_rows(source: object) -> TableRows:
    """Yield the rows of anything that offers Arrow's stream of batches."""
    if isinstance(source, pa.Table):
        integers = integer_columns(source.schema, lambda name: source[name].chunks)
        return rows(source.schema, source.to_batches(ROWS_AT_ONCE), integers)
    reader = pa.RecordBatchReader.from_stream(source)
    return rows(reader.schema, reader)


def column_rows(name: str, column: object) -> TableRows:
    """Yield each cell of a column as a row that has just that field."""
    return stream_rows(pa.table({name: column}))


def rows(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], integers: Collection[str] = ()
) -> TableRows:
    """Yield each row or why it cannot be read, up to the first that is too long.

    `integers` names the columns whose floats were integers before pandas held them.
    """
    check_columns(schema.names)
    converters = _column_converters(schema, integers)
    indices = _range_indices(schema)
    names = [*indices, *converters]
    for batch in batches:
        for small_batch in small_slices(batch):
            if small_batch is None:
                yield ValueError(ROW_TOO_LONG)
                return
            for with_nulls in _python_rows(small_batch):
                index_cells = {name: next(index) for name, index in indices.items()}
                try:
                    cells = _filled_cells(with_nulls, converters)
                except ValueError as error:
                    yield error
                else:
                    yield TableRow(index_cells | cells, names, with_nulls)


def _column_converters(schema: pa.Schema, integers: Collection[str]) -> dict[str, Converter]:
    """Return a converter for each column but those of pandas' nameless index."""
    converters: dict[str, Converter] = {}
    for field in schema:
        if field.name.startswith(PANDAS_INDEX):
            continue
        with json_files.blame(f"the column {show(field.name)}"):
            converters[field.name] = int if field.name in integers else converter_for(field.type)
    return converters


def _python_rows(batch: pa.RecordBatch) -> list[dict[str, object]]:
    """Return a batch's rows as `to_pylist` does, with errors that name the column."""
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


def _filled_cells(
    with_nulls: dict[str, object], converters: dict[str, Converter]
) -> dict[str, object]:
    cells = {}
    for name, convert in converters.items():
        try:
            value = None if with_nulls[name] is None else convert(with_nulls[name])
        except ValueError as error:
            raise ValueError(f"the cell of {name}: {error}") from None
        if not is_gap(value):
            cells[name] = value
    return cells


def _range_indices(schema: pa.Schema) -> dict[str, Iterator[int]]:
    """Return the values of pandas' `RangeIndex`, if it has a name. Arrow stores no column of it."""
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
    """Do as `integer_columns` for a `Dataset`'s table, which has lost pandas' metadata."""
    names = []
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.type != pa.float64():
            continue
        if any(map(_has_gaps_from_pandas, column.chunks)) and _are_whole_with_a_gap(column.chunks):
            names.append(field.name)
    return names


def _has_gaps_from_pandas(floats: pa.Array) -> bool:
    """Say whether an array's nulls were pandas' NaNs.

    Arrow takes over pandas' memory, so a NaN still lies under each null. Under its own lies a 0.
    """
    if not floats.null_count:
        return False
    _, data_buffer = floats.buffers()
    values = np.frombuffer(data_buffer, np.float64, floats.offset + len(floats))[floats.offset :]
    under_nulls = values[np.asarray(floats.is_null())]
    return bool(np.isnan(under_nulls).all())


def _are_whole_with_a_gap(chunks: Iterable[pa.Array]) -> bool:
    has_gap = False
    for chunk in chunks:
        if not all(map(is_whole, chunk.drop_null().unique().to_pylist())):
            return False
        has_gap = has_gap or chunk.null_count > 0
    return has_gap
