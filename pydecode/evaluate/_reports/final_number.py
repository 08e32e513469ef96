"""The number that a text gives as its answer. It is read whole, or not at all."""

import re

from pydecode.evaluate._reports.notation import UNITS, simplified, with_digits
from pydecode.evaluate._reports.quantities import NUMBER, Quantity, read_number, text_before
from pydecode.evaluate._reports.statements import FUNCTIONS, boxed, stated, without_tags, words_in

_PART_OF_A_NAME = re.compile(rf"\b(?<!\\)(?!(?:{FUNCTIONS}|is)\Z)(?:[a-zA-Z]{{2,}}|[A-Z]{{2,}}-)\Z")
_PRECISION = re.compile(r"\b(?:to|at) \d+ (?:decimal|significant|d\.?p\b|s\.?f\b)")
# What may follow a number that is a whole answer: a unit of up to four words.
_UNIT_WORDS = re.compile(
    rf"""(?: \ ?°[CF]? )? (?:
        [ /-]? (?: (?:{UNITS})\b | (?<=[ /-]) (?!(?:and|not)\b) [a-zA-Z]{{3,}} | a\ [a-z]+
            | [^\x00-\x7f\d]{{1,3}} )
        (?: \.?[ /-] [a-zA-Z]+ ){{0,3}} )?""",
    re.VERBOSE,
)
# A factorial, a variable, a list or a bound. "(C) 18" is only a choice with its number.
_MORE_THAN_A_NUMBER = re.compile(r"\d!|\d [A-Z]\Z|[,;] ?[a-zA-Z\\]\b|\bor\b|\A[(\[][^A-Z]|\A[<>]")
_NEGATION = re.compile(r"(?:\bnot|n't) \Z")
_NUMERAL = re.compile(r"[\d¼-¾⅐-⅞]")
_NAMED_VALUE = r"([a-z])(?:_\{?\d\}?)? ?= ?"
_ADVERBS = {"about", "approximately", "around", "equal", "exactly", "roughly", "therefore", "thus"}
# The sum that follows its result, as in "18 eggs (9 * 2)".
_WORKING = re.compile(r"(?<=[a-z]{3}) \(\d[\d a-z.]*(?:[-+*]|\\times| x )[^()=]*\d[ a-z]*\)")
_GOES_ON_TO_A_RESULT = re.compile(r"(?:(?!\b(?:because|since|as|for|when|if)\b)[^,;:(=])*=")
_IN_BOLD = re.compile(r"\*\*(.{1,80}?)\*\*")


def whole_number(text: str, *, units: bool = False) -> Quantity | None:
    """Return the number that is all of the text, but for its sign, markup and perhaps `units`."""
    text = simplified(text if re.search(r"\d", text) else with_digits(text)).strip()
    text = text.removesuffix(".").rstrip()
    match = NUMBER.search(text)
    if match is None or text[: match.start()].strip() not in ("", "-", "+"):
        return None
    rest = text[match.end() :]
    is_whole = _UNIT_WORDS.fullmatch(rest) if units else rest in ("", "°", " units")
    return read_number(match, is_prose=False) if is_whole else None


def measured(text: str) -> Quantity | None:
    """Return the number of a text like "18 m", whose letter is a unit if the answer is a number."""
    quantity = re.fullmatch(r"(.*\S) [mgshlA-Z](?:/[sh])?", simplified(text).strip())
    return quantity and whole_number(quantity[1])


def given_number(text: str) -> Quantity | None:
    """Return the number of a reply's box, which is known to answer a question for a number."""
    if (number := sole_number(text) or measured(text)) is not None:
        return number
    # In "m + n = 73", the left side is what was asked for. In "x - y = 0", it is not.
    name, _, value = text.rpartition("=")
    variables = set(re.findall("[a-zA-Z]", re.sub(r"\\[a-z]+", "", name)))
    if len(variables) < 2 or re.search(r"[=<>!,;]|\\(?:[lgn]eq?|pm)\b", name):
        return None
    number = whole_number(value)
    return number if number is not None and number.value != 0 else None


def sole_number(text: str) -> Quantity | None:
    """Return the number of a box or a short right answer, like "x = 5" or "about 5 pies"."""
    if (number := whole_number(text, units=True)) is not None:
        return number
    sides = re.split(r"(?<![<>!])=", simplified(text))
    if any(re.search(r"[,;]|\b(?:and|or)\b", side) for side in sides[1:-1]):
        return None  # several equations
    if len(sides) == 2 and _is_a_formula_in_variables(sides[0]):
        return None  # the equation is the answer
    side = re.split(r"(?<=[\d}%]) ?(?:\\approx|≈)", sides[-1])[0].strip()
    side = re.sub(r"\A\(([^(),]*)\)\Z", r"\1", side)
    matches = list(NUMBER.finditer(side))
    if len(matches) != 1 or _MORE_THAN_A_NUMBER.search(side):
        return None
    return None if _is_negated(matches[0]) else read_number(matches[0], is_prose=False)


def _is_a_formula_in_variables(text: str) -> bool:
    text = re.sub(r"(?<=\d) x (?=\d)", "*", text)
    has_variable = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{1,2}(?![a-zA-Z])", text)
    return bool(has_variable and re.search(r"[-+^/]|\\frac|\d ?[a-zA-Z]\b", text))


def final_number(text: str) -> Quantity | None:
    """Return the number in a text's box, else the one that it calls its answer, else its last."""
    if (boxes := boxed(text)) is not None:
        first, *others = (given_number(box) for box in boxes or [""])
        agree = first is not None and all(one and one.matches(first) for one in others)
        return first if agree else None
    text = without_tags(text)
    statement = stated(text)
    if statement and statement.is_explicit and (matches := _opening_numbers(statement.text)):
        return _leading(matches)
    if statement and (number := whole_number(statement.text, units=True)) is not None:
        return number
    if (number := _emphasised(text)) is not None:
        return number
    matches = _last_numbers(text)
    return None if not matches or _ends_a_list(matches) else read_number(matches[-1])


def stated_number(sentence: str) -> Quantity | None:
    """Return the number of a sentence that is known to state the answer."""
    matches = _opening_numbers(sentence)
    return _leading(matches) if matches else final_number(sentence)


def expected_number(text: str) -> Quantity | None:
    """Return the number of a right answer, which may be a worked solution."""
    is_solution = boxed(text) is not None or stated(text) or len(words_in(text)) > 2
    return final_number(text) if is_solution else sole_number(text)


def _numbers_in(prose: str) -> list[re.Match[str]]:
    """Find the numbers, less those that are denied and the digits of a name such as CO2.

    Words count if there is no other.
    """
    text = simplified(prose if re.search(r"\d", prose) else with_digits(prose), decimal_comma=True)
    text = _PRECISION.sub("", _WORKING.sub("", text))
    return [
        match
        for match in NUMBER.finditer(text)
        if not _PART_OF_A_NAME.search(text_before(match)) and not _is_negated(match)
    ]


def _is_negated(match: re.Match[str]) -> bool:
    return _NEGATION.search(text_before(match).removesuffix("-")) is not None


def _opening_numbers(sentence: str) -> list[re.Match[str]]:
    """Return the numbers of a sentence that starts with one."""
    matches = _numbers_in(sentence)
    if matches and _ADVERBS.issuperset(words_in(matches[0].string[: matches[0].start()])):
        return matches
    return []


def _last_numbers(text: str) -> list[re.Match[str]]:
    """Return the numbers of the last line that has any. The lines above it cost nothing."""
    if not re.search(r"\d", text):
        return _numbers_in(text)
    # Each line keeps the break before it, after which a dash is a bullet and no sign.
    for line in reversed(re.split(r"(?=\n)", text)):
        if _NUMERAL.search(line) and (matches := _numbers_in(line)):
            return matches
    return []


def _leading(matches: list[re.Match[str]]) -> Quantity | None:
    """Return the number that a sentence starts with, or the result of the sum that it does."""
    first = matches[0]
    number, rest = read_number(first), first.string[first.end() :]
    if number is None or _GOES_ON_TO_A_RESULT.match(rest):
        results = [one for one in matches if re.search(r"= ?-?\Z", text_before(one))]
        return read_number(results[-1]) if results else None
    if len(matches) > 1 and re.fullmatch(r", ?|,? (?:and|or) ", _between(*matches[:2])):
        second = read_number(matches[1])
        return number if second is not None and second.matches(number) else None
    return number


def _emphasised(text: str) -> Quantity | None:
    """Return the one number in bold of the last line that has any, as in "**$64** for 16 cups"."""
    line = next((line for line in reversed(text.splitlines()) if re.search(r"\d", line)), "")
    bold = [one for one in _IN_BOLD.finditer(line) if re.search(r"\d", one[1])]
    if len(bold) != 1 or "=" in line[bold[0].end() :] or re.match(r"\d+[.)] ", bold[0][1]):
        return None
    number = whole_number(bold[0][1], units=True)
    # It may be a piece all the same, as in "**2**/3".
    return number if number in map(read_number, _numbers_in(line)) else None


def _ends_a_list(matches: list[re.Match[str]]) -> bool:
    """Tell "3 or 4", "are 3, 4" and "x = 3 and x = 4" from "1/2 or 0.5" and "x = 3 and y = 4"."""
    if len(matches) < 2:
        return False
    previous, last = matches[-2:]
    between = _between(previous, last)
    before = text_before(previous).removesuffix("-")
    if named := re.fullmatch(rf"(?:,|,? and|,? or) {_NAMED_VALUE}", between):
        variable = re.search(rf"\b{_NAMED_VALUE}\Z", before)
        return variable is not None and variable[1] == named[1]
    if between == " or ":
        return previous[0].isdigit() and last[0].isdigit()
    is_joined = re.fullmatch(r", |,? and ", between)
    return bool(is_joined and re.search(r"\bare:? [-\d./, ]*\Z", before))


def _between(first: re.Match[str], second: re.Match[str]) -> str:
    return first.string[first.end() : second.start()].removesuffix("-")
