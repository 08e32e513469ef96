"""One call's share of a run: whether it fits the earlier calls, and the records that it adds."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from pydecode._inputs.call_options import one_grammar
from pydecode.evaluate._prompts.items import Item, first_turn
from pydecode.evaluate._records import changes, config_names
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._running import plan, upgrade
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.output import Output
from pydecode.evaluate._running.spec import RunSpec


class Sitting:
    """Joins a `Worker` or a pool of them to the output, for `window` prompts at a time."""

    def __init__(
        self, worker: Any, spec: RunSpec, ledger: Ledger, file: Output, window: int
    ) -> None:
        self._worker, self._spec, self._ledger, self._file = worker, spec, ledger, file
        self._window = window
        self._stored_names: dict[str, str] = {}  # what the output calls each config of the call
        self._call_names: dict[str, str] = {}  # the other way round
        self._samples: dict[str, int] = {}  # by stored name

    def begin(self, loaded_model: Record | None) -> Iterator[str]:
        """Have the output accept the call, and return the lines that announce it."""
        run, environment, plans = self._worker.describe()
        run = json.loads(json.dumps(run | {"model": loaded_model or run["model"]}))
        earlier = self._file.earlier
        old_configs = {} if earlier is None else earlier["configs"]
        respelt = config_names.match_respelt(run["configs"], old_configs)
        self._stored_names = names = {name: respelt.get(name, name) for name in run["configs"]}
        self._call_names = {stored: name for name, stored in names.items()}
        run["configs"] = {names[name]: config for name, config in run["configs"].items()}
        self._samples = {name: one["num_return_sequences"] for name, one in run["configs"].items()}
        if earlier is not None:
            self._check(earlier, run)
        self._file.begin(run, environment)
        plans = {names[name]: plan for name, plan in plans.items()}
        kept = [name for name in old_configs if name not in plans]
        return plan.lines(plans, self._ledger.own_settings, kept)

    def _check(self, earlier: Record, run: Record) -> None:
        """Refuse a call that would not have made the records that the output holds."""
        options = {self._stored_names[name]: one for name, one in self._spec.configs.items()}
        if upgrade.is_from_0_1(earlier) and self._spec.default_top_k is None:
            earlier = upgrade.without_an_idle_cut(earlier, run, options, self._prompts)
        self._file.refuse(changes.in_run(earlier, run, self._ledger.own_settings))
        for name, other in config_names.siblings(earlier["configs"], run["configs"]):
            self._file.refuse(changes.in_stages(earlier["configs"][other], run["configs"][name]))
        if changed := list(self._read_differently()):
            self._file.refuse_other_tokens(changed)
        self._file.refuse(changes.in_tokenizer(earlier, run))
        if upgrade.is_from_0_1(earlier) and (outdated := self._outdated()):
            self._file.refuse_outdated(outdated)

    def _outdated(self) -> dict[str | int, str]:
        """Return the prompts whose turns or grammar 0.1 treated otherwise, each with the cause."""
        samples, causes = self._samples_of_0_1(), {}
        while window := list(itertools.islice(samples, self._window)):
            causes.update(self._worker.outdated(window))
        return causes

    def _samples_of_0_1(self) -> Iterator[tuple[Item, list[Record]]]:
        """Yield a prompt and its turns' records, for each sample that has turns or a grammar."""
        records: Iterator[Record] = (
            record | {"config": self._call_names[record["config"]]}
            for record in self._file.stored_records()
            if "reply" not in record and not record["error"] and record["config"] in self._samples
        )
        for (identifier, config, sample), group in itertools.groupby(records, _sample_of):
            prompt, turns = self._ledger.prompt(identifier), list(group)
            assert prompt is not None
            has_grammar = one_grammar(self._spec.configs[config]) or one_grammar(prompt.options)
            if int(turns[-1].get("turn", 1)) > 1 or (has_grammar and sample == 0):
                yield prompt, turns

    def _prompts(self) -> Iterator[Item]:
        """Yield every prompt that has run or will run, some of them twice."""
        for window in self._ledger.read_earlier(self._window):
            yield from (prompt for prompt, _ in window)
        tasks = itertools.chain.from_iterable(self._ledger.pending(self._samples, self._window))
        yield from (prompt for prompt, _ in itertools.groupby(task.prompt for task in tasks))

    def _read_differently(self) -> Iterator[str | int]:
        """Yield the ids of the prompts that have records, and whose tokens have changed."""
        for window in self._ledger.read_earlier(self._window):
            prompts = window
            while prompts and (identifier := self._worker.first_changed(prompts)) is not None:
                yield identifier
                prompts = prompts[[prompt.id for prompt, _ in prompts].index(identifier) + 1 :]

    def progress(self) -> tuple[int, int]:
        """Return how many records the call's configs have, and how many they need."""
        return self._ledger.progress(self._samples)

    def missing_records(self) -> Iterator[list[Record]]:
        """Make the records that the output lacks, and yield them as they end."""
        windows = (
            [task._replace(config=self._call_names[task.config]) for task in tasks]
            for tasks in self._ledger.pending(self._samples, self._window)
        )
        for records in self._worker.run(windows):
            yield [record | {"config": self._stored_names[record["config"]]} for record in records]


def _sample_of(record: Record) -> tuple[str, str, int]:
    """Return what the records of one sample's turns have in common."""
    return first_turn(record["id"], record.get("turn")), record["config"], record["sample"]
