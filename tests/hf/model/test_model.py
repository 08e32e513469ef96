import copy

import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from pydecode.hf._model.support import CAUSAL_TYPES, ENCODER_DECODER_TYPES
from tests.hf.dropin.compare import tiny_tokenizer
from tests.hf.model.stepping import PARENTS, PROMPTS, assert_rows_are_as_if_alone
from tests.hf.tiny import CONTEXT, VOCAB, record_calls, tiny_model, uncached_logits

COVERED = sorted(CAUSAL_TYPES | ENCODER_DECODER_TYPES)


@pytest.mark.parametrize("model_type", COVERED)
def test_covered_types_give_each_row_its_own_logits_in_one_cached_batch(model_type):
    model = tiny_model(model_type)
    calls = record_calls(model)
    assert_rows_are_as_if_alone(model)
    first = (3, 1) if model.config.is_encoder_decoder else (3, 7)
    assert calls == [first] + [(len(parents), 1) for parents in PARENTS]


@pytest.mark.parametrize(
    "model_type",
    ["mamba", "jamba", "recurrent_gemma", "minimax", "rwkv", "openai-gpt", "cpmant", "blenderbot"],
)
def test_other_types_give_each_row_its_own_logits(model_type):
    assert model_type not in COVERED
    assert_rows_are_as_if_alone(tiny_model(model_type))


def test_a_model_with_state_outside_its_cache_is_run_without_the_cache():
    class Forgetful(transformers.LlamaForCausalLM):
        pass

    def add_first_token(module, args, kwargs, output):
        if not kwargs.keys() & {"cache", "past_key_values"}:
            module.first_token = (args[0] if args else kwargs["input_ids"])[0, 0]
        output.logits[..., module.first_token] += 1

    model = Forgetful(tiny_model("llama").config).eval()
    model.register_forward_hook(add_first_token, with_kwargs=True)
    assert_rows_are_as_if_alone(model)


def test_a_covered_model_whose_cache_cannot_be_gathered_is_right():
    class Unknown(transformers.DynamicCache):
        def reorder_cache(self, beam_idx):
            raise AssertionError("gathered")

    def disguise(module, args, output):
        for value in output.values():
            if isinstance(value, transformers.DynamicCache):
                value.__class__ = Unknown

    model = tiny_model("llama")
    model.register_forward_hook(disguise)
    assert_rows_are_as_if_alone(model)


def test_a_long_row_does_not_change_the_rope_frequencies_of_a_short_one():
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_scaling=rope, original_max_position_embeddings=8)
    assert_rows_are_as_if_alone(model)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neo"])
def test_a_short_row_can_fill_the_context_after_a_long_one_left(model_type):
    model = tiny_model(model_type, max_position_embeddings=8, attn_implementation="eager")
    assert_rows_are_as_if_alone(model, steps=[[0, 1, 2], [1, 2]] + [[0, 1]] * 3 + [[0]] * 2)


def test_a_lora_wrapper_is_batched_and_applied():
    peft = pytest.importorskip("peft", exc_type=ImportError)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), lora).eval()
    calls = record_calls(model)
    assert_rows_are_as_if_alone(model)
    assert len(calls) == 1 + len(PARENTS)


def test_prompt_tuning_keeps_its_virtual_tokens():
    peft = pytest.importorskip("peft", exc_type=ImportError)
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert_rows_are_as_if_alone(peft.get_peft_model(tiny_model("llama"), tuning).eval())


def test_the_cache_is_gathered_only_when_rows_move(monkeypatch):
    gathers = []
    reorder = transformers.DynamicCache.reorder_cache

    def counted(cache, index):
        gathers.append(index.tolist())
        reorder(cache, index)

    monkeypatch.setattr(transformers.DynamicCache, "reorder_cache", counted)
    model = hf.Model(tiny_model("gpt2"), runner="plain")
    model.start(PROMPTS)
    model.advance([4, 5, 6], [0, 1, 2])
    model.advance([4, 5, 6])
    model.advance([4, 5], [0, 1])
    assert gathers == [[0, 1]]


@pytest.mark.parametrize("model_type", ["t5", "bloom"])
def test_a_padded_cache_stays_in_place_while_it_grows_and_beams_swap(model_type):
    model = tiny_model(model_type)
    swaps = [[1, 0, 2, 2], [0, 0, 3, 2], [1, 1, 2, 3]] * 13
    runner = "torch" if model_type == "t5" else None  # or it would be fused, and have a pool
    assert_rows_are_as_if_alone(model, PROMPTS[:2], [[0, 0, 1, 1], *swaps], runner)
    stepped, places = hf.Model(model, runner=runner), set()
    stepped.start(PROMPTS[:2])
    for parents in [[0, 0, 1, 1], *swaps]:
        stepped.advance([4, 5, 6, 7], parents)
        cache = stepped._batch.cache
        places.add(getattr(cache, "self_attention_cache", cache).layers[0].keys.data_ptr())
    assert len(places) == 2


def test_only_the_last_position_reaches_the_head_and_nothing_records_gradients():
    model = tiny_model("llama")
    widths = []
    model.lm_head.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    logits = hf.Model(model).start(PROMPTS)
    assert widths == [1]
    assert not logits.requires_grad
    assert torch.is_grad_enabled()


def test_negative_ids_in_a_prompt_are_padding():
    model = hf.Model(tiny_model("gpt2"))
    padded = model.start(torch.tensor([[-1, -1, 5], [6, 7, -1]]))
    assert torch.equal(padded, model.start([[5], [6, 7]]))


def test_a_copy_of_packed_rows_follows_each_row_back_through_its_forks():
    model = tiny_model("llama")
    stepped = hf.Model(model, runner="packed")
    stepped.start([[5, 6], [7]])
    assert copy.deepcopy(stepped).advance([8, 9]).shape == (2, VOCAB)
    stepped.advance([10, 11, 12], [1, 0, 0])
    stepped.advance([13, 14], [2, 0])
    logits = copy.deepcopy(stepped).advance([15, 16])
    expected = (
        uncached_logits(model, [5, 6], [12, 13, 15]),
        uncached_logits(model, [7], [10, 14, 16]),
    )
    torch.testing.assert_close(logits, torch.stack(expected), atol=5e-4, rtol=1e-4)


def test_no_rows_give_no_logits():
    model = hf.Model(tiny_model("gpt2"))
    assert model.start([]).shape == (0, VOCAB)
    model.start(PROMPTS)
    assert model.advance([], []).shape == (0, VOCAB)


@pytest.mark.parametrize(
    ("method", "arguments", "error", "message"),
    [
        ("start", [[[5], []]], ValueError, "prompt 1 is empty"),
        ("start", [[[5, VOCAB]]], ValueError, "between 0 and 60, got 61"),
        ("start", [[[5] * (CONTEXT + 1)]], ValueError, "49 tokens, but .* at most 48"),
        ("start", [["text"]], TypeError, "prompt 0 must be a flat sequence of integers"),
        ("advance", [[5], [0, 1]], ValueError, "each of 2 rows, got 1"),
        ("advance", [[5], [2]], ValueError, "parents .* between 0 and 1, got 2"),
        ("advance", [[5], [-1]], ValueError, "parents .* got -1"),
        ("advance", [[VOCAB], [0]], ValueError, "tokens .* got 61"),
        ("advance", [[0.5], [0]], TypeError, "tokens must be"),
        ("advance", [[5, 5], [0, 1]], ValueError, "row 1 has 49 tokens"),
    ],
)
def test_bad_input_is_refused_and_the_rows_go_on(method, arguments, error, message):
    gpt2 = tiny_model("gpt2")
    model = hf.Model(gpt2)
    model.start([[5], [6] * CONTEXT])
    with pytest.raises(error, match=message):
        getattr(model, method)(*arguments)
    torch.testing.assert_close(model.advance([7], [0])[0], uncached_logits(gpt2, [5], [7]))


def test_advance_needs_start():
    with pytest.raises(ValueError, match="call start"):
        hf.Model(tiny_model("gpt2")).advance([5], [0])


def test_what_cannot_generate_text_is_refused():
    with pytest.raises(TypeError, match="must be a transformers model, got str"):
        hf.Model("gpt2")
    with pytest.raises(TypeError, match="GPT2Model has no language-modelling head"):
        hf.Model(tiny_model("gpt2").transformer)


def test_limits_come_from_the_model():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT}
    assert hf.Model(tiny_model("gpt2")).vocab_size == VOCAB
    assert hf.Model(tiny_model("gpt2")).context_length == CONTEXT
    assert hf.Model(tiny_model("qwen2", rope_scaling=yarn)).context_length == 4 * CONTEXT
    assert hf.Model(tiny_model("t5")).context_length is None


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "gemma2", "mamba", "t5", "bart"])
def test_greedy_tokens_equal_those_of_transformers(model_type):
    model = tiny_model(model_type)
    model.generation_config.forced_eos_token_id = None
    # In transformers 4.57, the cached Mamba departs from the uncached one after a short prompt.
    model.generation_config.use_cache = model_type != "mamba"
    settings = {"max_new_tokens": 12, "repetition_penalty": 1.5, "eos_token_id": [2, 20, 30]}
    results = pydecode.generate(hf.Model(model), PROMPTS, temperature=0, **settings)
    for prompt, [result] in zip(PROMPTS, results, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, **settings)[0].tolist()
        assert result.tokens == expected[1 if model.config.is_encoder_decoder else len(prompt) :]


def test_layers_that_share_keys_and_values_through_the_cache_always_get_one():
    """In transformers 4.57, Gemma 3n's later layers use other weights when there is no cache."""
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
    model = tiny_model("gemma3n_text", num_kv_shared_layers=2, **layers, **sizes)
    prompt = [5, 6, 7]
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)
    expected = ids[0, len(prompt) :].tolist()
    [[result]] = pydecode.generate(hf.Model(model), [prompt], temperature=0, max_new_tokens=8)
    assert result.tokens == expected

    with torch.no_grad():
        logprobs = model(ids, use_cache=True).logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1)
    [score] = evaluate.score(model, tiny_tokenizer(), [prompt], [expected])
    assert score.logprobs == pytest.approx(logprobs.amax(dim=-1).tolist(), abs=1e-4)


def test_a_row_that_fills_the_context_ends_alone():
    model = hf.Model(tiny_model("gpt2"))
    [full], [short] = pydecode.generate(model, [[5] * (CONTEXT - 2), [6]], max_new_tokens=9, seed=0)
    assert (full.finish_reason, len(full.tokens)) == ("context", 2)
    assert (short.finish_reason, len(short.tokens)) == ("length", 9)


def test_samples_of_a_prompt_share_its_prefill():
    model = tiny_model("llama")
    calls = record_calls(model)
    pydecode.generate(hf.Model(model), PROMPTS, max_new_tokens=3, num_return_sequences=4, seed=0)
    assert calls == [(3, 7), (12, 1), (12, 1)]
