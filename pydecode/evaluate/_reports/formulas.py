"""Whether two formulas are equal. This module needs the ``report`` extra."""

from __future__ import annotations

import importlib.util
import math
import re
from decimal import Context, Decimal
from fractions import Fraction
from typing import TYPE_CHECKING, Literal

from pydecode._imports import needs_extra
from pydecode.evaluate._reports.formula_process import SHARED_PROCESS
from pydecode.evaluate._reports.lone_number import number_asked_for
from pydecode.evaluate._reports.marks import Answer
from pydecode.evaluate._reports.quantities import Quantity

if TYPE_CHECKING:
    from pydecode.evaluate._reports.formula_worker import FormulaFingerprint, LogPolar

_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]*|mbox|math(?:rm|bf))\s?\{([^{}]*)\}")
_CLOCK = re.compile(r"0?(?P<time>\d\d?:[0-5]\d)(?:(?P<half_of_day>[ap])\.?m\.?)?")  # 09:30a.m.
_IN_A_BASE = re.compile(r"\d_\{\d+\}$")  # 52_{8}
# math-verify takes a decimal with so many places for the value that it was rounded from.
_ROUNDED_PLACES = 6
# The share by which it may then differ. Rounding alone would make all small numbers equal.
_RELATIVE_TOLERANCE = 1e-5


class FormulaChecker:
    """Compares the formulas of one report, and asks math-verify no question twice."""

    def __init__(self) -> None:
        with needs_extra("report", "extract='math'", "math_verify"):
            if importlib.util.find_spec("math_verify") is None:
                raise ModuleNotFoundError(name="math_verify")
        # None stands for a timeout in both, and False for a formula that cannot be parsed.
        self._fingerprints: dict[str, FormulaFingerprint | Literal[False] | None] = {}
        self._verdicts: dict[tuple[str, str], bool | None] = {}

    def are_equal(self, expected: Answer, answer: Answer) -> bool | None:
        """Say whether an answer is right, if the first is. None if that takes too long.

        The cheaper tests come first: as numbers, by spelling, by fingerprint, and by algebra.
        """
        if isinstance(expected, Quantity) and isinstance(answer, str):
            answer = number_asked_for(answer) or answer
        if isinstance(expected, Quantity) and isinstance(answer, Quantity):
            if expected.matches(answer):
                return True
            if abs(expected.share - answer.share) > Fraction(1, 10**_ROUNDED_PLACES):
                return False

        expected_latex = _as_latex(expected)
        answer_latex = _as_latex(answer)
        verdict = _verdict_by_spelling(expected_latex, answer_latex)
        if verdict is not None:
            return verdict

        # Each is parsed by itself, so that a slow one costs its time once.
        expected_fingerprint = self._fingerprint(expected_latex)
        answer_fingerprint = self._fingerprint(answer_latex)
        if expected_fingerprint is False or answer_fingerprint is False:
            return False
        if expected_fingerprint is None or answer_fingerprint is None:
            return None
        has_percent = "%" in expected_latex or "%" in answer_latex  # 50% has two values
        if not has_percent and _surely_differ(expected_fingerprint, answer_fingerprint):
            return False

        pair = expected_latex, answer_latex
        if pair not in self._verdicts:
            self._verdicts[pair] = SHARED_PROCESS.ask(expected_latex, answer_latex)
        return self._verdicts[pair]

    def is_too_slow(self, formula: Answer) -> bool:
        """Say whether it takes too long even to parse this and work out its value."""
        return isinstance(formula, str) and self._fingerprint(formula) is None

    def is_unreadable(self, formula: Answer) -> bool:
        """Say whether math-verify was asked to parse this, and could not."""
        return self._fingerprints.get(_as_latex(formula)) is False

    def _fingerprint(self, latex: str) -> FormulaFingerprint | Literal[False] | None:
        if latex not in self._fingerprints:
            self._fingerprints[latex] = SHARED_PROCESS.ask(latex)
        return self._fingerprints[latex]


def _surely_differ(first: FormulaFingerprint, second: FormulaFingerprint) -> bool:
    """Compare two fingerprints, which costs far less than to compare their formulas."""
    if "ratio" in first and "ratio" in second and not _are_close(first["ratio"], second["ratio"]):
        return True
    if "subject" in first and "subject" in second and first["subject"] != second["subject"]:
        return False  # y = 2x is x = y/2, though their right sides differ
    if "values" in first and "values" in second:
        return not _are_close(first["values"], second["values"])
    return False


def _are_close(first: list[LogPolar], second: list[LogPolar]) -> bool:
    """Say whether two lists hold about the same numbers, in any order."""

    def is_among(number: LogPolar, others: list[LogPolar]) -> bool:
        return any(math.dist(number, other) <= _RELATIVE_TOLERANCE for other in others)

    first_in_second = all(is_among(number, second) for number in first)
    return first_in_second and all(is_among(number, first) for number in second)


def _as_latex(answer: Answer) -> str:
    """Spell a number as a fraction, unless it is a decimal that is long enough to be rounded."""
    if isinstance(answer, str):
        return answer
    numerator, denominator = answer.value.as_integer_ratio()
    decimal = Context(prec=30).divide(numerator, denominator)
    has_few_places = 10 ** (_ROUNDED_PLACES - 1) % denominator == 0
    if denominator == 1:
        latex = f"{Decimal(numerator):f}"
    elif decimal == answer.value and not has_few_places:
        latex = f"{decimal:f}"
    else:
        latex = f"\\frac{{{numerator}}}{{{denominator}}}"
    return f"{latex}\\%" if answer.is_percent else latex


def _verdict_by_spelling(expected: str, answer: str) -> bool | None:
    """Decide for the answers that are spelt alike, and those that math-verify would misread.

    It would drop the base of a numeral, take a time for a ratio, and a word for a product. For all
    other answers, this returns None.
    """
    first = _without_layout(expected)
    second = _without_layout(answer)
    if first == second:
        return True
    if _IN_A_BASE.search(first) or _IN_A_BASE.search(second):
        return first.rpartition("=")[2] == second.rpartition("=")[2]  # x=101_2 is 101_2

    first_clock = _CLOCK.fullmatch(first.lower())
    second_clock = _CLOCK.fullmatch(second.lower())
    if first_clock and second_clock:
        is_am_against_pm = {first_clock["half_of_day"], second_clock["half_of_day"]} == {"a", "p"}
        return first_clock["time"] == second_clock["time"] and not is_am_against_pm

    first_word = first.strip("()")
    second_word = second.strip("()")
    if first_word.isalpha() and second_word.isalpha():
        is_marked_as_text = _TEXT_COMMAND.search(expected + answer) is not None
        # Two or three letters may be a product, in which ab equals ba.
        may_be_product = max(len(first_word), len(second_word)) in (2, 3) and not is_marked_as_text
        if not may_be_product:
            return first_word.casefold() == second_word.casefold()
    return None


def _without_layout(latex: str) -> str:
    """Remove all space, and the commands around text."""
    return re.sub(r"\s|\\!", "", _TEXT_COMMAND.sub(r"\1", latex))
