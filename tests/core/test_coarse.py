"""A layer's 4-bit copy, through the bindings. The C tests check its format and its bounds."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pydecode import _core


def product(x, linear, outputs, threads=2):
    out = np.full((len(x), outputs), np.nan, np.float32)
    _core.product(x, linear, out, threads)
    return out


@pytest.mark.parametrize("transposed", [False, True])
def test_a_copy_gives_products_within_a_tenth_of_the_real_ones(isa, transposed, rng):
    x, weight = rng.standard_normal((9, 300), "f"), rng.standard_normal((200, 300), "f")
    bias = 10 * rng.standard_normal(200, "f")
    stored = np.ascontiguousarray(weight.T) if transposed else weight
    got = product(x, _core.Linear(stored, bias, transposed).coarse(2), 200)
    exact = x.astype(float) @ weight.T
    assert np.linalg.norm(got - bias - exact) < 0.09 * np.linalg.norm(exact)


def test_a_copy_is_the_same_on_any_threads_and_shares_no_memory(isa, rng):
    x, weight = rng.standard_normal((3, 256), "f"), rng.standard_normal((500, 256), "f")
    bias = rng.standard_normal(500, "f")
    linear = _core.Linear(weight, bias, False)
    copies = [linear.coarse(threads) for threads in (1, 2, 5)]
    expected = product(x, copies[0], 500, threads=1)
    weight[:] = bias[:] = np.nan
    for copy in [*copies, copies[0].coarse(1)]:
        assert_array_equal(product(x, copy, 500), expected)
    assert np.isfinite(expected).all()


def test_a_copy_takes_nine_bits_for_two_weights():
    linear = _core.Linear(np.zeros((960, 2560), ml_dtypes.bfloat16).view(np.uint16), None, False)
    assert linear.coarse(1).nbytes / linear.nbytes == pytest.approx(4.5 / 16, rel=1e-3)


@pytest.mark.parametrize("threads", [0, 10**6, 10**30, "two"])
def test_a_copy_needs_a_number_of_threads(threads):
    with pytest.raises(ValueError, match="do not fit"):
        _core.Linear(np.zeros((2, 2), "f"), None, False).coarse(threads)
