"""How many workers a cluster gets, and the CPUs and GPUs of each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

NodeResources = Mapping[str, float]  # like {"CPU": 32, "GPU": 4}


class Placement(NamedTuple):
    """A number of workers, and what each one takes."""

    workers: int
    cpus: int
    gpus: int


def place_workers(nodes: Sequence[NodeResources], device: str, workers: int | None) -> Placement:
    """Share out a cluster's nodes. By default there is a worker for each GPU, or for each node."""
    if device == "auto":  # each copy of the model spans the GPUs of a node
        gpus = int(max((node.get("GPU", 0) for node in nodes), default=0))
    else:
        gpus = 1 if device.startswith("cuda") else 0
    if not gpus:
        workers = workers or max(1, sum(1 for node in nodes if "CPU" in node))
        return Placement(workers, cpus=_most_cpus_that_fit(nodes, workers), gpus=0)

    hosts = [node for node in nodes if node.get("GPU", 0) >= gpus]
    if not hosts:
        raise ValueError(
            f"the device is {device}, but the cluster has no GPU. Add a node that has one, or "
            "give the device cpu."
        )
    places = [int(node["GPU"] // gpus) for node in hosts]
    # Tokens are chosen on the CPU, so a GPU brings its share of its node's CPUs.
    cpu_shares = [node.get("CPU", 0) // count for node, count in zip(hosts, places, strict=True)]
    return Placement(workers or sum(places), cpus=max(1, int(min(cpu_shares))), gpus=gpus)


def _most_cpus_that_fit(nodes: Sequence[NodeResources], workers: int) -> int:
    """Return the most CPUs that each worker can have, with all of them fitting on the nodes."""
    cpus_by_node = [int(node.get("CPU", 0)) for node in nodes]
    for cpus_each in range(max(cpus_by_node, default=0), 1, -1):
        if sum(cpus // cpus_each for cpus in cpus_by_node) >= workers:
            return cpus_each
    return 1
