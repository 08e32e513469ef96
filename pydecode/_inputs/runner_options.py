"""The options that say how a transformers model is run. docs/runners.md describes them."""

import math
import os
from typing import Any

from pydecode._inputs.scalars import choice, integer, real

RUNNERS = ("auto", "packed", "torch", "plain")
MIB = 2**20


def read_runner(runner: Any) -> str:
    """Return the runner that a call asks for, or else the environment."""
    if runner is not None:
        return choice("runner", runner, RUNNERS)
    asked = os.environ.get("PYDECODE_RUNNER", "").strip().lower()
    return choice("PYDECODE_RUNNER", asked or "auto", RUNNERS)


def read_cache_mib(cache_mib: Any) -> float | None:
    """Return the budget of the cache, if there is one."""
    if cache_mib is not None and not 0 < (cache_mib := real("cache_mib", cache_mib)) < math.inf:
        raise ValueError(f"cache_mib must be finite and above 0, got {cache_mib:g}.")
    return None if cache_mib is None else float(cache_mib)


def read_batch_size(batch_size: Any) -> int | None:
    """Return the most rows at once, if there is a limit."""
    return None if batch_size is None else integer("batch_size", batch_size, 1, 2**31)
