"""How requests to other libraries ask for structured output."""

from collections.abc import Callable, Mapping

from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.fields import is_empty, read_word, unquote
from pydecode._inputs.scalars import show
from pydecode.dialects._dialect import USE_A_MASK, Options

_ANY_OBJECT = {"type": "object"}
_OF_VLLM = {"json": "json_schema", "regex": "regex", "choice": "choices"}
# pydecode adds no white space of its own accord, and has one engine.
_HARMLESS = (
    "disable_any_whitespace",
    "disable_fallback",
    "backend",
    "_backend",
    "_backend_was_auto",
)


def _unsupported(key: str, value: object) -> ValueError:
    return ValueError(f"{key}={show(value)} is no schema, regex or list of choices. {USE_A_MASK}")


def _response_format(key: str, value: object) -> Options:
    """Read OpenAI's object, which has its schema in ``json_schema``, or beside the type."""
    if is_empty(value):
        return {}
    if not isinstance(value, Mapping):
        raise _unsupported(key, value)
    kind = value.get("type")
    if kind == "text":
        return {}
    if kind not in ("json_object", "json_schema"):
        raise _unsupported(key, value)
    wrapper = value.get("json_schema")
    schema = wrapper.get("schema") if isinstance(wrapper, Mapping) else value.get("schema")
    if schema is None and kind == "json_schema":
        raise ValueError(f"{key} asks for a json_schema, but holds no 'schema'. Add one.")
    return {"json_schema": _ANY_OBJECT if schema is None else schema}


def _text(key: str, value: object) -> Options:
    """Read a request to the Responses API."""
    inner = value.get("format") if isinstance(value, Mapping) else None
    return _response_format(f"{key}.format", inner or {})


def _structured_outputs(key: str, value: object) -> Options:
    """Read vLLM's object, in which the fields that are not used may be null or false."""
    if not isinstance(value, Mapping):
        raise _unsupported(key, value)
    options = {}
    for name, item in value.items():
        if name in _OF_VLLM and item is not None:
            options[_OF_VLLM[name]] = item
        elif name == "json_object" and read_word(item):
            options["json_schema"] = _ANY_OBJECT
        elif read_word(item) and name not in _HARMLESS:
            raise _unsupported(f"{key}.{name}", item)
    return options


def _named(name: str) -> Callable[[str, object], Options]:
    return lambda key, value: {name: value}


STRUCTURE: dict[str, Callable[[str, object], Options]] = {
    "response_format": _response_format,
    "text": _text,
    **dict.fromkeys(("structured_outputs", "guided_decoding"), _structured_outputs),
    **{f"guided_{theirs}": _named(ours) for theirs, ours in _OF_VLLM.items()},
}


def structure_of(key: str, value: object) -> Options:
    """Return the schema, the regex or the choices that one of these keys asks for, if any."""
    if isinstance(value, str) and key not in ("guided_regex", "text"):
        value = unquote(value)
    if is_empty(value):
        return {}
    grammars = STRUCTURE[key](key, value)
    return {name: OPTIONS[name].check(grammar) for name, grammar in grammars.items()}
