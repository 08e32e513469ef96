"""Generated tokens to text: whole characters only, ending before the first stop string."""

import codecs
import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from pydecode._engine.endings import Endings
from pydecode._engine.thinking import Parts, Thinking
from pydecode._inputs.limits import check_text
from pydecode._inputs.spelling import TokenBytes

_NO_STOPS = Endings()
_decoder = functools.partial(codecs.getincrementaldecoder("utf-8"), errors="replace")


def stop_strings(strings: Iterable[str]) -> Endings:
    """Return stop strings as a `Detokenizer` takes them."""
    if "" in (strings := list(strings)):
        raise ValueError("a stop string must not be empty: it would match at once.")
    check_text("stop", strings)
    return Endings(string.encode() for string in strings)


class Detokenizer:
    """How the tokens generated for one prompt read. It holds no state of any row.

    Stop strings are matched as UTF-8, against the text with its special tokens written out. One
    that the first `stop_after` tokens complete does not count.
    """

    def __init__(
        self,
        token_bytes: TokenBytes,
        lead: int | None,
        stops: Endings = _NO_STOPS,
        *,
        stop_after: int = 0,
        skip_special_tokens: bool = True,
    ) -> None:
        self._token_bytes = token_bytes
        self._lead = lead
        self._repeated = 0  # so many bytes of the first token are the prompt's
        self.stops, self.stop_after = stops, stop_after
        self.hidden = token_bytes.special if skip_special_tokens else frozenset()

    def healed(self, prompt: list[int]) -> Self:
        """Return the reader of tokens whose first one replaces the last of this prompt."""
        reader, last = copy.copy(self), len(prompt) - 1
        reader._lead = self._token_bytes.last_plain(prompt, last)
        reader._repeated = len(self._token_bytes.at(prompt, last, None))
        return reader

    def piece(self, tokens: Sequence[int], index: int) -> bytes:
        """Return the bytes that ``tokens[index]`` adds."""
        return self._token_bytes.at(tokens, index, self._lead)[0 if index else self._repeated :]

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string, reading only the last few."""
        index = len(tokens) - 1
        tail = last = self.piece(tokens, index) if index >= self.stop_after else b""
        reach = max(map(self.stops.reach, last), default=0)
        while index > 0 and len(tail) - len(last) < reach - 1:
            index -= 1
            tail = self.piece(tokens, index) + tail
        return bool(reach) and self.first_stop(tail, len(last)) is not None

    def first_stop(self, text: bytes, new: int) -> int | None:
        """Return where the first stop string begins, of those that end in the `new` last bytes."""
        ends = range(len(text) - new + 1, len(text) + 1) if self.stops else ()
        starts = (end - length for end in ends if (length := self.stops.longest(text, end)))
        return min(starts, default=None)

    def text(self, tokens: Sequence[int], *, mark_cut: bool = False) -> str:
        """Return all that a `TextStream` of these tokens gives."""
        stream = TextStream(self)
        return "".join(map(stream.push, tokens)) + stream.finish(mark_cut)

    def read(self, tokens: Sequence[int], thinking: Thinking) -> tuple[str, Parts]:
        """Return the `text` of these tokens, and its thinking and reply."""
        stream = TextStream(self)
        text = "".join(map(stream.push, tokens)) + stream.finish()
        return text, thinking.parts(bytes(stream.released), stream.released_shown)

    def scored(self, steps: Iterable[tuple[int, float]]) -> Iterator[tuple[str, float]]:
        """Yield the same text as it becomes certain, in parts, given tokens and their logprobs.

        Each part comes with the logprob of its token, or of the several that share a character.
        """
        stream, utf8 = TextStream(self), _decoder()
        tokens: list[int] = []
        owed: collections.deque[tuple[str, float]] = collections.deque()  # a character each

        def released(text: str) -> Iterator[tuple[str, float]]:
            letters = (owed.popleft() for _ in text)
            for logprob, part in itertools.groupby(letters, lambda letter: letter[1]):
                yield "".join(letter for letter, _ in part), logprob

        total = 0.0
        for token, logprob in steps:
            tokens.append(token)
            if token not in self.hidden:
                total += logprob
                text = utf8.decode(self.piece(tokens, len(tokens) - 1))
                owed.extend((letter, total) for letter in text)
                total = 0.0 if text else total
            yield from released(stream.push(token))
        yield from released(stream.finish())


class TextStream:
    """One row's text, released as soon as no later token can take it back.

    `released` holds all of it with its special tokens, and `released_shown` says for each byte
    whether it was given out.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._tokens: list[int] = []
        self._held = b""
        self._shown: list[bool] = []  # for each held byte
        self._stopped = False
        self.released = bytearray()
        self.released_shown: list[bool] = []
        self._utf8 = _decoder()

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        if self._stopped:
            return ""
        self._tokens.append(token)
        piece = self._detokenizer.piece(self._tokens, len(self._tokens) - 1)
        self._held += piece
        self._shown += [token not in self._detokenizer.hidden] * len(piece)
        held, reader = self._held, self._detokenizer
        counts = len(self._tokens) > reader.stop_after
        if counts and (start := reader.first_stop(held, len(piece))) is not None:
            self._stopped = True
            return self._release(start)
        certain = 0 if reader.stops else len(held)
        while certain < len(held) and not reader.stops.is_proper_prefix(held[certain:]):
            certain += 1
        return self._release(certain)

    def finish(self, mark_cut: bool = False) -> str:
        """Return what was held back for a stop string that never came.

        A last character that was left incomplete is dropped, or with `mark_cut` becomes U+FFFD.
        """
        return "" if self._stopped else self._release(len(self._held), mark_cut)

    def _release(self, count: int, final: bool = False) -> str:
        released = bytes(itertools.compress(self._held[:count], self._shown))
        self.released += self._held[:count]
        self.released_shown += self._shown[:count]
        self._held, self._shown = self._held[count:], self._shown[count:]
        return self._utf8.decode(released, final)
