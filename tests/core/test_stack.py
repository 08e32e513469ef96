"""The binding of a stack of layers refuses what does not fit. tests/c checks its arithmetic."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pydecode import _core
from tests.core.test_model_kernels import SPOILERS

WIDTH, HEADS, HEAD_DIM, TOKENS = 12, 2, 4, 5
NO_WINDOW = 2**31
RELU = (_core.RELU, 0, 0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def linear(inputs, outputs, dtype=np.float32):
    return _core.Linear((normal(outputs, inputs) / inputs**0.5).astype(dtype), None, False)


def norm(width=WIDTH):
    return normal(width), normal(width), 1e-5, True


def parts():
    """Return the fields of a layer that has each kind of sublayer, by name."""
    queries = HEADS * HEAD_DIM
    return {
        "norm": norm(),
        "qkv": (linear(WIDTH, queries), linear(WIDTH, HEAD_DIM), linear(WIDTH, HEAD_DIM)),
        "o": linear(queries, WIDTH),
        "attention": (HEAD_DIM, 1, 0.5, NO_WINDOW, False, norm(HEAD_DIM), norm(HEAD_DIM)),
        "cross q": (linear(WIDTH, queries),),
        "cross attention": (HEAD_DIM, 1, 0.5, NO_WINDOW, True, None, None),
        "up": (linear(WIDTH, 7), linear(WIDTH, 7)),
        "down": linear(7, WIDTH),
        "activation": RELU,
        "final norm": norm(),
    }


def sublayers_of(part):
    return (
        (part["norm"], part["qkv"], part["o"], part["attention"], None),
        (norm(), part["cross q"], part["o"], part["cross attention"], None),
        (norm(), part["up"], part["down"], None, part["activation"]),
    )


def stack_of(part):
    return _core.Stack(sublayers_of(part), part["final norm"], False)


def arrays():
    """Return the arrays of a pass by name. Every slot and every pool is used to its end."""
    places = np.arange(TOKENS, dtype=np.int32)
    return {
        "x": normal(TOKENS, WIDTH),
        **{name: places.copy() for name in ("positions", "slots", "last_seen", "wanted")},
        **{name: np.zeros_like(places) for name in ("starts", "cross_starts")},
        "cross_slots": np.arange(3, dtype=np.int32),
        "cross_last_seen": np.full_like(places, 2),
        **{name: np.zeros((1, TOKENS, HEAD_DIM), np.float32) for name in ("keys", "values")},
        **{name: normal(1, 3, HEAD_DIM) for name in ("cross_keys", "cross_values")},
        **{name: normal(TOKENS, HEAD_DIM) for name in ("cos", "sin")},
        "bias": normal(HEADS, 7),
        "threads": 2,
    }


def run(stack, given, **changes):
    arguments = {
        **{name: given[name] for name in ("x", "positions", "wanted", "threads")},
        "context": (given["slots"], given["starts"], given["last_seen"]),
        "cross_context": (given["cross_slots"], given["cross_starts"], given["cross_last_seen"]),
        "pools": ((given["keys"], given["values"]), (given["cross_keys"], given["cross_values"])),
        "rope": (given["cos"], given["sin"]),
        "position_bias": given["bias"],
    }
    return stack.run(**arguments | changes)


def test_a_pass_gives_the_wanted_rows_and_writes_every_slot():
    stack = stack_of(parts())
    whole = run(stack, first := arrays())
    assert whole.shape == (TOKENS, WIDTH)
    assert np.isfinite(whole).all()
    assert first["keys"].all()
    for wanted in ([1, 4], []):
        rows = run(stack, second := arrays(), wanted=np.array(wanted, np.int32))
        assert np.array_equal(rows, whole[wanted])
        assert np.array_equal(second["keys"], first["keys"])


def test_coarse_products_may_stand_among_exact_ones():
    part = parts()
    exact = run(stack_of(part), arrays())
    part["qkv"] = (part["qkv"][0].coarse(1), *part["qkv"][1:])
    part["down"] = part["down"].coarse(1)
    error = np.linalg.norm(run(stack_of(part), arrays()) - exact)
    assert 0 < error < np.linalg.norm(exact) / 10


VALUES = ("shorter", "fewer", "empty", "no axes", "another axis", "float16", "swapped", "strided")
INDICES = ("fewer", "empty", "another axis", "int64", "swapped", "strided", "list", "-1", "huge")
MISFITS = {
    **dict.fromkeys(["x", "cos", "sin", "bias"], (*VALUES, "list")),
    **dict.fromkeys(
        ["keys", "values", "cross_keys", "cross_values"], (*VALUES, "fewer tokens", "read-only")
    ),
    **dict.fromkeys(["positions", "slots", "starts", "last_seen"], INDICES),
    **dict.fromkeys(["cross_slots", "cross_starts", "cross_last_seen"], INDICES),
    "wanted": INDICES[2:],
    "threads": ("0", "a million"),
}


@pytest.mark.parametrize("name", MISFITS)
def test_an_array_that_does_not_fit_raises_before_a_pool_changes(name):
    stack = stack_of(parts())
    for how in MISFITS[name]:
        given = arrays()
        given[name] = SPOILERS[how](given[name])
        with pytest.raises((TypeError, ValueError)):
            run(stack, given)
        assert not given["keys"].any()


@pytest.mark.parametrize("name", [name for name in MISFITS if "-1" in MISFITS[name]])
def test_one_past_the_last_index_raises(name):
    given = arrays()
    given[name][-1] += 1
    with pytest.raises(ValueError, match="not there"):
        run(stack_of(parts()), given)


@pytest.mark.parametrize(
    "changes",
    [
        {"cross_context": None},
        {"pools": ()},
        {"pools": ((normal(1, TOKENS, HEAD_DIM),) * 2,) * 3},
        {"pools": (None, None)},
        {"context": None},
        {"rope": (normal(TOKENS, 2), normal(TOKENS, 2))},
        {"wanted": np.array([2, 2], np.int32)},
    ],
)
def test_a_pass_with_a_part_missing_or_too_many_raises(changes):
    with pytest.raises((TypeError, ValueError)):
        run(stack_of(parts()), arrays(), **changes)


def with_field(name, place, value):
    fields = list(parts()[name])
    fields[place] = value
    return name, tuple(fields)


WRONG_PARTS = [
    ("norm", norm(WIDTH - 1)),
    ("norm", list(norm())),
    ("final norm", norm(WIDTH + 1)),
    with_field("norm", 0, normal(WIDTH).astype(np.float16)),
    with_field("norm", 1, normal(WIDTH - 1)),
    ("qkv", ()),
    ("qkv", parts()["qkv"][:1]),
    ("qkv", parts()["qkv"][:2]),
    ("qkv", parts()["qkv"] * 2),
    *(with_field("qkv", place, linear(WIDTH, 3)) for place in range(3)),
    with_field("qkv", 1, linear(WIDTH + 1, HEAD_DIM)),
    with_field("qkv", 1, linear(WIDTH, HEAD_DIM, np.float16)),
    with_field("qkv", 1, None),
    ("o", None),
    ("o", linear(HEADS * HEAD_DIM + 1, WIDTH)),
    ("attention", None),
    *(with_field("attention", 0, size) for size in (0, -4, 2**62)),
    *(with_field("attention", 1, heads) for heads in (0, 2, 3, 2**62 + 1)),
    with_field("attention", 3, 0),
    with_field("attention", 5, norm(HEAD_DIM + 1)),
    with_field("cross attention", 5, norm(HEAD_DIM)),
    ("cross q", parts()["qkv"]),
    with_field("up", 0, linear(WIDTH, 8)),
    with_field("up", 1, linear(WIDTH, 6)),
    ("up", (linear(WIDTH, 7),) * 3),
    ("down", linear(7, WIDTH - 1)),
    ("activation", (_core.TANH + 1, 0, 0)),
    ("activation", None),
]


@pytest.mark.parametrize(("name", "value"), WRONG_PARTS)
def test_a_part_that_does_not_fit_raises(name, value):
    with pytest.raises((TypeError, ValueError)):
        stack_of(parts() | {name: value})


@pytest.mark.parametrize("count", [0, 1, 2])
def test_a_stack_ends_with_a_feed_forward_sublayer(count):
    with pytest.raises(ValueError, match="do not fit"):
        _core.Stack(sublayers_of(parts())[:count], None, False)


def test_passes_on_several_threads_do_not_share_a_workspace():
    stack = stack_of(parts())
    inputs = [arrays() | {"x": normal(TOKENS, WIDTH) * scale} for scale in range(1, 200)]
    expected = [run(stack, given) for given in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(lambda given: run(stack, given), inputs)), expected)


def test_a_signal_ends_a_long_pass_before_its_last_layer():
    width, tokens = 512, 512
    square, places = linear(width, width), np.arange(tokens, dtype=np.int32)
    feed_forward = (norm(width), (square,), square, None, RELU)
    attention = (norm(width), (square,) * 3, square, (width, 1, 1.0, 1, False, None, None), None)
    stack = _core.Stack((*[feed_forward] * 2000, attention, feed_forward), None, False)
    pools = tuple(np.zeros((2, 1, tokens, width), np.float32))
    arguments = normal(tokens, width), places, (places, 0 * places, places), (pools,), places, 1

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            stack.run(*arguments)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert not pools[0].any()
