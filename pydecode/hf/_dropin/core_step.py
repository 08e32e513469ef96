"""Settings that the core applies together, as a logits processor."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from pydecode._engine.request import Prompt, Request
from pydecode._engine.searches import rows_of
from pydecode._inputs.arrays import Array, like
from pydecode._inputs.per_row import token_rows
from pydecode._rows import core
from pydecode.config import SamplingConfig
from pydecode.errors import LogitsError
from pydecode.hf._dropin.prompts import PaddedPrompts


class CoreStep:
    """A call's `requests`, with these configs, and with or without the padding in their history."""

    def __init__(
        self,
        requests: Sequence[Request],
        configs: Sequence[SamplingConfig],
        prompts: PaddedPrompts,
        padded: bool,
    ) -> None:
        self._prompts = prompts
        histories = token_rows("prompt", prompts.histories(padded))
        self.requests = [
            dataclasses.replace(request, config=config, prompt=Prompt(history))
            for request, config, history in zip(requests, configs, histories, strict=True)
        ]

    def apply(self, input_ids: torch.Tensor, scores: torch.Tensor, slots: Array) -> torch.Tensor:
        """Return what the settings make of the scores of these rows, whether they ended or not.

        A row with no token left is all -inf, as from a processor of transformers: it may be a
        beam that dies, or a row that nothing is drawn for.
        """
        generated = input_ids[:, self._prompts.width :].numpy(force=True)[slots]
        places = (divmod(slot, self._prompts.copies) for slot in slots.tolist())
        samples = [(self.requests[prompt], copy) for prompt, copy in places]
        try:
            rows = rows_of(samples, token_rows("generated", generated))
            return like(scores, core.write(rows, scores, None, False))  # type: ignore[no-any-return]
        except LogitsError as error:
            if scores[error.rows].isnan().any():
                raise
            others = np.delete(np.arange(len(slots)), error.rows)
        result = torch.full_like(scores, -torch.inf, dtype=torch.float32)
        if others.size:
            result[others] = self.apply(input_ids, scores[others], slots[others])
        return result

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Act on the full batch."""
        return self.apply(input_ids, scores, np.arange(len(scores)))
