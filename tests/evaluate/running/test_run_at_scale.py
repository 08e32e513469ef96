"""The tokens of a run however it is cut up, and memory for many prompts. -s shows figures."""

import gzip
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import pydecode
from pydecode.cli import main
from pydecode.evaluate._records.replay import replay
from tests.conftest import TEXT
from tests.evaluate import runs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

full = pytest.mark.skipif(os.environ.get("PYDECODE_TEST_FULL") != "1", reason="takes minutes")
MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 8
ROUNDING = 1e-3


def is_near_tie(logits, tokens, config, **draw):
    """Say whether each token wins the draw once its logit is raised by a rounding error."""
    nudged = np.tile(logits, (len(tokens), 1))
    nudged[range(len(tokens)), tokens] += ROUNDING
    return [int(pydecode.sample(row, config, **draw)) for row in nudged] == list(tokens)


def test_a_near_tie_is_told_from_a_clear_win():
    greedy = pydecode.SamplingConfig(temperature=0)
    assert is_near_tie(np.array([1, 1.0001, 0.99]), (0, 1), greedy)
    assert not is_near_tie(np.array([1, 1.0001, 0.99]), (1, 2), greedy)


def changed_prompts(model, output, other):
    """Count the prompts whose tokens differ, each of which must part at a near-tie."""
    ours, theirs = runs.tokens(output), runs.tokens(other)
    assert ours.keys() == theirs.keys()
    changed = [key for key in ours if ours[key] != theirs[key]]
    for key in changed:
        pairs = enumerate(zip(ours[key], theirs[key], strict=False))
        step, pair = next((step, pair) for step, pair in pairs if pair[0] != pair[1])
        saved = replay(output, key[0])
        with torch.no_grad():
            logits = model(torch.tensor([saved.prompt_ids + saved.generated[:step]])).logits
        draw = {"seed": saved.seed, "stream": saved.stream, "step": step}
        assert is_near_tie(logits[0, -1].numpy(), pair, saved.config, **draw)
    return len(changed)


def stock_tokens(model, prompts, batch_size):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    transformers.set_seed(0)
    found = {}
    for start in range(0, len(prompts), batch_size):
        texts = prompts[start : start + batch_size]
        inputs = tokenizer(texts, return_tensors="pt", padding=True)
        ids = model.generate(
            **inputs, do_sample=True, top_p=0.9, max_new_tokens=NEW_TOKENS, pad_token_id=50256
        )
        found |= zip(texts, ids[:, inputs.input_ids.shape[1] :].tolist(), strict=True)
    return found


@full
@pytest.mark.models
def test_200_prompts_give_the_same_tokens_however_they_are_run(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    words, rng = TEXT.split(), random.Random(0)
    prompts = [f"{i}. {' '.join(words[i % 29 :][: rng.randint(1, 10)])}" for i in range(200)]
    shuffled = rng.sample(prompts, len(prompts))
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def command(name, *flags, items=prompts):
        path = runs.write_jsonl(tmp_path / f"{name}.jsonl", items)
        shared = ["--seed", "0", "--top-p", "0.9", "--max-new-tokens", str(NEW_TOKENS)]
        output = str(tmp_path / name)
        return ["run", str(path), "--model", MODEL, "--output", output, *shared, *flags]

    assert main(command("batch 32")) == 0
    process = runs.start_and_wait_for_records(command("killed"), tmp_path / "killed", 64)
    process.kill()
    process.wait()
    assert len(runs.read(tmp_path / "killed")) < 200
    killed = runs.kill_a_ray_worker(monkeypatch, at_batch=4)
    for name, *flags in (
        ("killed",),
        ("shuffled",),
        ("batch 7", "--batch-size", "7"),
        ("ray", "--ray-address", "local", "--workers", "2"),
        ("batch 1", "--batch-size", "1"),
    ):
        assert main(command(name, *flags, items=shuffled if name == "shuffled" else prompts)) == 0
        changed = changed_prompts(model, tmp_path / "batch 32", tmp_path / name)
        print(f"pydecode, {name}: {changed} of 200 prompts changed")
    assert killed

    usual = stock_tokens(model, prompts, 32)
    for name, items, size in (("batch 7", prompts, 7), ("shuffled", shuffled, 32)):
        other = stock_tokens(model, items, size)
        changed = sum(usual[text] != other[text] for text in prompts)
        print(f"transformers, {name}: {changed} of 200 prompts changed")


def saved_as(suffix, path, rows):
    if suffix == ".parquet":
        pytest.importorskip("pandas").DataFrame(rows).to_parquet(path)
    elif suffix == ".json":
        path.write_text(json.dumps(rows, indent=1))
    elif suffix == ".jsonl.gz":
        path.write_bytes(gzip.compress(runs.write_jsonl(path, rows).read_bytes(), 1))
    else:
        runs.write_jsonl(path, rows)
    return path


@full
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".json", ".parquet"])
def test_memory_stays_flat_from_10_000_to_100_000_prompts(tmp_path, suffix):
    folder = runs.save_tiny_model(tmp_path / "model")
    script = (
        "import sys; from pydecode.cli import main; assert main(sys.argv[1:]) == 0\n"
        "print(next(l for l in open('/proc/self/status') if l.startswith('VmHWM')).split()[1])"
    )

    def peak_mib(count):
        rng = random.Random(0)
        rows = [{"prompt": str(i), "answer": rng.randbytes(200).hex()} for i in range(count)]
        path = saved_as(suffix, tmp_path / f"{count}{suffix}", rows)
        flags = ["--model", folder, "--seed", "0", "--max-new-tokens", "1", "--batch-size", "128"]
        command = [sys.executable, "-c", script, "run", path, "--output", f"{path}.out", *flags]
        return int(subprocess.check_output(command, env=runs.environment())) / 1024

    few, many, resumed = peak_mib(10_000), peak_mib(100_000), peak_mib(100_000)
    print(f"peak MiB: {few:.0f} for 10,000, {many:.0f} for 100,000, {resumed:.0f} to resume those")
    assert len(runs.tokens(tmp_path / f"100000{suffix}.out")) == 100_000
    assert max(many, resumed) < few + 10
