"""What a model's rows may do in a padded batch.

Padding rows, or moving them in the cache, is silently wrong for a model that keeps state outside
the cache's layers, or whose rows affect each other. So it is done only for the types named here,
and the tests run every one of them against the model's uncached logits.
"""

import enum
from collections.abc import Mapping
from typing import Any

import torch
from transformers import cache_utils

from pydecode.hf._internals import ALL_CACHE_NAMES, Feed
from pydecode.hf._model.architecture import ropes_of

CAUSAL_TYPES = {
    *("bloom", "cohere", "cohere2", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2"),
    *("gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral"),
    *("mixtral", "olmo", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3", "stablelm", "starcoder2"),
}
ENCODER_DECODER_TYPES = {"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5"}
REPEATABLE_TYPES = {"llava", "qwen2_vl", "whisper"}

# The inputs of generate() whose rows can follow the cache's, and those that have no rows.
ROW_INPUTS = {
    *("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids"),
    *("inputs_embeds", "encoder_outputs"),
}
_KNOWN_INPUTS = {*ROW_INPUTS, "cache_position", *ALL_CACHE_NAMES}
LAYER_TYPES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Freedom(enum.IntEnum):
    """What a batch's rows may do without changing each other. Each level includes the earlier."""

    NONE = 0
    REPEAT = 1  # after the prefill; from then on they swap places only with their own copies
    WITHIN_CONTEXT = 2  # be padded, fork and leave, while none outgrows the context
    FULL = 3


def freedom_of(model: Any) -> Freedom:
    """Return what is known of a model."""
    config = model.config
    # Subclasses and remote code reuse the types' names for other computations.
    if not type(model).__module__.startswith("transformers.models."):
        return Freedom.NONE
    if config.model_type in (ENCODER_DECODER_TYPES if config.is_encoder_decoder else CAUSAL_TYPES):
        # These kinds of RoPE choose their frequencies by the batch's longest row.
        by_rope = {"longrope": Freedom.REPEAT, "dynamic": Freedom.WITHIN_CONTEXT}
        return by_rope.get(ropes_of(config)[0][0] or "", Freedom.FULL)
    return Freedom.REPEAT if config.model_type in REPEATABLE_TYPES else Freedom.NONE


def can_pad(model: Any) -> bool:
    """Say whether prompts of any lengths may share a batch, or each must run by itself."""
    return freedom_of(model) >= Freedom.WITHIN_CONTEXT


def freedom_in_generate(feed: Feed, given: Mapping[str, Any]) -> Freedom:
    """Return what is left of it in a call. `given` holds its inputs before they got a cache."""
    model, config = feed.model, feed.config
    if not (
        cache_is_covered(feed.cache)
        and config.cache_implementation in (None, "dynamic")
        and all(given.get(name) is None for name in ALL_CACHE_NAMES)
        and not (config.output_attentions or config.output_hidden_states)
        and not (config.token_healing or config.prefill_chunk_size)
        and not model.training  # dropout gives each row its own noise
        and not is_watched(model)
    ):
        return Freedom.NONE
    others = (value for name, value in feed.inputs.items() if name not in _KNOWN_INPUTS)
    # A cache that is returned has a row for each sequence.
    can_follow = not config.return_dict_in_generate and all(
        isinstance(value, int | float | str | None) for value in others
    )
    return min(freedom_of(model), Freedom.FULL if can_follow else Freedom.REPEAT)


def cache_is_covered(cache: Any) -> bool:
    """Say whether moving the rows of a cache's layers moves all that it holds."""
    if type(cache) is cache_utils.EncoderDecoderCache:
        parts = (cache.self_attention_cache, cache.cross_attention_cache)
        return all(map(cache_is_covered, parts))
    return type(cache) is cache_utils.DynamicCache and all(
        type(layer) in LAYER_TYPES for layer in cache.layers
    )


def is_watched(model: torch.nn.Module) -> bool:
    """Say whether other code sees the model's rows, as activation hooks and mixed adapters do."""
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        return True
    return any(map(has_hooks, model.modules()))


def has_hooks(module: torch.nn.Module) -> bool:
    """Say whether a module has a hook that is not transformers' own."""
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for hook in hooks.values()
    )
