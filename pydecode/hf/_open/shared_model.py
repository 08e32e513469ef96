"""A dispatcher on a thread of its own, which any other thread can give calls to.

The thread ends once it has been idle for a moment, and the next call starts another. So nothing
keeps a model alive that nobody closes.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from pydecode import _core
from pydecode._engine.outcomes import Outcome
from pydecode._engine.request import Request
from pydecode._engine.runner import Tally
from pydecode._models import Draft
from pydecode.hf._open.calls import DecodingCall, OpenCall, TextsCall
from pydecode.hf._open.dispatcher import Dispatcher
from pydecode.hf._open.setup import Setup
from pydecode.hf._text.scoring_calls import ScoringCall

# All in seconds.
_IDLE_BEFORE_ENDING = 0.25
# A batch that no row can join later starts once no call has come for a moment, or after a while.
_QUIET_BEFORE_BATCH = 0.005
_MOST_WAIT_FOR_BATCH = 0.05
# Python aborts if it exits while a thread is inside torch. But a callback may never return.
_WAIT_AT_EXIT = 10.0

_CLOSED = "this engine is closed. Make its calls inside the `with` block, and wait for them there."
_ALL: "weakref.WeakSet[SharedModel]" = weakref.WeakSet()


class _Interruptions:
    """What other threads have done, for the engine's own to notice."""

    def __init__(self) -> None:
        self.is_closed = False
        self.has_cancelled = False
        self.running: dict[OpenCall, None] = {}  # the dispatcher's

    def note_done(self, future: Future[Any]) -> None:
        """Be a future's callback. It takes no lock: the garbage collector may cancel a stream."""
        if future.cancelled():
            self.has_cancelled = True

    def give_up_if_unwanted(self) -> None:
        """Raise in a step that nobody waits for any more, as after Ctrl-C."""
        if self.is_closed or all(call.future.cancelled() for call in self.running):
            raise RuntimeError(_CLOSED)


class SharedModel:
    """A model whose calls share one batch and one KV cache.

    Attributes
    ----------
    setup : Setup
        That of calls which bring none, with the autocast of the thread that made this.
    tally : Tally
    preparing : RLock
        For callers to hold while they make requests: tokenizers are not thread-safe.
    """

    def __init__(
        self,
        model: object,
        batch_size: int | None = None,
        draft: Draft = None,
        is_draft_asked_for: bool = True,
    ) -> None:
        self._model = model
        self.setup = Setup(batch_size, draft=draft, is_draft_asked_for=is_draft_asked_for)
        self._interruptions = _Interruptions()
        self.tally = Tally(between_chunks=self._interruptions.give_up_if_unwanted)
        self._start_empty()
        _ALL.add(self)
        _core.end_team()  # a second OpenMP team, even an idle one, costs the steps a tenth

    def _start_empty(self) -> None:
        """Also for a forked child, which has neither the thread nor anyone to free the locks."""
        self.preparing = threading.RLock()
        self._lock = threading.Lock()  # for starting and ending the thread
        # Only the thread itself sets these. Ctrl-C can make `Thread.is_alive` wrong either way.
        self._thread: threading.Thread | None = None
        self._has_no_thread = threading.Event()
        self._inbox: queue.SimpleQueue[Sequence[OpenCall]] = queue.SimpleQueue()
        self._dispatcher = Dispatcher(self._model, self.tally)
        self._interruptions.running = self._dispatcher.running

    # For any thread

    def decode_all(self, of_each: Sequence[Sequence[Request]]) -> list[Future[list[Outcome]]]:
        """Start a `DecodingCall` for each of some lists of requests, at the same step."""
        calls = [DecodingCall(self.setup, requests) for requests in of_each]
        self.submit(calls)
        return [call.future for call in calls]

    def score(self, scoring: ScoringCall) -> Future[list[Any]]:
        """Start a `TextsCall`."""
        call = TextsCall(self.setup, scoring)
        self.submit([call])
        return call.future

    def refuse_in_a_callback(self, message: str) -> None:
        """Raise on its own thread, where waiting for a call would never end."""
        if threading.current_thread() is self._thread:
            raise RuntimeError(message)

    def submit(self, calls: Sequence[OpenCall]) -> None:
        """Hand calls to the thread, which answers their futures."""
        self.refuse_in_a_callback(
            "a callback cannot call the engine that calls it, since that waits for it. Use another "
            "Engine, or pydecode.hf.complete."
        )
        _core.end_team()
        for call in calls:
            call.future.add_done_callback(self._interruptions.note_done)
        with self._lock:
            if self._interruptions.is_closed:
                raise RuntimeError(_CLOSED)
            if self._thread is None:
                threading.Thread(target=self._serve, name="pydecode", daemon=True).start()
            self._inbox.put(calls)

    def close(self, timeout: float | None = None) -> None:
        """Fail the calls in flight, and give back the memory, once the present step has ended."""
        with self._lock:
            self._interruptions.is_closed = True
            if self._thread is None:
                self._fail_all_calls()
                return
            self._inbox.put(())
        if self._thread is not threading.current_thread():
            self._has_no_thread.wait(timeout)

    def _fail_all_calls(self) -> None:
        self._take_calls(0)
        self._dispatcher.close(_CLOSED)

    # For its own thread

    def _serve(self) -> None:
        with self._lock:
            if self._thread is not None:  # several calls came before the first thread was here
                return
            self._thread = threading.current_thread()
            self._has_no_thread.clear()
        try:
            while True:
                if self._wait_for_work():
                    self._dispatcher.step()
                elif self._leave_unless_needed():
                    return
        except BaseException:
            self._interruptions.is_closed = True
            self._leave_unless_needed()
            raise

    def _leave_unless_needed(self) -> bool:
        with self._lock:
            if self._interruptions.is_closed:
                self._fail_all_calls()
            if not self._inbox.empty():
                return False
            self._thread = None
            self._has_no_thread.set()
            return True

    def _wait_for_work(self) -> bool:
        """Bring the dispatcher up to date. Return True once it has work, or False if none came."""
        dispatcher = self._dispatcher
        while True:
            self._take_calls(0)
            if self._interruptions.has_cancelled:
                self._interruptions.has_cancelled = False
                self._take_calls(0)  # one of these may be the cancelled one
                dispatcher.drop_cancelled()
            if self._interruptions.is_closed:
                return False
            if not dispatcher.is_idle:
                break
            if not self._take_calls(_IDLE_BEFORE_ENDING):
                return False
        if not (dispatcher.running or dispatcher.takes_rows_at_any_step):
            deadline = time.monotonic() + _MOST_WAIT_FOR_BATCH
            while self._take_calls(_QUIET_BEFORE_BATCH) and time.monotonic() < deadline:
                pass
        return True

    def _take_calls(self, timeout: float) -> bool:
        """Empty the inbox, after waiting up to so long for it to hold any. Say whether it did."""
        try:
            self._dispatcher.add(self._inbox.get(timeout=timeout))
        except queue.Empty:
            return False
        while not self._inbox.empty():
            self._dispatcher.add(self._inbox.get())
        return True


def _after_fork() -> None:
    for shared in list(_ALL):
        shared._start_empty()


def _close_all() -> None:
    for shared in list(_ALL):
        shared.close(_WAIT_AT_EXIT)


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_close_all)
