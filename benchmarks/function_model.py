"""A transformers model that costs nothing, so that ``generate`` spends its time on the search."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput


class FunctionModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Takes its ``[rows, vocab]`` logits from a function of the token ids."""

    config_class = transformers.GPT2Config

    def __init__(self, function: Callable[[torch.Tensor], Any], vocab: int) -> None:
        ids = {"bos_token_id": 0, "eos_token_id": 0}
        super().__init__(transformers.GPT2Config(vocab_size=vocab, n_positions=2**20, **ids))
        self.generation_config = transformers.GenerationConfig(use_cache=False)
        self.function = function
        self.gives_the_device = torch.nn.Parameter(torch.zeros(1))

    def forward(self, input_ids: Any, attention_mask: Any = None, **_: Any) -> CausalLMOutput:
        """Return the logits of the last position."""
        return CausalLMOutput(logits=torch.as_tensor(self.function(input_ids))[:, None])
