"""Half precision.

pydecode's time per call at batch 32, on torch tensors of each type, with its multiple of the
float32 time. "x argmax" compares bfloat16 with np.argmax on the float32 logits.
"""

import itertools
from collections.abc import Iterator

from benchmarks import logits, samplers
from benchmarks.logits import Logits, Tokens
from benchmarks.options import Options
from benchmarks.report import Row, Target, beside, duration, multiple
from benchmarks.workloads import STAGES, WORKLOADS

HALVES = ("float16", "bfloat16")


def rows(options: Options) -> Iterator[Row]:
    """Time every workload on the same logits, rounded to each type."""
    for source, workload in itertools.product(("gpt2", "xlm-roberta", "zipf"), WORKLOADS):
        case = f"{source}, batch {logits.ROWS}, {workload.name}"
        if not options.wants(case):
            continue
        values = logits.load(source, options.vocab)
        builders = {dtype: _builder(values, dtype) for dtype in ("float32", *HALVES)}
        builders["np.argmax"] = samplers.build_argmax
        contenders = samplers.contenders(builders, values, workload, logits.ROWS)
        seconds = options.measure(contenders)
        ratio = seconds["bfloat16"] / seconds["np.argmax"]
        stated = source != "gpt2" and workload in STAGES and options.full_size
        yield {
            "case": case,
            "float32": duration(seconds["float32"]),
            **{dtype: beside(seconds[dtype], seconds["float32"]) for dtype in HALVES},
            "target against float32": Target(seconds["bfloat16"] / seconds["float32"], 1),
            "x argmax": multiple(ratio),
            "target": Target(ratio, 1) if stated else "",
        }


def _builder(values: Logits, dtype: str) -> samplers.Builder:
    import torch

    tensor = torch.from_numpy(values).to(getattr(torch, dtype))

    def build(_: Logits, settings: dict[str, float], history: Tokens, seed: int) -> samplers.Draw:
        return samplers.build_pydecode(tensor, settings, history, seed)

    return build
