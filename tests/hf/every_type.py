"""A tiny model of each causal type that transformers has."""

import copy
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.hf.tiny import PECULIAR, SIZES, SPECIAL_IDS, VOCAB, uncached_logits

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
    **dict.fromkeys(["swa_head_dim", "index_head_dim", "indexer_head_dim", "ssm_state_size"], 8),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_head_dim", "mamba_d_head"], 8),
    **dict.fromkeys(["linear_num_value_heads", "swa_num_attention_heads"], 4),
    **dict.fromkeys(["linear_num_key_heads", "swa_num_key_value_heads"], 2),
    "mamba_d_ssm": 64,
    "num_hidden_layers": 4,
    "use_sliding_window": True,
    "max_window_layers": 2,
    "is_decoder": True,
    "use_mamba_kernels": False,
}
_INKLING = {"unpadded_vocab_size": VOCAB, "sliding_window_size": 4}
# What some types need besides those sizes, also where they are part of another type's config.
EXTRA_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "cpmant": {"dim_ff": 48, "dim_head": 8},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dory": {"n_input_layers": 2, "n_output_layers": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_output_size": 32},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "dots3_note_vision_encoder": {
        "pyramid_num_routed": [-1, 4, 4, 4],
        "adapter_out_dim": 32,
        "adapter_in_dim": 32,
    },
    "ergo": {"first_dense_intermediate_size": 48, "shared_intermediate_size": 48},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "inkling2_loop_text": {
        **_INKLING,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling2_text": _INKLING,
    "kimi_linear": {"linear_num_heads": 4, "linear_head_dim": 32, "num_experts_per_token": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2, "moe_topk": 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "phi4_multimodal_audio": {"num_blocks": 1, "nemo_conv_channels": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds": False},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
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
    return settings | SPECIAL_IDS | EXTRA_SETTINGS.get(defaults.model_type, {})


def tiny_config(model_type):
    settings = _shrunk(transformers.AutoConfig.for_model(model_type))
    if model_type in PECULIAR:
        settings |= {"num_hidden_layers": 2} | PECULIAR[model_type]
    if model_type == "qwen2_moe" and transformers.__version__.startswith("4."):
        # There its mask and its cache disagree, so generate() has other logits too.
        settings["use_sliding_window"] = False
    if model_type == "gemma3n_text" and transformers.__version__.startswith("4."):
        # There only a pass with a cache shares keys and values, so the uncached logits are wrong.
        settings["num_kv_shared_layers"] = 0
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))


def tiny_model_of_type(model_type):
    """Build a model and try it, with transformers alone. Whatever goes wrong is raised."""
    build = transformers.AutoModelForCausalLM.from_config
    with warnings.catch_warnings(action="ignore"):
        config = tiny_config(model_type)
        with torch.device("meta"):
            weights = build(config).num_parameters()
        assert weights <= _MOST_WEIGHTS, f"it still has {weights:,} weights"
        torch.manual_seed(0)
        model = build(config, dtype=torch.float32).eval()
        assert model.can_generate(), "it cannot generate"
        assert uncached_logits(model, [5] * 9, []).isfinite().any(), "it has no finite logit"
    # Its many loops over the same layers magnify float32's rounding.
    return model.double() if model_type == "hrm_text" else model
