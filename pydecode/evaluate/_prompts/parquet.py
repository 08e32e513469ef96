"""The rows of a Parquet file, read a few at a time.

A few kilobytes of Parquet can unpack to gigabytes, so each row group is sized before it is read.
"""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]
import pyarrow.parquet as pq  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs.limits import MAX_CHARACTERS
from pydecode.evaluate._prompts import arrow as _arrow

_SMALL_GROUP = 2**27  # bytes, unpacked
_MOST_COMPRESSION = 100  # of a larger group. Text shrinks about 4 times.
_BYTES_A_VALUE = 4  # at the least, while it is unpacked
_VALUES_AT_ONCE = 2**20
_MOST_ROWS_SIZED_AT_ONCE = 4096


def rows(file: BinaryIO) -> _arrow.TableRows:
    """Yield each row as JSON would hold it, or why it cannot be read."""
    try:
        yield from _rows(file)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise ValueError(f"this is no whole Parquet file. Get it again. ({error})") from None
    pa.default_memory_pool().release_unused()  # which it would hold for the whole run


def _rows(file: BinaryIO) -> _arrow.TableRows:
    parquet = _opened(file)

    def chunks_of(name: str) -> Iterator[pa.Array]:
        for batch in parquet.iter_batches(columns=[name], use_threads=False):
            yield batch.column(name)

    integers = _arrow.integer_columns(parquet.schema_arrow, chunks_of)
    return _arrow.rows(parquet.schema_arrow, _batches(file, parquet), integers)


def _opened(file: BinaryIO, **options: object) -> pq.ParquetFile:
    # With a buffer, it reads a page at a time, and not a whole row group.
    return pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False, **options)


def _batches(file: BinaryIO, parquet: pq.ParquetFile) -> Iterator[pa.RecordBatch]:
    metadata, first_row = parquet.metadata, 1
    every_column = list(range(metadata.num_columns))
    undecoded = _opened(
        file, metadata=metadata, read_dictionary=every_column, arrow_extensions_enabled=False
    )
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if not group.num_rows:
            continue
        size = _unpacked_bytes(parquet, number, first_row)
        for column in every_column:
            chunk = group.column(column)
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat all of the last
                size += chunk.num_values * chunk.total_uncompressed_size
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                is_in_list = parquet.schema.column(column).max_repetition_level > 0
                if is_in_list or size <= _SMALL_GROUP:  # or else reading row by row is enough
                    size += _dictionary_characters(undecoded, number, column, first_row)
        at_once = _arrow.ROWS_AT_ONCE if size <= _SMALL_GROUP else 1
        yield from parquet.iter_batches(at_once, [number], use_threads=False)
        first_row += group.num_rows


def _unpacked_bytes(parquet: pq.ParquetFile, number: int, first_row: int) -> int:
    """Return a row group's size by the file's footer, which counts a repeated text just once."""
    group = parquet.metadata.row_group(number)
    packed = unpacked = 0
    for column in range(group.num_columns):
        chunk, leaf = group.column(column), parquet.schema.column(column)
        packed += chunk.total_compressed_size
        unpacked += chunk.total_uncompressed_size
        if leaf.max_repetition_level > 0:  # only lists have more values than there are rows
            unpacked += (chunk.num_values - group.num_rows) * max(leaf.length, _BYTES_A_VALUE)
    if unpacked <= _SMALL_GROUP:
        return unpacked
    last_row = first_row + group.num_rows - 1
    place = f"rows {first_row} to {last_row}" if last_row > first_row else f"row {first_row}"
    if unpacked > group.num_rows * MAX_CHARACTERS * _arrow.BYTES_A_CHARACTER:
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
    undecoded: pq.ParquetFile, number: int, column: int, first_row: int
) -> int:
    """Return the most characters that a batch of one column takes from its dictionary.

    It reads the indices alone, so a row that repeats a text too often is refused unbuilt.
    """
    group = undecoded.metadata.row_group(number)
    values_a_row = max(1, group.column(column).num_values // group.num_rows)
    at_once = max(1, min(_VALUES_AT_ONCE // values_a_row, _MOST_ROWS_SIZED_AT_ONCE))
    batches = undecoded.reader.iter_batches(at_once, [number], [column], use_threads=False)
    most, entries = 0, None
    for batch in batches:
        characters = _arrow.characters(batch.column(0))
        most = max(most, characters)
        if characters > MAX_CHARACTERS:
            _refuse_oversize_row(batch, first_row)
        first_row += batch.num_rows
        # A writer whose dictionary is full stores the rest as plain text, which the footer counts.
        # The reader adds each of those to the dictionary.
        before, entries = entries, _dictionary_length(batch.column(0))
        if before is not None and entries > before:
            break
    return most


def _refuse_oversize_row(batch: pa.RecordBatch, row: int) -> None:
    for piece in _arrow.pieces(batch):
        if piece is None:
            raise ValueError(f"row {row}: {_arrow.TOO_LONG}")
        row += piece.num_rows


def _dictionary_length(array: pa.Array) -> int:
    """Return the number of entries in the dictionary of a column that has a single leaf."""
    while pa.types.is_nested(array.type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return len(array.dictionary) if pa.types.is_dictionary(array.type) else 0
