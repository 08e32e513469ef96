"""Making the matchers of llguidance, which is imported only when a grammar is used.

A matcher follows one text through a grammar, and gives the bitmask of the tokens that may come
next.
"""

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from pydecode._imports import needs_extra

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# How llguidance's error begins when no token can continue the text.
DEAD_END = "NoExtension"

_MAX_WORD_IN_ERROR = 80
_MAX_ERROR = 400
_needs_llguidance = functools.partial(needs_extra, "structured", "structured output", "llguidance")


class _TokenizerForWrapper:
    """A vocabulary in the form that llguidance's TokenizerWrapper wraps."""

    def __init__(self, tokens: list[bytes], tokenize: Callable[[str], list[int]]) -> None:
        # llguidance needs an EOS, and 0xFF marks a token as special. No mask lets this one
        # through: rows differ in their EOS ids, so each row's cursor sets those bits.
        self.tokens = [*tokens, b"\xff<eos>"]
        self.eos_token_id = len(tokens)
        self.bos_token_id = None
        self._tokenize = functools.lru_cache(maxsize=1024)(tokenize)

    def __call__(self, text: bytes) -> list[int]:
        return list(self._tokenize(text.decode()))


def new_vocabulary(tokens: list[bytes], tokenize: Callable[[str], list[int]]) -> "LLTokenizer":
    """Return llguidance's form of a vocabulary. `tokenize` spells text that a grammar forces."""
    with _needs_llguidance():
        import llguidance
    wrapper = llguidance.TokenizerWrapper(_TokenizerForWrapper(tokens, tokenize))
    return llguidance.LLTokenizer(wrapper)


def new_matcher(vocabulary: "LLTokenizer", grammar: str) -> "LLMatcher":
    """Return a matcher at the start of a grammar. If that has a fault, `get_error` tells it."""
    with _needs_llguidance():
        import llguidance
    return llguidance.LLMatcher(vocabulary, grammar, log_level=0)


def byte_matcher(grammar: str) -> "LLMatcher":
    """Return a matcher whose tokens are single bytes, to try a grammar without a tokenizer."""
    return new_matcher(_byte_vocabulary(), grammar)


@functools.cache
def _byte_vocabulary() -> "LLTokenizer":
    with _needs_llguidance():
        import llguidance
    return llguidance.LLTokenizer("byte")


def regex_grammar(pattern: str) -> str:
    """Return the grammar of a regular expression."""
    with _needs_llguidance():
        import llguidance
    return llguidance.LLMatcher.grammar_from_regex(pattern)


def shorten_error(error: str) -> str:
    """Return one of llguidance's errors as a short line, without its dump of the parser's state."""
    message = re.split("<state>|<backtrace>", error)[0]
    words = []
    for word in message.split():
        is_long = len(word) > _MAX_WORD_IN_ERROR
        words.append(f"{word[:_MAX_WORD_IN_ERROR]}..." if is_long else word)
    return " ".join(words)[:_MAX_ERROR]
