"""A tiny model of each causal type that transformers has, where the usual sizes make one."""

import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.hf.tiny import PECULIAR, SIZES, SPECIAL_IDS, uncached_logits

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_WEIGHTS = 3_000_000
# Whatever starts at a length starts within the tests' rows.
_SIZES = {
    **SIZES,
    **dict.fromkeys(["attention_chunk_size", "index_topk", "keep_window_size", "floor_scale"], 4),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim", "qk_nope_head_dim"], 8),
    **dict.fromkeys(["n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["mamba_d_state", "state_size", "mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["intermediate_size_mlp", "expert_ffn_hidden_size", "ffn_hidden_size"], 48),
    **dict.fromkeys(["vocab_size_per_layer_input"], SIZES["vocab_size"]),
    **dict.fromkeys(["hidden_size_per_layer_input", "qk_rope_head_dim"], 8),
    "num_hidden_layers": 4,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "is_decoder": True,
    "use_mamba_kernels": False,
}


def _shrunk(defaults):
    stored = defaults.to_dict()
    names = {name: defaults.attribute_map.get(name, name) for name in _SIZES}
    settings = {names[name]: size for name, size in _SIZES.items() if names[name] in stored}
    if "kv_lora_rank" in stored:  # latent attention has no groups of heads
        settings["num_key_value_heads"] = _SIZES["num_attention_heads"]
    if "llama_4_scaling_beta" in (rope := stored.get("rope_parameters") or {}):
        settings["rope_parameters"] = rope | {"original_max_position_embeddings": 4}
    for name in defaults.sub_configs:
        if (inner := getattr(defaults, name, None)) is not None:
            settings[name] = _shrunk(inner) | {"model_type": inner.model_type}
    return settings | SPECIAL_IDS


def tiny_or_none(model_type):
    """Return None where transformers itself cannot build or run the type at these sizes."""
    build = transformers.AutoModelForCausalLM.from_config
    try:
        with warnings.catch_warnings(action="ignore"):
            settings = _shrunk(transformers.AutoConfig.for_model(model_type))
            if model_type in PECULIAR:
                settings |= {"num_hidden_layers": 2} | PECULIAR[model_type]
            if model_type == "qwen2_moe" and transformers.__version__.startswith("4."):
                # There its mask and its cache disagree, so generate() has other logits too.
                settings["use_sliding_window"] = False
            config = transformers.AutoConfig.for_model(model_type, **settings)
            with torch.device("meta"):
                if build(config).num_parameters() > _MOST_WEIGHTS:
                    return None
            torch.manual_seed(0)
            model = build(config, dtype=torch.float32).eval()
            works = model.can_generate() and uncached_logits(model, [5] * 9, []).isfinite().any()
    except Exception:
        return None
    # Its many loops over the same layers magnify float32's rounding.
    return None if not works else model.double() if model_type == "hrm_text" else model
