"""What the text around a number says of it: its sign, and whether it is a mere piece.

The 2 of "2x", "1 to 2" or "May 2" is a piece of a formula, a range or a date, and so is no answer.
The patterns are for text that `simplified` has been through.
"""

import re
from typing import Literal

from pydecode.evaluate._reports.notation import FUNCTIONS, UNIT_LETTERS, UNITS

_CONTEXT_LENGTH = 60  # the characters that are looked at, on each side
_GREEK = "\N{GREEK SMALL LETTER ALPHA}-\N{GREEK SMALL LETTER OMEGA}∞"
_GREEK_TEXT = r"[\u0370-\u03ff]"  # three of these in a row are a word, and no product
# What may stand on the left of an operator.
_OPERAND_ENDS = rf"""(?: [\d)\]}}%°!]  # a digit, a closing bracket, 5%, 5°, 5!
    | (?<!{_GREEK_TEXT}{{2}})[{_GREEK}] | (?<![a-zA-Z'])[a-zA-Z]  # a letter that ends no word
    | \\[a-zA-Z]+ | \bpi  # a LaTeX command, or pi
)"""
# What may stand on its right.
_OPERAND_STARTS = rf"""(?: [\d\\√{_GREEK}]  # a digit, a LaTeX command, a root, π
    | [a-zA-Z](?![a-zA-Z']|\ [a-z]{{2}})  # a variable, but not the a of "a day"
    | (?:{FUNCTIONS})\b
)"""
_UNIT_IN_BRACKETS = rf"""\( (?: {UNITS}  # (kg)
    | [a-zA-Z]{{3,}} (?:\ [a-z]{{2,}})*  # (square feet)
    | (?:(?=[^\W\d])[\u0400-\ud7ff])+  # a word in Cyrillic, Chinese and so on
) \)"""
# The commands after which a value starts.
_LEADS_TO = r"\\(?: approx | sim | simeq | to | implies | therefore | [a-zA-Z]*arrow )"
_MONTH = (
    r"\b(?: (?:Jan|Febr?)(?:uary)? | Mar(?:ch)? | Apr(?:il)? | May | June? | July? | Aug(?:ust)?"
    r"| (?:Sept?|Nov|Dec)(?:ember)? | Oct(?:ober)? ) \.?"
)
# A dash with a space after it is a sign only where a value starts. Elsewhere it is punctuation.
_SIGN = re.compile(
    r"""(?: (?<=[=(\[]) | (?<==\ ) | (?<=\bis\ ) | \A ) [-+]\ \Z  # = - 2, (- 2, is - 2
    | [-+]\Z  # -2""",
    re.VERBOSE,
)
# This is of the text before the sign: x -2 and --2, but not "a -2" or an arrow's -2.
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
    rf"""(?: [ /]?[mgshlL] | [{UNIT_LETTERS}] )  # 2m, 2 g, 2p,
        (?![a-zA-Z\d^_(] | \ ?[-+*=\\]\ ?\w)  # unless a formula goes on: 2m^2, 2m + 1
    | (?!{FUNCTIONS}) (?: [a-z]{{4,}} | [A-Z][a-z]+ ) \b  # 2apples, with the space left out""",
    re.VERBOSE,
)
_LARGE_UNIT = (
    r"(?: hours? | hrs? | h | minutes? | feet | foot | ft | dollars? | pounds? | lbs? | [°'] )"
)
_SMALL_UNIT = r"""(?: min | sec | inch | in\b | cents? | ounces? | oz | ['"] )"""
# This is of the text on both sides, with # in place of the number.
_ONE_OF_SEVERAL = re.compile(
    rf"""{_OPERAND_ENDS} \ ?[,;]\ ? \# \ ?\\?[)\]}}]  # (1, 2)
    | [(\[] \ ? \# \ ?[,;]\ ?-? {_OPERAND_STARTS}  # (2, 1)
    | \| \ ?\# \| | \|\# \ ?\|  # |2|
    | {_MONTH} \ \# (?!\ [a-z])  # May 2, but not: in May 2 ships sank
    | \# (?:st|nd|rd|th)? \ {_MONTH} (?![a-z])  # 2nd May
    | \d\ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \# \ ?{_SMALL_UNIT}  # 3 feet 2 inches
    | \# \ ?{_LARGE_UNIT} ,?\ ?(?:and\ )? \d+ \ ?{_SMALL_UNIT}  # 2 feet 3 inches""",
    re.VERBOSE,
)
_NEGATION = re.compile(r"(?:\bnot|n't) \Z")


def text_before(number: re.Match[str]) -> str:
    """Return what stands just before a number."""
    return number.string[max(number.start() - _CONTEXT_LENGTH, 0) : number.start()]


def standalone_sign(number: re.Match[str], *, is_prose: bool) -> Literal["+", "-"] | None:
    """Return the sign of a number that stands by itself, or None if it is a piece."""
    before = text_before(number)
    after = number.string[number.end() : number.end() + _CONTEXT_LENGTH]
    sign = _SIGN.search(before)
    if sign is not None:
        before = before[: sign.start()]
        if _MAKES_THE_SIGN_AN_OPERATOR.search(before):
            return None
    if _is_a_piece(before, after, is_prose=is_prose):
        return None
    return "-" if sign is not None and "-" in sign[0] else "+"


def _is_a_piece(before: str, after: str, *, is_prose: bool) -> bool:
    if _CONTINUES_WHAT_IS_BEFORE.search(before):
        return True
    has_unit = is_prose and _PROSE_UNIT.match(after) is not None
    if not has_unit and _CONTINUED_BY_WHAT_IS_AFTER.match(after):
        return True
    both_sides = before.replace("#", "") + "#" + after.replace("#", "")
    return _ONE_OF_SEVERAL.search(both_sides) is not None


def is_denied(number: re.Match[str]) -> bool:
    """Say whether a number follows a negation, as in "not 2" or "isn't -2"."""
    return _NEGATION.search(text_before(number).removesuffix("-")) is not None
