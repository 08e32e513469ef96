"""Calls that come at any time, on one scheduler and one KV cache. It is for one thread at a time.

A call must not get what older weights computed. Reading all weights takes about as long as a step,
so one check serves many calls. It must fall between a call's arrival and the moment at which anyone
sees its tokens. A call that joins running ones therefore starts unchecked, and starts again if the
check before its answer finds a change.

An error that names no row may be any running call's fault. They start again, in halves, until the
one at fault is alone.
"""

import collections
import dataclasses
import traceback
from collections.abc import Collection, Iterable

from pydecode._engine.isolation import may_be_a_requests_fault
from pydecode._engine.outcomes import Progress
from pydecode._engine.request import Request
from pydecode._engine.runner import Tally
from pydecode._engine.team import torchs_team
from pydecode.hf._open.calls import DecodingCall, OpenCall, TextsCall
from pydecode.hf._open.opened import OpenedModel, follow_threads
from pydecode.hf._open.scoring_queue import ScoringQueue


class Dispatcher:
    """Takes calls in their order, and answers their futures.

    Attributes
    ----------
    running
        The calls that have been admitted, and not yet answered.
    """

    def __init__(self, model: object, tally: Tally) -> None:
        self._model = model
        self._tally = tally
        self._opened: OpenedModel | None = None
        self._is_outdated = False  # then no call joins, and the model is opened anew
        self._queued: collections.deque[OpenCall] = collections.deque()
        self.running: dict[OpenCall, None] = {}
        self._unchecked: dict[OpenCall, None] = {}  # of those that run
        self._ended: dict[OpenCall, None] = {}  # likewise
        self._call_of: dict[Request, DecodingCall] = {}  # of those in the scheduler
        self._scoring = ScoringQueue()

    @property
    def is_idle(self) -> bool:
        """Whether every call has been answered, or cancelled."""
        return not (self._queued or self.running)

    @property
    def takes_rows_at_any_step(self) -> bool:
        """Whether it is known that a call can join a batch that has started."""
        return self._opened is not None and self._opened.has_cache

    def add(self, calls: Iterable[OpenCall]) -> None:
        """Queue calls behind those that wait."""
        self._queued.extend(calls)

    def drop_cancelled(self) -> None:
        """Forget the calls whose futures have been cancelled, and free their rows."""
        self._queued = collections.deque(c for c in self._queued if not c.future.cancelled())
        cancelled = [call for call in self.running if call.future.cancelled()]
        self._remove(cancelled)
        if cancelled and self.is_idle:  # as before the last answer
            with cancelled[0].setup.modes(), torchs_team():
                self._check_weights()

    def close(self, message: str) -> None:
        """Fail all calls, and give back the memory."""
        self._opened = None
        calls = [*self.running, *self._queued]
        self._queued.clear()
        self._remove(calls)
        for call in calls:
            call.fail(RuntimeError(message))

    def step(self) -> None:
        """Admit calls, run the model once or twice, and answer those that have ended."""
        setup = next(iter(self.running or self._queued)).setup
        if not self.running:
            follow_threads(setup)
        try:
            with setup.modes(), torchs_team():
                self._admit()
                self._decode()
                self._score()
                self._answer()
        except BaseException as error:  # no signal comes to this thread, so it is some call's
            self._seek_cause(error)

    # Joining and leaving

    def _admit(self) -> None:
        """Start the first calls of the queue, as far as they can run with the others."""
        if not self._queued or (self.running and (self._is_outdated or self._scoring.lacks_room)):
            return
        was_idle = not self.running
        first = next(iter(self.running or self._queued))
        calls = []
        while self._queued and self._queued[0].can_run_with(first):
            calls.append(self._queued.popleft())
        self.running |= dict.fromkeys(calls)
        if was_idle:
            self._resume(first)
        else:
            self._unchecked |= dict.fromkeys(calls)
            if any(call.is_watched for call in calls):
                self._check_weights()
        self._submit([call for call in calls if call in self.running])

    def _resume(self, call: OpenCall) -> None:
        if self._is_outdated or self._opened is None or not self._opened.resume(call.setup):
            self._opened = None  # so that there are never two KV caches
            self._opened = OpenedModel(self._model, call.setup, self._tally)
            self._is_outdated = False

    def _submit(self, calls: list[OpenCall]) -> None:
        assert self._opened is not None
        requests: list[Request] = []
        for call in calls:
            if call.has_ended:
                self._ended[call] = None
            elif isinstance(call, TextsCall):
                self._scoring.add(call)
            elif isinstance(call, DecodingCall):
                self._call_of |= dict.fromkeys(call.requests, call)
                requests += call.requests
        if requests:
            # `_check_weights` answers for the runner's copies of the output layer too.
            self._opened.scheduler.submit(requests, after_user_code=False)

    def _remove(self, calls: Collection[OpenCall]) -> None:
        """Take calls out of those that run, with any rows that they still have."""
        requests: list[Request] = []
        for call in calls:
            self.running.pop(call, None)
            self._unchecked.pop(call, None)
            self._ended.pop(call, None)
            if isinstance(call, TextsCall):
                self._scoring.cancel(call)
            elif isinstance(call, DecodingCall):
                submitted = [r for r in call.requests if self._call_of.pop(r, None) is not None]
                if call.samples_left:
                    requests += submitted
        if requests and self._opened is not None:
            self._opened.scheduler.cancel(requests)

    def _start_again(self, calls: list[OpenCall]) -> None:
        """Put running calls back at the front of the queue."""
        self._remove(calls)
        for call in calls:
            call.start_again()
        self._queued.extendleft(reversed(calls))

    # Running

    def _decode(self) -> None:
        assert self._opened is not None
        if self._opened.scheduler.is_idle:
            return
        progress = self._opened.scheduler.step()
        self._hand_on(progress)
        if progress.failed_step is not None:
            progress.ended.clear()
            progress.raise_any_error()

    def _hand_on(self, progress: Progress) -> None:
        for request, token in progress.events:
            call = self._call_of[request]
            call.hear(request, token)
            if call.has_ended:
                self._ended[call] = None
        for outcome in progress.ended:
            call = self._call_of[outcome.request]
            call.add(outcome)
            if call.has_ended:
                self._ended[call] = None

    def _score(self) -> None:
        assert self._opened is not None
        if not self._scoring.is_idle:
            self._ended |= dict.fromkeys(self._scoring.step(self._opened.scorer))

    def _answer(self) -> None:
        if not self._ended:
            return
        # The last answer also waits for a check, as the user may then undo a change in mid-call.
        is_last = len(self._ended) == len(self.running) and not self._queued
        if is_last or any(call in self._unchecked for call in self._ended):
            self._check_weights()
        ended = list(self._ended)
        for call in ended:
            call.answer()
        self._remove(ended)

    def _check_weights(self) -> None:
        """Clear the unchecked calls, or start them again if the model has changed."""
        assert self._opened is not None
        self._is_outdated = self._is_outdated or self._opened.has_changed()
        if self._is_outdated:
            self._start_again(list(self._unchecked))
        self._unchecked.clear()

    # Errors that name no row

    def _seek_cause(self, error: BaseException) -> None:
        """Start all running calls again, in smaller company, or blame one that ran alone."""
        suspects = list(self.running) or [self._queued.popleft()]
        # The runner is in no state to go on, and the model may have changed.
        self._opened = None
        traceback.clear_frames(error.__traceback__)  # which may hold the memory that ran out
        if not isinstance(error, Exception):  # an interrupt, which might not come a second time
            culprits = (
                [call for call in suspects if call.exits]
                or [call for call in suspects if call.has_stages]
                or suspects
            )
            self._remove(culprits)
            for call in culprits:
                call.fail(error)
            self._start_again(list(self.running))
            return
        if len(suspects) > 1:
            trials = object(), object()
            for place, call in enumerate(suspects):
                call.trial = trials[0] if 2 * place < len(suspects) else trials[1]
            self._start_again(suspects)
            return
        for call in suspects:
            if call in self._unchecked:  # it may have met the runner of an older model
                self._start_again([call])
            elif _may_be_from_a_guess(error, call):
                call.setup = dataclasses.replace(call.setup, draft=None)
                self._start_again([call])
            else:
                self._remove([call])
                call.blame(error)


def _may_be_from_a_guess(error: Exception, call: OpenCall) -> bool:
    """Say whether a call might succeed without drafts, which take memory and guess any token."""
    return call.setup.draft is not None and may_be_a_requests_fault(error)
