"""One loaded model: it sorts tasks into batches, and turns a batch into records."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from pydecode import hf
from pydecode._config_files import blame
from pydecode._streams import hash_items
from pydecode.errors import LogitsError
from pydecode.evaluate import _provenance
from pydecode.evaluate._ledger import Task
from pydecode.evaluate._records import Record
from pydecode.evaluate._request import RunRequest
from pydecode.evaluate._resolving import Resolved, resolve
from pydecode.hf import _loading
from pydecode.hf._prompts import encode_prompt
from pydecode.hf._settings import ModelDefaults
from pydecode.results import Generation


@dataclasses.dataclass(frozen=True)
class Job:
    """Some samples of one task, ready to run unless there is an `error`."""

    task: Task
    samples: range
    resolved: Resolved
    content: Any = None
    ids: list[int] = dataclasses.field(default_factory=list)
    error: str | None = None


Batch = list[Job]


class Worker:
    """Loads the model, and refuses a config that no prompt could run with."""

    def __init__(self, request: RunRequest) -> None:
        self._request = request
        self._model, self._tokenizer = request.model, request.tokenizer
        self._name = request.model if isinstance(request.model, str) else None
        if self._name is not None:
            self._model, own = _loading.load(self._name, **request.loading)
            self._tokenizer = own if request.tokenizer is None else request.tokenizer
        self._stepped = hf.Model(self._model)
        self._defaults = ModelDefaults(self._model, self._tokenizer)
        self._template = getattr(self._tokenizer, "chat_template", None)
        has_template = bool(self._template or request.chat_template_kwargs.get("chat_template"))
        wants_chat = request.system is not None or bool(request.chat_template_kwargs)
        if not has_template and (request.chat or wants_chat):
            raise ValueError(
                "this model has no chat template. Leave out chat, system and chat_template_kwargs."
            )
        self._chat = has_template if request.chat is None else request.chat
        self._configs = {}
        for name, options in request.configs.items():
            with (
                blame(f"config {name!r}") if len(request.configs) > 1 else contextlib.nullcontext()
            ):
                self._configs[name] = resolved = resolve(self._model, self._tokenizer, options)
                samples = resolved.row["num_return_sequences"]
                trial = min(samples, resolved.call["num_beams"] + 1)
                with contextlib.suppress(LogitsError):  # that depends on the prompt
                    self._complete(["a"], [resolved], trial, max_new_tokens=1, seed=0)

    def describe(self) -> tuple[Record, Record]:
        """Return the settings of the run's record, and its environment."""
        request = self._request
        revision = request.loading.get("revision")
        run = {
            "model": _provenance.describe_model(self._model, self._name, revision),
            "vocabulary": _provenance.describe_vocabulary(self._tokenizer),
            "chat": self._chat,
            "system": request.system,
            "chat_template": self._template,
            "chat_template_kwargs": request.chat_template_kwargs,
            "logprobs": request.logprobs,
            "top_logprobs": request.top_logprobs,
            "configs": {name: resolved.to_dict() for name, resolved in self._configs.items()},
        }
        return run, _provenance.describe_environment(self._model)

    def plan(self, tasks: list[Task]) -> list[Batch]:
        """Batch prompts of like length. The longest come first, so that lack of memory shows."""
        groups: dict[tuple[int, str], list[Job]] = collections.defaultdict(list)
        failed = []
        for job in (job for task in tasks for job in self._jobs(task)):
            if job.error is not None:
                failed.append(job)
                continue
            call, samples = job.resolved.call, len(job.samples)
            shared = json.dumps([call, job.resolved.config.eos_token_id, samples])
            groups[max(samples, call["num_beams"]), shared].append(job)
        batches = [failed] if failed else []
        for (rows, _), jobs in groups.items():
            jobs.sort(key=lambda job: (-len(job.ids), str(job.task.prompt.id)))
            size = max(1, self._request.batch_size // rows)
            batches += [jobs[start : start + size] for start in range(0, len(jobs), size)]
        return batches

    def _jobs(self, task: Task) -> Iterator[Job]:
        resolved = self._configs[task.config]
        count = (resolved.row | task.prompt.options)["num_return_sequences"]
        job = Job(task, range(count), resolved)
        try:
            job = self._prepared(job)
        except Exception as error:  # a chat template can raise anything
            job = dataclasses.replace(job, error=str(error) or type(error).__name__)
        size = count if job.resolved.call["num_beams"] > 1 else self._request.batch_size
        for start in range(0, count, size):
            if not task.done.issuperset(samples := job.samples[start : start + size]):
                yield dataclasses.replace(job, samples=samples)

    def _prepared(self, job: Job) -> Job:
        request, prompt, resolved = self._request, job.task.prompt, job.resolved
        if prompt.options:
            options = request.configs[job.task.config] | prompt.options
            resolved = resolve(self._model, self._tokenizer, options)
        content = prompt.content
        if isinstance(content, str) and self._chat:
            content = [{"role": "user", "content": content}]
        if request.system and not isinstance(content, str) and content[0]["role"] != "system":
            content = [{"role": "system", "content": request.system}, *content]
        options = request.chat_template_kwargs
        ids = encode_prompt(self._tokenizer, content, chat=False, template_options=options).ids
        context = self._stepped.context_length
        if context is not None and len(ids) > context:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {context}."
            )
        if resolved.row["max_new_tokens"] is None:
            [history] = self._stepped.decoder_prompts([ids]) or [ids]
            limit = {"max_new_tokens": self._defaults.max_new_tokens(len(history))}
            resolved = resolved._replace(row=resolved.row | limit)
        return Job(job.task, job.samples, resolved, content, ids)

    def generate(self, batch: Batch, seed: int) -> list[Record]:
        """Return the records of a batch. A prompt that cannot be decoded fails alone."""
        first = batch[0]
        if first.error is not None:
            return [record for job in batch for record in self._records(job, [], job.error)]
        try:
            results = self._complete(
                [job.content for job in batch],
                [job.resolved for job in batch],
                len(first.samples),
                max_new_tokens=[job.resolved.row["max_new_tokens"] for job in batch],
                seed=[job.resolved.row.get("seed", seed) for job in batch],
                stream=[self._stream(job, job.samples[0]) for job in batch],
                chat_template_kwargs=self._request.chat_template_kwargs,
            )
        except ValueError as error:
            if len(batch) == 1:
                return list(self._records(first, [], str(error)))
            return [record for job in batch for record in self.generate([job], seed)]
        too_few = "beam search found no more sequences that meet the settings."
        return [
            record
            for job, generations in zip(batch, results, strict=True)
            for record in self._records(job, generations, too_few)
        ]

    def _complete(
        self, prompts: list[Any], rows: list[Resolved], samples: int, **options: Any
    ) -> list[list[Generation]]:
        return hf.complete(
            self._model,
            self._tokenizer,
            prompts,
            [row.config for row in rows],
            num_return_sequences=samples,
            eos_token_id=rows[0].config.eos_token_id,
            logprobs=self._request.logprobs,
            top_logprobs=self._request.top_logprobs,
            **rows[0].call,
            **options,
        )

    def _stream(self, job: Job, sample: int) -> int:
        prompt = job.task.prompt
        if prompt.copy is None:
            stream = hash_items(list(str(prompt.id).encode()))
        else:
            [start] = self._stepped.decoder_prompts([job.ids]) or [[]]
            stream = hash_items(job.ids + start) + prompt.copy
        is_rank = job.resolved.call["num_beams"] > 1  # one search gives all its results
        return (stream + (0 if is_rank else sample << 32)) % 2**64

    def _records(self, job: Job, results: list[Generation], error: str | None) -> Iterator[Record]:
        """Yield a record of each sample. Those with no result get the error."""
        prompt, shared = job.task.prompt, self._configs[job.task.config]
        own = {}
        if job.resolved != shared:
            usual = shared.to_dict()
            own = {k: v for k, v in job.resolved.to_dict().items() if v != usual.get(k)}
        for rank, sample in enumerate(job.samples):
            result = results[rank] if rank < len(results) else None
            record: Record = {
                "id": prompt.id,
                "config": job.task.config,
                "sample": sample,
                "text": result and result.text,
                "finish_reason": result.finish_reason if result else "error",
                "error": None if result else error,
                "logprob": result and result.logprob,
                "tokens": result.tokens if result else [],
                "logprobs": result.logprobs if result else [],
            }
            if job.resolved.call["num_beams"] > 1:
                record["score"] = result and result.score
            if self._request.top_logprobs:
                record["top_logprobs"] = result.top_logprobs if result else []
            yield record | {
                "index": prompt.index,
                "prompt": prompt.content,
                "prompt_tokens": job.ids,
                "metadata": prompt.metadata,
                "settings": own,
                # As text, because many JSON readers round a number of 64 bits.
                "stream": f"{self._stream(job, sample):#018x}" if job.ids else None,
                "digest": prompt.digest,
            }

    def run(self, windows: Iterator[list[Task]], seed: int) -> Iterator[list[Record]]:
        """Yield the records of all tasks, a batch at a time."""
        for tasks in windows:
            for batch in self.plan(tasks):
                yield self.generate(batch, seed)
