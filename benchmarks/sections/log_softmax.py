"""Log-softmax.

Time per call on float32 logits, into a new array and into a reused one (`out=`). torch's time is
followed by its multiple of pydecode's.
"""

import itertools
from collections.abc import Iterator

import numpy as np

import pydecode
from benchmarks import logits
from benchmarks.logits import Logits
from benchmarks.options import Options
from benchmarks.report import Row, Target, beside, duration, multiple
from benchmarks.timing import Contender

REUSED = "reused output"


def rows(options: Options) -> Iterator[Row]:
    """Time ``log_softmax`` with and without the cost of allocating its result."""
    cases = itertools.product((logits.ROWS, 1), ("gpt2", "zipf"), ("new output", REUSED))
    for batch, source, output in cases:
        case = f"{source}, batch {batch}, {output}"
        if not options.wants(case):
            continue
        values = logits.load(source, options.vocab)[:batch]
        out = np.empty_like(values) if output == REUSED else None
        contenders = _contenders(values, out, with_torch="transformers" in options.peers)
        seconds = options.measure(contenders)
        ours = seconds["pydecode"]
        row: Row = {
            "case": case,
            "pydecode": duration(ours),
            "x argmax": multiple(ours / seconds["np.argmax"]),
        }
        if "torch" in seconds:
            row["torch"] = beside(seconds["torch"], ours)
            row["target against torch"] = Target(ours / seconds["torch"], 1)
        yield row


def _contenders(values: Logits, out: Logits | None, *, with_torch: bool) -> dict[str, Contender]:
    contenders = {
        "np.argmax": Contender(lambda: np.argmax(values, axis=-1)),
        "pydecode": Contender(lambda: pydecode.log_softmax(values, out=out)),
    }
    if with_torch:
        import torch

        tensor = torch.from_numpy(values)
        result = None if out is None else torch.from_numpy(out)
        contenders["torch"] = Contender(lambda: torch.log_softmax(tensor, -1, out=result))
    return contenders
