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
    affinity = getattr(os, "sched_getaffinity", None)
    cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min(cpus, cpu_quota() or cpus)


def cpu_quota() -> int | None:
    """Count the CPUs that the tightest quota of the process's cgroups pays for, if one has any."""
    counts = []
    for group in _cgroups("cpu"):
        # Version 2 has both numbers in one file. "max" and -1 stand for no quota.
        words = _words(group / "cpu.max")
        words = words or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            quota, period = map(int, words)
            counts.append(math.ceil(quota / period))
    return min(counts, default=None)


def usable_memory() -> int:
    """Return the bytes of memory that are this process's to plan with."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        words = _words(group / "memory.max") + _words(group / "memory.high")
        words += _words(group / "memory.limit_in_bytes")
        # Version 1 also tells the limit of the groups above, which a container cannot see.
        statistics = _words(group / "memory.stat")
        if "hierarchical_memory_limit" in statistics:
            words.append(statistics[statistics.index("hierarchical_memory_limit") + 1])
        limits += [int(word) for word in words if word.isdecimal()]
    memory = int(min(limits) * _memory_share)
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):  # these are not shared
        soft_limit, _ = resource.getrlimit(kind)
        if soft_limit != resource.RLIM_INFINITY:
            memory = min(memory, soft_limit)
    return memory


def set_memory_share(share: float) -> None:
    """Leave this process that part of the memory, as it is one of several workers on its node."""
    global _memory_share  # noqa: PLW0603
    _memory_share = share


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of each cgroup that the process is in, and of each one above those."""
    paths = {}  # by the type of their file system
    for line in _text(_PROC / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(name)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(name)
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


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # each version has its own files, and other systems have none
        return ""
