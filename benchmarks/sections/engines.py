"""Other engines.

Whole runs, greedy and in float32 unless the case says otherwise, on SmolLM2-135M-Instruct, its 360M
and 1.7B siblings, distilgpt2, or t5-small for translation. `stock` is transformers' `generate()`,
or the harness's `hf` model for the choices. A time is the median of three turns, unless its cell
counts fewer. In brackets is the share of rows with the same answer as pydecode's.
"""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import logging
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass

from benchmarks import engines, works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.works import Answers, Work

TURNS = 3
# A peer that no goal names takes no further turn after this many seconds on a case.
TURN_BUDGET = 30
SCORE_TOLERANCE = 0.01  # Log-likelihoods this close are the same answer.
LENGTH_TOLERANCE = 0.02  # Where EOS ends the rows, a near-tie can change a length.


class Goal:
    """The least speed-up over the fastest of some engines."""

    def __init__(self, speed_up: float, *rivals: str) -> None:
        self.speed_up, self.rivals = speed_up, rivals


@dataclass(frozen=True)
class Case:
    name: str
    work: Work
    goals: list[Goal]
    others: tuple[str, ...] = ()

    @property
    def peers(self) -> list[str]:
        """Every engine that is timed beside pydecode."""
        return [*(rival for goal in self.goals for rival in goal.rivals), *self.others]


TRANSFORMERS = ("stock", "continuous batching")
CASES = (
    Case("ragged, 135M", works.RAGGED, [Goal(1.1, "CTranslate2")], TRANSFORMERS),
    Case("few-shot", works.FEW_SHOT, [Goal(2.5, "CTranslate2")], TRANSFORMERS),
    Case("beams", works.BEAMS, [Goal(1.2, "CTranslate2")], ("stock",)),
    Case("translation", works.TRANSLATION, [Goal(1.1, "CTranslate2")], ("stock",)),
    Case("one row", works.ONE_ROW, [Goal(0.85, "CTranslate2"), Goal(1.6, "stock")]),
    Case("one row, distilgpt2", works.SMALL_ROW, [Goal(2.3, "stock")], ("CTranslate2",)),
    Case("5-shot choices", works.CHOICES, [Goal(8, "stock")]),
    Case("ragged, bfloat16", works.BFLOAT16, [Goal(1, "our float32")]),
    Case("ragged, 360M", works.LARGER, [Goal(1, "stock")], ("CTranslate2",)),
    Case("long prompts", works.LONG, [Goal(1, "stock")], ("CTranslate2",)),
    Case("360M in bfloat16, ragged", works.RAGGED_360M, [Goal(1.25, "OpenVINO", "llama.cpp")]),
    Case(
        "360M in bfloat16, long prompt",
        works.PROMPT_360M,
        [Goal(0.9, "OpenVINO"), Goal(1.2, "stock")],
        ("llama.cpp",),
    ),
    Case(
        "1.7B in bfloat16, 512-token prompt",
        works.PROMPT_1_7B,
        [Goal(0.9, "OpenVINO"), Goal(1.1, "stock")],
        ("llama.cpp",),
    ),
    Case(
        "360M in bfloat16, one row",
        works.ONE_ROW_360M,
        [Goal(1, "OpenVINO", "llama.cpp")],
        ("stock",),
    ),
)


def rows(options: Options) -> Iterator[Row]:
    """Time the engines on each case. Each engine has a process of its own, and they take turns."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return
    with contextlib.ExitStack() as stack:
        processes = collections.defaultdict(lambda: stack.enter_context(_process()))
        for case in CASES:
            if options.wants(case.name):
                yield from _case_rows(case, processes, options)


def agreement(work: Work, ours: Answers, theirs: Answers) -> float:
    """Return the share of equal answers. Another amount of work is an error."""
    if work.kind == "choices":
        pairs = zip(ours, theirs, strict=True)
        return statistics.fmean(abs(one - other) <= SCORE_TOLERANCE for one, other in pairs)
    lengths = [len(tokens) for tokens in theirs]
    if work.kind == "translation":
        expected = [len(tokens) for tokens in ours]
        equal = abs(sum(lengths) - sum(expected)) <= LENGTH_TOLERANCE * sum(expected)
    else:
        expected = works.limits(work)
        equal = lengths == expected
    if not equal:
        raise RuntimeError(f"The engines did unequal work: {lengths} new tokens, not {expected}.")
    return statistics.fmean(one == other for one, other in zip(ours, theirs, strict=True))


def verdict(goal: Goal, medians: Mapping[str, float]) -> Row:
    """Give the speed-up over the fastest rival that ran. It is judged only if they all did."""
    timed = [rival for rival in goal.rivals if rival in medians]
    if not timed:
        return {"speed-up": "", "target": ""}
    fastest = min(timed, key=medians.get)
    speed_up = medians[fastest] / medians["pydecode"]
    return {
        "speed-up": f"{multiple(speed_up)} {fastest}",
        "target": AtLeast(speed_up, goal.speed_up) if len(timed) == len(goal.rivals) else "",
    }


def _case_rows(case: Case, processes: Mapping[str, Executor], options: Options) -> Iterator[Row]:
    """Time a case once, and yield a row for each of its goals."""
    # Spinning threads would count as CPU time.
    work = dataclasses.replace(case.work, threads=1) if options.cpu_time else case.work
    wanted = ("pydecode", *case.peers) if options.peers else ("pydecode",)
    cells = {name: engines.lacking(name, work) for name in wanted}
    turns: dict[str, list[float]] = {name: [] for name in wanted if not cells[name]}
    answers, same = {}, {}
    count = min(TURNS, options.rounds)
    for index in range(count):
        for name, seconds in turns.items():
            if name in case.others and sum(seconds) > TURN_BUDGET and not options.all_turns:
                continue
            wall, cpu, answers[name] = processes[name].submit(_turn, name, work).result()
            seconds.append(cpu if options.cpu_time else wall)
            took = f"{wall:.2f} s, {cpu:.2f} s of CPU"
            print(f"{case.name}: {name}, turn {index + 1}: {took}", file=sys.stderr, flush=True)
            same[name] = agreement(work, answers["pydecode"], answers[name])

    medians = {name: statistics.median(seconds) for name, seconds in turns.items()}
    for name, seconds in turns.items():
        share = "" if name == "pydecode" else f" ({same[name]:.0%})"
        fewer = f", {len(seconds)} of {count} turns" if len(seconds) < count else ""
        cells[name] = duration(medians[name]) + share + fewer
    row: Row = {
        "case": case.name,
        "threads": str(work.threads),
        "work": _amount(work, answers["pydecode"]) if answers else "",
        **{name: cells.get(name, "") for name in engines.ENGINES},
    }
    first, *further = case.goals
    yield row | verdict(first, medians)
    for goal in further:
        name = f"{case.name}, against {' and '.join(goal.rivals)}"
        yield row | {"case": name} | verdict(goal, medians)


def _amount(work: Work, answers: Answers) -> str:
    if work.kind == "choices":
        return f"{len(answers)} scores"
    return f"{sum(map(len, answers)):,} tokens"


def _process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_quieten)


def _quieten() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)  # It warns of any loaded model.


_prepared = functools.lru_cache(maxsize=1)(engines.prepare)


def _turn(engine: str, work: Work) -> tuple[float, float, Answers]:
    """In the engine's process: return the wall and CPU seconds of one run, and its answers."""
    run = _prepared(engine, work)
    wall, cpu = time.perf_counter(), time.process_time()
    answers = run()
    return time.perf_counter() - wall, time.process_time() - cpu, answers
