"""Whether a call may go on with a stored run: it must be one that would have made its records."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

from pydecode._inputs.call_options import one_grammar
from pydecode.evaluate._prompts.items import RunPrompt, first_turn
from pydecode.evaluate._records import changes, config_names
from pydecode.evaluate._records.schema import PromptId, Record, RunSettings
from pydecode.evaluate._running import upgrade
from pydecode.evaluate._running.ledger import Ledger
from pydecode.evaluate._running.spec import RunSpec
from pydecode.evaluate._running.stored_run import StoredRun
from pydecode.evaluate._running.tasks import EarlierSample, OutdatedCause, Workers


@dataclasses.dataclass(frozen=True)
class ResumeCheck:
    """The checks of a call that need its model. The prompts were checked as the output was read."""

    stored_run: StoredRun
    spec: RunSpec
    settings: RunSettings  # the call's, with each config under its stored name
    call_names: Mapping[str, str]  # the name of each of those configs in `spec`
    ledger: Ledger
    workers: Workers
    window_size: int

    def run(self) -> None:
        """Raise the first reason that there is to refuse the call."""
        stored_run = self.stored_run
        self._check_settings()
        # Before the tokenizer's own hashes, since these name the prompts and a way to go on.
        stored_run.refuse_retokenized(self._retokenized_prompts())
        stored_run.refuse_changes(changes.in_tokenizer(stored_run.record, self.settings))
        if stored_run.is_from_0_1:
            causes = self._outdated_prompts()
            if causes:
                raise stored_run.outdated_error(causes)

    def _check_settings(self) -> None:
        old, new = self.stored_run.record, self.settings
        if self.stored_run.is_from_0_1 and self.spec.default_top_k is None:
            options = {stored: self.spec.configs[name] for stored, name in self.call_names.items()}
            old = upgrade.without_idle_top_k(old, new, options, self._all_prompts())
        self.stored_run.refuse_changes(changes.in_run(old, new, self.ledger.row_settings))
        # An edited function must not join a sweep by a new value either.
        for name, sibling in config_names.siblings(old["configs"], new["configs"]):
            edited = changes.in_functions(old["configs"][sibling], new["configs"][name])
            self.stored_run.refuse_changes(edited)

    def _all_prompts(self) -> Iterator[RunPrompt]:
        """Yield every prompt that has run or will run, some of them twice."""
        for window in self.ledger.earlier_prompts(self.window_size):
            for earlier in window:
                yield earlier.prompt
        for tasks in self.ledger.pending(self.settings["configs"], self.window_size):
            yield from dict.fromkeys(task.prompt for task in tasks)

    def _retokenized_prompts(self) -> list[PromptId]:
        """Return the ids of the prompts that have records, and whose tokens have changed."""
        prompt_ids = []
        for window in self.ledger.earlier_prompts(self.window_size):
            prompt_ids += self.workers.retokenized(window)
        return prompt_ids

    def _outdated_prompts(self) -> dict[PromptId, OutdatedCause]:
        """Return the prompts whose turns or grammar 0.1 treated otherwise, each with the cause."""
        samples = self._samples_with_turns_or_a_grammar()
        causes: dict[PromptId, OutdatedCause] = {}
        while window := list(itertools.islice(samples, self.window_size)):
            causes.update(self.workers.outdated(window))
        return causes

    def _samples_with_turns_or_a_grammar(self) -> Iterator[EarlierSample]:
        """Yield such samples of release 0.1. Of a grammar, one sample tells as much as all."""
        by_sample = itertools.groupby(self._records_of_0_1(), key=_sample_key)
        for (prompt_id, config, sample), records in by_sample:
            turns = list(records)
            prompt = self.ledger.prompt(prompt_id)
            assert prompt is not None  # or its records would have been refused
            has_turns = int(turns[-1].get("turn", 1)) > 1
            has_grammar = one_grammar(self.spec.configs[config]) or one_grammar(prompt.options)
            if has_turns or (has_grammar and sample == 0):
                yield EarlierSample(prompt, turns)

    def _records_of_0_1(self) -> Iterator[Record]:
        """Yield the records with a text that 0.1 made, under the call's names of its configs."""
        for record in self.stored_run.records():
            is_from_0_1 = "reply" not in record
            if is_from_0_1 and not record["error"] and record["config"] in self.call_names:
                yield record | {"config": self.call_names[record["config"]]}


def _sample_key(record: Record) -> tuple[str, str, int]:
    """Return what the records of one sample's turns have in common."""
    return first_turn(record["id"], record.get("turn")), record["config"], record["sample"]
