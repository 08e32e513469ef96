"""Which prompts a run has and which of their records exist, kept on disk so memory stays flat."""

import collections
import errno
import itertools
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydecode.evaluate._prompts.containers import is_table, rows_of
from pydecode.evaluate._prompts.fields import RowKeys
from pydecode.evaluate._prompts.files import FileLayout, open_rows
from pydecode.evaluate._prompts.items import RunPrompt, digest_of_fields, read_prompt
from pydecode.evaluate._prompts.program_rows import read_program_row
from pydecode.evaluate._prompts.row_options import SETTINGS
from pydecode.evaluate._prompts.shapes import PromptFinder
from pydecode.evaluate._records.schema import PromptId, Record, StoredConfig
from pydecode.evaluate._running.bad_rows import BadRows
from pydecode.evaluate._running.tasks import EarlierPrompt, Task, hash_tokens

_Column = TypeVar("_Column")

_SORT_KEY_CHARACTERS = 2**16
_WINDOW_BYTES = 2**26
_DISK_ERRORS = ("SQLITE_FULL", "SQLITE_IO", "SQLITE_CANT")
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    -- The prompts, in the order of their source.
    CREATE TABLE prompts (id TEXT UNIQUE, sort_key BLOB, pickled BLOB);
    -- The id of each turn's records, that of its prompt, and its line or row in the source.
    CREATE TABLE turns (turn_id TEXT PRIMARY KEY, id TEXT, position INTEGER) WITHOUT ROWID;
    -- How many equal prompts, and how many equal rows of programs, have come without an id.
    CREATE TABLE copies (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
    -- The records that the output holds.
    CREATE TABLE written (id TEXT, config TEXT, sample INTEGER, PRIMARY KEY (id, config, sample))
        WITHOUT ROWID;
    -- In a resumed run, each prompt's index, and a hash of any tokens that the model has read.
    CREATE TABLE indices (id TEXT PRIMARY KEY, number INTEGER, tokens_hash BLOB) WITHOUT ROWID;
    CREATE INDEX by_number ON indices (number);
"""


class Ledger:
    """A temporary database. It holds a copy of the prompts, so their source is read just once.

    In a run that `has_programs`, it holds each row's fields too.

    Attributes
    ----------
    row_settings : collections.Counter
        How many prompts give each setting themselves.
    is_from_table : bool
        Whether the prompts came from a Parquet file, a `Dataset`, a data frame or the like.
    """

    def __init__(self, *, has_programs: bool = False) -> None:
        self._read_row = read_program_row if has_programs else read_prompt
        self._database = sqlite3.connect("")  # a file that is gone when the process is
        self._database.executescript(_SCHEMA)
        self._prompt_count = 0
        # By the number of samples that they give themselves, or None.
        self._rows_by_samples: collections.Counter[int | None] = collections.Counter()
        self._turns_by_samples: collections.Counter[int | None] = collections.Counter()
        self.row_settings: collections.Counter[str] = collections.Counter()
        self.is_from_table = False

    def close(self) -> None:
        """Delete the database."""
        self._database.close()

    # The prompts

    def load(
        self,
        source: Any,
        file_format: str | None,
        shape: PromptFinder,
        *,
        columns: Sequence[str] | str | None = None,
        prompt_array: str | None = None,
    ) -> None:
        """Read all prompts of a file or an iterable, and report the bad ones together."""
        layout = FileLayout.checked(file_format, columns, prompt_array)
        if isinstance(source, str | os.PathLike):
            settings = {*SETTINGS, "settings", "system"}
            sought = RowKeys(shape.columns, shape.fields, settings, shape.is_optional)
            with open_rows(Path(source), layout, sought) as (unit, rows):
                self.is_from_table = unit == "row"
                self._load_rows(rows, unit, shape)
        else:
            layout.check_effect(None)
            self.is_from_table = is_table(source)
            self._load_rows(enumerate(rows_of(source)), "item", shape, error_prefix="prompts: ")

    def _load_rows(
        self,
        rows: Iterable[tuple[int, object]],
        unit: str,
        shape: PromptFinder,
        error_prefix: str = "",
    ) -> None:
        """Add the prompt of each row. Messages call a row by its `unit`, such as "line"."""
        bad_rows = BadRows(unit)
        for position, row in rows:
            try:
                if isinstance(row, ValueError):  # the reader could not parse it
                    raise row
                self._add(self._read_row(row, self._prompt_count, shape), position, unit)
            except (TypeError, ValueError) as error:
                bad_rows.add(position, error)
                if bad_rows.are_too_many:
                    break
        if bad_rows.count:
            raise ValueError(error_prefix + bad_rows.message())
        if not self._prompt_count:
            raise ValueError(f"{error_prefix}there are no prompts in it.")

    def _add(self, prompt: RunPrompt, position: int, unit: str) -> None:
        if prompt.fields is not None:
            prompt.noise_name = self._noise_name(prompt.id, prompt.fields)
        if prompt.id is None:
            self._give_an_id(prompt)
        turn_ids = prompt.ids()
        for turn_id in turn_ids:
            taken_at = self._value("SELECT position FROM turns WHERE turn_id = ?", turn_id)
            if taken_at is not None:
                raise ValueError(
                    f"the id {turn_id!r} is also on {unit} {taken_at}. Give each its own."
                )
            self._execute("INSERT INTO turns VALUES (?, ?, ?)", turn_id, turn_ids[0], position)
        values = turn_ids[0], _sort_key(prompt), pickle.dumps(prompt)
        self._execute("INSERT INTO prompts VALUES (?, ?, ?)", *values)

        own_count = prompt.options.get("num_return_sequences")
        self._rows_by_samples[own_count] += 1
        self._turns_by_samples[own_count] += len(turn_ids)
        self.row_settings.update(prompt.options.keys())
        self._prompt_count += 1

    def _give_an_id(self, prompt: RunPrompt) -> None:
        """Name a prompt by its digest, and number its copies from 2."""
        copies = self._count_copy(prompt.digest)
        prompt.copy = copies
        prompt.id = f"p-{prompt.digest}-{copies + 1}" if copies else f"p-{prompt.digest}"

    def _noise_name(self, given_id: PromptId | None, fields: Mapping[Any, Any]) -> str:
        """Name a program's row by its id, or else by all its fields, not just by its prompt."""
        if given_id is not None:
            return str(given_id)
        name = f"row-{digest_of_fields(fields)}"
        return f"{name}-{self._count_copy(name)}"

    def _count_copy(self, digest: str) -> int:
        """Note one more of something, and return how many came before it."""
        copies: int = self._value("SELECT count FROM copies WHERE digest = ?", digest) or 0
        self._execute("REPLACE INTO copies VALUES (?, ?)", digest, copies + 1)
        return copies

    def prompt(self, record_id: PromptId) -> RunPrompt | None:
        """Return the prompt of the records with this id, if there is one."""
        query = "SELECT pickled FROM turns JOIN prompts USING (id) WHERE turn_id = ?"
        pickled = self._value(query, str(record_id))
        return None if pickled is None else pickle.loads(pickled)

    # The records of earlier calls

    def note_earlier(self, record: Record) -> None:
        """Note the index and the tokens that a record of an earlier call gives its prompt."""
        tokens = record.get("prompt_tokens")  # a prompt that the model could not read has none
        self._execute(
            "INSERT INTO indices VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET tokens_hash = COALESCE(tokens_hash, excluded.tokens_hash)",
            str(record["id"]),
            record.get("index"),
            hash_tokens(tokens) if tokens else None,
        )

    def earlier_prompts(self, window_size: int) -> Iterator[list[EarlierPrompt]]:
        """Yield the prompts that the model has read in earlier calls, a window at a time."""
        rows = self._execute(
            "SELECT pickled, tokens_hash FROM prompts JOIN indices USING (id) "
            "WHERE tokens_hash NOTNULL"
        )
        for window in _windows(rows, window_size):
            yield [EarlierPrompt(prompt, tokens_hash) for prompt, tokens_hash in window]

    def indices(self) -> Iterator[int]:
        """Yield the index of each prompt's records, in the order of the source."""
        self._index_new_prompts()
        query = "SELECT number FROM prompts LEFT JOIN indices USING (id) ORDER BY prompts.rowid"
        for position, (index,) in enumerate(self._execute(query)):
            yield position if index is None else index

    def _index_new_prompts(self) -> None:
        """Give the prompts that join a run the indices that no record has, in their order."""
        is_resumed = self._has_row("SELECT 1 FROM indices")
        if not is_resumed:
            return  # each prompt's index is its position
        is_taken = "SELECT 1 FROM indices WHERE number = ?"
        free_indices = (index for index in itertools.count() if not self._has_row(is_taken, index))
        for (prompt_id,) in self._execute("SELECT id FROM prompts ORDER BY rowid"):
            if not self._has_row("SELECT 1 FROM indices WHERE id = ?", prompt_id):
                index = next(free_indices)
                self._execute("INSERT INTO indices VALUES (?, ?, NULL)", prompt_id, index)

    # What is written, and what is left

    def mark_written(self, record: Record) -> bool:
        """Note that a record is in the output, and say whether it is new there."""
        cursor = self._execute(
            "INSERT OR IGNORE INTO written VALUES (?, ?, ?)",
            str(record["id"]),
            record["config"],
            record["sample"],
        )
        return cursor.rowcount == 1

    def records_written(self, configs: Iterable[str]) -> int:
        """Return how many records these configs have."""
        counts = dict(self._execute("SELECT config, COUNT(*) FROM written GROUP BY config"))
        return sum(counts.get(config, 0) for config in configs)

    def records_needed(self, config: StoredConfig) -> int:
        """Return how many records a config needs: for each sample, a program's or one a turn."""
        counts = self._rows_by_samples if "program" in config else self._turns_by_samples
        return sum(count * (own or _sample_count(config)) for own, count in counts.items())

    def pending(
        self, configs: Mapping[str, StoredConfig], window_size: int
    ) -> Iterator[list[Task]]:
        """Yield the tasks that lack records under these configs.

        They come for `window_size` prompts at a time, and sorted by their text, so that those with
        a common prefix run together.
        """
        self._index_new_prompts()
        rows = self._execute(
            "SELECT pickled, number FROM prompts LEFT JOIN indices USING (id) "
            "ORDER BY sort_key, prompts.rowid"
        )
        for window in _windows(rows, window_size):
            tasks = []
            for prompt, index in window:
                if index is not None:
                    prompt.index = index
                for name, config in configs.items():
                    if missing := self._missing_samples(prompt, name, config):
                        tasks.append(Task(prompt, name, missing))
            yield tasks

    def _missing_samples(self, prompt: RunPrompt, name: str, config: StoredConfig) -> Sequence[int]:
        """Return the samples of a prompt that lack the record of any turn."""
        samples = range(prompt.options.get("num_return_sequences", _sample_count(config)))
        record_ids = [str(prompt.id)] if "program" in config else prompt.ids()
        query = "SELECT sample FROM written WHERE id = ? AND config = ?"
        written_by_turn = [
            {sample for (sample,) in self._execute(query, record_id, name)}
            for record_id in record_ids
        ]
        complete = set.intersection(*written_by_turn)
        if not complete:
            return samples  # a range, which stays small however many it holds
        return [sample for sample in samples if sample not in complete]

    # SQLite

    def _execute(self, query: str, *parameters: object) -> sqlite3.Cursor:
        try:
            return self._database.execute(query, parameters)
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(_DISK_ERRORS):
                raise
            folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
            raise OSError(
                errno.ENOSPC,
                f"cannot keep a copy of the prompts in the temporary folder {folder}: {error}. "
                "Free some space there, or set TMPDIR to another folder.",
            ) from None

    def _value(self, query: str, *parameters: object) -> Any:
        """Return the first value that a query finds, or None."""
        row = self._execute(query, *parameters).fetchone()
        return None if row is None else row[0]

    def _has_row(self, query: str, *parameters: object) -> bool:
        return self._execute(query, *parameters).fetchone() is not None


def _sort_key(prompt: RunPrompt) -> bytes:
    """Rows of several turns come last, so that a worker changes its way of running only once."""
    text = str(prompt.fields if prompt.content is None else prompt.content)
    group = b"1" if prompt.later_turns else b"0"
    return group + text[:_SORT_KEY_CHARACTERS].encode(errors="replace")


def _sample_count(config: StoredConfig) -> int:
    return config.get("num_return_sequences") or 1


def _windows(
    rows: Iterable[tuple[bytes, _Column]], window_size: int
) -> Iterator[list[tuple[RunPrompt, _Column]]]:
    """Unpickle the prompts of some rows, `window_size` at a time, or fewer if they are large."""
    window: list[tuple[RunPrompt, _Column]] = []
    window_bytes = 0
    for pickled, column in rows:
        window.append((pickle.loads(pickled), column))
        window_bytes += len(pickled)
        if len(window) == window_size or window_bytes > _WINDOW_BYTES:
            yield window
            window = []
            window_bytes = 0
    if window:
        yield window
