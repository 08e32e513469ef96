"""The `lm` that a user's program is given."""

import asyncio
import copy
import functools
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from pydecode._engine.outcomes import Outcome
from pydecode._engine.scoring import Score
from pydecode.errors import is_out_of_memory
from pydecode.evaluate._records.schema import StoredCall, StoredConfig
from pydecode.evaluate._running.worker.programs.call_log import CallLog, CallPlace, LoggedCall
from pydecode.evaluate._running.worker.programs.call_resolving import CallResolver, ResolvedCall
from pydecode.evaluate._running.worker.programs.line import ModelLine
from pydecode.evaluate._running.worker.programs.threads import is_on_event_loop
from pydecode.evaluate._running.worker.sample_records import (
    optional_fields,
    stored_stream,
    why_no_result,
)
from pydecode.hf._text.pairs import consumed
from pydecode.hf._text.scoring_calls import ScoringCall
from pydecode.results import Generation

# Sends a call that is resolved, and returns the future of its answer.
_Send = Callable[[], Future[Any]]
_RACE = (
    "two threads or tasks of one program draw from the same prompt, so timing decides which gets "
    "which draw. For repeatable records, give each its own seed=, or gather the calls in one place."
)


class ProgramModel:
    """The run's model, for one sample of one row under one config.

    In an ``async def`` program, `complete` and `score` are awaited. Any of the program's threads
    and tasks may call them, until the program ends.

    Attributes
    ----------
    sample : int
        Which of the row's samples this is.
    """

    def __init__(
        self,
        sample: int,
        line: ModelLine,
        resolver: CallResolver,
        resolving: threading.Lock,
        log: CallLog,
    ) -> None:
        self.sample = sample
        self._line = line
        self._resolver = resolver
        self._resolving = resolving
        self._log = log
        self._is_async = False

    def complete(self, prompt: object, **settings: Any) -> Any:
        """Return one `Generation` for a text or a conversation. `settings` go over the config's."""
        if self._is_awaited():
            return self.acomplete(prompt, **settings)
        return self._completion(prompt, settings)().result()

    def acomplete(self, prompt: object, **settings: Any) -> Coroutine[Any, Any, Generation]:
        """Do `complete`, to be awaited in any kind of program."""
        return self._awaitable(functools.partial(self._completion, prompt, settings))

    def score(self, prompts: object, continuations: object, **options: Any) -> Any:
        """Return what `pydecode.evaluate.score` does, for prompts as `complete` reads them."""
        resolve = functools.partial(self._scoring, prompts, continuations, options)
        return self._awaitable(resolve) if self._is_awaited() else resolve()().result()

    def _is_awaited(self) -> bool:
        """Say no on a thread too, to which an async program may hand plain code."""
        return self._is_async and is_on_event_loop()

    def _awaitable(self, resolve: Callable[[], _Send]) -> Coroutine[Any, Any, Any]:
        """Resolve a call now, so that its noise and its place follow the program's text.

        It is sent when it is awaited, and any error is raised then, as a coroutine's is.
        """
        self._line.check_open()
        try:
            return _answer_to(resolve())
        except Exception as error:
            return _raising(error)

    def _completion(self, prompt: object, settings: dict[str, Any]) -> _Send:
        with self._resolving:
            self._line.check_open()
            resolved = self._resolver.completion(prompt, settings)
            if resolved.request.draws and self._log.may_have_raced(resolved.request):
                warnings.warn(_RACE, stacklevel=1)
        return functools.partial(self._send_completion, resolved, self._log.take_place())

    def _send_completion(self, resolved: ResolvedCall, place: CallPlace) -> Future[Any]:
        request = resolved.request
        stored = _stored_completion(resolved, self.sample, result=None)
        logged = LoggedCall(request.prompt.whole, stored, resolved.repeats)
        logged.markers = request.thinking.model_markers

        def read(outcomes: list[Outcome]) -> Generation | Exception:
            [outcome] = outcomes
            for result in outcome.results():
                logged.result = copy.deepcopy(result)  # the program may change its own
                logged.stored = _stored_completion(resolved, self.sample, logged.result)
                return result
            message = why_no_result(outcome)
            logged.stored |= {"finish_reason": "error", "error": message}
            failure = outcome.failure
            if failure is None or isinstance(failure.error, ValueError):
                return ValueError(message)
            if is_out_of_memory(failure.error):
                return MemoryError(message)
            if isinstance(failure.error, StopIteration):  # which asyncio cannot hand on
                return RuntimeError(f"a callback raised StopIteration. {message}")
            return failure.error

        log = functools.partial(self._log.add, place, [logged])
        return self._line.ask(request, read, log, has_own_callbacks=resolved.has_own_callbacks)

    def _scoring(self, prompts: object, continuations: object, options: dict[str, Any]) -> _Send:
        prompts, continuations = consumed(prompts), consumed(continuations)
        with self._resolving:
            self._line.check_open()
            call, settings = self._resolver.scoring(prompts, continuations, options)
        return functools.partial(self._send_scoring, call, settings, self._log.take_place())

    def _send_scoring(
        self, call: ScoringCall, settings: StoredConfig, place: CallPlace
    ) -> Future[Any]:
        logged = [
            LoggedCall(np.asarray(text.prompt.ids), _stored_scoring(text.continuation, settings))
            for text in call.texts
        ]

        def read(results: list[Any] | Exception) -> object:
            if isinstance(results, Exception):
                for entry in logged:
                    entry.stored |= {"finish_reason": "error", "error": str(results)}
                return results
            for entry, score in zip(logged, _each_score(results), strict=True):
                entry.stored |= {
                    "finish_reason": None,
                    "logprob": score.logprob,
                    "logprobs": list(score.logprobs),
                    "is_greedy": score.is_greedy,
                }
            return results

        return self._line.ask(call, read, lambda: self._log.add(place, logged))


async def _answer_to(send: _Send) -> Any:
    return await asyncio.wrap_future(send())


async def _raising(error: Exception) -> None:
    raise error


def _each_score(results: list[Score | list[Score]]) -> Iterator[Score]:
    for result in results:
        yield from result if isinstance(result, list) else [result]


def _stored_completion(call: ResolvedCall, sample: int, result: Generation | None) -> StoredCall:
    """Return a call with its result, or as it stays if it gets none."""
    optional = optional_fields(call.request, result, call.options)
    return {
        "kind": "complete",
        "text": None if result is None else result.text,
        "finish_reason": "cancelled" if result is None else result.finish_reason,
        "error": None,
        "logprob": None if result is None else result.logprob,
        "tokens": [] if result is None else result.tokens,
        "logprobs": [] if result is None else result.logprobs,
        **optional,  # type: ignore[typeddict-item]  # mypy wants the other keys among them
        "settings": call.settings,
        "stream": stored_stream(call.request, sample),
    }


def _stored_scoring(tokens: list[int], settings: StoredConfig) -> StoredCall:
    """Return a continuation as it stays if it gets no score."""
    return {
        "kind": "score",
        "finish_reason": "cancelled",
        "error": None,
        "logprob": None,
        "tokens": list(tokens),
        "logprobs": [],
        "is_greedy": None,
        "settings": settings,
    }
