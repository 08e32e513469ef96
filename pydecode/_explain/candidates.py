"""What tables and plots read of an explanation: its stages, and what became of each token."""

from typing import NamedTuple, Protocol

from pydecode._explain.trace import Stage
from pydecode.config import SamplingConfig


class Candidate(NamedTuple):
    """What became of one token. docs/explain.md describes the fields."""

    id: int
    text: str | bytes | None
    rank: int
    before: float
    after: float
    removed_by: str | None


class ExplainedRow(Protocol):
    """The data of an `Explanation`, for the modules that it calls on to show itself."""

    config: SamplingConfig
    name: str
    stages: tuple[Stage, ...]
    tokens: list[Candidate]
    drawn: int | None

    def token(self, token: int | str) -> Candidate:
        """Return what became of any token, given by id or by text."""
