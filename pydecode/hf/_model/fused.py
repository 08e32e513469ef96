"""Common decoder-only models, with all their layers in one call of the core.

On few rows, Python and torch's small operations would take much of a step. The residual stream is
in float32, so in half precision the logits are closer to the exact ones than the layers' own.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pydecode import _core
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model import obstacles
from pydecode.hf._model.cache_pool import CachePool, PoolShape
from pydecode.hf._model.stack import (
    UNKNOWN_STACK_ERRORS,
    Attention,
    CannotFuseError,
    Context,
    ModelFile,
    Norm,
    Sublayer,
    activation_of,
    linear_of,
    linears_of,
    norm_of,
    require_plain_dropouts,
)
from pydecode.hf._model.tensors import as_array, as_tensor

# The functions in a model's file whose work the core does.
_FUNCTIONS = (
    *("apply_rotary_pos_emb", "rotate_half"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)
# A rotary embedding gives its angles in the dtype of its input, of which it reads nothing else.
_IN_FLOAT32 = torch.empty(0, dtype=torch.float32, device="cpu")


class _Layer(NamedTuple):
    """A decoder layer."""

    attention_module: Module
    attention: Sublayer
    feed_forward: Sublayer


class FusedDecoder:
    """All that a packed twin does between its tokens and its output layer.

    Attributes
    ----------
    windows
        How many positions each layer's attention sees.
    """

    def __init__(self, layers: list[_Layer], final_norm: Norm) -> None:
        self._pool_shapes = []
        self.windows = []
        sublayers = []
        for layer in layers:
            attention = layer.attention.attention
            assert attention is not None
            shape = PoolShape(
                layer.attention_module, attention.kv_heads, attention.head_dim, attention.window
            )
            self._pool_shapes.append(shape)
            self.windows.append(attention.window)
            sublayers += [layer.attention, layer.feed_forward]
        is_post_norm = False
        self._stack = _core.Stack(tuple(sublayers), final_norm, is_post_norm)

    def read(self, packed: PackedInput, pool: CachePool) -> Tensor:
        """Write the tokens' slots, and return the final states: ``[1, wanted, width]``."""
        input_ids = torch.from_numpy(packed.tokens.astype(np.int64)[None])
        position_ids = torch.from_numpy(packed.positions.astype(np.int64)[None])
        embeddings = self._embed(input_ids, position_ids)
        states = self._stack.run(
            as_array(embeddings)[0],
            packed.positions,
            Context(packed.slots, packed.starts, last_seen=packed.positions),
            pool.arrays(self._pool_shapes, embeddings.dtype),
            packed.wanted.astype(np.int32),
            torch.get_num_threads(),
            rope=self._rope(position_ids),
        )
        return as_tensor(states[None])

    def _embed(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Return the input of the first layer."""
        raise NotImplementedError

    def _rope(self, position_ids: Tensor) -> tuple[Array, Array] | None:
        """Return the cosines and sines of the tokens' rotary positions, if the model has those."""
        raise NotImplementedError


class _FusedLlama(FusedDecoder):
    """RMS norms, RoPE and a gated MLP. The families differ in biases, windows and head norms."""

    def __init__(self, model: Any, file: ModelFile) -> None:
        self._embedding = model.embed_tokens
        self._rotary_embedding = model.rotary_emb
        modules = list(model.layers)[: model.config.num_hidden_layers]
        windows = obstacles.layer_windows(model)
        if len(windows) < len(modules):
            raise CannotFuseError
        layers = [
            self._read_layer(layer, window, file)
            for layer, window in zip(modules, windows, strict=False)
        ]
        super().__init__(layers, norm_of(model.norm))

    @staticmethod
    def _read_layer(layer: Any, window: int, file: ModelFile) -> _Layer:
        attn, mlp = layer.self_attn, layer.mlp
        file.require_class(layer, "DecoderLayer")
        file.require_class(attn, "Attention")
        file.require_class(mlp, "MLP")
        kv_heads = len(attn.k_proj.weight) // attn.head_dim
        attention = Attention(attn.head_dim, kv_heads, attn.scaling, window)
        if type(attn).__name__ == "Qwen3Attention":
            attention = attention._replace(q_norm=norm_of(attn.q_norm), k_norm=norm_of(attn.k_norm))
        return _Layer(
            attn,
            Sublayer(
                norm_of(layer.input_layernorm),
                linears_of(attn.q_proj, attn.k_proj, attn.v_proj),
                linear_of(attn.o_proj),
                attention=attention,
            ),
            Sublayer(
                norm_of(layer.post_attention_layernorm),
                linears_of(mlp.gate_proj, mlp.up_proj),
                linear_of(mlp.down_proj),
                activation=activation_of(mlp.act_fn),
            ),
        )

    def _embed(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        embeddings: Tensor = self._embedding(input_ids)
        return embeddings

    def _rope(self, position_ids: Tensor) -> tuple[Array, Array]:
        cos, sin = self._rotary_embedding(_IN_FLOAT32, position_ids)
        return np.ascontiguousarray(cos.numpy()[0]), np.ascontiguousarray(sin.numpy()[0])


class _FusedGPT2(FusedDecoder):
    """Learned positions, layer norms, one projection for attention's inputs, and a plain MLP."""

    def __init__(self, model: Any, file: ModelFile) -> None:
        self._embedding = model.wte
        self._position_embedding = model.wpe
        layers = [self._read_layer(layer, file) for layer in model.h]
        super().__init__(layers, norm_of(model.ln_f))

    @staticmethod
    def _read_layer(layer: Any, file: ModelFile) -> _Layer:
        attn, mlp = layer.attn, layer.mlp
        file.require_class(layer, "Block")
        file.require_class(attn, "Attention")
        file.require_class(mlp, "MLP")
        return _Layer(
            attn,
            Sublayer(
                norm_of(layer.ln_1),
                linears_of(attn.c_attn),
                linear_of(attn.c_proj),
                attention=Attention(attn.head_dim, attn.num_heads, attn.scaling),
            ),
            Sublayer(
                norm_of(layer.ln_2),
                linears_of(mlp.c_fc),
                linear_of(mlp.c_proj),
                activation=activation_of(mlp.act),
            ),
        )

    def _embed(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        embeddings: Tensor = self._embedding(input_ids) + self._position_embedding(position_ids)
        return embeddings

    def _rope(self, position_ids: Tensor) -> None:
        return None


# By a config's `model_type`: how the names of the family's classes begin, and its fused form.
_FAMILIES: dict[str, tuple[str, type[_FusedLlama | _FusedGPT2]]] = {
    "llama": ("Llama", _FusedLlama),
    "mistral": ("Mistral", _FusedLlama),
    "qwen2": ("Qwen2", _FusedLlama),
    "qwen3": ("Qwen3", _FusedLlama),
    "gpt2": ("GPT2", _FusedGPT2),
}


def fused_decoder(twin: Any) -> FusedDecoder | None:
    """Return the fused form of a twin, if it is a known decoder-only model with known parts."""
    model_type = twin.config.model_type
    if model_type not in _FAMILIES:
        return None
    family, fused_class = _FAMILIES[model_type]
    file = ModelFile(family, model_type)
    try:
        file.require_class(twin, "ForCausalLM", "LMHeadModel")
        file.require_class(twin.base_model, "Model")
        file.require_stock_functions(_FUNCTIONS)
        require_plain_dropouts(twin)
        return fused_class(twin.base_model, file)
    except UNKNOWN_STACK_ERRORS:
        return None
