"""Stop strings as a stopping criterion of ``generate()``, which ends each row by itself."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import transformers

from pydecode._inputs.arrays import Array
from pydecode.hf._text.detokenize import Detokenizer, stop_strings


class StopStrings(transformers.StoppingCriteria):
    """Reads each row from column `start` on. With `after`, only what follows that text or token.

    So a model's thinking, which that closes, never ends its answer.
    """

    def __init__(self, reader: Detokenizer, start: int, after: str | int | None) -> None:
        self._reader, self._start, self.after = reader, start, None if after == "" else after
        self._last_of_after = {after} if isinstance(after, int) else set()  # as seen so far
        self._closes = copy.copy(reader)
        self._closes.stops = stop_strings([after] if after and isinstance(after, str) else [])

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        rows = input_ids[:, self._start :].numpy(force=True)
        return torch.tensor(list(map(self._ends, rows)), device=input_ids.device)

    def _ends(self, row: Array) -> bool:
        reader, after = self._reader, self.after
        if self._closes.stops and self._closes.ends_at_stop(row.data):
            self._last_of_after.add(int(row[-1]))
        if not reader.ends_at_stop(row.data):
            return False
        if after is None:
            return True
        if not np.isin(row, list(self._last_of_after)).any():
            return False
        tokens = row.tolist()
        first = len(tokens) - tokens[::-1].index(after) if isinstance(after, int) else 0
        text = b"".join(reader.piece(tokens, place) for place in range(first, len(tokens)))
        if isinstance(after, str):
            _, found, text = text.rpartition(after.encode())
            text = text if found else b""
        text = text.lstrip()
        return reader.first_stop(text, len(text)) is not None

    def texts_alone(self, ids: torch.Tensor, eos: Collection[int]) -> torch.Tensor:
        """Return finished rows with -1 in place of their prompt, their EOS and what follows."""
        result = torch.full_like(ids, -1)
        for place, row in enumerate(ids[:, self._start :].numpy(force=True)):
            end = next((at for at, token in enumerate(row.tolist()) if token in eos), len(row))
            end = next((count for count in range(1, end) if self._ends(row[:count])), end)
            own = slice(self._start, self._start + end)
            result[place, own] = ids[place, own]
        return result
