"""One loaded model: it turns tasks into requests, and their outcomes into records."""

import contextlib
import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydecode import _core
from pydecode._engine.drafts import Drafting
from pydecode._engine.isolation import decode_isolated
from pydecode._engine.runner import Runner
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
    is_one_search,
)
from pydecode.evaluate._running.worker import rereading
from pydecode.evaluate._running.worker.configs import TriedConfig, try_config
from pydecode.evaluate._running.worker.encoding import EncoderCache
from pydecode.evaluate._running.worker.programs.pool import PooledProgram, ProgramPool
from pydecode.evaluate._running.worker.programs.threads import EventLoopThread
from pydecode.evaluate._running.worker.programs.turns import Conversation
from pydecode.evaluate._running.worker.programs.user_program import UserProgram
from pydecode.evaluate._running.worker.resolving import TaskResolver
from pydecode.evaluate._running.worker.sample_records import records_of_failure, records_of_outcome
from pydecode.hf._model.loading import load_draft
from pydecode.hf._open.shared_model import SharedModel
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.own_tokenizer import own_tokenizer


class _Decoder(NamedTuple):
    """What decodes single turns. It lasts, and keeps what it has made and measured."""

    runner: Runner[Any]
    drafting: Drafting | None


class Worker:
    """Loads the model, and refuses a config that no prompt could run with. It is a `Workers`."""

    def __init__(self, spec: RunSpec, seed: int) -> None:
        self._spec = spec
        self._seed = seed
        self._text_model = _load(spec, seed)
        self._has_draft = self._text_model.draft is not None
        runner = open_runner(self._text_model.model, for_drafts=self._has_draft)
        self._encoders = EncoderCache(self._text_model, spec.clock)
        self._is_chat = self._encoders.encoder_for(spec.run_wide_options()).chat
        self._configs = {name: self._try_config(name, runner) for name in spec.configs}
        self._resolver = TaskResolver(spec, self._text_model, self._encoders, self._configs)
        self._environment = provenance.describe_environment(self._text_model.lead)
        self._is_packed = self._environment["runner"] == "packed"

        self._draft_notice = None
        can_draft = any(config.can_draft for config in self._configs.values())
        if spec.draft is CommandDraft.WHERE_IT_PAYS and can_draft:
            self._draft_notice = self._text_model.draft_where_it_pays(most_steps=math.inf)

        # Each has a KV cache, so at most one of the two is open.
        self._decoder: _Decoder | None = None
        if not all("program" in options for options in spec.configs.values()):
            self._decoder = self._decoder_on(runner)
        self._pool: ProgramPool | None = None
        self._resolving = threading.Lock()  # programs make their requests on their own threads
        self._event_loop = EventLoopThread()

    def close(self) -> None:
        """Stop any programs, and their calls."""
        self._close_pool()
        self._event_loop.close()
        with self._resolving:  # Python aborts if it exits while a thread is in the tokenizer
            pass

    def _try_config(self, name: str, runner: Runner[Any]) -> TriedConfig:
        options = laid_over(self._spec.configs[name], self._spec.run_wide_options())
        is_one_of_several = len(self._spec.configs) > 1
        with blame(f"config {name!r}") if is_one_of_several else contextlib.nullcontext():
            self._encoders.encoder_for(options)  # which refuses what the tokenizer cannot do
            return try_config(options, self._text_model, runner, self._spec)

    def describe(self) -> RunDescription:
        """Return what goes into the run's record, and what the run announces."""
        return RunDescription(
            settings=self._run_settings(),
            environment=self._environment,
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
        for are_programs, parts in itertools.groupby(self._parts(windows), self._are_programs):
            if are_programs:  # which follow each other from one window into the next
                tasks = itertools.chain.from_iterable(parts)
                yield from self._open_pool().run(self._programs_of(tasks))
            else:
                for part in parts:
                    yield from self._run_single_turns(part)

    def _parts(self, windows: Iterable[list[Task]]) -> Iterator[list[Task]]:
        """Split each window into its single turns and its programs."""
        for window in windows:
            single_turns = [task for task in window if not self._is_program(task)]
            programs = [task for task in window if self._is_program(task)]
            if not self._is_packed:  # the runner pads, so like lengths go together
                programs.sort(key=lambda task: -len(str(task.prompt.content)))
            yield from filter(None, (single_turns, programs))

    def _is_program(self, task: Task) -> bool:
        return "program" in self._configs[task.config].options or task.prompt.turn is not None

    def _are_programs(self, part: list[Task]) -> bool:
        return self._is_program(part[0])

    def _programs_of(self, tasks: Iterable[Task]) -> Iterator[PooledProgram]:
        """Yield a program for each sample, or for all that come from one search."""
        for task in tasks:
            config = self._configs[task.config]
            if "program" in config.options:
                for sample in task.samples:
                    yield UserProgram(task, sample, self._resolver, self._resolving)
            elif is_one_search(task, config.stored):
                yield Conversation(task, self._resolver, self._resolving)
            else:
                for sample in task.samples:
                    of_sample = task._replace(samples=[sample])
                    yield Conversation(of_sample, self._resolver, self._resolving)

    def _run_single_turns(self, tasks: list[Task]) -> Iterator[list[Record]]:
        """Decode some tasks, and after each step yield the records that have ended, if any."""
        runner, drafting = self._open_decoder()
        resolved, failed = self._resolver.resolve(tasks)
        finished = []
        for task, error in failed:
            finished += records_of_failure(task, error, self._configs[task.config])
        yield finished

        # An outcome's request may be a copy, but it has the very same prompt.
        by_prompt = {resolved_task.request.prompt: resolved_task for resolved_task in resolved}
        requests = [resolved_task.request for resolved_task in resolved]
        for outcomes in decode_isolated(runner, requests, self._spec.batch_size, drafting):
            finished = []
            for outcome in outcomes:
                ended = by_prompt[outcome.request.prompt]
                finished += records_of_outcome(ended, outcome, self._configs[ended.task.config])
            if outcomes:
                yield finished

    def _decoder_on(self, runner: Runner[Any]) -> _Decoder:
        drafting = open_drafting(self._text_model.draft, runner, is_asked_for=self._has_draft)
        return _Decoder(runner, drafting)

    def _open_decoder(self) -> _Decoder:
        self._close_pool()
        if self._decoder is None:
            runner = open_runner(self._text_model.model, for_drafts=self._has_draft)
            self._decoder = self._decoder_on(runner)
        return self._decoder

    def _open_pool(self) -> ProgramPool:
        self._decoder = None
        if self._pool is None:
            batch_size = self._spec.batch_size
            model, draft = self._text_model.model, self._text_model.draft
            shared_model = SharedModel(model, batch_size, draft, is_draft_asked_for=self._has_draft)
            self._pool = ProgramPool(
                shared_model, self._event_loop, batch_size, is_packed=self._is_packed
            )
        return self._pool

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None


def _load(spec: RunSpec, seed: int) -> TextModel:
    """Load what a run gives by name: its model, that model's tokenizer, and any draft model."""
    model, tokenizer = spec.model, spec.tokenizer
    if isinstance(model, str):
        model, models_tokenizer = load_named_model(model, **spec.loading)
        if tokenizer is None:
            tokenizer = models_tokenizer
    if any("program" in options for options in spec.configs.values()):
        tokenizer = own_tokenizer(tokenizer)
    draft = None
    if spec.draft is not CommandDraft.WHERE_IT_PAYS:
        draft = load_draft(spec.draft, tokenizer, spec.loading)
    text_model = TextModel(model, tokenizer, spec.runner, spec.cache_mib, draft, seed=seed)
    if spec.default_top_k is not None:
        text_model.give_default("top_k", spec.default_top_k)
    return text_model
