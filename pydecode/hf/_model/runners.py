"""The ways to step a model: packed, padded in one batch, or row by row."""

import collections
import copy
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache

from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._inputs.arrays import Array
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.cache import CacheRows, gathered, let_grow
from pydecode.hf._model.route import Route

_PROBE_LENGTH = 8


def start(route: Route, prompts: list[list[int]], starts: Any) -> tuple[Any, torch.Tensor]:
    """Run prompts by the fastest way that is known to be right. Return it, and their logits.

    `starts` holds the ids that each row's decoder starts from, if the model has an encoder.
    """
    if route.is_packed:
        packed = PackedRows(route.packed_batch, prompts)
        return packed, packed.run()
    architecture = route.architecture
    if support.can_pad(architecture.inner):
        batch = Batch(architecture, prompts, starts)
        logits = batch.run()
        if support.cache_is_covered(batch.cache):
            return batch, logits
    rows = SeparateRows(architecture, prompts, starts)
    return rows, rows.run()


class PackedRows:
    """The rows of a packed runner, stepped as the others are."""

    def __init__(self, batch: FixedBatch, prompts: list[list[int]]) -> None:
        self._batch = batch
        self.sequences = [np.array(prompt) for prompt in prompts]
        self._next: tuple[Array, Array] | None = None  # tokens and parents

    def extend(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``."""
        self._next = np.array(tokens), np.array(parents)
        pairs = zip(parents, tokens, strict=True)
        self.sequences = [np.append(self.sequences[parent], token) for parent, token in pairs]

    def run(self) -> torch.Tensor:
        """Return each row's next logits, in a tensor that the caller may change."""
        if self._next is None:
            logits = self._batch.start(self.sequences)
        else:
            logits = self._batch.advance(*self._next)
        copy_of_rows: torch.Tensor = logits.gathered().clone()
        return copy_of_rows


class Batch:
    """Rows that share a cache and each call of the model, or one `alone`. An encoder runs once."""

    # Under an activated LoRA, the number of each row's last tokens that it acts on.
    adapted: list[int | None] | None = None

    def __init__(
        self, architecture: Architecture, prompts: list[Any], starts: Any, *, alone: bool = False
    ) -> None:
        self._architecture, self._alone = architecture, alone
        self._source: dict[str, Any] = {}
        if architecture.is_encoder_decoder:
            ids, mask = architecture.pad(prompts, left=False)
            encoder = architecture.model.get_encoder()
            encoded = encoder(input_ids=ids, attention_mask=mask, return_dict=True)
            self._source = {"encoder_outputs": encoded, "attention_mask": mask}
            prompts = starts
        if invocation := architecture.invocation:
            self.adapted = [_since(invocation, prompt) for prompt in prompts]
        self.ids, self._mask = architecture.pad(prompts, left=True)
        self._rows = CacheRows(len(prompts))
        self.cache: Any = None

    def extend(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``."""
        if not self._alone:
            let_grow(self.cache)
        if self._rows.gather(self.cache, parents):
            self._source = gathered(self._source, parents, len(self.ids))
        if self.adapted:
            before = (self.adapted[parent] for parent in parents)
            self.adapted = [count and count + 1 for count in before]
        column = self._architecture.tensor(tokens)[:, None]
        self.ids = torch.cat([self.ids[parents], column], dim=1)
        self._mask = torch.cat([self._mask[parents], torch.ones_like(column)], dim=1)
        limits = self._architecture.context_length, self._architecture.rope_switch
        if self.ids.shape[1] - 1 in limits:
            # Either the keys were rotated with the frequencies for short rows, or the row that
            # needed this much padding has left, and some models size their attention mask by the
            # context. So start again, without the columns that no row uses.
            width = int(self._mask.sum(dim=1).max())
            self.ids, self._mask, self.cache = self.ids[:, -width:], self._mask[:, -width:], None

    def run(self, *, use_cache: bool = True) -> torch.Tensor:
        """Read what the cache lacks, and return each row's next logits."""
        parameters, width = self._architecture.parameters, self.ids.shape[1]
        first = 0 if self.cache is None else width - 1
        name = "decoder_input_ids" if self._source else "input_ids"
        inputs = {name: self.ids[:, first:].contiguous(), **self._source}
        if self.adapted:  # PEFT would look for the invocation in the newest token alone
            inputs["alora_offsets"] = self.adapted
        # A row alone gets no mask: it has no padding, and models disagree on the mask's width.
        if self._alone and "cache_position" in parameters:
            inputs["cache_position"] = torch.arange(first, width, device=self.ids.device)
        elif not (self._alone or self._source):
            inputs["attention_mask"] = self._mask
            if "position_ids" in parameters:
                inputs["position_ids"] = (self._mask.cumsum(dim=1)[:, first:] - 1).clamp(min=0)
        logits, self.cache = self._architecture.forward(self.cache, use_cache=use_cache, **inputs)
        return logits


def _since(invocation: list[int], ids: list[int]) -> int | None:
    starts = reversed(range(len(ids)))
    return next(
        (len(ids) - at for at in starts if ids[at : at + len(invocation)] == invocation), None
    )


class SeparateRows:
    """For a model that no test covers: each row has its own cache, and a fork gets a deep copy.

    If a short probe shows that the cache does not hold all of the model's state, the model
    reads each whole row again at every step.
    """

    def __init__(self, architecture: Architecture, prompts: list[list[int]], starts: Any) -> None:
        self._rows = [
            Batch(architecture, [prompt], starts and [starts[row]], alone=True)
            for row, prompt in enumerate(prompts)
        ]
        self._use_cache = _cache_works(architecture, self._rows[0])

    def extend(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``."""
        children_left = collections.Counter(parents)
        self._rows = [copy.copy(self._rows[parent]) for parent in parents]
        for row, token, parent in zip(self._rows, tokens, parents, strict=True):
            children_left[parent] -= 1
            row.cache = copy.deepcopy(row.cache) if children_left[parent] else row.cache
            row.extend([token], [0])

    def run(self) -> torch.Tensor:
        """Return each row's next logits."""
        return torch.cat([row.run(use_cache=self._use_cache) for row in self._rows])


def _cache_works(architecture: Architecture, template: Batch) -> bool:
    """Say whether a copied cache gives the uncached logits after another row has run."""

    def row(tokens: list[int], cache: Any = None) -> Batch:
        probe = copy.copy(template)
        probe.ids, probe.cache, probe.adapted = architecture.tensor([tokens]), cache, None
        return probe

    if architecture.cache_name is None:
        return False
    vocab_size = architecture.target_vocab_size or _PROBE_LENGTH
    length = min(_PROBE_LENGTH, architecture.context_length or _PROBE_LENGTH)
    ids = [(vocab_size // 2 + place) % vocab_size for place in range(length)]
    try:
        (begun := row(ids[:-1])).run()
        if not isinstance(begun.cache, Cache):
            return False
        row(ids[::-1]).run()
        cached = row(ids, copy.deepcopy(begun.cache)).run()
    except Exception:  # its cache has a calling convention of its own; other faults recur below
        return False
    uncached = row(ids).run(use_cache=False)
    finite = uncached.isfinite()
    error = (cached - uncached)[finite].float().norm()
    rounding = torch.finfo(architecture.inner.dtype).eps ** 0.5
    return bool(error <= rounding * uncached[finite].float().norm())
