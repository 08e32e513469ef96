"""The answer that a user's regular expression finds, in a reply and in a right answer.

A pattern's *marker* is what it matches outside its group: the "Answer: " of 'Answer: (.+)'.
"""

import re
from typing import NamedTuple

from pydecode.evaluate._reports.lone_number import exact_number, sole_number

_DIGITS = r"-?[\d,.]*\d"
_REST_OF_A_NUMBER = re.compile(
    r"""\d* (?: ,\d{3}(?!\d) )* (?: \.\d+ )?  # 2,000.5
    (?: [eE][-+]?\d+  # e-3
        | (?: \ \d+(?=/\d) )? (?: [/:]\d+ )+  # the rest of 1/2, 2 1/2 or 10:30
    )?""",
    re.VERBOSE,
)
_START_OF_A_NUMBER = re.compile(
    r"""(?: (?<![\w)])- )?  # a sign, but no hyphen or subtraction
    (?: \d+ (?:,\d{3})* [.,/:] )?  # the start of 1,200.5, 1/2 or 10:30
    \d* \Z""",
    re.VERBOSE,
)
_CAPITALISED_UNITS = (
    "Dollars|Euros?|Cents|Degrees|Percent|Years|Days|Hours|Minutes|Seconds|Miles|Met(?:er|re)s"
)
_NAME_AFTER_A_NUMBER = re.compile(rf"[\w*] (?!(?:{_CAPITALISED_UNITS})\b)[A-Z][a-z]{{2,}}")
_DECORATION = " \t\r\n()[]*$."
_UNMISTAKABLE_MARKER_LENGTH = 4  # with so many characters, it is not in a right answer by chance


class ExpectedReading(NamedTuple):
    """What a right answer says, and the part that it may also mean, if that cannot be told."""

    answer: str
    doubtful_part: str | None = None


def last_answer(pattern: re.Pattern[str], text: str) -> str | None:
    """Return the first group of the last match, or all of the match if it has no group."""
    match = _last_match(pattern, text)
    return None if match is None else _answer_in(match)


def expected_reading(pattern: re.Pattern[str], text: str) -> ExpectedReading:
    """Read a right answer. The replies' pattern applies to it too, unless it matches by chance.

    '#### (.+)' finds the answer in a solution of GSM8K, but ':(.+)' must leave "10:30" whole. If
    neither is sure, the whole text counts, and the reading names the part that is in doubt.
    """
    match = _last_match(pattern, text)
    if match is None or exact_number(text) is not None:
        return ExpectedReading(text)
    part = _answer_in(match)
    before = text[: match.start()]
    after = text[match.end() :]
    matches_all_of_it = not before.strip(_DECORATION) and not after.strip(_DECORATION)
    if matches_all_of_it:
        return ExpectedReading(part)

    outside_the_group = match[0].replace(match[_answer_group(match)], "", 1)
    marker = "".join(outside_the_group.split())
    splits_a_number = before[-1:].isdigit()
    if not marker or splits_a_number:
        return ExpectedReading(text)

    # Any of these shows that the marker is meant as one.
    is_long = len(marker) >= _UNMISTAKABLE_MARKER_LENGTH  # "####"
    follows_a_sentence = re.search(r"\n|[.!?]\s", before.lstrip()) is not None  # "Add. A: 5"
    number = exact_number(part)
    marks_the_only_number = number is not None and number == sole_number(text)  # "x = 5"
    if is_long or follows_a_sentence or marks_the_only_number:
        return ExpectedReading(part)
    return ExpectedReading(text, doubtful_part=part)


def may_have_unit(answer: str) -> bool:
    """Tell "50 cents" from "50 Cent", whose capital makes it a name."""
    return _NAME_AFTER_A_NUMBER.search(answer) is None


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    matches = list(pattern.finditer(text))
    return matches[-1] if matches else None


def _answer_group(match: re.Match[str]) -> int:
    """Return the number of the first group that took part, or 0 for the whole match."""
    for number, group in enumerate(match.groups(), 1):
        if group is not None:
            return number
    return 0


def _answer_in(match: re.Match[str]) -> str:
    """Return the answer, with the rest of a number such as -1,200.5 that the match lies within."""
    text = match.string
    start, end = match.span(_answer_group(match))
    answer = text[start:end]
    if re.fullmatch(rf"{_DIGITS},", answer):  # the comma is the sentence's
        return answer.removesuffix(",")
    if not re.fullmatch(_DIGITS, answer):
        return answer
    # The number grows only on a side where the pattern has no marker.
    if end == match.end():
        rest = _REST_OF_A_NUMBER.match(text, end)
        if rest is not None:
            end = rest.end()
    if start == match.start():
        head = _START_OF_A_NUMBER.search(text, max(start - 40, 0), start)
        if head is not None:
            start = head.start()
    return text[start:end]
