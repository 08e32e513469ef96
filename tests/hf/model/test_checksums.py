"""The checksums by which an engine notices an edit of the weights."""

import numpy as np
import pytest
import torch

from pydecode import _core
from pydecode.hf._model import watch


def on_the_host(memory):
    return _core.checksum((memory[:5], memory[5:5], memory[5:]), 2)


def as_on_a_device(memory):
    return watch.device_checksum([torch.from_numpy(memory)])


@pytest.mark.parametrize("checksum", [on_the_host, as_on_a_device])
@pytest.mark.parametrize("size", [6, 4099, 2**19 + 13])
@pytest.mark.parametrize("fill", ["zeros", "random"])
def test_the_checksum_tells_every_bit_from_every_other(checksum, size, fill, rng):
    memory = rng.integers(256, size=size, dtype=np.uint8) * (fill == "random")
    places = {0, 4, 5, size - 1, *rng.integers(size, size=20).tolist()}
    places |= {place + gap for place in places for gap in (8, 2**18) if place + gap < size}
    sums = [checksum(memory)]
    for place in places:
        for bit in (1, 128):
            memory[place] ^= bit
            sums.append(checksum(memory))
            memory[place] ^= bit
    assert len(set(sums)) == len(sums)
    assert checksum(memory.copy()) == sums[0]


@pytest.mark.parametrize("checksum", [on_the_host, as_on_a_device])
def test_nor_does_it_miss_signs_or_an_order(checksum, rng):
    weight = rng.normal(size=(256, 256)).astype(np.float32)
    one_column = weight * np.where(np.arange(256) == 7, -1, 1).astype(np.float32)
    variants = weight, -weight, one_column, weight.T, weight[::-1], np.roll(weight, 2, axis=1)
    sums = {checksum(np.ascontiguousarray(one).view(np.uint8).ravel()) for one in variants}
    assert len(sums) == len(variants)


def test_the_checksum_is_the_same_on_any_number_of_threads(rng):
    arrays = tuple(rng.random(size) for size in (10**5, 3, 10**6))
    assert len({_core.checksum(arrays, threads) for threads in (1, 2, 5)}) == 1
    with pytest.raises(TypeError, match="contiguous"):
        _core.checksum((arrays[0][::2],), 1)
