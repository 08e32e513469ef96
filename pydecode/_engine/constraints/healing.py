"""Token healing: a prompt's last token is chosen again, among those that begin with its text."""

import bisect
import dataclasses
import weakref
from collections.abc import Collection
from typing import Any, Self

import numpy as np

from pydecode._inputs.arrays import Array
from pydecode._inputs.spelling import BYTE_FALLBACK
from pydecode._inputs.tokenizer import added_tokens

_LAST_LETTER = chr(0x10FFFF)


@dataclasses.dataclass(frozen=True, eq=False)
class Healing:
    """The tokens that may come first, as a bitmask. It is also the place of a row that has none."""

    words: Array
    name = "token_healing"

    def start(self, eos: Collection[int], free: int) -> Self:
        """Return where a row stands at first."""
        return self

    def fork(self) -> Self:
        """Return itself, as it never changes."""
        return self

    def after(self, token: int) -> None:
        """Leave the row free."""

    def allowed(self) -> Array:
        """Return the bitmask."""
        return self.words


class _Spellings:
    """A vocabulary in sorted order, without the tokens whose spelling is not their text."""

    def __init__(self, tokenizer: Any) -> None:
        apart = {*tokenizer.all_special_ids, *added_tokens(tokenizer)}
        entries = sorted(
            (text, token)
            for text, token in tokenizer.get_vocab().items()
            if token not in apart and not BYTE_FALLBACK.fullmatch(text)
        )
        self.size = len(tokenizer)
        self._texts = [text for text, _ in entries]
        self._ids = np.array([token for _, token in entries], np.int64)
        self._text_of = {token: text for text, token in entries}

    def beginning_as(self, token: int) -> Array:
        if (text := self._text_of.get(token)) is None:
            return self._ids[:0]
        first, end = (bisect.bisect_left(self._texts, at) for at in (text, text + _LAST_LETTER))
        return self._ids[first:end]


_VOCABULARIES: weakref.WeakKeyDictionary[Any, _Spellings] = weakref.WeakKeyDictionary()


def healing_of(tokenizer: Any, token: int) -> Healing | None:
    """Return what may stand in a token's place, unless it is the only one."""
    known = _VOCABULARIES.get(tokenizer)
    if known is None or known.size != len(tokenizer):
        known = _VOCABULARIES[tokenizer] = _Spellings(tokenizer)
    if len(ids := known.beginning_as(token)) < 2:
        return None
    allowed = np.zeros((ids.max() // 32 + 1) * 32, bool)
    allowed[ids] = True
    return Healing(np.packbits(allowed, bitorder="little").view(np.uint32))
