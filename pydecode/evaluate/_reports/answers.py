"""What a reply's answer is, whether it is the right one, and which answers vote together."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from pydecode._inputs.scalars import plain, show, suggest
from pydecode._rows.user_stages import name_of
from pydecode.evaluate._prompts.fields import field_of, listed
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._reports.choices import AnswerKey, IndexWatch, is_text_of, place_named
from pydecode.evaluate._reports.final_number import expected_number, final_number, whole_number
from pydecode.evaluate._reports.formulas import Formulas
from pydecode.evaluate._reports.latex import expected_formula, final_formula
from pydecode.evaluate._reports.patterns import expected_reading, last_answer, may_have_unit
from pydecode.evaluate._reports.quantities import Quantity
from pydecode.evaluate._reports.statements import boxed

Extract = str | re.Pattern[str] | Callable[[str], Any]
Judge = Callable[[Record], bool]
Answer = Quantity | str
NEEDS_ANSWERS = "has no effect without the right answers. Name their field (answer, or --answer)."
_NAMED = ("exact", "number", "math")
_GSM8K_ANSWER = re.compile(r"^#### (.+)\s*\Z", re.MULTILINE)


class Mark(NamedTuple):
    """A sample's answer, if it has one. All that match one right answer have that as theirs."""

    answer: Answer | None = None
    is_right: bool = False
    is_timed_out: bool = False


class Marker:
    """Marks one run's records against a field of their prompts, or by the user's `judge`."""

    def __init__(
        self,
        field: str | None = None,
        extract: Extract | None = None,
        judge: Judge | None = None,
        choices: str | Sequence[str] | None = None,
        first_index: int | None = None,
    ) -> None:
        if not isinstance(field, str | None):
            raise TypeError(f"answer must be the name of a field, got {show(field)}.")
        if not (judge is None or callable(judge)):
            raise TypeError(f"judge must be a function of a record, got {show(judge)}.")
        if field is not None and judge is not None:
            raise ValueError("answer and judge both say what is right. Keep one.")
        self.is_on = field is not None or judge is not None
        if extract is not None and not self.is_on:
            raise ValueError(f"extract {NEEDS_ANSWERS}")
        has_indices = choices is not None or first_index is not None
        if has_indices and field is None:
            raise ValueError(f"{'first_index' if choices is None else 'choices'} {NEEDS_ANSWERS}")
        # A judge says what is right, but not what a text's answer is.
        self.has_votes = field is not None or extract is not None
        self._field, self._judge = field, judge
        self._extract = _checked("exact" if extract is None else extract)
        self._key = AnswerKey(choices, first_index) if has_indices else None
        self._watch = IndexWatch(field or "", needs_choices=self._extract in ("number", "math"))
        self._formulas = Formulas() if self._extract == "math" else None
        self.has_time_limit = self._formulas is not None
        self._expected_cache: dict[str, Answer | None] = {}
        self._boxed_formulas: list[str] = []
        self._unreadable: set[Answer] = set()

    def survey(self, read_records: Callable[[], Iterable[Record]]) -> None:
        """Settle what only the whole run can tell, before any record is marked."""
        key, field = self._key, self._field
        if key is not None and field is not None and key.may_be_texts:
            key.survey(
                (record, value, key.choices(record, _looked_up))
                for record in read_records()
                for value in _right_answers(record, field)
            )

    def mark(self, record: Record, reply: str | None) -> Mark:
        """Mark a record by its reply. One that failed, or that only thought, has none."""
        if self._judge is not None:
            return Mark() if reply is None else self._judged(self._judge, record, reply)
        assert self._field is not None
        values = _right_answers(record, self._field)
        if self._key is not None:
            return self._mark_choice(self._key, record, reply, values)
        expected = self._expected(record, values)
        if reply is None:
            return Mark()
        found = self._found(record, reply, any(isinstance(one, Quantity) for one in expected))
        self._watch.add(record, values[0], reply if found is None else found)
        if found is None:
            return Mark()
        verdicts = [self._are_equal(one, found) for one in expected]
        if True in verdicts:
            return Mark(expected[verdicts.index(True)], is_right=True)
        self._check_wrong_mark(record, values, expected, found)
        return Mark(found, is_timed_out=None in verdicts)

    def pooled(self, marks: Sequence[Mark]) -> list[Mark]:
        """Return the marks of one prompt's samples, with one spelling for equal answers."""
        is_open = [not (one.is_timed_out or (one.is_right and self._field)) for one in marks]
        answers = {one.answer for one, check in zip(marks, is_open, strict=True) if check}
        numbers = sorted(one for one in answers if isinstance(one, Quantity))
        # Plain numbers that differ are not equal, and nor are texts that are no formulas.
        leaders: list[Answer] = [one for one in numbers if not one.is_percent]
        others: list[Answer] = [one for one in numbers if one.is_percent]
        if self._formulas is not None:
            others += sorted(one for one in answers if isinstance(one, str))
        changes: dict[Answer | None, Record] = {}
        for answer in others:
            for leader in leaders:
                verdict = self._are_equal(leader, answer)
                if verdict is not False:
                    changes[answer] = {"answer": leader} if verdict else {"is_timed_out": True}
                    break
            else:
                if self._formulas and len(answers) > 1 and self._formulas.is_too_slow(answer):
                    changes[answer] = {"is_timed_out": True}
                else:
                    leaders.append(answer)
        return [
            one._replace(**changes.get(one.answer, {})) if check else one
            for one, check in zip(marks, is_open, strict=True)
        ]

    def check(self) -> list[str]:
        """Refuse marks that the whole run shows to be meaningless. Return what else is of note."""
        self._watch.check()
        notes = []
        if boxes := self._boxed_formulas:
            notes.append(
                f"{len(boxes)} samples have a box that holds no plain number, like "
                f"{show(boxes[0])}, and count as wrong. To work out formulas, use --extract math."
            )
        if self._unreadable:
            notes.append(
                f"math-verify cannot read {len(self._unreadable)} right answers, like "
                f"{show(min(map(str, self._unreadable)))}. Only the same text matches those."
            )
        return notes

    def _judged(self, judge: Judge, record: Record, reply: str) -> Mark:
        verdict = plain(_called(judge, record | {"reply": reply}, record))
        if verdict not in (True, False):
            raise TypeError(
                f"the judge must return True or False, and gave {show(verdict)} for "
                f"{record['id']!r}."
            )
        return Mark(self._found(record, reply) if self.has_votes else None, bool(verdict))

    def _mark_choice(
        self, key: AnswerKey, record: Record, reply: str | None, values: list[Any]
    ) -> Mark:
        choices = key.choices(record, _looked_up)
        right = [key.place(value, choices, record) for value in values]
        found = None if reply is None else self._found(record, reply)
        if found is None:
            return Mark()
        place = place_named(found, choices)
        if place is not None:
            return Mark(f"choice {place}", place in right)
        verdicts: list[bool | None] = [is_text_of(found, choice) for choice in choices]
        if self._formulas is not None and True not in verdicts:
            formulas = [expected_formula(choice.text) for choice in choices]
            verdicts = [one is not None and self._are_equal(one, found) for one in formulas]
        # Two choices may have the same text.
        place = next((at for at in [*right, *range(len(choices))] if verdicts[at]), None)
        if place is None:
            place = key.place_numbered(found, choices, values[0])
        if place is None:
            return Mark(found, is_timed_out=None in verdicts)
        return Mark(f"choice {place}", place in right)

    def _found(self, record: Record, reply: str, is_numeric: bool = False) -> Answer | None:
        """Return a reply's answer. `is_numeric` says that a right one is a number."""
        how = self._extract
        if how == "math":
            return final_formula(reply)
        if how == "number":
            number = final_number(reply)
            if number is None and (boxes := boxed(reply)):
                if self._field is not None and self._key is None:
                    self._boxed_formulas.append(boxes[-1])
                return ", ".join(boxes)
            return number
        if isinstance(how, re.Pattern):
            answer = _comparable(last_answer(how, reply))
        else:
            answer = _comparable(_called(how, reply, record) if callable(how) else reply)
        if isinstance(answer, str) and (is_numeric or how != "exact"):
            units = is_numeric and how != "exact" and may_have_unit(answer)
            return _number_or_text(answer, units=units)
        return answer

    def _expected(self, record: Record, values: list[Any]) -> list[Answer]:
        """Return the answers that count as right."""
        answers = []
        for value in values:
            answer = _comparable(value)
            if isinstance(answer, str):
                if answer not in self._expected_cache:
                    self._expected_cache[answer] = self._read_expected(answer)
                answer = self._expected_cache[answer]
            if answer is None:
                kind, fix = "answer", "Name another field"
                if self._extract == "number":
                    kind, fix = "plain number", "For formulas, use --extract math"
                raise ValueError(
                    f"the {self._field!r} of the prompt {record['id']!r} holds no {kind}: "
                    f"{show(value)}. {fix}, or give a judge."
                )
            answers.append(answer)
            if isinstance(value, bool):
                answers.append(str(value).lower())
        return answers

    def _read_expected(self, text: str) -> Answer | None:
        how = self._extract
        if how == "exact":
            return text
        if how == "number":
            return expected_number(text)
        if how == "math":
            return expected_formula(text)
        answer = expected_reading(how, text).answer if isinstance(how, re.Pattern) else text
        if answer == text and (result := _GSM8K_ANSWER.search(text)):
            answer = result[1]
        return _number_or_text(answer.strip())

    def _are_equal(self, expected: Answer, found: Answer) -> bool | None:
        if self._formulas is not None:
            return self._formulas.are_equal(expected, found)
        if isinstance(expected, Quantity) and isinstance(found, Quantity):
            return expected.matches(found)
        return expected == found

    def _check_wrong_mark(
        self, record: Record, values: list[Any], expected: list[Answer], found: Answer
    ) -> None:
        """Look for a fault in how the right answers were read."""
        if self._formulas is not None:
            self._unreadable.update(filter(self._formulas.is_unreadable, expected))
        if not isinstance(self._extract, re.Pattern):
            return
        for value in (value for value in values if isinstance(value, str)):
            part = expected_reading(self._extract, value.strip()).doubtful
            if part is not None and self._are_equal(_number_or_text(part.strip()), found):
                raise ValueError(
                    f"the pattern of extract also matches within {show(value)}, the right answer "
                    f"of the prompt {record['id']!r}, and a text answers {show(part)}. Put more of "
                    "the texts' marker in the pattern, to tell whether that part is the answer."
                )


def _checked(extract: Any) -> Extract:
    if callable(extract) or isinstance(extract, re.Pattern) or extract in _NAMED:
        return extract  # type: ignore[no-any-return]
    ways = "'exact', 'number', 'math', a regular expression or a function"
    if not isinstance(extract, str):
        raise TypeError(f"extract must be {ways}, got {show(extract)}.")
    if re.fullmatch(r"[\w -]*", extract):  # which could find nothing but itself
        raise ValueError(f"extract must be {ways}, got {show(extract)}.{suggest(extract, _NAMED)}")
    try:
        return re.compile(extract)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"extract is no valid regular expression: {error}.") from None


def _right_answers(record: Record, field: str) -> list[Any]:
    """Return the values that count as right, as the prompt's row has them."""
    value = _looked_up(record, field)
    if isinstance(value, list) and (turn := record.get("turn")):
        value = value[turn - 1] if turn <= len(value) else None
    given: Iterable[Any] = value if isinstance(value, list) else [value]
    values = [one for one in given if not isinstance(one, dict | list)]
    if values := [one for one in values if _comparable(one) is not None]:
        return values
    fix = "Name another field"
    if isinstance(value, dict):
        fix = f"Name a part of it, like '{field}.{next(iter(value), 'text')}'"
    raise ValueError(
        f"the {field!r} of the prompt {record['id']!r} holds no answer: {show(value)}. {fix}, or "
        "give a judge."
    )


def _looked_up(record: Record, field: str) -> Any:
    def missing(name: str, names: list[str]) -> ValueError:
        return ValueError(
            f"the prompt {record['id']!r} has no {field!r}, but {listed(names)}."
            f"{suggest(name, names) or ' Name a field that every prompt has.'}"
        )

    return field_of(record["metadata"], field, missing)


def _called(function: Callable[[Any], Any], argument: Any, record: Record) -> Any:
    try:
        return function(argument)
    except Exception as error:
        raise ValueError(
            f"your function {name_of(function)} failed on sample {record['sample']} of "
            f"{record['id']!r}: {type(error).__name__}: {error}"
        ) from error


def _comparable(value: Any) -> Answer | None:
    """Return a number as one and all else as text, or None if it is empty or not finite."""
    value = plain(value)
    if isinstance(value, int | Fraction) and not isinstance(value, bool):
        return Quantity(Fraction(value))
    if isinstance(value, float | Decimal):
        return whole_number(str(value))
    if isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, default=str)
    return None if value is None else str(value).strip() or None


def _number_or_text(text: str, *, units: bool = False) -> Answer:
    return whole_number(text, units=units) or text
