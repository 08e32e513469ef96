"""log_softmax and its relatives, against float64."""

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from tests import backends, oracle, workloads

LOGITS = np.random.default_rng(0).normal(size=(2, 3, 70)).astype(np.float32)

each_function = pytest.mark.parametrize(
    "function",
    [
        pydecode.log_softmax,
        pydecode.logsumexp,
        pydecode.entropy,
        lambda x, **options: pydecode.token_logprobs(x, np.zeros(x.shape[:-1], int), **options),
        lambda x, **options: pydecode.top_logprobs(x, 2, **options)[1],
    ],
)


def assert_close(actual, wanted, atol=3e-6):
    assert actual.dtype == np.float32
    with np.errstate(over="ignore"):
        assert_allclose(actual, wanted.astype(np.float32), rtol=1e-6, atol=atol)


def check_all(rng, logits, temperature):
    values = logits.astype(np.float32).astype(np.float64)
    wanted = oracle.log_softmax(logits, temperature)
    tokens = rng.integers(logits.shape[-1], size=len(logits))
    k = min(workloads.pick(rng, 1, 5, 100), np.isfinite(values).sum(-1).min())
    best = np.argsort(-values, kind="stable")[:, :k]
    total = scipy.special.logsumexp(values / temperature, axis=-1)
    entropy = scipy.special.entr(np.exp(wanted)).sum(-1)
    for isa in backends.ISAS:
        with backends.use(isa):
            assert_close(pydecode.log_softmax(logits, temperature=temperature), wanted)
            assert_close(pydecode.logsumexp(logits, temperature=temperature), total)
            assert_close(pydecode.entropy(logits, temperature=temperature), entropy, atol=1e-5)
            chosen = pydecode.token_logprobs(logits, tokens, temperature=temperature)
            top_tokens, top = pydecode.top_logprobs(logits, k, temperature=temperature)
        assert_close(chosen, wanted[np.arange(len(logits)), tokens])
        assert_array_equal(top_tokens, best, strict=True)
        assert_close(top, np.take_along_axis(wanted, best, -1))


@pytest.mark.parametrize("vocab", [1, 5, 64, 257, 2047, 2049, 50_257])
@pytest.mark.parametrize("shape", sorted(workloads.SHAPES.keys() - {"infinite", "huge"}))
def test_results_equal_float64(shape, vocab):
    rng = np.random.default_rng(list(f"{shape} {vocab}".encode()))
    for dtype in workloads.DTYPES[: 1 if vocab > 10_000 else None]:
        logits = workloads.logits(rng, shape, 2, vocab, dtype)
        check_all(rng, logits, workloads.pick(rng, 1, 1, 0.7, 0.01, 30))


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-30, 1, 1e38, 1e300])
@pytest.mark.parametrize("shape", ["huge", "tiny", "flat", "mostly_banned"])
def test_extreme_values_and_temperatures_do_not_overflow(isa, rng, shape, temperature):
    logits = workloads.logits(rng, shape, 12, 300)
    wanted = oracle.log_softmax(logits, temperature)
    assert_close(pydecode.log_softmax(logits, temperature=temperature), wanted)
    entropy = scipy.special.entr(np.exp(wanted)).sum(-1)
    assert_close(pydecode.entropy(logits, temperature=temperature), entropy, atol=1e-5)


@pytest.mark.models
def test_results_on_real_logits_equal_float64(rng, real_logits):
    check_all(rng, real_logits[0][::6], 1)


def test_a_long_flat_row_does_not_lose_its_sum(isa):
    assert_close(pydecode.logsumexp(np.zeros((1, 2**22), np.float16)), np.log([2.0**22]))


def test_infinite_logits_share_all_the_mass(isa):
    logits = np.array([[np.inf, 0, np.inf, -np.inf]])
    assert_close(pydecode.log_softmax(logits), np.array([[-np.log(2), -np.inf] * 2]))
    assert_close(pydecode.entropy(logits), np.log([2]))
    assert_array_equal(pydecode.logsumexp(logits), [np.inf])


@each_function
def test_batch_size_and_thread_count_change_no_bit(isa, rng, function):
    logits = rng.normal(size=(16, 20_001)).astype(np.float32)
    with backends.use(threads=2):
        together = function(logits)
    with backends.use(threads=1):
        assert_array_equal(together, [function(row) for row in logits])


@each_function
def test_batch_axes_are_kept_even_when_empty(function):
    flat = function(LOGITS.reshape(6, 70))
    assert_array_equal(function(LOGITS), flat.reshape(2, 3, *flat.shape[1:]))
    assert function(LOGITS[:0]).shape == (0, 3, *flat.shape[1:])


def test_negative_ids_give_zero():
    tokens = np.array([[3, -1, 69], [-100, 0, -1]])
    wanted = np.take_along_axis(oracle.log_softmax(LOGITS), tokens.clip(0)[..., None], -1)[..., 0]
    result = pydecode.token_logprobs(LOGITS, tokens)
    assert_close(result, np.where(tokens < 0, 0, wanted))
    assert_array_equal(result[tokens < 0], 0)


def test_out_receives_the_result_and_may_be_the_input(isa):
    out, in_place = np.empty_like(LOGITS), LOGITS.copy()
    assert pydecode.log_softmax(LOGITS, out=out) is out
    assert pydecode.log_softmax(in_place, out=in_place) is in_place
    assert_close(out, oracle.log_softmax(LOGITS))
    assert_array_equal(in_place, out)


def test_out_may_be_a_tensor():
    torch = pytest.importorskip("torch")
    out = torch.empty(LOGITS.shape)
    assert pydecode.log_softmax(torch.tensor(LOGITS), out=out) is out
    assert_close(out.numpy(), oracle.log_softmax(LOGITS))


@pytest.mark.parametrize(
    "out",
    [
        np.zeros((2, 3, 69), np.float32),
        np.zeros((2, 3, 70), np.int32),
        np.frombuffer(bytes(LOGITS.nbytes), np.float32).reshape(LOGITS.shape),
        [],
    ],
)
def test_an_out_that_cannot_hold_the_result_is_refused(out):
    with pytest.raises((TypeError, ValueError), match="out"):
        pydecode.log_softmax(LOGITS, out=out)


@each_function
@pytest.mark.parametrize("place", [0, 69])
def test_a_row_with_nan_is_reported(isa, function, place):
    logits = LOGITS[0].copy()
    logits[1, place] = np.nan
    with pytest.raises(pydecode.LogitsError, match="row 1") as error:
        function(logits)
    assert list(error.value.rows) == [1]


def test_a_row_with_no_token_has_a_sum_of_zero_but_no_distribution(isa):
    logits = [[0, 0], [-np.inf, -np.inf]]
    assert pydecode.logsumexp(logits)[1] == -np.inf
    for function in pydecode.log_softmax, pydecode.entropy, lambda x: pydecode.top_logprobs(x, 1):
        with pytest.raises(pydecode.LogitsError, match="row 1"):
            function(logits)


@each_function
@pytest.mark.parametrize("temperature", [-1, np.nan])
def test_a_temperature_out_of_range_is_refused(function, temperature):
    with pytest.raises(ValueError, match="temperature"):
        function(LOGITS, temperature=temperature)


@pytest.mark.parametrize("tokens", [np.full((2, 3), 70), np.full((2, 3), 2**32), np.zeros(5, int)])
def test_tokens_outside_the_vocabulary_or_of_another_shape_are_refused(tokens):
    with pytest.raises(ValueError, match="token"):
        pydecode.token_logprobs(LOGITS, tokens)


def test_tokens_that_are_not_integers_are_refused():
    with pytest.raises(TypeError, match="tokens"):
        pydecode.token_logprobs(LOGITS, np.full((2, 3), 0.5))


def test_a_negative_k_is_refused():
    with pytest.raises(ValueError, match=r"\bk\b"):
        pydecode.top_logprobs(LOGITS, -1)
