"""Hashing a library's object by its pickle, in a form that is the same in every process."""

import hashlib
import io
import pickle
from typing import NamedTuple

import numpy as np

from pydecode._inputs.arrays import is_tensor


class PickleHash(NamedTuple):
    """The hash of an object's pickle, and the parts of the object that the pickle leaves out."""

    digest: str
    left_out: list[object]


def hash_pickle(value: object) -> PickleHash | None:
    """Hash an object's pickle, or return None if it cannot be pickled."""
    file = io.BytesIO()
    pickler = _StablePickler(file, value)
    try:
        pickler.dump(value)
    except Exception:  # as for a file or a progress bar, each with an error of its own
        return None
    return PickleHash(hashlib.sha256(file.getvalue()).hexdigest(), pickler.left_out)


class _StablePickler(pickle.Pickler):
    """Leaves out the parts of `root` that pickle would spell by name alone, or in several ways."""

    def __init__(self, file: io.BytesIO, root: object) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # or the bytes would tell which equal values are one object
        self._root = root
        self.left_out: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        if value is self._root:
            return None
        if is_code_or_array(value) or isinstance(value, set | frozenset) or is_hook_handle(value):
            self.left_out.append(value)
            return len(self.left_out)
        return None


def is_code_or_array(value: object) -> bool:
    """Say whether a value can be called, or is a tensor or an array."""
    return callable(value) or is_tensor(value) or isinstance(value, np.ndarray)


def is_hook_handle(value: object) -> bool:
    """Say whether this is torch's handle of a hook, which only counts the process's hooks."""
    return type(value).__name__ == "RemovableHandle"
