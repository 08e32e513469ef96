"""What made and ended a record: a program, or a finish reason that drops the sample."""

from collections.abc import Collection

from pydecode._inputs.scalars import show
from pydecode.evaluate._records.schema import Record


def checked_dropped(dropped: object) -> list[str]:
    """Return the finish reasons with which, the user says, a sample has given no answer."""
    reasons = [] if dropped is None else [dropped] if isinstance(dropped, str) else dropped
    if not (isinstance(reasons, Collection) and all(isinstance(name, str) for name in reasons)):
        raise TypeError(f"dropped must name a finish reason, or several, got {show(dropped)}.")
    return list(reasons)


def notes_on_dropped(dropped: Collection[str], reasons: Collection[str]) -> list[str]:
    """Point out those that none of a run's finish `reasons` is, as they may be misspelt."""
    unused = [reason for reason in dropped if reason not in reasons]
    if not unused:
        return []
    return [f"no sample ended as {show(unused)}, but only as {show(sorted(reasons))}."]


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
