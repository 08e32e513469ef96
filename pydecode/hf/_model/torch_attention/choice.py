"""Which of torch's ways attends in a layer."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packing import PackedInput
from pydecode.hf._model.attention import NO_WINDOW, AttentionSettings, LayerPools
from pydecode.hf._model.torch_attention.padded import PaddedPlan
from pydecode.hf._model.torch_attention.spans import MOST_GATHERED, spans_of
from pydecode.hf._model.torch_attention.varlen import VarlenPlan


class _Heads(NamedTuple):
    """All that decides whether flash attention takes a layer's vectors."""

    query_count: int
    kv_count: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    device: torch.device


class TorchAttention:
    """The `PackedAttention` of torch."""

    def __init__(self, packed: PackedInput, *, saves_launches: bool = True) -> None:
        self._packed = packed
        self._saves_launches = saves_launches
        self._plans: dict[tuple[object, ...], PaddedPlan | VarlenPlan] = {}

    def attend(
        self,
        queries: Tensor,
        new: tuple[Tensor, Tensor] | None,
        pools: LayerPools,
        settings: AttentionSettings,
    ) -> Tensor:
        """Write any `new` keys and values to their slots, and let each token attend to its past."""
        kv_count, _, value_size = pools.values.shape
        count, _, key_size = queries.shape
        heads = _Heads(count, kv_count, key_size, value_size, queries.dtype, queries.device)
        has_varlen = not settings.needs_scores and _has_varlen_attention(heads)
        key = has_varlen, settings.window, heads.dtype, heads.device
        if key not in self._plans:
            if has_varlen and self._key_count(settings.window) <= MOST_GATHERED:
                self._plans[key] = VarlenPlan(self._packed, settings.window, queries)
            else:
                self._plans[key] = PaddedPlan(
                    self._packed, settings.window, queries, saves_launches=self._saves_launches
                )
        plan = self._plans[key]
        if new is not None:
            pools.keys.index_copy_(1, plan.own_slots, new[0])
            pools.values.index_copy_(1, plan.own_slots, new[1])
        return plan.attend(queries, pools, settings)

    def _key_count(self, window: int) -> int:
        return int(spans_of(self._packed, window).key_counts.sum())


@functools.cache
def _has_varlen_attention(heads: _Heads) -> bool:
    """Say whether it runs on such heads, and gives what padding gives.

    What it takes differs between releases of torch and between GPUs, so it is tried: on a step of
    two rows, and on a prompt that goes on from its cache beside a row's step.
    """
    random = np.random.default_rng(0)

    def noise(*shape: int) -> Tensor:
        return torch.from_numpy(random.standard_normal(shape, np.float32)).to(
            heads.device, heads.dtype
        )

    slots = random.permutation(16)
    pools = LayerPools(
        noise(heads.kv_count, len(slots), heads.key_size),
        noise(heads.kv_count, len(slots), heads.value_size),
    )
    for starts, positions in (([0, 9], [8, 6]), ([0, 0, 0, 9], [6, 7, 8, 6])):
        places = np.arange(len(starts))
        packed = PackedInput(places, np.array(positions), np.array(starts), slots, wanted=places)
        queries = noise(heads.query_count, len(starts), heads.key_size)
        for window in (NO_WINDOW, 3):
            settings = AttentionSettings(0.7 * heads.key_size**-0.5, window)
            try:
                found = VarlenPlan(packed, window, queries).attend(queries, pools, settings).float()
                expected = (
                    PaddedPlan(packed, window, queries).attend(queries, pools, settings).float()
                )
                if not (found - expected).norm() < expected.norm() / 50:
                    return False
            except Exception:  # of many kinds, from a missing module to a refused dtype
                return False
    return True
