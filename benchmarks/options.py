"""What one run of the benchmarks covers."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks import logits, timing


@dataclass(frozen=True)
class Options:
    """The command line's choices, as the sections need them."""

    words: tuple[str, ...]
    peers: tuple[str, ...]
    rounds: int
    vocab: int
    cpu_time: bool
    all_turns: bool
    device: str | None = None

    def measure(
        self, contenders: Mapping[str, timing.Contender], *, every_round: bool = False
    ) -> dict[str, float]:
        """Return the seconds per call of contenders that work on the calling thread."""
        clock = time.thread_time if self.cpu_time else time.perf_counter
        return timing.measure(contenders, self.rounds, clock, every_round=every_round)

    def wants(self, case: str) -> bool:
        """Whether a case's name holds every word of the filter."""
        return all(word.lower() in case.lower() for word in self.words)

    @property
    def full_size(self) -> bool:
        """Whether the synthetic logits have the size for which the targets are stated."""
        return self.vocab == logits.VOCAB
