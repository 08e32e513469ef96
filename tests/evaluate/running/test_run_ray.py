"""Runs on a Ray cluster of this machine."""

import ipaddress
import os
import sys
import types

import pytest

from pydecode import evaluate
from pydecode._inputs import resources
from pydecode.cli import _stages
from pydecode.evaluate._running.placement import place_workers
from pydecode.evaluate._running.shares import cut_into_shares
from pydecode.evaluate._running.tasks import Task
from tests.evaluate import runs

pytest.importorskip("transformers")
psutil = pytest.importorskip("psutil")
ray = pytest.importorskip("ray")

from pydecode.evaluate._running import ray_workers  # noqa: E402

PROMPTS = [f"{'the cat ' * (i % 4)}{i}" for i in range(40)] + ["far too long " * 9]
OPTIONS = {"seed": 5, "max_new_tokens": 6, "num_return_sequences": 2, "batch_size": 8}


@pytest.fixture(scope="module")
def cluster():
    ray_workers._connect("local", 2)
    yield
    ray.shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_killed_worker_loses_and_doubles_nothing_and_workers_share_memory(tmp_path, monkeypatch):
    def ask_and_close(pool):
        ask = (actor.__ray_call__.remote for actor in pool._actors)
        memory.append(ray.get([call(lambda _: resources.usable_memory()) for call in ask]))
        close(pool)

    memory, close = [], ray_workers.RayWorkers.close
    monkeypatch.setattr(ray_workers.RayWorkers, "close", ask_and_close)
    folder = runs.save_tiny_model(tmp_path / "model")
    evaluate.run(PROMPTS, folder, tmp_path / "local", **OPTIONS)
    killed = runs.kill_a_ray_worker(monkeypatch, at_batch=4)
    summary = evaluate.run(
        PROMPTS, folder, tmp_path / "ray", ray_address="auto", workers=2, **OPTIONS
    )
    assert len(killed) == 1
    assert (summary.written, summary.failed) == (82, 2)
    assert runs.tokens(tmp_path / "ray") == runs.tokens(tmp_path / "local")
    rows = [*PROMPTS, {"turns": ["new", "and its next turn"]}]  # which fail, with no template
    more = evaluate.run([*rows, "new"], folder, tmp_path / "ray", ray_address="auto", **OPTIONS)
    assert (more.written, more.failed) == (2 + 4, 2 + 4)
    of_two, [of_one] = memory
    assert of_one / 2 < sum(of_two) <= of_one == resources.usable_memory()


PROGRAM = """
import tool_beside_it
def enough(prompt, tokens, row):
    return len(tokens) > prompt % 3 + row.sample and "enough"
async def solve(row, lm):
    draft = await lm.complete(row["prompt"])
    return await lm.complete(tool_beside_it.marked(draft.text))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_program_a_stop_fn_and_the_module_beside_them_reach_the_workers(
    tmp_path, saved, folder, monkeypatch
):
    monkeypatch.setattr(sys, "path", list(sys.path))
    saved("tool_beside_it.py", "def marked(text): return f'[{text}]'")
    mine = saved("mine.py", PROGRAM)
    configs = {"plain": {}, "program": {"program": _stages.load_program(f"{mine}:solve")}}
    options = OPTIONS | {"stop_fn": _stages.load(f"{mine}:enough")}
    evaluate.run(PROMPTS[-9:], folder, tmp_path / "local", configs, **options)
    on_ray = {"ray_address": "auto", "workers": 1}
    summary = evaluate.run(PROMPTS[-9:], folder, tmp_path / "ray", configs, **options, **on_ray)
    assert (summary.written, summary.failed) == (36, 4)
    local, of_ray = (
        sorted((tmp_path / name).read_bytes().splitlines()) for name in ("local", "ray")
    )
    assert of_ray == local


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_local_cluster_listens_on_loopback_alone_and_has_no_api_server():
    processes = psutil.Process().children(recursive=True)
    listening = []
    for process in processes:
        try:
            assert not any(word.endswith("dashboard/dashboard.py") for word in process.cmdline())
            listening += [c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"]
        except psutil.NoSuchProcess:
            continue
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_another_address_is_refused_while_connected(tmp_path):
    with pytest.raises(ValueError, match="connected to Ray already"):
        evaluate.run(["a"], "unused", tmp_path / "out", ray_address="local")


@pytest.mark.parametrize(
    ("nodes", "workers", "cpus"), [([8], 2, 4), ([8, 8], 3, 4), ([0, 16], 1, 16), ([], 2, 1)]
)
def test_workers_get_the_most_cpus_with_which_all_fit(nodes, workers, cpus):
    assert place_workers([{"CPU": count} for count in nodes], "cpu", workers).cpus == cpus


@pytest.mark.parametrize(
    ("packed", "beams", "samples", "count", "sizes"),
    [
        (False, 1, 5, 13, [6, 6, 1]),
        (False, 5, 2, 13, [6, 6, 1]),
        (True, 1, 1, 64, [32, 32]),  # no worker is left idle
        (True, 1, 1, 400, [96, 96, 96, 96, 16]),  # several batches, so that rows are refilled
    ],
)
def test_a_worker_gets_whole_batches(packed, beams, samples, count, sizes):
    tasks = [Task(types.SimpleNamespace(content="a", options={}), "c", range(samples))] * count
    configs = {"c": {"num_beams": beams}}
    shares = cut_into_shares(tasks, configs, batch_size=32, workers=2, is_packed=packed)
    assert list(map(len, shares)) == sizes


class StartedError(Exception):
    """Holds what Ray is asked for."""


@pytest.fixture
def asked_for(tmp_path, monkeypatch):
    """Return what a run asks of a mock of Ray that has these nodes."""

    def options(**resources):
        raise StartedError(resources | {"visible": os.environ.get("CUDA_VISIBLE_DEVICES")})

    def call(nodes, address="local", **loading):
        monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": n} for n in nodes])
        with pytest.raises(StartedError) as started:
            evaluate.run(["a"], "unused", tmp_path / "out", ray_address=address, **loading)
        return started.value.args[0]

    for name in ("init", "shutdown", "is_initialized"):
        monkeypatch.setattr(ray, name, lambda *args, **kwargs: None)
    monkeypatch.setattr(ray, "remote", lambda kind: types.SimpleNamespace(options=options))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return call


def test_a_gpu_worker_gets_its_share_of_its_nodes_cpus(asked_for):
    asked = asked_for([{"CPU": 2}, {"CPU": 32, "GPU": 4}], device="cuda")
    assert (asked["num_cpus"], asked["num_gpus"]) == (8, 1)


def test_a_local_cluster_gets_only_the_gpu_that_is_named(asked_for, monkeypatch):
    nodes = [{"CPU": 8, "GPU": 1}]
    assert asked_for(nodes, device="cuda:1")["visible"] == "1"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert asked_for(nodes, device="cuda:1")["visible"] == "6"
    with pytest.raises(ValueError, match="give the device cuda, not cuda:1"):
        asked_for(nodes, "auto", device="cuda:1")


def test_a_cluster_without_the_gpu_that_is_asked_for_is_refused(asked_for):
    with pytest.raises(ValueError, match="the cluster has no GPU"):
        asked_for([{"CPU": 8}], device="cuda")


def test_a_local_cluster_starts_where_the_system_has_no_cpu_affinity(asked_for, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert asked_for([{"CPU": 8}])["num_cpus"] == 8
