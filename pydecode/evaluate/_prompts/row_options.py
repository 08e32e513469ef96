"""Which of a row's fields are options of its call, and what they ask for."""

from collections.abc import Mapping
from typing import Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._inputs import json_files
from pydecode._inputs.call_options import KINDS, switched_on
from pydecode._inputs.fields import Tokens
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.config import SamplingConfig
from pydecode.dialects._call import read_call
from pydecode.dialects._dialect import Options, read_word
from pydecode.dialects._keys import ACTING, BASIC, IDLE, LACKING, LACKING_IN_CALL
from pydecode.dialects._translate import entries, translate
from pydecode.errors import unknown_setting
from pydecode.evaluate._prompts.fields import field_name

_FLAT_FIELDS = {name: spec for name, spec in FIELDS.items() if name != "p_less"}
_STOP_IDS = Tokens(name="stop_token_ids", help="tokens that end a row, beside the EOS ids")
# These act beside the prompt. Any other option acts in the row's `settings`.
SETTINGS = {*_FLAT_FIELDS, *BASIC, _STOP_IDS.name}
# Beside the prompt these are data, unless `acts_by_its_form` says otherwise.
_MAY_BE_DATA = {
    *("regex", "choices", "negative_prompt", "replacement", "token_healing", "text", "chat"),
    *("instructions", "tools", "functions", "documents", "reasoning", "reasoning_effort"),
    *("logprobs", "top_logprobs", "n_probs", "kept_tokens", "chat_template"),
}
_SWITCHES = ("add_generation_prompt", "continue_final_message", "enable_thinking")
_IN_SETTINGS = {*FIELDS, *ACTING, _STOP_IDS.name} - {"system", "instructions"}


def acts_by_its_form(name: str, given: Any) -> bool:
    """Say whether a field has the name of a request's key, and the form that requests give it.

    Such a field stays in the record's metadata, and is left out of the row's digest.
    """
    if name in _SWITCHES:
        return True
    if name not in ACTING and name not in LACKING and name not in LACKING_IN_CALL:
        return False
    value = read_word(given) if isinstance(given, str) else given
    if name == "tools":
        return _are_objects(value) or _is_meant_as_tools(value)
    if name == "functions":
        return _are_objects(value) and all(map(_is_function, value))
    if name == "documents":
        return _are_objects(value)
    if name == "logprobs" and isinstance(value, str):
        return value in KINDS
    if name in ("logprobs", "top_logprobs", "n_probs", "prompt_logprobs"):
        return type(value) in (int, float) and value >= 0 and value % 1 == 0
    if name in ("echo", "kept_tokens", "parallel_tool_calls"):
        return isinstance(value, bool)
    if name in ("tool_choice", "function_call"):
        return isinstance(value, str) and value == "none"
    if name == "reasoning":
        return isinstance(value, Mapping) and "effort" in value
    if name == "chat_template":
        return isinstance(given, str) and "{" in given
    return name == "reasoning_effort" and isinstance(value, str)


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _is_function(value: Mapping[str, Any]) -> bool:
    return "name" in value and ("parameters" in value or value.keys() <= {"name", "description"})


def _is_meant_as_tools(value: Any) -> bool:
    """Notice broken JSON, a tool outside a list, and tools as texts. Reading refuses them."""
    if isinstance(value, str):
        return "".join(value[:20].split()).startswith("[{")
    if isinstance(value, list):
        return any(_is_meant_as_tools(read_word(item)) for item in value[:1])
    if isinstance(value, Mapping):
        return value.get("type") == "function" or {"name", "parameters"} <= value.keys()
    return False


def options_in_metadata(metadata: Mapping[str, Any]) -> Options:
    """Return what the fields that act by their form ask for. Refuse those that would be lost."""
    beside = {key: value for key, value in metadata.items() if key != "extra_body"}
    named = {field_name(key): value for key, value in beside.items() if value is not None}
    acting = {name: value for name, value in named.items() if acts_by_its_form(name, value)}
    try:
        for key, value in entries(beside):
            may_be_data = key in _MAY_BE_DATA and not (key == "text" and isinstance(value, Mapping))
            is_misplaced = key in ACTING and key not in acting and not may_be_data
            if is_misplaced and switched_on(ACTING[key](key, value)):
                raise ValueError(f"{key} is read only inside 'settings'. Move it there.")
        translate(beside, "pydecode", _FLAT_FIELDS)  # refuses a misspelt setting
        options = read_call(acting)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} If it is data, rename it or put it in 'metadata'.") from None
    _refuse_own_template(options)
    return options


def _refuse_own_template(options: Options) -> None:
    if "chat_template" in options.get("chat_template_kwargs", {}):
        raise ValueError(
            "chat_template cannot differ by prompt. Give it to the run in chat_template_kwargs."
        )


def options_of_row(beside: Mapping[str, Any], nested: Any, extra_body: Any) -> Options:
    """Return the options that a row has beside its prompt, in `settings` and in `extra_body`."""
    if not isinstance(nested, Mapping):
        raise TypeError(f"settings must be an object, got {show(nested)}.")
    given = dict(beside)
    for name, value in (*nested.items(), *entries({"extra_body": extra_body})):
        if name in LACKING and name not in ACTING:
            LACKING[name].refuse_if_on(name, value)
        elif name not in _IN_SETTINGS and name not in LACKING_IN_CALL and name not in IDLE:
            raise unknown_setting(name, _IN_SETTINGS)
        if value is None:
            continue
        if given.setdefault(name, value) is not value and given[name] != value:
            raise json_files.given_twice(name)
    if not given:
        return {}
    settings = {
        name: FIELDS[name].clean(FIELDS[name].from_json(value))
        for name, value in given.items()
        if name in FIELDS
    }
    SamplingConfig(**settings)
    options = settings | read_call(given)
    if options.get("stop_after") == 0:
        del options["stop_after"]
    if stop_ids := _STOP_IDS.clean(_STOP_IDS.from_json(given.get(_STOP_IDS.name, []))):
        options[_STOP_IDS.name] = list(stop_ids)
    check_grammar(options)
    _refuse_own_template(options)
    return options
