"""What keeps a model's rows from a batch, or from padding, that no short probe would show."""

import re
from typing import Any

from pydecode.hf._model.architecture import Architecture, rope_scalings

# From the length that one of these gives, a model picks or scales keys by their column in the
# batch, which padding shifts.
_LENGTH_SETTINGS = re.compile(
    r"index(er)?_(topk|budget)|attention_chunk_size|attn_chunk_length|keep_window_size"
    r"|floor_scale|scaling_n_floor|sparse_block_size|moba_chunk_size"
)
# Code from elsewhere may have such a length under any name. Those that are known are no shorter.
_PADDED_WIDTH_OF_UNKNOWN_CODE = 2048


def _settings(architecture: Architecture) -> dict[str, Any]:
    """Return the settings of the model's text side that are switched on."""
    config = architecture.inner.config
    if not architecture.is_encoder_decoder:
        config = config.get_text_config(decoder=True)
    plain_types = (int, float, str, list, tuple, dict)
    return {
        name: value
        for name, value in vars(config).items()
        if isinstance(value, plain_types) and value
    }


def sharing_obstacle(architecture: Architecture) -> str | None:
    """Say why rows may affect each other in a batch that is larger than the probe's."""
    for name in _settings(architecture):
        if "capacity" in name:
            return f"its {name} may let rows compete for experts"
    return None


def padding_obstacle(architecture: Architecture) -> str | None:
    """Say why padding may change a row's logits at any length, though the probe's rows hide it."""
    adapter = getattr(architecture.model, "active_peft_config", None)
    if adapter is not None and adapter.is_prompt_learning:
        return "its adapter puts tokens before the padding"
    for name in _settings(architecture):
        if "compress" in name and "index" not in name:  # an indexer has a length setting
            return f"padding would shift the blocks of its {name}"
    return None


def has_block_sparse_encoder(architecture: Architecture) -> bool:
    """Say whether it has BigBird's encoder, which a short row makes dense for good."""
    attention_type = _settings(architecture).get("attention_type")
    return architecture.inner.config.model_type == "bigbird_pegasus" and (
        architecture.is_encoder_decoder and attention_type == "block_sparse"
    )


def widest_padded(architecture: Architecture) -> tuple[int, str] | None:
    """Return the width past which padding may change a row's logits, and what sets it."""
    limits = [
        (value - 1, f"its {name}")
        for name, value in _settings(architecture).items()
        if _LENGTH_SETTINGS.search(name) and isinstance(value, int) and value > 0
    ]
    if architecture.rope_switch is not None:
        limits.append((architecture.rope_switch, "its LongRoPE"))
    if not type(architecture.inner).__module__.startswith(("transformers.models.", "peft.")):
        limits.append((_PADDED_WIDTH_OF_UNKNOWN_CODE, "code that is not transformers'"))
    return min(limits, default=None)


def may_keep_state(architecture: Architecture) -> bool:
    """Say whether a call may leave state in the modules, though the probe's calls leave none."""
    config = architecture.inner.config
    is_multimodal = not architecture.is_encoder_decoder and config.get_text_config() is not config
    follows_length = any(rope.kind in ("dynamic", "longrope") for rope in rope_scalings(config))
    return is_multimodal or follows_length or architecture.has_state_in_modules
