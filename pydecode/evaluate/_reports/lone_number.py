"""The number that a short text is: a box, a choice, a right answer, or what a pattern found.

Each function accepts more around the number than the one before it.
"""

import re

from pydecode.evaluate._reports.notation import UNITS, simplified
from pydecode.evaluate._reports.numerals import with_digits
from pydecode.evaluate._reports.prose import has_digit
from pydecode.evaluate._reports.quantities import NUMBER, Quantity, read_number
from pydecode.evaluate._reports.surroundings import is_denied

# What may follow a number that is a whole answer: a unit of up to four words.
_UNIT_WORDS = re.compile(
    rf"""(?: \ ?°[CF]? )?
    (?: [ /-]? (?:
            (?:{UNITS})\b  # 5kg
            | (?<=[ /-]) (?!(?:and|not)\b) [a-zA-Z]{{3,}}  # 5 apples, 5/day, 5-year
            | a\ [a-z]+  # 5 a day
            | [^\x00-\x7f\d]{{1,3}}  # 5元
        )
        (?: \.?[ /-] [a-zA-Z]+ ){{0,3}}  # the further words of 5 sq. ft per day
    )?""",
    re.VERBOSE,
)
_MORE_THAN_A_NUMBER = re.compile(
    r"""\d!  # a factorial
    | \d\ [A-Z]\Z  # a variable: 5 X
    | [,;]\ ?[a-zA-Z\\]\b | \bor\b  # a list: 5, x
    | \A[(\[][^A-Z]  # an interval. "(C) 18" is only a choice with its number.
    | \A[<>]  # a bound""",
    re.VERBOSE,
)


def exact_number(text: str, *, units: bool = False) -> Quantity | None:
    """Return the number that is all of the text, but for its sign, markup and perhaps `units`."""
    if not has_digit(text):
        text = with_digits(text)
    text = simplified(text).strip().removesuffix(".").rstrip()
    match = NUMBER.search(text)
    if match is None or text[: match.start()].strip() not in ("", "-", "+"):
        return None
    rest = text[match.end() :]
    is_all = _UNIT_WORDS.fullmatch(rest) if units else rest in ("", "°", " units")
    return read_number(match, is_prose=False) if is_all else None


def sole_number(text: str) -> Quantity | None:
    """Return the number of a box or a short right answer, like "x = 5" or "about 5 pies"."""
    number = exact_number(text, units=True)
    if number is not None:
        return number
    sides = re.split(r"(?<![<>!])=", simplified(text))  # at =, but not at <=, >= or !=
    if any(re.search(r"[,;]|\b(?:and|or)\b", side) for side in sides[1:-1]):
        return None  # several equations: x = 1, y = 2
    if len(sides) == 2 and _is_a_formula_in_variables(sides[0]):
        return None  # the equation is the answer: x + y = 5
    result = re.split(r"(?<=[\d}%]) ?(?:\\approx|≈)", sides[-1])[0].strip()  # 1/3 of 1/3 ≈ 0.33
    result = re.sub(r"\A\(([^(),]*)\)\Z", r"\1", result)  # 5 of (5)
    matches = list(NUMBER.finditer(result))
    if len(matches) != 1 or _MORE_THAN_A_NUMBER.search(result) or is_denied(matches[0]):
        return None
    return read_number(matches[0], is_prose=False)


def _is_a_formula_in_variables(text: str) -> bool:
    """Tell "x + y" and "2x" from the name "x" and the calculation "2 x 3"."""
    text = re.sub(r"(?<=\d) x (?=\d)", "*", text)
    has_variable = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{1,2}(?![a-zA-Z])", text) is not None
    has_operation = re.search(r"[-+^/]|\\frac|\d ?[a-zA-Z]\b", text) is not None
    return has_variable and has_operation


def number_asked_for(text: str) -> Quantity | None:
    """Return the number of a reply's box, which is known to answer a question for a number."""
    return sole_number(text) or _number_with_unit_letter(text) or _value_of_expression(text)


def _number_with_unit_letter(text: str) -> Quantity | None:
    """Read "18 m" or "18 m/s", whose letter might be a variable under another question."""
    match = re.fullmatch(r"(?P<number>.*\S) [mgshlA-Z](?:/[sh])?", simplified(text).strip())
    return None if match is None else exact_number(match["number"])


def _value_of_expression(text: str) -> Quantity | None:
    """Read "m + n = 73", whose left side is what was asked for. In "x - y = 0", it is not."""
    left_side, _, right_side = text.rpartition("=")
    without_commands = re.sub(r"\\[a-z]+", "", left_side)
    variables = set(re.findall("[a-zA-Z]", without_commands))
    is_a_list_or_relation = re.search(r"[=<>!,;]|\\(?:[lgn]eq?|pm)\b", left_side) is not None
    if len(variables) < 2 or is_a_list_or_relation:
        return None
    number = exact_number(right_side)
    return None if number is None or number.value == 0 else number
