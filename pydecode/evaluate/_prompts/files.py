"""Opening a prompt file: which format it has, and the reader of that format's rows."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydecode._imports import needs_extra
from pydecode._inputs import json_files
from pydecode._inputs.scalars import choice, plain, show
from pydecode.evaluate._prompts import csv_rows
from pydecode.evaluate._prompts.csv_header import header_in
from pydecode.evaluate._prompts.fields import (
    NumberedRows,
    RowKeys,
    check_columns,
    field_name,
    names_any_field,
)
from pydecode.evaluate._prompts.json_rows import ARRAY_NAME_NEEDS_OBJECT, json_rows, value_or_error
from pydecode.evaluate._prompts.text_lines import (
    PARQUET_MAGIC,
    NumberedLines,
    line_pieces,
    open_text,
    whole_lines,
)

FORMATS = ("jsonl", "csv", "text", "parquet")
_FORMAT_OF_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
}
_GIVE_THE_FORMAT = f"Give the format (prompt_format, or --prompt-format): {', '.join(FORMATS)}."


@dataclasses.dataclass(frozen=True)
class FileLayout:
    """What a user says of a file that its name and content do not: see `run`."""

    prompt_format: str | None = None
    columns: list[str] | None = None
    prompt_array: str | None = None

    @classmethod
    def checked(cls, prompt_format: object, columns: object, prompt_array: object) -> "FileLayout":
        """Return the layout of the arguments as a user gave them."""
        file_format = None
        if prompt_format is not None:
            file_format = choice("prompt_format", prompt_format, FORMATS)
        if not isinstance(prompt_array, str | None):
            raise TypeError(f"prompt_array must be a key, as text, got {show(prompt_array)}.")
        column_names = None if columns is None else _column_names(columns)
        return cls(file_format, column_names, prompt_array)

    def format_of(self, suffix: str) -> str | None:
        """Return the format of a file with this suffix, if it is known."""
        if self.prompt_format is not None:
            return self.prompt_format
        by_suffix = _FORMAT_OF_SUFFIX.get(suffix)
        if by_suffix in (None, "text"):
            if self.columns is not None:
                return "csv"
            if self.prompt_array is not None:
                return "jsonl"
        return by_suffix

    def check_effect(self, file_format: str | None) -> None:
        """Refuse an option that has no effect on this format. None is for what is not a file."""
        if self.prompt_format is not None and file_format is None:
            raise ValueError("prompt_format has no effect unless prompts is a file. Leave it out.")
        if self.columns is not None and file_format != "csv":
            raise ValueError("columns (--columns) is only for a CSV or TSV file. Leave it out.")
        if self.prompt_array is not None and file_format != "jsonl":
            raise ValueError(ARRAY_NAME_NEEDS_OBJECT)


def _column_names(columns: object) -> list[str]:
    """Return the names in a list, or in a text with commas between them."""
    names = columns.split(",") if isinstance(columns, str) else plain(columns)
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise TypeError(f"columns must be a list of names, got {show(columns)}.")
    names = [name.strip() for name in names]
    if not names or "" in names:
        raise ValueError(f"columns needs a name for each column, got {show(columns)}.")
    with json_files.blame("columns"):
        check_columns([field_name(name) for name in names])
    return names


@contextlib.contextmanager
def open_rows(
    path: Path, layout: FileLayout, row_keys: RowKeys
) -> Iterator[tuple[str, NumberedRows]]:
    """Give what the numbers of a file's rows count, "line" or "row", and the numbered rows."""
    if not path.exists():
        raise FileNotFoundError(f"there is no prompt file {path}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    file_format = layout.format_of(suffix)
    with path.open("rb") as file, json_files.blame(path):
        if file_format == "parquet" or file.peek(len(PARQUET_MAGIC)).startswith(PARQUET_MAGIC):
            layout.check_effect("parquet")
            with needs_extra("parquet", "a Parquet file", "pyarrow"):
                from pydecode.evaluate._prompts import parquet
            yield "row", enumerate(parquet.rows(file), 1)
            return
        with open_text(file) as text:
            yield "line", _rows_of_lines(line_pieces(text), suffix, layout, row_keys)


def _rows_of_lines(
    pieces: NumberedLines, suffix: str, layout: FileLayout, row_keys: RowKeys
) -> NumberedRows:
    file_format = layout.format_of(suffix)
    if file_format is None:
        raise ValueError(
            "the name does not end in .jsonl, .json, .csv, .tsv, .txt or .parquet. "
            f"{_GIVE_THE_FORMAT}"
        )
    layout.check_effect(file_format)
    if file_format == "jsonl":
        has_jsonl_suffix = suffix in (".jsonl", ".ndjson")
        return json_rows(pieces, layout.prompt_array, row_keys, has_jsonl_suffix=has_jsonl_suffix)
    lines = whole_lines(pieces)
    if file_format == "text":
        is_format_given = layout.prompt_format is not None
        return _plain_text_rows(lines, row_keys.fields, is_format_given=is_format_given)
    is_tsv = suffix == ".tsv"
    if layout.columns is None:
        return csv_rows.under_header(lines, row_keys, is_tsv=is_tsv)
    return csv_rows.under_columns(lines, layout.columns, row_keys, is_tsv=is_tsv)


def _plain_text_rows(
    lines: NumberedLines, fields: Sequence[str], *, is_format_given: bool
) -> NumberedRows:
    """Yield each line that is not blank as a prompt."""
    is_first, has_warned = True, False
    for number, line in lines:
        if not line.strip():
            continue
        if is_first and not is_format_given and _names_a_prompt_field(line, fields):
            raise ValueError(
                f"line {number} looks like JSONL or a CSV header, not a prompt. {_GIVE_THE_FORMAT}"
            )
        is_first = False
        prompt = line.removesuffix("\n")
        if prompt[-1].isspace() and not has_warned:
            message = f"line {number} ends in a space. Spaces are kept, and change what follows."
            warnings.warn(message, stacklevel=2)
            has_warned = True
        yield number, prompt


def _names_a_prompt_field(line: str, fields: Sequence[str]) -> bool:
    """Say whether a line is a JSON object or a CSV header that has one of these fields."""
    value = value_or_error(line)
    if isinstance(value, dict) and names_any_field(value, fields):
        return True
    return header_in(line, fields) is not None
