"""Means over prompts, with their errors. This module needs the ``report`` extra."""

import math
import warnings
from collections.abc import Collection, Sequence

from pydecode._imports import needs_extra
from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._reports import measures
from pydecode.evaluate._reports.formula_process import MAX_SECONDS
from pydecode.evaluate._reports.marked_run import MarkedRun, PromptsById
from pydecode.evaluate._reports.marks import Mark

with needs_extra("report", "a report", "pandas", "scipy"):
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]
    from scipy import stats  # type: ignore[import-untyped, unused-ignore]

COUNTS = ("prompts", "samples", "failed", "timed_out")


def measures_in(columns: Collection[str]) -> list[str]:
    """Return those of a report's columns that are means, and so have an error."""
    return [name for name in columns if f"{name}_se" in columns]


def half_width(standard_error: pd.Series, prompts: pd.Series) -> pd.Series:
    """Return how far a 95% interval of Student's t reaches from each mean."""
    return stats.t.ppf(0.975, prompts - 1) * standard_error


class Estimates:
    """Each prompt's figures under each config, from which the means and differences follow."""

    def __init__(self, run: MarkedRun, pass_at: Sequence[int]) -> None:
        self.run = run
        self._pass_at = pass_at
        samples = run.samples()
        failed = sum(sample.text is None for sample in samples)
        if failed:
            warnings.warn(
                f"{failed} of {len(samples)} samples failed. They count as wrong answers, and have "
                "no part in the figures of texts.",
                stacklevel=4,
            )
        if run.marker.knows_what_is_right:
            notes = _check_pass_at(run, max(pass_at, default=1))
            notes += _notes_on_marks([sample.mark for sample in samples])
            for note in notes:
                warnings.warn(note, stacklevel=4)
        self._frames = {name: self._frame_of(prompts) for name, prompts in run.configs.items()}

    def _frame_of(self, prompts: PromptsById) -> pd.DataFrame:
        """Return a config's figures, with a row for each conversation, by its id.

        The turns of one are not independent, so they are averaged.
        """
        rows = []
        for prompt in prompts.values():
            samples = list(prompt.samples.values())
            marks = [sample.mark for sample in samples]
            row: dict[str, float] = {}
            if self.run.marker.knows_what_is_right:
                row |= measures.of_answers(marks, self._pass_at)
            if self.run.marker.can_vote:
                row["majority"] = measures.majority(marks)
            rows.append(row | measures.of_texts(samples))
        frame = pd.DataFrame(rows, index=[prompt.conversation for prompt in prompts.values()])
        for column in list(frame):
            if column.startswith("pass@") and frame[column].isna().any():
                # The prompts that have enough samples would be another test set.
                frame[column] = math.nan
        return frame.groupby(level=0).mean()

    def table(self) -> pd.DataFrame:
        """Return a frame with a row for each config."""
        rows = []
        for name, frame in self._frames.items():
            samples = self.run.samples(name)
            row: dict[str, object] = {
                "config": name,
                "prompts": len(frame),
                "samples": len(samples),
                "failed": sum(sample.text is None for sample in samples),
            }
            if self.run.marker.has_time_limit:
                row["timed_out"] = sum(sample.mark.is_timed_out for sample in samples)
            for measure, values in frame.items():
                row[measure] = values.mean()
                row[f"{measure}_se"] = values.sem()
            rows.append(row)
        return pd.DataFrame(rows)

    def difference(self, first: str, second: str) -> pd.DataFrame:
        """Return a frame with a row for each measure, over the prompts that both configs have."""
        first = self.run.config_name(first)
        second = self.run.config_name(second)
        if first == second:
            raise ValueError(f"both configs to compare are {show(first)}. Name two.")
        a, b = self._frames[first].align(self._frames[second], join="inner", axis=0)
        if a.empty:
            raise ValueError(f"{show([first, second])} have no prompt in common. Finish the run.")
        differences = a - b
        is_paired = differences.notna()
        mean = differences.mean()
        standard_error = differences.sem()
        prompts = differences.count()
        margin = half_width(standard_error, prompts)
        columns = {
            "a": a[is_paired].mean(),
            "b": b[is_paired].mean(),
            "difference": mean,
            "se": standard_error,
            "low": mean - margin,
            "high": mean + margin,
            "prompts": prompts,
        }
        return pd.DataFrame(columns).rename_axis("measure").reset_index()


def _check_pass_at(run: MarkedRun, k: int) -> list[str]:
    """Refuse a k that no config has the samples for. Return where pass@k is not as it seems."""
    fewest_samples = {
        name: min(len(prompt.samples) for prompt in prompts.values())
        for name, prompts in run.configs.items()
    }
    largest_k = max(fewest_samples.values())
    if k > largest_k:
        raise ValueError(
            f"pass@{k} needs {k} samples of every prompt, and {run.path} has {largest_k}. Run its "
            "command with that many, or ask for a smaller k."
        )
    notes = []
    too_few = [name for name, count in fewest_samples.items() if count < k]
    if too_few:
        notes.append(f"{show(too_few)} have no pass@{k}: a prompt has fewer than {k} samples.")
    searches = [name for name in run.configs if _is_a_search(run.stored_configs.get(name, {}))]
    if searches and k > 1:
        notes.append(
            f"the samples of {show(searches)} come from one search, and are not independent. Their "
            "pass@k is that of k picked from these at random."
        )
    return notes


def _is_a_search(settings: StoredConfig) -> bool:
    return settings.get("num_beams", 1) > 1 or settings.get("replacement") is False


def _notes_on_marks(marks: Sequence[Mark]) -> list[str]:
    """Say where the marks may be wrong through no fault of the model's."""
    notes = []
    timed_out = sum(mark.is_timed_out for mark in marks)
    if timed_out:
        notes.append(
            f"{timed_out} of {len(marks)} answers timed out: they were too slow to compare, at "
            f"over {MAX_SECONDS:g} seconds. They count as unequal."
        )
    if not any(mark.is_right for mark in marks):
        answers = [mark.answer for mark in marks if mark.answer is not None]
        example = f"one answers {show(str(answers[0]))}" if answers else "none has an answer"
        notes.append(f"no sample is right, and {example}. Does extract suit the right answers?")
    return notes
