"""Generated tokens to text: whole characters only, ending before the first stop string."""

import codecs
import collections
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from pydecode._engine.endings import Endings
from pydecode._engine.thinking import SplitText, Thinking
from pydecode._inputs.limits import check_text
from pydecode._inputs.spelling import TokenBytes

_NO_STOPS = Endings()
_UTF8_DECODER = codecs.getincrementaldecoder("utf-8")


def stop_strings(strings: Iterable[str]) -> Endings:
    """Return stop strings as a `Detokenizer` takes them."""
    strings = list(strings)
    if "" in strings:
        raise ValueError("a stop string must not be empty: it would match at once.")
    check_text("stop", strings)
    return Endings(string.encode() for string in strings)


class ScoredPiece(NamedTuple):
    """Some text, with the logprob of its token, or of the several that share a character."""

    text: str
    logprob: float


class Detokenizer:
    """How the tokens generated for one prompt read. It holds no state of any row.

    `lead` is the prompt's token that the text follows, or None if the text is a new one.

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
        self._healed_bytes = 0  # so many bytes of the first token only repeat the prompt's end
        self.stops = stops
        self.stop_after = stop_after
        self.hidden = token_bytes.special if skip_special_tokens else frozenset()

    def healed(self, prompt: list[int]) -> Self:
        """Return the reader of tokens whose first one replaces the last of this prompt."""
        last = len(prompt) - 1
        reader = copy.copy(self)
        reader._lead = self._token_bytes.last_plain(prompt, end=last)
        reader._healed_bytes = len(self._token_bytes.at(prompt, last, lead=None))
        return reader

    def piece(self, tokens: Sequence[int], index: int) -> bytes:
        """Return the bytes that ``tokens[index]`` adds."""
        piece = self._token_bytes.at(tokens, index, self._lead)
        return piece[self._healed_bytes :] if index == 0 else piece

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string, reading only the last few."""
        index = len(tokens) - 1
        if index < self.stop_after:
            return False
        last_piece = self.piece(tokens, index)
        max_length = max(map(self.stops.max_length_ending_in, last_piece), default=0)
        if max_length == 0:
            return False
        # At least one byte of the stop string is the last token's.
        before = b""
        while index > 0 and len(before) < max_length - 1:
            index -= 1
            before = self.piece(tokens, index) + before
        return self.first_stop(before + last_piece, len(last_piece)) is not None

    def first_stop(self, text: bytes, new_bytes: int) -> int | None:
        """Return where the first stop string begins, of those that end in the last `new_bytes`."""
        if not self.stops:
            return None
        starts = []
        for end in range(len(text) - new_bytes + 1, len(text) + 1):
            length = self.stops.longest_match(text, end)
            if length:
                starts.append(end - length)
        return min(starts, default=None)

    def text(self, tokens: Sequence[int], *, mark_cut: bool = False) -> str:
        """Return all that a `TextStream` of these tokens gives."""
        stream = TextStream(self)
        return "".join(map(stream.push, tokens)) + stream.finish(mark_cut=mark_cut)

    def read(self, tokens: Sequence[int], thinking: Thinking) -> tuple[str, SplitText]:
        """Return the `text` of these tokens, and its thinking and reply."""
        stream = TextStream(self)
        text = "".join(map(stream.push, tokens)) + stream.finish()
        return text, thinking.parts(bytes(stream.released), stream.released_shown)

    def scored(self, steps: Iterable[tuple[int, float]]) -> Iterator[ScoredPiece]:
        """Yield the same text as it becomes certain, given tokens and their logprobs."""
        stream = TextStream(self)
        # The stream may hold text back, so each character waits here with its logprob.
        waiting: collections.deque[ScoredPiece] = collections.deque()
        utf8 = _UTF8_DECODER(errors="replace")
        tokens: list[int] = []
        pending_logprob = 0.0  # of the tokens that have not yet completed a character
        for token, logprob in steps:
            tokens.append(token)
            if token not in self.hidden:
                pending_logprob += logprob
                characters = utf8.decode(self.piece(tokens, len(tokens) - 1))
                if characters:
                    waiting.extend(ScoredPiece(letter, pending_logprob) for letter in characters)
                    pending_logprob = 0.0
            yield from _take_characters(waiting, len(stream.push(token)))
        yield from _take_characters(waiting, len(stream.finish()))


def _take_characters(waiting: collections.deque[ScoredPiece], count: int) -> Iterator[ScoredPiece]:
    """Take the first characters off a queue, and join the neighbours that have one logprob."""
    characters = [waiting.popleft() for _ in range(count)]
    for logprob, group in itertools.groupby(characters, key=lambda character: character.logprob):
        yield ScoredPiece("".join(character.text for character in group), logprob)


class TextStream:
    """One row's text, released as soon as no later token can take it back.

    `released` holds all of it with its special tokens, and `released_shown` says for each byte
    whether it was given out.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self._detokenizer = detokenizer
        self._tokens: list[int] = []
        self._held = b""  # what may yet turn out to be the start of a stop string
        self._held_shown: list[bool] = []
        self._stopped = False
        self._utf8 = _UTF8_DECODER(errors="replace")
        self.released = bytearray()
        self.released_shown: list[bool] = []

    def push(self, token: int) -> str:
        """Take the next token, and return the text that is now certain."""
        if self._stopped:
            return ""
        detokenizer = self._detokenizer
        self._tokens.append(token)
        piece = detokenizer.piece(self._tokens, len(self._tokens) - 1)
        is_shown = token not in detokenizer.hidden
        self._held += piece
        self._held_shown += [is_shown] * len(piece)
        held = self._held
        if not detokenizer.stops:
            return self._release(len(held))

        if len(self._tokens) > detokenizer.stop_after:
            stop_start = detokenizer.first_stop(held, len(piece))
            if stop_start is not None:
                self._stopped = True
                return self._release(stop_start)
        certain = 0
        while certain < len(held) and not detokenizer.stops.is_proper_prefix(held[certain:]):
            certain += 1
        return self._release(certain)

    def finish(self, *, mark_cut: bool = False) -> str:
        """Return what was held back for a stop string that never came.

        A last character that was left incomplete is dropped, or with `mark_cut` becomes U+FFFD.
        """
        if self._stopped:
            return ""
        return self._release(len(self._held), final=mark_cut)

    def _release(self, count: int, final: bool = False) -> str:
        """Let go of the first bytes that are held, and return the characters that they complete."""
        data = self._held[:count]
        shown = self._held_shown[:count]
        self._held = self._held[count:]
        self._held_shown = self._held_shown[count:]
        self.released += data
        self.released_shown += shown
        return self._utf8.decode(bytes(itertools.compress(data, shown)), final)
