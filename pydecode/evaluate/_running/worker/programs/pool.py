"""Running many programs at once on one model.

Programs and the model have threads of their own. They only post events, and the thread of the run
handles them, so all the state here is that thread's. An error that must stop the run is raised on
it too, where no program can catch it.
"""

import contextlib
import functools
import queue
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from pydecode._engine.isolation import as_recorded
from pydecode._engine.outcomes import Outcome
from pydecode._engine.request import Request
from pydecode.errors import is_out_of_memory
from pydecode.evaluate._records.schema import Record
from pydecode.evaluate._running.worker.programs.line import ModelCall, ModelLine
from pydecode.evaluate._running.worker.programs.threads import EventLoopThread, on_new_thread
from pydecode.hf._open.shared_model import SharedModel

# Programs are started until the model has so many batches of calls: one that runs, and one that
# takes the rows which end. More would evict each other from the KV cache, and be lost in a kill.
_BATCHES_OF_CALLS = 2
# While programs wait for their tools, others start in their place, up to these limits.
_MOST_BATCHES_OF_PROGRAMS = 8
_MOST_THREADS = 1024
# A program that has just started, or got an answer, is expected to make a call for so long.
_SECONDS_TO_CALL = 0.02
# Calls that a program makes together come within so long of each other.
_SECONDS_BETWEEN_CALLS = 0.002
# The model's present step is waited for so long. A stage of the user's may never return.
_SECONDS_TO_CLOSE = 2.0


class PooledProgram(Protocol):
    """What makes the records of a sample. Any error that leaves it stops the run."""

    needs_thread: bool  # else `run` is called on the event loop
    may_use_tools: bool  # and so may take any time between its calls

    def run(self, line: ModelLine) -> Awaitable[None] | None:
        """Run it, or return what is to be awaited for that."""

    def records(self) -> list[Record]:
        """Return its records, once it has ended and all its calls have."""


class ProgramPool:
    """Keeps a model's batch full with the calls of programs."""

    def __init__(
        self, model: SharedModel, event_loop: EventLoopThread, batch_size: int, *, is_packed: bool
    ) -> None:
        self._model = model
        self._event_loop = event_loop
        self._batch_size = batch_size
        self._is_packed = is_packed
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

        self._programs: dict[ModelLine, PooledProgram] = {}  # all that have no records yet
        self._running: dict[ModelLine, Future[Any]] = {}  # those that have not returned
        self._expected: dict[ModelLine, float] = {}  # until when each is expected to make a call
        self._held: list[ModelCall] = []
        self._hold_until = 0.0
        self._sent: set[ModelCall] = set()
        self._finished: list[Record] = []

    def run(self, programs: Iterable[PooledProgram]) -> Iterator[list[Record]]:
        """Yield the records of the programs as they end. They are taken only as they can start."""
        waiting = iter(programs)
        upcoming = next(waiting, None)
        while upcoming is not None or self._programs:
            now = time.monotonic()
            self._expected = {line: until for line, until in self._expected.items() if until > now}
            while upcoming is not None and self._has_room_for(upcoming):
                self._start(upcoming)
                upcoming = next(waiting, None)
            if self._held and self._should_send(now):
                self._send()
            try:
                self._handle_events(self._seconds_to_wait(now))
            except BaseException:
                yield self._take_finished()
                raise
            if self._finished:
                yield self._take_finished()

    def close(self) -> None:
        """Stop all programs at their next call, and free the model."""
        for line in self._programs:
            line.stop()
        self._model.close(_SECONDS_TO_CLOSE)

    def _take_finished(self) -> list[Record]:
        records, self._finished = self._finished, []
        return records

    # Events

    def _post(self, handler: Callable[..., None], *arguments: object) -> None:
        """Have the thread of the run call a method. Any thread may ask for that."""
        self._events.put(functools.partial(handler, *arguments))

    def _post_call(self, call: ModelCall) -> None:
        self._model.refuse_in_a_callback(
            "a stage or a callback cannot call lm: it runs between two tokens, and the model waits "
            "for it. End the generation, and make that call from the program."
        )
        self._post(self._on_call, call)

    def _seconds_to_wait(self, now: float) -> float | None:
        """Return how long it is until there is something to do without an event."""
        deadlines = list(self._expected.values())
        if self._held and self._hold_until > now:
            deadlines.append(self._hold_until)
        return max(min(deadlines) - time.monotonic(), 0) if deadlines else None

    def _handle_events(self, seconds_to_wait: float | None) -> None:
        """Wait for an event, and handle all that have come by then."""
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds_to_wait))
        events += [self._events.get() for _ in range(self._events.qsize())]
        for event in events:
            event()

    # Programs

    def _has_room_for(self, program: PooledProgram) -> bool:
        calls_wanted = _BATCHES_OF_CALLS * self._batch_size
        if len(self._held) + len(self._sent) + len(self._expected) >= calls_wanted:
            return False
        most = calls_wanted
        if program.may_use_tools:
            most = _MOST_BATCHES_OF_PROGRAMS * self._batch_size
        if program.needs_thread:
            most = min(most, _MOST_THREADS)
        return len(self._programs) < most

    def _start(self, program: PooledProgram) -> None:
        line = ModelLine(self._post_call)
        self._programs[line] = program
        self._expect_call(line)
        start = functools.partial(program.run, line)
        if program.needs_thread:
            self._watch(line, on_new_thread(start))
        else:
            self._watch(line, self._event_loop.submit(_awaited(start)))

    def _watch(self, line: ModelLine, running: Future[Any]) -> None:
        self._running[line] = running  # an event loop keeps only weak references to its tasks
        running.add_done_callback(lambda _: self._post(self._on_return, line))

    def _expect_call(self, line: ModelLine) -> None:
        self._expected[line] = time.monotonic() + _SECONDS_TO_CALL

    def _on_return(self, line: ModelLine) -> None:
        rest = self._running.pop(line).result()
        if rest is not None:
            self._watch(line, self._event_loop.submit(_awaited(lambda: rest)))
            return
        self._expected.pop(line, None)
        self._finish_if_done(line)

    def _finish_if_done(self, line: ModelLine) -> None:
        """Take a program's records, but only after its last call, or timing would decide them."""
        if line in self._programs and line not in self._running and not line.is_waiting:
            self._finished += self._programs.pop(line).records()

    # Calls

    def _on_call(self, call: ModelCall) -> None:
        self._expected.pop(call.line, None)
        self._held.append(call)
        self._hold_until = time.monotonic() + _SECONDS_BETWEEN_CALLS

        def notice_cancel(answer: Future[Any]) -> None:
            if answer.cancelled():
                self._post(self._on_cancel, call)

        call.answer.add_done_callback(notice_cancel)

    def _should_send(self, now: float) -> bool:
        """Say yes if rows can join a running batch. Else a batch waits for all that are to come."""
        if self._is_packed:
            return True
        is_full = len(self._held) >= _BATCHES_OF_CALLS * self._batch_size
        return not self._sent and (is_full or (not self._expected and now >= self._hold_until))

    def _send(self) -> None:
        calls, self._held = self._held, []
        requests = {call: [call.work] for call in calls if isinstance(call.work, Request)}
        futures = dict(zip(requests, self._model.decode_all(list(requests.values())), strict=True))
        for call in calls:
            if isinstance(call.work, Request):
                call.sent = futures[call]
            else:
                call.sent = self._model.score(call.work)
            self._sent.add(call)
            call.sent.add_done_callback(functools.partial(self._post, self._on_result, call))

    def _on_result(self, call: ModelCall, sent: Future[Any]) -> None:
        if call not in self._sent:  # it was cancelled
            return
        if isinstance(call.work, Request):
            result: object = [_checked(outcome, call) for outcome in sent.result()]
        else:
            result = _scores_or_failure(sent)
        if call.answer.set_running_or_notify_cancel():
            answer = call.read(result)
            if isinstance(answer, Exception):
                call.answer.set_exception(answer)
            else:
                call.answer.set_result(answer)
        self._end_call(call)

    def _on_cancel(self, call: ModelCall) -> None:
        if call.sent is None:
            self._held.remove(call)
        else:
            call.sent.cancel()
        self._end_call(call)

    def _end_call(self, call: ModelCall) -> None:
        self._sent.discard(call)
        call.line.forget(call)
        if call.line in self._running and not call.line.is_waiting:
            self._expect_call(call.line)
        self._finish_if_done(call.line)


async def _awaited(start: Callable[[], Awaitable[None] | None]) -> None:
    rest = start()
    if rest is not None:
        await rest


def _checked(outcome: Outcome, call: ModelCall) -> Outcome:
    """Raise an error that stops the run. One of a callback that a program gave is its own."""
    if call.has_own_callbacks and outcome.failure is not None and outcome.failure.names_rows:
        return outcome
    return as_recorded(outcome)


def _scores_or_failure(sent: Future[Any]) -> object:
    """Return a scoring call's results, or an error of which that call can be the cause."""
    try:
        return sent.result()
    except ValueError as error:
        return error
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return MemoryError(f"out of memory: {error}")
