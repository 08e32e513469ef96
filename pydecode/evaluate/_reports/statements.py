"""Where a text says what its answer is: in a box, or after words such as "the answer is"."""

import re
from typing import NamedTuple

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_WITHOUT_BRACES = re.compile(r"[^\s$]{0,99}[^\s$.,]")
_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
# What stands between the boxes of one answer, as in "$\boxed{3}$ and $x = \boxed{5}$".
_LAYOUT = re.compile(r"\\text|\\q?quad|\\[ ,;()\[\]]|\b[a-z](?:_\d)?\s?=|[\s${}]")
_JOINING = re.compile(r"[,;]|,?(?:and|or)")
# A dollar sign that has a space inside it or a digit outside is a price's.
MATH_SPAN = re.compile(
    r"""\$\$ ([^$]+) \$\$ | (?<![\\\d]) \$ (?!\s) ((?:\\.|[^\\$\n])+) (?<!\s) \$ (?!\d)
    | \\\( ((?:(?!\\[()]).)+) \\\) | (?<!\\) \\\[ ((?:(?!\\[\[\]]).)+) \\\]""",
    re.VERBOSE | re.DOTALL,
)
_HIDDEN = "\0"  # stands for each character of a span of math
_NUMBERED_HEADING = r"[\ *_]* \d[\d.]* (?: [.):] [*_]* \ +\S | [.):\ *_]* (?-i:[A-Z][a-z]) )"
# GSM8K's #### is also a Markdown heading. As a marker, it leads a number or the last line.
_MARKER = re.compile(
    rf"""(?=[af答#]) (?:
        (?P<explicit> \banswer \s is \b (?! \ not\ [-$\\\d] ) [*:]*
            | \bfinal \s answer [*"]* (?: : | (?=\n) ) | 答案[是为] :? )
        | (?<![^\W_]) answer [*"]* :
        | \#\#\#\# (?= [\s*]{{0,9}} [-$\\\d] | .{{0,200}}+ \s*\Z ) (?! {_NUMBERED_HEADING} ) )
    [*"\s]*""",
    re.VERBOSE | re.IGNORECASE,
)
# The words before a marker whose answer is only tried out.
_TENTATIVE = re.compile(
    r"""\b(?: (?: if | whether | suppose | assume | assuming ) \ (?:that\ )? \w+ (?:\ final)?
        | first | initial | previous | earlier | naive | tempting | wrong | incorrect ) \ \Z""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"""\n | \.(?=[*"]*(?:\s|\Z)) | 。 | ,\s*" """, re.VERBOSE)
_BREAK_BEFORE_DISPLAY = re.compile(r"(?<=[a-z:]) *\n\s*(?=\$\$|\\\[)")
_BULLETS = re.compile(r"(?:[-+•] +.*\n? *)+")
_VALUE_STARTS = re.compile(rf"(?:\A|\b(?:is|are|equals) )[* ]*(?=[-$(\\\d{_HIDDEN}])")
# A reason or a condition that follows the value.
_REASON = re.compile(
    rf"""[,;]? \ \(? (?: because | since | when | where | if | attained | achieved
        | (?: for | at | with | as ) (?= \ (?: {_HIDDEN} | [a-z]\ ?= ) ) ) \b""",
    re.VERBOSE,
)
_NUMBER_WITH_AN_ASIDE = re.compile(r"\$?\d[\d,.]*\** (?:\(|for )[^=]*")
_CONCLUSION = re.compile(r"\b(?:so|then|therefore|thus|hence|should be|instead)\b", re.IGNORECASE)
_SECOND_THOUGHTS = re.compile(
    r"""(?: [^\w\s] | \n | \bbut | \boh | \bno | \bhmm ) \ * (?: wait | actually | oops | sorry ) \b
    | \b(?: or\ rather | correction | (?:is|'s)\ actually
        | (?: my | (?:I|we)\ made\ an? | was\ an? ) \ (?:mistake|error)
        | that(?:\ is|'s)\ (?: wrong | incorrect | a\ mistake ) ) \b""",
    re.VERBOSE | re.IGNORECASE,
)
_CHECK = re.compile(r"check|verify|confirm|\byes\b", re.IGNORECASE)
_DIGITS = re.compile(r"\d+(?:[.,]\d+)*")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")
_NOT_PROSE = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|operatorname|begin|end)\s?\{[^{}]*\}")
FUNCTIONS = "sqrt|cbrt|a?(?:rc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp|pi"


class Statement(NamedTuple):
    """The rest of a sentence. After a mere label, such as "Answer:", it may be a first step."""

    text: str
    is_explicit: bool


def boxed(text: str) -> list[str] | None:
    """Return what the last box holds, or each of the last boxes if they are listed as one answer.

    That is None for a text with no box, and empty if its only box was cut off.
    """
    openings = list(_BOX.finditer(text))
    closing = _closing_braces(text) if openings else {}
    contents: list[str] = []
    is_cut_off, later_start = False, len(text)
    for opening in reversed(openings):
        start = opening.end()
        if start in closing:
            content, end = text[start + 1 : closing[start]].strip(), closing[start] + 1
        elif text.startswith("{", start):
            is_cut_off = True
            continue
        elif bare := _WITHOUT_BRACES.match(text, start):
            content, end = bare[0], bare.end()
        else:
            continue
        if contents and not _JOINING.fullmatch(_LAYOUT.sub("", text[end:later_start])):
            break
        if content:  # an empty one repeats the instruction
            contents.append(content)
            later_start = opening.start()
    if contents or is_cut_off:
        return list(dict.fromkeys(reversed(contents)))
    return None


def _closing_braces(text: str) -> dict[int, int]:
    closing, unclosed = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            unclosed.append(brace.start())
        elif brace[0] == "}" and unclosed:
            closing[unclosed.pop()] = brace.start()
    return closing


def without_tags(text: str) -> str:
    """Return what stands between the last <answer> and </answer>, or else all of the text."""
    return next((inner for inner in reversed(_TAGGED.findall(text)) if inner.strip()), text)


def stated(text: str) -> Statement | None:
    """Return what follows the last marker of an answer, unless the text then takes that back."""
    marker = _last_marker(text)
    if marker is None:
        return None
    rest = _BREAK_BEFORE_DISPLAY.sub(" ", text[marker.end() :])
    if "\n" in marker[0]:
        if bullets := _BULLETS.match(rest):
            items = [line.strip()[1:].strip(" .,") for line in bullets[0].strip().splitlines()]
            rest = ", ".join(items) + "\n" + rest[bullets.end() :]
        elif _are_steps(rest):
            return None
    length = len(_SENTENCE_END.split(_with_math_hidden(rest), maxsplit=1)[0])
    sentence = rest[:length].replace("\n", " ").strip('*" \t\r')
    if not sentence or _is_taken_back(sentence, rest):
        return None
    is_explicit = marker["explicit"] is not None
    is_last_result = not _DIGITS.search(rest, length)
    if (is_explicit or is_last_result) and (value := _value_before_reason(sentence)):
        return Statement(value, is_explicit=True)
    if is_last_result and _NUMBER_WITH_AN_ASIDE.fullmatch(sentence):
        is_explicit = is_explicit or not _CONCLUSION.search(sentence)
    return Statement(sentence, is_explicit)


def _last_marker(text: str) -> re.Match[str] | None:
    for marker in reversed(list(_MARKER.finditer(text))):
        if not _TENTATIVE.search(text, max(marker.start() - 40, 0), marker.start()):
            return marker
    return None


def _are_steps(text: str) -> bool:
    """Say whether a text starts with a numbered list, or with one sum under another."""
    first, _, rest = text.partition("\n")
    is_sum = "=" in first and _DIGITS.search(first.partition("=")[0]) is not None
    return bool(re.match(r"1[.)] +\S", first)) or (is_sum and "=" in rest.lstrip().split("\n")[0])


def _with_math_hidden(text: str) -> str:
    return MATH_SPAN.sub(lambda span: _HIDDEN * len(span[0]), text)


def _value_before_reason(sentence: str) -> str | None:
    """Return the 5 of "5, because 2 + 3 = 5" or of "The least is 5 when x = 2"."""
    prose = _with_math_hidden(sentence)
    value = _VALUE_STARTS.search(prose)
    reason = value and _REASON.search(prose, value.end())
    if not value or not reason or _CONCLUSION.search(prose, reason.end()):
        return None
    return sentence[value.end() : reason.start()].strip("* ")


def _is_taken_back(sentence: str, rest: str) -> bool:
    """Tell a correction from a check, which comes to the same number and concludes no other."""
    doubt = _SECOND_THOUGHTS.search(rest)
    if doubt is None:
        return False
    afterthought = rest[doubt.end() :]
    numbers = _DIGITS.findall(afterthought)
    is_repeated = not set(numbers).isdisjoint(_DIGITS.findall(sentence)[-1:])
    is_check = is_repeated and _CHECK.search(afterthought) is not None
    conclusion = _CONCLUSION.search(afterthought)
    concludes_a_number = conclusion is not None and _DIGITS.search(afterthought, conclusion.end())
    return bool(numbers) and (not is_check or bool(concludes_a_number))


def words_in(text: str) -> list[str]:
    """Return the words that are prose, and no part of a formula."""
    words = _WORD.findall(_NOT_PROSE.sub(" ", text))
    return [word for word in words if not re.fullmatch(FUNCTIONS, word)]
