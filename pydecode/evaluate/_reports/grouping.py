"""The ``by`` option: the fields whose values split a config's samples into rows."""

import json
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydecode._inputs.scalars import show, suggest
from pydecode.evaluate._prompts.fields import field_of, listed
from pydecode.evaluate._records.schema import Record, StoredConfig

FieldValue = bool | int | float | str | None
# Where a field is looked for. A qualified name starts with one of the others: "record.index".
_PLACES = ("metadata", "record", "settings", "qualified")
_ABSENT = object()
_MISSING_LABEL = "(none)"
_LARGEST_EXACT_FLOAT = 2**53


class GroupValue(NamedTuple):
    """A field's value, in a form that sorts among those of any type, and in which True is not 1."""

    rank: int
    number: float
    value: FieldValue


GroupValues = tuple[GroupValue, ...]  # one for each field


class Grouping:
    """Finds each record's values of some fields. Call `survey` first."""

    def __init__(self, by: str | Sequence[str] | None = None) -> None:
        names = [] if by is None else [by] if isinstance(by, str) else by
        if not (isinstance(names, Sequence) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"by must name a field, or several, got {show(by)}.")
        self.names: list[str] = list(dict.fromkeys(names))
        self._places: dict[str, str] = {}

    def survey(self, records: Iterable[Record], configs: Mapping[str, StoredConfig]) -> None:
        """Decide where each field is: the first of `_PLACES` where any record has it."""
        if not self.names:
            return
        ranks: dict[str, int] = {}
        known_names: dict[str, None] = {}
        for record in records:
            places = _places_in(record, configs)
            known_names |= dict.fromkeys([*record["metadata"], *record])
            for name in self.names:
                _refuse_two_meanings(name, record)
                for rank, place in enumerate(_PLACES[: ranks.get(name)]):
                    if _value_in(places[place], name) is not _ABSENT:
                        ranks[name] = rank
                        break
        for name in self.names:
            if name in ranks:
                self._places[name] = _PLACES[ranks[name]]
            elif known_names:  # a file without records is refused later
                raise ValueError(
                    f"no prompt or record has a field {show(name)} to split by. They have "
                    f"{listed(list(known_names))}.{suggest(name, known_names)}"
                )

    def values_of(self, record: Record, configs: Mapping[str, StoredConfig]) -> GroupValues:
        """Return the value of each field. A record that lacks one has None for it."""
        if not self.names:
            return ()
        places = _places_in(record, configs)
        values = [_value_in(places[self._places[name]], name) for name in self.names]
        return tuple(map(_group_value, values))

    def refuse_clash(self, columns: Iterable[str]) -> None:
        """Refuse a field that has the name of one of a table's other columns, or looks like it."""
        taken = set(columns)
        for name in self.names:
            is_like_an_error = name.endswith("_se") and name[:-3] in {*taken, *self.names}
            if name in taken or is_like_an_error:
                raise ValueError(
                    f"the table has a column {show(name)} of its own. To split by the field of "
                    f"that name, write {show(f'{self._places[name]}.{name}')}."
                )


def _places_in(record: Record, configs: Mapping[str, StoredConfig]) -> dict[str, Mapping[str, Any]]:
    """Return the fields that each of `_PLACES` has for a record."""
    places: dict[str, Mapping[str, Any]] = {
        "metadata": record["metadata"],
        "record": _top_level(record),
        "settings": configs.get(record["config"], {}) | record["settings"],
    }
    return {**places, "qualified": places}


def _top_level(record: Record) -> dict[str, object]:
    return {key: value for key, value in record.items() if key not in ("metadata", "settings")}


def _value_in(fields: Mapping[str, Any], name: str) -> object:
    try:
        return field_of(fields, name, missing=lambda *_: KeyError(name))
    except KeyError:
        return _ABSENT


def _refuse_two_meanings(name: str, record: Record) -> None:
    """Refuse a name that the prompt and its record both have, with different values."""
    of_prompt = _value_in(record["metadata"], name)
    if of_prompt is _ABSENT:
        return
    of_record = _value_in(_top_level(record), name)
    values = {_group_value(of_prompt), _group_value(of_record)} - {_group_value(None)}
    if len(values) > 1:
        raise ValueError(
            f"the prompt {record['id']!r} has {show(of_prompt)} for {show(name)}, and its record "
            f"has {show(of_record)}. Split by {show(f'metadata.{name}')} or by "
            f"{show(f'record.{name}')}."
        )


def _group_value(value: object) -> GroupValue:
    """Sort False and True first, then numbers, then texts, and last what is missing."""
    if isinstance(value, bool):
        return GroupValue(0, value, value)
    if isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
        value = int(value)  # a table makes 2.0 of 2
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return GroupValue(1, value, value)
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or value is _ABSENT or is_nan or not str(value).strip():
        return GroupValue(3, 0, None)
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False, sort_keys=True)
    text = unicodedata.normalize("NFC", str(value))  # the two spellings of an accent look alike
    return GroupValue(2, _number_in(text), text)


def _number_in(text: str) -> float:
    """Return where a text sorts. All that a CSV file holds is text, yet "2" comes before "10"."""
    try:
        number = float(text)
    except ValueError:
        return math.inf
    return math.inf if math.isnan(number) else number


def labels_of(values: Sequence[object]) -> list[str]:
    """Spell one field's column. Texts are quoted if two values would else look alike."""
    texts = {value for value in values if isinstance(value, str)}
    others = {_label(value) for value in values if not isinstance(value, str)}
    must_quote = any(text in others or text != text.strip() for text in texts)
    return [
        repr(value) if must_quote and isinstance(value, str) else _label(value) for value in values
    ]


def _label(value: object) -> str:
    return _MISSING_LABEL if _group_value(value).value is None else str(value)
