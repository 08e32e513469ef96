"""The one decoding loop, for a whole result or token by token."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._arrays import Array
from pydecode._fields import token_sequences
from pydecode._sampling_search import Reporting, SamplingSearch, StopFn
from pydecode._scalars import boolean, choice, integer, show
from pydecode._settings import (
    Configs,
    RowSettings,
    check_counts,
    refuse_stage_keywords,
    without_stages,
)
from pydecode._stepping import Model, Prompts, check_logits, stepped
from pydecode._streams import default_streams, read_seed, unsigned
from pydecode._tokens import token_rows
from pydecode.errors import LogitsError
from pydecode.results import Generation, Token

MaskFn = Callable[[Array, list[Array]], Any]


def generate(
    model: Model,
    prompts: Any,
    config: Configs = None,
    *,
    max_new_tokens: Any,
    on_token: Callable[[Token], object] | None = None,
    **options: Any,
) -> list[list[Generation]]:
    """Continue each prompt until it ends.

    Parameters
    ----------
    model : function or object
        A function from a list of token-id arrays to ``[rows, vocab]`` logits, or an object with
        ``start(prompts)`` and ``advance(tokens, parents)``, such as `pydecode.hf.Model`.
    prompts : token ids per prompt
        Lists of any lengths, or an array padded with negative ids.
    config : SamplingConfig, or one per prompt, optional
    max_new_tokens : int, or one per prompt
    on_token : function, optional
        Called with each event of `stream`.
    **options
        Any setting, and the following.

    Other Parameters
    ----------------
    do_sample : bool, optional
        False is greedy, and leaves aside the stages in `config`. By default it samples.
    num_return_sequences : int
        How many results each prompt gets. Asking for more leaves the first ones as they were.
    seed, stream : int, or one per prompt, optional
        As for `sample`.
    stop : list of token sequences, optional
        A row ends once its generated tokens end with one of them.
    stop_fn : function, optional
        ``stop_fn(prompt_index, generated_tokens)`` says whether a row ends there.
    mask_fn : function, optional
        ``mask_fn(prompt_indices, sequences)`` returns the mask of the live rows, or None.
    logprobs : {"raw", "processed"}, optional
        Report each token's logprob: the model's own, or under the distribution drawn from.
    top_logprobs : int
        With `logprobs`, also report this many of the best tokens at each step.

    Returns
    -------
    list of list of Generation
        The results of each prompt.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def count_up(rows):
    ...     return np.eye(5)[[(row[-1] + 1) % 5 for row in rows]] * 50
    >>> results = pydecode.generate(count_up, [[0], [3]], max_new_tokens=3, eos_token_id=4)
    >>> [(result.tokens, result.finish_reason) for [result] in results]
    [([1, 2, 3], 'length'), ([4], 'eos')]
    """
    _check_callable("on_token", on_token)
    run = _Run(model, prompts, config, max_new_tokens, **options)
    for event in run.events():
        if on_token is not None:
            on_token(event)
    return run.results()


def stream(
    model: Model, prompts: Any, config: Configs = None, *, max_new_tokens: Any, **options: Any
) -> Iterator[Token]:
    """Yield each token as it is drawn. The arguments are those of `generate`.

    The model runs only as far as the events are read.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def count_up(rows):
    ...     return np.eye(5)[[(row[-1] + 1) % 5 for row in rows]] * 50
    >>> for event in pydecode.stream(count_up, [[0]], max_new_tokens=2):
    ...     print(event.token, event.finish_reason)
    1 None
    2 length
    """
    on_token = options.pop("on_token", None)
    _check_callable("on_token", on_token)
    events = _Run(model, prompts, config, max_new_tokens, **options).events()
    return events if on_token is None else _announced(events, on_token)


def _announced(events: Iterator[Token], on_token: Callable[[Token], object]) -> Iterator[Token]:
    for event in events:
        on_token(event)
        yield event


class _Run:
    """One call: its arguments checked at once, and its steps taken on demand."""

    def __init__(
        self,
        model: Model,
        prompts: Any,
        config: Configs,
        max_new_tokens: Any,
        *,
        num_beams: int = 1,
        do_sample: bool | None = None,
        num_return_sequences: int = 1,
        seed: Any = None,
        stream: Any = None,
        stop: Any = None,
        stop_fn: StopFn | None = None,
        mask_fn: MaskFn | None = None,
        logprobs: str | None = None,
        top_logprobs: int = 0,
        **settings: Any,
    ) -> None:
        integer("num_beams", num_beams, 1, 1)
        _check_callable("stop_fn", stop_fn)
        _check_callable("mask_fn", mask_fn)
        self._model = stepped(model)
        self._mask_fn = mask_fn
        rows = token_rows("prompts", prompts)
        count = len(rows)
        numbers = {"max_new_tokens": unsigned("max_new_tokens", max_new_tokens)}
        numbers["seed"] = read_seed(seed)
        if stream is not None:
            numbers["stream"] = unsigned("stream", stream)
        check_counts({name: len(value) for name, value in numbers.items() if value.ndim}, count)
        self._prompts = Prompts(model, rows, numbers["max_new_tokens"])
        if stream is None:
            numbers["stream"] = default_streams(self._prompts.identities, count, numbers["seed"])

        configs = RowSettings(config, settings).configs(count)
        if do_sample is not None and not boolean("do_sample", do_sample):
            refuse_stage_keywords(settings, "with do_sample=False, which is greedy")
            configs = [without_stages(config).replace(temperature=0) for config in configs]
        self._search = SamplingSearch(
            self._prompts.histories,
            configs if len(configs) == count else configs * count,
            samples=integer("num_return_sequences", num_return_sequences, 1, 2**24),
            limits=self._prompts.limits,
            seeds=np.broadcast_to(numbers["seed"], count),
            streams=np.broadcast_to(numbers["stream"], count),
            stop=() if stop is None else token_sequences("stop", stop),
            stop_fn=stop_fn,
            reporting=_reporting(logprobs, top_logprobs),
        )

    def events(self) -> Iterator[Token]:
        search = self._search
        if search.done:
            return
        inputs = [self._prompts.inputs[i] for i in np.unique(search.prompt_indices())]
        logits = check_logits(self._model.start(inputs), len(inputs))
        while True:
            tokens, parents = self._step(logits)
            for event in search.events:
                yield event._replace(finish_reason=self._reason(event.prompt, event.finish_reason))
            if search.done:
                return
            logits = check_logits(self._model.advance(tokens, parents), len(tokens))

    def _step(self, logits: Any) -> tuple[Array, Array]:
        search = self._search
        mask = self._mask_fn and self._mask_fn(search.prompt_indices(), search.sequences())
        try:
            return search.step(logits, mask)
        except LogitsError as error:
            prompts = search.prompt_indices()[error.rows].tolist()
            error.add_note(f"The live rows {show(error.rows)} belong to prompts {show(prompts)}.")
            raise

    def _reason(self, prompt: int, reason: Any) -> Any:
        return "context" if reason == "length" and self._prompts.cut_by_context[prompt] else reason

    def results(self) -> list[list[Generation]]:
        return [
            [
                dataclasses.replace(g, finish_reason=self._reason(i, g.finish_reason))
                for g in results
            ]
            for i, results in enumerate(self._search.results())
        ]


def _reporting(logprobs: Any, top_logprobs: Any) -> Reporting:
    top = integer("top_logprobs", top_logprobs, 0, _core.MAX_VOCAB)
    if logprobs is None and top:
        raise ValueError("top_logprobs needs logprobs='raw' or logprobs='processed'.")
    kind = None if logprobs is None else choice("logprobs", logprobs, ("raw", "processed"))
    return Reporting(kind, top)


def _check_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, got {show(value)}.")
