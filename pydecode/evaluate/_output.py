"""The output file of a run: locked, checked against the run, and only ever added to."""

import fcntl
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydecode._inputs.scalars import show
from pydecode.config import SamplingConfig
from pydecode.evaluate import _records
from pydecode.evaluate._ledger import Ledger
from pydecode.evaluate._records import Record

_DIFFERENCES_SHOWN = 20
_DEFAULTS = SamplingConfig().to_dict()


class Output:
    """An open output file. Nothing in it changes before `begin` has accepted the run.

    Attributes
    ----------
    earlier : dict or None
        The record of the run that the file's records belong to, if it has any.
    records, failed : int
        How many records it holds, and how many of them are errors.
    """

    def __init__(self, path: Path, ledger: Ledger) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"the output must be a plain file, to resume from, and {path} is not.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._ledger = path, ledger
        self._file = path.open("ab")
        self._end = self.records = self.failed = 0
        self._synced = time.monotonic()
        self.first_error: str | None = None
        self.earlier: Record | None = None

    def close(self) -> None:
        """Close the file, which unlocks it."""
        with self._file:
            os.fsync(self._file.fileno())

    def read(self) -> None:
        """Lock the file, and enter its records in the ledger."""
        try:
            # The system drops this lock with the process, however that ends.
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                f"another run is writing {self._path}. Wait for it, or name another output."
            ) from None
        except OSError as error:
            message = f"cannot lock {self._path} ({error.strerror}): start no second run on it."
            warnings.warn(message, stacklevel=2)
        if not self._path.stat().st_size:
            return
        self.earlier = _records.read_run(self._path)
        with self._path.open("rb") as file:
            for record, end in _records.read_records(file):
                self._check_prompt(record)
                if not self._count(record):
                    raise ValueError(
                        f"{self._path} holds sample {record['sample']} of {record['id']!r} twice. "
                        "Delete one."
                    )
                self._end = end

    def _check_prompt(self, record: Record) -> None:
        digest = self._ledger.digest(record["id"])
        if digest != record["digest"]:
            fate = "is no longer among the prompts" if digest is None else "has changed since"
            raise ValueError(
                f"{self._path} holds a record of {record['id']!r}, {show(record.get('prompt'))}, "
                f"which {fate}. Put the prompt back, delete its records, or name another output."
            )

    def begin(self, run: Record, environment: Record) -> None:
        """Store the run's record, or check it against the stored one."""
        run = json.loads(json.dumps(run))
        environments = []
        if self.earlier is not None:
            stored = dict(self.earlier)
            environments = stored.pop("environments")
            if changes := differences(stored, run):
                raise ValueError(
                    f"{self._path} was made with other settings: {changes}. Use "
                    "those, or name another output."
                )
        if environment not in environments:
            if environments:
                changes = differences(environments[-1], environment)
                warnings.warn(f"the model may round differently now: {changes}.", stacklevel=3)
            _records.write_run(self._path, run | {"environments": [*environments, environment]})
        if self._path.stat().st_size > self._end:
            self._file.truncate(self._end)

    def write(self, records: Iterable[Record]) -> int:
        """Add the records that the file lacks, and return their number."""
        lines = [_records.encode(record) for record in records if self._count(record)]
        self._file.write(b"".join(lines))
        self._file.flush()
        if time.monotonic() > self._synced + 1:  # a killed process loses nothing either way
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()
        return len(lines)

    def _count(self, record: Record) -> bool:
        if not self._ledger.mark(record):
            return False
        self.records += 1
        if record["error"] is not None:
            self.failed += 1
            self.first_error = self.first_error or f"{record['id']!r}: {record['error']}"
        return True


def differences(old: Record, new: Record) -> str:
    """Say what differs between two records of a run. It is empty if nothing does."""
    found = list(_differences(old, new))
    more = len(found) - _DIFFERENCES_SHOWN
    return "; ".join(found[:_DIFFERENCES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if path == "configs" and old.keys() != new.keys():
        old, new = list(old), list(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            # A later release may have more settings, which are off unless they are given.
            if key in old or new[key] != _DEFAULTS.get(key):
                yield from _differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield f"{path.removeprefix('configs.')} was {_shown(old)} and is now {_shown(new)}"


def _shown(value: Any) -> str:
    return f"{value!r:.200}"
