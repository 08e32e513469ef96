"""A model that stays open, so that calls from any thread or task share a batch and a KV cache."""

import asyncio
import os
import queue
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from pydecode._engine.outcomes import Outcome, Progress, in_order
from pydecode._engine.request import Request
from pydecode._inputs.runner_options import read_batch_size, read_cache_mib, read_runner
from pydecode._models import open_runner
from pydecode.config import SamplingConfig
from pydecode.hf._open.calls import DecodingCall, OpenCall, TextsCall
from pydecode.hf._open.setup import Setup
from pydecode.hf._open.shared_model import SharedModel
from pydecode.hf._text.calls import TextModel, text_pieces
from pydecode.hf._text.own_tokenizer import own_tokenizer
from pydecode.hf._text.pairs import consumed
from pydecode.hf._text.prompts import Content, as_batch
from pydecode.hf._text.scoring_calls import ScoringCall
from pydecode.hf.model import _is_plain
from pydecode.results import Generation, Token

# After an exception, such as Ctrl-C, a step is waited for at most so many seconds.
_WAIT_AFTER_AN_ERROR = 2.0


class Engine:
    """A model whose calls share one batch and one KV cache, from any thread or task.

    A conversation's next turn reads only what is new. Each call gives what the function of its
    name gives, with the weights as they are when it is made. docs/engine.md has the details.

    Parameters
    ----------
    model, tokenizer
        As for `complete`.
    batch_size, runner, cache_mib, draft : optional
        As for `complete`, but for all calls together. A call that gives other values of its own
        takes turns with the rest.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import AutoModelForCausalLM, AutoTokenizer
    >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> with pydecode.hf.Engine(model, tokenizer) as engine:
    ...     [[first]] = engine.complete("1, 2, 3, 4,", max_new_tokens=4)
    ...     [[second]] = engine.complete("1, 2, 3, 4," + first.text, max_new_tokens=2)
    >>> first.text, second.text
    (' 5, 6,', ' 7,')
    >>> engine.tokens_read, engine.tokens_reused
    (13, 11)
    """

    def __init__(
        self,
        model: object,
        tokenizer: object,
        *,
        batch_size: int | None = None,
        runner: str | None = None,
        cache_mib: float | None = None,
        draft: object = None,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._batch_size = read_batch_size(batch_size)
        self._runner = None if runner is None else read_runner(runner)
        self._cache_mib = read_cache_mib(cache_mib)
        self._draft = draft
        open_runner(self._text_model(self._take_setup({})).model)  # for its errors and warnings
        self._shared = SharedModel(model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._shared.close(None if error is None else _WAIT_AFTER_AN_ERROR)

    def close(self) -> None:
        """Give back the cache. Calls in flight, and any later ones, raise a `RuntimeError`."""
        self._shared.close()

    @property
    def tokens_read(self) -> int:
        """How many tokens have gone through the model, of prompts and of generated text."""
        return self._shared.tally.tokens_read

    @property
    def tokens_reused(self) -> int:
        """How many tokens of prompts did not have to, as the cache or another row had them."""
        return self._shared.tally.tokens_reused

    def complete(
        self,
        prompts: Content | Iterable[Content],
        config: SamplingConfig | Sequence[SamplingConfig] | None = None,
        **options: Any,
    ) -> list[list[Generation]]:
        """Do `pydecode.hf.complete`, which describes the arguments and the result."""
        call = self._completion(prompts, config, options)
        return _generations(call, self._wait_for(call))

    async def acomplete(
        self,
        prompts: Content | Iterable[Content],
        config: SamplingConfig | Sequence[SamplingConfig] | None = None,
        **options: Any,
    ) -> list[list[Generation]]:
        """Do `complete`. Other tasks go on once it is tokenised, and cancelling frees its rows."""
        call = self._completion(prompts, config, options)
        self._shared.submit([call])
        try:
            return _generations(call, await asyncio.wrap_future(call.future))
        finally:
            call.future.cancel()

    def stream_text(
        self, prompt: Content, config: SamplingConfig | None = None, **options: Any
    ) -> Iterator[str]:
        """Do `pydecode.hf.stream_text`, which describes the arguments.

        It starts when its first piece is asked for, and then does not wait for its reader.
        Closing or dropping it frees its row.
        """
        setup = self._take_setup(options)
        with self._shared.preparing:
            request = self._text_model(setup).request_to_stream(prompt, config, **options)
        return text_pieces(request, self._events(setup, request))

    def score(self, prompts: object, continuations: object, **options: Any) -> list[Any]:
        """Do `pydecode.evaluate.score`, which describes the arguments and the result."""
        # Its `batch_size` counts its own texts.
        of_runner = {name: options.pop(name, None) for name in ("runner", "cache_mib")}
        setup = self._take_setup(of_runner)
        prompts, continuations = consumed(prompts), consumed(continuations)
        model: Any = self._model
        if _is_plain(model):
            model = model._architecture.model
        with self._shared.preparing:
            tokenizer = own_tokenizer(self._tokenizer)
            scoring = ScoringCall(model, tokenizer, prompts, continuations, **options)
        scores: list[Any] = self._wait_for(TextsCall(setup, scoring))
        return scores

    def _take_setup(self, options: dict[str, Any]) -> Setup:
        """Take out of a call's options those that say how it is run, with the engine's defaults."""
        runner = options.pop("runner", None)
        draft = options.pop("draft", None)
        return Setup(
            batch_size=read_batch_size(options.pop("batch_size", None)) or self._batch_size,
            runner=self._runner if runner is None else read_runner(runner),
            cache_mib=read_cache_mib(options.pop("cache_mib", None)) or self._cache_mib,
            draft=self._draft if draft is None else draft,
        )

    def _text_model(self, setup: Setup) -> TextModel:
        """Return the model with its generation config as that is now."""
        tokenizer = own_tokenizer(self._tokenizer)
        return TextModel(self._model, tokenizer, setup.runner, setup.cache_mib, setup.draft)

    def _completion(
        self, prompts: Content | Iterable[Content], config: Any, options: dict[str, Any]
    ) -> DecodingCall:
        setup = self._take_setup(options)
        prompts = as_batch(prompts)  # an iterator of the user's may wait for other threads
        with self._shared.preparing:
            requests = self._text_model(setup).requests_to_complete(prompts, config, **options)
        return DecodingCall(setup, requests)

    def _wait_for(self, call: OpenCall) -> Any:
        try:
            self._shared.submit([call])
            return call.future.result()
        finally:
            call.future.cancel()  # which does nothing unless the wait was interrupted

    def _events(self, setup: Setup, request: Request) -> Iterator[Token]:
        """Submit a request, and yield its tokens as they come."""
        events: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        call = DecodingCall(setup, [request], listener=events.put)
        call.future.add_done_callback(lambda _: events.put(None))
        process = os.getpid()
        try:
            self._shared.submit([call])
            while (event := events.get()) is not None:
                yield event
                if os.getpid() != process:
                    raise RuntimeError("a stream cannot go on in a forked child. Start a new one.")
            _raise_any_error(call.future.result())
        finally:
            call.future.cancel()


def _generations(call: DecodingCall, outcomes: list[Outcome]) -> list[list[Generation]]:
    _raise_any_error(outcomes)
    return in_order(len(call.requests), outcomes)


def _raise_any_error(outcomes: list[Outcome]) -> None:
    Progress(ended=outcomes).raise_any_error()
