"""The items of one JSON array, bare or in an object, read a few at a time from any layout."""

import itertools
import json
import re
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS, MAX_FIELDS
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import (
    OTHER_WAYS,
    field_name,
    listed,
    outer_names,
    splits_at_dots,
)

_SPACE = re.compile(r"\s*")
_READ_AHEAD = 2**16
# A text that was cut inside an escape or a word like "false" fails this near to its end.
_CUT_WITHIN = 16
# An array of texts under another name may as well be the choices of a single row.
_ARRAYS_OF_TEXTS = ("prompts", "questions", "texts", "inputs", "examples", "data", "rows", "items")
_PARTS_OF_A_ROW = ("choices", "options", "answers")
_OPTION = "(prompt_array, or --prompt-array)"

Items = Iterator[tuple[int, Any]]


class _LongValueError(ValueError):
    """A value that is too long to be a row."""


class _Window:
    """The text that has been read and not yet used, and the line on which that starts."""

    def __init__(self, pieces: Iterator[str], line: int) -> None:
        self._pieces, self.line = pieces, line
        self._text, self._place = "", 0

    def _grow(self) -> bool:
        parts = [self._text[self._place :]]
        # Doubling keeps the repeated parsing linear. Past the limit, a little more settles it.
        wanted = max(_READ_AHEAD, min(len(parts[0]), MAX_CHARACTERS + 1 - len(parts[0])))
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            wanted -= len(piece)
        if len(parts) > 1:
            self._text, self._place = "".join(parts), 0
        return len(parts) > 1

    def _move_to(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def peek(self) -> str:
        """Move to the next character that is no space, and return it; "" at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._grow():
                return self._text[self._place : self._place + 1]

    def take(self, mark: str) -> bool:
        """Move past this character, if it comes next."""
        found = self.peek() == mark
        self._place += found
        return found

    def value(self) -> Any:
        """Move past the value that starts here, and return it."""
        while True:
            try:
                value, end = json_files.DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._place, error.pos)
                if "Unterminated" in error.msg or error.pos > len(self._text) - _CUT_WITHIN:
                    self._check_length(len(self._text))
                    if self._grow():
                        continue
                cause = json_files.cause(error, "file")
                raise ValueError(f"line {line}: not valid JSON: {cause}.") from None
            except RecursionError:
                raise ValueError(f"line {self.line}: {json_files.TOO_DEEP}") from None
            except ValueError as error:
                raise ValueError(f"line {self.line}: {error}") from None
            self._check_length(end)
            if end > len(self._text) - _CUT_WITHIN and self._grow():  # a number may go on
                continue
            self._move_to(end)
            return value

    def _check_length(self, end: int) -> None:
        if end - self._place > MAX_CHARACTERS:
            raise _LongValueError(
                f"line {self.line}: an item has more than {MAX_CHARACTERS} characters. Is a quote "
                "not closed?"
            )


def items(pieces: Iterator[str], line: int) -> Items:
    """Yield each item and its line, of a text that starts with a bracket on this line."""
    text = _Window(pieces, line)
    yield from _array(text)
    _check_end(text)


def named_items(pieces: Iterator[str], line: int, name: str) -> Items:
    """Yield the items of the array that has this name, in a text that starts with a brace."""
    text = _Window(pieces, line)
    arrays: list[str] = []
    count = yield from _named_array(text, name, arrays)
    _check_end(text)
    if count > 1:
        raise ValueError(f"two of its arrays are named {show(name)}. Keep one.")
    if not count:
        raise ValueError(
            f"it has no array {show(name)}, only {listed(arrays)}. Name one {_OPTION}."
        )


def rows_or_items(
    pieces: Iterator[str], line: int, fields: Collection[str], settings: Collection[str]
) -> Items:
    """Yield the objects of a text if they are rows, or else the items of its one object's array.

    A row holds one of `fields`. No key beside the array may be one of `settings`.
    """
    pieces, ahead = itertools.tee(pieces)
    starts_with_row = _starts_with_row(_Window(ahead, line), fields)
    del ahead  # or it would hold all that is read from here on
    text = _Window(pieces, line)
    if not starts_with_row:
        yield from _only_array(text, settings)
    while text.peek():
        yield text.line, text.value()


def refuse_rows_inside(row: Any, fields: Collection[str]) -> None:
    """Refuse what a file has as its only row, if that may as well be an object around the rows."""
    if not isinstance(row, dict) or _names_prompt(row, fields):
        return
    for key in _arrays_of_rows(row, fields):
        raise _row_or_rows(key, f"If it is one row, {OTHER_WAYS}")


def _starts_with_row(text: _Window, fields: Collection[str]) -> bool:
    try:
        first = text.value()
    except _LongValueError:
        return False
    if text.peek() or not any(isinstance(value, list) and value for value in first.values()):
        return True
    for key in _arrays_of_rows(first, fields):
        if _names_prompt(first.keys() - {key}, fields):
            raise _row_or_rows(key, "If it is one row, put it in brackets")
        if field_name(key) in _PARTS_OF_A_ROW:
            raise _row_or_rows(key, f"If it is one row, {OTHER_WAYS}")
    return _names_prompt(first, fields)


def _names_prompt(keys: Iterable[str], fields: Collection[str]) -> bool:
    return not outer_names(fields).isdisjoint(map(field_name, keys))


def _arrays_of_rows(value: dict[str, Any], fields: Collection[str]) -> Iterator[str]:
    for key, array in value.items():
        first = array[0] if isinstance(array, list) and array else None
        if isinstance(first, dict) and _names_prompt(first, fields):
            yield key


def _row_or_rows(key: str, fix_for_a_row: str) -> ValueError:
    return ValueError(
        f"it is one object. If {show(key)} holds its rows, name that array {_OPTION}. "
        f"{fix_for_a_row}."
    )


def _only_array(text: _Window, settings: Collection[str]) -> Items:
    """Yield the items of an object's first array, and refuse it at the end if that was a guess."""
    keys: list[str] = []
    arrays: list[str] = []
    has_texts = False
    for key in _keys(text):
        if len(keys) == MAX_FIELDS:
            raise ValueError(
                f"line {text.line}: its object has more than {MAX_FIELDS} fields. Give an array "
                "of rows, or one row on each line."
            )
        keys.append(key)
        if text.peek() != "[":
            text.value()
            continue
        for place, (line, item) in enumerate(_array(text)):
            if place == 0:
                arrays.append(key)
            if len(arrays) == 1:
                has_texts = has_texts or isinstance(item, str)
                yield line, item
    _check_end(text)
    if len(arrays) > 1:
        raise ValueError(
            f"it has several arrays, {listed(arrays)}. Name the one of prompts {_OPTION}."
        )
    if has_texts and len(keys) > 1 and field_name(arrays[0]) not in _ARRAYS_OF_TEXTS:
        raise ValueError(
            f"it is one object with the fields {listed(keys)}. If {show(arrays[0])} holds the "
            f"prompts, name that array {_OPTION}. If it is one row, {OTHER_WAYS}."
        )
    for key in keys:
        if arrays and key not in arrays and field_name(key) in settings:
            raise ValueError(
                f"{show(key)} stands beside the array {show(arrays[0])}, where it has no effect. "
                f"Give it to each row or to the run. If it is data, name the array {_OPTION}."
            )


def _named_array(
    text: _Window, name: str, arrays: list[str], path: str = ""
) -> Generator[tuple[int, Any], None, int]:
    """Yield the items of an object's arrays of this name, and return how many arrays those are.

    `arrays` gains the names of the others.
    """
    count = 0
    inner_names = {field_name(key): inner for key, inner in splits_at_dots(name)}
    for key in _keys(text):
        if text.peek() == "[" and field_name(key) == field_name(name):
            yield from _array(text)
            count += 1
        elif text.peek() == "[":
            arrays.append(path + key)
            for _ in _array(text):
                pass
        elif text.peek() == "{" and field_name(key) in inner_names:
            inner = inner_names[field_name(key)]
            count += yield from _named_array(text, inner, arrays, f"{path}{key}.")
        else:
            text.value()
    return count


def _array(text: _Window) -> Items:
    for _ in _parts(text, "[", "]"):
        yield text.line, text.value()


def _keys(text: _Window) -> Iterator[str]:
    """Yield each key of an object, with the text at its value, which the caller moves past."""
    for _ in _parts(text, "{", "}"):
        key = text.value()
        if not (isinstance(key, str) and text.take(":")):
            raise _broken(text, "a key in double quotes and a colon must come before each value")
        yield key


def _parts(text: _Window, opening: str, closing: str) -> Iterator[None]:
    """Stop at the start of each part of an array or an object, which the caller moves past."""
    text.take(opening)
    more = not text.take(closing)
    while more:
        if text.peek() == closing:
            raise _broken(text, "a comma comes before the closing bracket")
        yield
        more = text.take(",")
        if not more and not text.take(closing):
            raise _broken(text, "a comma is missing" if text.peek() else "the file ends too soon")


def _check_end(text: _Window) -> None:
    if text.peek():
        raise _broken(text, "something follows the array. Give one array, or one object a line")


def _broken(text: _Window, cause: str) -> ValueError:
    return ValueError(f"line {text.line}: not valid JSON: {cause}.")
