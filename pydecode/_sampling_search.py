"""Sampling as the decoding loop drives it: rows that fork at the start and leave when they end."""

import dataclasses
from typing import Any

import numpy as np

from pydecode._arrays import Array, is_tensor
from pydecode._fields import as_ids, token_sequences
from pydecode._reporting import Reporting
from pydecode._scalars import integer
from pydecode._streams import sample_streams
from pydecode.config import SamplingConfig
from pydecode.results import FinishReason, Generation, StopFn, Token
from pydecode.sampler import Sampler


@dataclasses.dataclass
class _Sample:
    prompt: int
    index: int
    reason: FinishReason | None = None
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    tops: list[dict[int, float]] = dataclasses.field(default_factory=list)


class SamplingSearch:
    """Independent samples of each prompt, with the interface of `BeamSearch`."""

    def __init__(
        self,
        prompts: list[Array],
        configs: list[SamplingConfig],
        *,
        max_new_tokens: list[int],
        num_return_sequences: int,
        seed: Array,
        stream: Array,
        stop: Any,
        stop_fn: StopFn | None,
        logprobs: str | None,
        top_logprobs: int,
    ) -> None:
        samples = integer("num_return_sequences", num_return_sequences, 1, 2**16)
        self._prompts = prompts
        self._limits = max_new_tokens
        self._eos = [set(as_ids(config.eos_token_id)) for config in configs]
        self._stop = [] if stop is None else list(map(list, token_sequences("stop", stop)))
        self._stop_fn = stop_fn
        self._reporting = Reporting.checked(logprobs, top_logprobs)
        self._samples = [[_Sample(i, j) for j in range(samples)] for i in range(len(prompts))]
        self._live = [row for rows in self._samples for row in rows]
        owners = self.prompt_indices()
        # The model's row that each live row reads, while some still share one.
        self._sources = owners if samples > 1 else None
        self._sampler = Sampler(
            [configs[owner] for owner in owners],
            prompt=[prompts[owner] for owner in owners],
            seed=seed[owners],
            stream=sample_streams(stream, samples),
            max_new_tokens=[max_new_tokens[owner] for owner in owners],
        )
        self.events: list[Token] = []

    @property
    def done(self) -> bool:
        """Whether every row has ended."""
        return not self._live

    def prompt_indices(self) -> Array:
        """Return the prompt of each live row."""
        return np.array([row.prompt for row in self._live], np.int64)

    def sequences(self) -> list[Array]:
        """Return the live rows, prompt included."""
        return [
            np.concatenate([self._prompts[row.prompt], np.array(row.tokens, np.int64)])
            for row in self._live
        ]

    def step(self, logits: Any, mask: Any = None) -> tuple[Array, Array]:
        """Draw, and return the tokens and parents of the rows that go on."""
        parents = np.arange(len(self._live)) if self._sources is None else self._sources
        if self._sources is not None:
            logits = logits[parents.tolist() if is_tensor(logits) else parents]
        tokens = self._draw(logits, mask)
        self._sources = None
        self.events = []
        for row, token in zip(self._live, tokens, strict=True):
            row.tokens.append(token)
            row.reason = self._reason(row)
            logprob = row.logprobs[-1] if row.logprobs else None
            self.events.append(Token(row.prompt, row.index, token, logprob, row.reason))
        going = [i for i, row in enumerate(self._live) if row.reason is None]
        if len(going) < len(self._live):
            self._live = [self._live[i] for i in going]
            self._sampler.select(going)
        return np.array(tokens, np.int64)[going], parents[going]

    def _draw(self, logits: Any, mask: Any) -> list[int]:
        if self._reporting.kind is None:
            return self._sampler.step(logits, mask).tolist()  # type: ignore[no-any-return]
        step = self._sampler.step_with_logprobs(
            logits, mask, self._reporting.top, self._reporting.kind
        )
        tokens, *rest = (part.tolist() for part in step)
        for row, logprob, top_tokens, top_logprobs in zip(self._live, *rest, strict=True):
            row.logprobs.append(logprob)
            row.tops.append(dict(zip(top_tokens, top_logprobs, strict=True)))
        return tokens  # type: ignore[no-any-return]

    def _reason(self, row: _Sample) -> FinishReason | None:
        if row.tokens[-1] in self._eos[row.prompt]:
            return "eos"
        if any(row.tokens[-len(sequence) :] == sequence for sequence in self._stop):
            return "stop"
        if self._stop_fn is not None and self._stop_fn(row.prompt, row.tokens.copy()):
            return "stop"
        return "length" if len(row.tokens) >= self._limits[row.prompt] else None

    def results(self) -> list[list[Generation]]:
        """Return each prompt's samples."""
        report = self._reporting.generation
        return [
            [report(row.tokens, row.reason or "length", row.logprobs, row.tops) for row in rows]
            for rows in self._samples
        ]
