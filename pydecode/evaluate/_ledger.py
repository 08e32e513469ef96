"""Which prompts a run has and which of their records exist, kept on disk so memory stays flat."""

import errno
import hashlib
import itertools
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydecode.evaluate._prompt_files import Row, field_name, read_rows
from pydecode.evaluate._prompts import PROMPT_FIELDS, Item, read_prompt

_ERRORS_SHOWN = 10
_SORTED_BY = 2**16  # characters
_WINDOW_BYTES = 2**26
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE prompts
        (id TEXT UNIQUE, place INTEGER, digest TEXT, samples INTEGER, text BLOB, data BLOB);
    CREATE TABLE copies (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
    CREATE TABLE done (id TEXT, config TEXT, sample INTEGER, PRIMARY KEY (id, config, sample))
        WITHOUT ROWID;
    -- Each prompt's index, once there are records, and a hash of the ids that the model read.
    CREATE TABLE begun (id TEXT PRIMARY KEY, number INTEGER, read BLOB) WITHOUT ROWID;
    CREATE INDEX by_number ON begun (number);
"""


class Task(NamedTuple):
    """A prompt under one config, and the samples of it that have no record yet."""

    prompt: Item
    config: str
    samples: Sequence[int]


def hash_of(ids: Any) -> bytes:
    """Return what the ledger keeps of a prompt's ids."""
    return hashlib.sha256(str(ids).encode()).digest()[:8]


class Ledger:
    """A temporary database. It holds a copy of the prompts, so their source is read just once."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a file that is gone when the process is
        self._database.executescript(_SCHEMA)
        self.close = self._database.close  # which deletes it
        self._count = 0

    def load(self, source: Any, file_format: str | None, field: str | None) -> None:
        """Read all prompts of a file or an iterable, and report the bad ones together."""
        fields = PROMPT_FIELDS if field is None else (field_name(field),)
        rows: Iterable[Row]
        if isinstance(source, str | os.PathLike):
            name, unit = os.fspath(source), "line"
            rows = read_rows(Path(source), file_format, fields)
        else:
            name, unit, rows = "prompts", "item", enumerate(_items(source, file_format))
        errors, count = [], 0
        for place, row in rows:
            try:
                if isinstance(row, ValueError):
                    raise row
                self._add(read_prompt(row, self._count, fields), place, unit)
            except (TypeError, ValueError) as error:
                count += 1
                if count <= _ERRORS_SHOWN:
                    errors.append(f"{unit} {place}: {error}")
        if count > len(errors):
            errors.append(f"{count} {unit}s are bad in all.")
        if errors:
            raise ValueError(f"{name}: " + "\n".join(errors))
        if not self._count:
            raise ValueError(f"{name}: there are no prompts in it.")

    def _add(self, prompt: Item, place: int, unit: str) -> None:
        if prompt.id is None:
            prompt.copy = self._one("SELECT count FROM copies WHERE digest = ?", prompt.digest) or 0
            self._run("REPLACE INTO copies VALUES (?, ?)", prompt.digest, prompt.copy + 1)
            prompt.id = f"p-{prompt.digest}" + (f"-{prompt.copy + 1}" if prompt.copy else "")
        key = str(prompt.id)
        if (first := self._one("SELECT place FROM prompts WHERE id = ?", key)) is not None:
            raise ValueError(f"the id {key!r} is also on {unit} {first}. Give each its own.")
        samples = prompt.options.get("num_return_sequences")
        text = str(prompt.content)[:_SORTED_BY].encode(errors="replace")
        values = key, place, prompt.digest, samples, text, pickle.dumps(prompt)
        self._run("INSERT INTO prompts VALUES (?, ?, ?, ?, ?, ?)", *values)
        self._count += 1

    def prompt(self, identifier: str | int) -> Item | None:
        """Return the prompt with this id, if there is one."""
        data = self._one("SELECT data FROM prompts WHERE id = ?", str(identifier))
        return None if data is None else pickle.loads(data)

    def note_earlier(self, record: Mapping[str, Any]) -> None:
        """Note what a record of an earlier call says of its prompt."""
        ids = record.get("prompt_tokens")
        values = str(record["id"]), record.get("index"), hash_of(ids) if ids else None
        query = "INSERT INTO begun VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE"
        self._run(f"{query} SET read = COALESCE(read, excluded.read)", *values)

    def read_earlier(self, window: int) -> Iterator[list[tuple[Item, bytes]]]:
        """Yield the prompts that the model has read, each with the hash of those ids."""
        rows = self._run("SELECT data, read FROM prompts JOIN begun USING (id) WHERE read NOTNULL")
        return self._windows(rows, window)

    def _number_the_rest(self) -> None:
        """Give the prompts without records the indices that no record has, in the file's order."""
        query = "SELECT 1 FROM begun WHERE number = ?"
        free = (number for number in itertools.count() if not self._one(query, number))
        if self._one("SELECT 1 FROM begun"):
            for (key,) in self._run("SELECT id FROM prompts ORDER BY rowid"):
                if not self._one("SELECT 1 FROM begun WHERE id = ?", key):
                    self._run("INSERT INTO begun VALUES (?, ?, NULL)", key, next(free))

    @staticmethod
    def _windows(rows: Iterable[Any], size: int) -> Iterator[list[tuple[Item, Any]]]:
        window, held = [], 0
        for data, other in rows:
            window.append((pickle.loads(data), other))
            if len(window) == size or (held := held + len(data)) > _WINDOW_BYTES:
                yield window
                window, held = [], 0
        if window:
            yield window

    def mark(self, record: Mapping[str, Any]) -> bool:
        """Note that a record is written, and say whether it is new."""
        key = str(record["id"]), record["config"], record["sample"]
        return self._run("INSERT OR IGNORE INTO done VALUES (?, ?, ?)", *key).rowcount == 1

    def total(self, samples: Mapping[str, int]) -> int:
        """Return how many records the whole run has, given each config's number of samples."""
        query = "SELECT SUM(COALESCE(samples, ?)) FROM prompts"
        return sum(self._one(query, count) for count in samples.values())

    def pending(self, samples: Mapping[str, int], window: int) -> Iterator[list[Task]]:
        """Yield the tasks that lack records, for `window` prompts at a time.

        They come sorted by their text, so that those with a common prefix run together.
        """
        self._number_the_rest()
        query = "SELECT data, number FROM prompts LEFT JOIN begun USING (id)"
        for prompts in self._windows(self._run(f"{query} ORDER BY text, prompts.rowid"), window):
            tasks = []
            for prompt, number in prompts:
                prompt.index = prompt.index if number is None else number
                for config, count in samples.items():
                    query = "SELECT sample FROM done WHERE id = ? AND config = ?"
                    done = {row[0] for row in self._run(query, str(prompt.id), config)}
                    every = range(prompt.options.get("num_return_sequences", count))
                    if missing := [n for n in every if n not in done] if done else every:
                        tasks.append(Task(prompt, config, missing))
            yield tasks

    def _run(self, query: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(query, values)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IO", "SQLITE_CANT")):
                raise
            folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
            raise OSError(
                errno.ENOSPC,
                f"cannot keep a copy of the prompts in the temporary folder {folder}: {error}. "
                "Free some space there, or set TMPDIR to another folder.",
            ) from None

    def _one(self, query: str, *values: Any) -> Any:
        row = self._run(query, *values).fetchone()
        return None if row is None else row[0]


def _items(source: Any, file_format: str | None) -> Iterable[Any]:
    if file_format is not None:
        raise ValueError("prompt_format has no effect unless prompts is a file. Leave it out.")
    if hasattr(source, "iterrows"):  # a data frame, whose own iterator gives its columns' names
        return (row.dropna().to_dict() for _, row in source.astype(object).iterrows())
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise TypeError(
            f"prompts must be a file's path or a list of prompts, got {type(source).__name__}."
        )
    return source
