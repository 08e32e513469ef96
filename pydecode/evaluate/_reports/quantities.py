"""A number as it is written: its value, and whether what is around it makes it a mere piece.

The patterns are for text that `simplified` has been through.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pydecode.evaluate._reports.notation import SCALES, SYMBOLS, UNITS
from pydecode.evaluate._reports.statements import FUNCTIONS

_MOST_DIGITS = 4000  # the cost of a fraction grows with their square
_CONTEXT = 60  # the characters on each side that say whether a number stands by itself
_SCALES = SCALES | {"万": 10**4, "亿": 10**8}
_DECIMAL = r"(?: \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )"
_ARGUMENT = r"(?: \d | \{ \ ? -? \ ? (?: \d+ (?:\.\d+)? | \.\d+ ) \ ? \} )"
_EXPONENT = r"(?: [-+]?\d+ (?!\.?\d) | \{ \ ? [-+]?\d+ \ ? \} | \( [-+]?\d+ \) )"
NUMBER = re.compile(
    rf"""(?:
        (?: (?P<whole> \d+ ) (?: \ and\  | \ ? (?=\\) | \  ) )?
        (?: \\frac \ ? (?P<top> {_ARGUMENT} ) \ ? (?P<bottom> {_ARGUMENT} )
            | (?P<numerator> {_DECIMAL} ) \ ?/\ ? (?P<denominator> {_DECIMAL} ) )
        | (?P<start> \d* \. \d* ) \\(?:overline|bar) \ ? (?P<repeated> \d | \{{\d+\}} )
        | (?P<base> {_DECIMAL} ) \ ?\^\ ? (?P<power> {_EXPONENT} )
        | (?P<digits> {_DECIMAL} ) (?: [eE] (?P<e> [-+]?\d+ ) )?
    )
    (?: \ ? (?: \\times | [x*] ) \ ? 10 \ ?\^\ ? (?P<tens> {_EXPONENT} ) )?
    (?P<scales> (?: \ ? (?i: {"|".join(_SCALES)} ) s? (?![a-z]) )* )
    (?P<percent> \ ?% )?""",
    re.VERBOSE,
)

_GREEK = "\N{GREEK SMALL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}∞"
_GREEK_TEXT = r"[\u0370-\u03ff]"  # three of these in a row are a word, and no product
_OPERAND_ENDS = rf"""(?: [\d)\]}}%°!] | (?<!{_GREEK_TEXT}{{2}})[{_GREEK}] | (?<![a-zA-Z'])[a-zA-Z]
    | \\[a-zA-Z]+ | \bpi )"""
_UNIT_IN_BRACKETS = (
    rf"\( (?: {UNITS} | [a-zA-Z]{{3,}} (?:\ [a-z]{{2,}})* | (?:(?=[^\W\d])[\u0400-\ud7ff])+ ) \)"
)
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
_OPERATOR_WORD = r"(?: plus | minus | times | divided\ by | over | mod | choose )"
# In these two, each line is one way to be a piece, and its example's number is the 2.
_CONTINUES_WHAT_IS_BEFORE = re.compile(
    rf"""(?: [\da-zA-Z{_GREEK}万亿}}] | [)\]] \(?  # x2, (x + 1)2
        | \d[.:] | \d\ :\ | \d\ x\  # 1.3.2, 3:2, 3 x 2
        | [\^_√∛±∓≤≥≠] \ ?[({{]?\ ?  # x^2
        | (?: (?!{_LEADS_TO}) \\[a-zA-Z]+ | \b(?:{FUNCTIONS}) ) (?: _\S+ )? \ ?[({{\[]?\ ?  # log 2
        | [}}\]] \ ?\{{ \ ? | [\da-zA-Z]\( | \\\{{ \ ?  # a second argument, f(2), a set
        | \S \ ?[+*/÷] \ ?\(?\ ?  # total / 2
        | {_OPERAND_ENDS} \ ? (?: - | [<>!]= | [<>] ) \ ?\(?\ ? | (?<!\w)-\(  # x - 2, x > 2
        | {_OPERAND_ENDS} \ (?: {_OPERATOR_WORD} | out\ of )\  # x plus 2
        | \b(?: root\ of | than | between\ \d[\d.]*%?\ and )\  # between 1 and 2
        | (?<!from\ )(?<!by\ )(?<![\d.]) \d[\d.]*%? \ to\  # 1 to 2, but not: it grew by 1 to 2
        | \d\ (?: thousand | [a-z]+illion )\  # 1 million 2 thousand
        | {_MONTH} \ \d\d?(?:st|nd|rd|th)?,?\  | \d(?:st|nd|rd|th)?\ {_MONTH} ,?\  # a date's year
    ) \Z""",
    re.VERBOSE,
)
_CONTINUED_BY_WHAT_IS_AFTER = re.compile(
    rf"""(?!(?:{UNITS})\b) [a-zA-Z] | \d | (?!{_UNIT_IN_BRACKETS}) \(  # 2x, 2(x + y)
    | [.:]\d | \ :\ \d | \ x\ \d  # 2:30, 2 x 3
    | \ ?(?: [\^_√∛±∓≤≥≠] | (?!μ[a-zA-Z]|{_GREEK_TEXT}{{3}})[{_GREEK}] )  # 2^x, 2π
    | \ ?(?: {FUNCTIONS} | squared | cubed )\b  # 2 sin x
    | \ ?(?!{_LEADS_TO}|\\end|\\checkmark|\\Omega) \\[a-zA-Z]  # 2 and a LaTeX command
    | \ [a-z] (?![a-zA-Z'.]|\ [a-zA-Z]{{2}}|\.[a-z]|-[a-z]{{3}})  # 2 x, but not 2 a day, 2 t-shirts
    | \ [a-z]\.(?![a-z])  # 2 x at the end of a sentence
    | \ (?: xyz? | yz | xz | abc? | bc | ac | pq | mn )\b  # 2 xy
    | \ ?[-+*/÷<>]=? \ ?[(-]? {_OPERAND_STARTS}  # 2 - x, but not 2/day
    | \ {_OPERATOR_WORD} \ {_OPERAND_STARTS} | \ to\ \d  # 2 plus x, 2 to 3""",
    re.VERBOSE,
)
# In prose, these are units. In a box they may as well be variables.
_PROSE_UNIT = re.compile(
    rf"""(?: [ /]?[mgshlL] | [{SYMBOLS}] ) (?![a-zA-Z\d^_(] | \ ?[-+*=\\]\ ?\w)
    | (?!{FUNCTIONS}) (?: [a-z]{{4,}} | [A-Z][a-z]+ ) \b""",
    re.VERBOSE,
)
_LARGE_UNIT = (
    r"(?: hours? | hrs? | h | minutes? | feet | foot | ft | dollars? | pounds? | lbs? | [°'] )"
)
_SMALL_UNIT = r"""(?: min | sec | inch | in\b | cents? | ounces? | oz | ['"] )"""
# This is of the text on both sides, with # for the number: one in a point, between bars, in a date,
# or in a measure like 3 feet 2 inches.
_ONE_OF_SEVERAL = re.compile(
    rf"""{_OPERAND_ENDS} \ ?[,;]\ ? \# \ ?\\?[)\]}}] | [(\[] \ ? \# \ ?[,;]\ ?-? {_OPERAND_STARTS}
    | \| \ ?\# \| | \|\# \ ?\|
    | {_MONTH} \ \# (?!\ [a-z]) | \# (?:st|nd|rd|th)? \ {_MONTH} (?![a-z])
    | \d\ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \# \ ?{_SMALL_UNIT}
    | \# \ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \d+ \ ?{_SMALL_UNIT}""",
    re.VERBOSE,
)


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


def text_before(match: re.Match[str]) -> str:
    """Return what stands just before a number."""
    return match.string[max(match.start() - _CONTEXT, 0) : match.start()]


def read_number(match: re.Match[str], *, is_prose: bool = True) -> Quantity | None:
    """Return a number with its sign, unless it is a piece of a formula, range, time or date."""
    before, after = text_before(match), match.string[match.end() : match.end() + _CONTEXT]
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
