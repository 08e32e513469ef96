"""The built-in program for a row of several turns: each answer joins its sample's conversation."""

import asyncio
import threading

from pydecode._engine.outcomes import Outcome
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.programs.line import ModelLine
from pydecode.evaluate._running.worker.resolving import TaskResolver
from pydecode.evaluate._running.worker.sample_records import records_of_failure, records_of_outcome


class Conversation:
    """A `PooledProgram` for one sample, or for all that one search gives for the first turn.

    It has a record for each turn. They are written together, since a resumed run makes a sample
    again from its first turn.
    """

    needs_thread = False
    may_use_tools = False

    def __init__(self, task: Task, resolver: TaskResolver, resolving: threading.Lock) -> None:
        self._task = task
        self._resolver = resolver
        self._resolving = resolving
        self._config = resolver.configs[task.config]
        self._records: list[Record] = []

    def records(self) -> list[Record]:
        """Return the records of each sample's turns."""
        return self._records

    async def run(self, line: ModelLine) -> None:
        """Answer the first turn, and go on from each of its answers."""
        first_turns = await self._answer(self._task, line)
        samples = [self._go_on_from(record, line) for record in first_turns]
        for records in await asyncio.gather(*samples):
            self._records += records

    async def _go_on_from(self, first_turn: Record, line: ModelLine) -> list[Record]:
        """Return the records of all of a sample's turns."""
        records = [first_turn]
        prompt = self._task.prompt
        while prompt.later_turns:
            has_failed = records[-1]["error"] is not None
            prompt = prompt.answered(records[-1]["reply"] or "")
            task = Task(prompt, self._task.config, [first_turn["sample"]])
            if has_failed:
                records += records_of_failure(task, "an earlier turn failed.", self._config)
            else:
                records += await self._answer(task, line)
        return records

    async def _answer(self, task: Task, line: ModelLine) -> list[Record]:
        """Return the records of one turn."""
        with self._resolving:
            line.check_open()
            resolved, failed = self._resolver.resolve([task])
        if failed:
            return records_of_failure(task, failed[0].error, self._config)

        def read(outcomes: list[Outcome]) -> list[Record]:
            [outcome] = outcomes
            return records_of_outcome(resolved[0], outcome, self._config)

        records: list[Record] = await asyncio.wrap_future(line.ask(resolved[0].request, read))
        return records
