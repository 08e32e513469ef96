"""Every field of GenerationConfig means what it means in transformers."""

import warnings

import pytest
import torch
import transformers

from pydecode.hf._dropin import chain, loop, routing
from tests.hf.dropin.compare import (
    MANY_EOS,
    VERSION,
    WITH_SCORES,
    assert_as_stock,
    assert_scores_as_stock,
    differ,
    ours,
    padded_batch,
    shared_model,
    stock,
    tiny_tokenizer,
)

FIELDS = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
DICT = {"return_dict_in_generate": True}
ENDING = {"eos_token_id": MANY_EOS}
LONG = {"max_new_tokens": 16}
FIRST = {"input_ids": padded_batch()["input_ids"][:1]}

# For each field: its value, and what else the call needs. Run greedily and with beams.
SEARCH = {
    "max_length": (9, {}),
    "max_new_tokens": (3, {}),
    "min_length": (11, ENDING),
    "min_new_tokens": (5, ENDING),
    "max_time": (0.0, {}),
    "stop_strings": (list("aeiouAEIOU"), {"tokenizer": tiny_tokenizer()}),
    "repetition_penalty": (1.8, LONG),
    "encoder_repetition_penalty": (3.0, FIRST),
    "no_repeat_ngram_size": (1, LONG),
    "encoder_no_repeat_ngram_size": (1, LONG),
    "bad_words_ids": ([[2], *([t] for t in range(4, 30)), *([t, t] for t in range(30, 61))], {}),
    "sequence_bias": ([[[5], 4.0], [[5, 6], 9.0], [[1, 7], 9.0]], {}),
    "forced_bos_token_id": (0, {"input_ids": torch.tensor([[5], [6]])}),
    "forced_eos_token_id": ([2, 9], {}),
    "exponential_decay_length_penalty": ((1, 3.0), {}),
    "suppress_tokens": ([*range(4, 40), 1000], {}),
    "begin_suppress_tokens": (list(range(4, 55)), {}),
    "guidance_scale": (3.0, {}),
    "watermarking_config": (transformers.WatermarkingConfig(bias=6.0), {}),
    "renormalize_logits": (True, {"suppress_tokens": list(range(4, 30)), **WITH_SCORES}),
    "output_attentions": (True, DICT),
    "output_hidden_states": (True, DICT),
    "output_scores": (True, DICT),
    "output_logits": (True, DICT),
    "return_dict_in_generate": (True, {}),
    "pad_token_id": (0, ENDING),
    "eos_token_id": (MANY_EOS, {}),
    "bos_token_id": (9, {"inputs": None}),
}
# The same, for fields that may change how the result is reached but not what it is.
SILENT = {
    "use_cache": (False, {}),
    "cache_implementation": ("static", {}),
    "max_cache_len": (40, {"cache_implementation": "static"}),
    "cache_config": ({}, {}),
    "prefill_chunk_size": (2, FIRST),
    "compile_config": (transformers.CompileConfig(), {}),
    "disable_compile": (True, {"cache_implementation": "static"}),
    "remove_invalid_values": (True, {}),
}
BEAMS_ONLY = {
    "num_beams": (2, {}),
    "num_return_sequences": (3, {}),
    "length_penalty": (-1.0, ENDING),
    "early_stopping": (True, {"length_penalty": 2.0, **ENDING}),
}
SAMPLING = {
    "do_sample": True,
    "temperature": 0.6,
    "top_k": 7,
    "top_p": 0.8,
    "min_p": 0.1,
    "top_h": 0.5,
    "typical_p": 0.6,
    "epsilon_cutoff": 0.02,
    "eta_cutoff": 0.05,
}
HANDED_BACK = {
    "prompt_lookup_num_tokens": 2,
    "assistant_early_exit": 1,
    "use_mtp": True,
    "is_assistant": True,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "constraints": [],
}
# Read only in a mode that is handed back, or by nothing.
UNREAD = {
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("max_matching_ngram_size", "assistant_lookbehind", "target_lookbehind", "speculation_type"),
    *("assistant_ensemble_weight", "continuous_batching_config", "transformers_version"),
}
# Each has a test of its own, here or in test_beams.py.
OTHERS = {
    *("decoder_start_token_id", "token_healing", "low_memory", "return_legacy_cache"),
    *("num_beam_groups", "diversity_penalty", "force_words_ids"),
}


def present(table):
    return [name for name in table if name in FIELDS]


def model_for(name):
    return shared_model("llama", **{"attn_implementation": "eager"} if "attent" in name else {})


def test_no_field_is_unknown():
    known = {*SEARCH, *SILENT, *BEAMS_ONLY, *SAMPLING, *HANDED_BACK, *UNREAD, *OTHERS}
    assert FIELDS - known == set()


@pytest.mark.parametrize(
    ("name", "beams"),
    [(name, beams) for name in present(SEARCH | SILENT) for beams in (1, 3)]
    + [(name, 3) for name in BEAMS_ONLY],
)
def test_a_field_changes_the_search_as_in_transformers(name, beams):
    value, others = (SEARCH | SILENT | BEAMS_ONLY)[name]
    others = {"num_beams": beams, **others}
    actual = assert_as_stock(model_for(name), **others | {name: value})
    if name not in SILENT:
        assert differ(actual, ours(model_for(name), **others)), "this case shows nothing"


@pytest.mark.parametrize("name", present(SEARCH))
def test_a_field_changes_sampled_scores_as_in_transformers(name):
    value, others = SEARCH[name]
    assert_scores_as_stock(model_for(name), top_p=0.9, **others | {name: value})


@pytest.mark.parametrize("name", present(SAMPLING))
def test_a_stage_runs_in_the_core_and_gives_the_stock_scores(name, monkeypatch):
    def record(*arguments):
        chains.append(chain.build_chain(*arguments))
        return chains[-1]

    chains = []
    monkeypatch.setattr(loop, "build_chain", record)
    actual = assert_scores_as_stock(shared_model("llama"), **{name: SAMPLING[name]})
    assert chains[0].in_python is None
    others = {"do_sample": name != "do_sample", **WITH_SCORES}
    assert differ(actual.scores[0], ours(shared_model("llama"), **others).scores[0])


@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_all_stages_and_edits_together_give_the_stock_scores(model_type):
    settings = {name: SAMPLING[name] for name in present(SAMPLING)}
    edits = ("sequence_bias", "repetition_penalty", "min_new_tokens", "forced_eos_token_id")
    settings |= {name: SEARCH[name][0] for name in (*edits, "bad_words_ids")}
    settings |= {"no_repeat_ngram_size": 2, "forced_bos_token_id": 9, "num_return_sequences": 2}
    assert_scores_as_stock(shared_model(model_type), **settings, **ENDING, **LONG)


class Arrival(transformers.GenerationMixin):
    def generate(self, **kwargs):
        return self, kwargs


@pytest.mark.parametrize("name", present(HANDED_BACK))
def test_other_modes_go_to_transformers_with_one_warning(name, monkeypatch):
    model, arguments = shared_model("llama"), {name: HANDED_BACK[name], "top_k": 4, **FIRST}
    # Most of these need remote code or a special model, so see only that the call arrives whole.
    monkeypatch.setattr(routing, "GenerationMixin", Arrival)
    with pytest.warns(UserWarning, match="pydecode does not take over") as caught:
        assert ours(model, **arguments) == (model, arguments | {"max_new_tokens": 8})
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"does not take over .* does not know seed"):
        ours(model, seed=0, **arguments)


def test_the_models_own_generation_config_counts(monkeypatch):
    model = shared_model("llama")
    plain = ours(model)
    for name, value in {"num_beams": 2, "repetition_penalty": 2.0, **ENDING}.items():
        monkeypatch.setattr(model.generation_config, name, value)
    assert differ(assert_as_stock(model), plain)
    assert_as_stock(model, generation_config=transformers.GenerationConfig(max_new_tokens=4))


def test_the_default_length_is_that_of_transformers():
    with warnings.catch_warnings(action="ignore"):
        assert assert_as_stock(shared_model("llama"), max_new_tokens=None).shape[1] == 26


@pytest.mark.parametrize("beams", [1, 3])
def test_decoder_start_token_id_begins_the_output(beams):
    output = assert_as_stock(shared_model("t5"), decoder_start_token_id=8, num_beams=beams)
    assert output[:, 0].tolist() == [8, 8, 8]


def test_token_healing_gets_the_tokenizer():
    tokenizer = tiny_tokenizer()
    inputs = tokenizer(["abc", "xyz"], return_tensors="pt")
    assert_as_stock(shared_model("llama"), token_healing=True, tokenizer=tokenizer, **inputs)


@pytest.mark.parametrize("generate", [ours, stock])
def test_low_memory_is_refused_as_in_transformers(generate):
    with pytest.raises(ValueError, match="low_memory"):
        generate(shared_model("llama"), num_beams=2, low_memory=True)


@pytest.mark.skipif(VERSION >= (5,), reason="transformers 5 has no legacy cache")
def test_return_legacy_cache_gives_tuples():
    output = assert_as_stock(shared_model("llama"), return_legacy_cache=True, **DICT)
    assert isinstance(output.past_key_values, tuple)
