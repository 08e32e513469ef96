"""The prompts of a call, with and without their padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pydecode._arrays import Array


class Prompts:
    """The ids that a loop starts from, in which each prompt comes `copies` times in a row."""

    def __init__(
        self,
        input_ids: torch.Tensor,
        model_kwargs: Mapping[str, Any],
        copies: int = 1,
        is_encoder_decoder: bool = False,
        encoder_ids: torch.Tensor | None = None,
    ) -> None:
        self.copies = copies
        self.ids: Array = input_ids[::copies].numpy(force=True)
        self.count, self.width = self.ids.shape
        mask = model_kwargs.get("attention_mask")
        self._encoded: list[Array] | None = None
        if is_encoder_decoder:
            if _are_ids(encoder_ids) and len(encoder_ids) == self.count:  # type: ignore[arg-type]
                ids = encoder_ids.numpy(force=True)  # type: ignore[union-attr]
                self._encoded = _kept(ids, self._attended(ids, mask))
            mask = model_kwargs.get("decoder_attention_mask")
        self.attended = self._attended(self.ids, mask)
        self.is_padded = not self.attended.all()

    def _attended(self, ids: Array, mask: torch.Tensor | None) -> Array:
        """Return which ids are no padding. A mask may also cover a cache that comes first."""
        width = ids.shape[1]
        if mask is None or mask.ndim != 2 or mask.shape[1] < width:
            return np.ones(ids.shape, bool)
        return (mask[:: self.copies, mask.shape[1] - width :] != 0).numpy(force=True)

    def histories(self, padded: bool) -> list[Array]:
        """Return each prompt as penalties and bans are to see it."""
        return list(self.ids) if padded else _kept(self.ids, self.attended)

    def for_streams(self) -> list[Array]:
        """Return each prompt as its default stream hashes it."""
        prompts = self.histories(padded=False)
        if self._encoded is None:
            return prompts
        return [np.concatenate(parts) for parts in zip(self._encoded, prompts, strict=True)]


def _are_ids(inputs: torch.Tensor | None) -> bool:
    return inputs is not None and inputs.ndim == 2 and not inputs.is_floating_point()


def _kept(ids: Array, attended: Array) -> list[Array]:
    return [row[keep] for row, keep in zip(ids, attended & (ids >= 0), strict=True)]
