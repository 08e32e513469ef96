"""The prompts of a call, with and without their padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from pydecode._engine.request import Prompt
from pydecode._inputs.arrays import Array


class PaddedPrompts:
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
            if encoder_ids is not None and _are_ids(encoder_ids, self.count):
                ids = encoder_ids.numpy(force=True)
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

    def unpadded(self) -> list[Prompt]:
        """Return each prompt as the other entry points would have it."""
        histories = self.histories(padded=False)
        if self._encoded is None:
            return list(map(Prompt, histories))
        return list(map(Prompt, self._encoded, histories))


def _are_ids(inputs: torch.Tensor, count: int) -> bool:
    return inputs.ndim == 2 and len(inputs) == count and not inputs.is_floating_point()


def _kept(ids: Array, attended: Array) -> list[Array]:
    return [row[keep] for row, keep in zip(ids, attended & (ids >= 0), strict=True)]
