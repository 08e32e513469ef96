"""The options that say how a transformers model is run. docs/runners.md describes them."""

import math
import os

from pydecode._inputs.scalars import choice, integer, real

RUNNERS = ("auto", "packed", "kernels", "torch", "plain")
# These make it an error that a model is run in another way.
INSISTING_RUNNERS = ("packed", "kernels")
MIB = 2**20


def read_runner(runner: object) -> str:
    """Return the runner that a call asks for, or else the one that the environment names."""
    if runner is not None:
        return choice("runner", runner, RUNNERS)
    asked = os.environ.get("PYDECODE_RUNNER", "").strip().lower()
    return choice("PYDECODE_RUNNER", asked or "auto", RUNNERS)


def read_cache_mib(cache_mib: object) -> float | None:
    """Return the budget of the KV cache, if there is one."""
    if cache_mib is None:
        return None
    budget = real("cache_mib", cache_mib)
    if not 0 < budget < math.inf:
        raise ValueError(f"cache_mib must be finite and above 0, got {budget:g}.")
    return budget


def read_batch_size(batch_size: object) -> int | None:
    """Return the most rows at once, if there is a limit."""
    return None if batch_size is None else integer("batch_size", batch_size, 1, 2**31)
