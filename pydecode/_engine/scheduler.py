"""The scheduler: continuous batching of requests over one runner.

A step has three parts: schedule (decide which rows run), run (the runner gives their logits), and
finish (the searches choose their tokens). Requests may be submitted and cancelled between any two
steps. Scheduling never changes a request's tokens, since each draw depends only on the request's
seed and on the position.

The words, from large to small:

request   one prompt with its settings. It asks for some samples, or for one beam search.
group     what waits and is admitted as one: some samples of a request, or all its beams.
row       one sample or beam that is running. The runner holds a sequence of tokens for each.
          A group reserves all the rows that it can come to have: beams start as one row.
search    what chooses the tokens of many rows in one call of the C core: `Samples` or `Beams`.

The user's code matters here because it may edit the model: a callback, a sampling stage of the
user's, or the reader of a stream. After any has run, the runner must check the model again, and
drop what it has made of the weights, such as its 8-bit copy of the output layer.
"""

import collections
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from pydecode._engine.batch import RunningBatch, SearchRows
from pydecode._engine.drafts import Drafter, drafts_for, warn_if_useless
from pydecode._engine.outcomes import FailedStep, Failure, Outcome, Progress, without_tokens
from pydecode._engine.request import Request, needs_only_tokens
from pydecode._engine.runner import ModelStep, Purpose, Runner, SequenceGroup
from pydecode._engine.runners.combined import with_guidance
from pydecode._engine.team import torchs_team
from pydecode._inputs.arrays import HostBuffer
from pydecode._inputs.logits import Logits


class Scheduler:
    """Decodes requests. It is for one thread at a time.

    At most `batch_size` rows run at once. A beam search that is wider than that runs alone.
    ``user_code_between_steps=False`` promises that the caller runs none of the user's code between
    two steps, unless it then submits something.
    """

    def __init__(
        self,
        runner: Runner[Any],
        batch_size: int | None = None,
        drafter: Drafter | None = None,
        *,
        user_code_between_steps: bool = True,
    ) -> None:
        # Any request may ask for guidance. The others pass straight through this wrapper.
        self._runner = with_guidance(runner)
        self._batch_size = batch_size
        self._drafter = drafter
        self._waiting: collections.deque[SequenceGroup] = collections.deque()
        self._running = RunningBatch(self._runner)
        # Requests whose limit of new tokens is 0. The next step hands them back.
        self._ended_at_once: list[Outcome] = []
        self._host_buffer = HostBuffer()
        self._vocab_size: int | None = None  # known once the model has run

        self._user_code_runs_at_each_step = user_code_between_steps
        if drafter is not None and drafter.runs_user_code:
            self._user_code_runs_at_each_step = True
        self._user_code_ran = True  # since the runner's last step

    @property
    def is_idle(self) -> bool:
        """Whether every request has been handed back, or cancelled."""
        return not (self._waiting or self._running.groups or self._ended_at_once)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue requests behind those that wait. The runner chooses the order among them."""
        to_run = [request for request in requests if request.limit > 0]
        if to_run and self._drafter is not None:
            warn_if_useless(to_run, self._runner.most_tokens_with_drafts(self._batch_size))
        self._waiting.extend(self._runner.queue(to_run, self._batch_size))
        self._ended_at_once += [without_tokens(r) for r in requests if r.limit <= 0]
        self._user_code_ran = True

    def cancel(self, requests: Iterable[Request]) -> None:
        """Forget requests, whether they wait or run. No later step reports on them."""
        cancelled = set(requests)
        self._waiting = collections.deque(
            group for group in self._waiting if group.request not in cancelled
        )
        self._running.cancel(cancelled)
        self._ended_at_once = [
            outcome for outcome in self._ended_at_once if outcome.request not in cancelled
        ]

    def cancel_all(self) -> None:
        """Forget all requests. The runner is then free for another scheduler."""
        if self._running.groups:  # clearing an idle runner would lose the prompt that it has cached
            self._running.abandon()
        self._running = RunningBatch(self._runner)
        self._waiting.clear()
        self._ended_at_once = []

    def step(self) -> Progress:
        """Give the scheduled rows one token each, and return the new tokens and what has ended.

        Errors are returned, not raised. One that names its rows becomes their outcome, in
        `choose_tokens`, and the other rows go on. After any other error all running groups have
        left, and those that wait can go on. An interrupt, such as Ctrl-C, cancels all requests and
        is raised.
        """
        progress = Progress(ended=self._ended_at_once)
        self._ended_at_once = []
        try:
            self._advance(progress)
            self._call_on_token(progress)
        except BaseException:
            self.cancel_all()
            raise
        return progress

    def run(self, requests: Sequence[Request]) -> Generator[Progress, None, None]:
        """Make a whole call: submit requests, and step until idle. Closing it cancels the rest."""
        self.submit(requests)
        try:
            while not self.is_idle:
                yield self.step()
        finally:
            self.cancel_all()

    def _advance(self, progress: Progress) -> None:
        """Schedule, run and finish one step, and note in `progress` what came of it."""
        try:
            # The model and the draws use OpenMP teams of one size, so no thread is started anew.
            with torchs_team():
                scheduled = self._schedule(progress)
                if scheduled:
                    logits = self._get_logits(scheduled)
                    self._running.choose_tokens(scheduled, logits, progress)
        except Exception as error:
            progress.failed_step = FailedStep(error, self._running.abandon())

    def _schedule(self, progress: Progress) -> list[SearchRows]:
        """Decide which rows run in this step."""
        # The runner may have some rows' logits already: their last token was the one that a draft
        # had guessed, or another row's error cut their last step short. Those rows step alone,
        # which costs no call of the model, until all rows need one again.
        ready = self._running.rows_with_logits()
        if ready:
            return ready

        # While the KV cache is over its budget, the youngest group goes back to the front of the
        # queue, to be prefilled again later. The oldest always runs, so that every request ends.
        while not self._runner.make_room(spare_tokens=0) and len(self._running.groups) > 1:
            self._waiting.appendleft(self._running.preempt_youngest())

        # Groups join in the queue's order, for as long as they fit. An empty batch takes any.
        while self._waiting:
            group = self._waiting[0]
            new = self._running.sequences_to_add(group)
            if self._running.groups:
                rows = self._running.reserved_rows + new.reserved_rows
                if self._batch_size is not None and rows > self._batch_size:
                    break
                if not self._runner.make_room_for(new, rows):
                    break
            self._running.admit(self._waiting.popleft(), new, progress)

        return self._running.all_rows()

    def _get_logits(self, scheduled: list[SearchRows]) -> Logits:
        """Step the runner, and return one row of logits for each scheduled row."""
        requests = [group.request for group in self._running.groups]
        runs_user_code = self._user_code_runs_at_each_step or any(
            request.calls_user_code for request in requests
        )
        step = ModelStep(
            sequences=[sequence for rows in scheduled for sequence in rows.sequences],
            drafts=self._drafts(scheduled),
            after_user_code=self._user_code_ran,
        )
        # By default the runner computes all logits. For a mere draw it computes few, with its copy
        # of the output layer, which the user's code would outdate at each step.
        if not runs_user_code and needs_only_tokens(requests):
            step.purpose = Purpose.DRAW
        self._user_code_ran = runs_user_code

        logits = self._runner.step(step).on_host(self._host_buffer)
        self._vocab_size = logits.shape[-1]
        return logits

    def _drafts(self, scheduled: list[SearchRows]) -> list[list[int]]:
        """Return a guess at each row's next tokens, for the model to read ahead; or none at all."""
        if self._drafter is None or any(rows.has_logits for rows in scheduled):
            return []
        if self._vocab_size is None:  # a guessed token could be one that the model does not have
            return []
        # A beam has None in place of a sample.
        samples = [sample for rows in scheduled for sample in rows.samples()]
        most_tokens = self._runner.most_tokens_with_drafts(self._batch_size)
        room_for_drafts = most_tokens - len(samples)
        if room_for_drafts <= 0 or not self._runner.make_room(room_for_drafts):
            return []
        return drafts_for(self._drafter, samples, most_tokens, self._vocab_size)

    def _call_on_token(self, progress: Progress) -> None:
        """Tell callbacks of the new tokens. A request whose callback raises fails as a whole."""
        have_raised: set[int] = set()  # the ids of callbacks that this step calls no more
        for place, (request, token) in enumerate(progress.events):
            callback = request.on_token
            if callback is None or id(callback) in have_raised:
                continue
            try:
                callback(token)
            except Exception as error:
                have_raised.add(id(callback))
                untold = [
                    other for other, _ in progress.events[place:] if other.on_token is callback
                ]
                self._fail(untold, error, progress)

    def _fail(self, requests: Iterable[Request], error: Exception, progress: Progress) -> None:
        """End requests with an error, in place of any outcome that they had in this step."""
        failed = dict.fromkeys(requests)
        self.cancel(failed)
        progress.ended = [outcome for outcome in progress.ended if outcome.request not in failed]
        for request in failed:
            progress.ended.append(Outcome(request, request.samples, failure=Failure.of(error)))
