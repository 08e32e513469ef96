"""A call as transformers has prepared it: its prompts, its stopping criteria and its requests."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch
import transformers

from pydecode import _core
from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._inputs.arrays import Array
from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.feeding import PackedBatch, PreparedBatch
from pydecode.hf._dropin.output import StepLog
from pydecode.hf._internals import Feed
from pydecode.hf._model import obstacles, support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.attention import NO_WINDOW
from pydecode.hf._model.route import Route
from pydecode.hf._model.twin import Faster


class PaddedPrompts:
    """The ids that a loop starts from, in which each prompt comes `copies` times in a row."""

    def __init__(self, input_ids: torch.Tensor, mask: torch.Tensor | None, copies: int = 1) -> None:
        self.copies = copies
        self.ids: Array = input_ids[::copies].numpy(force=True)
        self.count, self.width = self.ids.shape
        self.attended = self._attended(self.ids, mask)
        self.is_padded = not self.attended.all()

    def _attended(self, ids: Array, mask: torch.Tensor | None) -> Array:
        """Return which ids are no padding. A mask may also cover a cache that comes first."""
        width = ids.shape[1]
        if mask is None or mask.ndim != 2 or mask.shape[1] < width:
            return np.ones(ids.shape, bool)
        return (mask[:: self.copies, mask.shape[1] - width :] != 0).numpy(force=True)

    def histories(self, padded: bool) -> list[Array]:
        """Return each prompt as penalties and bans are to see it."""
        return list(self.ids) if padded else _kept(self.ids, self.attended)

    def unpadded(self, source: torch.Tensor | None, mask: torch.Tensor | None) -> list[Prompt]:
        """Return each prompt as other entry points have it. An encoder reads `source`."""
        histories = self.histories(padded=False)
        if source is None or source.shape[:-1] != (self.count,) or source.is_floating_point():
            return list(map(Prompt, histories))
        ids = source.numpy(force=True)
        return list(map(Prompt, _kept(ids, self._attended(ids, mask)), histories))


def _kept(ids: Array, attended: Array) -> list[Array]:
    return [row[keep] for row, keep in zip(ids, attended & (ids >= 0), strict=True)]


def _is_user_code(callback: object) -> bool:
    return not type(callback).__module__.startswith(("transformers.", "pydecode."))


@dataclasses.dataclass
class Notes:
    """What is learnt about a call while transformers prepares it."""

    model: Any
    extras: Extras
    tokenizer: Any
    samples: bool = False
    inspects: bool = False  # it returns attentions or hidden states
    # The options of a diverse or constrained search.
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The model's inputs before they were repeated for beams or samples.
    unrepeated: dict[str, Any] = dataclasses.field(default_factory=dict)
    encoder_ids: torch.Tensor | None = None
    user_processors: list[Any] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def route(self) -> Route | None:
        """How the model can be run, if it reads token ids."""
        if isinstance(runner := self.extras.runner, Route):
            return runner
        try:
            architecture = Architecture(self.model)
        except Exception:  # it reads no ids, or it is built in a way of its own
            if runner == "packed":
                raise
            return None
        return Route(architecture, runner)

    @functools.cached_property
    def fastest(self) -> Any:
        """The model, or a twin of it that has the kernels."""
        if self.route is None or self.inspects or support.is_watched(self.model):
            return self.model
        faster = self.route.architecture.model
        return faster if isinstance(faster, Faster) else self.model


class Job:
    """Takes the arguments of transformers' own loops."""

    vocab: int  # known once the model has run

    def __init__(self, notes: Notes, input_ids: torch.Tensor, inputs: dict[str, Any]) -> None:
        for name in ("synced_gpus", "tokenizer", "assistant_tokenizer", "assistant_model"):
            inputs.pop(name, None)
        self.notes, self.input_ids, self.streamer = notes, input_ids, inputs.pop("streamer", None)
        self.config = config = inputs.pop("generation_config")
        self.processors, criteria = inputs.pop("logits_processor"), inputs.pop("stopping_criteria")
        self.penalize_padding = notes.extras.penalize_padding
        copies = max(config.num_beams, config.num_return_sequences)
        encodes = notes.model.config.is_encoder_decoder
        mask = inputs.get("decoder_attention_mask" if encodes else "attention_mask")
        self.prompts = PaddedPrompts(input_ids, mask, copies)
        self.log = StepLog(config, inputs.get("encoder_outputs") if encodes else None, input_ids)
        self.feed = Feed(notes.model, config, inputs)

        beams = ("length_penalty", "early_stopping") if config.num_beams > 1 else ()
        if not beams and notes.extras.length_norm != "power":
            raise ValueError("length_norm works only in a beam search. Pass num_beams too.")
        source = notes.encoder_ids if encodes else None
        self.requests = resolve(
            self.prompts.unpadded(source, inputs.get("attention_mask")),
            max_new_tokens=self._read_criteria(criteria),
            num_beams=config.num_beams,
            do_sample=notes.samples,
            num_return_sequences=config.num_return_sequences,
            seed=notes.extras.next_seed() if notes.samples else 0,
            stream=notes.extras.stream,
            length_norm=notes.extras.length_norm,
            tokenizer=notes.tokenizer,
            **notes.extras.methods,
            **{name: getattr(config, name) for name in beams} | notes.search,
        )
        if not self.all_eos and any(request.constraint for request in self.requests):
            raise ValueError("structured output ends with an EOS token. Pass eos_token_id too.")
        self.pads |= "repetition_detection" in notes.extras.methods
        self.runner = self._runner()

    def _runner(self) -> PackedBatch | PreparedBatch:
        route, prompts, given = self.notes.route, self.prompts, self.notes.unrepeated
        if route is not None and route.choice.name == "packed":
            reason = obstacles.call_obstacle(self.feed, given, self.input_ids)
            if any(map(_is_user_code, self.notes.user_processors)):
                reason = reason or "the call has a logits processor, which may hook the model"
            tokens = sum(len(one.prompt.ids) + prompts.copies * one.limit for one in self.requests)
            if tokens > route.budget and obstacles.cache_windows(route.own.inner) != {NO_WINDOW}:
                reason = reason or "its rows may not fit in memory without their sliding windows"
            if reason is None:
                rows = [one.prompt.ids for one in self.requests for _ in range(prompts.copies)]
                return PackedBatch(route.packed_batch, rows)
            route.refuse_if_packed_is_needed(reason)
        self.feed.call_through(self.notes.fastest)
        return PreparedBatch(self.feed, given, prompts.copies, self.log.add_step)

    def _read_criteria(self, criteria: Any) -> Array:
        """Sort them into EOS ids and `others`, and return each prompt's number of new tokens."""
        self.all_eos: list[int] = []
        self.others = transformers.StoppingCriteriaList()
        limit, limits = _core.MAX_HISTORY, self.notes.extras.limits
        for criterion in criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self.all_eos += criterion.eos_token_id.reshape(-1).tolist()
            elif type(criterion) is transformers.MaxLengthCriteria:
                limit = min(limit, max(1, int(criterion.max_length) - self.prompts.width))
            else:
                self.others.append(criterion)
        # In transformers, a row that has ended goes on with the others if nothing knows of an EOS.
        self.pads = limits is not None or any(hasattr(c, "eos_token_id") for c in criteria)
        return np.array(limit) if limits is None else np.minimum(limits, limit)

    @property
    def calls_user_code(self) -> bool:
        """Whether it has a streamer or a stopping criterion that could edit the model."""
        return self.streamer is not None or any(map(_is_user_code, self.others))

    @property
    def eos(self) -> list[int]:
        """The EOS ids that have a logit."""
        return [token for token in self.all_eos if 0 <= token < self.vocab]

    def ended_by_others(self, sequences: torch.Tensor) -> Array:
        """Return which sequences the other stopping criteria end."""
        ended: torch.Tensor = self.others(sequences, self.log.scores)
        return ended.numpy(force=True).astype(bool, copy=False)
