"""The arguments that describe a batch of rows, checked and turned into the core's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.per_row import check_counts, token_rows, unsigned
from pydecode._rows import streams
from pydecode._rows.core import FIRST_STEP, LIMIT, NO_LIMIT, SEED, STREAM, new_rows
from pydecode._rows.settings import (
    Configs,
    RowSettings,
    refuse_carried_state,
    refuse_endless_forcing,
)


class RowPlan:
    """Rows that are described, though their number may not be known yet."""

    def __init__(
        self,
        config: Configs,
        settings: Mapping[str, Any],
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
        self.seed = streams.read_seed(seed)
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

    def rows(
        self, count: int, *, after: _core.Rows | None = None, stateless: str | None = None
    ) -> _core.Rows:
        """Make the rows. `stateless` names a call that keeps nothing from step to step."""
        check_counts(self.counts, count)
        numbers = np.zeros((count, 4), np.uint64)
        numbers[:, STREAM] = (
            streams.of_batch(self.prompts, count, own_seeds=self.seed.ndim > 0)
            if self.stream is None
            else self.stream
        )
        numbers[:, SEED] = self.seed
        numbers[:, LIMIT] = self.limit
        if self.step is not None:
            numbers[:, FIRST_STEP] = self.step
            if self.generated:
                numbers[:, FIRST_STEP] -= np.array([len(row) for row in self.generated], np.uint64)
        configs = self.settings.configs(count)
        if stateless and count:
            refuse_carried_state(configs, stateless)
        return new_rows(configs, self.prompts, self.generated, numbers, after)
