"""A grammar that binds only the reply: the model first thinks freely."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from pydecode._engine.masks import Constraint, Cursor, has_token, with_bits
from pydecode._engine.thinking import MAX_LINE_BREAKS, Markers
from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import TokenBytes, token_texts

_ALL = 2**32 - 1


class MarkerSpelling:
    """A family's markers in a tokenizer's tokens."""

    def __init__(self, markers: Markers, tokens: ThinkingTokens) -> None:
        self.markers, self.end = markers, markers.end.encode()
        self.size = len(tokens.tokenizer)
        self.start_ids = tuple(tokens.ids(markers.start))
        self.starts_as_text = not tokens.is_added(self.start_ids[0])
        self.reply_start_ids: tuple[int, ...] = ()
        self.bridge_ids: tuple[int, ...] = ()  # from the end of the thinking to the reply
        # The tokens that may come before a reply, and how many line breaks each is.
        self.line_breaks: dict[int, int] = {}
        if markers.reply_start:
            self.reply_start_ids = tuple(tokens.ids(markers.reply_start))
            self.bridge_ids = tuple(tokens.ids(markers.next_message + markers.reply_start))
        self._tokenizer = tokens.tokenizer
        self._token_bytes = TokenBytes(tokens.tokenizer)
        self._overshooting: dict[bytes, list[int]] = {}
        for count in () if markers.reply_start else range(1, MAX_LINE_BREAKS + 1):
            ids = tokens.ids("\n" * count)
            if len(ids) == 1 and self.bytes_of(ids[0]) == b"\n" * count:
                self.line_breaks[ids[0]] = count

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds in the middle of a text."""
        return self._token_bytes.within_text(token)

    def begun(self, text: bytes) -> bytes:
        """Return as much of the end marker as a text ends with."""
        lengths = range(len(self.end) - 1, 0, -1)
        return next((self.end[:n] for n in lengths if text.endswith(self.end[:n])), b"")

    def overshooting(self, begun: bytes) -> list[int]:
        """Return the tokens that would finish the end marker, and go on into the reply unbound."""
        if begun not in self._overshooting:
            most = 0 if self.markers.reply_start else MAX_LINE_BREAKS
            harmless = [b"\n" * count for count in range(most + 1)]
            self._overshooting[begun] = [
                token
                for token, text in token_texts(self._tokenizer).items()
                if (begun + text.encode()).partition(self.end)[2] not in harmless
            ]
        return self._overshooting[begun]


Spelling = MarkerSpelling  # RENAMED


@dataclasses.dataclass(frozen=True, eq=False)
class ReplyGrammar:
    """The constraint of a text that may have thinking before its reply.

    `at_once` binds a reply that is all of the text, and `later` one that follows a marker.
    """

    at_once: Constraint
    later: Constraint
    spelling: MarkerSpelling
    is_open: bool  # the prompt has opened the thinking; otherwise the model may
    vocab: int | None

    @property
    def name(self) -> str:
        """The option that asked for it."""
        return self.later.name

    def start(self, eos: Collection[int], free: int) -> Cursor:
        """Return where a row stands at first."""
        if free:  # a forced BOS follows no chat template
            return self.at_once.start(eos, free)
        spelling, reply = self.spelling, self.later.start(eos, 0)
        size = max(spelling.size, self.vocab or 0, max(eos) + 1)
        # EOS stays out, so that a text which ends with it has a reply that fits.
        words = with_bits(np.full(-(-size // 32), _ALL, np.uint32), eos, allowed=False)
        thinking = _InThinking(spelling, words, reply)
        if self.is_open:
            return thinking
        think = _Branch(spelling.start_ids, thinking)
        if spelling.reply_start_ids:
            return _Junction([think, _Branch(spelling.reply_start_ids, reply)])
        at_once = self.at_once.start(eos, 0)
        # GLM puts a line break before its marker. Ordinary text that can begin a reply does so.
        branches = [
            _Branch((token, *think.ids), thinking)
            for token, count in spelling.line_breaks.items()
            if count == 1 and not _allows(at_once, token)
        ]
        if not (spelling.starts_as_text and _allows(at_once, think.ids[0])):
            branches.append(think)
        return _Junction(branches, at_once)


@dataclasses.dataclass(frozen=True)
class _InThinking:
    """A row that is thinking, and has written `begun` of the end marker."""

    spelling: MarkerSpelling
    words: Array
    reply: Cursor
    begun: bytes = b""

    def fork(self) -> Self:
        return self

    def allowed(self) -> Array:
        return with_bits(self.words, self.spelling.overshooting(self.begun), allowed=False)

    def after(self, token: int) -> Cursor:
        text = self.begun + self.spelling.bytes_of(token)
        _, end, line_breaks = text.partition(self.spelling.end)
        if not end:
            return dataclasses.replace(self, begun=self.spelling.begun(text))
        if self.spelling.bridge_ids:
            return _Junction([_Branch(self.spelling.bridge_ids, self.reply)])
        return self._gap(MAX_LINE_BREAKS - len(line_breaks))

    def _gap(self, room: int) -> Cursor:
        """Return the place before a reply, where models set it off with a few line breaks."""
        branches = [
            _Branch((token,), self._gap(room - count))
            for token, count in self.spelling.line_breaks.items()
            if count <= room
        ]
        return _Junction(branches, self.reply)


class _Branch(NamedTuple):
    """Some tokens that lead to a place."""

    ids: tuple[int, ...]
    then: Cursor


@dataclasses.dataclass(frozen=True)
class _Junction:
    """A row that takes one of these branches, or else goes on from the place `otherwise`."""

    branches: list[_Branch]
    otherwise: Cursor | None = None

    def fork(self) -> Self:
        return self

    def allowed(self) -> Array | None:
        words = np.zeros(0, np.uint32) if self.otherwise is None else self.otherwise.allowed()
        if words is None:
            return None
        return with_bits(words, [branch.ids[0] for branch in self.branches], allowed=True)

    def after(self, token: int) -> Cursor | None:
        taken = [_Branch(ids[1:], then) for ids, then in self.branches if ids[0] == token]
        if not taken:
            return None if self.otherwise is None else self.otherwise.fork().after(token)
        for branch in taken:
            if not branch.ids:
                return branch.then.fork()
        return _Junction(taken)


def _allows(cursor: Cursor, token: int) -> bool:
    words = cursor.allowed()
    return words is None or has_token(words, token)
