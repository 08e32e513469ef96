"""The settings that equal each of transformers' logits processors.

Processors are known by their exact type, since a subclass may do anything. A function here
returns None when the core would not do just what this instance does.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.generation import logits_process

from pydecode._rows.beam_options import candidates_per_beam
from pydecode.config import STAGES
from pydecode.hf._dropin.job import Job


class Place(enum.IntEnum):
    """The order in which the core works. Stages follow `STAGE`, in their default order."""

    BIAS = 0
    PENALTY = 1
    BAN = 2
    FORCE = 3
    STAGE = 4


@dataclasses.dataclass
class Part:
    """Settings that do the work of one processor."""

    place: int
    settings: dict[str, Any]
    # Whether its history holds the left padding; None if that makes no difference.
    padded: bool | None = None
    # What can run instead of it, in Python.
    processor: Any = None


def translate(processor: Any, job: Job) -> Part | None:
    """Return a processor's equal in the core, if it has one."""
    kind = type(processor)
    if getattr(logits_process, kind.__name__, None) is not kind:
        return None
    if kind.__name__ in _WARPERS:
        part = _warper(processor, job)
    else:
        part = _EDITS[kind.__name__](processor, job) if kind.__name__ in _EDITS else None
    if part is None:
        return None
    if part.padded and not job.penalize_padding:
        part.padded = False
    else:
        part.processor = processor
    if not job.prompts.is_padded:
        part.padded = None
    return part


def _warper(warper: Any, job: Job) -> Part | None:
    name, attribute = _WARPERS[type(warper).__name__]
    if not job.notes.samples:
        return None
    settings = {name: float(getattr(warper, attribute))}
    if name != "temperature":
        keep = getattr(warper, "min_tokens_to_keep", 1)
        least = candidates_per_beam(job.eos) if job.requests[0].beams else 1
        if keep < least or warper.filter_value != -math.inf:
            return None
        settings["min_tokens_to_keep"] = keep
    ties = {"top_k_ties": "keep"} if name == "top_k" else {}
    return Part(Place.STAGE + STAGES.index(name), settings | ties)


def _repetition_penalty(processor: Any, job: Job) -> Part | None:
    prompts, skipped = job.prompts, processor.prompt_ignore_length
    settings = {"repetition_penalty": processor.penalty}
    if not _in_vocabulary(job):
        return None
    if isinstance(skipped, torch.Tensor):
        # Meant to skip the padding, but it miscounts when the mask is longer than the ids.
        seen = np.arange(prompts.width + 1) >= skipped.numpy(force=True)[:, None]
        attended = prompts.attended.repeat(prompts.copies, axis=0)
        if seen[:, -1].all() and np.array_equal(seen[:, :-1], attended):
            return Part(Place.PENALTY, settings, padded=False)
        return None if job.penalize_padding else Part(Place.PENALTY, settings, padded=True)
    if skipped and skipped == prompts.width:
        return Part(Place.PENALTY, settings | {"repetition_scope": "generated"})
    return None if skipped else Part(Place.PENALTY, settings, padded=True)


def _no_repeat_ngram(processor: Any, job: Job) -> Part | None:
    part = Part(Place.BAN, {"no_repeat_ngram_size": processor.ngram_size}, padded=True)
    return part if _in_vocabulary(job) else None


def _in_vocabulary(job: Job) -> bool:
    """Say whether all prompt ids have a logit, which the placeholders of images may lack.

    Only the core can leave padding out, so it is then left to the core to refuse such ids.
    """
    ids = job.prompts.ids
    return not job.penalize_padding or bool(((ids >= 0) & (ids < job.vocab)).all())


def _sequence_bias(processor: Any, job: Job) -> Part | None:
    biases = processor.sequence_bias
    return _on_sequences(Part(Place.BIAS, {"logit_bias": biases}), biases, job)


def _bad_words(processor: Any, job: Job) -> Part | None:
    words = list(processor.sequence_bias)  # without a lone EOS
    return _on_sequences(Part(Place.BAN, {"bad_words_ids": words}), words, job)


def _on_sequences(part: Part, sequences: Iterable[Sequence[int]], job: Job) -> Part | None:
    prompts = job.prompts
    whole = {tuple(row) for row in prompts.ids.tolist()}
    padding = set(prompts.ids[~prompts.attended].tolist())
    for sequence in sequences:
        # Releases differ on a sequence that would match the whole history.
        if len(sequence) > max(prompts.width, 1) and tuple(sequence[: prompts.width]) in whole:
            return None
        if padding.intersection(sequence[:-1]):
            part.padded = True
    return part


def _min_length(processor: Any, job: Job) -> Part | None:
    part = Part(Place.BAN, {"min_length": processor.min_length}, padded=True)
    if job.penalize_padding:
        part = Part(Place.BAN, {"min_new_tokens": max(0, processor.min_length - job.prompts.width)})
    return part if _bans_eos(processor, job) else None


def _min_new_tokens(processor: Any, job: Job) -> Part | None:
    count = processor.min_new_tokens + processor.prompt_length_to_skip - job.prompts.width
    part = Part(Place.BAN, {"min_new_tokens": max(0, count)})
    return part if _bans_eos(processor, job) else None


def _bans_eos(processor: Any, job: Job) -> bool:
    return bool(job.eos) and set(_ids(processor.eos_token_id, job)) == set(job.eos)


def _forced_bos(processor: Any, job: Job) -> Part | None:
    if job.prompts.width > 1 and job.penalize_padding:
        return Part(Place.BAN, {})
    return Part(Place.FORCE, {"forced_bos_token_id": processor.bos_token_id}, padded=True)


def _forced_eos(processor: Any, job: Job) -> Part | None:
    if processor.max_length != job.prompts.width + max(r.limit for r in job.requests):
        return None
    return Part(Place.FORCE, {"forced_eos_token_id": processor.eos_token_id.reshape(-1).tolist()})


def _suppress(processor: Any, job: Job) -> Part | None:
    return Part(Place.BAN, {"suppress_tokens": _ids(processor.suppress_tokens, job)})


def _suppress_at_begin(processor: Any, job: Job) -> Part | None:
    if processor.begin_index != job.prompts.width:
        return None
    ids = _ids(processor.begin_suppress_tokens, job)
    return Part(Place.BAN, {"begin_suppress_tokens": ids})


def _ids(tokens: torch.Tensor, job: Job) -> list[int]:
    """Return the ids that have a logit; transformers passes over the others."""
    return [int(token) for token in tokens.reshape(-1).tolist() if 0 <= token < job.vocab]


# The setting, and the attribute that holds its value.
_WARPERS = {
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopHLogitsWarper": ("top_h", "top_h"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
    "TypicalLogitsWarper": ("typical_p", "mass"),
    "EpsilonLogitsWarper": ("epsilon_cutoff", "epsilon"),
    "EtaLogitsWarper": ("eta_cutoff", "epsilon"),
}
_EDITS: dict[str, Callable[[Any, Job], Part | None]] = {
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
