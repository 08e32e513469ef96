"""The core's beam search, with its tree of sequences read out as arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, read_logits, read_mask
from pydecode._inputs.fields import as_ids
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.core import LIMIT, numbers_of, restored_rows
from pydecode._rows.settings import compiled
from pydecode.errors import explain_rows
from pydecode.results import FinishReason
from pydecode.runtime import open_blas

# pd_node, pd_entry and pd_ending in csrc/beam/search.h. Pickles hold them as they are.
NODE = np.dtype(
    [("parent", "<i4"), ("token", "<i4"), ("row", "<i4"), ("raw", "<f4"), ("processed", "<f4")]
)
ENTRY = np.dtype([("value", "<f8"), ("node", "<i4"), ("ending", "<i4")])
_ENDINGS: dict[int, FinishReason] = {1: "eos", 2: "stop", 3: "length"}

# Given each candidate's row of logits and its token, says which of them end.
Stops = Callable[[Array, Array], Any]


class Finished(NamedTuple):
    """A finished sequence. `nodes` has one NODE for each token."""

    score: float
    reason: FinishReason
    nodes: Array


class BeamTree:
    """A search that starts from each of these rows, whose limits must be at least 1."""

    def __init__(self, origins: _core.Rows, options: BeamOptions) -> None:
        self.options = options
        self.prompts = origins.each_prompt()
        self._origins = origins
        self._configs = list(map(functools.cache(options.applied), origins.each_config()))
        origins.configure(list(map(compiled, self._configs)))
        limits = numbers_of(origins)[:, LIMIT].tolist()
        for limit, config in set(zip(limits, self._configs, strict=True)):
            if not 1 <= limit <= _core.MAX_HISTORY:
                raise ValueError(
                    f"max_new_tokens must be between 1 and {_core.MAX_HISTORY}, got {limit}."
                )
            options.check_fits(limit, as_ids(config.eos_token_id))
        open_blas()
        self._core = _core.BeamState(self._origins, **options.to_core())

    @property
    def rows(self) -> int:
        """How many rows of logits the next step takes; 0 once the search is done."""
        return len(self._core)

    def step(
        self, logits: Any, mask: Any = None, stops: Stops | None = None
    ) -> tuple[Array, Array]:
        """Advance every live beam, and return the tokens and parents of the next ones."""
        array = read_logits(logits)
        try:
            return self._core.step(array, read_mask(mask, array.shape), stops)
        except _core.RowError as error:
            raise explain_rows(error) from None

    def live(self) -> list[tuple[int, int]]:
        """Return the prompt and the last node of each row that the next step takes."""
        steps, standings = self._core.standings()
        groups = self.options.num_beam_groups
        return [
            (index // groups, node)
            for index, (live, _) in enumerate(standings)
            if steps or index % groups == 0
            for node in np.frombuffer(live, ENTRY)["node"].tolist()
        ]

    def path(self, node: int) -> Array:
        """Return the nodes from a sequence's first generated token to this one."""
        return np.frombuffer(self._core.path(node), NODE)

    def finished(self) -> list[list[Finished]]:
        """Return each prompt's best finished sequences, best first."""
        standings = self._core.standings()[1]
        groups = self.options.num_beam_groups
        results = []
        for first in range(0, len(standings), groups):
            merged = b"".join(finished for _, finished in standings[first : first + groups])
            entries = sorted(np.frombuffer(merged, ENTRY).tolist(), key=lambda entry: -entry[0])
            best = entries[: self.options.num_return_sequences]
            results.append([Finished(s, _ENDINGS[end], self.path(node)) for s, node, end in best])
        return results

    def state(self) -> dict[str, Any]:
        """Return what `from_state` needs, in plain types and configs."""
        steps, standings = self._core.standings()
        return {
            "options": dataclasses.asdict(self.options),
            "configs": self._configs,
            "prompts": [prompt.tolist() for prompt in self.prompts],
            "numbers": self._origins.each_numbers(),
            "nodes": self._core.nodes(),
            "steps": steps,
            "standings": standings,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "BeamTree":
        """Return a search that goes on where another was."""
        tree = cls(restored_rows(state), BeamOptions(**state["options"]))
        tree._core.restore(state["nodes"], state["steps"], state["standings"])
        return tree
