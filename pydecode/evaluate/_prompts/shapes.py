"""Finding a row's prompt, and rewriting the shapes that prompt sets are published in as plain rows.

A plain row has its prompt in one field, as a text or as messages with `role` and `content`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from pydecode._inputs import json_files
from pydecode._inputs.scalars import plain, show, suggest
from pydecode.evaluate._prompts.fields import (
    CsvRow,
    RowFields,
    field_name,
    field_of,
    listed,
    names_in,
    outer_names,
)
from pydecode.evaluate._prompts.messages import from_sharegpt, is_sharegpt
from pydecode.evaluate._prompts.openai_batch import fields_of_body
from pydecode.evaluate._prompts.template import Template

PROMPT_FIELDS = ("prompt", "messages", "text")
# In a row with none of those, these hold the prompt: in ShareGPT, MT-Bench and OpenAI's batches.
_PUBLISHED_FIELDS = ("conversations", "turns", "body")
_TEXT_ENDPOINTS = ("completions", "responses")


class PlainRow(NamedTuple):
    """A row's fields, the user's turns after the first, and whether it wants no chat template."""

    fields: RowFields
    later_turns: tuple[str, ...] = ()
    is_raw: bool = False


class PromptFinder:
    """Finds a row's prompt: in the usual fields, in the one that is named, or by a template.

    Attributes
    ----------
    fields : tuple of str
        Where a plain row may hold its prompt, the preferred field first.
    columns : tuple of str
        A row as it is given, or a table's header, must have one of these.
    is_given : bool
        The user has said what the prompt is, by a field or a template.
    is_optional : bool
        A row may lack one, since only programs read the rows.
    """

    def __init__(
        self, field: str | None = None, template: str | None = None, *, only_programs: bool = False
    ) -> None:
        if field is not None and template is not None:
            raise ValueError("prompt_field and template both say what the prompt is. Keep one.")
        if not isinstance(field, str | None):
            raise TypeError(f"prompt_field must be a field's name, as text, got {show(field)}.")
        self.is_given = field is not None or template is not None
        self.is_optional = only_programs and not self.is_given
        self._named_field = field
        self._template = None if template is None else Template(template)
        self.fields = PROMPT_FIELDS if field is None else (field_name(field),)
        if self._template is not None:
            self.columns = self._template.names
        elif field is not None:
            self.columns = self.fields
        else:
            self.columns = PROMPT_FIELDS + _PUBLISHED_FIELDS

    def plain_row(self, row: object) -> PlainRow:
        """Return a row with its prompt in one of `fields`. One that has no prompt passes."""
        if self._template is not None:
            return PlainRow(_with_filled_template(row, self._template))
        if not isinstance(row, Mapping):
            return PlainRow({self.fields[0]: row})
        if self._named_field is not None and _leads_into_a_field(self._named_field, row):
            row = _with_inner_field(row, self._named_field)
        return self._from_published_shape(row)

    def _from_published_shape(self, row: RowFields) -> PlainRow:
        # The row's own spelling of each field that it fills.
        key_of = {field_name(str(key)): key for key, value in row.items() if value is not None}
        column = next((column for column in self.columns if column in key_of), None)
        if column is None or (column == "body" and "custom_id" not in key_of):
            return PlainRow(row)
        value = plain(row[key_of[column]])
        if column in self.fields:
            if not _has_published_shape(column, value):
                return PlainRow(row)
            prompt_field = column
        else:
            prompt_field = self.fields[0]
            if isinstance(row, CsvRow):
                with json_files.blame(f"the cell of {column}"):
                    value = json_files.parse(value)

        if column == "body":
            return _from_batch_request(row, key_of, value)
        if not (isinstance(value, list | tuple) and value):
            raise TypeError(f"{column} must be a list that is not empty, got {show(value)}.")
        other_fields = _without(row, [key_of[column]])
        if column == "turns":
            return _from_turns(value, other_fields, prompt_field)
        return _from_sharegpt_conversation(value, other_fields, prompt_field)


def _has_published_shape(field: str, value: object) -> bool:
    """Say whether a field of prompts holds more than a text or plain messages."""
    first_item = value[0] if isinstance(value, list | tuple) and value else None
    if first_item is None or (isinstance(first_item, Mapping) and "role" in first_item):
        return False
    return field == "turns" or is_sharegpt(first_item)


def _from_turns(turns: Sequence[object], fields: dict[Any, Any], prompt_field: str) -> PlainRow:
    """Add the first of MT-Bench's turns to a row's other fields, as its prompt."""
    first_turn, *later_turns = [_text_of_turn(turn) for turn in turns]
    if later_turns:
        fields[prompt_field] = [{"role": "user", "content": first_turn}]
    else:
        fields[prompt_field] = first_turn
    return PlainRow(fields, tuple(later_turns))


def _text_of_turn(turn: object) -> str:
    text = turn
    if isinstance(turn, Mapping) and turn.get("role", "user") == "user":
        text = turn.get("content")
    if not isinstance(text, str):
        raise TypeError(f"each of turns must be what the user says, as text, got {show(turn)}.")
    return text


def _from_sharegpt_conversation(
    conversation: Sequence[Any], fields: dict[Any, Any], prompt_field: str
) -> PlainRow:
    """Add a conversation to a row's other fields. Its final answer becomes the `reference`."""
    messages = [from_sharegpt(message) for message in conversation]
    fields[prompt_field] = messages
    last = messages[-1]
    if len(messages) > 1 and isinstance(last, Mapping) and last.get("role") == "assistant":
        messages.pop()
        answer = conversation[-1]  # as it was written: a function call stays JSON text
        reference = answer["value"] if is_sharegpt(answer) else answer.get("content")
        _add_metadata(fields, {"reference": reference})
    return PlainRow(fields)


def _from_batch_request(row: RowFields, key_of: Mapping[str, object], body: Any) -> PlainRow:
    """Read a line of OpenAI's batch format, for chat, for completions or for responses."""
    if "url" in key_of:
        url = row[key_of["url"]]
        if not str(url).rstrip("/ ").endswith(_TEXT_ENDPOINTS):
            raise ValueError(
                f"this is a request to {show(url)}, which generates no text. Remove it."
            )
    from_body = fields_of_body(body)
    envelope = [key_of[name] for name in ("custom_id", "method", "url", "body") if name in key_of]
    beside_body = _without(row, envelope)
    if "id" in key_of:  # the line's id is data, since custom_id names the prompt
        _add_metadata(from_body, {"id": beside_body.pop(key_of["id"])})
    for key in beside_body.keys() & from_body.keys():
        _merge_field(from_body, key, beside_body[key])
    fields = {**beside_body, **from_body, "id": row[key_of["custom_id"]]}
    return PlainRow(fields, is_raw="prompt" in body and "messages" not in body)


def _merge_field(fields: dict[str, Any], key: str, value: object) -> None:
    """Merge a second value into a field. Refuse one that contradicts the first."""
    if key == "metadata":
        _add_metadata(fields, value if isinstance(value, Mapping) else {key: value})
    elif key == "settings" and isinstance(value, Mapping):
        for name, setting in value.items():
            if setting is not None and fields[key].setdefault(name, setting) != setting:
                raise json_files.given_twice(name)
    elif value != fields[key]:
        raise json_files.given_twice(key)


def _with_filled_template(row: object, template: Template) -> RowFields:
    if isinstance(row, str):
        return {"prompt": template.filled({"prompt": row, "text": row})}
    if not isinstance(row, Mapping):
        raise TypeError(f"a template needs a text or a row with fields, got {show(row)}.")
    fields = _moved_to_metadata(row, [*template.names, *PROMPT_FIELDS])
    fields["prompt"] = template.filled(row)
    return fields


def _leads_into_a_field(name: str, row: RowFields) -> bool:
    """Say whether a name has a dot, and is not simply one of the row's keys."""
    return "." in name and field_name(name) not in map(field_name, names_in(row))


def _with_inner_field(row: RowFields, name: str) -> RowFields:
    """Return a row that has the field which a dotted name leads to under that whole name."""

    def missing(part: str, names: list[str]) -> ValueError:
        return ValueError(
            f"the field of prompts is {show(name)}, and {show(part)} is not among the fields "
            f"{listed(names)}.{suggest(part, names)}"
        )

    fields = _moved_to_metadata(row, [name])
    fields[name] = field_of(row, name, missing)
    return fields


def _moved_to_metadata(row: RowFields, names: list[str]) -> dict[Any, Any]:
    """Return a row in which the fields that these names read are metadata, and so do not act."""
    # A name that leads into one of these two leaves the rest of it what it is.
    names_to_move = (outer_names(names) - {"settings", "metadata"}) | set(names)
    names_to_move.discard("id")
    keys = [key for key in row if field_name(str(key)) in names_to_move]
    fields = _without(row, keys)
    _add_metadata(fields, {str(key): row[key] for key in keys})
    return fields


def _without(row: RowFields, keys: Collection[object]) -> dict[Any, Any]:
    """Return a copy of a row without these keys. A CSV row stays one."""
    fields = {key: value for key, value in row.items() if key not in keys}
    return CsvRow(fields, row.names) if isinstance(row, CsvRow) else fields


def _add_metadata(fields: dict[Any, Any], additions: RowFields) -> None:
    """Add to a row's `metadata`, where a name has no effect. What is there already wins."""
    metadata = fields.get("metadata")
    if metadata is None:
        metadata = {}
    elif not isinstance(metadata, Mapping):
        metadata = {"metadata": metadata}
    fields["metadata"] = {**additions, **metadata}
