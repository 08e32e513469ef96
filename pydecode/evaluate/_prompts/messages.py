"""Chat messages, in the usual form of `role` and `content` or in ShareGPT's `from` and `value`."""

import unicodedata
from collections.abc import Mapping
from typing import TypeGuard

from pydecode._inputs.scalars import show
from pydecode.evaluate._prompts.fields import RowFields
from pydecode.evaluate._prompts.openai_batch import Message, message_of_calls

_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF_SHAREGPT_SPEAKER = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
# Beside `from` and `value`, these are for the chat template.
_KEPT_SHAREGPT_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


def is_message(value: object) -> TypeGuard[RowFields]:
    """Say whether this has the form of a chat's message."""
    if not isinstance(value, Mapping):
        return False
    return "role" in value and ("content" in value or "tool_calls" in value)


def is_sharegpt(value: object) -> TypeGuard[RowFields]:
    """Say whether this has the form of one of ShareGPT's messages."""
    if not isinstance(value, Mapping):
        return False
    return "role" not in value and "from" in value and "value" in value


def role_name(role: str) -> str:
    """Spell a speaker as the code does: ``Human:`` is ``human``."""
    return unicodedata.normalize("NFKC", role).strip(" .:").lower()


def from_sharegpt(message: object) -> object:
    """Return one of ShareGPT's messages as a chat template takes it. Anything else passes."""
    if not is_sharegpt(message):
        return message
    role = message["from"]
    if isinstance(role, str):
        speaker = role_name(role)
        if speaker == "function_call":
            return message_of_calls(message["value"])
        role = _ROLE_OF_SHAREGPT_SPEAKER.get(speaker, role)
    kept = {key: message[key] for key in _KEPT_SHAREGPT_KEYS if message.get(key) is not None}
    return {"role": role, "content": message["value"], **kept}


def checked_content(field: str, value: object) -> str | list[Message]:
    """Return what a field of prompts holds: a text, or the messages of a conversation."""
    if isinstance(value, str) and field != "messages":
        return value
    if not (isinstance(value, list | tuple) and value):
        or_text = "" if field == "messages" else "text or "
        raise TypeError(f"{field} must be {or_text}a list of chat messages, got {show(value)}.")
    messages = []
    for message in [from_sharegpt(item) for item in value]:
        if not is_message(message):
            raise ValueError(
                f"a chat message needs 'role' and 'content', got {show(message)}. If the list "
                "holds several prompts, put each on a line of its own; if turns, name it 'turns'."
            )
        messages.append(message)
    return [{**message, "role": _checked_role(message["role"])} for message in messages]


def _checked_role(role: object) -> str:
    """Spell a usual role as templates do. Many pass over a message whose role they don't know."""
    if not isinstance(role, str):
        raise TypeError(f"a message's role must be text, got {show(role)}.")
    spelling = role_name(role)
    return spelling if spelling in _USUAL_ROLES else role


def with_system_message(content: str | list[Message], system: str) -> list[Message]:
    """Return a text or a conversation as a conversation that starts with this system message."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    system_message = {"role": "system", "content": system}
    if messages[0] == system_message:
        return messages
    if messages[0]["role"] == "system":
        raise ValueError("it has both 'system' and another system message. Keep one.")
    return [system_message, *messages]
