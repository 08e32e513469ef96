"""The formula that a text gives as its answer, as LaTeX that math-verify reads rightly."""

import re

from pydecode.evaluate._reports.final_number import final_number, stated_number, whole_number
from pydecode.evaluate._reports.notation import SYMBOLS, UNITS, ascii_notation
from pydecode.evaluate._reports.quantities import Quantity
from pydecode.evaluate._reports.statements import (
    FUNCTIONS,
    MATH_SPAN,
    boxed,
    stated,
    without_tags,
    words_in,
)

_JOINING = re.compile(r",? (?:and|or) |, ?")
_PROSE = re.compile(
    rf"(?<![\\\w{{^])(?!(?:{FUNCTIONS})\b|\w[¹²³⁰-₉])[^\W\d_]{{2,}}(?![\w}}])[,:]?"
    r"|[\u3000-\u9fff]+|\n|\.(?!\d)|:\s|\*\*(?!\d)"
)
_ENDS_IN_A_VARIABLE = re.compile(rf"\d[{SYMBOLS}]\b\D*\Z")
_TEXT = r"\\(?:text[a-z]*|mbox|mathrm)\s?"
_POWER = r"(?:\^\{?\d\}?)?"
_UNIT_IN_TEXT = rf"{_TEXT}\{{(?![^{{}}]*illion)[a-zA-Z ./]+{_POWER}\}}"
_REWRITES = [
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\(?:left|right)(?![a-z])\.?", ""),
    (r"<<[^<>]*=[^<>]*>>", ""),  # GSM8K's notes for a calculator
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    (r"\*\*", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\s+", " "),
    (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3})|(?<=\\\\)\[[\d.]+(?:pt|mm|e[mx])\]", ""),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\[dt]?binom ?(\d) ?(\d)", r"\\binom{\1}{\2}"),
    (r"^ |[ .]+$", ""),
    (r"°", r"^\\circ"),
    (r"π|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"∞", r"\\infty "),
    (r"±", r"\\pm "),
    (r"≤|<=", r"\\le "),
    (r"≥|>=", r"\\ge "),
    ("\N{UNION}", r"\\cup "),
    (r"√ ?([\d.]+|[a-zA-Z])", r"\\sqrt{\1}"),
    (r"(?:√|(?<![\\a-zA-Z])sqrt) ?\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\a-zA-Z{])(sin|cos|tan|cot|log|ln|exp)\b", r"\\\1"),
    (rf"{_TEXT}\{{ ?([ie]) ?\}}", r" \1"),
    # A unit at the end.
    (rf"(?:(?<=[\d}})\]])|(?<=\\pi))(?<!:\d\d) *{_UNIT_IN_TEXT}{_POWER}$", ""),
    (rf"(?:(?<=[\d}}])|(?<=\\pi )) *(?:[ckm]m|units?|degrees|radians){_POWER}$", ""),
    (rf"(?<=[\d}}])(?<!:\d\d) (?:{UNITS})$", ""),
    # The parser takes 2(3) for the mixed number 5.
    (r"((?<![\w^_.])\d+|\)) ?(?=\([\d\\]|\\(?:binom|lfloor|lceil|gcd))", r"\1 \\cdot "),
    (r"(?:\((\d+)\)|(?<=\d))_(?:(\d+)|\{(\d+)\})$", r"\1_{\2\3}"),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]
# What a calculation may spell with letters: operations, constants and units.
_NO_VARIABLE = re.compile(
    rf"\\(?:{FUNCTIONS}|frac|binom|times|cdot|div|pi|circ|[lr]floor|[lr]ceil|approx)(?![a-zA-Z])"
    r"|(?<![a-zA-Z\\])(?:i\b|e(?=\^))|(?<=\d) x (?=\d)"
    rf"|{_UNIT_IN_TEXT}|(?<=\d) [a-z]{{3,}}\b"
)
_VALUE_OF_A_FUNCTION = re.compile(r"[a-zA-Z]'* ?(?:\\cdot )?\([-\d., ]+\) ?")


def final_formula(text: str) -> Quantity | str | None:
    """Return what a text's box holds, else what it calls its answer, else its last formula."""
    if (boxes := boxed(text)) is not None:
        repeated_number = final_number(text) if len(boxes) > 1 else None
        return repeated_number or _read(boxes)
    text = without_tags(text).strip()
    if statement := stated(text):
        spans = _listed_spans(statement.text)
        if spans and spans[0][0].start() == 0:
            return _read([_content(span) for span in spans[0]])
        is_short = len(statement.text.split()) <= 2 and not re.search(r"\d", statement.text)
        is_final = statement.is_explicit or "=" not in statement.text
        if is_final and (is_short or not _PROSE.search(_JOINING.sub(",", statement.text))):
            return _read([statement.text])
        if statement.is_explicit and re.search(r"\d", statement.text):
            text = statement.text
            if not spans or _has_number_in_prose(text[: spans[0][0].start()]):
                number = stated_number(text)
                if number is not None and not _ENDS_IN_A_VARIABLE.search(text):
                    return number
    spans = _listed_spans(text)
    if spans and not re.search(r"\d", text[spans[-1][-1].end() :]):
        return _read([_content(span) for span in spans[-1]])
    if not _PROSE.search(text.removesuffix(".")):
        return _read([text])
    if not _ENDS_IN_A_VARIABLE.search(text) and (number := final_number(text)) is not None:
        return number
    parts = _PROSE.split(_JOINING.sub(_as_comma, text))
    formulas = [part for part in parts if re.search(r"[\d\\π√^+]", part)]
    if formulas:
        formula = _read([formulas[-1].strip(" ,")])
        # A plain number here is a piece, such as the 3 of "10 choose 3".
        return None if isinstance(formula, Quantity) else formula
    return _read([text]) if len(text.split()) == 1 else None


def expected_formula(text: str) -> Quantity | str | None:
    """Return the formula of a right answer, which may be a worked solution."""
    words = words_in(text)
    is_prose = (len(words) > 3 or (words and "\n" in text)) and re.search(r"[\d$]", text)
    if boxed(text) is not None or stated(text) or is_prose:
        return final_formula(text)
    return _read([text])


def _has_number_in_prose(text: str) -> bool:
    """Tell "5 values of" from "5 or", after which a list goes on."""
    digit = re.search(r"\d", text)
    return bool(digit and _PROSE.search(_JOINING.sub(",", text[digit.end() :])))


def _as_comma(joining: re.Match[str]) -> str:
    return joining[0] if joining[0].strip() == "," else ", "


def _listed_spans(text: str) -> list[list[re.Match[str]]]:
    """Group the spans of math that are listed together. One that only names a variable is none."""
    groups: list[list[re.Match[str]]] = []
    for span in MATH_SPAN.finditer(text):
        if text.endswith(" not ", 0, span.start()):
            continue
        if groups and _JOINING.fullmatch(text, groups[-1][-1].end(), span.start()):
            groups[-1].append(span)
        else:
            groups.append([span])
    valued = [one for one in groups if not re.fullmatch(r"\W*[a-zA-Z]\W*", _content(one[-1]))]
    return valued or groups


def _content(span: re.Match[str]) -> str:
    return next(part for part in span.groups() if part is not None).strip(" ,\n")


def _read(parts: list[str]) -> Quantity | str | None:
    """Return a plain number as one, and anything else as LaTeX."""
    latex = ", ".join(parts)
    if (number := whole_number(latex, units=True)) is not None:
        return number
    latex = ascii_notation(latex)
    for pattern, replacement in _COMPILED:
        latex = pattern.sub(replacement, latex)
    steps, _, result = latex.rpartition("=")
    if _is_worked_out(steps, result):
        return _read([result])
    return latex.strip() or None


def _is_worked_out(steps: str, result: str) -> bool:
    """Tell a calculation like 10 - 4 = 6, which stands for its result, from an equation."""
    if not re.search(r"\d|\\pi", steps):
        return False
    are_steps = _is_constant(steps) or bool(_VALUE_OF_A_FUNCTION.fullmatch(steps))
    return are_steps and (_is_constant(result) or whole_number(result, units=True) is not None)


def _is_constant(latex: str) -> bool:
    return not re.search(r"[^\W\d_]|[<>]", _NO_VARIABLE.sub("", latex))
