"""The tool calls in a chat message, in each of the shapes that APIs give them."""

from collections.abc import Callable, Mapping
from typing import Any

from pydecode._inputs.scalars import show
from pydecode.hf._text.messages import Message

ToolCall = Mapping[str, Any]


def tool_calls(message: Message) -> list[ToolCall]:
    """Return a message's ``tool_calls``, and last its ``function_call``, OpenAI's older name."""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise TypeError(f"a message's tool_calls must be a list of objects, got {show(calls)}.")
    function_call = message.get("function_call")
    if isinstance(function_call, Mapping):
        return [*calls, function_call]
    return list(calls)


def function_of(call: ToolCall) -> Mapping[str, Any]:
    """Return what holds a call's name and arguments: its ``function``, or else the call itself."""
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def with_arguments(message: Message, change: Callable[[int, object], object]) -> dict[str, Any]:
    """Return a copy of a message, in which each call has ``change(its number, its arguments)``."""
    new_calls = []
    for number, call in enumerate(tool_calls(message)):
        function = function_of(call)
        new_function = {**function, "arguments": change(number, function.get("arguments", {}))}
        if function is call:
            new_calls.append(new_function)
        else:
            new_calls.append({**call, "function": new_function})
    new_message = dict(message)
    if isinstance(message.get("function_call"), Mapping):
        new_message["function_call"] = new_calls.pop()
    if new_calls:
        new_message["tool_calls"] = new_calls
    return new_message
