"""The runner for a model that no test covers: a call for each row, none padded or gathered."""

import copy
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.cache_utils import Cache

from pydecode.hf._model.architecture import Architecture

_PROBE_LENGTH = 8


@dataclass
class _Row:
    ids: list[int]
    encoder_inputs: dict[str, Any]
    cache: Any = None


class SeparateRows:
    """Each row has a cache of its own, and a fork gets a deep copy.

    If a short probe shows that the cache does not hold all of the model's state, the model
    reads each whole row again at every step.
    """

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._architecture = architecture
        rows = [self._first_row(prompt) for prompt in prompts]
        self._use_cache = architecture.cache_name is not None and self._cache_works(rows[0])
        self._run(rows)

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""
        children_left = Counter(parents)
        rows = []
        for token, parent in zip(tokens, parents, strict=True):
            row = self._rows[parent]
            children_left[parent] -= 1
            cache = copy.deepcopy(row.cache) if children_left[parent] else row.cache
            if len(row.ids) == self._architecture.rope_switch:
                cache = None  # its keys were rotated with the frequencies for short rows
            rows.append(replace(row, ids=[*row.ids, token], cache=cache))
        self._run(rows)

    def _first_row(self, prompt: list[int]) -> _Row:
        architecture = self._architecture
        if not architecture.is_encoder_decoder:
            return _Row(prompt, {})
        ids = architecture.tensor([prompt])
        mask = torch.ones_like(ids)
        inputs = {"encoder_outputs": architecture.encode(ids, mask), "attention_mask": mask}
        return _Row([architecture.decoder_start()], inputs)

    def _cache_works(self, template: _Row) -> bool:
        """Say whether a copied cache gives the uncached logits after another row has run."""
        vocab_size = self._architecture.vocab_size or _PROBE_LENGTH
        length = min(_PROBE_LENGTH, self._architecture.context_length or _PROBE_LENGTH)
        ids = [(vocab_size // 2 + place) % vocab_size for place in range(length)]
        row = replace(template, ids=ids[:-1])
        try:
            self._logits(row, use_cache=True)
            if not isinstance(row.cache, Cache):
                return False
            self._logits(replace(template, ids=ids[::-1]), use_cache=True)
            fork = replace(row, ids=ids, cache=copy.deepcopy(row.cache))
            cached = self._logits(fork, use_cache=True)
        except Exception:  # its cache has a calling convention of its own; other faults recur below
            return False
        uncached = self._logits(replace(template, ids=ids), use_cache=False)
        finite = uncached.isfinite()
        error = (cached - uncached)[finite].float().norm()
        rounding = torch.finfo(self._architecture.inner.dtype).eps ** 0.5
        return bool(error <= rounding * uncached[finite].float().norm())

    def _run(self, rows: list[_Row]) -> None:
        self.logits = torch.cat([self._logits(row, use_cache=self._use_cache) for row in rows])
        self._rows = rows

    def _logits(self, row: _Row, *, use_cache: bool) -> torch.Tensor:
        architecture = self._architecture
        first = 0 if row.cache is None else len(row.ids) - 1
        ids = architecture.tensor([row.ids[first:]])
        # No attention mask: there is no padding, and models disagree on how wide it should be.
        name = "decoder_input_ids" if architecture.is_encoder_decoder else "input_ids"
        inputs = {name: ids, **row.encoder_inputs}
        if "cache_position" in architecture.parameters:
            inputs["cache_position"] = torch.arange(first, len(row.ids), device=ids.device)
        logits, row.cache = architecture.forward(row.cache, use_cache=use_cache, **inputs)
        return logits
