"""Decoding in which a request that cannot be done fails alone, as a recorded run needs.

The scheduler lets a row leave by itself when its error names it. Other errors name no row: the
model refuses some input, or memory runs out. Then the requests that were running are tried again
in halves, until the one at fault is alone.
"""

import dataclasses
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from pydecode._engine.drafts import Drafting, is_from_draft
from pydecode._engine.outcomes import FailedStep, Failure, Outcome
from pydecode._engine.request import Request
from pydecode._engine.runner import Runner
from pydecode._engine.scheduler import Scheduler
from pydecode.errors import is_out_of_memory


def decode_isolated(
    runner: Runner[Any],
    requests: Sequence[Request],
    batch_size: int | None,
    drafting: Drafting | None = None,
) -> Iterator[list[Outcome]]:
    """Yield the outcomes of each step. An error that no request can be the cause of is raised.

    An outcome's request may be a copy with fewer samples, so tell requests apart by their `index`.
    """
    scheduler = Scheduler(runner, batch_size, drafting, user_code_between_steps=False)
    for progress in scheduler.run(requests):
        yield [as_recorded(outcome) for outcome in progress.ended]
        if progress.failed_step is not None:
            # The scheduler has no running rows now, so others may use its runner.
            yield from _find_cause(progress.failed_step, runner, batch_size, drafting)


def _find_cause(
    failed: FailedStep, runner: Runner[Any], batch_size: int | None, drafting: Drafting | None
) -> Iterator[list[Outcome]]:
    """Decode the groups of a failed step again, in smaller batches."""
    _raise_unless_a_requests_fault(failed.error)
    if not failed.groups:
        raise failed.error
    traceback.clear_frames(failed.error.__traceback__)  # which may hold the memory that ran out
    if drafting is not None and is_out_of_memory(failed.error):
        drafting.drafter.free_memory()
    suspects = [
        dataclasses.replace(group.request, samples=group.samples) for group in failed.groups
    ]
    halves = _halves(suspects)
    if halves:
        for half in halves:
            yield from decode_isolated(runner, half, batch_size, drafting)
    elif drafting is not None:  # the model may have refused a mere guess
        yield from decode_isolated(runner, suspects, batch_size, drafting=None)
    else:
        [request] = suspects
        failure = Failure.of(failed.error)._replace(names_rows=False)
        yield [as_recorded(Outcome(request, request.samples, failure=failure))]


def _halves(requests: list[Request]) -> list[list[Request]]:
    """Split requests in two, or else the samples of the one request. Beams cannot be split."""
    if len(requests) > 1:
        middle = len(requests) // 2
        return [requests[:middle], requests[middle:]]
    [request] = requests
    if request.beams is not None or len(request.samples) < 2:
        return []
    middle = len(request.samples) // 2
    return [
        [dataclasses.replace(request, samples=request.samples[:middle])],
        [dataclasses.replace(request, samples=request.samples[middle:])],
    ]


def as_recorded(outcome: Outcome) -> Outcome:
    """Return an outcome for a record, unless its error must stop the whole run."""
    if outcome.failure is None:
        return outcome
    error = outcome.failure.error
    _raise_unless_a_requests_fault(error)
    if isinstance(error, ValueError):
        return outcome
    message = f"out of memory: {outcome.failure.message}"
    return outcome._replace(failure=outcome.failure._replace(message=message))


def may_be_a_requests_fault(error: Exception) -> bool:
    """Say whether one request can be the cause of an error, so that others may go on."""
    if is_from_draft(error):
        return False
    return isinstance(error, ValueError) or is_out_of_memory(error)


def _raise_unless_a_requests_fault(error: Exception) -> None:
    if not may_be_a_requests_fault(error):
        raise error
