"""A request: one prompt, with everything that its decoding depends on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from pydecode._engine.endings import Endings
from pydecode._inputs.arrays import Array
from pydecode._inputs.fields import as_ids
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.settings import Reporting
from pydecode.config import SamplingConfig
from pydecode.dialects._dialect import is_greedy
from pydecode.results import FinishReason, Generation, StopFn, Token

MaskFn = Callable[[Array, list[Array]], object]


class Reader(Protocol):
    """How the tokens that follow a prompt read as text."""

    stops: Endings

    def ends_at_stop(self, tokens: Sequence[int]) -> bool:
        """Say whether the last token completes a stop string."""

    def text(self, tokens: Sequence[int]) -> str:
        """Return the text before the first stop string."""


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """What a model is given."""

    ids: Array  # what the model reads, or its encoder if it has one
    start: Array | None = None  # what the decoder of an encoder-decoder model starts from
    context: int | None = None  # the most tokens that the model can read
    reader: Reader | None = None
    given: list[int] | None = None  # the tokens that follow, if they are scored and not chosen
    own_start: bool = False  # the call chose `start`, and not the model

    @property
    def history(self) -> Array:
        """What new tokens follow, and so what the penalties see."""
        return self.ids if self.start is None else self.start

    @property
    def identity(self) -> Array:
        """What a default stream hashes."""
        return self.ids if self.start is None else np.concatenate([self.ids, self.start])

    @property
    def sort_key(self) -> tuple[bytes, list[int]]:
        """In this order, prompts that begin alike stand together."""
        return self.history.astype(">i4").tobytes(), self.given or []

    @functools.cached_property
    def read(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What the decoder and the encoder first read. A last given token is never read."""
        source = () if self.start is None else tuple(self.ids.tolist())
        return (*self.history.tolist(), *(self.given or ())[:-1]), source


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

    @functools.cached_property
    def core_config(self) -> SamplingConfig:
        """Its config, with the bans that come from its prompt."""
        if not (size := self.encoder_no_repeat_ngram_size):
            return self.config
        ids = self.prompt.ids.tolist()
        ngrams = {tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)}
        banned = (*(self.config.bad_words_ids or ()), *sorted(ngrams))
        return self.config._with({"bad_words_ids": banned or None})

    @functools.cached_property
    def limit(self) -> int:
        """The most tokens that it can get."""
        context, asked = self.prompt.context, self.max_new_tokens
        return asked if context is None else min(asked, context - len(self.prompt.history))

    @functools.cached_property
    def eos(self) -> frozenset[int]:
        """The tokens that end a sequence."""
        return frozenset(as_ids(self.config.eos_token_id))

    @property
    def draws(self) -> bool:
        """Whether its tokens depend on the seed."""
        return (self.beams is None or self.beams.do_sample) and not is_greedy(self.config._changed)

    def stops_at(self, tokens: Sequence[int]) -> bool:
        """Say whether the caller's function or a stop string ends these generated tokens."""
        if self.stop_fn is not None and self.stop_fn(self.index, list(tokens)):
            return True
        reader = self.prompt.reader
        return reader is not None and bool(reader.stops) and reader.ends_at_stop(tokens)

    @property
    def full(self) -> FinishReason:
        """Why a sequence of `limit` tokens ends."""
        return "context" if self.limit < self.max_new_tokens else "length"

    def completed(self, found: Generation) -> Generation:
        """Return what a search found with its text, and with the limit that it met."""
        reader, reason = self.prompt.reader, found.finish_reason
        tokens = found.tokens[:-1] if reason == "eos" else found.tokens
        text = None if reader is None else reader.text(tokens)
        reason = self.full if reason == "length" else reason
        return dataclasses.replace(found, finish_reason=reason, text=text)
