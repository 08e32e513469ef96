"""Hybrid, state-space and mixture-of-experts models.

`pydecode.generate` beside transformers' `generate()`, greedy, on random weights in published shapes
and random prompts. `ragged` is 24 prompts of 16 to 48 tokens, each with its own number of new
tokens. `equal` is 16 prompts of 8 tokens, and 8 new. A time is the median of three turns, unless
its cell counts fewer. In brackets is the share of rows with the same tokens as pydecode's.
"""

import dataclasses
import gc
import importlib.util
import os
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import on_model, shapes, works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.sections.engines import TURN_BUDGET, TURNS, agreement
from benchmarks.timing import on_threads
from benchmarks.works import Work

RAGGED = dataclasses.replace(works.RAGGED, count=24)
EQUAL = Work(kind="batch", count=16, lengths=(8, 8), new_tokens=8, dtype="bfloat16")


@dataclass(frozen=True)
class Case:
    shape: str
    work: Work
    speed_up: float
    layers: int | None = None  # where all would take too much memory or time

    @property
    def name(self) -> str:
        lengths = "ragged" if self.work.kind == "ragged" else "equal"
        return f"{shapes.label(self.shape, self.layers)}, {lengths}, {self.work.dtype}"


CASES = (
    Case("Qwen3.5-0.8B", RAGGED, 2.5),
    Case("Qwen3.5-0.8B", EQUAL, 1),
    Case("Gemma 4 E2B", RAGGED, 2.5),
    Case("Gemma 4 E2B", EQUAL, 1),
    Case("LFM2-350M", RAGGED, 2.5),
    Case("LFM2-350M", EQUAL, 1),
    Case("Falcon-Mamba-7B", RAGGED, 0.95, layers=2),
    Case("Qwen3-30B-A3B", RAGGED, 1, layers=2),
    Case("Mamba2-130M", RAGGED, 1, layers=4),
)
COLUMNS = ("case", "threads", "runner", "pydecode", "stock", "speed-up", "target")


def rows(options: Options) -> Iterator[Row]:
    """Time both on each case. They share one model, and take turns."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return
    # One thread's CPU time says nothing about work that is split over several.
    threads = 1 if options.cpu_time else os.cpu_count()
    for case in CASES:
        if not options.wants(case.name):
            continue
        row: Row = dict.fromkeys(COLUMNS, "") | {"case": case.name, "threads": str(threads)}
        if lack := shapes.lacking(case.shape):
            yield row | {"pydecode": lack}
            continue
        with on_threads(threads):
            row |= _measure(case, options)
        gc.collect()  # Two such models may not fit in memory.
        yield row


def _measure(case: Case, options: Options) -> Row:
    model = shapes.build(case.shape, case.work.dtype, layers=case.layers)
    ways = {"pydecode": on_model.ours}
    if options.peers:
        ways["stock"] = on_model.stock
    for way in ways.values():
        way(model, case.work.warm_up())()

    clock = time.thread_time if options.cpu_time else time.perf_counter
    turns: dict[str, list[float]] = {name: [] for name in ways}
    answers = {}
    count = min(TURNS, options.rounds)
    for index in range(count):
        for name, way in ways.items():
            label = f"{case.name}: {name}, turn {index + 1}"
            run = way(model, case.work)
            seconds, answers[name] = on_model.time_turn(run, model.device, label, clock)
            turns[name].append(seconds)
        if max(map(sum, turns.values())) > TURN_BUDGET and not options.all_turns:
            break

    medians = {name: statistics.median(seconds) for name, seconds in turns.items()}
    row: Row = {"runner": on_model.runner(model)}
    for name, seconds in turns.items():
        same = agreement(case.work, answers["pydecode"], answers[name])
        share = "" if name == "pydecode" else f" ({same:.0%})"
        fewer = f", {len(seconds)} of {count} turns" if len(seconds) < count else ""
        row[name] = duration(medians[name]) + share + fewer
    if "stock" in medians:
        speed_up = medians["stock"] / medians["pydecode"]
        row |= {"speed-up": multiple(speed_up), "target": AtLeast(speed_up, case.speed_up)}
    return row
