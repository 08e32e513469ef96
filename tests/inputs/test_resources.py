"""Defaults follow the CPUs and the memory that the process may use. The cgroups are made up."""

import importlib
import os
import resource

import pytest

import pydecode
from pydecode import runtime
from pydecode._inputs import resources

GIB = 2**30
NO_LIMIT_V1 = "9223372036854771712"
V2 = [("/", "", "cgroup2", "rw")]
V1 = [
    ("/", "cpuset", "cgroup", "rw,cpuset"),
    ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
    ("/", "memory", "cgroup", "rw,memory"),
    ("/", "unified", "cgroup2", "rw"),
]
V1_IN_DOCKER = [("/docker/a1", *rest) for _, *rest in V1]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that puts the process in cgroups, on 64 CPUs with 256 GiB."""

    def enter(membership, mounts, files):
        lines = ["22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        for root, folder, kind, options in mounts:
            lines.append(f"30 22 0:26 {root} {tmp_path / 'sys' / folder} rw - {kind} x {options}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(membership + "\n")
        for name, text in files.items():
            path = tmp_path / "sys" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")

    sizes, sysconf = {"SC_PHYS_PAGES": 256 * GIB // 4096, "SC_PAGE_SIZE": 4096}, os.sysconf
    monkeypatch.setattr(resources, "_PROC", tmp_path)
    monkeypatch.setattr(resources, "_memory_share", 1.0)
    monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    return enter


def in_v1(group):
    return f"5:cpuset:/other\n4:memory:{group}\n2:cpu,cpuacct:{group}\n1:name=systemd:/\n0::/"


def quota_v1(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


CASES = {
    "v2, no limits": ("0::/", V2, {"cpu.max": "max 100000", "memory.max": "max"}, 64, 256),
    "v2, a container": ("0::/", V2, {"cpu.max": "400000 100000", "memory.max": 8 * GIB}, 4, 8),
    "v2, part of a CPU": ("0::/", V2, {"cpu.max": "10000 100000"}, 1, 256),
    "v2, another period": ("0::/", V2, {"cpu.max": "125000 50000"}, 3, 256),
    "v2, throttled": ("0::/", V2, {"memory.max": 8 * GIB, "memory.high": 6 * GIB}, 64, 6),
    "v2, more than there is": (
        "0::/",
        V2,
        {"cpu.max": "9900000 100000", "memory.max": 999 * GIB},
        64,
        256,
    ),
    "v2, the tightest of nested groups": (
        "0::/job:1/step/task",
        V2,
        {
            "job:1/memory.max": 4 * GIB,
            "job:1/cpu.max": "800000 100000",
            "job:1/step/cpu.max": "200000 100000",
            "job:1/step/task/memory.max": 16 * GIB,
            "job:1/step/task/cpu.max": "max 100000",
            "job:1/sibling/memory.max": GIB,
        },
        2,
        4,
    ),
    "v1, no limits": (
        in_v1("/"),
        V1,
        quota_v1("", -1) | {"memory/memory.limit_in_bytes": NO_LIMIT_V1},
        64,
        256,
    ),
    "v1, the tightest of nested groups": (
        in_v1("/job/task"),
        V1,
        quota_v1("job", 300_000)
        | quota_v1("job/task", -1)
        | quota_v1("other", 100_000)
        | {"memory/job/memory.limit_in_bytes": 5 * GIB}
        | {"memory/job/task/memory.limit_in_bytes": NO_LIMIT_V1},
        3,
        5,
    ),
    "v1, a container sees its own group as the root": (
        in_v1("/docker/a1"),
        V1_IN_DOCKER,
        quota_v1("", 200_000) | {"memory/memory.limit_in_bytes": 2 * GIB},
        2,
        2,
    ),
    "v1, a limit above what the container sees": (
        in_v1("/docker/a1"),
        V1_IN_DOCKER,
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_V1,
            "memory/memory.stat": f"cache 5\nhierarchical_memory_limit {3 * GIB}\ntotal_rss 7",
        },
        64,
        3,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_of_the_processs_cgroups_counts(machine, case):
    *cgroups, cpus, gib = CASES[case]
    machine(*cgroups)
    assert (resources.usable_cpus(), resources.usable_memory()) == (cpus, gib * GIB)


@pytest.mark.usefixtures("machine")
def test_a_system_without_cgroups_has_the_whole_machine():
    assert (resources.usable_cpus(), resources.usable_memory()) == (64, 256 * GIB)


def test_a_worker_has_its_share_of_the_memory_and_no_more_than_its_ulimit(machine, monkeypatch):
    machine("0::/", V2, {"memory.max": 8 * GIB})
    resources.set_memory_share(1 / 4)
    assert resources.usable_memory() == 2 * GIB
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (GIB, resource.RLIM_INFINITY))
    assert resources.usable_memory() == GIB


@pytest.mark.skipif(not pydecode.info()["openmp"], reason="there is one thread without OpenMP")
@pytest.mark.parametrize(("asked", "threads"), [("", 3), ("5", 5)])
def test_the_default_number_of_threads_follows_the_quota(machine, monkeypatch, asked, threads):
    machine("0::/", V2, {"cpu.max": "300000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.delenv("PYDECODE_ISA", raising=False)
    before = pydecode.get_num_threads()
    try:
        runtime._apply_environment()
        assert pydecode.get_num_threads() == threads
    finally:
        pydecode.set_num_threads(before)


@pytest.mark.parametrize(
    ("quota", "asked", "lowered_to"),
    [("300000", "", [3]), ("300000", "32", []), ("4000000", "", []), ("max", "", [])],
)
def test_torchs_threads_are_lowered_to_the_quota(machine, monkeypatch, quota, asked, lowered_to):
    pytest.importorskip("transformers")
    torch, counts = pytest.importorskip("torch"), []
    machine("0::/", V2, {"cpu.max": f"{quota} 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    package = importlib.import_module("pydecode.hf")
    counts.clear()
    importlib.reload(package)
    assert counts == lowered_to
