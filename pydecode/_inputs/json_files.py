"""Reading and writing JSON files, with errors that name the file, the place and the mistake."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydecode._inputs.limits import MAX_DEPTH, check_depth
from pydecode._inputs.scalars import show

MAX_BYTES = 16 * 2**20
TOO_DEEP = f"the JSON is nested too deeply: the most is {MAX_DEPTH} levels."
FilePath = str | os.PathLike[str]


@contextlib.contextmanager
def blame(path: FilePath) -> Iterator[None]:
    """Put the file's name before any complaint about its content."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


@contextlib.contextmanager
def writing(path: FilePath) -> Iterator[None]:
    """Name the file, which the system's error for a failed write does not."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        message = f"cannot write {os.fspath(path)}: {error.strerror}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message += " Free some space there."
        raise OSError(error.errno, message) from None


def given_twice(key: object) -> ValueError:
    """Return the error for a key that has two values."""
    return ValueError(f"{key!r} is given twice, with different values. Keep one.")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's pairs as a dict, unless a key has two values."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        first_value = mapping.setdefault(key, value)
        if first_value is not value and first_value != value:  # a NaN is not equal to itself
            raise given_twice(key)
    return mapping


# Decodes a part of a text as `parse` does a line: a tab may stand in a string, unescaped.
DECODER = json.JSONDecoder(strict=False, object_pairs_hook=without_repeats)


def read(path: FilePath, most_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """Return the JSON object in a file of UTF-8, UTF-16 or UTF-32."""
    with Path(path).open("rb") as file:
        data = file.read(most_bytes + 1)
    with blame(path):
        if len(data) > most_bytes:
            raise ValueError(f"a settings file can be at most {most_bytes >> 20} MiB.")
        value = parse(data)
        if not isinstance(value, dict):
            raise ValueError(f"settings must be a JSON object, in braces, got {show(value)}.")
    return value


def parse(data: bytes | str) -> Any:
    """Return the JSON in a file's bytes, or in the text of one of its lines."""
    is_file = isinstance(data, bytes)
    try:
        value = json.loads(data, strict=is_file, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if is_file:
            place = f"line {error.lineno}, {place}"
        mistake = cause(error, "file" if is_file else "line")
        raise ValueError(f"{place}: not valid JSON: {mistake}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth("the JSON", value)
    return value


def cause(error: json.JSONDecodeError, unit: Literal["file", "line"]) -> str:
    """Say what is wrong with the JSON of a file or of one line."""
    before, after = error.doc[: error.pos], error.doc[error.pos :].lstrip()
    if not error.doc.strip():
        return f"the {unit} is empty"
    if not after:
        return f"the {unit} ends too soon"
    if mistake := common_mistake(before, after):
        return mistake
    if error.msg == "Extra data" and unit == "line":
        return "something follows the object, and each line holds just one, with no comma"
    return error.msg.removesuffix(" at")


def common_mistake(before: str, after: str) -> str | None:
    """Name a mistake that people often make, from the text around where a parser stopped."""
    if before.rstrip().endswith(",") and after.startswith(("}", "]")):
        return "a comma comes before the closing bracket"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after.startswith(("'", "\u2018", "\u2019", "\u201c", "\u201d")):
        return 'JSON needs plain double quotes (")'
    if after.startswith(("True", "False", "None")):
        return "JSON writes true, false and null"
    return None


def write(path: FilePath, mapping: Mapping[str, Any]) -> None:
    """Write strict JSON. If that fails, a file that was there stays whole."""
    text = json.dumps(mapping, indent=2, allow_nan=False) + "\n"
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist.")
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(path):
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            target.write_text(text, encoding="utf-8")
            return
        try:
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
