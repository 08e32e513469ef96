"""The formula that a text gives as its answer, as LaTeX that math-verify reads rightly."""

import re

from pydecode.evaluate._notation import UNITS, ascii_notation
from pydecode.evaluate._numbers import final_number, whole_number
from pydecode.evaluate._quantities import Quantity
from pydecode.evaluate._statements import FUNCTIONS, boxed, stated, without_tags, words_in

# A dollar sign that has a space inside it or a digit outside is a price's.
_MATH = re.compile(
    r"""\$\$ ([^$]+) \$\$ | (?<![\\\d]) \$ (?!\s) ((?:\\.|[^\\$\n])+) (?<!\s) \$ (?!\d)
    | \\\( ((?:(?!\\[()]).)+) \\\) | (?<!\\) \\\[ ((?:(?!\\[\[\]]).)+) \\\]""",
    re.VERBOSE | re.DOTALL,
)
_JOINING = re.compile(r",? (?:and|or) |, ?")
_PROSE = re.compile(
    rf"(?<![\\\w{{^])(?!(?:{FUNCTIONS})\b)[^\W\d_]{{2,}}(?![\w}}])[,:]?"
    r"|[\u3000-\u9fff]+|\n|\.(?!\d)|:\s|\*\*(?!\d)"
)
_TEXT = r"\\(?:text[a-z]*|mbox|mathrm)\s?"
_POWER = r"(?:\^\{?\d\}?)?"
_UNIT_IN_TEXT = rf"{_TEXT}\{{(?![^{{}}]*illion)[a-zA-Z ./]+{_POWER}\}}"
_REWRITES = [
    (r"\\?\$|(?<!\\)\\[()\[\]]|\\displaystyle|\\(?:left|right)(?![a-z])\.?", ""),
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
            text = text[: text.rindex(statement.text) + len(statement.text)]
            if not spans and (number := final_number(text)) is not None:
                return number
    spans = _listed_spans(text)
    if spans and not re.search(r"\d", text[spans[-1][-1].end() :]):
        return _read([_content(span) for span in spans[-1]])
    if not _PROSE.search(text.removesuffix(".")):
        return _read([text])
    if (number := final_number(text)) is not None:
        return number
    formulas = [part for part in _PROSE.split(text) if re.search(r"[\d\\π√^+]", part)]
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


def _listed_spans(text: str) -> list[list[re.Match[str]]]:
    """Group the spans of math that are listed together. One that only names a variable is none."""
    groups: list[list[re.Match[str]]] = []
    for span in _MATH.finditer(text):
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
    return latex.strip() or None
