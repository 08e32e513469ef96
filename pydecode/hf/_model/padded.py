"""The runners that hold all rows in one padded batch, with one cache."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from pydecode.hf._model.architecture import Architecture


class CacheRows:
    """Which prompt each row of a covered cache continues, so that a gather moves little."""

    def __init__(self, prompts: int) -> None:
        self._prompt_of = list(range(prompts))
        self._steps = 0

    def fork(self, cache: Any, parents: Sequence[int]) -> bool:
        """Make row r what row ``parents[r]`` was. Say whether some row now has another prompt."""
        if list(parents) == list(range(len(self._prompt_of))):
            return False
        index = torch.tensor(parents)
        before, self._prompt_of = self._prompt_of, [self._prompt_of[row] for row in parents]
        if self._prompt_of != before:
            cache.reorder_cache(index)
            return True
        # Beams swapped places. Their prompt, often most of the cache, need not move, and nor
        # need the cross-attention, which depends on nothing else.
        for layer in getattr(cache, "self_attention_cache", cache).layers:
            for states in (
                (layer.keys, layer.values) if self._steps and layer.get_seq_length() else ()
            ):
                newest = states[..., -self._steps :, :]
                newest.copy_(newest[index.to(states.device)])
        return False

    def step(self, cache: Any, parents: Sequence[int]) -> bool:
        """Do a `fork` before each row gets a token of its own."""
        moved = self.fork(cache, parents)
        self._steps += 1
        return moved


class CausalBatch:
    """The rows of a decoder-only model, padded on the left."""

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._architecture = architecture
        self._ids, self._mask = architecture.pad(prompts, left=True)
        self._rows = CacheRows(len(prompts))
        self.cache: Any = None
        self._run(self._ids.shape[1])

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""
        self._rows.step(self.cache, parents)
        column = self._architecture.tensor(tokens)[:, None]
        self._ids = torch.cat([self._ids[parents], column], dim=1)
        self._mask = torch.cat([self._mask[parents], torch.ones_like(column)], dim=1)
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
    """The rows of an encoder-decoder model. The encoder runs once."""

    def __init__(self, architecture: Architecture, prompts: list[list[int]]) -> None:
        self._architecture = architecture
        ids, self._mask = architecture.pad(prompts, left=False)
        self._encoded = architecture.encode(ids, self._mask).last_hidden_state
        self._rows = CacheRows(len(prompts))
        self.cache: Any = None
        self._run([architecture.decoder_start()] * len(prompts))

    def advance(self, tokens: list[int], parents: list[int]) -> None:
        """Continue row ``parents[r]`` with ``tokens[r]``, and update `logits`."""
        if self._rows.step(self.cache, parents):
            self._encoded, self._mask = self._encoded[parents], self._mask[parents]
        self._run(tokens)

    def _run(self, tokens: list[int]) -> None:
        self.logits, self.cache = self._architecture.forward(
            self.cache,
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=self._architecture.tensor(tokens)[:, None],
        )
