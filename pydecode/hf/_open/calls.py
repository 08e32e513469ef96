"""A call in flight: what it asks for, what it has got so far, and the future that it answers."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from pydecode._engine.outcomes import Failure, Outcome
from pydecode._engine.request import Request
from pydecode._engine.scoring import ScoredText
from pydecode.hf._model.text_scores import TextScore
from pydecode.hf._open.setup import Setup
from pydecode.hf._text.scoring_calls import ScoringCall
from pydecode.results import Token

Listener = Callable[[Token], object]


class OpenCall:
    """A call of either kind. Its future stays pending, so that it can be cancelled at any time."""

    # Whether the user's code sees its tokens before it has ended.
    is_watched = False
    has_stages = False  # of the user's

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.future: Future[Any] = Future()
        # While the cause of an error is sought, it runs only with the calls of the same trial.
        self.trial: object = None
        self.exits: list[type] = []  # what its callbacks have raised that is no `Exception`

    def can_run_with(self, other: "OpenCall") -> bool:
        """Say whether the two may share a batch."""
        return self.trial is other.trial and self.setup == other.setup

    @property
    def has_ended(self) -> bool:
        """Whether it has its result."""
        raise NotImplementedError

    def result(self) -> object:
        """Return what its future gets."""
        raise NotImplementedError

    def start_again(self) -> None:
        """Forget what it has got so far."""
        raise NotImplementedError

    def answer(self) -> None:
        """Give the future its result, unless it has been cancelled."""
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(self.result())

    def fail(self, error: BaseException) -> None:
        """Give the future an error, unless it has been cancelled."""
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def blame(self, error: Exception) -> None:
        """End it with an error that it has caused while it ran alone."""
        self.fail(error)


class _OncePerToken:
    """A listener that hears nothing twice when its call starts again, and so draws the same."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # By prompt and sample: the tokens that it has heard, and how many came since the start.
        self._heard: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
        self.counts = collections.Counter[tuple[int, int]]()

    def __call__(self, event: Token) -> None:
        sample = event.prompt, event.sample
        heard = self._heard[sample]
        if self.counts[sample] == len(heard):
            self._listener(event)
            heard.append(event.token)
        elif heard[self.counts[sample]] != event.token:
            raise RuntimeError(
                "this call had to start again after an error in its batch, and then drew other "
                "tokens than it had streamed. Make it again."
            )
        self.counts[sample] += 1


class DecodingCall(OpenCall):
    """Requests, and a `listener` to their tokens that cannot change the model.

    Its result is a list of outcomes. It ends at its first failure, which is then the last of them.
    """

    def __init__(
        self, setup: Setup, requests: Sequence[Request], listener: Listener | None = None
    ) -> None:
        super().__init__(setup)
        self.is_watched = listener is not None or any(r.calls_user_code for r in requests)
        self.has_stages = any(callable(stage) for r in requests for stage in r.config.order or ())
        self._listener = None if listener is None else _OncePerToken(listener)
        self._on_token: _OncePerToken | None = None
        self.requests = requests
        if requests and requests[0].calls_user_code:
            callbacks = self._own_callbacks(requests[0])
            self.requests = [dataclasses.replace(request, **callbacks) for request in requests]
        self.start_again()

    def _own_callbacks(self, request: Request) -> dict[str, Any]:
        """Return callbacks that no other call has, as the rows of one function fail together."""
        callbacks: dict[str, Any] = {}
        for name in ("on_token", "mask_fn", "stop_fn"):
            if getattr(request, name) is not None:
                callbacks[name] = self._noting_exits(getattr(request, name))
        if "on_token" in callbacks:
            self._on_token = callbacks["on_token"] = _OncePerToken(callbacks["on_token"])
        return callbacks

    def _noting_exits(self, callback: Callable[..., object]) -> Callable[..., object]:
        """Wrap a callback, whose `SystemExit` or the like leaves the scheduler with no name."""
        exits = self.exits  # and not the call itself, which would make a reference cycle

        @functools.wraps(callback, updated=())
        def noting(*arguments: object, **keywords: object) -> object:
            try:
                return callback(*arguments, **keywords)
            except BaseException as error:
                if not isinstance(error, Exception):
                    exits.append(type(error))
                raise

        return noting

    def start_again(self) -> None:
        """Forget its outcomes."""
        self._outcomes: list[Outcome] = []
        self._has_failed = False
        self.samples_left = sum(len(request.samples) for request in self.requests)
        for listener in (self._listener, self._on_token):
            if listener is not None:
                listener.counts.clear()

    def hear(self, request: Request, token: Token) -> None:
        """Take a new token of one of its requests."""
        if self._listener is None:
            return
        try:
            self._listener(token)
        except Exception as error:
            self.add(Outcome(request, request.samples, failure=Failure.of(error)))

    def add(self, outcome: Outcome) -> None:
        """Take an outcome of one of its requests."""
        if self.has_ended:
            return
        self._outcomes.append(outcome)
        self._has_failed = outcome.failure is not None
        if not self._has_failed:
            self.samples_left -= len(outcome.samples)

    @property
    def has_ended(self) -> bool:
        """Whether each sample has its outcome, or one has failed."""
        return self._has_failed or not self.samples_left

    def result(self) -> list[Outcome]:
        """Return its outcomes."""
        return self._outcomes

    def blame(self, error: Exception) -> None:
        """End it with a failure."""
        request = self.requests[0]
        failure = Failure.of(error)._replace(names_rows=False)
        self._outcomes = [Outcome(request, request.samples, failure=failure)]
        self.answer()


class TextsCall(OpenCall):
    """Texts to score. Its result is that of `pydecode.evaluate.score`."""

    def __init__(self, setup: Setup, scoring: ScoringCall) -> None:
        super().__init__(setup)
        self.scoring = scoring
        self.start_again()

    def start_again(self) -> None:
        """Forget its scores."""
        self.scores: dict[ScoredText, TextScore] = {
            text: TextScore([], is_greedy=True)
            for text in self.scoring.texts
            if not text.continuation
        }

    @property
    def has_ended(self) -> bool:
        """Whether each text has its score."""
        return len(self.scores) == len(self.scoring.texts)

    def result(self) -> list[Any]:
        """Return the scores, in the shape of its continuations."""
        return self.scoring.results(self.scores)
