"""The records that a report reads: as the run wrote them, or as another tool saved them again."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._records.files import Record, read_records

_SPACE = re.compile(r"[\s\ufeff]*")
_NAME_THE_OUTPUT = (
    "Name the output of a run, or a copy as JSON with an object for each record (in pandas, "
    'to_json with orient="records").'
)


def records_in(path: Path) -> Iterator[Record]:
    """Yield each record, with all the keys that a report reads."""
    with path.open("rb") as file:
        records = (record for record, _ in read_records(file, unended=True))
        first = None
        with contextlib.suppress(ValueError):
            first = next(records, None)
        for record in _saved_again(path) if first is None else itertools.chain([first], records):
            yield _restored(record, path)


def _saved_again(path: Path) -> Iterator[Record]:
    """Yield the records of JSON in any layout: one array, or one object after another."""
    with path.open("rb") as file:
        head = file.peek(64)[:64]
        encoding = json.detect_encoding(head)
        if head.decode(encoding, "ignore").lstrip()[:1] not in ("", "[", "{"):
            raise ValueError(
                f"{path} holds no records, as it does not start as JSON does. {_NAME_THE_OUTPUT}"
            )
        with json_files.blame(path):
            text = file.read().decode(encoding)
    for number, item in enumerate(_items(text, path), 1):
        # Saved by columns, a table has these keys too.
        is_record = isinstance(item, dict) and {"id", "sample"} <= item.keys()
        if not is_record or isinstance(item["id"], dict | list):
            fault = "holds no records" if number == 1 else f"has an item {number} that is no record"
            raise ValueError(f"{path} {fault}, but {show(item)}. {_NAME_THE_OUTPUT}")
        yield item


def _items(text: str, path: Path) -> Iterator[Any]:
    decoder, place = json.JSONDecoder(), 0
    while (place := _SPACE.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, place = decoder.raw_decode(text, place)
        except json.JSONDecodeError as error:
            cause = json_files.cause(error, "file")
            raise ValueError(f"{path}: line {error.lineno}: not valid JSON: {cause}.") from None
        except RecursionError:
            raise ValueError(f"{path}: {json_files.TOO_DEEP}") from None
        yield from value if isinstance(value, list) else [value]


def _restored(saved: Record, path: Path) -> Record:
    """Undo what a table does to records: NaN or null for a missing key, and 2.0 for 2."""
    record = {key: None if _is_nan(value) else value for key, value in saved.items()}
    for key in ("id", "config", "sample", "index", "turn"):
        if isinstance(value := record.get(key), float) and value.is_integer():
            record[key] = int(value)
    for key in ("metadata", "settings"):
        record[key] = {} if record.get(key) is None else record[key]
    which = f"{path}: sample {show(record['sample'])} of {str(record['id'])!r}"
    for key in ("text", "reply"):
        if isinstance(record.get(key), int | float):
            raise ValueError(
                f"{which} has the number {record[key]} for its {key}. Name the run's own output, "
                "or copy it with its texts as they are (in pandas, read_json with dtype=False)."
            )
    kinds: dict[str, Any] = {"id": str | int | float, "config": str | int | float}
    kinds |= {"sample": int, "index": int}
    kinds |= {"tokens": list, "metadata": dict, "settings": dict, "turn": int | None}
    if record.setdefault("error", None) is None:
        kinds |= {"text": str, "reply": str | None}
    for key, kind in kinds.items():
        if not isinstance(record.get(key), kind):
            fault = "lacks" if record.get(key) is None else f"has {show(record[key])} for"
            raise ValueError(
                f"{which} {fault} its {key}. In a copy, keep that key as the run wrote it. In the "
                "run's own output, delete the line, and the run will make it again."
            )
    return record | {"config": str(record["config"])}


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)
