"""Finding the format in which a chat template passes every message and tool call on to the model.

Templates differ in the roles that they know, in whether content is text or parts, and in whether a
call's arguments and its result are objects or JSON text. What they don't expect, many leave out
without a word. So each format is rendered with a placeholder for each text, until one shows all.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pydecode._inputs.scalars import show
from pydecode.hf._text.messages import PROMPTING_ROLES, Message, Messages, Render
from pydecode.hf._text.tool_calls import function_of, tool_calls, with_arguments

# For OpenAI's newest and oldest role, the one that more templates know.
_USUAL_ROLES = {"developer": "system", "function": "tool"}
# Letters and digits, since templates escape other characters.
_PLACEHOLDER = re.compile(r"qzxmark\d+x\d*x")
_PLACEHOLDER_KEY = "qzxkey"  # of the argument that each call is given, to hold its placeholder
_ABSENT = object()


class Delivery(NamedTuple):
    """A conversation in the format that its template takes.

    `placeholder_text` is what the template makes of it with placeholders for its texts, or None if
    the template raises an error on every format.
    """

    messages: Messages
    placeholder_text: str | None


def deliver(messages: Messages, render: Render) -> Delivery:
    """Find a format of a conversation of which the template leaves nothing out."""
    calls = [call for message in messages for call in tool_calls(message)]
    has_text_arguments = any(isinstance(function_of(call).get("arguments"), str) for call in calls)
    losses = []
    for message_format in _formats_to_try(messages, has_calls=bool(calls)):
        formatted = [message_format.apply(message) for message in messages]
        trial = [_with_placeholders(message, index) for index, message in enumerate(formatted)]
        try:
            text = render(trial)
        except Exception:  # a template can raise anything on a format that it does not take
            continue
        if has_text_arguments and f"'{_PLACEHOLDER_KEY}': " in text:
            continue  # it prints an object as Python does, so it wants the text
        loss = _first_loss(formatted, trial, set(_PLACEHOLDER.findall(text)), render)
        if loss is None:
            return Delivery(formatted, text)
        losses.append(loss)
    if losses:
        raise ValueError(losses[0])
    # When the real chat is rendered, the template will say what it has against it.
    return Delivery([_MessageFormat().apply(message) for message in messages], None)


@dataclasses.dataclass(frozen=True)
class _MessageFormat:
    """One of the ways to write the same messages. The defaults are those of transformers."""

    text_as_parts: bool = False
    tool_data_as_text: bool = False
    usual_roles: bool = False
    missing_content: object = _ABSENT  # the content of a message that only calls tools
    arguments_as_text: bool = False

    def apply(self, message: Message) -> Message:
        convert = _arguments_as_text if self.arguments_as_text else _arguments_as_object
        formatted = with_arguments(message, lambda _number, arguments: convert(arguments))
        if self.usual_roles:
            formatted["role"] = _USUAL_ROLES.get(message["role"], message["role"])

        if "content" not in message:
            if self.missing_content is not _ABSENT:
                formatted["content"] = self.missing_content
            return formatted
        content = message["content"]
        if isinstance(content, int | float) or (self.tool_data_as_text and _is_tool_data(message)):
            content = _json_text(content)
        if self.text_as_parts and isinstance(content, str):
            content = [{"type": "text", "text": content}]
        formatted["content"] = content
        return formatted


def _formats_to_try(messages: Messages, *, has_calls: bool) -> Iterator[_MessageFormat]:
    """Yield the formats that differ for this conversation, beginning with that of transformers."""
    choices: dict[str, list[Any]] = {"text_as_parts": [False, True]}
    if any(map(_is_tool_data, messages)):
        choices["tool_data_as_text"] = [False, True]
    if any(message["role"] in _USUAL_ROLES for message in messages):
        choices["usual_roles"] = [False, True]
    if any("content" not in message for message in messages):
        choices["missing_content"] = [_ABSENT, None, ""]
    if has_calls:
        choices["arguments_as_text"] = [False, True]
    for values in itertools.product(*choices.values()):
        yield _MessageFormat(**dict(zip(choices, values, strict=True)))


def _is_tool_data(message: Message) -> bool:
    """Say whether a message is a tool's result that is an object or a list."""
    if message["role"] in PROMPTING_ROLES or message["role"] == "assistant":
        return False
    return isinstance(message.get("content"), Mapping | list | tuple)


def _json_text(value: object) -> str:
    plain = dict(value) if isinstance(value, Mapping) else value
    return json.dumps(plain, ensure_ascii=False, default=str)


def _arguments_as_object(arguments: object) -> object:
    """Return the object of OpenAI's JSON text. Any other text is what the model wrote."""
    if not isinstance(arguments, str):
        return arguments
    try:
        value = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _arguments_as_text(arguments: object) -> object:
    return _json_text(arguments) if isinstance(arguments, Mapping) else arguments


def _placeholder(index: int, number: int | None = None) -> str:
    """Return the placeholder of the message `index`, or of one of its calls or values."""
    return f"qzxmark{index}x{'' if number is None else number}x"


def _with_placeholders(message: Message, index: int) -> Message:
    """Return a message of the same shape, with placeholders for its content and in its calls."""

    def add_placeholder(number: int, arguments: object) -> object:
        argument = {_PLACEHOLDER_KEY: _placeholder(index, number)}
        if isinstance(arguments, Mapping):
            return {**arguments, **argument}
        return json.dumps(argument)

    trial = with_arguments(message, add_placeholder)
    content = message.get("content")
    if _is_tool_data(message):
        numbers = itertools.count(start=len(tool_calls(message)))
        placeholders = (_placeholder(index, number) for number in numbers)
        trial["content"] = _replace_values(content, placeholders)
    elif isinstance(content, list) and all(map(_has_text_key, content)):
        trial["content"] = [{**part, "text": _placeholder(index)} for part in content]
    elif content:
        trial["content"] = _placeholder(index)
    return trial


def _has_text_key(part: object) -> bool:
    return isinstance(part, Mapping) and "text" in part


def _replace_values(data: object, placeholders: Iterator[str]) -> object:
    """Return data of the same shape, with a placeholder for each value but a text part's type."""
    if isinstance(data, Mapping):
        replaced = {}
        for key, value in data.items():
            is_type_of_text_part = key == "type" and value == "text"
            replaced[key] = value if is_type_of_text_part else _replace_values(value, placeholders)
        return replaced
    if isinstance(data, list | tuple):
        return [_replace_values(item, placeholders) for item in data]
    return next(placeholders)


def _first_loss(messages: Messages, trial: Messages, shown: set[str], render: Render) -> str | None:
    """Say what the template leaves out, given which of the `trial`'s placeholders were `shown`."""
    for index, message in enumerate(messages):
        calls = tool_calls(message)
        for number, call in enumerate(calls):
            if _placeholder(index, number) not in shown:
                return _lost_call(function_of(call).get("name"), number, index)
        if calls:
            continue  # in some families, a message that calls a tool shows only the call
        placeholders = _PLACEHOLDER.findall(str(trial[index].get("content")))
        if shown.issuperset(placeholders):
            continue
        # Other content is of the template's own kind, for which it may not take a placeholder.
        is_text_or_data = isinstance(message["content"], str) or _is_tool_data(message)
        if is_text_or_data or _renders_the_same_without(messages, index, render):
            return (
                f"the chat template leaves out message {index}, whose role is "
                f"{show(message['role'])}. Give it a role that the template takes at that place, "
                "such as 'user', or join its text to another message's."
            )
    return None


def _lost_call(name: object, number: int, index: int) -> str:
    if number == 0:
        fix = "Use a template that shows tool calls, or write the call into 'content'"
    else:
        fix = "Give each call a message of its own"
    return f"the chat template leaves out the tool call {show(name)} of message {index}. {fix}."


def _renders_the_same_without(messages: Messages, index: int, render: Render) -> bool:
    try:
        return render(messages) == render([*messages[:index], *messages[index + 1 :]])
    except Exception:  # so the template needs the message
        return False
