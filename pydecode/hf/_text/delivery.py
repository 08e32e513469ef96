"""Finding the form in which a chat template passes every message and tool call on to the model.

Templates differ in the roles that they know, in whether content is text or parts, and in whether a
call's arguments and its result are objects or JSON text. What they don't expect, many leave out
without a word. So each form is tried with a mark in the place of each text, until one shows all.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from pydecode._inputs.scalars import show
from pydecode.hf._text.messages import Messages

Message = Mapping[str, Any]

_OLDER_AND_NEWER_ROLES = {"developer": "system", "function": "tool"}
_SPEAKERS = ("system", "developer", "user", "assistant")
_MARK = re.compile(r"qzxmark\d+x\d*x")
_MARK_KEY = "qzxkey"
_ABSENT = object()


class Delivery(NamedTuple):
    """A conversation in the form that its template takes, and its text with marks, if any."""

    messages: Messages
    marked_text: str | None


class _Phrasing(NamedTuple):
    """One of the ways to say the same."""

    as_parts: bool
    data_as_text: bool
    roles: Mapping[str, str]
    no_content: object
    spell_arguments: Callable[[Any], Any]

    def of(self, message: Message) -> Message:
        changed = _with_arguments(message, lambda _, arguments: self.spell_arguments(arguments))
        changed["role"] = self.roles.get(message["role"], message["role"])
        content = message.get("content")
        if isinstance(content, int | float) or (self.data_as_text and _has_data(message)):
            changed["content"] = content = _json_text(content)
        if self.as_parts and isinstance(content, str):
            changed["content"] = [{"type": "text", "text": content}]
        if self.no_content is not _ABSENT:
            changed.setdefault("content", self.no_content)
        return changed


def delivered(messages: Messages, render: Callable[[Messages], str]) -> Delivery:
    """Find a form of a conversation of which the template leaves nothing out."""
    has_texts = any(isinstance(_arguments(call), str) for call in _all_calls(messages))
    faults = []
    for form in _forms(messages):
        marked = [_marked(message, place) for place, message in enumerate(form)]
        try:
            text = render(marked)
        except Exception:  # a template can raise anything on a form that it does not take
            continue
        if has_texts and f"'{_MARK_KEY}': " in text:
            continue  # it prints an object as Python does, so it wants the text
        fault = _first_loss(form, marked, set(_MARK.findall(text)), render)
        if fault is None:
            return Delivery(form, text)
        faults.append(fault)
    if faults:
        raise ValueError(faults[0])
    return Delivery(next(_forms(messages)), None)  # the template will say what it has against it


def _forms(messages: Messages) -> Iterator[Messages]:
    """Yield the conversation in each form, beginning with that of transformers."""
    data_as_text = [False, True] if any(map(_has_data, messages)) else [False]
    roles: list[Mapping[str, str]] = [{}]
    if any(message["role"] in _OLDER_AND_NEWER_ROLES for message in messages):
        roles.append(_OLDER_AND_NEWER_ROLES)
    no_content: list[object] = [_ABSENT]
    if any("content" not in message for message in messages):
        no_content += [None, ""]
    spellings = [_as_object, _as_text] if _all_calls(messages) else [_as_object]
    for choices in itertools.product((False, True), data_as_text, roles, no_content, spellings):
        yield list(map(_Phrasing(*choices).of, messages))


def _has_data(message: Message) -> bool:
    """Say whether a message is a tool's result that is an object or a list."""
    is_nested = isinstance(message.get("content"), Mapping | list | tuple)
    return is_nested and message["role"] not in _SPEAKERS


def _json_text(value: Any) -> str:
    plain = dict(value) if isinstance(value, Mapping) else value
    return json.dumps(plain, ensure_ascii=False, default=str)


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
    return _json_text(arguments) if isinstance(arguments, Mapping) else arguments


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


def _mark(place: int, number: int | None = None) -> str:
    """Return the mark of a message, or of one of its calls or values."""
    return f"qzxmark{place}x{'' if number is None else number}x"


def _marked(message: Message, place: int) -> Message:
    def mark_call(number: int, arguments: Any) -> Any:
        if isinstance(arguments, Mapping):
            return {**arguments, _MARK_KEY: _mark(place, number)}
        return json.dumps({_MARK_KEY: _mark(place, number)})

    marked = _with_arguments(message, mark_call)
    content = message.get("content")
    if _has_data(message):
        marks = (_mark(place, number) for number in itertools.count(len(_calls(message))))
        marked["content"] = _with_marked_values(content, marks)
    elif isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        marked["content"] = [{**part, "text": _mark(place)} for part in content]
    elif content:
        marked["content"] = _mark(place)
    return marked


def _with_marked_values(data: Any, marks: Iterator[str]) -> Any:
    """Return data of the same shape, with a mark for each value but the types of text parts."""
    if isinstance(data, Mapping):
        return {
            key: item if (key, item) == ("type", "text") else _with_marked_values(item, marks)
            for key, item in data.items()
        }
    if isinstance(data, list | tuple):
        return [_with_marked_values(item, marks) for item in data]
    return next(marks)


def _first_loss(
    form: Messages, marked: Messages, shown: set[str], render: Callable[[Messages], str]
) -> str | None:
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
        if calls or shown.issuperset(_MARK.findall(str(marked[place].get("content")))):
            continue
        is_own_object = not (isinstance(message["content"], str) or _has_data(message))
        if not is_own_object or _has_no_effect(form, place, render):
            return (
                f"the chat template leaves out message {place}, whose role is "
                f"{show(message['role'])}. Give it a role that the template takes at that place, "
                "such as 'user', or join its text to another message's."
            )
    return None


def _has_no_effect(form: Messages, place: int, render: Callable[[Messages], str]) -> bool:
    """Judge an object of the template's own kind, in whose place it may not have taken a mark."""
    try:
        return render(form) == render([*form[:place], *form[place + 1 :]])
    except Exception:  # so the template needs it
        return False
