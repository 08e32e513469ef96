"""A request: one prompt, with everything that its decoding depends on."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np

from pydecode._engine.endings import Endings, Loops, LoopWatch
from pydecode._engine.masks import Constraint, Cursor
from pydecode._engine.thinking import SplitText, Thinking
from pydecode._inputs.arrays import Array
from pydecode._inputs.fields import as_ids
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.reporting import Reporting
from pydecode._rows.stop_functions import StopFnOfRow, named_reason, taking_row
from pydecode.config import SamplingConfig
from pydecode.dialects._dialect import is_greedy
from pydecode.results import FinishReason, Generation, StopFn, StopRow, Token

# From the index of each live row's prompt, and the rows' tokens, to their mask or None.
MaskFn = Callable[[Array, list[Array]], object]
# A call with fewer steps does not repay the sketch of the output layer.
_STEPS_FOR_A_SKETCH = 16


class Reader(Protocol):
    """How the tokens that follow a prompt read as text."""

    stops: Endings

    def healed(self, prompt: list[int]) -> "Reader":
        """Return the reader of tokens whose first one replaces the last of this prompt."""

    def piece(self, tokens: Sequence[int], index: int) -> bytes:
        """Return the bytes that ``tokens[index]`` adds."""

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string."""

    def read(self, tokens: Sequence[int], thinking: Thinking) -> tuple[str, SplitText]:
        """Return the text before the first stop string, and its thinking and reply."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """What a model is given."""

    ids: Array  # what the model reads, or its encoder if it has one
    start: Array | None = None  # what the decoder of an encoder-decoder model starts from
    context: int | None = None  # the most tokens that the model can read
    reader: Reader | None = None
    is_start_given: bool = False  # the call chose `start`, and not the model
    vocab: int | None = None  # how many ids the model can read
    new_turn: bool = False  # what follows is decoded by itself, as a chat's answer is
    chat_template: str | None = None  # the code of the one that wrote it, if that is known
    healed: int | None = None  # a last token that was taken off `ids`, to be chosen again

    @property
    def continues(self) -> bool:
        """Whether the generated text carries on the prompt's, and starts no new one."""
        return self.start is None and not self.new_turn

    @property
    def whole(self) -> Array:
        """The ids as they were given, before any token healing."""
        return self.ids if self.healed is None else np.append(self.ids, self.healed)

    @property
    def history(self) -> Array:
        """What new tokens follow, and so what the penalties see."""
        return self.ids if self.start is None else self.start

    @property
    def identity(self) -> Array:
        """What a default stream hashes."""
        return self.whole if self.start is None else np.concatenate([self.ids, self.start])

    @property
    def sort_key(self) -> bytes:
        """In this order, prompts that begin alike stand together."""
        return self.history.astype(">i4").tobytes()


def check_ids(
    ids: Array | list[int], name: str, vocab: int | None, context: int | None, fix: str
) -> None:
    """Refuse ids that a model with this vocabulary and context cannot read."""
    highest = np.max(ids, initial=-1)
    if vocab is not None and highest >= vocab:
        raise ValueError(
            f"token id {highest} in {name} is outside the model's vocabulary of {vocab}. Check "
            "that the tokenizer belongs to this model."
        )
    if context is not None and len(ids) > context:
        raise ValueError(
            f"{name} has {len(ids)} tokens, but the model's context holds {context}.{fix}"
        )


def refuse_empty(name: str, ids: Sized) -> None:
    """Refuse a prompt that gives a model nothing to read."""
    if not len(ids):
        raise ValueError(f"{name} is empty. The model needs a token to start from, like BOS.")


class Guidance(NamedTuple):
    """How far a request's logits move away from those that follow the ids `negative`."""

    scale: float
    negative: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One prompt of a call, resolved. Its noise is fixed, so when it runs changes no token.

    `index` is its place in the call, which events and callbacks name. `samples` holds the numbers
    of the samples to draw, or the ranks of the beams to return.
    """

    index: int
    prompt: Prompt
    config: SamplingConfig
    seed: int
    stream: int
    max_new_tokens: int
    samples: Sequence[int]
    beams: BeamOptions | None
    reporting: Reporting
    stop: Endings
    stop_fn: StopFn | None
    mask_fn: MaskFn | None
    on_token: Callable[[Token], object] | None
    encoder_no_repeat_ngram_size: int = 0
    constraint: Constraint | None = None
    guidance: Guidance | None = None
    loops: Loops | None = None
    thinking: Thinking = dataclasses.field(default_factory=Thinking)
    # The declared options of its call that are switched on, checked, if no other field holds them.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def core_config(self) -> SamplingConfig:
        """Its config, with the bans that come from its prompt."""
        config = self.config
        # Token healing binds only the first token, and a grammar all of them.
        is_last_token_bound = self.prompt.healed is None or self.limit == 1
        if self.constraint and is_last_token_bound and config.forced_eos_token_id is not None:
            config = config._with({"forced_eos_token_id": None})  # a text that is cut must say so
        size = self.encoder_no_repeat_ngram_size
        if not size:
            return config
        ids = self.prompt.ids.tolist()
        ngrams = {tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)}
        banned = (*(self.config.bad_words_ids or ()), *sorted(ngrams))
        return config._with({"bad_words_ids": banned or None})

    @functools.cached_property
    def limit(self) -> int:
        """The most tokens that it can get: `max_new_tokens`, or what the model's context leaves."""
        if self.prompt.context is None:
            return self.max_new_tokens
        used = len(self.prompt.history)
        if self.guidance is not None and self.prompt.start is None:
            used = max(used, len(self.guidance.negative))
        return min(self.max_new_tokens, self.prompt.context - used)

    @functools.cached_property
    def eos(self) -> frozenset[int]:
        """The tokens that end a sequence."""
        return frozenset(as_ids(self.config.eos_token_id))

    @functools.cached_property
    def stop_fn_of_row(self) -> StopFnOfRow | None:
        """Its `stop_fn`, if that is to be given a row."""
        return taking_row(self.stop_fn) if self.beams is None else None

    @functools.cached_property
    def collected(self) -> Reporting:
        """What its steps collect: all that is reported, and the logprobs that a `stop_fn` reads."""
        if self.reporting.kind is None and self.stop_fn_of_row is not None:
            return self.reporting._replace(kind="raw")
        return self.reporting

    @property
    def kind(self) -> Hashable:
        """What is equal for requests that are searched and reported on in the same way."""
        return self.beams, self.collected, self.guidance is not None

    @property
    def draws(self) -> bool:
        """Whether its tokens depend on the seed."""
        if self.beams is not None and not self.beams.do_sample:
            return False
        return not is_greedy(self.config._changed)

    @functools.cached_property
    def calls_user_code(self) -> bool:
        """Whether decoding it calls a function of the user's, which could change the model."""
        callbacks = self.on_token, self.stop_fn, self.mask_fn
        stages = self.config.order or ()
        return any(map(callable, callbacks)) or any(map(callable, stages))

    @property
    def stops_in_python(self) -> bool:
        """Whether anything can end it that the core does not know of."""
        reader = self.prompt.reader
        has_stop_strings = reader is not None and len(reader.stops) > 0
        return has_stop_strings or self.stop_fn is not None or self.loops is not None

    def cursor(self) -> Cursor | None:
        """Return the place of a new row in its constraint. A forced BOS comes before the text."""
        if self.constraint is None:
            return None
        forces_bos = self.config.forced_bos_token_id is not None and len(self.prompt.history) == 1
        return self.constraint.start(self.eos, 1 if forces_bos else 0)

    def loop_watch(self) -> LoopWatch | None:
        """Return what looks for loops in a new row, if they end it."""
        return None if self.loops is None else self.loops.watch(self.config.min_new_tokens or 0)

    def reason_to_end(
        self, tokens: Sequence[int], watch: LoopWatch | None, row: StopRow | None = None
    ) -> str | None:
        """Say why these generated tokens end, if not by their length.

        `watch` has read them, and `row` is for `stop_fn_of_row`.
        """
        if tokens[-1] in self.eos:
            return "eos"
        longest_stop = self.stop.max_length_ending_in(tokens[-1])
        if longest_stop:
            tail = tuple(tokens[-longest_stop:])
            if self.stop.longest_match(tail, len(tail)):
                return "stop"
        if self.stop_fn_of_row is not None:
            assert row is not None
            reason = named_reason(self.stop_fn_of_row(self.index, list(tokens), row))
            if reason is not None:
                return reason
        elif self.stop_fn is not None and self.stop_fn(self.index, list(tokens)):
            return "stop"
        reader = self.prompt.reader
        if reader is not None and reader.stops and reader.ends_at_stop(tokens):
            return "stop"
        if watch is not None and watch.in_loop and len(tokens) < self.limit:
            return "repetition"
        return None

    @property
    def reason_at_limit(self) -> FinishReason:
        """Why a sequence of `limit` tokens ends."""
        return "context" if self.limit < self.max_new_tokens else "length"

    def completed(self, generation: Generation) -> Generation:
        """Return what a search gave with its text, and with the exact reason why it ended."""
        reason = self._exact_reason(generation)
        reader = self.prompt.reader
        if reader is None:
            return dataclasses.replace(generation, finish_reason=reason)
        tokens = generation.tokens[:-1] if reason == "eos" else generation.tokens
        text, (thinking, reply) = reader.read(tokens, self.thinking)
        with_text = dataclasses.replace(
            generation, finish_reason=reason, text=text, thinking=thinking, reply=reply
        )
        return with_text._spelt_by(reader.piece)

    def _exact_reason(self, generation: Generation) -> str:
        """Tell apart the reasons that are one to the core's beam search."""
        reason = generation.finish_reason
        if reason == "length":
            return self.reason_at_limit
        watch = self.loop_watch() if reason == "stop" and self.beams else None
        if watch is not None:
            watch = watch.after(generation.tokens)
            if watch.in_loop:
                return self.reason_to_end(generation.tokens, watch) or reason
        return reason


def needs_only_tokens(requests: Sequence[Request]) -> bool:
    """Say whether only draws read these requests' logits, at once, and enough to repay a sketch."""
    for request in requests:
        collects = request.collected.kind is not None or request.collected.kept
        if collects or request.beams or request.guidance or request.mask_fn:
            return False
    return max(request.limit for request in requests) >= _STEPS_FOR_A_SKETCH
