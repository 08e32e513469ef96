"""pydecode's settings as a processor inside transformers' own loop."""

from typing import Any

import numpy as np
import torch
import transformers

from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._rows.core import NO_LIMIT
from pydecode._rows.settings import Configs, RowSettings, refuse_endless, refuse_stateful
from pydecode.hf._dropin.core_processor import CoreProcessor
from pydecode.hf._dropin.padded_prompts import PaddedPrompts


class LogitsProcessor(transformers.LogitsProcessor):
    """Apply a config's edits and stages inside the stock ``generate()``.

    The stock stages follow it, so switch them off: pass ``top_k=0``, and undo any that the
    model's generation config sets. The draw stays transformers' own.

    Parameters
    ----------
    config, **settings
        As for `pydecode.process`. What is given per row is given for each prompt.
    attention_mask : tensor, optional
        That of the prompts of a decoder-only model. With it, padding is no part of the history.
        Without it, ids that don't continue the last call's are taken to be new prompts.

    Examples
    --------
    >>> import pydecode.hf, torch
    >>> processor = pydecode.hf.LogitsProcessor(top_k=2, temperature=0.5)
    >>> processor(torch.tensor([[0]]), torch.tensor([[1.0, 3.0, 2.0]]))
    tensor([[-inf, 6., 4.]])
    """

    __module__ = "pydecode.hf"

    def __init__(
        self, config: Configs = None, *, attention_mask: torch.Tensor | None = None, **settings: Any
    ) -> None:
        row_settings = RowSettings(config, settings)
        # None if neither the mask nor a setting tells.
        self._prompt_count = row_settings.count if attention_mask is None else len(attention_mask)
        self._configs = row_settings.configs(self._prompt_count or 1)
        refuse_stateful(self._configs, "a logits processor", "Use pydecode.hf.generate")
        for row_config in self._configs:
            refuse_endless(row_config._changed, endless=True)
        self._mask = attention_mask
        # Of the generation that it last saw:
        self._prompt_ids = torch.empty(0, 0)
        self._last_length = 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        """Return the scores as `pydecode.process` gives them."""
        if not self._continues_last_call(input_ids):
            self._start_generation(input_ids)
        self._last_length = input_ids.shape[1]
        return self._in_core(input_ids, scores)

    def _continues_last_call(self, input_ids: torch.Tensor) -> bool:
        prompt_length = self._prompt_ids.shape[1]
        return (
            len(input_ids) == len(self._prompt_ids)
            and prompt_length < input_ids.shape[1] <= self._last_length + 1
            and torch.equal(input_ids[:, :prompt_length], self._prompt_ids)
        )

    def _start_generation(self, input_ids: torch.Tensor) -> None:
        """Take note of new prompts. Each may have several adjacent rows, for beams or samples."""
        row_count = len(input_ids)
        prompt_count = self._prompt_count or row_count
        width = input_ids.shape[1] if self._mask is None else self._mask.shape[1]
        if row_count % prompt_count or width > input_ids.shape[1]:
            raise ValueError(
                f"this processor was made for {prompt_count} prompts of {width} tokens, but "
                f"input_ids has the shape {tuple(input_ids.shape)}. Make one for each batch, and "
                "with an encoder-decoder model leave out attention_mask."
            )
        self._prompt_ids = input_ids[:, :width].clone()
        mask = self._mask
        if mask is not None:
            mask = mask.repeat_interleave(row_count // prompt_count, dim=0)

        # The noise is needed for XTC alone. As in `process` without prompts, it goes by row.
        needs_noise = any(config.xtc_probability for config in self._configs)
        requests = resolve(
            [Prompt(np.empty(0, int))] * row_count,
            seed=torch.default_generator if needs_noise else 0,
            max_new_tokens=NO_LIMIT,
        )
        configs = []
        for config in self._configs:
            configs += [config] * (row_count // len(self._configs))
        prompts = PaddedPrompts(self._prompt_ids, mask)
        self._in_core = CoreProcessor(requests, configs, prompts, sees_padding=False)
