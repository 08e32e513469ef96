"""A formula as it is written, brought to LaTeX that math-verify reads rightly."""

import re

from pydecode.evaluate._reports.lone_number import exact_number
from pydecode.evaluate._reports.notation import FUNCTIONS, UNITS, ascii_notation
from pydecode.evaluate._reports.quantities import Quantity
from pydecode.evaluate._reports.rewrites import remove, replace, rewritten

_TEXT_COMMAND = r"\\(?:text[a-z]*|mbox|mathrm)\s?"
_OPTIONAL_POWER = r"(?:\^\{?\d\}?)?"
# \text{ cm^2}, but not \text{ million}.
_UNIT_IN_TEXT = rf"{_TEXT_COMMAND}\{{(?![^{{}}]*illion)[a-zA-Z ./]+{_OPTIONAL_POWER}\}}"
_NOT_AFTER_A_TIME = r"(?<!:\d\d)"  # the pm of 5:30 pm is a part of the answer

_LAYOUT = [
    # The delimiters $, \( \) and \[ \], and sizes.
    remove(r"\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\(?:left|right)(?![a-z])\.?"),
    remove(r"<<[^<>]*=[^<>]*>>"),  # GSM8K's <<2*3=6>>
    replace(r"(?<=[\w)])\*\*(?=[\w(])", "^"),  # Python's x**2
    remove(r"\*\*"),  # Markdown's bold
    replace(r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    replace(r"\s+", " "),
    # The separator of 1,\!000 or 1{,}000, and the height of a matrix's row, as in \\[2pt].
    remove(r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3})|(?<=\\\\)\[[\d.]+(?:pt|mm|e[mx])\]"),
]
_SPELLINGS = [
    replace(r"\\varnothing|∅", r"\\emptyset"),
    replace(r"\\[dt]frac", r"\\frac"),
    replace(r"\\[dt]?binom ?(\d) ?(\d)", r"\\binom{\1}{\2}"),  # \dbinom52
    remove(r"^ |[ .]+$"),
    replace(r"°", r"^\\circ"),
    replace(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    replace(r"∞", r"\\infty "),
    replace(r"±", r"\\pm "),
    replace(r"≤|<=", r"\\le "),
    replace(r"≥|>=", r"\\ge "),
    replace("\N{UNION}", r"\\cup "),
    replace(r"√ ?([\d.]+|[a-zA-Z])", r"\\sqrt{\1}"),  # √2, √x
    # √(x + 1) and sqrt(2(x + 1)).
    replace(r"(?:√|(?<![\\a-zA-Z])sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    replace(r"(?<![\\a-zA-Z{])(sin|cos|tan|cot|log|ln|exp)\b", r"\\\1"),  # sin is \sin
    replace(rf"{_TEXT_COMMAND}\{{ ?([ie]) ?\}}", r" \1"),  # \mathrm{i} is a constant, and no unit
]
_UNIT_AT_THE_END = [
    # 5 \text{ cm}^2
    remove(rf"(?:(?<=[\d}})\]])|(?<=\\pi)){_NOT_AFTER_A_TIME} *{_UNIT_IN_TEXT}{_OPTIONAL_POWER}$"),
    # 5\pi cm^2
    remove(rf"(?:(?<=[\d}}])|(?<=\\pi )) *(?:[ckm]m|units?|degrees|radians){_OPTIONAL_POWER}$"),
    # 5 kg
    remove(rf"(?<=[\d}}]){_NOT_AFTER_A_TIME} (?:{UNITS})$"),
]
_WHAT_THE_PARSER_MISREADS = [
    # It takes 2(3) for the mixed number 5, so this makes the product explicit.
    replace(r"((?<![\w^_.])\d+|\)) ?(?=\([\d\\]|\\(?:binom|lfloor|lceil|gcd))", r"\1 \\cdot "),
    # A numeral in a base, 52_8 or (52)_8, is always 52_{8}.
    replace(r"(?:\((\d+)\)|(?<=\d))_(?:(\d+)|\{(\d+)\})$", r"\1_{\2\3}"),
]
_REWRITES = _LAYOUT + _SPELLINGS + _UNIT_AT_THE_END + _WHAT_THE_PARSER_MISREADS

# What a calculation may spell with letters, though it has no variable.
_LETTERS_OF_A_CALCULATION = re.compile(
    rf"\\(?:{FUNCTIONS}|frac|binom|times|cdot|div|pi|circ|[lr]floor|[lr]ceil|approx)(?![a-zA-Z])"
    r"|(?<![a-zA-Z\\])(?:i\b|e(?=\^))"  # the constants of 2i and e^2
    r"|(?<=\d) x (?=\d)"  # 2 x 3
    rf"|{_UNIT_IN_TEXT}"
    r"|(?<=\d) [a-z]{3,}\b"  # 2 apples
)
# f(2), f'(2) or g(1, 2). The rules above may have put a \cdot before the bracket.
_VALUE_OF_A_FUNCTION = re.compile(r"[a-zA-Z]'* ?(?:\\cdot )?\([-\d., ]+\) ?")


def read_formula(text: str) -> Quantity | str | None:
    """Return a plain number as one, anything else as LaTeX, and None if nothing is left."""
    number = exact_number(text, units=True)
    if number is not None:
        return number
    latex = rewritten(ascii_notation(text), _REWRITES)
    working, _, result = latex.rpartition("=")
    if _is_a_calculation(working, result):
        return read_formula(result)
    return latex.strip() or None


def _is_a_calculation(working: str, result: str) -> bool:
    """Tell 10 - 4 = 6 and f(2) = 6, which stand for their results, from an equation."""
    if not re.search(r"\d|\\pi", working):
        return False
    if not (_is_constant(working) or _VALUE_OF_A_FUNCTION.fullmatch(working)):
        return False
    return _is_constant(result) or exact_number(result, units=True) is not None


def _is_constant(latex: str) -> bool:
    """Say whether a formula has neither a variable nor an inequality."""
    rest = _LETTERS_OF_A_CALCULATION.sub("", latex)
    return re.search(r"[^\W\d_]|[<>]", rest) is None
