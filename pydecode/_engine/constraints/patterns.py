"""The regular expressions that llguidance would misread, or would not finish reading."""

import dataclasses
import re

from pydecode._inputs.limits import MAX_FORCED, MAX_PATTERN, MAX_QUANTIFIERS

# Splits a pattern into lexemes. Those that are in no named group each match one character.
_LEXEME = re.compile(
    r"""
    (?P<open> \( (?: \? (?: P?<\w+> | [\w-]* :? ) )? )  # with the group's name or flags
    | (?P<close> \) )
    | (?P<bar> \| )
    | (?P<quantifier> [?*+] | \{ \s* (?P<min_count> [0-9]* ) [0-9,\s]* \} )
    | \\ [pPxuU] \{ [^{}]* \}                           # an escape with braces
    | \\ .                                              # any other escape
    | \[ \^? \]? (?> \\. | [^\\\[\]] )*+ \]             # a character class
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")
# A count of so many digits is far past the limit, and Python refuses to read thousands.
_MAX_COUNT_DIGITS = 20


def check_pattern(pattern: str) -> None:
    """Refuse a pattern past the limits. Its syntax is for llguidance to check."""
    if len(pattern) > MAX_PATTERN:
        raise ValueError(f"a pattern can have at most {MAX_PATTERN} characters. Shorten it.")
    lexemes = list(_LEXEME.finditer(pattern))
    if lexemes and lexemes[-1].group() == "\\":
        raise ValueError(r"a pattern ends in a lone backslash. Write \\ to match one.")
    is_verbose = any(lexeme["open"] and _VERBOSE_FLAG.match(lexeme["open"]) for lexeme in lexemes)
    if is_verbose and any(lexeme.group() in ("\n", "\r", "\t") for lexeme in lexemes):
        raise ValueError(
            "llguidance matches line breaks and tabs in a pattern even under (?x). Write the "
            "pattern on one line, without comments."
        )
    quantifiers = [lexeme for lexeme in lexemes if lexeme["quantifier"]]
    if len(quantifiers) > MAX_QUANTIFIERS:
        raise ValueError(
            f"a pattern can have at most {MAX_QUANTIFIERS} quantifiers. Give a part that repeats "
            "a count, like (ab?){100}."
        )
    if _length_written_out(lexemes) > MAX_FORCED:
        raise ValueError(
            f"a pattern can demand at most {MAX_FORCED} characters in a row. Lower the counts of "
            "its repetitions."
        )


@dataclasses.dataclass
class _GroupLength:
    """The lengths in a group of a pattern, as far as it has been read."""

    earlier_alternatives: int = 0  # the longest of them
    alternative: int = 0  # the one that is being read
    last_item: int = 0  # what a quantifier would repeat

    @property
    def longest(self) -> int:
        return max(self.earlier_alternatives, self.alternative)

    def add_item(self, length: int) -> None:
        self.alternative += length
        self.last_item = length

    def repeat_last_item(self, count: int) -> None:
        self.alternative += self.last_item * (count - 1)
        self.last_item *= count


def _length_written_out(lexemes: list[re.Match[str]]) -> int:
    """Return the longest alternative's length, with each repetition at its least count, or 1.

    The count ends as soon as it is past the limit.
    """
    enclosing: list[_GroupLength] = []
    group = _GroupLength()
    for lexeme in lexemes:
        if lexeme["open"]:
            enclosing.append(group)
            group = _GroupLength()
        elif lexeme["close"] and enclosing:
            closed = group
            group = enclosing.pop()
            group.add_item(closed.longest)
        elif lexeme["bar"]:
            group = _GroupLength(earlier_alternatives=group.longest)
        elif lexeme["quantifier"]:
            digits = lexeme["min_count"] or "1"
            group.repeat_last_item(max(int(digits[:_MAX_COUNT_DIGITS]), 1))
        else:
            group.add_item(1)
        if group.alternative > MAX_FORCED:
            break
    return group.longest
