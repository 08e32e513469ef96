"""How a transformers tokenizer spells text in the middle of other text.

Decoding tokens one by one loses the spaces of SentencePiece and the characters that span
tokens; decoding the whole text at each step is quadratic. But a token's bytes depend only on
the token before it, so they can be found in constant time and joined.
"""

import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._inputs.limits import check_text

_PAIRS_KEPT = 2**16
_REPLACEMENT = "\ufffd"
BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)
}


def check_tokenizer(tokenizer: Any) -> Any:
    """Return a tokenizer of transformers, and refuse anything else."""
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {kind}.")
    return tokenizer


def is_mistral_common(tokenizer: Any) -> bool:
    """Say whether it is Mistral's own, which has code for a chat template and no added tokens."""
    return any(kind.__name__.startswith("MistralCommon") for kind in type(tokenizer).__mro__)


def added_tokens(tokenizer: Any) -> Mapping[int, Any]:
    """Return the tokens that a tokenizer looks for in a text before it splits that."""
    return {} if is_mistral_common(tokenizer) else getattr(tokenizer, "added_tokens_decoder", {})


class TokenBytes:
    """A tokenizer's tokens as UTF-8."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = added_tokens(tokenizer)
        self.special = frozenset(tokenizer.all_special_ids) | {
            token for token, entry in added.items() if entry.special
        }
        # Tokenizers trim the start of a text, so a token is decoded behind a plain word.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._fixed: dict[int, bytes | None] = {}
        self._after: dict[tuple[int, int], bytes] = {}

    def at(self, tokens: Sequence[int], index: int, lead: int | None) -> bytes:
        """Return what ``tokens[index]`` adds to the text.

        `lead` is the token that `tokens` follow, or None if they open a text.
        """
        token = tokens[index]
        if (fixed := self._fixed_bytes(token)) is not None:
            return fixed
        previous = self.last_plain(tokens, index, lead)
        if previous is None:
            return self._decode([token]).encode()
        if (piece := self._after.get((previous, token))) is None:
            before = self._anchor + ([previous] if self._fixed_bytes(previous) is None else [])
            piece = self._decode([*before, token])[len(self._decode(before)) :].encode()
            if len(self._after) == _PAIRS_KEPT:
                self._after.clear()
            self._after[previous, token] = piece
        return piece

    def within_text(self, token: int) -> bytes:
        """Return what a token adds after a plain word."""
        return self.at([token], 0, self._anchor[-1])

    def last_plain(self, tokens: Sequence[int], end: int, default: int | None = None) -> int | None:
        """Return the last token of ``tokens[:end]`` that is not special."""
        earlier = (tokens[place] for place in range(end - 1, -1, -1))
        return next((token for token in earlier if token not in self.special), default)

    def _fixed_bytes(self, token: int) -> bytes | None:
        """Return the bytes of a token that is special, unknown or part of a character."""
        if token not in self._fixed:
            self._fixed[token] = self._find_fixed_bytes(token)
        return self._fixed[token]

    def _find_fixed_bytes(self, token: int) -> bytes | None:
        try:
            spelling = self._tokenizer.convert_ids_to_tokens(token)
        except (IndexError, KeyError):
            spelling = None
        if spelling is None:  # many models have more logits than their tokenizer has tokens
            return b""
        if isinstance(spelling, bytes):
            return spelling
        if token in self.special:
            return str(spelling).encode()
        text = self._decode([token])
        if len(text) <= 1 and (byte := BYTE_FALLBACK.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        if _REPLACEMENT in text and is_mistral_common(self._tokenizer):
            inner = self._tokenizer.tokenizer.instruct_tokenizer.tokenizer
            return inner.id_to_byte_piece(token) if hasattr(inner, "id_to_byte_piece") else None
        if _REPLACEMENT in text and all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        if not text and len(spelling) == 1 and 0x80 <= ord(spelling) <= 0xFF:  # ByT5
            return bytes([ord(spelling)])
        return None

    def _decode(self, tokens: list[int]) -> str:
        # The clean-up deletes spaces before punctuation, which a stream has already sent.
        text: str = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return text


_TEXTS: weakref.WeakKeyDictionary[Any, tuple[int, dict[int, str]]] = weakref.WeakKeyDictionary()


def token_texts(tokenizer: Any) -> Mapping[int, str]:
    """Return the text of every token. It is decoded once, and kept while the tokenizer lives."""
    size = len(tokenizer)
    if tokenizer not in _TEXTS or _TEXTS[tokenizer][0] != size:
        # Tokenizers trim the start of a text, so a token is decoded behind a plain word.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        ids = sorted(tokenizer.get_vocab().values())
        rows = [anchor, *([*anchor, token] for token in ids)]
        lead, *texts = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        by_id = {token: text[len(lead) :] for token, text in zip(ids, texts, strict=True)}
        _TEXTS[tokenizer] = size, by_id
    return _TEXTS[tokenizer][1]


def spelt(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text in the middle of another, with no space put before it."""

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(encode("a") + ids, clean_up_tokenization_spaces=False))

    spellings = (encode(lead + text)[len(encode(lead)) :] for lead in ("", "\n", "a"))
    return next((ids for ids in spellings if decode(ids) == decode([]) + text), None) or encode(
        text
    )


def encode_exactly(tokenizer: Any, name: str, text: str) -> list[int]:
    """Do `spelt` for a setting, which the tokenizer must have tokens for."""
    check_text(name, text)
    ids = spelt(tokenizer, text)
    if not ids or (tokenizer.unk_token_id in ids and tokenizer.unk_token not in text):
        raise ValueError(f"{name} holds {text!r}, which this tokenizer cannot spell.")
    return ids
