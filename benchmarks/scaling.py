"""Plot a step's cost against the vocabulary, the batch and the history, each over a tenfold range.

Run it as: python -m benchmarks.scaling docs/images/scaling.png
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure

import pydecode
from benchmarks import logits, samplers, timing
from benchmarks.workloads import PENALTIES, SOFTMAX, TOP_K, TOP_P, Workload

CENTRE = {"vocabulary": logits.VOCAB, "batch": logits.ROWS, "history": PENALTIES.history}
RANGES = {
    "vocabulary": (25_000, 50_000, 100_000, 175_000, 250_000),
    "batch": (3, 6, 12, 20, 30),
    "history": (1_000, 2_000, 4_000, 7_000, 10_000),
}


def milliseconds(vocabulary: int, batch: int, history: int) -> dict[str, float]:
    """Time np.argmax and each workload on Zipf-shaped rows, in turns."""
    values = logits.load("zipf", vocabulary)[:batch]
    contenders = samplers.contenders({"np.argmax": samplers.build_argmax}, values, SOFTMAX, batch)
    for workload in (SOFTMAX, TOP_K, TOP_P, PENALTIES):
        sized = Workload(workload.name, workload.settings, history)
        builder = {workload.name: samplers.build_pydecode}
        contenders |= samplers.contenders(builder, values, sized, batch)
    seconds = timing.measure(contenders, 7, time.perf_counter)
    return {name: 1e3 * value for name, value in seconds.items()}


def main() -> None:
    """Measure, and save the picture."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("picture", help="the file to write")
    picture = parser.parse_args().picture
    pydecode.set_num_threads(1)
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (name, sizes) in zip(figure.subplots(1, 3), RANGES.items(), strict=True):
        points = [milliseconds(**CENTRE | {name: size}) for size in sizes]
        for label in points[0]:
            style = "k--" if label == "np.argmax" else "o-"
            axes.plot(sizes, [point[label] for point in points], style, label=label, markersize=3)
        axes.set(xlabel=name, xlim=0, ylim=0, xticks=np.linspace(0, sizes[-1], 3))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ms a step, one thread")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main()
