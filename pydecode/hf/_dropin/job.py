"""A call as transformers has prepared it: all that a loop needs."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from pydecode._settings import check_counts
from pydecode._streams import default_streams, sample_streams
from pydecode.hf._dropin.batch import Batch
from pydecode.hf._dropin.chain import Chain, build_chain
from pydecode.hf._dropin.core_step import Rows
from pydecode.hf._dropin.equals import Context
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.prompts import Prompts
from pydecode.hf._dropin.record import Record
from pydecode.hf._dropin.stopping import Stopping


@dataclasses.dataclass
class Request:
    """What is learnt about a call while transformers prepares it."""

    model: Any
    extras: Extras
    tokenizer: Any
    samples: bool = False
    # The options of a diverse or constrained search.
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The model's inputs before they were repeated for beams or samples.
    unrepeated: dict[str, Any] = dataclasses.field(default_factory=dict)
    encoder_ids: torch.Tensor | None = None
    user_processors: list[Any] = dataclasses.field(default_factory=list)


class Job:
    """Takes the arguments of transformers' own loops."""

    def __init__(
        self,
        request: Request,
        input_ids: torch.Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> None:
        for name in ("synced_gpus", "tokenizer", "assistant_tokenizer", "assistant_model"):
            model_kwargs.pop(name, None)
        self.request = request
        self.config = config = generation_config
        self.streamer = streamer
        self.input_ids = input_ids
        self._processors = logits_processor
        copies = max(config.num_beams, config.num_return_sequences)
        encodes = request.model.config.is_encoder_decoder
        self.prompts = Prompts(input_ids, model_kwargs, copies, encodes, request.encoder_ids)
        self.stopping = Stopping(stopping_criteria, self.prompts, request.extras.limits)
        self.record = Record(config, model_kwargs.get("encoder_outputs") if encodes else None)
        self.batch = Batch(request.model, config, model_kwargs, request.unrepeated, copies)
        self._rows = self._plan_rows()

    def _plan_rows(self) -> Rows:
        extras, prompts = self.request.extras, self.prompts
        seed = extras.next_seed() if self.request.samples else np.array(0, np.uint64)
        stream = extras.stream
        if stream is None:
            stream = default_streams(prompts.for_streams(), prompts.count, seed)
        numbers = {"seed": seed, "stream": stream}
        check_counts({name: len(v) for name, v in numbers.items() if v.ndim}, prompts.count)
        return Rows(
            prompts,
            seeds=np.broadcast_to(seed, prompts.count).repeat(prompts.copies),
            streams=sample_streams(np.broadcast_to(stream, prompts.count), prompts.copies),
            limits=self.stopping.limits.repeat(prompts.copies),
        )

    def chain(self, vocab: int) -> Chain:
        """Return the logits processors, divided between Python and the core."""
        request = self.request
        context = Context(
            prompts=self.prompts,
            vocab=vocab,
            eos=tuple(token for token in self.stopping.eos if 0 <= token < vocab),
            limit=int(self.stopping.limits.max()),
            samples=request.samples,
            beams=self.config.num_beams > 1,
            penalize_padding=request.extras.penalize_padding,
        )
        own: dict[str, Any] = dict(
            request.extras.settings(self.prompts.count, request.tokenizer, vocab)
        )
        if "top_k" in own and request.extras.config is None:
            own.setdefault("top_k_ties", "keep")
        return build_chain(self._processors, request.user_processors, own, context, self._rows)
