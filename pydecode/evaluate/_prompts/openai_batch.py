"""The body of a request in OpenAI's batch format, rewritten as the fields of a plain row."""

import json
from collections.abc import Mapping
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.call_options import switched_on
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.dialects._call import left_blank, read_call
from pydecode.dialects._dialect import read_word
from pydecode.dialects._keys import ACTING
from pydecode.dialects._libraries import VLLM
from pydecode.dialects._structure import STRUCTURE
from pydecode.dialects._translate import entries, refuse_unknown
from pydecode.evaluate._prompts.row_options import SETTINGS, acts_by_its_form

Message = dict[str, Any]
_NEVER_METADATA = (*STRUCTURE, "json_schema", "repetition_detection")
_RENAMED = {
    "instructions": "system",
    **{name: VLLM.renamed[name] for name in ("min_tokens", "thinking_token_budget")},
}


def fields_of_body(body: Any) -> dict[str, Any]:
    """Return a row's fields, `settings` among them. No key of a request is taken for data."""
    if not isinstance(body, Mapping):
        raise TypeError(f"body must be an object, got {show(body)}.")
    options = read_call(body, "vllm")  # whose server takes OpenAI's keys, and more
    refuse_unknown(body, FIELDS)
    _refuse_hosted_tools(options.get("chat_template_kwargs", {}).get("tools") or ())

    fields: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, value in entries(body):
        if key == "text" and not isinstance(value, Mapping):
            raise TypeError(f"text must be an object with a format, got {show(value)}.")
        is_setting = _belongs_in_settings(key, value) and key not in left_blank(options)
        place = settings if is_setting else fields
        name = _RENAMED.get(key, key)
        read = VLLM.readers[name](value) if key == "thinking_token_budget" else value
        if place.setdefault(name, read) is not read and place[name] != read:
            raise json_files.given_twice(name)
    if read_word(fields.get("best_of")) == options.get("num_return_sequences", 1) > 1:
        del fields["best_of"]  # it keeps all the samples
    if "stop_after" in options:  # as vLLM's min_tokens implies
        fields["stop_after"] = options["stop_after"]
    if "input" in fields:
        if "prompt" in fields:
            raise ValueError("it has both 'input' and 'prompt'. Write all of it in 'input'.")
        given = fields.pop("input")
        fields["prompt"] = _messages(given) if isinstance(given, list | tuple) else given
    return fields | {"settings": settings}


def _belongs_in_settings(key: str, value: Any) -> bool:
    """Say whether a key would be data beside the prompt, or be refused there."""
    if key in _NEVER_METADATA:
        return True
    if key == "p_less":
        return bool(read_word(value))
    if key in SETTINGS or key in ("system", "instructions"):
        return False
    if key not in ACTING or acts_by_its_form(key, value):
        return False
    return bool(switched_on(ACTING[key](key, value)))


def _refuse_hosted_tools(tools: Any) -> None:
    for tool in tools:
        if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
            raise ValueError(
                f"tools holds one of the type {show(tool['type'])}, which only a server can run. "
                "Remove it, or describe it as a function."
            )


def _messages(items: Any) -> list[Any]:
    """Return the input items of the Responses API as chat messages."""
    messages: list[Any] = []
    names = {}
    for item in items:
        kind = (item.get("type") or "message") if isinstance(item, Mapping) else "message"
        if kind == "message":
            messages.append(item)
        elif kind == "function_call":
            identifier, name, arguments = _required(item, "call_id", "name", "arguments")
            names[str(identifier)] = name
            call = {"id": identifier, **_tool_call(name, arguments)}
            last = messages[-1] if messages else {}
            if isinstance(last, Mapping) and last.get("role") == "assistant":
                messages[-1] = {**last, "tool_calls": [*(last.get("tool_calls") or ()), call]}
            else:
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        elif kind == "function_call_output":
            identifier, output = _required(item, "call_id", "output")
            message = {"role": "tool", "tool_call_id": identifier, "content": _text_of(output)}
            if str(identifier) in names:
                message["name"] = names[str(identifier)]
            messages.append(message)
        else:
            raise ValueError(
                f"input holds an item of the type {show(kind)}, which the model would not see. "
                "Remove it: only message, function_call and function_call_output are read."
            )
    return messages


def _required(item: Mapping[str, Any], *keys: str) -> list[Any]:
    for key in keys:
        if item.get(key) is None or (key, item[key]) == ("name", ""):
            raise ValueError(f"an input item of the type {item['type']!r} needs {key!r}. Add it.")
    return [item[key] for key in keys]


def _text_of(output: Any) -> str:
    """Return a function's output, which is a text or a list of parts."""
    if isinstance(output, str):
        return output
    parts = output if isinstance(output, list | tuple) else [output]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise TypeError(f"the output of a function_call_output must be text, got {show(output)}.")
    return "\n".join(part["text"] for part in parts)


def _tool_call(name: str, arguments: Any) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def message_of_calls(value: Any) -> Message:
    """Return the message of ShareGPT's speaker ``function_call``: one call or a list, as JSON."""
    try:
        calls = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        calls = None
    calls = calls if isinstance(calls, list) and calls else [calls]
    if not all(isinstance(call, Mapping) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError(
            'what function_call says must be JSON like {"name": "f", "arguments": {}}, got '
            f"{show(value)}."
        )
    tool_calls = [
        _tool_call(call["name"], call.get("arguments", call.get("parameters", {})))
        for call in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}
