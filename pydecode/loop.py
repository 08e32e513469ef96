"""The one decoding loop, for a whole result or token by token."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pydecode._arrays import Array, read_integers
from pydecode._beam_options import BEAM_ONLY
from pydecode._reporting import Reporting
from pydecode._sampling_search import SamplingSearch
from pydecode._scalars import boolean, check_callable, integer, plain, show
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
from pydecode.beam import BeamSearch
from pydecode.errors import LogitsError
from pydecode.results import Generation, StopFn, Token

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
        Called with each event of `stream`. Beam search has none, and refuses it.
    **options
        Any setting, and the following.

    Other Parameters
    ----------------
    num_beams : int
        More than 1 runs a `BeamSearch`, whose other options are then accepted too.
    do_sample : bool, optional
        False is greedy or plain beam search, and leaves aside the stages in `config`. By default
        it samples when `num_beams` is 1.
    num_return_sequences : int
        How many results each prompt gets. Asking for more samples leaves the first as they were.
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
    run = _Run(model, prompts, config, max_new_tokens, on_token=on_token, **options)
    for _ in run.steps():
        pass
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
    run = _Run(model, prompts, config, max_new_tokens, **options)
    run.refuse_beams("stream")
    return (event for events in run.steps() for event in events)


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
        on_token: Callable[[Token], object] | None = None,
        **settings: Any,
    ) -> None:
        for name, function in (("stop_fn", stop_fn), ("mask_fn", mask_fn), ("on_token", on_token)):
            check_callable(name, function)
        self._model = stepped(model)
        self._mask_fn = mask_fn
        self._on_token = on_token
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

        beams = integer("num_beams", num_beams, 1, 2**31) > 1
        sample = not beams if do_sample is None else boolean("do_sample", do_sample)
        beam_options = _take_beam_options(settings, beams)
        configs = RowSettings(config, settings).configs(count)
        greedy = {config.temperature == 0 for config in configs} == {True}
        if do_sample and greedy and "temperature" not in settings:
            raise ValueError(
                "do_sample=True, but config has temperature 0, as a model's generation config does "
                "when its sampling is off. Pass a temperature too."
            )
        if not sample:
            refuse_stage_keywords(settings, "in beam search" if beams else "in greedy search")
            configs = [without_stages(config).replace(temperature=0) for config in configs]

        # The search sees only the prompts that have room for a token.
        self._running = running = np.flatnonzero(self._prompts.limits)
        histories = [self._prompts.histories[i] for i in running]
        configs = [configs[i % len(configs)] for i in running]
        shared: dict[str, Any] = {
            "max_new_tokens": [self._prompts.limits[i] for i in running],
            "num_return_sequences": num_return_sequences,
            "seed": np.broadcast_to(numbers["seed"], count)[running],
            "stream": np.broadcast_to(numbers["stream"], count)[running],
            "stop": stop,
            "stop_fn": stop_fn and (lambda index, tokens: stop_fn(int(running[index]), tokens)),
            "logprobs": logprobs,
            "top_logprobs": top_logprobs,
        }
        self._search: BeamSearch | SamplingSearch
        self._no_room: Callable[[], list[Generation]]
        empty = Reporting.checked(logprobs, top_logprobs).generation
        if beams:
            self._search = BeamSearch(
                histories, configs, num_beams=num_beams, do_sample=sample, **shared, **beam_options
            )
            self._no_room = lambda: [empty([], "length", [], [], 0.0)]
        else:
            self._search = SamplingSearch(histories, configs, **shared)
            samples = range(int(num_return_sequences))
            self._no_room = lambda: [empty([], "length", [], []) for _ in samples]
        if on_token is not None:
            self.refuse_beams("on_token")

    def refuse_beams(self, what: str) -> None:
        if isinstance(self._search, BeamSearch):
            raise ValueError(
                f"{what} does not work with num_beams above 1: beam search knows its tokens only "
                "at the end. Use generate() without on_token."
            )

    def steps(self) -> Iterator[list[Token]]:
        """Take one step at a time, and yield its events."""
        if self._search.done:
            return
        inputs = [self._prompts.inputs[i] for i in self._running]
        logits = check_logits(self._model.start(inputs), len(inputs))
        while True:
            tokens, parents = self._step(logits)
            yield self._events()
            if self._search.done:
                return
            logits = check_logits(self._model.advance(tokens, parents), len(tokens))

    def _step(self, logits: Any) -> tuple[Array, Array]:
        search, running = self._search, self._running
        mask = self._mask_fn and self._mask_fn(running[search.prompt_indices()], search.sequences())
        try:
            tokens, parents = search.step(logits, mask)
        except LogitsError as error:
            prompts = running[search.prompt_indices()[error.rows]].tolist()
            error.add_note(f"The live rows {show(error.rows)} belong to prompts {show(prompts)}.")
            raise
        return read_integers("tokens", tokens), read_integers("parents", parents)

    def _events(self) -> list[Token]:
        events = []
        for event in self._search.events if isinstance(self._search, SamplingSearch) else ():
            prompt = int(self._running[event.prompt])
            reason = self._reason(prompt, event.finish_reason)
            events.append(event._replace(prompt=prompt, finish_reason=reason))
            if self._on_token is not None:
                self._on_token(events[-1])
        return events

    def _reason(self, prompt: int, reason: Any) -> Any:
        return "context" if reason == "length" and self._prompts.cut_by_context[prompt] else reason

    def results(self) -> list[list[Generation]]:
        found = dict(zip(self._running.tolist(), self._search.results(), strict=True))
        return [
            [
                dataclasses.replace(
                    result, finish_reason=self._reason(prompt, result.finish_reason)
                )
                for result in (found[prompt] if prompt in found else self._no_room())
            ]
            for prompt in range(len(self._prompts.inputs))
        ]


def _take_beam_options(settings: dict[str, Any], beams: bool) -> dict[str, Any]:
    """Remove the options that only beam search has, and refuse them if there is none."""
    taken = {name: plain(settings.pop(name)) for name in BEAM_ONLY if name in settings}
    options = {name: value for name, value in taken.items() if value is not None}
    for name, value in options.items():
        if not beams and value != BEAM_ONLY[name]:
            raise ValueError(f"{name}={show(value)} is for beam search: pass num_beams above 1.")
    return options
