"""A grammar that binds only the reply: the model first thinks freely.

A row moves through a chain of cursors, of which the grammar's is the last::

    _Junction  ->  _InThinking  ->  _Junction          ->  the grammar's
    the start      any text up      line breaks, or the    the reply
    marker         to the end       header of the
                   marker           reply's channel

The cursors here never change, so rows share them. A grammar's does, so a row forks it on entry.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple, Self

import numpy as np

from pydecode._engine.constraints.bitmasks import full_bitmask
from pydecode._engine.masks import Constraint, Cursor, has_token, with_bits
from pydecode._engine.thinking import MAX_LINE_BREAKS, Markers
from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import TokenBytes, token_texts


class MarkerSpelling:
    """A family's thinking markers, in a tokenizer's tokens.

    Attributes
    ----------
    end : bytes
        The end marker, which a model may spell in any tokens.
    start_ids : tuple of int
        The start marker.
    starts_as_text : bool
        Whether its first token is ordinary text, with which a reply might begin too.
    reply_start_ids, bridge_ids : tuple of int
        With channels: what opens the reply, and all that leads there from the end marker.
    line_breaks : dict
        Without channels: the tokens that may come before a reply, and how many line breaks each is.
    """

    def __init__(self, markers: Markers, tokens: ThinkingTokens) -> None:
        self.markers = markers
        self.end = markers.end.encode()
        self.vocab_size = len(tokens.tokenizer)
        self._tokenizer = tokens.tokenizer
        self._token_bytes = TokenBytes(tokens.tokenizer)
        self._overshooting: dict[bytes, list[int]] = {}

        self.start_ids = tuple(tokens.ids(markers.start))
        self.starts_as_text = not tokens.is_added(self.start_ids[0])
        self.reply_start_ids: tuple[int, ...] = ()
        self.bridge_ids: tuple[int, ...] = ()
        if markers.has_channels:
            self.reply_start_ids = tuple(tokens.ids(markers.reply_start))
            self.bridge_ids = tuple(tokens.ids(markers.next_message + markers.reply_start))
        self.line_breaks: dict[int, int] = {}
        for count in range(1, markers.max_line_breaks + 1):
            ids = tokens.ids("\n" * count)
            if len(ids) == 1 and self.bytes_of(ids[0]) == b"\n" * count:
                self.line_breaks[ids[0]] = count

    def bytes_of(self, token: int) -> bytes:
        """Return what a token adds in the middle of a text."""
        return self._token_bytes.within_text(token)

    def partial_end(self, text: bytes) -> bytes:
        """Return the longest proper prefix of the end marker that a text ends with."""
        for length in range(len(self.end) - 1, 0, -1):
            if text.endswith(self.end[:length]):
                return self.end[:length]
        return b""

    def overshooting(self, partial_end: bytes) -> list[int]:
        """Return the tokens that would finish the end marker, and go on into the reply unbound."""
        if partial_end not in self._overshooting:
            harmless = [b"\n" * count for count in range(self.markers.max_line_breaks + 1)]
            tokens = []
            for token, text in token_texts(self._tokenizer).items():
                _, _, past_the_end = (partial_end + text.encode()).partition(self.end)
                if past_the_end not in harmless:
                    tokens.append(token)
            self._overshooting[partial_end] = tokens
        return self._overshooting[partial_end]


@dataclasses.dataclass(frozen=True, eq=False)
class ReplyGrammar:
    """The constraint of a text that may have thinking before its reply.

    Attributes
    ----------
    at_once : Constraint
        The grammar of a reply that is all of the text.
    later : Constraint
        The grammar of a reply that follows a marker, and so is in the middle of the text.
    spelling : MarkerSpelling
    is_open : bool
        The prompt has opened the thinking. Otherwise the model may, or may reply at once.
    vocab : int or None
        The number of the model's ids, if that is known. It may exceed the tokenizer's.
    """

    at_once: Constraint
    later: Constraint
    spelling: MarkerSpelling
    is_open: bool
    vocab: int | None

    @property
    def name(self) -> str:
        """The option that asked for it."""
        return self.later.name

    def start(self, eos: Collection[int], free: int) -> Cursor:
        """Return the cursor of a row that ends with one of `eos`, and has `free` tokens first."""
        if free:  # a forced BOS follows no chat template
            return self.at_once.start(eos, free)
        spelling = self.spelling
        reply = self.later.start(eos, 0)
        # The thinking cannot end the row, so that a text which ends has a reply that fits.
        vocab_size = max(spelling.vocab_size, self.vocab or 0, max(eos) + 1)
        all_but_eos = with_bits(full_bitmask(vocab_size), eos, allowed=False)
        thinking = _InThinking(spelling, all_but_eos, reply)
        if self.is_open:
            return thinking
        if spelling.reply_start_ids:
            return _Junction(
                [_Branch(spelling.start_ids, thinking), _Branch(spelling.reply_start_ids, reply)]
            )
        return self._think_or_reply(thinking, reply_at_once=self.at_once.start(eos, 0))

    def _think_or_reply(self, thinking: Cursor, reply_at_once: Cursor) -> Cursor:
        """Let a row write the start marker, or reply. Text that can begin a reply does so."""
        spelling = self.spelling
        branches = []
        for token, count in spelling.line_breaks.items():
            if count == 1 and not _allows(reply_at_once, token):  # GLM puts one before its marker
                branches.append(_Branch((token, *spelling.start_ids), thinking))
        could_be_reply = spelling.starts_as_text and _allows(reply_at_once, spelling.start_ids[0])
        if not could_be_reply:
            branches.append(_Branch(spelling.start_ids, thinking))
        return _Junction(branches, otherwise=reply_at_once)


@dataclasses.dataclass(frozen=True)
class _InThinking:
    """The cursor of a row that is thinking."""

    spelling: MarkerSpelling
    all_but_eos: Array  # a bitmask
    reply: Cursor
    partial_end: bytes = b""  # as much of the end marker as the row has just written

    def fork(self) -> Self:
        return self

    def allowed(self) -> Array:
        overshooting = self.spelling.overshooting(self.partial_end)
        return with_bits(self.all_but_eos, overshooting, allowed=False)

    def after(self, token: int) -> Cursor:
        text = self.partial_end + self.spelling.bytes_of(token)
        _, end, line_breaks = text.partition(self.spelling.end)
        if not end:
            return dataclasses.replace(self, partial_end=self.spelling.partial_end(text))
        if self.spelling.bridge_ids:
            return _Junction([_Branch(self.spelling.bridge_ids, self.reply)])
        return self._before_reply(MAX_LINE_BREAKS - len(line_breaks))

    def _before_reply(self, line_breaks_left: int) -> Cursor:
        """Return the cursor before a reply, which models set off with a few line breaks."""
        branches = [
            _Branch((token,), self._before_reply(line_breaks_left - count))
            for token, count in self.spelling.line_breaks.items()
            if count <= line_breaks_left
        ]
        return _Junction(branches, otherwise=self.reply)


class _Branch(NamedTuple):
    """Some tokens, and the cursor that they lead to."""

    ids: tuple[int, ...]
    then: Cursor


@dataclasses.dataclass(frozen=True)
class _Junction:
    """The cursor of a row that takes one of these branches, or else goes on from `otherwise`."""

    branches: list[_Branch]
    otherwise: Cursor | None = None

    def fork(self) -> Self:
        return self

    def allowed(self) -> Array | None:
        bitmask = np.zeros(0, np.uint32) if self.otherwise is None else self.otherwise.allowed()
        if bitmask is None:
            return None
        return with_bits(bitmask, [branch.ids[0] for branch in self.branches], allowed=True)

    def after(self, token: int) -> Cursor | None:
        remaining = [
            _Branch(branch.ids[1:], branch.then)
            for branch in self.branches
            if branch.ids[0] == token
        ]
        for branch in remaining:
            if not branch.ids:
                return branch.then.fork()
        if remaining:
            return _Junction(remaining)
        if self.otherwise is None:
            return None
        return self.otherwise.fork().after(token)


def _allows(cursor: Cursor, token: int) -> bool:
    bitmask = cursor.allowed()
    return bitmask is None or has_token(bitmask, token)
