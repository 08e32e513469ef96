"""Scoring tokens from logits, or from the hidden states before a plain output layer."""

import math
from typing import Any, Self

import torch

from pydecode import _core
from pydecode.head import head_logprobs
from pydecode.hf._model.architecture import Architecture
from pydecode.logprobs import token_logprobs

# How many logits may exist at a time: 128 MiB in float32.
LOGITS_AT_ONCE = 2**25
# On the tiled route each continuation costs about one more row, to learn if it is greedy.
_TOKENS_WORTH_TILING = 8
# A token this likely is the best one, with room to spare for rounding.
_SURELY_BEST = math.log(0.51)

# Each token's logprob, and for each continuation whether all its tokens are the best ones.
Scored = tuple[torch.Tensor, list[bool]]


def from_logits(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logprob of each row's token, and whether it is the row's best."""
    tokens = tokens.to(logits.device)
    if logits.is_cpu:
        logprobs = token_logprobs(logits, tokens)
    else:  # copying the logits to the host would take longer than the model did
        logprobs = -torch.nn.functional.cross_entropy(logits.float(), tokens, reduction="none")
    return logprobs.cpu(), (logits.argmax(dim=-1) == tokens).cpu()


class OutputLayer:
    """A causal model whose logits are one linear layer's result, and nothing more."""

    def __init__(self, body: Any, head: torch.nn.Linear) -> None:
        self._body, self._head = body, head

    @classmethod
    def probe(cls, architecture: Architecture) -> Self | None:
        """Split a model, if the parts give the logits of its own forward, bit for bit.

        A tolerance would miss a soft cap, which changes small logits very little.
        """
        model = architecture.inner
        head = model.get_output_embeddings()
        body = getattr(model, "base_model", model)
        if architecture.is_encoder_decoder or type(head) is not torch.nn.Linear or body is model:
            return None
        ids = architecture.tensor([[head.out_features * part // 7 for part in (1, 4, 2, 3)]])
        ids = ids[:, : architecture.context_length] % (architecture.vocab_size or head.out_features)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        own = architecture.run(0, **inputs, use_cache=False).logits
        layer = cls(body, head)
        try:
            logits = layer._logits(layer.hidden_states(inputs))
        except (AttributeError, RuntimeError, TypeError):  # the body's output doesn't fit the head
            return None
        return layer if torch.equal(logits.to(own), own) else None

    def hidden_states(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        """Run all of the model but its last layer."""
        output = self._body(**inputs, use_cache=False, return_dict=True)
        hidden: torch.Tensor = output.last_hidden_state
        return hidden

    def score(self, hidden: torch.Tensor, tokens: torch.Tensor, lengths: list[int]) -> Scored:
        """Score one token for each row of `hidden`. The continuations have these `lengths`."""
        weight = self._head.weight
        # A half-precision model rounds its logits, and the float32 tiles would not.
        exact = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        enough = len(tokens) >= max(_core.HEAD_ROWS, _TOKENS_WORTH_TILING * len(lengths))
        if weight.is_cpu and exact and enough:
            logprobs = head_logprobs(hidden, weight, tokens, bias=self._head.bias)
            return logprobs, self._are_greedy(hidden, tokens, logprobs, lengths)
        logprobs, best = self._through_logits(hidden, tokens)
        return logprobs, [bool(part.all()) for part in torch.split(best, lengths)]

    def _are_greedy(
        self, hidden: torch.Tensor, tokens: torch.Tensor, logprobs: torch.Tensor, lengths: list[int]
    ) -> list[bool]:
        """Settle what logprobs alone cannot, from the logits of as few rows as will do."""
        spans = torch.split(torch.arange(len(tokens)), lengths)
        best = logprobs > _SURELY_BEST
        # The best token is at least as likely as the mean, so one below that rules a text out.
        possible = logprobs > math.log(0.99 / self._head.out_features)
        open_spans = [span for span in spans if possible[span].all()]
        # Nearly every other text fails at its least likely token. The rest get a full check.
        worst = [span[logprobs[span].argmin()][None] for span in open_spans]
        self._settle(best, worst, hidden, tokens)
        rest = [span for span, row in zip(open_spans, worst, strict=True) if best[row]]
        self._settle(best, rest, hidden, tokens)
        return [bool(best[span].all()) for span in spans]

    def _settle(
        self,
        best: torch.Tensor,
        spans: list[torch.Tensor],
        hidden: torch.Tensor,
        tokens: torch.Tensor,
    ) -> None:
        if rows := [row for span in spans for row in span[~best[span]].tolist()]:
            best[rows] = self._through_logits(hidden[rows], tokens[rows])[1]

    def _through_logits(
        self, hidden: torch.Tensor, tokens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = max(LOGITS_AT_ONCE // self._head.out_features, 1)
        pieces = zip(torch.split(hidden, rows), torch.split(tokens, rows), strict=True)
        results = [from_logits(self._logits(states), ids) for states, ids in pieces]
        logprobs, best = map(torch.cat, zip(*results, strict=True))
        return logprobs, best

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        # Not the layer's own call: a hook on it must fail the probe, as the tiles cannot run one.
        weight = self._head.weight
        return torch.nn.functional.linear(hidden.to(weight.device), weight, self._head.bias)
