"""The rows of a JSON file. Its first lines tell whether it is JSONL, an array or an object."""

import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS
from pydecode.evaluate._prompts import json_arrays
from pydecode.evaluate._prompts.fields import NumberedRows, RowKeys
from pydecode.evaluate._prompts.messages import is_message, is_sharegpt
from pydecode.evaluate._prompts.text_lines import BYTE_ORDER_MARK, NumberedLines, whole_lines

ARRAY_NAME_NEEDS_OBJECT = (
    "prompt_array (--prompt-array) is only for a JSON file that is one object. Leave it out."
)


class _OpeningLine(NamedTuple):
    """The first line of a file that is not blank."""

    number: int
    text: str  # without the white space before it
    is_lone_object: bool  # it opens an object, and is the only line or is past the limit


def json_rows(
    pieces: NumberedLines, array_name: str | None, row_keys: RowKeys, *, has_jsonl_suffix: bool
) -> NumberedRows:
    """Yield the rows of JSONL, or of JSON values that may span lines."""
    opening, pieces = _peek_at_opening(pieces)
    opens_object = opening.text.startswith("{")
    if array_name is not None:
        if not opens_object:
            raise ValueError(ARRAY_NAME_NEEDS_OBJECT)
        yield from json_arrays.rows_of_named_array(_texts(pieces), opening.number, array_name)
    elif opening.text.startswith("[") and not _is_conversation(opening.text):
        yield from json_arrays.rows_of_bare_array(_texts(pieces), opening.number)
    elif opens_object and not _is_one_object_a_line(opening, has_jsonl_suffix=has_jsonl_suffix):
        yield from json_arrays.rows_of_objects(_texts(pieces), opening.number, row_keys)
    else:
        for number, row in _jsonl_rows(whole_lines(pieces)):
            if opening.is_lone_object:
                json_arrays.refuse_rows_inside(row, row_keys.columns)
            yield number, row


def _peek_at_opening(pieces: NumberedLines) -> tuple[_OpeningLine, NumberedLines]:
    """Return the first line that is not blank, and all the pieces from that line on."""
    number, line = _next_filled(pieces) or (1, "")
    text = line.removeprefix(BYTE_ORDER_MARK).lstrip()
    is_lone_object = text.startswith("{")
    if is_lone_object and line.endswith("\n"):
        second = _next_filled(pieces)
        if second is not None:
            is_lone_object = False
            second_number, _ = second
            blank_lines = ((blank, "\n") for blank in range(number + 1, second_number))
            pieces = itertools.chain(blank_lines, [second], pieces)
    return _OpeningLine(number, text, is_lone_object), itertools.chain([(number, line)], pieces)


def _next_filled(pieces: NumberedLines) -> tuple[int, str] | None:
    """Move past blank lines, and return the next piece. One of an overlong line is never blank."""
    for number, piece in pieces:
        if piece.removeprefix(BYTE_ORDER_MARK).strip() or len(piece) > MAX_CHARACTERS:
            return number, piece
    return None


def _texts(pieces: NumberedLines) -> Iterator[str]:
    return (piece for _, piece in pieces)


def _is_one_object_a_line(opening: _OpeningLine, *, has_jsonl_suffix: bool) -> bool:
    """Say whether a file that starts with an object is JSONL."""
    if has_jsonl_suffix:  # where a line that ends too soon is likelier a bad row
        return not opening.text.rstrip().endswith(("{", "["))
    return not opening.is_lone_object and not _is_left_open(opening.text)


def _is_left_open(line: str) -> bool:
    """Say whether a line is the start of a JSON value that goes on below it."""
    try:
        json_files.DECODER.decode(line)
    except json.JSONDecodeError as error:
        return not line[error.pos :].strip()
    except (ValueError, RecursionError):
        return False
    return False


def _is_conversation(line: str) -> bool:
    """Tell the first of a file's conversations, one on each line, from an array of prompts."""
    try:
        first_item, _ = json_files.DECODER.raw_decode(line.removeprefix("[").lstrip())
    except (ValueError, RecursionError):
        return False
    return is_message(first_item) or is_sharegpt(first_item)


def _jsonl_rows(lines: NumberedLines) -> NumberedRows:
    # A bracket alone on its line ends the reading. The first bad line may be why it was not
    # the first line, as a Markdown fence is.
    first_error = ""
    for number, line in lines:
        if line.strip() in ("[", "{"):
            raise ValueError(
                f"{first_error}line {number}: this JSON spans several lines. Put one whole object "
                "on each line, or one array of prompts with no text above it."
            )
        if line.strip():
            row = value_or_error(line)
            if isinstance(row, ValueError) and not first_error:
                first_error = f"line {number}: {row}\n"
            yield number, row


def value_or_error(line: str) -> object:
    """Return the JSON value of a line, or the `ValueError` that says why it has none."""
    try:
        return json_files.parse(line)
    except ValueError as error:
        return error
