"""A schema, a regex or choices, which llguidance turns into each step's mask."""

import dataclasses
import functools
import json
import re
import types
import weakref
from collections.abc import Collection, Mapping
from decimal import Decimal
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.constraints.grammar_tokens import Opening, TokensByText, TokenTable
from pydecode._engine.constraints.patterns import check_pattern
from pydecode._engine.constraints.schemas import exact_schema
from pydecode._engine.masks import has_token, with_bits
from pydecode._imports import needs_extra
from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import one_grammar
from pydecode._inputs.limits import MAX_FORCED
from pydecode._inputs.scalars import show

# With white space of its own choice, a small model often writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EOS_NAMES = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]")
# Of a larger alphabet only ASCII is spelt out, as its class would use up llguidance's fuel.
_SMALL_ALPHABET = 256
_CANNOT_SPELL = "Allow other text, or use a model whose tokenizer has a token for every byte."
# For each tokenizer, its size and special tokens when it was read, which takes a second or two.
_VOCABULARIES: weakref.WeakKeyDictionary[Any, tuple[Any, TokenTable, Any]] = (
    weakref.WeakKeyDictionary()
)


def _library() -> Any:
    with needs_extra("structured", "structured output", "llguidance"):
        return import_module("llguidance")


class _Tokenizing(types.SimpleNamespace):
    """What llguidance's TokenizerWrapper wraps."""

    def __call__(self, text: bytes) -> list[int]:
        return list(self.tokenize(text.decode()))


def _vocabulary(tokenizer: Any) -> tuple[TokenTable, Any]:
    """Return a tokenizer's tokens, and the same as llguidance takes them."""
    state = len(tokenizer), sorted(tokenizer.all_special_ids)
    if tokenizer not in _VOCABULARIES or _VOCABULARIES[tokenizer][0] != state:
        library, table = _library(), TokenTable(tokenizer)
        tokens = [*table.completed(), b"\xff<eos>"]  # the rows' own EOS ids are the cursor's affair
        source = _Tokenizing(
            tokens=tokens,
            eos_token_id=len(tokens) - 1,
            bos_token_id=None,
            tokenize=functools.lru_cache(maxsize=1024)(table.tokenize),
        )
        wrapped = library.LLTokenizer(library.TokenizerWrapper(source))
        _VOCABULARIES[tokenizer] = state, table, wrapped
    return _VOCABULARIES[tokenizer][1:]


def _eos_of(tokenizer: Any) -> list[int]:
    if tokenizer.eos_token_id is not None:
        return [tokenizer.eos_token_id]
    vocabulary = tokenizer.get_vocab()
    return [vocabulary[name] for name in _EOS_NAMES if name in vocabulary][:1]


def _first_lines(error: object) -> str:
    text = re.split("<state>|<backtrace>", str(error))[0]
    words = (word if len(word) <= 80 else f"{word[:80]}..." for word in text.split())
    return " ".join(words)[:400]


def _lark(rules: str, *named: Any) -> str:
    return json.dumps({"grammars": [{"lark_grammar": rules}, *named]})


def _matcher(vocabulary: Any, grammar: str) -> Any:
    return _library().LLMatcher(vocabulary, grammar, log_level=0)


@functools.cache
def _byte_vocabulary() -> Any:
    return _library().LLTokenizer("byte")


def _schema_grammar(schema: Mapping[str, Any]) -> str:
    # llguidance's own function for this would read the numbers once more, and round them.
    layout = schema.get("x-guidance", {})
    if not isinstance(layout, dict):
        raise ValueError(f"x-guidance must be an object, got {show(layout)}.")
    return json.dumps({"grammars": [{"json_schema": {**schema, "x-guidance": _LAYOUT | layout}}]})


@functools.lru_cache(maxsize=1024, typed=True)
def _reading(number: float) -> Decimal:
    matcher = _matcher(_byte_vocabulary(), _schema_grammar({"const": number}))
    return Decimal(matcher.compute_ff_bytes().decode())


class _Source(NamedTuple):
    grammar: str  # as llguidance takes it
    literals: list[str]  # the texts that it offers whole


def _definition(name: str, value: Any) -> _Source:
    """Return an option's checked value as llguidance takes it, or say what is wrong with it."""
    try:
        if name == "json_schema":
            schema, literals = exact_schema(value, _reading)
            grammar = _schema_grammar(schema)
        elif name == "regex":
            check_pattern(value)
            grammar, literals = _library().LLMatcher.grammar_from_regex(value), []
        else:
            quoted = (json.dumps(text, ensure_ascii=False) for text in value)
            options = " | ".join(quoted).replace("\x7f", r"\u007f")
            grammar, literals = _lark(f"start: TEXT\nTEXT: {options}"), value
        if any(len(text) > MAX_FORCED for text in literals):
            raise ValueError(f"a fixed text can have at most {MAX_FORCED} characters. Shorten it.")
        _check_compiles(grammar)
    except ValueError as error:
        raise ValueError(f"{name} cannot be used: {error}") from None
    return _Source(grammar, literals)


def _check_compiles(grammar: str) -> None:
    matcher = _matcher(_byte_vocabulary(), grammar)
    matcher.compute_bitmask()
    # llguidance warns where lenient or coerce_one_of let it follow a keyword only in part.
    problem = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
    if problem.startswith("oneOf"):
        raise ValueError(
            "llguidance follows oneOf only where it sees that the branches exclude each other. "
            "Write anyOf."
        )
    if problem.startswith("NoExtension"):
        raise ValueError("no text fits it.")
    if problem:
        raise ValueError(_first_lines(problem))


def check_grammar(options: Mapping[str, Any]) -> None:
    """Refuse, before a model loads, the grammar among some checked options if it has a fault."""
    if (name := one_grammar(options)) is not None:
        _definition(name, options[name])


def _within_alphabet(regex_grammar: str, alphabet: str) -> str:
    """Keep a regex from starting on a match that needs other characters later."""
    pattern = json.loads(regex_grammar)["grammars"][0]["lark_grammar"].removeprefix("start: ")
    letters = r"\x{80}-\x{10ffff}" if len(alphabet) > _SMALL_ALPHABET else ""
    for letter in filter(str.isascii, alphabet) if letters else alphabet:
        letters += rf"\x{{{ord(letter):x}}}"
    return _lark(f"start: TEXT\nTEXT: {pattern} & /[{letters}]*/")


class Grammar:
    """What the whole of a generated text must fit. `name` is the option that gave it.

    Unless the text `continues` a prompt's, SentencePiece decodes it without its first space. Tokens
    that begin with a space must then spell that space and a text that fits.
    """

    def __init__(self, name: str, value: Any, tokenizer: Any, *, continues: bool) -> None:
        grammar, literals = _definition(name, value)
        self.name, self.default_eos = name, _eos_of(tokenizer)
        self.own_eos = self.default_eos  # RENAMED
        self._tokenizer = tokenizer  # which the table needs, and does not keep alive
        try:
            self.table, vocabulary = _vocabulary(tokenizer)
        except ValueError as error:
            raise ValueError(f"{name} cannot be used: {error}") from None
        if name == "regex" and self.table.alphabet is not None:
            grammar = _within_alphabet(grammar, self.table.alphabet)
        self._matcher = _matcher(vocabulary, grammar)
        self.opening: Opening | None = None if continues else self.table.opening
        self.after_space: Any = None
        if self.opening is not None and self.opening.spaced.any():
            inner = json.loads(grammar)["grammars"][0] | {"name": "text"}
            self.after_space = _matcher(vocabulary, _lark('start: " " @text', inner))
        for text in literals:
            # A schema's string may come after a space.
            may_be_spaced = self.after_space is not None or name == "json_schema"
            if not (
                self.table.can_spell(text) or (may_be_spaced and self.table.can_spell(" " + text))
            ):
                raise ValueError(
                    f"{name} holds {show(text)}, which this tokenizer cannot spell. {_CANNOT_SPELL}"
                )

    def start(self, eos: Collection[int], free: int) -> "InGrammar":
        """Return where a row stands that ends with one of `eos`, and has `free` tokens first."""
        if not eos:
            raise ValueError(f"{self.name} needs a token that ends the text. Pass eos_token_id.")
        return InGrammar(self, self._matcher.deep_copy(), eos, free, self.opening)


@dataclasses.dataclass
class InGrammar:
    """A row's place in a grammar."""

    grammar: Grammar
    matcher: Any
    eos: Collection[int]
    free: int
    opening: Opening | None  # the grammar's, until the text has a token

    def fork(self) -> "InGrammar":
        """Return a copy that moves by itself."""
        return dataclasses.replace(self, matcher=self.matcher.deep_copy())

    def after(self, token: int) -> "InGrammar":
        """Move past a token, which did not end the row."""
        if self.free:
            self.free -= 1
            return self
        if self.opening is not None and has_token(self.opening.spaced, token):
            self.matcher = self.grammar.after_space.deep_copy()
        self.opening = None
        self.matcher.consume_token(token)  # a failure shows in the next mask
        return self

    def allowed(self) -> Array | None:
        """Return the bitmask of the next token. EOS is in it just where the text may end."""
        if self.free:
            return None
        words = self._mask(self.grammar.table.added)
        if not words.any():  # the one token that llguidance forces cannot stand here
            words = self._mask(self.grammar.table.by_text)
        if not words.any():
            forced = self.matcher.compute_ff_bytes().decode(errors="replace")
            raise ValueError(
                f"this tokenizer cannot spell {show(forced) if forced else 'any text'} where this "
                f"{self.grammar.name} needs it. {_CANNOT_SPELL}"
            )
        return words

    def _mask(self, also: TokensByText) -> Array:
        grammar = self.grammar
        if self.opening is None:
            words = self._next_tokens(self.matcher, also) & grammar.table.real
        else:
            words = self._next_tokens(self.matcher, also) & self.opening.unchanged
            if grammar.after_space is not None:
                spaced = self._next_tokens(grammar.after_space.deep_copy(), also)
                words |= spaced & self.opening.spaced
        return with_bits(words, self.eos, allowed=self.matcher.is_accepting())

    def _next_tokens(self, matcher: Any, also: TokensByText) -> Array:
        """Return a matcher's mask. Where that forces one spelling, allow those of `also` too."""
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        words = words[: len(self.grammar.table.real)].copy()
        error = matcher.get_error()
        if error and not error.startswith("NoExtension"):
            name, cause = self.grammar.name, _first_lines(error)
            raise ValueError(f"llguidance cannot go on with this {name}: {cause}. Simplify it.")
        for token in also.agreeing_with(matcher.compute_ff_bytes()) if also else ():
            if not has_token(words, token) and matcher.validate_tokens([token]):
                words[token // 32] |= np.uint32(1 << token % 32)
        return words
