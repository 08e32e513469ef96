"""Rows in the shapes that prompt sets are published in, rewritten as plain ones."""

import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.scalars import plain, show, suggest
from pydecode.evaluate._prompts.fields import (
    Cells,
    field_name,
    field_of,
    listed,
    names_in,
    outer_names,
)
from pydecode.evaluate._prompts.files import is_sharegpt
from pydecode.evaluate._prompts.openai_batch import fields_of_body, message_of_calls
from pydecode.evaluate._prompts.template import Template

PROMPT_FIELDS = ("prompt", "messages", "text")
# These hold the prompt of a row that has none of those.
_SHAPES = ("conversations", "turns", "body")
_SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
# Beside `from` and `value`, these are for the chat template.
_MESSAGE_KEYS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
_ENDPOINTS = ("completions", "responses")

Fields = Mapping[Any, Any]


class PlainRow(NamedTuple):
    """A row's fields, the user's `later` turns, and whether it asks for no chat template."""

    fields: Fields
    later: tuple[str, ...] = ()
    is_raw: bool = False


class Shape:
    """How a row's prompt is found: in the usual `fields`, in a named one, or by a template.

    A table's header must have one of `columns`.
    """

    def __init__(self, field: str | None = None, template: str | None = None) -> None:
        if field is not None and template is not None:
            raise ValueError("prompt_field and template both say what the prompt is. Keep one.")
        if not isinstance(field, str | None):
            raise TypeError(f"prompt_field must be a field's name, as text, got {show(field)}.")
        self._field = field
        self._template = None if template is None else Template(template)
        self.fields = PROMPT_FIELDS if field is None else (field_name(field),)
        self.columns = (*self.fields, *_SHAPES) if field is None else self.fields
        if self._template is not None:
            self.columns = self._template.names

    def plain(self, row: Any) -> PlainRow:
        """Return a row with its prompt in one of `fields`."""
        if self._template is not None:
            return PlainRow(_templated(row, self._template))
        own = self.fields[0]
        if not isinstance(row, Mapping):
            return PlainRow({own: row})
        if self._field is not None and "." in own and own not in map(field_name, names_in(row)):
            row = _with_inner_field(row, self._field)
        keys = {field_name(str(key)): key for key, value in row.items() if value is not None}
        name = next(filter(keys.__contains__, self.columns), None)
        if name is None or (name == "body" and "custom_id" not in keys):
            return PlainRow(row)
        value = plain(row[keys[name]])
        if isinstance(row, Cells) and name not in self.fields:
            with json_files.blame(f"the cell of {name}"):
                value = json_files.parse(value)
        if name in self.fields and not _is_published(name, value):
            return PlainRow(row)
        if name == "body":
            request = _request(row, keys, value)
            return PlainRow(request, is_raw="prompt" in value and "messages" not in value)
        own = name if name in self.fields else own
        if not (isinstance(value, list | tuple) and value):
            raise TypeError(f"{name} must be a list that is not empty, got {show(value)}.")
        rest = _without(row, keys[name])
        if name == "turns":
            first, *later = map(_turn, value)
            rest[own] = [{"role": "user", "content": first}] if later else first
            return PlainRow(rest, tuple(later))
        rest[own] = messages = list(map(as_message, value))
        last = messages[-1]
        if len(messages) > 1 and isinstance(last, Mapping) and last.get("role") == "assistant":
            messages.pop()
            said = value[-1]
            reference = said["value"] if is_sharegpt(said) else said.get("content")
            _add_data(rest, {"reference": reference})
        return PlainRow(rest)


def _is_published(name: str, value: Any) -> bool:
    """Say whether a field of prompts holds more than a text or plain messages."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    is_plain = first is None or (isinstance(first, Mapping) and "role" in first)
    return is_sharegpt(first) or (name == "turns" and not is_plain)


def role_name(role: str) -> str:
    """Spell a speaker as the code does: ``Human:`` is ``human``."""
    return unicodedata.normalize("NFKC", role).strip(" .:").lower()


def as_message(message: Any) -> Any:
    """Return one of ShareGPT's messages as a chat template takes it. Anything else passes."""
    if not is_sharegpt(message):
        return message
    speaker = message["from"]
    if isinstance(speaker, str) and role_name(speaker) == "function_call":
        return message_of_calls(message["value"])
    role = _SPEAKERS.get(role_name(speaker), speaker) if isinstance(speaker, str) else speaker
    kept = {key: message[key] for key in _MESSAGE_KEYS if message.get(key) is not None}
    return {"role": role, "content": message["value"], **kept}


def _turn(turn: Any) -> str:
    is_users = isinstance(turn, Mapping) and turn.get("role", "user") == "user"
    if not isinstance(text := turn.get("content") if is_users else turn, str):
        raise TypeError(f"each of turns must be what the user says, as text, got {show(turn)}.")
    return text


def _without(row: Fields, *keys: Any) -> dict[Any, Any]:
    rest = {key: value for key, value in row.items() if key not in keys}
    return Cells(rest, row.names) if isinstance(row, Cells) else rest


def _add_data(row: dict[Any, Any], data: Fields) -> None:
    """Put fields where they are only carried along, whatever their names."""
    own = row.get("metadata")
    if own is not None and not isinstance(own, Mapping):
        own = {"metadata": own}
    row["metadata"] = {**data, **(own or {})}


def _templated(row: Any, template: Template) -> Fields:
    if isinstance(row, str):
        return {"prompt": template.filled({"prompt": row, "text": row})}
    if not isinstance(row, Mapping):
        raise TypeError(f"a template needs a text or a row with fields, got {show(row)}.")
    rest = _as_data(row, [*template.names, *PROMPT_FIELDS])
    rest["prompt"] = template.filled(row)
    return rest


def _with_inner_field(row: Fields, name: str) -> Fields:
    """Return a row that has the field which a dotted name leads to as one of its own."""

    def missing(part: str, names: list[str]) -> ValueError:
        return ValueError(
            f"the field of prompts is {show(name)}, and {show(part)} is not among the fields "
            f"{listed(names)}.{suggest(part, names)}"
        )

    rest = _as_data(row, [name])
    rest[name] = field_of(row, name, missing)
    return rest


def _as_data(row: Fields, names: list[str]) -> dict[Any, Any]:
    """Return a row in which the fields that these names read are only carried along."""
    # A name that leads into one of these two leaves the rest of it what it is.
    is_data = (outer_names(names) - {"settings", "metadata"}) | set(names)
    is_data.discard("id")
    data = {str(key): value for key, value in row.items() if field_name(str(key)) in is_data}
    rest = _without(row, *(key for key in row if str(key) in data))
    _add_data(rest, data)
    return rest


def _request(row: Fields, keys: Mapping[str, Any], body: Any) -> Fields:
    """Read a line of OpenAI's batch format, for chat, for completions or for responses."""
    if "url" in keys and not str(url := row[keys["url"]]).rstrip("/ ").endswith(_ENDPOINTS):
        raise ValueError(f"this is a request to {show(url)}, which generates no text. Remove it.")
    flat = fields_of_body(body)
    used = (keys[name] for name in ("custom_id", "method", "url", "body") if name in keys)
    rest = _without(row, *used)
    if "id" in keys:  # the line's own, beside that of the request
        _add_data(flat, {"id": rest.pop(keys["id"])})
    for key in rest.keys() & flat.keys():
        if key == "metadata":
            _add_data(flat, rest[key] if isinstance(rest[key], Mapping) else {key: rest[key]})
        elif key == "settings" and isinstance(rest[key], Mapping):
            for name, value in rest[key].items():
                if value is not None and flat[key].setdefault(name, value) != value:
                    raise json_files.given_twice(name)
        elif rest[key] != flat[key]:
            raise json_files.given_twice(key)
    return {**rest, **flat, "id": row[keys["custom_id"]]}
