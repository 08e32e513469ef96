"""Which of a row's fields are options of its call, and what they ask for.

Inside a row's ``settings``, every key is an option. Beside the prompt, a field is one of three:

- an option, if its name is in `SETTINGS`;
- an option that is kept as metadata too, if `is_request_option` says so;
- metadata, unless it can only be a misplaced or misspelt option, which is refused.
"""

from collections.abc import Mapping
from typing import Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._inputs import json_files
from pydecode._inputs.call_options import LOGPROB_KINDS, OPTIONS, switched_on
from pydecode._inputs.fields import Tokens, read_word
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.config import SamplingConfig
from pydecode.dialects._call import read_call
from pydecode.dialects._dialect import Options
from pydecode.dialects._keys import ACTING, COLUMN_KEYS, IDLE, LACKING, LACKING_IN_CALL
from pydecode.dialects._translate import entries, translate
from pydecode.errors import unknown_setting
from pydecode.evaluate._prompts.fields import field_name

_COLUMN_FIELDS = {name: spec for name, spec in FIELDS.items() if name != "p_less"}
_STOP_IDS = Tokens(name="stop_token_ids", help="tokens that end a row, beside the EOS ids")
# These act beside the prompt. Any other option acts in the row's `settings`.
SETTINGS = {*_COLUMN_FIELDS, *COLUMN_KEYS, _STOP_IDS.name}
_IN_SETTINGS = {*FIELDS, *ACTING, _STOP_IDS.name} - {"system", "instructions"}
# Beside the prompt these are data, unless `is_request_option` says otherwise.
_MAY_BE_DATA = {
    *(name for name, option in OPTIONS.items() if option.may_be_data),
    *("text", "instructions", "tools", "functions", "documents", "reasoning", "reasoning_effort"),
    *("n_probs", "chat_template"),
}
_TEMPLATE_SWITCHES = ("add_generation_prompt", "continue_final_message", "enable_thinking")
# Those that act, and those that pydecode cannot follow and so must refuse.
_REQUEST_KEYS = {*ACTING, *LACKING, *LACKING_IN_CALL}


def is_request_option(name: str, field: object) -> bool:
    """Say whether a field beside the prompt is an option of a chat request, and no data.

    Data sets have columns such as ``tools`` or ``reasoning`` too. So the name decides alone only
    for the chat template's switches. Otherwise the value must have the form that a request gives
    it. Such a field stays in the record's metadata, and is left out of the row's digest.
    """
    if name in _TEMPLATE_SWITCHES:
        return True
    if name not in _REQUEST_KEYS:
        return False
    # A CSV cell is text, which may spell a boolean, a number or JSON.
    value: Any = read_word(field) if isinstance(field, str) else field
    match name:
        case "tools":
            return _are_objects(value) or _is_meant_as_tools(value)
        case "functions":
            return _are_objects(value) and all(map(_is_function, value))
        case "documents":
            return _are_objects(value)
        case "logprobs" if isinstance(value, str):
            return value in LOGPROB_KINDS
        case "logprobs" | "top_logprobs" | "n_probs" | "prompt_logprobs":
            # A count. ``logprobs: true`` asks for nothing, since every record has those.
            return type(value) in (int, float) and value >= 0 and value % 1 == 0
        case "echo" | "kept_tokens" | "parallel_tool_calls":
            return isinstance(value, bool)
        case "tool_choice" | "function_call":
            # In a data set, any other value is likely to be the call that is expected.
            return isinstance(value, str) and value == "none"
        case "reasoning":
            return isinstance(value, Mapping) and "effort" in value
        case "reasoning_effort":
            return isinstance(value, str)
        case "chat_template":
            return isinstance(field, str) and "{" in field  # Jinja, and not a template's name
    return False


def _are_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def _is_function(value: Mapping[str, object]) -> bool:
    return "name" in value and ("parameters" in value or value.keys() <= {"name", "description"})


def _is_meant_as_tools(value: object) -> bool:
    """Notice broken JSON, a tool outside a list, and tools as texts. Reading refuses them."""
    if isinstance(value, str):
        return "".join(value[:20].split()).startswith("[{")
    if isinstance(value, list):
        return bool(value) and _is_meant_as_tools(read_word(value[0]))
    if isinstance(value, Mapping):
        return value.get("type") == "function" or {"name", "parameters"} <= value.keys()
    return False


def options_in_metadata(metadata: Mapping[str, Any]) -> Options:
    """Return the request's options among the metadata. Refuse those that would be lost."""
    fields = {key: value for key, value in metadata.items() if key != "extra_body"}
    by_name = {field_name(key): value for key, value in fields.items() if value is not None}
    acting = {name: value for name, value in by_name.items() if is_request_option(name, value)}
    try:
        for key, value in entries(fields):
            if key not in acting and _is_misplaced_option(key, value):
                raise ValueError(f"{key} is read only inside 'settings'. Move it there.")
        translate(fields, "pydecode", _COLUMN_FIELDS)  # refuses a misspelt setting
        options = read_call(acting)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} If it is data, rename it or put it in 'metadata'.") from None
    _refuse_chat_template(options)
    return options


def _is_misplaced_option(key: str, value: object) -> bool:
    """Say whether a field beside the prompt can only be meant as an option, and would act."""
    is_text_format = key == "text" and isinstance(value, Mapping)  # of the Responses API
    if key not in ACTING or (key in _MAY_BE_DATA and not is_text_format):
        return False
    return bool(switched_on(ACTING[key](key, value)))


def _refuse_chat_template(options: Options) -> None:
    if "chat_template" in options.get("chat_template_kwargs", {}):
        raise ValueError(
            "chat_template cannot differ by prompt. Give it to the run in chat_template_kwargs."
        )


def options_of_row(columns: Mapping[str, Any], settings: object, extra_body: object) -> Options:
    """Return the options that a row has beside its prompt, in `settings` and in `extra_body`."""
    request = _merged(columns, settings, extra_body)
    if not request:
        return {}
    config_fields = {
        name: FIELDS[name].clean(FIELDS[name].from_json(value))
        for name, value in request.items()
        if name in FIELDS
    }
    SamplingConfig(**config_fields)  # checks them together
    options = config_fields | read_call(request)
    if options.get("stop_after") == 0:
        del options["stop_after"]
    stop_ids = _STOP_IDS.clean(_STOP_IDS.from_json(request.get(_STOP_IDS.name, [])))
    if stop_ids:
        options[_STOP_IDS.name] = list(stop_ids)
    check_grammar(options)
    _refuse_chat_template(options)
    return options


def _merged(columns: Mapping[str, Any], settings: object, extra_body: object) -> dict[str, Any]:
    """Return the keys of all three places together. One that comes twice must agree."""
    if not isinstance(settings, Mapping):
        raise TypeError(f"settings must be an object, got {show(settings)}.")
    merged = dict(columns)
    for name, value in (*settings.items(), *entries({"extra_body": extra_body})):
        if name in LACKING and name not in ACTING:
            LACKING[name].refuse_if_on(name, value)
        elif name not in _IN_SETTINGS and name not in LACKING_IN_CALL and name not in IDLE:
            raise unknown_setting(name, _IN_SETTINGS)
        if value is not None:
            put_once(merged, name, value)
    return merged


def put_once(fields: dict[str, Any], name: str, value: object) -> None:
    """Give a row a field, and refuse it if the row has another value there."""
    if name not in fields:
        fields[name] = value
    elif fields[name] is not value and fields[name] != value:
        raise json_files.given_twice(name)
