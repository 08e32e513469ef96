"""A call as transformers has prepared it, resolved into requests."""

import dataclasses
from typing import Any

import numpy as np
import torch
import transformers

from pydecode import _core
from pydecode._engine.resolve import Defaults, resolve
from pydecode._inputs.arrays import Array
from pydecode.hf._dropin.chain import Chain, build_chain
from pydecode.hf._dropin.equals import Context
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.prompts import PaddedPrompts
from pydecode.hf._dropin.record import StepLog
from pydecode.hf._internals import Feed
from pydecode.hf._model.prepared import PreparedBatch


@dataclasses.dataclass
class Notes:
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
        notes: Notes,
        input_ids: torch.Tensor,
        *,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any = None,
        **inputs: Any,
    ) -> None:
        for name in ("synced_gpus", "tokenizer", "assistant_tokenizer", "assistant_model"):
            inputs.pop(name, None)
        self.notes, self.input_ids, self.streamer = notes, input_ids, streamer
        self.config = config = generation_config
        self._processors = logits_processor
        copies = max(config.num_beams, config.num_return_sequences)
        encodes = notes.model.config.is_encoder_decoder
        self.prompts = PaddedPrompts(input_ids, inputs, copies, encodes, notes.encoder_ids)
        self.log = StepLog(
            config, inputs.get("encoder_outputs") if encodes else None, input_ids.device
        )
        self.feed = Feed(notes.model, config, inputs)
        self.runner = PreparedBatch(self.feed, notes.unrepeated, copies, self.log.add_step)

        beams = ("length_penalty", "early_stopping") if config.num_beams > 1 else ()
        if not beams and notes.extras.length_norm != "power":
            raise ValueError("length_norm works only in a beam search. Pass num_beams too.")
        self.requests = resolve(
            self.prompts.unpadded(),
            None,
            Defaults(most_samples=2**31),
            max_new_tokens=self._read_criteria(stopping_criteria),
            num_beams=config.num_beams,
            do_sample=notes.samples,
            num_return_sequences=config.num_return_sequences,
            seed=notes.extras.next_seed() if notes.samples else 0,
            stream=notes.extras.stream,
            length_norm=notes.extras.length_norm,
            **{name: getattr(config, name) for name in beams} | notes.search,
        )

    def _read_criteria(self, criteria: Any) -> Array:
        """Sort them into `eos` ids and `others`, and return each prompt's number of new tokens."""
        self.eos: list[int] = []
        self.others = transformers.StoppingCriteriaList()
        limit, limits = _core.MAX_HISTORY, self.notes.extras.limits
        for criterion in criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self.eos += criterion.eos_token_id.reshape(-1).tolist()
            elif type(criterion) is transformers.MaxLengthCriteria:
                limit = min(limit, max(1, criterion.max_length - self.prompts.width))
            else:
                self.others.append(criterion)
        # In transformers, a row that has ended goes on with the others if nothing knows of an EOS.
        self.pads = limits is not None or any(hasattr(c, "eos_token_id") for c in criteria)
        return np.array(limit) if limits is None else np.minimum(limits, limit)

    def ended_by_others(self, sequences: torch.Tensor) -> Array:
        """Return which sequences the other stopping criteria end."""
        ended: torch.Tensor = self.others(sequences, self.log.scores)
        return ended.numpy(force=True).astype(bool, copy=False)

    def chain(self, vocab: int) -> Chain:
        """Return the logits processors, divided between Python and the core."""
        notes, extras = self.notes, self.notes.extras
        context = Context(
            prompts=self.prompts,
            requests=self.requests,
            vocab=vocab,
            eos=tuple(token for token in self.eos if 0 <= token < vocab),
            samples=notes.samples,
            penalize_padding=extras.penalize_padding,
        )
        own: dict[str, Any] = dict(extras.settings(self.prompts.count, notes.tokenizer, vocab))
        if "top_k" in own and extras.config is None:
            own.setdefault("top_k_ties", "keep")
        return build_chain(self._processors, notes.user_processors, own, context)
