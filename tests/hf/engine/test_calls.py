"""An engine's calls give what the functions give, and share a batch and a cache."""

import asyncio
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pydecode
from pydecode import evaluate, hf
from tests.hf import chats
from tests.hf.dropin.compare import VERSION
from tests.hf.engine.parts import (
    SAMPLED,
    TOKENIZER,
    at_one_step,
    busy,
    model_of,
    needs_same_bits,
    plain,
)
from tests.hf.work import distinct, reads

HYBRIDS = ["qwen3_5_text", "gemma4_text", "lfm2", "mamba2"] if VERSION >= (5, 27) else []
# As Qwen 3.5's does, it opens the reply with tokens that earlier turns lack.
OPENS_THINKING = chats.TURNS + "{% if add_generation_prompt %}<|turn|>assistant\n<t/>{% endif %}"


def converse(complete, number, template):
    turns, messages = [], []
    for turn in range(5):
        messages = [*messages, {"role": "user", "content": f"{number}: what of question {turn}?"}]
        [[reply]] = complete(messages, chat_template_kwargs={"chat_template": template}, **SAMPLED)
        turns.append((chats.stock_ids(TOKENIZER, messages, chat_template=template), reply))
        messages = [*messages, {"role": "assistant", "content": reply.text}]
    return turns


@pytest.mark.parametrize("template", [chats.PLAIN, OPENS_THINKING], ids=["plain", "thinking"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", *HYBRIDS])
def test_conversations_have_the_bits_of_single_calls_and_are_read_once(model_type, template):
    model = model_of(model_type).to(torch.bfloat16)
    needs_same_bits(model)
    with hf.Engine(model, TOKENIZER) as engine, reads(model) as counts:
        talk = functools.partial(converse, engine.complete, template=template)
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(talk, range(8)))
    assert found[3] == converse(plain(model), 3, template)
    rows = [prompt + reply.tokens[:-1] for turns in found for prompt, reply in turns]
    assert engine.tokens_read == sum(counts) <= 1.1 * distinct(rows)
    assert engine.tokens_read + engine.tokens_reused == sum(map(len, rows))


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 3, "seed": 2, "top_logprobs": 2, "logprobs": "both"},
        {"num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 2.0, "negative_prompt": "No"},
        {"stop": "e", "chat": True, "seed": 3},
        {"max_new_tokens": [0, 3]},
        {"max_new_tokens": 40, "temperature": 0.7, "seed": 4},
        {"batch_size": 1, "draft": "lookup"},
        {"cache_mib": 1, "runner": "kernels"},
    ],
    ids=", ".join,
)
def test_a_call_takes_the_arguments_of_complete(model, engine, options):
    prompts, options = ["Hello there", "Hello"], {"max_new_tokens": 6} | options
    expected = plain(model)(prompts, **options)
    assert engine.complete(prompts, **options) == expected
    assert engine.complete(iter(prompts), **options) == expected  # now from the cache
    assert engine.complete([]) == []


def test_calls_from_threads_share_steps(model, engine):
    calls = [functools.partial(engine.complete, f"Text {n}", **SAMPLED) for n in range(6)]
    with reads(model) as counts:
        found = at_one_step(engine, *calls)
    assert counts[2:] == [6] * 11
    assert found == [plain(model)(f"Text {n}", **SAMPLED) for n in range(6)]


@pytest.mark.parametrize("where", ["engine", "call"])
def test_the_batch_size_holds_for_all_calls_together(model, where):
    of_engine, of_call = ({"batch_size": 2}, {}) if where == "engine" else ({}, {"batch_size": 2})
    with hf.Engine(model, TOKENIZER, **of_engine) as engine, reads(model) as counts:
        calls = [functools.partial(engine.complete, n, **SAMPLED, **of_call) for n in "abcd"]
        at_one_step(engine, *calls)
    assert counts[1:] == [2] * 24


def test_tasks_share_steps_and_a_cancelled_one_frees_its_rows(model, engine):
    async def main():
        loop, started = asyncio.get_running_loop(), asyncio.Event()
        long = {"max_new_tokens": 500, "min_new_tokens": 500, "num_return_sequences": 7, "seed": 0}
        tell = functools.partial(loop.call_soon_threadsafe, lambda _: started.set())
        task = asyncio.create_task(engine.acomplete("Long", on_token=tell, **long))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return await asyncio.gather(*(engine.acomplete(text, **SAMPLED) for text in "abc"))

    assert asyncio.run(main()) == [plain(model)(text, **SAMPLED) for text in "abc"]
    with reads(model) as counts:
        engine.complete("d", **SAMPLED)
    assert counts == [1] * 12


def test_a_stream_has_the_functions_pieces(model, engine):
    options = {"max_new_tokens": 30, "seed": 5, "stop": "zz"}
    expected = list(hf.stream_text(model, TOKENIZER, "Hello", **options))
    assert list(engine.stream_text("Hello", **options)) == expected
    with pytest.raises(ValueError, match="num_beams=1"):
        engine.stream_text("Hello", num_beams=2)


def test_a_stream_that_is_dropped_frees_its_row(model, engine):
    stream = engine.stream_text("Hello", **SAMPLED | {"max_new_tokens": 500, "logprobs": None})
    next(stream)
    del stream
    gc.collect()
    engine.complete("a", max_new_tokens=1)
    with reads(model) as counts:
        engine.complete("b", **SAMPLED)
    assert counts == [1] * 12


@pytest.mark.parametrize("model_type", ["llama", *HYBRIDS[:2]])
def test_scores_are_the_functions_and_share_the_cache_with_rows_that_run(model_type):
    model = model_of(model_type)
    needs_same_bits(model)
    prompt, choices = "A long question, which is read only once?", [" yes", " no", ""]
    expected = evaluate.score(model, TOKENIZER, prompt, choices, temperature=0.5)
    with hf.Engine(model, TOKENIZER) as engine:
        engine.complete(prompt, max_new_tokens=1)
        before = engine.tokens_read
        assert engine.score(prompt, choices, temperature=0.5) == expected
        assert engine.tokens_read - before <= len(" yes no")
        found = at_one_step(
            engine,
            lambda: engine.complete("Other", **SAMPLED),
            lambda: engine.score(prompt, choices, temperature=0.5),
            lambda: engine.score(["x", "y"] * 20, "text", batch_size=3),
        )
    assert found[:2] == [plain(model)("Other", **SAMPLED), expected]
    assert found[2] == evaluate.score(model, TOKENIZER, ["x", "y"] * 20, "text")


@pytest.mark.filterwarnings("ignore:cache_mib")
def test_a_score_waits_for_room_and_a_text_longer_than_the_cache_needs_none(model):
    texts = ["a" * 60, "b" * 400]
    with hf.Engine(model, TOKENIZER, cache_mib=100 * 256 / 2**20) as engine:
        found = at_one_step(
            engine,
            lambda: engine.complete("c" * 70, **SAMPLED),
            lambda: engine.score(texts, "end"),
        )
    assert found[0] == plain(model)("c" * 70, **SAMPLED)
    assert found[1] == evaluate.score(model, TOKENIZER, texts, "end")


def whole_rows(rows):
    return np.array([np.random.default_rng(row).normal(size=len(TOKENIZER)) for row in rows])


@pytest.mark.parametrize(
    "make",
    [
        lambda: model_of("t5"),
        lambda: hf.Model(model_of(), runner="plain"),
        lambda: whole_rows,
        lambda: pydecode.Contrastive(model_of(), model_of("gpt2"), alpha=0),
    ],
    ids=["encoder-decoder", "padded", "function", "contrast"],
)
def test_any_model_that_complete_takes_can_be_opened(make):
    model = make()
    options = SAMPLED | {"logprobs": None}
    with hf.Engine(model, TOKENIZER) as engine, ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(engine.complete, **options), "abcd"))
    assert found == [plain(model)(text, **options) for text in "abcd"]
    assert engine.tokens_read >= 4 * 12


def test_a_model_that_is_not_packed_scores_too():
    model = model_of("t5")
    with hf.Engine(model, TOKENIZER) as engine:
        assert engine.score("Hello", ["a", "bc"]) == evaluate.score(
            model, TOKENIZER, "Hello", ["a", "bc"]
        )


@pytest.mark.filterwarnings("ignore::pydecode.SlowRunnerWarning")
def test_each_call_has_the_autocast_of_its_own_thread(model, engine):
    def under_autocast(complete):
        with torch.autocast("cpu", torch.bfloat16):
            return complete("Hello", **SAMPLED)

    expected = [plain(model)("Hello", **SAMPLED), under_autocast(plain(model))]
    assert expected[0] != expected[1]
    calls = lambda: engine.complete("Hello", **SAMPLED), lambda: under_autocast(engine.complete)
    assert at_one_step(engine, *calls, *calls) == expected * 2


def test_a_call_that_joins_running_ones_does_not_wait_for_them(model, engine):
    with busy(engine) as other:
        assert engine.complete("Hello", **SAMPLED) == plain(model)("Hello", **SAMPLED)
        assert not other.done()


def test_bad_arguments_are_refused_at_once(model, engine):
    with pytest.raises(ValueError, match="batch_size"):
        hf.Engine(model, TOKENIZER, batch_size=0)
    with pytest.raises(ValueError, match="packed runner cannot be used"):
        hf.Engine(model_of("t5"), TOKENIZER, runner="packed")
    with pytest.raises(TypeError, match="top_q"):
        engine.complete("Hello", top_q=0.5)
    with pytest.raises(TypeError, match="max_new_tokens"):
        engine.score("Hello", "a", max_new_tokens=3)


def test_the_tokenizer_is_followed_but_its_state_is_left_to_the_users_threads(model):
    tokenizer = chats.tokenizer_with()
    with hf.Engine(model, tokenizer) as engine:
        tokenizer("a long document", truncation=True, max_length=2)
        [[before]] = engine.complete("Hello", chat=True, **SAMPLED)
        assert tokenizer.backend_tokenizer.truncation["max_length"] == 2
        assert [[before]] == plain(model)("Hello", chat=True, **SAMPLED)
        tokenizer.chat_template = OPENS_THINKING
        [[after]] = engine.complete("Hello", chat=True, **SAMPLED)
        assert (
            [[after]] == hf.complete(model, tokenizer, "Hello", chat=True, **SAMPLED) != [[before]]
        )
        tokenizer.add_tokens(["Hello"])
        with pytest.raises(ValueError, match="outside the model's vocabulary"):
            engine.complete("Hello")
