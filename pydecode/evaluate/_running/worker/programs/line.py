"""A program's line to the model. Its calls go through the thread of the run, which answers them."""

import asyncio
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from pydecode._engine.request import Request
from pydecode.hf._text.scoring_calls import ScoringCall


@dataclasses.dataclass(eq=False)
class ModelCall:
    """Some work for the model, and the `answer` that a program waits for, or cancels.

    `read` makes the answer of what the model gave: a request's outcomes, or a scoring call's
    results or failure. If it returns an exception, that is raised in the program.
    """

    line: "ModelLine"
    work: Request | ScoringCall
    read: Callable[[Any], object]
    has_own_callbacks: bool = False  # or stages, which the program gave it, and not a config
    answer: Future[Any] = dataclasses.field(default_factory=Future)
    sent: Future[Any] | None = None  # the model's own future, once it has the work


class ModelLine:
    """Open from a program's start to its end. Any thread may use it."""

    def __init__(self, post: Callable[[ModelCall], None]) -> None:
        self._post = post
        self._lock = threading.Lock()
        self._unanswered: set[ModelCall] = set()
        self._has_ended = False
        self._is_run_stopped = False

    @property
    def is_waiting(self) -> bool:
        """Whether any of its calls has no answer yet."""
        with self._lock:
            return bool(self._unanswered)

    def check_open(self) -> None:
        """Raise if no call can be made any more."""
        if self._has_ended:
            raise RuntimeError(
                "this lm was used after its program had ended. Wait for the program's threads and "
                "tasks before it returns, and keep no lm for a later row."
            )
        if self._is_run_stopped:
            # It is no `Exception`, so that a loop of retries ends too.
            raise asyncio.CancelledError("the run has stopped.")

    def ask(
        self,
        work: Request | ScoringCall,
        read: Callable[[Any], object],
        log: Callable[[], None] = lambda: None,
        *,
        has_own_callbacks: bool = False,
    ) -> Future[Any]:
        """Make a call, and return the future of its answer. It is logged only if it is made."""
        call = ModelCall(self, work, read, has_own_callbacks)
        with self._lock:
            self.check_open()
            self._post(call)
            self._unanswered.add(call)
            log()
        return call.answer

    def forget(self, call: ModelCall) -> None:
        """Note that a call is answered or cancelled."""
        with self._lock:
            self._unanswered.discard(call)

    def end(self) -> None:
        """Take no more calls. Those that were made still get their answers."""
        with self._lock:
            self._has_ended = True

    def stop(self) -> None:
        """Cancel all calls and take no more, since the run has stopped."""
        with self._lock:
            self._is_run_stopped = True
            calls = list(self._unanswered)
        for call in calls:
            call.answer.cancel()
