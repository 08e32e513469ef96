"""The lock by which calls on one object take turns, and what a fork makes of it."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any, NoReturn

# Every live object that has a lock, by its id, so that a forked child can look at each lock.
_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def lock_for(owner: object) -> AbstractContextManager[object]:
    """Return a reentrant lock, which the owner must keep as `_lock`."""
    _OWNERS[id(owner)] = owner
    return threading.RLock()


class _AbandonedLock:
    """Stands for a lock that another thread held at a fork, and that the child can never get."""

    def acquire(self, blocking: bool) -> bool:
        return False

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this process was forked while another thread was in a call on this object, which is "
            "left half done. Fork between calls, or give the child a copy or a pickle."
        )

    def __exit__(self, *error: object) -> None:
        pass


def _after_fork() -> None:
    """Turn what would be a deadlock in the child into an error."""
    for owner in list(_OWNERS.values()):
        lock = getattr(owner, "_lock", None)
        if lock is None:  # the owner is still being made
            continue
        if lock.acquire(blocking=False):
            lock.release()
        else:
            owner._lock = _AbandonedLock()


os.register_at_fork(after_in_child=_after_fork)
