"""What a call gives, under each of Inspect's settings."""

import asyncio
import contextvars
import json
import threading
import time

import pytest

from tests.evaluate.inspect_provider.providers import Scripted, generate, provider_of

# isort: split
import torch
from inspect_ai.model import (
    ChatMessageAssistant,
    ChatMessageSystem,
    ChatMessageUser,
    ContentImage,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ResponseSchema,
    get_model,
    get_model_info,
)
from inspect_ai.model._model_info import get_model_input_tokens
from inspect_ai.solver._task_state import TaskState, set_sample_state

from pydecode import hf
from pydecode.evaluate._inspect import loading
from tests.hf import vocabularies
from tests.hf.chats import ANSWER, PLAIN, TURNS, Reciter, stock_ids, tokenizer_with
from tests.hf.text.models import random_model

HI = [{"role": "user", "content": "Hi"}]
THINK = ["<think>", "</think>"]


@pytest.fixture(scope="module")
def parts():
    tokenizer = tokenizer_with()
    return random_model(tokenizer), tokenizer


@pytest.fixture(scope="module")
def provider(parts):
    return provider_of(*parts)


@pytest.fixture(scope="module")
def saved(parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in parts:
        part.save_pretrained(folder)
    return folder


def bytes_of(choice):
    return [bytes(entry.bytes) for entry in choice.logprobs.content]


def test_text_usage_and_logprobs_are_those_of_transformers(parts, provider):
    model, tokenizer = parts
    prompt = stock_ids(tokenizer, HI)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0]
    table = model(ids[None]).logits[0].double().log_softmax(-1)
    expected = table[range(len(ids) - 1), ids[1:]].tolist()

    output = generate(provider, max_tokens=6, logprobs=True, top_logprobs=3, prompt_logprobs=1)
    [choice] = output.choices
    assert [entry.token for entry in choice.logprobs.content] == [
        tokenizer.decode([token]) for token in ids[len(prompt) :]
    ]
    assert (output.stop_reason, output.model) == ("max_tokens", "made")
    usage = output.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (
        len(prompt),
        6,
        len(ids),
    )
    entries = choice.prompt_logprobs.content + choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-4)
    assert "".join(e.token for e in choice.prompt_logprobs.content) == tokenizer.decode(prompt[1:])
    for entry, row in zip(choice.logprobs.content, table[len(prompt) - 1 :], strict=False):
        values, tokens = row.topk(3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            values.tolist(), abs=1e-4
        )
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([t]) for t in tokens]


def test_a_sampled_token_has_its_own_logprob_and_not_the_best_ones(provider):
    output = generate(provider, max_tokens=8, seed=0, top_logprobs=1)
    entries = output.choices[0].logprobs.content
    assert any(entry.logprob < entry.top_logprobs[0].logprob for entry in entries)


@pytest.mark.parametrize("make", [vocabularies.byte_level, vocabularies.sentencepiece])
def test_the_tokens_bytes_join_up_to_the_text(make):
    tokenizer = make()
    script = iter([*tokenizer.encode("the cat 🦩", add_special_tokens=False)])
    length = script.__length_hint__()

    def model(rows):
        return 50 * torch.eye(len(tokenizer))[[next(script)]]

    provider = provider_of(model, tokenizer, chat_template="{{ messages[0].content }}")
    output = generate(provider, max_tokens=length, logprobs=True)
    assert b"".join(bytes_of(output.choices[0])).decode() == output.completion == "the cat 🦩"


def test_a_row_ends_at_eos_or_before_a_stop_sequence():
    model = Scripted("one, two")
    assert (model().completion, model().stop_reason) == ("one, two", "stop")
    output = model(stop_seqs=[", t"])
    assert (output.completion, output.stop_reason) == ("one", "stop")


def test_a_prompt_or_a_reply_that_outgrows_the_context_has_the_reason_model_length(parts, provider):
    room = 512 - len(stock_ids(parts[1], [{"role": "user", "content": ""}]))
    for spare, written in [(3, 3), (0, 0), (-1, 0), (-20_000, 0)]:
        output = generate(provider, "a" * (room - spare), max_tokens=9)
        assert (output.stop_reason, output.usage.output_tokens) == ("model_length", written)
    assert "context holds 512" in output.error
    assert get_model_input_tokens(provider) == 512


def test_the_last_message_is_continued_if_it_is_the_assistants():
    model = Scripted(" blue.")
    output = model([ChatMessageUser(content="Sky?"), ChatMessageAssistant(content="It is")])
    assert model.prompt.endswith("<|turn|>assistant\nIt is")
    assert output.completion == " blue."
    model([ChatMessageUser(content="Sky?"), ChatMessageAssistant(content="")])
    assert model.prompt.endswith("<|done|>\n<|turn|>assistant\n")


def test_thinking_is_content_of_its_own_and_goes_back_where_the_template_reads_it():
    template = TURNS.replace("{{ m.content }}", "({{ m.thinking }}){{ m.content }}") + ANSWER
    model = Scripted("<think>abcdef</think>Yes", tokenizer_with(template, special=THINK))
    output = model()
    assert output.message.content == [ContentReasoning(reasoning="abcdef"), ContentText(text="Yes")]
    assert output.usage.reasoning_tokens == 6
    chat = [ChatMessageUser(content="Hi"), output.message, ChatMessageUser(content="So?")]
    model(chat)
    assert "(abcdef)Yes" in model.prompt
    model(chat, reasoning_history="none")
    assert "()Yes" in model.prompt
    assert model(reasoning_tokens=3).message.content[0].reasoning == "abc"


@pytest.mark.parametrize(
    ("variable", "effort", "seen", "warns"),
    [
        ("reasoning_effort", "low", "low", False),
        ("enable_thinking", "none", "False", False),
        ("enable_thinking", "high", "True", True),
    ],
)
def test_reasoning_effort_reaches_a_template_that_reads_it(variable, effort, seen, warns, caplog):
    model = Scripted("", tokenizer_with(f"{{{{ {variable} }}}}{PLAIN}"))
    model(reasoning_effort=effort)
    assert model.prompt.startswith(f"{seen}<|turn|>")
    assert ("reasoning_effort" in caplog.text) == warns


def test_a_model_with_no_template_gets_a_lone_question_as_it_is_and_more_as_a_transcript():
    model = Scripted(" Yes.\nuser: No", tokenizer_with(None))
    model("1, 2,")
    assert model.prompt == "1, 2,"
    output = model([ChatMessageSystem(content="Agree."), ChatMessageUser(content="Hi")])
    assert (model.prompt, output.completion) == ("system: Agree.\nuser: Hi\nassistant:", " Yes.")


def test_a_picture_is_refused(provider):
    picture = ContentImage(image="data:image/png;base64,iVBORw0KGgo=")
    with pytest.raises(ValueError, match=r"reads only text.*'image'"):
        generate(provider, [ChatMessageUser(content=[ContentText(text="See:"), picture])])


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        ({"temperature": 0.05}, None),
        ({"top_p": 0.2}, None),
        ({"top_k": 2}, None),
        ({"frequency_penalty": -9.0}, None),
        ({"presence_penalty": -9.0}, None),
        ({"logit_bias": {70: 100.0}}, None),
        ({"extra_body": {"top_n_sigma": 0.5}}, {"top_n_sigma": 0.5}),
        ({"top_k": 200, "extra_body": {"top_k": 2}}, {"top_k": 2}),
    ],
)
def test_a_sampling_setting_acts_as_it_does_in_complete(parts, config, keywords):
    def answer(**settings):
        call = GenerateConfig(seed=1, max_tokens=12, **settings)
        messages = [ChatMessageUser(content="Hi")]
        return asyncio.run(provider_of(*parts).api.generate(messages, [], "none", call))

    output, call = answer(**config)
    noise = {"seed": 1, "stream": call.request["stream"]}
    [[expected]] = hf.complete(*parts, HI, max_new_tokens=12, **noise, **(keywords or config))
    assert output.completion == expected.text != answer()[0].completion


def test_the_defaults_are_the_models_own_and_then_the_model_args():
    tokenizer = tokenizer_with()
    model = random_model(tokenizer, max_new_tokens=5, do_sample=True, suppress_tokens=[70])
    bias = {"logit_bias": {70: 99, 71: 50, 72: 25}}
    assert generate(provider_of(model, tokenizer), **bias).completion == tokenizer.decode([71] * 5)
    provider = provider_of(model, tokenizer, suppress_tokens=[70, 71])
    assert generate(provider, **bias).completion == tokenizer.decode([72] * 5)
    assert generate(
        provider, **bias, max_tokens=2, extra_body={"suppress_tokens": []}
    ).completion == (tokenizer.decode([70] * 2))


def test_a_seed_repeats_a_providers_calls_and_a_repeated_call_gets_a_new_draw(parts):
    def two_draws(**config):
        provider = provider_of(*parts)
        return [generate(provider, max_tokens=12, **config).completion for _ in range(2)]

    first, second = two_draws(seed=0)
    assert first != second
    assert two_draws(seed=0) == [first, second] != two_draws(seed=1)
    assert len({*two_draws(temperature=1), *two_draws(temperature=1)}) == 4


def test_a_sample_that_is_scored_later_has_its_own_noise_and_greedy_epochs_warn(parts, caplog):
    provider = provider_of(*parts)

    def draw(sample_id, epoch, **config):
        state = TaskState("pydecode/made", sample_id, epoch, input="", messages=[])
        context = contextvars.copy_context()
        context.run(set_sample_state, state)
        return context.run(generate, provider, max_tokens=12, **config).completion

    first = draw("a", 1, seed=0)
    assert len({first, draw("b", 1, seed=0), draw("a", 2, seed=0)}) == 3
    assert draw("a", 1, seed=0) == first
    assert draw("a", 1) == draw("a", 2, temperature=0)
    assert not caplog.text
    draw("a", 2)
    assert "does not sample" in caplog.text


def test_a_temperature_of_0_goes_with_do_sample_off_and_with_filters(parts, provider):
    greedy = generate(provider, max_tokens=6).completion
    assert generate(provider, max_tokens=6, temperature=0, top_p=0.9, seed=1).completion == greedy
    without_sampling = provider_of(*parts, do_sample=False)
    assert generate(without_sampling, max_tokens=6, temperature=0).completion == greedy


def test_best_of_keeps_the_choices_with_the_highest_mean_logprob(parts):
    config = {"seed": 0, "max_tokens": 6}
    every = generate(provider_of(*parts), num_choices=5, logprobs=True, **config)
    assert len({choice.message.text for choice in every.choices}) == 5

    def mean(choice):
        return sum(e.logprob for e in choice.logprobs.content) / len(choice.logprobs.content)

    best = generate(provider_of(*parts), num_choices=2, best_of=5, **config)
    expected = sorted(every.choices, key=mean, reverse=True)[:2]
    assert [c.message.text for c in best.choices] == [c.message.text for c in expected]
    assert best.usage == every.usage
    assert best.choices[0].logprobs is None


def test_a_response_schema_binds_the_reply_also_by_keywords_that_inspect_has_no_field_for(provider):
    pytest.importorskip("llguidance")
    schema = {"type": "array", "items": {"const": None}, "minItems": 2, "maxItems": 2}
    output = generate(provider, response_schema=ResponseSchema(name="two", json_schema=schema))
    assert json.loads(output.completion) == [None, None]


# The fields that the tests here and of tools show to act, and those that Inspect applies itself.
ACTING = {
    *("max_tokens", "stop_seqs", "temperature", "top_p", "top_k", "frequency_penalty", "seed"),
    *("presence_penalty", "logit_bias", "num_choices", "best_of", "logprobs", "top_logprobs"),
    *("parallel_tool_calls", "response_schema", "extra_body"),
}
APPLIED_BY_INSPECT = {
    *("max_retries", "max_transient_retries", "timeout", "attempt_timeout", "max_connections"),
    *("adaptive_connections", "system_message", "max_tool_output", "reasoning_history", "cache"),
    "fail_on_refusal",
}
VALUES = {"modalities": ["image"], "prompt_logprobs": 2, "cache_prompt": False}


@pytest.mark.parametrize("field", sorted(GenerateConfig.model_fields.keys() - ACTING))
def test_any_other_field_of_the_config_is_inspects_own_or_is_named_once(parts, field, caplog):
    config = GenerateConfig(max_tokens=1).model_copy(update={field: VALUES.get(field, 7)})
    api = provider_of(*parts).api

    def call():
        return asyncio.run(api.generate([ChatMessageUser(content="Hi")], [], "none", config))

    if field == "modalities":
        with pytest.raises(ValueError, match="Leave out modalities"):
            call()
        return
    call()
    call()
    assert caplog.text.count(f"pydecode/made: {field} ") == (field not in APPLIED_BY_INSPECT)


@pytest.mark.parametrize(
    ("extra_body", "message"),
    [
        ({"minp": 0.1}, "no 'minp' in extra_body. Did you mean 'min_p'"),
        ({"max_new_tokens": 3}, "Use max_tokens"),
        ({"min_p": 7}, "min_p must be between 0 and 1"),
        ({"chat_template_kwargs": {"tools": []}}, "give them to Inspect"),
    ],
)
def test_a_bad_extra_body_is_refused(provider, extra_body, message):
    with pytest.raises(ValueError, match=message):
        generate(provider, extra_body=extra_body)


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ({"devise": "cpu"}, "no 'devise' in its model args. Did you mean 'device'"),
        ({"hidden_states": True}, "no 'hidden_states'"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"runner": "quick"}, "runner must be one of"),
        ({"trust_remote_code": "no"}, "must be True or False"),
        ({"dtype": "float32", "torch_dtype": "float32"}, "pass only one"),
        ({"chat_template": ["a", "b"]}, "--model-config"),
    ],
)
def test_a_bad_model_arg_is_refused_before_the_model_loads(model_args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_model("pydecode/./no/such/folder", **model_args)


def test_the_model_args_of_inspects_own_provider_load_and_prompt_as_they_do_there(saved, tmp_path):
    tokenizer_with("{{ enable_thinking }}" + PLAIN).save_pretrained(tmp_path)
    model_args = {"model_path": str(saved), "tokenizer_path": str(tmp_path), "device": "cpu"}
    model_args |= {"enable_thinking": False, "do_sample": False, "torch_dtype": "float16"}
    model_args |= {"batch_size": 4, "trust_remote_code": False}
    with get_model("pydecode/any-name", **model_args) as provider:
        output = generate(provider, max_tokens=4, seed=0, logprobs=True)
        model = provider.api._responder.text_model.lead._architecture.model
    assert model.dtype == torch.float16
    tokenizer = tokenizer_with()
    prompt = torch.tensor([tokenizer.encode("False") + stock_ids(tokenizer, HI)])
    ids = model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
    assert [e.token for e in output.choices[0].logprobs.content] == [
        tokenizer.decode([t]) for t in ids
    ]


def test_looking_up_a_models_facts_loads_no_weights(monkeypatch):
    loaded = []
    monkeypatch.setattr(loading, "load_named_model", lambda name, **_: loaded.append(name))
    assert get_model_info("pydecode/qzx/never-heard-of") is None
    assert loaded == []


def test_tokens_are_counted_with_the_models_tokenizer(provider):
    assert asyncio.run(provider.count_tokens("añb")) == 4


class Endless(Reciter):
    """Counts its steps. A least length keeps it from ending."""

    def __init__(self, tokenizer):
        super().__init__(tokenizer, "")
        self.steps = 0
        self.has_begun = threading.Event()

    def advance(self, tokens, parents):
        self.steps += 1
        self.has_begun.set()
        time.sleep(0.001)  # as a real model leaves the GIL to other threads
        return super().advance(tokens, parents)


def test_a_cancelled_call_frees_its_row_and_a_closed_provider_says_so():
    tokenizer = tokenizer_with()
    model = Endless(tokenizer)
    provider = provider_of(model, tokenizer, batch_size=1, min_new_tokens=10**5)

    async def cancel_one_and_make_another():
        async with provider:
            long = asyncio.create_task(
                provider.generate("A", config=GenerateConfig(max_tokens=10**5))
            )
            assert await asyncio.to_thread(model.has_begun.wait, 60)
            long.cancel()
            return await provider.generate("B", config=GenerateConfig(max_tokens=2))

    assert asyncio.run(cancel_one_and_make_another()).usage.output_tokens == 2
    assert model.steps < 10**4
    with pytest.raises(RuntimeError, match="is closed"):
        generate(provider)
