"""Where a text states its answer: after a marker such as "the answer is", or between tags."""

import re
from typing import NamedTuple

from pydecode.evaluate._reports.prose import HIDDEN_MATH, with_math_hidden

# The inner group is atomic, as before Python 3.11.5 a possessive repeat loses its place otherwise.
_TAGGED = re.compile(r"<answer>((?>(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
# "2. Add them" or "**2** Add them".
_NUMBERED_HEADING = r"[\ *_]* \d[\d.]* (?: [.):] [*_]* \ +\S | [.):\ *_]* (?-i:[A-Z][a-z]) )"
_MARKER = re.compile(
    rf"""(?=[af答#])  # only for speed: each marker starts with one of these
    (?: (?P<explicit>
            \banswer \s is \b (?! \ not\ [-$\\\d] ) [*:]*  # but not "the answer is not 5"
            | \bfinal \s answer [*"]* (?: : | (?=\n) )
            | 答案[是为] :?  # "the answer is" in Chinese
        )
        | (?<![^\W_]) answer [*"]* :  # a mere label
        # GSM8K's marker, which leads a number or the last line. Else it is a Markdown heading.
        | \#\#\#\# (?= [\s*]{{0,9}} [-$\\\d] | .{{0,200}}+ \s*\Z ) (?! {_NUMBERED_HEADING} )
    )
    [*"\s]*""",
    re.VERBOSE | re.IGNORECASE,
)
# The words before a marker whose answer is only tried out.
_TENTATIVE = re.compile(
    r"""\b(?:
        # suppose that the final (answer is)
        (?: if | whether | suppose | assume | assuming ) \ (?:that\ )? \w+ (?:\ final)?
        # my first (answer is)
        | first | initial | previous | earlier | naive | tempting | wrong | incorrect
    ) \ \Z""",
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"""\n
    | \.(?=[*"]*(?:\s|\Z)) | 。  # a full stop, but no decimal point
    | ,\s*"  # the next key of a JSON object""",
    re.VERBOSE,
)
# A sentence goes on into displayed math on the next line.
_BREAK_BEFORE_DISPLAYED_MATH = re.compile(r"(?<=[a-z:]) *\n\s*(?=\$\$|\\\[)")
_BULLETED_LINES = re.compile(r"(?:[-+•] +.*\n? *)+")
# The start of a sentence or its "is", if a number or math comes next.
_BEFORE_A_VALUE = re.compile(rf"(?:\A|\b(?:is|are|equals) )[* ]*(?=[-$(\\\d{HIDDEN_MATH}])")
# A reason or a condition that follows the value.
_REASON = re.compile(
    rf"""[,;]? \ \(? (?: because | since | when | where | if | attained | achieved
        | (?: for | at | with | as ) (?= \ (?: {HIDDEN_MATH} | [a-z]\ ?= ) )  # at x = 2
    ) \b""",
    re.VERBOSE,
)
# "18 (9 eggs at 2 each)" or "$18 for 9 eggs".
_NUMBER_WITH_AN_ASIDE = re.compile(r"\$?\d[\d,.]*\** (?:\(|for )[^=]*")
_CONCLUSION = re.compile(r"\b(?:so|then|therefore|thus|hence|should be|instead)\b", re.IGNORECASE)
_SECOND_THOUGHTS = re.compile(
    r"""
    # These words count only at the start of a clause: "But wait", but not "they wait".
    (?: [^\w\s] | \n | \bbut | \boh | \bno | \bhmm ) \ * (?: wait | actually | oops | sorry ) \b
    | \b(?: or\ rather | correction | (?:is|'s)\ actually
        | (?: my | (?:I|we)\ made\ an? | was\ an? ) \ (?:mistake|error)
        | that(?:\ is|'s)\ (?: wrong | incorrect | a\ mistake ) ) \b""",
    re.VERBOSE | re.IGNORECASE,
)
_CHECK = re.compile(r"check|verify|confirm|\byes\b", re.IGNORECASE)
_DIGITS = re.compile(r"\d+(?:[.,]\d+)*")


class Statement(NamedTuple):
    """The rest of the sentence after a marker.

    "The answer is" makes it explicit. After a mere label, such as "Answer:", it may be only the
    first step of a solution.
    """

    text: str
    is_explicit: bool


def within_answer_tags(text: str) -> str:
    """Return what stands between the last <answer> and </answer>, or else all of the text."""
    contents: list[str] = _TAGGED.findall(text)
    for content in reversed(contents):
        if content.strip():
            return content
    return text


def stated(text: str) -> Statement | None:
    """Return what follows the last marker of an answer, unless the text then takes that back."""
    marker = _last_marker(text)
    if marker is None:
        return None
    rest = _BREAK_BEFORE_DISPLAYED_MATH.sub(" ", text[marker.end() :])
    if "\n" in marker[0]:  # the marker is a heading, and what follows may be a list
        if bullets := _BULLETED_LINES.match(rest):
            rest = _on_one_line(bullets[0]) + "\n" + rest[bullets.end() :]
        elif _starts_with_steps(rest):
            return None

    sentence_end = _SENTENCE_END.search(with_math_hidden(rest))
    sentence_length = len(rest) if sentence_end is None else sentence_end.start()
    sentence = rest[:sentence_length].replace("\n", " ").strip('*" \t\r')
    if not sentence or _is_taken_back(sentence, rest):
        return None

    is_explicit = marker["explicit"] is not None
    no_number_follows = _DIGITS.search(rest, sentence_length) is None
    if is_explicit or no_number_follows:
        value = _value_before_reason(sentence)
        if value:
            return Statement(value, is_explicit=True)
    is_result_with_aside = (
        no_number_follows
        and _NUMBER_WITH_AN_ASIDE.fullmatch(sentence) is not None
        and _CONCLUSION.search(sentence) is None
    )
    return Statement(sentence, is_explicit=is_explicit or is_result_with_aside)


def _last_marker(text: str) -> re.Match[str] | None:
    for marker in reversed(list(_MARKER.finditer(text))):
        if not _TENTATIVE.search(text, max(marker.start() - 40, 0), marker.start()):
            return marker
    return None


def _on_one_line(bulleted_lines: str) -> str:
    """Return the items of a list without their bullets, and with commas between them."""
    lines = bulleted_lines.strip().splitlines()
    return ", ".join(line.strip()[1:].strip(" .,") for line in lines)


def _starts_with_steps(text: str) -> bool:
    """Say whether a text starts with a numbered list, or with one calculation under another."""
    first_line, _, rest = text.partition("\n")
    if re.match(r"1[.)] +\S", first_line):
        return True
    left_side, equals_sign, _ = first_line.partition("=")
    if not equals_sign or not _DIGITS.search(left_side):
        return False
    second_line = rest.lstrip().partition("\n")[0]
    return "=" in second_line


def _value_before_reason(sentence: str) -> str | None:
    """Return the 5 of "5, because 2 + 3 = 5" or of "The least is 5 when x = 2"."""
    prose = with_math_hidden(sentence)
    lead_in = _BEFORE_A_VALUE.search(prose)
    if lead_in is None:
        return None
    reason = _REASON.search(prose, lead_in.end())
    if reason is None or _CONCLUSION.search(prose, reason.end()):
        return None
    return sentence[lead_in.end() : reason.start()].strip("* ")


def _is_taken_back(sentence: str, rest: str) -> bool:
    """Say whether `rest`, which starts with the sentence, goes on to correct it.

    Second thoughts with a number are a correction, unless they are a check that comes to the
    sentence's last number and concludes no other.
    """
    doubt = _SECOND_THOUGHTS.search(rest)
    if doubt is None:
        return False
    afterthought = rest[doubt.end() :]
    later_numbers = _DIGITS.findall(afterthought)
    if not later_numbers:
        return False
    stated_numbers = _DIGITS.findall(sentence)
    repeats_the_answer = bool(stated_numbers) and stated_numbers[-1] in later_numbers
    if not repeats_the_answer or not _CHECK.search(afterthought):
        return True
    conclusion = _CONCLUSION.search(afterthought)
    return conclusion is not None and _DIGITS.search(afterthought, conclusion.end()) is not None
