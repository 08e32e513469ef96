"""Translating each of transformers' logits processors into settings of the core.

Processors are known by their exact type, since a subclass may do anything. A function here
returns None when the core would not do just what this instance does. A processor is `Any` once its
type is known by name, since its attributes differ between releases.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from transformers.generation import logits_process

from pydecode._engine.request import Request
from pydecode._rows.beam_options import candidates_per_beam
from pydecode.config import STAGES
from pydecode.hf._dropin.padded_prompts import PaddedPrompts

# A logits processor: from the sequences so far and their scores, to new scores.
Processor = Callable[[Any, Any], Tensor]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TranslationContext:
    """What must be known of a call to translate its processors."""

    prompts: PaddedPrompts
    requests: list[Request]
    vocab: int  # the number of logits in a row
    all_eos: Sequence[int]
    do_sample: bool
    penalize_padding: bool

    def with_logits(self, tokens: Iterable[int]) -> list[int]:
        """Return the ids that have a logit. transformers passes over the others."""
        return [int(token) for token in tokens if 0 <= token < self.vocab]

    @property
    def eos(self) -> list[int]:
        """The EOS ids that have a logit."""
        return self.with_logits(self.all_eos)


class Phase(enum.IntEnum):
    """The order in which the core works. Stage i of `STAGES` has the phase ``STAGE + i``."""

    BIAS = 0
    PENALTY = 1
    BAN = 2
    FORCE = 3
    STAGE = 4


@dataclasses.dataclass
class CoreSettings:
    """Settings that do the work of one processor, or that only pydecode has."""

    phase: int
    values: dict[str, Any]
    # Whether their history holds the left padding; None if that makes no difference.
    sees_padding: bool | None = None
    # What does the same in Python, if anything does.
    processor: Processor | None = None


def translate(processor: Processor, context: TranslationContext) -> CoreSettings | None:
    """Return a processor's equal in the core, if it has one."""
    class_name = type(processor).__name__
    if getattr(logits_process, class_name, None) is not type(processor):
        return None
    settings = None
    if class_name in _WARPERS:
        settings = _warper(processor, context)
    elif class_name in _EDITS:
        settings = _EDITS[class_name](processor, context)
    if settings is None:
        return None

    if settings.sees_padding and not context.penalize_padding:
        settings.sees_padding = False  # which the processor itself could not do
    else:
        settings.processor = processor
    if not context.prompts.is_padded:
        settings.sees_padding = None
    return settings


def _warper(warper: Any, context: TranslationContext) -> CoreSettings | None:
    if not context.do_sample:
        return None
    stage = _WARPERS[type(warper).__name__]
    values: dict[str, object] = {stage.setting: float(getattr(warper, stage.attribute))}
    if stage.setting != "temperature":
        min_tokens = getattr(warper, "min_tokens_to_keep", 1)
        # The core's beam search never keeps fewer than this.
        core_minimum = candidates_per_beam(context.eos) if context.requests[0].beams else 1
        if min_tokens < core_minimum or warper.filter_value != -math.inf:
            return None
        values["min_tokens_to_keep"] = min_tokens
    if stage.setting == "top_k":
        values["top_k_ties"] = "keep"
    return CoreSettings(Phase.STAGE + STAGES.index(stage.setting), values)


def _repetition_penalty(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if not _core_can_read_prompts(context):
        return None
    values = {"repetition_penalty": processor.penalty}
    skipped = processor.prompt_ignore_length  # so many first tokens are not penalised
    if isinstance(skipped, Tensor):
        if _skips_just_the_padding(skipped, context.prompts):
            return CoreSettings(Phase.PENALTY, values, sees_padding=False)
        if context.penalize_padding:
            return None
    elif skipped and skipped == context.prompts.width:
        return CoreSettings(Phase.PENALTY, values | {"repetition_scope": "generated"})
    elif skipped:
        return None
    return CoreSettings(Phase.PENALTY, values, sees_padding=True)


def _skips_just_the_padding(skipped_of_row: Tensor, prompts: PaddedPrompts) -> bool:
    """Check transformers' count of each row's padding, which is off if the mask is too long."""
    columns = np.arange(prompts.width + 1)  # with that of the first new token
    is_penalised = columns >= skipped_of_row.numpy(force=True)[:, None]
    attended = prompts.attended.repeat(prompts.copies, axis=0)
    return bool(is_penalised[:, -1].all()) and np.array_equal(is_penalised[:, :-1], attended)


def _no_repeat_ngram(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if not _core_can_read_prompts(context):
        return None
    values = {"no_repeat_ngram_size": processor.ngram_size}
    return CoreSettings(Phase.BAN, values, sees_padding=True)


def _core_can_read_prompts(context: TranslationContext) -> bool:
    """Say whether all prompt ids have a logit, which the placeholders of images may lack.

    Only the core can leave padding out, so it is then left to the core to refuse such ids.
    """
    if not context.penalize_padding:
        return True
    ids = context.prompts.ids
    return bool(((ids >= 0) & (ids < context.vocab)).all())


def _sequence_bias(processor: Any, context: TranslationContext) -> CoreSettings | None:
    biases = processor.sequence_bias
    settings = CoreSettings(Phase.BIAS, {"logit_bias": biases})
    return _for_token_sequences(settings, biases, context.prompts)


def _bad_words(processor: Any, context: TranslationContext) -> CoreSettings | None:
    words = list(processor.sequence_bias)  # without a lone EOS
    settings = CoreSettings(Phase.BAN, {"bad_words_ids": words})
    return _for_token_sequences(settings, words, context.prompts)


def _for_token_sequences(
    settings: CoreSettings, sequences: Iterable[Sequence[int]], prompts: PaddedPrompts
) -> CoreSettings | None:
    """Finish settings that act on a sequence's last token, once the history ends with the rest."""
    whole_prompts = {tuple(row) for row in prompts.ids.tolist()}
    padding_ids = set(prompts.ids[~prompts.attended].tolist())
    for sequence in sequences:
        # Releases differ on a sequence that would match the whole history.
        is_longer = len(sequence) > max(prompts.width, 1)
        if is_longer and tuple(sequence[: prompts.width]) in whole_prompts:
            return None
        if padding_ids.intersection(sequence[:-1]):
            settings.sees_padding = True
    return settings


def _min_length(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if not _bans_just_the_eos(processor, context):
        return None
    if context.penalize_padding:
        new_tokens = max(0, processor.min_length - context.prompts.width)
        return CoreSettings(Phase.BAN, {"min_new_tokens": new_tokens})
    return CoreSettings(Phase.BAN, {"min_length": processor.min_length}, sees_padding=True)


def _min_new_tokens(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if not _bans_just_the_eos(processor, context):
        return None
    min_length = processor.min_new_tokens + processor.prompt_length_to_skip
    return CoreSettings(Phase.BAN, {"min_new_tokens": max(0, min_length - context.prompts.width)})


def _bans_just_the_eos(processor: Any, context: TranslationContext) -> bool:
    banned = context.with_logits(_as_list(processor.eos_token_id))
    return bool(banned) and set(banned) == set(context.eos)


def _forced_bos(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if context.prompts.width > 1 and context.penalize_padding:
        return CoreSettings(Phase.BAN, {})  # it acts only on a history of one token
    values = {"forced_bos_token_id": processor.bos_token_id}
    return CoreSettings(Phase.FORCE, values, sees_padding=True)


def _forced_eos(processor: Any, context: TranslationContext) -> CoreSettings | None:
    most_new_tokens = max(request.limit for request in context.requests)
    if processor.max_length != context.prompts.width + most_new_tokens:
        return None
    return CoreSettings(Phase.FORCE, {"forced_eos_token_id": _as_list(processor.eos_token_id)})


def _suppress(processor: Any, context: TranslationContext) -> CoreSettings | None:
    tokens = context.with_logits(_as_list(processor.suppress_tokens))
    return CoreSettings(Phase.BAN, {"suppress_tokens": tokens})


def _suppress_at_begin(processor: Any, context: TranslationContext) -> CoreSettings | None:
    if processor.begin_index != context.prompts.width:
        return None
    tokens = context.with_logits(_as_list(processor.begin_suppress_tokens))
    return CoreSettings(Phase.BAN, {"begin_suppress_tokens": tokens})


def _as_list(tokens: Tensor) -> list[int]:
    return tokens.reshape(-1).tolist()


class _WarperStage(NamedTuple):
    setting: str  # of the core
    attribute: str  # in which the warper holds its value


_WARPERS = {
    "TemperatureLogitsWarper": _WarperStage("temperature", "temperature"),
    "TopHLogitsWarper": _WarperStage("top_h", "top_h"),
    "TopKLogitsWarper": _WarperStage("top_k", "top_k"),
    "TopPLogitsWarper": _WarperStage("top_p", "top_p"),
    "MinPLogitsWarper": _WarperStage("min_p", "min_p"),
    "TypicalLogitsWarper": _WarperStage("typical_p", "mass"),
    "EpsilonLogitsWarper": _WarperStage("epsilon_cutoff", "epsilon"),
    "EtaLogitsWarper": _WarperStage("eta_cutoff", "epsilon"),
}
_EDITS: dict[str, Callable[[Any, TranslationContext], CoreSettings | None]] = {
    "SequenceBiasLogitsProcessor": _sequence_bias,
    "RepetitionPenaltyLogitsProcessor": _repetition_penalty,
    "NoRepeatNGramLogitsProcessor": _no_repeat_ngram,
    "NoBadWordsLogitsProcessor": _bad_words,
    "MinLengthLogitsProcessor": _min_length,
    "MinNewTokensLengthLogitsProcessor": _min_new_tokens,
    "ForcedBOSTokenLogitsProcessor": _forced_bos,
    "ForcedEOSTokenLogitsProcessor": _forced_eos,
    "SuppressTokensLogitsProcessor": _suppress,
    "SuppressTokensAtBeginLogitsProcessor": _suppress_at_begin,
}
