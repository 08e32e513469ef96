"""Chat messages: their check, and content that comes as a list of typed parts."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydecode._inputs.scalars import show

Message = Mapping[str, Any]
Messages = list[Message]
Render = Callable[[Messages], str]  # applies a chat template, with its options
ContentPart = Mapping[str, Any]

# The options of a template that hold what the model is to read.
DATA_OPTIONS = ("tools", "documents")
# The roles that instruct or ask the model. Any other than these and the assistant is a tool's.
PROMPTING_ROLES = ("system", "developer", "user")

_CONTENT_KEYS = {"content", "tool_calls", "function_call"}
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPE = re.compile("image|audio|video|file|document")
# Stands for the text of a message's part, by the message's index. It has both kinds of quote, so
# that it does not survive if the template just prints the list of parts, as a repr or as JSON.
_PART_PLACEHOLDER = "<\"{}'>"


def check_messages(prompt: object) -> Messages:
    """Return a conversation as a new list. A key whose value is None is absent."""
    if not isinstance(prompt, Sequence) or not all(isinstance(item, Mapping) for item in prompt):
        raise TypeError(
            f"a prompt must be text or a list of chat messages, got {show(prompt)}. "
            "For token ids, use pydecode.generate or pydecode.hf.complete."
        )
    if not prompt:
        raise ValueError("a conversation needs at least one message.")
    messages: Messages = []
    for original in prompt:
        message = {key: value for key, value in original.items() if value is not None}
        if "role" not in message or _CONTENT_KEYS.isdisjoint(message):
            raise ValueError(f"a chat message needs 'role' and 'content', got {show(original)}.")
        if not isinstance(message["role"], str):
            raise TypeError(f"a message's role must be text, got {show(message['role'])}.")
        messages.append(message)
    return messages


def join_unread_parts(messages: Messages, render: Render) -> Messages:
    """Join the parts of each message into one text, unless the template reads parts there."""
    parts_by_index = {}
    for index, message in enumerate(messages):
        parts = _content_parts(message)
        if parts is not None:
            parts_by_index[index] = parts
    if not parts_by_index:
        return messages

    read_as_parts = _messages_read_as_parts(messages, parts_by_index, render)
    result = list(messages)
    for index, parts in parts_by_index.items():
        is_read = index in read_as_parts
        for part in parts:
            _check_model_sees(part, template_reads_parts=is_read)
        content = parts if is_read else "\n".join(part["text"] for part in parts)
        result[index] = {**messages[index], "content": content}
    return result


def _messages_read_as_parts(
    messages: Messages, parts_by_index: Mapping[int, list[ContentPart]], render: Render
) -> set[int]:
    """Return the indices of the messages from whose parts the template takes the text."""
    trial = list(messages)
    for index, parts in parts_by_index.items():
        first_text = next((part for part in parts if part.get("type") == "text"), {})
        placeholder = {**first_text, "type": "text", "text": _PART_PLACEHOLDER.format(index)}
        trial[index] = {**messages[index], "content": [placeholder]}
    try:
        text = render(trial)
    except Exception:  # a template can raise anything on a list
        return set()
    shown = set(re.findall(_PART_PLACEHOLDER.format(r"(\d+)"), text))
    return {index for index in parts_by_index if str(index) in shown}


def _check_model_sees(part: ContentPart, *, template_reads_parts: bool) -> None:
    part_type = str(part.get("type"))
    if part_type == "text":
        return
    if not template_reads_parts or _MEDIA_TYPE.search(part_type):
        raise ValueError(
            f"a message has a part of the type {part_type!r}, which the model would not see. "
            "Leave it out. Pictures and sound go through pydecode.hf.generate."
        )


def _content_parts(message: Message) -> list[ContentPart] | None:
    """Return a message's content as typed parts, or None if it is text or data."""
    content = message.get("content")
    items = _items_meant_as_parts(message["role"], content)
    if items is None:
        return None
    if not all(isinstance(item, str | Mapping) for item in items):
        raise TypeError(
            f"a message's content must be text or a list of parts, got {show(content)}."
        )
    return [_typed_part(item) for item in items]


def _items_meant_as_parts(role: str, content: object) -> Sequence[Any] | None:
    """Tell parts from other lists and objects, which a template may take as they are."""
    if role in PROMPTING_ROLES:
        if isinstance(content, Mapping):  # one part, or an object of the template's own kind
            is_part = "type" in content or content.keys() == {"text"}
            return [content] if is_part else None
        return content if isinstance(content, list | tuple) else None
    if not isinstance(content, list | tuple) or not content:
        return None
    if role == "assistant":
        are_parts = any(isinstance(item, Mapping) and "type" in item for item in content)
    else:  # a tool's result may be any data
        are_parts = all(_is_bare_text_part(item) for item in content)
    return content if are_parts else None


def _is_bare_text_part(item: object) -> bool:
    return isinstance(item, Mapping) and item.keys() == {"type", "text"} and _is_text_part(item)


def _is_text_part(part: ContentPart) -> bool:
    return part.get("type", "text") in _TEXT_TYPES and isinstance(part.get("text"), str)


def _typed_part(item: str | ContentPart) -> ContentPart:
    """Return a part, with the type "text" for any of the ways to give a text."""
    part = {"text": item} if isinstance(item, str) else item
    if _is_text_part(part):
        return {**part, "type": "text"}
    if part.get("type") == "text":
        raise TypeError(f"a part of the type 'text' must hold text in 'text', got {show(part)}.")
    return part
