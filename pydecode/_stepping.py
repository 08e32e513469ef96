"""The model's side of the decoding loop."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pydecode._arrays import Array, is_tensor, read_logits


class SteppedModel(Protocol):
    """A model that keeps its own state, such as a KV cache."""

    def start(self, prompts: list[Array], /) -> Any:
        """Return the logits of each prompt's next token."""

    def advance(self, tokens: Array, parents: Array, /) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""


Model = SteppedModel | Callable[[list[Array]], Any]


class _WholeSequences:
    """Steps a function of whole sequences."""

    def __init__(self, function: Callable[[list[Array]], Any]) -> None:
        self._function = function
        self._sequences: list[Array] = []

    def start(self, prompts: list[Array]) -> Any:
        self._sequences = prompts
        return self._function([row.copy() for row in prompts])

    def advance(self, tokens: Array, parents: Array) -> Any:
        pairs = zip(parents, tokens, strict=True)
        return self.start([np.append(self._sequences[parent], token) for parent, token in pairs])


def stepped(model: Any) -> SteppedModel:
    """Return either kind of model as one that has `start` and `advance`."""
    if hasattr(model, "start") and hasattr(model, "advance"):
        return model  # type: ignore[no-any-return]
    if hasattr(model, "generation_config"):
        raise TypeError("model is a transformers model. Wrap it: pydecode.hf.Model(model).")
    if not callable(model):
        raise TypeError(
            "model must be a function from token ids to logits, or have the methods start and "
            f"advance, got {type(model).__name__}."
        )
    return _WholeSequences(model)


def check_logits(logits: Any, rows: int) -> Any:
    """Return a model's output, if it has one row of logits for each live row."""
    if not is_tensor(logits):
        logits = read_logits(logits, "the model's output")
    shape = tuple(logits.shape)
    if len(shape) != 2 or shape[0] != rows:
        hint = " Return the last position alone: logits[:, -1]." if len(shape) == 3 else ""
        raise ValueError(
            f"the model must return logits of shape [{rows}, vocab], got {list(shape)}.{hint}"
        )
    return logits


class Prompts:
    """The prompts of one call, as the model and as the sampler see them."""

    def __init__(self, model: Any, prompts: list[Array], limits: Array) -> None:
        vocab = getattr(model, "vocab_size", None)
        context = getattr(model, "context_length", None)
        for index, prompt in enumerate(prompts):
            if vocab is not None and prompt.size and prompt.max() >= vocab:
                raise ValueError(
                    f"token id {prompt.max()} in prompt {index} is outside the model's vocabulary "
                    f"of {vocab}. Check that the tokenizer belongs to this model."
                )
            if context is not None and len(prompt) > context:
                raise ValueError(
                    f"prompt {index} has {len(prompt)} tokens, but the model's context holds "
                    f"{context}. Shorten it."
                )
        decoder = model.decoder_prompts(prompts) if hasattr(model, "decoder_prompts") else None
        self.inputs = prompts
        self.histories = (
            prompts if decoder is None else [np.array(row, np.int64) for row in decoder]
        )
        # What the default streams hash.
        self.identities = prompts
        if decoder is not None:
            self.identities = list(map(np.concatenate, zip(prompts, self.histories, strict=True)))
        asked = np.broadcast_to(limits, len(prompts)).tolist()
        self.limits: list[int] = asked
        if context is not None:
            rooms = (context - len(history) for history in self.histories)
            self.limits = list(map(min, asked, rooms))
        self.cut_by_context = [a > b for a, b in zip(asked, self.limits, strict=True)]
