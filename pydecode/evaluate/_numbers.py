"""The number that a text gives as its answer. It is read whole, or not at all."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pydecode.evaluate._notation import SCALES, UNITS, simplified, with_digits
from pydecode.evaluate._statements import FUNCTIONS, boxed, stated, without_tags, words_in

_MOST_DIGITS = 4000  # the cost of a fraction grows with their square
_CONTEXT = 60  # the characters on each side that say whether a number stands by itself
_SCALES = SCALES | {"万": 10**4, "亿": 10**8}
_DECIMAL = r"(?: \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )"
_ARGUMENT = r"(?: \d | \{ \ ? -? \ ? (?: \d+ (?:\.\d+)? | \.\d+ ) \ ? \} )"
_EXPONENT = r"(?: [-+]?\d+ (?!\.?\d) | \{ \ ? [-+]?\d+ \ ? \} | \( [-+]?\d+ \) )"
_NUMBER = re.compile(
    rf"""(?:
        (?: (?P<whole> \d+ ) (?: \ and\  | \ ? (?=\\) | \  ) )?
        (?: \\frac \ ? (?P<top> {_ARGUMENT} ) \ ? (?P<bottom> {_ARGUMENT} )
            | (?P<numerator> {_DECIMAL} ) \ ?/\ ? (?P<denominator> {_DECIMAL} ) )
        | (?P<start> \d* \. \d* ) \\(?:overline|bar) \ ? (?P<repeated> \d | \{{\d+\}} )
        | (?P<base> {_DECIMAL} ) \ ?\^\ ? (?P<power> {_EXPONENT} )
        | (?P<digits> {_DECIMAL} ) (?: [eE] (?P<e> [-+]?\d+ ) )?
    )
    (?: \ ? (?: \\times | [x*] ) \ ? 10 \ ?\^\ ? (?P<tens> {_EXPONENT} ) )?
    (?P<scales> (?: \ ? (?i: {"|".join(_SCALES)} ) (?![a-z]) )* )
    (?P<percent> \ ?% )?""",
    re.VERBOSE,
)

_GREEK = "\N{GREEK SMALL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}∞"
_OPERAND_ENDS = rf"(?: [\d)\]}}%°!{_GREEK}] | (?<![a-zA-Z'])[a-zA-Z] | \\[a-zA-Z]+ | \bpi )"
_OPERAND_STARTS = rf"(?: [\d\\√{_GREEK}] | [a-zA-Z](?![a-zA-Z']|\ [a-z]{{2}}) | (?:{FUNCTIONS})\b )"
# The commands after which a value starts.
_LEADS_TO = r"\\(?: approx | sim | simeq | to | implies | therefore | [a-zA-Z]*arrow )"
_MONTH = (
    r"\b(?: (?:Jan|Febr?)(?:uary)? | Mar(?:ch)? | Apr(?:il)? | May | June? | July? | Aug(?:ust)?"
    r"| (?:Sept?|Nov|Dec)(?:ember)? | Oct(?:ober)? ) \.?"
)
# A dash with a space after it is a sign only where a value starts. Elsewhere it is punctuation.
_SIGN = re.compile(r"(?: (?<=[=(\[]) | (?<==\ ) | (?<=\bis\ ) | \A ) [-+]\ \Z | [-+]\Z", re.VERBOSE)
_MAKES_THE_SIGN_AN_OPERATOR = re.compile(
    rf"(?: (?! {_LEADS_TO} | a\ ) {_OPERAND_ENDS} \ ? | - ) \Z", re.VERBOSE
)
_PART_OF_A_NAME = re.compile(rf"\b(?<!\\)(?!(?:{FUNCTIONS}|is)\Z)(?:[a-zA-Z]{{2,}}|[A-Z]{{2,}}-)\Z")
_CONTINUES_WHAT_IS_BEFORE = re.compile(
    rf"""(?: [\da-zA-Z{_GREEK}万亿}}] | \d[.:] | \d\ :\ | \d\ x\  | [)\]] \(?
        | [\^_√∛±∓≤≥≠] \ ?[({{]?\ ?
        | (?: (?!{_LEADS_TO}) \\[a-zA-Z]+ | \b(?:{FUNCTIONS}) ) (?: _\S+ )? \ ?[({{\[]?\ ?
        | [}}\]] \ ?\{{ \ ? | [\da-zA-Z]\( | \\\{{ \ ?
        | \S \ ?[+*/÷] \ ?\(?\ ?
        | {_OPERAND_ENDS} \ ? (?: - | [<>!]= | [<>] ) \ ?\(?\ ? | (?<!\w)-\(
        | \d\ (?: plus | minus | times | divided\ by | over | out\ of | mod | choose )\ [ ]?
        | \b(?: root\ of | between\ \d[\d.]*%?\ and )\ [ ]?
        | (?<!from\ )(?<![\d.]) \d[\d.]*%? \ to\ [ ]?
        | {_MONTH} \ \d\d?(?:st|nd|rd|th)?,?\  | \d(?:st|nd|rd|th)?\ {_MONTH} ,?\ [ ]?
    ) \Z""",
    re.VERBOSE,
)
_CONTINUED_BY_WHAT_IS_AFTER = re.compile(
    rf"""(?!(?:{UNITS})\b) [a-zA-Z] | [\d(] | [.:]\d | \ :\ \d | \ x\ \d
    | \ ?(?: [\^_√∛±∓≤≥≠] | (?!μ[a-zA-Z])[{_GREEK}] | (?:{FUNCTIONS})\b | (?:squared|cubed)\b )
    | \ ?(?!{_LEADS_TO}|\\end|\\checkmark|\\Omega) \\[a-zA-Z]
    | \ [a-z] (?![a-zA-Z'.]|\ [a-zA-Z]{{2}}|\.[a-z]) | \ [a-z]\.(?![a-z])
    | \ ?[-+*/÷<>]=? \ ?[(-]? {_OPERAND_STARTS}
    | \ (?: plus | minus | times | divided\ by | over | to | mod | choose )\ \d""",
    re.VERBOSE,
)
# In prose, these are units. In a box they may as well be variables.
_PROSE_UNIT = re.compile(
    rf"""[ /]?[mgshlL] (?![a-zA-Z\d^_(] | \ ?[-+*=\\]\ ?\w)
    | (?!{FUNCTIONS}) (?: [a-z]{{4,}} | [A-Z][a-z]+ ) \b""",
    re.VERBOSE,
)
_LARGE_UNIT = (
    r"(?: hours? | hrs? | h | minutes? | feet | foot | ft | dollars? | pounds? | lbs? | [°'] )"
)
_SMALL_UNIT = r"""(?: min | sec | inch | in\b | cents? | ounces? | oz | ['"] )"""
# This one is of the text on both sides, with # for the number.
_ONE_OF_SEVERAL = re.compile(
    rf"""{_OPERAND_ENDS} \ ?[,;]\ ? \# \ ?\\?[)\]}}] | [(\[] \ ? \# \ ?[,;]\ ?-? {_OPERAND_STARTS}
    | \| \ ?\# \| | \|\# \ ?\|
    | {_MONTH} \ \# (?!\ [a-z]) | \# (?:st|nd|rd|th)? \ {_MONTH} (?![a-z])
    | \d\ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \# \ ?{_SMALL_UNIT}
    | \# \ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \d+ \ ?{_SMALL_UNIT}""",
    re.VERBOSE,
)
_UNIT_WORDS = re.compile(
    rf"""(?: \ ?°[CF]? )? (?:
        [ /-]? (?: (?:{UNITS})\b | (?<=[ /-]) (?!(?:abc|xyz|and|not)) [a-zA-Z]{{3,}} | a\ [a-z]+
            | [^\x00-\x7f\d]{{1,3}} )
        (?: \.?[ /-] [a-zA-Z]+ ){{0,3}} )?""",
    re.VERBOSE,
)
_ADVERBS = {"about", "approximately", "around", "equal", "exactly", "roughly", "therefore", "thus"}
# The sum that follows its result, as in "18 eggs (9 * 2)".
_WORKING = re.compile(r"(?<=[a-z]{3}) \(\d[\d a-z.]*(?:[-+*]|\\times| x )[^()=]*\d[ a-z]*\)")
_IN_BOLD = re.compile(r"\*\*(.{1,80}?)\*\*")


class Quantity(NamedTuple):
    """A number. That of 50% has the value 50."""

    value: Fraction
    is_percent: bool = False

    def matches(self, other: "Quantity") -> bool:
        """Say whether two are one answer. 50% is both 50 and 0.5, as questions ask for each."""
        if _are_same(self.value, other.value):
            return True
        return self.is_percent != other.is_percent and _are_same(self.share, other.share)

    @property
    def share(self) -> Fraction:
        """Its value, in which 50% is 0.5."""
        return self.value / 100 if self.is_percent else self.value

    def __str__(self) -> str:
        return f"{self.value}%" if self.is_percent else str(self.value)


def _are_same(one: Fraction, other: Fraction) -> bool:
    """Let 1/3 be what it becomes when it is stored as a float."""
    if one == other:
        return True
    return all(1e-300 < abs(value) < 1e9 for value in (one, other)) and float(one) == float(other)


def whole_number(text: str, *, units: bool = False) -> Quantity | None:
    """Return the number that is all of the text, but for its sign, markup and perhaps `units`."""
    text = simplified(text if re.search(r"\d", text) else with_digits(text)).strip()
    text = text.removesuffix(".").rstrip()
    match = _NUMBER.search(text)
    if match is None or text[: match.start()].strip() not in ("", "-", "+"):
        return None
    rest = text[match.end() :]
    is_whole = _UNIT_WORDS.fullmatch(rest) if units else rest in ("", "°", " units")
    return _read(match, is_prose=False) if is_whole else None


def measured(text: str) -> Quantity | None:
    """Return the number of a text like "18 m", whose letter is a unit if the answer is a number."""
    quantity = re.fullmatch(r"(.*\S) [mgshlL](?:/[sh])?", simplified(text).strip())
    return quantity and whole_number(quantity[1])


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
    matches = list(_NUMBER.finditer(side))
    if len(matches) != 1 or re.search(r"\d!|[,;] ?[a-zA-Z\\]\b|\bor\b|^[(\[][^A-Z]", side):
        return None
    return _read(matches[0], is_prose=False)


def _is_a_formula_in_variables(text: str) -> bool:
    text = re.sub(r"(?<=\d) x (?=\d)", "*", text)
    has_variable = re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{1,2}(?![a-zA-Z])", text)
    return bool(has_variable and re.search(r"[-+^/]|\\frac|\d ?[a-zA-Z]\b", text))


def final_number(text: str) -> Quantity | None:
    """Return the number in a text's box, else the one that it calls its answer, else its last."""
    if (boxes := boxed(text)) is not None:
        first, *others = (sole_number(box) or measured(box) for box in boxes or [""])
        agree = first is not None and all(one and one.matches(first) for one in others)
        return first if agree else None
    text = without_tags(text)
    if statement := stated(text):
        if statement.is_explicit:
            matches = _numbers_in(statement.text)
            if matches and _ADVERBS.issuperset(words_in(matches[0].string[: matches[0].start()])):
                return _leading(matches)
        elif (number := whole_number(statement.text, units=True)) is not None:
            return number
    if (number := _emphasised(text)) is not None:
        return number
    matches = _numbers_in(text)
    return None if not matches or _is_hedged(matches) else _read(matches[-1])


def expected_number(text: str) -> Quantity | None:
    """Return the number of a right answer, which may be a worked solution."""
    is_solution = boxed(text) is not None or stated(text) or len(words_in(text)) > 2
    return final_number(text) if is_solution else sole_number(text)


def _numbers_in(prose: str) -> list[re.Match[str]]:
    """Find the numbers, less the digits of a name such as CO2. Words count if there is no other."""
    text = simplified(prose if re.search(r"\d", prose) else with_digits(prose), decimal_comma=True)
    if re.search(r"\d", shorter := _WORKING.sub("", text)):
        text = shorter
    return [one for one in _NUMBER.finditer(text) if not _PART_OF_A_NAME.search(_before(one))]


def _leading(matches: list[re.Match[str]]) -> Quantity | None:
    """Return the number that a sentence starts with, or the result of the sum that it does."""
    first = matches[0]
    number, rest = _read(first), first.string[first.end() :]
    if number is None or rest.lstrip().startswith("="):
        results = [one for one in matches if re.search(r"= ?-?\Z", _before(one))]
        return _read(results[-1]) if results else None
    if len(matches) > 1 and re.fullmatch(r", ?|,? (?:and|or) ", _between(*matches[:2])):
        second = _read(matches[1])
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
    return number if number in map(_read, _numbers_in(line)) else None


def _is_hedged(matches: list[re.Match[str]]) -> bool:
    """Tell "3 or 4" from "1/2 or 0.5"."""
    last_two = matches[-2:]
    if len(last_two) < 2 or _between(*last_two) != " or ":
        return False
    return all(one[0].isdigit() for one in last_two)


def _before(match: re.Match[str]) -> str:
    return match.string[max(match.start() - _CONTEXT, 0) : match.start()]


def _between(first: re.Match[str], second: re.Match[str]) -> str:
    return first.string[first.end() : second.start()].removesuffix("-")


def _read(match: re.Match[str], *, is_prose: bool = True) -> Quantity | None:
    """Return a number with its sign, unless it is a piece of a formula, range, time or date."""
    before, after = _before(match), match.string[match.end() : match.end() + _CONTEXT]
    is_negative = False
    if sign := _SIGN.search(before):
        before, is_negative = before[: sign.start()], "-" in sign[0]
        if _MAKES_THE_SIGN_AN_OPERATOR.search(before):
            return None
    has_unit = is_prose and _PROSE_UNIT.match(after)
    if (
        _CONTINUES_WHAT_IS_BEFORE.search(before)
        or (not has_unit and _CONTINUED_BY_WHAT_IS_AFTER.match(after))
        or _ONE_OF_SEVERAL.search(f"{before.replace('#', '')}#{after.replace('#', '')}")
    ):
        return None
    try:
        size = _size(match)
    except (ZeroDivisionError, OverflowError):
        return None
    return Quantity(-size if is_negative else size, match["percent"] is not None)


def _size(match: re.Match[str]) -> Fraction:
    if len(match[0]) > _MOST_DIGITS:
        raise OverflowError
    if match["repeated"]:
        digits, places = match["repeated"].strip("{}"), len(match["start"].partition(".")[2])
        tail = Fraction(int(digits), (10 ** len(digits) - 1) * 10**places)
        size = _fraction(f"0{match['start']}") + tail
    elif match["base"]:
        size = _power(match["base"], match["power"])
    elif match["digits"]:
        size = _fraction(match["digits"]) * _power("10", match["e"] or "0")
    else:
        top, bottom = match["top"] or match["numerator"], match["bottom"] or match["denominator"]
        size = _fraction(top) / _fraction(bottom)
        if match["whole"]:
            size += int(match["whole"])
    size *= _power("10", match["tens"] or "0")
    for scale in re.findall("|".join(_SCALES), match["scales"].lower()):
        size *= _SCALES[scale]
    if max(size.numerator, size.denominator).bit_length() > 3.4 * _MOST_DIGITS:
        raise OverflowError
    return size


def _fraction(written: str) -> Fraction:
    return Fraction(Decimal(re.sub(r"[ {}()]", "", written)))


def _power(base: str, exponent: str) -> Fraction:
    power = int(_fraction(exponent))
    if len(base) * abs(power) > _MOST_DIGITS:
        raise OverflowError
    return _fraction(base) ** power
