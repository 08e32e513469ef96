"""Attention over a pool of keys and values: in the core, and in torch for any device."""

import collections
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.hf._model.kernels import as_array, as_tensor

NO_WINDOW = 2**31


class Form(NamedTuple):
    """What tells one layer's attention from another's."""

    scale: float
    window: int = NO_WINDOW  # how many positions a token sees, its own included
    cap: float = 0.0  # a score becomes cap * tanh(score / cap), unless this is 0
    sinks: Tensor | None = None  # for each head, one more score that has no value


class Bucket(NamedTuple):
    """Runs of tokens of like length, each from one sequence, padded to one shape."""

    tokens: Tensor  # [runs, queries]: places in the piece
    slots: Tensor  # [runs, keys]
    visible: Tensor  # [runs, 1, 1, queries, keys]


class Attention:
    """The attention of one piece. Tensors are ``[heads, tokens or slots, size]``."""

    def __init__(self, piece: PackedInput, *, in_core: bool) -> None:
        self._piece, self._buckets = piece, dict[tuple[int, torch.device], list[Bucket]]()
        self._in_core = in_core

    def __call__(self, vectors: list[Tensor], pools: list[Tensor], form: Form) -> Tensor:
        """Take queries, keys and values, store the last two, and give ``[tokens, heads, size]``."""
        if not self._in_core:
            return self._in_torch(vectors, pools, form)
        adjacent = [as_array(one if one.stride(2) == 1 else one.contiguous()) for one in vectors]
        return as_tensor(self.on_arrays(adjacent, list(map(as_array, pools)), form))

    def on_arrays(self, vectors: list[Array], pools: list[Array], form: Form) -> Array:
        """Do the same in the core, for arrays whose last items are adjacent."""
        queries, piece = vectors[0], self._piece
        out = np.empty((queries.shape[1], len(queries), vectors[2].shape[2]), queries.dtype)
        sinks = None if form.sinks is None else form.sinks.detach().double().float().numpy()
        arguments: Any = [*vectors, *pools]
        arguments += piece.slots, piece.starts, piece.positions, form.window, form.scale, form.cap
        arguments += sinks, out.swapaxes(0, 1), torch.get_num_threads()
        _core.attend(*arguments)
        return out

    @functools.cached_property
    def _written(self) -> Tensor:
        piece = self._piece
        return torch.from_numpy(piece.slots[piece.starts + piece.positions]).long()

    def _in_torch(self, vectors: list[Tensor], pools: list[Tensor], form: Form) -> Tensor:
        queries, device = vectors[0], vectors[0].device
        out = queries.new_empty((queries.shape[1], len(queries), pools[1].shape[2]))
        self._written = self._written.to(device)
        for pool, new in zip(pools, vectors[1:], strict=True):
            pool.index_copy_(1, self._written, new)
        if (form.window, device) not in self._buckets:
            self._buckets[form.window, device] = _buckets(self._piece, form.window, device)
        for tokens, slots, visible in self._buckets[form.window, device]:
            keys, values = (pool[:, slots].transpose(0, 1) for pool in pools)
            grouped = torch.unflatten(queries[:, tokens], 0, (len(pools[0]), -1)).permute(
                2, 0, 1, 3, 4
            )
            out[tokens] = (
                _attended(grouped, keys, values, visible, form).flatten(1, 2).transpose(1, 2)
            )
        return out


def _attended(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, form: Form) -> Tensor:
    """Attend with queries of ``[runs, heads of the pool, group, queries, size]``."""
    shape, flat = queries.shape[2:4], queries.flatten(2, 3)
    visible = visible.expand(-1, -1, shape[0], -1, -1).flatten(2, 3)
    if not form.cap and form.sinks is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.unflatten(attend(flat, keys, values, visible, scale=form.scale), 2, shape)
    scores = (flat @ keys.transpose(2, 3)).float() * form.scale
    scores = torch.tanh(scores / form.cap) * form.cap if form.cap else scores
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if form.sinks is not None:
        sinks = form.sinks.float().reshape(-1, shape[0]).repeat_interleave(shape[1], dim=1)
        total = torch.logaddexp(total, sinks[..., None])
    return torch.unflatten((scores - total).exp().to(values.dtype) @ values, 2, shape)


def _buckets(piece: PackedInput, window: int, device: torch.device) -> list[Bucket]:
    """Pad each run with its own last token and slot, so that no NaN can come from another."""
    positions = piece.positions.astype(np.int64)
    firsts = np.flatnonzero(np.diff(piece.starts, prepend=-1) | np.diff(positions, prepend=0) - 1)
    lasts = np.append(firsts[1:], len(positions)) - 1
    lows = np.maximum(positions[firsts] + 1 - window, 0)
    alike = collections.defaultdict(list)
    sizes = zip((lasts - firsts).tolist(), (positions[lasts] - lows).tolist(), strict=True)
    for run, (queries, keys) in enumerate(sizes):
        alike[queries.bit_length(), (keys // 64).bit_length()].append(run)
    buckets = []
    for runs in alike.values():
        first, last, low = firsts[runs, None], lasts[runs, None], lows[runs, None]
        tokens = np.minimum(first + np.arange((last - first).max() + 1), last)
        seen = low + np.arange((positions[last] - low).max() + 1)
        slots = piece.slots[piece.starts[first] + np.minimum(seen, positions[last])]
        parts = tokens, slots, positions[tokens][:, None, None, :, None], seen[:, None, None, None]
        *places, own, other = (torch.from_numpy(part).to(device, torch.long) for part in parts)
        buckets.append(Bucket(places[0], places[1], (other <= own) & (other > own - window)))
    return buckets
