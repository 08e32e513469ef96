"""When the model may run on fewer rows than transformers would give it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.generation.utils import ALL_CACHE_NAMES

from pydecode.hf import _cache_rows

# The inputs whose rows can follow the cache's, and those that have no rows.
ROW_INPUTS = frozenset(
    {
        *("attention_mask", "decoder_attention_mask", "position_ids", "token_type_ids"),
        *("inputs_embeds", "encoder_outputs"),
    }
)
_SHARED_INPUTS = frozenset({"cache_position", *ALL_CACHE_NAMES})


def can_share_prefill(model: Any, config: Any, cache: Any, given: Mapping[str, Any]) -> bool:
    """Say whether a prompt may run once for its beams or samples.

    `given` holds the model's inputs before transformers added a cache.
    """
    return (
        _cache_rows.rows_can_repeat(model)
        and _cache_rows.cache_is_covered(cache)
        and config.cache_implementation in (None, "dynamic")
        and all(given.get(name) is None for name in ALL_CACHE_NAMES)
        and not (config.output_attentions or config.output_hidden_states)
        and not (config.token_healing or config.prefill_chunk_size)
        and not model.training  # dropout gives each row its own noise
        and not _is_watched(model)
    )


def can_drop_rows(model: Any, config: Any, inputs: Mapping[str, Any]) -> bool:
    """Say whether finished rows may leave a batch whose prefill could be shared."""
    return (
        _cache_rows.rows_can_leave(model)
        # The cache that is returned has a row for each sequence.
        and not config.return_dict_in_generate
        and all(
            name in ROW_INPUTS | _SHARED_INPUTS or isinstance(value, int | float | str | None)
            for name, value in inputs.items()
        )
    )


def _is_watched(model: torch.nn.Module) -> bool:
    """Say whether other code sees the model's rows, as activation hooks and mixed adapters do."""
    if getattr(model.prepare_inputs_for_generation, "__self__", None) is not model:
        return True
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for module in model.modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for hook in hooks.values()
    )
