"""The scheduler: continuous batching of requests over one runner.

A step is: schedule (decide what runs), run (the model gives logits), and finish (the searches
choose tokens). Requests may be submitted and cancelled between any two steps. When a request runs
changes none of its tokens, since its noise was fixed when it was made.
"""

import collections
from collections.abc import Generator, Sequence
from typing import Any

from pydecode._engine.batch import RunningBatch, Turn
from pydecode._engine.drafts import Drafter, drafts_for, warn_if_useless
from pydecode._engine.outcomes import FailedStep, Failure, Outcome, Progress, without_tokens
from pydecode._engine.request import Request, needs_only_tokens
from pydecode._engine.runner import ModelStep, Purpose, Runner, SequenceGroup
from pydecode._engine.runners.combined import with_guidance
from pydecode._engine.team import torchs_team
from pydecode._inputs.arrays import HostBuffer
from pydecode._inputs.logits import Logits

# A group joins only if every row then has room for so many more tokens. With less, the group would
# soon be preempted again.
_HEADROOM = 8


class Scheduler:
    """Decodes requests, with at most `batch_size` rows at once. It is for one thread at a time.

    Pass ``user_code_between_steps=False`` to promise that the caller runs none of the user's code
    between two steps. The runner then need not check at each step whether the model has changed.
    """

    def __init__(
        self,
        runner: Runner[Any],
        batch_size: int | None = None,
        drafter: Drafter | None = None,
        *,
        user_code_between_steps: bool = True,
    ) -> None:
        self._runner = with_guidance(runner)
        self._batch_size = batch_size
        self._drafter = drafter
        self._waiting: collections.deque[SequenceGroup] = collections.deque()
        self._running = RunningBatch(self._runner)
        self._progress = Progress()  # what the next step will hand back
        self._host_buffer = HostBuffer()
        self._vocab: int | None = None  # known once the model has run

        self._always_runs_user_code = user_code_between_steps
        if drafter is not None and drafter.runs_user_code:
            self._always_runs_user_code = True
        # These two sum up all requests that were submitted since the scheduler was last idle.
        self._runs_user_code = self._always_runs_user_code
        self._needs_only_tokens = True
        self._was_submitted_to = False  # since the last step

    @property
    def is_idle(self) -> bool:
        """Whether every request has been handed back, or cancelled."""
        return not (self._waiting or self._running.width or self._progress.ended)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests behind those that wait. The runner chooses the order among them."""
        to_run = [request for request in requests if request.limit > 0]
        if to_run:
            if self._drafter is not None:
                warn_if_useless(to_run, self._runner.most_tokens_with_drafts(self._batch_size))
            self._note_needs(to_run)
            self._waiting.extend(self._runner.queue(to_run, self._batch_size))
        for request in requests:
            if request.limit == 0:
                self._progress.ended.append(without_tokens(request))

    def cancel(self, request: Request) -> None:
        """Forget a request, whether it waits or runs. No later step reports on it."""
        self._waiting = collections.deque(
            group for group in self._waiting if group.request is not request
        )
        self._running.cancel(request)
        self._progress.ended = [
            outcome for outcome in self._progress.ended if outcome.request is not request
        ]

    def step(self) -> Progress:
        """Move the running requests on by a token, and return what that gave.

        Errors are returned, not raised. A row whose error is its own leaves, and the others go on.
        After any other error all running requests have left, and those that wait can go on.
        """
        progress, self._progress = self._progress, Progress()
        try:
            with torchs_team():
                turns = self._schedule(progress)
                if turns:
                    logits = self._run(turns)
                    self._running.finish(turns, logits, progress)
        except Exception as error:
            progress.failed_step = FailedStep(error, self._running.abandon())
        return progress

    def run(self, requests: Sequence[Request]) -> Generator[Progress, None, None]:
        """Make a whole call: submit requests, and step until the scheduler is idle."""
        self.submit(requests)
        try:
            while not self.is_idle:
                yield self.step()
        finally:
            if self._running.width:  # the caller stopped early, and may use the runner again
                self._running.abandon()

    def _schedule(self, progress: Progress) -> list[Turn]:
        """Decide which rows run in this step."""
        # Rows whose logits are at hand cost no call of the model, so they catch up first.
        turns = self._running.turns_with_logits()
        if turns:
            return turns

        # While memory is short, the youngest group goes back to the front of the queue, to be
        # prefilled again later. The oldest always runs, so that every request ends.
        while not self._runner.has_room(0) and self._running.group_count > 1:
            self._waiting.appendleft(self._running.preempt_youngest())

        # Groups join in the queue's order, for as long as they fit. The first always does.
        while self._waiting:
            group = self._waiting[0]
            new = self._running.sequences_of(group)
            width = self._running.width + new.width
            if self._running.width > 0:
                if self._batch_size is not None and width > self._batch_size:
                    break
                if not self._runner.can_add(new, spare_tokens=_HEADROOM * width):
                    break
            self._waiting.popleft()
            try:
                self._running.admit(group, new)
            except Exception as error:  # the runner refuses this prompt
                failure = Failure.of(error)
                progress.ended.append(Outcome(group.request, group.samples, failure=failure))

        return self._running.all_turns()

    def _run(self, turns: list[Turn]) -> Logits:
        """Return the logits of the rows that were scheduled."""
        step = ModelStep(
            sequences=[sequence for turn in turns for sequence in turn.sequences],
            after_user_code=self._runs_user_code or self._was_submitted_to,
        )
        if self._needs_only_tokens and not self._runs_user_code:
            step.purpose = Purpose.DRAW
        if self._drafter is not None and self._vocab is not None and not turns[0].has_logits:
            most_tokens = self._runner.most_tokens_with_drafts(self._batch_size)
            if self._runner.has_room(most_tokens - len(step.sequences)):
                samples = [sample for turn in turns for sample in turn.samples()]
                step.drafts = drafts_for(self._drafter, samples, most_tokens, self._vocab)
        self._was_submitted_to = False

        logits = self._runner.step(step).on_host(self._host_buffer)
        self._vocab = logits.shape[-1]
        return logits

    def _note_needs(self, requests: Sequence[Request]) -> None:
        """Take note of what new requests allow the runner to leave out."""
        if self.is_idle:
            self._runs_user_code = self._always_runs_user_code
            self._needs_only_tokens = True
        if any(request.calls_user_code for request in requests):
            self._runs_user_code = True
        if not needs_only_tokens(requests):
            self._needs_only_tokens = False
        self._was_submitted_to = True
