"""Marking a run's samples: as right or wrong, with a score, or for a metric."""

import re
from collections.abc import Callable, Iterable, Sequence

from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.answer_key import AnswerKey
from pydecode.evaluate._reports.boxes import boxed
from pydecode.evaluate._reports.choice_mismatch import ChoiceMismatch
from pydecode.evaluate._reports.choices import OfferedChoice, is_text_of, position_by_name
from pydecode.evaluate._reports.corpus_metrics import metrics_named
from pydecode.evaluate._reports.extraction import (
    Extract,
    answer_of_reply,
    answer_of_right_text,
    checked_extract,
    hypothesis_of_reply,
    number_or_text,
)
from pydecode.evaluate._reports.final_formula import expected_formula
from pydecode.evaluate._reports.formulas import FormulaChecker
from pydecode.evaluate._reports.judges import Judge, Verdicts
from pydecode.evaluate._reports.marks import Answer, Mark, Segment, as_answer
from pydecode.evaluate._reports.patterns import expected_reading
from pydecode.evaluate._reports.prompt_fields import references, right_values
from pydecode.evaluate._reports.quantities import Quantity
from pydecode.evaluate._reports.votes import are_equal, with_one_spelling

NEEDS_ANSWERS = "has no effect without the right answers. Name their field (answer, or --answer)."


def _check_arguments(
    answer_field: object, extract: object, judge: object, choices: object, first_index: object
) -> None:
    """Refuse arguments of `report` that contradict each other, or that could have no effect."""
    if answer_field is not None:
        if judge is not None:
            raise ValueError("answer and judge both say what is right. Keep one.")
        return
    if extract is not None and judge is None:
        raise ValueError(f"extract {NEEDS_ANSWERS}")
    if choices is not None:
        raise ValueError(f"choices {NEEDS_ANSWERS}")
    if first_index is not None:
        raise ValueError(f"first_index {NEEDS_ANSWERS}")


def _check_arguments_of_metrics(
    answer_field: object, extract: object, choices: object, first_index: object
) -> None:
    """Refuse arguments of `report` that a metric cannot go with."""
    if answer_field is None:
        raise ValueError("a metric needs references. Name their field (answer, or --answer).")
    if extract in ("number", "math"):
        raise ValueError(
            f"a metric compares texts, so extract cannot be {extract!r}. Give a regular expression "
            "or a function, or leave it out."
        )
    if choices is not None or first_index is not None:
        raise ValueError("a metric compares texts, so choices and first_index have no effect.")


class Marker:
    """Marks one run's records against a field of their prompts, or by the user's `judge`.

    With a `metric`, that field holds references, and only a judge says what is right.

    The arguments are those of `report`. Call `survey`, then `mark` for each record, then `finish`.
    """

    def __init__(
        self,
        answer_field: str | None = None,
        extract: Extract | None = None,
        judge: Judge | None = None,
        choices: str | Sequence[str] | None = None,
        first_index: int | None = None,
        metric: str | Sequence[str] | None = None,
        tokenize: str | None = None,
        failed_score: float | None = None,
    ) -> None:
        if not isinstance(answer_field, str | None):
            raise TypeError(f"answer must be the name of a field, got {show(answer_field)}.")
        if failed_score is not None and judge is None:
            raise ValueError("failed_score has no effect without a judge.")
        self.verdicts = None if judge is None else Verdicts(judge, failed_score)
        self.metrics = metrics_named(metric, tokenize)
        if self.metrics:
            _check_arguments_of_metrics(answer_field, extract, choices, first_index)
        else:
            _check_arguments(answer_field, extract, judge, choices, first_index)
        self._field = None if self.metrics else answer_field
        self._reference_field = answer_field if self.metrics else None
        self._extract = checked_extract(extract)
        # `first_index` is the number that the right answers give the first choice: 0 or 1.
        is_multiple_choice = choices is not None or first_index is not None
        self._answer_key = AnswerKey(choices, first_index) if is_multiple_choice else None
        self._formulas = FormulaChecker() if self._extract == "math" else None

        self.reads_replies = answer_field is not None or judge is not None
        # A majority vote needs each sample's answer. A judge alone only says whether that is right.
        self.can_vote = self._field is not None or (judge is not None and extract is not None)
        self.has_time_limit = self._formulas is not None

        self._expected_by_text: dict[str, Answer | None] = {}
        # What marking finds out, for `finish`.
        expects_numbers = self._extract in ("number", "math")  # a 2 may then be no choice's index
        self._choice_mismatch = ChoiceMismatch(
            answer_field or "", only_rows_with_choices=expects_numbers
        )
        self._boxes_without_number: list[str] = []
        self._unreadable_right_answers: set[Answer] = set()

    @property
    def knows_what_is_right(self) -> bool:
        """Whether each sample is right or wrong. A judge's verdicts so far may rule that out."""
        if self.verdicts is None:
            return self._field is not None
        return self.verdicts.grade_example is None

    def survey(self, read_records: Callable[[], Iterable[Record]]) -> None:
        """Settle what only the whole run can tell. The records are read only if there is such."""
        if self._field is None or self._answer_key is None:
            return
        if self._answer_key.may_be_texts:
            self._answer_key.survey(read_records(), self._field)

    def mark(self, record: Record, reply: str | None) -> Mark:
        """Mark a record by its reply. One that failed, was dropped or only thought has none."""
        mark = self._mark_reply(record, reply)
        if self._reference_field is None:
            return mark
        hypothesis = "" if reply is None else hypothesis_of_reply(self._extract, reply, record)
        return mark._replace(segment=Segment(hypothesis, references(record, self._reference_field)))

    def _mark_reply(self, record: Record, reply: str | None) -> Mark:
        if self.verdicts is not None:
            return self._mark_by_judge(self.verdicts, record, reply)
        if self._field is None:
            return Mark()
        values = right_values(record, self._field)
        if self._answer_key is not None:
            return self._mark_choice(self._answer_key, record, reply, values)
        return self._mark_open_answer(record, reply, values)

    def pool_votes(self, marks: Sequence[Mark]) -> list[Mark]:
        """Return the marks of one prompt's samples, with one spelling for equal answers."""
        return with_one_spelling(marks, self._formulas, skip_right=self._field is not None)

    def finish(self) -> list[str]:
        """Refuse marks that the whole run shows to be meaningless. Return what to warn of."""
        self._choice_mismatch.check()
        notes = [] if self.verdicts is None else self.verdicts.finish()
        if boxes := self._boxes_without_number:
            notes.append(
                f"{len(boxes)} samples have a box that holds no plain number, like "
                f"{show(boxes[0])}, and count as wrong. To work out formulas, use --extract math."
            )
        if unreadable := self._unreadable_right_answers:
            notes.append(
                f"math-verify cannot read {len(unreadable)} right answers, like "
                f"{show(min(map(str, unreadable)))}. Only the same text matches those."
            )
        return notes

    def _mark_by_judge(self, verdicts: Verdicts, record: Record, reply: str | None) -> Mark:
        score = verdicts.score(record, reply)
        answer = None
        if self.can_vote and reply is not None:
            answer = answer_of_reply(self._extract, reply, record)
        return Mark(answer, is_right=score == 1, score=score)

    def _mark_choice(
        self, key: AnswerKey, record: Record, reply: str | None, values: list[object]
    ) -> Mark:
        """Find the choice that a reply names: by its letter or label, its text, or its number."""
        choices = key.choices_of(record)
        right_positions = [key.right_position(value, choices, record) for value in values]
        answer = None if reply is None else answer_of_reply(self._extract, reply, record)
        if answer is None:
            return Mark()
        position = position_by_name(answer, choices)
        if position is None:
            verdicts = self._compare_with_choices(answer, choices)
            # Two choices may have the same text, so the right ones are tried first.
            equal = [index for index in [*right_positions, *range(len(choices))] if verdicts[index]]
            position = equal[0] if equal else key.position_by_number(answer, choices, values[0])
            if position is None:
                return Mark(answer, is_timed_out=None in verdicts)
        return Mark(f"choice {position}", is_right=position in right_positions)

    def _compare_with_choices(
        self, answer: Answer, choices: Sequence[OfferedChoice]
    ) -> list[bool | None]:
        """Say for each choice whether the answer is its text, or else equals it as a formula."""
        verdicts: list[bool | None] = [is_text_of(answer, choice) for choice in choices]
        if self._formulas is None or any(verdicts):
            return verdicts
        formulas = [expected_formula(choice.text) for choice in choices]
        return [
            False if formula is None else self._formulas.are_equal(formula, answer)
            for formula in formulas
        ]

    def _mark_open_answer(self, record: Record, reply: str | None, values: list[object]) -> Mark:
        """Compare a reply's answer with each right one."""
        right_answers = self._right_answers(record, values)
        if reply is None:
            return Mark()
        expects_number = any(isinstance(right, Quantity) for right in right_answers)
        answer = answer_of_reply(self._extract, reply, record, expects_number=expects_number)
        self._choice_mismatch.add(record, values[0], reply if answer is None else answer)
        if answer is None:
            return Mark()
        if self._extract == "number" and isinstance(answer, str) and (boxes := boxed(reply)):
            self._boxes_without_number.append(boxes[-1])

        verdicts = [are_equal(right, answer, self._formulas) for right in right_answers]
        if True in verdicts:
            return Mark(right_answers[verdicts.index(True)], is_right=True)
        # The fault may be in how the right answers were read.
        if self._formulas is not None:
            unreadable = filter(self._formulas.is_unreadable, right_answers)
            self._unreadable_right_answers.update(unreadable)
        if isinstance(self._extract, re.Pattern):
            _refuse_doubtful_mark(self._extract, record, values, answer)
        return Mark(answer, is_timed_out=None in verdicts)

    def _right_answers(self, record: Record, values: list[object]) -> list[Answer]:
        """Return the answers that count as right, from the values in the prompt's row."""
        answers = []
        for value in values:
            answer = as_answer(value)
            if isinstance(answer, str):
                if answer not in self._expected_by_text:
                    self._expected_by_text[answer] = answer_of_right_text(self._extract, answer)
                answer = self._expected_by_text[answer]
            if answer is None:
                if self._extract == "number":
                    lacking, fix = "plain number", "For formulas, use --extract math"
                else:
                    lacking, fix = "answer", "Name another field"
                raise ValueError(
                    f"the {self._field!r} of the prompt {record['id']!r} holds no {lacking}: "
                    f"{show(value)}. {fix}, or give a judge."
                )
            answers.append(answer)
            if isinstance(value, bool):  # "true" is as right as "True"
                answers.append(str(value).lower())
        return answers


def _refuse_doubtful_mark(
    pattern: re.Pattern[str], record: Record, values: list[object], answer: Answer
) -> None:
    """Raise if a wrong answer would be right, had the pattern been allowed to cut a right one."""
    for value in values:
        if not isinstance(value, str):
            continue
        part = expected_reading(pattern, value.strip()).doubtful_part
        if part is not None and are_equal(number_or_text(part.strip()), answer, formulas=None):
            raise ValueError(
                f"the pattern of extract also matches within {show(value)}, the right answer "
                f"of the prompt {record['id']!r}, and a text answers {show(part)}. Put more of "
                "the texts' marker in the pattern, to tell whether that part is the answer."
            )
