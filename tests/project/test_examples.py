"""The examples run on real models, and do what they say."""

import gzip
import itertools
import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

from pydecode import cli

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = [pytest.mark.models, pytest.mark.slow]


def load(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_a_drafted_text_is_plain_samplings_with_fewer_calls(capsys):
    load("speculative")["main"](["--prompt", "The old lighthouse", "--tokens", "20"])
    output = capsys.readouterr().out
    assert "same tokens as plain sampling: 1 of 1" in output
    assert int(re.search(r"target model: (\d+) for 20", output)[1]) < 20
    # Some drafts failed, so the caches were taken back.
    assert 0 < float(re.search(r"accepted: ([\d.]+)%", output)[1]) < 100


def test_power_sampling_continues_the_prompt(capsys):
    load("power_sampling")["main"](["--prompt", "1, 2, 3,", "--particles", "4", "--tokens", "4"])
    assert capsys.readouterr().out == "1, 2, 3, 4, 5,\n"


def test_the_readmes_commands_turn_its_problems_into_its_table(tmp_path, monkeypatch, capsys):
    """Only the number of problems and of tokens is smaller, so the figures are others."""
    pytest.importorskip("pandas")
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    commands, table = re.search(r"(?s)\n(pydecode run .*?)```\s+```text\n(.*?)```", readme).groups()
    run, report = (shlex.split(line)[1:] for line in commands.replace("\\\n", "").splitlines())
    monkeypatch.chdir(tmp_path)
    load("problems")["main"]([run[1], "--count", "2"])
    for row in map(json.loads, gzip.decompress(Path(run[1]).read_bytes()).splitlines()):
        working, result = row["answer"].split(" = ")
        assert eval(working) == int(result)
    assert cli.main([*run, "--max-new-tokens", "4"]) == cli.main(report) == 0

    def form(text):
        return re.sub(r"( +\d[\d.]*)+", " N", text).split()

    assert form(capsys.readouterr().out) == form(table)
    assert Path("table.png").read_bytes().startswith(b"\x89PNG")


class Chain:
    """The next token depends on the last. 0 is EOS."""

    AFTER = np.array([[0.1, 0.45, 0.45], [0.3, 0.35, 0.35], [0.15, 0.8, 0.05]])

    def start(self, prompts):
        return self.advance([row[-1] for row in prompts], None)

    def advance(self, tokens, parents):
        return np.log(self.AFTER[tokens])


def test_the_particles_weights_give_the_power_of_each_sequences_probability():
    whole = itertools.product(range(3), repeat=4)
    texts = sorted({text[: (*text, 0).index(0) + 1] for text in whole})

    def chances(table):
        found = np.array([table[(0, *text[:-1]), text].prod() for text in texts])
        return found / found.sum()

    options = {"alpha": 4, "count": 20_000, "max_new_tokens": 4, "eos_token_id": 0, "seed": 0}
    drawn, weights = load("power_sampling")["particles"](Chain(), [0], **options)
    shares = np.bincount([texts.index(tuple(text)) for text in drawn], weights, len(texts))
    power = Chain.AFTER**4
    assert np.abs(shares - chances(power)).sum() < 0.06
    assert np.abs(shares - chances(power / power.sum(1, keepdims=True))).sum() > 0.5
