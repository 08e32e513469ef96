"""The examples run on real models, and do what they say."""

import json
import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = [pytest.mark.models, pytest.mark.slow]


def load(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_a_drafted_text_is_plain_samplings_with_fewer_calls(capsys):
    load("speculative")["main"](["--prompt", "The old lighthouse", "--tokens", "20"])
    output = capsys.readouterr().out
    assert "same tokens as plain sampling: 1 of 1" in output
    assert int(re.search(r"target model: (\d+) for 20", output)[1]) < 20
    # Some drafts failed, so the caches were taken back.
    assert 0 < float(re.search(r"accepted: ([\d.]+)%", output)[1]) < 100


def test_masked_output_fits_its_schema(capsys):
    pytest.importorskip("llguidance")
    jsonschema = pytest.importorskip("jsonschema")
    example = load("structured_output")
    example["main"](["--samples", "3"])
    texts = capsys.readouterr().out.splitlines()
    assert len(set(texts)) == 3
    for text in texts:
        jsonschema.validate(json.loads(text), example["SCHEMA"])
