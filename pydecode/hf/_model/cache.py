"""Moving the rows of transformers' own cache, and letting it grow without a copy."""

from collections.abc import Sequence
from typing import Any

import torch


class CacheRows:
    """Which prompt each row of a cache continues, so that a gather moves little."""

    def __init__(self, prompts: int) -> None:
        self._prompt_of = list(range(prompts))
        self._steps = 0

    def gather(self, cache: Any, parents: Sequence[int], *, grows: bool = True) -> bool:
        """Make row r what row ``parents[r]`` was, and say whether some row's prompt changed.

        With `grows`, each row is about to get a token of its own.
        """
        own, self._steps = self._steps, self._steps + grows
        before, self._prompt_of = self._prompt_of, [self._prompt_of[row] for row in parents]
        if self._prompt_of != before:
            cache.reorder_cache(torch.tensor(parents))
        elif own and list(parents) != list(range(len(before))):
            # Beams swapped places. Their prompt, often most of the cache, need not move, and nor
            # need the cross-attention, which depends on nothing else.
            index = torch.tensor(parents)
            for layer in getattr(cache, "self_attention_cache", cache).layers:
                for states in (layer.keys, layer.values) if layer.get_seq_length() else ():
                    newest = states[..., -own:, :]
                    with torch.inference_mode():  # which an earlier step may have run in
                        newest.copy_(newest.index_select(0, index.to(states.device)))
        return self._prompt_of != before


def gathered(value: Any, parents: Sequence[int], count: int) -> Any:
    """Return these rows of a model's input. One with another `count` of rows serves them all."""
    if isinstance(value, dict):
        return type(value)(**{key: gathered(item, parents, count) for key, item in value.items()})
    if isinstance(value, tuple):
        return tuple(gathered(item, parents, count) for item in value)
    return value[parents] if isinstance(value, torch.Tensor) and len(value) == count else value
