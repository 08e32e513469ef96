"""The pace of a call: what its steps were measured to take, and the time that drafts may risk.

Drafts have an account. Every step pays a small share of its time into it, and every accepted token
the time that it saved. Guessing, and reading guesses, is paid from it. A draft is made only if the
account can bear that all its tokens are wrong, so drafts cost a call no more than that share.
"""

import collections
import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np

Clock = Callable[[], float]

# The share of a call's time that drafts may lose. Users are promised 5%, and the rest of that is
# for errors of measurement.
_ALLOWANCE = 0.03
# Until it is measured, one more token in a step is taken to cost this share of a step.
_TOKEN_COST = 0.06
# A time is the median of so many, and counts for so many steps at first.
_TIMES_KEPT = 3
_FIRST_LIFETIME = 16
_LONGEST_LIFETIME = 512
# Of a step that takes longer than this many times the usual, the rest is put down to the machine.
_OUTLIER = 2


class _Timing:
    """The time of one kind of step.

    It goes stale, since rows grow and the machine's load changes. Measuring it again may cost a
    step of a kind that does not pay, so it then lasts twice as long.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self.times = collections.deque[float](maxlen=_TIMES_KEPT)
        self._lifetime = _FIRST_LIFETIME
        self._stale_from = 0

    def is_fresh(self, step: int) -> bool:
        """Say whether it has been measured lately, at the step with this number."""
        return step < self._stale_from

    def add(self, seconds: float, step: int) -> float:
        """Take a measurement, and return the part of it that is no outlier."""
        if self.times and not self.is_fresh(step):
            self._lifetime = min(2 * self._lifetime, _LONGEST_LIFETIME)
        self._stale_from = step + self._lifetime
        self.times.append(seconds)
        self.seconds = statistics.median_low(self.times)
        return min(seconds, _OUTLIER * self.seconds)


@dataclasses.dataclass
class _BatchTimings:
    """The times of the steps of a batch with one number of rows."""

    # The model's step and its draws, by the number of drafted tokens that it reads.
    by_drafted: collections.defaultdict[int, _Timing] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(_Timing)
    )
    draft_step: _Timing = dataclasses.field(default_factory=_Timing)
    # The draw from the logits that an accepted token has brought.
    accepting: _Timing = dataclasses.field(default_factory=_Timing)

    @property
    def plain(self) -> _Timing:
        """That of a step without drafts."""
        return self.by_drafted[0]


@dataclasses.dataclass(frozen=True)
class Costs:
    """What drafting costs just now. The unit is a step of the present batch without drafts."""

    rows: int
    reading: list[float]  # what 0, 1, 2, ... drafted tokens add to the model's step
    most_timed: int  # beyond so many tokens, that is a mere guess
    draft_step: float | None  # one token for each row, if that has been measured lately
    accepting: float  # what an accepted token still takes
    prefill: float  # one token of a prompt, in the model
    budget: float  # what may be lost


class Pace:
    """Keeps the times and the account of one drafter. The clock gives seconds."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or time.perf_counter
        self._timings = collections.defaultdict[int, _BatchTimings](_BatchTimings)  # by rows
        self._steps = 0  # that ran the model
        self._rows = 0  # in the last of those
        self._prefill_seconds = 0.0
        self._prefill_tokens = 0
        self._balance = 0.0  # seconds

    def note_prefill(self, seconds: float, rows: int, prompt_tokens: int) -> None:
        """Record a step in which prompts were read."""
        self._note_model_call(seconds, rows)
        self._prefill_seconds += seconds
        self._prefill_tokens += prompt_tokens

    def note_step(self, seconds: float, rows: int, drafted: int) -> None:
        """Record a step in which the model read each row's new token, and so many drafted ones."""
        self._note_model_call(seconds, rows)
        timings = self._timings[rows]
        usual_seconds = timings.by_drafted[drafted].add(seconds, self._steps)
        if drafted:
            self._balance -= usual_seconds - timings.plain.seconds

    def _note_model_call(self, seconds: float, rows: int) -> None:
        self._steps += 1
        self._rows = rows
        self._balance += _ALLOWANCE * seconds

    def note_accepted(self, seconds: float, tokens: int) -> None:
        """Record a step that drew so many tokens with no call of the model."""
        timings = self._timings[self._rows]
        usual_seconds = timings.accepting.add(seconds / tokens, self._steps)
        self._balance += tokens * (timings.plain.seconds / self._rows - usual_seconds)

    def note_drafting(self, seconds: float) -> None:
        """Record all the time that the drafter took before a step."""
        self._balance -= seconds

    def note_draft_steps(self, seconds: float, rows: int, steps: int) -> None:
        """Record that so many steps of a draft model were a part of that time."""
        usual_seconds = self._timings[rows].draft_step.add(seconds / steps, self._steps)
        self._balance += seconds - steps * usual_seconds

    def grant(self, seconds: float) -> None:
        """Let drafts take this much time beyond their allowance."""
        self._balance += seconds

    def costs(self, rows: int, most_drafted: int, steps_to_come: float) -> Costs | None:
        """Return the costs for the next step, or None if that should have no drafts.

        The allowance of the steps that are sure to come may be spent ahead.
        """
        timings = self._timings[rows]
        plain = timings.plain
        # The first step after a prefill is often slow, so one measurement is too few.
        if len(plain.times) < 2 or not plain.is_fresh(self._steps) or plain.seconds <= 0:
            return None
        budget = self._balance / plain.seconds + _ALLOWANCE * steps_to_come
        if budget <= 0:
            return None
        draft_step = None
        if timings.draft_step.is_fresh(self._steps):
            draft_step = timings.draft_step.seconds / plain.seconds
        # A short prompt takes a whole step, which says little of what a token takes.
        prefill = self._prefill_seconds / max(self._prefill_tokens, 1) / plain.seconds
        timed = {
            count: timing.seconds / plain.seconds - 1
            for count, timing in timings.by_drafted.items()
            if timing.is_fresh(self._steps)
        }
        return Costs(
            rows=rows,
            reading=_reading_costs(timed, most_drafted),
            most_timed=max(timed),
            draft_step=draft_step,
            accepting=timings.accepting.seconds / plain.seconds,
            prefill=min(prefill, 2 * _TOKEN_COST),
            budget=budget,
        )


def _reading_costs(timed: dict[int, float], most_drafted: int) -> list[float]:
    """Return what each number of drafted tokens adds to a step, from those that have been timed."""
    counts = sorted(timed)
    costs = [timed[count] for count in counts]
    if counts[-1] < most_drafted:
        per_token = max(costs[-1] / max(counts[-1], 1), _TOKEN_COST)
        costs.append(costs[-1] + per_token * (most_drafted - counts[-1]))
        counts.append(most_drafted)
    reading: list[float] = np.interp(range(most_drafted + 1), counts, costs).clip(0).tolist()
    return reading
