"""Rows of several turns: each sample's answer leads to a task for its next turn."""

import collections
from collections.abc import Mapping

from pydecode.evaluate._prompts.items import RunPrompt, first_turn
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.configs import TriedConfig
from pydecode.evaluate._running.worker.sample_records import records_of_failure


class Conversations:
    """The samples that are between two turns.

    A sample's records are held back until its last turn has ended, since a resumed run makes a
    sample again from its first turn.
    """

    def __init__(self, configs: Mapping[str, TriedConfig]) -> None:
        self._configs = configs
        # By the row's id, the config and the sample.
        self._held: dict[tuple[str, str, int], list[Record]] = collections.defaultdict(list)
        self._next_turns: list[Task] = []

    def add(self, prompt: RunPrompt, records: list[Record]) -> list[Record]:
        """Take new records of a prompt, and return all those that can be written now."""
        if prompt.turn is None:
            return records
        finished = []
        for record in records:
            finished += self._end_turn(prompt, record)
        return finished

    def take_next_turns(self) -> list[Task]:
        """Return the tasks that have come up since the last call."""
        tasks, self._next_turns = self._next_turns, []
        return tasks

    def _end_turn(self, prompt: RunPrompt, record: Record) -> list[Record]:
        """Return the records of all of a sample's turns if this was its last, and else none."""
        config, sample = record["config"], record["sample"]
        key = (first_turn(prompt.id, prompt.turn), config, sample)
        self._held[key].append(record)
        if prompt.later_turns and record["error"] is None:
            self._next_turns.append(Task(prompt.answered(record["reply"] or ""), config, [sample]))
            return []
        records = self._held.pop(key)
        while prompt.later_turns:  # the turns after one that failed
            prompt = prompt.answered("")
            task = Task(prompt, config, [sample])
            records += records_of_failure(task, "an earlier turn failed.", self._configs[config])
        return records
