"""What reads each key that belongs to the call. A reader returns the options that its key gives."""

from collections.abc import Callable, Mapping
from typing import Any

from pydecode import _core
from pydecode._inputs.call_options import READERS, TEXT_READERS
from pydecode._inputs.fields import unquote
from pydecode._inputs.scalars import boolean, integer, real, show
from pydecode.dialects._dialect import Options, is_empty, read_word

Reader = Callable[[str, Any], Options]


def count(name: str, low: int, high: int) -> Reader:
    """Read a whole number."""
    return lambda key, value: {name: integer(key, unquote(value), low, high)}


def number(key: str, value: Any) -> Options:
    """Read a real number."""
    return {key: real(key, unquote(value))}


def switch(key: str, value: Any) -> Options:
    """Read true or false."""
    return {key: boolean(key, read_word(value))}


def literal(key: str, value: Any) -> Options:
    """Read a value that the call itself checks."""
    return {key: read_word(value)}


def text(name: str) -> Reader:
    """Read a text. An empty one is absent."""

    def read(key: str, value: Any) -> Options:
        if not isinstance(value, str):
            raise TypeError(f"{key} must be text, got {show(value)}.")
        return {name: value} if value else {}

    return read


def method(key: str, value: Any) -> Options:
    """Read one of the options that choose a method, under its own name."""
    if key in ("regex", "negative_prompt", "json_schema") or not isinstance(value, str):
        return {key: READERS[key](value)}
    return {key: READERS[key](read_word(value))} if value else {}


def forced_words(key: str, value: Any) -> Options:
    """Read the words of a constrained search, as text or as ids."""
    words = unquote(value) if key == "force_words_ids" else value
    return {} if is_empty(words) else {key: words}


def seed(key: str, value: Any) -> Options:
    """Read a seed, which may be signed."""
    value = unquote(value)
    if isinstance(value, float) and abs(value) >= 2**53:
        raise ValueError(
            f"{key} is {show(value)}, a float that may have lost its last digits. Write it as an "
            "integer; in a data frame with gaps, give its column the dtype 'Int64'."
        )
    return {"seed": integer(key, value, -(2**63), 2**64 - 1) % 2**64}


def stop(key: str, value: Any) -> Options:
    """Read stop strings. ``"stop": []`` asks for none."""
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
        raise TypeError(f"{key} must be a string or a list of strings, got {show(value)}.")
    strings = [string for string in strings if string]
    return {"stop": strings} if strings or (key, value) == ("stop", []) else {}


def top_logprobs(key: str, value: Any) -> Options:
    """Read how many of each step's best tokens to report. Requests say 0 when they don't care."""
    wanted = integer(key, unquote(value), 0, _core.MAX_VOCAB)
    return {"top_logprobs": wanted} if wanted else {}


def logprobs(key: str, value: Any) -> Options:
    """Read pydecode's kind of logprobs, a chat request's switch, or a completion's number."""
    value = read_word(value)
    if isinstance(value, bool):
        return {}  # it leaves their kind open
    if isinstance(value, str):
        return {"logprobs": TEXT_READERS["logprobs"](value)}
    return top_logprobs(key, value)


def post_sampling_probs(key: str, value: Any) -> Options:
    """Read llama.cpp's name for processed logprobs."""
    return {"logprobs": "processed"} if boolean(key, read_word(value)) else {}


def _for_template(**variables: Any) -> Options:
    return {"chat_template_kwargs": variables}


def template_kwargs(key: str, value: Any) -> Options:
    """Read the options of the chat template."""
    return {key: TEXT_READERS[key](unquote(value))}


def template_switch(key: str, value: Any) -> Options:
    """Read a switch of the chat template."""
    return _for_template(**switch(key, value))


def template_text(key: str, value: Any) -> Options:
    """Read a text for the chat template, or the template itself."""
    return _for_template(**text(key)(key, value))


def _objects(key: str, value: Any) -> list[Mapping[str, Any]]:
    items = unquote(value) if isinstance(value, str) else value
    if is_empty(items):
        return []
    if not isinstance(items, list | tuple) or not all(isinstance(i, Mapping) for i in items):
        raise TypeError(f"{key} must be a list of objects, or its JSON text, got {show(value)}.")
    return list(items)


def documents(key: str, value: Any) -> Options:
    """Read the documents that a chat template shows the model."""
    items = _objects(key, value)
    return _for_template(documents=items) if items else {}


def tools(key: str, value: Any) -> Options:
    """Read tools, and the older `functions`, into the form that chat templates take."""
    items: list[Mapping[str, Any]] = []
    for tool in _objects(key, value):
        # The Responses API has a function's fields beside its type.
        is_flat = tool.get("type") == "function" and "name" in tool and "function" not in tool
        if key == "functions" or is_flat:
            function = {name: field for name, field in tool.items() if name != "type"}
            items.append({"type": "function", "function": function})
        else:
            items.append(tool)
    return _for_template(tools=items) if items else {}


def reasoning(key: str, value: Any) -> Options:
    """Read the Responses API's object. A text holds all its thinking, so it needs no summary."""
    fields = unquote(value)
    if not isinstance(fields, Mapping):
        raise TypeError(f'{key} must be an object like {{"effort": "low"}}, got {show(value)}.')
    options: Options = {}
    for name, field in fields.items():
        is_default = field is None or (name, field) in (("context", "auto"), ("mode", "standard"))
        if is_default or name in ("summary", "generate_summary"):
            continue
        if name != "effort":
            raise ValueError(
                f"{key}.{name}={show(field)} changes the thinking, and pydecode has no such "
                "setting. Remove it, or use enable_thinking or thinking_budget."
            )
        options = _for_template(**text("reasoning_effort")(f"{key}.effort", field))
    return options
