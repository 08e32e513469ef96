"""A row's fields, and how a name that a user gives finds one of them."""

import collections
import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_FIELDS
from pydecode._inputs.scalars import plain, show

NAME_THE_PROMPT_FIELD = (
    "name the field of prompts (prompt_field, or --prompt-field), or give a template"
)
_FIELDS_LISTED = 40

# A row as a user gave it. From Python, its keys too may be anything.
RowFields = Mapping[Any, Any]
# The number of each row's line or place, and the row or the `ValueError` that stands for it.
NumberedRows = Iterator[tuple[int, object]]


class RowKeys(NamedTuple):
    """The keys by which a file's rows are told from what stands around them.

    Attributes
    ----------
    columns : sequence of str
        A row has one of these.
    fields : sequence of str
        Those that hold a prompt as it is, and not in a published shape.
    settings : collection of str
        These act in a row, and would be lost outside one.
    are_optional : bool
        A row may also have none of `columns`.
    """

    columns: Sequence[str]
    fields: Sequence[str]
    settings: Collection[str] = ()
    are_optional: bool = False


class TableRow(dict[str, Any]):
    """A table's row, without its empty cells.

    `names` are those of all the columns. `with_nulls` is the row as its table holds it, where
    objects still have the keys that the table filled in.
    """

    def __init__(
        self,
        cells: Mapping[str, object],
        names: Iterable[object],
        with_nulls: RowFields | None = None,
    ) -> None:
        super().__init__(cells)
        self.names = [str(name) for name in names]
        self.with_nulls = with_nulls or {}


TableRows = Iterator[TableRow | ValueError]  # an error stands for a row that cannot be read


class CsvRow(TableRow):
    """A row of a CSV file, in which every value is still text."""


class _NoSuchFieldError(LookupError):
    """`name` is not among the `names` of the object in which it was looked up."""

    def __init__(self, name: str, names: list[str]) -> None:
        super().__init__(name)
        self.name = name
        self.names = names


def field_name(name: str) -> str:
    """Return a column's name as the code spells it: ``Top-P`` is ``top_p``."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def names_in(row: RowFields) -> list[str]:
    """Return the names of a row's fields, empty ones too."""
    return row.names if isinstance(row, TableRow) else list(map(str, row))


def listed(names: Sequence[str]) -> str:
    """Spell the names of some fields for a message."""
    shown = f"[{', '.join(map(show, names[:_FIELDS_LISTED]))}]"
    left_out = len(names) - _FIELDS_LISTED
    return f"{shown} and {left_out} more" if left_out > 0 else shown


def check_columns(names: Sequence[str]) -> None:
    """Refuse a table with too many columns, or with two of one name."""
    if len(names) > MAX_FIELDS:
        raise ValueError(f"there are more than {MAX_FIELDS} columns. Drop some.")
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise ValueError(f"two columns are named {show(name)}. Keep one.")


def splits_at_dots(name: str) -> list[tuple[str, str]]:
    """Return each way to read a name as a key and a name inside it, the longest key first."""
    dots = [index for index, character in enumerate(name) if character == "."]
    return [(name[:dot], name[dot + 1 :]) for dot in reversed(dots)]


def outer_names(names: Iterable[str]) -> set[str]:
    """Return the keys of a row that these names may be or lead into, spelt by `field_name`."""
    keys = set()
    for name in names:
        keys.add(field_name(name))
        keys.update(field_name(key) for key, _ in splits_at_dots(name))
    return keys


def names_any_field(keys: Iterable[str], fields: Iterable[str]) -> bool:
    """Say whether one of a row's keys is one of `fields`, or the start of a dotted one."""
    return not outer_names(fields).isdisjoint(map(field_name, keys))


def field_of(row: RowFields, name: str, missing: Callable[[str, list[str]], Exception]) -> Any:
    """Return a row's field, by its name or as `field_name` spells that. An empty cell is None.

    A dot leads into an object, a list, or the JSON text of either, unless a key holds that dot
    itself. `missing` makes the error, given the name that is not there and those that are.
    """
    try:
        return _follow(row, name)
    except _NoSuchFieldError as error:
        if _is_null_in_table(row, name):
            return None
        raise missing(error.name, error.names) from None


def _is_null_in_table(row: RowFields, name: str) -> bool:
    """Say whether a field that a row lacks was there as a null, which reading its table dropped."""
    if not isinstance(row, TableRow):
        return False
    try:
        _follow(row.with_nulls, name)
    except _NoSuchFieldError:
        return False
    return True


def _follow(row: RowFields, name: str) -> object:
    """Return the value that a dotted name leads to. The longest key that fits is tried first."""
    with contextlib.suppress(KeyError):
        return _value_at(row, name)
    first_error = None
    for key, inner_name in splits_at_dots(name):
        try:
            inner_object = _as_object(_value_at(row, key))
            if inner_object is not None:
                return _follow(inner_object, inner_name)
        except KeyError:
            continue
        except _NoSuchFieldError as error:
            if first_error is None:
                first_error = error
    raise first_error or _NoSuchFieldError(name, names_in(row))


def _value_at(row: RowFields, name: str) -> object:
    """Return the value of one key, which may be spelt otherwise, or raise `KeyError`."""
    if name in row:
        return row[name]
    names = names_in(row)
    if name in names:
        matches = [name]
    else:
        spelling = field_name(name)
        matches = [key for key in names if field_name(key) == spelling]
    if not matches:
        raise KeyError(name)
    if len(matches) > 1:
        raise ValueError(f"{show(name)} is given twice, as {listed(matches)}. Keep one.")
    for key, value in row.items():
        if str(key) == matches[0]:
            return value
    return None  # an empty cell


def _as_object(value: object) -> RowFields | None:
    """Return what a dot leads into, or None if the value has no parts."""
    value = plain(value)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            value = json_files.parse(value)
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, Mapping) else None
