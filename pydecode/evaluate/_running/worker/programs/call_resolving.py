"""From a program's calls to work for the model. Their settings go over the row's and config's."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydecode._engine.request import Request
from pydecode._engine.total_length import within_max_length
from pydecode._inputs.call_options import CHAT, GRAMMARS, OPTIONS, laid_over
from pydecode._inputs.scalars import suggest
from pydecode._rows import streams
from pydecode._rows.settings import FIELDS, STAGE_FIELDS, stage_keyword
from pydecode._rows.user_stages import name_of
from pydecode.evaluate._prompts.json_values import as_json
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._running.spec import check_program_samples, checked_keywords
from pydecode.evaluate._running.stored_config import stored_config
from pydecode.evaluate._running.tasks import Task
from pydecode.evaluate._running.worker.configs import make_requests, trial_prompt
from pydecode.evaluate._running.worker.encoding import UnreadablePrompt
from pydecode.evaluate._running.worker.resolving import (
    TaskResolver,
    differing_settings,
    options_over,
)
from pydecode.hf._text.messages import check_messages
from pydecode.hf._text.prompts import EncodedPrompt, PromptEncoder, as_batch
from pydecode.hf._text.scoring_calls import ScoringCall

_SAMPLES = "num_return_sequences"
_TEMPLATE_KWARGS = "chat_template_kwargs"
_DECODER_STARTS = ("decoder_start_token_id", "forced_bos_token_id")
_OF_SCORE = (*CHAT, *_DECODER_STARTS, "temperature")
_CALLBACKS = ("mask_fn", "on_token")  # which a call may have, and no config
# These have no other value at which they are off. For other options, None leaves the config's.
_SWITCHED_OFF_BY_NONE = ("stop_fn", *GRAMMARS)


class ResolvedCall(NamedTuple):
    """A call of `complete`, with all its keywords and those stored settings that are its own."""

    request: Request
    options: Mapping[str, Any]
    settings: StoredConfig
    repeats: int  # how often its sample had drawn from that prompt
    has_own_callbacks: bool  # or stages


class CallResolver:
    """Resolves the calls of one sample's program. It is for one thread at a time."""

    def __init__(self, task: Task, sample: int, resolver: TaskResolver) -> None:
        self._row = task.prompt
        self._sample = sample
        self._resolver = resolver
        self._config = resolver.configs[task.config]
        self._options = options_over(self._config.options, self._row.options, self._config)
        if self._row.system is not None:
            self._options["system"] = self._row.system
            self._options["chat"] = True  # as it makes any row's prompt a conversation
        # By the seed and the prompt's stream.
        self._draws: collections.Counter[tuple[int, int]] = collections.Counter()

    def settings_of_row(self) -> StoredConfig:
        """Return the stored settings in which the row differs from its config, or refuse them."""
        if not self._row.options:
            return {}
        options = options_over(self._config.options, self._row.options, self._config)
        text_model = self._resolver.text_model
        [request] = make_requests(text_model, [trial_prompt(text_model)], options)
        stored = stored_config(request, options, text_model, self._resolver.spec)
        check_program_samples(stored)
        if "max_new_tokens" not in self._row.options:  # any other limit is each call's own
            stored["max_new_tokens"] = self._config.stored["max_new_tokens"]
        return differing_settings(stored, self._config.stored)

    def completion(self, prompt: object, keywords: Mapping[str, object]) -> ResolvedCall:
        """Resolve a call of `complete`, and give it its noise."""
        settings = _checked_settings(keywords)
        inherited = _inherited(self._options, settings)
        for name in keywords.keys() & _SWITCHED_OFF_BY_NONE:
            inherited.pop(name, None)
        options = options_over(inherited, settings, self._config)
        options[_SAMPLES] = 1
        text_model = self._resolver.text_model
        [request] = make_requests(text_model, [self._encoded(prompt, options, settings)], options)
        request = within_max_length(request, options)

        stored = stored_config(request, options, text_model, self._resolver.spec)
        stored[_SAMPLES] = self._config.stored[_SAMPLES]
        stored |= {name: settings[name] for name in _CALLBACKS if name in settings}
        own_settings = _as_stored(differing_settings(stored, self._config.stored))
        repeats = self._count_draw(request)
        stream = streams.of_call(self._row.noise_name, request.prompt.identity, repeats)
        if request.beams:  # a search adds nothing for its sample
            stream = streams.of_sample(stream, self._sample)
        request = dataclasses.replace(
            request, index=self._row.index, stream=stream, samples=[self._sample]
        )
        return ResolvedCall(request, options, own_settings, repeats, _has_callbacks(settings))

    def _encoded(
        self, prompt: object, options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> EncodedPrompt:
        content: Any = prompt
        template_kwargs = self._template_kwargs_of_row(settings)
        row = dataclasses.replace(
            self._row, content=content, options={}, template_kwargs=template_kwargs
        )
        encoded = self._resolver.encoders.encode(row, options)
        if isinstance(encoded, UnreadablePrompt):
            raise ValueError(encoded.reason)
        return encoded

    def _template_kwargs_of_row(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row's options for the chat template, less those that a call overrides."""
        if settings.get("chat") is False:
            return {}
        of_call = settings.get(_TEMPLATE_KWARGS, {})
        return {
            key: value for key, value in self._row.template_kwargs.items() if key not in of_call
        }

    def _count_draw(self, request: Request) -> int:
        """Return how often the sample has drawn from a request's prompt under its seed."""
        if not request.draws:
            return 0
        key = request.seed, streams.of_call("", request.prompt.identity, 0)
        self._draws[key] += 1
        return self._draws[key] - 1

    def scoring(
        self, prompts: Any, continuations: object, keywords: Mapping[str, Any]
    ) -> tuple[ScoringCall, StoredConfig]:
        """Resolve a call of `score`, which reads a prompt as `complete` does, and its settings."""
        for name in keywords.keys() - _OF_SCORE:
            raise TypeError(
                f"lm.score takes {', '.join(_OF_SCORE)}, and no {name!r}.{suggest(name, _OF_SCORE)}"
            )
        text_model = self._resolver.text_model
        if text_model.lead is None or text_model.lead is not text_model.model:
            raise TypeError(
                "lm.score needs one transformers model, and no contrast or model of your own. Read "
                "the logprobs that lm.complete gives."
            )
        given = {name: value for name, value in keywords.items() if value is not None}
        settings = _checked_settings({name: given[name] for name in CHAT if name in given})
        options = laid_over(_inherited(self._options, settings), settings)
        batch, for_chat = self._as_complete_reads(as_batch(prompts), options, settings)
        architecture = text_model.lead._architecture
        others = {name: value for name, value in given.items() if name not in CHAT}
        if architecture.is_encoder_decoder:
            others = {name: options[name] for name in _DECODER_STARTS if name in options} | others
        call = ScoringCall(
            architecture.model,
            text_model.tokenizer,
            batch,
            continuations,
            batch_size=self._resolver.spec.batch_size,
            **for_chat,
            **others,
        )
        return call, _as_stored(as_json(given))

    def _as_complete_reads(
        self, prompts: list[object], options: Mapping[str, Any], settings: Mapping[str, Any]
    ) -> tuple[list[object], dict[str, Any]]:
        """Return prompts and keywords with which `score` reads what `complete` would."""
        if not any(map(_is_text_or_chat, prompts)):
            if settings and settings != {"chat": False}:
                raise ValueError(f"{next(iter(settings))} has no effect on token ids. Drop it.")
            return prompts, {}
        encoder = self._resolver.encoders.encoder_for(options, is_raw=self._row.is_raw)
        of_row = self._template_kwargs_of_row(settings)
        template_kwargs = {**(encoder.options or {}), **of_row}
        if encoder.is_chat(prompts[0]) and "strftime_now" in encoder.template.code:
            # The encoder writes the date on which the run began into the template.
            as_applied = encoder.conversation(prompts[0], "a prompt", of_row).options
            template_kwargs["chat_template"] = as_applied.get("chat_template")
        for_chat = {"chat": encoder.chat, _TEMPLATE_KWARGS: template_kwargs or None}
        return [_with_system(prompt, encoder) for prompt in prompts], for_chat


def _has_callbacks(settings: Mapping[str, Any]) -> bool:
    """Say whether a call's own settings hold a function: a callback, or a stage."""
    stages = settings.get("order") or getattr(settings.get("config"), "order", None) or ()
    return any(map(callable, [*settings.values(), *stages]))


def _is_text_or_chat(prompt: object) -> bool:
    if isinstance(prompt, list | tuple):
        return any(isinstance(item, Mapping) for item in prompt)
    return isinstance(prompt, str)


def _with_system(prompt: object, encoder: PromptEncoder) -> object:
    """Return a prompt with the system message that an encoder gives it, if any."""
    if encoder.system is None or not _is_text_or_chat(prompt):
        return prompt
    is_text = isinstance(prompt, str)
    messages = check_messages([{"role": "user", "content": prompt}] if is_text else prompt)
    if messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": encoder.system}, *messages]


def _checked_settings(keywords: Mapping[str, object]) -> dict[str, Any]:
    if "program" in keywords:
        raise TypeError("program is no setting of a call. To run another, call it with this lm.")
    if "tools" in keywords:
        raise TypeError(
            "tools are for the chat template. Pass chat_template_kwargs={'tools': ...}."
        )
    settings = checked_keywords(
        {name: value for name, value in keywords.items() if name not in _CALLBACKS}
    )
    for name in _CALLBACKS:
        if keywords.get(name) is not None:
            settings[name] = OPTIONS[name].check(keywords[name])
    if settings.get(_SAMPLES, 1) != 1 or OPTIONS["replacement"].is_on(settings.get("replacement")):
        raise ValueError(
            f"lm.complete gives one generation, so it takes neither {_SAMPLES} nor "
            "replacement=False. Call it again for a new draw, or gather several lm.acomplete."
        )
    if _TEMPLATE_KWARGS in settings:  # a copy, since an encoder keeps them for other programs
        settings[_TEMPLATE_KWARGS] = as_json(settings[_TEMPLATE_KWARGS])
    return settings


def _inherited(options: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a row and its config, less those that a call's settings rule out."""
    ruled_out: set[str] = set()
    if "config" in settings:
        ruled_out.update(FIELDS)
    if settings.get("chat") is False:
        ruled_out.update(CHAT)
    elif options.get("chat") is False and settings.keys() & CHAT:
        ruled_out.add("chat")

    do_sample = settings.get("do_sample", options.get("do_sample"))
    if settings.get("do_sample") is False or (settings.get("num_beams", 1) > 1 and not do_sample):
        ruled_out.update(STAGE_FIELDS)
    fields = {name: value for name, value in settings.items() if name in FIELDS}
    if do_sample is False and ("config" in settings or stage_keyword(fields) is not None):
        ruled_out.add("do_sample")
    return {name: value for name, value in options.items() if name not in ruled_out}


def _as_stored(settings: object) -> StoredConfig:
    """Return settings as JSON. A function has only its name, as the program's hash covers it."""
    text = json.dumps(settings, ensure_ascii=False, default=name_of)
    stored: StoredConfig = json.loads(text.encode())  # which refuses half of a surrogate pair
    return stored
