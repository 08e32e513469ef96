"""A grammar over the tokenizer of mistral-common, which is like no other."""

import json
from pathlib import Path

import pytest

from tests.engine.constraints.grammars import walks

transformers = pytest.importorskip("transformers", "5.0")
mistral_common = pytest.importorskip("mistral_common")


def test_a_grammar_binds_the_answer_of_a_chat(tmp_path):
    tekken = json.loads(
        (Path(mistral_common.__file__).parent / "data/tekken_240911.json").read_bytes()
    )
    tekken["vocab"] = tekken["vocab"][:1000]
    tekken["config"] |= {"default_num_special_tokens": 100, "default_vocab_size": 1100}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken), encoding="utf-8")
    tokenizer = transformers.MistralCommonBackend(tmp_path / "tekken.json")

    choices = ["yes", " no", "🦩"]
    results = walks(tokenizer, new_turn=True, count=30, choices=choices)
    assert {result.text for result in results} == set(choices)
