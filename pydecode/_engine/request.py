"""A request: one prompt, with everything that its decoding depends on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pydecode._engine.endings import Endings, Loops, LoopWatch
from pydecode._engine.masks import Constraint, Cursor
from pydecode._engine.thinking import Parts, Thinking
from pydecode._inputs.arrays import Array
from pydecode._inputs.fields import as_ids
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.settings import Reporting
from pydecode.config import SamplingConfig
from pydecode.dialects._dialect import is_greedy
from pydecode.results import FinishReason, Generation, StopFn, Token

MaskFn = Callable[[Array, list[Array]], object]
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

    def read(self, tokens: Sequence[int], thinking: Thinking) -> tuple[str, Parts]:
        """Return the text before the first stop string, and its thinking and reply."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """What a model is given."""

    ids: Array  # what the model reads, or its encoder if it has one
    start: Array | None = None  # what the decoder of an encoder-decoder model starts from
    context: int | None = None  # the most tokens that the model can read
    reader: Reader | None = None
    given: list[int] | None = None  # the tokens that follow, if they are scored and not chosen
    own_start: bool = False  # the call chose `start`, and not the model
    vocab: int | None = None  # how many ids the model can read
    new_turn: bool = False  # what follows is decoded by itself, as a chat's answer is
    chat_template: str | None = None  # the code of the one that wrote it, if that is known
    healed: int | None = None  # a last token that was taken off `ids`, to be chosen again

    @property
    def continues(self) -> bool:
        """Whether the generated text carries on its own, and starts no new one."""
        return self.start is None and not self.new_turn

    @property
    def whole(self) -> Array:
        """The ids as they were given."""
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
    def sort_key(self) -> tuple[bytes, list[int]]:
        """In this order, prompts that begin alike stand together."""
        return self.history.astype(">i4").tobytes(), self.given or []

    @functools.cached_property
    def read(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the decoder and the encoder first read. A last given token is never read."""
        source = () if self.start is None else tuple(self.ids.tolist())
        return (*self.history.tolist(), *(self.given or ())[:-1]), source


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

    @functools.cached_property
    def core_config(self) -> SamplingConfig:
        """Its config, with the bans that come from its prompt."""
        config = self.config
        masks_last_step = self.constraint and (self.prompt.healed is None or self.limit == 1)
        if masks_last_step and config.forced_eos_token_id is not None:
            config = config._with({"forced_eos_token_id": None})  # a text that is cut must say so
        if not (size := self.encoder_no_repeat_ngram_size):
            return config
        ids = self.prompt.ids.tolist()
        ngrams = {tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)}
        banned = (*(self.config.bad_words_ids or ()), *sorted(ngrams))
        return config._with({"bad_words_ids": banned or None})

    @functools.cached_property
    def limit(self) -> int:
        """The most tokens that it can get."""
        context, asked = self.prompt.context, self.max_new_tokens
        read = len(self.prompt.history)
        if self.guidance is not None and self.prompt.start is None:
            read = max(read, len(self.guidance.negative))
        return asked if context is None else min(asked, context - read)

    def cursor(self) -> Cursor | None:
        """Return the place of a new row in its constraint. A forced BOS comes before the text."""
        forced = self.config.forced_bos_token_id is not None and len(self.prompt.history) == 1
        return None if self.constraint is None else self.constraint.start(self.eos, int(forced))

    @functools.cached_property
    def eos(self) -> frozenset[int]:
        """The tokens that end a sequence."""
        return frozenset(as_ids(self.config.eos_token_id))

    @property
    def draws(self) -> bool:
        """Whether its tokens depend on the seed."""
        return (self.beams is None or self.beams.do_sample) and not is_greedy(self.config._changed)

    def loop_watch(self) -> LoopWatch | None:
        """Return what looks for loops in a new row, if they end it."""
        return None if self.loops is None else self.loops.watch(self.config.min_new_tokens or 0)

    def reason_to_end(self, tokens: Sequence[int], watch: LoopWatch | None) -> FinishReason | None:
        """Say why these generated tokens end, if not by their length. `watch` has read them."""
        last, reader = tokens[-1], self.prompt.reader
        if last in self.eos:
            return "eos"
        tail = tuple(tokens[-reach:]) if (reach := self.stop.reach(last)) else ()
        if (
            (tail and self.stop.longest(tail, len(tail)))
            or (self.stop_fn is not None and self.stop_fn(self.index, list(tokens)))
            or (reader is not None and reader.stops and reader.ends_at_stop(tokens))
        ):
            return "stop"
        return "repetition" if watch and watch.in_loop and len(tokens) < self.limit else None

    @property
    def full(self) -> FinishReason:
        """Why a sequence of `limit` tokens ends."""
        return "context" if self.limit < self.max_new_tokens else "length"

    def completed(self, found: Generation) -> Generation:
        """Return what a search found with its text, and with the limit that it met."""
        reader, reason = self.prompt.reader, found.finish_reason
        tokens = found.tokens[:-1] if reason == "eos" else found.tokens
        reason = self.full if reason == "length" else reason
        watch = self.loop_watch() if reason == "stop" and self.beams else None
        if watch and (watch := watch.after(tokens)).in_loop:
            reason = self.reason_to_end(tokens, watch) or reason  # the core knows one kind of stop
        if reader is None:
            return dataclasses.replace(found, finish_reason=reason)
        text, (thinking, reply) = reader.read(tokens, self.thinking)
        found = dataclasses.replace(
            found, finish_reason=reason, text=text, thinking=thinking, reply=reply
        )
        return found._spelt_by(reader.piece)


def needs_only_tokens(requests: Sequence[Request]) -> bool:
    """Say whether only draws read these requests' logits, at once, and enough to repay a sketch."""
    return max(request.limit for request in requests) >= _STEPS_FOR_A_SKETCH and not any(
        one.beams or one.guidance or one.mask_fn or one.reporting.kind or one.reporting.kept
        for one in requests
    )
