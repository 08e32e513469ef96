"""The answer that a user's regular expression finds, in a text and in a right answer."""

import re
from typing import NamedTuple

from pydecode.evaluate._reports.final_number import sole_number, whole_number

_REST_OF_A_NUMBER = re.compile(
    r"\d*(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][-+]?\d+|(?: \d+(?=/\d))?(?:[/:]\d+)+)?"
)
_START_OF_A_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*[.,/:])?\d*\Z")
_MEASURES = (
    "Dollars|Euros?|Cents|Degrees|Percent|Years|Days|Hours|Minutes|Seconds|Miles|Met(?:er|re)s"
)
_NAME_AFTER_A_NUMBER = re.compile(rf"[\w*] (?!(?:{_MEASURES})\b)[A-Z][a-z]{{2,}}")
_AROUND = " \t\r\n()[]*$."
_TELLING_MARKER = 4  # with so many characters, it is not in a right answer by chance


class Reading(NamedTuple):
    """What a right answer says, and the part that it may also mean, if that cannot be told."""

    answer: str
    doubtful: str | None = None


def last_answer(pattern: re.Pattern[str], text: str) -> str | None:
    """Return the first group of the last match, or all of the match if it has no group."""
    match = _last_match(pattern, text)
    return None if match is None else _answer_in(match)


def expected_reading(pattern: re.Pattern[str], text: str) -> Reading:
    """Cut a right answer only where it has the texts' marker. ':(.+)' is none in "10:30"."""
    match = _last_match(pattern, text)
    if match is None or whole_number(text) is not None:
        return Reading(text)
    inner = _answer_in(match)
    before, after = text[: match.start()], text[match.end() :]
    if not before.strip(_AROUND) and not after.strip(_AROUND):
        return Reading(inner)
    marker = "".join(match[0].replace(match[_group(match)], "", 1).split())
    if not marker or before[-1:].isdigit():
        return Reading(text)
    follows_a_solution = re.search(r"\n|[.!?]\s", before.lstrip())
    is_its_number = whole_number(inner) is not None and whole_number(inner) == sole_number(text)
    if len(marker) >= _TELLING_MARKER or follows_a_solution or is_its_number:
        return Reading(inner)
    return Reading(text, inner)


def may_have_unit(answer: str) -> bool:
    """Tell "50 cents" from "50 Cent", whose capital makes it a name."""
    return _NAME_AFTER_A_NUMBER.search(answer) is None


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    *_, last = None, *pattern.finditer(text)
    return last


def _group(match: re.Match[str]) -> int:
    return next((place for place, part in enumerate(match.groups(), 1) if part is not None), 0)


def _answer_in(match: re.Match[str]) -> str:
    """Return the answer, with the rest of a number such as -1,200.5 that the match ends within."""
    text, (start, end) = match.string, match.span(_group(match))
    if re.fullmatch(r"-?[\d,.]*\d,", text[start:end]):  # the comma is the sentence's
        return text[start : end - 1]
    if not re.fullmatch(r"-?[\d,.]*\d", text[start:end]):
        return text[start:end]
    if end == match.end() and (rest := _REST_OF_A_NUMBER.match(text, end)):
        end = rest.end()
    if start == match.start() and (
        head := _START_OF_A_NUMBER.search(text, max(start - 40, 0), start)
    ):
        start = head.start()
    return text[start:end]
