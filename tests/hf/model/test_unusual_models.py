"""Models that transformers runs, though they are wrapped, offloaded or oddly configured."""

import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from tests.evaluate import runs
from tests.hf import vocabularies
from tests.hf.dropin.compare import VERSION
from tests.hf.tiny import tiny_model
from tests.hf.work import reads

PROMPTS = ["Hello #x cat", "no call", "the cat #x"]


def assert_stock_tokens(model, tokenizer, prompts=PROMPTS, **options):
    options["max_new_tokens"] = 8
    results = hf.complete(model, tokenizer, prompts, **options)
    for prompt, [found] in zip(prompts, results, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        start = 1 if model.config.is_encoder_decoder else ids.shape[1]
        assert found.tokens == model.generate(input_ids=ids, **options)[0, start:].tolist()
    return results


def assert_own_logprobs(model, tokenizer):
    for prompt, found in zip(PROMPTS, evaluate.score(model, tokenizer, PROMPTS, "12"), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt + "12")])
        own = model(input_ids=ids).logits[0, -3:-1].log_softmax(-1).gather(1, ids[:, -2:].T)
        assert found.logprobs == pytest.approx(own[:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "olmoe"], ids=["tested", "probed"])
def test_an_activated_lora_acts_from_its_invocation_on(model_type):
    peft = pytest.importorskip("peft")
    base, tokenizer = runs.tiny_parts(model_type)
    without = hf.complete(base, tokenizer, PROMPTS, max_new_tokens=8)
    invocation = tokenizer.encode("#x", add_special_tokens=False)
    adapter = {"target_modules": ["v_proj"], "init_lora_weights": False, "lora_alpha": 64}
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=invocation, **adapter)
    model = peft.get_peft_model(base, config).eval()
    results = assert_stock_tokens(model, tokenizer)
    assert [one == other for one, other in zip(results, without, strict=True)] == [
        False,
        True,
        False,
    ]
    assert_own_logprobs(model, tokenizer)


@pytest.mark.parametrize("first", ["cpu", "disk"])
def test_offloaded_layers_are_fetched(first, tmp_path):
    pytest.importorskip("accelerate")
    model, tokenizer = runs.tiny_parts("llama")
    model.save_pretrained(tmp_path)
    places = {"model.embed_tokens": first, "lm_head": "disk", "model.layers": "disk"}
    places |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    offloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert offloaded.lm_head.weight.is_meta
    assert_own_logprobs(offloaded, tokenizer)
    assert hf.complete(offloaded, tokenizer, PROMPTS, max_new_tokens=8) == assert_stock_tokens(
        model, tokenizer
    )


def test_stored_ids_that_the_model_cannot_give_are_passed_over():
    model, tokenizer = runs.tiny_parts(eos_token_id=50256, bos_token_id=50256)
    model.generation_config.suppress_tokens = [5, 50256]
    assert_stock_tokens(model, tokenizer)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_stored_ban_on_the_prompts_ngrams_acts_and_can_be_lifted(size, beams):
    model, tokenizer = runs.tiny_parts("blenderbot")
    model.final_logits_bias[0, tokenizer.convert_tokens_to_ids("x")] = 20
    model.generation_config.encoder_no_repeat_ngram_size = size
    banned = assert_stock_tokens(model, tokenizer, ["axxx", "b"], num_beams=beams)
    lifted = {"encoder_no_repeat_ngram_size": 0, "num_beams": beams}
    assert assert_stock_tokens(model, tokenizer, ["axxx", "b"], **lifted)[0] != banned[0]


def test_each_fix_for_a_stored_setting_that_only_transformers_has_works(tmp_path):
    model, tokenizer = runs.tiny_parts("bart")
    expected = hf.complete(model, tokenizer, "a", max_new_tokens=4)
    model.generation_config.encoder_repetition_penalty = 2.0
    with pytest.raises(ValueError, match=r"as a config .* encoder_repetition_penalty=None"):
        hf.complete(model, tokenizer, "a")
    lifted = {"max_new_tokens": 4, "encoder_repetition_penalty": None}
    assert hf.complete(model, tokenizer, "a", **lifted) == expected
    evaluate.run(["a"], model, tmp_path / "out", tokenizer=tokenizer, **lifted)
    assert runs.read(tmp_path / "out")[0]["tokens"] == expected[0][0].tokens
    assert hf.complete(model, tokenizer, "a", pydecode.SamplingConfig(), max_new_tokens=1)


@pytest.mark.parametrize("model_type", ["llama", "bloom", "t5"])
def test_two_open_streams_of_one_model_each_give_their_own_tokens(model_type):
    model = hf.Model(tiny_model(model_type))

    def stream(prompt):
        return pydecode.stream(model, [prompt], max_new_tokens=6, seed=0)

    prompts = [5, 6, 7], [20, 9]
    together = zip(*zip(*map(stream, prompts), strict=True), strict=True)
    assert list(map(list, together)) == [list(stream(prompt)) for prompt in prompts]


def test_a_subclass_that_has_one_set_of_rows_says_when_it_has_lost_them():
    class Halved(hf.Model):
        def advance(self, tokens, parents=None):
            return super().advance(tokens, parents) / 2

    model = Halved(tiny_model("llama"))
    first, second = (pydecode.stream(model, [[token]], max_new_tokens=3) for token in (5, 6))
    next(first), next(second)
    with pytest.raises(RuntimeError, match="a Model of its own"):
        next(first)


def test_nan_logits_off_the_cpu_are_the_cpus_error():
    from pydecode.hf._model.text_scores import from_logits

    class Elsewhere(torch.Tensor):
        is_cpu = False

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    logits = torch.tensor([[0.0, 1.0], [0.0, torch.nan]]).as_subclass(Elsewhere)
    with pytest.raises(pydecode.LogitsError, match="row 1 has a NaN logit"):
        from_logits(logits, torch.tensor([0, 0]), 1.0)


@pytest.mark.models
def test_a_vllm_request_gives_the_text_that_vllm_defines():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def texts(**request):
        request |= {"temperature": 0, "max_tokens": 12}
        call = model, tokenizer, "1, 2, 3, 4,", pydecode.SamplingConfig.from_dict(request, "vllm")
        options = pydecode.dialects.call_arguments(request, "vllm")
        return {hf.complete(*call, **options)[0][0].text, "".join(hf.stream_text(*call, **options))}

    assert texts(min_tokens=7, stop=[","]) == texts(min_tokens=6, stop=[","]) == {" 5, 6, 7, 8"}
    assert texts(min_tokens=5, stop=[","]) == {" 5, 6, 7"}
    assert texts(min_tokens=4, stop=["6, 7", "5,"]) == {" 5, "}


def test_a_request_that_keeps_special_tokens_gets_them(tmp_path):
    model, tokenizer = runs.tiny_parts()
    request = {"logit_bias": {"4": 100}, "max_tokens": 2, "skip_special_tokens": False}
    config = pydecode.SamplingConfig.from_dict(request, "vllm")
    options = pydecode.dialects.call_arguments(request, "vllm")
    assert hf.complete(model, tokenizer, "a", config, **options)[0][0].text == "<turn><turn>"
    evaluate.run([{"prompt": "a", **request}], model, tmp_path / "out", tokenizer=tokenizer)
    assert runs.read(tmp_path / "out")[0]["text"] == "<turn><turn>"


def test_a_stored_ban_on_eos_alone_is_passed_over():
    model, tokenizer = runs.tiny_parts("bart")
    model.final_logits_bias[0, 2] = 20
    model.generation_config.bad_words_ids = [[2], [7]]
    assert assert_stock_tokens(model, tokenizer)[0][0].tokens == [2]


@pytest.mark.skipif(VERSION < (5,), reason="transformers 4 cannot run such a Marian model")
def test_a_decoder_may_have_a_larger_vocabulary_than_its_encoder():
    tokenizer = runs.tiny_parts()[1]
    sizes = {"vocab_size": len(tokenizer), "decoder_vocab_size": 400}
    model = tiny_model("marian", **sizes, share_encoder_decoder_embeddings=False)
    model.final_logits_bias[0, 399] = 20
    assert assert_stock_tokens(model, tokenizer)[0][0].tokens[0] == 399
    assert evaluate.score(model, tokenizer, "a", [399, 399])[0].is_greedy


def test_a_folder_with_an_adapter_alone_runs_and_a_switch_of_adapters_is_noticed(tmp_path):
    peft = pytest.importorskip("peft")
    folder = runs.save_tiny_model(tmp_path / "base", model_type="llama")
    base, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        runs.tiny_parts()[1],
    )
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    evaluate.run(PROMPTS, tmp_path / "adapter", tmp_path / "loaded", max_new_tokens=8)
    options = {"tokenizer": tokenizer, "max_new_tokens": 8}
    evaluate.run(PROMPTS, model, tmp_path / "given", **options)
    assert runs.tokens(tmp_path / "loaded") == runs.tokens(tmp_path / "given")
    with model.disable_adapter(), pytest.raises(ValueError, match=r"adapters was \['default'\]"):
        evaluate.run(PROMPTS, model, tmp_path / "given", **options)


def test_text_after_token_ids_gets_no_space_that_it_does_not_have():
    tokenizer = vocabularies.sentencepiece()
    model = tiny_model("llama", vocab_size=len(tokenizer))
    [found] = evaluate.score(model, tokenizer, [tokenizer.encode("Hello")], "EN")
    assert tokenizer.convert_ids_to_tokens(found.tokens) == ["EN"]


@pytest.mark.parametrize("model_type", ["llama", "bloom", "t5"])
@pytest.mark.parametrize("call", ["complete", "run", "score"])
def test_a_long_prompt_does_not_make_the_short_ones_as_long(model_type, call, tmp_path):
    model, tokenizer = runs.tiny_parts(model_type, max_position_embeddings=2048)
    prompts = ["x" * 1500, *map(str, range(31))]
    with reads(model) as counts:
        if call == "run":
            evaluate.run(prompts, model, tmp_path / "out", tokenizer=tokenizer, max_new_tokens=1)
        elif call == "score":
            evaluate.score(model, tokenizer, prompts, "y", batch_size=32)
        else:
            hf.complete(model, tokenizer, prompts, max_new_tokens=1)
    assert 1500 < sum(counts) < 3200
