"""Token ids to text and back, for any kind of tokenizer."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pydecode._display.wording import token_text
from pydecode._inputs.scalars import integer, plain, show
from pydecode._inputs.spelling import TokenBytes, encode_exactly


class Vocabulary:
    """The `size` tokens of a row of logits, as a tokenizer spells them.

    The tokenizer is transformers', any object with ``decode`` and perhaps ``encode``, a list of
    each token's text, or None.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        # Pickles of explanations hold these attributes by name.
        self._listed = isinstance(tokenizer, Sequence) and not isinstance(tokenizer, str | bytes)
        can_decode = hasattr(tokenizer, "decode") and not isinstance(tokenizer, bytes)
        if not (tokenizer is None or self._listed or can_decode):
            raise TypeError(
                "tokenizer must have a decode method, or be a list with each token's text, got "
                f"{show(tokenizer)}."
            )
        self._bytes = TokenBytes(tokenizer) if _is_from_transformers(tokenizer) else None

    def text(self, token: int) -> str | bytes | None:
        """Return what a token adds in the middle of a text: bytes, if it splits a character."""
        if self._tokenizer is None:
            return None
        if self._bytes is not None:
            previous_token = self._tokenizer.encode("a", add_special_tokens=False)[-1]
            return token_text(self._bytes.at([token], 0, previous_token))
        try:
            text = self._tokenizer[token] if self._listed else self._tokenizer.decode([token])
        except LookupError:  # many models have more logits than their tokenizer has tokens
            return None
        if isinstance(text, bytes):
            return token_text(text)
        return str(text) or None  # some decoders leave out special and unknown tokens

    def ids(self, tokens: object) -> list[int]:
        """Return the ids of one token or of several, each given by id or by text."""
        tokens = plain(tokens)
        if tokens is None:
            return []
        if isinstance(tokens, Iterable) and not isinstance(tokens, str):
            return [self._id(token) for token in tokens]
        return [self._id(tokens)]

    def _id(self, token: object) -> int:
        if isinstance(token, str):
            token = self._encode_as_one_token(token)
        return integer("a token id in tokens", token, 0, self._size - 1)

    def _encode_as_one_token(self, text: str) -> int:
        ids: list[int]
        if self._listed and text in self._tokenizer:
            ids = [self._tokenizer.index(text)]
        elif self._bytes is not None:
            ids = encode_exactly(self._tokenizer, "tokens", text)
        elif hasattr(self._tokenizer, "encode"):
            encoded = self._tokenizer.encode(text)
            ids = list(getattr(encoded, "ids", encoded))  # tokenizers returns an Encoding
        else:
            raise ValueError(
                f"tokens holds {text!r}, and no tokenizer was given that has it. Pass its id."
            )
        if len(ids) != 1:
            pieces = ", ".join(f"{self.text(token)!r} ({token})" for token in ids)
            raise ValueError(f"{text!r} is {len(ids)} tokens, not one: {pieces}. Ask for one.")
        return ids[0]


def _is_from_transformers(tokenizer: object) -> bool:
    """Check without importing transformers: if it is not loaded, nothing is from it."""
    base = getattr(sys.modules.get("transformers"), "PreTrainedTokenizerBase", None)
    return base is not None and isinstance(tokenizer, base)
