"""There is no top-k unless the call or the model's own file names one."""

import json

import pytest
import torch
import transformers

from pydecode import cli, evaluate, hf
from tests.evaluate import runs

OPTIONS = {"temperature": 50.0, "seed": 0, "max_new_tokens": 8}


@pytest.fixture
def load(tmp_path):
    model, tokenizer = runs.tiny_parts()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def with_file(**stored):
        text = json.dumps({"do_sample": True, **stored})
        (tmp_path / "generation_config.json").write_text(text)
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tokenizer

    return with_file


@pytest.mark.parametrize(
    ("stored", "given", "cut"),
    [
        ({}, {}, None),
        ({"top_k": None}, {}, None),
        ({"top_k": 20}, {}, 20),
        ({"top_k": 50}, {}, 50),
        ({}, {"top_k": 50}, 50),
        ({"top_k": 50}, {"top_k": 0}, None),
    ],
)
def test_only_a_named_top_k_cuts(load, tmp_path, stored, given, cut):
    model, tokenizer = load(**stored)
    options = {"kept_tokens": True, **OPTIONS, **given}
    [[result]] = hf.complete(model, tokenizer, "a", **options)
    evaluate.run(["a"], tmp_path, tmp_path / "out", progress=False, **options)
    [record] = runs.read(tmp_path / "out")
    assert len(result.kept_tokens[0]) == (cut or len(tokenizer))
    assert len(record["kept_tokens"][0]) == (cut or len(tokenizer))


def test_the_command_draws_from_all_tokens(load, tmp_path, capsys):
    load()

    def printed(*flags):
        usual = ["--prompt", "a", "--temperature", "50", "--seed", "0", "--max-new-tokens", "8"]
        assert cli.main(["generate", "--model", str(tmp_path), *usual, *flags]) == 0
        return capsys.readouterr().out

    assert printed() == printed("--top-k", "0") != printed("--top-k", "50")


def test_the_stand_in_keeps_the_cut_of_transformers(load):
    model, _ = load()
    ids = torch.tensor([[5, 6]])
    options = OPTIONS | {"max_new_tokens": 1, "num_return_sequences": 600}
    drawn = hf.generate(model, ids, **options)[:, -1]
    assert set(drawn.tolist()) == set(model(ids).logits[0, -1].topk(50).indices.tolist())
