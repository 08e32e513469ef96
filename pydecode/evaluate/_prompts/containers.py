"""The rows of what `run` is given in place of a file: a list, a data frame, a `Dataset`."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydecode._imports import needs_extra
from pydecode.evaluate._prompts import frames
from pydecode.evaluate._prompts.fields import TableRow, listed
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, each_as_json, without_null_keys

_CELL = "cell"  # the name of a column that is given alone


def is_table(source: object) -> bool:
    """Say whether this holds its rows in columns, and so may have filled in their gaps."""
    libraries = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    is_known = not libraries.isdisjoint(("datasets", "pandas", "polars", "pyarrow"))
    return is_known or hasattr(source, "__arrow_c_stream__")


def rows_of(source: Any) -> Iterable[object]:
    """Return each row as a JSONL file would hold it, or a `ValueError` in its place.

    None of the libraries is imported here: a container of one shows that it is loaded.
    """
    if _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        return _dataset_rows(_only_split(source))
    if _is_instance(source, "datasets", "Dataset", "IterableDataset"):
        return _dataset_rows(source)
    if _is_instance(source, "datasets", "Column", "IterableColumn"):
        return _column_of_dataset(source)
    if _is_instance(source, "pandas", "DataFrame"):
        return frames.rows(source)
    if _is_instance(source, "pandas", "Series"):
        return _values_under(frames.rows(source.reset_index(drop=True).to_frame(_CELL)), _CELL)
    if _is_instance(source, "polars", "LazyFrame"):
        return rows_of(source.collect())
    if _is_instance(source, "polars", "Series"):
        return _values_under(rows_of(source.to_frame(_CELL)), _CELL)
    is_column = _is_instance(source, "pyarrow", "Array", "ChunkedArray")
    if is_column or hasattr(source, "__arrow_c_stream__"):
        with needs_extra("parquet", "a table of prompts", "pyarrow"):
            from pydecode.evaluate._prompts import arrow
        if is_column:
            return _values_under(arrow.column_rows(_CELL, source), _CELL)
        return arrow.stream_rows(source)
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"prompts must be a file's path or a list of prompts, got {type(source).__name__}."
        )
    return each_as_json(source)


def _is_instance(source: object, library: str, *class_names: str) -> bool:
    """Test for a library's classes without importing it. Older releases lack some."""
    module = sys.modules.get(library)
    return any(isinstance(source, getattr(module, name, ())) for name in class_names)


def _values_under(rows: Iterable[object], *path: str) -> Iterator[object]:
    """Yield what each row holds under these keys, one inside the other."""
    for row in rows:
        value = row
        for key in path:
            if isinstance(value, Mapping):  # and not a gap or an error, which stays
                value = value.get(key)
        yield value


def _only_split(splits: Mapping[object, object]) -> object:
    names = [str(name) for name in splits]
    if len(names) != 1:
        example = names[-1] if names else "test"
        raise ValueError(
            f"prompts has the splits {listed(names)}. Pass one of them, like prompts[{example!r}]."
        )
    return next(iter(splits.values()))


def _column_of_dataset(column: Any) -> Iterator[object]:
    """Yield the values of `dataset["a"]`, or of `dataset["a"]["b"]`, from the dataset's rows."""
    path: list[str] = []
    source = column
    while _is_instance(source, "datasets", "Column", "IterableColumn"):
        path.insert(0, source.column_name)
        source = source.source
    dataset = source
    # A transform may need the other columns, or may be what makes this one.
    if path[0] in (dataset.column_names or ()) and not _has_transform(dataset):
        dataset = dataset.select_columns(path[0])
    return _values_under(_dataset_rows(dataset), *path)


def _has_transform(dataset: Any) -> bool:
    """Say whether `with_transform` gave a dataset a function that makes its rows."""
    return _is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"


def _dataset_rows(dataset: Any) -> Iterator[object]:
    """Yield a dataset's rows, whether its format gives them as lists, arrays or tensors."""
    from pydecode.evaluate._prompts import arrow
    from pydecode.evaluate._prompts.arrow_sizes import ROWS_AT_ONCE

    if _has_transform(dataset):
        yield from _untyped_rows(dataset)
        return
    if dataset.features is None:  # an IterableDataset after `map`, or one from a generator
        yield from _untyped_rows(dataset.with_format(None))
        return
    integers: Collection[str] = ()
    if _is_instance(dataset, "datasets", "Dataset"):
        integers = arrow.dataset_integer_columns(dataset.data.table)
        if not dataset.format["output_all_columns"]:
            chosen = [name for name in dataset.column_names if name in dataset.format["columns"]]
            dataset = dataset.select_columns(chosen)
    for table in dataset.with_format("arrow").iter(ROWS_AT_ONCE):
        yield from arrow.rows(table.schema, table.to_batches(), integers)


def _untyped_rows(dataset: Iterable[object]) -> Iterator[object]:
    """Yield the rows that a user's function made of Arrow's, with no type to tell nulls apart."""
    for row in each_as_json(dataset):
        if isinstance(row, dict):
            cells = {key: value for key, value in row.items() if not key.startswith(PANDAS_INDEX)}
            yield TableRow(without_null_keys(cells), names=cells.keys(), with_nulls=cells)
        else:
            yield row
