"""Every rule that gives a row its seed and its stream. docs/reproducibility.md states them."""

import collections
import os
import secrets
import sys
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, Pending, is_tensor, like
from pydecode._inputs.per_row import UINT64_MAX, unsigned
from pydecode._inputs.scalars import show

# A `seed` argument. It may also be a torch generator or a JAX key.
Seed: TypeAlias = "int | np.random.Generator | ArrayLike | None"


class _NoGenerator:
    """The default of `generator`, since an explicit None means torch's global generator."""

    def __repr__(self) -> str:
        return "<none>"


NO_GENERATOR = _NoGenerator()


def seed_or_generator(seed: Seed, generator: object, logits: object) -> Seed:
    """Return what `read_seed` takes, for a call that has both arguments."""
    if generator is NO_GENERATOR or (generator is None and seed is not None):
        return seed
    if generator is None:
        return _global_generator(logits)
    if not (isinstance(generator, np.random.Generator) or _is_torch_generator(generator)):
        raise TypeError(
            f"generator must be a torch.Generator or a numpy.random.Generator, got "
            f"{show(generator)}. A number goes in seed."
        )
    if seed is not None:
        raise TypeError("seed and generator both give the noise: pass only one.")
    return generator


def _global_generator(logits: object) -> object:
    """Return torch's global generator if the logits are a tensor, or would be; otherwise None."""
    if isinstance(logits, Pending):
        logits = like(logits, np.empty(0))
    return sys.modules["torch"].default_generator if is_tensor(logits) else None


def _is_torch_generator(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Generator)


def fresh_seed() -> int:
    """Draw a seed from the system's entropy."""
    return int.from_bytes(os.urandom(8))


def read_seed(seed: object) -> Array:
    """Return one seed as a 0-d uint64 array, or one for each row as a vector.

    None draws a fresh seed, and a generator of NumPy or torch gives one and moves on.
    """
    if seed is None:
        return np.array(fresh_seed(), np.uint64)
    if isinstance(seed, np.random.Generator):
        return np.array(seed.integers(2**64, dtype=np.uint64))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(seed, torch.Generator):
        seed = torch.randint(2**63 - 1, (), generator=seed, device=seed.device)
    if isinstance(seed, list | tuple):
        seed = [fresh_seed() if item is None else _of_jax_keys(item) for item in seed]
    return unsigned("seed", _of_jax_keys(seed))


def _of_jax_keys(value: object) -> object:
    """Return the seed of each JAX key: s for ``jax.random.key(s)``. Other values pass."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array):
        return value
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        words = np.asarray(jax.random.key_data(value), np.uint64)
    elif value.dtype == np.uint32 and value.shape[-1:] == (2,):  # the raw keys of PRNGKey
        words = np.asarray(value, np.uint64)
    else:
        return value
    if words.shape[-1] != 2:  # a key of more than 64 bits
        return np.apply_along_axis(lambda key: np.uint64(_hash(key)), -1, words)
    return words[..., 0] << np.uint64(32) | words[..., 1]


def short_seed() -> int:
    """Draw a seed that a person can copy."""
    return secrets.randbits(32)


def later_seed(seed: Array, loops: int) -> Array:
    """Return the seed for a call's next decoding loop, so that no two of its loops share noise."""
    seeds = seed.reshape(-1).tolist()
    if loops:
        seeds = [_hash([first_seed, loops]) for first_seed in seeds]
    return np.array(seeds, np.uint64).reshape(seed.shape)


def _hash(items: ArrayLike) -> int:
    return _core.hash_items(np.asarray(items, dtype=np.uint64))


def of_batch(
    prompts: Sequence[ArrayLike],
    count: int,
    *,
    seed_per_row: bool = False,
    seen: collections.Counter[int] | None = None,
) -> Array:
    """Return the streams of a call's `count` rows: the hash of each prompt, plus its repeats.

    Rows that share a seed and a prompt must differ, so each repeat of a prompt adds 1, unless the
    rows have a seed each. With no prompts, every row has the empty one, whose hash is 0. `seen`
    counts the prompts by their hashes, and carries that count over several batches.
    """
    if not prompts:
        return np.zeros(count, np.uint64) if seed_per_row else np.arange(count, dtype=np.uint64)
    if seen is None:
        seen = collections.Counter()
    streams = []
    for prompt_hash in map(_hash, prompts):
        streams.append((prompt_hash + seen[prompt_hash]) & UINT64_MAX)
        if not seed_per_row:
            seen[prompt_hash] += 1
    return np.array(streams, np.uint64)


def of_joining(prompts: Sequence[ArrayLike], count: int, rows_before: int) -> Array:
    """Return the streams of rows that join a sampler which has held so many rows before them."""
    prompt_hashes = of_batch(prompts, count, seed_per_row=True)
    return prompt_hashes + np.arange(rows_before, rows_before + count, dtype=np.uint64)


def of_item(name: str | int | None, copy: int | None, ids: ArrayLike) -> int:
    """Return the stream of a run's prompt.

    A prompt that came with an id, its `name`, has the hash of that, and `copy` is None. Any other
    has the hash of its token `ids` plus `copy`, which tells equal prompts apart.
    """
    if copy is None:
        return _hash(list(str(name).encode()))
    return (_hash(ids) + copy) & UINT64_MAX


def of_call(row_name: str, ids: ArrayLike, repeats: int) -> int:
    """Return the stream of a program's call, whose sample has drawn from these `ids` so often."""
    return _hash([_hash(list(row_name.encode())), _hash(ids), repeats])


def of_sample(stream: int, sample: int) -> int:
    """Return the stream of one of a prompt's samples."""
    return (stream + (sample << 32)) & UINT64_MAX


def of_fork(stream: int, forks: int) -> int:
    """Return the stream of a row's copy. `forks` counts a sampler's copies from 1."""
    return _hash([stream, forks])
