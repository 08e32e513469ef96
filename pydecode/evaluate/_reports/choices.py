"""Multiple choice, where the right answer is an index and a text names a letter or a choice."""

import collections
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from pydecode._inputs.scalars import integer, show
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._reports.final_number import whole_number
from pydecode.evaluate._reports.quantities import Quantity

_MARKUP = re.compile(r"\\(?:boxed|text[a-z]*|math[a-z]+)|[{}*$]")
# "B", "(b)" and "B. mole", but not "A mole" or "(B) or (C)".
_LETTER = re.compile(
    r"[(\[]?([a-zA-Z])[)\]]?[.:]?|\(?([A-Z])[.):]\s(?!(?:or|and) \(?[A-Z]\b).*", re.DOTALL
)
_INDEX = re.compile(r"\s*(\d{1,4})(?:\.0)?\s*")
_OPTION_WORD = re.compile(r"\A(?:option|choice) +(?=\(?\w\w?\b)", re.IGNORECASE)
_USUAL_NAMES = ("choices", "options", "endings")


class Option(NamedTuple):
    """One of a prompt's choices, with its label if the row gives one."""

    text: str
    label: str | None = None
    is_stored_as_text: bool = True


class AnswerKey:
    """Reads right answers as places among the choices, which are in `fields` if any are named."""

    def __init__(self, fields: str | Sequence[str] | None, first_index: int | None) -> None:
        names = [fields] if isinstance(fields, str) else fields
        if names is not None and not (
            isinstance(names, Sequence) and names and all(isinstance(one, str) for one in names)
        ):
            raise TypeError(f"choices must name a field, or several, got {show(fields)}.")
        self._fields = list(names or [])
        self._first = 0 if first_index is None else integer("first_index", first_index, 0, 1)
        self.may_be_texts = bool(self._fields) and first_index is None
        self._are_texts = False

    def survey(self, rows: Iterable[tuple[Record, Any, Sequence[Option]]]) -> None:
        """Decide whether a run's right answers are the choices' texts. One "2" cannot tell."""
        all_are_positions = True
        doubt = None
        for record, value, choices in rows:
            as_text, as_position = _place_of_text(value, choices), self._position(value, choices)
            if as_text is None:
                return
            if as_position is None:
                all_are_positions = False
            elif not is_text_of(choices[as_text].text, choices[as_position]):
                is_of_its_type = isinstance(value, str) == choices[as_text].is_stored_as_text
                if is_of_its_type and choices[as_position].label is None:
                    doubt = doubt or f"{show(value)} of the prompt {record['id']!r}"
        self._are_texts = not all_are_positions
        if all_are_positions and doubt:
            raise ValueError(
                f"the right answer {doubt} is the text of one choice, and the index or letter of "
                "another. If it is the latter, say so with first_index, or --first-index 0 (or 1). "
                "If it is the text, leave out choices where the texts answer with that too, or "
                "else give a judge."
            )

    def choices(self, record: Record, look_up: Callable[[Record, str], Any]) -> list[Option]:
        """Return a prompt's choices. If no field is named, they are only the letters."""
        if not self._fields:
            return [Option(letter) for letter in ascii_uppercase]
        values = [look_up(record, name) for name in self._fields]
        if len(values) > 1:
            return [Option("" if value is None else str(value)) for value in values]
        if not (choices := _as_choices(values[0])):
            raise ValueError(
                f"the {self._fields[0]!r} of the prompt {record['id']!r} is no list of choices: "
                f"{show(values[0])}. Name a list, or a field for each choice; or, where the texts "
                "answer with letters, give only first_index (--first-index)."
            )
        return choices

    def place(self, value: Any, choices: Sequence[Option], record: Record) -> int:
        """Return the place of a right answer: a label, an index, a letter or a choice's text."""
        is_index = _as_index(value) is not None
        place = None if self._are_texts else self._position(value, choices)
        if place is None and (self._are_texts or not is_index):
            place = _place_of_text(value, choices)
        if place is not None:
            return place
        fix = "Name the fields of the right answer and of its choices"
        if is_index:
            fix = f"If the first choice is {1 - self._first}, say so with first_index, or with "
            fix += f"--first-index {1 - self._first}. If all right answers are the choices' texts, "
            fix += "give no first index"
        raise ValueError(
            f"the right answer {show(value)} of the prompt {record['id']!r} is none of its "
            f"choices, {self._first} to {len(choices) - 1 + self._first}. {fix}."
        )

    def place_numbered(self, answer: object, choices: Sequence[Option], right: Any) -> int | None:
        """Return the place that a reply gives by number: as `right` counts, or else from 1."""
        text = _bare(str(answer))
        number = _as_index(_OPTION_WORD.sub("", text).strip("()"))
        if number is None:
            return None
        has_values = any(whole_number(choice.text, units=True) for choice in choices)
        if has_values and not _OPTION_WORD.match(text):
            return None  # it is a value that is not on offer
        has_labels = any(choice.label for choice in choices)
        is_index = _as_index(right) is not None and not self._are_texts and not has_labels
        place = number - (self._first if is_index else 1)
        return place if 0 <= place < len(choices) else None

    def _position(self, value: Any, choices: Sequence[Option]) -> int | None:
        """Return the place of a right answer that is a label, an index or a letter."""
        index = _as_index(value)
        if index is None or str(index) in [choice.label for choice in choices]:
            return place_named(str(value if index is None else index).strip(), choices)
        place = index - self._first
        return place if 0 <= place < len(choices) else None


def place_named(answer: object, choices: Sequence[Option]) -> int | None:
    """Return the place of the choice whose label or letter this is. "E. coli" may be its text."""
    if " " in str(answer) and any(is_text_of(answer, choice) for choice in choices):
        return None
    name = _letter(answer) or str(answer).strip("(). ")
    labels = [choice.label and choice.label.upper() for choice in choices]
    if name.upper() in labels:
        return labels.index(name.upper())
    letters = list(ascii_uppercase[: len(choices)])
    return letters.index(name) if name in letters else None


def is_text_of(answer: object, choice: Option) -> bool:
    """Say whether an answer is a choice's own words, or its number."""
    if isinstance(answer, Quantity):
        number = whole_number(choice.text, units=True)
        return number is not None and number.matches(answer)
    return _bare(str(answer)) == _bare(choice.text)


class IndexWatch:
    """Refuses a run whose texts name choices in one way, and whose right answers in another.

    With `needs_choices`, a number is taken for an index only in a row that lists choices.
    """

    def __init__(self, answer_field: str, *, needs_choices: bool) -> None:
        self._answer_field, self._needs_choices = answer_field, needs_choices
        self._counts: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._messages: dict[str, str] = {}

    def add(self, record: Record, expected: Any, answer: object) -> None:
        """Note whether a sample's answer is of a kind that could match the right one."""
        field, choices = next(self._lists_in(record["metadata"]), (None, []))
        right_ways = _ways(expected, choices)
        if not right_ways or (self._needs_choices and not choices):
            return
        given_ways = _ways(answer, choices)
        if choices and not given_ways:  # it says nothing either way
            return
        cannot_match = bool(given_ways - {"an index"}) and not right_ways & given_ways
        way = min(right_ways)
        self._counts[way, cannot_match] += 1
        if cannot_match:
            named = f"--choices {field}" if field else "--choices FIELD"
            self._messages.setdefault(
                way,
                f"the right answer of the prompt {record['id']!r} is {way}, {show(expected)}, and "
                f"the texts answer with {min(given_ways)}, like {show(str(answer))}. Name the "
                f"field of the choices (choices, or {named}), and, if indices count from 1, say "
                "so (first_index, or --first-index 1). For letters, first_index is enough.",
            )

    def check(self) -> None:
        """Raise if most of the samples could not have been right."""
        for way, message in self._messages.items():
            if self._counts[way, True] > self._counts[way, False]:
                raise ValueError(message)

    def _lists_in(self, metadata: Mapping[str, Any]) -> Iterator[tuple[str, list[Option]]]:
        """Yield the fields that may hold the choices, the likeliest first."""
        fields = dict(metadata)
        for outer, value in metadata.items():
            if isinstance(value, Mapping):
                fields |= {f"{outer}.{name}": value[name] for name in _USUAL_NAMES if name in value}
        for name in sorted(fields, key=lambda name: not name.lower().endswith(_USUAL_NAMES)):
            choices = _as_choices(fields[name])
            is_the_answer = name.lower() == self._answer_field.lower().partition(".")[0]
            if 2 <= len(choices) <= len(ascii_uppercase) and not is_the_answer:
                yield name, choices


def _ways(answer: object, choices: Sequence[Option]) -> set[str]:
    """Return the ways in which this may name a choice."""
    most, index = len(choices or ascii_uppercase), _as_index(answer)
    letter = _letter(answer)
    ways = {
        "a choice's text": any(is_text_of(answer, choice) for choice in choices),
        "a letter": letter is not None and letter in ascii_uppercase[: len(choices) or 10],
        "an index": index is not None and index <= most,
    }
    return {way for way, applies in ways.items() if applies}


def _as_choices(value: Any) -> list[Option]:
    """Read a list of texts, ARC's texts and labels in either layout, or texts by their labels."""
    if isinstance(value, str) and value.startswith(("[", "{")):  # a cell of a CSV file
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        texts, labels = value.get("text"), value.get("label")
        if isinstance(texts, list) and isinstance(labels, list):
            pairs = list(zip(texts, labels, strict=False))
        elif all(len(label) == 1 for label in value):
            pairs = [(text, label) for label, text in sorted(value.items()) if text is not None]
        else:
            return []
    elif isinstance(value, list):
        pairs = [
            (one.get("text"), one.get("label")) if isinstance(one, Mapping) else (one, None)
            for one in value
        ]
    else:
        return []
    if not all(isinstance(text, str | int | float) for text, _ in pairs):
        return []
    return [
        Option(str(text), None if label is None else str(label), isinstance(text, str))
        for text, label in pairs
    ]


def _as_index(value: object) -> int | None:
    digits = _INDEX.fullmatch(str(value))
    return int(digits[1]) if digits else None


def _letter(answer: object) -> str | None:
    letter = _LETTER.fullmatch(_OPTION_WORD.sub("", _MARKUP.sub("", str(answer)).strip()))
    return (letter[1] or letter[2]).upper() if letter else None


def _bare(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).casefold().split()).removesuffix(".")


def _place_of_text(value: Any, choices: Sequence[Option]) -> int | None:
    text = str(value).strip()
    answer = text if isinstance(value, str) else whole_number(text) or text
    return next((place for place, one in enumerate(choices) if is_text_of(answer, one)), None)
