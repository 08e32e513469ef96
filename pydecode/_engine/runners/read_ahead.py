"""The logits that a runner keeps for a sequence, from the last time that it ran the model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pydecode._inputs.logits import Logits

# A step with more tokens than this is no longer paced by reading the weights, so a drafted token
# would cost as much as a real one.
MOST_TOKENS_WITH_DRAFTS = 16


class KnownLogits(NamedTuple):
    """A sequence's next-token logits, and those after each token of its draft."""

    logits: Logits  # of the whole call of the model
    row: int  # the sequence's own
    draft: Sequence[int] = ()
    first_draft_row: int = 0  # the rows of the draft's tokens follow each other

    def after(self, token: int) -> "KnownLogits | None":
        """Return what is known of the sequence once it has this token: nothing, off its draft."""
        if not self.draft or self.draft[0] != token:
            return None
        row = self.first_draft_row
        return KnownLogits(self.logits, row, self.draft[1:], row + 1)


def known_from_call(
    logits: Logits, count: int, drafts: Sequence[Sequence[int]]
) -> list[KnownLogits]:
    """Return what a call of the model has made known of each of `count` sequences.

    Its logits have a row for each sequence, and then one for each token of each draft.
    """
    if not drafts:
        return [KnownLogits(logits, row) for row in range(count)]
    known = []
    first_draft_row = count
    for row, draft in enumerate(drafts):
        known.append(KnownLogits(logits, row, draft, first_draft_row))
        first_draft_row += len(draft)
    return known


def logits_at_hand(known: Sequence[KnownLogits | None]) -> Logits | None:
    """Return the logits of some sequences, if those of all are known. They are from one call."""
    rows = []
    for entry in known:
        if entry is None:
            return None
        rows.append(entry.row)
        logits = entry.logits
    return logits.select(np.array(rows))
