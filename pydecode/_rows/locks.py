"""The lock by which calls on one object take turns, and what a fork makes of it."""

import os
import threading
import weakref
from typing import Any, NoReturn

_OWNERS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def lock_for(owner: Any) -> Any:
    """Return a lock, which the owner must keep as `_lock`."""
    _OWNERS[id(owner)] = owner
    return threading.RLock()


class _Abandoned:
    """Stands for a lock whose thread the process does not have, and that nothing would release."""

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
    for owner in list(_OWNERS.values()):
        if (lock := getattr(owner, "_lock", None)) is None:
            continue
        if lock.acquire(blocking=False):
            lock.release()
        else:
            owner._lock = _Abandoned()


os.register_at_fork(after_in_child=_after_fork)
