"""Seeds and streams: the numbers that give each row its noise."""

import collections
import secrets
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pydecode import _core
from pydecode._arrays import Array
from pydecode._scalars import integer, plain
from pydecode._tokens import is_scalar

UINT64_MAX = 2**64 - 1


def hash_items(items: ArrayLike) -> int:
    """Return the hash from which default streams come."""
    return _core.hash_items(np.asarray(items, dtype=np.uint64))


def flatten(values: Any) -> list[Any]:
    """Return the items of an array or nested list, in order."""
    items = []
    for item in plain(values):
        items += [item] if is_scalar(item) else flatten(item)
    return items


def unsigned(name: str, value: Any, high: int = UINT64_MAX) -> Array:
    """Return one number as a 0-d uint64 array, or one for each row as a vector."""
    if is_scalar(value):
        return np.array(integer(name, value, 0, high), np.uint64)
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
        for extreme in (value.min(), value.max()):
            integer(name, extreme, 0, high)
        return value.astype(np.uint64).reshape(-1)
    return np.array([integer(name, item, 0, high) for item in flatten(value)], np.uint64)


def read_seed(seed: Any) -> Array:
    """Return the seed of a call as `unsigned` does, drawing one where there is none."""
    if seed is None:
        return np.array(secrets.randbits(64), np.uint64)
    if isinstance(seed, np.random.Generator):
        return np.array(seed.integers(2**64, dtype=np.uint64))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(seed, torch.Generator):
        seed = torch.randint(2**63 - 1, (), generator=seed, device=seed.device)
    if isinstance(seed, list | tuple):
        seed = [secrets.randbits(64) if item is None else item for item in seed]
    return unsigned("seed", seed)


def prompt_hashes(prompts: Sequence[ArrayLike], count: int) -> Array:
    """Return each row's hash. With no prompts, every row has the empty one."""
    if not prompts:
        return np.zeros(count, np.uint64)
    return np.array([hash_items(prompt) for prompt in prompts], np.uint64)


def default_streams(prompts: Sequence[ArrayLike], count: int, seed: Array) -> Array:
    """Return the streams of a call's rows. Rows that share a seed and a prompt must differ."""
    hashes = prompt_hashes(prompts, count)
    if seed.ndim:
        return hashes
    if not prompts:
        return np.arange(count, dtype=np.uint64)
    seen: collections.Counter[int] = collections.Counter()
    earlier = []
    for value in hashes.tolist():
        earlier.append(seen[value])
        seen[value] += 1
    return hashes + np.array(earlier, np.uint64)


def sample_streams(streams: Array, samples: int) -> Array:
    """Return the streams of each prompt's samples, prompt by prompt."""
    offsets = np.arange(samples, dtype=np.uint64) << np.uint64(32)
    return np.ravel(streams[:, None] + offsets)
