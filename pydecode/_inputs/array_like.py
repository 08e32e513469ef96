"""The annotation of what users may pass as an array."""

from typing import Any, TypeAlias

# An array of NumPy, torch, JAX or any DLPack source, or nested lists. No union could name them all
# without importing those libraries, so type checkers see Any.
ArrayLike: TypeAlias = Any
