"""Rewriting a text by a list of regular expressions, one after another."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

Replacement = str | Callable[[re.Match[str]], str]


class Rewrite(NamedTuple):
    """A pattern, and what `re.sub` puts in place of each match."""

    pattern: re.Pattern[str]
    replacement: Replacement


def replace(pattern: str, replacement: Replacement) -> Rewrite:
    """Return the rule that replaces each match."""
    return Rewrite(re.compile(pattern), replacement)


def remove(pattern: str) -> Rewrite:
    """Return the rule that deletes each match."""
    return replace(pattern, "")


def rewritten(text: str, rules: Iterable[Rewrite]) -> str:
    """Apply the rules in order. Each sees what those before it have made."""
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text
