"""Structured output: the mask that a schema, a regex or choices give each step of a row."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pydecode._engine.constraints import matchers
from pydecode._engine.constraints.grammar_source import (
    after_a_space,
    grammar_source,
    within_alphabet,
)
from pydecode._engine.constraints.grammar_tokens import FirstTokens, TokensByText, TokenTable
from pydecode._engine.masks import has_token, with_bits
from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import one_grammar
from pydecode._inputs.scalars import show
from pydecode._inputs.tokenizer import Tokenizer, TokenizerCache

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_EOS_NAMES = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[SEP]")
_CANNOT_SPELL = "Allow other text, or use a model whose tokenizer has a token for every byte."


def check_grammar(options: Mapping[str, object]) -> None:
    """Refuse, before a model loads, the grammar among some checked options if it has a fault."""
    name = one_grammar(options)
    if name is not None:
        grammar_source(name, options[name])


class _GrammarVocabulary(NamedTuple):
    """A tokenizer's tokens, in our table and as llguidance takes them."""

    table: TokenTable
    for_matchers: "LLTokenizer"


def _read_vocabulary(tokenizer: Tokenizer) -> _GrammarVocabulary:
    table = TokenTable(tokenizer)
    return _GrammarVocabulary(table, matchers.new_vocabulary(table.bytes_by_id(), table.tokenize))


def _size_and_special_ids(tokenizer: Tokenizer) -> tuple[int, list[int]]:
    return len(tokenizer), sorted(tokenizer.all_special_ids)


# Reading a vocabulary takes a second or two.
_VOCABULARIES = TokenizerCache(_read_vocabulary, version=_size_and_special_ids)


def _default_eos(tokenizer: Tokenizer) -> list[int]:
    """Return the tokenizer's EOS, or else a token that is named like one, or else none."""
    if tokenizer.eos_token_id is not None:
        return [tokenizer.eos_token_id]
    vocabulary = tokenizer.get_vocab()
    for name in _EOS_NAMES:
        if name in vocabulary:
            return [vocabulary[name]]
    return []


class Grammar:
    """What the whole of a generated text must fit.

    Unless the text `continues` a prompt's, SentencePiece decodes it without its first space. A
    first token that begins with a space must then spell that space and a text that fits.

    Attributes
    ----------
    name : str
        The option that gave it.
    default_eos : list of int
        What ends a text if the call names no EOS.
    first_tokens : FirstTokens or None
        How tokens read at the start of the text, unless it continues a prompt's.
    after_space : LLMatcher or None
        The matcher of a space and then the grammar, if some first tokens lose a space.
    """

    def __init__(self, name: str, value: object, tokenizer: Tokenizer, *, continues: bool) -> None:
        source = grammar_source(name, value)
        self.name = name
        self.default_eos = _default_eos(tokenizer)
        self._tokenizer = tokenizer  # which the table needs, and does not keep alive
        try:
            vocabulary = _VOCABULARIES.get(tokenizer)
        except ValueError as error:
            raise ValueError(f"{name} cannot be used: {error}") from None
        self.table = vocabulary.table

        grammar = source.grammar
        if name == "regex" and self.table.alphabet is not None:
            grammar = within_alphabet(grammar, self.table.alphabet)
        self._matcher = matchers.new_matcher(vocabulary.for_matchers, grammar)
        self.first_tokens = None if continues else self.table.first_tokens
        self.after_space: LLMatcher | None = None
        if self.first_tokens is not None and self.first_tokens.losing_a_space.any():
            self.after_space = matchers.new_matcher(vocabulary.for_matchers, after_a_space(grammar))
        for literal in source.literals:
            self._check_can_spell(literal)

    def _check_can_spell(self, literal: str) -> None:
        if self.table.can_spell(literal):
            return
        # A schema's string may come after the space of a separator.
        may_follow_a_space = self.after_space is not None or self.name == "json_schema"
        if may_follow_a_space and self.table.can_spell(" " + literal):
            return
        raise ValueError(
            f"{self.name} holds {show(literal)}, which this tokenizer cannot spell. {_CANNOT_SPELL}"
        )

    def start(self, eos: Collection[int], free: int) -> "GrammarCursor":
        """Return the cursor of a row that ends with one of `eos`, and has `free` tokens first."""
        if not eos:
            raise ValueError(f"{self.name} needs a token that ends the text. Pass eos_token_id.")
        return GrammarCursor(self, self._matcher.deep_copy(), eos, free, self.first_tokens)


@dataclasses.dataclass
class GrammarCursor:
    """A row's place in a grammar."""

    grammar: Grammar
    matcher: "LLMatcher"
    eos: Collection[int]
    free: int  # so many tokens still come before the text, such as a forced BOS
    first_tokens: FirstTokens | None  # the grammar's, until the text has a token

    def fork(self) -> "GrammarCursor":
        """Return a copy that moves by itself."""
        return dataclasses.replace(self, matcher=self.matcher.deep_copy())

    def after(self, token: int) -> "GrammarCursor":
        """Move past a token, which did not end the row."""
        if self.free:
            self.free -= 1
            return self
        if self.first_tokens is not None:
            after_space = self.grammar.after_space
            if after_space is not None and has_token(self.first_tokens.losing_a_space, token):
                self.matcher = after_space.deep_copy()
            self.first_tokens = None
        self.matcher.consume_token(token)  # a failure shows in the next mask
        return self

    def allowed(self) -> Array | None:
        """Return the bitmask of the next token. EOS is in it just where the text may end.

        Where the grammar forces some text, llguidance allows only the one token that begins it in
        the usual spelling. A model may spell it with added tokens, so those are allowed too.
        """
        if self.free:
            return None
        table = self.grammar.table
        bitmask = self._bitmask(other_spellings=table.added_by_text)
        if bitmask.any():
            return bitmask
        # The usual token cannot stand here, so any spelling will do.
        bitmask = self._bitmask(other_spellings=table.all_by_text)
        if bitmask.any():
            return bitmask
        forced = self.matcher.compute_ff_bytes().decode(errors="replace")
        raise ValueError(
            f"this tokenizer cannot spell {show(forced) if forced else 'any text'} where this "
            f"{self.grammar.name} needs it. {_CANNOT_SPELL}"
        )

    def _bitmask(self, other_spellings: TokensByText) -> Array:
        bitmask = self._matcher_bitmask(self.matcher, other_spellings)
        if self.first_tokens is None:
            bitmask &= self.grammar.table.usable
        else:
            bitmask &= self.first_tokens.unchanged
            if self.grammar.after_space is not None:
                after_space = self.grammar.after_space.deep_copy()
                spaced = self._matcher_bitmask(after_space, other_spellings)
                bitmask |= spaced & self.first_tokens.losing_a_space
        return with_bits(bitmask, self.eos, allowed=self.matcher.is_accepting())

    def _matcher_bitmask(self, matcher: "LLMatcher", other_spellings: TokensByText) -> Array:
        """Return a matcher's bitmask, with those of `other_spellings` that fit its forced text."""
        word_count = len(self.grammar.table.usable)  # the matcher has tokens past the vocabulary
        bitmask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[:word_count].copy()
        error = matcher.get_error()
        if error and not error.startswith(matchers.DEAD_END):
            raise ValueError(
                f"llguidance cannot go on with this {self.grammar.name}: "
                f"{matchers.shorten_error(error)}. Simplify it."
            )
        if other_spellings:
            for token in other_spellings.agreeing_with(matcher.compute_ff_bytes()):
                if not has_token(bitmask, token) and matcher.validate_tokens([token]):
                    bitmask[token // 32] |= np.uint32(1 << (token % 32))
        return bitmask
