"""How a record's generation ended, and the tokens that it spent. A program's are its calls'."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import CUT_OFF, Record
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
    """Say whether a user's program made a record."""
    return record.get("calls") is not None


def tokens_spent(record: Record) -> int:
    """Count the tokens that the model generated for a record, whether or not it failed."""
    return sum(len(generation["tokens"]) for generation in _generations(record))


def was_cut_off(record: Record) -> bool:
    """Say whether a record's text, or any that its program asked for, hit a limit."""
    return any(generation.get("finish_reason") in CUT_OFF for generation in _generations(record))


def _generations(record: Record) -> list[Mapping[str, Any]]:
    """Return a program's calls of `complete`, or else the record itself."""
    calls = record.get("calls")
    if calls is None:
        return [record]
    if not (isinstance(calls, list) and all(map(_is_a_call, calls))):
        raise ValueError(
            f"sample {record['sample']} of {record['id']!r} has {show(calls)} for its calls. Keep "
            "that key as the run wrote it."
        )
    return [call for call in calls if call["kind"] == "complete"]


def _is_a_call(call: object) -> bool:
    return isinstance(call, dict) and "kind" in call and isinstance(call.get("tokens"), list)
