"""The encoders and decoders of T5, BART and their relatives, as stacks of the core."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pydecode import _core
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.errors import kernel_error
from pydecode.hf._model.cache_pool import FusedPools, PoolShape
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
    rms_norm_of,
)
from pydecode.hf._model.tensors import as_array, as_tensor
from pydecode.hf._model.twin_obstacles import is_stock_code

# The functions in a model's file whose work the core does.
_FUNCTIONS = ("create_causal_mask", "create_bidirectional_mask")


class CrossProjections(NamedTuple):
    """The modules that make one layer's keys and values from the encoder's states."""

    keys: Module
    values: Module
    head_dim: int


class Seq2SeqStack:
    """An encoder or a decoder, in a twin that has the kernels.

    Attributes
    ----------
    pool_shapes
        Of the self-attention in each layer.
    cross_projections
        Of each layer, in a decoder.
    """

    _stack: _core.Stack

    def __init__(self) -> None:
        self.pool_shapes: list[PoolShape] = []
        self.cross_projections: list[CrossProjections] = []

    def embed(self, ids: Tensor, first_position: int) -> Tensor:
        """Return the input of the first layer, for rows of ids that all start at one position."""
        raise NotImplementedError

    def _position_bias(self, reach: int) -> Array | None:
        """Return what each head adds to the scores of keys at distances from -reach to reach."""
        return None

    def run(
        self,
        embeddings: Tensor,
        packed: PackedInput,
        last_seen: Array,
        pools: tuple[FusedPools, ...],
        cross_context: Context | None = None,
    ) -> Tensor:
        """Return the final states of the wanted tokens. `pools` has a pair for each attention."""
        try:
            hidden = self._stack.run(
                as_array(embeddings.contiguous()),
                packed.positions,
                Context(packed.slots, packed.starts, last_seen),
                pools,
                packed.wanted,
                torch.get_num_threads(),
                cross_context=cross_context,
                position_bias=self._position_bias(reach=int(last_seen.max())),
            )
        except ValueError as error:
            raise kernel_error(error) from error
        return as_tensor(hidden)


class _T5Stack(Seq2SeqStack):
    """RMS norms before each sublayer, a relative position bias, and a plain or gated MLP."""

    def __init__(self, module: Any, file: ModelFile) -> None:
        super().__init__()
        file.require_class(module, "Stack")
        self._file = file
        self._embedding = module.embed_tokens
        self._is_decoder = module.is_decoder
        # The bias of the first layer serves all.
        self._compute_bias = module.block[0].layer[0].SelfAttention.compute_bias
        if not is_stock_code(self._compute_bias):  # it may then depend on more than the distance
            raise CannotFuseError
        sublayers = []
        for block in module.block:
            file.require_class(block, "Block")
            sublayers.append(self._self_attention(block.layer[0]))
            if self._is_decoder:
                sublayers.append(self._cross_attention(block.layer[1]))
            sublayers.append(self._feed_forward(block.layer[-1]))
        is_post_norm = False
        final_norm = self._norm(module.final_layer_norm)
        self._stack = _core.Stack(tuple(sublayers), final_norm, is_post_norm)

    def _norm(self, module: Module) -> Norm:
        self._file.require_class(module, "LayerNorm")
        return rms_norm_of(module)

    def _attention(self, attn: Any) -> Attention:
        self._file.require_class(attn, "Attention")
        return Attention(attn.key_value_proj_dim, attn.n_heads, getattr(attn, "scaling", 1.0))

    def _self_attention(self, sublayer: Any) -> Sublayer:
        self._file.require_class(sublayer, "LayerSelfAttention")
        attn = sublayer.SelfAttention
        attention = self._attention(attn)
        self.pool_shapes.append(PoolShape(attn, attention.kv_heads, attention.head_dim))
        inputs = linears_of(attn.q, attn.k, attn.v)
        return Sublayer(self._norm(sublayer.layer_norm), inputs, linear_of(attn.o), attention)

    def _cross_attention(self, sublayer: Any) -> Sublayer:
        self._file.require_class(sublayer, "LayerCrossAttention")
        attn = sublayer.EncDecAttention
        attention = self._attention(attn)._replace(is_cross=True)
        self.cross_projections.append(CrossProjections(attn.k, attn.v, attention.head_dim))
        inputs = linears_of(attn.q)
        return Sublayer(self._norm(sublayer.layer_norm), inputs, linear_of(attn.o), attention)

    def _feed_forward(self, sublayer: Any) -> Sublayer:
        mlp = sublayer.DenseReluDense
        self._file.require_class(sublayer, "LayerFF")
        self._file.require_class(mlp, "DenseActDense", "DenseGatedActDense")
        is_gated = type(mlp).__name__.endswith("GatedActDense")
        return Sublayer(
            self._norm(sublayer.layer_norm),
            linears_of(mlp.wi_0, mlp.wi_1) if is_gated else linears_of(mlp.wi),
            linear_of(mlp.wo),
            activation=activation_of(mlp.act),
        )

    def embed(self, ids: Tensor, first_position: int) -> Tensor:
        embeddings: Tensor = self._embedding(ids)
        return embeddings

    def _position_bias(self, reach: int) -> Array:
        # The module gives [1, heads, queries, keys], anew each time, as its weights may be edited.
        earlier = self._compute_bias(reach + 1, 1)[0, :, :, 0].float().numpy()
        bias = np.zeros((len(earlier), 2 * reach + 1), np.float32)
        bias[:, : reach + 1] = earlier[:, ::-1]
        if not self._is_decoder:
            bias[:, reach:] = self._compute_bias(1, reach + 1)[0, :, 0].float().numpy()
        return bias


# Each takes a model's `embed_positions`, rows of ids, and the position at which they start.
_PositionReader = Callable[[Module, Tensor, int], Tensor]


def _positions_by_ids(module: Module, ids: Tensor, first_position: int) -> Any:
    return module(ids, first_position)


def _positions_by_shape(module: Module, ids: Tensor, first_position: int) -> Any:
    return module(ids.shape, first_position)


def _positions_past_padding(module: Module, ids: Tensor, first_position: int) -> Any:
    inputs_embeds = None
    return module(ids, inputs_embeds, first_position)


class _BartStack(Seq2SeqStack):
    """Absolute positions, layer norms before or after each sublayer, and a plain MLP."""

    def __init__(
        self, module: Any, file: ModelFile, *, is_post_norm: bool, read_positions: _PositionReader
    ) -> None:
        super().__init__()
        file.require_class(module, "Encoder", "Decoder")
        self._file = file
        self._embedding = module.embed_tokens
        self._embedding_scale = getattr(module, "embed_scale", 1.0)  # unless the embedding has it
        self._embed_positions = functools.partial(read_positions, module.embed_positions)
        self._embedding_norm = getattr(module, "layernorm_embedding", None)

        sublayers = []
        for layer in module.layers:
            file.require_class(layer, "EncoderLayer", "DecoderLayer")
            sublayers.append(self._self_attention(layer))
            if type(layer).__name__.endswith("DecoderLayer"):
                sublayers.append(self._cross_attention(layer))
            sublayers.append(self._feed_forward(layer))

        if is_post_norm:  # a sublayer's norm then makes the input of the next
            first_norm = None if self._embedding_norm is None else norm_of(self._embedding_norm)
            self._embedding_norm = None
            *norms, final_norm = first_norm, *(sublayer.norm for sublayer in sublayers)
            pairs = zip(sublayers, norms, strict=True)
            sublayers = [sublayer._replace(norm=norm) for sublayer, norm in pairs]
        else:
            final_norm = norm_of(module.layer_norm)
        self._stack = _core.Stack(tuple(sublayers), final_norm, is_post_norm)

    def _attention(self, attn: Any) -> Attention:
        self._file.require_class(attn, "Attention")
        return Attention(attn.head_dim, attn.num_heads, attn.scaling)

    def _self_attention(self, layer: Any) -> Sublayer:
        attn = layer.self_attn
        attention = self._attention(attn)
        self.pool_shapes.append(PoolShape(attn, attention.kv_heads, attention.head_dim))
        norm = norm_of(layer.self_attn_layer_norm)
        inputs = linears_of(attn.q_proj, attn.k_proj, attn.v_proj)
        return Sublayer(norm, inputs, linear_of(attn.out_proj), attention)

    def _cross_attention(self, layer: Any) -> Sublayer:
        attn = layer.encoder_attn
        attention = self._attention(attn)._replace(is_cross=True)
        self.cross_projections.append(CrossProjections(attn.k_proj, attn.v_proj, attn.head_dim))
        norm = norm_of(layer.encoder_attn_layer_norm)
        return Sublayer(norm, linears_of(attn.q_proj), linear_of(attn.out_proj), attention)

    @staticmethod
    def _feed_forward(layer: Any) -> Sublayer:
        return Sublayer(
            norm_of(layer.final_layer_norm),
            linears_of(layer.fc1),
            linear_of(layer.fc2),
            activation=activation_of(layer.activation_fn),
        )

    def embed(self, ids: Tensor, first_position: int) -> Tensor:
        embeddings: Tensor = self._embedding(ids) * self._embedding_scale
        embeddings = embeddings + self._embed_positions(ids, first_position)
        if self._embedding_norm is not None:
            embeddings = self._embedding_norm(embeddings)
        return embeddings


class FusedSeq2Seq:
    """The two stacks of a twin, and what its model does between its decoder and its logits."""

    def __init__(self, twin: Any, encoder: Seq2SeqStack, decoder: Seq2SeqStack) -> None:
        self.encoder = encoder
        self.decoder = decoder
        self._head = twin.lm_head
        self._logits_bias = getattr(twin, "final_logits_bias", None)
        self._state_scale = None
        if getattr(twin.config, "scale_decoder_outputs", False):
            self._state_scale = twin.model_dim**-0.5

    def logits(self, states: Tensor) -> Tensor:
        """Return the logits for rows of the decoder's final states."""
        if self._state_scale is not None:
            states = states * self._state_scale
        logits: Tensor = self._head(states)
        # Most models' bias is all zeros, which is quicker to see than to add to every row.
        if self._logits_bias is not None and self._logits_bias.any():
            logits = logits + self._logits_bias
        return logits


def _bart(*, is_post_norm: bool, read_positions: _PositionReader) -> Callable[..., Seq2SeqStack]:
    return functools.partial(_BartStack, is_post_norm=is_post_norm, read_positions=read_positions)


# By a config's `model_type`: how the names of the family's classes begin, and its kind of stack.
_SEQ2SEQ_FAMILIES: dict[str, tuple[str, Callable[..., Seq2SeqStack]]] = {
    "t5": ("T5", _T5Stack),
    "mt5": ("MT5", _T5Stack),
    "bart": ("Bart", _bart(is_post_norm=True, read_positions=_positions_by_ids)),
    "marian": ("Marian", _bart(is_post_norm=True, read_positions=_positions_by_shape)),
    "mbart": ("MBart", _bart(is_post_norm=False, read_positions=_positions_by_ids)),
    "pegasus": ("Pegasus", _bart(is_post_norm=False, read_positions=_positions_by_shape)),
    "m2m_100": ("M2M100", _bart(is_post_norm=False, read_positions=_positions_past_padding)),
}


def fused_seq2seq(twin: Any) -> FusedSeq2Seq | None:
    """Return the fused form of a twin, if it is a known encoder-decoder model with known parts."""
    model_type = twin.config.model_type
    # In float16 these models clamp what overflows, and the core does not.
    if model_type not in _SEQ2SEQ_FAMILIES or twin.dtype is torch.float16:
        return None
    family, read_stack = _SEQ2SEQ_FAMILIES[model_type]
    file = ModelFile(family, model_type)
    try:
        file.require_class(twin, "ForConditionalGeneration", "MTModel")
        file.require_stock_functions(_FUNCTIONS)
        require_plain_dropouts(twin)
        encoder = read_stack(twin.get_encoder(), file)
        decoder = read_stack(twin.get_decoder(), file)
        if encoder.cross_projections or not decoder.cross_projections:
            raise CannotFuseError
        # transformers' cache goes by these indices, which have gaps once layers are pruned.
        indices = [shape.module.layer_idx for shape in decoder.pool_shapes]
        if indices != list(range(len(indices))):
            raise CannotFuseError
        return FusedSeq2Seq(twin, encoder, decoder)
    except UNKNOWN_STACK_ERRORS:
        return None
