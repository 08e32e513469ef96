"""Which prompts a run has and which of their records exist, kept on disk so memory stays flat."""

import collections
import errno
import hashlib
import itertools
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydecode.evaluate._prompts.containers import is_table, rows_of
from pydecode.evaluate._prompts.files import Layout, Row, Sought, opened
from pydecode.evaluate._prompts.items import Item, read_prompt
from pydecode.evaluate._prompts.row_options import SETTINGS
from pydecode.evaluate._prompts.shapes import Shape

_ERRORS_SHOWN = 10
_ERRORS_COUNTED = 1000  # a small compressed file can hold millions of bad rows
_SORTED_BY = 2**16  # characters
_WINDOW_BYTES = 2**26
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE prompts (id TEXT UNIQUE, text BLOB, data BLOB);
    -- The id of each turn's records, and that of its prompt.
    CREATE TABLE names (name TEXT PRIMARY KEY, id TEXT, place INTEGER) WITHOUT ROWID;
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
    """A temporary database. It holds a copy of the prompts, so their source is read just once.

    `own_settings` counts the prompts that give each setting themselves. `is_from_table` says
    whether they came from a Parquet file, a `Dataset`, a data frame or the like.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a file that is gone when the process is
        self._database.executescript(_SCHEMA)
        self.close = self._database.close  # which deletes it
        self._count = 0
        self.is_from_table = False
        self._of_own_samples = self._of_the_configs = 0  # records, and records for each sample
        self.own_settings: collections.Counter[str] = collections.Counter()

    def load(
        self,
        source: Any,
        file_format: str | None,
        shape: Shape,
        *,
        columns: Sequence[str] | str | None = None,
        prompt_array: str | None = None,
    ) -> None:
        """Read all prompts of a file or an iterable, and report the bad ones together."""
        layout = Layout.checked(file_format, columns, prompt_array)
        if isinstance(source, str | os.PathLike):
            sought = Sought(shape.columns, shape.fields, {*SETTINGS, "settings", "system"})
            with opened(Path(source), layout, sought) as (unit, rows):
                self.is_from_table = unit == "row"
                self._load(rows, unit, shape)
        else:
            layout.check_effect(None)
            self.is_from_table = is_table(source)
            self._load(enumerate(rows_of(source)), "item", shape, "prompts: ")

    def _load(self, rows: Iterable[Row], unit: str, shape: Shape, name: str = "") -> None:
        errors, count, last = [], 0, ""
        for place, row in rows:
            try:
                if isinstance(row, ValueError):
                    raise row
                self._add(read_prompt(row, self._count, shape), place, unit)
            except (TypeError, ValueError) as error:
                count += 1
                if count <= _ERRORS_SHOWN:
                    errors.append(f"{unit} {place}: {'the same.' if str(error) == last else error}")
                    last = str(error)
                if count == _ERRORS_COUNTED:
                    break
        if count == _ERRORS_COUNTED:
            errors.append(f"{count} {unit}s are bad up to {unit} {place}, where reading stopped.")
        elif count > len(errors):
            errors.append(f"{count} {unit}s are bad in all.")
        if errors or not self._count:
            raise ValueError(name + ("\n".join(errors) or "there are no prompts in it."))

    def _add(self, prompt: Item, place: int, unit: str) -> None:
        if prompt.id is None:
            prompt.copy = self._one("SELECT count FROM copies WHERE digest = ?", prompt.digest) or 0
            self._run("REPLACE INTO copies VALUES (?, ?)", prompt.digest, prompt.copy + 1)
            prompt.id = f"p-{prompt.digest}" + (f"-{prompt.copy + 1}" if prompt.copy else "")
        key, *_ = names = prompt.ids()
        for name in names:
            if (first := self._one("SELECT place FROM names WHERE name = ?", name)) is not None:
                raise ValueError(f"the id {name!r} is also on {unit} {first}. Give each its own.")
            self._run("INSERT INTO names VALUES (?, ?, ?)", name, key, place)
        samples = prompt.options.get("num_return_sequences", 0)
        self._of_own_samples += len(names) * samples
        self._of_the_configs += 0 if samples else len(names)
        text = str(prompt.content)[:_SORTED_BY].encode(errors="replace")
        self._run("INSERT INTO prompts VALUES (?, ?, ?)", key, text, pickle.dumps(prompt))
        self.own_settings.update(prompt.options.keys())
        self._count += 1

    def prompt(self, identifier: str | int) -> Item | None:
        """Return the prompt of the records with this id, if there is one."""
        query = "SELECT data FROM names JOIN prompts USING (id) WHERE name = ?"
        data = self._one(query, str(identifier))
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

    def indices(self) -> Iterator[int]:
        """Yield the index of each prompt's records, in the file's order."""
        self._number_the_rest()
        query = "SELECT number FROM prompts LEFT JOIN begun USING (id) ORDER BY prompts.rowid"
        return (place if n is None else n for place, (n,) in enumerate(self._run(query)))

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

    def progress(self, samples: Mapping[str, int]) -> tuple[int, int]:
        """Return how many records these configs have and need, given their numbers of samples."""
        done = dict(self._run("SELECT config, COUNT(*) FROM done GROUP BY config"))
        return sum(done.get(config, 0) for config in samples), sum(
            map(self.total, samples.values())
        )

    def total(self, samples: int) -> int:
        """Return how many records a config needs that has this number of samples."""
        return self._of_own_samples + self._of_the_configs * samples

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
                    turns = ({n for (n,) in self._run(query, key, config)} for key in prompt.ids())
                    done = set.intersection(*turns)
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
