"""Running a model one token at a time, with all rows in one batch where that is right."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from transformers.modeling_outputs import BaseModelOutput

from pydecode.hf._architecture import Architecture
from pydecode.hf._cache_rows import cache_is_covered, gather_rows, model_is_covered
from pydecode.hf._separate_rows import SeparateRows


class Stepper(Protocol):
    """Rows in mid-generation. Arguments are already checked, and there is at least one row."""

    logits: torch.Tensor

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""


def start(architecture: Architecture, prompts: list[list[int]]) -> Stepper:
    """Run the prompts by the fastest route that is known to be right for this model."""
    if model_is_covered(architecture):
        kind = EncoderDecoderBatch if architecture.is_encoder_decoder else CausalBatch
        batch = kind(architecture, prompts)
        if cache_is_covered(batch.cache):
            return batch
    return SeparateRows(architecture, prompts)


def _pad(
    architecture: Architecture, rows: list[list[int]], *, left: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows as one tensor of ids, and its attention mask."""
    width = max(map(len, rows))
    gaps = [[-1] * (width - len(row)) for row in rows]
    ids = architecture.tensor(
        [gap + row if left else row + gap for gap, row in zip(gaps, rows, strict=True)]
    )
    mask = ids >= 0
    # M2M100 finds positions by looking for the pad id; to the others any id will do.
    pad = getattr(architecture.inner.config, "pad_token_id", None) if not left else None
    return ids.masked_fill(~mask, pad or 0), mask.long()


class CausalBatch:
    """The rows of a decoder-only model, padded on the left, with one cache."""

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._architecture = architecture
        self._ids, self._mask = _pad(architecture, prompts, left=True)
        self.cache: Any = None
        self._run(self._ids.shape[1])

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""
        if parents != list(range(len(self._ids))):
            index = self._architecture.tensor(parents)
            gather_rows(self.cache, index)
            self._ids, self._mask = self._ids[index], self._mask[index]
        column = self._architecture.tensor(tokens)[:, None]
        self._ids = torch.cat([self._ids, column], dim=1)
        self._mask = torch.cat([self._mask, torch.ones_like(column)], dim=1)
        limit = self._architecture.context_length
        if limit is None or self._ids.shape[1] <= limit:
            self._run(1)
            return
        # The row that needed this much padding has left. Some models size their attention mask
        # by the context, so start again without the columns that no row uses.
        width = int(self._mask.sum(dim=1).max())
        self._ids, self._mask, self.cache = self._ids[:, -width:], self._mask[:, -width:], None
        self._run(width)

    def _run(self, new: int) -> None:
        inputs = {"input_ids": self._ids[:, -new:].contiguous(), "attention_mask": self._mask}
        if "position_ids" in self._architecture.parameters:
            inputs["position_ids"] = (self._mask.cumsum(dim=1)[:, -new:] - 1).clamp(min=0)
        self.logits, self.cache = self._architecture.forward(self.cache, use_cache=True, **inputs)


class EncoderDecoderBatch:
    """The rows of an encoder-decoder model, with one cache. The encoder runs once."""

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._architecture = architecture
        ids, self._mask = _pad(architecture, prompts, left=False)
        self._encoded = architecture.encode(ids, self._mask).last_hidden_state
        self._prompt_of_row = list(range(len(prompts)))
        self.cache: Any = None
        self._run([architecture.decoder_start()] * len(prompts))

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""
        if parents != list(range(len(self._prompt_of_row))):
            index = self._architecture.tensor(parents)
            prompt_of_row = [self._prompt_of_row[parent] for parent in parents]
            same_prompts = prompt_of_row == self._prompt_of_row
            gather_rows(self.cache, index, same_prompts=same_prompts)
            if not same_prompts:
                self._encoded = self._encoded[index.to(self._encoded.device)]
                self._mask, self._prompt_of_row = self._mask[index], prompt_of_row
        self._run(tokens)

    def _run(self, tokens: list[int]) -> None:
        self.logits, self.cache = self._architecture.forward(
            self.cache,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=self._architecture.tensor(tokens)[:, None],
        )
