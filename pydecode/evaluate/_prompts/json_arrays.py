"""Which array of a JSON file holds its rows: a bare one, a named one, or an object's only one."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from pydecode._inputs.limits import MAX_FIELDS
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import (
    NAME_THE_PROMPT_FIELD,
    NumberedRows,
    RowKeys,
    field_name,
    listed,
    names_any_field,
    splits_at_dots,
)
from pydecode.evaluate._prompts.json_stream import JsonStream, ValueTooLongError

# An array of texts under another name may as well be the choices of a single row.
_ARRAYS_OF_TEXTS = ("prompts", "questions", "texts", "inputs", "examples", "data", "rows", "items")
_PARTS_OF_A_ROW = ("choices", "options", "answers")
_OPTION = "(prompt_array, or --prompt-array)"


def rows_of_bare_array(pieces: Iterator[str], first_line: int) -> NumberedRows:
    """Yield the items of a text that is one array."""
    stream = JsonStream(pieces, first_line)
    yield from stream.read_items()
    _check_at_end(stream)


def rows_of_named_array(pieces: Iterator[str], first_line: int, name: str) -> NumberedRows:
    """Yield the items of the array that has this name, in a text that is one object."""
    stream = JsonStream(pieces, first_line)
    seen = _ArraysSeen()
    yield from _search_object(stream, name, seen)
    _check_at_end(stream)
    if seen.matches > 1:
        raise ValueError(f"two of its arrays are named {show(name)}. Keep one.")
    if not seen.matches:
        raise ValueError(
            f"it has no array {show(name)}, only {listed(seen.other_names)}. Name one {_OPTION}."
        )


def rows_of_objects(pieces: Iterator[str], first_line: int, row_keys: RowKeys) -> NumberedRows:
    """Yield the objects of a text if they are rows, or else the items of its one object's array."""
    pieces, lookahead = itertools.tee(pieces)
    starts_with_row = _starts_with_row(JsonStream(lookahead, first_line), row_keys.columns)
    del lookahead  # or the tee would hold all that is read from here on
    stream = JsonStream(pieces, first_line)
    if not starts_with_row:
        yield from _rows_of_only_array(stream, row_keys.settings)
    while not stream.at_end():
        yield stream.line, stream.read_value()


def refuse_rows_inside(row: object, columns: Collection[str]) -> None:
    """Refuse what a file has as its only row, if that may as well be an object around the rows."""
    if not isinstance(row, dict) or names_any_field(row, columns):
        return
    if keys := _keys_of_row_arrays(row, columns):
        raise _ambiguous_object(keys[0], fix_for_a_row=NAME_THE_PROMPT_FIELD)


def _starts_with_row(stream: JsonStream, columns: Collection[str]) -> bool:
    """Say whether a text's first object is a row, and not a wrapper around an array of rows."""
    try:
        first_object = stream.read_value()
    except ValueTooLongError:
        return False
    assert isinstance(first_object, dict)
    holds_array = any(isinstance(value, list) and value for value in first_object.values())
    if not stream.at_end() or not holds_array:
        return True
    for key in _keys_of_row_arrays(first_object, columns):
        if names_any_field(first_object.keys() - {key}, columns):
            raise _ambiguous_object(key, fix_for_a_row="put it in brackets")
        if field_name(key) in _PARTS_OF_A_ROW:
            raise _ambiguous_object(key, fix_for_a_row=NAME_THE_PROMPT_FIELD)
    return names_any_field(first_object, columns)


def _keys_of_row_arrays(json_object: Mapping[str, object], columns: Collection[str]) -> list[str]:
    """Return the keys that hold an array whose first item is an object with a prompt."""
    keys = []
    for key, value in json_object.items():
        first_item = value[0] if isinstance(value, list) and value else None
        if isinstance(first_item, dict) and names_any_field(first_item, columns):
            keys.append(key)
    return keys


def _ambiguous_object(key: str, *, fix_for_a_row: str) -> ValueError:
    return ValueError(
        f"it is one object. If {show(key)} holds its rows, name that array {_OPTION}. "
        f"If it is one row, {fix_for_a_row}."
    )


def _rows_of_only_array(stream: JsonStream, settings: Collection[str]) -> NumberedRows:
    """Yield the items of an object's first array, and refuse it at the end if that was a guess."""
    keys: list[str] = []
    array_keys: list[str] = []  # of the arrays that are not empty
    has_texts = False
    for key in stream.read_keys():
        if len(keys) == MAX_FIELDS:
            raise ValueError(
                f"line {stream.line}: its object has more than {MAX_FIELDS} fields. Give an array "
                "of rows, or one row on each line."
            )
        keys.append(key)
        if not stream.at_array():
            stream.read_value()
            continue
        for index, (line, item) in enumerate(stream.read_items()):
            if index == 0:
                array_keys.append(key)
            if len(array_keys) == 1:
                has_texts = has_texts or isinstance(item, str)
                yield line, item
    _check_at_end(stream)
    if len(array_keys) > 1:
        raise ValueError(
            f"it has several arrays, {listed(array_keys)}. Name the one of prompts {_OPTION}."
        )
    if array_keys:
        _check_keys_beside_array(keys, array_keys[0], settings, has_texts=has_texts)


def _check_keys_beside_array(
    keys: list[str], array_key: str, settings: Collection[str], *, has_texts: bool
) -> None:
    """Refuse an object that may be a single row, or that has a setting which no row would get."""
    if has_texts and len(keys) > 1 and field_name(array_key) not in _ARRAYS_OF_TEXTS:
        raise ValueError(
            f"it is one object with the fields {listed(keys)}. If {show(array_key)} holds the "
            f"prompts, name that array {_OPTION}. If it is one row, {NAME_THE_PROMPT_FIELD}."
        )
    for key in keys:
        if key != array_key and field_name(key) in settings:
            raise ValueError(
                f"{show(key)} stands beside the array {show(array_key)}, where it has no effect. "
                f"Give it to each row or to the run. If it is data, name the array {_OPTION}."
            )


@dataclasses.dataclass
class _ArraysSeen:
    """How many arrays of an object have the name that is sought, and the names of the others."""

    matches: int = 0
    other_names: list[str] = dataclasses.field(default_factory=list)


def _search_object(
    stream: JsonStream, name: str, seen: _ArraysSeen, prefix: str = ""
) -> NumberedRows:
    """Yield the items of each array of this name in the next object. A dot leads into an object.

    `prefix` is the dotted name of that object, for messages.
    """
    inner_names = {field_name(key): inner_name for key, inner_name in splits_at_dots(name)}
    for key in stream.read_keys():
        if stream.at_array() and field_name(key) == field_name(name):
            seen.matches += 1
            yield from stream.read_items()
        elif stream.at_array():
            seen.other_names.append(prefix + key)
            _skip(stream.read_items())
        elif stream.at_object() and field_name(key) in inner_names:
            inner_name = inner_names[field_name(key)]
            yield from _search_object(stream, inner_name, seen, f"{prefix}{key}.")
        else:
            stream.read_value()


def _skip(items: Iterable[object]) -> None:
    """Pass over an array item by item, since it may be too large to build."""
    for _ in items:
        pass


def _check_at_end(stream: JsonStream) -> None:
    if not stream.at_end():
        raise stream.syntax_error(
            "something follows the array. Give one array, or one object a line"
        )
