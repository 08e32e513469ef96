"""How large Arrow's rows would be as Python values, found out without building them.

Arrow may hold once a text that many rows repeat, so a small table can build to gigabytes.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped, import-not-found, unused-ignore]
import pyarrow.compute as pc  # type: ignore[import-untyped, import-not-found, unused-ignore]

from pydecode._inputs.limits import MAX_CHARACTERS
from pydecode.evaluate._prompts.arrow_values import LIST_TYPES

ROWS_AT_ONCE = 256
ROW_TOO_LONG = f"it has more than {MAX_CHARACTERS} characters. Shorten or remove it."
MAX_BYTES_A_CHARACTER = 4  # in UTF-8
_INT32S_A_VIEW = 4  # of which the first is the text's length in bytes


def small_slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch | None]:
    """Cut a batch into slices that are small as Python values. None is a row that is too long."""
    is_short = batch.num_rows <= ROWS_AT_ONCE
    if is_short and sum(map(min_json_length, batch.columns)) <= MAX_CHARACTERS:
        yield batch
    elif batch.num_rows == 1:
        yield None
    else:
        half = batch.num_rows // 2
        yield from small_slices(batch.slice(0, half))
        yield from small_slices(batch.slice(half))


def min_json_length(array: pa.Array) -> int:
    """Return a lower bound on the characters that an array's values take as JSON."""
    data_type = array.type
    value_count = _count_non_null(array)
    if not value_count:
        return 0
    if isinstance(data_type, pa.BaseExtensionType):
        return min_json_length(array.storage)
    if isinstance(data_type, pa.StructType):
        length = value_count * len("{}")
        for field, values in zip(data_type, array.flatten(), strict=True):
            length += _count_non_null(values) * len(field.name) + min_json_length(values)
        return length
    if isinstance(data_type, pa.MapType):
        pair_type = pa.struct([data_type.key_field, data_type.item_field])
        return min_json_length(array.cast(pa.list_(pair_type)))
    if isinstance(data_type, LIST_TYPES):
        items = array.flatten()
        null_count: int = items.null_count
        return len(items) * len(",") + null_count * len("null") + min_json_length(items)
    if isinstance(data_type, pa.DictionaryType):
        lengths = _text_lengths(array.dictionary)
        return value_count if lengths is None else _total(lengths.take(array.indices))
    if pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        # Many views may share one text, which measuring them exactly would copy for each.
        # So that is left for below, once this rough bound has shown that they are small.
        length = _bytes_behind_views(array) // MAX_BYTES_A_CHARACTER
        if length > MAX_CHARACTERS:
            return length
    lengths = _text_lengths(array)
    return value_count if lengths is None else _total(lengths)


def _count_non_null(array: pa.Array) -> int:
    return int(len(array) - array.null_count)


def _bytes_behind_views(array: pa.Array) -> int:
    """Return the sum of the sizes that an array of string views or binary views states."""
    _, view_buffer, *_ = array.buffers()
    views = np.frombuffer(view_buffer, np.int32, _INT32S_A_VIEW * (array.offset + len(array)))
    sizes = views.reshape(-1, _INT32S_A_VIEW)[array.offset :, 0]
    return int(sizes[np.asarray(array.is_valid())].sum())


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
