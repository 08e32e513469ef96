r"""The answer that a text puts in LaTeX's ``\boxed{}``."""

import re

_BOX_COMMAND = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")
_CONTENT_WITHOUT_BRACES = re.compile(r"[^\s$]{0,99}[^\s$.,]")  # the 5 of "$\boxed 5$."
# What may stand between the boxes of one answer, as in "$\boxed{3}$ and $x = \boxed{5}$".
_LAYOUT = re.compile(
    r"""\\text | \\q?quad | \\[ ,;()\[\]]  # LaTeX's spaces and delimiters
    | \b[a-z](?:_\d)?\s?=  # x =, x_1 =
    | [\s${}]""",
    re.VERBOSE,
)
_CONJUNCTION = re.compile(r"[,;]|,?(?:and|or)")


def boxed(text: str) -> list[str] | None:
    """Return what the last box holds, or each of the last boxes if they are listed as one answer.

    That is None for a text with no box, and empty if its only box was cut off.
    """
    commands = list(_BOX_COMMAND.finditer(text))
    if not commands:
        return None
    closing_brace = _closing_braces(text)
    contents: list[str] = []  # from the last box backwards
    is_cut_off = False
    next_box_start = len(text)
    for command in reversed(commands):
        start = command.end()
        if start in closing_brace:
            content = text[start + 1 : closing_brace[start]].strip()
            end = closing_brace[start] + 1
        elif text.startswith("{", start):
            is_cut_off = True
            continue
        elif unbraced := _CONTENT_WITHOUT_BRACES.match(text, start):
            content = unbraced[0]
            end = unbraced.end()
        else:
            continue
        if contents and not _joins_two_boxes(text[end:next_box_start]):
            break
        if content:  # an empty box only repeats the prompt's instruction
            contents.append(content)
            next_box_start = command.start()
    if contents or is_cut_off:
        return list(dict.fromkeys(reversed(contents)))
    return None


def _joins_two_boxes(between: str) -> bool:
    return _CONJUNCTION.fullmatch(_LAYOUT.sub("", between)) is not None


def _closing_braces(text: str) -> dict[int, int]:
    """Map the index of each opening brace to that of its closing one, if it has one."""
    closing = {}
    unclosed = []
    for brace in _BRACE_OR_ESCAPE.finditer(text):
        if brace[0] == "{":
            unclosed.append(brace.start())
        elif brace[0] == "}" and unclosed:
            closing[unclosed.pop()] = brace.start()
    return closing
