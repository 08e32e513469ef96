"""How a transformers tokenizer spells text in the middle of other text.

Many tokenizers treat the start of a text specially: SentencePiece adds a space there when it
encodes, and drops one when it decodes. So text is encoded and decoded behind an *anchor*, the
tokens of a plain word, which is then taken off again.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._inputs.limits import check_text
from pydecode._inputs.tokenizer import Tokenizer, TokenizerCache, added_tokens, is_mistral_common

ANCHOR = "a"
REPLACEMENT_CHARACTER = "\ufffd"  # what a tokenizer decodes a part of a character to
# SentencePiece's tokens for single bytes, with which it spells characters that it has no token for.
BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_MAX_CACHED_PAIRS = 2**16
# On so many tokens, a fast tokenizer's backend must decode as the tokenizer does, to be trusted.
_BACKEND_SAMPLE_SIZE = 64

# Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards, in order.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_LETTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF_LETTER |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def encode_bare(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of a text, with no special token added."""
    return list(tokenizer.encode(text, add_special_tokens=False))


def decode_verbatim(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Return the text of some ids, without the clean-up that deletes spaces before punctuation."""
    return tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)


def encode_within_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids of a text in the middle of another, with no space put before it."""
    anchor = encode_bare(tokenizer, ANCHOR)
    expected = decode_verbatim(tokenizer, anchor) + text
    # A prefix may merge with the text's first token, so several are tried.
    for prefix in ("", "\n", ANCHOR):
        prefix_length = len(encode_bare(tokenizer, prefix))
        ids = encode_bare(tokenizer, prefix + text)[prefix_length:]
        if ids and decode_verbatim(tokenizer, anchor + ids) == expected:
            return ids
    return encode_bare(tokenizer, text)


def encode_exactly(tokenizer: Tokenizer, name: str, text: str) -> list[int]:
    """Do `encode_within_text` for the setting `name`, and refuse text that has no tokens."""
    check_text(name, text)
    ids = encode_within_text(tokenizer, text)
    has_unknown = tokenizer.unk_token_id in ids and str(tokenizer.unk_token) not in text
    if not ids or has_unknown:
        raise ValueError(f"{name} holds {text!r}, which this tokenizer cannot spell.")
    return ids


def decode_each(
    tokenizer: Tokenizer, ids: list[int], *, before: Sequence[int] = (), after: Sequence[int] = ()
) -> dict[int, str]:
    """Return the text of ``[*before, token, *after]`` for each token of `ids`."""
    texts: dict[int, str] = {}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        # The Rust backend is many times as fast, but some tokenizers go on to edit its text.
        added = added_tokens(tokenizer)
        for token in ids:
            if token not in added:
                texts[token] = backend.decode([*before, token, *after], skip_special_tokens=False)
        stride = len(texts) // _BACKEND_SAMPLE_SIZE + 1
        for token in list(texts)[::stride]:
            if texts[token] != decode_verbatim(tokenizer, [*before, token, *after]):
                texts = {}
                break
    for token in ids:
        if token not in texts:
            texts[token] = decode_verbatim(tokenizer, [*before, token, *after])
    return texts


def _decode_vocabulary(tokenizer: Tokenizer) -> dict[int, str]:
    anchor = encode_bare(tokenizer, ANCHOR)
    anchor_length = len(decode_verbatim(tokenizer, anchor))
    ids = sorted(tokenizer.get_vocab().values())
    texts = decode_each(tokenizer, ids, before=anchor)
    return {token: texts[token][anchor_length:] for token in ids}


_TOKEN_TEXTS = TokenizerCache(_decode_vocabulary)


def token_texts(tokenizer: Tokenizer) -> Mapping[int, str]:
    """Return the text of every token, in order of id. It is kept while the tokenizer lives."""
    return _TOKEN_TEXTS.get(tokenizer)


class TokenBytes:
    """The UTF-8 bytes that a tokenizer's tokens add to a text.

    Decoding tokens one by one loses the spaces of SentencePiece and the characters that span
    tokens; decoding the whole text at each step is quadratic. But a token's bytes depend only on
    the token before it, so they can be found in constant time and joined.

    Pickled explanations hold one of these, so the names of its attributes are a stored format.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added_special = {token for token, entry in added_tokens(tokenizer).items() if entry.special}
        self.special = frozenset(tokenizer.all_special_ids) | added_special
        self._anchor = encode_bare(tokenizer, ANCHOR)
        self._fixed: dict[int, bytes | None] = {}  # the cache of `_fixed_bytes`
        self._after: dict[tuple[int, int], bytes] = {}  # by the previous token and the token

    def at(self, tokens: Sequence[int], index: int, lead: int | None) -> bytes:
        """Return what ``tokens[index]`` adds to the text.

        `lead` is the token that `tokens` follow, or None if they open a text.
        """
        token = tokens[index]
        fixed = self._fixed_bytes(token)
        if fixed is not None:
            return fixed
        previous = self.last_plain(tokens, index, lead)
        if previous is None:
            return decode_verbatim(self._tokenizer, [token]).encode()
        piece = self._after.get((previous, token))
        if piece is None:
            piece = self._decode_after(previous, token)
            if len(self._after) == _MAX_CACHED_PAIRS:
                self._after.clear()
            self._after[previous, token] = piece
        return piece

    def within_text(self, token: int) -> bytes:
        """Return what a token adds after a plain word."""
        return self.at([token], 0, lead=self._anchor[-1])

    def last_plain(self, tokens: Sequence[int], end: int, default: int | None = None) -> int | None:
        """Return the last token of ``tokens[:end]`` that is not special."""
        for index in range(end - 1, -1, -1):
            if tokens[index] not in self.special:
                return tokens[index]
        return default

    def _decode_after(self, previous: int, token: int) -> bytes:
        context = self._anchor
        if self._fixed_bytes(previous) is None:  # else it has no bearing, or cannot be decoded
            context = [*context, previous]
        context_text = decode_verbatim(self._tokenizer, context)
        text = decode_verbatim(self._tokenizer, [*context, token])
        return text[len(context_text) :].encode()

    def _fixed_bytes(self, token: int) -> bytes | None:
        """Return the bytes of a token that reads the same wherever it stands, or else None.

        Those are the tokens that are special, unknown or a part of a character.
        """
        if token not in self._fixed:
            self._fixed[token] = self._find_fixed_bytes(token)
        return self._fixed[token]

    def _find_fixed_bytes(self, token: int) -> bytes | None:
        try:
            entry = self._tokenizer.convert_ids_to_tokens(token)
        except (IndexError, KeyError):
            entry = None
        if entry is None:  # many models have more logits than their tokenizer has tokens
            return b""
        if isinstance(entry, bytes):
            return entry
        if token in self.special:
            return str(entry).encode()

        text = decode_verbatim(self._tokenizer, [token])
        fallback = BYTE_FALLBACK.fullmatch(entry)
        if fallback and len(text) <= 1:
            return bytes.fromhex(fallback[1])
        if REPLACEMENT_CHARACTER in text:
            if is_mistral_common(self._tokenizer):
                return _mistral_bytes(self._tokenizer, token)
            if all(letter in _BYTE_OF_LETTER for letter in entry):
                return bytes(_BYTE_OF_LETTER[letter] for letter in entry)
        if not text and len(entry) == 1 and 0x80 <= ord(entry) <= 0xFF:  # ByT5
            return bytes([ord(entry)])
        return None


def _mistral_bytes(tokenizer: Any, token: int) -> bytes | None:
    """Ask the tokenizer that transformers wraps for a token's bytes. Only Tekken can tell them."""
    wrapped = tokenizer.tokenizer.instruct_tokenizer.tokenizer
    if not hasattr(wrapped, "id_to_byte_piece"):
        return None
    return bytes(wrapped.id_to_byte_piece(token))
