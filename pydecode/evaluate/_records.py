"""The stored format: a JSONL file of records that only grows, and beside it the run's record."""

import dataclasses
import fcntl
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydecode._engine.request import Request
from pydecode._engine.resolve import resolve
from pydecode._engine.runner import read_prompts
from pydecode._inputs import json_files
from pydecode._inputs.json_files import FilePath
from pydecode._inputs.per_row import token_rows
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.config import SamplingConfig
from pydecode.evaluate._ledger import Ledger

FORMAT_VERSION = 1
Record = dict[str, Any]
_KEYS = {"id": str | int, "config": str, "sample": int, "digest": str, "error": str | None}
_DIFFERENCES_SHOWN = 20
_DEFAULTS = SamplingConfig().to_dict()
_NOT_FINITE = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
# JSON allows these inside a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run_path(output: FilePath) -> Path:
    """Return where the run's record of an output file is."""
    path = Path(output)
    return path.with_name(f"{path.name}.run.json")


def read_run(output: FilePath) -> Record:
    """Return the run's record of an output file, less its format version."""
    path = run_path(output)
    if not path.exists():
        raise FileNotFoundError(
            f"{output} has no {path.name} beside it, so it is not known to be a run's output. "
            "Put that file back, or name another output."
        )
    run = json_files.without_version(json_files.read(path), FORMAT_VERSION, str(path))
    kinds = {"seed": int, "model": dict, "configs": dict, "environments": list}
    for key, kind in kinds.items():
        if not isinstance(run.get(key), kind):
            raise ValueError(f"{path} is damaged: {key} is {show(run.get(key))}.")
    return run


def encode(record: Record) -> bytes:
    """Return a record as one line of strict JSON."""
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(record), parse_constant=_NOT_FINITE.get)
        text = json.dumps(finite, ensure_ascii=False)
    return f"{text.translate(_LINE_BREAKS)}\n".encode()


def read_records(file: BinaryIO) -> Iterator[tuple[Record, int]]:
    """Yield each record and the offset of its end. A last line that was cut short is none."""
    end = 0
    for number, line in enumerate(file, 1):
        end += len(line)
        if not line.endswith(b"\n") or not line.strip():
            continue
        try:
            record = json.loads(line)
            whole = all(isinstance(record[key], kind) for key, kind in _KEYS.items())
        except (ValueError, LookupError, TypeError, RecursionError):
            whole = False
        if not whole:
            raise ValueError(
                f"{file.name}: line {number} is not a record. Delete the line, and the run will "
                "make what is missing."
            )
        yield record, end


@dataclasses.dataclass(frozen=True)
class Replay:
    """What it takes to redo step k of a record.

    The model reads ``prompt_ids + generated[:k]``. `stream` is the sample's own, and `config` has
    every setting resolved. With `num_beams` above 1 the tokens came from a search, not a draw.
    """

    model: str
    revision: str | None
    dtype: str
    prompt_ids: list[int]
    generated: list[int]
    config: SamplingConfig
    seed: int
    stream: int
    max_new_tokens: int
    num_beams: int

    def request(self, runner: Any) -> Request:
        """Return the request that drew the sample."""
        prompts = read_prompts(runner, token_rows("prompt_tokens", [self.prompt_ids]))
        seed, stream, limit = self.seed, self.stream, self.max_new_tokens
        return resolve(prompts, self.config, seed=seed, stream=stream, max_new_tokens=limit)[0]


def replay(
    output_path: FilePath, record_id: str | int, sample: int = 0, config: str | None = None
) -> Replay:
    """Find a record by its id, its sample and, if the run has several, its config's name."""
    with Path(output_path).open("rb") as file:
        run = read_run(output_path)
        names = list(run["configs"])
        if config is None and len(names) == 1:
            config = names[0]
        if config not in names:
            raise ValueError(f"{output_path} has the configs {names}: name one, not {config!r}.")
        key = str(record_id), config, sample
        same = (r for r, _ in read_records(file) if (str(r["id"]), r["config"], r["sample"]) == key)
        record = next(same, None)
    if record is None:
        raise ValueError(f"{output_path} has no sample {sample} with the id {str(record_id)!r}.")
    if record["error"] is not None:
        raise ValueError(f"the prompt {record['id']!r} failed, so has no steps: {record['error']}")
    stored = run["configs"][record["config"]] | record["settings"]
    return Replay(
        model=run["model"]["name"],
        revision=run["model"]["revision"],
        dtype=run["model"]["dtype"],
        prompt_ids=record["prompt_tokens"],
        generated=record["tokens"],
        config=SamplingConfig.from_dict({name: stored.get(name) for name in FIELDS}),
        seed=stored.get("seed", run["seed"]),
        stream=int(record["stream"], 16),
        max_new_tokens=stored["max_new_tokens"],
        num_beams=stored["num_beams"],
    )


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
        self.earlier = read_run(self._path)
        with self._path.open("rb") as file:
            for record, end in read_records(file):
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
            run = {"format_version": FORMAT_VERSION, **run}
            run["environments"] = [*environments, environment]
            json_files.write(run_path(self._path), run)
        if self._path.stat().st_size > self._end:
            self._file.truncate(self._end)

    def write(self, records: Iterable[Record]) -> int:
        """Add the records that the file lacks, and return their number."""
        lines = [encode(record) for record in records if self._count(record)]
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
        yield f"{path.removeprefix('configs.')} was {old!r:.200} and is now {new!r:.200}"
