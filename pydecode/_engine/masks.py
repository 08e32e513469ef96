"""The mask of a step: what each row's own constraint allows, within the caller's mask."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from pydecode._inputs.arrays import Array, read_mask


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

    def start(self, eos: Collection[int], free: int) -> Cursor:
        """Return where a row stands that ends with one of `eos`, and has `free` tokens first."""


def has_token(words: Array, token: int) -> bool:
    """Say whether a bitmask allows a token."""
    return token // 32 < len(words) and bool(int(words[token // 32]) >> token % 32 & 1)


def with_bits(words: Array, tokens: Collection[int], *, allowed: bool) -> Array:
    """Return a copy of a bitmask in which these tokens are allowed, or banned."""
    changed = np.zeros(max(len(words), max(tokens, default=0) // 32 + 1), np.uint32)
    changed[: len(words)] = words
    for token in tokens:
        place, bit = token // 32, np.uint32(1 << token % 32)
        changed[place] = changed[place] | bit if allowed else changed[place] & ~bit
    return changed


def mask_of(cursors: Sequence[Cursor | None], given: Any, shape: tuple[int, ...]) -> Any:
    """Return the mask for logits of this shape, with a row for each cursor."""
    if not any(cursors):
        return given
    words = np.full((len(cursors), -(-shape[-1] // 32)), 2**32 - 1, np.uint32)
    if (given := read_mask(given, shape)) is not None:
        if given.dtype == np.bool_:
            given = np.pad(given, [(0, 0), (0, -shape[-1] % 32)])
            given = np.packbits(given, axis=-1, bitorder="little")
        _narrow(words, np.ascontiguousarray(given).view(np.uint32))
    for row, cursor in zip(words, cursors, strict=True):
        if cursor is not None and (own := cursor.allowed()) is not None:
            _narrow(row, own)
    return words


def _narrow(words: Array, others: Array) -> None:
    length = min(words.shape[-1], others.shape[-1])
    words[..., :length] &= others[..., :length]
    words[..., length:] = 0


def children(cursors: Sequence[Cursor | None], tokens: Array, parents: Array) -> list[Any]:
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
