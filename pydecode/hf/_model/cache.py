"""transformers' own cache, in a batch: moving its rows, and growing it without a copy."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PretrainedConfig
from transformers.cache_utils import Cache, DynamicLayer

from pydecode._inputs.arrays import Array

_MIN_SPARE_POSITIONS = 32


class GrowingLayer(DynamicLayer):  # type: ignore[no-untyped-call, unused-ignore]
    """A layer of the KV cache that appends in place, where `DynamicLayer` copies all it holds.

    Its `keys` and `values` are views of the filled part of two larger buffers.
    """

    keys: Tensor
    values: Tensor
    _key_buffer: Tensor
    _value_buffer: Tensor
    # What `keys` was last set to here. Reordering the cache replaces it with a new tensor.
    _key_view: Tensor | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Append the new keys and values, and return all."""
        start = self.keys.shape[-2]
        end = start + key_states.shape[-2]
        with torch.inference_mode():  # which an earlier step may have run in
            if self.keys is not self._key_view or end > self._key_buffer.shape[-2]:
                capacity = end + max(end // 4, _MIN_SPARE_POSITIONS)
                self._key_buffer = _with_capacity(self.keys, capacity)
                self._value_buffer = _with_capacity(self.values, capacity)
            self._key_buffer[..., start:end, :] = key_states
            self._value_buffer[..., start:end, :] = value_states
        self.keys = self._key_view = self._key_buffer[..., :end, :]
        self.values = self._value_buffer[..., :end, :]
        return self.keys, self.values


def _with_capacity(states: Tensor, capacity: int) -> Tensor:
    """Copy keys or values to the start of a buffer with room for so many positions."""
    *rows_and_heads, length, head_dim = states.shape
    buffer = states.new_empty((*rows_and_heads, capacity, head_dim))
    buffer[..., :length, :] = states
    return buffer


def _self_attention_layers(cache: Cache) -> list[Any]:
    """Return the layers that hold keys and values of the rows' own tokens."""
    layers: list[Any] = getattr(cache, "self_attention_cache", cache).layers
    return [layer for layer in layers if layer.get_seq_length()]


def let_grow(cache: Cache) -> None:
    """Make a cache grow in place. The user must never see it, as its layers change their class."""
    for layer in _self_attention_layers(cache):
        if type(layer) is DynamicLayer:
            layer.__class__ = GrowingLayer


class CacheRows:
    """Reorders the rows of a KV cache, and copies only the positions at which they differ.

    Beams of one prompt share most of their past, so a swap between them moves few positions.
    """

    def __init__(self, prompt_count: int) -> None:
        self._prompt_of = list(range(prompt_count))  # the prompt that each row continues
        # [rows, generated tokens]: the row in which each token's keys and values were computed.
        # Two rows that have the same writer at a position hold the same there.
        self._writers = np.empty((prompt_count, 0), np.int32)

    def gather(self, cache: Any, parents: Sequence[int], *, grows: bool = True) -> bool:
        """Make row r what row ``parents[r]`` was, and say whether some row's prompt changed.

        With `grows`, each row is about to get a token of its own.
        """
        prompt_of = [self._prompt_of[parent] for parent in parents]
        prompts_changed = prompt_of != self._prompt_of
        self._prompt_of = prompt_of
        writers = self._writers[parents]
        if prompts_changed:
            cache.reorder_cache(torch.tensor(parents, device="cpu"))
        else:
            # Beams swapped places. What they have in common need not move, and nor need the
            # cross-attention, which depends on nothing but the prompt.
            rows, columns = np.nonzero(writers != self._writers)
            if len(rows):
                sources = np.asarray(parents)[rows]
                _copy_positions(cache, sources, rows, offsets=columns - writers.shape[1])
        if grows:
            writers = np.column_stack([writers, np.arange(len(parents), dtype=np.int32)])
        self._writers = writers
        return prompts_changed


@torch.inference_mode()
def _copy_positions(cache: Cache, sources: Array, targets: Array, offsets: Array) -> None:
    """Copy position ``offsets[i]`` from row ``sources[i]`` to row ``targets[i]``, in every layer.

    The offsets are negative. They count from the end, since a sliding-window layer has dropped
    its oldest positions.
    """
    moves = np.stack([sources, targets, offsets])
    moves_by_shape: dict[tuple[int, torch.device], Tensor] = {}
    for layer in _self_attention_layers(cache):
        length, device = layer.keys.shape[-2], layer.keys.device
        if (length, device) not in moves_by_shape:
            is_held = offsets >= -length
            moves_by_shape[length, device] = torch.from_numpy(moves[:, is_held]).to(device)
        source_rows, target_rows, positions = moves_by_shape[length, device]
        for states in (layer.keys, layer.values):
            states[target_rows, :, positions] = states[source_rows, :, positions]


def gather_rows(model_input: Any, parents: Sequence[int], row_count: int) -> Any:
    """Return rows `parents` of one of a model's inputs, which may be nested in dicts and tuples.

    A tensor that does not have `row_count` rows is shared by all rows, and stays as it is.
    """
    if isinstance(model_input, dict):
        items = {key: gather_rows(item, parents, row_count) for key, item in model_input.items()}
        return type(model_input)(**items)
    if isinstance(model_input, tuple):
        return tuple(gather_rows(item, parents, row_count) for item in model_input)
    if isinstance(model_input, Tensor) and len(model_input) == row_count:
        return model_input[parents]
    return model_input


def move_rows(cache: Any, parents: Sequence[int], row_count: int) -> Any:
    """Return a cache of any kind, in which row r is what row ``parents[r]`` was.

    Its own `reorder_cache` goes first. Some lack one, and some inherit one that knows only a part
    of their state, so the tensors that are left are gathered here. Only a probe shows that this is
    right for a model.
    """
    # Weak, so that each old tensor is freed when it is replaced.
    unmoved = weakref.WeakValueDictionary[int, Tensor]()

    def note(states: Tensor) -> Tensor:
        unmoved[id(states)] = states
        return states

    def gather(states: Tensor) -> Tensor:
        if id(states) not in unmoved or states.ndim < 2 or not states.numel():
            return states
        if len(states) != row_count:
            raise ValueError(f"a cache of {row_count} rows holds a tensor of {len(states)}.")
        return states.index_select(0, index.to(states.device))

    index = torch.tensor(parents, device="cpu")
    _replace_tensors(cache, note, visited=set())
    if hasattr(cache, "reorder_cache"):
        cache.reorder_cache(index)
    return _replace_tensors(cache, gather, visited=set())


def _replace_tensors(holder: Any, replace: Callable[[Tensor], Tensor], visited: set[int]) -> Any:
    """Replace each tensor within nested lists, tuples, dicts and objects, in place if possible."""
    if isinstance(holder, Tensor):
        return replace(holder)
    if type(holder) is tuple:
        return tuple(_replace_tensors(item, replace, visited) for item in holder)
    is_shared = callable(holder) or isinstance(holder, PretrainedConfig)  # a module is callable
    if is_shared or id(holder) in visited:
        return holder
    visited.add(id(holder))
    if isinstance(holder, list):
        holder[:] = [_replace_tensors(item, replace, visited) for item in holder]
        return holder
    items = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for name, item in items.items():
        items[name] = _replace_tensors(item, replace, visited)
    return holder
