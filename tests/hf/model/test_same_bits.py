"""With the core's kernels, a prompt's logprobs depend on nothing but the prompt."""

import random

import pytest
import torch
import transformers

from pydecode import evaluate, hf
from pydecode.hf._model import packed
from pydecode.hf._model.cache_pool import CachePool
from tests.conftest import TEXT
from tests.evaluate import runs
from tests.hf.model.stepping import threads

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def assert_same_bits(model, tokenizer, folder, new_tokens):
    if (choice := hf.which_runner(model, "packed")).kernels == "torch":
        pytest.skip(choice.reason)
    words = TEXT.split(" ")
    # Half of them share a prefix that is longer than one chunk of attention.
    texts = [TEXT * (n % 2) + " ".join(words[n : n + 2 + n % 5]) for n in range(32)]
    prompts = [{"id": n, "prompt": text} for n, text in enumerate(texts)]
    options = {"tokenizer": tokenizer, "chat": False, "seed": 0, "top_logprobs": 3}
    options |= {"temperature": 1.0, "max_new_tokens": new_tokens}

    def found(name, items, **changes):
        evaluate.run(items, model, folder / name, **options, **changes)
        records = runs.read(folder / name)
        return {r["id"]: (r["tokens"], r["logprobs"], r["top_logprobs"]) for r in records}

    with threads(2):
        expected = found("32", prompts, batch_size=32)
        assert all(logprobs for _, logprobs, _ in expected.values())
        assert found("7", random.Random(0).sample(prompts, 32), batch_size=7) == expected
        lines = (folder / "32").read_bytes().splitlines(keepends=True)
        (folder / "32").write_bytes(b"".join(lines[:25]))
        assert found("32", prompts, batch_size=32) == expected
        for n in (3, 8):  # no other prompt shares its prefix
            assert found(f"alone-{n}", [prompts[n]]) == {n: expected[n]}
        ids = [tokenizer.encode(text) for text in texts[:4]]
        scores = evaluate.score(model, tokenizer, ids, [expected[n][0] for n in range(4)])
        assert [one.logprobs for one in scores] == [expected[n][1] for n in range(4)]
        small = evaluate.score(
            model, tokenizer, ids, [one.tokens for one in scores], cache_mib=1e-3
        )
        assert small == scores
    with threads(1):
        assert found("1", prompts[:8], batch_size=1) == {n: expected[n] for n in range(8)}


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", "float32"), ("llama", "bfloat16"), ("llama", "float16"), ("gpt2", "float32")],
)
def test_tiny_models(model_type, dtype, tmp_path):
    model, tokenizer = runs.tiny_parts(model_type, max_position_embeddings=512)
    assert_same_bits(model.to(getattr(torch, dtype)), tokenizer, tmp_path, 8)


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "dtype"), [(SMOL, "float32"), (SMOL, "bfloat16"), (GPT2, "float32")]
)
def test_real_models(name, dtype, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if transformers.__version__.startswith("5."):
        arithmetic = hf.Model(model)._route().arithmetic
        assert (
            arithmetic.fuses == arithmetic.in_core
        )  # the probe allows for a real model's rounding
    assert_same_bits(model, transformers.AutoTokenizer.from_pretrained(name), tmp_path, 6)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])  # the last caps its logits
def test_a_text_past_the_budget_is_scored_one_layer_at_a_time(model_type, monkeypatch):
    model, tokenizer = runs.tiny_parts(model_type)
    if (choice := hf.which_runner(model, "packed")).kernels == "torch":
        pytest.skip(choice.reason)
    pair = [[5, 6, 7]], [list(range(8, 38))]
    expected = evaluate.score(model, tokenizer, *pair)
    held, attend = [], CachePool._pools_for

    def counted(pool, *arguments):
        pools = attend(pool, *arguments)
        held.append(len(pool.layers))
        return pools

    monkeypatch.setattr(CachePool, "_pools_for", counted)
    monkeypatch.setattr(packed, "LOGITS_AT_ONCE", 7 * model.config.vocab_size)
    assert evaluate.score(model, tokenizer, *pair, cache_mib=1e-3) == expected
    assert set(held) == {1}
