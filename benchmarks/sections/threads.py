"""Two threads.

pydecode's wall-clock time per call at batch 32 on float32 logits.
"""

import dataclasses
import itertools
import time
from collections.abc import Iterator

import numpy as np

import pydecode
from benchmarks import logits, samplers
from benchmarks.logits import Logits
from benchmarks.options import Options
from benchmarks.report import Row, duration, multiple
from benchmarks.timing import Contender, measure
from benchmarks.workloads import WORKLOADS, Workload


def rows(options: Options) -> Iterator[Row]:
    """Time every workload, and ``log_softmax``, on one thread and on two."""
    for source, workload in itertools.product(("gpt2", "zipf"), (*WORKLOADS, None)):
        case = f"{source}, batch {logits.ROWS}, {workload.name if workload else 'log_softmax'}"
        if not options.wants(case):
            continue
        contender = _contender(logits.load(source, options.vocab), workload)
        contenders = {"one": _on_threads(contender, 1), "two": _on_threads(contender, 2)}
        seconds = measure(contenders, options.rounds, time.perf_counter)
        pydecode.set_num_threads(1)
        yield {
            "case": case,
            "1 thread": duration(seconds["one"]),
            "2 threads": duration(seconds["two"]),
            "speed-up": multiple(seconds["one"] / seconds["two"]),
        }


def _contender(values: Logits, workload: Workload | None) -> Contender:
    if workload is None:
        out = np.empty_like(values)
        return Contender(lambda: pydecode.log_softmax(values, out=out))
    builders = {"pydecode": samplers.build_pydecode}
    return samplers.contenders(builders, values, workload, logits.ROWS)["pydecode"]


def _on_threads(contender: Contender, threads: int) -> Contender:
    def prepare() -> None:
        pydecode.set_num_threads(threads)
        contender.prepare()

    return dataclasses.replace(contender, prepare=prepare)
