"""Workers on a Ray cluster. They only compute: the calling process alone writes the output.

Every private name of Ray is in `_connect`, so the ``ray`` extra admits only the tested releases.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

from pydecode._imports import needs_extra
from pydecode._inputs.resources import set_memory_share, usable_cpus
from pydecode.evaluate._records.changes import between_workers
from pydecode.evaluate._records.files import Record
from pydecode.evaluate._running.ledger import Task
from pydecode.evaluate._running.spec import RunSpec

with needs_extra("ray", "running on a cluster", "ray"):
    import ray

_RETRIES = 3
# A packed runner refills its rows within a share, so that holds up to this many batches.
_BATCHES_IN_A_SHARE = 8


@contextlib.contextmanager
def cluster(spec: RunSpec, seed: int, address: str, workers: int | None) -> Iterator["Pool"]:
    """Connect to a cluster, or start a local one, and keep a pool of workers on it."""
    with contextlib.ExitStack() as stack:
        kind, _, index = str(spec.loading.get("device")).partition(":")
        if kind == "cuda" and index not in ("", "0"):
            stack.enter_context(mock.patch.dict(os.environ, _only_gpu(index, address)))
            spec = dataclasses.replace(spec, loading=spec.loading | {"device": "cuda"})
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(address, workers or 1)
        elif address != "auto":
            raise ValueError("this process is connected to Ray already: pass ray_address='auto'.")
        yield stack.enter_context(contextlib.closing(Pool(spec, seed, workers)))


def _only_gpu(index: str, address: str) -> dict[str, str]:
    """Return what leaves a local cluster one GPU. A worker sees its own as the first."""
    if address != "local":
        raise ValueError(f"Ray chooses each worker's GPU: give the device cuda, not cuda:{index}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    own = [index] if visible is None else visible.split(",")[int(index) :][:1]
    return {"CUDA_VISIBLE_DEVICES": "".join(own)}


def _connect(address: str, workers: int) -> None:
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != "local":
        ray.init(address, **quiet)
        return
    # Ray has no public switch for a cluster that keeps to this machine. These are the settings
    # that bind it to loopback on macOS. Its API server, which starts even without a dashboard,
    # would ask the clouds' metadata addresses where it runs.
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    # Workers get the priority of a run without Ray. By default, any other work starves them.
    environment["RAY_worker_niceness"] = os.environ.get("RAY_worker_niceness", "0")  # noqa: SIM112
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        cpus = max(usable_cpus(), workers)
        ray.init("local", num_cpus=cpus, include_dashboard=False, **quiet)


def _share_of_node() -> float:
    """Return the part of its node's CPUs that this worker holds."""
    library: Any = ray
    context = library.get_runtime_context()
    [node] = (node for node in library.nodes() if node["NodeID"] == context.get_node_id())
    return float(context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"])


class _RemoteWorker:
    """Loads its model at the first call, so that a failure is that call's, and is not retried."""

    _worker: Any = None

    def call(self, setup: list[Any], expected: Record | None, method: str, *arguments: Any) -> Any:
        if self._worker is None:
            from pydecode.evaluate._running.worker import Worker

            set_memory_share(_share_of_node())
            self._worker = Worker(*ray.get(setup[0]))
            self._settings, *_ = self._worker.describe()
        if expected is not None and (changes := between_workers(expected, self._settings)):
            raise ValueError(f"the workers loaded different models: {changes}.")
        return getattr(self._worker, method)(*arguments)


class Pool:
    """Does what one `Worker` does. Ray restarts a worker that dies, and runs its share again."""

    def __init__(self, spec: RunSpec, seed: int, count: int | None) -> None:
        library: Any = ray
        nodes = [node["Resources"] for node in library.nodes() if node["Alive"]]
        device = str(spec.loading.get("device"))
        gpus = int(device.startswith("cuda"))
        if device == "auto":  # each copy spans the GPUs of a node
            gpus = int(max((node.get("GPU", 0) for node in nodes), default=0))
        if gpus and not any(node.get("GPU", 0) >= gpus for node in nodes):
            raise ValueError(
                f"the device is {device}, but the cluster has no GPU. Add a node that has one, or "
                "give the device cpu."
            )
        if count is None:
            places = (node.get("GPU", 0) // gpus if gpus else "CPU" in node for node in nodes)
            count = max(1, int(sum(places)))
        cpus = _cpus_each([int(node.get("CPU", 0)) for node in nodes], count)
        if gpus:  # tokens are chosen on the CPU, so a GPU brings its share of its node's
            hosts = (node for node in nodes if node.get("GPU", 0) >= gpus)
            cpus = max(1, int(min(node.get("CPU", 0) // (node["GPU"] // gpus) for node in hosts)))
        actor = library.remote(_RemoteWorker).options(
            num_cpus=cpus, num_gpus=gpus, max_restarts=_RETRIES, max_task_retries=_RETRIES
        )
        # Any call may be the first after a restart. In a list, Ray fetches this only on demand.
        self._setup = [ray.put((spec, seed))]
        self._batch_size, self._packed = spec.batch_size, False
        self._actors = [actor.remote() for _ in range(count)]
        self._expected: Record | None = None
        self._idle = list(self._actors)
        self._busy: dict[Any, tuple[Any, str]] = {}
        while self._idle:
            self._submit("describe")

    def close(self) -> None:
        """Stop the workers."""
        for actor in self._actors:
            ray.kill(actor)

    def describe(self) -> tuple[Record, Record, Any]:
        """Return what the first worker to load its model says."""
        _, (settings, environment, plans) = self._next()
        self._expected, self._packed = settings, environment["runner"] == "packed"
        return settings, environment | {"ray": ray.__version__}, plans

    def first_changed(self, prompts: list[Any]) -> Any:
        """Do `Worker.first_changed`."""
        return self._ask("first_changed", prompts)

    def outdated(self, samples: list[Any]) -> Any:
        """Do `Worker.outdated`."""
        return self._ask("outdated", samples)

    def _ask(self, method: str, argument: Any) -> Any:
        """Ask a worker that has loaded its model."""
        self._submit(method, argument)
        while (answer := self._next())[0] != method:
            pass
        return answer[1]

    def run(self, windows: Iterator[list[Task]]) -> Iterator[list[Record]]:
        """Yield the records of all tasks, a share at a time, as they are finished."""
        shares = (share for tasks in windows for share in self._shares(tasks))
        while True:
            while self._idle and (share := next(shares, None)):
                self._submit("generate", share)
            # A worker that still waits for its place in the cluster must not hold up the end.
            if self._idle and all(method == "describe" for _, method in self._busy.values()):
                return
            method, result = self._next()
            if method == "generate":
                yield result

    def _shares(self, tasks: list[Task]) -> Iterator[list[Task]]:
        """Cut tasks, which are sorted by text. Characters stand in for tokens in their lengths."""
        assert self._expected is not None
        share: list[Task] = []
        rows, most = 0, self._batch_size
        if self._packed:
            each = sum(len(task.samples) for task in tasks) // (2 * len(self._actors) * most)
            most *= min(max(each, 1), _BATCHES_IN_A_SHARE)
        else:
            tasks = sorted(tasks, key=lambda task: -len(str(task.prompt.content)))
        for task in tasks:
            settings = self._expected["configs"][task.config] | task.prompt.options
            beams = settings["num_beams"]
            is_one_search = beams > 1 or settings.get("replacement") is False
            size = len(task.samples) if is_one_search else most
            for start in range(0, len(task.samples), size):
                part = task._replace(samples=task.samples[start : start + size])
                if (rows := rows + max(beams, len(part.samples))) > most and share:
                    yield share
                    share, rows = [], max(beams, len(part.samples))
                share.append(part)
        if share:
            yield share

    def _submit(self, method: str, *arguments: Any) -> None:
        actor = self._idle.pop()
        call = actor.call.remote(self._setup, self._expected, method, *arguments)
        self._busy[call] = actor, method

    def _next(self) -> tuple[str, Any]:
        [ready], _ = ray.wait(list(self._busy))
        actor, method = self._busy.pop(ready)
        try:
            result = ray.get(ready)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise ConnectionError(
                f"a worker was lost, and {_RETRIES} retries did not bring it back. If memory is "
                f"short, lower the batch size. The same command resumes. Ray says: {error}"
            ) from error
        self._idle.append(actor)
        return method, result


def _cpus_each(nodes: list[int], workers: int) -> int:
    """Return the most CPUs that each worker can have, with all of them fitting on the nodes."""
    shares = range(1, max(nodes, default=0) + 1)
    return max((n for n in shares if sum(cpus // n for cpus in nodes) >= workers), default=1)
