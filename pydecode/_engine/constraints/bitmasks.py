"""Bitmasks of a vocabulary: token t is bit ``t % 32`` of the word ``t // 32``."""

import math
from collections.abc import Sequence

import numpy as np

from pydecode._inputs.arrays import Array


def bitmask_of(tokens: Sequence[int] | Array, size: int) -> Array:
    """Return the bitmask of these tokens, in a vocabulary of this size."""
    allowed = np.zeros(math.ceil(size / 32) * 32, bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def full_bitmask(size: int) -> Array:
    """Return a bitmask that allows all of a vocabulary of this size."""
    return np.full(math.ceil(size / 32), 2**32 - 1, np.uint32)
