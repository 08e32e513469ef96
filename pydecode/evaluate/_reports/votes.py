"""Which of a prompt's samples vote together for the majority: those with equal answers."""

from collections.abc import Collection, Sequence

from pydecode.evaluate._reports.formulas import FormulaChecker
from pydecode.evaluate._reports.marks import Answer, Mark
from pydecode.evaluate._reports.quantities import Quantity


def are_equal(expected: Answer, answer: Answer, formulas: FormulaChecker | None) -> bool | None:
    """Compare two answers, as formulas if there is a checker. None if that takes too long."""
    if formulas is not None:
        return formulas.are_equal(expected, answer)
    if isinstance(expected, Quantity) and isinstance(answer, Quantity):
        return expected.matches(answer)
    return expected == answer


def with_one_spelling(
    marks: Sequence[Mark], formulas: FormulaChecker | None, *, skip_right: bool
) -> list[Mark]:
    """Return the marks of one prompt's samples, with one spelling for answers that are equal.

    `skip_right` says that the right ones have one already: that of the prompt's right answer.
    """

    def is_settled(mark: Mark) -> bool:
        return mark.is_timed_out or (skip_right and mark.is_right)

    answers = {mark.answer for mark in marks if not is_settled(mark)}
    spellings = _common_spellings(answers, formulas)
    respelt = []
    for mark in marks:
        if is_settled(mark) or mark.answer not in spellings:
            respelt.append(mark)
        elif spellings[mark.answer] is None:
            respelt.append(mark._replace(is_timed_out=True))
        else:
            respelt.append(mark._replace(answer=spellings[mark.answer]))
    return respelt


def _common_spellings(
    answers: Collection[Answer | None], formulas: FormulaChecker | None
) -> dict[Answer, Answer | None]:
    """Map each answer that equals an earlier one to that one, and one that timed out to None."""
    numbers = sorted(answer for answer in answers if isinstance(answer, Quantity))
    # Plain numbers that differ are not equal, and nor are texts that are no formulas. So only
    # percentages and formulas need to be compared.
    distinct: list[Answer] = [number for number in numbers if not number.is_percent]
    to_compare: list[Answer] = [number for number in numbers if number.is_percent]
    if formulas is not None:
        to_compare += sorted(answer for answer in answers if isinstance(answer, str))

    spellings: dict[Answer, Answer | None] = {}
    for answer in to_compare:
        for earlier in distinct:
            verdict = are_equal(earlier, answer, formulas)
            if verdict is not False:
                spellings[answer] = earlier if verdict else None
                break
        if answer in spellings:
            continue
        # A slow answer is set aside now, or each later one would time out against it.
        if formulas is not None and len(answers) > 1 and formulas.is_too_slow(answer):
            spellings[answer] = None
        else:
            distinct.append(answer)
    return spellings
