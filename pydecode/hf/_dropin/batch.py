"""The model's side of a loop: its inputs and cache, moved on by transformers' own methods."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any

import numpy as np
import torch
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from pydecode._arrays import Array
from pydecode.hf import _cache_rows
from pydecode.hf._dropin import coverage

_HAS_PREFILL = hasattr(GenerationMixin, "_prefill")  # since transformers 5
_CACHE_NAMES = ALL_CACHE_NAMES if _HAS_PREFILL else ["past_key_values"]
_TAKES_LENGTH = (
    "next_sequence_length"
    in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
)


class Batch:
    """A model and its inputs, in which each prompt at first has `copies` rows."""

    def __init__(
        self, model: Any, config: Any, inputs: dict[str, Any], given: dict[str, Any], copies: int
    ) -> None:
        self._model = model
        self._config = config
        self._inputs = inputs
        self._given = given
        self._copies = copies
        self._steps = 0
        self._forward = model
        if config.num_beams == 1 and model._valid_auto_compile_criteria(inputs, config):
            self._forward = model.get_compiled_call(config.compile_config)

    @property
    def cache(self) -> Any:
        """The model's cache, if it has one."""
        return self._inputs.get(self._cache_name)

    @property
    def _cache_name(self) -> str:
        return next((name for name in _CACHE_NAMES if name in self._inputs), "")

    @functools.cached_property
    def _is_covered(self) -> bool:
        return coverage.can_share_prefill(self._model, self._config, self.cache, self._given)

    @functools.cached_property
    def can_drop_rows(self) -> bool:
        """Whether `gather` may leave rows out."""
        return self._is_covered and coverage.can_drop_rows(self._model, self._config, self._inputs)

    def start(self, input_ids: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Run the prompts. Return the model's outputs, and the next logits of every row."""
        self._prompt_of = np.arange(len(input_ids)) // self._copies
        if self._copies == 1 or not self._is_covered:
            return self._took(self._prefill(input_ids))
        repeated = {name: self._inputs[name] for name in self._given.keys() & self._inputs.keys()}
        self._inputs |= {name: self._given[name] for name in repeated}
        outputs = self._prefill(input_ids[:: self._copies])
        self._inputs |= repeated
        outputs, logits = self._took(outputs)
        parents = torch.from_numpy(self._prompt_of)
        _cache_rows.gather_rows(self.cache, parents.to(input_ids.device))
        return outputs, logits[parents]

    def decoding(self) -> Any:
        """Return the context in which some releases switch expert layers to decoding kernels."""
        return getattr(self._model, "_optimize_model_for_decode", contextlib.nullcontext)()

    def advance(self, input_ids: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Run the rows' newest tokens, and return what `start` does."""
        self._steps += 1
        length = {"next_sequence_length": 1 if self._inputs["use_cache"] else None}
        prepared = self._model.prepare_inputs_for_generation(
            input_ids, **(length if _TAKES_LENGTH else {}), **self._inputs
        )
        return self._took(self._forward(**prepared, return_dict=True))

    def gather(self, parents: Array, device: torch.device) -> None:
        """Make row r what row ``parents[r]`` was."""
        count = len(self._prompt_of)
        if np.array_equal(parents, np.arange(count)):
            return
        index = torch.from_numpy(parents).to(device)
        prompt_of = self._prompt_of[parents]
        same_prompts = np.array_equal(prompt_of, self._prompt_of)
        self._prompt_of = prompt_of
        if not same_prompts:
            for name in coverage.ROW_INPUTS & self._inputs.keys():
                self._inputs[name] = _rows(self._inputs[name], index, count)
            _cache_rows.gather_rows(self.cache, index)
        elif self._is_covered:
            _cache_rows.gather_newest(self.cache, index, self._steps)
        elif self.cache is not None:
            self._reorder_as_transformers_does(index)

    def _reorder_as_transformers_does(self, index: torch.Tensor) -> None:
        if hasattr(self._model, "_reorder_cache"):
            self._inputs[self._cache_name] = self._model._reorder_cache(self.cache, index)
        elif hasattr(self.cache, "reorder_cache"):
            self.cache.reorder_cache(index)
        else:
            raise ValueError(
                f"beam search cannot reorder a {type(self.cache).__name__}. Pass use_cache=False."
            )

    def _prefill(self, input_ids: torch.Tensor) -> Any:
        model, config = self._model, self._config
        if _HAS_PREFILL:
            return model._prefill(input_ids, config, self._inputs)
        width = input_ids.shape[1]
        self._inputs = model._get_initial_cache_position(width, input_ids.device, self._inputs)
        if config.prefill_chunk_size is not None and config.num_beams == 1:
            self._inputs = model._prefill_chunking(input_ids, config, **self._inputs)
        prepared = model.prepare_inputs_for_generation(input_ids, **self._inputs)
        return model(**prepared, return_dict=True)

    def _took(self, outputs: Any) -> tuple[Any, torch.Tensor]:
        self._inputs = self._model._update_model_kwargs_for_generation(
            outputs, self._inputs, is_encoder_decoder=self._model.config.is_encoder_decoder
        )
        logits = outputs.logits[:, -1]
        if outputs.logits.shape[1] > 1:
            logits = logits.clone()  # a view would keep every position's logits alive
        return outputs, logits


def _rows(value: Any, index: torch.Tensor, count: int) -> Any:
    """Return these rows of an input. One with another `count` of rows serves them all."""
    if isinstance(value, dict):
        return type(value)(**{key: _rows(item, index, count) for key, item in value.items()})
    if isinstance(value, tuple):
        return tuple(_rows(item, index, count) for item in value)
    if isinstance(value, torch.Tensor) and len(value) == count:
        return value[index.to(value.device)]
    return value
