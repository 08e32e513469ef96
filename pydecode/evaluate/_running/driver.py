"""A call's driver: it joins the call to its output, and gives the workers what is missing."""

import warnings
from collections.abc import Iterator

from pydecode.evaluate._records import changes, config_names
from pydecode.evaluate._records.files import write_run
from pydecode.evaluate._records.schema import (
    Environment,
    Record,
    RunSettings,
    StoredConfig,
    StoredModel,
)
from pydecode.evaluate._running import plan
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.output import Output
from pydecode.evaluate._running.resume import ResumeCheck
from pydecode.evaluate._running.run_record import resume_warnings, updated_run_record
from pydecode.evaluate._running.spec import RunSpec
from pydecode.evaluate._running.stored_run import StoredRun
from pydecode.evaluate._running.tasks import Task, Workers

_WINDOW_BATCHES = 32  # the prompts of this many batches are in memory at a time


class Driver:
    """Stands between the workers and the output. Call `begin`, and then `missing_records`.

    A config has two names if the call spells a swept value otherwise than the stored run did. The
    workers know only the call's name, and the ledger and the output only the stored one.
    """

    def __init__(
        self,
        spec: RunSpec,
        workers: Workers,
        ledger: Ledger,
        output: Output,
        stored_run: StoredRun | None,
    ) -> None:
        self._spec = spec
        self._workers = workers
        self._ledger = ledger
        self._output = output
        self._stored_run = stored_run
        self._window_size = spec.batch_size * _WINDOW_BATCHES
        self._stored_names: dict[str, str] = {}  # by the call's name
        self._call_names: dict[str, str] = {}  # by stored name
        self._configs: dict[str, StoredConfig] = {}  # by stored name

    def begin(self, loaded_model: StoredModel | None) -> list[str]:
        """Refuse the call or store its run's record, and return the lines that announce it.

        `loaded_model` describes a model that came loaded, which the workers do not describe.
        """
        settings, environment, plans, draft_notice = self._workers.describe()
        if loaded_model is not None:
            settings = settings | {"model": loaded_model}
        settings = self._with_stored_names(changes.as_stored(settings))
        self._configs = settings["configs"]
        left_out = []
        if self._stored_run is not None:
            self._check_resume(self._stored_run, settings)
            stored_configs = self._stored_run.record["configs"]
            left_out = [name for name in stored_configs if name not in settings["configs"]]
        self._store_run_record(settings, environment)
        self._output.drop_unfinished_line()
        plans = {self._stored_names[name]: config_plan for name, config_plan in plans.items()}
        lines = list(plan.announcement(plans, self._ledger.row_settings, left_out))
        return lines if draft_notice is None else [*lines, draft_notice]

    def _with_stored_names(self, settings: RunSettings) -> RunSettings:
        """Find the stored name of each of the call's configs, and rename them in its settings."""
        stored_configs = {} if self._stored_run is None else self._stored_run.record["configs"]
        self._stored_names = config_names.match_respelt(settings["configs"], stored_configs)
        self._call_names = {stored: name for name, stored in self._stored_names.items()}
        configs = {stored: settings["configs"][name] for stored, name in self._call_names.items()}
        return settings | {"configs": configs}

    def _check_resume(self, stored_run: StoredRun, settings: RunSettings) -> None:
        ResumeCheck(
            stored_run=stored_run,
            spec=self._spec,
            settings=settings,
            call_names=self._call_names,
            ledger=self._ledger,
            workers=self._workers,
            window_size=self._window_size,
        ).run()

    def _store_run_record(self, settings: RunSettings, environment: Environment) -> None:
        self._output.check_untouched()
        earlier = None
        if self._stored_run is not None:
            earlier = self._stored_run.record
            for message in resume_warnings(earlier, settings, environment):
                warnings.warn(message, stacklevel=4)  # the line that called `run`
        assert self._spec.clock is not None
        run = updated_run_record(earlier, settings, environment, self._ledger, self._spec.clock)
        if run != earlier:
            write_run(self._output.path, run)

    def records_written(self) -> int:
        """Return how many records the call's configs have."""
        return self._ledger.records_written(self._configs)

    def records_needed(self) -> int:
        """Return how many records the call's configs have when they are finished."""
        return sum(map(self._ledger.records_needed, self._configs.values()))

    def missing_records(self) -> Iterator[list[Record]]:
        """Make the records that the output lacks, and yield them as they end."""
        for records in self._workers.run(self._pending_tasks()):
            yield [record | {"config": self._stored_names[record["config"]]} for record in records]

    def _pending_tasks(self) -> Iterator[list[Task]]:
        for tasks in self._ledger.pending(self._configs, self._window_size):
            yield [task._replace(config=self._call_names[task.config]) for task in tasks]
