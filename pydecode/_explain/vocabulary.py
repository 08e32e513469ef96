"""Token ids to text and back, for any kind of tokenizer."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pydecode._inputs.scalars import integer, plain, show
from pydecode._inputs.spelling import TokenBytes, encode_exactly


class Vocabulary:
    """The `size` tokens of a row of logits, as a tokenizer or a list of strings spells them."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._listed = isinstance(tokenizer, Sequence) and not isinstance(tokenizer, str | bytes)
        if isinstance(tokenizer, bytes) or not (
            tokenizer is None or self._listed or hasattr(tokenizer, "decode")
        ):
            raise TypeError(
                "tokenizer must have a decode method, or be a list with each token's text, got "
                f"{show(tokenizer)}."
            )
        base = getattr(sys.modules.get("transformers"), "PreTrainedTokenizerBase", ())
        self._bytes = TokenBytes(tokenizer) if isinstance(tokenizer, base) else None

    def text(self, token: int) -> str | bytes | None:
        """Return what a token adds in the middle of a text: bytes, if it splits a character."""
        if self._tokenizer is None:
            return None
        if self._bytes is not None:
            [*_, lead] = self._tokenizer.encode("a", add_special_tokens=False)
            text = self._bytes.at([token], 0, lead)
        else:
            try:
                text = self._tokenizer[token] if self._listed else self._tokenizer.decode([token])
            except LookupError:  # many models have more logits than their tokenizer has tokens
                return None
        if not isinstance(text, bytes):
            return str(text) or None  # some decoders leave out special and unknown tokens
        try:
            return text.decode() or None
        except UnicodeDecodeError:
            return text

    def ids(self, tokens: Any) -> list[int]:
        """Return the ids of tokens that are given as ids or as text."""
        tokens = plain(tokens)
        if isinstance(tokens, str) or not isinstance(tokens, Iterable):
            tokens = [] if tokens is None else [tokens]
        return [
            integer("a token id in tokens", self._id(token), 0, self._size - 1) for token in tokens
        ]

    def _id(self, token: Any) -> Any:
        if not isinstance(token, str):
            return token
        if self._listed and token in self._tokenizer:
            return self._tokenizer.index(token)
        if self._bytes is not None:
            ids = encode_exactly(self._tokenizer, "tokens", token)
        elif hasattr(self._tokenizer, "encode"):
            encoded = self._tokenizer.encode(token)
            ids = list(getattr(encoded, "ids", encoded))
        else:
            raise ValueError(
                f"tokens holds {token!r}, and no tokenizer was given that has it. Pass its id."
            )
        if len(ids) != 1:
            pieces = ", ".join(f"{self.text(piece)!r} ({piece})" for piece in ids)
            raise ValueError(f"{token!r} is {len(ids)} tokens, not one: {pieces}. Ask for one.")
        return ids[0]
