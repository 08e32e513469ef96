"""The rows of a JSON, CSV, text or Parquet file, however it was saved."""

import contextlib
import dataclasses
import gzip
import io
import itertools
import json
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydecode._imports import needs_extra
from pydecode._inputs import json_files
from pydecode._inputs.limits import MAX_CHARACTERS, SURROGATE
from pydecode._inputs.scalars import choice, plain, show
from pydecode.evaluate._prompts import csv_rows as _csv_rows
from pydecode.evaluate._prompts import json_array as _json_array
from pydecode.evaluate._prompts.csv_rows import Lines
from pydecode.evaluate._prompts.fields import (
    OTHER_WAYS,
    check_columns,
    field_name,
    listed,
    outer_names,
)

FORMATS = ("jsonl", "csv", "text", "parquet")
_SUFFIXES = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text"), "text"),
    ".parquet": "parquet",
}
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1\x15"  # with the start of its first header, since a text may begin with PAR1
_PACKED = {
    b"PK\x03\x04": "a workbook or zip file",
    b"\x28\xb5\x2f\xfd": "Zstandard data",
    _GZIP: "gzip data inside gzip",
    _PARQUET: "Parquet inside gzip",
}
_ONE_ROW_A_LINE = (".jsonl", ".ndjson")
_NO_OBJECT = (
    "prompt_array (--prompt-array) is only for a JSON file that is one object. Leave it out."
)

# A line's number, and what it holds or why it cannot be read.
Row = tuple[int, Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """What a user says of a file that its name and content do not: see `run`."""

    prompt_format: str | None = None
    columns: list[str] | None = None
    prompt_array: str | None = None

    @classmethod
    def checked(cls, prompt_format: Any, columns: Any, prompt_array: Any) -> "Layout":
        """Return the layout of the arguments as a user gave them."""
        if prompt_format is not None:
            choice("prompt_format", prompt_format, FORMATS)
        if not isinstance(prompt_array, str | None):
            raise TypeError(f"prompt_array must be a key, as text, got {show(prompt_array)}.")
        if columns is None:
            return cls(prompt_format, None, prompt_array)
        names = columns.split(",") if isinstance(columns, str) else plain(columns)
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"columns must be a list of names, got {show(columns)}.")
        if not (names and all(map(str.strip, names))):
            raise ValueError(f"columns needs a name for each column, got {show(columns)}.")
        with json_files.blame("columns"):
            check_columns([field_name(name) for name in names])
        return cls(prompt_format, [name.strip() for name in names], prompt_array)

    def format_of(self, suffix: str) -> str | None:
        """Return the format of a file with this suffix, if it is known."""
        by_name = _SUFFIXES.get(suffix)
        if self.prompt_format is None and by_name in (None, "text"):
            if self.columns is not None:
                return "csv"
            if self.prompt_array is not None:
                return "jsonl"
        return self.prompt_format or by_name

    def check_effect(self, file_format: str | None) -> None:
        """Refuse what says nothing of a file in this format, or for None, of what is no file."""
        if self.prompt_format is not None and file_format is None:
            raise ValueError("prompt_format has no effect unless prompts is a file. Leave it out.")
        if self.columns is not None and file_format != "csv":
            raise ValueError("columns (--columns) is only for a CSV or TSV file. Leave it out.")
        if self.prompt_array is not None and file_format != "jsonl":
            raise ValueError(_NO_OBJECT)


class Sought(NamedTuple):
    """The names by which a file's rows are told from what stands around them.

    A row has one of `columns`, of which `fields` hold a prompt as it is. `settings` act in a row.
    """

    columns: Sequence[str]
    fields: Sequence[str]
    settings: Collection[str] = ()


@contextlib.contextmanager
def opened(path: Path, layout: Layout, sought: Sought) -> Iterator[tuple[str, Iterator[Row]]]:
    """Give what a file's places are called, and each row or a `ValueError` in its place."""
    if not path.exists():
        raise FileNotFoundError(f"there is no prompt file {path}.")
    with path.open("rb") as raw, json_files.blame(path):
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        file_format = "parquet" if raw.peek(5).startswith(_PARQUET) else layout.format_of(suffix)
        if file_format == "parquet":
            layout.check_effect(file_format)
            with needs_extra("parquet", "a Parquet file", "pyarrow"):
                from pydecode.evaluate._prompts import parquet as _parquet
            yield "row", enumerate(_parquet.rows(raw), 1)
            return
        with _as_text(raw) as text:
            if file_format is None:
                raise ValueError(
                    "the name does not end in .jsonl, .json, .csv, .tsv, .txt or .parquet. Give "
                    f"the format (prompt_format, or --prompt-format): {', '.join(FORMATS)}."
                )
            layout.check_effect(file_format)
            pieces = _numbered(text)
            if file_format == "jsonl":
                array, is_named_jsonl = layout.prompt_array, suffix in _ONE_ROW_A_LINE
                yield "line", _json_rows(pieces, array, sought, is_named_jsonl=is_named_jsonl)
            elif file_format == "csv":
                is_tsv = suffix == ".tsv"
                yield "line", _table_rows(_whole(pieces), layout.columns, sought, is_tsv=is_tsv)
            else:
                sure = layout.prompt_format is not None
                yield "line", _text_rows(_whole(pieces), sought.fields, sure=sure)


@contextlib.contextmanager
def _as_text(raw: io.BufferedReader) -> Iterator[TextIO]:
    data: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
    try:
        encoding = _encoding(data.peek(4096)[:4096])
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        with io.TextIOWrapper(data, encoding, errors) as text:
            yield text
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its gzip data is cut or damaged. Get it again. ({error})") from None


def _encoding(head: bytes) -> str:
    for magic, kind in _PACKED.items():
        if head.startswith(magic):
            raise ValueError(f"this is {kind}, not text. Save it as JSONL, CSV or plain text.")
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return marked
    # With no mark, that call expects a first character in ASCII, which prompts need not have.
    even, odd = head[::2].count(0), head[1::2].count(0)
    return "utf-8" if max(even, odd) <= len(head) / 8 else f"utf-16-{'le' if odd > even else 'be'}"


def _numbered(text: TextIO) -> Lines:
    """Yield each line with its number. One that is too long comes in pieces."""
    number, is_new = 0, True
    try:
        for line in iter(lambda: text.readline(MAX_CHARACTERS + 1), ""):
            number += is_new
            if "\0" in line:
                raise ValueError(f"line {number}: it holds a NUL. Remove that, or save as UTF-8.")
            if SURROGATE.search(line):
                raise ValueError(f"line {number}: not UTF-8 or UTF-16 text. Save it as UTF-8.")
            yield number, line
            is_new = line.endswith("\n")
    except UnicodeError:
        raise ValueError(f"after line {number}: damaged UTF-16 text. Save it as UTF-8.") from None


def _whole(pieces: Lines) -> Lines:
    for number, line in pieces:
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            raise ValueError(
                f"line {number}: it has more than {MAX_CHARACTERS} characters. Put one prompt on "
                "a line."
            )
        # Files that were joined have a byte order mark at each seam.
        yield number, line.removeprefix("\ufeff")


def _json_rows(
    pieces: Lines, array_name: str | None, sought: Sought, *, is_named_jsonl: bool
) -> Iterator[Row]:
    """Yield the rows of JSONL, or of one JSON value that may span lines."""
    number, first = _next_filled(pieces) or (1, "")
    start = first.removeprefix("\ufeff").lstrip()
    is_object, second = start.startswith("{"), None
    if is_object and first.endswith("\n") and (second := _next_filled(pieces)):
        blank_lines = ((blank, "\n") for blank in range(number + 1, second[0]))
        pieces = itertools.chain(blank_lines, [second], pieces)
    text = itertools.chain([start], (piece for _, piece in pieces))
    lines = _whole(itertools.chain([(number, first)], pieces))
    if is_named_jsonl:  # where a line that ends too soon is likelier a bad row
        is_one_value = start.rstrip().endswith(("{", "["))
    else:
        is_one_value = second is None or _is_left_open(start)
    if array_name is not None:
        if not is_object:
            raise ValueError(_NO_OBJECT)
        yield from _json_array.named_items(text, number, array_name)
    elif start.startswith("[") and not _is_chat(start):
        yield from _json_array.items(text, number)
    elif is_object and is_one_value:
        yield from _json_array.rows_or_items(text, number, sought.columns, sought.settings)
    else:
        for number, row in _json_lines(lines):
            if is_object and second is None:
                _json_array.refuse_rows_inside(row, sought.columns)
            yield number, row


def _next_filled(pieces: Lines) -> tuple[int, str] | None:
    """Move past blank lines, and return the next piece. One of an overlong line is never blank."""
    for number, piece in pieces:
        if piece.removeprefix("\ufeff").strip() or len(piece) > MAX_CHARACTERS:
            return number, piece
    return None


def _is_left_open(line: str) -> bool:
    """Say whether a line is the start of a JSON value that goes on below it."""
    try:
        json_files.DECODER.decode(line)
    except json.JSONDecodeError as error:
        return not line[error.pos :].strip()
    except (ValueError, RecursionError):
        return False
    return False


def _is_chat(line: str) -> bool:
    """Tell the first of a file's conversations, one on each line, from an array of prompts."""
    try:
        first, _ = json_files.DECODER.raw_decode(line[1:].lstrip())
    except (ValueError, RecursionError):
        return False
    return is_message(first) or is_sharegpt(first)


def is_sharegpt(value: Any) -> bool:
    """Say whether this has the form of one of ShareGPT's messages."""
    return isinstance(value, Mapping) and "role" not in value and {"from", "value"} <= {*value}


def is_message(value: Any) -> bool:
    """Say whether this has the form of a chat's message."""
    return (
        isinstance(value, Mapping)
        and "role" in value
        and bool({"content", "tool_calls"} & {*value})
    )


def _json_lines(lines: Lines) -> Iterator[Row]:
    fault_above = ""
    for number, line in lines:
        if line.strip() in ("[", "{"):
            raise ValueError(
                f"{fault_above}line {number}: this JSON spans several lines. Put one whole object "
                "on each line, or one array of prompts with no text above it."
            )
        if line.strip():
            value = _json_value(line)
            if isinstance(value, ValueError) and not fault_above:
                fault_above = f"line {number}: {value}\n"
            yield number, value


def _json_value(line: str) -> Any:
    try:
        return json_files.parse(line)
    except ValueError as error:
        return error


def _text_rows(lines: Lines, fields: Sequence[str], *, sure: bool) -> Iterator[Row]:
    warned = False
    for number, line in lines:
        if not line.strip():
            continue
        if not sure:
            value = _json_value(line)
            keys = map(field_name, value) if isinstance(value, dict) else ()
            if not outer_names(fields).isdisjoint(keys) or _csv_rows.header_in(line, fields):
                raise ValueError(
                    f"line {number} looks like JSONL or a CSV header, not a prompt. Give the "
                    f"format (prompt_format, or --prompt-format): {', '.join(FORMATS)}."
                )
            sure = True
        prompt = line.removesuffix("\n")
        if prompt[-1].isspace() and not warned:
            message = f"line {number} ends in a space. Spaces are kept, and change what follows."
            warnings.warn(message, stacklevel=2)
            warned = True
        yield number, prompt


def _table_rows(
    lines: Lines, columns: list[str] | None, sought: Sought, *, is_tsv: bool
) -> Iterator[Row]:
    if columns is None:
        return _csv_rows.under_header(lines, sought.columns, sought.fields, is_tsv=is_tsv)
    if outer_names(sought.columns).isdisjoint(map(field_name, columns)):
        raise ValueError(
            f"columns (--columns) must name {' or '.join(map(repr, sought.columns))}, got "
            f"{listed(columns)}. Rename one, or {OTHER_WAYS}."
        )
    return _csv_rows.under_columns(lines, columns, is_tsv=is_tsv)
