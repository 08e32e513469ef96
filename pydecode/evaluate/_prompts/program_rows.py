"""A row as a program gets it: with its fields as they were written, and perhaps with no prompt.

A row that has a prompt is read as in any run, and so keeps its id and its digest. That lets one
output hold configs with a program and configs without.
"""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import CsvRow, RowFields, TableRow, field_name
from pydecode.evaluate._prompts.items import RunPrompt, read_fields_alone, read_prompt
from pydecode.evaluate._prompts.shapes import PromptFinder

# In a CSV file, these cells hold JSON.
_JSON_CELLS = ("messages", "turns", "conversations", "body", "settings", "chat_template_kwargs")


def read_program_row(row: object, index: int, finder: PromptFinder) -> RunPrompt:
    """Return a row's prompt and settings, with the `fields` that a program is given."""
    prompt = _read(row, index, finder)
    fields = _as_written(row) if isinstance(row, Mapping) else {"prompt": row}
    if finder.is_given:
        fields["prompt"] = prompt.content
    return dataclasses.replace(prompt, fields=fields)


def _read(row: object, index: int, finder: PromptFinder) -> RunPrompt:
    if not finder.is_optional:
        return read_prompt(row, index, finder)
    if not isinstance(row, Mapping):
        if not isinstance(row, str | list):
            raise TypeError(
                f"a row must be an object with fields, a text or a conversation, got {show(row)}."
            )
        return read_prompt(row, index, finder)
    if _is_batch_request(row):  # whose settings would be lost if it were taken for data
        return read_prompt(row, index, finder)
    # What is no prompt is the program's data. A fault in the settings is raised again below.
    with contextlib.suppress(TypeError, ValueError):
        return read_prompt(row, index, finder)
    return read_fields_alone(row, index)


def _is_batch_request(row: RowFields) -> bool:
    return {"custom_id", "body"} <= {field_name(str(key)) for key in row}


def _as_written(row: RowFields) -> dict[Any, Any]:
    """Return a row's fields. One of a table has all the columns, also where its cell is empty."""
    if isinstance(row, CsvRow):
        return {name: _cell(name, row.get(name, "")) for name in row.names}
    if isinstance(row, TableRow):
        return dict.fromkeys(row.names) | row
    return dict(row)


def _cell(column: str, text: str) -> object:
    if field_name(column) in _JSON_CELLS:
        with contextlib.suppress(ValueError):
            value = json_files.parse(text)
            if isinstance(value, list | dict):
                return value
    return text
