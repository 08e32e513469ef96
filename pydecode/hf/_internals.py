"""Every private name of transformers that pydecode uses. A new release can break any of them.

A model is `Any` wherever its private methods are called, since they differ between releases.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.generation.utils import ALL_CACHE_NAMES as ALL_CACHE_NAMES

_HAS_PREFILL = hasattr(GenerationMixin, "_prefill")  # since transformers 5
_CACHE_NAMES = ALL_CACHE_NAMES if _HAS_PREFILL else ["past_key_values"]
_TAKES_NEXT_LENGTH = (
    "next_sequence_length"
    in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
)
# What Gemma 4 calls before the first layer that shares an earlier one's keys. It takes the layers'
# inputs and `logits_to_keep`, and returns those inputs.
NARROWING_METHOD = "_maybe_slice_kv_shared_inputs"
TOKENIZER_BACKEND = "_tokenizer"  # the attribute behind a fast tokenizer's `backend_tokenizer`


def hub_commit(model: PreTrainedModel) -> str | None:
    """Return the Hub commit that a model came from, in the releases that keep it."""
    return getattr(model.config, "_commit_hash", None)


def top_function_mode() -> Any:
    """Return the `TorchFunctionMode` that the calling thread has entered last, or None."""
    overrides: Any = torch.overrides
    return overrides._get_current_function_mode()


def write_count(tensor: Tensor) -> int:
    """Return torch's version counter of a tensor, which each write in place raises."""
    return int(tensor._version)


def write_counts(tensors: Iterable[Tensor]) -> list[int]:
    """Return the `write_count` of each tensor, with no Python call for each."""
    return list(map(operator.attrgetter("_version"), tensors))


def attention_name(model: Any) -> str | None:
    """Return the name of the attention function that a model uses, such as ``"sdpa"``."""
    name: str | None = model.config.get_text_config(decoder=True)._attn_implementation
    return name


def set_attention_name(config: PretrainedConfig, name: str) -> None:
    """Make the modules that have this config, or one within it, use an attention function."""
    config._attn_implementation = name


def experts_implementation(experts: Any) -> str | None:
    """Return the name of the function that a module of experts uses, such as ``"grouped_mm"``."""
    name: str | None = experts.config._experts_implementation
    return name


def has_default_gate(experts: Any) -> bool:
    """Say whether that function computes ``act_fn(gate) * up`` for this module."""
    method = getattr(experts._apply_gate, "__func__", None)
    if getattr(method, "__globals__", {}).get("__name__") != "transformers.integrations.moe":
        return False
    return getattr(method, "__name__", None) == "_default_apply_gate"


def special_ids(config: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the pad id and the EOS ids of a generation config that transformers has prepared."""
    return config._pad_token_tensor, config._eos_token_tensor


def has_own_loop(model: torch.nn.Module) -> bool:
    """Say whether a model's class overrides one of the decoding loops of transformers."""
    loops = ("_sample", "_beam_search")
    return any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in loops)


def has_stock_input_preparation(model: Any) -> bool:
    """Say whether the methods that make each step's inputs are transformers' own code."""
    methods = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return all(getattr(method, "__module__", "").startswith("transformers.") for method in methods)


def syncs_gpus(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """Say whether a call keeps its GPUs in step, as it does by itself under DeepSpeed or FSDP."""
    requested = kwargs.get("synced_gpus")
    mode_kwargs = model._extract_generation_mode_kwargs(None, dict(kwargs), requested, None, None)
    return bool(mode_kwargs.get("synced_gpus"))


def generation_config(model: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the generation config that a call of ``generate()`` runs with."""
    remaining = dict(kwargs)
    # This removes the arguments that are for the decoding loop, such as `tokenizer`.
    model._extract_generation_mode_kwargs(None, remaining, None, None, None)
    base_config = remaining.pop("generation_config", None)
    return model._prepare_generation_config(base_config, **remaining)[0]


def logits_processors(model: Any, config: Any, prompt_length: int) -> LogitsProcessorList:
    """Return the processors that ``generate()`` builds from a config, and set its `special_ids`."""
    model._prepare_special_tokens(config, True, device="cpu")
    processors: LogitsProcessorList = model._get_logits_processor(
        generation_config=config, input_ids_seq_length=prompt_length, device="cpu", model_kwargs={}
    )
    return processors


class HookedCall(Protocol):
    """A call of ``generate()`` that pydecode takes over, as `GenerateHooks` needs it."""

    model: Any

    def note_inputs(self, inputs: dict[str, Any], /) -> None:
        """Keep the model's inputs, before they are repeated for beams or samples."""

    def encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder to run."""

    def config_for_processors(self, config: Any, arguments: Mapping[str, Any], /) -> Any:
        """Return the generation config from which transformers is to build logits processors."""

    def decode(self, input_ids: Tensor, /, **kwargs: Any) -> Any:
        """Run the decoding loop, and return what ``generate()`` returns."""


class GenerateHooks:
    """A mixin that overrides steps of ``generate()``, and hands them to the call, `_pydecode`."""

    _pydecode: HookedCall

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        self._pydecode.note_inputs(kwargs)
        return self._pydecode.model._expand_inputs_for_generation(*args, **kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder that the call runs."""
        return self._pydecode.encoder(*args, **kwargs)

    def heal_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """Heal on the unhooked model, since this calls ``generate()`` again for each prompt."""
        return self._pydecode.model.heal_tokens(*args, **kwargs)

    def _get_logits_processor(self, generation_config: GenerationConfig, **kwargs: Any) -> Any:
        config = self._pydecode.config_for_processors(generation_config, kwargs)
        return self._pydecode.model._get_logits_processor(generation_config=config, **kwargs)

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        return self._pydecode.decode(input_ids, **kwargs)

    _beam_search = _sample


class StockStepper:
    """Steps a model as the decoding loops of transformers do.

    `inputs` are those loops' ``model_kwargs``: the KV cache, the attention mask, the positions and
    whatever else the model takes. `update_inputs` must follow each `prefill` and `decode_step`.
    """

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any]) -> None:
        self.model = model
        self.config = config  # the generation config
        self.inputs = inputs
        self._forward = model
        if config.num_beams == 1 and model._valid_auto_compile_criteria(inputs, config):
            self._forward = model.get_compiled_call(config.compile_config)

    def use_twin(self, twin: Callable[..., Any]) -> None:
        """Call a `KernelTwin` in the model's place, unless the model is compiled for this call."""
        if self._forward is self.model:
            self._forward = twin

    @property
    def cache(self) -> Any:
        """The model's KV cache or recurrent state, if it has one."""
        return self.inputs.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        for name in _CACHE_NAMES:
            if name in self.inputs:
                return name
        return ""

    def prefill(self, ids: Tensor) -> Any:
        """Return the model's outputs for the prompts."""
        # A prefill is never compiled. It runs on the twin, if there is one that is up to date.
        model = getattr(self._forward, "current", self.model)
        if _HAS_PREFILL:
            return model._prefill(ids, self.config, self.inputs)
        self.inputs = model._get_initial_cache_position(ids.shape[1], ids.device, self.inputs)
        if self.config.prefill_chunk_size is not None and self.config.num_beams == 1:
            self.inputs = model._prefill_chunking(ids, self.config, **self.inputs)
        return model(**model.prepare_inputs_for_generation(ids, **self.inputs), return_dict=True)

    def decode_step(self, ids: Tensor) -> Any:
        """Return the model's outputs for the last token of each sequence."""
        length_option: dict[str, int | None] = {}
        if _TAKES_NEXT_LENGTH:  # None makes the model read each whole sequence again
            length_option["next_sequence_length"] = 1 if self.inputs["use_cache"] else None
        prepared = self.model.prepare_inputs_for_generation(ids, **length_option, **self.inputs)
        return self._forward(**prepared, return_dict=True)

    def update_inputs(self, outputs: Any) -> None:
        """Make the inputs those of the step after these outputs."""
        self.inputs = self.model._update_model_kwargs_for_generation(
            outputs, self.inputs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )

    def decode_context(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which some releases switch expert layers to decoding kernels."""
        optimize = getattr(self.model, "_optimize_model_for_decode", None)
        if optimize is None or self.config.num_beams != 1:
            return contextlib.nullcontext()
        context: contextlib.AbstractContextManager[object] = optimize()
        return context

    def reorder_cache(self, parents: Tensor) -> None:
        """Make row r of any cache what row ``parents[r]`` was, as the stock beam search does."""
        if self.cache is None:
            return
        if hasattr(self.model, "_reorder_cache"):
            self.inputs[self._cache_name] = self.model._reorder_cache(self.cache, parents)
        elif hasattr(self.cache, "reorder_cache"):
            self.cache.reorder_cache(parents)
        else:
            raise ValueError(
                f"beam search cannot reorder a {type(self.cache).__name__}. Pass use_cache=False."
            )
