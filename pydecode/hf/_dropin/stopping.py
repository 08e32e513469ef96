"""The stopping criteria: EOS and length as numbers, and the others as they are."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import transformers

from pydecode import _core
from pydecode._arrays import Array
from pydecode._settings import check_counts
from pydecode.hf._dropin.prompts import Prompts


class Stopping:
    """When a sequence ends. `limits` holds each prompt's number of new tokens."""

    def __init__(self, criteria: Any, prompts: Prompts, limits: Array | None) -> None:
        self.eos: list[int] = []
        self.others = transformers.StoppingCriteriaList()
        limit = _core.MAX_HISTORY
        for criterion in criteria:
            if type(criterion) is transformers.EosTokenCriteria:
                self.eos += criterion.eos_token_id.reshape(-1).tolist()
            elif type(criterion) is transformers.MaxLengthCriteria:
                limit = min(limit, max(1, criterion.max_length - prompts.width))
            else:
                self.others.append(criterion)
        self.limits = np.full(prompts.count, limit)
        if limits is not None:
            check_counts({"max_new_tokens": len(limits)}, prompts.count)
            self.limits = np.minimum(self.limits, limits)
        # In transformers, a row that has ended goes on with the others if nothing knows of an EOS.
        self.pads = limits is not None or any(hasattr(c, "eos_token_id") for c in criteria)

    def by_others(self, sequences: torch.Tensor, scores: Any) -> Array:
        """Return which sequences the other criteria end."""
        ended: torch.Tensor = self.others(sequences, scores)
        return ended.numpy(force=True).astype(bool, copy=False)
