"""Other libraries' settings mean here what they mean there, and none is dropped."""

import collections
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pydecode
from pydecode import SamplingConfig
from pydecode.dialects import call_arguments
from pydecode.dialects._keys import ACTING, IDLE, KNOWN, LACKING, LACKING_IN_CALL

DIALECTS = ["pydecode", "transformers", "openai", "vllm", "llama.cpp"]
VLLM = {"order": ["temperature", "min_p", "top_k", "top_p"]}
LLAMA_BARE = {
    "order": ["top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature"],
    "penalty_window": 64,
    "frequency_scope": "all",
}
LLAMA = LLAMA_BARE | {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
BREAKERS = {"dry_sequence_breakers": ["\n", ":", '"', "*"]}
BAN = {"logit_bias": {7: -np.inf, 9: 1.5}}

OPENAI_REQUEST = {
    "model": "m",
    "messages": [{"role": "user", "content": "temperature"}],
    "tools": [{"function": {"parameters": {"properties": {"temperature": {"type": "number"}}}}}],
    "metadata": {"order": "17"},
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}, "verbosity": "low"},
    "stream_options": {"include_usage": True},
    "reasoning": {"effort": "low"},
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "n", "seed"], 2),
    **dict.fromkeys(["tool_choice", "reasoning_effort", "service_tier", "truncation"], "auto"),
    **dict.fromkeys(["logprobs", "top_logprobs", "best_of", "store", "stream", "echo"], 1),
    **dict.fromkeys(["stop", "user", "suffix", "prompt_cache_key", "instructions"], "x"),
}
# Each with every key at the library's default.
VLLM_PARAMS = {
    **dict.fromkeys(["n", "repetition_penalty", "temperature", "top_p"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_k", "min_p", "min_tokens"], 0),
    **dict.fromkeys(["output_kind", "output_text_buffer_length", "routed_experts_prompt_start"], 0),
    **dict.fromkeys(["seed", "logprobs", "structured_outputs", "logit_bias", "extra_args"]),
    **{key: [] for key in ["stop", "stop_token_ids", "bad_words", "_all_stop_token_ids"]},
    **dict.fromkeys(["ignore_eos", "flat_logprobs", "include_stop_str_in_output"], False),
    **dict.fromkeys(["detokenize", "skip_special_tokens", "spaces_between_special_tokens"], True),
    "max_tokens": 16,
    "skip_clone": False,
    "_eos_token_id": 2,
}
LLAMA_PARAMS = {
    "seed": 4294967295,
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "xtc_threshold": 0.1,
    "repeat_last_n": 64,
    "dry_base": 1.75,
    "dry_allowed_length": 2,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "adaptive_decay": 0.9,
    "grammar": "",
    **dict.fromkeys(["dynatemp_exponent", "typical_p", "repeat_penalty"], 1),
    **dict.fromkeys(["top_n_sigma", "dry_penalty_last_n", "adaptive_target"], -1),
    **dict.fromkeys(["max_tokens", "n_predict", "reasoning_budget_tokens"], -1),
    **dict.fromkeys(["dynatemp_range", "xtc_probability", "dry_multiplier", "mirostat"], 0),
    **dict.fromkeys(["n_keep", "n_discard", "n_probs", "min_keep", "speculative.p_min"], 0),
    **dict.fromkeys(["ignore_eos", "grammar_lazy", "post_sampling_probs", "stream"], False),
    **dict.fromkeys(["backend_sampling", "thinking_forced_open", "reasoning_in_content"], False),
    **{key: [] for key in ["stop", "logit_bias", "grammar_triggers", "preserved_tokens", "lora"]},
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "samplers": "edskypmxt",
}


@pytest.mark.parametrize(
    ("dialect", "given", "meaning"),
    [
        (
            "pydecode",
            {"dry_sequence_breakers": ["1", ["2", "3"]]},
            {"dry_sequence_breakers": ["1", [2, 3]]},
        ),
        ("openai", OPENAI_REQUEST, VLLM),
        ("openai", {"logit_bias": {"50256": -100}}, VLLM | {"logit_bias": {50256: -100}}),
        ("openai", {"top_p": 0.9, "extra_body": {"top_k": 5}}, VLLM | {"top_p": 0.9, "top_k": 5}),
        ("openai", {"temperature": 0, "top_a": 0.5}, VLLM | {"temperature": 0}),
        ("vllm", OPENAI_REQUEST, VLLM),
        ("vllm", VLLM_PARAMS, VLLM),
        ("vllm", {"top_k": -1, "thinking_token_budget": -1, "tfs": "1.0"}, VLLM),
        ("vllm", {"thinking_token_budget": 0}, VLLM | {"thinking_budget": 0}),
        (
            "vllm",
            {"min_tokens": 3, "stop_token_ids": [5, 6]},
            VLLM | {"min_new_tokens": 3, "eos_token_id": [5, 6]},
        ),
        ("vllm", {"typical_p": 0.5}, {"typical_p": 0.5, "order": [*VLLM["order"], "typical_p"]}),
        (
            "transformers",
            {"do_sample": True, "text_config": {"top_k": 3}},
            {"top_k_ties": "keep", "top_k": 50},
        ),
    ],
)
def test_a_request_becomes_its_config(dialect, given, meaning):
    assert SamplingConfig.from_dict(given, dialect) == SamplingConfig(**meaning)


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({}, LLAMA),
        (LLAMA_PARAMS, LLAMA),
        ({"top_k": None}, LLAMA),
        ({"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}, LLAMA_BARE),
        ({"top_k": -5, "temperature": "-1"}, LLAMA | {"top_k": 0, "temperature": 0}),
        ({"repeat_penalty": 1.1}, LLAMA | {"repetition_penalty": 1.1}),
        ({"repeat_last_n": -1}, LLAMA | {"penalty_window": None}),
        ({"repeat_last_n": 0, "presence_penalty": 1}, LLAMA | {"penalty_window": None}),
        ({"dry_multiplier": 0.8, "dry_base": 0}, LLAMA | BREAKERS | {"dry_multiplier": 0.8}),
        ({"dry_multiplier": 0.8, "dry_penalty_last_n": 0}, LLAMA),
        (
            {"dry_penalty_last_n": 9, "min_keep": 3},
            LLAMA | {"dry_window": 9, "min_tokens_to_keep": 3},
        ),
        ({"dry_sequence_breakers": ["1"]}, LLAMA | {"dry_sequence_breakers": ["1"]}),
        ({"logit_bias": [[7, False], [9, 1.5]]}, LLAMA | BAN),
        ({"logit_bias": {"7": False, "9": "1.5"}}, LLAMA | BAN),
        ({"logit_bias": [{"token": 7, "bias": None}, {"token": 9, "bias": 1.5}]}, LLAMA | BAN),
        (
            {"adaptive_target": 0, "adaptive_decay": 1},
            LLAMA | {"adaptive_p_target": 0, "adaptive_p_decay": 0.99},
        ),
        ({"adaptive_target": 0.5, "samplers": "edskypmxt"}, LLAMA),
        (
            {"mirostat": 2, "repeat_penalty": 2, "dry_multiplier": 1, "dynatemp_range": 1} | BAN,
            LLAMA_BARE | BAN | {"mirostat": 2, "temperature": 0.8},
        ),
        *(
            (
                {"samplers": samplers, "repeat_penalty": 2},
                LLAMA_BARE | {"order": ["temperature", "min_p"], "temperature": 0.8, "min_p": 0.05},
            )
            for samplers in (["temperature", "min_p", "dry"], "tmd", "temp;min-p")
        ),
    ],
)
def test_llama_cpps_parameters_become_their_config(given, meaning):
    assert SamplingConfig.from_dict(given, "llama.cpp") == SamplingConfig(**meaning)


def test_the_same_numbers_keep_other_tokens_in_each_dialect():
    logits = np.log([0.5, 0.25, 0.15, 0.1])
    given = {"temperature": 2, "top_p": 0.7, "min_p": 0.5}

    def kept(dialect):
        return np.count_nonzero(pydecode.probs(logits, SamplingConfig.from_dict(given, dialect)))

    assert (kept("pydecode"), kept("llama.cpp")) == (3, 2)
    given |= {"temperature": 1, "min_p": 0.45, "top_p": 0.6}
    assert (kept("pydecode"), kept("vllm")) == (2, 1)


def test_llama_cpps_penalties_count_the_last_64_tokens_with_the_prompt():
    given = {"presence_penalty": 1, "temperature": 1}
    config = SamplingConfig.from_dict(given, "llama.cpp")
    edited = pydecode.process(np.zeros(3), config, prompt=[0, 1], generated=[2] * 63)
    assert_allclose(edited, [0, -1, -1])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"topP": 0.9}, "Did you mean 'top_p'"),
        ({"temp": 1}, "Did you mean 'temperature'"),
        ({"sampling.top_k": 1}, "no setting"),
        ({"top_a": 0.2}, "top_a=0.2 changes the sampling"),
        ({"grammar": "root ::= x"}, "mask"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "mask"),
        ({"response_format": {"type": "structural_tag"}}, "mask"),
        ({"text": {"format": {"type": "json_schema"}}}, "holds no 'schema'"),
        ({"guidance_scale": 2}, "give it to the call"),
        ({"ignore_eos": "True"}, "ignore_eos"),
        ({"bad_words": ["x"]}, "bad_words_ids"),
        ({"sampling_params": {"top_k": 2}}, "sampling_params holds top_k"),
        ({"options": {"more": {"repeat_penalty": 2}}}, "options.more holds repeat_penalty"),
        ({"extra_body": {"top_kk": 2}}, "Did you mean 'top_k'"),
        ({"top_k": 1, "extra_body": {"top_k": 2}}, "both set top_k"),
    ],
)
def test_no_dialect_drops_a_sampling_key(dialect, given, message):
    sampling = {"do_sample": True} if dialect == "transformers" else {}
    with pytest.raises(ValueError, match=message):
        SamplingConfig.from_dict(given | sampling, dialect)


@pytest.mark.parametrize(
    ("dialect", "given", "message"),
    [
        ("vllm", {"repeat_penalty": 1.1}, "dialect='llama.cpp'"),
        ("openai", {"min_tokens": 2}, "dialect='vllm'"),
        ("llama.cpp", {"do_sample": False}, "dialect='transformers'"),
        ("llama.cpp", {"repeat_penalti": 2}, "Did you mean 'repeat_penalty'"),
        ("llama.cpp", {"repeat_last_n": -2}, "repeat_last_n must be at least -1"),
        ("llama.cpp", {"logit_bias": [["Hello", 1]]}, "Encode it"),
        ("llama.cpp", {"logit_bias": [[1, True]]}, "must be a number"),
        ("llama.cpp", {"samplers": ["topk"]}, "Did you mean 'top_k'"),
        ("llama.cpp", {"samplers": "ki"}, "infill"),
        ("llama.cpp", {"samplers": "kk"}, "twice"),
        ("llama.cpp", {"samplers": "kd", "dry_multiplier": 1}, "runs dry after top_k"),
        ("llama.cpp", {"mirostat": 1, "top_p": 90}, "top_p must be between"),
        ("llama.cpp", {"format_version": 1}, "Leave out dialect"),
        ("openai", {"order": 1, "seed": 0}, "order must be a list"),
        ("vllm", {"order": 1, "temperature": 0, "xtc_probability": 1, "n": 1}, "order must be"),
    ],
)
def test_what_cannot_mean_the_same_is_refused(dialect, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingConfig.from_dict(given, dialect)


def test_load_reads_a_dialect_in_any_encoding_with_numbers_in_quotes(tmp_path):
    quoted = {k: str(v) if isinstance(v, int | float) else v for k, v in LLAMA_PARAMS.items()}
    path = tmp_path / "request.json"
    path.write_text(json.dumps(quoted, indent=1), encoding="utf-16", newline="\r\n")
    assert SamplingConfig.load(path, dialect="llama.cpp") == SamplingConfig(**LLAMA)
    with pytest.raises(ValueError, match=r"request\.json: .*dialect='llama\.cpp'"):
        SamplingConfig.load(path)


@pytest.mark.parametrize(
    ("dialect", "given", "arguments"),
    [
        ("llama.cpp", LLAMA_PARAMS, {}),
        ("llama.cpp", {"seed": "0", "n_predict": 5}, {"seed": 0, "max_new_tokens": 5}),
        ("vllm", {"seed": -1, "stop": "1"}, {"stop": ["1"]}),
        ("openai", {"seed": -1, "n": 3}, {"seed": 2**64 - 1, "num_return_sequences": 3}),
    ],
)
def test_what_a_config_cannot_hold_becomes_arguments_of_the_call(dialect, given, arguments):
    assert call_arguments(given, dialect) == arguments


def test_two_length_limits_that_differ_are_refused():
    with pytest.raises(ValueError, match="max_tokens and n_predict both set"):
        call_arguments({"max_tokens": 1, "n_predict": 2})


@pytest.mark.parametrize(
    ("name", "temperature", "top_p", "top_k"),
    [
        ("factual", 0, 1, 0),
        ("code", 0.2, 0.95, 0),
        ("summarization", 0.4, 0.9, 0),
        ("chat", 0.7, 0.9, 0),
        ("creative", 1, 0.95, 0),
        ("brainstorm", 1, 0.98, 0),
        ("reasoning", 0.6, 0.95, 20),
    ],
)
def test_a_preset_has_its_documented_settings(name, temperature, top_p, top_k):
    expected = SamplingConfig(temperature=temperature, top_p=top_p, top_k=top_k)
    assert SamplingConfig.preset(name) == expected


def test_a_misspelt_preset_gets_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'summarization'"):
        SamplingConfig.preset("summarisation")


@pytest.mark.parametrize(
    ("dialect", "idle"),
    [
        ("llama.cpp", {"dry_allowed_length": 0}),
        ("llama.cpp", {"xtc_threshold": 1.5, "xtc_probability": -1}),
        ("llama.cpp", {"mirostat_tau": -1, "dynatemp_exponent": -1}),
        ("vllm", {"response_format": {"type": "text", "json_schema": None}}),
        ("vllm", {"tool_choice": "none", "include_stop_str_in_output": False}),
        ("transformers", {"top_p": 1.5, "typical_p": 1.5, "no_repeat_ngram_size": -1}),
    ],
)
def test_a_value_that_the_library_passes_over_changes_nothing(dialect, idle):
    assert SamplingConfig.from_dict(idle, dialect) == SamplingConfig.from_dict({}, dialect)


def test_llama_cpp_switches_a_share_above_one_off():
    assert SamplingConfig.from_dict({"top_p": 1.5}, "llama.cpp").top_p == 1
    with pytest.raises(ValueError, match="dry_allowed_length must be at least 1"):
        SamplingConfig.from_dict({"dry_allowed_length": 0, "dry_multiplier": 1}, "llama.cpp")


@pytest.mark.parametrize(
    ("dialect", "key", "value"),
    [
        ("vllm", "include_stop_str_in_output", True),
        ("vllm", "truncate_prompt_tokens", 100),
        ("vllm", "tool_choice", "required"),
        ("openai", "tool_choice", {"type": "function", "function": {"name": "f"}}),
        ("llama.cpp", "t_max_predict_ms", 100),
    ],
)
def test_what_would_change_the_result_in_another_way_is_refused(dialect, key, value):
    with pytest.raises(ValueError, match=f"{key}=.* changes the"):
        SamplingConfig.from_dict({key: value}, dialect)


def test_a_server_takes_what_a_request_leaves_out_from_the_model(tmp_path):
    stored = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "typical_p": 0.5}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))

    def read(request, dialect):
        filled = pydecode.dialects.with_model_defaults(request, dialect, tmp_path)
        return SamplingConfig.from_dict(filled, dialect)

    request = {"temperature": None, "extra_body": {"top_k": 5}}
    own = {"temperature": 0.6, "top_k": 5}
    assert read(request, "vllm") == SamplingConfig(**VLLM | own, repetition_penalty=1.1)
    # llama.cpp's converter knows that penalty only as penalty_repeat.
    assert read(request, "llama.cpp") == SamplingConfig(**LLAMA | own)
    with pytest.raises(ValueError, match=r"one of 'vllm', 'llama\.cpp'"):
        read({}, "openai")


SCHEMA = {"type": "integer"}
LOOPS = {"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 3}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": SCHEMA},
                }
            },
            {"json_schema": SCHEMA},
        ),
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "text", "json_schema": None}}, {}),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        ({"json_schema": {}}, {"json_schema": {}}),
        ({"extra_body": {"guided_json": '{"type": "integer"}'}}, {"json_schema": SCHEMA}),
        ({"guided_regex": "12"}, {"regex": "12"}),
        ({"guided_choice": ["1", "2"]}, {"choices": ["1", "2"]}),
        ({"structured_outputs": {"regex": "a+", "json": None, "grammar": None}}, {"regex": "a+"}),
        (
            {"repetition_detection": LOOPS | {"min_pattern_size": 0}},
            {"repetition_detection": LOOPS},
        ),
        ({"repetition_detection": dict.fromkeys(LOOPS, 0)}, {}),
        ({"choices": ["1"], "text": "a"}, {"choices": ["1"]}),
        ({"regex": "12"}, {"regex": "12"}),
    ],
)
def test_structured_output_and_loop_detection_go_to_the_call(given, expected):
    for dialect in ("openai", "vllm", "llama.cpp"):
        assert SamplingConfig.from_dict(given, dialect) == SamplingConfig.from_dict({}, dialect)
        assert pydecode.dialects.call_arguments(given, dialect) == expected


def test_a_request_with_two_grammars_is_refused():
    with pytest.raises(ValueError, match="Keep one"):
        pydecode.dialects.call_arguments({"guided_regex": "a", "json_schema": {}}, "vllm")


@pytest.mark.parametrize("key", ["structured_outputs", "guided_decoding", "response_format"])
@pytest.mark.parametrize("empty", ["", [], {}, "{}"])
def test_an_empty_request_for_structure_is_none(key, empty):
    assert SamplingConfig.from_dict({key: empty}, "vllm") == SamplingConfig.from_dict({}, "vllm")
    assert pydecode.dialects.call_arguments({key: empty}, "vllm") == {}


TOOL = {"name": "add", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": TOOL}]


def for_template(**variables):
    return {"chat_template_kwargs": variables}


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ({"num_beams": "4", "length_penalty": 2}, {"num_beams": 4, "length_penalty": 2}),
        ({"num_beams": 2, "do_sample": True}, {"num_beams": 2, "do_sample": True}),
        ({"num_beams": 1, "do_sample": True, "early_stopping": "False"}, {}),
        ({"max_length": 9, "max_new_tokens": 4}, {"max_new_tokens": 4}),
        ({"token_healing": True, "replacement": 0}, {"token_healing": True, "replacement": False}),
        ({"regex": "", "negative_prompt": "", "guidance_scale": ""}, {}),
        ({"logprobs": True, "top_logprobs": 3}, {"logprobs": "raw", "top_logprobs": 3}),
        ({"logprobs": 1}, {"logprobs": "raw", "top_logprobs": 1}),
        ({"logprobs": 0}, {"logprobs": "raw"}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"n_probs": 2, "post_sampling_probs": True}, {"logprobs": "processed", "top_logprobs": 2}),
        ({"reasoning_budget_end_tag": "]"}, {"thinking_end": "]"}),
        ({"tools": TOOLS, "tool_choice": "auto"}, for_template(tools=TOOLS)),
        ({"tools": [{"type": "function", **TOOL}]}, for_template(tools=TOOLS)),
        ({"functions": [TOOL], "function_call": "auto"}, for_template(tools=TOOLS)),
        ({"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False}, {}),
        (
            {"reasoning": {"effort": "low", "summary": "auto"}, "extra_body": for_template(a=1)},
            for_template(reasoning_effort="low", a=1),
        ),
    ],
)
def test_the_options_of_a_call_are_read_under_each_of_their_names(given, arguments):
    assert call_arguments(given, "transformers") == arguments


@pytest.mark.parametrize(
    "given",
    [
        {"echo": True},
        {"suffix": "}"},
        {"prompt_logprobs": 0},
        {"function_call": {"name": "add"}},
        {"parallel_tool_calls": False, "tools": TOOLS},
        {"verbosity": "low"},
        {"text": {"verbosity": "high"}},
        {"text": {"colour": "red"}},
        {"reasoning": {"max_tokens": 9}},
        {"web_search_options": {}},
        {"previous_response_id": "r"},
        {"modalities": ["text", "audio"]},
        {"add_special_tokens": True, "messages": []},
        {"add_special_tokens": False, "prompt": "a"},
        {"lora": [{"id": 0, "scale": 1}]},
        {"max_time": 3},
        {"cache_implementation": "quantized"},
        {"max_length": 9},
        {"instructions": "Be brief."},
        {"logprobs": 2, "top_logprobs": 3},
        {"enable_thinking": True, **for_template(enable_thinking=False)},
    ],
    ids=str,
)
def test_a_key_that_no_call_can_honour_is_refused_by_name(given):
    with pytest.raises(ValueError, match="verbosity|" + next(iter(given))):
        call_arguments(given, "openai")


@pytest.mark.parametrize("dialect", ["pydecode", "openai", "vllm", "llama.cpp"])
def test_a_key_that_no_library_has_is_refused_unless_it_is_metadata(dialect):
    with pytest.raises(ValueError, match=r"'num_beam'. Did you mean 'num_beams'"):
        SamplingConfig.from_dict({"extra_body": {"num_beam": 4}}, dialect)
    noted = SamplingConfig.from_dict({"metadata": {"num_beam": 4}}, dialect)
    assert noted == SamplingConfig.from_dict({}, dialect)


def test_only_a_file_that_transformers_wrote_may_have_entries_of_its_own(tmp_path):
    path, settings = tmp_path / "generation_config.json", {"do_sample": True, "window": 6}
    path.write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="no setting 'window'"):
        SamplingConfig.load(path)
    path.write_text(json.dumps(settings | {"transformers_version": "4.31.0"}))
    assert SamplingConfig.load(path).temperature == 1


@pytest.mark.parametrize("name", ["settings.json", "generation_config.json"])
def test_a_file_gets_a_top_k_only_if_it_names_one_or_the_dialect_is_asked_for(tmp_path, name):
    (path := tmp_path / name).write_text('{"do_sample": true, "top_k": null}')
    assert SamplingConfig.load(path).top_k == 0
    assert SamplingConfig.load(path, dialect="transformers").top_k == 50
    path.write_text('{"do_sample": true, "top_k": 50}')
    assert SamplingConfig.load(path).top_k == 50


def test_every_key_of_transformers_is_decided_and_passes_at_its_default():
    stock = pytest.importorskip("transformers").GenerationConfig().to_dict()
    assert call_arguments(stock, "transformers").keys() <= {"num_return_sequences"}
    assert stock.keys() <= {*KNOWN, *SamplingConfig().to_dict(), "sequence_bias"}


def test_no_key_is_in_two_tables_but_those_that_only_a_call_can_take():
    tables = [ACTING, LACKING, LACKING_IN_CALL, IDLE, SamplingConfig().to_dict()]
    counts = collections.Counter(key for table in tables for key in table)
    twice = {key for key, count in counts.items() if count > 1}
    assert twice == {"guidance_scale", "encoder_no_repeat_ngram_size"}


def test_a_default_passes_in_any_dialect_and_adds_nothing_to_the_call():
    defaults = {"min_tokens": 0, "stop_token_ids": [], "repeat_penalty": 1, "n": 3, "best_of": 3}
    assert SamplingConfig.from_dict(defaults, "openai") == SamplingConfig(**VLLM)
    assert call_arguments(VLLM_PARAMS, "vllm") == {"num_return_sequences": 1, "max_new_tokens": 16}
