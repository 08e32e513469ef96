"""A folder with ``tekken.json``, for which transformers loads Mistral's own tokenizer."""

import shutil
from pathlib import Path

import pytest

from pydecode import evaluate
from tests.evaluate import runs
from tests.fresh_process import mostly_torch

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", "5.0")
mistral_common = pytest.importorskip("mistral_common")

from pydecode import hf  # noqa: E402
from tests.hf.tiny import tiny_model  # noqa: E402

HELLO = [{"role": "user", "content": "Hello"}]
pytestmark = [pytest.mark.slow, mostly_torch]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    model = tiny_model("mistral", vocab_size=2**17)
    model.save_pretrained(folder)
    shutil.copy(
        Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert "MistralCommon" in type(tokenizer).__name__
    return folder, model, tokenizer


def test_a_run_is_a_chat_by_default_and_gives_the_stock_text(saved, tmp_path):
    folder, model, tokenizer = saved
    inputs = tokenizer.apply_chat_template(HELLO, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :].tolist()
    evaluate.run(["Hello"], folder, tmp_path / "out", max_new_tokens=5)
    [record] = runs.read(tmp_path / "out")
    assert (record["tokens"], record["text"]) == (new, tokenizer.decode(new))


def test_a_character_that_spans_tokens_comes_out_whole(saved):
    _, model, tokenizer = saved
    ids = tokenizer.encode("🦩", add_special_tokens=False)
    assert len(ids) > 1

    def spell(owners, rows):
        return torch.arange(2**17) == ids[len(rows[0]) - 2]

    [[found]] = hf.complete(model, tokenizer, "a", max_new_tokens=len(ids), mask_fn=spell)
    assert found.text == "🦩"


def test_an_answer_is_scored_after_the_templates_own_tokens(saved):
    _, model, tokenizer = saved
    ids = tokenizer.apply_chat_template(HELLO)["input_ids"]
    [token] = tokenizer.encode("Hi", add_special_tokens=False)
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[token].item()
    [found] = evaluate.score(model, tokenizer, HELLO, "Hi")
    assert found.logprobs == pytest.approx([expected], abs=1e-4)
