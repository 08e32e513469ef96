"""The run that an output holds already, and the refusals of a call that does not fit it."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import field_name, listed
from pydecode.evaluate._prompts.items import RunPrompt
from pydecode.evaluate._prompts.json_values import PANDAS_INDEX, without_null_keys
from pydecode.evaluate._prompts.row_options import SETTINGS
from pydecode.evaluate._records import passed_over
from pydecode.evaluate._records.files import as_json_line, read_records, read_run, run_path
from pydecode.evaluate._records.schema import PromptId, Record, RunRecord, RunSettings
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.tasks import OutdatedCause

_RESTORE_THE_PROMPT = "Put the prompt back, delete its records, or name another output."
_HOW_0_1_READ_PROMPTS = (
    "Either the tokenizer has changed, or pydecode 0.1, which made the record, read this prompt in "
    "another way. It did so with a special token in a user's or a tool's text, with a tool call's "
    "arguments as text, with tools in the Responses API's flat form, and with tools or roles that "
    "the template drops"
)
_HOW_0_1_READ_TABLES = (
    " The cause may be that pydecode 0.1 read tables otherwise: it kept the nulls that a table "
    "fills in, took JSON columns for text and dropped a frame's index. To go on with the rows as "
    "the model read them then, pass list(dataset), or frame.reset_index(drop=True)."
)
_WHY_OUTDATED: dict[OutdatedCause, str] = {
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


class StoredRun:
    """The run of the records in the file at `path`, whose prompts should be among the `ledger`'s.

    Attributes
    ----------
    record : RunRecord
    began : datetime.datetime
        When it began, which is the time that its chat template is told.
    is_from_0_1 : bool
        Whether that release began it.
    """

    def __init__(self, path: Path, ledger: Ledger) -> None:
        self._path = path
        self._ledger = ledger
        self.record = read_run(path)
        environments = self.record["environments"]
        entries = (*self.record["configs"].values(), *environments)
        if not all(isinstance(entry, dict) for entry in entries):
            raise ValueError(f"{run_path(path)} is damaged in its configs or its environments.")
        self.began = _start_time(self.record, run_path(path))
        first_version = str(environments[0].get("pydecode")) if environments else ""
        self.is_from_0_1 = first_version.startswith("0.1.")
        self._is_table_of_0_1 = self.is_from_0_1 and ledger.is_from_table

    def records(self) -> Iterator[Record]:
        """Yield the records that the file holds."""
        with self._path.open("rb") as file:
            for record, _ in read_records(file):
                yield record

    def check_prompt_of(self, record: Record) -> None:
        """Refuse a record whose prompt is gone, has changed, or now means something else."""
        record_id = record["id"]
        item = self._ledger.prompt(record_id)
        if item is not None and item.digest == record["digest"]:
            self._refuse_passed_over(record_id, passed_over.in_reporting(record, item, self.record))
            self._check_metadata(record, item)
            return
        # The row may be as it was, and only be read otherwise now.
        self._refuse_passed_over(record_id, passed_over.in_options(record, item))
        if self.is_from_0_1 and passed_over.in_messages(record, item):
            raise self.outdated_error({record_id: "calls"})
        fate = "is no longer among the prompts" if item is None else "has changed since"
        why = f"{show(record.get('prompt'))}, which {fate}"
        if record.get("prompt") is None:  # a program's row may have none
            why = f"whose row {fate}"
        raise self._stale_record_error(record_id, why, _RESTORE_THE_PROMPT)

    def _check_metadata(self, record: Record, item: RunPrompt) -> None:
        old: dict[str, Any] = record.get("metadata", {})
        new: dict[str, Any] = json.loads(as_json_line(item.metadata))
        if self._is_table_of_0_1:
            old = without_null_keys(old)
            old = {key: value for key, value in old.items() if not key.startswith(PANDAS_INDEX)}
            new = without_null_keys(new)
        for key in old | new:
            if old.get(key) == new.get(key):
                continue
            # A later release may read as a setting what an earlier one carried along.
            has_become_a_setting = key not in new and field_name(key) in SETTINGS
            if not has_become_a_setting:
                why = f"whose {key!r} was {show(old.get(key))} and is now {show(new.get(key))}"
                raise self._stale_record_error(record["id"], why, _RESTORE_THE_PROMPT)

    def _refuse_passed_over(self, record_id: PromptId, fields: Sequence[str]) -> None:
        """Refuse a record if any fields of its row were passed over then, and act now."""
        if fields:
            raise self._stale_record_error(
                record_id,
                f"made by a release that passed over its {fields[0]!r}",
                "Move that into 'metadata' to go on as before, or name another output.",
            )

    def refuse_changes(self, changes: str) -> None:
        """Refuse a call whose settings differ from the run's in these ways, if in any."""
        if changes:
            raise ValueError(
                f"{self._path} was made with other settings: {changes}. Use those, or name "
                "another output."
            )

    def refuse_retokenized(self, prompt_ids: Sequence[PromptId]) -> None:
        """Refuse any prompts for which the model would now read other tokens, and say why."""
        if not prompt_ids:
            return
        first_id = prompt_ids[0]
        only_0_1_has_run_it = "tokenizer" not in self.record  # any later release adds that key
        item = self._ledger.prompt(first_id)
        if only_0_1_has_run_it and item is not None:
            environments = self.record["environments"]
            # The very first runs, which name no runner, passed over a row's template options.
            if environments and "runner" not in environments[0]:
                self._refuse_passed_over(first_id, list(item.template_kwargs))
            self._refuse_passed_over(first_id, passed_over.in_prompt(item))

        why = "for which the model read other tokens than it would now"
        fix = "Use the tokenizer of then"
        if template_tells_the_date(self.record) and "began" not in self.record:
            why += f". The chat template tells the date, which is taken to be {self.began:%Y-%m-%d}"
            fix = (
                f'If the run began on another day, add "began": "YYYY-MM-DD" to '
                f"{run_path(self._path).name}. Or use the tokenizer of then"
            )
        elif only_0_1_has_run_it:
            why += f". {_HOW_0_1_READ_PROMPTS}"
            fix = "Go on with pydecode 0.1 and the tokenizer of then"
        raise self._stale_record_error(first_id, why, f"{fix}, {_how_to_redo(prompt_ids)}")

    def outdated_error(self, causes: Mapping[PromptId, OutdatedCause]) -> ValueError:
        """Return the error for prompts whose records release 0.1 made in another way."""
        first_id, cause = next(iter(causes.items()))
        fix = f"Go on with pydecode 0.1, {_how_to_redo(causes)}"
        return self._stale_record_error(first_id, _WHY_OUTDATED[cause], fix)

    def _stale_record_error(self, record_id: PromptId, why: str, fix: str) -> ValueError:
        """Return the error for a record that this call would not have made."""
        hint = _HOW_0_1_READ_TABLES if self._is_table_of_0_1 else ""
        return ValueError(f"{self._path} holds a record of {record_id!r}, {why}. {fix}{hint}")


def template_tells_the_date(run: RunSettings) -> bool:
    """Say whether any chat template of a run puts the date into a prompt."""
    may_hold_a_template = (
        run.get("chat_template"),
        run.get("chat_template_kwargs"),
        run["configs"],
    )
    return "strftime_now" in str(may_hold_a_template)


def _start_time(run: RunRecord, path: Path) -> datetime.datetime:
    """Return when a run began, or if its record at `path` does not say, when that was written."""
    with json_files.blame(path):
        began = run.get("began") or path.stat().st_mtime
        if isinstance(began, str):
            return datetime.datetime.fromisoformat(began)
        return datetime.datetime.fromtimestamp(began)


def _how_to_redo(prompt_ids: Iterable[PromptId]) -> str:
    return (
        f"delete the records of {listed(list(map(str, prompt_ids)))} and of any later turns to "
        "make them again, or name another output."
    )
