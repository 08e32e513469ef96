"""What a call reports beside its tokens: logprobs, each step's best tokens, and those it kept."""

import dataclasses
import math
from typing import NamedTuple, Self

from pydecode import _core
from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import LOGPROB_KINDS
from pydecode._inputs.scalars import boolean, choice, integer
from pydecode.results import Generation


@dataclasses.dataclass
class Reports:
    """What was collected for one sequence. A list that was asked for has an item for each step."""

    raw: list[float] = dataclasses.field(default_factory=list)  # the model's own logprobs
    processed: list[float] = dataclasses.field(default_factory=list)  # after the settings
    tops: list[dict[int, float]] = dataclasses.field(default_factory=list)  # token to logprob
    kept: list[Array] = dataclasses.field(default_factory=list)  # the ids that could be drawn


class Reporting(NamedTuple):
    """What a call asks to have reported."""

    kind: str | None  # the argument `logprobs`: "raw", "processed", "both" or None
    top: int  # the argument `top_logprobs`
    kept: bool = False  # the argument `kept_tokens`

    @classmethod
    def checked(
        cls,
        logprobs: object,
        top_logprobs: object,
        kept_tokens: object = False,
        *,
        beams: bool = False,
    ) -> Self:
        """Read the three arguments, and refuse what cannot be reported together or with `beams`."""
        top = integer("top_logprobs", top_logprobs, 0, _core.MAX_VOCAB)
        if logprobs is None and top:
            raise ValueError("top_logprobs needs logprobs='raw' or logprobs='processed'.")
        if beams and top and logprobs == "processed":
            raise ValueError("beam search reports top_logprobs only with logprobs='raw'.")
        kept = boolean("kept_tokens", kept_tokens or False)
        if kept and beams:
            raise ValueError("kept_tokens is for independent samples, with one beam. Leave it out.")
        kind = None if logprobs is None else choice("logprobs", logprobs, LOGPROB_KINDS)
        return cls(kind, top, kept)

    def logprobs(self, reports: Reports) -> list[float]:
        """Return those that `Generation.logprobs` holds."""
        return reports.processed if self.kind == "processed" else reports.raw

    def generation(self, bare: Generation, reports: Reports) -> Generation:
        """Return a result that has only its tokens so far, with the reports that were asked for."""
        logprobs = self.logprobs(reports)
        return dataclasses.replace(
            bare,
            logprobs=logprobs if self.kind else bare.logprobs,
            logprob=math.fsum(logprobs) if self.kind else bare.logprob,
            top_logprobs=reports.tops if self.top else None,
            processed_logprobs=reports.processed if self.kind == "both" else None,
            kept_tokens=reports.kept if self.kept else None,
        )
