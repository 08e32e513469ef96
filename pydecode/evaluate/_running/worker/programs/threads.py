"""Where programs run. These threads are daemons, so a tool that sleeps never holds up Ctrl-C."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_SECONDS_TO_END = 1  # for tasks that are cancelled. One that blocks its loop is left behind.
# A semaphore or a client works only on the loop that first used it, so the next run gets that one.
_IDLE_LOOPS: list[asyncio.AbstractEventLoop] = []
_PARENTS_LOOPS: list[asyncio.AbstractEventLoop] = []


def on_new_thread(function: Callable[[], _Result]) -> Future[_Result]:
    """Call a function on a thread of its own, in a copy of the caller's context."""
    future: Future[_Result] = Future()

    def call() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[call], name="pydecode program", daemon=True).start()
    return future


def is_on_event_loop() -> bool:
    """Say whether the calling thread runs an event loop."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class _ThreadForEachCall(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`. Python's own has few threads, and waits for them."""

    def submit(
        self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
    ) -> Future[_Result]:
        return on_new_thread(functools.partial(function, *args, **kwargs))


class EventLoopThread:
    """The one event loop of a run's async programs, which may so share a client or a semaphore.

    Its thread starts with the first of them.
    """

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._ended: Future[None] | None = None
        self._is_closed = False

    def submit(self, coroutine: Coroutine[Any, Any, _Result]) -> Future[_Result]:
        """Run a coroutine as a task."""
        if self._loop is None:
            self._loop = _take_loop()
            self._ended = on_new_thread(functools.partial(self._serve, self._loop))
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_closed or asyncio.all_tasks(loop):
            # A task that raises these breaks out of the loop. Whoever awaits it gets them too.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                if self._is_closed:
                    loop.run_until_complete(_cancel_other_tasks())
                else:
                    loop.run_forever()
        _IDLE_LOOPS.append(loop)

    def close(self) -> None:
        """Cancel the tasks that are left, and end the thread."""
        if self._loop is None or self._ended is None:
            return
        self._loop.call_soon_threadsafe(self._stop, self._loop)
        self._loop = None
        with contextlib.suppress(TimeoutError):
            self._ended.exception(_SECONDS_TO_END)

    def _stop(self, loop: asyncio.AbstractEventLoop) -> None:
        self._is_closed = True
        loop.stop()


def _take_loop() -> asyncio.AbstractEventLoop:
    with contextlib.suppress(IndexError):
        return _IDLE_LOOPS.pop()
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_ThreadForEachCall())
    return loop


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@atexit.register
def _close_idle_loops() -> None:
    while _IDLE_LOOPS:
        _IDLE_LOOPS.pop().close()


def _set_loops_aside() -> None:
    """Have a forked child neither use nor close them, as their selectors are its parent's too."""
    _PARENTS_LOOPS.extend(_IDLE_LOOPS)
    _IDLE_LOOPS.clear()


os.register_at_fork(after_in_child=_set_loops_aside)
