"""Noticing a multiple-choice set that is being marked without the ``choices`` option."""

import collections
from collections.abc import Mapping, Sequence
from string import ascii_uppercase

from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.choices import (
    OfferedChoice,
    as_index,
    as_letter,
    is_text_of,
    read_choices,
)

_USUAL_FIELDS = ("choices", "options", "endings")
# The styles in which an answer can name a choice, as the error words them.
_BY_TEXT = "a choice's text"
_BY_LETTER = "a letter"
_BY_INDEX = "an index"


class ChoiceMismatch:
    """Refuses a run whose replies name choices in one style, and whose right answers in another.

    Replies like "C" against right answers like 2 would all be wrong, with no word of why.
    """

    def __init__(self, answer_field: str, *, only_rows_with_choices: bool) -> None:
        self._answer_field = answer_field
        self._only_rows_with_choices = only_rows_with_choices
        # Each of these is by the style of the right answer.
        self._comparable: collections.Counter[str] = collections.Counter()
        self._mismatched: collections.Counter[str] = collections.Counter()
        self._messages: dict[str, str] = {}

    def add(self, record: Record, right_value: object, answer: object) -> None:
        """Note whether a sample's answer is in a style that could match the right one."""
        field, choices = self._likely_choices(record["metadata"])
        right_styles = _styles_of(right_value, choices)
        if not right_styles or (self._only_rows_with_choices and not choices):
            return
        answer_styles = _styles_of(answer, choices)
        if choices and not answer_styles:  # it says nothing either way
            return
        right_style = min(right_styles)
        # A mere number is too common an answer to show that the reply names a choice.
        names_a_choice = _BY_LETTER in answer_styles or _BY_TEXT in answer_styles
        if not names_a_choice or right_styles & answer_styles:
            self._comparable[right_style] += 1
            return
        self._mismatched[right_style] += 1
        self._messages.setdefault(
            right_style,
            f"the right answer of the prompt {record['id']!r} is {right_style}, "
            f"{show(right_value)}, and the texts answer with {min(answer_styles)}, like "
            f"{show(str(answer))}. Name the field of the choices (choices, or --choices "
            f"{field or 'FIELD'}), and, if indices count from 1, say so (first_index, or "
            "--first-index 1). For letters, first_index is enough.",
        )

    def check(self) -> None:
        """Raise if most of the samples could not have been right."""
        for style, message in self._messages.items():
            if self._mismatched[style] > self._comparable[style]:
                raise ValueError(message)

    def _likely_choices(
        self, metadata: Mapping[str, object]
    ) -> tuple[str | None, list[OfferedChoice]]:
        """Return the field that most likely holds a row's choices, and those, if there is one."""
        fields = dict(metadata)
        for outer_name, value in metadata.items():
            if isinstance(value, Mapping):  # like ARC's question.choices
                fields |= {
                    f"{outer_name}.{name}": value[name] for name in _USUAL_FIELDS if name in value
                }
        answer_field = self._answer_field.lower().partition(".")[0]
        usual_first = sorted(fields, key=lambda name: not name.lower().endswith(_USUAL_FIELDS))
        for name in usual_first:
            choices = read_choices(fields[name])
            if 2 <= len(choices) <= len(ascii_uppercase) and name.lower() != answer_field:
                return name, choices
        return None, []


def _styles_of(answer: object, choices: Sequence[OfferedChoice]) -> set[str]:
    """Return the styles in which an answer may name a choice. `choices` is empty if unknown."""
    letters = ascii_uppercase[: len(choices)] if choices else "ABCDEFGHIJ"
    highest_index = len(choices) if choices else len(ascii_uppercase)
    styles = set()
    if any(is_text_of(answer, choice) for choice in choices):
        styles.add(_BY_TEXT)
    letter = as_letter(answer)
    if letter is not None and letter in letters:
        styles.add(_BY_LETTER)
    index = as_index(answer)
    if index is not None and index <= highest_index:
        styles.add(_BY_INDEX)
    return styles
