"""A report's tables: figures with their errors. This module needs the ``report`` extra."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence

from pydecode._imports import needs_extra
from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._reports.corpus_metrics import notes_on_references
from pydecode.evaluate._reports.estimators import CorpusEstimator, Estimator, standard_error
from pydecode.evaluate._reports.formula_process import MAX_SECONDS
from pydecode.evaluate._reports.grouping import GroupValues
from pydecode.evaluate._reports.marked_run import MarkedPrompt, MarkedRun, RowKey, samples_of
from pydecode.evaluate._reports.marks import Mark
from pydecode.evaluate._reports.measures import MarkedSample
from pydecode.evaluate._reports.row_figures import by_conversation, figures_of

with needs_extra("report", "a report", "pandas", "scipy"):
    import pandas as pd  # type: ignore[import-untyped, unused-ignore]
    from scipy import stats  # type: ignore[import-untyped, unused-ignore]

COUNTS = ("prompts", "samples", "failed", "dropped", "timed_out")


def measures_in(columns: Collection[str]) -> list[str]:
    """Return those of a report's columns that are estimates, and so have an error."""
    return [name for name in columns if f"{name}_se" in columns]


def fields_in(columns: Sequence[str]) -> list[str]:
    """Return the columns that a report is split by: those between `config` and `prompts`."""
    return list(columns[columns.index("config") + 1 : columns.index("prompts")])


def half_width(standard_error: pd.Series, prompts: pd.Series) -> pd.Series:
    """Return how far a 95% interval of Student's t reaches from each mean."""
    return stats.t.ppf(0.975, prompts - 1) * standard_error


class Estimates:
    """The figures of each row, from which the table and the differences follow."""

    def __init__(self, run: MarkedRun, pass_at: Sequence[int]) -> None:
        self.run = run
        self._rows = run.rows()
        samples = [sample for prompts in self._rows.values() for sample in samples_of(prompts)]
        notes = _notes_on_failures(samples)
        if pass_at:
            notes += _check_pass_at(run, self._rows, max(pass_at))
        marks = [sample.mark for sample in samples]
        notes += _notes_on_marks(marks, are_right_or_wrong=run.marker.knows_what_is_right)
        notes += notes_on_references(mark.segment for mark in marks if mark.segment is not None)
        for note in notes:
            warnings.warn(note, stacklevel=4)
        self._figures = {
            key: figures_of(by_conversation(prompts), run, pass_at)
            for key, prompts in self._rows.items()
        }

    def table(self) -> pd.DataFrame:
        """Return a frame with a row for each config and group."""
        rows = []
        for key, figures in self._figures.items():
            row: dict[str, object] = {"config": key.config, **self._counts(self._rows[key])}
            for measure, figure in figures.items():
                estimate = figure.over(figure.conversations)
                row[measure] = estimate.value
                row[f"{measure}_se"] = standard_error(estimate.terms)
            for measure, figure in figures.items():
                if isinstance(figure, CorpusEstimator):
                    row[f"{measure}_signature"] = figure.signature
            rows.append(row)
        return self._with_groups(pd.DataFrame(rows), [key.group for key in self._figures], place=1)

    def _counts(self, prompts: Sequence[MarkedPrompt]) -> dict[str, int]:
        samples = samples_of(prompts)
        counts = {
            "prompts": len(by_conversation(prompts)),
            "samples": len(samples),
            "failed": sum(sample.text is None for sample in samples),
        }
        if self.run.dropped:
            counts["dropped"] = sum(sample.is_dropped for sample in samples)
        if self.run.marker.has_time_limit:
            counts["timed_out"] = sum(sample.mark.is_timed_out for sample in samples)
        return counts

    def difference(self, first: str, second: str) -> pd.DataFrame:
        """Return a frame with a row for each group and measure, over the prompts that both have."""
        first = self.run.config_name(first)
        second = self.run.config_name(second)
        if first == second:
            raise ValueError(f"both configs to compare are {show(first)}. Name two.")
        if not self._shared_prompts(first, second):
            fix = "Finish the run"
            if self.run.grouping.names:
                fix += ", or split it by a field that both have the same values of"
            raise ValueError(f"{show([first, second])} have no prompt in common. {fix}.")
        measures = list(next(iter(self._figures.values())))
        rows, groups = [], []
        for group in sorted({key.group for key in self._rows if key.config in (first, second)}):
            a = self._figures.get(RowKey(first, group), {})
            b = self._figures.get(RowKey(second, group), {})
            for measure in measures:
                rows.append({"measure": measure, **_paired(a.get(measure), b.get(measure))})
                groups.append(group)
        frame = pd.DataFrame(rows)
        margin = half_width(frame["se"], frame["prompts"])
        frame["low"] = frame["difference"] - margin
        frame["high"] = frame["difference"] + margin
        frame["prompts"] = frame.pop("prompts")  # it comes last
        return self._with_groups(frame, groups, place=0)

    def _shared_prompts(self, first: str, second: str) -> set[tuple[GroupValues, str]]:
        """Return the conversations that two configs have in the same group."""
        of_config: dict[str, set[tuple[GroupValues, str]]] = {first: set(), second: set()}
        for key, prompts in self._rows.items():
            if key.config in of_config:
                of_config[key.config] |= {(key.group, prompt.conversation) for prompt in prompts}
        return of_config[first] & of_config[second]

    def _with_groups(
        self, frame: pd.DataFrame, groups: Sequence[GroupValues], place: int
    ) -> pd.DataFrame:
        """Insert a column for each field that the rows are split by."""
        self.run.grouping.refuse_clash(frame.columns)
        for number, name in enumerate(self.run.grouping.names):
            values = [group[number].value for group in groups]
            # pandas would make floats of the integers beside a None or a float.
            has_one_type = len(set(map(type, values))) == 1
            column = pd.Series(values, dtype=None if has_one_type else object)
            frame.insert(place + number, name, column)
        return frame


def _paired(first: Estimator | None, second: Estimator | None) -> dict[str, float]:
    """Compare two configs in one figure, on the conversations that both have it for."""
    if first is None or second is None:
        return {**dict.fromkeys(("a", "b", "difference", "se"), math.nan), "prompts": 0}
    shared = sorted(set(first.conversations) & set(second.conversations))
    a, b = first.over(shared), second.over(shared)
    differences = [term_a - term_b for term_a, term_b in zip(a.terms, b.terms, strict=True)]
    return {
        "a": a.value,
        "b": b.value,
        "difference": a.value - b.value,
        "se": standard_error(differences),
        "prompts": len(shared),
    }


def _check_pass_at(run: MarkedRun, rows: Mapping[RowKey, list[MarkedPrompt]], k: int) -> list[str]:
    """Refuse a pass@k that no row can have. Return where it is not as it seems."""
    verdicts = run.marker.verdicts
    if verdicts is not None and verdicts.grade_example is not None:
        raise ValueError(
            f"pass@{k} needs samples that are right or wrong, and the judge gave "
            f"{verdicts.grade_example}. Have it return True or False, as with `score >= 0.5`."
        )
    fewest_samples = {
        key: min(len(prompt.samples) for prompt in prompts) for key, prompts in rows.items()
    }
    splits_prompts = sum(map(len, rows.values())) > sum(map(len, run.configs.values()))
    largest_k = max(fewest_samples.values())
    if k > largest_k:
        where = f", once it is split by {show(run.grouping.names)}" if splits_prompts else ""
        raise ValueError(
            f"pass@{k} needs {k} samples of every prompt, and {run.path} has {largest_k}{where}. "
            "Run its command with that many, or ask for a smaller k."
        )
    notes = []
    too_few = [_name_of_row(key) for key, count in fewest_samples.items() if count < k]
    if too_few:
        notes.append(f"{show(too_few)} have no pass@{k}: a prompt has fewer than {k} samples.")
    searches = [name for name in run.configs if _is_a_search(run.stored_configs.get(name, {}))]
    if searches and k > 1:
        notes.append(
            f"the samples of {show(searches)} come from one search, and are not independent. Their "
            "pass@k is that of k picked from these at random."
        )
    return notes


def _name_of_row(key: RowKey) -> str:
    return ", ".join([key.config, *(str(item.value) for item in key.group)])


def _is_a_search(settings: StoredConfig) -> bool:
    return settings.get("num_beams", 1) > 1 or settings.get("replacement") is False


def _notes_on_failures(samples: Sequence[MarkedSample]) -> list[str]:
    """Say how the samples that failed are counted."""
    failed = sum(sample.text is None for sample in samples)
    if not failed:
        return []
    note = (
        f"{failed} of {len(samples)} samples failed. They count as wrong answers, and have no part "
        "in the figures of texts."
    )
    return [note]


def _notes_on_marks(marks: Sequence[Mark], *, are_right_or_wrong: bool) -> list[str]:
    """Say where the marks may be wrong through no fault of the model's."""
    notes = []
    timed_out = sum(mark.is_timed_out for mark in marks)
    if timed_out:
        notes.append(
            f"{timed_out} of {len(marks)} answers timed out: they were too slow to compare, at "
            f"over {MAX_SECONDS:g} seconds. They count as unequal."
        )
    if are_right_or_wrong and not any(mark.is_right for mark in marks):
        answers = [mark.answer for mark in marks if mark.answer is not None]
        example = f"one answers {show(str(answers[0]))}" if answers else "none has an answer"
        notes.append(f"no sample is right, and {example}. Does extract suit the right answers?")
    return notes
