"""Telling a text's words from its math."""

import re

from pydecode.evaluate._reports.notation import FUNCTIONS

# Each alternative has one group, which is the math without its delimiters.
MATH_SPAN = re.compile(
    r"""\$\$ ([^$]+) \$\$  # $$x$$
    # $x$. A dollar sign that has a space inside it or a digit outside is a price's.
    | (?<![\\\d]) \$ (?!\s) ((?:\\.|[^\\$\n])+) (?<!\s) \$ (?!\d)
    | \\\( ((?:(?!\\[()]).)+) \\\)  # \(x\)
    | (?<!\\) \\\[ ((?:(?!\\[\[\]]).)+) \\\]  # \[x\]""",
    re.VERBOSE | re.DOTALL,
)
HIDDEN_MATH = "\0"
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")  # but no LaTeX command
# \text{ apples} and \begin{cases} belong to a formula.
_WORDS_WITHIN_MATH = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|operatorname|begin|end)\s?\{[^{}]*\}")


def with_math_hidden(text: str) -> str:
    """Put `HIDDEN_MATH` for each character of a span of math, so that all indices stay the same."""
    return MATH_SPAN.sub(lambda span: HIDDEN_MATH * len(span[0]), text)


def words_in(text: str) -> list[str]:
    """Return the words that are prose, and no part of a formula."""
    words = _WORD.findall(_WORDS_WITHIN_MATH.sub(" ", text))
    return [word for word in words if not re.fullmatch(FUNCTIONS, word)]


def has_digit(text: str) -> bool:
    """Say whether a text has a digit, in any script."""
    return re.search(r"\d", text) is not None
