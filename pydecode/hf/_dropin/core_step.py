"""Settings that the core applies together, to the rows of a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from pydecode import _core
from pydecode._arrays import Array, like, read_logits
from pydecode._rows import RowPlan
from pydecode.config import SamplingConfig
from pydecode.errors import LogitsError, explain_rows
from pydecode.hf._dropin.prompts import Prompts


@dataclasses.dataclass
class Rows:
    """The prompts, and the numbers of each row of the full batch."""

    prompts: Prompts
    seeds: Array
    streams: Array
    limits: Array


class CoreStep:
    """One config for each prompt, and the history that it sees."""

    def __init__(self, configs: Sequence[SamplingConfig], rows: Rows, padded: bool) -> None:
        self.configs = configs
        self._rows = rows
        self._histories = rows.prompts.histories(padded)

    def plan(self, rows: Array, generated: Array | None = None, *, greedy: bool = False) -> RowPlan:
        """Return these rows of the full batch as the core takes them."""
        prompts = (rows // self._rows.prompts.copies).tolist()
        return RowPlan(
            [self.configs[prompt] for prompt in prompts],
            {"temperature": 0} if greedy else {},
            prompt=[self._histories[prompt] for prompt in prompts],
            generated=generated,
            seed=self._rows.seeds[rows],
            stream=self._rows.streams[rows],
            max_new_tokens=self._rows.limits[rows],
        )

    def apply(self, input_ids: torch.Tensor, scores: torch.Tensor, rows: Array) -> torch.Tensor:
        """Return what the settings make of the scores of these rows, whether they ended or not.

        A row with no token left is all -inf, as from a processor of transformers: it may be a
        beam that dies, or a row that nothing is drawn for.
        """
        generated = input_ids[:, self._rows.prompts.width :].numpy(force=True)[rows]
        core = self.plan(rows, generated).add_to(_core.Rows(), len(rows))
        try:
            return processed(core, scores)
        except LogitsError as error:
            if scores[error.rows].isnan().any():
                raise
            others = np.delete(np.arange(len(rows)), error.rows)
        result = torch.full_like(scores, -torch.inf, dtype=torch.float32)
        if others.size:
            result[others] = self.apply(input_ids, scores[others], rows[others])
        return result

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Act as a logits processor on the full batch."""
        return self.apply(input_ids, scores, np.arange(len(scores)))


def processed(core: _core.Rows, scores: torch.Tensor) -> torch.Tensor:
    """Return `pydecode.process` of the scores, for rows in the state that they are in."""
    try:
        result: torch.Tensor = like(scores, core.write(read_logits(scores), None, False))
    except _core.RowError as error:
        raise explain_rows(error, core.each_config()) from None
    return result
