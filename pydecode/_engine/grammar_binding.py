"""Gives a request its grammar. That binds the reply, and leaves any thinking before it free."""

import dataclasses
import re
from collections.abc import Iterable
from typing import NamedTuple

from pydecode._engine.constraints.grammar import Grammar
from pydecode._engine.constraints.reply_grammar import MarkerSpelling, ReplyGrammar
from pydecode._engine.masks import Constraint
from pydecode._engine.request import Request
from pydecode._engine.thinking import THINK, Markers, Thinking
from pydecode._engine.thinking_tokens import PromptEnd, ThinkingTokens
from pydecode._inputs.call_options import OPTIONS
from pydecode._inputs.tokenizer import Tokenizer

_NEGATED_CLASS = re.compile(r"\[\^[^\]]*\]")


class AskedGrammar(NamedTuple):
    """One of the options in `GRAMMARS`, and its value as the call gave it."""

    option: str
    value: object


class ReplyBinder:
    """Finds where the replies of a call's requests begin, and binds them by their grammars.

    It serves one call, whose requests share each compiled grammar.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokens = ThinkingTokens(tokenizer)
        self._grammars: dict[tuple[str, int, bool], Grammar] = {}
        self._spellings: dict[Markers, MarkerSpelling] = {}

    def bound(self, request: Request, asked: AskedGrammar | None) -> Request:
        """Return a request that knows of its thinking, under its grammar if it has one."""
        prompt, config = request.prompt, request.config
        prompt_end = PromptEnd(self._tokens, prompt, config)
        thinking = prompt_end.thinking()
        if asked is None:
            return dataclasses.replace(request, thinking=thinking)

        # What follows special tokens alone is decoded as the start of a text.
        has_text = not self._tokens.special.issuperset(prompt.history.tolist())
        grammar = self._grammar(asked, continues=prompt.continues and has_text)
        if config.eos_token_id is None:
            config = config.replace(eos_token_id=grammar.default_eos)

        markers = thinking.opened or prompt_end.expected_markers()
        expected = () if markers is None else (markers,)
        constraint: Constraint = grammar
        if not _closes_the_thinking(asked, (*expected, *thinking.model_markers, THINK)):
            # A marker counts only where the grammar leaves room for one.
            thinking = Thinking(expected, thinking.opened, has_grammar=True)
            if markers is not None:
                constraint = ReplyGrammar(
                    at_once=grammar,
                    later=self._grammar(asked, continues=True),
                    spelling=self._spelling(markers),
                    is_open=thinking.opened is not None,
                    vocab=prompt.vocab,
                )
        return dataclasses.replace(request, config=config, constraint=constraint, thinking=thinking)

    def _grammar(self, asked: AskedGrammar, *, continues: bool) -> Grammar:
        key = asked.option, id(asked.value), continues  # a schema cannot be hashed
        if key not in self._grammars:
            checked = OPTIONS[asked.option].check(asked.value)
            tokenizer = self._tokens.tokenizer
            self._grammars[key] = Grammar(asked.option, checked, tokenizer, continues=continues)
        return self._grammars[key]

    def _spelling(self, markers: Markers) -> MarkerSpelling:
        if markers not in self._spellings:
            self._spellings[markers] = MarkerSpelling(markers, self._tokens)
        return self._spellings[markers]


def _closes_the_thinking(asked: AskedGrammar, families: Iterable[Markers]) -> bool:
    """Say whether a regex or choices spell an end marker themselves, and so bind the whole text."""
    if asked.option == "json_schema":
        return False
    source = _NEGATED_CLASS.sub("", str(asked.value)).replace("\\", "")
    return any(markers.end in source for markers in families)
