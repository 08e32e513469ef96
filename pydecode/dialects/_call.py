"""The part of a config or a request that belongs to the call, and not to a sampler."""

from collections.abc import Mapping
from typing import Any

from pydecode._inputs.call_options import one_grammar, switched_on
from pydecode._inputs.fields import unquote
from pydecode._inputs.scalars import choice
from pydecode.dialects._dialect import Options, read_word
from pydecode.dialects._keys import ACTING, LACKING_IN_CALL
from pydecode.dialects._translate import DIALECTS, entries, is_from_a_model

_TEMPLATE = "chat_template_kwargs"
_LLAMA_CPP_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_new_tokens")
# transformers 4 writes this into every model's file, so it says nothing about one.
PLACEHOLDER_MAX_LENGTH = 20


def read_call(mapping: Mapping[str, Any], dialect: str = "pydecode") -> Options:
    """Return each option that a mapping gives, also at its default. Refuse one that is lacking."""
    no_seed = DIALECTS[choice("dialect", dialect, DIALECTS)].no_seed
    pairs = list(entries(mapping))
    given = dict(pairs)
    options: Options = {}
    template: Options = {}
    source: dict[str, str] = {}

    def put(target: Options, key: str, read: Options) -> None:
        for name, value in read.items():
            if target.setdefault(name, value) != value:
                raise ValueError(f"{source[name]} and {key} both set {name}, and differ. Keep one.")
            source[name] = key

    for key, value in pairs:
        _refuse_lacking(key, value, given)
        is_random = key == "seed" and unquote(value) in no_seed
        is_endless = dialect == "llama.cpp" and key in _LLAMA_CPP_LIMITS and unquote(value) == -1
        if key in ACTING and not (is_random or is_endless):
            read = ACTING[key](key, value)
            put(template, key, read.pop(_TEMPLATE, {}))
            put(options, key, read)
    one_grammar(options)

    if _forbids_tools(given):
        template.pop("tools", None)
    if template:
        options[_TEMPLATE] = template
    is_placeholder = options.get("max_length") == PLACEHOLDER_MAX_LENGTH and is_from_a_model(given)
    if is_placeholder or "max_new_tokens" in options:  # which wins in transformers too
        options.pop("max_length", None)
    if dialect == "vllm" and options.get("stop") and "min_tokens" in given:
        options = ACTING["stop_after"]("min_tokens", given["min_tokens"]) | options
    return options


def _forbids_tools(given: Mapping[str, Any]) -> bool:
    return "none" in (given.get("tool_choice"), given.get("function_call"))


def _refuse_lacking(key: str, value: Any, given: Mapping[str, Any]) -> None:
    if key == "text" and isinstance(value, Mapping):  # of the Responses API
        for name, field in entries(value):
            if name not in ("format", "verbosity"):
                raise ValueError(f"there is no setting text.{name}. Remove it.")
            _refuse_lacking(name, field, given)
    if key not in LACKING_IN_CALL:
        return
    if key == "parallel_tool_calls":
        if _forbids_tools(given) or not (given.get("tools") or given.get("functions")):
            return
    elif key == "add_special_tokens":
        is_chat = not given.keys().isdisjoint(("messages", "input", "add_generation_prompt"))
        if read_word(value) == (not is_chat):
            return
    LACKING_IN_CALL[key].refuse_if_on(key, value)


def left_blank(options: Options) -> list[str]:
    """Name the texts that a client has sent empty, as it does with those that are not set."""
    names = ["regex"] if options.get("guidance_scale", 1) != 1 else ["regex", "negative_prompt"]
    return [name for name in names if options.get(name) == ""]


def options_of_config(mapping: Mapping[str, Any], dialect: str) -> Options:
    """Return the options that a mapping adds to the SamplingConfig that is made of it."""
    options = switched_on(read_call(mapping, dialect))
    # The config's temperature says whether to sample, but a beam search has to be told.
    if options.pop("do_sample", False) and "num_beams" in options:
        options["do_sample"] = True
    for name in left_blank(options):
        del options[name]
    if read_word(dict(entries(mapping)).get("logprobs", False)) is not False:
        options.setdefault("logprobs", "raw")
    if "top_logprobs" in options:
        options.setdefault("logprobs", "raw")
    return options


def call_arguments(mapping: Mapping[str, Any], dialect: str = "pydecode") -> dict[str, Any]:
    """Return all that a request asks for and a config cannot hold, as keywords of a call.

    They are keywords of `pydecode.hf.complete`: the seed, the length limit, stop strings, the
    number of samples, beam search, structured output, logprobs and the chat template's options,
    such as tools. One that the request does not give, or switches off, is left out. A key that
    no call can honour, such as ``echo``, is an error. The model and the prompt are left to you.

    Parameters
    ----------
    mapping, dialect
        As for `SamplingConfig.from_dict`.

    Examples
    --------
    >>> import pydecode
    >>> request = {"temperature": 0.7, "seed": -1, "n_predict": 20, "stop": ["END"]}
    >>> pydecode.dialects.call_arguments(request, dialect="llama.cpp")
    {'max_new_tokens': 20, 'stop': ['END']}
    """
    options = options_of_config(mapping, dialect)
    if "max_length" in options:
        raise ValueError(
            "max_length counts the prompt too, and a call's limit counts only new tokens. Add "
            "max_new_tokens, which overrides it."
        )
    if "system" in options:
        raise ValueError(
            "system and instructions are no options of a call. Remove the key, and start the "
            "conversation with a system message."
        )
    return options
