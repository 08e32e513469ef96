"""Reordering, dropping and duplicating the rows of a KV cache, where that is known to be right.

``reorder_cache`` is silently wrong for a model that keeps state outside the cache's layers, or
whose rows affect each other. So it is called only for the types named here, and the tests run
every one of them against the model's uncached logits.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import cache_utils

from pydecode.hf._architecture import Architecture, _rope

CAUSAL_TYPES = frozenset(
    {
        "bloom",
        "cohere",
        "cohere2",
        "falcon",
        "gemma",
        "gemma2",
        "gemma3_text",
        "glm4",
        "gpt2",
        "gpt_bigcode",
        "gpt_neo",
        "gpt_neox",
        "gpt_oss",
        "gptj",
        "granite",
        "llama",
        "mistral",
        "mixtral",
        "olmo",
        "olmo2",
        "olmo3",
        "opt",
        "phi",
        "phi3",
        "qwen2",
        "qwen2_moe",
        "qwen3",
        "qwen3_moe",
        "smollm3",
        "stablelm",
        "starcoder2",
    }
)
ENCODER_DECODER_TYPES = frozenset({"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5"})
# Their rows may be repeated after the prefill, but keep their places from then on.
REPEATABLE_TYPES = frozenset({"llava", "qwen2_vl", "whisper"})

_LAYER_TYPES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def model_is_covered(architecture: Architecture) -> bool:
    """Say whether a model's rows may be padded, added and dropped without changing each other."""
    return _is_among(architecture.inner, _text_types(architecture.inner)) and (
        architecture.rope_switch is None
    )


def rows_can_repeat(model: Any) -> bool:
    """Say whether copies of a row may join a batch after its prefill."""
    return _is_among(model, _text_types(model) | REPEATABLE_TYPES)


def rows_can_leave(model: Any) -> bool:
    """Say whether rows may be dropped without changing the others, at any length."""
    # These kinds of RoPE choose their frequencies by the batch's longest row.
    return _is_among(model, _text_types(model)) and (
        _rope(model.config)[0] not in ("dynamic", "longrope")
    )


def _text_types(model: Any) -> frozenset[str]:
    return ENCODER_DECODER_TYPES if model.config.is_encoder_decoder else CAUSAL_TYPES


def _is_among(model: Any, types: frozenset[str]) -> bool:
    # Subclasses and remote code reuse these names for other computations.
    is_stock = type(model).__module__.startswith("transformers.models.")
    return is_stock and model.config.model_type in types


def cache_is_covered(cache: Any) -> bool:
    """Say whether `gather_rows` moves all that a cache holds."""
    if type(cache) is cache_utils.EncoderDecoderCache:
        parts = (cache.self_attention_cache, cache.cross_attention_cache)
        return all(map(cache_is_covered, parts))
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer) in _LAYER_TYPES for layer in cache.layers
    )


def gather_rows(cache: Any, parents: torch.Tensor, *, same_prompts: bool = False) -> None:
    """Make row r of a covered cache what row ``parents[r]`` was.

    `same_prompts` promises that each row keeps its prompt, as when beams swap places. The
    cross-attention of an encoder-decoder model depends on nothing else, so it is not copied.
    """
    if same_prompts and type(cache) is cache_utils.EncoderDecoderCache:
        cache = cache.self_attention_cache
    cache.reorder_cache(parents)


def gather_newest(cache: Any, parents: torch.Tensor, count: int) -> None:
    """Do `gather_rows` for rows that equal their parents in all but the last `count` positions.

    Beams share their prompt, which is often most of the cache, so that part need not move.
    """
    if type(cache) is cache_utils.EncoderDecoderCache:
        cache = cache.self_attention_cache
    for layer in cache.layers:
        if count and layer.get_seq_length():
            for states in (layer.keys, layer.values):
                newest = states[..., -count:, :]
                newest.copy_(newest[parents.to(states.device)])
