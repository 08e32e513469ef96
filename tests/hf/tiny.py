"""Tiny random models of real architectures, and the logits that they give with no cache."""

import torch
import transformers

VOCAB = 61
CONTEXT = 48

# Each architecture takes the sizes that it has a name for.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "word_embed_proj_dim", "lru_width"], 32),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "moe_intermediate_size"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv"], 8),
    **dict.fromkeys(["sliding_window", "window_size", "attention_window_size"], 4),
    **dict.fromkeys(["initializer_range", "init_std"], 0.3),
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    "max_position_embeddings": CONTEXT,
    "vocab_size": VOCAB,
    "decoder_vocab_size": VOCAB,
}
SPECIAL_IDS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
PECULIAR = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 512,
        "final_logit_softcapping": 30.0,
    },
    "lfm2": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def tiny_model(model_type, **overrides):
    defaults = transformers.AutoConfig.for_model(model_type)
    stored = defaults.to_dict()
    names = {name: defaults.attribute_map.get(name, name) for name in SIZES}
    settings = {names[name]: size for name, size in SIZES.items() if names[name] in stored}
    settings |= SPECIAL_IDS
    loader = transformers.AutoModelForCausalLM
    if defaults.is_encoder_decoder:
        settings["decoder_start_token_id"] = 3
        loader = transformers.AutoModelForSeq2SeqLM
    settings |= PECULIAR.get(model_type, {}) | overrides
    torch.manual_seed(0)
    return loader.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()


def uncached_logits(model, prompt, generated):
    """Return the next logits of one row, with no cache, no padding and no other row."""
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            decoded = torch.tensor([[model.config.decoder_start_token_id, *generated]])
            output = model(torch.tensor([prompt]), decoder_input_ids=decoded, use_cache=False)
        else:
            output = model(torch.tensor([prompt + generated]), use_cache=False)
    return output.logits[0, -1]


def record_calls(model):
    """Return a list that gets the shape of the decoder's input at each call of the model."""
    shapes = []

    def record(module, args, kwargs):
        if not args:  # only `uncached_logits` passes ids by position
            shapes.append(tuple(kwargs.get("decoder_input_ids", kwargs.get("input_ids")).shape))

    model.register_forward_pre_hook(record, with_kwargs=True)
    return shapes
