"""The rows of what `run` is given in place of a file: a list, a data frame, a `Dataset`."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydecode._imports import needs_extra
from pydecode.evaluate._prompts import frames as _frames
from pydecode.evaluate._prompts.fields import Sparse, listed
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, as_json, without_null_keys

_CELL = "cell"  # the name of a column that is given alone


def is_table(source: Any) -> bool:
    """Say whether this holds its rows in columns, and so may have filled in their gaps."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    is_known = not libraries.isdisjoint(("datasets", "pandas", "polars", "pyarrow"))
    return is_known or hasattr(source, "__arrow_c_stream__")


def rows_of(source: Any) -> Iterable[Any]:
    """Return each row as a JSONL file would hold it, or a `ValueError` in its place."""
    if _is_instance(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        return _dataset_rows(_only_split(source))
    if _is_instance(source, "datasets", "Dataset", "IterableDataset"):
        return _dataset_rows(source)
    if _is_instance(source, "datasets", "Column", "IterableColumn"):
        return _column_of_dataset(source)
    if _is_instance(source, "pandas", "DataFrame"):
        return _frames.rows(source)
    if _is_instance(source, "pandas", "Series"):
        return _cells(_frames.rows(source.reset_index(drop=True).to_frame(_CELL)), _CELL)
    if _is_instance(source, "polars", "LazyFrame"):
        return rows_of(source.collect())
    if _is_instance(source, "polars", "Series"):
        return _cells(rows_of(source.to_frame(_CELL)), _CELL)
    is_column = _is_instance(source, "pyarrow", "Array", "ChunkedArray")
    if is_column or hasattr(source, "__arrow_c_stream__"):
        with needs_extra("parquet", "a table of prompts", "pyarrow"):
            from pydecode.evaluate._prompts import arrow as _arrow
        if is_column:
            return _cells(_arrow.column_rows(_CELL, source), _CELL)
        return _arrow.stream_rows(source)
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"prompts must be a file's path or a list of prompts, got {type(source).__name__}."
        )
    return _plain_rows(source)


def _is_instance(source: Any, library: str, *class_names: str) -> bool:
    """Test for a library's classes without importing it. Older releases lack some."""
    module = sys.modules.get(library)
    return any(isinstance(source, getattr(module, name, ())) for name in class_names)


def _plain_rows(rows: Iterable[Any]) -> Iterator[Any]:
    for row in rows:
        try:
            yield as_json(row)
        except ValueError as error:
            yield error


def _cells(rows: Iterable[Any], *path: str) -> Iterator[Any]:
    """Yield what each row holds under these keys, one inside the other."""
    for row in rows:
        value = row
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else value
        yield value


def _only_split(splits: Mapping[Any, Any]) -> Any:
    names = [str(name) for name in splits]
    if len(names) != 1:
        example = names[-1] if names else "test"
        raise ValueError(
            f"prompts has the splits {listed(names)}. Pass one of them, like prompts[{example!r}]."
        )
    return next(iter(splits.values()))


def _column_of_dataset(column: Any) -> Iterator[Any]:
    path: list[str] = []
    while _is_instance(column, "datasets", "Column", "IterableColumn"):
        path.insert(0, column.column_name)
        column = column.source
    is_stored = path[0] in (column.column_names or ()) and not _has_transform(column)
    return _cells(_dataset_rows(column.select_columns(path[0]) if is_stored else column), *path)


def _has_transform(dataset: Any) -> bool:
    return _is_instance(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """Yield a dataset's rows, whether its format gives them as lists, arrays or tensors."""
    from pydecode.evaluate._prompts import arrow as _arrow

    if _has_transform(dataset):
        yield from _untyped_rows(dataset)
        return
    if dataset.features is None:  # an IterableDataset after `map`, or one from a generator
        yield from _untyped_rows(dataset.with_format(None))
        return
    integers: Collection[str] = ()
    if _is_instance(dataset, "datasets", "Dataset"):
        integers = _arrow.dataset_integer_columns(dataset.data.table)
        if not dataset.format["output_all_columns"]:
            chosen = [name for name in dataset.column_names if name in dataset.format["columns"]]
            dataset = dataset.select_columns(chosen)
    for table in dataset.with_format("arrow").iter(_arrow.ROWS_AT_ONCE):
        yield from _arrow.rows(table.schema, table.to_batches(), integers)


def _untyped_rows(dataset: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows that a user's function made of Arrow's, with no type to tell nulls apart."""
    for row in _plain_rows(dataset):
        if isinstance(row, dict):
            stored = {key: value for key, value in row.items() if not key.startswith(PANDAS_INDEX)}
            yield Sparse(without_null_keys(stored), stored, stored)
        else:
            yield row
