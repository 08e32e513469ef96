"""Cases by hand, the pinned stream, and what users report of other samplers."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import SamplingConfig
from tests import cases, oracle, workloads

pytestmark = pytest.mark.usefixtures("isa")


def drawn(row, draws=300, **arguments):
    """Give the set of tokens that many streams draw from one row."""
    return set(pydecode.sample(np.tile(row, (draws, 1)), seed=0, **arguments).tolist())


@pytest.mark.parametrize(("logits", "settings", "expected"), cases.DISTRIBUTIONS)
def test_distributions_are_those_worked_out_by_hand(logits, settings, expected):
    assert_allclose(pydecode.probs(logits, **settings), expected, atol=5.1e-5)
    draws = int(10 / min(p for p in expected if p))  # enough to see the rarest token
    assert drawn(logits, draws, **settings) == set(np.flatnonzero(expected))


@pytest.mark.parametrize(("logits", "settings", "expected"), cases.CARRIED_DISTRIBUTIONS)
def test_first_steps_of_carried_stages_are_those_worked_out_by_hand(logits, settings, expected):
    step = pydecode.Sampler(**settings).step_with_logprobs(logits, top=2, kind="processed")
    assert_allclose(np.exp(step.top_logprobs), np.array(expected)[step.top_tokens], atol=5.1e-5)
    assert np.exp(step.top_logprobs).sum() == pytest.approx(1)


def test_an_infinite_logit_outlasts_a_penalty_that_overflows():
    case = {"logits": [np.inf, 0], "generated": [0, 0], "frequency_penalty": 3e38}
    assert pydecode.probs(**case).tolist() == oracle.Row(**case).probs.tolist() == [1, 0]


@pytest.mark.parametrize(("settings", "expected"), cases.EDITS)
def test_edits_are_those_worked_out_by_hand(settings, expected):
    assert_array_equal(pydecode.process(**cases.PENALISED, **settings), expected)


@pytest.mark.parametrize("case", cases.GOLDEN_DRAWS)
def test_draws_are_the_pinned_draws(case):
    tokens = [
        pydecode.sample(
            cases.GOLDEN_LOGITS, seed=case["seed"], stream=a, step=b, **case["settings"]
        )
        for a in case["streams"]
        for b in case["steps"]
    ]
    assert tokens == case["tokens"]


def test_default_streams_give_the_pinned_draws():
    logits = np.tile(cases.GOLDEN_LOGITS, (4, 1))
    assert pydecode.sample(logits, seed=42).tolist() == [756, 272, 180, 524]
    assert pydecode.sample(logits[:2], prompt=[[464, 3797]] * 2, seed=42).tolist() == [40, 106]


def test_a_prompts_second_sample_is_the_pinned_draw():
    def model(sequences):
        return np.tile(cases.GOLDEN_LOGITS, (len(sequences), 1))

    (samples,) = pydecode.generate(
        model, [[464, 3797]], max_new_tokens=1, num_return_sequences=2, seed=42
    )
    assert [sample.tokens for sample in samples] == [[40], [898]]


@pytest.mark.parametrize("temperature", [1e-4, 1e-30])
def test_a_tiny_temperature_does_not_overflow_float16(temperature):
    row = np.array([20, 19, -100], np.float16)
    assert drawn(row, temperature=temperature) == {0}
    assert_array_equal(pydecode.probs(row, temperature=temperature), [1, 0, 0])
    assert np.isfinite(pydecode.process(row, temperature=temperature)).all()


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"temperature": 0}])
def test_greedy_takes_the_lower_id_when_bfloat16_logits_tie(settings):
    row = np.array([1, 10.01, 3, 10.02]).astype(ml_dtypes.bfloat16)
    assert set(pydecode.sample(np.tile(row, (200, 1)), seed=range(200), **settings)) == {1}


def test_ties_at_the_kth_place_keep_one_set_alone_and_in_a_batch(rng):
    logits = rng.integers(4, size=(64, 500)).astype(np.float32)
    together = pydecode.probs(logits, top_k=10)
    for row, p in zip(logits, together, strict=True):
        assert_array_equal(p, pydecode.probs(row, top_k=10))
        assert_array_equal(np.flatnonzero(p), np.flatnonzero(row == 3)[:10])


@pytest.mark.parametrize("top_p", [1e-4, 0])
def test_a_tiny_top_p_keeps_the_best_token(top_p):
    assert drawn([1, 1.5, 1.4, 0], top_p=top_p) == {1}


@pytest.mark.parametrize("top_k", [3, 4, 5, 10**9])
def test_a_large_top_k_never_draws_a_banned_token(top_k):
    assert drawn([-np.inf, 0, -np.inf, 0], top_k=top_k, min_tokens_to_keep=3) == {1, 3}


def test_rows_with_different_settings_are_each_as_if_alone(rng):
    logits = rng.normal(size=(3, 6))
    settings = [{"temperature": 0}, {"temperature": 0.8}, {"repetition_penalty": 3}]
    configs = [SamplingConfig(**s) for s in settings]
    for seed in range(20):
        shared = {"seed": seed, "stream": [0, 1, 2], "prompt": [[0, 1, 2]] * 3}
        assert pydecode.sample(logits, configs, **shared).tolist() == [
            oracle.Row(logits[r], seed=seed, stream=r, prompt=[0, 1, 2], **settings[r]).token
            for r in range(3)
        ]


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 2}, {"frequency_penalty": 1}])
def test_padding_of_a_prompt_is_not_penalised(penalty):
    settings = {"frequency_scope": "all", "penalty_window": 2, **penalty}
    padded = pydecode.process([[2, 2, 2, 2]], prompt=np.array([[-1, 0, 1, -1]]), **settings)
    assert_array_equal(padded, [[1, 1, 2, 2]])


def test_a_row_that_ended_gains_no_token_and_no_logprob():
    def model(sequences):
        return [[0, -np.inf, 30] if ids[0] == 0 else [0, 0, -np.inf] for ids in sequences]

    (ended,), (going,) = pydecode.generate(
        model, [[0], [1]], max_new_tokens=5, eos_token_id=2, logprobs="raw", seed=0
    )
    assert (ended.tokens, len(ended.logprobs), ended.finish_reason) == ([2], 1, "eos")
    assert ended.logprob == pytest.approx(0, abs=1e-6)
    assert going.logprob == pytest.approx(5 * np.log(0.5))


def test_logits_past_the_tokenizers_bitmask_are_banned():
    bitmask = workloads.packed(np.ones(64, bool))
    assert_array_equal(pydecode.probs(np.zeros(100), mask=bitmask), [1 / 64] * 64 + [0] * 36)


def test_a_generation_config_with_sampling_off_is_greedy():
    file = {"temperature": 0.9, "top_p": 0.6, "do_sample": False}
    assert drawn([1, 1.1, 1], config=SamplingConfig.from_dict(file, "transformers")) == {1}


def test_a_generation_config_with_odd_entries_loads_and_forces_token_zero(tmp_path):
    file = {
        "do_sample": True,
        "pad_token_id": -1,
        "top_k": 0,
        "forced_bos_token_id": 0,
        "forced_decoder_ids": [[1, None]],
        "watermarking_config": None,
        "suppress_tokens": None,
        "chat_format": "chatml",
        "_from_model_config": True,
        "transformers_version": "4.40.0",
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(file))
    config = SamplingConfig.from_pretrained(tmp_path)
    assert_array_equal(pydecode.probs([0, 5, 5], config, prompt=[2]), [1, 0, 0])
    assert np.count_nonzero(pydecode.probs(np.zeros(99), config, prompt=[2, 0])) == 99


def test_logit_bias_from_json_has_text_keys():
    config = SamplingConfig.from_dict(json.loads('{"logit_bias": {"50256": -100}}'))
    processed = pydecode.process(np.zeros(50_257), config)
    assert (np.flatnonzero(processed).tolist(), processed[-1]) == ([50_256], -100)


@pytest.mark.parametrize("fifty", [50.0, np.int16(50), np.float32(50), np.array(50)])
def test_a_number_of_any_kind_is_read_as_the_number(fifty):
    assert SamplingConfig(top_k=fifty) == SamplingConfig(top_k=50)
    assert np.count_nonzero(pydecode.probs(np.zeros(99), top_k=fifty)) == 50


def test_a_torch_scalar_is_read_as_the_number():
    torch = pytest.importorskip("torch")
    scalars = {"top_k": torch.tensor(50), "temperature": torch.tensor(0.5)}
    assert SamplingConfig(**scalars) == SamplingConfig(top_k=50, temperature=0.5)
    assert np.count_nonzero(pydecode.probs(np.zeros(99), **scalars)) == 50


def test_a_fraction_as_top_k_suggests_top_p():
    with pytest.raises(ValueError, match="top_p"):
        pydecode.sample([0, 1], top_k=0.9)
