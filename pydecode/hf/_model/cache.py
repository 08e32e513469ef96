"""Moving the rows of transformers' own cache, and letting it grow without a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_LEAST_ROOM = 32


class GrowingLayer(DynamicLayer):  # type: ignore[no-untyped-call, unused-ignore]
    """Its keys and values are the filled part of larger tensors, so a step copies nothing old."""

    _rooms: list[Tensor]
    _filled: Any = None

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Add the new keys and values, and return all."""
        old: list[Any] = [self.keys, self.values]
        start, end = old[0].shape[-2], old[0].shape[-2] + key_states.shape[-2]
        with torch.inference_mode():  # which an earlier step may have run in
            if old[0] is not self._filled or end > self._rooms[0].shape[-2]:
                size = end + max(end // 4, _LEAST_ROOM)
                self._rooms = [one.new_empty((*one.shape[:-2], size, one.shape[-1])) for one in old]
                for room, states in zip(self._rooms, old, strict=True):
                    room[..., :start, :] = states
            for room, states in zip(self._rooms, (key_states, value_states), strict=True):
                room[..., start:end, :] = states
        self.keys, self.values = (room[..., :end, :] for room in self._rooms)
        self._filled = self.keys
        return self.keys, self.values


def _own_layers(cache: Any) -> list[Any]:
    """Return the layers that hold something of the rows' own tokens."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [layer for layer in layers if layer.get_seq_length()]


def let_grow(cache: Any) -> None:
    """Make a covered cache, which the caller will never see, grow in place."""
    for layer in _own_layers(cache):
        if type(layer) is DynamicLayer:
            layer.__class__ = GrowingLayer


class CacheRows:
    """Where each row of a cache got its prompt and its tokens, so that a gather moves little."""

    def __init__(self, prompts: int) -> None:
        self._prompt_of = list(range(prompts))
        self._writers = np.empty((prompts, 0), np.int32)  # the row that each new token was read in

    def gather(self, cache: Any, parents: Sequence[int], *, grows: bool = True) -> bool:
        """Make row r what row ``parents[r]`` was, and say whether some row's prompt changed.

        With `grows`, each row is about to get a token of its own.
        """
        before, self._prompt_of = self._prompt_of, [self._prompt_of[row] for row in parents]
        writers = self._writers[parents]
        if self._prompt_of != before:
            cache.reorder_cache(torch.tensor(parents))
        elif (differing := np.argwhere(writers != self._writers)).size:
            # Beams swapped places. What they have in common need not move, and nor need the
            # cross-attention, which depends on nothing but the prompt.
            rows, places = differing[:, 0], differing[:, 1] - writers.shape[1]
            _move(cache, np.stack([np.asarray(parents)[rows], rows, places]))
        own = np.arange(len(parents), dtype=np.int32)
        self._writers = np.column_stack([writers, own]) if grows else writers
        return self._prompt_of != before


@torch.inference_mode()
def _move(cache: Any, moves: Any) -> None:
    """Copy from the first row of `moves` to its second, at places that count from the end."""
    indices: dict[tuple[int, torch.device], Tensor] = {}
    for layer in _own_layers(cache):
        kind = length, device = layer.keys.shape[-2], layer.keys.device  # a window keeps fewer
        if kind not in indices:
            indices[kind] = torch.from_numpy(moves[:, moves[2] >= -length]).to(device)
        sources, rows, places = indices[kind]
        for states in (layer.keys, layer.values):
            states[rows, :, places] = states[sources, :, places]


def gathered(value: Any, parents: Sequence[int], count: int) -> Any:
    """Return these rows of a model's input. One with another `count` of rows serves them all."""
    if isinstance(value, dict):
        return type(value)(**{key: gathered(item, parents, count) for key, item in value.items()})
    if isinstance(value, tuple):
        return tuple(gathered(item, parents, count) for item in value)
    return value[parents] if isinstance(value, torch.Tensor) and len(value) == count else value
