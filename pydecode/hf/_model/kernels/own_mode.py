"""Turning a `TorchFunctionMode` of pydecode's on and off, in a way that Ctrl-C cannot derail.

torch takes a mode off its stack and puts it back around every call. An interrupt in between can
lose the mode, or bring it back late. So the stack is always read, and a mode that is left on it
does nothing.
"""

import threading
from typing import Any

from torch.overrides import TorchFunctionMode

from pydecode.hf import _internals


class _Wish(threading.local):
    is_on = False


_WISH = _Wish()


class OwnMode(TorchFunctionMode):
    """A mode that is to act only while `is_on`."""


def is_on() -> bool:
    """Say whether the calling thread has turned the mode on."""
    return _WISH.is_on


def turn_on(mode: Any) -> None:
    """Put an `OwnMode` on top of the calling thread's stack, unless one is there."""
    _WISH.is_on = True
    if not isinstance(_internals.top_function_mode(), OwnMode):
        mode.__enter__()


def turn_off() -> None:
    """Take any `OwnMode` off the top of the calling thread's stack."""
    _WISH.is_on = False
    while isinstance(_internals.top_function_mode(), OwnMode):
        _internals.top_function_mode().__exit__(None, None, None)
