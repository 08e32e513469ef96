"""The output file of a run in progress: its lock, and how records reach it."""

import fcntl
import os
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from pydecode._inputs import json_files
from pydecode.evaluate._records.calls import tokens_spent, was_cut_off
from pydecode.evaluate._records.files import as_json_line, read_records, read_run, run_path
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.stored_run import StoredRun

_SECONDS_BETWEEN_SYNCS = 1  # a killed process loses nothing either way, but a crashed machine may


class Output:
    """An open output file. Nothing in it changes before the run is accepted.

    Attributes
    ----------
    path : pathlib.Path
    records, failed, cut_off : int
        How many records it holds, and how many of them are errors or hit the length limit.
    first_error : str or None
        The id and the message of the first record that is an error.
    new_records, new_tokens : int
        How many records, and tokens in them, were written since it was opened.
    """

    def __init__(self, path: Path, ledger: Ledger) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"the output must be a plain file, to resume from, and {path} is not.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self._absolute_path = path.absolute()  # a user's code may change the working folder
        self._ledger = ledger
        self._file = path.open("ab", buffering=0)
        self._expected_size = 0  # of the file, when it was last read or written
        self._end_of_records = 0  # the offset after the last whole record, when it was read
        self._last_sync = time.monotonic()
        self.records = self.failed = self.cut_off = 0
        self.first_error: str | None = None
        self.new_records = self.new_tokens = 0

    def close(self) -> None:
        """Close the file, which unlocks it."""
        with self._file, json_files.writing(self.path):
            os.fsync(self._file.fileno())

    def lock(self) -> None:
        """Keep other runs out. The system drops the lock with the process, however that ends."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"another run is writing {self.path}. Wait for it, or name another output."
            ) from None
        except OSError as error:
            # Some network file systems have no locks. `check_untouched` stops a second run there.
            message = f"cannot lock {self.path} ({error.strerror}): start no second run on it."
            warnings.warn(message, stacklevel=2)

    def read(self) -> StoredRun | None:
        """Enter the file's records in the ledger, and return their run, if there are any."""
        self._expected_size = self.path.stat().st_size
        if not self._expected_size:
            self._check_run_path_is_free()
            return None
        stored_run = StoredRun(self.path, self._ledger)
        with self.path.open("rb") as file:
            for record, end in read_records(file):
                stored_run.check_prompt_of(record)
                if not self._ledger.mark_written(record):
                    raise ValueError(
                        f"{self.path} holds sample {record['sample']} of {record['id']!r} twice. "
                        "Delete one."
                    )
                self._count(record)
                self._ledger.note_earlier(record)
                self._end_of_records = end
        return stored_run

    def _check_run_path_is_free(self) -> None:
        """Let a new run replace the record of an old one, but no other file of that name."""
        if not run_path(self.path).exists():
            return
        try:
            read_run(self.path)
        except (TypeError, ValueError):
            raise FileExistsError(
                f"{run_path(self.path)} would be replaced, and is not known to be a run's record. "
                "Move it, or name another output."
            ) from None

    def drop_unfinished_line(self) -> None:
        """Cut off a last line whose writing was broken off."""
        if self._expected_size > self._end_of_records:
            self._file.truncate(self._end_of_records)
            self._expected_size = self._end_of_records

    def write(self, records: Iterable[Record]) -> int:
        """Add the records that the file lacks, and return their number."""
        lines = []
        for record in records:
            if self._ledger.mark_written(record):
                lines.append(as_json_line(record))
                self._count(record)
                self.new_tokens += tokens_spent(record)
        self.new_records += len(lines)
        self.check_untouched()
        self._append(b"".join(lines))
        self.check_untouched()
        return len(lines)

    def _append(self, data: bytes) -> None:
        self._expected_size += len(data)
        unwritten = memoryview(data)
        with json_files.writing(self.path):
            while unwritten:  # a file without a buffer may take only a part
                bytes_written = self._file.write(unwritten)
                unwritten = unwritten[bytes_written:]
            if time.monotonic() > self._last_sync + _SECONDS_BETWEEN_SYNCS:
                os.fsync(self._file.fileno())
                self._last_sync = time.monotonic()

    def check_untouched(self) -> None:
        """Stop if anything else has written the file. An editor saves a new file in its place."""
        open_file = os.fstat(self._file.fileno())
        path = self._absolute_path
        is_in_place = path.exists() and os.path.samestat(open_file, path.stat())
        if not is_in_place or open_file.st_size != self._expected_size:
            fate = "edited" if is_in_place else "replaced, moved or deleted"
            raise OSError(
                f"{self.path} was {fate} during the run, which has stopped. The same command makes "
                "the records that it lacks."
            )

    def _count(self, record: Record) -> None:
        self.records += 1
        if record["error"] is None and was_cut_off(record):
            self.cut_off += 1
        if record["error"] is not None:
            self.failed += 1
            if self.first_error is None:
                self.first_error = f"{record['id']!r}: {record['error']}"
