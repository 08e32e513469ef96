"""A setting reaches the stand-in's loop by whatever way it is given, or the call says so."""

import copy

import pytest
import torch
import transformers
from transformers import GenerationConfig, GenerationMixin

import pydecode
from pydecode import hf
from tests.hf.dropin.compare import assert_same, ours, padded_batch, shared_model, stock

USUAL = {"do_sample": True, "max_new_tokens": 8}


@pytest.fixture
def model():
    return copy.deepcopy(shared_model("llama"))


def test_a_generation_config_as_trl_makes_it_carries_a_bias(model):
    with hf.patch(model):
        found = stock(model, generation_config=GenerationConfig(**USUAL, logit_bias={13: 100.0}))
        by_position = model.generate(found, GenerationConfig(**USUAL, logit_bias={13: 100.0}))
    assert (by_position[:, -16:] == 13).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"top_n_sigma": 0.5},
        {"presence_penalty": -3.0},
        {"mirostat": 2, "mirostat_tau": 1.0},
        {"dry_multiplier": 9.0, "dry_allowed_length": 1, "frequency_penalty": -2.0},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_in_the_calls_or_the_models_generation_config_equal_keywords(model, settings):
    expected, without = ours(model, **USUAL, **settings, seed=3), ours(model, **USUAL, seed=3)
    assert not torch.equal(expected, without)
    assert_same(
        ours(model, generation_config=GenerationConfig(**USUAL, **settings, seed=3)), expected
    )
    vars(model.generation_config).update(settings)
    assert_same(ours(model, **USUAL, seed=3), expected)
    assert_same(ours(model, **USUAL, **dict.fromkeys(settings), seed=3), without)


def test_a_stored_stage_yields_to_greedy_search_and_to_a_config(model):
    config = {"config": pydecode.SamplingConfig(), "seed": 3}
    expected = ours(model, **config)
    model.generation_config.top_n_sigma = 0.1
    assert_same(ours(model), stock(model))
    assert_same(ours(model, **config), expected)


def test_a_models_own_seed_does_not_give_every_call_one_noise(model):
    vars(model.generation_config).update(USUAL, seed=3)
    copied = copy.deepcopy(model.generation_config)
    assert not torch.equal(*(ours(model, generation_config=copied) for _ in range(2)))


def test_a_call_that_is_handed_back_refuses_a_carried_setting(model):
    config = GenerationConfig(**USUAL, top_n_sigma=1.0, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="does not know top_n_sigma"):
        ours(model, generation_config=config, **padded_batch([5]))
    model.generation_config.top_n_sigma = 1.0
    with pytest.warns(UserWarning, match="without the model's top_n_sigma"):
        ours(model, prompt_lookup_num_tokens=2, **padded_batch([5]))


def test_a_loop_that_is_not_ours_is_an_error(model, monkeypatch):
    utils = transformers.generation.utils
    monkeypatch.setattr(GenerationMixin, "_new_loop", GenerationMixin._sample, raising=False)
    monkeypatch.setitem(utils.GENERATION_MODES_MAPPING, utils.GenerationMode.SAMPLE, "_new_loop")
    with pytest.raises(RuntimeError, match="ran a loop of its own"):
        ours(model, **USUAL, seed=0)


def test_an_untested_release_gives_one_warning(model, monkeypatch, recwarn):
    monkeypatch.setattr(hf._dropin.routing.transformers, "__version__", "99.1.0")
    assert_same(ours(model), ours(model))
    assert sum("With 99.1.0" in str(one.message) for one in recwarn) == 1


def test_a_patch_that_other_code_has_wrapped_runs_once(model):
    def wrapper(*args, **kwargs):
        calls.append(1)
        return patched(*args, **kwargs)

    expected, calls = ours(model, **USUAL, seed=0), []
    hf.patch(model)
    patched, model.generate = model.generate, wrapper
    assert_same(stock(model, **USUAL, seed=0), expected)
    assert len(calls) == 1


def test_a_replacement_that_calls_the_stand_in_does_not_recurse(model):
    expected = stock(model)
    model.generate = lambda *args, **kwargs: hf.generate(model, *args, **kwargs)
    with pytest.warns(UserWarning, match="something else has replaced"):
        assert_same(stock(model), expected)
