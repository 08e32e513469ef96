"""The bindings of the core's convolution and recurrences: cases to check by hand, and bad input."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pydecode import _core


def floats(values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def segments(*triples):
    """Each is (end, source, target)."""
    return tuple(np.array(triples, np.int32).T.copy())


def test_a_convolution_goes_on_from_its_state_and_not_from_its_neighbour(isa):
    x, weight = floats([[1], [2], [3], [4]]), floats([[100, 10, 1]])
    states, out = floats([[[7], [8]], [[np.nan], [np.nan]]]), ones(4, 1)
    cuts = segments((2, 0, 0), (3, -1, 1), (4, 0, 0))
    _core.convolve(x, weight, floats([0.5]), False, states, cuts, out, 1)
    assert out.ravel().tolist() == [781.5, 812.5, 3.5, 124.5]
    assert states.reshape(2, 2).tolist() == [[2, 4], [0, 3]]


def test_the_delta_rule_replaces_what_a_key_held(isa):
    keys, values = ones(3, 1, 1), floats([4, 10, 0]).reshape(3, 1, 1)
    rule = floats([0, 0, math.log(0.25)]), floats([1, 0.5, 0]), False
    states, out = ones(1, 1, 1, 1), ones(3, 1, 1)
    _core.delta_rule(2 * keys, keys, values, rule, states, segments((3, -1, 0)), out, 1)
    assert_allclose(out.ravel(), [8, 14, 3.5], rtol=1e-6)
    assert_allclose(states.item(), 1.75, rtol=1e-6)


def test_the_scan_clamps_its_steps_and_adds_the_skip(isa):
    keys, values = ones(2, 1, 1), floats([4, 1]).reshape(2, 1, 1)
    halving = math.log(math.log(2))
    rule = floats([-50, 200]), floats([0]), floats([halving]), floats([100]), 1.0, 2.0
    states, out = ones(1, 1, 1, 1) * 8, ones(2, 1, 1)
    _core.selective_scan(keys, keys, values, rule, states, segments((2, 0, 0)), out, 1)
    assert_allclose(out.ravel(), [8 / 2 + 4 + 400, 8 / 4 + 2 + 100], rtol=1e-6)


def test_a_long_decay_ends_in_zeros_and_leaves_the_thread_its_subnormals(isa):
    keys, out, states = ones(100, 1, 4), ones(100, 1, 32), ones(1, 1, 4, 32)
    rule = -ones(100), 0 * ones(100), True  # e^-100 would be subnormal
    _core.delta_rule(keys, keys, out.copy(), rule, states, segments((100, 0, 0)), out, 1)
    assert out[80].all()
    assert not states.view(np.uint32).any()
    assert (floats([1e-30]) * floats([1e-10])).view(np.uint32).all()


def arguments_of(name):
    shared = {"segments": segments((2, -1, 0), (5, 0, 2))}
    if name == "convolve":
        inputs = {"x": ones(5, 6), "weight": ones(6, 4), "bias": ones(6), "applies_silu": True}
        return inputs | {"states": ones(3, 3, 6), **shared, "out": ones(5, 6), "threads": 2}
    inputs = {"queries": ones(5, 2, 3), "keys": ones(5, 2, 3), "values": ones(5, 4, 6)}
    if name == "delta_rule":
        inputs["rule"] = -ones(20), ones(20), True
    else:
        inputs["rule"] = ones(20), ones(4), ones(4), ones(4), 0.0, math.inf
    return inputs | {"states": ones(3, 4, 3, 6), **shared, "out": ones(5, 4, 6), "threads": 2}


def misfits_of(name, array):
    """Yield arrays that the core must refuse in place of this one."""
    for axis in range(array.ndim):
        yield np.delete(array, 0, axis)
        yield array.take([], axis)
    yield array[..., None]
    yield array.flat[0:1].reshape(())
    yield array.astype(np.float64)
    yield array.astype(np.int32)
    yield array.astype(array.dtype.newbyteorder())
    yield array.repeat(2, -1)[..., ::2]
    if name in ("states", "out"):
        yield np.broadcast_to(array, array.shape)  # read-only
    if name in ("states", "out", "weight"):
        yield array.repeat(2, 0)[::2]


FUNCTIONS = ["convolve", "delta_rule", "selective_scan"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arrays_that_do_not_fit_are_refused(name):
    function, good = getattr(_core, name), arguments_of(name)
    function(*good.values())
    for argument, array in good.items():
        if isinstance(array, np.ndarray):
            for misfit in misfits_of(argument, array):
                with pytest.raises((ValueError, TypeError)):
                    function(*(good | {argument: misfit}).values())
    for threads in (0, _core.MAX_THREADS + 1):
        with pytest.raises(ValueError, match="do not fit"):
            function(*(good | {"threads": threads}).values())


@pytest.mark.parametrize("name", FUNCTIONS[1:])
def test_a_rule_needs_a_value_for_each_head_and_whole_groups_of_heads(name):
    function, good = getattr(_core, name), arguments_of(name)
    rule = good["rule"]
    for place, array in enumerate(rule):
        if isinstance(array, np.ndarray):
            short = (*rule[:place], array[1:], *rule[place + 1 :])
            with pytest.raises(ValueError, match="expected"):
                function(*(good | {"rule": short}).values())
    with pytest.raises(ValueError, match="do not fit"):
        function(*(good | {"queries": ones(5, 3, 3), "keys": ones(5, 3, 3)}).values())


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "cuts",
    [
        segments((2, -1, 0), (4, 0, 1)),
        segments((2, -1, 0), (6, 0, 1)),
        segments((5, -1, 0), (5, 0, 1)),
        segments((2, -1, 0), (5, 3, 1)),
        segments((2, -1, 0), (5, -2, 1)),
        segments((2, -1, 0), (5, 0, -1)),
        segments((2, -1, 0), (5, 0, 3)),
        (*segments((5, -1, 0))[:2], np.zeros(2, np.int32)),
        (np.zeros(0, np.int32),) * 3,
    ],
)
def test_bad_segments_are_refused_before_any_state_is_written(name, cuts):
    arguments = arguments_of(name) | {"segments": cuts}
    with pytest.raises(ValueError, match=r"not there|expected 1 values"):
        getattr(_core, name)(*arguments.values())
    assert_array_equal(arguments["states"], 1)
