"""The part of a config or a request that belongs to the call, and not to a sampler."""

from collections.abc import Mapping
from typing import Any

from pydecode._inputs.call_options import one_grammar, switched_on
from pydecode._inputs.fields import read_word, unquote
from pydecode._inputs.scalars import choice
from pydecode.dialects._dialect import Options
from pydecode.dialects._keys import ACTING, LACKING_IN_CALL
from pydecode.dialects._readers import declared
from pydecode.dialects._translate import DIALECTS, entries, is_from_a_model

_TEMPLATE = "chat_template_kwargs"
_LLAMA_CPP_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_new_tokens")
# transformers 4 writes this into every model's file, so it says nothing about one.
PLACEHOLDER_MAX_LENGTH = 20


class _OptionCollector:
    """Gathers what a mapping's keys give, and refuses two keys that give one name two values."""

    def __init__(self) -> None:
        self.values: Options = {}
        self._key_of: dict[str, str] = {}

    def add(self, key: str, values: Options) -> None:
        for name, value in values.items():
            if self.values.setdefault(name, value) != value:
                raise ValueError(
                    f"{self._key_of[name]} and {key} both set {name}, and differ. Keep one."
                )
            self._key_of[name] = key


def read_call(mapping: Mapping[str, Any], dialect: str = "pydecode") -> Options:
    """Return each option that a mapping gives, also at its default. Refuse one that is lacking."""
    choice("dialect", dialect, DIALECTS)
    pairs = list(entries(mapping))  # a key may come twice: at the top, and in extra_body
    request = dict(pairs)
    call, template = _OptionCollector(), _OptionCollector()
    for key, value in pairs:
        _refuse_lacking(key, value, request)
        if key in ACTING and not _means_unset(key, value, dialect):
            options = ACTING[key](key, value)
            template.add(key, options.pop(_TEMPLATE, {}))
            call.add(key, options)
    options = call.values
    one_grammar(options)  # refuses two

    if _forbids_tools(request):
        template.values.pop("tools", None)
    if template.values:
        options[_TEMPLATE] = template.values
    if "max_new_tokens" in options:  # which wins in transformers too
        options.pop("max_length", None)
    if options.get("max_length") == PLACEHOLDER_MAX_LENGTH and is_from_a_model(request):
        del options["max_length"]
    if dialect == "vllm" and options.get("stop") and "min_tokens" in request:
        # There, min_tokens holds back the stop strings too.
        options = (
            declared("stop_after", "min_tokens")("min_tokens", request["min_tokens"]) | options
        )
    return options


def _means_unset(key: str, value: object, dialect: str) -> bool:
    """Say whether a value is a dialect's way to ask for a random seed, or for no length limit."""
    if key == "seed":
        return unquote(value) in DIALECTS[dialect].no_seed
    return dialect == "llama.cpp" and key in _LLAMA_CPP_LIMITS and unquote(value) == -1


def _forbids_tools(request: Mapping[str, object]) -> bool:
    return "none" in (request.get("tool_choice"), request.get("function_call"))


def _refuse_lacking(key: str, value: object, request: Mapping[str, object]) -> None:
    """Refuse a key that asks for what no call can do."""
    if key == "text" and isinstance(value, Mapping):  # of the Responses API
        for name, field in entries(value):
            if name not in ("format", "verbosity"):
                raise ValueError(f"there is no setting text.{name}. Remove it.")
            _refuse_lacking(name, field, request)
    if key in LACKING_IN_CALL and not _is_idle_here(key, value, request):
        LACKING_IN_CALL[key].refuse_if_on(key, value)


def _is_idle_here(key: str, value: object, request: Mapping[str, object]) -> bool:
    """Say whether the rest of a request keeps a lacking key from changing anything."""
    if key == "parallel_tool_calls":
        has_tools = request.get("tools") or request.get("functions")
        return _forbids_tools(request) or not has_tools
    if key == "add_special_tokens":  # pydecode adds them to a text, and not to a chat
        is_chat = not request.keys().isdisjoint(("messages", "input", "add_generation_prompt"))
        return bool(read_word(value) == (not is_chat))
    return False


def left_blank(options: Options) -> list[str]:
    """Name the texts that a client has sent empty, as it does with those that are not set."""
    names = ["regex"]
    if options.get("guidance_scale", 1) == 1:  # with guidance, an empty text is a negative prompt
        names.append("negative_prompt")
    return [name for name in names if options.get(name) == ""]


def options_of_config(mapping: Mapping[str, Any], dialect: str) -> Options:
    """Return the options that a mapping adds to the SamplingConfig that is made of it."""
    options = switched_on(read_call(mapping, dialect))
    # The config's temperature says whether to sample, but a beam search has to be told.
    do_sample = options.pop("do_sample", False)
    if do_sample and "num_beams" in options:
        options["do_sample"] = True
    for name in left_blank(options):
        del options[name]
    wants_logprobs = read_word(dict(entries(mapping)).get("logprobs", False)) is not False
    if wants_logprobs or "top_logprobs" in options:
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
