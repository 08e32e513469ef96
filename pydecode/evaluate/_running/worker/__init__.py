"""One loaded model: it turns tasks into requests, and their outcomes into records."""

import contextlib
import math
from collections.abc import Iterable, Iterator

from pydecode import _core
from pydecode._engine.isolation import decode_isolated
from pydecode._inputs.call_options import laid_over
from pydecode._inputs.json_files import blame
from pydecode._models import open_drafting, open_runner
from pydecode.evaluate._named_models import load_named_model
from pydecode.evaluate._records import provenance
from pydecode.evaluate._records.schema import PromptId, Record, RunSettings, StoredConfig
from pydecode.evaluate._running.spec import CommandDraft, RunSpec
from pydecode.evaluate._running.tasks import (
    EarlierPrompt,
    EarlierSample,
    OutdatedCause,
    RunDescription,
    Task,
)
from pydecode.evaluate._running.worker import rereading
from pydecode.evaluate._running.worker.configs import TriedConfig, try_config
from pydecode.evaluate._running.worker.encoding import EncoderCache
from pydecode.evaluate._running.worker.resolving import TaskResolver
from pydecode.evaluate._running.worker.sample_records import records_of_failure, records_of_outcome
from pydecode.evaluate._running.worker.turns import Conversations
from pydecode.hf._model.loading import load_draft
from pydecode.hf._text.calls import TextModel


class Worker:
    """Loads the model, and refuses a config that no prompt could run with. It is a `Workers`."""

    def __init__(self, spec: RunSpec, seed: int) -> None:
        self._spec = spec
        self._seed = seed
        self._text_model = _load(spec, seed)
        has_draft = self._text_model.draft is not None
        self._runner = open_runner(self._text_model.model, for_drafts=has_draft)
        self._encoders = EncoderCache(self._text_model, spec.clock)
        self._is_chat = self._encoders.encoder_for(spec.run_wide_options()).chat
        self._configs = {name: self._try_config(name) for name in spec.configs}
        self._resolver = TaskResolver(spec, self._text_model, self._encoders, self._configs)

        self._draft_notice = None
        can_draft = any(config.can_draft for config in self._configs.values())
        if spec.draft is CommandDraft.WHERE_IT_PAYS and can_draft:
            self._draft_notice = self._text_model.draft_where_it_pays(most_steps=math.inf)
        # One for the whole run, which keeps what it has made and measured.
        self._drafting = open_drafting(self._text_model.draft, self._runner, is_asked_for=has_draft)

    def _try_config(self, name: str) -> TriedConfig:
        options = laid_over(self._spec.configs[name], self._spec.run_wide_options())
        is_one_of_several = len(self._spec.configs) > 1
        with blame(f"config {name!r}") if is_one_of_several else contextlib.nullcontext():
            self._encoders.encoder_for(options)  # which refuses what the tokenizer cannot do
            return try_config(options, self._text_model, self._runner, self._spec)

    def describe(self) -> RunDescription:
        """Return what goes into the run's record, and what the run announces."""
        return RunDescription(
            settings=self._run_settings(),
            environment=provenance.describe_environment(self._text_model.lead),
            plans={name: config.plan for name, config in self._configs.items()},
            draft_notice=self._draft_notice,
        )

    def _run_settings(self) -> RunSettings:
        spec = self._spec
        tokenizer = self._text_model.tokenizer
        model = {}  # the driver describes one that came loaded
        if isinstance(spec.model, str):
            model = provenance.describe_model(self._text_model.model, spec.model, spec.loading)
        settings: RunSettings = {
            "seed": self._seed,
            "stream_version": _core.STREAM_VERSION,
            "model": model,
            "vocabulary": provenance.describe_vocabulary(tokenizer),
            "tokenizer": provenance.describe_tokenizer(tokenizer),
            "chat": self._is_chat,
            "system": spec.system,
            "chat_template": getattr(tokenizer, "chat_template", None),
            "chat_template_kwargs": spec.chat_template_kwargs,
            "logprobs": spec.logprobs,
            "top_logprobs": spec.top_logprobs,
            "kept_tokens": spec.kept_tokens,
            "template": spec.template or "",
            "configs": {
                name: self._without_run_seed(config.stored)
                for name, config in self._configs.items()
            },
        }
        # These two are left out while they are off, as in the runs that were made without them.
        if not spec.kept_tokens:
            del settings["kept_tokens"]
        if spec.template is None:
            del settings["template"]
        return settings

    def _without_run_seed(self, config: StoredConfig) -> StoredConfig:
        config = dict(config)
        if config.get("seed") == self._seed:
            del config["seed"]
        return config

    def retokenized(self, prompts: list[EarlierPrompt]) -> list[PromptId]:
        """Return the ids of the prompts for which the model would now read other tokens."""
        return rereading.retokenized_prompts(prompts, self._resolver)

    def outdated(self, samples: list[EarlierSample]) -> dict[PromptId, OutdatedCause]:
        """Return the ids of the prompts that release 0.1 treated otherwise, with the causes."""
        return rereading.outdated_prompts(samples, self._resolver)

    def run(self, windows: Iterable[list[Task]]) -> Iterator[list[Record]]:
        """Yield the records of all tasks as they end. A prompt that cannot run fails alone."""
        for window in windows:
            conversations = Conversations(self._configs)
            tasks = window
            while tasks:
                yield from self._run_one_turn(tasks, conversations)
                tasks = conversations.take_next_turns()

    def _run_one_turn(
        self, tasks: list[Task], conversations: Conversations
    ) -> Iterator[list[Record]]:
        """Decode some tasks, and after each step yield the records that can be written, if any."""
        resolved, failed = self._resolver.resolve(tasks)
        finished = []
        for task, error in failed:
            records = records_of_failure(task, error, self._configs[task.config])
            finished += conversations.add(task.prompt, records)
        yield finished

        requests = [resolved_task.request for resolved_task in resolved]
        for outcomes in decode_isolated(
            self._runner, requests, self._spec.batch_size, self._drafting
        ):
            finished = []
            for outcome in outcomes:
                ended = resolved[outcome.request.index]
                records = records_of_outcome(ended, outcome, self._configs[ended.task.config])
                finished += conversations.add(ended.task.prompt, records)
            if outcomes:
                yield finished


def _load(spec: RunSpec, seed: int) -> TextModel:
    """Load what a run gives by name: its model, that model's tokenizer, and any draft model."""
    model, tokenizer = spec.model, spec.tokenizer
    if isinstance(model, str):
        model, models_tokenizer = load_named_model(model, **spec.loading)
        if tokenizer is None:
            tokenizer = models_tokenizer
    draft = None
    if spec.draft is not CommandDraft.WHERE_IT_PAYS:
        draft = load_draft(spec.draft, tokenizer, spec.loading)
    text_model = TextModel(model, tokenizer, spec.runner, spec.cache_mib, draft, seed=seed)
    if spec.default_top_k is not None:
        text_model.give_default("top_k", spec.default_top_k)
    return text_model
