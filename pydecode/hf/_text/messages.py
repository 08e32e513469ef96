"""Chat messages, brought to a form in which a template reads all that they say."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydecode._inputs.scalars import show

Messages = list[Mapping[str, Any]]
# The options of a template that hold what the model is to read.
DATA_OPTIONS = ("tools", "documents")
_SAYING = {"content", "tool_calls", "function_call"}
_MEDIA = re.compile("image|audio|video|file|document")
# Both kinds of quote, so that neither a repr nor JSON holds it as it is.
_MARK = "<\"{}'>"


def checked(prompt: Any) -> Messages:
    """Return a conversation as a new list. A key whose value is None is absent."""
    if not isinstance(prompt, Sequence) or not all(isinstance(item, Mapping) for item in prompt):
        raise TypeError(
            f"a prompt must be text or a list of chat messages, got {show(prompt)}. "
            "For token ids, use pydecode.generate."
        )
    if not prompt:
        raise ValueError("a conversation needs at least one message.")
    messages: Messages = []
    for given in prompt:
        message = {key: value for key, value in given.items() if value is not None}
        if "role" not in message or not message.keys() & _SAYING:
            raise ValueError(f"a chat message needs 'role' and 'content', got {show(given)}.")
        if not isinstance(message["role"], str):
            raise TypeError(f"a message's role must be text, got {show(message['role'])}.")
        messages.append(message)
    return messages


def readable(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Join the parts of each message into one text, unless the template reads parts itself."""
    parts = {place: own for place, one in enumerate(messages) if (own := _parts(one)) is not None}
    if not parts:
        return messages
    trial = list(messages)
    for place, own in parts.items():
        first = next((part for part in own if part.get("type") == "text"), {})
        part = {**first, "type": "text", "text": _MARK.format(place)}
        trial[place] = {**messages[place], "content": [part]}
    try:
        read = set(re.findall(_MARK.format(r"(\d+)"), render(trial)))
    except Exception:  # a template can raise anything on a list
        read = set()
    result = list(messages)
    for place, own in parts.items():
        for kind in (str(part.get("type")) for part in own):
            if kind != "text" and (str(place) not in read or _MEDIA.search(kind)):
                raise ValueError(
                    f"a message has a part of the type {kind!r}, which the model would not see. "
                    "Leave it out. Pictures and sound go through pydecode.hf.generate."
                )
        content = own if str(place) in read else "\n".join(part["text"] for part in own)
        result[place] = {**messages[place], "content": content}
    return result


def _parts(message: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    """Return a message's content as typed parts, unless it is text or data."""
    content, role = message.get("content"), message["role"]
    is_speech = role in ("system", "developer", "user")
    items = [content] if is_speech and isinstance(content, Mapping) else content
    if not isinstance(items, list | tuple):
        return None
    keys = [item.keys() if isinstance(item, Mapping) else set() for item in items]
    if role == "assistant":
        are_parts = any("type" in own for own in keys)
    elif is_speech:  # some templates take an object of their own
        are_parts = not isinstance(content, Mapping) or "type" in content or keys == [{"text"}]
    else:
        are_parts = all(own == {"type", "text"} for own in keys) and all(map(_is_text, items))
    if not (are_parts and (items or is_speech)):
        return None
    parts = [{"text": item} if isinstance(item, str) else item for item in items]
    if not all(isinstance(part, Mapping) for part in parts):
        raise TypeError(
            f"a message's content must be text or a list of parts, got {show(content)}."
        )
    return [{**part, "type": "text"} if _is_text(part) else _other(part) for part in parts]


def _is_text(part: Mapping[str, Any]) -> bool:
    kinds = ("text", "input_text", "output_text")
    return part.get("type", "text") in kinds and isinstance(part.get("text"), str)


def _other(part: Mapping[str, Any]) -> Mapping[str, Any]:
    if part.get("type") == "text":
        raise TypeError(f"a part of the type 'text' must hold text in 'text', got {show(part)}.")
    return part
