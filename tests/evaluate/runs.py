"""What the tests of runs share."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pydecode


def tiny_parts(model_type="gpt2", **sizes):
    from tests.hf import tiny, vocabularies

    tokenizer = vocabularies.byte_level()
    return tiny.tiny_model(model_type, vocab_size=len(tokenizer), **sizes), tokenizer


def save_tiny_model(folder, **sizes):
    for part in tiny_parts(**sizes):
        part.save_pretrained(folder)
    return folder


def read(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    lines = Path(path).read_text(encoding="utf-8").splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def run_path(output):
    return Path(f"{output}.run.json")


def read_run(output):
    return json.loads(run_path(output).read_text(encoding="utf-8"))


def tokens(path):
    """Return each record's tokens by its key, which must not repeat."""
    records = read(path)
    found = {(r["id"], r["config"], r["sample"]): r["tokens"] for r in records}
    assert len(found) == len(records)
    return found


def write_jsonl(path, items):
    path.write_text("".join(json.dumps(item) + "\n" for item in items), encoding="utf-8")
    return path


def environment():
    return {**os.environ, "PYTHONPATH": str(Path(pydecode.__file__).parents[1])}


def start_and_wait_for_records(arguments, output, count):
    """Start the command, and return its process once it has written `count` records."""
    command = [sys.executable, "-m", "pydecode", *map(str, arguments)]
    process = subprocess.Popen(command, env=environment())
    while not output.exists() or output.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.01)
    return process


def kill_a_ray_worker(monkeypatch, at_batch):
    """Kill the worker that is given this batch. The list that is returned gets its process id."""
    import psutil
    import ray

    from pydecode.evaluate._running.ray_workers import RayWorkers

    submit, batches, killed = RayWorkers._submit, [], []

    def submit_and_kill(pool, method, *arguments):
        if method == "run":
            batches.append(arguments)
        if killed or len(batches) != at_batch:
            return submit(pool, method, *arguments)
        killed.append(ray.get(pool._idle[-1].__ray_call__.remote(lambda _: os.getpid())))
        [worker] = (p for p in psutil.Process().children(recursive=True) if p.pid == killed[0])
        worker.suspend()  # or a tiny model might finish first
        submit(pool, method, *arguments)
        time.sleep(0.1)
        return worker.kill()

    monkeypatch.setattr(RayWorkers, "_submit", submit_and_kill)
    return killed
