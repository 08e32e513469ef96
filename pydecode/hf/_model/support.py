"""Which models' rows are independent of each other in a padded batch.

Padding rows, or moving them in the KV cache, is silently wrong for a model that keeps state outside
the cache's layers, or whose rows affect each other. So it is done only for the types named here,
and the tests run every one of them against the model's uncached logits.
"""

import enum
from collections.abc import Mapping
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel, cache_utils

from pydecode.hf._internals import ALL_CACHE_NAMES, StockStepper
from pydecode.hf._model.architecture import rope_scalings

CAUSAL_TYPES = {
    *("bloom", "cohere", "cohere2", "falcon", "gemma", "gemma2", "gemma3_text", "glm4", "gpt2"),
    *("gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granite", "llama", "mistral"),
    *("mixtral", "olmo", "olmo2", "olmo3", "opt", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3", "stablelm", "starcoder2"),
}
ENCODER_DECODER_TYPES = {"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5"}
REPEATABLE_TYPES = {"llava", "qwen2_vl", "whisper"}

# The inputs of generate() that have a row for each sequence, and can be gathered as the cache is.
ROW_INPUTS = {
    *("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids"),
    *("inputs_embeds", "encoder_outputs"),
}
_KNOWN_INPUTS = {*ROW_INPUTS, "cache_position", *ALL_CACHE_NAMES}
# The layers of transformers' cache that hold keys and values, and nothing else.
KV_LAYER_CLASSES = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class RowIndependence(enum.IntEnum):
    """What a batch's rows may do without changing each other. Each level includes the earlier."""

    NONE = 0
    # Share one prefill among a prompt's copies, and then swap places only with those copies.
    REPEAT = 1
    # Be padded, fork and leave, as long as none outgrows the context.
    WITHIN_CONTEXT = 2
    FULL = 3


def row_independence(model: PreTrainedModel) -> RowIndependence:
    """Return how independent the rows of a model are known to be."""
    config = model.config
    # Subclasses and remote code reuse the types' names for other computations.
    if not type(model).__module__.startswith("transformers.models."):
        return RowIndependence.NONE
    tested_types = ENCODER_DECODER_TYPES if config.is_encoder_decoder else CAUSAL_TYPES
    if config.model_type in tested_types:
        # Two kinds of RoPE choose their frequencies by the batch's longest row.
        rope_kind = rope_scalings(config)[0].kind
        if rope_kind == "longrope":
            return RowIndependence.REPEAT
        if rope_kind == "dynamic":
            return RowIndependence.WITHIN_CONTEXT
        return RowIndependence.FULL
    if config.model_type in REPEATABLE_TYPES:
        return RowIndependence.REPEAT
    return RowIndependence.NONE


def can_pad(model: PreTrainedModel) -> bool:
    """Say whether prompts of any lengths may share a batch, or each must run by itself."""
    return row_independence(model) >= RowIndependence.WITHIN_CONTEXT


def row_independence_in_generate(
    stepper: StockStepper, user_inputs: Mapping[str, Any]
) -> RowIndependence:
    """Return how much of a model's `row_independence` a call of ``generate()`` leaves.

    `user_inputs` are the model's inputs before transformers added a cache to them.
    """
    model, config = stepper.model, stepper.config
    needs_stock_batch = (
        not cache_is_covered(stepper.cache)
        or config.cache_implementation not in (None, "dynamic")
        or has_cache(user_inputs)
        or config.output_attentions
        or config.output_hidden_states
        or config.token_healing
        or config.prefill_chunk_size
        or model.training  # dropout gives each row its own noise
        or is_watched(model)
    )
    if needs_stock_batch:
        return RowIndependence.NONE
    # An unknown input may have rows, which would not follow those of the cache.
    has_unknown_rows = any(
        name not in _KNOWN_INPUTS and not isinstance(value, int | float | str | None)
        for name, value in stepper.inputs.items()
    )
    # A cache that is returned must have a row for each sequence.
    if has_unknown_rows or config.return_dict_in_generate:
        return min(row_independence(model), RowIndependence.REPEAT)
    return row_independence(model)


def has_cache(inputs: Mapping[str, object]) -> bool:
    """Say whether a model's inputs include a cache, under any of its names."""
    return any(inputs.get(name) is not None for name in ALL_CACHE_NAMES)


def cache_is_covered(cache: object) -> bool:
    """Say whether moving the rows of a cache's layers moves all that it holds."""
    if type(cache) is cache_utils.EncoderDecoderCache:
        parts = (cache.self_attention_cache, cache.cross_attention_cache)
        return all(map(cache_is_covered, parts))
    if type(cache) is not cache_utils.DynamicCache:
        return False
    return all(type(layer) in KV_LAYER_CLASSES for layer in cache.layers)


def is_watched(model: Module) -> bool:
    """Say whether other code sees the model's rows, as activation hooks and mixed adapters do."""
    prepares_own_inputs = getattr(model.prepare_inputs_for_generation, "__self__", None) is model
    return not prepares_own_inputs or any(map(has_hooks, model.modules()))


def has_hooks(module: Module) -> bool:
    """Say whether a module has a forward hook or pre-hook that is not transformers' own."""
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if not getattr(hook, "__module__", "").startswith("transformers."):
            return True
    return False
