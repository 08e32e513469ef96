"""A tokenizer as a grammar sees it: the bytes that each token adds to a result's text.

llguidance has a reader of its own, but that knows few kinds of tokenizer, takes added tokens like
``<answer>`` for special ones, and forces a text's tokens without checking what they spell.
"""

import bisect
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import (
    BYTE_FALLBACK,
    TokenBytes,
    is_mistral_common,
    spelt,
)
from pydecode._inputs.tokenizer import added_tokens

# Only a forced text's first token is used, so only this many characters are tokenized with care.
_FORCED_HEAD = 256
_SAMPLE = 64  # the tokens on which a fast tokenizer's backend must decode as the tokenizer does


def bitmask_of(tokens: Iterable[int], size: int) -> Array:
    """Return the bitmask of these tokens, in a vocabulary of this size."""
    allowed = np.zeros(-(-size // 32) * 32, bool)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


class TokensByText:
    """Some tokens, in the order of their bytes."""

    def __init__(self, texts: Mapping[int, bytes]) -> None:
        self._entries = sorted((text, token) for token, text in texts.items())
        self._longest = max(map(len, texts.values()), default=0)

    def __len__(self) -> int:
        return len(self._entries)

    def agreeing_with(self, text: bytes) -> Iterator[int]:
        """Yield the tokens that are a start of this text, or that start with it."""
        for length in range(1, min(len(text), self._longest) + 1):
            start = text[:length]
            for place in range(bisect.bisect_left(self._entries, (start,)), len(self._entries)):
                spelling, token = self._entries[place]
                if spelling != start and not spelling.startswith(text):
                    break
                yield token


class Opening(NamedTuple):
    """Bitmasks of the tokens that may begin a text which is decoded by itself."""

    unchanged: Array
    spaced: Array  # those that lose their first space there, as in SentencePiece


class TokenTable:
    """The tokens that can be a part of a text. Special ones cannot, as results leave them out.

    The table must not outlive its tokenizer, which it does not keep alive.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self._added = added_tokens(tokenizer).keys()
        spellings = {token: spelling for spelling, token in tokenizer.get_vocab().items()}
        self.size = max(len(tokenizer), max(spellings) + 1)
        self._byte_tokens = {
            token for token, text in spellings.items() if BYTE_FALLBACK.fullmatch(str(text))
        }
        # Mistral's vocabulary has one entry for all the tokens that are no whole characters.
        ids = range(self.size) if is_mistral_common(tokenizer) else sorted(spellings)
        self.texts = self._read(TokenBytes(tokenizer), ids)
        self.real = bitmask_of(self.texts, self.size)
        self.added = TokensByText(
            {token: text for token in self._added if (text := self.texts.get(token, b"")).strip()}
        )
        self._longest = max(map(len, self.texts.values()))
        # Where two tokens spell the same, the ordinary one is forced, and not the fallback.
        by_preference = sorted(self.texts, key=self._byte_tokens.__contains__)
        self._ids = {self.texts[token]: token for token in reversed(by_preference)}
        # llguidance takes it that any byte can be spelt. So each that cannot gets a token past
        # the vocabulary, which no mask lets through.
        self._lacking = [bytes([byte]) for byte in range(256) if bytes([byte]) not in self._ids]
        self._ids |= {byte: self.size + place for place, byte in enumerate(self._lacking)}

    def _read(self, token_bytes: TokenBytes, ids: Iterable[int]) -> dict[int, bytes]:
        """Return the bytes of each token that adds some, and that changes none around it."""
        plain = [token for token in ids if token not in token_bytes.special]
        anchor = self._tokenizer.encode("a", add_special_tokens=False)
        lead = self._decode(anchor)
        texts, whole = {}, {}
        for token, text in self._decode_each(anchor, plain, []).items():
            if "\ufffd" in text or text == lead or token in self._byte_tokens:
                texts[token] = token_bytes.within_text(token)
            elif text.startswith(lead):
                whole[token] = text[len(lead) :]
        # Tokenizers that mark where words end, or set added tokens apart, put the space before
        # the next token. That shows in a next token that has none of its own.
        follower = next((token for token, text in whole.items() if text.isalpha()), anchor[-1])
        following = token_bytes.within_text(follower).decode()
        for token, text in self._decode_each(anchor, list(whole), [follower]).items():
            if text == lead + whole[token] + following:
                texts[token] = whole[token].encode()
        if len(whole.keys() - texts.keys() - self._added) > len(plain) // 10:
            raise ValueError(
                f"the tokens of this {self._tokenizer.__class__.__name__} change each other's "
                "text, as where a token marks the end of a word. Use a model with another kind of "
                "tokenizer, or give the call a mask_fn."
            )
        return {token: texts[token] for token in plain if texts.get(token)}

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _decode_each(self, before: list[int], ids: list[int], after: list[int]) -> dict[int, str]:
        """Return the text of each token between some others."""
        texts: dict[int, str] = {}
        if (backend := getattr(self._tokenizer, "backend_tokenizer", None)) is not None:
            # That is many times as fast, but some tokenizers go on to edit its text.
            for token in ids:
                if token not in self._added:
                    texts[token] = backend.decode([*before, token, *after], False)
            sample = list(texts)[:: len(texts) // _SAMPLE + 1]
            if any(texts[token] != self._decode([*before, token, *after]) for token in sample):
                texts = {}
        for token in ids:
            if token not in texts:
                texts[token] = self._decode([*before, token, *after])
        return texts

    @functools.cached_property
    def by_text(self) -> TokensByText:
        """All its tokens."""
        return TokensByText(self.texts)

    @functools.cached_property
    def opening(self) -> Opening:
        """How tokens read at the start of a text. One that changes in another way is left out."""
        token_bytes, unchanged, spaced = TokenBytes(self._tokenizer), [], []
        for token, alone in self._decode_each([], list(self.texts), []).items():
            within, first = self.texts[token], alone.encode()
            if "\ufffd" in alone or (not alone and within != b" "):
                first = token_bytes.at([token], 0, None)
            if first == within:
                unchanged.append(token)
            elif b" " + first == within and token not in self._byte_tokens:
                spaced.append(token)
        return Opening(bitmask_of(unchanged, self.size), bitmask_of(spaced, self.size))

    @functools.cached_property
    def alphabet(self) -> str | None:
        """The characters in its tokens, or None if it can put others together from bytes."""
        try:
            return "".join(sorted(set("".join(text.decode() for text in self.texts.values()))))
        except UnicodeDecodeError:
            return None

    def completed(self) -> list[bytes]:
        """Return the bytes of each id, and after those the bytes that no token spells alone."""
        return [self.texts.get(token, b"") for token in range(self.size)] + self._lacking

    def can_spell(self, text: str) -> bool:
        """Say whether some tokens add up to this text."""
        data = text.encode()
        if not any(byte in data for byte in self._lacking):
            return True
        return max(self._fewest_tokens(data)) < self.size

    def tokenize(self, text: str) -> list[int]:
        """Return ids that spell a forced text exactly: the tokenizer's own, if those do."""
        head, tail = text[:_FORCED_HEAD], text[_FORCED_HEAD:].encode()
        ids = spelt(self._tokenizer, head)
        pieces = [self.texts.get(token, b"") for token in ids]
        if not all(pieces) or b"".join(pieces) != head.encode():
            ids = self._fewest_tokens(head.encode())
        return ids + [self._ids[tail[place : place + 1]] for place in range(len(tail))]

    def _fewest_tokens(self, data: bytes) -> list[int]:
        """Return the shortest spelling, with a token past the vocabulary only where it must."""
        costs, ends = [0] * (len(data) + 1), [0] * len(data)
        for start in reversed(range(len(data))):
            options = []
            for end in range(min(start + self._longest, len(data)), start, -1):
                if (token := self._ids.get(data[start:end])) is not None:
                    cost = 1 if token < self.size else len(data) + 1
                    options.append((costs[end] + cost, end))
            costs[start], ends[start] = min(options, key=lambda option: option[0])
        ids, start = [], 0
        while start < len(data):
            ids.append(self._ids[data[start : ends[start]]])
            start = ends[start]
        return ids
