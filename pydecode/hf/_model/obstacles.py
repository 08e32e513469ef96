"""What keeps a model or a call from the packed runner, that no probe would show."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    PretrainedConfig,
    PreTrainedModel,
    cache_utils,
    masking_utils,
    modeling_utils,
)

from pydecode.hf import _internals
from pydecode.hf._internals import ALL_CACHE_NAMES, StockStepper
from pydecode.hf._model.architecture import Architecture, rope_scalings
from pydecode.hf._model.attention import NO_WINDOW
from pydecode.hf._model.kernels import is_torch_function
from pydecode.hf._model.slowdowns import Obstacle
from pydecode.hf._model.support import KV_LAYER_CLASSES, has_cache, is_watched
from pydecode.hf._model.twin_obstacles import is_stock_code

# The inputs of generate() that the packed runner makes anew, or has no need of.
_PACKED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *ALL_CACHE_NAMES}
_FUSED_SEQ2SEQ_INPUTS = {"attention_mask", "encoder_outputs", "use_cache", *ALL_CACHE_NAMES}
# Settings with which a token's logits depend on the length of its row, past some length.
_LONG_ROW_SETTINGS = re.compile(r"attn_temperature_tuning|index_topk|attention_chunk_size")
# These kinds of RoPE choose their frequencies by the batch's longest row.
_BATCH_DEPENDENT_ROPES = ("dynamic", "longrope")
# Classes of the layers of transformers' cache, which older releases lack.
_EMPTY_LAYER = "DummyLayer"  # for a layer that shares another's keys, or does not attend
_RECURRENT_LAYER = "LinearAttentionLayer"
_HYBRID_LAYERS = (
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


def packing_obstacle(architecture: Architecture) -> Obstacle | None:
    """Say why a model cannot be packed, if its config or its code shows that."""
    config = architecture.inner.config.get_text_config(decoder=True)
    if architecture.is_encoder_decoder:
        return Obstacle("it is an encoder-decoder model")
    if "position_ids" not in architecture.parameters and not _is_purely_recurrent(config):
        return Obstacle("it takes no position_ids")
    for rope in rope_scalings(config):
        if rope.kind in _BATCH_DEPENDENT_ROPES:
            return Obstacle(f"its {rope.kind} RoPE follows the longest row")
    for name, value in vars(config).items():
        if _LONG_ROW_SETTINGS.search(name) and value:
            return Obstacle(f"its {name} acts only in long rows")
    if not has_stock_attention(architecture.inner):
        fix = "Load it with attn_implementation='sdpa', and take any patch of attention off."
        return Obstacle("its attention function is not transformers' own", fix)
    return None


def _is_purely_recurrent(config: PretrainedConfig) -> bool:
    return set(getattr(config, "layer_types", None) or ()) == {"linear_attention"}


def eager_attention(module_class: type) -> Callable[..., Any] | None:
    """Return the eager attention function in the file that defines a class, if there is one."""
    return getattr(sys.modules.get(module_class.__module__), "eager_attention_forward", None)


def has_stock_attention(model: PreTrainedModel) -> bool:
    """Say whether attention, its masks and the torch functions below them are all unpatched.

    The probe cannot tell: on rows as short as its own, sparse attention equals the usual one.
    """
    # A part of a model, such as T5's encoder, may have a config of its own.
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    names = {_internals.attention_name(part) for part in parts}
    module_classes = set(map(type, model.modules()))
    eager_functions = filter(None, map(eager_attention, module_classes))
    return all(map(_is_stock_attention, names)) and all(map(is_stock_code, eager_functions))


def _is_stock_attention(name: str | None) -> bool:
    if name == "eager":
        torch_functions = {"softmax": functional.softmax, "matmul": torch.matmul}
    else:
        torch_functions = {"scaled_dot_product_attention": functional.scaled_dot_product_attention}
    for function_name, function in torch_functions.items():
        if not is_torch_function(function, function_name):
            return False

    registries = modeling_utils.ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return all(is_stock_code(registry[name]) for registry in registries if name in registry)


def call_obstacle(
    stepper: StockStepper, user_inputs: Mapping[str, Any], ids: Tensor
) -> Obstacle | None:
    """Say why a call of ``generate()`` needs transformers' own padded batch.

    `user_inputs` are the model's inputs before transformers added a cache to them.
    """
    mask, positions = stepper.inputs.get("attention_mask"), stepper.inputs.get("position_ids")
    obstacle = _options_obstacle(stepper, user_inputs, _PACKED_INPUTS)
    return obstacle or _padding_obstacle(ids, mask, positions)


def seq2seq_call_obstacle(
    stepper: StockStepper, user_inputs: Mapping[str, Any], ids: Tensor
) -> Obstacle | None:
    """Do `call_obstacle` for a fused encoder-decoder model."""
    known_inputs = _FUSED_SEQ2SEQ_INPUTS
    decoder_mask = stepper.inputs.get("decoder_attention_mask")
    if decoder_mask is not None and decoder_mask.shape == ids.shape and (decoder_mask == 1).all():
        known_inputs = {*known_inputs, "decoder_attention_mask"}
    return _options_obstacle(stepper, user_inputs, known_inputs)


def _options_obstacle(
    stepper: StockStepper, user_inputs: Mapping[str, Any], known_inputs: set[str]
) -> Obstacle | None:
    model, config = stepper.model, stepper.config
    if config.return_dict_in_generate or has_cache(user_inputs):
        fix = "If you can, leave out return_dict_in_generate, and pass no cache."
        return Obstacle("the call takes or returns a cache", fix)
    if not config.use_cache or config.cache_implementation not in (None, "dynamic"):
        fix = "Pass use_cache=True, and unset cache_implementation, also in its generation config."
        return Obstacle("the call says which cache to use", fix)
    if config.prefill_chunk_size or config.output_attentions or config.output_hidden_states:
        fix = "Leave out prefill_chunk_size, output_attentions and output_hidden_states."
        return Obstacle("the call says how to run the model", fix)
    if is_watched(model) or not _internals.has_stock_input_preparation(model):
        fix = "Take its patch of prepare_inputs_for_generation off, if it has one."
        return Obstacle("other code prepares the model's inputs", fix)
    for name, value in stepper.inputs.items():
        is_empty = value is None or (type(value) is dict and not value)
        marks_all_as_text = name == "mm_token_type_ids" and not is_empty and not value.any()
        if name not in known_inputs and not is_empty and not marks_all_as_text:
            return Obstacle(f"the call has {name}")
    return None


def _padding_obstacle(
    ids: Tensor, mask: Tensor | None, positions: Tensor | None
) -> Obstacle | None:
    """Say why a batch is more than prompts that are padded on the left and count from 0."""
    if mask is None:
        mask = torch.ones_like(ids)
    if mask.shape != ids.shape or not ids.numel():
        return Obstacle("the mask does not fit the ids")
    if not (is_padded_on_the_left(mask) and (ids >= 0).all()):
        fix = "Load the tokenizer with padding_side='left'."
        return Obstacle("the prompts are not padded on the left alone", fix)
    if positions is None:
        return None
    is_token = mask != 0
    usual_positions = is_token.cumsum(dim=1) - 1
    # A model for images may have a position for each axis, and those of text are all the same.
    if positions.shape[-2:] != ids.shape or ((positions != usual_positions) & is_token).any():
        return Obstacle("the call has position_ids of its own", "Leave them out, if you can.")
    return None


def is_padded_on_the_left(mask: Tensor) -> bool:
    """Say whether each row of an attention mask is any padding, and then at least one token."""
    is_token = mask != 0
    has_no_gaps = torch.equal(is_token.cumsum(dim=1) > 0, is_token)
    return has_no_gaps and bool(is_token.any(dim=1).all())


def layer_windows(model: PreTrainedModel) -> list[int]:
    """Return how many positions each layer of a model's own cache keeps.

    `NO_WINDOW` stands for full attention, and 0 for a layer with other state than keys and values.
    """
    windows = []
    for layer in cache_utils.DynamicCache(config=model.config).layers:
        if type(layer) in KV_LAYER_CLASSES:
            windows.append(getattr(layer, "sliding_window", NO_WINDOW))
        else:
            windows.append(0)
    return windows


def cache_windows(model: PreTrainedModel, is_recurrent: bool) -> set[int]:
    """Return the distinct windows in a model's own cache, with 0 for a layer of unknown state.

    If the twin `is_recurrent`, it keeps the state of convolutions and recurrences beside those.
    """
    layers = cache_utils.DynamicCache(config=model.config).layers
    if not layers:
        return {NO_WINDOW}
    windows = set()
    for layer in layers:
        name = type(layer).__name__
        if name == _EMPTY_LAYER or (is_recurrent and name == _RECURRENT_LAYER):
            continue
        is_known = type(layer) in KV_LAYER_CLASSES or (is_recurrent and name in _HYBRID_LAYERS)
        windows.add(getattr(layer, "sliding_window", NO_WINDOW) if is_known else 0)
    return windows
