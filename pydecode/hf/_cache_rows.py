"""Reordering, dropping and duplicating the rows of a KV cache, where that is known to be right.

``reorder_cache`` is silently wrong for a model that keeps state outside the cache's layers, or
whose rows affect each other. So it is called only for the types named here, and the tests run
every one of them against the model's uncached logits.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import cache_utils

from pydecode.hf._architecture import Architecture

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

_LAYER_TYPES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def model_is_covered(architecture: Architecture) -> bool:
    """Say whether a model's rows may be padded, added and dropped without changing each other."""
    model = architecture.inner
    types = ENCODER_DECODER_TYPES if architecture.is_encoder_decoder else CAUSAL_TYPES
    return (
        model.config.model_type in types
        # Subclasses and remote code reuse these names for other computations.
        and type(model).__module__.startswith("transformers.models.")
        and architecture.rope_switch is None
    )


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
