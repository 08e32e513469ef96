"""Which logprobs a call asks for, and the results that carry them."""

import math
from typing import Any, NamedTuple, Self

from pydecode import _core
from pydecode._inputs.scalars import choice, integer
from pydecode.results import FinishReason, Generation


class Reporting(NamedTuple):
    """The arguments `logprobs` and `top_logprobs`."""

    kind: str | None
    top: int

    @classmethod
    def checked(cls, logprobs: Any, top_logprobs: Any) -> Self:
        top = integer("top_logprobs", top_logprobs, 0, _core.MAX_VOCAB)
        if logprobs is None and top:
            raise ValueError("top_logprobs needs logprobs='raw' or logprobs='processed'.")
        kinds = ("raw", "processed")
        return cls(None if logprobs is None else choice("logprobs", logprobs, kinds), top)

    def generation(
        self,
        tokens: list[int],
        reason: FinishReason,
        logprobs: list[float],
        tops: list[dict[int, float]],
        score: float | None = None,
    ) -> Generation:
        """Return a result that holds what was asked for."""
        return Generation(
            tokens=tokens,
            finish_reason=reason,
            score=score,
            logprobs=logprobs if self.kind else None,
            logprob=math.fsum(logprobs) if self.kind else None,
            top_logprobs=tops if self.top else None,
        )
