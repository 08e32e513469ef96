"""Keeping what a message says from becoming the tokens that give a chat its structure.

A break is put into each control token that a message spells. The rendered chat is then tokenised
in pieces, from break to break, so the template's own control tokens are the only ones.
"""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.limits import leaves
from pydecode._inputs.tokenizer import added_tokens
from pydecode.hf._text.messages import DATA_OPTIONS, Messages

# Letters, since templates escape other characters. It is lengthened if a chat happens to hold it.
_BREAK = "qzxbreakjvk"
# These roles speak for the model or its developer, and so use its markup in these fields.
_INSIDERS = ("system", "developer", "assistant")
_MARKED_UP = ("content", "reasoning_content", "thinking", "reasoning")
# Tokenizers split a word from the punctuation after it anyway, so a break there changes no token.
_LAST_WORD = re.compile(r".*[^\W_](?=.)", re.DOTALL)


class ChatText(NamedTuple):
    """A rendered chat, in pieces that no token may span."""

    pieces: list[str]

    def followed_by(self, text: str) -> "ChatText":
        """Return it as one text with what follows it."""
        return ChatText([*self.pieces[:-1], self.pieces[-1] + text])

    def ids(self, tokenizer: Any, options: Mapping[str, Any]) -> list[int]:
        """Tokenise it, with these options of the tokenizer."""

        def encode(text: str) -> list[int]:
            keywords = {"add_special_tokens": False, "verbose": False, **options}
            return list(tokenizer(text, **keywords)["input_ids"])

        ids = encode(self.pieces[0])
        for piece in self.pieces[1:]:
            ids += _within_text(piece, encode)
        return ids


def _within_text(piece: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenise a piece behind a lead, as SentencePiece puts a space before the start of a text."""
    for lead in ("a", "\n", "1"):
        before, ids = encode(lead), encode(lead + piece)
        if ids[: len(before)] == before:
            return ids[len(before) :]
    return encode(piece)


class _Finder:
    """Finds some texts, also where they overlap. A pattern of thousands of them would be slow."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = set(tokens)
        self._lengths = sorted(set(map(len, self._tokens)), reverse=True)
        starts = {re.escape(token[:2]) for token in self._tokens}
        self._starts = re.compile("|".join(sorted(starts)) or "(?!)")

    def all_in(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each place where one of them begins, with the longest that does."""
        place = 0
        while match := self._starts.search(text, place):
            place = match.start()
            for length in self._lengths:
                if (token := text[place : place + length]) in self._tokens:
                    yield place, token
                    break
            place += 1

    def is_in(self, text: str) -> bool:
        """Say whether a text holds any."""
        return next(self.all_in(text), None) is not None


class ControlTokens:
    """The control tokens of a tokenizer and a chat template, which writes the text `literals`."""

    def __init__(self, tokenizer: Any, literals: str, render: Callable[[Messages], str]) -> None:
        self._tokenizer, self._literals, self._render = tokenizer, literals, render
        self._ids, self._special = {}, set()
        for token, entry in added_tokens(tokenizer).items():
            # Words, spaces and punctuation that were added to the vocabulary are ordinary text.
            text = entry.content.strip()
            if text and (entry.special or (len(text) > 1 and not text.isalnum())):
                self._ids[entry.content] = token
            if text and entry.special:
                self._special.add(entry.content)
        self._candidates = _Finder(self._ids)

    @functools.cached_property
    def _of_turns(self) -> set[str]:
        """Those that open and close turns."""
        chat: Messages = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        text = ""
        for messages in (chat, [{"role": "system", "content": "."}, *chat]):
            with contextlib.suppress(Exception):  # a template can raise anything
                text += self._render(messages)
        ends = {self._tokenizer.bos_token, self._tokenizer.eos_token, self._tokenizer.pad_token}
        return (self._written_in(text) | (ends & self._ids.keys())) - self._thinking_markers

    @functools.cached_property
    def _thinking_markers(self) -> set[str]:
        families = ThinkingTokens(self._tokenizer).markers
        return self._written_in(" ".join(markers.start + markers.end for markers in families))

    def _written_in(self, text: str) -> set[str]:
        return {token for _, token in self._candidates.all_in(text)}

    @functools.cached_property
    def _in_outside_text(self) -> _Finder:
        """What the text of a user or a tool may not become."""
        markup = self._thinking_markers | self._written_in(self._literals)
        return _Finder(self._special | self._of_turns | markup)

    @functools.cached_property
    def _in_inside_text(self) -> _Finder:
        """What the text of the system or the assistant may not become."""
        return _Finder(self._of_turns)

    def check_turns(self, ids: list[int], marked_text: str) -> None:
        """Refuse a chat with more turn tokens than it has with marks in the place of its texts.

        A tokenizer's normalisation, or a template that edits a message, can make one of other text.
        """
        counts = collections.Counter(ids)
        for token in self._of_turns:
            if counts[self._ids[token]] > marked_text.count(token):
                raise ValueError(
                    "a message holds text that the template or the tokenizer turns into the "
                    f"control token {token!r}. Remove that text."
                )

    def rendered(
        self,
        messages: Messages,
        options: Mapping[str, Any],
        render: Callable[[Messages, Mapping[str, Any]], str],
    ) -> ChatText:
        """Render a chat, with a break in each control token that its messages and data spell."""
        data = {name: options[name] for name in DATA_OPTIONS if name in options}
        texts = [leaf for leaf in leaves("a prompt", [messages, data]) if isinstance(leaf, str)]
        texts += ["".join(text.strip() for text in _part_texts(one)) for one in messages]
        if not any(map(self._candidates.is_in, texts)):
            return ChatText([render(messages, options)])
        mark = _BREAK
        while any(mark in text.lower() for text in texts):
            mark += "q"
        messages = [self._with_breaks(message, mark) for message in messages]
        data = {name: _broken(value, self._in_outside_text, mark) for name, value in data.items()}
        text = render(messages, {**options, **data})
        return ChatText(re.split(mark, text, flags=re.IGNORECASE))

    def _with_breaks(self, message: Mapping[str, Any], mark: str) -> dict[str, Any]:
        result = {}
        for key, value in message.items():
            is_inside = message["role"] in _INSIDERS and key in _MARKED_UP
            tokens = self._in_inside_text if is_inside else self._in_outside_text
            result[key] = _broken(value, tokens, mark)
            if key == "content" and tokens.is_in("".join(map(str.strip, _part_texts(result)))):
                result[key] = [_closed(part, mark) for part in result[key]]
        return result


def _broken(value: Any, tokens: _Finder, mark: str) -> Any:
    """Return any value with a break in each of these tokens, in its keys too."""
    if isinstance(value, Mapping):
        return {
            _broken(key, tokens, mark): _broken(item, tokens, mark) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_broken(item, tokens, mark) for item in value]
    if not isinstance(value, str):
        return value
    places = set()
    for place, token in tokens.all_in(value):
        if len(token) == 1:
            raise ValueError(
                f"a message holds {token!r}, which this tokenizer reads only as a control "
                "token. Remove it."
            )
        word = _LAST_WORD.match(token)
        places.add(place + (word.end() if word else 1))
    ends = [0, *sorted(places), len(value)]
    return mark.join(value[start:stop] for start, stop in itertools.pairwise(ends))


def _part_texts(message: Mapping[str, Any]) -> list[str]:
    """Return the texts of a message's parts, which a template may join with nothing between."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    return [part["text"] for part in parts if _has_text(part)]


def _has_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _closed(part: Any, mark: str) -> Any:
    """Return a part whose text cannot run on into the next one's."""
    if not _has_text(part):
        return part
    text = part["text"].rstrip()
    return {**part, "text": text + mark + part["text"][len(text) :]}
