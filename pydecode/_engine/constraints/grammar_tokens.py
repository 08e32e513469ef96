"""A tokenizer as a grammar sees it: the bytes that each token adds to a result's text.

llguidance has a reader of its own, but that knows few kinds of tokenizer, takes added tokens like
``<answer>`` for special ones, and forces a text's tokens without checking what they spell.
"""

import bisect
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from pydecode._engine.constraints.bitmasks import bitmask_of
from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import (
    ANCHOR,
    BYTE_FALLBACK,
    REPLACEMENT_CHARACTER,
    TokenBytes,
    decode_each,
    decode_verbatim,
    encode_bare,
    encode_within_text,
)
from pydecode._inputs.tokenizer import Tokenizer, added_tokens, is_mistral_common

# Only a forced text's first token is used, so only this many characters are tokenized with care.
_FORCED_HEAD = 256
# A grammar can do without a few odd tokens. With more than one in so many, it would miss words.
_ONE_UNUSABLE_IN = 10


class TokensByText:
    """Some tokens, sorted by their bytes."""

    def __init__(self, texts: Mapping[int, bytes]) -> None:
        self._entries = sorted((text, token) for token, text in texts.items())
        self._max_length = max(map(len, texts.values()), default=0)

    def __len__(self) -> int:
        return len(self._entries)

    def agreeing_with(self, text: bytes) -> Iterator[int]:
        """Yield the tokens that are a prefix of this text, or that have it as a prefix."""
        for length in range(1, min(len(text), self._max_length) + 1):
            prefix = text[:length]
            first = bisect.bisect_left(self._entries, (prefix,))
            for index in range(first, len(self._entries)):
                token_text, token = self._entries[index]
                if token_text != prefix and not token_text.startswith(text):
                    break
                yield token


class FirstTokens(NamedTuple):
    """Bitmasks of the tokens that may begin a text which is decoded by itself."""

    unchanged: Array  # those that read there as they do within a text
    losing_a_space: Array  # those that lose their first space there, as in SentencePiece


class TokenTable:
    """The tokens that can be a part of a text. Special ones cannot, as results leave them out.

    The table must not outlive its tokenizer, which it does not keep alive.

    Attributes
    ----------
    size : int
        The number of the tokenizer's ids.
    texts : dict
        By id, the bytes of each usable token: one that adds some, and changes none around it.
    usable : Array
        The bitmask of those tokens.
    added_by_text : TokensByText
        The added tokens among them, other than white space.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer_ref = weakref.ref(tokenizer)
        entries = {token: entry for entry, token in tokenizer.get_vocab().items()}
        self.size = max(len(tokenizer), max(entries) + 1)
        self._fallback_tokens = {
            token for token, entry in entries.items() if BYTE_FALLBACK.fullmatch(str(entry))
        }
        # Mistral's vocabulary has one entry for all the tokens that are no whole characters.
        ids = range(self.size) if is_mistral_common(tokenizer) else sorted(entries)
        self.texts = _usable_texts(tokenizer, ids, self._fallback_tokens)
        self.usable = bitmask_of(list(self.texts), self.size)
        self._max_length = max(map(len, self.texts.values()))

        added_texts = {token: self.texts.get(token, b"") for token in added_tokens(tokenizer)}
        self.added_by_text = TokensByText(
            {token: text for token, text in added_texts.items() if text.strip()}
        )

        # Where two tokens spell the same, the ordinary one is forced, and not the byte fallback.
        self._id_of_text: dict[bytes, int] = {}
        for token in sorted(self.texts, key=lambda token: token in self._fallback_tokens):
            self._id_of_text.setdefault(self.texts[token], token)
        # llguidance takes it that any byte can be spelt. So each that cannot gets a token past
        # the vocabulary, which no mask lets through.
        all_bytes = [bytes([byte]) for byte in range(256)]
        self._missing_bytes = [byte for byte in all_bytes if byte not in self._id_of_text]
        for token, byte in enumerate(self._missing_bytes, start=self.size):
            self._id_of_text[byte] = token

    @property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._tokenizer_ref()
        assert tokenizer is not None, "whoever uses the table holds its tokenizer"
        return tokenizer

    @functools.cached_property
    def all_by_text(self) -> TokensByText:
        """All the usable tokens."""
        return TokensByText(self.texts)

    @functools.cached_property
    def first_tokens(self) -> FirstTokens:
        """How tokens read at the start of a text. One that changes in another way is left out."""
        tokenizer = self._tokenizer
        token_bytes = TokenBytes(tokenizer)
        unchanged = []
        losing_a_space = []
        for token, alone in decode_each(tokenizer, list(self.texts)).items():
            within_text = self.texts[token]
            is_part_of_a_character = REPLACEMENT_CHARACTER in alone or (
                alone == "" and within_text != b" "
            )
            if is_part_of_a_character:
                at_start = token_bytes.at([token], 0, lead=None)
            else:
                at_start = alone.encode()
            if at_start == within_text:
                unchanged.append(token)
            elif b" " + at_start == within_text and token not in self._fallback_tokens:
                losing_a_space.append(token)
        return FirstTokens(bitmask_of(unchanged, self.size), bitmask_of(losing_a_space, self.size))

    @functools.cached_property
    def alphabet(self) -> str | None:
        """The characters in its tokens, or None if it can put others together from bytes."""
        try:
            all_text = "".join(text.decode() for text in self.texts.values())
        except UnicodeDecodeError:
            return None
        return "".join(sorted(set(all_text)))

    def bytes_by_id(self) -> list[bytes]:
        """Return the bytes of each id, and after those the bytes that no token spells alone."""
        return [self.texts.get(token, b"") for token in range(self.size)] + self._missing_bytes

    def can_spell(self, text: str) -> bool:
        """Say whether some tokens add up to this text."""
        data = text.encode()
        if not any(byte in data for byte in self._missing_bytes):
            return True
        return max(self._fewest_tokens(data)) < self.size

    def tokenize(self, text: str) -> list[int]:
        """Return ids that spell a forced text exactly: the tokenizer's own, if those do."""
        head = text[:_FORCED_HEAD]
        ids = encode_within_text(self._tokenizer, head)
        pieces = [self.texts.get(token, b"") for token in ids]
        if not all(pieces) or b"".join(pieces) != head.encode():
            ids = self._fewest_tokens(head.encode())
        tail = text[_FORCED_HEAD:].encode()
        return ids + [self._id_of_text[tail[index : index + 1]] for index in range(len(tail))]

    def _fewest_tokens(self, data: bytes) -> list[int]:
        """Return the shortest spelling, with a token past the vocabulary only where it must."""
        missing_byte_cost = len(data) + 1  # more than any spelling in real tokens
        # From the back: the least cost of ``data[start:]``, and where its first token then ends.
        least_cost = [0] * (len(data) + 1)
        token_end = [0] * len(data)
        for start in reversed(range(len(data))):
            cost_by_end = {}  # the longest token first, as that wins a tie
            for end in range(min(start + self._max_length, len(data)), start, -1):
                token = self._id_of_text.get(data[start:end])
                if token is not None:
                    token_cost = 1 if token < self.size else missing_byte_cost
                    cost_by_end[end] = token_cost + least_cost[end]
            token_end[start] = min(cost_by_end, key=cost_by_end.__getitem__)
            least_cost[start] = cost_by_end[token_end[start]]

        ids = []
        start = 0
        while start < len(data):
            end = token_end[start]
            ids.append(self._id_of_text[data[start:end]])
            start = end
        return ids


def _usable_texts(
    tokenizer: Tokenizer, ids: Iterable[int], byte_fallback_tokens: Collection[int]
) -> dict[int, bytes]:
    """Return the bytes of each token that adds some, and that changes no text around it.

    Each is decoded behind an anchor, a fixed word, since a text's first token may lose its space.
    """
    token_bytes = TokenBytes(tokenizer)
    ordinary = [token for token in ids if token not in token_bytes.special]
    anchor = encode_bare(tokenizer, ANCHOR)
    anchor_text = decode_verbatim(tokenizer, anchor)

    bytes_of: dict[int, bytes] = {}
    characters_of: dict[int, str] = {}  # for tokens that leave the text before them as it is
    for token, text in decode_each(tokenizer, ordinary, before=anchor).items():
        # Decoding shows a part of a character as a replacement, or drops it.
        may_be_a_part = REPLACEMENT_CHARACTER in text or text == anchor_text
        if may_be_a_part or token in byte_fallback_tokens:
            bytes_of[token] = token_bytes.within_text(token)
        elif text.startswith(anchor_text):
            characters_of[token] = text.removeprefix(anchor_text)

    changing = _changing_the_next(tokenizer, token_bytes, anchor, characters_of)
    if len(changing - added_tokens(tokenizer).keys()) > len(ordinary) // _ONE_UNUSABLE_IN:
        raise ValueError(
            f"the tokens of this {type(tokenizer).__name__} change each other's text, as where a "
            "token marks the end of a word. Use a model with another kind of tokenizer, or give "
            "the call a mask_fn."
        )
    for token in characters_of.keys() - changing:
        bytes_of[token] = characters_of[token].encode()
    return {token: bytes_of[token] for token in ordinary if bytes_of.get(token)}


def _changing_the_next(
    tokenizer: Tokenizer, token_bytes: TokenBytes, anchor: list[int], texts: Mapping[int, str]
) -> set[int]:
    """Return those of some tokens, given with their texts, after which a token reads otherwise.

    A tokenizer that marks the ends of words, or sets added tokens apart, puts a space there. So the
    token that is tried after each is one of letters alone, with no space of its own.
    """
    trial_token = next((token for token, text in texts.items() if text.isalpha()), anchor[-1])
    trial_text = token_bytes.within_text(trial_token).decode()
    anchor_text = decode_verbatim(tokenizer, anchor)
    decoded = decode_each(tokenizer, list(texts), before=anchor, after=[trial_token])
    return {
        token
        for token, text in texts.items()
        if decoded.get(token) != anchor_text + text + trial_text
    }
