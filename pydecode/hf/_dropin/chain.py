"""Dividing a call's logits processors between Python and the core, in their order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from transformers.generation import logits_process

from pydecode._engine.request import Prompt, Request
from pydecode._engine.samples import core_rows
from pydecode._inputs.arrays import Array, like
from pydecode._inputs.fields import as_ids
from pydecode._inputs.per_row import token_rows
from pydecode._rows import core, user_stages
from pydecode._rows.settings import STAGE_FIELDS, refuse_stateful
from pydecode.config import SamplingConfig
from pydecode.errors import LogitsError
from pydecode.hf._dropin.equals import Part, Place, translate
from pydecode.hf._dropin.extras import PerPrompt
from pydecode.hf._dropin.job import Job, PaddedPrompts

# What transformers puts before its bans, and what it puts after its warpers.
_BEFORE_BIAS = ("UnbatchedClassifierFreeGuidanceLogitsProcessor", "SequenceBiasLogitsProcessor")
_BEFORE_BANS = (
    *_BEFORE_BIAS,
    "EncoderRepetitionPenaltyLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
)
_WATERMARKS = (
    logits_process.WatermarkLogitsProcessor,
    logits_process.SynthIDTextWatermarkLogitsProcessor,
)
_WITHOUT_SCORES = "Leave out output_scores with beams, or the watermark"
_FORCED = {"forced_bos_token_id", "forced_eos_token_id"}
_SUPPRESSED = {"suppress_tokens", "begin_suppress_tokens"}
# Own edits that never read the prompt.
_BLIND_TO_PADDING = {"frequency_penalty", "presence_penalty", "min_new_tokens", *_SUPPRESSED}


class CoreStep:
    """A call's `requests`, with these configs, and with or without the padding in their history."""

    def __init__(
        self, requests: list[Request], configs: Any, prompts: PaddedPrompts, padded: bool
    ) -> None:
        self._prompts = prompts
        histories = token_rows("prompt", prompts.histories(padded))
        self.requests = [
            dataclasses.replace(request, config=config, prompt=Prompt(history))
            for request, config, history in zip(requests, configs, histories, strict=True)
        ]

    def apply(self, input_ids: torch.Tensor, scores: torch.Tensor, slots: Array) -> Any:
        """Return what the settings make of the scores of these rows, whether they ended or not.

        A row with no token left is all -inf, as from a processor of transformers: it may be a
        beam that dies, or a row that nothing is drawn for.
        """
        generated = input_ids[:, self._prompts.width :].numpy(force=True)[slots]
        places = (divmod(slot, self._prompts.copies) for slot in slots.tolist())
        samples = [(self.requests[prompt], copy) for prompt, copy in places]
        try:
            rows = core_rows(samples, token_rows("generated", generated))
            user_stages.refuse_state(rows, "scores made outside the draw", _WITHOUT_SCORES)
            return like(scores, core.run(rows.write, scores, None, False))
        except LogitsError as error:
            if scores[error.rows].isnan().any():
                raise
            others = np.delete(np.arange(len(slots)), error.rows)
        result = torch.full_like(scores, -torch.inf, dtype=torch.float32)
        if others.size:
            result[others] = self.apply(input_ids, scores[others], slots[others])
        return result

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """Act on the full batch."""
        return self.apply(input_ids, scores, np.arange(len(scores)))


@dataclasses.dataclass
class Chain:
    """`before` runs in Python, on the full batch. `core` follows, in the draw or the search."""

    before: Any
    core: CoreStep
    renormalizes: bool


def build_chain(job: Job) -> Chain:
    """Give the core the longest run of last processors that it can do at once."""
    processors = list(job.processors)
    renormalizes = bool(processors) and type(processors[-1]) is logits_process.LogitNormalization
    if renormalizes:
        processors.pop()
    items = _with_own_settings(processors, job)
    core = _Stretch()
    while items and isinstance(items[-1], Part) and core.can_follow(items[-1]):
        core.prepend(items.pop())

    before = logits_process.LogitsProcessorList()
    for item in items:
        if not isinstance(item, Part):
            before.append(item)
        elif item.processor is not None:
            before.append(item.processor)
        else:
            step = _Stretch().prepend(item).step(job)
            configs = (one.config for one in step.requests)
            refuse_stateful(configs, "a stage before a watermark", "Drop the watermark")
            before.append(step)
    return Chain(before, core.step(job), renormalizes)


def _with_own_settings(processors: list[Any], job: Job) -> list[Any]:
    """Return a Part or else the processor for each, with the own settings in their places.

    Those are the settings that transformers built no processor for.
    """
    own = job.notes.extras.settings(job.prompts.count, job.notes.tokenizer, job.vocab)
    items = [translate(processor, job) or processor for processor in processors]
    from_user = set(map(id, job.notes.user_processors))
    is_users = [id(processor) in from_user for processor in processors]
    stages = {name: value for name, value in own.items() if name in STAGE_FIELDS}
    edits = {name: value for name, value in own.items() if name not in stages}

    def after(names: Sequence[str]) -> int:
        for index, processor in enumerate(processors):
            if is_users[index] or type(processor).__name__ not in names:
                return index
        return len(processors)

    if stages and job.notes.samples:
        # They and transformers' warpers take turns, so the core must have them all as one.
        end = len(items) - (bool(items) and type(processors[-1]) in _WATERMARKS)
        start = end
        while start and not is_users[start - 1] and _is_stage(items[start - 1]):
            start -= 1
            stages = items[start].settings | stages
        items[start:end] = [Part(Place.STAGE, stages)]
        items[:start] = [item.processor if _is_stage(item) else item for item in items[:start]]
    bias = edits.pop("logit_bias", None)
    if edits:
        sees_prompt = job.prompts.is_padded and not edits.keys() <= _BLIND_TO_PADDING
        items.insert(after(_BEFORE_BANS), Part(Place.BAN, edits, False if sees_prompt else None))
    if bias is not None:
        items.insert(after(_BEFORE_BIAS), Part(Place.BIAS, {"logit_bias": bias}))
    return items


def _is_stage(item: Any) -> bool:
    return isinstance(item, Part) and item.place >= Place.STAGE


class _Stretch:
    """Parts that the core does at once, gathered from the last to the first."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._settings: dict[str, Any] = {}
        self._padded: bool | None = None

    def can_follow(self, part: Part) -> bool:
        """Say whether the core's own order does the same as this part and then the run."""
        if None not in (part.padded, self._padded) and part.padded != self._padded:
            return False
        for name in part.settings.keys() & self._settings.keys():
            if name != "min_tokens_to_keep" or part.settings[name] != self._settings[name]:
                return False
        return all(_in_order(part, later) for later in self._parts)

    def prepend(self, part: Part) -> Self:
        """Add a part that comes before the others."""
        self._parts.append(part)
        self._settings |= part.settings
        self._padded = self._padded if part.padded is None else part.padded
        return self

    def step(self, job: Job) -> CoreStep:
        """Return the run as the core takes it."""
        settings: dict[str, Any] = self._settings | {"eos_token_id": job.eos}
        columns = {k: v for k, v in settings.items() if isinstance(v, PerPrompt)}
        shared = SamplingConfig(**{k: v for k, v in settings.items() if k not in columns})

        def config(row: int) -> SamplingConfig:
            one = shared._with({name: column[row] for name, column in columns.items()})
            # The scores that are returned must be those of the search.
            return beams.applied(one) if beams and job.notes.samples else one

        beams, count = job.requests[0].beams, job.prompts.count
        configs = list(map(config, range(count))) if columns else [config(0)] * count
        return CoreStep(job.requests, configs, job.prompts, bool(self._padded))


def _in_order(first: Part, second: Part) -> bool:
    if first.place == Place.BAN:
        return True  # no edit lifts a ban, and a forced token beats it either way
    if first.place == Place.FORCE and second.place == Place.BAN:
        forced = {t for name in _FORCED for t in as_ids(first.settings.get(name))}
        return second.settings.keys() <= _SUPPRESSED and not any(
            isinstance(banned, PerPrompt) or forced.intersection(banned)
            for banned in second.settings.values()
        )
    return first.place <= second.place
