"""The number that a text of any length gives as its answer. It is read whole, or not at all."""

import re

from pydecode.evaluate._reports.boxes import boxed
from pydecode.evaluate._reports.lone_number import exact_number, number_asked_for, sole_number
from pydecode.evaluate._reports.notation import FUNCTIONS, simplified
from pydecode.evaluate._reports.numerals import with_digits
from pydecode.evaluate._reports.prose import has_digit, words_in
from pydecode.evaluate._reports.quantities import NUMBER, Quantity, read_number
from pydecode.evaluate._reports.statements import stated, within_answer_tags
from pydecode.evaluate._reports.surroundings import is_denied, text_before

# The letters before the digits of CO2 or COVID-19, but not those of log2 or "is2".
_START_OF_A_NAME = re.compile(
    rf"\b(?<!\\)(?!(?:{FUNCTIONS}|is)\Z)(?:[a-zA-Z]{{2,}}|[A-Z]{{2,}}-)\Z"
)
# "to 2 decimal (places)" or "at 3 s.f."
_PRECISION = re.compile(r"\b(?:to|at) \d+ (?:decimal|significant|d\.?p\b|s\.?f\b)")
_DIGIT_OR_FRACTION = re.compile(r"[\d¼-¾⅐-⅞]")
_VARIABLE_EQUALS = r"(?P<variable>[a-z])(?:_\{?\d\}?)? ?= ?"  # x =, x_1 =
_ADVERBS = {"about", "approximately", "around", "equal", "exactly", "roughly", "therefore", "thus"}
# The calculation that follows its result, as in "18 eggs (9 * 2)".
_WORKING_IN_BRACKETS = re.compile(
    r"""(?<=[a-z]{3}) \ \(  # after a word
    \d [\d a-z.]*  # 9 eggs
    (?: [-+*] | \\times | \ x\  )
    [^()=]* \d [ a-z]* \)  # 2 dollars""",
    re.VERBOSE,
)
# An equals sign, before any punctuation or any word that starts a reason.
_GOES_ON_TO_A_RESULT = re.compile(r"(?:(?!\b(?:because|since|as|for|when|if)\b)[^,;:(=])*=")
_IN_BOLD = re.compile(r"\*\*(?P<content>.{1,80}?)\*\*")


def final_number(text: str) -> Quantity | None:
    """Return the number in a text's box, else the one that it calls its answer, else its last."""
    boxes = boxed(text)
    if boxes is not None:
        return _number_of_boxes(boxes)
    text = within_answer_tags(text)
    statement = stated(text)
    if statement is not None:
        if statement.is_explicit:
            matches = _numbers_if_it_starts_with_one(statement.text)
            if matches:
                return _leading_number(matches)
        number = exact_number(statement.text, units=True)
        if number is not None:
            return number
    return _number_in_bold(text) or _last_number(text)


def stated_number(sentence: str) -> Quantity | None:
    """Return the number of a sentence that is known to state the answer."""
    matches = _numbers_if_it_starts_with_one(sentence)
    return _leading_number(matches) if matches else final_number(sentence)


def expected_number(text: str) -> Quantity | None:
    """Return the number of a right answer, which may be a worked solution."""
    is_solution = boxed(text) is not None or stated(text) is not None or len(words_in(text)) > 2
    return final_number(text) if is_solution else sole_number(text)


def _number_of_boxes(boxes: list[str]) -> Quantity | None:
    """Return the number that all of an answer's boxes agree on."""
    if not boxes:
        return None
    first, *others = map(number_asked_for, boxes)
    if first is None:
        return None
    all_agree = all(other is not None and other.matches(first) for other in others)
    return first if all_agree else None


def _numbers_in(prose: str) -> list[re.Match[str]]:
    """Find the numbers, less those that are denied and the digits of a name such as CO2.

    English numerals count only in a text without digits. The matches are in the simplified text.
    """
    if not has_digit(prose):
        prose = with_digits(prose)
    text = simplified(prose, decimal_comma=True)
    text = _WORKING_IN_BRACKETS.sub("", text)
    text = _PRECISION.sub("", text)
    return [
        match
        for match in NUMBER.finditer(text)
        if not _START_OF_A_NAME.search(text_before(match)) and not is_denied(match)
    ]


def _numbers_if_it_starts_with_one(sentence: str) -> list[re.Match[str]]:
    """Return a sentence's numbers, if no word but "about" or the like comes before the first."""
    matches = _numbers_in(sentence)
    if not matches:
        return []
    words_before = words_in(matches[0].string[: matches[0].start()])
    return matches if _ADVERBS.issuperset(words_before) else []


def _leading_number(matches: list[re.Match[str]]) -> Quantity | None:
    """Return the number that a sentence starts with: the 5 of "5 pies" or of "2 + 3 = 5"."""
    first = matches[0]
    number = read_number(first)
    if number is None or _GOES_ON_TO_A_RESULT.match(first.string[first.end() :]):
        results = [match for match in matches if re.search(r"= ?-?\Z", text_before(match))]
        return read_number(results[-1]) if results else None
    if len(matches) > 1 and re.fullmatch(r", ?|,? (?:and|or) ", _between(first, matches[1])):
        # "1/2 or 0.5" is one answer, and "1 or 2" is none.
        second = read_number(matches[1])
        if second is None or not second.matches(number):
            return None
    return number


def _number_in_bold(text: str) -> Quantity | None:
    """Return the one number in bold of the last line that has any, as in "**$64** for 16 cups"."""
    line = next(filter(has_digit, reversed(text.splitlines())), "")
    bold_parts = [bold for bold in _IN_BOLD.finditer(line) if has_digit(bold["content"])]
    if len(bold_parts) != 1:
        return None
    [bold] = bold_parts
    is_an_operand = "=" in line[bold.end() :]
    is_a_numbered_heading = re.match(r"\d+[.)] ", bold["content"]) is not None
    if is_an_operand or is_a_numbered_heading:
        return None
    number = exact_number(bold["content"], units=True)
    # It may be a piece all the same, as in "**2**/3".
    return number if number in map(read_number, _numbers_in(line)) else None


def _last_number(text: str) -> Quantity | None:
    """Return a text's last number, unless that is the last of several answers."""
    matches = _numbers_of_last_line(text)
    if not matches:
        return None
    if len(matches) > 1 and _are_listed_answers(matches[-2], matches[-1]):
        return None
    return read_number(matches[-1])


def _numbers_of_last_line(text: str) -> list[re.Match[str]]:
    """Return the numbers of the last line that has any. The lines above it cost nothing."""
    if not has_digit(text):
        return _numbers_in(text)
    # Each line keeps the break before it, after which a dash is a bullet and no sign.
    for line in reversed(re.split(r"(?=\n)", text)):
        if _DIGIT_OR_FRACTION.search(line):
            matches = _numbers_in(line)
            if matches:
                return matches
    return []


def _are_listed_answers(first: re.Match[str], second: re.Match[str]) -> bool:
    """Tell "3 or 4", "are 3, 4" and "x = 3 and x = 4" from "1/2 or 0.5" and "x = 3 and y = 4"."""
    before = text_before(first).removesuffix("-")
    between = _between(first, second)
    second_name = re.fullmatch(rf"(?:,|,? and|,? or) {_VARIABLE_EQUALS}", between)
    if second_name is not None:
        first_name = re.search(rf"\b{_VARIABLE_EQUALS}\Z", before)
        return first_name is not None and first_name["variable"] == second_name["variable"]
    if between == " or ":
        return first[0].isdigit() and second[0].isdigit()
    if re.fullmatch(r", |,? and ", between):
        return re.search(r"\bare:? [-\d./, ]*\Z", before) is not None  # are 1, 2, 3 and 4
    return False


def _between(first: re.Match[str], second: re.Match[str]) -> str:
    """Return the text between two numbers, less the second one's sign."""
    return first.string[first.end() : second.start()].removesuffix("-")
