"""The values that a walk has put off, to describe them in the `rest` of a fingerprint."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pydecode._inputs.arrays import is_tensor

SCALARS = str | bytes | int | float | range | None
_PLAIN_DATA = (SCALARS, list, dict, set, collections.deque, np.ndarray)

Describe = Callable[[Any], object]


class Backlog:
    """A queue of values, each with the function that describes it: by default, `describe`.

    Some values count only if code reads them by name. They wait until the walk meets such code.
    """

    def __init__(self, describe: Describe) -> None:
        self._default_describe = describe
        self._queue: collections.deque[tuple[Describe, object]] = collections.deque()
        # It holds the values, so that no other object can take the id of one.
        self._ever_queued: dict[tuple[Describe, int], object] = {}
        self._waiting_for_a_read: list[tuple[str, object]] = []
        self._names_read: set[str] = set()

    def add(self, value: object, describe: Describe | None = None) -> None:
        """Queue a value. An object is described only once in each way."""
        describe = describe or self._default_describe
        key = (describe, id(value))
        # Whether two equal scalars are one object differs from process to process.
        if isinstance(value, SCALARS) or key not in self._ever_queued:
            self._ever_queued[key] = value
            self._queue.append((describe, value))

    def add_if_read(self, name: str, value: object) -> None:
        """Queue a value once any of the code reads a variable or an attribute of this name."""
        self._waiting_for_a_read.append((name, value))

    def add_state(self, name: str, value: object) -> None:
        """Queue what the code may write to. Plain data that nothing reads is only a log."""
        if isinstance(value, _PLAIN_DATA) or is_tensor(value):
            self.add_if_read(name, value)
        else:
            self.add(value)

    def note_reads(self, names: Iterable[str]) -> None:
        """Note that some of the code reads the variables or attributes of these names."""
        self._names_read.update(names)

    def describe_all(self) -> list[object]:
        """Describe the queued values, and those that describing them adds, until none is left."""
        descriptions = []
        self._queue_what_is_read()
        while self._queue:
            describe, value = self._queue.popleft()
            descriptions.append(describe(value))
            if not self._queue:
                self._queue_what_is_read()
        return descriptions

    def _queue_what_is_read(self) -> None:
        still_unread = []
        for name, value in self._waiting_for_a_read:
            if name in self._names_read:
                self.add(value)
            else:
                still_unread.append((name, value))
        self._waiting_for_a_read = still_unread
