"""The provider as Inspect finds it, through its entry point."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.evaluate import runs

pytest.importorskip("inspect_ai")

from inspect_ai.log import read_eval_log


def python(*arguments, folder):
    """Run Python, and keep all that Inspect writes in a folder."""
    environment = runs.environment() | {"XDG_DATA_HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_inspect_eval_runs_a_tool_and_a_samples_draws_depend_on_its_epoch_but_not_on_timing(
    tmp_path,
):
    pytest.importorskip("transformers")
    pytest.importorskip("llguidance")
    from tests.hf.chats import tokenizer_with
    from tests.hf.tiny import tiny_model

    tokenizer = tokenizer_with()
    tokenizer.save_pretrained(tmp_path / "model")
    model = tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "tasks.py").write_bytes(Path(__file__).with_name("tasks.py").read_bytes())
    result = python(
        *("-m", "inspect_ai._cli.main", "eval", "tasks.py", "--model", "pydecode/./model"),
        *("-M", "device=cpu", "-M", "min_p=0.01", "--seed", "3", "--max-tokens", "60"),
        *("--logprobs", "--log-dir", "logs", "--display", "plain", "--ctl-server", "false"),
        folder=tmp_path,
    )
    assert result.returncode == 0, result.stdout + result.stderr

    texts = []
    for path in (tmp_path / "logs").glob("*.eval"):
        log = read_eval_log(path)
        assert log.status == "success", log.error.traceback
        for sample in log.samples:
            _, asked, told, _ = sample.messages
            [call] = asked.tool_calls
            assert told.text == f"Behind the {call.arguments['side']} door is a goat."
            assert sample.output.choices[0].logprobs.content
        texts.append({(s.id, s.epoch): s.output.completion for s in log.samples})
    a_first, b_first = texts
    assert a_first == b_first
    assert len(set(a_first.values())) == 4


def test_the_entry_point_loads_without_torch_and_a_model_then_names_the_extra(tmp_path):
    script = """
import importlib.metadata, sys
sys.modules["torch"] = sys.modules["transformers"] = None
importlib.metadata.entry_points(group="inspect_ai")["pydecode"].load()
print("loaded")
from inspect_ai.model import get_model
get_model("pydecode/any")
"""
    result = python("-c", script, folder=tmp_path)
    assert result.stdout == "loaded\n", result.stderr
    assert 'pip install ".[inspect]"' in result.stderr
