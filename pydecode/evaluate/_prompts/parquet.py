"""The rows of a Parquet file, read a few at a time.

A few kilobytes of Parquet can unpack to gigabytes, so each row group is sized before it is read.
"""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs.limits import MAX_CHARACTERS
from pydecode.evaluate._prompts import arrow
from pydecode.evaluate._prompts.arrow_sizes import (
    MAX_BYTES_A_CHARACTER,
    ROW_TOO_LONG,
    ROWS_AT_ONCE,
    min_json_length,
    small_slices,
)
from pydecode.evaluate._prompts.fields import TableRows

_SMALL_GROUP = 2**27  # bytes, unpacked
_MOST_COMPRESSION = 100  # of a larger group. Text shrinks about 4 times.
_MIN_BYTES_A_VALUE = 4  # while it is unpacked
_VALUES_AT_ONCE = 2**20
_MOST_ROWS_SIZED_AT_ONCE = 4096


def rows(file: BinaryIO) -> TableRows:
    """Yield each row as JSON would hold it, or why it cannot be read."""
    try:
        yield from _rows(file)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"this is no whole Parquet file. Get it again. ({error})") from None
    pa.default_memory_pool().release_unused()  # which it would hold for the whole run


def _rows(file: BinaryIO) -> TableRows:
    parquet = _open(file)

    def chunks_of(name: str) -> Iterator[pa.Array]:
        for batch in parquet.iter_batches(columns=[name], use_threads=False):
            yield batch.column(name)

    integers = arrow.integer_columns(parquet.schema_arrow, chunks_of)
    return arrow.rows(parquet.schema_arrow, _batches(file, parquet), integers)


def _open(file: BinaryIO, **options: object) -> pq.ParquetFile:
    # With a buffer, it reads a page at a time, and not a whole row group.
    return pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False, **options)


def _batches(file: BinaryIO, parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    """Yield a small row group in batches, and one that may be large row by row."""
    metadata = parquet.metadata
    # The same file, whose texts come as indices into a dictionary.
    undecoded = _open(
        file,
        metadata=metadata,
        read_dictionary=list(range(metadata.num_columns)),
        arrow_extensions_enabled=False,
    )
    first_row = 1
    for group_index in range(metadata.num_row_groups):
        row_count = metadata.row_group(group_index).num_rows
        if not row_count:
            continue
        size = _decoded_size(undecoded, group_index, first_row)
        batch_size = ROWS_AT_ONCE if size <= _SMALL_GROUP else 1
        yield from parquet.iter_batches(batch_size, [group_index], use_threads=False)
        first_row += row_count


def _decoded_size(undecoded: pq.ParquetFile, group_index: int, first_row: int) -> int:
    """Estimate the bytes that reading a row group takes, with each repeated text written out.

    A group or a row that is past its limit is refused here. `first_row` is for that message.
    """
    group = undecoded.metadata.row_group(group_index)
    size = _size_in_footer(undecoded, group_index, first_row)
    for column in range(group.num_columns):
        chunk = group.column(column)
        has_text_dictionary = chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat all of the last
            size += chunk.num_values * chunk.total_uncompressed_size
        # A group that is large already is read row by row, where only a list can repeat a text.
        elif has_text_dictionary and (size <= _SMALL_GROUP or _is_in_list(undecoded, column)):
            size += _dictionary_characters(undecoded, group_index, column, first_row)
    return size


def _is_in_list(parquet: pq.ParquetFile, column: int) -> bool:
    return bool(parquet.schema.column(column).max_repetition_level > 0)


def _size_in_footer(parquet: pq.ParquetFile, group_index: int, first_row: int) -> int:
    """Return a row group's unpacked bytes by the footer, which counts a repeated text just once."""
    group = parquet.metadata.row_group(group_index)
    packed = unpacked = 0
    for column in range(group.num_columns):
        chunk = group.column(column)
        packed += chunk.total_compressed_size
        unpacked += chunk.total_uncompressed_size
        if _is_in_list(parquet, column):  # only lists have more values than there are rows
            bytes_a_value = max(parquet.schema.column(column).length, _MIN_BYTES_A_VALUE)
            unpacked += (chunk.num_values - group.num_rows) * bytes_a_value
    if unpacked <= _SMALL_GROUP:
        return unpacked
    last_row = first_row + group.num_rows - 1
    place = f"rows {first_row} to {last_row}" if last_row > first_row else f"row {first_row}"
    if unpacked > group.num_rows * MAX_CHARACTERS * MAX_BYTES_A_CHARACTER:
        raise ValueError(
            f"{place}: a row has more than {MAX_CHARACTERS} characters. Shorten or remove it."
        )
    if unpacked > packed * _MOST_COMPRESSION:
        raise ValueError(
            f"{place}: this row group is too large: {packed} bytes unpack to {unpacked >> 20} MiB. "
            f"A row can have {MAX_CHARACTERS} characters. If none has more, write the file with a "
            f"row_group_size that keeps each group under {_SMALL_GROUP >> 20} MiB, or as JSONL."
        )
    return unpacked


def _dictionary_characters(
    undecoded: pq.ParquetFile, group_index: int, column: int, first_row: int
) -> int:
    """Return the most characters that a batch of one column takes from its dictionary.

    It reads the indices alone, so a row that repeats a text too often is refused unbuilt.
    """
    group = undecoded.metadata.row_group(group_index)
    values_a_row = max(1, group.column(column).num_values // group.num_rows)
    batch_size = max(1, min(_VALUES_AT_ONCE // values_a_row, _MOST_ROWS_SIZED_AT_ONCE))
    batches = undecoded.reader.iter_batches(batch_size, [group_index], [column], use_threads=False)
    most_characters = 0
    last_entry_count = None
    for batch in batches:
        characters = min_json_length(batch.column(0))
        most_characters = max(most_characters, characters)
        if characters > MAX_CHARACTERS:
            _refuse_oversize_row(batch, first_row)
        first_row += batch.num_rows
        # A writer whose dictionary is full stores the rest as plain text, which the footer counts.
        # The reader adds each of those to the dictionary, so once that grows, we are done.
        entry_count = _dictionary_length(batch.column(0))
        if last_entry_count is not None and entry_count > last_entry_count:
            break
        last_entry_count = entry_count
    return most_characters


def _refuse_oversize_row(batch: pa.RecordBatch, first_row: int) -> None:
    row = first_row
    for small_batch in small_slices(batch):
        if small_batch is None:
            raise ValueError(f"row {row}: {ROW_TOO_LONG}")
        row += small_batch.num_rows


def _dictionary_length(array: pa.Array) -> int:
    """Return the number of entries in the dictionary of a column that has a single leaf."""
    while pa.types.is_nested(array.type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return len(array.dictionary) if pa.types.is_dictionary(array.type) else 0
