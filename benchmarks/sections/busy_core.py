"""A busy core.

Cases of the engines table on two cores, while another process spins on one of them. `speed` is that
of two threads as a share of one thread's, which has the free core to itself. A time is the median
of five turns.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

from benchmarks import engines, works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.timing import on_threads
from benchmarks.works import Work

TURNS = 5
SPEED = 0.8
CASES = {
    "one row, 360M, bfloat16": works.ONE_ROW_360M,
    "one row, 135M": works.ONE_ROW,
    "one row, distilgpt2": works.SMALL_ROW,
    "beams": works.BEAMS,
    "translation": works.TRANSLATION,
}


def rows(options: Options) -> Iterator[Row]:
    """Time each case in a process of its own, which is held to two cores."""
    can_pin = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) >= 2
    if not can_pin or options.cpu_time or not importlib.util.find_spec("transformers"):
        return
    cores = sorted(os.sched_getaffinity(0))[:2]
    for case, work in CASES.items():
        if not options.wants(case):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            turns = min(TURNS, options.rounds)
            one, two = process.submit(_measure, work, cores, turns).result()
        yield {
            "case": case,
            "1 thread": duration(one),
            "2 threads": duration(two),
            "speed": multiple(one / two),
            "target": AtLeast(one / two, SPEED),
        }


def _measure(work: Work, cores: list[int], turns: int) -> tuple[float, float]:
    """Return the seconds on one thread and on two. Other tokens between them are an error."""
    os.sched_setaffinity(0, cores)
    run = engines.prepare("pydecode", work)
    expected = run()
    seconds: dict[int, list[float]] = {1: [], 2: []}
    with _spinning_on(cores[1]):
        for _ in range(turns):
            for threads, times in seconds.items():
                with on_threads(threads):
                    start = time.perf_counter()
                    answers = run()
                    times.append(time.perf_counter() - start)
                if answers != expected:
                    raise RuntimeError("The number of threads changed a token.")
    return statistics.median(seconds[1]), statistics.median(seconds[2])


@contextlib.contextmanager
def _spinning_on(core: int) -> Iterator[None]:
    # It ends by itself if this process is killed.
    code = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", code]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, [core])
            yield
        finally:
            spinner.kill()
