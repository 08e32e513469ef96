"""Beam search.

Time per step of 8 prompts x 4 beams. transformers' is its time in `generate`, with a model that
returns ready logits, followed by its multiple of pydecode's. "Edits" are `no_repeat_ngram_size=3`
and `repetition_penalty=1.2`, after that many generated tokens; the target at 2,000 tokens is a
multiple of the step at 200.
"""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

import pydecode
from benchmarks import logits
from benchmarks.logits import Logits
from benchmarks.options import Options
from benchmarks.report import Row, Target, beside, duration, multiple
from benchmarks.timing import Contender

PROMPTS, BEAMS = 8, 4
STEPS = 8
EDITS = {"no_repeat_ngram_size": 3, "repetition_penalty": 1.2}
SHORT, LONG = 200, 2000
# With edits, the logits slide along the vocabulary and start over after this many steps. So a
# history holds many different tokens, and a long one also holds those that are now likely.
PERIOD = 500


def rows(options: Options) -> Iterator[Row]:
    """Time a plain step on each kind of logits, and a step with edits early and late."""
    for source in ("gpt2", "zipf", "flat"):
        if options.wants(case := f"{source}, plain"):
            run = _Run(logits.load(source, options.vocab), {}, period=1)
            seconds = options.measure(run.contenders(1, options))
            ratio = seconds["pydecode"] / seconds["np.argmax"]
            stated = options.full_size and source != "gpt2"
            yield _row(case, seconds, Target(ratio, 4) if stated else "")

    cases = {length: f"zipf, edits, {length:,} tokens" for length in (SHORT, LONG)}
    if any(map(options.wants, cases.values())):
        run = _Run(logits.load("zipf", options.vocab), EDITS, PERIOD)
        each = {length: run.contenders(length, options) for length in cases}
        times = options.measure({f"{n} {name}": c for n in each for name, c in each[n].items()})
        growth = Target(times[f"{LONG} pydecode"] / times[f"{SHORT} pydecode"], 1.5)
        for length, case in cases.items():
            seconds = {name: times[f"{length} {name}"] for name in each[length]}
            yield _row(case, seconds, growth if length == LONG else "")


def _row(case: str, seconds: dict[str, float], target: Target | str) -> Row:
    ours = seconds["pydecode"]
    row: Row = {
        "case": case,
        "pydecode": duration(ours),
        "x argmax": multiple(ours / seconds["np.argmax"]),
        "target": target,
    }
    if "transformers" in seconds:
        row["transformers"] = beside(seconds["transformers"], ours)
    return row


class _Run:
    """One search, whose steps can be timed from any length."""

    def __init__(self, values: Logits, settings: dict[str, Any], period: int) -> None:
        self._vocab, self._period, self._settings = values.shape[1], period, settings
        self._wide = np.pad(values, [(0, 0), (0, period - 1)], mode="wrap")
        prompts = np.arange(PROMPTS)[:, None]
        self._search = pydecode.BeamSearch(
            prompts, num_beams=BEAMS, max_new_tokens=2 * LONG, **settings
        )
        self._search.step(self._logits(0)[:PROMPTS])
        self._length = 1

    def _logits(self, step: int) -> Logits:
        first = step % self._period
        return self._wide[:, first : first + self._vocab]

    def contenders(self, length: int, options: Options) -> dict[str, Contender]:
        for step in range(self._length, length):
            self._search.step(self._logits(step))
        self._length = length
        start = copy.deepcopy(self._search)
        search = start
        steps = [self._logits(length + 1 + step) for step in range(STEPS)]
        contiguous = np.ascontiguousarray(steps[0])

        def rewind() -> None:
            nonlocal search
            search = copy.deepcopy(start)
            search.step(self._logits(length))  # A copy's first step allocates its buffers.

        contenders = {
            "np.argmax": Contender(lambda: np.argmax(contiguous, axis=-1)),
            "pydecode": Contender(lambda: [search.step(x) for x in steps], STEPS, rewind),
        }
        if "transformers" in options.peers:
            contenders["transformers"] = self._transformers(np.stack(start.sequences()[::BEAMS]))
        return contenders

    def _transformers(self, histories: Any) -> Contender:
        import torch

        from benchmarks.function_model import FunctionModel

        model = FunctionModel(lambda ids: self._logits(ids.shape[1] - 1), self._vocab)
        ids = torch.from_numpy(histories).long()
        arguments = {"attention_mask": torch.ones_like(ids), "num_beams": BEAMS, **self._settings}
        return Contender(lambda: model.generate(ids, max_new_tokens=STEPS, **arguments), STEPS)
