"""The ``extract`` option: what the answer of a reply is, and that of a prompt's right answer."""

import re
from collections.abc import Callable
from typing import TypeVar

from pydecode._inputs.scalars import show, suggest
from pydecode._rows.user_stages import name_of
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.boxes import boxed
from pydecode.evaluate._reports.final_formula import expected_formula, final_formula
from pydecode.evaluate._reports.final_number import expected_number, final_number
from pydecode.evaluate._reports.lone_number import exact_number
from pydecode.evaluate._reports.marks import Answer, as_answer
from pydecode.evaluate._reports.patterns import expected_reading, last_answer, may_have_unit

# Once it is checked, a string is one of `_MODES`.
Extract = str | re.Pattern[str] | Callable[[str], object]
_MODES = ("exact", "number", "math")
_GSM8K_RESULT = re.compile(r"^#### (.+)\s*\Z", re.MULTILINE)
_Argument = TypeVar("_Argument")


def checked_extract(extract: object) -> Extract:
    """Return a mode's name, a compiled pattern or the user's function."""
    if extract is None:
        return "exact"
    if callable(extract) or isinstance(extract, re.Pattern):
        return extract
    allowed = "'exact', 'number', 'math', a regular expression or a function"
    if not isinstance(extract, str):
        raise TypeError(f"extract must be {allowed}, got {show(extract)}.")
    if extract in _MODES:
        return extract
    if re.fullmatch(r"[\w -]*", extract):  # a misspelt mode: as a pattern, it finds only itself
        raise ValueError(
            f"extract must be {allowed}, got {show(extract)}.{suggest(extract, _MODES)}"
        )
    try:
        return re.compile(extract)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"extract is no valid regular expression: {error}.") from None


def answer_of_reply(
    extract: Extract, reply: str, record: Record, *, expects_number: bool = False
) -> Answer | None:
    """Return a reply's answer, if it has one. `expects_number` says that a right one is a number.

    Under "number", the answer is a text only for a box that holds something else.
    """
    if extract == "math":
        return final_formula(reply)
    if extract == "number":
        number = final_number(reply)
        if number is None and (boxes := boxed(reply)):
            return ", ".join(boxes)
        return number
    if isinstance(extract, str):  # "exact"
        answer = as_answer(reply)
        return number_or_text(answer) if expects_number and isinstance(answer, str) else answer

    if isinstance(extract, re.Pattern):
        answer = as_answer(last_answer(extract, reply))
    else:
        answer = as_answer(call_user_function(extract, reply, record))
    if isinstance(answer, str):
        return number_or_text(answer, units=expects_number and may_have_unit(answer))
    return answer


def hypothesis_of_reply(extract: Extract, reply: str, record: Record) -> str:
    """Return what a metric reads of a reply: all of it, or what a pattern or a function finds."""
    if isinstance(extract, str):  # "exact"
        return reply
    if isinstance(extract, re.Pattern):
        return last_answer(extract, reply) or ""
    hypothesis = call_user_function(extract, reply, record)
    if not isinstance(hypothesis, str | None):
        raise TypeError(
            f"with a metric, extract must return a text or None, and gave {show(hypothesis)} for "
            f"{record['id']!r}."
        )
    return hypothesis or ""


def answer_of_right_text(extract: Extract, text: str) -> Answer | None:
    """Return what a reply must answer, given a right answer that is stored as text."""
    if extract == "exact":
        return text
    if extract == "number":
        return expected_number(text)
    if extract == "math":
        return expected_formula(text)
    answer = expected_reading(extract, text).answer if isinstance(extract, re.Pattern) else text
    if answer == text:
        # The replies' marker is not in it, but it may be a worked solution all the same.
        result = _GSM8K_RESULT.search(text)
        if result is not None:
            answer = result[1]
    return number_or_text(answer.strip())


def number_or_text(text: str, *, units: bool = False) -> Answer:
    """Return a text that is just a number as one, so that 1,000 matches 1000."""
    return exact_number(text, units=units) or text


def call_user_function(
    function: Callable[[_Argument], object], argument: _Argument, record: Record
) -> object:
    """Call an extractor or a judge. If it fails, name the sample."""
    try:
        return function(argument)
    except Exception as error:
        raise ValueError(
            f"your function {name_of(function)} failed on sample {record['sample']} of "
            f"{record['id']!r}: {type(error).__name__}: {error}"
        ) from error
