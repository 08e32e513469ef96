"""Runs on a Ray cluster of this machine."""

import ipaddress
import types

import pytest

from pydecode import evaluate
from tests.evaluate import runs

pytest.importorskip("transformers")
psutil = pytest.importorskip("psutil")
ray = pytest.importorskip("ray")

from pydecode.evaluate import _ray  # noqa: E402

PROMPTS = [f"{'the cat ' * (i % 4)}{i}" for i in range(40)] + ["far too long " * 9]
OPTIONS = {"seed": 5, "max_new_tokens": 6, "num_return_sequences": 2, "batch_size": 8}


@pytest.fixture(scope="module")
def cluster():
    _ray._connect("local", 2)
    yield
    ray.shutdown()


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_killed_worker_loses_and_doubles_nothing(tmp_path, monkeypatch):
    folder = runs.save_tiny_model(tmp_path / "model")
    evaluate.run(PROMPTS, folder, tmp_path / "local", **OPTIONS)
    killed = runs.kill_a_ray_worker(monkeypatch, at_batch=4)
    summary = evaluate.run(
        PROMPTS, folder, tmp_path / "ray", ray_address="auto", workers=2, **OPTIONS
    )
    assert len(killed) == 1
    assert (summary.written, summary.failed) == (82, 2)
    assert runs.tokens(tmp_path / "ray") == runs.tokens(tmp_path / "local")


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
    assert _ray._cpus_each(nodes, workers) == cpus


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
    pool = object.__new__(_ray.Pool)
    pool._batch_size, pool._expected = 32, {"configs": {"c": {"num_beams": beams}}}
    pool._packed, pool._actors = packed, [None, None]
    tasks = [_ray.Task(types.SimpleNamespace(content="a"), "c", range(samples))] * count
    assert list(map(len, pool._shares(tasks))) == sizes
