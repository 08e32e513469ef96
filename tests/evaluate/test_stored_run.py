"""A run stored in format 1 stays readable, and can be carried on. Never write it again."""

import shutil
from pathlib import Path

import pytest

from pydecode import SamplingConfig, evaluate
from pydecode.evaluate import _records
from tests.evaluate import runs

STORED = Path(__file__).parents[1] / "data" / "run_v1.jsonl"
PROMPTS = [{"id": "q7", "prompt": "The cat", "answer": "sat"}, {"prompt": "1, 2,", "top_k": 3}]
OPTIONS = {"top_p": 0.9, "max_new_tokens": 4, "num_return_sequences": 2, "stop": "."}
MODEL = "distilbert/distilgpt2"


def test_a_stored_record_gives_what_redoes_it():
    saved = _records.replay(STORED, "q7", sample=1)
    assert (saved.model, saved.dtype, len(saved.revision)) == (MODEL, "float32", 40)
    assert (saved.prompt_ids, saved.seed, saved.stream) == ([464, 3797], 42, 0x1F9CD53D24728CBA)
    assert saved.config == SamplingConfig(
        top_k=50, top_k_ties="keep", top_p=0.9, eos_token_id=50256
    )


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:the model may round differently")
def test_a_stored_run_resumes_to_its_own_tokens(tmp_path):
    pytest.importorskip("transformers")
    output = tmp_path / STORED.name
    shutil.copy(_records.run_path(STORED), tmp_path)
    output.write_bytes(b"".join(STORED.read_bytes().splitlines(keepends=True)[::3]))
    with pytest.raises(ValueError, match=r"Pass --top-k 50 \(in Python, top_k=50\)"):
        evaluate.run(PROMPTS, MODEL, output, **OPTIONS)
    assert evaluate.run(PROMPTS, MODEL, output, top_k=50, **OPTIONS).written == 2
    assert runs.tokens(output) == runs.tokens(STORED)
