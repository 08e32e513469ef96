"""A model split before its output layer, so that scoring need not hold all logits."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pydecode.head import head_logprobs
from pydecode.hf._model.architecture import LOGITS_AT_ONCE, Architecture, output_layer
from pydecode.hf._model.support import has_hooks
from pydecode.hf._model.tensors import borrowed, is_dense
from pydecode.hf._model.text_scores import TextScore, TokenScores, from_logits_in_parts

# `head_logprobs` works in tiles, and does not say whether a token is the best. To learn that costs
# about one row of logits for each text, so texts must be this long on average.
_TOKENS_WORTH_TILING = 8
# It also reads the weights a second time, which few rows do not repay.
_FEWEST_TILED = 128
# A token this likely is the best one, with room to spare for rounding.
_SURELY_BEST = math.log(0.51)


class SplitModel(NamedTuple):
    """A causal model whose logits are the linear layer `head` of what `body` gives, and no more."""

    body: torch.nn.Module
    head: torch.nn.Linear
    temperature: float = 1.0

    @classmethod
    def probe(cls, architecture: Architecture, temperature: float) -> Self | None:
        """Split a model, if the parts give the logits of its own forward, bit for bit.

        A tolerance would miss a soft cap, which changes small logits very little.
        """
        model = architecture.inner
        head = output_layer(model)
        body = getattr(model, "base_model", model)
        if architecture.is_encoder_decoder or type(head) is not torch.nn.Linear or body is model:
            return None
        # These act only in some rows, or fetch offloaded weights, and the parts would skip them.
        is_wrapped = any(has_hooks(module) or "forward" in vars(module) for module in (model, head))
        if is_wrapped or architecture.invocation:
            return None

        # A few ids from all over the vocabulary.
        ids = architecture.tensor([[head.out_features * part // 7 for part in (1, 4, 2, 3)]])
        ids = ids[:, : architecture.context_length] % (architecture.vocab_size or head.out_features)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        expected = architecture.run(keep=0, **inputs, use_cache=False).logits
        split = cls(body, head, temperature)
        try:
            logits = split._logits(split.hidden_states(inputs))
        except (AttributeError, RuntimeError, TypeError):  # the body's output doesn't fit the head
            return None
        return split if torch.equal(logits.to(expected), expected) else None

    def hidden_states(self, inputs: dict[str, Tensor]) -> Tensor:
        """Run all of the model but its output layer."""
        hidden: Tensor = self.body(**inputs, use_cache=False, return_dict=True).last_hidden_state
        return hidden

    def score(self, hidden: Tensor, tokens: Tensor, lengths: list[int]) -> list[TextScore]:
        """Score texts of these `lengths`. Each row of `hidden` predicts one of their `tokens`."""
        if not self._should_tile(len(tokens), len(lengths)):
            return self._through_logits(hidden, tokens).by_text(lengths)
        weight = borrowed(self.head.weight)
        bias = None if self.head.bias is None else borrowed(self.head.bias)
        logprobs = head_logprobs(hidden, weight, tokens, bias=bias, temperature=self.temperature)
        is_best = self._known_to_be_best(hidden, tokens, logprobs, lengths)
        return TokenScores(logprobs, is_best).by_text(lengths)

    def _should_tile(self, token_count: int, text_count: int) -> bool:
        weight = self.head.weight
        is_readable = weight.is_cpu and all(map(is_dense, self.head.parameters()))
        # A half-precision model rounds its logits, and the float32 tiles would not.
        is_exact = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        is_worth_it = token_count >= max(_FEWEST_TILED, _TOKENS_WORTH_TILING * text_count)
        return is_readable and is_exact and is_worth_it

    def _known_to_be_best(
        self, hidden: Tensor, tokens: Tensor, logprobs: Tensor, lengths: list[int]
    ) -> Tensor:
        """Mark tokens that are the best, from the logits of as few rows as will do.

        All tokens of a greedy text get marked. In another text, some best ones may not.
        """
        is_best = logprobs > _SURELY_BEST

        def check(groups_of_rows: list[Tensor]) -> None:
            unsure_rows = []
            for rows in groups_of_rows:
                unsure_rows += rows[~is_best[rows]].tolist()
            if unsure_rows:
                checked = self._through_logits(hidden[unsure_rows], tokens[unsure_rows])
                is_best[unsure_rows] = checked.is_best

        # The best token is at least as likely as the mean, so one below that rules a text out.
        may_be_best = logprobs > math.log(0.99 / self.head.out_features)
        rows_of_texts = torch.split(torch.arange(len(tokens), device=tokens.device), lengths)
        candidates = [rows for rows in rows_of_texts if may_be_best[rows].all()]
        # Nearly every other text fails at its least likely token. The rest get a full check.
        least_likely = [rows[logprobs[rows].argmin()][None] for rows in candidates]
        check(least_likely)
        check([rows for rows, row in zip(candidates, least_likely, strict=True) if is_best[row]])
        return is_best

    def _through_logits(self, hidden: Tensor, tokens: Tensor) -> TokenScores:
        rows_at_once = max(LOGITS_AT_ONCE // self.head.out_features, 1)
        logits = map(self._logits, torch.split(hidden, rows_at_once))
        return from_logits_in_parts(logits, torch.split(tokens, rows_at_once), self.temperature)

    def _logits(self, hidden: Tensor) -> Tensor:
        weight = self.head.weight
        return torch.nn.functional.linear(hidden.to(weight.device), weight, self.head.bias)
