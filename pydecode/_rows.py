"""The arguments that describe a batch of rows, checked and turned into the core's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._arrays import Array
from pydecode._settings import Configs, RowSettings, check_counts, compiled
from pydecode._streams import UINT64_MAX, default_streams, read_seed, unsigned
from pydecode._tokens import token_rows

# The columns of the numbers that the core keeps for each row.
SEED, STREAM, FIRST_STEP, LIMIT = range(4)
NO_LIMIT = UINT64_MAX


def refuse_endless_forcing(settings: Mapping[str, Any], endless: bool) -> None:
    """Refuse a keyword that could never act."""
    if endless and settings.get("forced_eos_token_id") is not None:
        raise ValueError(
            "forced_eos_token_id is forced at the last step, and this call has none. Use "
            "generate(), or a Sampler with max_new_tokens."
        )


class RowPlan:
    """Rows that are described, though their number may not be known yet."""

    def __init__(
        self,
        config: Configs,
        settings: Mapping[str, Any],
        *,
        prompt: Any = None,
        generated: Any = None,
        seed: Any = None,
        stream: Any = None,
        step: Any = None,
        max_new_tokens: Any = None,
    ) -> None:
        refuse_endless_forcing(settings, max_new_tokens is None)
        self.settings = RowSettings(config, settings)
        self.prompts = token_rows("prompt", prompt)
        self.generated = token_rows("generated", generated)
        self.stream = None if stream is None else unsigned("stream", stream)
        self.step = None if step is None else unsigned("step", step)
        self.limit = unsigned(
            "max_new_tokens", NO_LIMIT if max_new_tokens is None else max_new_tokens
        )
        self.seed = read_seed(seed)
        rows = {"prompt": self.prompts, "generated": self.generated}
        numbers = {"seed": self.seed, "stream": self.stream, "step": self.step}
        numbers["max_new_tokens"] = self.limit
        self.counts = {name: len(value) for name, value in rows.items() if value}
        self.counts |= {name: len(v) for name, v in numbers.items() if v is not None and v.ndim}
        self.counts |= self.settings.counts

    @property
    def count(self) -> int | None:
        """The number of rows, if any argument was given row by row."""
        return next(iter(self.counts.values()), None)

    def streams(self, count: int) -> Array:
        """Return each row's stream."""
        check_counts(self.counts, count)
        if self.stream is None:
            return default_streams(self.prompts, count, self.seed)
        return np.broadcast_to(self.stream, count)

    def add_to(self, rows: _core.Rows, count: int) -> _core.Rows:
        """Append these rows, and return `rows`."""
        numbers = np.zeros((count, 4), np.uint64)
        numbers[:, STREAM] = self.streams(count)
        numbers[:, SEED] = self.seed
        numbers[:, LIMIT] = self.limit
        if self.step is not None:
            numbers[:, FIRST_STEP] = self.step
            if self.generated:
                numbers[:, FIRST_STEP] -= np.array([len(row) for row in self.generated], np.uint64)
        settings = [compiled(config) for config in self.settings.configs(count)]
        rows.extend(settings, self.prompts, self.generated, numbers.reshape(-1))
        return rows
