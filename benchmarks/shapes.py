"""Models with random weights in published shapes, which need no download.

model = shapes.build("Qwen3.5-0.8B", "bfloat16", layers=4)
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

LARGE = 2**20  # A tensor of this many weights is copied from the noise. Drawing it would be slow.
NOISE_LENGTH = 2**22 - 3  # A prime above any vocabulary, so no two rows of a matrix are equal.
WEIGHT_STD = 0.02
CONVOLUTION_STD = 0.5  # Three or four such taps keep the size of their input.
# A recurrence's time step. With transformers' 1.3 for Qwen 3.5, decays would reach denormals.
TIME_STEP = 0.01
ROW_SHIFT = 16  # How far apart the rows of an overlapping table start.


@dataclass(frozen=True)
class Shape:
    """A published model. `settings(layers)` gives what differs from its config's defaults."""

    model_type: str
    layers: int
    settings: Callable[[int], dict]


def _smollm2(layers: int) -> dict:
    return {
        "vocab_size": 49_152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    }


def _qwen3_5(layers: int) -> dict:
    """Three layers of the gated delta rule come before each one of attention."""
    return {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "tie_word_embeddings": True,
    }


def _gemma4(layers: int) -> dict:
    """Every fifth layer has full attention. The last 20 of 35 use earlier layers' KV cache.

    Fewer layers keep that share, once there is a layer of each type to take the KV cache from.
    """
    period = 5
    with_kv_cache = max(period, round(layers * 15 / 35))
    is_full = [(index + 1) % period == 0 or index + 1 == layers for index in range(layers)]
    return {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "layer_types": ["full_attention" if full else "sliding_attention" for full in is_full],
        "num_kv_shared_layers": max(layers - with_kv_cache, 0),
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    }


def _lfm2(layers: int) -> dict:
    return {
        "hidden_size": 1024,
        "intermediate_size": 6656,  # of which the model makes 4,608
        "num_attention_heads": 16,
        "full_attn_idxs": [index for index in (2, 5, 8, 10, 12, 14) if index < layers],
    }


def _falcon_mamba(layers: int) -> dict:
    return {"vocab_size": 65_024, "hidden_size": 4096, "tie_word_embeddings": False}


def _qwen3_moe(layers: int) -> dict:
    return {
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    }


def _mamba2(layers: int) -> dict:
    return {
        "vocab_size": 50_288,
        "hidden_size": 768,
        "num_heads": 24,
        "n_groups": 1,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "SmolLM2-360M": Shape("llama", 32, _smollm2),
    "Qwen3.5-0.8B": Shape("qwen3_5_text", 24, _qwen3_5),
    "Gemma 4 E2B": Shape("gemma4_text", 35, _gemma4),
    "LFM2-350M": Shape("lfm2", 16, _lfm2),
    "Falcon-Mamba-7B": Shape("falcon_mamba", 64, _falcon_mamba),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 48, _qwen3_moe),
    "Mamba2-130M": Shape("mamba2", 24, _mamba2),
}


def lacking(name: str) -> str | None:
    """Say what must be installed before a shape can be built."""
    import transformers

    # Before version 5, `initialize_weights` leaves the buffers of RoPE unset.
    is_too_old = transformers.__version__.startswith("4.")
    if is_too_old or SHAPES[name].model_type not in transformers.CONFIG_MAPPING:
        return "needs a newer transformers"
    return None


def label(name: str, layers: int | None) -> str:
    """Name a shape, with its number of layers if it has fewer than the published model."""
    return f"{name}, {layers} of {SHAPES[name].layers} layers" if layers else name


def config(name: str, layers: int | None = None):
    """Return the config of one of `SHAPES`, by default with all its layers."""
    import transformers

    shape = SHAPES[name]
    layers = layers or shape.layers
    return transformers.AutoConfig.for_model(
        shape.model_type, num_hidden_layers=layers, **shape.settings(layers)
    )


def build(name: str, dtype: str = "float32", *, layers: int | None = None, device: str = "cpu"):
    """Return one of `SHAPES` with seeded weights, in about the time that it takes to write them."""
    import torch
    import transformers

    if lack := lacking(name):
        raise ImportError(f"{name} {lack} than {transformers.__version__}.")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config(name, layers), dtype=getattr(torch, dtype)
        )
    model.to_empty(device=device)
    model.tie_weights()
    torch.manual_seed(0)
    with torch.no_grad():
        _fill_large_weights(model)
        for module in model.modules():
            module._is_hf_initialized = False
        model.initialize_weights()  # the small weights and the buffers
        _set_recurrences(model)
    return model.eval()


def _fill_large_weights(model) -> None:
    import torch

    noise = torch.randn(NOISE_LENGTH).mul_(WEIGHT_STD).to(model.device, model.dtype)
    rng = random.Random(0)
    for name, weight in model.named_parameters():
        if weight.numel() < LARGE:
            continue
        if "embed_tokens_per_layer" in name and weight.is_cpu:
            # Gemma's table is only looked up, and would double the model's memory.
            rows, width = weight.shape
            values = weight.new_empty(rows * ROW_SHIFT + width)
            weight.data = values.as_strided((rows, width), (ROW_SHIFT, 1))
        else:
            values = weight.view(-1)
        shifted = noise.roll(rng.randrange(NOISE_LENGTH))
        for part in values.split(NOISE_LENGTH):
            part.copy_(shifted[: len(part)])
        weight._is_hf_initialized = True


def _set_recurrences(model) -> None:
    """Let earlier tokens count in convolutions and recurrences, as they do in a trained model."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            module.weight.normal_(std=CONVOLUTION_STD)
        if hasattr(module, "dt_bias"):
            module.dt_bias.fill_(math.log(math.expm1(TIME_STEP)))  # the inverse of softplus
