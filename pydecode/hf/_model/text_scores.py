"""From logits to the scores of given tokens, and from those to the scores of texts."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pydecode._engine.scoring import ScoredText
from pydecode.logprobs import token_logprobs


class TextScore(NamedTuple):
    """The logprob of each token of a continuation, and whether all are the model's best ones."""

    logprobs: list[float]
    is_greedy: bool


ScoredBatch = list[tuple[ScoredText, TextScore]]


class TokenScores(NamedTuple):
    """For each of some given tokens, its logprob and whether it is the model's best."""

    logprobs: Tensor
    is_best: Tensor

    def by_text(self, lengths: Sequence[int]) -> list[TextScore]:
        """Split the tokens into texts of these lengths."""
        logprobs_of_each = torch.split(self.logprobs, list(lengths))
        is_best_of_each = torch.split(self.is_best, list(lengths))
        return [
            TextScore(logprobs.tolist(), is_greedy=bool(is_best.all()))
            for logprobs, is_best in zip(logprobs_of_each, is_best_of_each, strict=True)
        ]


def from_logits(logits: Tensor, tokens: Tensor, temperature: float) -> TokenScores:
    """Score one token for each row of logits."""
    tokens = tokens.to(logits.device)
    if logits.is_cpu:
        logprobs = token_logprobs(logits, tokens, temperature=temperature)
    else:  # copying the logits to the host would take longer than the model did
        scaled = logits.float() / temperature
        logprobs = -torch.nn.functional.cross_entropy(scaled, tokens, reduction="none")
        if logprobs.isnan().any():  # the core says what is wrong
            return from_logits(logits.cpu(), tokens, temperature)
    is_best = logits.argmax(dim=-1) == tokens
    return TokenScores(logprobs.cpu(), is_best.cpu())


def from_logits_in_parts(
    logits: Iterable[Tensor], tokens: Iterable[Tensor], temperature: float
) -> TokenScores:
    """Do `from_logits` for each part. If `logits` is lazy, only one part exists at a time."""
    # With a loop in place of map, its variable would keep a part alive while the next is made.
    parts = list(map(from_logits, logits, tokens, itertools.repeat(temperature)))
    return TokenScores(
        logprobs=torch.cat([part.logprobs for part in parts]),
        is_best=torch.cat([part.is_best for part in parts]),
    )
