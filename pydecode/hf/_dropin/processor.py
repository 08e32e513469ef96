"""pydecode's settings as a processor inside transformers' own loop."""

from typing import Any

import numpy as np
import torch
import transformers

from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._rows.core import NO_LIMIT
from pydecode._rows.settings import Configs, RowSettings, refuse_endless, refuse_stateful
from pydecode.hf._dropin.chain import CoreStep
from pydecode.hf._dropin.job import PaddedPrompts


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
        given = RowSettings(config, settings)
        self._count = given.count if attention_mask is None else len(attention_mask)
        self._configs = given.configs(self._count or 1)
        refuse_stateful(self._configs, "a logits processor", "Use pydecode.hf.generate")
        for one in self._configs:
            refuse_endless(one._changed, endless=True)
        self._needs_seed = any(one.xtc_probability for one in self._configs)
        self._mask = attention_mask
        self._prompt = torch.empty(0, 0)
        self._width = 0

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Return the scores as `pydecode.process` gives them."""
        if not self._continues(input_ids):
            self._start(input_ids)
        self._width = input_ids.shape[1]
        return self._step(input_ids, scores)

    def _continues(self, input_ids: torch.Tensor) -> bool:
        width = self._prompt.shape[1]
        return (
            len(input_ids) == len(self._prompt)
            and width < input_ids.shape[1] <= self._width + 1
            and torch.equal(input_ids[:, :width], self._prompt)
        )

    def _start(self, input_ids: torch.Tensor) -> None:
        total = len(input_ids)
        count = self._count or total
        width = input_ids.shape[1] if self._mask is None else self._mask.shape[1]
        if total % count or width > input_ids.shape[1]:
            raise ValueError(
                f"this processor was made for {count} prompts of {width} tokens, but input_ids "
                f"has the shape {tuple(input_ids.shape)}. Make one for each batch, and with an "
                "encoder-decoder model leave out attention_mask."
            )
        copies = total // count
        self._prompt = input_ids[:, :width].clone()
        mask = None if self._mask is None else self._mask.repeat_interleave(copies, dim=0)
        # The noise is needed for XTC alone. As in `process` without prompts, it goes by row.
        seed = torch.default_generator if self._needs_seed else 0
        requests = resolve([Prompt(np.empty(0, int))] * total, seed=seed, max_new_tokens=NO_LIMIT)
        configs = [one for one in self._configs for _ in range(total // len(self._configs))]
        prompts = PaddedPrompts(self._prompt, mask)
        self._step = CoreStep(requests, configs, prompts, padded=False)
