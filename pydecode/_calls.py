"""A whole call: open the model's runner, submit all requests, and step until they are done."""

from collections.abc import Iterator, Sequence

from pydecode._engine.outcomes import Progress, in_order
from pydecode._engine.request import Request
from pydecode._engine.scheduler import Scheduler
from pydecode._inputs.runner_options import read_batch_size
from pydecode._models import AnyModel, Draft, check_draft, open_drafting, open_runner
from pydecode.results import Generation, Token


def results(
    model: AnyModel, requests: Sequence[Request], batch_size: object = None, draft: object = None
) -> list[list[Generation]]:
    """Decode the requests of one call, and return the results of each."""
    steps = _steps(
        model, requests, read_batch_size(batch_size), check_draft(draft), read_by_user=False
    )
    return in_order(len(requests), (outcome for progress in steps for outcome in progress.ended))


def events(
    model: AnyModel,
    requests: Sequence[Request],
    batch_size: object = None,
    draft: object = None,
    *,
    read_by_user: bool = True,
) -> Iterator[Token]:
    """Decode the requests of one call as far as the events are read, and yield each token.

    With `read_by_user`, the user's code runs between two events.
    """
    steps = _steps(
        model, requests, read_batch_size(batch_size), check_draft(draft), read_by_user=read_by_user
    )
    return (token for progress in steps for _, token in progress.events)


def _steps(
    model: AnyModel,
    requests: Sequence[Request],
    batch_size: int | None,
    draft: Draft,
    *,
    read_by_user: bool,
) -> Iterator[Progress]:
    """Yield what each step gave. The first error ends the call."""
    runner = open_runner(model, for_drafts=draft is not None)
    drafting = open_drafting(draft, runner)
    scheduler = Scheduler(runner, batch_size, drafting, user_code_between_steps=read_by_user)
    for progress in scheduler.run(requests):
        progress.raise_any_error()
        yield progress
