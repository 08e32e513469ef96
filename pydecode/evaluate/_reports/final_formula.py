"""The formula that a text gives as its answer."""

import re

from pydecode.evaluate._reports.boxes import boxed
from pydecode.evaluate._reports.final_number import final_number, stated_number
from pydecode.evaluate._reports.latex import read_formula
from pydecode.evaluate._reports.notation import FUNCTIONS, UNIT_LETTERS
from pydecode.evaluate._reports.prose import MATH_SPAN, has_digit, words_in
from pydecode.evaluate._reports.quantities import Quantity
from pydecode.evaluate._reports.statements import Statement, stated, within_answer_tags

# Matches of `MATH_SPAN` that are listed as one answer, as in "$1$, $2$ or $3$".
_SpanList = list[re.Match[str]]

_LIST_SEPARATOR = re.compile(r",? (?:and|or) |, ?")
# A sign of prose, which therefore ends a formula that has no delimiters.
_PROSE = re.compile(
    rf"""
    # A word of two letters or more that is no command, argument, function or product with a power.
    (?<![\\\w{{^]) (?!(?:{FUNCTIONS})\b|\w[¹²³⁰-₉]) [^\W\d_]{{2,}} (?![\w}}]) [,:]?
    | [\u3000-\u9fff]+  # Chinese or Japanese
    | \n | \.(?!\d) | :\s  # punctuation, but no decimal point or ratio
    | \*\*(?!\d)  # bold, but no power""",
    re.VERBOSE,
)
# The last number is like 2p: two pence in prose, but a product where a formula is asked for.
_ENDS_IN_A_VARIABLE = re.compile(rf"\d[{UNIT_LETTERS}]\b\D*\Z")


def final_formula(text: str) -> Quantity | str | None:
    """Return what a text's box holds, else what it calls its answer, else its last formula."""
    boxes = boxed(text)
    if boxes is not None:
        # Several boxes may spell one number, as 1/2 and 0.5 do.
        repeated_number = final_number(text) if len(boxes) > 1 else None
        return repeated_number or read_formula(", ".join(boxes))

    text = within_answer_tags(text).strip()
    statement = stated(text)
    if statement is None:
        return _last_formula(text)
    sentence = statement.text
    span_lists = _span_lists(sentence)
    before_math = sentence[: span_lists[0][0].start()] if span_lists else None
    if before_math == "":  # "The answer is $x + 1$, as we saw."
        return _read_spans(span_lists[0])
    if _is_only_a_formula(statement):  # "The answer is x + 1."
        return read_formula(sentence)
    if not (statement.is_explicit and has_digit(sentence)):
        return _last_formula(text)
    if before_math is None or _has_number_in_prose(before_math):  # "... is 5 values of $x$."
        number = stated_number(sentence)
        if number is not None and not _ENDS_IN_A_VARIABLE.search(sentence):
            return number
    return _last_formula(sentence)


def expected_formula(text: str) -> Quantity | str | None:
    """Return the formula of a right answer, which may be a worked solution."""
    word_count = len(words_in(text))
    is_wordy = word_count > 3 or (word_count > 0 and "\n" in text)
    is_prose_with_math = is_wordy and re.search(r"[\d$]", text) is not None
    if boxed(text) is not None or stated(text) is not None or is_prose_with_math:
        return final_formula(text)
    return read_formula(text)


def _is_only_a_formula(statement: Statement) -> bool:
    """Say whether all of a statement is the answer. One word or two, like "no solution", is."""
    sentence = statement.text
    if not statement.is_explicit and "=" in sentence:
        return False  # it may be the first step of a solution
    is_short = len(sentence.split()) <= 2 and not has_digit(sentence)
    return is_short or not _has_prose(sentence)


def _last_formula(text: str) -> Quantity | str | None:
    """Return the last span of math, the last number or the last bare formula of a text."""
    span_lists = _span_lists(text)
    if span_lists:
        last_spans = span_lists[-1]
        if not has_digit(text[last_spans[-1].end() :]):
            return _read_spans(last_spans)
    if not _PROSE.search(text.removesuffix(".")):
        return read_formula(text)
    if not _ENDS_IN_A_VARIABLE.search(text):
        number = final_number(text)
        if number is not None:
            return number

    between_words = _PROSE.split(_LIST_SEPARATOR.sub(_as_comma, text))
    formulas = [part for part in between_words if re.search(r"[\d\\π√^+]", part)]
    if formulas:
        formula = read_formula(formulas[-1].strip(" ,"))
        # A plain number here is a piece, such as the 3 of "10 choose 3".
        return None if isinstance(formula, Quantity) else formula
    is_one_word = len(text.split()) == 1
    return read_formula(text) if is_one_word else None


def _has_prose(text: str) -> bool:
    """Say whether a text has any prose but the "and" or "or" of a list."""
    return _PROSE.search(_LIST_SEPARATOR.sub(",", text)) is not None


def _has_number_in_prose(text: str) -> bool:
    """Tell "5 values of" from "5 or", after which a list goes on."""
    digit = re.search(r"\d", text)
    return digit is not None and _has_prose(text[digit.end() :])


def _as_comma(separator: re.Match[str]) -> str:
    """Put a comma for "and" or "or". One that is there keeps its spacing, as in 1,000."""
    return separator[0] if separator[0].strip() == "," else ", "


def _span_lists(text: str) -> list[_SpanList]:
    """Find the spans of math, and group those that are listed together.

    A span after "not" is left out. So is one that only names a variable, unless all do.
    """
    span_lists: list[_SpanList] = []
    previous_end = None
    for span in MATH_SPAN.finditer(text):
        if text.endswith(" not ", 0, span.start()):
            continue
        if previous_end is not None and _LIST_SEPARATOR.fullmatch(text, previous_end, span.start()):
            span_lists[-1].append(span)
        else:
            span_lists.append([span])
        previous_end = span.end()
    with_values = [spans for spans in span_lists if not _is_a_variable(spans[-1])]
    return with_values or span_lists


def _is_a_variable(span: re.Match[str]) -> bool:
    return re.fullmatch(r"\W*[a-zA-Z]\W*", _math_in(span)) is not None


def _math_in(span: re.Match[str]) -> str:
    """Return a span without its delimiters, whichever kind it has."""
    return next(group for group in span.groups() if group is not None).strip(" ,\n")


def _read_spans(spans: _SpanList) -> Quantity | str | None:
    return read_formula(", ".join(map(_math_in, spans)))
