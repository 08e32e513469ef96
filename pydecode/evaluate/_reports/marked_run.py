"""A run's records, read once and marked, by config and prompt."""

import collections
import dataclasses
import warnings
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pydecode._inputs.json_files import FilePath
from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.items import first_turn
from pydecode.evaluate._records.calls import tokens_spent, was_cut_off
from pydecode.evaluate._records.config_names import config_named
from pydecode.evaluate._records.files import read_ranges, read_run, run_path
from pydecode.evaluate._records.replies import reply_of
from pydecode.evaluate._records.saved import records_in
from pydecode.evaluate._records.schema import Record, StoredConfig
from pydecode.evaluate._reports import endings
from pydecode.evaluate._reports.answers import Marker
from pydecode.evaluate._reports.grouping import Grouping, GroupValues
from pydecode.evaluate._reports.marks import Mark
from pydecode.evaluate._reports.measures import MarkedSample


@dataclasses.dataclass
class MarkedPrompt:
    """The samples of one prompt under one config, by number. Each turn of a chat is a prompt."""

    conversation: str  # the id of its first turn
    index: int
    turn: int
    samples_wanted: int
    samples: dict[int, MarkedSample] = dataclasses.field(default_factory=dict)

    @property
    def marks(self) -> list[Mark]:
        """The marks of its samples."""
        return [sample.mark for sample in self.samples.values()]


PromptsById = dict[str, MarkedPrompt]


class RowKey(NamedTuple):
    """What a row of the report is of: a config, and the values of the fields that split it."""

    config: str
    group: GroupValues


class MarkedRun:
    """All samples of a run, with their marks.

    `configs` holds the prompts of each config that has any records. `stored_configs` holds the
    configs' settings, if the run's own record lies beside the output. A sample with one of the
    finish reasons in `dropped` has no answer.
    """

    def __init__(
        self, output: FilePath, marker: Marker, grouping: Grouping, dropped: Collection[str] = ()
    ) -> None:
        self.path = Path(output)
        self.marker = marker
        self.grouping = grouping
        self.dropped = dropped
        self._finish_reasons: set[str] = set()
        if self.path.is_dir() or not self.path.exists():
            raise FileNotFoundError(f"there is no file {self.path}. Name the output of a run.")
        # The records are often passed on without the file beside them.
        self._run = read_run(self.path) if run_path(self.path).exists() else None
        self.stored_configs: dict[str, StoredConfig] = {}
        self._indices_in_order: list[range] = []
        totals: dict[str, int] = {}
        if self._run is not None:
            self.stored_configs = self._run.get("configs", {})
            self._indices_in_order = read_ranges(self._run.get("indices", ""))
            totals = self._run.get("totals", {})

        all_configs: dict[str, PromptsById] = {name: {} for name in self.stored_configs}
        grouping.survey(records_in(self.path), self.stored_configs)
        marker.survey(lambda: records_in(self.path))
        for record in records_in(self.path):
            self._add(record, all_configs.setdefault(record["config"], {}))
        notes = marker.finish()
        self.configs = {name: prompts for name, prompts in all_configs.items() if prompts}
        if not self.configs:
            raise ValueError(
                f"{self.path} holds no records. Name the output of a run, as it wrote it."
            )
        are_of_programs = [sample.length is None for sample in self.samples()]
        self.has_programs = any(are_of_programs)
        self.has_only_programs = all(are_of_programs)
        self._warn_if_unfinished(all_configs, totals)
        for note in notes + endings.notes_on_dropped(dropped, self._finish_reasons):
            warnings.warn(note, stacklevel=4)

    def _add(self, record: Record, prompts: PromptsById) -> None:
        """Mark a record, and put it with the `prompts` of its config."""
        prompt_id = str(record["id"])
        if prompt_id not in prompts:
            settings = self.stored_configs.get(record["config"], {}) | record["settings"]
            prompts[prompt_id] = MarkedPrompt(
                conversation=first_turn(prompt_id, record.get("turn")),
                index=record["index"],
                turn=record.get("turn") or 1,
                samples_wanted=settings.get("num_return_sequences") or 1,
            )
        samples = prompts[prompt_id].samples
        number = record["sample"]
        if number in samples:
            raise ValueError(
                f"{self.path} holds sample {number} of {prompt_id!r} twice. Delete one."
            )
        text = record["text"] if record["error"] is None else None
        reply = None if text is None else reply_of(record, self._run)
        is_of_a_program = endings.is_of_a_program(record)
        if not is_of_a_program:
            record.pop("calls", None)  # a table has null for a key that only other records have
        finish_reason = str(record.get("finish_reason"))
        self._finish_reasons.add(finish_reason)
        is_dropped = text is not None and finish_reason in self.dropped
        samples[number] = MarkedSample(
            text=text,
            reply=reply,
            length=None if is_of_a_program else len(record["tokens"]),
            tokens_spent=tokens_spent(record),
            is_cut_off=was_cut_off(record),
            is_dropped=is_dropped,
            group=self.grouping.values_of(record, self.stored_configs),
            mark=self.marker.mark(record, None if is_dropped else reply),
        )

    def rows(self) -> dict[RowKey, list[MarkedPrompt]]:
        """Return the prompts of each row, with only its samples, by config and then by group."""
        rows: dict[RowKey, list[MarkedPrompt]] = {}
        for config, prompts in self.configs.items():
            groups: dict[GroupValues, list[MarkedPrompt]] = collections.defaultdict(list)
            for prompt in prompts.values():
                for group, part in _split_by_group(prompt).items():
                    if self.marker.can_vote:
                        self._pool_votes(part)
                    groups[group].append(part)
            rows |= {RowKey(config, group): groups[group] for group in sorted(groups)}
        return rows

    def _pool_votes(self, prompt: MarkedPrompt) -> None:
        """Give one spelling to those answers of a prompt that are equal."""
        marks = self.marker.pool_votes(prompt.marks)
        for number, mark in zip(list(prompt.samples), marks, strict=True):
            prompt.samples[number] = prompt.samples[number]._replace(mark=mark)

    def _warn_if_unfinished(
        self, configs: Mapping[str, PromptsById], totals: Mapping[str, int]
    ) -> None:
        """Warn if a config has fewer records than its total.

        Where the run has stored no total, the other records show some of what is missing.
        """
        prompts_of_any_config: PromptsById = {}
        for prompts in configs.values():
            prompts_of_any_config |= prompts
        # A run's indices have no gaps, so each one that is missing is a prompt.
        indices = {prompt.index for prompt in prompts_of_any_config.values()}
        least_prompts = len(prompts_of_any_config) + (max(indices) + 1 - len(indices))

        shortfalls = []
        for name, prompts in configs.items():
            count = sum(len(prompt.samples) for prompt in prompts.values())
            if name in totals:
                total = totals[name]
                total_text = str(total)
            else:
                missing_prompts = least_prompts - len(prompts)
                total = sum(prompt.samples_wanted for prompt in prompts.values()) + missing_prompts
                total_text = f"at least {total}"
            if count < total:
                shortfalls.append(f"{show(name)} has {count} of {total_text} records")
        if not shortfalls:
            return
        summary = shortfalls[0]
        if len(shortfalls) > 1:
            summary += f", and {len(shortfalls) - 1} more configs lack some"
        warnings.warn(
            f"{self.path} is not finished: {summary}. The run's command goes on.", stacklevel=4
        )

    def samples(self) -> list[MarkedSample]:
        """Return the samples of all configs."""
        return [
            sample for prompts in self.configs.values() for sample in samples_of(prompts.values())
        ]

    def config_name(self, name: str | None) -> str:
        """Return the name that a config has here, given a user's spelling of it."""
        return config_named(name, list(self.configs), self.path)

    def texts(self, config: str | None) -> list[str | None]:
        """Return a config's replies in the order of prompts, turns and samples."""
        replies: list[str | None] = []
        for prompt in self._in_file_order(self.configs[self.config_name(config)]):
            for number in sorted(prompt.samples):
                sample = prompt.samples[number]
                has_failed = sample.text is None
                replies.append(None if has_failed else (sample.reply or ""))
        return replies

    def _in_file_order(self, prompts: PromptsById) -> list[MarkedPrompt]:
        """Order prompts as the prompt file last had them, followed by any that it no longer had.

        A prompt keeps its index when the file is edited, so the run stores the indices' order.
        """
        by_index = sorted(prompts.values(), key=lambda prompt: (prompt.index, prompt.turn))
        indices = [prompt.index for prompt in by_index]
        positions: list[int] = []
        for stretch in self._indices_in_order:
            first = bisect_left(indices, stretch.start)
            positions += range(first, bisect_left(indices, stretch.stop))
        positions += range(len(by_index))
        return [by_index[position] for position in dict.fromkeys(positions)]  # each one once


def samples_of(prompts: Iterable[MarkedPrompt]) -> list[MarkedSample]:
    """Return all samples of some prompts."""
    return [sample for prompt in prompts for sample in prompt.samples.values()]


def _split_by_group(prompt: MarkedPrompt) -> dict[GroupValues, MarkedPrompt]:
    """Return a copy of a prompt for each group that its samples are in, with those samples."""
    parts: dict[GroupValues, MarkedPrompt] = {}
    for number, sample in prompt.samples.items():
        if sample.group not in parts:
            parts[sample.group] = dataclasses.replace(prompt, samples={})
        parts[sample.group].samples[number] = sample
    return parts
