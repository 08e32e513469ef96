"""What keeps a model or a call from a twin, or from the packed runner, that no probe would show."""

import functools
import inspect
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import cache_utils

from pydecode.hf import _internals
from pydecode.hf._internals import ALL_CACHE_NAMES, Feed
from pydecode.hf._model.architecture import Architecture, ropes_of
from pydecode.hf._model.attention import NO_WINDOW
from pydecode.hf._model.kernels import is_torch_function
from pydecode.hf._model.support import LAYER_TYPES, has_hooks, is_watched

_PACKED_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *ALL_CACHE_NAMES}
# Settings with which a token's logits depend on the length of its row, past some length.
_BY_LENGTH = re.compile(r"attn_temperature_tuning|index_topk|attention_chunk_size")
_BY_LONGEST_ROW = ("dynamic", "longrope")
_NOISE = re.compile(r"drop|jitter|noise")
# transformers decorates some layers with `kernels`.
_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.tuners.lora.")
# This layer of PEFT's turns its base layer into a parametrized one for the length of each call.
_TARGET_PARAMETERS = "ParamWrapper"
_library: Any = transformers


def is_released(function: Any) -> bool:
    """Say whether a function and all that it wraps is a library's. `wraps` would copy its name."""
    if isinstance(function, functools.partial):
        return is_released(function.func)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    return home.startswith(_LIBRARIES) and (wrapped is None or is_released(wrapped))


def twin_obstacle(outer: Any, model: Any) -> str | None:
    """Say why calls must go through the model's own modules, if they must. `outer` wraps it."""
    if hasattr(outer, "_orig_mod"):
        return "it is compiled"
    for adapter in getattr(outer, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter looks at the whole input"
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return "all modules have a hook"
    outer_modules = list(outer.named_modules())
    for name, module in outer_modules:
        if has_hooks(module) or "forward" in vars(module) or module._compiled_call_impl:
            return f"{name or 'it'} has a hook, or a replaced forward"
    kinds = set()
    for name, module in outer_modules if model is outer else model.named_modules():
        if (kind := type(module)) not in kinds:
            kinds.add(kind)
            if not all(
                is_released(inspect.getattr_static(kind, m)) for m in ("forward", "__call__")
            ):
                return f"{name or 'it'} is a {kind.__name__}, whose forward is not transformers'"
            if kind.__name__ == _TARGET_PARAMETERS:
                return "its adapter has target_parameters, which it replaces in each step"
        if is_noisy(module):
            return "it is in training mode, with dropout"
    return None


def is_noisy(module: torch.nn.Module) -> bool:
    """Say whether a module is in training mode with dropout or the like."""
    if not module.training:
        return False
    if isinstance(module, torch.nn.Dropout):
        return module.p > 0
    rates = (rate for name, rate in vars(module).items() if _NOISE.search(name))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def packing_obstacle(architecture: Architecture) -> str | None:
    """Say why a model cannot be packed, if its config or its code shows that."""
    config = architecture.inner.config.get_text_config(decoder=True)
    if architecture.is_encoder_decoder:
        return "it is an encoder-decoder model"
    if "position_ids" not in architecture.parameters:
        return "it takes no position_ids"
    for kind, _ in ropes_of(config):
        if kind in _BY_LONGEST_ROW:
            return f"its {kind} RoPE follows the longest row"
    for name, value in vars(config).items():
        if _BY_LENGTH.search(name) and value:
            return f"its {name} acts only in long rows"
    if not _attends_as_released(architecture.inner):
        return "its attention function is not transformers' own"
    return None


def eager_attention(kind: type) -> Any:
    """Return the plain attention function in the file that defines a class, if there is one."""
    return getattr(sys.modules.get(kind.__module__), "eager_attention_forward", None)


def _attends_as_released(model: Any) -> bool:
    """Trust no other attention: a sparse one equals the usual one on rows as short as a probe's."""
    name = _internals.attention(model)
    interfaces = (
        _library.modeling_utils.ALL_ATTENTION_FUNCTIONS,
        _library.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS,
    )
    functions = [interface[name] for interface in interfaces if name in interface]
    functions += filter(None, map(eager_attention, set(map(type, model.modules()))))
    if name == "eager":
        called = {"softmax": torch.nn.functional.softmax, "matmul": torch.matmul}
    else:
        called = {"scaled_dot_product_attention": torch.nn.functional.scaled_dot_product_attention}
    is_unpatched = all(is_torch_function(function, key) for key, function in called.items())
    return is_unpatched and all(map(is_released, functions))


def call_obstacle(feed: Feed, given: Mapping[str, Any], ids: torch.Tensor) -> str | None:
    """Say why a call of ``generate()`` needs transformers' own batch, if it does."""
    model, config, inputs = feed.model, feed.config, feed.inputs
    if config.return_dict_in_generate or any(given.get(n) is not None for n in ALL_CACHE_NAMES):
        return "the call takes or returns a cache"
    if not config.use_cache or config.cache_implementation not in (None, "dynamic"):
        return "the call says which cache to use"
    if config.prefill_chunk_size or config.output_attentions or config.output_hidden_states:
        return "the call says how to run the model"
    if is_watched(model) or not _internals.prepares_as_released(model):
        return "other code prepares the model's inputs"
    for name, value in inputs.items():
        if not (value is None or name in _PACKED_INPUTS or (type(value) is dict and not value)):
            return f"the call has {name}"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    mask = torch.ones_like(ids) if mask is None else mask
    if mask.shape != ids.shape or not ids.numel():
        return "the mask does not fit the ids"
    counted = (mask != 0).cumsum(dim=1)
    if not (torch.equal(counted > 0, mask != 0) and mask[:, -1].all() and (ids >= 0).all()):
        return "the prompts are not padded on the left alone"
    if positions is not None and (
        positions.shape != ids.shape or ((positions != counted - 1) & (counted > 0)).any()
    ):
        return "the call has position_ids of its own"
    return None


def cache_windows(model: Any) -> set[int]:
    """Return how many positions each layer of a model's cache keeps. 0 stands for other state."""
    layers = cache_utils.DynamicCache(config=model.config).layers
    sizes = (
        getattr(one, "sliding_window", NO_WINDOW) * (type(one) in LAYER_TYPES) for one in layers
    )
    return set(sizes) or {NO_WINDOW}
