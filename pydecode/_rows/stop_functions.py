"""A user's `stop_fn` that asks for its row: what it is given, and what it may return."""

import inspect
import typing
from collections.abc import Callable

import numpy as np

from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.user_stages import signature_of, with_row
from pydecode.results import FinishReason, StopFn, StopRow

StopFnOfRow = Callable[[int, list[int], StopRow], object]
# Code acts on these: it cuts an EOS from the text, and counts what was cut off. In a run's records,
# the last two stand for a call that has no result.
_RESERVED_REASONS = {*typing.get_args(FinishReason), "error", "cancelled"} - {"stop"}


class StopRows:
    """Makes the `StopRow` of each step of one sample, at a cost that does not grow with its length.

    Each row's logprobs are a view of one buffer, which is only appended to. So they never change.
    """

    def __init__(self, sample: int) -> None:
        self._sample = sample
        self._buffer = np.empty(16)
        self._length = 0

    def after(self, logprob: float) -> StopRow:
        """Return the row once it has one more token, with this logprob."""
        if self._length == len(self._buffer):
            self._buffer = np.concatenate([self._buffer, np.empty_like(self._buffer)])
        self._buffer[self._length] = logprob
        self._length += 1
        logprobs = self._buffer[: self._length]
        logprobs.flags.writeable = False
        return StopRow(self._sample, logprobs)


def taking_row(stop_fn: StopFn | None) -> StopFnOfRow | None:
    """Return a `stop_fn` as one of a prompt's index, tokens and a row; None if it asks for no row.

    It asks as a stage does.
    """
    return None if stop_fn is None else typing.cast(StopFnOfRow | None, with_row(stop_fn))


def named_reason(answer: object) -> str | None:
    """Return the finish reason that a `stop_fn` with a row means by its answer, or None."""
    if inspect.iscoroutine(answer):  # which would count as true
        answer.close()
        raise TypeError("stop_fn is called between two tokens, and is not awaited. Make it a def.")
    if not answer:
        return None
    if not isinstance(answer, str):
        return "stop"
    reason = str.__str__(answer)  # a plain str, also of an enum's member
    if reason in _RESERVED_REASONS:
        raise ValueError(
            f"stop_fn returned {reason!r}, a finish reason that only pydecode gives. Return True "
            f"for 'stop', or a name of your own, such as 'my_{reason}'."
        )
    return reason


def check_for_beams(stop_fn: StopFn | None, beams: BeamOptions) -> None:
    """Refuse a `stop_fn` that cannot do without a row, which a beam search has none of."""
    if stop_fn is None or taking_row(stop_fn) is None:
        return
    try:
        signature_of(stop_fn).bind(0, [])
    except TypeError:
        search = "beam search" if beams.replacement else "replacement=False"
        raise ValueError(
            f"a stop_fn with a row parameter is for independent samples: {search} asks it about "
            "candidates, which belong to no sample. Leave out that parameter, or draw samples with "
            "num_beams=1 and replacement=True."
        ) from None
