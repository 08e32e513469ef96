"""SamplingConfig: its value semantics, its checks, its files and other libraries' dialects."""

import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import SamplingConfig
from tests import oracle, workloads

ROW = 2 * np.random.default_rng(0).normal(size=300)
NAN, INF = float("nan"), float("inf")


def random_configs(rng):
    return [SamplingConfig(**workloads.settings(rng, [0, 1, 7, 299])) for _ in range(100)]


def assert_means(config, settings, row=ROW, **history):
    wanted = oracle.Row(row, **history, **settings).probs
    assert_allclose(pydecode.probs(row, config, **history), wanted, rtol=1e-6, atol=1e-37)


def test_a_config_is_frozen():
    config = SamplingConfig(top_k=3)
    with pytest.raises(AttributeError):
        config.top_k = 4
    assert config.top_k == 3


def test_a_config_does_not_follow_the_containers_it_was_made_from():
    bias, words = {1: 2.0}, [[3]]
    config = SamplingConfig(logit_bias=bias, bad_words_ids=words)
    bias[1], words[0][0] = -2.0, 4
    assert config == SamplingConfig(logit_bias={1: 2.0}, bad_words_ids=[[3]])


def test_equal_settings_give_equal_configs_with_one_hash():
    first = SamplingConfig(logit_bias={1: 2, 3: 4}, suppress_tokens=[5], eos_token_id=6)
    second = SamplingConfig(logit_bias={3: 4.0, 1: 2.0}, suppress_tokens=(5,), eos_token_id=[6])
    assert len({first, second, first.replace(top_k=2)}) == 2


def test_replace_changes_a_copy_and_checks_it():
    config = SamplingConfig(temperature=0.7, top_p=0.9)
    assert config.replace(top_k=40) == SamplingConfig(temperature=0.7, top_p=0.9, top_k=40)
    assert config == SamplingConfig(temperature=0.7, top_p=0.9)
    with pytest.raises(ValueError, match="top_p"):
        config.replace(top_p=2)
    with pytest.raises(TypeError, match="top_p"):
        config.replace(topp=0.5)


def test_configs_survive_json_files_pickle_and_copies(rng, tmp_path):
    for config in random_configs(rng):
        text = json.dumps(config.to_dict(), allow_nan=False)
        config.save(tmp_path / "settings.json")
        assert SamplingConfig.from_dict(json.loads(text)) == config
        assert SamplingConfig.load(str(tmp_path / "settings.json")) == config
        assert {pickle.loads(pickle.dumps(config)), copy.deepcopy(config)} == {config}


def test_a_bias_of_minus_infinity_is_saved_as_strict_json(tmp_path):
    config = SamplingConfig(logit_bias={3: -INF})
    config.save(tmp_path / "settings.json")
    json.loads((tmp_path / "settings.json").read_text(), parse_constant=pytest.fail)
    assert SamplingConfig.load(tmp_path / "settings.json") == config


@pytest.mark.parametrize("text", ["", "{", '{"top_p": 2}', "[" * 100_000], ids=lambda t: t[:12])
def test_a_broken_file_is_a_value_error(tmp_path, text):
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(ValueError, match=r"settings\.json|top_p"):
        SamplingConfig.load(tmp_path / "settings.json")


def test_a_file_over_the_limit_is_refused(tmp_path):
    path = tmp_path / "settings.json"
    SamplingConfig().save(path)
    path.write_text(path.read_text() + " " * 2**24)
    with pytest.raises(ValueError, match="16 MiB"):
        SamplingConfig.load(path)


@pytest.mark.parametrize("name", oracle.settings.DEFAULTS)
def test_none_switches_a_setting_off_or_the_setting_is_refused(name):
    if hasattr(SamplingConfig(), name):
        assert_means(SamplingConfig(**{name: None}), {}, prompt=[1], generated=[2, 2])
    else:
        with pytest.raises(TypeError, match=name):
            SamplingConfig(**{name: 1})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.5),
        ("temperature", NAN),
        ("top_k", -2),
        ("top_k", 2.5),
        ("top_k_ties", "some"),
        ("top_p", 90),
        ("top_p", -0.1),
        ("top_p", NAN),
        ("min_p", 1.5),
        ("min_p", -0.1),
        ("min_tokens_to_keep", -3),
        ("repetition_penalty", 0),
        ("repetition_penalty", -1.5),
        ("repetition_scope", "prompt"),
        ("frequency_penalty", NAN),
        ("frequency_penalty", INF),
        ("frequency_scope", "prompt"),
        ("presence_penalty", NAN),
        ("penalty_window", -7),
        ("no_repeat_ngram_size", -3),
        ("min_new_tokens", -3),
        ("min_length", -3),
        ("forced_bos_token_id", -3),
    ],
)
def test_a_value_out_of_range_is_named_with_its_setting(name, value):
    with pytest.raises(ValueError, match=name) as error:
        SamplingConfig(**{name: value})
    assert str(value) in str(error.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logit_bias", {1: NAN}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {(): 1}),
        ("bad_words_ids", [[]]),
        ("bad_words_ids", [[1, -2]]),
        ("suppress_tokens", [-1]),
        ("suppress_tokens", [1.5]),
        ("order", ["top_k", "top_k"]),
        ("order", ["nucleus"]),
    ],
)
def test_a_bad_entry_in_a_collection_names_its_setting(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingConfig(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.7"),
        ("temperature", 1j),
        ("top_k", {}),
        ("logit_bias", 3),
        ("suppress_tokens", "the"),
        ("bad_words_ids", ["the"]),
        ("eos_token_id", "</s>"),
    ],
)
def test_a_wrong_type_is_a_type_error_that_names_its_setting(name, value):
    with pytest.raises(TypeError, match=name):
        SamplingConfig(**{name: value})


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("temprature", "temperature"),
        ("topp", "top_p"),
        ("repitition_penalty", "repetition_penalty"),
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        SamplingConfig,
        pydecode.Sampler,
        lambda **settings: SamplingConfig.from_dict(settings),
        lambda **settings: pydecode.sample(ROW, **settings),
        lambda **settings: pydecode.Sampler(prompt=[[0]]).update(**settings),
        lambda **settings: pydecode.generate(lambda _: [ROW], [[0]], max_new_tokens=1, **settings),
    ],
)
def test_a_misspelt_name_gets_the_nearest_right_one(call, typo, meant):
    with pytest.raises((TypeError, ValueError), match=f"{typo}.*{meant}"):
        call(**{typo: 0.5})


def test_an_order_that_leaves_out_an_active_stage_is_refused():
    with pytest.raises(ValueError, match="top_p"):
        SamplingConfig(top_p=0.9, order=["temperature", "top_k"])


def test_an_unknown_dialect_lists_the_known_ones():
    with pytest.raises(ValueError, match="transformers"):
        SamplingConfig.from_dict({}, dialect="other")


@pytest.mark.parametrize(
    ("file", "meaning"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": True}, {"top_k": 50, "top_k_ties": "keep"}),
        ({"do_sample": True, "top_k": 0, "temperature": 2}, {"temperature": 2}),
        ({"repetition_penalty": 9.0}, {"temperature": 0, "repetition_penalty": 9}),
        (
            {"do_sample": True, "top_k": 0, "sequence_bias": [[[1], 3.0], [[5, 2], 4.0]]},
            {"logit_bias": {1: 3, (5, 2): 4}},
        ),
    ],
)
def test_a_models_file_means_what_it_does_to_transformers(tmp_path, file, meaning):
    (tmp_path / "generation_config.json").write_text(json.dumps(file))
    config = SamplingConfig.from_pretrained(str(tmp_path))
    assert config == SamplingConfig.from_dict(file, dialect="transformers")
    assert_means(config, meaning, np.round(ROW), prompt=[int(ROW.argmax()), 5])


@pytest.mark.models
def test_from_pretrained_reads_a_model_on_the_hub():
    pytest.importorskip("huggingface_hub")
    sampler = pydecode.Sampler(SamplingConfig.from_pretrained("distilbert/distilgpt2"))
    assert_array_equal(sampler.step(np.linspace(0, 1, 50_257)[None]), [50_256])
    assert sampler.finished.all()
