"""Which choice a prompt's right answer names, under ``choices`` or ``first_index``."""

from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from pydecode._inputs.scalars import integer, show
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.choices import (
    OPTION_WORD,
    OfferedChoice,
    as_index,
    is_text_of,
    normalised,
    position_by_name,
    read_choices,
)
from pydecode.evaluate._reports.lone_number import exact_number
from pydecode.evaluate._reports.prompt_fields import prompt_field, right_values


class AnswerKey:
    """Reads right answers as positions among the choices, which `fields` holds if it is given."""

    def __init__(self, fields: str | Sequence[str] | None, first_index: int | None) -> None:
        self._fields = _checked_fields(fields)
        self._first_index = 0 if first_index is None else integer("first_index", first_index, 0, 1)
        # Whether the right answers may be the choices' texts, and whether `survey` found them so.
        self.may_be_texts = bool(self._fields) and first_index is None
        self._are_texts = False

    def survey(self, records: Iterable[Record], answer_field: str) -> None:
        """Decide whether a run's right answers are the choices' texts.

        A "2" among the choices "1", "2" and "5" may be a text or an index. The reading that fits
        every record counts. If both do, and they pick different choices, the run is refused.
        """
        all_fit_as_references = True
        ambiguous_example = None
        for record in records:
            values = right_values(record, answer_field)
            choices = self.choices_of(record)
            for value in values:
                by_text = _position_by_text(value, choices)
                if by_text is None:
                    return
                by_reference = self._position_by_reference(value, choices)
                if by_reference is None:
                    all_fit_as_references = False
                elif ambiguous_example is None and _is_ambiguous(
                    value, choices[by_text], choices[by_reference]
                ):
                    ambiguous_example = f"{show(value)} of the prompt {record['id']!r}"
        self._are_texts = not all_fit_as_references
        if all_fit_as_references and ambiguous_example is not None:
            raise ValueError(
                f"the right answer {ambiguous_example} is the text of one choice, and the index or "
                "letter of another. If it is the latter, say so with first_index, or --first-index "
                "0 (or 1). If it is the text, leave out choices where the texts answer with that "
                "too, or else give a judge."
            )

    def choices_of(self, record: Record) -> list[OfferedChoice]:
        """Return a prompt's choices. If no field is named, they are only the letters."""
        if not self._fields:
            return [OfferedChoice(letter) for letter in ascii_uppercase]
        values = [prompt_field(record, name) for name in self._fields]
        if len(values) > 1:
            return [OfferedChoice("" if value is None else str(value)) for value in values]
        choices = read_choices(values[0])
        if not choices:
            raise ValueError(
                f"the {self._fields[0]!r} of the prompt {record['id']!r} is no list of choices: "
                f"{show(values[0])}. Name a list, or a field for each choice; or, where the texts "
                "answer with letters, give only first_index (--first-index)."
            )
        return choices

    def right_position(
        self, value: object, choices: Sequence[OfferedChoice], record: Record
    ) -> int:
        """Return the position of a right answer: a label, an index, a letter or a choice's text."""
        is_index = as_index(value) is not None
        if self._are_texts:
            position = _position_by_text(value, choices)
        else:
            position = self._position_by_reference(value, choices)
            if position is None and not is_index:
                position = _position_by_text(value, choices)
        if position is not None:
            return position

        fix = "Name the fields of the right answer and of its choices"
        if is_index:
            other_first_index = 1 - self._first_index
            fix = (
                f"If the first choice is {other_first_index}, say so with first_index, or with "
                f"--first-index {other_first_index}. If all right answers are the choices' texts, "
                "give no first index"
            )
        last_index = self._first_index + len(choices) - 1
        raise ValueError(
            f"the right answer {show(value)} of the prompt {record['id']!r} is none of its "
            f"choices, {self._first_index} to {last_index}. {fix}."
        )

    def position_by_number(
        self, answer: object, choices: Sequence[OfferedChoice], right_value: object
    ) -> int | None:
        """Return the position that a reply gives by number, as "3" or "Option 3".

        It counts as the right answer does if that is an index, and else from 1.
        """
        text = normalised(str(answer))
        index = as_index(OPTION_WORD.sub("", text).strip("()"))
        if index is None:
            return None
        has_numeric_choices = any(exact_number(choice.text, units=True) for choice in choices)
        if has_numeric_choices and not OPTION_WORD.match(text):
            return None  # it is a value that is not on offer
        has_labels = any(choice.label for choice in choices)
        is_right_value_an_index = (
            as_index(right_value) is not None and not self._are_texts and not has_labels
        )
        position = index - (self._first_index if is_right_value_an_index else 1)
        return position if 0 <= position < len(choices) else None

    def _position_by_reference(self, value: object, choices: Sequence[OfferedChoice]) -> int | None:
        """Return the position of a right answer that is a label, an index or a letter."""
        index = as_index(value)
        if index is None:
            return position_by_name(str(value).strip(), choices)
        if any(choice.label == str(index) for choice in choices):
            return position_by_name(str(index), choices)
        position = index - self._first_index
        return position if 0 <= position < len(choices) else None


def _checked_fields(fields: object) -> list[str]:
    if fields is None:
        return []
    if isinstance(fields, str):
        return [fields]
    if isinstance(fields, Sequence) and fields and all(isinstance(name, str) for name in fields):
        return list(fields)
    raise TypeError(f"choices must name a field, or several, got {show(fields)}.")


def _position_by_text(value: object, choices: Sequence[OfferedChoice]) -> int | None:
    """Return the position of the first choice that a right answer is the text or the value of."""
    text = str(value).strip()
    number = None if isinstance(value, str) else exact_number(text)
    for position, choice in enumerate(choices):
        if is_text_of(number or text, choice):
            return position
    return None


def _is_ambiguous(value: object, by_text: OfferedChoice, by_reference: OfferedChoice) -> bool:
    """Say whether nothing tells which of two choices a right answer means.

    A label settles it for the reference. So does the type: the number 2 is not the text "2".
    """
    if is_text_of(by_text.text, by_reference) or by_reference.label is not None:
        return False
    return isinstance(value, str) == by_text.is_stored_as_text
