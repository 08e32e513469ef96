"""The fields of a record's prompt that hold its right answers and its choices."""

from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._prompts.fields import field_of, listed
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.marks import as_answer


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

    Any item of a list is right. In a conversation, the list has one item for each turn, and a
    program's record is marked against the last.
    """
    value = prompt_field(record, field)
    turn = record.get("turn") or record.get("last_turn")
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


def references(record: Record, field: str) -> tuple[str, ...]:
    """Return the texts that a metric compares a reply with, laid out as right values are."""
    return tuple(map(str, right_values(record, field)))
