"""A prompt's choices, and the ways to name one: by index, letter, label or text.

A choice's *position* counts from 0. An *index* is a number as a right answer or a reply gives it,
which may count from 1.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from pydecode.evaluate._reports.lone_number import exact_number
from pydecode.evaluate._reports.quantities import Quantity

_MARKUP = re.compile(r"\\(?:boxed|text[a-z]*|math[a-z]+)|[{}*$]")
_LETTER = re.compile(
    r"""[(\[]? (?P<alone>[a-zA-Z]) [)\]]? [.:]?  # B, (b)
    # "B. mole", but not "A mole" or "(B) or (C)"
    | \(? (?P<leading>[A-Z]) [.):] \s (?! (?:or|and)\ \(?[A-Z]\b ) .*""",
    re.VERBOSE | re.DOTALL,
)
_INDEX = re.compile(r"\s*(\d{1,4})(?:\.0)?\s*")  # a table may have turned 2 into 2.0
# The first word of "Option 3" or "choice (B)".
OPTION_WORD = re.compile(r"\A(?:option|choice) +(?=\(?\w\w?\b)", re.IGNORECASE)


class OfferedChoice(NamedTuple):
    """One of a prompt's choices, with its label if the row gives one."""

    text: str
    label: str | None = None
    is_stored_as_text: bool = True  # and not as a number


def read_choices(value: object) -> list[OfferedChoice]:
    """Return the choices that a field holds. There are none if it holds anything else."""
    if isinstance(value, str) and value.startswith(("[", "{")):  # a cell of a CSV file
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    choices = []
    for text, label in _texts_with_labels(value):
        if not isinstance(text, str | int | float):
            return []
        choice = OfferedChoice(
            text=str(text),
            label=None if label is None else str(label),
            is_stored_as_text=isinstance(text, str),
        )
        choices.append(choice)
    return choices


def _texts_with_labels(value: object) -> list[tuple[object, object]]:
    """Read each layout that published sets have."""
    if isinstance(value, list):  # ["cat", "dog"], or [{"text": "cat", "label": "A"}]
        return [
            (item.get("text"), item.get("label")) if isinstance(item, Mapping) else (item, None)
            for item in value
        ]
    if not isinstance(value, Mapping):
        return []
    texts = value.get("text")
    labels = value.get("label")
    if isinstance(texts, list) and isinstance(labels, list):  # {"text": ["cat"], "label": ["A"]}
        return list(zip(texts, labels, strict=False))
    if all(len(label) == 1 for label in value):  # {"A": "cat", "B": "dog"}
        return [(text, label) for label, text in sorted(value.items()) if text is not None]
    return []


def position_by_name(answer: object, choices: Sequence[OfferedChoice]) -> int | None:
    """Return the position of the choice whose label or letter this is."""
    if " " in str(answer) and any(is_text_of(answer, choice) for choice in choices):
        return None  # "E. coli" is a choice's text, and not the letter E
    name = as_letter(answer) or str(answer).strip("(). ")
    for position, choice in enumerate(choices):
        if choice.label is not None and choice.label.upper() == name.upper():
            return position
    letters = list(ascii_uppercase[: len(choices)])
    return letters.index(name) if name in letters else None


def is_text_of(answer: object, choice: OfferedChoice) -> bool:
    """Say whether an answer is a choice's own words, or its number."""
    if isinstance(answer, Quantity):
        number = exact_number(choice.text, units=True)
        return number is not None and number.matches(answer)
    return normalised(str(answer)) == normalised(choice.text)


def as_index(value: object) -> int | None:
    """Return the small whole number that a value is or spells."""
    match = _INDEX.fullmatch(str(value))
    return None if match is None else int(match[1])


def as_letter(answer: object) -> str | None:
    """Return the letter that an answer picks, as a capital."""
    text = _MARKUP.sub("", str(answer)).strip()
    match = _LETTER.fullmatch(OPTION_WORD.sub("", text))
    return None if match is None else (match["alone"] or match["leading"]).upper()


def normalised(text: str) -> str:
    """Return a text without its markup, case, extra spaces and full stop."""
    words = _MARKUP.sub("", text).casefold().split()
    return " ".join(words).removesuffix(".")
