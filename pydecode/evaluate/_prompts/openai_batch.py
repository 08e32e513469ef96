"""The body of a request in OpenAI's batch format, rewritten as the fields of a plain row."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from pydecode._inputs.call_options import switched_on
from pydecode._inputs.fields import read_word
from pydecode._inputs.scalars import show
from pydecode._rows.settings import FIELDS
from pydecode.dialects._call import left_blank, read_call
from pydecode.dialects._keys import ACTING
from pydecode.dialects._libraries import VLLM
from pydecode.dialects._structure import STRUCTURE
from pydecode.dialects._translate import entries, refuse_unknown
from pydecode.evaluate._prompts.row_options import SETTINGS, is_request_option, put_once

Message = dict[str, Any]
# These go in the row's settings even when they are off.
_NEVER_METADATA = (*STRUCTURE, "json_schema", "repetition_detection")
_RENAMED = {
    "instructions": "system",
    **{name: VLLM.renamed[name] for name in ("min_tokens", "thinking_token_budget")},
}


def fields_of_body(body: object) -> dict[str, Any]:
    """Return a request's body as the fields of a row. An unknown key is refused."""
    if not isinstance(body, Mapping):
        raise TypeError(f"body must be an object, got {show(body)}.")
    # What the body asks of a call, read as vLLM's server does: that takes OpenAI's keys, and more.
    call = read_call(body, "vllm")
    refuse_unknown(body, FIELDS)
    _refuse_hosted_tools(call.get("chat_template_kwargs", {}).get("tools") or ())
    columns, settings = _columns_and_settings(body, unset_keys=left_blank(call))

    num_samples = call.get("num_return_sequences", 1)
    if num_samples > 1 and read_word(columns.get("best_of")) == num_samples:
        del columns["best_of"]  # the best n of n samples are all of them, so it changes nothing
    if "stop_after" in call:  # the body may only imply it: min_tokens holds back stop strings too
        columns["stop_after"] = call["stop_after"]
    if "input" in columns:  # the Responses API's prompt
        if "prompt" in columns:
            raise ValueError("it has both 'input' and 'prompt'. Write all of it in 'input'.")
        content = columns.pop("input")
        columns["prompt"] = _messages(content) if isinstance(content, list | tuple) else content
    return columns | {"settings": settings}


def _columns_and_settings(
    body: Mapping[str, Any], unset_keys: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort a body's keys into those that stand beside a row's prompt, and its ``settings``.

    `unset_keys` were sent as empty texts. They stay beside the prompt, where they do not act.
    """
    columns: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for key, given in entries(body):
        if key == "text" and not isinstance(given, Mapping):
            raise TypeError(f"text must be an object with a format, got {show(given)}.")
        name = _RENAMED.get(key, key)
        value = given
        if key == "thinking_token_budget":  # to vLLM, a negative one means no limit
            value = VLLM.readers[name](given)
        if _belongs_in_settings(key, given) and key not in unset_keys:
            put_once(settings, name, value)
        else:
            put_once(columns, name, value)
    return columns, settings


def _belongs_in_settings(key: str, value: object) -> bool:
    """Say whether a key would be data beside the prompt, or be refused there."""
    if key in _NEVER_METADATA:
        return True
    if key == "p_less":
        return bool(read_word(value))
    if key in SETTINGS or key in ("system", "instructions"):
        return False
    if key not in ACTING or is_request_option(key, value):
        return False
    return bool(switched_on(ACTING[key](key, value)))


def _refuse_hosted_tools(tools: Iterable[object]) -> None:
    for tool in tools:
        if isinstance(tool, Mapping) and tool.get("type", "function") != "function":
            raise ValueError(
                f"tools holds one of the type {show(tool['type'])}, which only a server can run. "
                "Remove it, or describe it as a function."
            )


def _messages(items: Iterable[Any]) -> list[Any]:
    """Return the input items of the Responses API as chat messages, which are checked later."""
    messages: list[Any] = []
    function_of_call: dict[str, object] = {}  # by the call's id, for its output to name
    for item in items:
        kind = item.get("type") if isinstance(item, Mapping) else None
        if not kind or kind == "message":
            messages.append(item)
        elif kind == "function_call":
            call_id, name, arguments = _required(item, "call_id", "name", "arguments")
            function_of_call[str(call_id)] = name
            _add_tool_call(messages, {"id": call_id, **_tool_call(name, arguments)})
        elif kind == "function_call_output":
            call_id, output = _required(item, "call_id", "output")
            message = {"role": "tool", "tool_call_id": call_id, "content": _text_of(output)}
            if str(call_id) in function_of_call:
                message["name"] = function_of_call[str(call_id)]
            messages.append(message)
        else:
            raise ValueError(
                f"input holds an item of the type {show(kind)}, which the model would not see. "
                "Remove it: only message, function_call and function_call_output are read."
            )
    return messages


def _add_tool_call(messages: list[Any], call: Message) -> None:
    """Add a call to the last message if that is the assistant's, and else in a new one."""
    last = messages[-1] if messages else None
    if isinstance(last, Mapping) and last.get("role") == "assistant":
        earlier_calls = last.get("tool_calls") or ()
        messages[-1] = {**last, "tool_calls": [*earlier_calls, call]}
    else:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})


def _required(item: Mapping[str, Any], *keys: str) -> list[Any]:
    """Return the values of an input item's keys, each of which it must have."""
    for key in keys:
        is_nameless = key == "name" and item.get(key) == ""
        if item.get(key) is None or is_nameless:
            raise ValueError(f"an input item of the type {item['type']!r} needs {key!r}. Add it.")
    return [item[key] for key in keys]


def _text_of(output: object) -> str:
    """Return a function's output, which is a text or a list of parts."""
    if isinstance(output, str):
        return output
    parts: list[Any] = list(output) if isinstance(output, list | tuple) else [output]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise TypeError(f"the output of a function_call_output must be text, got {show(output)}.")
    return "\n".join(part["text"] for part in parts)


def _tool_call(name: str, arguments: object) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def message_of_calls(value: object) -> Message:
    """Return the message of ShareGPT's speaker ``function_call``: one call or a list, as JSON."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None  # refused below, as an empty list is
    calls: list[Any] = parsed if isinstance(parsed, list) and parsed else [parsed]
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
