"""Time several contenders against each other on a machine that may be noisy."""

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pydecode

ROUNDS = 15
TURN_SECONDS = 0.01
# A contender whose single pass outlasts SLOW_SECONDS takes a turn in every SLOW_STRIDE-th round.
SLOW_SECONDS = 0.04
SLOW_STRIDE = 5

Clock = Callable[[], float]


@dataclass(frozen=True)
class Contender:
    """``run`` is timed and makes ``calls`` calls. ``prepare`` goes before each run, untimed."""

    run: Callable[[], object]
    calls: int = 1
    prepare: Callable[[], object] = lambda: None


def measure(
    contenders: Mapping[str, Contender], rounds: int, clock: Clock, *, every_round: bool = False
) -> dict[str, float]:
    """Return each contender's seconds per call: the mean within a turn, the median over turns.

    The mean keeps unlucky draws in the figure. Taking turns spreads the machine's slow spells
    over everyone, and the median drops them. With `every_round`, slow contenders skip none.
    """
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    gc.disable()
    try:
        first = {name: _time_pass(contender, clock) for name, contender in contenders.items()}
        for index in range(rounds):
            for name, contender in contenders.items():
                if first[name] <= SLOW_SECONDS:
                    _time_pass(contender, clock)  # Refill the caches after the last contender.
                elif index % SLOW_STRIDE and not every_round:
                    continue
                turns[name].append(_time_turn(contender, clock))
    finally:
        gc.enable()
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Give torch and pydecode this many threads, and afterwards what each had."""
    import torch

    before = pydecode.get_num_threads(), torch.get_num_threads()
    pydecode.set_num_threads(count)
    torch.set_num_threads(count)
    try:
        yield
    finally:
        pydecode.set_num_threads(before[0])
        torch.set_num_threads(before[1])


def _time_turn(contender: Contender, clock: Clock) -> float:
    end = clock() + TURN_SECONDS
    passes = [_time_pass(contender, clock)]
    while clock() < end:
        passes.append(_time_pass(contender, clock))
    return statistics.fmean(passes) / contender.calls


def _time_pass(contender: Contender, clock: Clock) -> float:
    contender.prepare()
    start = clock()
    contender.run()
    return clock() - start


def medians_of_turns(
    calls: dict[str, Callable], rounds: int, budget: float, *, cpu_time: bool
) -> dict[str, float]:
    """Time long calls in rotation. One that has had `budget` seconds takes no further turn."""
    clock = time.thread_time if cpu_time else time.perf_counter
    turns = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(turns[name]) < budget:
                start = clock()
                call()
                turns[name].append(clock() - start)
    return {name: statistics.median(seconds) for name, seconds in turns.items()}
