"""The options of a call that give each request a constraint, guidance or an end to its loops."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pydecode._engine.constraints.grammar import Grammar
from pydecode._engine.constraints.healing import healing_of
from pydecode._engine.constraints.reply_grammar import ReplyGrammar, Spelling
from pydecode._engine.endings import Loops
from pydecode._engine.masks import Constraint
from pydecode._engine.request import Guidance, Request
from pydecode._engine.runner import check_ids, refuse_empty
from pydecode._engine.thinking import THINK, Markers, Thinking
from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.call_options import GRAMMARS, READERS, one_grammar
from pydecode._inputs.per_row import check_counts, flatten, is_scalar, token_rows
from pydecode._inputs.scalars import plain
from pydecode._inputs.spelling import check_tokenizer

# `replacement` chooses the search, which is for `resolve` to do.
NAMES = ("tokenizer", *(name for name in READERS if name != "replacement"))
_NEGATED_CLASS = re.compile(r"\[\^[^\]]*\]")


def with_methods(requests: list[Request], options: Mapping[str, Any]) -> list[Request]:
    """Return the requests with these of `NAMES`, none of which is None."""
    if not options:
        return requests
    grammars = _grammar_of_each(len(requests), options)
    if any(grammars) or any(request.prompt.reader for request in requests):
        name = next((grammar[0] for grammar in grammars if grammar), "text")
        replies = _Replies(_tokenizer(name, options))
        requests = list(map(replies.bound, requests, grammars))
    if READERS["token_healing"](options.get("token_healing", False)):
        tokenizer = _tokenizer("token_healing", options)
        requests = [_healed(request, tokenizer) for request in requests]
    if sizes := READERS["repetition_detection"](options.get("repetition_detection", {})):
        requests = [dataclasses.replace(request, loops=Loops(**sizes)) for request in requests]
    return _with_guidance(requests, options)


def _tokenizer(name: str, options: Mapping[str, Any]) -> Any:
    if "tokenizer" not in options:
        raise ValueError(f"{name} works on text, so it needs tokenizer= too.")
    return check_tokenizer(options["tokenizer"])


def _each(name: str, value: Any, count: int, *, is_several: bool) -> Sequence[Any]:
    if is_several:
        check_counts({name: len(value)}, count)
    return value if is_several else [value] * count


def _grammar_of_each(count: int, options: Mapping[str, Any]) -> list[tuple[str, Any] | None]:
    """Return the name and the value of each request's grammar, if it has one."""
    columns = {}
    for name in filter(options.__contains__, GRAMMARS):
        value = plain(options[name])
        is_several = isinstance(value, list | tuple) and (
            name != "choices" or any(item is None or not is_scalar(item) for item in value)
        )
        columns[name] = _each(name, value, count, is_several=is_several)
    grammars: list[tuple[str, Any] | None] = []
    for place in range(count):
        given = {name: column[place] for name, column in columns.items()}
        chosen = one_grammar(given)
        grammars.append(None if chosen is None else (chosen, given[chosen]))
    return grammars


class _Replies:
    """Finds where the replies of a call's requests begin, and binds them by their grammars."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokens = ThinkingTokens(tokenizer)
        self._grammars: dict[tuple[str, int, bool], Grammar] = {}
        self._spellings: dict[Markers, Spelling] = {}

    def bound(self, request: Request, given: tuple[str, Any] | None) -> Request:
        """Return a request that knows of its thinking, under the grammar that it was `given`."""
        prompt, config = request.prompt, request.config
        thinking = self._tokens.after(prompt, config)
        if given is None:
            return dataclasses.replace(request, thinking=thinking)
        # What follows special tokens alone is decoded as the start of a text.
        continues = prompt.continues and not self._tokens.special.issuperset(
            prompt.history.tolist()
        )
        grammar = self._grammar(*given, continues=continues)
        if config.eos_token_id is None:
            config = config.replace(eos_token_id=grammar.own_eos)
        markers = thinking.opened or self._tokens.opening(prompt, config)
        constraint: Constraint = grammar
        if not _spells_the_thinking(*given, (*filter(None, [markers]), *thinking.own, THINK)):
            # A marker counts only where the grammar leaves room for one.
            own = () if markers is None else (markers,)
            thinking = Thinking(own, thinking.opened, has_grammar=True)
            if markers is not None:
                constraint = ReplyGrammar(
                    at_once=grammar,
                    later=self._grammar(*given, continues=True),
                    spelling=self._spelling(markers),
                    is_open=thinking.opened is not None,
                    vocab=prompt.vocab,
                )
        return dataclasses.replace(request, config=config, constraint=constraint, thinking=thinking)

    def _grammar(self, name: str, value: Any, *, continues: bool) -> Grammar:
        key = name, id(value), continues
        if key not in self._grammars:
            checked, tokenizer = READERS[name](value), self._tokens.tokenizer
            self._grammars[key] = Grammar(name, checked, tokenizer, continues=continues)
        return self._grammars[key]

    def _spelling(self, markers: Markers) -> Spelling:
        if markers not in self._spellings:
            self._spellings[markers] = Spelling(markers, self._tokens)
        return self._spellings[markers]


def _spells_the_thinking(name: str, value: Any, families: Iterable[Markers]) -> bool:
    """Say whether a regex or choices close the thinking themselves, and so bind the whole text."""
    if name == "json_schema":
        return False
    source = _NEGATED_CLASS.sub("", str(value)).replace("\\", "")
    return any(markers.end in source for markers in families)


def _healed(request: Request, tokenizer: Any) -> Request:
    prompt = request.prompt
    if request.constraint is not None:
        raise ValueError(
            f"token_healing and {request.constraint.name} both say how the text begins. Keep one."
        )
    if prompt.start is not None:
        raise ValueError("token_healing needs a model that continues its prompt. Leave it out.")
    if len(prompt.ids) < 2 or not prompt.continues:
        return request
    if (healing := healing_of(tokenizer, last := int(prompt.ids[-1]))) is None:
        return request
    reader = prompt.reader and prompt.reader.healed(prompt.ids.tolist())
    prompt = dataclasses.replace(prompt, ids=prompt.ids[:-1], healed=last, reader=reader)
    return dataclasses.replace(request, prompt=prompt, constraint=healing)


def _with_guidance(requests: list[Request], options: Mapping[str, Any]) -> list[Request]:
    if "guidance_scale" not in options:
        if "negative_prompt" in options:
            raise ValueError("negative_prompt has no effect without guidance_scale. Try 1.5.")
        return requests
    count, given = len(requests), options["guidance_scale"]
    given = given if is_scalar(given) else flatten(given)
    scales = _each("guidance_scale", given, count, is_several=not is_scalar(given))
    negatives: Sequence[Any] = [request.prompt.ids[-1:] for request in requests]
    if "negative_prompt" in options:
        rows = token_rows("negative_prompt", options["negative_prompt"]) or [np.empty(0, np.int64)]
        several = len(rows) > 1
        negatives = _each(
            "negative_prompt", rows if several else rows[0], count, is_several=several
        )
    guided = []
    for request, value, negative in zip(requests, scales, negatives, strict=True):
        guidance = None
        if (scale := READERS["guidance_scale"](1 if value is None else value)) != 1:
            refuse_empty("negative_prompt", negative)
            limits = request.prompt.vocab, request.prompt.context
            check_ids(negative, "negative_prompt", *limits, " Shorten it.")
            guidance = Guidance(scale, negative)
        guided.append(dataclasses.replace(request, guidance=guidance))
    return guided
