"""The fields of a record's prompt that hold its right answers and its choices."""

import re

from pydecode._inputs import json_files
from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._prompts.fields import field_of, listed
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.marks import as_answer

_LIST_OF_TEXTS = re.compile(r"""\s*\[[\s\[]*["'].*["'][\s\]]*\]\s*""", re.DOTALL)


def prompt_field(record: Record, field: str) -> object:
    """Return a field of the prompt's row, or raise an error that lists those that it has."""

    def missing(name: str, names: list[str]) -> ValueError:
        fix = suggest(name, names) or " Name a field that every prompt has."
        return ValueError(
            f"the prompt {record['id']!r} has no {field!r}, but {listed(names)}.{fix}"
        )

    return field_of(record["metadata"], field, missing)


def right_values(record: Record, field: str) -> list[object]:
    """Return the values that count as right, as the prompt's row has them. There is at least one.

    Any item of a list is right. In a conversation, the list has one item for each turn.
    """
    return _items_of_turn(prompt_field(record, field), record, field)


def references(record: Record, field: str) -> tuple[str, ...]:
    """Return the texts that a metric compares a reply with. They are laid out as right values are.

    A cell of a CSV file holds several as a JSON list.
    """
    value = prompt_field(record, field)
    if isinstance(value, str) and _LIST_OF_TEXTS.fullmatch(value):
        try:
            value = json_files.parse(value)
        except ValueError:
            raise ValueError(
                f"the {field!r} of the prompt {record['id']!r} looks like a list, but is not JSON: "
                f'{show(value)}. Write it as ["one reference", "another"].'
            ) from None
    return tuple(map(str, _items_of_turn(value, record, field)))


def _items_of_turn(value: object, record: Record, field: str) -> list[object]:
    turn = record.get("turn")
    if isinstance(value, list) and turn:
        value = value[turn - 1] if turn <= len(value) else None
    items = value if isinstance(value, list) else [value]
    values = [
        item for item in items if not isinstance(item, dict | list) and as_answer(item) is not None
    ]
    if values:
        return values
    fix = "Name another field"
    if isinstance(value, dict):
        example_key = next(iter(value), "text")
        fix = f"Name a part of it, like '{field}.{example_key}'"
    raise ValueError(
        f"the {field!r} of the prompt {record['id']!r} holds no answer: {show(value)}. {fix}, or "
        "give a judge."
    )
