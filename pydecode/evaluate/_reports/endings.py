"""What made and ended a record: a program, or a `stop_fn` that dropped the sample."""

from collections.abc import Collection
from typing import get_args

from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import Record
from pydecode.results import FinishReason

_BUILT_IN_REASONS = get_args(FinishReason)


def checked_finished(finished: object) -> list[str]:
    """Return the finish reasons of a `stop_fn` that the user counts as finished."""
    reasons = [] if finished is None else [finished] if isinstance(finished, str) else finished
    if not (isinstance(reasons, Collection) and all(isinstance(name, str) for name in reasons)):
        raise TypeError(f"finished must name a finish reason, or several, got {show(finished)}.")
    return list(reasons)


def drop_reason(record: Record, finished: Collection[str]) -> str | None:
    """Return the finish reason with which a `stop_fn` dropped a sample, if it did.

    A program's record has the reason of the call whose text it returned, if there is one.
    """
    reason = record.get("finish_reason")
    if record["error"] is not None or not isinstance(reason, str):
        return None
    return None if reason in _BUILT_IN_REASONS or reason in finished else reason


def is_of_a_program(record: Record) -> bool:
    """Say whether a user's program made a record. Calls that are damaged are refused."""
    calls = record.get("calls")
    if calls is None:
        return False
    if not (isinstance(calls, list) and all(map(_is_a_call, calls))):
        raise ValueError(
            f"sample {record['sample']} of {record['id']!r} has {show(calls)} for its calls. Keep "
            "that key as the run wrote it."
        )
    return True


def _is_a_call(call: object) -> bool:
    return isinstance(call, dict) and "kind" in call and isinstance(call.get("tokens"), list)
