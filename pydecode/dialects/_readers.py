"""What reads each key that belongs to the call. A reader returns the options that its key gives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.fields import is_empty, read_word, unquote
from pydecode._inputs.scalars import boolean, show
from pydecode.dialects._dialect import Options

Reader = Callable[[str, object], Options]


def declared(name: str, key: str) -> Reader:
    """Return the reader of a declared option under a key, which its errors then name."""
    option = OPTIONS[name] if key == name else dataclasses.replace(OPTIONS[name], name=key)
    return lambda _, value: {} if option.is_absent(value) else {name: option.from_file(value)}


def top_logprobs(key: str, value: object) -> Options:
    """Read how many of each step's best tokens to report. Requests say 0 when they don't care."""
    options = declared("top_logprobs", key)(key, value)
    return options if options["top_logprobs"] else {}


def logprobs(key: str, value: object) -> Options:
    """Read pydecode's kind of logprobs, a chat request's switch, or a completion's number."""
    value = read_word(value)
    if isinstance(value, bool):
        return {}  # it leaves their kind open
    if isinstance(value, str):
        return {"logprobs": OPTIONS["logprobs"].check(value)}
    return top_logprobs(key, value)


def post_sampling_probs(key: str, value: object) -> Options:
    """Read llama.cpp's name for processed logprobs."""
    return {"logprobs": "processed"} if boolean(key, read_word(value)) else {}


def _for_template(variable: str, value: object) -> Options:
    return {"chat_template_kwargs": {variable: value}}


def _text_for_template(variable: str, key: str, value: object) -> Options:
    if not isinstance(value, str):
        raise TypeError(f"{key} must be text, got {show(value)}.")
    return {"chat_template_kwargs": {variable: value} if value else {}}


def template_switch(key: str, value: object) -> Options:
    """Read a switch of the chat template."""
    return _for_template(key, boolean(key, read_word(value)))


def template_text(key: str, value: object) -> Options:
    """Read a text for the chat template, or the template itself. An empty one is absent."""
    return _text_for_template(key, key, value)


def _objects(key: str, value: object) -> list[Mapping[str, Any]]:
    items = unquote(value) if isinstance(value, str) else value
    if is_empty(items):
        return []
    if not isinstance(items, list | tuple) or not all(isinstance(i, Mapping) for i in items):
        raise TypeError(f"{key} must be a list of objects, or its JSON text, got {show(value)}.")
    return list(items)


def documents(key: str, value: object) -> Options:
    """Read the documents that a chat template shows the model."""
    items = _objects(key, value)
    return _for_template("documents", items) if items else {}


def tools(key: str, value: object) -> Options:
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
    return _for_template("tools", items) if items else {}


def reasoning(key: str, value: object) -> Options:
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
        options = _text_for_template("reasoning_effort", f"{key}.effort", field)
    return options
