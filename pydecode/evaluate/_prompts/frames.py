"""The rows of a pandas data frame, as a JSONL file of the same rows would hold them.

A frame keeps Python objects as they were given. One that came through Arrow has nulls filled in,
and no type to tell so. Each column is therefore looked over once before its cells are read.
"""

import collections
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pydecode.evaluate._prompts.fields import TableRow, TableRows, check_columns
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, each_as_json, is_gap, is_whole

if TYPE_CHECKING:
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]


class _FrameCell(NamedTuple):
    """A cell's value or why it cannot be read, and the cell with the nulls that were filled in."""

    value: object
    with_nulls: object = None


@dataclasses.dataclass
class _ColumnSurvey:
    """What a column's cells hold at one place in them: the top, a key, or a list's items.

    Attributes
    ----------
    first_keys : set of str, or None
        The keys of the first object at this place.
    has_null : bool
        A gap is None, and not just NaN, which is how pandas itself marks one.
    inside : dict
        The surveys one level down: by key, and under None that of a list's items.
    """

    first_keys: set[str] | None = None
    has_other_keys: bool = False
    has_gap: bool = False
    has_null: bool = False
    has_value: bool = False
    has_only_whole_floats: bool = True
    inside: dict[str | None, "_ColumnSurvey"] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(_ColumnSurvey)
    )

    def add(self, value: object) -> None:
        """Take in one more value at this place."""
        if is_gap(value):
            self.has_gap = True
            if value is None:
                self.has_null = True
            return
        self.has_value = True
        if not (isinstance(value, float) and is_whole(value)):
            self.has_only_whole_floats = False
        if isinstance(value, dict):
            if self.first_keys is None:
                self.first_keys = set(value)
            elif value.keys() != self.first_keys:
                self.has_other_keys = True
            for key, item in value.items():
                self.inside[key].add(item)
        elif isinstance(value, list):
            for item in value:
                self.inside[None].add(item)

    def is_as_written(self) -> bool:
        """Say whether two objects at one place differ in their keys, as none from Arrow do."""
        return self.has_other_keys or any(inner.is_as_written() for inner in self.inside.values())

    def restored(self, value: object, *, below_null: bool = False) -> object:
        """Undo what filling in gaps does: the keys that were added, and integers made floats.

        `below_null` says that an object around this place is null in some row, which is a gap too.
        """
        if is_gap(value):
            return None
        if isinstance(value, dict):
            below_null = below_null or self.has_null
            return {
                key: self.inside[key].restored(item, below_null=below_null)
                for key, item in value.items()
                if not is_gap(item) or self._is_written_null(key)
            }
        if isinstance(value, list):
            return [self.inside[None].restored(item) for item in value]
        were_integers = self.has_only_whole_floats and (self.has_gap or below_null)
        return int(value) if were_integers and isinstance(value, float) else value

    def _is_written_null(self, key: str) -> bool:
        """Say whether a null is the user's: no row has a value there that could have added the key.

        In a chat message, a null means nothing either way.
        """
        inner = self.inside[key]
        return inner.has_null and not inner.has_value and "role" not in self.inside


def rows(frame: "pd.DataFrame") -> TableRows:
    """Yield each row, or why it cannot be read."""
    columns = _named_columns(frame)
    names = [name for name, _ in columns]
    check_columns(names)
    cells_by_column = [_cells(name, column) for name, column in columns]
    for cells in zip(*cells_by_column, strict=True):
        yield _row(dict(zip(names, cells, strict=True)))


def _named_columns(frame: "pd.DataFrame") -> list[tuple[str, "pd.Series | pd.Index"]]:
    """Return the name and the values of each column. An index that has a name is one too."""
    columns = []
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            columns.append((str(name), frame.index.get_level_values(level)))
    for name, column in frame.items():
        columns.append((str(name), column))
    return [(name, column) for name, column in columns if not name.startswith(PANDAS_INDEX)]


def _row(cells: dict[str, _FrameCell]) -> TableRow | ValueError:
    filled, with_nulls = {}, {}
    for name, cell in cells.items():
        if isinstance(cell.value, ValueError):
            return cell.value
        with_nulls[name] = cell.with_nulls
        if not is_gap(cell.value):
            filled[name] = cell.value
    return TableRow(filled, cells.keys(), with_nulls)


def _cells(name: str, column: "pd.Series | pd.Index") -> Iterator[_FrameCell]:
    if hasattr(column.dtype, "pyarrow_dtype"):
        return _cells_of_arrow_column(name, column)
    return _cells_of_untyped_column(column)


def _cells_of_arrow_column(name: str, column: "pd.Series | pd.Index") -> Iterator[_FrameCell]:
    """Yield the cells of a column that still has Arrow's type, which tells what was filled in."""
    from pydecode.evaluate._prompts import arrow

    for row in arrow.column_rows(name, column.array):
        if isinstance(row, ValueError):
            yield _FrameCell(row)
        else:
            yield _FrameCell(row.get(name), row.with_nulls[name])


def _cells_of_untyped_column(column: "pd.Series | pd.Index") -> Iterator[_FrameCell]:
    survey = _ColumnSurvey()
    for value in each_as_json(column.array):
        survey.add(value)
    # pandas' own types have a mark for a gap, so it turns no integers into their floats.
    is_as_written = survey.is_as_written() or not isinstance(column.dtype, np.dtype)
    for value in each_as_json(column.array):
        yield _FrameCell(value) if is_as_written else _FrameCell(survey.restored(value), value)
