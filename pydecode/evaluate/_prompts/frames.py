"""The rows of a pandas data frame, as a JSONL file of the same rows would hold them.

A frame keeps Python objects as they were given. One that came through Arrow has nulls filled in,
and no type to tell so. Each column is therefore looked over once before its cells are read.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pydecode.evaluate._prompts.fields import Sparse, check_columns
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, as_json, is_gap, is_whole

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]


class FrameCell(NamedTuple):
    """A cell's value or why it cannot be read, and the cell with the nulls that were filled in."""

    value: Any
    with_nulls: Any = None


@dataclasses.dataclass
class Survey:
    """What a column's cells hold at one place in them: the top, a key, or a list's items."""

    keys: set[str] | None = None  # of the first object
    has_other_keys: bool = False
    has_gap: bool = False
    has_null: bool = False  # and not just NaN, which is how pandas itself marks a gap
    has_value: bool = False
    has_only_whole_floats: bool = True
    inside: dict[str | None, "Survey"] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Survey)
    )  # by key, and under None for a list's items

    def add(self, value: Any) -> None:
        """Take in one more value at this place."""
        if is_gap(value):
            self.has_gap = True
            self.has_null = self.has_null or value is None
        else:
            self.has_value = True
            if not (isinstance(value, float) and is_whole(value)):
                self.has_only_whole_floats = False
        if isinstance(value, dict):
            if self.keys is None:
                self.keys = set(value)
            self.has_other_keys = self.has_other_keys or value.keys() != self.keys
            for key, item in value.items():
                self.inside[key].add(item)
        elif isinstance(value, list):
            for item in value:
                self.inside[None].add(item)

    def is_as_written(self) -> bool:
        """Say whether two objects at one place differ in their keys, as none from Arrow do."""
        return self.has_other_keys or any(inner.is_as_written() for inner in self.inside.values())

    def restored(self, value: Any, *, below_null: bool = False) -> Any:
        """Undo what filling in gaps does: the keys that were added, and integers made floats."""
        if is_gap(value):
            return None
        if isinstance(value, dict):
            return {
                key: self.inside[key].restored(item, below_null=below_null or self.has_null)
                for key, item in value.items()
                if not is_gap(item) or self._is_written_null(key)
            }
        if isinstance(value, list):
            return [self.inside[None].restored(item) for item in value]
        was_integer = self.has_only_whole_floats and (self.has_gap or below_null)
        return int(value) if was_integer else value

    def _is_written_null(self, key: str) -> bool:
        """Say whether no row has a value here to have caused the key. A message's means nothing."""
        inner = self.inside[key]
        return inner.has_null and not inner.has_value and "role" not in self.inside


def rows(frame: "pd.DataFrame") -> Iterator[Sparse | ValueError]:
    """Yield each row, or why it cannot be read. An index that has a name is a column too."""
    columns = [
        (str(name), frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    columns += [(str(name), column) for name, column in frame.items()]
    columns = [(name, column) for name, column in columns if not name.startswith(PANDAS_INDEX)]
    names = [name for name, _ in columns]
    check_columns(names)
    for cells in zip(*(_cells(name, column) for name, column in columns), strict=True):
        values, with_nulls = {}, {}
        for name, cell in zip(names, cells, strict=True):
            with_nulls[name] = cell.with_nulls
            if not is_gap(cell.value):
                values[name] = cell.value
        errors = [value for value in values.values() if isinstance(value, ValueError)]
        yield errors[0] if errors else Sparse(values, names, with_nulls)


def _cells(name: str, column: "pd.Series | pd.Index") -> Iterator[FrameCell]:
    if hasattr(column.dtype, "pyarrow_dtype"):  # which still has Arrow's type
        from pydecode.evaluate._prompts import arrow as _arrow

        for row in _arrow.column_rows(name, column.array):
            yield (
                FrameCell(row)
                if isinstance(row, ValueError)
                else FrameCell(row.get(name), row.with_nulls[name])
            )
        return
    survey = Survey()
    for value in _values(column):
        survey.add(value)
    # pandas' own types have a mark for a gap, so it turns no integers into their floats.
    is_as_written = survey.is_as_written() or not isinstance(column.dtype, np.dtype)
    for value in _values(column):
        yield FrameCell(value) if is_as_written else FrameCell(survey.restored(value), value)


def _values(column: "pd.Series | pd.Index") -> Iterator[Any]:
    for value in column.array:
        try:
            yield as_json(value)
        except ValueError as error:
            yield error
