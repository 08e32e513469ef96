"""The regular expressions that llguidance would misread, or would not finish reading."""

import re

from pydecode._inputs.limits import MAX_FORCED, MAX_PATTERN, MAX_QUANTIFIERS

_PART = re.compile(
    r"""
    (?P<open> \( (?: \? (?: P?<\w+> | [\w-]* :? ) )? )
    | (?P<close> \) )
    | (?P<bar> \| )
    | (?P<quantifier> [?*+] | \{ \s* (?P<count> [0-9]* ) [0-9,\s]* \} )
    | \\ [pPxuU] \{ [^{}]* \}
    | \\ .
    | \[ \^? \]? (?: \\. | [^\\\[\]] )*+ \]
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")


def check_pattern(pattern: str) -> None:
    """Refuse a pattern past the limits. Its syntax is for llguidance to check."""
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"a pattern can have at most {MAX_PATTERN} characters. Shorten it.")
    parts = list(_PART.finditer(pattern))
    if parts and parts[-1][0] == "\\":
        raise ValueError(r"a pattern ends in a lone backslash. Write \\ to match one.")
    is_verbose = any(part["open"] and _VERBOSE.match(part[0]) for part in parts)
    if is_verbose and any(part[0] in ("\n", "\r", "\t") for part in parts):
        raise ValueError(
            "llguidance matches line breaks and tabs in a pattern even under (?x). Write the "
            "pattern on one line, without comments."
        )
    if sum(part["quantifier"] is not None for part in parts) > MAX_QUANTIFIERS:
        raise ValueError(
            f"a pattern can have at most {MAX_QUANTIFIERS} quantifiers. Give a part that repeats "
            "a count, like (ab?){100}."
        )
    if _length_written_out(parts) > MAX_FORCED:
        raise ValueError(
            f"a pattern can demand at most {MAX_FORCED} characters in a row. Lower the counts of "
            "its repetitions."
        )


def _length_written_out(parts: list[re.Match[str]]) -> int:
    """Return the longest alternative's length, with each repetition at its least count, or 1."""
    outer: list[tuple[int, int]] = []
    longest = length = last = 0  # of the group's earlier alternatives, this one, and its last item
    for part in parts:
        if part["open"]:
            outer.append((longest, length))
            longest = length = last = 0
        elif part["close"] and outer:
            last = max(longest, length)
            longest, length = outer.pop()
            length += last
        elif part["bar"]:
            longest, length, last = max(longest, length), 0, 0
        elif part["quantifier"]:
            count = max(int((part["count"] or "1")[:20]), 1)
            length, last = length + last * (count - 1), last * count
        else:
            length, last = length + 1, 1
        if length > MAX_FORCED:
            break
    return max(longest, length)
