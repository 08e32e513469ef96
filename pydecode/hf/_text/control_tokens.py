"""Keeping what a message says from becoming the tokens that give a chat its structure.

A *break* is put into each control token that a message spells. The rendered chat is then tokenised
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
from pydecode._inputs.spelling import ANCHOR
from pydecode._inputs.tokenizer import Tokenizer, added_tokens
from pydecode.hf._text.messages import DATA_OPTIONS, ContentPart, Message, Messages, Render

# Letters, since templates escape other characters. It is lengthened if a chat happens to hold it.
_BREAK = "qzxbreakjvk"
# These roles speak for the model or its developer, and so may use its markup in these fields.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_FIELDS_WITH_MARKUP = ("content", "reasoning_content", "thinking", "reasoning")
# Tokenizers split a word from the punctuation after it anyway, so a break there changes no token.
_UP_TO_LAST_WORD = re.compile(r".*[^\W_](?=.)", re.DOTALL)


class ChatText(NamedTuple):
    """A rendered chat, in pieces that no token may span."""

    pieces: list[str]

    def followed_by(self, text: str) -> "ChatText":
        """Return it as one text with what follows it."""
        return ChatText([*self.pieces[:-1], self.pieces[-1] + text])

    def ids(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> list[int]:
        """Tokenise it, with these options of the tokenizer."""
        keywords = {"add_special_tokens": False, "verbose": False, **options}

        def encode(text: str) -> list[int]:
            return list(tokenizer(text, **keywords)["input_ids"])

        ids = encode(self.pieces[0])
        for piece in self.pieces[1:]:
            ids += _encode_later_piece(piece, encode)
        return ids


def _encode_later_piece(piece: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenise a piece behind a prefix, as SentencePiece puts a space before a text's start."""
    for prefix in (ANCHOR, "\n", "1"):
        prefix_ids = encode(prefix)
        ids = encode(prefix + piece)
        if ids[: len(prefix_ids)] == prefix_ids:  # the two did not merge
            return ids[len(prefix_ids) :]
    return encode(piece)


class _TokenFinder:
    """Finds the texts of some tokens, also where they overlap.

    A pattern of thousands of them would be slow, so a pattern finds only their first characters.
    """

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = set(tokens)
        self._lengths = sorted({len(token) for token in self._tokens}, reverse=True)
        starts = sorted({re.escape(token[:2]) for token in self._tokens})
        matches_nothing = "(?!)"
        self._start_pattern = re.compile("|".join(starts) if starts else matches_nothing)

    def find_all(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield each position where one of them begins, with the longest that does."""
        match = self._start_pattern.search(text)
        while match is not None:
            position = match.start()
            for length in self._lengths:
                candidate = text[position : position + length]
                if candidate in self._tokens:
                    yield position, candidate
                    break
            match = self._start_pattern.search(text, position + 1)

    def any_in(self, text: str) -> bool:
        """Say whether a text holds any."""
        return next(self.find_all(text), None) is not None


class ControlTokens:
    """The control tokens of a tokenizer and a chat template.

    `template_literals` is all the fixed text in the template's code, and `render` applies the
    template with a generation prompt.
    """

    def __init__(self, tokenizer: Tokenizer, template_literals: str, render: Render) -> None:
        self._tokenizer = tokenizer
        self._template_literals = template_literals
        self._render = render
        # The candidates, by their text: the added tokens that could be control tokens.
        self._candidate_ids: dict[str, int] = {}
        self._special: set[str] = set()
        for token, entry in added_tokens(tokenizer).items():
            text = entry.content.strip()
            # Words, spaces and punctuation that were added to the vocabulary are ordinary text.
            looks_like_markup = len(text) > 1 and not text.isalnum()
            is_special = entry.special and text != ""
            if is_special:
                self._special.add(entry.content)
            if is_special or looks_like_markup:
                self._candidate_ids[entry.content] = token
        self._candidates = _TokenFinder(self._candidate_ids)

    def render_with_breaks(
        self,
        messages: Messages,
        options: Mapping[str, Any],
        render: Callable[[Messages, Mapping[str, Any]], str],
    ) -> ChatText:
        """Render a chat, with a break in each control token that its messages and data spell."""
        data = {name: options[name] for name in DATA_OPTIONS if name in options}
        texts = [leaf for leaf in leaves("a prompt", [messages, data]) if isinstance(leaf, str)]
        texts += [_parts_run_together(message.get("content")) for message in messages]
        if not any(map(self._candidates.any_in, texts)):
            return ChatText([render(messages, options)])

        break_text = _BREAK
        while any(break_text in text.lower() for text in texts):
            break_text += "q"
        messages = [self._message_with_breaks(message, break_text) for message in messages]
        for name, value in data.items():
            data[name] = _with_breaks(value, self._banned_in_untrusted_text, break_text)
        text = render(messages, {**options, **data})
        return ChatText(re.split(break_text, text, flags=re.IGNORECASE))  # in any template's case

    def check_no_new_turns(self, ids: list[int], placeholder_text: str) -> None:
        """Refuse a chat with more turn tokens than it has with placeholders for its texts.

        A tokenizer's normalisation, or a template that edits a message, can make one of other text.
        """
        counts = collections.Counter(ids)
        for token in self._turn_tokens:
            if counts[self._candidate_ids[token]] > placeholder_text.count(token):
                raise ValueError(
                    "a message holds text that the template or the tokenizer turns into the "
                    f"control token {token!r}. Remove that text."
                )

    def _message_with_breaks(self, message: Message, break_text: str) -> Message:
        result = {}
        for key, value in message.items():
            is_trusted = message["role"] in _TRUSTED_ROLES and key in _FIELDS_WITH_MARKUP
            banned = self._banned_in_trusted_text if is_trusted else self._banned_in_untrusted_text
            result[key] = _with_breaks(value, banned, break_text)
            if key == "content" and banned.any_in(_parts_run_together(result[key])):
                result[key] = [_with_break_at_end(part, break_text) for part in result[key]]
        return result

    @functools.cached_property
    def _banned_in_untrusted_text(self) -> _TokenFinder:
        """What the text of a user or a tool may not become."""
        markup = self._thinking_markers | self._candidates_in(self._template_literals)
        return _TokenFinder(self._special | self._turn_tokens | markup)

    @functools.cached_property
    def _banned_in_trusted_text(self) -> _TokenFinder:
        """What the text of the system or the assistant may not become."""
        return _TokenFinder(self._turn_tokens)

    @functools.cached_property
    def _turn_tokens(self) -> set[str]:
        """The tokens that open and close turns, which show when the template renders any chat."""
        chat: Messages = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
        text = ""
        for messages in (chat, [{"role": "system", "content": "."}, *chat]):
            with contextlib.suppress(Exception):  # a template can raise anything
                text += self._render(messages)
        tokens = self._candidates_in(text)
        tokenizer = self._tokenizer
        for token in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token):
            if token in self._candidate_ids:
                tokens.add(token)
        return tokens - self._thinking_markers

    @functools.cached_property
    def _thinking_markers(self) -> set[str]:
        families = ThinkingTokens(self._tokenizer).markers
        return self._candidates_in(" ".join(family.start + family.end for family in families))

    def _candidates_in(self, text: str) -> set[str]:
        return {token for _, token in self._candidates.find_all(text)}


def _with_breaks(value: object, banned: _TokenFinder, break_text: str) -> Any:
    """Return any value with a break in each of the banned tokens, in its keys too."""
    if isinstance(value, str):
        return _text_with_breaks(value, banned, break_text)
    if isinstance(value, list | tuple):
        return [_with_breaks(item, banned, break_text) for item in value]
    if isinstance(value, Mapping):
        return {
            _with_breaks(key, banned, break_text): _with_breaks(item, banned, break_text)
            for key, item in value.items()
        }
    return value


def _text_with_breaks(text: str, banned: _TokenFinder, break_text: str) -> str:
    cuts = set()
    for position, token in banned.find_all(text):
        if len(token) == 1:
            raise ValueError(
                f"a message holds {token!r}, which this tokenizer reads only as a control "
                "token. Remove it."
            )
        up_to_last_word = _UP_TO_LAST_WORD.match(token)
        offset = up_to_last_word.end() if up_to_last_word else 1
        cuts.add(position + offset)
    bounds = [0, *sorted(cuts), len(text)]
    return break_text.join(text[start:stop] for start, stop in itertools.pairwise(bounds))


def _parts_run_together(content: object) -> str:
    """Return the texts of a list of parts as a template may join them: with nothing between."""
    if not isinstance(content, list):
        return ""
    return "".join(part["text"].strip() for part in content if _has_text(part))


def _has_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _with_break_at_end(part: ContentPart, break_text: str) -> ContentPart:
    """Return a part whose text cannot run on into the next one's."""
    if not _has_text(part):
        return part
    text = part["text"].rstrip()
    trailing_space = part["text"][len(text) :]
    return {**part, "text": text + break_text + trailing_space}
