"""Token healing: a prompt's last token is chosen again, among those that begin with its text."""

import bisect
import dataclasses
from collections.abc import Collection
from typing import Self

import numpy as np

from pydecode._engine.constraints.bitmasks import bitmask_of
from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import BYTE_FALLBACK
from pydecode._inputs.tokenizer import Tokenizer, TokenizerCache, added_tokens

_LAST_CHARACTER = chr(0x10FFFF)


@dataclasses.dataclass(frozen=True, eq=False)
class Healing:
    """The constraint that a text's first token is in `bitmask`.

    It has no state, and so is also the cursor of each row until that has a token.
    """

    bitmask: Array
    name = "token_healing"

    def start(self, eos: Collection[int], free: int) -> Self:
        """Return the cursor of a new row."""
        return self

    def fork(self) -> Self:
        """Return itself, as it never changes."""
        return self

    def after(self, token: int) -> None:
        """Leave the row free."""

    def allowed(self) -> Array:
        """Return the bitmask of the first token."""
        return self.bitmask


class _SortedVocabulary:
    """A vocabulary's entries in sorted order, without those that do not stand for their text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        special_or_added = {*tokenizer.all_special_ids, *added_tokens(tokenizer)}
        entries = sorted(
            (text, token)
            for text, token in tokenizer.get_vocab().items()
            if token not in special_or_added and not BYTE_FALLBACK.fullmatch(text)
        )
        self._texts = [text for text, _ in entries]
        self._ids = np.array([token for _, token in entries], np.int64)
        self._text_of = {token: text for text, token in entries}

    def extensions_of(self, token: int) -> Array:
        """Return the tokens that begin with a token's text, itself included."""
        text = self._text_of.get(token)
        if text is None:
            return np.empty(0, np.int64)
        first = bisect.bisect_left(self._texts, text)
        end = bisect.bisect_left(self._texts, text + _LAST_CHARACTER)
        return self._ids[first:end]


_SORTED_VOCABULARIES = TokenizerCache(_SortedVocabulary)


def healing_of(tokenizer: Tokenizer, token: int) -> Healing | None:
    """Return what may stand in a token's place, or None if no other token may."""
    extensions = _SORTED_VOCABULARIES.get(tokenizer).extensions_of(token)
    if len(extensions) < 2:
        return None
    return Healing(bitmask_of(extensions, size=int(extensions.max()) + 1))
