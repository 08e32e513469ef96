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
from pydecode._engine.drafts import Drafting
from pydecode._engine.outcomes import FailedStep, Failure, Outcome, Progress, without_tokens
from pydecode._engine.request import Request, needs_only_tokens
from pydecode._engine.runner import ModelStep, Purpose, Runner, SequenceGroup
from pydecode._engine.runners.combined import with_guidance
from pydecode._engine.team import torchs_team
from pydecode._inputs.arrays import HostBuffer


class Scheduler:
    """Decodes requests. It is for one thread at a time.

    At most `batch_size` rows run at once. A beam search that is wider than that runs alone.
    ``user_code_between_steps=False`` promises that the caller runs none of the user's code between
    two steps, unless it then submits something `after_user_code`.
    """

    def __init__(
        self,
        runner: Runner[Any],
        batch_size: int | None = None,
        drafting: Drafting | None = None,
        *,
        user_code_between_steps: bool = True,
    ) -> None:
        # Any request may ask for guidance. The others pass straight through this wrapper.
        self._runner = with_guidance(runner)
        self._batch_size = batch_size
        self._drafting = drafting
        self._waiting: collections.deque[SequenceGroup] = collections.deque()
        self._running = RunningBatch(self._runner)
        # Requests whose limit of new tokens is 0. The next step hands them back.
        self._ended_at_once: list[Outcome] = []
        self._host_buffer = HostBuffer()
        self._vocab_size: int | None = None  # known once the model has run
        self._tokens_to_prefill = 0  # of the groups that have joined in this step

        self._user_code_between_steps = user_code_between_steps
        self._user_code_ran = True  # since the runner's last step

    @property
    def is_idle(self) -> bool:
        """Whether every request has been handed back, or cancelled."""
        return not (self._waiting or self._running.groups or self._ended_at_once)

    def submit(self, requests: Sequence[Request], *, after_user_code: bool = True) -> None:
        """Queue requests behind those that wait. The runner chooses the order among them."""
        to_run = [request for request in requests if request.limit > 0]
        if to_run and self._drafting is not None:
            most_tokens = self._runner.most_tokens_with_drafts(self._batch_size)
            self._drafting.warn_if_useless(to_run, most_tokens)
        self._waiting.extend(self._runner.queue(to_run, self._batch_size))
        self._ended_at_once += [without_tokens(r) for r in requests if r.limit <= 0]
        self._user_code_ran |= after_user_code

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
                if not scheduled:
                    return
                if self._drafting is None:
                    self._run(scheduled, [], progress)
                else:
                    self._run_with_drafts(scheduled, self._drafting, progress)
        except Exception as error:
            progress.failed_step = FailedStep(error, self._running.abandon())

    def _schedule(self, progress: Progress) -> list[SearchRows]:
        """Decide which rows run in this step."""
        self._tokens_to_prefill = 0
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
            self._tokens_to_prefill += len(new.prompt.history) + len(new.generated[0])

        return self._running.all_rows()

    def _run(
        self, scheduled: list[SearchRows], drafts: list[list[int]], progress: Progress
    ) -> None:
        """Step the runner, and have each scheduled row choose its token from the logits."""
        runs_user_code = self._runs_user_code()
        step = ModelStep(
            sequences=[sequence for rows in scheduled for sequence in rows.sequences],
            drafts=drafts,
            # The sketch is read anew for each draw, and the output layer once for a whole draft.
            purpose=Purpose.ANYTHING if drafts else self._purpose(runs_user_code),
            after_user_code=self._user_code_ran or self._drafter_runs_user_code(),
        )
        self._user_code_ran = runs_user_code

        logits = self._runner.step(step).on_host(self._host_buffer)
        self._vocab_size = logits.shape[-1]
        self._running.choose_tokens(scheduled, logits, progress)

    def _runs_user_code(self) -> bool:
        """Say whether any of the user's code runs at each step."""
        if self._user_code_between_steps or self._drafter_runs_user_code():
            return True
        return any(group.request.calls_user_code for group in self._running.groups)

    def _drafter_runs_user_code(self) -> bool:
        return self._drafting is not None and self._drafting.drafter.runs_user_code

    def _purpose(self, runs_user_code: bool) -> Purpose:
        """Return what the logits of a step without drafts are for."""
        # By default the runner computes all logits. For a mere draw it computes few, with its copy
        # of the output layer, which the user's code would outdate at each step.
        requests = [group.request for group in self._running.groups]
        if not runs_user_code and needs_only_tokens(requests):
            return Purpose.DRAW
        return Purpose.ANYTHING

    def _run_with_drafts(
        self, scheduled: list[SearchRows], drafting: Drafting, progress: Progress
    ) -> None:
        """Do `_run` with any drafts that should pay, and tell their pace how long it took."""
        rows = sum(len(part.places) for part in scheduled)
        has_logits = scheduled[0].has_logits
        drafts = []
        # A drafter reads on from the KV cache, which a row that has just joined is not in.
        if not has_logits and not self._tokens_to_prefill:
            drafts = self._drafts(scheduled, rows, drafting)

        pace = drafting.pace
        started = pace.clock()
        self._run(scheduled, drafts, progress)
        seconds = pace.clock() - started
        if has_logits:
            pace.note_accepted(seconds, rows)
        elif self._tokens_to_prefill:
            pace.note_prefill(seconds, rows, self._tokens_to_prefill)
        else:
            pace.note_step(seconds, rows, drafted=sum(map(len, drafts)))

    def _drafts(
        self, scheduled: list[SearchRows], rows: int, drafting: Drafting
    ) -> list[list[int]]:
        """Return a guess at each row's next tokens, for the model to read ahead; or none at all."""
        if self._vocab_size is None:  # a guessed token could be one that the model does not have
            return []
        most_tokens = self._runner.most_tokens_with_drafts(self._batch_size)
        if most_tokens < 2 * rows or not self._runner.make_room(most_tokens - rows):
            return []
        samples = [sample for part in scheduled for sample in part.live_samples()]
        return drafting.drafts_for(
            samples,
            most_tokens,
            self._vocab_size,
            more_wait=bool(self._waiting),
            plain_purpose=self._purpose(self._runs_user_code()),
        )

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
