"""The prompts of a batch in transformers' layout: padded to one width, and repeated."""

import numpy as np
from torch import Tensor

from pydecode._engine.request import Prompt
from pydecode._inputs.arrays import Array


class PaddedPrompts:
    """The ids that a decoding loop starts from, in which each prompt has `copies` adjacent rows.

    Attributes
    ----------
    ids : array
        ``[count, width]``: each prompt once, with its padding.
    attended : array
        Which of `ids` are no padding.
    """

    def __init__(self, input_ids: Tensor, mask: Tensor | None, copies: int = 1) -> None:
        self.copies = copies
        self.ids: Array = input_ids[::copies].numpy(force=True)
        self.count, self.width = self.ids.shape
        self.attended = self._attended(self.ids, mask)
        self.is_padded = not self.attended.all()

    def _attended(self, ids: Array, mask: Tensor | None) -> Array:
        """Return which ids are no padding. A mask may also cover a KV cache that comes first."""
        width = ids.shape[1]
        if mask is None or mask.ndim != 2 or mask.shape[1] < width:
            return np.ones(ids.shape, bool)
        cached_length = mask.shape[1] - width
        return (mask[:: self.copies, cached_length:] != 0).numpy(force=True)

    def histories(self, *, with_padding: bool) -> list[Array]:
        """Return each prompt as penalties and bans are to see it."""
        if with_padding:
            return list(self.ids)
        return _without_padding(self.ids, self.attended)

    def unpadded(self, encoder_ids: Tensor | None, encoder_mask: Tensor | None) -> list[Prompt]:
        """Return each prompt as other entry points have it, so that it gets the same noise.

        `encoder_ids` is what an encoder reads, if there is one. That may also be audio or pixels.
        """
        histories = self.histories(with_padding=False)
        if encoder_ids is None or not self._has_token_ids_for_each(encoder_ids):
            return [Prompt(history) for history in histories]
        ids = encoder_ids.numpy(force=True)
        sources = _without_padding(ids, self._attended(ids, encoder_mask))
        return [Prompt(source, start) for source, start in zip(sources, histories, strict=True)]

    def _has_token_ids_for_each(self, encoder_input: Tensor) -> bool:
        return encoder_input.shape[:-1] == (self.count,) and not encoder_input.is_floating_point()


def _without_padding(ids: Array, attended: Array) -> list[Array]:
    is_token = attended & (ids >= 0)
    return [row[kept] for row, kept in zip(ids, is_token, strict=True)]
