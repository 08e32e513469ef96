import pytest
import torch
import transformers

import pydecode
from pydecode import hf
from tests.hf import vocabularies
from tests.hf.text.models import continuation, random_model, scripted_model

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=[vocabularies.byte_level, vocabularies.sentencepiece])
def tokenizer(request):
    return request.param()


def run_both(model, tokenizer, prompt="Hello", **options):
    [[result]] = hf.complete(model, tokenizer, prompt, **options)
    pieces = list(hf.stream_text(model, tokenizer, prompt, **options))
    assert "".join(pieces) == result.text
    return result, pieces


def tokens_of(model, tokenizer, *config, **options):
    options = {"max_new_tokens": 12, "eos_token_id": None} | options
    return hf.complete(model, tokenizer, "Hello", *config, **options)[0][0].tokens


def loop_tokens(model, tokenizer, **settings):
    prompts = [tokenizer.encode("Hello")]
    return pydecode.generate(hf.Model(model), prompts, max_new_tokens=12, **settings)[0][0].tokens


def test_a_stop_string_split_over_tokens_ends_the_text_and_is_never_streamed(tokenizer):
    model = scripted_model(tokenizer, " world", "EN", "D!", " cat")
    result, pieces = run_both(model, tokenizer, stop="END")
    assert (pieces, result.finish_reason, len(result.tokens)) == ([" world"], "stop", 3)


def test_text_held_for_a_stop_string_is_released_when_it_does_not_come(tokenizer):
    model = scripted_model(tokenizer, "EN", " cat", "EN", "</s>")
    result, pieces = run_both(model, tokenizer, stop=["END"])
    assert (pieces, result.finish_reason) == (["EN cat", "EN"], "eos")


def test_a_stop_string_does_not_match_the_prompt(tokenizer):
    model = scripted_model(tokenizer, "D!", "</s>")
    assert run_both(model, tokenizer, "EN", stop=["END", "EN"])[0].text == "D!"


def test_a_special_token_works_as_a_stop_string(tokenizer):
    model = scripted_model(tokenizer, " cat", "<turn>", " the", "</s>")
    result, _ = run_both(model, tokenizer, stop="<turn>")
    assert (result.text, result.finish_reason) == (" cat", "stop")
    assert run_both(model, tokenizer)[0].text == " cat the"
    assert run_both(model, tokenizer, skip_special_tokens=False)[0].text == " cat<turn> the"


def test_every_kind_of_stop_ends_a_row(tokenizer):
    model = scripted_model(tokenizer, " world", " the", " cat", "</s>", stop_strings=["cat"])

    def text(**options):
        return run_both(model, tokenizer, **options)[0].text

    assert text() == " world the "
    assert text(stop=[]) == " world the cat"
    assert text(stop_strings="the") == " world "
    assert text(stop=["cat", continuation(tokenizer, " the")]) == " world the"
    assert text(stop_fn=lambda prompt, tokens: len(tokens) == 1) == " world"


def test_a_stop_fn_names_its_reason_and_the_text_keeps_its_last_token(tokenizer):
    def stop_fn(prompt, tokens, row):
        return len(row.logprobs) == 2 and "<b>enough</b>"

    model = scripted_model(tokenizer, " world", " the", " cat", "</s>")
    result, _ = run_both(model, tokenizer, stop_fn=stop_fn)
    assert (result.text, result.finish_reason) == (" world the", "<b>enough</b>")
    assert result.logprobs is None
    assert "&lt;b&gt;enough" in result.to_html()


def test_a_split_emoji_comes_whole_and_a_real_replacement_character_at_once(tokenizer):
    model = scripted_model(tokenizer, "😀", "😀", "\ufffd", " cat", "</s>")
    assert run_both(model, tokenizer)[1] == ["😀", "😀", "\ufffd", " cat"]


def test_a_character_cut_by_the_length_limit_is_left_out(tokenizer):
    model = scripted_model(tokenizer, " cat", "日")
    assert run_both(model, tokenizer, max_new_tokens=3)[0].text == " cat"


def test_the_stream_runs_the_model_only_as_pieces_are_taken(tokenizer):
    model = scripted_model(tokenizer, " world", " cat", "</s>")
    assert next(hf.stream_text(model, tokenizer, "Hello")) == " world"
    assert len(model.read) == 1


@pytest.mark.parametrize("end", ["</s>", "!"])
@pytest.mark.parametrize("config", [None, pydecode.SamplingConfig(temperature=0)])
def test_the_eos_of_the_model_and_of_the_tokenizer_both_end_the_text(tokenizer, end, config):
    model = scripted_model(tokenizer, " cat", end, eos_token_id=continuation(tokenizer, "!"))
    result, _ = run_both(model, tokenizer, config=config)
    assert (result.text, result.finish_reason, len(result.tokens)) == (" cat", "eos", 2)


def test_an_eos_keyword_replaces_all_others(tokenizer):
    model = scripted_model(tokenizer, " cat", "</s>", " the", "!")
    result, _ = run_both(model, tokenizer, eos_token_id=continuation(tokenizer, "!"))
    assert result.text == " cat the"


@pytest.mark.parametrize(
    ("prompt", "options", "read"),
    [
        ("Hello", {}, "<s>Hello"),
        ("", {}, "<s>"),
        ("<s>Hello", {}, "<s>Hello"),
        (HELLO, {}, "<s><turn>user:Hello<turn>assistant:"),
        ("Hello", {"chat": True}, "<s><turn>user:Hello<turn>assistant:"),
        (HELLO, {"chat_template_kwargs": {"speaker": "cat"}}, "<s><turn>user:Hello<turn>cat:"),
        (HELLO, {"chat_template_kwargs": {"add_generation_prompt": False}}, "<s><turn>user:Hello"),
        (
            [*HELLO, {"role": "assistant", "content": "I"}],
            {},
            "<s><turn>user:Hello<turn>assistant:I",
        ),
    ],
)
def test_the_model_reads_the_prompt_with_one_bos(prompt, options, read):
    tokenizer = vocabularies.byte_level()
    tokenizer.chat_template = vocabularies.TEMPLATE
    model = scripted_model(tokenizer, "</s>")
    hf.complete(model, tokenizer, prompt, **options)
    assert tokenizer.decode(model.read[0]) == read


def test_sentencepiece_keeps_the_first_space_of_a_continuation_but_not_of_an_answer():
    tokenizer = vocabularies.sentencepiece()
    tokenizer.chat_template = vocabularies.TEMPLATE
    model = scripted_model(tokenizer, " world", " cat", "</s>")
    prefilled = [*HELLO, {"role": "assistant", "content": "Hello"}]
    results = hf.complete(model, tokenizer, ["Hello", HELLO, prefilled, ""])
    assert [result.text for [result] in results] == [" world cat", "world cat"] * 2


@pytest.mark.parametrize(
    ("generation", "options", "expected"),
    [
        ({"temperature": 3.0, "top_p": 0.6}, {}, {"temperature": 0}),
        (
            {"temperature": 3.0},
            {"repetition_penalty": 9},
            {"temperature": 0, "repetition_penalty": 9},
        ),
        ({"temperature": 3.0, "top_k": 9}, {"seed": 1}, {"temperature": 3, "top_k": 9}),
        ({"temperature": 3.0}, {"seed": 1}, {"temperature": 3}),
        ({"temperature": 3.0, "top_k": 9}, {"seed": 1, "top_k": 0}, {"temperature": 3}),
        ({"do_sample": True, "top_k": 9}, {"seed": 1, "top_p": 0.5}, {"top_k": 9, "top_p": 0.5}),
        ({"do_sample": True}, {"do_sample": False}, {"temperature": 0}),
        ({"do_sample": True}, {"temperature": 0}, {"temperature": 0}),
        ({"no_repeat_ngram_size": 1}, {}, {"temperature": 0, "no_repeat_ngram_size": 1}),
    ],
)
def test_options_are_laid_over_the_models_generation_config(generation, options, expected):
    tokenizer = vocabularies.byte_level()
    model = random_model(tokenizer, **generation)
    assert tokens_of(model, tokenizer, **options) == loop_tokens(
        model, tokenizer, seed=1, **expected
    )


@pytest.mark.parametrize("options", [{"top_p": 0.99}, {"do_sample": True}])
def test_a_stage_turns_sampling_on_without_a_seed(options):
    tokenizer = vocabularies.byte_level()
    model = random_model(tokenizer, temperature=50.0)
    assert tokens_of(model, tokenizer, **options) != tokens_of(model, tokenizer, **options)


def test_a_config_replaces_the_models_own():
    tokenizer = vocabularies.byte_level()
    model = random_model(tokenizer, top_k=2, no_repeat_ngram_size=1)
    tokens = tokens_of(model, tokenizer, pydecode.SamplingConfig(temperature=2), seed=1)
    assert tokens == loop_tokens(model, tokenizer, seed=1, temperature=2)


@pytest.mark.parametrize(
    ("generation", "length"), [({}, 256), ({"max_new_tokens": 5}, 5), ({"max_length": 9}, 7)]
)
def test_the_default_length_is_the_models_own(generation, length):
    tokenizer = vocabularies.byte_level()
    model = random_model(tokenizer, **generation)
    assert len(tokens_of(model, tokenizer, max_new_tokens=None)) == length


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_each_prompt_of_a_batch_gets_the_samples_that_it_gets_alone(tokenizer, model_type):
    model = random_model(tokenizer, model_type)
    prompts = ["Hello world, the cat", "é"]
    options = {"seed": 3, "num_return_sequences": 3, "max_new_tokens": 12, "stop": [*"abcdefgh"]}
    results = hf.complete(model, tokenizer, prompts, **options)
    assert results == [hf.complete(model, tokenizer, prompt, **options)[0] for prompt in prompts]
    assert len({result.text for result in results[0]}) > 1


def test_token_ids_are_continued_as_they_are(tokenizer):
    model = random_model(tokenizer)
    options = {"max_new_tokens": 8, "seed": 0, "eos_token_id": None, "logprobs": "raw"}
    ids = tokenizer.encode("Hello")
    assert run_both(model, tokenizer, ids, **options) == run_both(model, tokenizer, **options)

    by_letter = [ids[0], *tokenizer.convert_tokens_to_ids(list("Hello"))]
    [[expected]] = pydecode.generate(hf.Model(model), [by_letter], **options)
    with hf.Engine(model, tokenizer) as engine:
        [[of_text], [of_ids]] = engine.complete(["Hello", by_letter], **options)
        assert engine.complete(torch.tensor([by_letter]), **options) == [[of_ids]]
    assert of_ids.tokens == expected.tokens != of_text.tokens


def test_no_prompts_give_no_results(tokenizer):
    assert hf.complete(random_model(tokenizer), tokenizer, []) == []


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (5, {}, TypeError, "prompts must be text"),
        ([[5.5, 6]], {}, TypeError, "a prompt must be text or a list of chat messages"),
        ([5, 6], {"chat": True}, ValueError, "is token ids, which take no chat template"),
        ([5, 10**6], {}, ValueError, "outside the model's vocabulary"),
        ([5, -1, 6], {}, ValueError, "negative id between its tokens"),
        ([{"content": "Hello"}], {}, ValueError, "needs 'role' and 'content'"),
        (HELLO, {}, ValueError, "no chat template"),
        ("Hello", {"chat_template_kwargs": {"tools": []}}, ValueError, "no effect on plain text"),
        ("Hello", {"stop": ["END", ""]}, ValueError, "must not be empty"),
        ("Hello", {"stop": 5}, TypeError, "stop must be a string"),
        ("Hello", {"top_p": 90}, ValueError, "top_p must be between 0 and 1"),
        ("Hello", {"temprature": 1}, TypeError, "temperature"),
        (["a", "b"], {}, ValueError, "one prompt, got 2"),
        ("Hello", {"num_return_sequences": 2}, ValueError, "must be 1"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_piece(prompt, options, error, message):
    tokenizer = vocabularies.byte_level()
    with pytest.raises(error, match=message):
        hf.stream_text(random_model(tokenizer), tokenizer, prompt, **options)


def load(name, loader=transformers.AutoModelForCausalLM):
    model = loader.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "loader", "prompts"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", ["The capital of France is", "I"]),
        (
            "google-t5/t5-small",
            "AutoModelForSeq2SeqLM",
            ["translate English to German: The house is big.", "translate English to French: Hi"],
        ),
    ],
)
def test_greedy_text_of_a_real_model_equals_that_of_transformers(name, loader, prompts):
    model, tokenizer = load(name, getattr(transformers, loader))
    results = hf.complete(model, tokenizer, prompts, max_new_tokens=12)
    for prompt, [result] in zip(prompts, results, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        skip = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        expected = model.generate(**inputs, max_new_tokens=12)[0, skip:].tolist()
        assert result.tokens == expected
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.models
def test_a_real_chat_model_answers_as_under_transformers():
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    expected = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    [[result]] = hf.complete(model, tokenizer, messages, max_new_tokens=12)
    assert result.tokens == expected.tolist()
    assert (result.text, result.finish_reason) == ("The capital of France is Paris.", "eos")
