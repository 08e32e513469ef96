"""Workers on a Ray cluster. They only compute: the calling process alone writes the output.

Every private name of Ray is in `_connect`, so the ``ray`` extra admits only the tested releases.
"""

import contextlib
import dataclasses
import inspect
import logging
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

from pydecode._imports import needs_extra
from pydecode._inputs.callables import underlying_callable
from pydecode._inputs.resources import set_memory_share, usable_cpus
from pydecode.evaluate._records.changes import between_workers
from pydecode.evaluate._records.schema import PromptId, Record, RunSettings
from pydecode.evaluate._running.placement import place_workers
from pydecode.evaluate._running.shares import cut_into_shares
from pydecode.evaluate._running.spec import RunSpec
from pydecode.evaluate._running.tasks import (
    EarlierPrompt,
    EarlierSample,
    OutdatedCause,
    RunDescription,
    Task,
    Workers,
)

with needs_extra("ray", "running on a cluster", "ray"):
    import ray

_untyped_ray: Any = ray  # for the functions that Ray does not annotate
_RETRIES = 3

_Method = Literal["describe", "retokenized", "outdated", "run"]  # of `Workers`


@contextlib.contextmanager
def cluster(spec: RunSpec, seed: int, address: str, workers: int | None) -> Iterator[Workers]:
    """Connect to a cluster, or start a local one, and keep a pool of workers on it."""
    with contextlib.ExitStack() as stack:
        device_type, _, gpu_index = str(spec.loading.get("device")).partition(":")
        if device_type == "cuda" and gpu_index not in ("", "0"):
            if address != "local":
                raise ValueError(
                    f"Ray chooses each worker's GPU: give the device cuda, not cuda:{gpu_index}."
                )
            # The cluster is left only that GPU, which a worker then sees as its first.
            only_that_gpu = {"CUDA_VISIBLE_DEVICES": _visible_gpu(gpu_index)}
            stack.enter_context(mock.patch.dict(os.environ, only_that_gpu))
            spec = dataclasses.replace(spec, loading=spec.loading | {"device": "cuda"})
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(address, workers or 1)
        elif address != "auto":
            raise ValueError("this process is connected to Ray already: pass ray_address='auto'.")
        yield stack.enter_context(contextlib.closing(RayWorkers(spec, seed, workers)))


def _visible_gpu(index: str) -> str:
    """Return what the system calls the GPU that is ``cuda:index`` here, or "" if there is none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return index
    from_that_gpu = visible.split(",")[int(index) :]
    return from_that_gpu[0] if from_that_gpu else ""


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
    context = _untyped_ray.get_runtime_context()
    [node] = (node for node in _untyped_ray.nodes() if node["NodeID"] == context.get_node_id())
    return float(context.get_assigned_resources()["CPU"] / node["Resources"]["CPU"])


def _users_folders() -> list[str]:
    """Return where this process imports from, but for Python's and pip's folders.

    Ray sends a function's code, but only the names of the modules that it imports.
    """
    folders = [str(Path(entry).absolute()) for entry in sys.path]
    standard_library = sysconfig.get_path("stdlib")
    return [
        folder
        for folder in folders
        if not folder.startswith(standard_library) and not folder.endswith(("-packages", ".zip"))
    ]


def _send_scripts_whole(spec: RunSpec) -> None:
    """Have Ray send the code of a file that ``--program`` ran, which a node may not have."""
    for options in spec.configs.values():
        module = inspect.getmodule(underlying_callable(options.get("program")))
        if module is not None and module.__spec__ is None:
            _untyped_ray.cloudpickle.register_pickle_by_value(module)


class _Actor:
    """A `Worker` in a process of Ray's.

    It loads its model at the first call, so that a failure is that call's, and is not retried.
    """

    _worker: Workers | None = None

    def call(
        self, setup: list[Any], expected: RunSettings | None, method: _Method, *arguments: Any
    ) -> object:
        """Call a method of the worker, if its settings are those that the run has accepted.

        `setup` holds a reference to the run's spec and seed, and the folders of the user's modules.
        """
        if self._worker is None:
            from pydecode.evaluate._running.worker import Worker

            set_memory_share(_share_of_node())
            reference, folders = setup
            sys.path += [folder for folder in folders if folder not in sys.path]
            spec, seed = ray.get(reference)
            self._worker = Worker(spec, seed)
            self._settings = self._worker.describe().settings
        if expected is not None:
            changes = between_workers(expected, self._settings)
            if changes:
                raise ValueError(f"the workers loaded different models: {changes}.")
        if method != "run":
            return getattr(self._worker, method)(*arguments)
        [share] = arguments
        records: list[Record] = []
        for ended in self._worker.run([share]):
            records += ended
        return records


class _ActorCall(NamedTuple):
    """A call that an actor is busy with."""

    actor: Any
    method: _Method


class RayWorkers:
    """A pool of `Workers`. Ray restarts one that dies, and runs its share again."""

    def __init__(self, spec: RunSpec, seed: int, workers: int | None) -> None:
        nodes = [node["Resources"] for node in _untyped_ray.nodes() if node["Alive"]]
        placement = place_workers(nodes, str(spec.loading.get("device")), workers)
        actor_class = _untyped_ray.remote(_Actor).options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            max_restarts=_RETRIES,
            max_task_retries=_RETRIES,
        )
        _send_scripts_whole(spec)
        # Any call may be the first after a restart. In a list, Ray fetches this only on demand.
        self._setup = [ray.put((spec, seed)), _users_folders()]
        self._batch_size = spec.batch_size
        self._description: RunDescription | None = None  # from the first worker to load
        self._actors = [actor_class.remote() for _ in range(placement.workers)]
        self._idle = list(self._actors)
        self._busy: dict[Any, _ActorCall] = {}  # by the reference to the call's result
        while self._idle:
            self._submit("describe")  # which makes each one load its model

    def close(self) -> None:
        """Stop the workers."""
        for actor in self._actors:
            ray.kill(actor)

    def describe(self) -> RunDescription:
        """Return what the first worker to load its model says."""
        description: RunDescription = self._result_of("describe")
        self._description = description
        return description._replace(environment=description.environment | {"ray": ray.__version__})

    def retokenized(self, prompts: list[EarlierPrompt]) -> list[PromptId]:
        """Ask a worker that has loaded its model."""
        self._submit("retokenized", prompts)
        return list(self._result_of("retokenized"))

    def outdated(self, samples: list[EarlierSample]) -> dict[PromptId, OutdatedCause]:
        """Ask a worker that has loaded its model."""
        self._submit("outdated", samples)
        return dict(self._result_of("outdated"))

    def run(self, windows: Iterable[list[Task]]) -> Iterator[list[Record]]:
        """Yield the records of all tasks, a share at a time, as they are finished."""
        shares = self._shares(windows)
        while True:
            while self._idle and (share := next(shares, None)):
                self._submit("run", share)
            # An idle worker means that no share is left. One that still waits for its place in
            # the cluster must not hold up the end.
            if self._idle and not any(call.method == "run" for call in self._busy.values()):
                return
            method, result = self._wait_for_any()
            if method == "run":
                yield result

    def _shares(self, windows: Iterable[list[Task]]) -> Iterator[list[Task]]:
        assert self._description is not None
        for tasks in windows:
            yield from cut_into_shares(
                tasks,
                self._description.settings["configs"],
                batch_size=self._batch_size,
                workers=len(self._actors),
                is_packed=self._description.environment["runner"] == "packed",
            )

    def _submit(self, method: _Method, *arguments: object) -> None:
        """Have an idle worker start on a call."""
        actor = self._idle.pop()
        expected = None if self._description is None else self._description.settings
        reference = actor.call.remote(self._setup, expected, method, *arguments)
        self._busy[reference] = _ActorCall(actor, method)

    def _result_of(self, wanted: _Method) -> Any:
        """Wait for a call of this method. Other workers may finish loading meanwhile."""
        while True:
            method, result = self._wait_for_any()
            if method == wanted:
                return result

    def _wait_for_any(self) -> tuple[_Method, Any]:
        """Wait until a worker is idle again, and return the method that it ran and its result."""
        [reference], _ = ray.wait(list(self._busy))
        call = self._busy.pop(reference)
        try:
            result = ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise ConnectionError(
                f"a worker was lost, and {_RETRIES} retries did not bring it back. If memory is "
                f"short, lower the batch size. The same command resumes. Ray says: {error}"
            ) from error
        self._idle.append(call.actor)
        return call.method, result
