"""Structured output, guidance, token healing and users' own models, on tiny transformers models."""

import json
import re
import sys

import jsonschema
import numpy as np
import pytest
import torch
import transformers

import pydecode
from pydecode import hf
from tests import oracle
from tests.hf import vocabularies
from tests.hf.tiny import tiny_model, uncached_logits
from tests.rows.stages import tiring

SCHEMA = {
    "type": "object",
    "properties": {
        "z": {"enum": ["é", 'a"b', " cat"]},
        "a": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["z", "a"],
    "additionalProperties": False,
}
PROMPTS = ["Hello", "the cat the cat", "é"]


@pytest.fixture(scope="module", params=[vocabularies.byte_level, vocabularies.sentencepiece])
def tokenizer(request):
    return request.param()


def random_model(tokenizer, model_type="llama", **sizes):
    """Return one with more logits than the tokenizer has tokens, as many models have."""
    sizes |= {"vocab_size": len(tokenizer) + 40, "max_position_embeddings": 128}
    return tiny_model(model_type, **sizes)


@pytest.fixture(scope="module")
def model(tokenizer):
    return random_model(tokenizer)


def complete(model, tokenizer, prompts=PROMPTS, **options):
    found = hf.complete(model, tokenizer, prompts, **{"max_new_tokens": 60} | options)
    return [result for results in found for result in results]


SEARCHES = [
    {},
    {"seed": 0, "num_return_sequences": 4, "batch_size": 5},
    {"num_beams": 3, "num_return_sequences": 3},
    {"seed": 0, "num_return_sequences": 3, "replacement": False},
    {"seed": 0, "guidance_scale": 2.0, "num_return_sequences": 2},
]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
def test_every_result_fits_its_schema_on_every_runner(model, tokenizer, search):
    results = complete(model, tokenizer, json_schema=SCHEMA, **search)
    assert len(results) == 3 * search.get("num_return_sequences", 1)
    for result in results:
        assert result.finish_reason == "eos"
        jsonschema.validate(found := json.loads(result.text), SCHEMA)
        assert list(found) == ["z", "a"]
    padded = complete(model, tokenizer, json_schema=json.dumps(SCHEMA), runner="plain", **search)
    assert [one.tokens for one in padded] == [one.tokens for one in results]


def test_each_prompt_may_have_its_own_grammar_or_none(model, tokenizer):
    choices = ["a.b", 'q"\\', "😀\n", "a", "\x7f"]
    options = {"seed": 0, "num_return_sequences": 30, "temperature": 50.0, "max_new_tokens": 12}
    grammars = {"regex": [r"[0-9]{2,3}x?", None, None], "choices": [None, choices, None]}
    digits, chosen, free = hf.complete(model, tokenizer, PROMPTS, **grammars, **options)
    assert all(re.fullmatch(r"[0-9]{2,3}x?", result.text) for result in digits)
    assert {result.text for result in chosen} == set(choices)
    assert free == hf.complete(model, tokenizer, PROMPTS[2], **options)[0]


def test_a_grammar_is_a_mask_under_the_callers_own(model, tokenizer):
    """Against a mask that is worked out from the regex alone."""
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    if tokenizer.convert_tokens_to_ids("<0x30>") not in (None, tokenizer.unk_token_id, 3):
        digits += tokenizer.convert_tokens_to_ids([f"<0x3{n}>" for n in range(10)])
    own = np.arange(len(tokenizer) + 40) != digits[7]
    options = {"seed": 0, "kept_tokens": True, "top_k": 0, "mask_fn": lambda *_: own}
    for result in complete(model, tokenizer, regex="[0-9]{1,3}", eos_token_id=[2, 4], **options):
        allowed = sorted(set(digits) - {digits[7]})
        expected = [allowed, [2, 4, *allowed], [2, 4, *allowed], [2, 4]]
        assert [ids.tolist() for ids in result.kept_tokens] == expected[: len(result.tokens)]


def test_a_text_that_is_cut_says_so_and_a_forced_bos_comes_first(tokenizer):
    model = random_model(tokenizer, "bart")
    model.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=2)
    [cut], [whole] = (
        complete(model, tokenizer, "Hello", regex="[a-z]{6}", max_new_tokens=n) for n in (2, 9)
    )
    assert (cut.finish_reason, whole.finish_reason, whole.tokens[0]) == ("length", "eos", 0)
    assert re.fullmatch("[a-z]{6}", whole.text)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}, {"do_sample": True, "seed": 0}], ids=str)
def test_generate_and_the_stand_in_take_a_schema_with_a_tokenizer(model, tokenizer, search):
    ids, search = tokenizer("Hello").input_ids, {"do_sample": False} | search
    [expected] = complete(model, tokenizer, "Hello", json_schema=SCHEMA, top_k=0, **search)
    options = {"json_schema": SCHEMA, "tokenizer": tokenizer, "max_new_tokens": 60, **search}
    [[found]] = pydecode.generate(hf.Model(model), [ids], **options)
    assert found.tokens == expected.tokens
    scored = {"return_dict_in_generate": True, "output_scores": True, "top_k": 0}
    output = hf.generate(model, torch.tensor([ids]), **options, **scored)
    assert output.sequences[0, len(ids) :].tolist() == expected.tokens
    assert "num_beams" in search or output.scores[0].isfinite().sum() < 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "strin"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "{'type': 'string'}"}, "double quotes"),
        ({"json_schema": {"enum": [object()]}}, "only JSON"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": re.compile("a")}, r"\.pattern"),
        ({"choices": "yes"}, "list of texts"),
        ({"choices": []}, "empty"),
        ({"regex": ["a", "b"]}, "given for 2 rows"),
        ({"regex": "a", "choices": ["a"]}, "Keep one"),
        ({"regex": "a", "token_healing": True}, "Keep one"),
        ({"negative_prompt": "a"}, "without guidance_scale"),
        ({"negative_prompt": [1, 2], "guidance_scale": 2}, "text or chat messages"),
    ],
)
def test_bad_options_are_refused(model, tokenizer, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        complete(model, tokenizer, **options)


def test_a_missing_tokenizer_or_extra_is_named(model, tokenizer, monkeypatch):
    with pytest.raises(ValueError, match="needs tokenizer="):
        pydecode.generate(hf.Model(model), [[5]], max_new_tokens=1, regex="a")
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"\.\[structured\]"):
        complete(model, tokenizer, regex="a")


@pytest.mark.parametrize("negative", [None, "the world of the cat"])
@pytest.mark.parametrize("runner", ["packed", "plain"])
def test_guidance_gives_the_greedy_tokens_of_transformers(model, tokenizer, negative, runner):
    options = {"guidance_scale": 2.5, "repetition_penalty": 1.3, "max_new_tokens": 10}
    found = complete(model, tokenizer, negative_prompt=negative, runner=runner, **options)
    for prompt, result in zip(PROMPTS, found, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        other = negative and tokenizer(negative, return_tensors="pt").input_ids
        expected = model.generate(ids, negative_prompt_ids=other, **options)
        assert result.tokens == expected[0, ids.shape[1] :].tolist()
    assert found != complete(model, tokenizer, **options | {"guidance_scale": 1})


def test_a_models_own_guidance_applies_and_a_negative_text_follows_its_prompt_into_chat(tokenizer):
    model = random_model(tokenizer)
    chat = {"chat_template_kwargs": {"chat_template": vocabularies.TEMPLATE}, "max_new_tokens": 6}
    messages, negative = ([{"role": "user", "content": text}] for text in ("Hello", "cat"))
    expected = complete(
        model, tokenizer, messages, guidance_scale=3, negative_prompt=negative, **chat
    )
    plain = complete(model, tokenizer, messages, **chat)
    model.generation_config.guidance_scale = 3
    assert complete(model, tokenizer, messages, negative_prompt="cat", **chat) == expected != plain
    assert complete(model, tokenizer, messages, guidance_scale=None, **chat) == plain


@pytest.mark.filterwarnings("ignore:cache_mib")
@pytest.mark.parametrize(
    "search", [{"order": [tiring], "top_k": 0}, {"num_beams": 2, "do_sample": True}]
)
def test_rows_that_are_put_back_keep_their_guidance_grammar_and_state(model, tokenizer, search):
    options = {"guidance_scale": 1.5, "negative_prompt": "cat", "regex": "[a-z]{30}", "seed": 0}
    prompts = [f"{n} the" for n in range(6)]
    expected = complete(model, tokenizer, prompts, **options, **search)
    assert complete(model, tokenizer, prompts, cache_mib=0.04, **options, **search) == expected
    assert complete(model, tokenizer, prompts, batch_size=1, **options, **search) == expected


def test_guidance_sends_the_negative_prompt_to_an_encoder(tokenizer):
    model = random_model(tokenizer, "t5")
    options = {"guidance_scale": 3, "negative_prompt": "cat", "max_new_tokens": 5}
    [result] = complete(model, tokenizer, "Hello", **options)
    for n, token in enumerate(result.tokens):
        ids = tokenizer(["Hello", "cat"]).input_ids
        both = (uncached_logits(model, row, result.tokens[:n]).numpy() for row in ids)
        assert token == oracle.guided(*both, 3).argmax()


def test_healing_chooses_the_last_token_again_and_the_text_follows_the_prompt(model, tokenizer):
    options = {"seed": 0, "num_return_sequences": 20, "temperature": 50.0, "max_new_tokens": 3}
    options |= {"token_healing": True, "kept_tokens": True, "top_k": 0}
    results = complete(model, tokenizer, "the cat E", **options)
    longer = tokenizer.convert_tokens_to_ids("EN")
    for result in results:
        assert tokenizer.convert_ids_to_tokens(result.kept_tokens[0].tolist()) in (
            ["E", "EN"],
            ["EN", "E"],
        )
        assert len(result.kept_tokens[1]) > 200
        assert result.tokens[0] != longer or result.text.startswith("N")
    assert len({result.tokens[0] for result in results}) == 2

    forced = {"token_healing": True, "max_new_tokens": 1, "logprobs": "raw"}
    [result] = complete(model, tokenizer, "the cat E", logit_bias={longer: 99}, **forced)
    logits = uncached_logits(model, tokenizer("the cat ").input_ids, [])
    assert result.text == "N"
    assert result.logprob == pytest.approx(logits.log_softmax(-1)[longer].item(), abs=1e-4)
    forced = {"token_healing": True, "logit_bias": {longer: 99}, "max_new_tokens": 2}
    assert "".join(hf.stream_text(model, tokenizer, "the cat E", stop="E", **forced)) == "N"


def test_healing_leaves_a_new_turn_and_a_token_with_no_longer_one_alone(model, tokenizer):
    template = {"chat_template": vocabularies.TEMPLATE + "E"}
    for prompt, options in [
        ("Hello", {}),
        ("", {}),
        ("E", {"chat": True, "chat_template_kwargs": template}),
    ]:
        expected = complete(model, tokenizer, prompt, max_new_tokens=4, **options)
        assert (
            complete(model, tokenizer, prompt, max_new_tokens=4, token_healing=True, **options)
            == expected
        )


def test_complete_takes_a_contrastive_model_with_the_experts_settings(tokenizer):
    expert, amateur = random_model(tokenizer), random_model(tokenizer, "gpt2")
    expert.generation_config.max_new_tokens = 5
    model = pydecode.Contrastive(expert, amateur, beta=2)
    [[result]] = hf.complete(model, tokenizer, "Hello")
    assert len(result.tokens) == 5
    for n, token in enumerate(result.tokens):
        row = tokenizer("Hello").input_ids, result.tokens[:n]
        both = (uncached_logits(one, *row).numpy() for one in (expert, amateur))
        assert token == oracle.guided(*both, 3, 0.1).argmax()
    assert hf.complete(model, tokenizer, "Hello", runner="plain") == [[result]]


class Reversed(hf.Model):
    def start(self, prompts):
        return -super().start(prompts)


def test_complete_takes_any_model_and_gives_it_no_settings_of_transformers(model, tokenizer):
    def flat(rows):
        return np.zeros((len(rows), len(tokenizer)))

    [result] = complete(flat, tokenizer, "Hello", seed=0, kept_tokens=True, max_new_tokens=1)
    assert len(result.kept_tokens[0]) == len(tokenizer)
    with pytest.raises(ValueError, match="no effect on a model of your own"):
        complete(flat, tokenizer, runner="plain")
    [result] = complete(Reversed(model), tokenizer, "Hello", max_new_tokens=1)
    assert result.tokens == [uncached_logits(model, tokenizer("Hello").input_ids, []).argmin()]


def test_the_stand_in_runs_a_stage_with_state_and_ends_loops(model, tokenizer):
    ids = torch.tensor([tokenizer("Hello").input_ids])
    options = {"do_sample": True, "seed": 0, "top_k": 0, "max_new_tokens": 12}
    options |= {"num_return_sequences": 4, "logit_bias": {9: 16}, "order": [tiring]}
    options |= {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    expected = complete(model, tokenizer, "Hello", **options)
    assert {result.finish_reason for result in expected} >= {"repetition"}
    output = hf.generate(model, ids, return_dict_in_generate=True, output_scores=True, **options)
    for row, result in zip(output.sequences[:, ids.shape[1] :].tolist(), expected, strict=True):
        assert row == result.tokens + [1] * (len(row) - len(result.tokens))


@pytest.mark.parametrize("kind", ["llama", "bart"])
@pytest.mark.parametrize("search", [{"seed": 0, "temperature": 50.0}, {"num_beams": 40}], ids=str)
def test_a_grammar_allows_for_the_space_that_a_new_text_loses(kind, search):
    tokenizer, chat = vocabularies.sentencepiece(), {"chat": kind == "llama"}
    if kind == "llama":
        tokenizer.chat_template = vocabularies.TEMPLATE
    model = random_model(tokenizer, kind)
    options = {"num_return_sequences": 40, "top_k": 0, **search, **chat}
    for choice in ("cat", " cat"):
        results = complete(model, tokenizer, "Hello", choices=[choice], **options)
        assert {result.text for result in results} == {choice}
    [result] = complete(
        model, tokenizer, "Hello", choices=["cat"], kept_tokens=True, seed=0, **chat
    )
    first = tokenizer.convert_ids_to_tokens(result.kept_tokens[0].tolist())
    assert set(first) == {"▁cat", "c"}


def test_a_contrast_writes_what_a_grammar_asks_however_unlikely(model, tokenizer):
    contrast = pydecode.Contrastive(model, random_model(tokenizer, "gpt2"), alpha=1)
    for search in ({}, {"num_beams": 2}):
        [result] = complete(contrast, tokenizer, "Hello", choices=["yes", "no"], **search)
        assert result.text in ("yes", "no")


def test_healing_keeps_a_forced_eos(model, tokenizer):
    options = {"token_healing": True, "forced_eos_token_id": 2}
    found = (complete(model, tokenizer, "Hello E", max_new_tokens=n, **options) for n in (1, 3))
    assert [result.finish_reason for [result] in found] == ["length", "eos"]


def test_the_stand_ins_beams_heed_stopping_criteria_beside_loop_detection(model, tokenizer):
    def at_three_tokens(ids, scores, **others):
        return torch.full((len(ids),), ids.shape[1] >= 3)

    options = {"num_beams": 2, "max_new_tokens": 9}
    options["stopping_criteria"] = transformers.StoppingCriteriaList([at_three_tokens])
    options["repetition_detection"] = {"max_pattern_size": 1, "min_count": 20}
    assert hf.generate(model, torch.tensor([[5]]), **options).shape == (1, 3)


def test_complete_takes_an_object_that_can_be_called(tokenizer):
    class Flat:
        def __call__(self, rows):
            return np.eye(len(tokenizer))[[20] * len(rows)]

    assert complete(Flat(), tokenizer, "Hello", max_new_tokens=2)[0].tokens == [20, 20]


def test_the_schema_in_openais_wrapper_is_the_one_that_counts(model, tokenizer):
    wrapped = {"name": "x", "strict": True, "schema": SCHEMA}
    found, expected = (complete(model, tokenizer, json_schema=one) for one in (wrapped, SCHEMA))
    assert found == expected


def test_in_the_stand_in_a_grammar_comes_before_pythons_processors_and_shows_in_scores(
    model, tokenizer
):
    ids = torch.tensor([tokenizer("Hello").input_ids])
    options = {"regex": "[0-9]{3}", "tokenizer": tokenizer, "max_new_tokens": 4}
    mark = {"watermarking_config": transformers.WatermarkingConfig(), "top_k": 1}
    output = hf.generate(model, ids, do_sample=True, **mark, **options)
    assert re.fullmatch("[0-9]{3}", tokenizer.decode(output[0, -4:-1]))
    options |= {"output_scores": True, "return_dict_in_generate": True}
    one, two = (hf.generate(model, ids, num_beams=n, **options).scores[0][0] for n in (1, 2))
    assert one.isfinite().equal(two.isfinite())
    assert one.isfinite().sum() <= 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_shema": SCHEMA}, "Did you mean 'json_schema'"),
        ({"generator": 0}, "goes in seed"),
        ({"replacement": False, "length_penalty": 2}, "Leave out length_penalty"),
    ],
)
def test_a_wrong_option_is_told_its_fix(model, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        complete(model, tokenizer, **options)
