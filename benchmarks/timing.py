"""Time several contenders against each other on a machine that may be noisy."""

import gc
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

ROUNDS = 15
TURN_SECONDS = 0.01
# A contender whose single pass outlasts SLOW_SECONDS takes a turn in every SLOW_STRIDE-th round.
SLOW_SECONDS = 0.04
SLOW_STRIDE = 5


@dataclass(frozen=True)
class Contender:
    """``run`` is timed and makes ``calls`` calls. ``prepare`` goes before each run, untimed."""

    run: Callable[[], object]
    calls: int = 1
    prepare: Callable[[], object] = lambda: None


def measure(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Return each contender's seconds per call: the mean within a turn, the median over turns.

    The mean keeps unlucky draws in the figure. Taking turns spreads the machine's slow spells
    over everyone, and the median drops them.
    """
    turns: dict[str, list[float]] = {name: [] for name in contenders}
    gc.disable()
    try:
        slow = {name for name, each in contenders.items() if _time_pass(each) > SLOW_SECONDS}
        for index in range(rounds):
            for name, contender in contenders.items():
                if name not in slow:
                    _time_pass(contender)  # Refill the caches that the last contender emptied.
                elif index % SLOW_STRIDE:
                    continue
                turns[name].append(_time_turn(contender))
    finally:
        gc.enable()
    return {name: statistics.median(seconds) for name, seconds in turns.items()}


def _time_turn(contender: Contender) -> float:
    end = perf_counter() + TURN_SECONDS
    passes = [_time_pass(contender)]
    while perf_counter() < end:
        passes.append(_time_pass(contender))
    return statistics.fmean(passes) / contender.calls


def _time_pass(contender: Contender) -> float:
    contender.prepare()
    start = perf_counter()
    contender.run()
    return perf_counter() - start
