"""What holds at every entry point that has a tokenizer, because they share one way to the core."""

import collections
import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

import pydecode
from pydecode import SamplingConfig, cli, evaluate, hf
from tests.evaluate import runs
from tests.hf import tiny, vocabularies

# Each samples even at temperature 0.
LUCKY = {
    "dynamic temperature": {"dynatemp_range": 1},
    "XTC first": {
        "xtc_probability": 1,
        "xtc_threshold": 0.01,
        "order": ["xtc", "temperature", "top_k"],
    },
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return runs.save_tiny_model(tmp_path_factory.mktemp("model")), *runs.tiny_parts()


@pytest.fixture
def command(saved, capsys, tmp_path):
    def run(name, config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        shared = "--model", saved[0], "--config", tmp_path / "config.json", "--max-new-tokens", 8
        capsys.readouterr()
        return cli.main(list(map(str, [name, *shared, *flags]))), *capsys.readouterr()

    return run


def best_tokens(model, ids):
    tokens = []
    for _ in range(8):
        tokens.append(int(tiny.uncached_logits(model, ids, tokens).argmax()))
    return tokens


@pytest.mark.parametrize("settings", LUCKY.values(), ids=LUCKY)
def test_no_sampling_is_greedy_whatever_the_config_holds(saved, command, tmp_path, settings):
    _, model, tokenizer = saved
    ids, config = tokenizer.encode("Hello"), SamplingConfig(**settings)
    best, call = best_tokens(model, ids), {"max_new_tokens": 8, "seed": 1}
    [[drawn]] = hf.complete(model, tokenizer, "Hello", config, temperature=0, **call)
    assert drawn.tokens != best

    call["do_sample"] = False
    [[result]] = hf.complete(model, tokenizer, "Hello", config, **call)
    assert result.tokens == best
    assert pydecode.generate(hf.Model(model), [ids], config, **call)[0][0].tokens == best
    assert hf.generate(model, torch.tensor([ids]), config=config, **call)[0, -8:].tolist() == best
    evaluate.run(["Hello"], model, tmp_path / "out", config, tokenizer=tokenizer, **call)
    assert runs.read(tmp_path / "out")[0]["tokens"] == best

    printed = (0, f"{result.text}\n", "seed: none (greedy decoding)\n")
    assert command("generate", settings, "--prompt", "Hello", "--no-do-sample") == printed
    assert command("generate", settings | {"do_sample": False}, "--prompt", "Hello") == printed
    shown = command("explain", settings, "--prompt", "Hello", "--no-do-sample", "--step", 7)[1]
    assert f"after {tokenizer.decode(best[:7])!r}" in shown


@pytest.mark.parametrize("settings", LUCKY.values(), ids=LUCKY)
def test_the_command_tells_the_seed_whenever_it_matters(command, settings):
    flags = "--prompt", "Hello", "--temperature", 0, "--seed", 5
    assert command("generate", settings, *flags)[2] == "seed: 5\n"


def test_the_command_warns_when_a_greedy_config_overrules_do_sample(command):
    status, _, errors = command("generate", {"temperature": 0}, "--prompt", "Hello", "--do-sample")
    assert status == 0
    assert "warning: do_sample=True, but config has temperature 0" in errors


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_is_tokenised_once(saved, tmp_path, monkeypatch, chat):
    def counted(self, text, *args, **options):
        counts.update(word for word in ("first", "second") if word in str(text))
        return encode(self, text, *args, **options)

    model, tokenizer = saved[1], vocabularies.byte_level()
    tokenizer.chat_template = vocabularies.TEMPLATE
    counts, encode = collections.Counter(), type(tokenizer)._encode_plus
    monkeypatch.setattr(type(tokenizer), "_encode_plus", counted)
    call = {"max_new_tokens": 2, "num_return_sequences": 3, "seed": 0, "chat": chat}
    hf.complete(model, tokenizer, ["first", "second"], **call)
    assert counts == {"first": 1, "second": 1}

    counts.clear()
    prompts, configs = ["first", {"prompt": "second", "top_k": 3}], [None, SamplingConfig()]
    evaluate.run(prompts, model, tmp_path / "o", configs, tokenizer=tokenizer, batch_size=2, **call)
    assert counts == {"first": 1, "second": 1}

    counts.clear()
    evaluate.score(model, tokenizer, "first", [" a", " b", " c"], chat=chat)
    assert counts == {"first": 1 + 3}  # and as a part of each joined text


def test_a_run_can_force_a_word_of_several_tokens(saved, tmp_path):
    _, model, tokenizer = saved
    call = {"num_beams": 3, "force_words": ["ox"], "max_new_tokens": 6}
    evaluate.run(["Hello"], model, tmp_path / "out", tokenizer=tokenizer, **call)
    [record] = runs.read(tmp_path / "out")
    assert " ox" in record["text"]
    assert record["tokens"] == hf.complete(model, tokenizer, "Hello", **call)[0][0].tokens


def test_a_run_makes_only_the_samples_that_are_missing(saved, tmp_path):
    model, tokenizer = runs.tiny_parts()
    call = {"tokenizer": tokenizer, "seed": 1, "max_new_tokens": 2, "num_return_sequences": 4}
    shapes = tiny.record_calls(model)
    output = evaluate.run(["Hello"], model, tmp_path / "out", **call).output
    whole = runs.tokens(output)
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[1:]))
    assert evaluate.run(["Hello"], model, output, **call).written == 1
    assert (runs.tokens(output), shapes[-1]) == (whole, (1, 1))


def test_the_model_reads_what_a_callback_wrote_into_the_ids():
    def overwrite(input_ids, scores):
        input_ids[:, -1] = torch.where(input_ids[:, -1] % 2 == 0, 20, input_ids[:, -1])
        return torch.zeros(len(input_ids), dtype=torch.bool)

    model = tiny.tiny_model("llama")
    call = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 9, "eos_token_id": None}
    expected = model.generate(**call, stopping_criteria=[overwrite])
    assert hf.generate(model, **call, stopping_criteria=[overwrite]).equal(expected)
    assert 20 in expected


def test_rows_can_swap_places_after_steps_in_inference_mode():
    gpt2 = tiny.tiny_model("gpt2")
    model = hf.Model(gpt2)
    with torch.inference_mode():
        model.start([[5, 6]])
        model.advance([7, 8], [0, 0])
    logits = model.advance([3, 4], [1, 0])
    torch.testing.assert_close(logits[0], tiny.uncached_logits(gpt2, [5, 6], [8, 3]))


def test_a_callbacks_own_error_reaches_the_caller(saved):
    def fail(event):
        pydecode.sample([[0.0], [0.0], [float("nan")]])

    with pytest.raises(pydecode.LogitsError, match="row 2 has a NaN"):
        hf.complete(*saved[1:], "Hello", on_token=fail)


def test_a_compared_temperature_brings_back_the_stages_that_greedy_set_aside(command):
    flags = "--prompt", "Hello", "--no-do-sample", "--compare", '{"temperature": 1}'
    assert command("explain", {"top_k": 5}, *flags)[1].count("top_k=5") == 1
