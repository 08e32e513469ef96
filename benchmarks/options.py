"""What one run of the benchmarks covers."""

from dataclasses import dataclass

from benchmarks import logits


@dataclass(frozen=True)
class Options:
    """The command line's choices, as the sections need them."""

    words: tuple[str, ...]
    peers: tuple[str, ...]
    rounds: int
    vocab: int

    def wants(self, case: str) -> bool:
        """Whether a case's name holds every word of the filter."""
        return all(word.lower() in case.lower() for word in self.words)

    @property
    def full_size(self) -> bool:
        """Whether the synthetic logits have the size for which the targets are stated."""
        return self.vocab == logits.VOCAB
