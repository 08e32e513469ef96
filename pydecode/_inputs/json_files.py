"""Finding, reading and writing the JSON files that hold settings."""

import contextlib
import errno
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydecode._inputs.fields import unquote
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
        fix = " Free some space there." * (error.errno in (errno.ENOSPC, errno.EDQUOT))
        message = f"cannot write {os.fspath(path)}: {error.strerror}.{fix}"
        raise OSError(error.errno, message) from None


def given_twice(key: object) -> ValueError:
    """Return the error for a key that has two values."""
    return ValueError(f"{key!r} is given twice, with different values. Keep one.")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return an object's pairs as a dict, unless a key has two values."""
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise given_twice(key)
    return mapping


# For JSON that comes in parts. As in a line, a tab may stand in a string as it is.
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
    whole = isinstance(data, bytes)
    try:
        value = json.loads(data, strict=whole, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * whole + f"column {error.colno}"
        why = cause(error, "file" if whole else "line")
        raise ValueError(f"{place}: not valid JSON: {why}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth("the JSON", value)
    return value


def cause(error: json.JSONDecodeError, unit: str) -> str:
    """Say what is wrong with the JSON of a "file" or a "line"."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not error.doc.strip():
        return f"the {unit} is empty"
    if not after:
        return f"the {unit} ends too soon"
    if before.endswith(",") and after[0] in "}]":
        return "a comma comes before the closing bracket"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith("```"):
        return "remove the Markdown fence"
    if after[0] in "'\u2018\u2019\u201c\u201d":
        return 'JSON needs plain double quotes (")'
    if after.startswith(("True", "False", "None")):
        return "JSON writes true, false and null"
    if error.msg == "Extra data" and unit == "line":
        return "something follows the object, and each line holds just one, with no comma"
    return error.msg.removesuffix(" at")


def write(path: FilePath, mapping: Mapping[str, Any]) -> None:
    """Write strict JSON. If that fails, a file that was there stays whole."""
    text = json.dumps(mapping, indent=2, allow_nan=False) + "\n"
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(path):
        if target.exists() and not target.is_file():
            target.write_text(text, encoding="utf-8")
            return
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def without_version(stored: Any, newest: int, what: str) -> dict[str, Any]:
    """Check the format version of something that was stored, and return the rest of it."""
    if not isinstance(stored, Mapping):
        raise TypeError(f"{what} was not stored by pydecode, or is damaged.")
    rest = dict(stored)
    version = unquote(rest.pop("format_version", None))
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{what} has format version {show(version)}, and this pydecode reads versions up to "
            f"{newest}. If a newer release wrote it, upgrade."
        )
    return rest


@contextlib.contextmanager
def damaged(what: str) -> Iterator[None]:
    """Turn whatever goes wrong while reading a pickled state into one clear error."""
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the stored state of this {what} is damaged: {error}") from None


def read_pretrained(model: FilePath, hub_options: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Return a model's generation settings, and their file. Older models have only config.json."""
    if Path(model).is_file():
        return Path(model), read(model)
    for name in ("generation_config.json", "config.json"):
        path = Path(model, name) if Path(model).is_dir() else _download(model, name, hub_options)
        if path is not None and path.is_file():
            return path, read(path)
    raise FileNotFoundError(f"{os.fspath(model)} has no generation_config.json or config.json.")


def _download(model: FilePath, name: str, hub_options: Mapping[str, Any]) -> Path | None:
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {os.fspath(model)}.")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            f"{model} is not a folder, and reading from the Hugging Face Hub needs "
            "`pip install huggingface_hub`."
        ) from None
    try:
        return Path(hf_hub_download(model, name, **hub_options))
    except errors.LocalEntryNotFoundError:
        raise  # offline: the file may well exist
    except errors.EntryNotFoundError:
        return None
