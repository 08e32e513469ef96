"""The records that a report reads: as the run wrote them, or as another tool saved them again."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import TypeGuard, cast

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._records.files import read_records
from pydecode.evaluate._records.schema import Record

_NAME_THE_OUTPUT = (
    "Name the output of a run, or a copy as JSON with an object for each record (in pandas, "
    'to_json with orient="records").'
)
# The keys that a report reads. A table may have turned an id or a config's name into a number.
_TYPES: dict[str, type | UnionType] = {
    "id": str | int | float,
    "config": str | int | float,
    "sample": int,
    "index": int,
    "tokens": list,
    "metadata": dict,
    "settings": dict,
    "turn": int | None,
}
_TYPES_UNLESS_FAILED = _TYPES | {"text": str, "reply": str | None}
# Files that were joined have a byte order mark at each seam.
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def records_in(path: Path) -> Iterator[Record]:
    """Yield each record, with all the keys that a report reads."""
    for saved in _saved_records(path):
        record = _with_table_edits_undone(saved)
        _check_keys(record, path)
        record["config"] = str(record["config"])  # a table makes a number of a name like "1"
        yield cast(Record, record)


def _saved_records(path: Path) -> Iterator[Mapping[str, object]]:
    """Read a file as a run's output if it starts as one, and else as a copy."""
    with path.open("rb") as file:
        records = (record for record, _ in read_records(file, unended=True))
        try:
            first = next(records, None)
        except ValueError:
            first = None
        if first is None:
            yield from _records_of_copy(path)
        else:
            yield first
            yield from records


def _records_of_copy(path: Path) -> Iterator[Mapping[str, object]]:
    """Yield the records of JSON in any layout: one array, or one object after another."""
    with path.open("rb") as file:
        head = file.peek(64)[:64]
        encoding = json.detect_encoding(head)
        first_character = head.decode(encoding, "ignore").lstrip()[:1]
        if first_character not in ("", "[", "{"):
            raise ValueError(
                f"{path} holds no records, as it does not start as JSON does. {_NAME_THE_OUTPUT}"
            )
        with json_files.blame(path):
            text = file.read().decode(encoding)
    for number, item in enumerate(_items(text, path), 1):
        if not _looks_like_a_record(item):
            fault = "holds no records" if number == 1 else f"has an item {number} that is no record"
            raise ValueError(f"{path} {fault}, but {show(item)}. {_NAME_THE_OUTPUT}")
        yield item


def _looks_like_a_record(item: object) -> TypeGuard[dict[str, object]]:
    if not isinstance(item, dict) or "id" not in item or "sample" not in item:
        return False
    # A table that was saved by columns has those keys too, with all rows' values under each.
    return not isinstance(item["id"], dict | list)


def _items(text: str, path: Path) -> Iterator[object]:
    """Yield each JSON value of a text, and in place of an array its items."""
    decoder = json.JSONDecoder()
    end = 0
    while start := _NOT_SPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            cause = json_files.cause(error, "file")
            raise ValueError(f"{path}: line {error.lineno}: not valid JSON: {cause}.") from None
        except RecursionError:
            raise ValueError(f"{path}: {json_files.TOO_DEEP}") from None
        yield from value if isinstance(value, list) else [value]


def _with_table_edits_undone(saved: Mapping[str, object]) -> dict[str, object]:
    """Undo what a table does to records: NaN or null for a missing key, and 2.0 for 2."""
    record = {key: None if _is_nan(value) else value for key, value in saved.items()}
    for key in ("id", "config", "sample", "index", "turn"):
        value = record.get(key)
        if isinstance(value, float) and value.is_integer():
            record[key] = int(value)
    for key in ("metadata", "settings"):
        if record.get(key) is None:
            record[key] = {}
    record.setdefault("error", None)
    return record


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _check_keys(record: Mapping[str, object], path: Path) -> None:
    """Refuse a record that lacks a key that a report reads, or has a value of another type."""
    sample = f"{path}: sample {show(record['sample'])} of {str(record['id'])!r}"
    for key in ("text", "reply"):
        if isinstance(record.get(key), int | float):
            raise ValueError(
                f"{sample} has the number {record[key]} for its {key}. Name the run's own output, "
                "or copy it with its texts as they are (in pandas, read_json with dtype=False)."
            )
    types = _TYPES_UNLESS_FAILED if record["error"] is None else _TYPES
    for key, allowed_types in types.items():
        value = record.get(key)
        if not isinstance(value, allowed_types):
            fault = "lacks" if value is None else f"has {show(value)} for"
            raise ValueError(
                f"{sample} {fault} its {key}. In a copy, keep that key as the run wrote it. In the "
                "run's own output, delete the line, and the run will make it again."
            )
