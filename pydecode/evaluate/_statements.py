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
_MARKER = re.compile(
    r"""(?: (?P<explicit>
            (?<!if\ the\ ) (?<!whether\ the\ ) (?<!suppose\ the\ ) \banswer \s is \b [*:]*
            | \bfinal \s answer [*"]* (?: : | (?=\n) ) | 答案[是为] :? )
        | \banswer [*"]* : | \#\#\#\# (?! \s* \d+[.)] \s* [^\W\d] ) )
    [*"\s]*""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"""\n | \.(?=[*"]*(?:\s|\Z)) | 。 | ,\s*" """, re.VERBOSE)
_SECOND_THOUGHTS = re.compile(r"\b(?:wait|actually|or rather|correction|mistake)\b", re.IGNORECASE)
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
    *_, marker = None, *_MARKER.finditer(text)
    if marker is None:
        return None
    rest = text[marker.end() :]
    doubt = _SECOND_THOUGHTS.search(rest)
    if doubt and re.search(r"\d", rest[doubt.end() :]):
        return None
    if "\n" in marker[0] and re.match(r"1[.)] +\S", rest):  # a list of steps
        return None
    sentence = _SENTENCE_END.split(rest, maxsplit=1)[0].strip('*" \t\r')
    return Statement(sentence, marker["explicit"] is not None) if sentence else None


def words_in(text: str) -> list[str]:
    """Return the words that are prose, and no part of a formula."""
    words = _WORD.findall(_NOT_PROSE.sub(" ", text))
    return [word for word in words if not re.fullmatch(FUNCTIONS, word)]
