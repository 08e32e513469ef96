"""sample, probs and process: their arguments, seeds and errors."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import LogitsError, SamplingConfig
from tests import oracle, workloads

LOGITS = np.random.default_rng(0).normal(size=(6, 200)).astype(np.float32)
LOGITS.flags.writeable = False
PROMPTS = [[1, 2], [3], [1, 2], [], [-1, 1, 2], []]

each_function = pytest.mark.parametrize(
    "function", [pydecode.sample, pydecode.probs, pydecode.process]
)


def expected(per_row, **shared):
    """Give the oracle's tokens for LOGITS, from lists that hold one value per row."""
    per_row = {"stream": range(6)} | per_row
    return [
        oracle.Row(row, **{name: values[r] for name, values in per_row.items()}, **shared).token
        for r, row in enumerate(LOGITS)
    ]


@pytest.mark.parametrize("batch", [(), (1,), (6,), (2, 3), (1, 2, 3), (0,), (2, 0)])
def test_results_have_the_batchs_shape(batch):
    logits = LOGITS[: int(np.prod(batch))].reshape(*batch, 200)
    tokens = pydecode.sample(logits, seed=1, top_p=0.9)
    assert (tokens.shape, tokens.dtype) == (batch, np.int64)
    assert tokens.ravel().tolist() == expected({}, seed=1, top_p=0.9)[: tokens.size]
    for result in pydecode.probs(logits), pydecode.process(logits):
        assert (result.shape, result.dtype) == (logits.shape, np.float32)


def test_one_row_gives_a_numpy_scalar():
    assert type(pydecode.sample([0.0, 1.0])) is np.int64


def test_keywords_override_the_config():
    config = SamplingConfig(temperature=3, top_k=2, top_p=0.5)
    tokens = pydecode.sample(LOGITS, config, seed=1, top_k=30, top_p=None)
    assert tokens.tolist() == expected({}, seed=1, temperature=3, top_k=30)


def test_keywords_override_each_rows_config():
    top_k = [1, 2, 3, 50, 0, 9]
    configs = [SamplingConfig(top_k=k, temperature=0.1) for k in top_k]
    tokens = pydecode.sample(LOGITS, configs, seed=1, temperature=2)
    assert tokens.tolist() == expected({"top_k": top_k}, seed=1, temperature=2)


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [0, 0.1, 1, 2, 0.5, 9]),
        ("top_k", [1, 0, 2, -1, 3, 500]),
        ("top_p", [0, 0.1, 1, 0.3, 0.05, 0.9]),
        ("min_p", [1, 0.5, 0, 0.3, 0.9, 0.7]),
        ("repetition_penalty", [1, 9, 0.1, 2, 0.2, 5]),
        ("presence_penalty", [0, 9, -9, 2, -2, 5]),
        ("no_repeat_ngram_size", [1, 0, 1, 2, 1, 0]),
    ],
)
def test_a_numeric_setting_may_hold_one_value_per_row(container, name, values):
    history = [list(range(0, 200, 2))] * 6
    tokens = pydecode.sample(LOGITS, seed=1, generated=history, **{name: container(values)})
    assert tokens.tolist() == expected({name: values, "generated": history}, seed=1)


def test_per_row_values_and_masks_may_have_the_batchs_shape(rng):
    temperature, mask = rng.uniform(0.1, 2, size=6), rng.random((6, 200)) < 0.5
    tokens = pydecode.sample(
        LOGITS.reshape(2, 3, 200),
        seed=1,
        temperature=temperature.reshape(2, 3),
        mask=mask.reshape(2, 3, 200),
    )
    assert tokens.ravel().tolist() == expected({"temperature": temperature, "mask": mask}, seed=1)


def test_a_list_of_eos_ids_as_long_as_the_batch_is_still_shared():
    probs = pydecode.probs(np.zeros((2, 4)), eos_token_id=[0, 1], min_new_tokens=1)
    assert_array_equal(probs, [[0, 0, 0.5, 0.5]] * 2)


def test_default_streams_count_earlier_rows_with_the_same_prompt():
    tokens = pydecode.sample(LOGITS, prompt=PROMPTS, seed=5)
    assert tokens.tolist() == expected({"stream": oracle.default_streams(PROMPTS)}, seed=5)


@pytest.mark.parametrize("prompts", [PROMPTS, None])
@pytest.mark.parametrize("seeds", [[5] * 6, np.arange(6), [2**64 - 1, 0, 2**63, 1, 2, 3]])
def test_a_row_with_its_own_seed_takes_its_prompts_hash_alone(prompts, seeds):
    streams = oracle.default_streams(prompts or [[]] * 6, own_seeds=True)
    tokens = pydecode.sample(LOGITS, prompt=prompts, seed=seeds)
    assert tokens.tolist() == expected({"stream": streams, "seed": seeds})


def test_step_defaults_to_the_number_of_generated_tokens():
    tokens = pydecode.sample(LOGITS, generated=PROMPTS, seed=5)
    assert tokens.tolist() == expected({"step": [2, 1, 2, 0, 2, 0]}, seed=5)


def test_a_numpy_generator_gives_one_seed_a_call():
    ours, twin = np.random.default_rng(3), np.random.default_rng(3)
    for _ in range(3):
        seed = int(twin.integers(2**64, dtype=np.uint64))
        assert pydecode.sample(LOGITS, seed=ours).tolist() == expected({}, seed=seed)


def test_a_torch_generator_gives_one_seed_a_call():
    torch = pytest.importorskip("torch")
    ours, twin = torch.Generator().manual_seed(3), torch.Generator().manual_seed(3)
    for _ in range(3):
        seed = int(torch.randint(2**63 - 1, (), generator=twin))
        assert pydecode.sample(LOGITS, seed=ours).tolist() == expected({}, seed=seed)


def test_no_seed_means_fresh_entropy():
    assert len({tuple(pydecode.sample(LOGITS)) for _ in range(20)}) == 20


def test_the_docstring_warns_of_a_fixed_seed_before_anything_else():
    opening = pydecode.sample.__doc__.partition("Parameters")[0]
    assert "seed" in opening
    assert "Sampler" in opening


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.8}, {"top_k": 20, "temperature": 2}])
def test_row_order_batch_size_and_vocabulary_padding_change_nothing(isa, rng, settings):
    streams = np.arange(6) + 10
    tokens = pydecode.sample(LOGITS, seed=1, stream=streams, **settings)
    rows = rng.permutation(6)[:4]
    padded = np.pad(LOGITS[rows], [(0, 0), (0, 4000)], constant_values=-np.inf)
    moved = pydecode.sample(padded, seed=1, stream=streams[rows], **settings)
    assert_array_equal(moved, tokens[rows])


def test_a_small_change_in_the_logits_seldom_changes_the_token(rng):
    logits = rng.normal(size=(2000, 500))
    nudged = logits + 0.01 * rng.normal(size=logits.shape)
    assert np.mean(pydecode.sample(logits, seed=0) != pydecode.sample(nudged, seed=0)) < 0.02


@each_function
def test_inputs_are_left_as_they_were(function):
    logits, mask, prompt = LOGITS.copy(), LOGITS > -1, np.array([[1, -1, 2]] * 6)
    function(logits, mask=mask, prompt=prompt, repetition_penalty=2, logit_bias={3: 1}, top_k=5)
    assert_array_equal(logits, LOGITS)
    assert_array_equal(mask, LOGITS > -1)
    assert_array_equal(prompt, [[1, -1, 2]] * 6)


@pytest.mark.parametrize(
    ("logits", "temperature", "processed"),
    [
        ([1, 3, 2], 0.5, [2, 6, 4]),
        ([1, 3, 2], 0, [-np.inf, 0, -np.inf]),
        ([4e30, 3e30], 1e-8, [0, -1e38]),
        ([-3e30, -4e30], 5e-9, [0, -2e38]),
        ([np.inf, 3, np.inf], 0.5, [0, -np.inf, 0]),
    ],
)
def test_process_subtracts_the_maximum_only_where_it_must(logits, temperature, processed):
    assert_allclose(pydecode.process(logits, temperature=temperature), processed, rtol=1e-6)


def test_a_forced_token_beats_every_ban_but_the_mask():
    bans = {"suppress_tokens": [1], "no_repeat_ngram_size": 1, "bad_words_ids": [[1]]}
    call = {"logits": [5, -np.inf, 5], "prompt": [1], "forced_bos_token_id": 1, **bans}
    assert_array_equal(pydecode.process(**call), [-np.inf, 0, -np.inf])
    with pytest.raises(LogitsError, match=r"mask|forced_bos_token_id"):
        pydecode.sample(**call, mask=[True, False, True])


def test_a_bias_of_minus_infinity_bans_even_an_infinite_logit():
    assert_array_equal(pydecode.probs([np.inf, 0], logit_bias={0: -np.inf}), [0, 1])


@pytest.mark.parametrize("dtype", workloads.DTYPES)
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
def test_nan_is_reported_with_its_row_and_token(isa, dtype, settings):
    for token in 0, 7, 15, 16, 63, 64, 191, 199:
        logits = LOGITS.astype(dtype)
        logits[2, token], logits[4, token] = np.nan, -np.nan
        with pytest.raises(LogitsError, match=rf"row 2\b.*\b{token}\b|\b{token}\b.*row 2\b") as e:
            pydecode.sample(logits, **settings)
        assert list(e.value.rows) == [2, 4]


@each_function
@pytest.mark.parametrize(
    "settings", [{"suppress_tokens": [9]}, {"logit_bias": {9: 1}}, {"forced_bos_token_id": 3}]
)
def test_no_edit_hides_a_nan(isa, function, settings):
    logits = np.where(np.arange(200) == 9, np.nan, LOGITS[0])
    with pytest.raises(LogitsError, match="NaN"):
        function(logits, prompt=[1], **settings)


@pytest.mark.parametrize("dtype", workloads.DTYPES)
@pytest.mark.parametrize("kind", [np.array, workloads.packed])
def test_nan_behind_the_mask_is_ignored(isa, rng, dtype, kind):
    allowed = rng.random(LOGITS.shape) < 0.5
    clean, dirty = (np.where(allowed, LOGITS, fill).astype(dtype) for fill in (-np.inf, np.nan))
    call = {"seed": 1, "top_p": 0.9, "prompt": [range(50)] * 6, "repetition_penalty": 0.5}
    for function in pydecode.sample, pydecode.probs:
        assert_array_equal(function(dirty, mask=kind(allowed), **call), function(clean, **call))


@each_function
@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("mask", {"mask": np.array([[True, True], [False, False]])}),
        ("suppress_tokens", {"suppress_tokens": [1]}),
        ("begin_suppress_tokens", {"begin_suppress_tokens": [1]}),
        ("bad_words_ids", {"bad_words_ids": [[1]]}),
        ("no_repeat_ngram_size", {"no_repeat_ngram_size": 1, "prompt": [[1], [1]]}),
        ("min_new_tokens", {"min_new_tokens": 1, "eos_token_id": 1}),
        ("min_length", {"min_length": 1, "eos_token_id": 1}),
        ("logit_bias", {"logit_bias": {1: -np.inf}}),
    ],
)
def test_an_emptied_row_is_reported_with_the_setting_that_emptied_it(function, cause, arguments):
    with pytest.raises(LogitsError, match=rf"row 1\b.*\b{cause}") as error:
        function([[0, 0], [-np.inf, 0]], **arguments)
    assert list(error.value.rows) == [1]


def test_a_logits_error_is_a_value_error_that_crosses_processes():
    with pytest.raises(ValueError, match="row 1") as error:
        pydecode.sample([[0, 0], [-np.inf, -np.inf]])
    revived = pickle.loads(pickle.dumps(error.value))
    assert (type(revived), str(revived), list(revived.rows)) == (LogitsError, str(error.value), [1])


@pytest.mark.parametrize("token", [200, 2**31, 2**32 + 1])
@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("prompt", lambda t: [[t]] * 6),
        ("generated", lambda t: np.full((6, 1), t)),
        ("logit_bias", lambda t: {t: 1}),
        ("bad_words_ids", lambda t: [[1, t]]),
        ("suppress_tokens", lambda t: [t]),
        ("begin_suppress_tokens", lambda t: [t]),
        ("forced_bos_token_id", lambda t: t),
        ("eos_token_id", lambda t: t),
    ],
)
def test_an_id_outside_the_vocabulary_is_refused(name, wrap, token):
    active = {"repetition_penalty": 2, "min_new_tokens": 9, "eos_token_id": 0}
    with pytest.raises(ValueError, match=str(token)) as error:
        pydecode.sample(LOGITS, **(active | {name: wrap(token)}))
    assert name in str(error.value)


@each_function
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("config", [SamplingConfig()] * 5),
        ("prompt", [[1]] * 5),
        ("generated", np.zeros((7, 2), int)),
        ("mask", np.ones((5, 200), bool)),
        ("mask", np.ones((6, 199), bool)),
        ("mask", np.full((5, 7), -1, np.int32)),
        ("seed", [1, 2]),
        ("seed", -1),
        ("seed", 2**64),
        ("seed", np.full(6, -1)),
        ("stream", [1, 2]),
        ("stream", -1),
        ("step", [1, 2]),
        ("step", -1),
        ("temperature", [1, 2]),
        ("temperature", [1, 1, 1, 1, 1, -1]),
        ("top_p", np.array([1, 1, 1, np.nan, 1, 1])),
        ("forced_eos_token_id", 1),
        ("min_new_tokens", 1),
        ("min_length", 1),
    ],
)
def test_a_wrong_value_or_shape_is_named(function, name, value):
    with pytest.raises(ValueError, match=name):
        function(LOGITS, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("config", 0.7),
        ("config", "chat"),
        ("prompt", "some text"),
        ("prompt", np.full((6, 2), 1.5)),
        ("generated", [["a"]] * 6),
        ("mask", np.ones((6, 200), np.float32)),
        ("seed", "1"),
        ("stream", "1"),
        ("temperature", "hot"),
    ],
)
def test_a_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=name):
        pydecode.sample(LOGITS, **{name: value})


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_mask_of_zeros_and_ones_is_not_mistaken_for_a_bitmask(dtype):
    with pytest.raises((TypeError, ValueError), match="mask"):
        pydecode.sample(LOGITS, mask=np.ones((6, 200), dtype))


def test_a_vocabulary_up_to_the_limit_works_and_a_larger_one_is_refused():
    logits = np.zeros(2**24 + 1, np.float16)
    logits[-2] = 60
    assert pydecode.sample(logits[:-1], seed=0) == 2**24 - 1
    with pytest.raises(ValueError, match="vocab"):
        pydecode.sample(logits)


def test_a_history_over_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"prompt|history"):
        pydecode.sample([0, 1], prompt=np.zeros(2**24 + 1, np.int8))
