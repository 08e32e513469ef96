"""One size of OpenMP team for a model's step and the draw that follows it."""

import contextlib
import sys
from collections.abc import Iterator

from pydecode import _core


@contextlib.contextmanager
def torchs_team() -> Iterator[None]:
    """Have the core use teams of torch's size on this thread, if torch is loaded.

    OpenMP ends the threads that a smaller team leaves out, and starts them again for a larger one.
    """
    torch = sys.modules.get("torch")
    size = 0 if torch is None else min(torch.get_num_threads(), _core.MAX_THREADS)
    before = _core.set_team(size)
    try:
        yield
    finally:
        _core.set_team(before)


@contextlib.contextmanager
def whole_team() -> Iterator[None]:
    """Have the core leave no thread out of this thread's teams, even while cores are crowded."""
    before = _core.keep_whole_team(True)
    try:
        yield
    finally:
        _core.keep_whole_team(before)
