"""The output equals that of transformers, model by model."""

import copy

import numpy as np
import pytest
import torch
import transformers

import pydecode.hf
from pydecode._inputs.arrays import HostBuffer
from pydecode.hf._model import support
from tests.conftest import TEXT
from tests.hf.dropin.compare import (
    MANY_EOS,
    PAD,
    WITH_SCORES,
    RowLimits,
    assert_as_stock,
    assert_same,
    assert_scores_as_stock,
    batch_sizes,
    ours,
    padded_batch,
    shared_model,
    stock,
)
from tests.hf.tiny import SPECIAL_IDS, VOCAB, tiny_model

COVERED = sorted(support.CAUSAL_TYPES | support.ENCODER_DECODER_TYPES)
SEARCHES = pytest.mark.parametrize(
    "search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"]
)
IMAGE, VISION_START = VOCAB - 1, VOCAB - 2


@pytest.mark.parametrize("model_type", COVERED)
def test_covered_models_give_the_stock_output_on_fewer_rows(model_type):
    model = tiny_model(model_type)
    arguments = padded_batch((6, 3, 5, 2)) | {"eos_token_id": MANY_EOS, "max_new_tokens": 7}
    limits = RowLimits([2, 9, 4, 9], start=1 if model.config.is_encoder_decoder else 6)
    for search in ({"stopping_criteria": [limits]}, {"num_beams": 3, "early_stopping": True}):
        expected = stock(model, **arguments, **search)
        with batch_sizes(model) as sizes:
            assert_same(ours(model, **arguments, **search), expected)
        assert sizes[0] == 4
        assert "num_beams" in search or sizes[-1] < 4 or len(sizes) <= 2


@SEARCHES
@pytest.mark.parametrize("model_type", ["mamba", "recurrent_gemma", "jamba"])
def test_other_models_give_the_stock_output_on_the_full_batch(model_type, search):
    model = shared_model(model_type)
    with batch_sizes(model) as sizes:
        assert_as_stock(model, eos_token_id=MANY_EOS, max_new_tokens=6, **search)
    assert set(sizes) == {3 * search.get("num_beams", 1)}


def test_dynamic_rope_keeps_the_row_that_sets_its_frequencies():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model("llama", max_position_embeddings=8, rope_scaling=rope)
    arguments = padded_batch((12, 7)) | {"stopping_criteria": [RowLimits([1, 12], start=12)]}
    expected = stock(copy.deepcopy(model), max_new_tokens=12, **arguments)  # a call changes it
    with batch_sizes(model) as sizes:
        assert_same(ours(model, max_new_tokens=12, **arguments), expected)
    assert set(sizes) == {2}


def vision_model(model_type):
    """Return a tiny model, and a padded batch with pictures."""
    text = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, **SPECIAL_IDS}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text["initializer_range"] = 0.3
    image = [VISION_START, *[IMAGE] * 4]
    ids = torch.tensor([[*[PAD] * 5, 5, *image, 6], [7, *image, *image, 8]])
    inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    torch.manual_seed(0)
    if model_type == "llava":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        vision |= {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4}
        config = transformers.LlavaConfig(
            text_config=text, vision_config=vision, image_token_index=IMAGE
        )
        ids[1, 2:6] = 9  # transformers 4 mixes up the pictures of a row that it repeats
        inputs["pixel_values"] = torch.randn(2, 3, 8, 8)
    else:
        text["rope_scaling"] = {"rope_type": "default", "mrope_section": [2, 2, 4]}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
        config = transformers.Qwen2VLConfig(
            text_config=text,
            vision_config=vision,
            image_token_id=IMAGE,
            vision_start_token_id=VISION_START,
        )
        inputs["pixel_values"] = torch.randn(3 * 16, 3 * 2 * 2 * 2)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 3)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if "mm_token_type_ids" in model.forward.__wrapped__.__code__.co_varnames:
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    return model, inputs | {"suppress_tokens": [IMAGE, VISION_START], "pad_token_id": PAD}


@SEARCHES
@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl"])
def test_vision_models_give_the_stock_output_with_one_prefill(model_type, search):
    model, inputs = vision_model(model_type)
    expected = stock(model, eos_token_id=MANY_EOS, **inputs, **search)
    with batch_sizes(model) as sizes:
        assert_same(ours(model, eos_token_id=MANY_EOS, **inputs, **search), expected)
    assert sizes[0] == 2
    assert_scores_as_stock(model, num_return_sequences=3, **inputs)


def test_every_copy_of_a_prompt_sees_all_its_pictures():
    model, _ = vision_model("llava")
    inputs = {
        "input_ids": torch.tensor([[*[IMAGE] * 8, 5]]),
        "pixel_values": torch.randn(2, 3, 8, 8),
    }
    inputs |= {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    expected = stock(model, **inputs).logits[0].expand(2, -1)
    assert_same(ours(model, num_beams=2, **inputs).logits[0], expected)


@SEARCHES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_float32_scores_and_the_stock_tokens(dtype, search):
    model = tiny_model("llama").to(dtype)
    arguments = {"repetition_penalty": 1.3, "output_hidden_states": True, **WITH_SCORES}
    assert_as_stock(model, **arguments, **search)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
class TestOnCuda:
    @staticmethod
    def on_gpu(model_type):
        inputs = {name: tensor.cuda() for name, tensor in padded_batch().items()}
        return tiny_model(model_type).cuda(), inputs

    @SEARCHES
    @pytest.mark.parametrize("model_type", ["llama", "t5"])
    def test_output_is_the_stock_one_on_the_same_device(self, model_type, search):
        model, inputs = self.on_gpu(model_type)
        assert assert_as_stock(model, eos_token_id=MANY_EOS, **inputs, **search).is_cuda
        assert_as_stock(model, remove_invalid_values=True, **WITH_SCORES, **inputs, **search)

    def test_sampled_scores_are_the_stock_ones(self):
        model, inputs = self.on_gpu("llama")
        assert_scores_as_stock(model, top_p=0.9, eos_token_id=MANY_EOS, **inputs)

    @pytest.mark.parametrize("search", [{"do_sample": True, "top_p": 0.9}, {"num_beams": 2}])
    def test_logits_go_to_the_host_once_a_step(self, search):
        model, inputs = self.on_gpu("llama")
        copies = []

        class Watch(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                from_gpu = any(getattr(argument, "is_cuda", False) for argument in args)
                if from_gpu and getattr(result, "is_cpu", False) and VOCAB in result.shape:
                    copies.append(result.shape)
                return result

        with Watch():
            ours(model, min_new_tokens=8, **inputs, **search, **WITH_SCORES)
        assert len(copies) == 8

    @pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
    def test_packed_rows_get_their_own_logits_in_one_pinned_buffer(self, model_type):
        model, _ = self.on_gpu(model_type)
        assert pydecode.hf.which_runner(model).name == "packed"
        prompts = [list(range(5, 26)), [12], [5, 6, 7]]
        logits = pydecode.hf.Model(model).start(prompts)
        expected = pydecode.hf.Model(model, runner="plain").start(prompts)
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
        on_host = HostBuffer()
        first = on_host(logits)
        assert first.is_pinned()
        assert torch.equal(first, logits.cpu())
        assert on_host(logits[:2]).data_ptr() == first.data_ptr()


def load(name, loader):
    return loader.from_pretrained(name).float().eval()


@pytest.mark.models
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
@pytest.mark.slow
def test_real_models_give_the_stock_output(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    loader = (
        transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    )
    texts = ["translate English to German: Good morning", "summarize: The cat sat on the mat, and"]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    model = load(name, loader)
    assert_as_stock(model, **inputs)
    assert_as_stock(model, repetition_penalty=1.3, no_repeat_ngram_size=2, **inputs)
    assert_as_stock(model, num_beams=3, num_return_sequences=2, no_repeat_ngram_size=2, **inputs)
    assert_scores_as_stock(model, temperature=0.7, top_p=0.9, max_new_tokens=4, **inputs)


@pytest.mark.models
@pytest.mark.slow
def test_a_chat_model_gives_the_stock_output():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["Say yes.", "What is the capital of France? One word."]
    inputs = tokenizer.apply_chat_template(
        [[{"role": "system", "content": ""}, {"role": "user", "content": q}] for q in questions],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = load(name, transformers.AutoModelForCausalLM)
    assert_as_stock(model, **inputs)
    assert_as_stock(model, num_beams=2, max_new_tokens=5, **inputs)


@pytest.mark.models
@pytest.mark.slow
@torch.no_grad()
def test_in_bfloat16_a_token_leaves_the_stock_one_only_at_a_near_tie():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    exact = load(name, transformers.AutoModelForCausalLM)
    model = copy.deepcopy(exact).bfloat16()
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    prompts = ids[0, :64].view(8, 8)
    inputs = {"input_ids": prompts, "attention_mask": torch.ones_like(prompts)}
    found, expected = (run(model, max_new_tokens=16, **inputs) for run in (ours, stock))
    for one, other in zip(found, expected, strict=True):
        for step in (one != other).nonzero()[:1, 0].tolist():
            logits, rounded = (run(one[None, :step]).logits[0, -1] for run in (exact, model))
            # The two are closer than transformers' own rounding moves a logit.
            gap = (logits[one[step]] - logits[other[step]]).abs()
            assert gap < (rounded - logits).abs().max()
    true = exact(prompts).logits[:, -1]
    error = (pydecode.hf.Model(model).start(prompts) - true).norm()
    assert error < 1.5 * (model(prompts).logits[:, -1] - true).norm()


@pytest.fixture(scope="module")
def whisper():
    """Return the model and its encoding of two sounds, which is most of the work."""
    name = "openai/whisper-tiny"
    model = load(name, transformers.WhisperForConditionalGeneration)
    time = np.arange(32000) / 16000
    sounds = [np.sin(2 * np.pi * 440 * time), np.sin(2 * np.pi * 300 * time**2) * (time % 0.5)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sounds, sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():
        encoded = model.get_encoder()(features)
    model.get_encoder().forward = lambda *args, **kwargs: type(encoded)(**encoded)
    return model, {"input_features": features, "language": "en"}


@pytest.mark.models
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"return_timestamps": True, "force_unique_generate_call": True}],
    ids=["greedy", "beams", "timestamps"],
)
def test_whisper_gives_the_stock_output(whisper, options):
    model, inputs = whisper
    assert_as_stock(model, **inputs, **options)


@pytest.mark.models
def test_whisper_keeps_its_own_temperatures_and_takes_a_seed(whisper):
    model, inputs = whisper
    options = {"temperature": (1.5, 0.0), "max_new_tokens": 5, **inputs}
    with pydecode.hf.patch(model):
        first, again, other = (model.generate(seed=seed, **options).tolist() for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.models
def test_whisper_runs_a_stage_in_the_passes_that_sample(whisper):
    model, inputs = whisper
    inputs = inputs | {"max_new_tokens": 5}
    greedy = stock(model, **inputs)
    always_falls_back = {"temperature": (0.0, 5.0), "logprob_threshold": 1.0}
    for options in ({"do_sample": True}, always_falls_back):
        assert torch.equal(ours(model, **inputs, **options, top_n_sigma=1e-6), greedy)
        assert not torch.equal(ours(model, **inputs, **options, top_n_sigma=9, seed=0), greedy)
    with pytest.raises(ValueError, match="pass do_sample=True"):
        ours(model, **inputs, top_n_sigma=1)
