"""Generated tokens to text: whole characters only, ending before the first stop string."""

import codecs
from collections.abc import Sequence
from itertools import compress

from pydecode._inputs.spelling import TokenBytes


class Detokenizer:
    """How the tokens generated for one prompt read. It holds no state of any row.

    Stop strings are matched as UTF-8, against the text with its special tokens written out.
    """

    def __init__(
        self,
        token_bytes: TokenBytes,
        lead: int | None,
        stops: Sequence[str] = (),
        *,
        skip_special_tokens: bool = True,
    ) -> None:
        self._token_bytes = token_bytes
        self._lead = lead
        self.stops = [stop.encode() for stop in stops]
        self.hidden = token_bytes.special if skip_special_tokens else frozenset()
        self._reach = max(map(len, self.stops), default=1) - 1

    def piece(self, tokens: Sequence[int], index: int) -> bytes:
        """Return the bytes that ``tokens[index]`` adds."""
        return self._token_bytes.at(tokens, index, self._lead)

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string, reading only the last few."""
        index = len(tokens) - 1
        last = self.piece(tokens, index)
        before = b""
        while last and index > 0 and len(before) < self._reach:
            index -= 1
            before = self.piece(tokens, index) + before
        tail = before + last
        return any(tail.find(stop, max(0, len(before) - len(stop) + 1)) >= 0 for stop in self.stops)

    def text(self, tokens: Sequence[int]) -> str:
        """Return all that a `TextStream` of these tokens gives."""
        stream = TextStream(self)
        return "".join(map(stream.push, tokens)) + stream.finish()


class TextStream:
    """One row's text, released as soon as no later token can take it back."""

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._tokens: list[int] = []
        self._held = b""
        self._shown: list[bool] = []  # for each held byte
        self._stopped = False
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        if self._stopped:
            return ""
        self._tokens.append(token)
        piece = self._detokenizer.piece(self._tokens, len(self._tokens) - 1)
        self._held += piece
        self._shown += [token not in self._detokenizer.hidden] * len(piece)
        held, stops = self._held, self._detokenizer.stops
        if found := [held.find(stop) for stop in stops if stop in held]:
            self._stopped = True
            return self._release(min(found))
        certain = 0
        while certain < len(held) and not any(stop.startswith(held[certain:]) for stop in stops):
            certain += 1
        return self._release(certain)

    def finish(self) -> str:
        """Return what was held back for a stop string that never came.

        A last character that was left incomplete is dropped.
        """
        return "" if self._stopped else self._release(len(self._held))

    def _release(self, count: int) -> str:
        released = bytes(compress(self._held[:count], self._shown))
        self._held, self._shown = self._held[count:], self._shown[count:]
        return self._utf8.decode(released)
