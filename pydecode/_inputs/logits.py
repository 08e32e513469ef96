"""`Logits`: what a model gave for one step, in the form in which it passes through pydecode."""

from typing import Any, Protocol, TypeAlias

import numpy as np

from pydecode._inputs.arrays import Array, HostBuffer, Pending, is_tensor, read_logits


class TensorLike(Protocol):
    """A torch tensor, as far as it is used where torch cannot be imported."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""

    def __getitem__(self, index: Any, /) -> Any: ...


# Logits of shape [rows, vocab], as a model gives them.
ModelOutput: TypeAlias = Array | TensorLike | Pending
# What the core reads: an array, or an array and the numbers of the rows that are meant.
CoreLogits: TypeAlias = Array | tuple[Array, Array]


class Logits:
    """One row of next-token logits for each sequence of a step.

    Row r is ``source[rows[r]]``, or ``source[r]`` if `rows` is None. So sequences can share a row,
    and a part of a batch can be handed on, with no copy: the core reads the rows where they lie.

    Under guidance, `unguided` holds the model's own logits for the same sequences.
    """

    __slots__ = ("rows", "source", "unguided")

    def __init__(
        self, source: ModelOutput, rows: Array | None = None, unguided: "Logits | None" = None
    ) -> None:
        self.source = source
        self.rows = rows
        self.unguided = unguided

    def __len__(self) -> int:
        return self.source.shape[0] if self.rows is None else len(self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of sequences, and the size of the vocabulary."""
        rows, vocab = self.source.shape
        return rows if self.rows is None else len(self.rows), vocab

    def select(self, places: Array) -> "Logits":
        """Return the logits of the sequences at these places, which may repeat."""
        rows = places if self.rows is None else self.rows[places]
        unguided = None if self.unguided is None else self.unguided.select(places)
        return Logits(self.source, rows, unguided)

    def final(self, mask: Array | None) -> "Logits":
        """Return the logits to choose tokens from, under this mask.

        Whatever chooses tokens calls this first. It matters for logits that combine two sets,
        since contrastive decoding counts from the best token that the mask allows.
        """
        return self

    def on_host(self, buffer: HostBuffer) -> "Logits":
        """Return the same logits in the host's memory."""
        source = buffer(self.source)
        return self if source is self.source else Logits(source, self.rows)

    def gathered(self) -> Any:
        """Return the rows as one array or tensor, or as pending logits if the source is."""
        if self.rows is None:
            return self.source
        return self.source[self.rows.tolist() if is_tensor(self.source) else self.rows]


def core_logits(logits: object) -> CoreLogits:
    """Return `Logits`, or any array that a user passed, as the core takes them."""
    if not isinstance(logits, Logits):
        return read_logits(logits)
    if logits.rows is None:
        return read_logits(logits.source)
    return read_logits(logits.source), np.array(logits.rows, np.int64)


def checked_output(output: Any, rows: int) -> Logits:
    """Return what a user's model gave, if it has one row of logits for each of so many rows."""
    if isinstance(output, Logits):  # which are checked already
        return output
    if not (is_tensor(output) or isinstance(output, Pending)):
        output = read_logits(output, "the model's output")
    shape = tuple(output.shape)
    if len(shape) == 3 and shape[:2] == (rows, 1):  # only the last position was computed
        return Logits(output[:, 0])
    if len(shape) != 2 or shape[0] != rows:
        hint = " Return the last position alone: logits[:, -1]." if len(shape) == 3 else ""
        raise ValueError(
            f"the model must return logits of shape [{rows}, vocab], got {list(shape)}.{hint}"
        )
    return Logits(output)
