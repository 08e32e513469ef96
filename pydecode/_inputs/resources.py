"""The CPUs and the memory that this process may use, in a container or a batch job too."""

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")
_memory_share = 1.0


def usable_cpus() -> int:
    """Count the CPUs that the process may run on, or fewer if a cgroup's quota pays for fewer."""
    cpus = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # as on Linux
        cpus = len(os.sched_getaffinity(0))
    quota = cpu_quota()
    return min(cpus, quota) if quota else cpus


def cpu_quota() -> int | None:
    """Count the CPUs that the tightest quota of the process's cgroups pays for, if one has any."""
    counts = []
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max")  # cgroup v2 has the quota and the period in one file
        if not words:
            words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():  # "max" and -1 stand for no quota
            quota, period = map(int, words)
            counts.append(math.ceil(quota / period))
    return min(counts, default=None)


def usable_memory() -> int:
    """Return the bytes of memory that are this process's to plan with."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        limits += _memory_limits(group)
    memory = int(min(limits) * _memory_share)
    for rlimit in (resource.RLIMIT_AS, resource.RLIMIT_DATA):  # each process has these to itself
        soft_limit, _ = resource.getrlimit(rlimit)
        if soft_limit != resource.RLIM_INFINITY:
            memory = min(memory, soft_limit)
    return memory


def _memory_limits(group: Path) -> list[int]:
    """Return the limits in bytes that one cgroup sets, in the files of v2 or of v1."""
    words = []
    for file_name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        words += _words(group / file_name)
    # v1 also tells the limit of the groups above, which a container cannot see.
    statistics = _words(group / "memory.stat")
    if "hierarchical_memory_limit" in statistics:
        words.append(statistics[statistics.index("hierarchical_memory_limit") + 1])
    return [int(word) for word in words if word.isdecimal()]  # "max" stands for no limit


def set_memory_share(share: float) -> None:
    """Leave this process that part of the memory, as it is one of several workers on its node."""
    global _memory_share  # noqa: PLW0603
    _memory_share = share


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of each cgroup that the process is in, and of each one above those."""
    paths = _cgroup_paths(controller)
    for line in _text(_PROC / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        root, mount_point = mount.split(" ")[3:5]
        file_system, *_, options = source.split(" ")
        is_of_controller = file_system == "cgroup2" or controller in options.split(",")
        if file_system not in paths or not is_of_controller:
            continue
        # A container has only a part of the tree mounted, which `root` names.
        path = paths[file_system]
        inner = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
        for group in (inner, *inner.parents):
            yield Path(mount_point, group)


def _cgroup_paths(controller: str) -> dict[str, PurePosixPath]:
    """Return the process's place in each tree of cgroups, by the type of its file system."""
    paths = {}
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(name)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(name)
    return paths


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # each version has its own files, and other systems have none
        return ""
