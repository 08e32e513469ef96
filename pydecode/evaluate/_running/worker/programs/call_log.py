"""The calls that a program has made, in an order that does not depend on their timing.

The program's own thread or task makes its calls one after another, and they keep that order. Its
other tasks and threads race, and a pool may hand any branch to any of them. So their calls are
sorted by their prompts. They stand where their task was started, which a context variable tells.
A thread has no such variable, so its calls stand at the end.
"""

import asyncio
import contextvars
import dataclasses
import json
import math
import threading
from typing import NamedTuple

from pydecode._engine.request import Request
from pydecode._engine.thinking import Markers
from pydecode._inputs.arrays import Array
from pydecode.evaluate._records.calls import PromptDiffer
from pydecode.evaluate._records.schema import StoredCall
from pydecode.evaluate._running.worker.programs.threads import is_on_event_loop
from pydecode.results import Generation


class CallPlace(NamedTuple):
    """Where a call stands: behind so many of the program's own, and whether it is one of those."""

    own_calls_before: float
    is_own: bool


@dataclasses.dataclass
class LoggedCall:
    """A call as a record holds it, but with its whole prompt."""

    prompt: Array
    stored: StoredCall
    repeats: int = 0  # how often its sample had drawn from that prompt
    result: Generation | None = None
    markers: tuple[Markers, ...] = ()  # of the model's thinking


class _Branching(NamedTuple):
    """How many calls of its own a program had made, when this context was copied from its."""

    log: object  # only compared, so that a task which outlives its program holds no calls
    own_calls: int


_BRANCHING = contextvars.ContextVar[_Branching]("branching")


class CallLog:
    """The calls of one program."""

    def __init__(self) -> None:
        self._identity = object()
        self._own_flow: object = None
        self._own_calls = 0
        self._entries: list[tuple[CallPlace, list[LoggedCall]]] = []
        self._has_called: set[object] = set()  # threads and tasks
        # By seed and prompt: the branch that drew first, and whether its turn was certain.
        self._first_draws: dict[tuple[int, int], tuple[object, bool]] = {}

    def enter(self) -> None:
        """Take the calling task, or else the calling thread, for the program's own."""
        self._own_flow = _current_flow()
        _BRANCHING.set(_Branching(self._identity, self._own_calls))

    def may_have_raced(self, request: Request) -> bool:
        """Say whether another branch draws from this prompt too, at a time that may vary.

        Tasks start in the order in which they were made, so their first calls keep that order.
        """
        flow = _current_flow()
        if flow is self._own_flow:
            return False
        is_in_turn = isinstance(flow, asyncio.Task) and flow not in self._has_called
        self._has_called.add(flow)
        key = request.seed, hash(request.prompt.identity.tobytes())
        first_flow, was_in_turn = self._first_draws.setdefault(key, (flow, is_in_turn))
        return first_flow is not flow and not (is_in_turn and was_in_turn)

    def take_place(self) -> CallPlace:
        """Return the place of a call that is being made."""
        if _current_flow() is self._own_flow:
            place = CallPlace(self._own_calls, is_own=True)
            self._own_calls += 1
            _BRANCHING.set(_Branching(self._identity, self._own_calls))
            return place
        branching = _BRANCHING.get(None)
        if branching is None or branching.log is not self._identity:
            return CallPlace(math.inf, is_own=False)
        return CallPlace(branching.own_calls, is_own=False)

    def add(self, place: CallPlace, calls: list[LoggedCall]) -> None:
        """Note a generation, or the continuations that one call scores, still to be filled in."""
        self._entries.append((place, calls))

    def in_order(self) -> list[LoggedCall]:
        """Return all calls."""
        entries = sorted(self._entries, key=lambda entry: (entry[0], _by_content(*entry)))
        return [call for _, calls in entries for call in calls]


def _current_flow() -> object:
    task = asyncio.current_task() if is_on_event_loop() else None
    return task or threading.current_thread()


def _by_content(place: CallPlace, calls: list[LoggedCall]) -> list[tuple[int, bytes, int, str]]:
    """Return a key that puts shorter prompts first, so that a conversation's turns keep order."""
    if place.is_own:
        return []
    return [
        (
            len(call.prompt),
            call.prompt.astype(">i4").tobytes(),
            call.repeats,
            json.dumps(call.stored),
        )
        for call in calls
    ]


def stored_calls(calls: list[LoggedCall]) -> list[StoredCall]:
    """Return calls as a record holds them."""
    differ = PromptDiffer()
    return [
        call.stored | {"prompt_pieces": differ.add(call.prompt, call.stored["tokens"])}
        for call in calls
    ]
