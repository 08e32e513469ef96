"""The core's products, activations and attention: against float64, and apart from the batch."""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.special import expit, ndtr, softmax

from pydecode import _core

ROUNDING = 2.0**-24
THREADS = (1, 2, 5)
POISONS = (np.nan, np.inf, -np.inf)
NO_WINDOW = 2**31


@pytest.fixture(params=[np.float32, ml_dtypes.bfloat16, np.float16], ids=lambda kind: kind.__name__)
def dtype(request):
    return request.param


def raw(array):
    """Return an array as the core takes it."""
    is_bfloat = array is not None and array.dtype == ml_dtypes.bfloat16
    return array.view(np.uint16) if is_bfloat else array


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def assert_same_bits(got, expected):
    assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def assert_within(got, exact, error):
    """Allow `error` in float32, and then one rounding to the array's dtype."""
    info = ml_dtypes.finfo(got.dtype)
    if got.dtype != np.float32:
        error = error + (abs(exact) + error) * float(info.eps) / 2
    excess = abs(got.astype(float) - exact) - error
    assert got.shape == exact.shape
    assert excess.max() <= float(info.smallest_subnormal) / 2


def write_product(x, weight, bias, transposed, out, threads):
    _core.product(x, _core.Linear(weight, bias, transposed), out, threads)


def product(x, weight, bias, transposed, threads=2):
    out = np.full((*x.shape[:-1], weight.shape[transposed]), np.nan, x.dtype)
    write_product(raw(x), raw(weight), raw(bias), transposed, raw(out), threads)
    return out


def layer(rng, rows, depth, outputs, transposed, dtype):
    shapes = (rows, depth), (depth, outputs) if transposed else (outputs, depth), outputs
    return [normal(rng, shape, dtype) for shape in shapes]


both_layouts = pytest.mark.parametrize("transposed", [False, True], ids=["linear", "transposed"])


@both_layouts
def test_product_is_the_exact_one_within_its_bound(isa, dtype, transposed, rng):
    sizes = [(rows, 48, 80) for rows in range(1, 14)]
    sizes += [(1, 1, 1), (7, 1, 33), (7, 33, 1), (5, 15, 3), (4, 17, 67), (25, 100, 130)]
    sizes += [(3, 1024, 9), (8, 1025, 18), (30, 3000, 7), (2, 20, 4200), (50, 70, 2100)]
    sizes += [(49, 64, 64), (193, 32, 20), (700, 19, 21)]
    for rows, depth, outputs in sizes:
        x, weight, bias = layer(rng, rows, depth, outputs, transposed, dtype)
        left, right = x.astype(float), (weight if transposed else weight.T).astype(float)
        exact, size = left @ right, abs(left) @ abs(right)
        error = (depth + 4) * ROUNDING
        assert_within(product(x, weight, None, transposed), exact, error * size)
        added = bias.astype(float)
        got = product(x, weight, bias, transposed, threads=1)
        assert_within(got, exact + added, error * (size + abs(added)))


@both_layouts
def test_product_of_small_integers_is_exact(isa, dtype, transposed, rng):
    """A long sum's error bound could hide one lost term."""
    for sizes in [(7, 1023, 37), (7, 2049, 37), (55, 4100, 6)]:
        arrays = layer(rng, *sizes, transposed, np.float32)
        x, weight, bias = (np.sign(array) for array in arrays)
        exact = x @ (weight if transposed else weight.T) + bias
        got = product(x.astype(dtype), weight.astype(dtype), bias.astype(dtype), transposed)
        assert_same_bits(got, exact.astype(dtype))


def test_product_takes_any_leading_axes(rng):
    x, weight, bias = layer(rng, 6, 20, 9, False, np.float32)
    flat = product(x, weight, bias, False)
    assert_same_bits(product(x.reshape(2, 3, 20), weight, bias, False), flat.reshape(2, 3, 9))
    assert_same_bits(product(x[0], weight, bias, False), flat[0])


@both_layouts
@pytest.mark.parametrize(("depth", "outputs"), [(96, 320), (1100, 37)])
def test_a_rows_product_does_not_depend_on_the_batch_or_threads(
    isa, dtype, transposed, depth, outputs, rng
):
    x, weight, bias = layer(rng, 200, depth, outputs, transposed, dtype)
    whole = product(x, weight, bias, transposed, threads=1)
    for count in (1, 2, 3, 5, 6, 7, 13, 48, 49, 200):
        rows = rng.permutation(len(x))[:count]
        for threads in THREADS:
            assert_same_bits(product(x[rows], weight, bias, transposed, threads), whole[rows])


@both_layouts
@pytest.mark.parametrize("poison", POISONS)
def test_a_bad_value_in_a_product_stays_in_its_row_or_output(isa, dtype, transposed, poison, rng):
    x, weight, bias = layer(rng, 11, 37, 21, transposed, dtype)
    clean = product(x, weight, bias, transposed)
    x[4, 0] = x[7, -1] = poison
    (weight.T if transposed else weight)[[5, 20], [0, -1]] = poison
    got = product(x, weight, bias, transposed)
    bad = np.zeros(got.shape, bool)
    bad[[4, 7]] = bad[:, [5, 20]] = True
    assert not np.isfinite(got[bad]).any()
    assert_same_bits(got[~bad], clean[~bad])


GATES = {
    "silu": (1.0, 0.0),
    "quick_gelu": (1.702, 0.0),
    "tanh_gelu": (math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715),
}


def activate(x, factors=(0, 0), threads=2, kind=_core.SIGMOID_GATE):
    out = np.full_like(x, np.nan)
    _core.activate(raw(x), (kind, *factors), raw(out), threads)
    return out


@pytest.mark.parametrize("gate", GATES)
def test_activation_is_the_exact_one_within_its_bound(isa, dtype, gate, rng):
    sizes = np.append(10 ** rng.uniform(-6, 4.5, 10_000), rng.uniform(0, 12, 10_000))
    x = np.concatenate([sizes, -sizes, [0]]).astype(dtype)
    wide = x.astype(float)
    linear, cubic = np.float32(GATES[gate]).tolist()
    t = linear * wide + cubic * wide**3
    exact = wide * expit(t)
    relative = np.where(t < -68.999, 1, 6e-7 + 4e-7 * np.minimum(abs(t), 69))
    assert_within(activate(x, GATES[gate]), exact, relative * abs(exact))


def test_the_exact_gelu_and_relu_are_within_their_bounds(isa, dtype, rng):
    x = 3 * normal(rng, 5001, dtype)
    wide = x.astype(float)
    assert_within(activate(x, kind=_core.EXACT_GELU), wide * ndtr(wide), 4e-7 * abs(wide))
    assert np.array_equal(activate(x, kind=_core.RELU), np.maximum(wide, 0))
    for kind in (_core.EXACT_GELU, _core.RELU):
        assert np.isnan(activate(np.full(3, np.nan, dtype), kind=kind)).all()
    with pytest.raises(ValueError, match="no such activation"):
        activate(x, kind=_core.TANH + 1)


CURVES = {
    "sigmoid": (_core.SIGMOID, expit),
    "softplus": (_core.SOFTPLUS, functools.partial(np.logaddexp, 0)),
    "tanh": (_core.TANH, np.tanh),
}


@pytest.mark.parametrize("curve", CURVES)
def test_a_curve_is_the_exact_one_within_its_bound_wherever_a_value_stands(isa, dtype, curve, rng):
    kind, function = CURVES[curve]
    sizes = np.append(10 ** rng.uniform(-6, 4.5, 10_000), rng.uniform(0, 12, 10_000))
    x = np.concatenate([sizes, -sizes, [0]]).astype(dtype)
    wide = x.astype(float)
    relative = np.where(wide < -68.999, 1, 8e-7 + 2e-7 * np.minimum(abs(wide), 69))
    whole = activate(x, kind=kind, threads=1)
    exact = function(wide)
    assert_within(whole, exact, (2e-6 if curve == "tanh" else relative) * abs(exact))
    for count in (1, 15, 17, len(x)):
        places = rng.permutation(len(x))[:count]
        assert_same_bits(activate(x[places], kind=kind, threads=5), whole[places])
    limits = np.array([np.inf, -np.inf])
    got = activate(np.append(limits, np.nan).astype(dtype), kind=kind)
    assert_array_equal(got.astype(float), [*function(limits), np.nan])


def test_a_values_activation_does_not_depend_on_its_place_or_threads(isa, dtype, rng):
    x, factors = normal(rng, 20_001, dtype), GATES["tanh_gelu"]
    whole = activate(x, factors, threads=1)
    for count in (1, 15, 17, 2049, len(x)):
        places = rng.permutation(len(x))[:count]
        for threads in THREADS:
            assert_same_bits(activate(x[places], factors, threads), whole[places])


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("poison", POISONS)
def test_a_bad_value_in_an_activation_stays_in_its_place(isa, dtype, gate, poison, rng):
    x = normal(rng, 37, dtype)
    clean, bad = activate(x, GATES[gate]), np.arange(37) % 9 == 0
    x[bad] = poison
    got = activate(x, GATES[gate])
    assert not np.isfinite(got[bad]).any()
    assert_same_bits(got[~bad], clean[~bad])


SILU = (_core.SIGMOID_GATE, 1, 0)


def normalize(x, weight, threads=2, kind=_core.NORM_ROUNDED, gate=None, groups=1):
    out = np.full_like(x, np.nan)
    _core.normalize(raw(x), raw(gate), (kind, raw(weight), 2**-10, groups, SILU), raw(out), threads)
    return out


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (900, 64), (70, 576), (5, 9001)])
def test_a_norm_is_the_exact_one_whatever_the_other_rows(isa, dtype, rows, width, rng):
    x, weight = normal(rng, (rows, width), dtype), normal(rng, width, dtype)
    wide = x.astype(float)
    quotient = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 2**-10)
    bound = (width / 32 + 12) * ROUNDING * abs(quotient)
    assert_within(unweighted := normalize(x, np.ones_like(weight)), quotient, bound)
    whole = (unweighted.astype(np.float32) * weight.astype(np.float32)).astype(dtype)
    x[1::2] = np.nan
    for threads in THREADS:
        assert_same_bits(normalize(x, weight, threads)[::2], whole[::2])
    with pytest.raises(ValueError, match="do not fit"):
        normalize(x, np.append(weight, weight))


@pytest.mark.parametrize(("rows", "width", "groups"), [(1, 1, 1), (3, 51, 3), (900, 70, 2)])
def test_each_kind_of_norm_rounds_where_it_says(isa, dtype, rows, width, groups, rng):
    x, gate = normal(rng, (2, rows, width), dtype)
    weight = normal(rng, width, dtype)

    def wide(values):
        return values.astype(np.float32)

    def rounded(values):
        return wide(values.astype(dtype))

    def quotient(values):  # the test above holds this to float64
        parts = values.reshape(rows * groups, -1)
        return normalize(parts, np.ones_like(parts[0])).reshape(rows, width)

    plain, opened = quotient(wide(x)), activate(wide(gate), GATES["silu"])
    expected = {
        _core.NORM_PLAIN: wide(weight) * plain,
        _core.NORM_ZERO_CENTRED: (1 + wide(weight)) * plain,
        _core.NORM_THEN_GATE: rounded(wide(weight) * rounded(plain)) * opened,
        _core.GATE_THEN_NORM: wide(weight) * rounded(quotient(wide(x) * opened)),
    }
    for kind, values in expected.items():
        for threads in THREADS:
            assert_same_bits(
                normalize(x, weight, threads, kind, gate, groups), values.astype(dtype)
            )
    assert_same_bits(normalize(x, None, 2, _core.NORM_PLAIN, groups=groups), plain.astype(dtype))
    # As in Mamba 2, whose scan gives float32.
    got = normalize(wide(x), weight, 2, _core.GATE_THEN_NORM, gate, groups)
    assert_same_bits(got, wide(weight) * quotient(wide(x) * opened))


@pytest.mark.parametrize(
    "change",
    [
        *({"kind": kind} for kind in (-1, _core.GATE_THEN_NORM + 1)),
        *({"groups": groups} for groups in (0, -2, 4)),
        {"gate": np.ones((2, 5), np.float32)},
        {"gate": np.ones((2, 6))},
        {"gate": np.ones((2, 12), np.float32)[:, ::2]},
    ],
)
def test_a_norm_refuses_settings_that_do_not_fit(change):
    with pytest.raises(ValueError, match="do not fit"):
        normalize(np.ones((2, 6), np.float32), np.ones(6, np.float32), **change)


@dataclasses.dataclass
class Mixture:
    x: np.ndarray
    choices: np.ndarray
    shares: np.ndarray
    gate_up: np.ndarray
    down: np.ndarray

    @classmethod
    def random(cls, rng, dtype, tokens, top_k, count, width, inner):
        return cls(
            x=normal(rng, (tokens, width), dtype),
            choices=np.argsort(rng.random((tokens, count)))[:, :top_k].copy(),
            shares=normal(rng, (tokens, top_k), dtype),
            gate_up=(normal(rng, (count, 2 * inner, width), np.float32) / width**0.5).astype(dtype),
            down=normal(rng, (count, width, inner), dtype),
        )

    def of(self, rows):
        picked = {name: getattr(self, name)[rows] for name in ("x", "choices", "shares")}
        return dataclasses.replace(self, **picked)

    def mixed(self, threads=2, out=None):
        out = np.full_like(self.x, np.nan) if out is None else out
        experts = raw(self.gate_up), raw(self.down), SILU
        _core.mix_experts(raw(self.x), self.choices, raw(self.shares), experts, raw(out), threads)
        return out


# Tokens, the experts that each visits, all experts, and their outer and inner widths.
MIXTURES = [(1, 1, 1, 1, 1), (1, 4, 9, 64, 96), (23, 2, 30, 45, 131), (420, 2, 3, 290, 19)]


@pytest.mark.parametrize("sizes", MIXTURES)
def test_experts_have_the_bits_of_their_steps_whatever_the_other_tokens(isa, dtype, sizes, rng):
    """The tests above hold the product and the activation to float64."""
    mixture = Mixture.random(rng, dtype, *sizes)
    total = np.zeros(mixture.x.shape, np.float32)
    for expert, (gate_up, down) in enumerate(zip(mixture.gate_up, mixture.down, strict=True)):
        tokens, places = np.nonzero(mixture.choices == expert)
        gate, up = np.split(product(mixture.x, gate_up, None, False), 2, axis=1)
        outputs = product(activate(gate.copy(), GATES["silu"]) * up, down, None, False)
        total[tokens] += mixture.shares[tokens, places, None] * outputs[tokens]
    whole = mixture.mixed(threads=1)
    assert_same_bits(whole, total.astype(dtype))

    mixture.x[1::7] = whole[1::7] = np.nan
    for count in (1, 5, len(whole)):
        rows = rng.permutation(len(whole))[:count]
        for threads in THREADS:
            assert_array_equal(
                mixture.of(rows).mixed(threads).astype(float), whole[rows].astype(float)
            )


def test_experts_take_float32_shares_and_the_same_expert_twice(dtype, rng):
    once = Mixture.random(rng, dtype, 9, 1, 4, 33, 20)
    halves = np.repeat(once.shares.astype(np.float32) / 2, 2, axis=1)
    twice = dataclasses.replace(once, choices=np.repeat(once.choices, 2, axis=1), shares=halves)
    assert_same_bits(twice.mixed(), once.mixed())


def test_experts_refuse_arrays_that_do_not_fit(rng):
    mixture = Mixture.random(rng, np.float32, 3, 2, 4, 8, 6)
    out = mixture.mixed()
    for name, array in vars(mixture).items():
        shorter = [np.delete(array, 0, axis) for axis in range(array.ndim)]
        strided = np.repeat(array, 2, axis=-1)[..., ::2]
        for wrong in (*shorter, strided, array[None], array.astype(np.float64)):
            with pytest.raises(ValueError, match="do not fit"):
                dataclasses.replace(mixture, **{name: wrong}).mixed(out=out)
    for wrong in (out[1:], np.broadcast_to(out, out.shape)):
        with pytest.raises(ValueError, match="do not fit"):
            mixture.mixed(out=wrong)
    for missing in (-1, 4):
        mixture.choices[2, 1] = missing
        with pytest.raises(ValueError, match="an expert that is not there"):
            mixture.mixed()


@dataclasses.dataclass
class Form:
    heads: int = 4
    pool_heads: int = 2
    key_size: int = 16
    value_size: int = 16
    window: int = NO_WINDOW
    scale: float = 0.25
    cap: float = 0
    sinks: tuple[float, ...] | None = None


FORMS = {
    "grouped": Form(),
    "ungrouped": Form(heads=2, key_size=64, value_size=80, scale=0.125),
    "sizes of 1": Form(1, 1, 1, 1),
    "odd sizes": Form(heads=7, pool_heads=1, key_size=40, value_size=7),
    "wide values": Form(key_size=5, value_size=33),
    "a group beyond a tile": Form(heads=50, pool_heads=1, key_size=3, value_size=3),
    "window of 1": Form(window=1),
    "short window": Form(window=9),
    "long window": Form(heads=2, window=70),
    "sharp": Form(scale=16),
    "cap": Form(scale=1, cap=3),
    "sinks": Form(sinks=(0.5, -np.inf, 6, -100)),
    "all": Form(6, 2, 24, 20, window=65, cap=2, sinks=(1, 2, 3, -1, 0, 200)),
}


class Forest:
    """Sequences that branch from each other. A token is a sequence's number and a position."""

    # The sequence that each branches from, how much they share, its length, and its new tokens.
    BRANCHES = (
        (0, 0, 140, 70),
        (0, 130, 135, 5),
        (1, 133, 134, 1),
        (0, 128, 129, 1),
        (0, 64, 131, 1),
        (4, 100, 131, 1),
        (4, 130, 131, 1),
        (0, 0, 1, 1),
        (0, 0, 64, 1),
        (8, 63, 66, 3),
        (0, 0, 20, 20),
    )

    def __init__(self, form, dtype, rng):
        self.form, self.paths, tokens, nodes = form, [], [], 0
        for number, (parent, shared, length, new) in enumerate(self.BRANCHES):
            own = nodes + np.arange(length - shared)
            self.paths.append(np.append(self.paths[parent][:shared], own) if shared else own)
            tokens += [(number, position) for position in range(length - new, length)]
            nodes += len(own)
        self.tokens = np.array(tokens)
        self.queries = normal(rng, (form.heads, nodes, form.key_size), dtype)
        self.keys = normal(rng, (form.pool_heads, nodes, form.key_size), dtype)
        self.values = normal(rng, (form.pool_heads, nodes, form.value_size), dtype)

    def seen_by(self, token):
        sequence, position = token
        return self.paths[sequence][: position + 1][-self.form.window :]

    def arguments(self, tokens, *, share=True, threads=2):
        """Every slot holds NaN, unless a token sees it and none writes it."""
        form, nodes = self.form, np.concatenate(self.paths)
        scattered = np.random.default_rng(1).permutation(len(nodes) + 9).astype(np.int32)
        slots = scattered[nodes] if share else scattered[: len(nodes)]
        starts = np.cumsum([0, *map(len, self.paths)])[tokens[:, 0]]
        places = starts + tokens[:, 1]
        seen = np.zeros(len(nodes), bool)
        for start, place in zip(starts, places, strict=True):
            seen[max(start, place + 1 - form.window) : place] = True
        arguments = {
            name: getattr(self, name).take(nodes[places], axis=1)
            for name in ("queries", "keys", "values")
        }
        for name, vectors in (("key_pool", self.keys), ("value_pool", self.values)):
            shape = form.pool_heads, len(scattered), vectors.shape[2]
            pool = arguments[name] = np.full(shape, np.nan, vectors.dtype)
            pool[:, slots[seen]] = vectors[:, nodes[seen]]
            pool[:, slots[places]] = np.nan
        out = np.full((len(tokens), form.heads, form.value_size), np.nan, self.keys.dtype)
        return arguments | {
            "slots": slots,
            "starts": starts.astype(np.int32),
            "positions": tokens[:, 1].astype(np.int32),
            "window": form.window,
            "scale": form.scale,
            "cap": form.cap,
            "sinks": None if form.sinks is None else np.float32(form.sinks),
            "out": out.swapaxes(0, 1),
            "threads": threads,
        }

    def attend(self, tokens, **options):
        return attend(self.arguments(tokens, **options))

    def exact(self, token):
        """Return a token's result, and the error that the bounds in kernels.h allow it."""
        form, seen = self.form, self.seen_by(token)
        queries = self.queries[:, seen[-1]].astype(float) * form.scale
        queries = queries.reshape(form.pool_heads, -1, form.key_size)
        keys = self.keys[:, seen].astype(float).swapaxes(1, 2)
        values = self.values[:, seen].astype(float)
        scores = queries @ keys
        slip = (form.key_size + 5) * ROUNDING * (abs(queries) @ abs(keys))
        if form.cap:
            scores = form.cap * np.tanh(scores / form.cap)
            slip += 2e-6 * abs(scores)
        sinks = np.reshape(form.sinks or [-np.inf] * form.heads, (form.pool_heads, -1, 1))
        scores = np.concatenate([scores, sinks], axis=2)
        weights = softmax(scores, axis=2)[..., :-1]
        chunks = len(seen) // 64 + 2
        drop = np.minimum(np.ptp(np.maximum(scores, -1e9), axis=2, keepdims=True), 69)
        of_weight = slip.max(axis=2, keepdims=True) + 3e-7 * (chunks + 1) + 2.6e-7 * drop
        relative = 2 * of_weight + 2 * (len(seen) + 2 * chunks + 4) * ROUNDING
        error = (relative * weights + math.exp(-68)) @ abs(values)
        return (weights @ values).reshape(form.heads, -1), error.reshape(form.heads, -1)


def call(function, arguments):
    function(*(raw(one) if isinstance(one, np.ndarray) else one for one in arguments.values()))


def write_attention(queries, keys, values, *rest):
    _core.attend(queries, None if keys is None else (keys, values), *rest)


def attend(arguments):
    """Return [tokens, heads, size]."""
    call(write_attention, arguments)
    return arguments["out"].swapaxes(0, 1)


@functools.cache
def solved(form, dtype):
    forest = Forest(FORMS[form], dtype, np.random.default_rng(0))
    return forest, *np.stack([forest.exact(token) for token in forest.tokens], axis=1)


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_the_exact_one_within_its_bound(isa, dtype, form):
    forest, exact, error = solved(form, dtype)
    assert_within(forest.attend(forest.tokens), exact, error)


@pytest.mark.parametrize("form", FORMS)
def test_a_tokens_attention_does_not_depend_on_the_batch_slots_or_threads(isa, dtype, form, rng):
    forest, *_ = solved(form, dtype)
    tokens = forest.tokens
    whole = forest.attend(tokens, threads=1)
    assert_same_bits(forest.attend(tokens, share=False), whole)
    assert_same_bits(forest.attend(tokens[::-1], threads=5), whole[::-1])
    for turn, count in enumerate((1, 1, 3, 9, 30, len(tokens))):
        some = rng.permutation(len(tokens))[:count]
        some = np.sort(some) if turn % 2 == 0 else some
        assert_same_bits(forest.attend(tokens[some], threads=THREADS[turn % 3]), whole[some])


def test_attention_stores_the_new_keys_and_values_and_no_others(dtype, rng):
    forest = Forest(FORMS["odd sizes"], dtype, rng)
    given = forest.arguments(forest.tokens)
    written = given["slots"][given["starts"] + given["positions"]]
    keys, values = given["key_pool"].copy(), given["value_pool"].copy()
    keys[:, written], values[:, written] = given["keys"], given["values"]
    attend(given)
    assert_same_bits(given["key_pool"], keys)
    assert_same_bits(given["value_pool"], values)


def test_attention_without_new_keys_reads_those_of_the_pools(dtype, rng):
    forest = Forest(FORMS["odd sizes"], dtype, rng)
    given = forest.arguments(forest.tokens)
    expected = attend(given).copy()
    given["out"][:] = 0
    assert_same_bits(attend(given | {"keys": None, "values": None}), expected)


def test_attention_follows_the_strides_of_heads_and_tokens(isa, dtype):
    forest, *_ = solved("grouped", dtype)
    given = forest.arguments(forest.tokens)
    for name in ("queries", "keys", "values", "key_pool", "value_pool", "out"):
        heads, count, size = given[name].shape
        view = np.full((count, heads, size + 3), np.nan, dtype)[::-1, ::-1, 1:-2].swapaxes(0, 1)
        view[:] = given[name]
        given[name] = view
    assert_same_bits(attend(given), forest.attend(forest.tokens))


@pytest.mark.parametrize("form", ["grouped", "all"])
@pytest.mark.parametrize("where", ["queries", "keys", "values"])
def test_a_bad_value_in_attention_reaches_only_tokens_that_see_it(isa, dtype, form, where, rng):
    forest = Forest(FORMS[form], dtype, rng)
    clean = forest.attend(forest.tokens)
    nodes = [forest.paths[0][5], forest.paths[0][132], forest.paths[5][130], forest.paths[10][7]]
    reach = slice(-1, None) if where == "queries" else slice(None)
    bad = np.array([np.isin(forest.seen_by(one)[reach], nodes).any() for one in forest.tokens])
    assert 0 < bad.sum() < len(bad)
    for poison in POISONS:
        getattr(forest, where)[:, nodes] = poison
        got = forest.attend(forest.tokens)
        assert not np.isfinite(got[bad]).any()
        assert_same_bits(got[~bad], clean[~bad])


def read_only(array):
    array.flags.writeable = False
    return array


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2]


def set_last(value):
    return lambda array: np.append(array[:-1], np.int32(value))


SPOILERS = {
    "shorter": lambda array: array[..., 1:].copy(),
    "fewer": lambda array: array[1:],
    "fewer tokens": lambda array: array[:, 1:],
    "empty": lambda array: array[:0],
    "no axes": lambda array: np.zeros((), array.dtype),
    "another axis": lambda array: array[None],
    "float16": lambda array: array.astype(np.float16),
    "int64": lambda array: array.astype(np.int64),
    "swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "strided": strided,
    "read-only": read_only,
    "list": lambda array: array.tolist(),
    "-1": set_last(-1),
    "huge": set_last(2**31 - 1),
    "0": lambda _: 0,
    "a million": lambda _: 10**6,
}
ANY_ARRAY = ("shorter", "empty", "no axes", "float16", "swapped", "strided", "list")
ANY_HEADS = (*ANY_ARRAY, "fewer", "fewer tokens", "another axis")
FUNCTIONS = {"product": write_product, "activate": _core.activate, "attend": write_attention}
MISFITS = {
    "product": {
        "x": (*ANY_ARRAY, "fewer"),
        "weight": (*ANY_ARRAY, "fewer", "another axis"),
        "bias": ANY_ARRAY,
        "out": (*ANY_ARRAY, "fewer", "read-only"),
        "threads": ("0", "a million"),
    },
    "activate": {"x": ANY_ARRAY, "out": (*ANY_ARRAY, "read-only"), "threads": ("0", "a million")},
    "attend": {
        **dict.fromkeys(["queries", "keys", "values"], ANY_HEADS),
        **dict.fromkeys(["key_pool", "value_pool", "out"], (*ANY_HEADS, "read-only")),
        **dict.fromkeys(
            ["slots", "starts", "positions"], ("fewer", "empty", "int64", "-1", "huge")
        ),
        "window": ("0",),
        "sinks": ("fewer", "another axis"),
        "threads": ("0", "a million"),
    },
}


def fitting(function, rng, dtype=np.float32):
    x, weight, bias = layer(rng, 3, 8, 5, False, dtype)
    if function == "product":
        out = np.empty((3, 5), dtype)
        return {"x": x, "weight": weight, "bias": bias, "flag": False, "out": out, "threads": 1}
    if function == "activate":
        return {
            "x": x,
            "function": (_core.SIGMOID_GATE, 1, 0),
            "out": np.empty_like(x),
            "threads": 1,
        }
    forest = Forest(Form(key_size=2, value_size=3, sinks=(0, 1, 2, 3)), dtype, rng)
    return forest.arguments(forest.tokens[-3:])


@pytest.mark.parametrize(
    ("function", "name"), [(function, name) for function in MISFITS for name in MISFITS[function]]
)
def test_an_argument_that_does_not_fit_raises(function, name, rng):
    call(FUNCTIONS[function], fitting(function, rng))
    for how in MISFITS[function][name]:
        given = fitting(function, rng)
        with np.errstate(invalid="ignore"):
            given[name] = SPOILERS[how](given[name])
        with pytest.raises((TypeError, ValueError)):
            call(FUNCTIONS[function], given)


@pytest.mark.parametrize("function", MISFITS)
def test_float64_raises(function, rng):
    with pytest.raises(ValueError, match="do not fit"):
        call(FUNCTIONS[function], fitting(function, rng, np.float64))


def test_heads_that_make_no_equal_groups_raise(rng):
    forest = Forest(Form(heads=3), np.float32, rng)
    with pytest.raises(ValueError, match="not there"):
        forest.attend(forest.tokens)


@pytest.mark.parametrize("name", ["slots", "starts", "positions"])
def test_one_past_the_last_slot_raises_before_the_pool_changes(name, rng):
    given = fitting("attend", rng)
    given["slots"][-1] = given["key_pool"].shape[1] - 1
    given[name][-1] += 1
    before = given["key_pool"].copy()
    with pytest.raises(ValueError, match="not there"):
        attend(given)
    assert_same_bits(given["key_pool"], before)
    given[name][-1] -= 1
    attend(given)
    assert_same_bits(given["key_pool"][:, -1], given["keys"][:, -1])
