"""The mask of a step: what each row's own constraint allows, within the user's mask.

A bitmask has one bit for each token, 32 to a uint32 word. A token past its end is banned.
"""

import math
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from pydecode._inputs.arrays import Array
from pydecode.errors import blame_rows

_ALL_ALLOWED = 2**32 - 1


class Cursor(Protocol):
    """A row's place in its constraint."""

    def allowed(self) -> Array | None:
        """Return the next token's bitmask, or None if it is free."""

    def after(self, token: int) -> "Cursor | None":
        """Move past a token. None says that the row is free from here on."""

    def fork(self) -> "Cursor":
        """Return a copy that moves by itself."""


class Constraint(Protocol):
    """A grammar, or token healing."""

    @property
    def name(self) -> str:
        """The option that asked for it."""

    def start(self, eos: Collection[int], free: int, /) -> Cursor:
        """Return where a row stands that ends with one of `eos`, and has `free` tokens first."""


def has_token(words: Array, token: int) -> bool:
    """Say whether a bitmask allows a token."""
    word, bit = divmod(token, 32)
    return word < len(words) and bool(int(words[word]) >> bit & 1)


def with_bits(words: Array, tokens: Collection[int], *, allowed: bool) -> Array:
    """Return a copy of a bitmask in which these tokens are allowed, or banned."""
    changed = np.zeros(max(len(words), max(tokens, default=0) // 32 + 1), np.uint32)
    changed[: len(words)] = words
    for token in tokens:
        word, bit = divmod(token, 32)
        if allowed:
            changed[word] |= np.uint32(1 << bit)
        else:
            changed[word] &= ~np.uint32(1 << bit)
    return changed


def mask_of(
    cursors: Sequence[Cursor | None], users_mask: Array | None, shape: tuple[int, ...]
) -> Array | None:
    """Return the mask for logits of this shape, with a row for each cursor.

    `users_mask` is from `read_mask`.
    """
    if not any(cursors):
        return users_mask
    vocab = shape[-1]
    words = np.full((len(cursors), math.ceil(vocab / 32)), _ALL_ALLOWED, np.uint32)
    if users_mask is not None:
        if users_mask.dtype == np.bool_:
            whole_words = np.pad(users_mask, [(0, 0), (0, -vocab % 32)])
            users_mask = np.packbits(whole_words, axis=-1, bitorder="little")
        _narrow(words, np.ascontiguousarray(users_mask).view(np.uint32))
    for row, cursor in enumerate(cursors):
        try:
            allowed = None if cursor is None else cursor.allowed()
        except Exception as error:
            blame_rows(error, [row])
            raise
        if allowed is not None:
            _narrow(words[row], allowed)
    return words


def _narrow(words: Array, others: Array) -> None:
    """Ban, in place, what another bitmask bans."""
    length = min(words.shape[-1], others.shape[-1])
    words[..., :length] &= others[..., :length]
    words[..., length:] = 0


def children(
    cursors: Sequence[Cursor | None], tokens: Array, parents: Array
) -> list[Cursor | None]:
    """Return the cursor of each row that continues row ``parents[r]`` with ``tokens[r]``.

    A row's last child takes its cursor over, as a fork of a grammar's costs the text's length.
    """
    last_child = {parent: child for child, parent in enumerate(parents.tolist())}
    moved = []
    for child, (token, parent) in enumerate(zip(tokens.tolist(), parents.tolist(), strict=True)):
        cursor = cursors[parent]
        if cursor is not None and child != last_child[parent]:
            cursor = cursor.fork()
        moved.append(None if cursor is None else cursor.after(token))
    return moved
