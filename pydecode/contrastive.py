"""Contrastive decoding: a model that favours what an expert knows and an amateur does not."""

import copy
from typing import Any

import numpy as np

from pydecode._engine.runner import Runner
from pydecode._engine.runners.combined import Contrast, ContrastedLogits
from pydecode._inputs.arrays import Array, HostBuffer
from pydecode._inputs.fields import Number, Share
from pydecode._inputs.logits import checked_output
from pydecode._models import (
    AnyModel,
    BuiltInModel,
    CacheNeed,
    ModelPair,
    as_stepped,
    check_model,
    decoder_prompts_of,
    is_stepped,
    limits_of,
    open_contrast,
    shared_budget,
    stepped_for_one_call,
    steps_of,
)

ALPHA = Share(
    name="alpha", default=0.1, help="the share of the expert's best probability that a token needs"
)
BETA = Number(name="beta", default=0.5, low=0, help="how strongly the amateur counts")


class Contrastive(ModelPair):
    """A model whose logits are ``(1 + beta) * e - beta * a`` (O'Brien and Lewis 2023).

    e and a are the log-softmaxes of two models with one vocabulary. A token with less than `alpha`
    of the expert's best probability is banned; under a call's mask, of its best allowed one. It
    goes wherever a model does: to `generate`, `pydecode.hf.complete` and `pydecode.evaluate.run`,
    which start from the expert's settings.

    Parameters
    ----------
    expert, amateur : model
        A transformers model, or any that `generate` takes.
    alpha : float
        From 0 to 1.
    beta : float
        At least 0.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def expert(rows):
    ...     return np.log([[0.5, 0.48, 0.02]] * len(rows))
    >>> def amateur(rows):
    ...     return np.log([[0.8, 0.199, 0.001]] * len(rows))
    >>> model = pydecode.Contrastive(expert, amateur)
    >>> pydecode.generate(model, [[0]], max_new_tokens=2, temperature=0)[0][0].tokens
    [1, 1]
    """

    def __init__(
        self, expert: Any, amateur: Any, alpha: float = ALPHA.default, beta: float = BETA.default
    ) -> None:
        self.alpha = ALPHA.check(alpha)
        self.beta = BETA.check(beta)
        self.expert = _as_model(expert)
        self.amateur = _as_model(amateur)
        if is_stepped(self.expert) and self.expert is self.amateur:
            raise ValueError("expert and amateur are one object, which holds one set of rows.")
        is_expert_causal = decoder_prompts_of(self.expert, []) is None
        is_amateur_causal = decoder_prompts_of(self.amateur, []) is None
        if is_expert_causal != is_amateur_causal:
            raise ValueError("expert and amateur must both be causal, or both encoder-decoders.")

        # Stored runs hold a hash of a subclass's attributes, so these keep their names and values.
        models = self.expert, self.amateur
        self._runners: list[Any] = [as_stepped(model) for model in models]
        self._buffers = HostBuffer(), HostBuffer()
        if any(getattr(model, "_pads_rows", False) for model in models):
            self._pads_rows = True
        expert_vocab, expert_context = limits_of(self._runners[0])
        amateur_vocab, amateur_context = limits_of(self._runners[1])
        self.vocab_size = _lower_limit(expert_vocab, amateur_vocab)
        self.context_length = _lower_limit(expert_context, amateur_context)

    def decoder_prompts(self, prompts: Any) -> Any:
        """Return what the expert's decoder starts from for each prompt; None for a causal model."""
        return decoder_prompts_of(self.expert, prompts)

    def start(self, prompts: Any, /, **starts: Any) -> Array:
        """Have both models read the prompts, and return the logits of each one's next token."""
        rows = list(prompts)
        self._times_started += 1
        return self._contrasted([model.start(rows, **starts) for model in self._runners], len(rows))

    def advance(self, tokens: Any, parents: Any, /) -> Array:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        tokens, parents = np.asarray(tokens), np.asarray(parents)
        outputs = [model.advance(tokens, parents) for model in self._runners]
        return self._contrasted(outputs, len(tokens))

    def _contrasted(self, outputs: list[object], rows: int) -> Array:
        expert, amateur = (
            checked_output(output, rows).on_host(buffer)
            for buffer, output in zip(self._buffers, outputs, strict=True)
        )
        contrast = Contrast(self.alpha, self.beta)
        self._last_contrast = ContrastedLogits(expert, amateur, contrast)
        return contrast.applied(expert, amateur)

    def _with_models(self, expert: AnyModel, amateur: AnyModel) -> "Contrastive":
        return Contrastive(expert, amateur, self.alpha, self.beta)

    def _cache_needs(self) -> list[CacheNeed]:
        needs: list[CacheNeed] = []
        for model in (self.expert, self.amateur):
            if isinstance(model, BuiltInModel):
                needs += model._cache_needs()
        return needs

    def _for_one_call(self) -> "Contrastive":
        without_rows = copy.copy(self)
        models = self.expert, self.amateur
        without_rows._runners = [stepped_for_one_call(model) for model in models]
        without_rows._buffers = HostBuffer(), HostBuffer()
        return without_rows

    def _open_runner(self, budget: int | None) -> Runner[Any] | None:
        if steps_of(self) != _OWN_STEPS:
            return None
        needs = self._cache_needs() if budget is None else []
        if needs:
            budget = shared_budget(needs)
        return open_contrast(self, Contrast(self.alpha, self.beta), budget)


_OWN_STEPS = Contrastive.start, Contrastive.advance


def _as_model(model: Any) -> AnyModel:
    """Check a model, and wrap one from transformers."""
    if hasattr(model, "generation_config") and not is_stepped(model):
        from pydecode.hf import Model  # only now, since it needs torch

        return Model(model)
    return check_model(model)


def _lower_limit(first: int | None, second: int | None) -> int | None:
    return min((limit for limit in (first, second) if limit is not None), default=None)
