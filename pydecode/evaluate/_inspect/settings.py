"""Inspect's ``GenerateConfig``, as the keywords of a call."""

from collections.abc import Callable, Mapping
from typing import Any

from inspect_ai.model import GenerateConfig

from pydecode._inputs.call_options import OPTIONS, laid_over, options_taken_by
from pydecode._inputs.option_kinds import TakenBy
from pydecode._inputs.scalars import integer, show, suggest
from pydecode._rows.settings import FIELDS

Warn = Callable[[str], None]

# By its name in Inspect, each field that is a keyword as it stands.
_KEYWORDS = {
    "max_tokens": "max_new_tokens",
    "stop_seqs": "stop",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "logit_bias": "logit_bias",
    "seed": "seed",
    "top_logprobs": "top_logprobs",
}
# The other fields that act here.
_HONOURED = {
    *("num_choices", "best_of", "logprobs", "prompt_logprobs", "parallel_tool_calls"),
    *("response_schema", "reasoning_effort", "reasoning_tokens", "extra_body"),
}
# Inspect sees to these itself, whatever the provider.
_INSPECTS_OWN = {
    *("max_retries", "max_transient_retries", "timeout", "attempt_timeout", "max_connections"),
    *("adaptive_connections", "system_message", "max_tool_output", "reasoning_history", "cache"),
    "fail_on_refusal",
}
# For the fields that cannot act, the values that ask for what happens anyway.
_MET_ANYWAY: Mapping[str, tuple[object, ...]] = {
    "cache_prompt": (True, "auto"),
    "internal_tools": (False,),
    "batch": (False,),
    "reasoning_mode": ("standard",),
    "reasoning_summary": ("none",),
}
# The options that the provider sets, each with what a user gives in its place.
_SET_BY_THE_PROVIDER = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "stop": "stop_seqs",
    "seed": "seed",
    "num_return_sequences": "num_choices",
    "logprobs": "logprobs",
    "top_logprobs": "top_logprobs",
    "kept_tokens": "top_logprobs",
    "system": "system_message",
}
# What `extra_body` and the model args may hold.
OWN_SETTINGS = frozenset({*FIELDS, *options_taken_by(TakenBy.RUN)}) - {
    *_SET_BY_THE_PROVIDER,
    *("chat", "skip_special_tokens"),
}


def checked_settings(
    settings: Mapping[str, Any], place: str, other_names: frozenset[str] = frozenset()
) -> dict[str, Any]:
    """Refuse a name that is none of `OWN_SETTINGS`. It may be a misspelling of `other_names`."""
    for name in settings:
        if name in _SET_BY_THE_PROVIDER:
            fix = f" Use {_SET_BY_THE_PROVIDER[name]} of Inspect's GenerateConfig."
        elif name not in OWN_SETTINGS:
            fix = suggest(name, OWN_SETTINGS | other_names) or " Leave it out."
        else:
            continue
        raise ValueError(f"the pydecode provider takes no {show(name)} in {place}.{fix}")
    checked = {name: value for name, value in settings.items() if value is not None}
    if "chat_template_kwargs" in checked:
        options = OPTIONS["chat_template_kwargs"].check(checked["chat_template_kwargs"])
        if "tools" in options:
            raise ValueError("chat_template_kwargs cannot set 'tools': give them to Inspect.")
        checked["chat_template_kwargs"] = options
    return checked


def call_keywords(
    config: GenerateConfig, of_model_args: Mapping[str, Any], warn: Warn
) -> dict[str, Any]:
    """Return a call's keywords: `extra_body` over the config's fields, over the model args."""
    _report_idle_fields(config, warn)
    keywords = {
        keyword: getattr(config, field)
        for field, keyword in _KEYWORDS.items()
        if getattr(config, field) is not None
    }
    keywords["num_return_sequences"] = _num_samples(config)
    if reports_logprobs(config) or keywords["num_return_sequences"] > num_choices(config):
        keywords["logprobs"] = "raw"
    if config.response_schema is not None:
        schema = config.response_schema.json_schema
        keywords["json_schema"] = schema.model_dump(mode="json", exclude_none=True)
    extra = checked_settings(config.extra_body or {}, "extra_body")
    return laid_over(laid_over(of_model_args, keywords), extra)


def num_choices(config: GenerateConfig) -> int:
    """Return how many generations an output holds."""
    if config.num_choices is None:
        return 1
    return integer("num_choices", config.num_choices, 1, 2**31)


def reports_logprobs(config: GenerateConfig) -> bool:
    """Say whether an output holds the logprobs of its tokens."""
    return bool(config.logprobs or config.top_logprobs)


def effort_options(effort: str, takes_option: Callable[[str], bool], warn: Warn) -> dict[str, Any]:
    """Return the options of the chat template that come nearest to a ``reasoning_effort``."""
    has_switch = takes_option("enable_thinking")
    if has_switch and effort == "none":
        return {"enable_thinking": False}
    switch = {"enable_thinking": True} if has_switch else {}
    if takes_option("reasoning_effort"):
        return {**switch, "reasoning_effort": effort}
    if has_switch:
        warn("reasoning_effort only turns this model's thinking on. reasoning_tokens limits it.")
    else:
        warn("reasoning_effort has no effect, as this model's chat template does not read it.")
    return switch


def _num_samples(config: GenerateConfig) -> int:
    if config.best_of is None:
        return num_choices(config)
    return integer("best_of", config.best_of, num_choices(config), 2**31)


def _report_idle_fields(config: GenerateConfig, warn: Warn) -> None:
    """Warn of each field that cannot act, as tasks are written for many providers.

    That covers any field that a later release of Inspect adds.
    """
    if config.modalities:
        raise ValueError("the pydecode provider writes only text. Leave out modalities.")
    for field, value in config:
        is_seen_to = field in _KEYWORDS or field in _HONOURED or field in _INSPECTS_OWN
        if not is_seen_to and value not in (None, [], {}, *_MET_ANYWAY.get(field, ())):
            warn(f"{field} has no effect with the pydecode provider.")
    if (config.prompt_logprobs or 0) > 1:
        warn("prompt_logprobs gives the prompt's own tokens, and no others beside them.")
