"""What is known of a model, short of running it, that bears on how it may be run.

Padding rows, or moving them in the cache, is silently wrong for a model that keeps state outside
the cache's layers, or whose rows affect each other. So it is done only for the types named here,
and the tests run every one of them against the model's uncached logits. Packing is decided by a
probe instead, and here only by what starts at a length that no probe reaches.
"""

import enum
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import cache_utils

from pydecode.hf import _internals
from pydecode.hf._internals import ALL_CACHE_NAMES, Feed
from pydecode.hf._model.architecture import Architecture, rope_of
from pydecode.hf._model.attention import NO_WINDOW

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
_PACKED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *ALL_CACHE_NAMES}
_LAYER_TYPES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# Settings with which a token's logits depend on the length of its row, past some length.
_BY_LENGTH = re.compile(r"attn_temperature_tuning|index_topk|attention_chunk_size")
_BY_LONGEST_ROW = ("dynamic", "longrope")
_NOISE = re.compile(r"drop|jitter|noise")
_LIBRARIES = ("torch.nn.", "transformers.", "peft.tuners.lora.")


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
        return by_rope.get(rope_of(config)[0] or "", Freedom.FULL)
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
        type(layer) in _LAYER_TYPES for layer in cache.layers
    )


def is_watched(model: torch.nn.Module) -> bool:
    """Say whether other code sees the model's rows, as activation hooks and mixed adapters do."""
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        return True
    return any(map(_has_hooks, model.modules()))


def _has_hooks(module: torch.nn.Module) -> bool:
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for hook in hooks.values()
    )


def twin_obstacle(outer: Any, model: Any) -> str | None:
    """Say why calls must go through the model's own modules, if they must. `outer` wraps it."""
    if hasattr(outer, "_orig_mod"):
        return "it is compiled"
    for adapter in getattr(outer, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter looks at the whole input"
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return "all modules have a hook"
    for name, module in outer.named_modules():
        if _has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl:
            return f"{name or 'it'} has a hook, or a replaced forward"
    for name, module in model.named_modules():
        is_linear = hasattr(module, "in_features") and not module._modules  # a quantised one
        if not (type(module).forward.__module__.startswith(_LIBRARIES) or is_linear):
            return (
                f"{name or 'it'} is a {type(module).__name__}, whose forward is not transformers'"
            )
        if module.training and _is_noisy(module):
            return "it is in training mode, with dropout"
    return None


def _is_noisy(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if _NOISE.search(name))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def packing_obstacle(architecture: Architecture) -> str | None:
    """Say why a model cannot be packed, if its config or its signature shows that."""
    config = architecture.inner.config.get_text_config(decoder=True)
    if architecture.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if "position_ids" not in architecture.parameters:
        return "it takes no position_ids"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for part in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := part.get("rope_type", part.get("type"))) in _BY_LONGEST_ROW:
            return f"its {kind} RoPE follows the longest row"
    for name, value in vars(config).items():
        if value and _BY_LENGTH.search(name):
            return f"its {name} acts only in long rows"
    return None


def call_obstacle(feed: Feed, given: Mapping[str, Any], ids: torch.Tensor) -> str | None:
    """Say why a call of ``generate()`` needs transformers' own batch, if it does."""
    model, config, inputs = feed.model, feed.config, feed.inputs
    if config.return_dict_in_generate or any(given.get(n) is not None for n in ALL_CACHE_NAMES):
        return "the call takes or returns a cache"
    if not config.use_cache or config.cache_implementation not in (None, "dynamic"):
        return "the call says which cache to use"
    if config.prefill_chunk_size or config.output_attentions or config.output_hidden_states:
        return "the call says how to run the model"
    if is_watched(model) or not _internals.prepares_as_released(model):
        return "other code prepares the model's inputs"
    for name, value in inputs.items():
        if not (value is None or name in _PACKED_INPUTS or (type(value) is dict and not value)):
            return f"the call has {name}"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = torch.ones_like(ids) if mask is None else mask
    if mask.shape != ids.shape or not ids.numel():
        return "the mask does not fit the ids"
    counted = (mask != 0).cumsum(dim=1)
    if not (torch.equal(counted > 0, mask != 0) and mask[:, -1].all() and (ids >= 0).all()):
        return "the prompts are not padded on the left alone"
    if positions is not None and (
        positions.shape != ids.shape or ((positions != counted - 1) & (counted > 0)).any()
    ):
        return "the call has position_ids of its own"
    return None


def cache_windows(model: Any) -> set[int]:
    """Return how many positions each layer of a model's cache keeps. 0 stands for other state."""
    layers = cache_utils.DynamicCache(config=model.config).layers
    sizes = (
        getattr(one, "sliding_window", NO_WINDOW) * (type(one) in _LAYER_TYPES) for one in layers
    )
    return set(sizes) or {NO_WINDOW}


def coarsest_dtype(model: Any) -> Any:
    """Return the type whose rounding a model's logits show."""
    device = model.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else model.dtype


def structure_of(model: Any) -> Any:
    """Return a value that changes when more of a model changes than the values of its weights."""
    modules = [(type(module).forward, module.training) for module in model.modules()]
    return modules, repr(vars(model.config)), coarsest_dtype(model), model.device
