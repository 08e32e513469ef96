"""Finding the form in which a chat template passes every message and tool call on to the model.

Templates differ in the roles that they know, in whether content is text or parts, and in whether a
call's arguments are an object or JSON text. What they don't expect, many leave out without a word.
So each form is tried with a mark in the place of each text, until one shows all the marks.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydecode._inputs.scalars import show
from pydecode.hf._text.messages import Messages

Message = Mapping[str, Any]

_OLDER_AND_NEWER_ROLES = {"developer": "system", "function": "tool"}
_MARK = re.compile(r"qzxmark\d+x\d*x")
_MARK_KEY = "qzxkey"
_ABSENT = object()


def delivered(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Return a conversation in a form of which the template leaves nothing out."""
    has_texts = any(isinstance(_arguments(call), str) for call in _all_calls(messages))
    faults = []
    for form in _forms(messages):
        try:
            text = render([_marked(message, place) for place, message in enumerate(form)])
        except Exception:  # a template can raise anything on a form that it does not take
            continue
        if has_texts and f"'{_MARK_KEY}': " in text:
            continue  # it prints an object as Python does, so it wants the text
        fault = _first_loss(form, set(_MARK.findall(text)), render)
        if fault is None:
            return form
        faults.append(fault)
    if faults:
        raise ValueError(faults[0])
    return next(_forms(messages))  # the template will say what it has against it


def _forms(messages: Messages) -> Iterator[Messages]:
    """Yield the ways to say the same, beginning with that of transformers."""
    roles: list[Mapping[str, str]] = [{}]
    if any(message["role"] in _OLDER_AND_NEWER_ROLES for message in messages):
        roles.append(_OLDER_AND_NEWER_ROLES)
    no_content: list[object] = [_ABSENT]
    if any("content" not in message for message in messages):
        no_content += [None, ""]
    spellings = [_as_object, _as_text] if _all_calls(messages) else [_as_object]
    for way in itertools.product((False, True), roles, no_content, spellings):
        yield [_in_form(message, *way) for message in messages]


def _in_form(
    message: Message,
    as_parts: bool,
    roles: Mapping[str, str],
    no_content: object,
    spell: Callable[[Any], Any],
) -> Message:
    changed = _with_arguments(message, lambda _, arguments: spell(arguments))
    changed["role"] = roles.get(message["role"], message["role"])
    if as_parts and isinstance(message.get("content"), str):
        changed["content"] = [{"type": "text", "text": message["content"]}]
    if no_content is not _ABSENT:
        changed.setdefault("content", no_content)
    return changed


def _as_object(arguments: Any) -> Any:
    """Return the object of OpenAI's JSON text. Any other text is what the model wrote."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _as_text(arguments: Any) -> Any:
    if isinstance(arguments, Mapping):
        return json.dumps(dict(arguments), ensure_ascii=False, default=str)
    return arguments


def _calls(message: Message) -> list[Message]:
    """Return a message's tool calls, and its ``function_call``, as OpenAI once named that."""
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list | tuple) or not all(isinstance(c, Mapping) for c in calls):
        raise TypeError(f"a message's tool_calls must be a list of objects, got {show(calls)}.")
    old = message.get("function_call")
    return [*calls, old] if isinstance(old, Mapping) else list(calls)


def _all_calls(messages: Messages) -> list[Message]:
    return [call for message in messages for call in _calls(message)]


def _function(call: Message) -> Message:
    function = call.get("function")
    return function if isinstance(function, Mapping) else call


def _arguments(call: Message) -> Any:
    return _function(call).get("arguments")


def _with_arguments(message: Message, change: Callable[[int, Any], Any]) -> dict[str, Any]:
    """Return a message in which each call has ``change(its number, its arguments)``."""
    calls = []
    for number, call in enumerate(_calls(message)):
        function = dict(_function(call))
        function["arguments"] = change(number, function.get("arguments", {}))
        calls.append(function if _function(call) is call else {**call, "function": function})
    changed = dict(message)
    if isinstance(message.get("function_call"), Mapping):
        changed["function_call"] = calls.pop()
    if calls:
        changed["tool_calls"] = calls
    return changed


def _mark(place: int, call: int | None = None) -> str:
    return f"qzxmark{place}x{'' if call is None else call}x"


def _marked(message: Message, place: int) -> Message:
    def mark_call(number: int, arguments: Any) -> Any:
        if isinstance(arguments, Mapping):
            return {**arguments, _MARK_KEY: _mark(place, number)}
        return json.dumps({_MARK_KEY: _mark(place, number)})

    marked = _with_arguments(message, mark_call)
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        marked["content"] = [{**part, "text": _mark(place)} for part in content]
    elif content:
        marked["content"] = _mark(place)
    return marked


def _first_loss(form: Messages, shown: set[str], render: Callable[[Messages], str]) -> str | None:
    """Say what the template left out, given the marks that it showed."""
    for place, message in enumerate(form):
        calls = _calls(message)
        for number, call in enumerate(calls):
            if _mark(place, number) not in shown:
                name = show(_function(call).get("name"))
                fix = "Use a template that shows tool calls, or write the call into 'content'"
                if number:
                    fix = "Give each call a message of its own"
                return (
                    f"the chat template leaves out the tool call {name} of message {place}. {fix}."
                )
        # In some families, a message that calls a tool shows only the call.
        if calls or not message.get("content") or _mark(place) in shown:
            continue
        if isinstance(message["content"], str) or _has_no_effect(form, place, render):
            return (
                f"the chat template leaves out message {place}, whose role is "
                f"{show(message['role'])}. Give it a role that the template takes at that place, "
                "such as 'user', or join its text to another message's."
            )
    return None


def _has_no_effect(form: Messages, place: int, render: Callable[[Messages], str]) -> bool:
    """Judge a message of data, in whose place a template may not have taken a mark."""
    try:
        return render(form) == render([*form[:place], *form[place + 1 :]])
    except Exception:  # so the template needs it
        return False
