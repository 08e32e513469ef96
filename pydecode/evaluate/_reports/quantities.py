"""A number as it is written, and its exact value.

The patterns are for text that `simplified` has been through.
"""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from pydecode.evaluate._reports.numerals import SCALES
from pydecode.evaluate._reports.surroundings import standalone_sign

_MAX_DIGITS = 4000  # the cost of a fraction grows with their square
_BITS_PER_DIGIT = 3.4  # a little over log2(10)
_SCALES = SCALES | {"万": 10**4, "亿": 10**8}
_ANY_SCALE = "|".join(_SCALES)
_DECIMAL = r"(?: \d+ (?:\.\d+)? | (?<![\w.]) \.\d+ )"  # 12, 1.5, .5
_FRAC_ARGUMENT = r"(?: \d | \{ \ ? -? \ ? (?: \d+ (?:\.\d+)? | \.\d+ ) \ ? \} )"  # 1, {-1.5}
_EXPONENT = r"(?: [-+]?\d+ (?!\.?\d) | \{ \ ? [-+]?\d+ \ ? \} | \( [-+]?\d+ \) )"  # -3, {-3}, (-3)
# A number without its sign, which only the text before it can tell from a dash.
NUMBER = re.compile(
    rf"""(?:
        # A fraction in LaTeX or with a slash, perhaps mixed: 3/4, 2 1/2, 2 and 1/2
        (?: (?P<whole> \d+ ) (?: \ and\  | \ ? (?=\\) | \  ) )?
        (?: \\frac \ ? (?P<latex_top> {_FRAC_ARGUMENT} ) \ ? (?P<latex_bottom> {_FRAC_ARGUMENT} )
            | (?P<slash_top> {_DECIMAL} ) \ ?/\ ? (?P<slash_bottom> {_DECIMAL} ) )
        # A decimal with a bar over the digits that repeat
        | (?P<fixed> \d* \. \d* ) \\(?:overline|bar) \ ? (?P<repeating> \d | \{{\d+\}} )
        # A power: 2^10
        | (?P<base> {_DECIMAL} ) \ ?\^\ ? (?P<exponent> {_EXPONENT} )
        # A decimal: 1.5, 1.5e-3
        | (?P<decimal> {_DECIMAL} ) (?: [eE] (?P<e_exponent> [-+]?\d+ ) )?
    )
    (?: \ ? (?: \\times | [x*] ) \ ? 10 \ ?\^\ ? (?P<power_of_ten> {_EXPONENT} ) )?  # x 10^3
    (?P<scales> (?: \ ? (?i: {_ANY_SCALE} ) s? (?![a-z]) )* )  # hundred thousand
    (?P<percent> \ ?% )?""",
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


def _are_same(first: Fraction, second: Fraction) -> bool:
    """Let 1/3 equal what it becomes when it is stored as a float."""
    if first == second:
        return True
    # Outside this range, rounding to a float could also join numbers that do differ.
    are_moderate = 1e-300 < abs(first) < 1e9 and 1e-300 < abs(second) < 1e9
    return are_moderate and float(first) == float(second)


def read_number(match: re.Match[str], *, is_prose: bool = True) -> Quantity | None:
    """Return a match of `NUMBER` with its sign.

    That is None for a piece of a formula, range, time or date, and for what has no value or too
    many digits. Only in prose is the m of "2m" a unit.
    """
    sign = standalone_sign(match, is_prose=is_prose)
    if sign is None:
        return None
    try:
        value = _scaled_value(match)
    except (ZeroDivisionError, OverflowError):
        return None
    return Quantity(-value if sign == "-" else value, is_percent=match["percent"] is not None)


def _scaled_value(match: re.Match[str]) -> Fraction:
    """Return the value with its power of ten and its words of scale, as in "1.5 million"."""
    if len(match[0]) > _MAX_DIGITS:
        raise OverflowError
    value = _unscaled_value(match) * _power("10", match["power_of_ten"] or "0")
    for scale in re.findall(_ANY_SCALE, match["scales"].lower()):
        value *= _SCALES[scale]
    if max(value.numerator, value.denominator).bit_length() > _BITS_PER_DIGIT * _MAX_DIGITS:
        raise OverflowError
    return value


def _unscaled_value(match: re.Match[str]) -> Fraction:
    """Return the value of the number alone: the 1.5 of "1.5 x 10^3" or of "1.5 million"."""
    if match["repeating"]:
        return _repeating_decimal(match["fixed"], period=match["repeating"].strip("{}"))
    if match["base"]:
        return _power(match["base"], match["exponent"])
    if match["decimal"]:
        return _exact(match["decimal"]) * _power("10", match["e_exponent"] or "0")
    numerator = _exact(match["latex_top"] or match["slash_top"])
    denominator = _exact(match["latex_bottom"] or match["slash_bottom"])
    whole = int(match["whole"] or "0")  # the 2 of "2 1/2"
    return whole + numerator / denominator


def _repeating_decimal(fixed: str, period: str) -> Fraction:
    """Return the value of a decimal that repeats: "0.1" with the period "23" is 0.1 + 23/990."""
    _, _, fixed_decimals = fixed.partition(".")
    nines = 10 ** len(period) - 1
    tail = Fraction(int(period), nines * 10 ** len(fixed_decimals))
    return _exact(f"0{fixed}") + tail  # `fixed` may be a bare point


def _exact(decimal: str) -> Fraction:
    """Return the value of a decimal, which may stand in brackets."""
    return Fraction(Decimal(re.sub(r"[ {}()]", "", decimal)))


def _power(base: str, exponent: str) -> Fraction:
    power = int(_exact(exponent))
    if len(base) * abs(power) > _MAX_DIGITS:
        raise OverflowError
    return _exact(base) ** power
