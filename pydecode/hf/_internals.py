"""Every private name of transformers that pydecode uses. A new release can break any of them."""

import contextlib
import inspect
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES as ALL_CACHE_NAMES

_HAS_PREFILL = hasattr(GenerationMixin, "_prefill")  # since transformers 5
_CACHE_NAMES = ALL_CACHE_NAMES if _HAS_PREFILL else ["past_key_values"]
_TAKES_LENGTH = (
    "next_sequence_length"
    in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
)


def commit(model: Any) -> str | None:
    """Return the Hub commit that a model came from, in the releases that keep it."""
    return getattr(model.config, "_commit_hash", None)


def version(tensor: Any) -> int:
    """Return a count of the changes that were made to a tensor in place."""
    return int(tensor._version)


def versions(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Return the `version` of each tensor."""
    return list(map(operator.attrgetter("_version"), tensors))


def attention(model: Any) -> str | None:
    """Return the name of the attention function that a model uses."""
    return model.config.get_text_config(decoder=True)._attn_implementation  # type: ignore[no-any-return]


def set_attention(config: Any, name: str) -> None:
    """Make the modules that have this config, or one within it, use an attention function."""
    config._attn_implementation = name


def special_ids(config: Any) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Return the pad id and the EOS ids of a call that transformers has prepared."""
    return config._pad_token_tensor, config._eos_token_tensor


def has_own_loop(model: Any) -> bool:
    """Say whether a model replaces one of the decoding loops of transformers."""
    loops = ("_sample", "_beam_search")
    return any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in loops)


def prepares_as_released(model: Any) -> bool:
    """Say whether all that makes each step's inputs is transformers' own code."""
    steps = model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return all(getattr(step, "__module__", "").startswith("transformers.") for step in steps)


def syncs_gpus(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """Say whether a call keeps its GPUs in step, as it does by itself under DeepSpeed or FSDP."""
    synced = kwargs.get("synced_gpus")
    found = model._extract_generation_mode_kwargs(None, dict(kwargs), synced, None, None)
    return bool(found.get("synced_gpus"))


def generation_config(model: Any, kwargs: Mapping[str, Any]) -> Any:
    """Return the generation config that a call of ``generate()`` runs with."""
    rest = dict(kwargs)
    model._extract_generation_mode_kwargs(None, rest, None, None, None)  # takes them out
    return model._prepare_generation_config(rest.pop("generation_config", None), **rest)[0]


class Hooks:
    """The steps of ``generate()`` at which a call, `_pydecode`, looks or steps in."""

    _pydecode: Any

    def _expand_inputs_for_generation(self, *args: Any, **kwargs: Any) -> Any:
        self._pydecode.note_inputs(kwargs)
        return self._pydecode.model._expand_inputs_for_generation(*args, **kwargs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder that the call runs."""
        return self._pydecode.encoder(*args, **kwargs)

    def heal_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """Keep the calls that this makes for each prompt apart from the one in hand."""
        return self._pydecode.model.heal_tokens(*args, **kwargs)

    def _get_logits_processor(self, generation_config: Any, **kwargs: Any) -> Any:
        config = self._pydecode.config_for_processors(generation_config, kwargs)
        return self._pydecode.model._get_logits_processor(generation_config=config, **kwargs)

    def _sample(self, input_ids: Any, **kwargs: Any) -> Any:
        return self._pydecode.decode(input_ids, **kwargs)

    _beam_search = _sample


class Feed:
    """A model and its `inputs`, which move on from step to step as in transformers' own loops."""

    def __init__(self, model: Any, config: Any, inputs: dict[str, Any]) -> None:
        self.model, self.config, self.inputs = model, config, inputs
        self._forward = model
        if config.num_beams == 1 and model._valid_auto_compile_criteria(inputs, config):
            self._forward = model.get_compiled_call(config.compile_config)

    def call_through(self, faster: Any) -> None:
        """Run a `Faster` in the model's place, unless the model is compiled for this call."""
        if self._forward is self.model:
            self._forward = faster

    @property
    def cache(self) -> Any:
        """The model's cache, if it has one."""
        return self.inputs.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        return next((name for name in _CACHE_NAMES if name in self.inputs), "")

    def read_prompts(self, ids: torch.Tensor) -> Any:
        """Return the model's outputs for the prompts."""
        model, config = getattr(self._forward, "current", self.model), self.config
        if _HAS_PREFILL:
            return model._prefill(ids, config, self.inputs)
        self.inputs = model._get_initial_cache_position(ids.shape[1], ids.device, self.inputs)
        if config.prefill_chunk_size is not None and config.num_beams == 1:
            self.inputs = model._prefill_chunking(ids, config, **self.inputs)
        return model(**model.prepare_inputs_for_generation(ids, **self.inputs), return_dict=True)

    def read_newest(self, ids: torch.Tensor) -> Any:
        """Return the model's outputs for the last token of each sequence."""
        length = {"next_sequence_length": 1 if self.inputs["use_cache"] else None}
        prepared = self.model.prepare_inputs_for_generation(
            ids, **(length if _TAKES_LENGTH else {}), **self.inputs
        )
        return self._forward(**prepared, return_dict=True)

    def move_on(self, outputs: Any) -> None:
        """Make the inputs those of the step after these outputs."""
        self.inputs = self.model._update_model_kwargs_for_generation(
            outputs, self.inputs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )

    def decoding(self) -> Any:
        """Return the context in which some releases switch expert layers to decoding kernels."""
        context = getattr(self.model, "_optimize_model_for_decode", None)
        return context() if context and self.config.num_beams == 1 else contextlib.nullcontext()

    def reorder(self, index: torch.Tensor) -> None:
        """Make row r of any cache what row ``index[r]`` was, as transformers' beam search does."""
        if self.cache is None:
            return
        if hasattr(self.model, "_reorder_cache"):
            self.inputs[self._cache_name] = self.model._reorder_cache(self.cache, index)
        elif hasattr(self.cache, "reorder_cache"):
            self.cache.reorder_cache(index)
        else:
            raise ValueError(
                f"beam search cannot reorder a {type(self.cache).__name__}. Pass use_cache=False."
            )
