"""Dividing a call's logits processors between Python and the core, in their order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from transformers.generation import logits_process

from pydecode._inputs.fields import as_ids
from pydecode._rows.settings import STAGE_FIELDS, refuse_carried_state
from pydecode.config import SamplingConfig
from pydecode.hf._dropin.core_step import CoreStep
from pydecode.hf._dropin.equals import Context, Part, Place, translate
from pydecode.hf._dropin.extras import PerPrompt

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
_FORCED = {"forced_bos_token_id", "forced_eos_token_id"}
_SUPPRESSED = {"suppress_tokens", "begin_suppress_tokens"}
# Own edits that never read the prompt.
_BLIND_TO_PADDING = {"frequency_penalty", "presence_penalty", "min_new_tokens", *_SUPPRESSED}


@dataclasses.dataclass
class Chain:
    """`before` runs in Python, on the full batch. `core` follows, in the draw or the search."""

    before: Any
    core: CoreStep
    renormalizes: bool


def build_chain(
    processors: Sequence[Any], from_user: Sequence[Any], own: dict[str, Any], context: Context
) -> Chain:
    """Give the core the longest run of last processors that it can do at once.

    `own` holds the settings that transformers built no processor for.
    """
    processors = list(processors)
    renormalizes = bool(processors) and type(processors[-1]) is logits_process.LogitNormalization
    if renormalizes:
        processors.pop()
    items = _with_own_settings(processors, from_user, own, context)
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
            step = _Stretch().prepend(item).step(context)
            refuse_carried_state(
                (one.config for one in step.requests), "a stage before a watermark"
            )
            before.append(step)
    return Chain(before, core.step(context), renormalizes)


def _with_own_settings(
    processors: list[Any], from_user: Sequence[Any], own: dict[str, Any], context: Context
) -> list[Any]:
    """Return a Part or else the processor for each, with the own settings in their places."""
    items = [translate(processor, context) or processor for processor in processors]
    is_users = [any(processor is other for other in from_user) for processor in processors]
    stages = {name: value for name, value in own.items() if name in STAGE_FIELDS}
    edits = {name: value for name, value in own.items() if name not in stages}

    def after(names: Sequence[str]) -> int:
        for index, processor in enumerate(processors):
            if is_users[index] or type(processor).__name__ not in names:
                return index
        return len(processors)

    if stages and context.samples:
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
        sees_prompt = context.prompts.is_padded and not edits.keys() <= _BLIND_TO_PADDING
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

    def step(self, context: Context) -> CoreStep:
        """Return the run as the core takes it."""
        settings: dict[str, Any] = self._settings | {"eos_token_id": context.eos}
        varies = any(isinstance(value, PerPrompt) for value in settings.values())
        count = context.prompts.count
        configs = [
            SamplingConfig(
                **{k: v[row] if isinstance(v, PerPrompt) else v for k, v in settings.items()}
            )
            for row in range(count if varies else 1)
        ]
        if (beams := context.requests[0].beams) and context.samples:
            configs = list(map(beams.applied, configs))  # so that the scores are the search's
        configs = configs if varies else configs * count
        return CoreStep(context.requests, configs, context.prompts, bool(self._padded))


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
