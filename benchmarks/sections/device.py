"""On a device.

`pydecode.generate` beside transformers, greedy and in bfloat16, on random weights in published
shapes and random prompts. `static cache` is `generate()` with `cache_implementation="static"`,
which compiles the model on a GPU. A `step` is what each further token adds to a whole run. A time
is the median of five turns, after two to warm up. In brackets is the share of rows with the same
tokens as pydecode's, which rounding lowers: random weights have many near-ties.
"""

import contextlib
import dataclasses
import functools
import gc
import statistics
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks import engines, on_model, shapes, works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.sections.engines import agreement
from benchmarks.works import Answers, Run, Work

TURNS = 5
WARM_UP_TURNS = 2  # torch compiles in the first, and records CUDA graphs by the second.
DTYPE = "bfloat16"
SHAPES = ("SmolLM2-360M", "Qwen3.5-0.8B", "Gemma 4 E2B", "LFM2-350M", "Mamba2-130M")
PEERS = ("stock", "static cache", "continuous batching")
TARGET = "target against stock"
LONGEST_REASON = 60  # characters of an error in a cell


@dataclass(frozen=True)
class Case:
    name: str
    work: Work
    per_step: bool = False


CASES = (
    Case("step, one row", dataclasses.replace(works.ONE_ROW, new_tokens=129), per_step=True),
    Case(
        "step, 12 rows of 16 to 1,024 tokens",
        Work(kind="batch", count=12, lengths=(16, 1024), new_tokens=129),
        per_step=True,
    ),
    Case("64 ragged prompts", works.RAGGED),
    Case("32 x 128 tokens, 128 new", Work(kind="batch", count=32, lengths=(128, 128))),
)


def rows(options: Options) -> Iterator[Row]:
    """Time every engine on each shape and case."""
    import torch

    device = torch.device(options.device)
    if device.index:  # Synchronising waits for the current device.
        torch.get_device_module(device).set_device(device)
    for shape in SHAPES:
        for case in CASES:
            name = f"{shape}, {case.name}"
            if not options.wants(name):
                continue
            row: Row = dict.fromkeys(("case", "runner", "pydecode", *PEERS, "speed-up", TARGET), "")
            row["case"] = name
            if lack := shapes.lacking(shape):
                yield row | {"pydecode": lack}
                continue
            try:
                row |= _compare(shape, case, options)
            except Exception as error:  # The other rows still say something.
                row["pydecode"] = _reported(error)
            torch.compiler.reset()  # After a few shapes of input, torch would compile no more.
            gc.collect()
            yield row


def _reported(error: Exception) -> str:
    """Print an error's traceback, and return its start for a cell."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}".splitlines()[0].replace("|", " ")[:LONGEST_REASON]


def _compare(shape: str, case: Case, options: Options) -> Row:
    """Time one engine after another. pydecode is first, as its peers leave state in the model."""
    model = shapes.build(shape, DTYPE, device=options.device)
    turns = min(TURNS, options.rounds)
    row: Row = {"runner": on_model.runner(model)}
    our_seconds, our_answers = _measure("pydecode", model, case, turns, shape)
    row["pydecode"] = duration(our_seconds)

    peer_seconds = {}
    for peer in PEERS if options.peers else ():
        if lack := engines.lacking(peer, case.work):
            row[peer] = lack
            continue
        try:
            peer_seconds[peer], answers = _measure(peer, model, case, turns, shape)
        except Exception as error:  # A peer may refuse a kind of layer, or fail to compile it.
            row[peer] = _reported(error)
            continue
        same = agreement(case.work, our_answers, answers)
        row[peer] = f"{duration(peer_seconds[peer])} ({same:.0%})"
    if peer_seconds:
        fastest = min(peer_seconds, key=peer_seconds.get)
        row["speed-up"] = f"{multiple(peer_seconds[fastest] / our_seconds)} {fastest}"
    if "stock" in peer_seconds:
        row[TARGET] = AtLeast(peer_seconds["stock"] / our_seconds, 1)
    return row


def _measure(engine: str, model, case: Case, turns: int, shape: str) -> tuple[float, Answers]:
    """Return an engine's seconds for a case, or for one step of it, and its answers."""
    label = f"{shape}, {case.name}: {engine}"
    with _started(engine, model, case.work) as prepare:
        seconds, answers = _median(prepare(case.work), model.device, turns, label)
        if case.per_step:
            prefill = prepare(dataclasses.replace(case.work, new_tokens=1))
            prefill_seconds, _ = _median(prefill, model.device, turns, f"{label}, prefill")
            seconds = (seconds - prefill_seconds) / (case.work.new_tokens - 1)
    return seconds, answers


def _started(
    engine: str, model, work: Work
) -> contextlib.AbstractContextManager[Callable[[Work], Run]]:
    if engine == "continuous batching":
        return on_model.continuous_batching(model, work)
    ways = {
        "pydecode": on_model.ours,
        "stock": on_model.stock,
        "static cache": functools.partial(on_model.stock, cache_implementation="static"),
    }
    return contextlib.nullcontext(functools.partial(ways[engine], model))


def _median(run: Run, device, turns: int, label: str) -> tuple[float, Answers]:
    for _ in range(WARM_UP_TURNS):
        answers = run()
    seconds = [on_model.time_turn(run, device, label)[0] for _ in range(turns)]
    return statistics.median(seconds), answers
