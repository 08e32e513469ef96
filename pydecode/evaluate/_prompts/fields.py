"""A row's fields, and how a name that a user gives finds one of them."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_FIELDS
from pydecode._inputs.scalars import plain, show

OTHER_WAYS = "name the field of prompts (prompt_field, or --prompt-field), or give a template"
_FIELDS_LISTED = 40


class Sparse(dict[str, Any]):
    """A table's row, without its empty cells.

    `names` are those of all the columns. `with_nulls` is the row as its table holds it, where
    objects still have the keys that the table filled in.
    """

    def __init__(
        self, cells: Any, names: Iterable[Any], with_nulls: Mapping[Any, Any] | None = None
    ) -> None:
        super().__init__(cells)
        self.names = [str(name) for name in names]
        self.with_nulls = with_nulls or {}


class Cells(Sparse):
    """A CSV row: every value is still text."""


class _NoSuchFieldError(LookupError):
    def __init__(self, name: str, names: list[str]) -> None:
        super().__init__(name)
        self.name, self.names = name, names


def field_name(name: str) -> str:
    """Return a column's name as the code spells it: ``Top-P`` is ``top_p``."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def names_in(row: Mapping[Any, Any]) -> list[str]:
    """Return the names of a row's fields, empty ones too."""
    return row.names if isinstance(row, Sparse) else list(map(str, row))


def listed(names: Sequence[str]) -> str:
    """Spell the names of some fields for a message."""
    shown = f"[{', '.join(map(show, names[:_FIELDS_LISTED]))}]"
    more = len(names) - _FIELDS_LISTED
    return f"{shown} and {more} more" if more > 0 else shown


def check_columns(names: Sequence[str]) -> None:
    """Refuse a table with too many columns, or with two of one name."""
    if len(names) > MAX_FIELDS:
        raise ValueError(f"there are more than {MAX_FIELDS} columns. Drop some.")
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise ValueError(f"two columns are named {show(name)}. Keep one.")


def splits_at_dots(name: str) -> list[tuple[str, str]]:
    """Return each way to read a name as a key and a name inside it, the longest key first."""
    dots = [place for place, character in enumerate(name) if character == "."]
    return [(name[:place], name[place + 1 :]) for place in reversed(dots)]


def outer_names(names: Iterable[str]) -> set[str]:
    """Return the keys of a row that these names may be or lead into, spelt by `field_name`."""
    keys = set()
    for name in names:
        keys.add(field_name(name))
        keys.update(field_name(key) for key, _ in splits_at_dots(name))
    return keys


def field_of(
    row: Mapping[Any, Any], name: str, missing: Callable[[str, list[str]], Exception]
) -> Any:
    """Return a row's field, by its name or as `field_name` spells that. An empty cell is None.

    A dot leads into an object, a list, or the JSON text of either, unless a key holds that dot
    itself. `missing` makes the error, given the name that is not there and those that are.
    """
    try:
        return _follow(row, name)
    except _NoSuchFieldError as absent:
        with contextlib.suppress(_NoSuchFieldError):
            if isinstance(row, Sparse):
                _follow(row.with_nulls, name)
                return None
        raise missing(absent.name, absent.names) from None


def _follow(row: Mapping[Any, Any], name: str) -> Any:
    with contextlib.suppress(KeyError):
        return _value_at(row, name)
    absent = None
    for key, inner_name in splits_at_dots(name):
        try:
            inside = _as_object(_value_at(row, key))
            if inside is not None:
                return _follow(inside, inner_name)
        except KeyError:
            continue
        except _NoSuchFieldError as deeper:
            absent = absent or deeper
    raise absent or _NoSuchFieldError(name, names_in(row))


def _value_at(row: Mapping[Any, Any], name: str) -> Any:
    """Return the value of one key, which may be spelt otherwise, or raise `KeyError`."""
    if name in row:
        return row[name]
    names, spelt = names_in(row), field_name(name)
    matches = [name] if name in names else [key for key in names if field_name(key) == spelt]
    if not matches:
        raise KeyError(name)
    if len(matches) > 1:
        raise ValueError(f"{show(name)} is given twice, as {listed(matches)}. Keep one.")
    return next((value for key, value in row.items() if str(key) == matches[0]), None)


def _as_object(value: Any) -> Mapping[Any, Any] | None:
    """Return what a dot leads into, or None if the value has no parts."""
    value = plain(value)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            value = json_files.parse(value)
    if isinstance(value, list | tuple):
        return {str(place): item for place, item in enumerate(value)}
    return value if isinstance(value, Mapping) else None
