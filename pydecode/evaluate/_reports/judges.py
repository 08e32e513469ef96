"""The user's judge, and what its verdicts are: right or wrong, scores, or both."""

import numbers
from collections.abc import Callable
from decimal import Decimal
from typing import Any, SupportsFloat

from pydecode._inputs.scalars import plain, real, show
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._reports.extraction import call_user_function

Judge = Callable[[dict[str, Any]], SupportsFloat]
_MAX_SCORE = 1e100  # the squares of a standard error stay finite
_NAME_THE_FAILED_SCORE = "Say what they score (failed_score, or --failed-score)."


class Verdicts:
    """Asks a judge about one run's samples, and notes which figures its verdicts allow.

    `failed_score` is the score of a sample that has no reply to judge.
    """

    def __init__(self, judge: Judge, failed_score: float | None) -> None:
        if not callable(judge):
            raise TypeError(f"judge must be a function of a record, got {show(judge)}.")
        self._judge = judge
        self._is_failed_score_given = failed_score is not None
        self.failed_score = 0.0 if failed_score is None else real("failed_score", failed_score)
        if not abs(self.failed_score) < _MAX_SCORE:
            raise ValueError(f"failed_score must be a finite number, got {show(failed_score)}.")
        self.are_scores = self._is_failed_score_given
        self.grade_example: str | None = None  # of a verdict that is neither right nor wrong
        self._has_negative_score = False
        self._unjudged = 0

    def score(self, record: Record, reply: str | None) -> float | None:
        """Return the verdict on a sample, with 1 for True and 0 for False, if it has a reply."""
        if reply is None:
            self._unjudged += 1
            return None
        judged: dict[str, Any] = {**record, "reply": reply}
        verdict = plain(call_user_function(self._judge, judged, record))
        is_number = isinstance(verdict, numbers.Real | Decimal) and not isinstance(verdict, bool)
        if not is_number and verdict in (True, False):
            return 1.0 if verdict else 0.0

        example = f"{show(verdict)} for sample {record['sample']} of {record['id']!r}"
        rule = f"the judge must return True or False, or a finite number, and gave {example}."
        if not is_number:
            raise TypeError(rule)
        score = float(verdict) if isinstance(verdict, Decimal) else real("a score", verdict)
        if not abs(score) < _MAX_SCORE:
            raise ValueError(f"{rule} Return the score that such a sample should count with.")
        self.are_scores = True
        self._has_negative_score |= score < 0
        if self.grade_example is None and score not in (0, 1):
            self.grade_example = example
        return score

    def finish(self) -> list[str]:
        """Refuse to score a failure above a judged sample. Return what to warn of."""
        if not self._unjudged or self._is_failed_score_given or self.grade_example is None:
            return []
        unjudged = f"{self._unjudged} samples have no reply to judge"
        if self._has_negative_score:
            raise ValueError(
                f"{unjudged}, and a score of 0 would put them above those that the judge gave a "
                f"negative one. {_NAME_THE_FAILED_SCORE}"
            )
        return [f"{unjudged}, and score 0. Is that the worst score? {_NAME_THE_FAILED_SCORE}"]
