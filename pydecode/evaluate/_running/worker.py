"""One loaded model: it turns tasks into requests, and their outcomes into records."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydecode import _core
from pydecode._engine.constraints.reply_grammar import ReplyGrammar
from pydecode._engine.isolation import decode_isolated
from pydecode._engine.request import Request
from pydecode._engine.scheduler import Scheduler
from pydecode._engine.total_length import within
from pydecode._inputs.call_options import CHAT, OFF, READERS, TEXT_READERS, laid_over
from pydecode._inputs.fields import as_ids
from pydecode._inputs.json_files import blame
from pydecode._models import check_prompt, open_drafter, open_runner
from pydecode._rows import streams
from pydecode._rows.beam_options import BEAM_ONLY
from pydecode._rows.settings import without_stages
from pydecode.errors import LogitsError
from pydecode.evaluate._prompts.items import Item, first_turn
from pydecode.evaluate._records import provenance as _provenance
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._running import plan as _plan
from pydecode.evaluate._running.ledger import Task, hash_of
from pydecode.evaluate._running.spec import RunSpec, check_chat
from pydecode.hf._model import loading
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.prompts import EncodedPrompt, PromptEncoder
from pydecode.results import Generation

# Prompts that differ only in these are resolved in one call.
_BY_PROMPT = {"seed", "max_new_tokens"}
_SAMPLES = "num_return_sequences"
# A longer prompt that the model cannot read leaves only its start in the record.
_CHARACTERS_KEPT = 2**16
_ENCODERS_KEPT = 64  # each row may have options of its own for the chat template
_TOO_FEW = "beam search found no more sequences that meet the settings."
_NO_MORE = "the settings allow no more distinct sequences."


class Worker:
    """Loads the model, and refuses a config that no prompt could run with."""

    def __init__(self, spec: RunSpec, seed: int) -> None:
        self._spec, self._seed = spec, seed
        model, tokenizer = spec.model, spec.tokenizer
        if isinstance(model, str):
            model, own = loading.load(model, **spec.loading)
            tokenizer = own if tokenizer is None else tokenizer
        draft = loading.load_draft(spec.draft, tokenizer, spec.loading)
        self._text = TextModel(model, tokenizer, spec.runner, spec.cache_mib, draft, seed=seed)
        if spec.default_top_k is not None:
            self._text.give_default("top_k", spec.default_top_k)
        self._runner = open_runner(self._text.model, for_drafts=draft is not None)
        self._encoder = self._new_encoder(spec.own_options(), is_raw=False)
        self._encoders: dict[tuple[str, bool], PromptEncoder] = {}
        self._options = {
            name: laid_over(options, spec.own_options()) for name, options in spec.configs.items()
        }
        self._configs: dict[str, Record] = {}
        self._plans: dict[str, _plan.Plan] = {}
        for name, options in self._options.items():
            with blame(f"config {name!r}") if len(spec.configs) > 1 else contextlib.nullcontext():
                self._configs[name], self._plans[name] = self._tried(options)

    def _new_encoder(self, options: Mapping[str, Any], *, is_raw: bool) -> PromptEncoder:
        """Return what reads prompts under these options. A raw one takes no template unasked."""
        check_chat(options)
        chat, system = options.get("chat"), options.get("system")
        template = options.get("chat_template_kwargs") or None
        if is_raw and not (chat or system or template):
            chat = False
        encoder = PromptEncoder.as_trained(
            self._text.tokenizer, chat, template, system, self._text.context
        )
        encoder.clock = self._spec.clock
        encoder.system = system or None  # as runs of format 1 have it
        return encoder

    def _encoder_for(self, options: Mapping[str, Any], *, is_raw: bool) -> PromptEncoder:
        key = _chat_key(options), is_raw
        if key not in self._encoders:
            if len(self._encoders) == _ENCODERS_KEPT:
                self._encoders.clear()
            self._encoders[key] = self._new_encoder(options, is_raw=is_raw)
        return self._encoders[key]

    def _tried(self, options: Mapping[str, Any]) -> tuple[Record, _plan.Plan]:
        """Take one step with a config, and return it as it is stored and as it is announced."""
        self._encoder_for(options, is_raw=False)  # which refuses what the tokenizer cannot do
        [trial] = self._requests([self._text.encoder(False, None).encode("a")], options)
        order = trial.config.order and [s for s in trial.config.order if not callable(s)]
        step = dataclasses.replace(trial, samples=[0], config=trial.config.replace(order=order))
        steps = contextlib.closing(Scheduler(self._runner).run([step]))
        # A LogitsError depends on the prompt, as a function in `order` may.
        with steps as progress, contextlib.suppress(LogitsError):
            next(progress).raise_any_error()
        stored, own_limit = self._stored(trial, options), self._text.defaults.max_new_tokens
        counts_prompt = "max_length" in options or own_limit(0) != own_limit(1)
        if "max_new_tokens" not in options and counts_prompt:
            stored["max_new_tokens"] = None
        of_model = self._text.defaults.stored or {}
        swept, runner = self._spec.swept, self._text.model
        return stored, _plan.of_config(trial, stored, options, swept, of_model, runner)

    def _requests(self, prompts: list[EncodedPrompt], options: Mapping[str, Any]) -> list[Request]:
        """Resolve some prompts. With `max_length`, their limits are still to be cut to size."""
        keywords = {name: value for name, value in options.items() if name not in CHAT}
        keywords.setdefault("logprobs", "raw")
        if "max_length" in keywords:
            keywords["max_new_tokens"] = keywords.pop("max_length")
        return self._text.requests(prompts, **keywords)

    def _stored(self, request: Request, options: Mapping[str, Any]) -> Record:
        """Return every setting of a request, in the form of format 1."""
        config, prompt = request.config, request.prompt
        beams = request.beams if request.beams and request.beams.replacement else None
        stored: Record = {
            "num_return_sequences": len(request.samples),
            "max_new_tokens": request.max_new_tokens,
            **({"seed": request.seed} if "seed" in options else {}),
            "stop": self._text.stops(options.get("stop")),
            "num_beams": beams.num_beams if beams else 1,
            **{name: options[name] for name in BEAM_ONLY if name in options},
        }
        of_model = self._text.defaults.own(options.get("config"))
        heals = options.get("token_healing", of_model.get("token_healing"))
        # These are left out while they are off, as in the runs that were made without them.
        later = {
            "token_healing": heals or None,
            "stop_after": options.get("stop_after") or None,
            "skip_special_tokens": None if options.get("skip_special_tokens", True) else False,
            "decoder_start_token_id": int(prompt.history[0]) if prompt.is_start_given else None,
            "encoder_no_repeat_ngram_size": request.encoder_no_repeat_ngram_size or None,
            **{
                name: options[name]
                for name in READERS
                if options.get(name) != OFF.get(name) and name in options
            },
            "guidance_scale": request.guidance and request.guidance.scale,
            "max_length": options.get("max_length"),
            # The run's record has those that all configs share.
            **{
                name: options[name]
                for name in TEXT_READERS
                if name in options and options[name] != getattr(self._spec, name)
            },
        }
        stored |= {name: value for name, value in later.items() if value is not None}
        if beams:
            stored |= {name: getattr(beams, name) for name in (*BEAM_ONLY, "do_sample")}
            stored["force_words_ids"] = beams.words_as_given
            config = config if beams.do_sample else without_stages(config, greedy=True)
        stored |= config.to_dict()
        stored["order"] = stored["order"] and [self._spec.stages.get(s, s) for s in stored["order"]]
        return stored

    def describe(self) -> tuple[Record, Record, dict[str, _plan.Plan]]:
        """Return the settings of the run's record, its environment, and each config's plan."""
        spec, runner, tokenizer = self._spec, self._text.model, self._text.tokenizer
        model = None  # the caller describes one that came loaded
        if isinstance(spec.model, str):
            model = _provenance.describe_runner(runner, spec.model, spec.loading)
        configs = {
            key: {k: v for k, v in stored.items() if (k, v) != ("seed", self._seed)}
            for key, stored in self._configs.items()
        }
        run = {
            "seed": self._seed,
            "stream_version": _core.STREAM_VERSION,
            "model": model,
            "vocabulary": _provenance.describe_vocabulary(tokenizer),
            "tokenizer": _provenance.describe_tokenizer(tokenizer),
            "chat": self._encoder.chat,
            "system": spec.system,
            "chat_template": getattr(tokenizer, "chat_template", None),
            "chat_template_kwargs": spec.chat_template_kwargs,
            "logprobs": spec.logprobs,
            "top_logprobs": spec.top_logprobs,
            **({"kept_tokens": True} if spec.kept_tokens else {}),
            **({} if spec.template is None else {"template": spec.template}),
            "configs": configs,
        }
        return run, _provenance.describe_environment(self._text.lead), self._plans

    def run(self, windows: Iterable[list[Task]]) -> Iterator[list[Record]]:
        """Yield the records of all tasks as they end. A prompt that cannot run fails alone."""
        for tasks in windows:
            waiting = tasks
            held: dict[tuple[str, str, int], list[Record]] = collections.defaultdict(list)
            while waiting:
                now, waiting = waiting, []
                for ended in self._ended(now):
                    yield [
                        r for task, one in ended for r in self._followed(task, one, held, waiting)
                    ]

    def _ended(self, tasks: list[Task]) -> Iterator[list[tuple[Task, Record]]]:
        """Yield the records of one turn of these tasks, a few at a time."""
        failed: list[tuple[Task, Record]] = []
        work = list(self._resolved(tasks, failed))
        yield failed
        requests = [request for _, request, _ in work]
        drafter = open_drafter(self._text.draft)
        for outcomes in decode_isolated(self._runner, requests, self._spec.batch_size, drafter):
            records: list[tuple[Task, Record]] = []
            for outcome in outcomes:
                task, request, own = work[outcome.request.index]
                error = _TOO_FEW if request.beams and request.beams.replacement else _NO_MORE
                if outcome.failure is not None:
                    error = outcome.failure.message
                ended = task._replace(samples=outcome.samples)
                records += self._records(ended, error, request, own, outcome.results())
            if records:
                yield records

    def _followed(self, task: Task, record: Record, held: Any, waiting: list[Task]) -> list[Record]:
        """Return what can be written now. A sample's turns are `held` until its last has ended."""
        item, sample = task.prompt, record["sample"]
        if item.turn is None:
            return [record]
        held[key := (first_turn(item.id, item.turn), task.config, sample)].append(record)
        if item.later and record["error"] is None:
            waiting.append(Task(item.answered(record["reply"] or ""), task.config, [sample]))
            return []
        while item.later:
            item = item.answered("")
            lost = self._records(Task(item, task.config, [sample]), "an earlier turn failed.")
            held[key] += [one for _, one in lost]
        return list(held.pop(key))

    def generate(self, tasks: list[Task]) -> list[Record]:
        """Return the records of some tasks."""
        return [record for records in self.run([tasks]) for record in records]

    def first_changed(self, prompts: list[tuple[Item, bytes]]) -> str | int | None:
        """Return the id of a prompt whose tokens no longer have their hash, if there is one."""
        for item, before in prompts:
            readings = (self._encoded(item, options) for options in self._ways_to_read)
            hashes = (hash_of(now.ids) for now in readings if not isinstance(now, str))
            if before not in hashes:
                return item.id
        return None

    def outdated(self, samples: list[tuple[Item, list[Record]]]) -> list[tuple[str | int, str]]:
        """Return each prompt that 0.1 treated otherwise, and how, given its records of a sample."""
        causes = ((item, self._how_outdated(item, turns)) for item, turns in samples)
        return [(item.id, cause) for item, cause in causes if cause and item.id is not None]

    def _how_outdated(self, item: Item, turns: list[Record]) -> str | None:
        for record in turns:
            task = Task(item, record["config"], [record["sample"]])
            request = next((request for _, request, _ in self._resolved([task], [])), None)
            if request is None or request.prompt.whole.tolist() != record["prompt_tokens"]:
                return "tokens"
            if isinstance(request.constraint, ReplyGrammar):
                return "grammar"
            if item.later and request.prompt.reader is not None:
                tokens = record["tokens"][: -1 if record["finish_reason"] == "eos" else None]
                _, (_, reply) = request.prompt.reader.read(tokens, request.thinking)
                item = item.answered(reply or "")
        return None

    @functools.cached_property
    def _ways_to_read(self) -> list[Record]:
        """The chat options of the configs, also of those that only the earlier records have."""
        earlier = (
            laid_over(self._spec.own_options(), stored)
            for stored in self._spec.earlier_configs.values()
        )
        every = (*self._options.values(), *earlier)
        return list({_chat_key(options): options for options in every}.values())

    def _resolved(
        self, tasks: list[Task], failed: list[tuple[Task, Record]]
    ) -> Iterator[tuple[Task, Request, Record]]:
        """Yield each task, its request, and the settings in which that differs from its config."""
        alike = collections.defaultdict(list)
        for item, its_tasks in itertools.groupby(tasks, lambda task: task.prompt):
            readings: dict[str, EncodedPrompt | str] = {}
            for task in its_tasks:
                if (way := _chat_key(self._options[task.config])) not in readings:
                    readings[way] = self._encoded(item, self._options[task.config])
                if isinstance(encoded := readings[way], str):
                    failed += self._records(task, encoded)
                else:
                    kind = {k: k in _BY_PROMPT or v for k, v in item.options.items()}
                    alike[task.config, repr(kind), item.is_reply].append((task, encoded))
        places = itertools.count()
        for (name, _, is_reply), group in alike.items():
            given = group[0][0].prompt.options
            options = laid_over(self._options[name], given)
            if is_reply:
                options[_SAMPLES] = 1
            if stop_ids := options.pop("stop_token_ids", None):
                eos = as_ids(options.get("eos_token_id", self._configs[name]["eos_token_id"]))
                options["eos_token_id"] = list(dict.fromkeys([*eos, *stop_ids]))
            if options.get("stop") == [] and "stop_after" not in given:
                options.pop("stop_after", None)
            for key in given.keys() & _BY_PROMPT:
                options[key] = [task.prompt.options[key] for task, _ in group]
            try:
                requests = self._requests([encoded for _, encoded in group], options)
            except (TypeError, ValueError) as error:
                failed += [one for task, _ in group for one in self._records(task, str(error))]
                continue
            shared, usual = self._stored(requests[0], options), self._configs[name]
            shared = shared | dict.fromkeys(usual.keys() - shared.keys())
            shared = {k: v for k, v in shared.items() if k in _BY_PROMPT or v != usual.get(k)}
            if is_reply:  # its record has the row's own number, as the first turn's has
                shared.pop(_SAMPLES, None)
                if given.get(_SAMPLES, usual[_SAMPLES]) != usual[_SAMPLES]:
                    shared[_SAMPLES] = given[_SAMPLES]
            for (task, _), resolved in zip(group, requests, strict=True):
                request = resolved
                if "max_length" in options:
                    try:
                        request = within(resolved, options["max_length"])
                    except ValueError as error:
                        failed += self._records(task, str(error))
                        continue
                own = shared | {key: getattr(request, key) for key in _BY_PROMPT & shared.keys()}
                own = {k: v for k, v in own.items() if k not in _BY_PROMPT or v != usual.get(k)}
                stream = streams.of_item(task.prompt.id, task.prompt.copy, request.prompt.identity)
                # One beam search gives all its results, and the output drops those that it has.
                samples = request.samples if request.beams and not is_reply else task.samples
                changes: Any = {"index": next(places), "stream": stream, "samples": samples}
                yield task, dataclasses.replace(request, **changes), own

    def _encoded(self, item: Item, of_config: Mapping[str, Any]) -> EncodedPrompt | str:
        """Return a prompt's ids under a config, or why the model cannot read it."""
        try:
            encoder = self._encoder_for(laid_over(of_config, item.options), is_raw=item.is_raw)
            encoded = encoder.encode(item.content, **item.template)
            check_prompt(self._text.model, encoded.ids)
        except Exception as error:  # a chat template can raise anything
            return str(error) or type(error).__name__
        return encoded

    def _records(
        self,
        task: Task,
        error: str,
        request: Request | None = None,
        own: Record | None = None,
        results: Sequence[Generation] = (),
    ) -> Iterator[tuple[Task, Record]]:
        """Yield the task with a record of each sample. Those with no result get the error."""
        item, usual = task.prompt, self._configs[task.config]
        options = laid_over(self._options[task.config], item.options)
        beams = bool(request.beams) if request else (usual | options)["num_beams"] > 1
        content = item.content
        if request is None and len(text := str(content)) > _CHARACTERS_KEPT:
            content = f"{text[: _CHARACTERS_KEPT // 64]}..."
        for sample, result in itertools.zip_longest(task.samples, results):
            record: Record = {
                "id": item.id,
                "config": task.config,
                "sample": sample,
                "text": result and result.text,
                "thinking": result and result.thinking,
                "reply": result and result.reply,
                "finish_reason": result.finish_reason if result else "error",
                "error": None if result else error,
                "logprob": result and result.logprob,
                "tokens": result.tokens if result else [],
                "logprobs": result.logprobs if result else [],
            }
            if beams:
                record["score"] = result and result.score
            if options.get("top_logprobs"):
                record["top_logprobs"] = result.top_logprobs if result else []
            record |= _asked_for(options, request, result)
            stream = request and streams.of_sample(request.stream, 0 if beams else sample)
            record |= {
                "index": item.index,
                **({"turn": item.turn} if item.turn else {}),
                "prompt": content,
                "prompt_tokens": request.prompt.whole.tolist() if request else [],
                "metadata": item.metadata,
                "settings": own or {},
                # As text, because many JSON readers round a number of 64 bits.
                "stream": request and f"{stream:#018x}",
                "digest": item.digest,
            }
            yield task, record


def _asked_for(
    options: Mapping[str, Any], request: Request | None, result: Generation | None
) -> Record:
    """Return the keys of a record that only some options bring."""
    found: Record = {}
    if options.get("logprobs") == "both":
        found["processed_logprobs"] = result.processed_logprobs if result else []
    if options.get("kept_tokens"):
        found["kept_tokens"] = [ids.tolist() for ids in (result and result.kept_tokens) or ()]
    if request and request.guidance:
        found["negative_prompt_tokens"] = request.guidance.negative.tolist()
    if request and request.prompt.healed is not None:
        found["healed"] = True
    return found


def _chat_key(options: Mapping[str, Any]) -> str:
    """Return what is equal for the options under which any prompt has the same ids."""
    return repr([options.get(name) for name in CHAT])
