"""Means over prompts, with their errors. This module needs the ``report`` extra."""

import math
import warnings
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any

from pydecode._imports import needs_extra
from pydecode._inputs.scalars import show
from pydecode.evaluate._reports import measures as _measures
from pydecode.evaluate._reports.formulas import MOST_SECONDS
from pydecode.evaluate._reports.marked_run import Asked, MarkedRun

with needs_extra("report", "a report", "pandas", "scipy"):
    pandas, _ = import_module("pandas"), import_module("scipy")
    student = import_module("scipy.stats").t

COUNTS = ("prompts", "samples", "failed", "timed_out")


def measures_in(columns: Collection[str]) -> list[str]:
    """Return those of a report's columns that are means, and so have an error."""
    return [name for name in columns if f"{name}_se" in columns]


def half_width(error: Any, prompts: Any) -> Any:
    """Return how far a 95% interval reaches from a mean with this standard error."""
    return student.ppf(0.975, prompts - 1) * error


class Figures:
    """Each prompt's figures under each config. `pass_at` is None if the run was not marked."""

    def __init__(self, run: MarkedRun, pass_at: Sequence[int] | None) -> None:
        self.run, self._pass_at = run, pass_at
        texts = [sample.text for sample in run.samples()]
        if failed := texts.count(None):
            warnings.warn(
                f"{failed} of {len(texts)} samples failed. They count as wrong answers, and have "
                "no part in the figures of texts.",
                stacklevel=4,
            )
        if pass_at is not None:
            self._check_samples(pass_at)
        self._frames = {name: self._by_row(prompts) for name, prompts in run.configs.items()}

    def _check_samples(self, pass_at: Sequence[int]) -> None:
        """Say where the figures of answers are not what their names suggest."""
        run, k = self.run, max(pass_at, default=1)
        counts = {
            name: min(len(one.samples) for one in prompts.values())
            for name, prompts in run.configs.items()
        }
        if k > max(counts.values()):
            raise ValueError(
                f"pass@{k} needs {k} samples of every prompt, and {run.path} has "
                f"{max(counts.values())}. Run its command with that many, or ask for a smaller k."
            )
        notes = []
        if few := [name for name, count in counts.items() if count < k]:
            notes.append(f"{show(few)} have no pass@{k}: a prompt has fewer than {k} samples.")
        if k > 1 and (tied := [name for name in counts if _is_a_search(run.stored.get(name, {}))]):
            notes.append(
                f"the samples of {show(tied)} come from one search, and are not independent. Their "
                "pass@k is that of k picked from these at random."
            )
        marks = [sample.mark for sample in run.samples()]
        if slow := sum(mark.is_timed_out for mark in marks):
            notes.append(
                f"{slow} of {len(marks)} answers timed out: they were too slow to compare, at over "
                f"{MOST_SECONDS:g} seconds. They count as unequal."
            )
        if not any(mark.is_right for mark in marks):
            found = next((str(mark.answer) for mark in marks if mark.answer is not None), None)
            seen = "none has an answer" if found is None else f"one answers {show(found)}"
            notes.append(f"no sample is right, and {seen}. Does extract suit the right answers?")
        for note in notes:
            warnings.warn(note, stacklevel=5)

    def _by_row(self, prompts: dict[str, Asked]) -> Any:
        """Return a frame by id. A conversation's turns are not independent, so make one row."""
        rows = []
        for one in prompts.values():
            samples = list(one.samples.values())
            marks = [sample.mark for sample in samples]
            row = {} if self._pass_at is None else _measures.of_answers(marks, self._pass_at)
            if self.run.marker.has_votes:
                row["majority"] = _measures.majority(marks)
            rows.append(row | _measures.of_texts(samples))
        frame = pandas.DataFrame(rows, index=[one.row for one in prompts.values()])
        # The prompts that have enough samples would be another test set.
        partial = [name for name in frame if name.startswith("pass@") and frame[name].isna().any()]
        frame[partial] = math.nan
        return frame.groupby(level=0).mean()

    def table(self) -> Any:
        """Return a frame with a row for each config."""
        rows = []
        for name, frame in self._frames.items():
            samples = self.run.samples(name)
            row: dict[str, Any] = {"config": name, "prompts": len(frame), "samples": len(samples)}
            row["failed"] = sum(sample.text is None for sample in samples)
            if self.run.marker.has_time_limit:
                row["timed_out"] = sum(sample.mark.is_timed_out for sample in samples)
            for measure, values in frame.items():
                row |= {measure: values.mean(), f"{measure}_se": values.sem()}
            rows.append(row)
        return pandas.DataFrame(rows)

    def difference(self, first: str, second: str) -> Any:
        """Return a frame with a row for each measure, over the prompts that both configs have."""
        names = self.run.config(first), self.run.config(second)
        if names[0] == names[1]:
            raise ValueError(f"both configs to compare are {show(names[0])}. Name two.")
        a, b = self._frames[names[0]].align(self._frames[names[1]], join="inner", axis=0)
        if a.empty:
            raise ValueError(f"{show(list(names))} have no prompt in common. Finish the run.")
        gaps = a - b
        mean, error, count = gaps.mean(), gaps.sem(), gaps.count()
        reach = half_width(error, count)
        columns = {"a": a[gaps.notna()].mean(), "b": b[gaps.notna()].mean(), "difference": mean}
        columns |= {"se": error, "low": mean - reach, "high": mean + reach, "prompts": count}
        return pandas.DataFrame(columns).rename_axis("measure").reset_index()


def _is_a_search(settings: dict[str, Any]) -> bool:
    return settings.get("num_beams", 1) > 1 or settings.get("replacement") is False
