"""What keeps a model from a faster way, and telling the user so."""

import inspect
import traceback
import warnings
import weakref
from typing import NamedTuple

from torch.nn import Module

from pydecode.errors import SlowRunnerWarning


class Obstacle(NamedTuple):
    """A cause as users read it, and the sentence that says what they can do, if anything."""

    cause: str
    fix: str = ""


_TOLD = weakref.WeakKeyDictionary[Module, set[Obstacle]]()


def warn_once(model: Module, obstacle: Obstacle | None) -> None:
    """Warn of an obstacle that has a fix, unless that was done for this model before."""
    if obstacle is None or not obstacle.fix or obstacle in _TOLD.get(model, ()):
        return
    warnings.warn(
        f"this {type(model).__name__} runs slower than it could: {obstacle.cause}. {obstacle.fix}",
        SlowRunnerWarning,
        stacklevel=_depth_of_users_code(),
    )
    _TOLD.setdefault(model, set()).add(obstacle)


def _depth_of_users_code() -> int:
    """Return the `stacklevel` for this function's caller that points outside the libraries."""
    for depth, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("pydecode", "transformers", "torch", "contextlib"):
            return depth
    return 1
