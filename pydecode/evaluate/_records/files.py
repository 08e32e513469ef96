"""Reading and writing the stored files: a JSONL file of records, and beside it the run's record."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

from pydecode._inputs import json_files
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.scalars import show
from pydecode._inputs.stored import without_version
from pydecode.evaluate._records.schema import FORMAT_VERSION, Record, RunRecord

# The keys by which a line is known to be a record, and a file to be a run's record.
_RECORD_KEYS = {"id": str | int, "config": str, "sample": int, "digest": str, "error": str | None}
_RUN_KEYS = {"seed": int, "model": dict, "configs": dict, "environments": list}
_RANGES = re.compile(r"(?>\d{1,12}(-\d{1,12})?(,|$))*+")
_RECORD_START = b'{"id": '
_PLAUSIBLE_LINE_BYTES = 2**26  # a longer line is read on only if it begins as a record does
_MAX_RUN_BYTES = 2**27  # the run's record holds every config
_STRICT_JSON_FOR = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# JSON allows these inside a string, but some readers end a line at them.
_ESCAPED_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run_path(output: FilePath) -> Path:
    """Return where the run's record of an output file is."""
    path = Path(output)
    return path.with_name(f"{path.name}.run.json")


def write_run(output: FilePath, run: RunRecord) -> None:
    """Store the run's record of an output file."""
    json_files.write(run_path(output), {"format_version": FORMAT_VERSION, **run})


def read_run(output: FilePath) -> RunRecord:
    """Return the run's record of an output file."""
    path = run_path(output)
    if not path.exists():
        raise FileNotFoundError(
            f"{output} has no {path.name} beside it, so it is not known to be a run's output. "
            "Put that file back, or name another output."
        )
    contents = json_files.read(path, _MAX_RUN_BYTES)
    run: Any = without_version(contents, FORMAT_VERSION, str(path))
    damaged_key = _first_damaged_key(run)
    if damaged_key is not None:
        raise ValueError(f"{path} is damaged: {damaged_key} is {show(run.get(damaged_key))}.")
    checked: RunRecord = run
    return checked


def _first_damaged_key(run: Mapping[str, object]) -> str | None:
    for key, expected_type in _RUN_KEYS.items():
        if not isinstance(run.get(key), expected_type):
            return key
    indices = run.get("indices", "")
    if not (isinstance(indices, str) and _RANGES.fullmatch(indices)):
        return "indices"
    totals = run.get("totals", {})
    if not (isinstance(totals, dict) and all(isinstance(total, int) for total in totals.values())):
        return "totals"
    return None


def as_ranges(numbers: Iterable[int]) -> str:
    """Spell the `indices` of a run's record, like "3,0-2"."""
    spans: list[range] = []
    for number in numbers:
        if spans and spans[-1].stop == number:
            spans[-1] = range(spans[-1].start, number + 1)
        else:
            spans.append(range(number, number + 1))
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)


def read_ranges(text: str) -> list[range]:
    """Undo `as_ranges`."""
    spans = []
    for part in filter(None, text.split(",")):
        first, _, last = part.partition("-")
        spans.append(range(int(first), int(last or first) + 1))
    return spans


def as_json_line(value: Mapping[str, object]) -> bytes:
    """Return a record, or a part of one, as a line of strict JSON."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # it holds a NaN or an infinity
        finite = json.loads(json.dumps(value), parse_constant=_STRICT_JSON_FOR.get)
        text = json.dumps(finite, ensure_ascii=False)
    return f"{text.translate(_ESCAPED_LINE_BREAKS)}\n".encode()


def read_records(file: BinaryIO, *, unended: bool = False) -> Iterator[tuple[Record, int]]:
    """Yield each record and the offset of its end. A last line that was cut short is skipped.

    So is a whole record that lacks only its line break, unless `unended` ones are asked for.
    """
    end = 0
    for line_number, line in enumerate(_lines(file), 1):
        end += len(line)
        if not line.strip() or _was_cut_short(line):
            continue
        record = _parsed(line)
        if not _is_record(record):
            raise ValueError(
                f"{file.name}: line {line_number} is not a record. Delete the line, and the run "
                "will make what is missing."
            )
        if unended or line.endswith(b"\n"):
            yield record, end


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's lines, without loading a huge one that cannot be a record."""
    while line := file.readline(_PLAUSIBLE_LINE_BYTES):
        if line.startswith(_RECORD_START) and not line.endswith(b"\n"):
            line += file.readline()
        yield line


def _parsed(line: bytes) -> object:
    """Return the value of a line of JSON, or None if it is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_record(value: object) -> TypeGuard[Record]:
    if not isinstance(value, dict):
        return False
    return all(key in value and isinstance(value[key], kind) for key, kind in _RECORD_KEYS.items())


def _was_cut_short(line: bytes) -> bool:
    """Say whether a line is the start of a record, whose writing a kill or a crash broke off."""
    if line.endswith(b"\n"):
        return False
    written = line.rstrip(b"\0")  # after a crash, a file may end in zeros
    starts_as_a_record = _RECORD_START.startswith(written[: len(_RECORD_START)])
    return starts_as_a_record and _parsed(line) is None
