"""The base ``generate()``: transformers prepares the call, and pydecode's loops run it."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

from transformers import GenerationMixin

from pydecode._settings import refuse_stage_keywords
from pydecode.hf._dropin import beam_loop, sample_loop
from pydecode.hf._dropin.extras import FIELDS, Extras
from pydecode.hf._dropin.job import Job, Request
from pydecode.hf._dropin.twins import twin

_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
# Searches that transformers runs as remote code, and the settings that switch them off.
_REMOTE_MODES = {"group_beam_search", "constrained_beam_search"}
_REMOTE_CODE = tuple(f"transformers-community/{mode.replace('_', '-')}" for mode in _REMOTE_MODES)
_REMOTE_SETTINGS = {"num_beam_groups": 1, "diversity_penalty": 0.0, "force_words_ids": None}


def run(model: Any, extras: Extras, kwargs: dict[str, Any]) -> Any:
    """Do the work of ``GenerationMixin.generate(model, **kwargs)``."""
    if extras.config is not None and kwargs.get("do_sample") is None:
        sources = (kwargs.get("generation_config"), model.generation_config)
        beams = [kwargs.get("num_beams"), *(getattr(s, "num_beams", None) for s in sources)]
        if next(filter(None, beams), 1) == 1:
            kwargs["do_sample"] = True
    if kwargs.get("custom_generate") in _REMOTE_CODE:
        del kwargs["custom_generate"]

    request = Request(model, extras, kwargs.get("tokenizer"))
    if (reason := _reason_to_hand_back(request, kwargs)) is not None:
        hand_back(reason, extras)
        return GenerationMixin.generate(model, **kwargs)
    if request.search:
        kwargs |= _REMOTE_SETTINGS
    return GenerationMixin.generate(twin(model, (_Hooks, type(model)), request), **kwargs)


def hand_back(reason: str, extras: Extras) -> None:
    """Warn that transformers runs this call, or refuse it if that would drop an argument."""
    if extras.asked:
        raise ValueError(
            f"pydecode does not take over {reason}, and transformers does not know "
            f"{', '.join(extras.asked)}. Leave one or the other out."
        )
    warnings.warn(f"pydecode does not take over {reason}: this call runs as before.", stacklevel=1)


def _reason_to_hand_back(request: Request, kwargs: Mapping[str, Any]) -> str | None:
    """Say why transformers must run a call, or else note in the request which search it is."""
    model = request.model
    if kwargs.get("custom_generate") is not None:
        return "custom_generate"
    if kwargs.get("cache_implementation") == "paged":
        return "paged batching"
    for loop in ("_sample", "_beam_search"):
        if getattr(type(model), loop) is not getattr(GenerationMixin, loop):
            return f"the own decoding loop of {type(model).__name__}"
    rest = dict(kwargs)
    assistant, synced = rest.get("assistant_model"), rest.get("synced_gpus")
    if model._extract_generation_mode_kwargs(None, rest, synced, None, None).get("synced_gpus"):
        return "synced_gpus"
    config, _ = model._prepare_generation_config(rest.pop("generation_config", None), **rest)
    mode: str = config.get_generation_mode(assistant).value
    if config.constraints is not None:
        return "constraints"
    if config.is_assistant:
        return "drafting for assisted generation"
    if mode in _REMOTE_MODES:
        if config.num_beams == 1:
            raise ValueError("force_words_ids needs a beam search. Pass num_beams=4 or so.")
        request.search = {name: getattr(config, name) for name in _REMOTE_SETTINGS}
    elif mode not in _MODES:
        return mode.replace("_", " ")
    return None


class _Hooks:
    """The steps of transformers' preparation at which pydecode looks or steps in."""

    _pydecode: Request

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        request = self._pydecode
        request.unrepeated = _snapshot(kwargs)
        return request.model._expand_inputs_for_generation(*args, **kwargs)

    def heal_tokens(self, *args: Any, **kwargs: Any) -> Any:
        # It calls generate() for each prompt, and those calls are no part of this request.
        return self._pydecode.model.heal_tokens(*args, **kwargs)

    def _get_logits_processor(self, generation_config: Any, **kwargs: Any) -> Any:
        request = self._pydecode
        request.encoder_ids = kwargs.get("encoder_input_ids")
        request.user_processors = list(kwargs.get("logits_processor") or ())
        config = _without_own_settings(generation_config, request.extras)
        request.samples = bool(config.do_sample)
        return request.model._get_logits_processor(generation_config=config, **kwargs)

    def _sample(self, input_ids: Any, **kwargs: Any) -> Any:
        return sample_loop.run(Job(self._pydecode, input_ids, **kwargs))

    def _beam_search(self, input_ids: Any, **kwargs: Any) -> Any:
        return beam_loop.run(Job(self._pydecode, input_ids, **kwargs))


def _without_own_settings(generation_config: Any, extras: Extras) -> Any:
    """Return the generation config from which transformers is to build its processors."""
    config = copy.copy(generation_config)
    if config.min_new_tokens is not None or "min_new_tokens" in extras.names:
        config.min_length = None  # it is overridden, and only says the same again
    for name in extras.names:
        setattr(config, name, None)
    if not config.do_sample:
        refuse_stage_keywords(extras.keywords, "without sampling")
    elif config.temperature == 0:
        config.do_sample = False
    elif config.temperature is not None:
        config.temperature = FIELDS["temperature"].clean(config.temperature)
    return config


def _snapshot(value: Any) -> Any:
    """Copy the dicts and model outputs in a value, since the repeat changes them in place."""
    if type(value) is dict or (isinstance(value, dict) and dataclasses.is_dataclass(value)):
        copied = copy.copy(value)
        for key, item in value.items():
            copied[key] = _snapshot(item)
        return copied
    return value
