"""The output of a run in progress: what a resume checks, and how records reach the file."""

import datetime
import fcntl
import json
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import field_name, listed
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, without_null_keys
from pydecode.evaluate._prompts.row_options import SETTINGS
from pydecode.evaluate._records import changes, config_names, passed_over
from pydecode.evaluate._records.files import (
    CUT_OFF,
    Record,
    as_json_line,
    as_ranges,
    read_records,
    read_run,
    run_path,
    write_run,
)
from pydecode.evaluate._running import upgrade
from pydecode.evaluate._running.ledger import Ledger

_WAYS_ON = "Put the prompt back, delete its records, or name another output."
_PROMPTS_CHANGED = (
    "Either the tokenizer has changed, or pydecode 0.1, which made the record, read this prompt in "
    "another way. It did so with a special token in a user's or a tool's text, with a tool call's "
    "arguments as text, with tools in the Responses API's flat form, and with tools or roles that "
    "the template drops"
)
_OUTDATED = {
    "calls": (
        "in which pydecode 0.1 gave the model ShareGPT's tool calls as plain text, and dropped a "
        "message's other keys"
    ),
    "grammar": (
        "in which pydecode 0.1 held the model's thinking to the grammar. Now the model thinks "
        "freely, and the grammar binds its reply"
    ),
    "tokens": (
        "in one of whose turns the model read other tokens than it would now. pydecode 0.1 gave a "
        "turn the thinking of earlier ones, and took special tokens in a user's text for tokens"
    ),
}
_TABLES_CHANGED = (
    " The cause may be that pydecode 0.1 read tables otherwise: it kept the nulls that a table "
    "fills in, took JSON columns for text and dropped a frame's index. To go on with the rows as "
    "the model read them then, pass list(dataset), or frame.reset_index(drop=True)."
)


class Output:
    """An open output file. Nothing in it changes before `begin` has accepted the run.

    Attributes
    ----------
    earlier : dict or None
        The record of the run that the file's records belong to, if it has any.
    clock : datetime.datetime
        When that run began, which is the time that its chat template is told.
    records, failed, cut_off : int
        How many records it holds, and how many of them are errors or hit the length limit.
    tokens : int
        How many tokens were written since it was opened.
    """

    def __init__(self, path: Path, ledger: Ledger) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"the output must be a plain file, to resume from, and {path} is not.")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._where, self._ledger = path, path.absolute(), ledger
        self._file = path.open("ab", buffering=0)
        self.clock = datetime.datetime.now()
        self._size = 0  # of the file, when it was last read or written
        self._end = 0  # of the last whole record in it, when it was read
        self.records = self.failed = self.cut_off = self.tokens = 0
        self._synced = time.monotonic()
        self.first_error: str | None = None
        self.earlier: Record | None = None

    def close(self) -> None:
        """Close the file, which unlocks it."""
        with self._file, json_files.writing(self._path):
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
            # Some network file systems have no locks. `_check_in_place` stops a second run there.
            message = f"cannot lock {self._path} ({error.strerror}): start no second run on it."
            warnings.warn(message, stacklevel=2)
        self._size = self._path.stat().st_size
        beside = run_path(self._path)
        if not self._size:
            try:
                _ = beside.exists() and read_run(self._path)
            except (TypeError, ValueError):
                raise FileExistsError(
                    f"{beside} would be replaced, and is not known to be a run's record. Move "
                    "it, or name another output."
                ) from None
            return
        self.earlier = read_run(self._path)
        entries = (*self.earlier["configs"].values(), *self.earlier["environments"])
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError(f"{beside} is damaged in its configs or its environments.")
        with json_files.blame(beside):
            began = self.earlier.get("began") or beside.stat().st_mtime
            self.clock = (
                datetime.datetime.fromisoformat(began)
                if isinstance(began, str)
                else datetime.datetime.fromtimestamp(began)
            )
        with self._path.open("rb") as file:
            for record, end in read_records(file):
                self._check_prompt(record)
                if not self._count(record):
                    raise ValueError(
                        f"{self._path} holds sample {record['sample']} of {record['id']!r} twice. "
                        "Delete one."
                    )
                self._ledger.note_earlier(record)
                self._end = end

    def stored_records(self) -> Iterator[Record]:
        """Yield the records that the file holds."""
        with self._path.open("rb") as file:
            yield from (record for record, _ in read_records(file))

    def _check_prompt(self, record: Record) -> None:
        assert self.earlier is not None
        item = self._ledger.prompt(record["id"])
        if item is None or item.digest != record["digest"]:
            self._refuse_new_meaning(record["id"], passed_over.in_options(record, item))
            if upgrade.is_from_0_1(self.earlier) and passed_over.in_messages(record, item):
                self.refuse_outdated({record["id"]: "calls"})
            fate = "is no longer among the prompts" if item is None else "has changed since"
            raise self._stale(record["id"], f"{show(record.get('prompt'))}, which {fate}", _WAYS_ON)
        self._refuse_new_meaning(record["id"], passed_over.in_reports(record, item, self.earlier))
        old, new = record.get("metadata", {}), json.loads(as_json_line(item.metadata))
        if self._is_table_of_0_1():
            old = {
                k: v for k, v in without_null_keys(old).items() if not k.startswith(PANDAS_INDEX)
            }
            new = without_null_keys(new)
        for key in old | new:
            # A later release may read as a setting what an earlier one carried along.
            if old.get(key) != new.get(key) and (key in new or field_name(key) not in SETTINGS):
                change = f"whose {key!r} was {show(old.get(key))} and is now {show(new.get(key))}"
                raise self._stale(record["id"], change, _WAYS_ON)

    def _is_table_of_0_1(self) -> bool:
        is_from_0_1 = self.earlier is not None and upgrade.is_from_0_1(self.earlier)
        return is_from_0_1 and self._ledger.is_from_table

    def _refuse_new_meaning(self, identifier: str | int, fields: Iterable[str]) -> None:
        for field in fields:
            raise self._stale(
                identifier,
                f"made by a release that passed over its {field!r}",
                "Move that into 'metadata' to go on as before, or name another output.",
            )

    def refuse_other_tokens(self, identifiers: Sequence[str | int]) -> None:
        """Refuse the prompts that the model would now read differently, and say why it would."""
        assert self.earlier is not None
        first = identifiers[0]
        is_unchecked = "tokenizer" not in self.earlier  # no release since 0.1 has resumed it
        if is_unchecked and (item := self._ledger.prompt(first)) is not None:
            is_oldest = any("runner" not in first for first in self.earlier["environments"][:1])
            self._refuse_new_meaning(first, item.template if is_oldest else ())
            self._refuse_new_meaning(first, passed_over.in_prompt(item))
        why = "for which the model read other tokens than it would now"
        fix = "Use the tokenizer of then"
        if _tells_the_date(self.earlier) and "began" not in self.earlier:
            why += f". The chat template tells the date, which is taken to be {self.clock:%Y-%m-%d}"
            fix = (
                f'If the run began on another day, add "began": "YYYY-MM-DD" to '
                f"{run_path(self._path).name}. Or use the tokenizer of then"
            )
        elif is_unchecked:
            why += f". {_PROMPTS_CHANGED}"
            fix = "Go on with pydecode 0.1 and the tokenizer of then"
        raise self._stale(first, why, f"{fix}, {_redo(identifiers)}")

    def refuse_outdated(self, causes: Mapping[str | int, str]) -> None:
        """Refuse the prompts whose records 0.1 made in another way, each for one of `_OUTDATED`."""
        first, cause = next(iter(causes.items()))
        raise self._stale(first, _OUTDATED[cause], f"Go on with pydecode 0.1, {_redo(causes)}")

    def _stale(self, identifier: str | int, why: str, fix: str) -> ValueError:
        """Return the error for a record that this run would not have made."""
        hint = _TABLES_CHANGED if self._is_table_of_0_1() else ""
        return ValueError(f"{self._path} holds a record of {identifier!r}, {why}. {fix}{hint}")

    def refuse(self, changed: str) -> None:
        """Refuse a run that differs in these ways from that of the file's records, if in any."""
        if changed:
            raise ValueError(
                f"{self._path} was made with other settings: {changed}. Use those, or name "
                "another output."
            )

    def begin(self, run: Record, environment: Record) -> None:
        """Store the run's record, and drop a last line that was cut short."""
        self._check_in_place()
        earlier = self.earlier or {"environments": [], "configs": {}, "model": {}}
        environments, old, new = earlier["environments"], earlier["configs"], run["configs"]
        if environment not in environments:
            if environments and (changed := changes.in_environment(environments[-1], environment)):
                warnings.warn(f"the model may round differently now: {changed}.", stacklevel=4)
            environments = [*environments, environment]
        for warning in config_names.hidden_differences(old, new):
            warnings.warn(warning, stacklevel=4)
        configs = new if old.keys() <= new.keys() else old | new
        run = run | {
            "model": _with_known_revisions(run["model"], earlier["model"]),
            "configs": configs,
            "indices": as_ranges(self._ledger.indices()),
            "totals": {
                name: self._ledger.total(config.get("num_return_sequences") or 1)
                for name, config in configs.items()
            },
            **({"began": self.clock.isoformat()} if _tells_the_date(run) else {}),
            "environments": environments,
        }
        if run != earlier:
            write_run(self._path, run)
        if self._size > self._end:
            self._file.truncate(self._end)
            self._size = self._end

    def write(self, records: Iterable[Record]) -> int:
        """Add the records that the file lacks, and return their number."""
        new = list(filter(self._count, records))
        lines = list(map(as_json_line, new))
        self.tokens += sum(len(record["tokens"]) for record in new)
        data = memoryview(b"".join(lines))
        self._check_in_place()
        self._size += len(data)
        with json_files.writing(self._path):
            while data:
                data = data[self._file.write(data) :]
            if time.monotonic() > self._synced + 1:  # a killed process loses nothing either way
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._check_in_place()
        return len(lines)

    def _check_in_place(self) -> None:
        """Notice an editor, which saves by putting a new file in the place of the open one."""
        own = os.fstat(self._file.fileno())
        is_same = self._where.exists() and os.path.samestat(own, self._where.stat())
        if not is_same or own.st_size != self._size:
            raise OSError(
                f"{self._path} was {'edited' if is_same else 'replaced, moved or deleted'} during "
                "the run, which has stopped. The same command makes the records that it lacks."
            )

    def _count(self, record: Record) -> bool:
        if not self._ledger.mark(record):
            return False
        self.records += 1
        self.cut_off += record.get("finish_reason") in CUT_OFF
        if record["error"] is not None:
            self.failed += 1
            self.first_error = self.first_error or f"{record['id']!r}: {record['error']}"
        return True


def _redo(identifiers: Iterable[str | int]) -> str:
    return (
        f"delete the records of {listed(list(map(str, identifiers)))} and of any later turns to "
        "make them again, or name another output."
    )


def _with_known_revisions(model: Record, earlier: Record) -> Record:
    """Keep the commit of a model that came loaded this time, and so may not know it."""
    if model["revision"] is None and model["name"] == earlier.get("name"):
        model = model | {"revision": earlier.get("revision")}
    if "amateur" in model:
        amateur = _with_known_revisions(model["amateur"], earlier.get("amateur", {}))
        model = model | {"amateur": amateur}
    return model


def _tells_the_date(run: Record) -> bool:
    places = ("chat_template", "chat_template_kwargs", "configs")
    return "strftime_now" in str([run.get(place) for place in places])
