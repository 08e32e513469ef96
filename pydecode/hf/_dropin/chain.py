"""Dividing a call's logits processors between Python and the core, in their order.

The chain is a list of links. A link is `CoreSettings`, or a processor that has no translation.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

from transformers.generation import logits_process

from pydecode._engine.request import Request
from pydecode._inputs.fields import as_ids
from pydecode._rows.settings import STAGE_FIELDS, refuse_stateful, without_stages
from pydecode.config import SamplingConfig
from pydecode.hf._dropin.call import StandInCall
from pydecode.hf._dropin.core_processor import CoreProcessor
from pydecode.hf._dropin.extras import PerPrompt
from pydecode.hf._dropin.translation import (
    CoreSettings,
    Phase,
    Processor,
    TranslationContext,
    translate,
)

_Link: TypeAlias = CoreSettings | Processor

# What transformers puts before its biases, before its bans, and after its warpers.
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
# The edits that never read the prompt.
_BLIND_TO_PADDING = {"frequency_penalty", "presence_penalty", "min_new_tokens", *_SUPPRESSED}


@dataclasses.dataclass(kw_only=True)
class Chain:
    """`in_python` runs first, on the full batch. `in_core` follows, in the draw or the search."""

    in_python: Processor | None  # None if the core does it all
    in_core: CoreProcessor
    renormalizes: bool  # transformers' `renormalize_logits`, which comes last


def build_chain(
    processors: Sequence[Processor], call: StandInCall, context: TranslationContext
) -> Chain:
    """Give the core the longest run of last processors that it can do in one pass."""
    processors = list(processors)
    renormalizes = bool(processors) and type(processors[-1]) is logits_process.LogitNormalization
    if renormalizes:
        processors.pop()
    links = _links(processors, call, context)

    last_pass = _CorePass()
    while links and isinstance(links[-1], CoreSettings) and last_pass.can_start_with(links[-1]):
        last_pass.prepend(links[-1])
        links.pop()
    in_python = None
    if links:
        in_python = logits_process.LogitsProcessorList(
            _as_processor(link, context) for link in links
        )
    return Chain(
        in_python=in_python, in_core=last_pass.processor(context), renormalizes=renormalizes
    )


def as_greedy(requests: Sequence[Request]) -> list[Request]:
    """Return requests that take the best token after their edits."""
    return [
        dataclasses.replace(request, config=without_stages(request.config, greedy=True))
        for request in requests
    ]


def _as_processor(link: _Link, context: TranslationContext) -> Processor:
    """Return what runs a link that cannot be part of the core's last pass."""
    if not isinstance(link, CoreSettings):
        return link
    if link.processor is not None:
        return link.processor
    own_pass = _CorePass()
    own_pass.prepend(link)
    processor = own_pass.processor(context)
    configs = (request.config for request in processor.requests)
    refuse_stateful(configs, "a stage before a watermark", "Drop the watermark")
    return processor


def _links(
    processors: list[Processor], call: StandInCall, context: TranslationContext
) -> list[_Link]:
    """Translate the processors, and put the call's extra settings in their places among them.

    The extra settings are those that transformers has built no processor for.
    """
    extra = call.extras.settings(context.prompts.count, call.tokenizer, context.vocab)
    stages = {name: value for name, value in extra.items() if name in STAGE_FIELDS}
    edits = {name: value for name, value in extra.items() if name not in STAGE_FIELDS}
    bias = edits.pop("logit_bias", None)
    links: list[_Link] = [translate(processor, context) or processor for processor in processors]
    ids_of_users = set(map(id, call.user_processors))
    is_users = [id(processor) in ids_of_users for processor in processors]

    def place_after(class_names: Sequence[str]) -> int:
        """Return how many of the first processors are transformers' own, of these classes."""
        for place, processor in enumerate(processors):
            if is_users[place] or type(processor).__name__ not in class_names:
                return place
        return len(processors)

    # From the last to the first, so that an insertion moves no place that is yet to be used.
    if stages and context.do_sample:
        links = _with_stages(links, is_users, stages)
    if edits:
        padding_matters = context.prompts.is_padded and not edits.keys() <= _BLIND_TO_PADDING
        bans = CoreSettings(Phase.BAN, edits, sees_padding=False if padding_matters else None)
        links.insert(place_after(_BEFORE_BANS), bans)
    if bias is not None:
        links.insert(place_after(_BEFORE_BIAS), CoreSettings(Phase.BIAS, {"logit_bias": bias}))
    return links


def _with_stages(links: list[_Link], is_users: list[bool], stages: dict[str, Any]) -> list[_Link]:
    """Merge the extra stages with transformers' warpers, which stand last but for a watermark.

    The two take turns in the core's order, so the core must have them all as one link.
    """
    end = len(links)
    if links and type(links[-1]) in _WATERMARKS:
        end -= 1
    start = end
    while start > 0 and not is_users[start - 1]:
        warper = links[start - 1]
        if not (isinstance(warper, CoreSettings) and warper.phase >= Phase.STAGE):
            break
        stages = warper.values | stages
        start -= 1
    earlier = [_stage_in_python(link) for link in links[:start]]
    return [*earlier, CoreSettings(Phase.STAGE, stages), *links[end:]]


def _stage_in_python(link: _Link) -> _Link:
    """Undo the translation of a warper, which would otherwise take its turn among later stages."""
    if isinstance(link, CoreSettings) and link.phase >= Phase.STAGE and link.processor is not None:
        return link.processor
    return link


class _CorePass:
    """Links that the core does in one pass over a row, gathered from the last to the first."""

    def __init__(self) -> None:
        self._links: list[CoreSettings] = []
        self._values: dict[str, Any] = {}
        self._sees_padding: bool | None = None

    def can_start_with(self, link: CoreSettings) -> bool:
        """Say whether one pass, in the core's own order, does this link and then the others."""
        padding_matters_to_both = link.sees_padding is not None and self._sees_padding is not None
        if padding_matters_to_both and link.sees_padding != self._sees_padding:
            return False
        # A pass has one value for each setting. Only this one can serve several links.
        for name in link.values.keys() & self._values.keys():
            if name != "min_tokens_to_keep" or link.values[name] != self._values[name]:
                return False
        return all(_core_keeps_order(link, later) for later in self._links)

    def prepend(self, link: CoreSettings) -> None:
        """Add a link that comes before the others."""
        self._links.append(link)
        self._values |= link.values
        if link.sees_padding is not None:
            self._sees_padding = link.sees_padding

    def processor(self, context: TranslationContext) -> CoreProcessor:
        """Return the pass as the core takes it."""
        configs = self._configs(context)
        sees_padding = bool(self._sees_padding)
        return CoreProcessor(context.requests, configs, context.prompts, sees_padding=sees_padding)

    def _configs(self, context: TranslationContext) -> list[SamplingConfig]:
        """Return a config for each prompt."""
        values: dict[str, Any] = self._values | {"eos_token_id": context.eos}
        columns = {name: value for name, value in values.items() if isinstance(value, PerPrompt)}
        for_all = {name: value for name, value in values.items() if name not in columns}
        shared = SamplingConfig(**for_all)
        beams = context.requests[0].beams

        def config_of(prompt: int) -> SamplingConfig:
            config = shared._with({name: column[prompt] for name, column in columns.items()})
            if beams is not None and context.do_sample:
                return beams.applied(config)  # the returned scores must be those of the search
            return config

        if columns:
            return [config_of(prompt) for prompt in range(context.prompts.count)]
        return [config_of(0)] * context.prompts.count


def _core_keeps_order(first: CoreSettings, second: CoreSettings) -> bool:
    """Say whether the core's own order gives what `first` and then `second` give."""
    if first.phase == Phase.BAN:
        return True  # no edit lifts a ban, and a forced token beats it either way
    if first.phase == Phase.FORCE and second.phase == Phase.BAN:
        return _spares_forced_tokens(forcing=first, bans=second)
    return first.phase <= second.phase


def _spares_forced_tokens(*, forcing: CoreSettings, bans: CoreSettings) -> bool:
    if not bans.values.keys() <= _SUPPRESSED:  # what other bans hit depends on the history
        return False
    forced: set[int] = set()
    for name in _FORCED:
        forced.update(as_ids(forcing.values.get(name)))
    for banned in bans.values.values():
        if isinstance(banned, PerPrompt) or forced.intersection(banned):
            return False
    return True
