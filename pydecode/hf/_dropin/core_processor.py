"""The core's settings, applied to a batch of scores as a logits processor is."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.request import Prompt, Request
from pydecode._engine.samples import core_rows
from pydecode._inputs.arrays import Array, like
from pydecode._inputs.per_row import token_rows
from pydecode._rows import core, user_stages
from pydecode.config import SamplingConfig
from pydecode.errors import LogitsError
from pydecode.hf._dropin.padded_prompts import PaddedPrompts

_FIX_FOR_STATE = "Leave out output_scores with beams, or the watermark"


class CoreProcessor:
    """Holds a call's `requests` with a config each, and with the history that those are to see."""

    def __init__(
        self,
        requests: Sequence[Request],
        configs: Sequence[SamplingConfig],
        prompts: PaddedPrompts,
        *,
        sees_padding: bool,
    ) -> None:
        self._prompts = prompts
        histories = token_rows("prompt", prompts.histories(with_padding=sees_padding))
        self.requests = [
            dataclasses.replace(request, config=config, prompt=Prompt(history))
            for request, config, history in zip(requests, configs, histories, strict=True)
        ]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Act on the full batch."""
        return self.apply(input_ids, scores, np.arange(len(scores)))

    def apply(self, input_ids: Tensor, scores: Tensor, rows: Array) -> Tensor:
        """Return what the settings make of `scores`, which belong to these rows of `input_ids`.

        A row with no token left is all -inf, as from a processor of transformers: it may be a
        beam that dies, or a row that nothing is drawn for.
        """
        try:
            return self._processed(input_ids, scores, rows)
        except LogitsError as error:
            if scores[error.rows].isnan().any():
                raise
            with_tokens = np.delete(np.arange(len(rows)), error.rows)
        result = torch.full_like(scores, -torch.inf, dtype=torch.float32)
        if with_tokens.size:
            result[with_tokens] = self.apply(input_ids, scores[with_tokens], rows[with_tokens])
        return result

    def _processed(self, input_ids: Tensor, scores: Tensor, rows: Array) -> Tensor:
        generated = input_ids[:, self._prompts.width :].numpy(force=True)[rows]
        copies = self._prompts.copies
        samples = [(self.requests[row // copies], row % copies) for row in rows.tolist()]
        rows_in_core = core_rows(samples, token_rows("generated", generated))
        user_stages.refuse_state(rows_in_core, "scores made outside the draw", _FIX_FOR_STATE)
        processed: Tensor = like(scores, core.run(rows_in_core.write, scores, None, False))
        return processed
