"""Drawing drafts from the logits of a cheaper model.

A draft is drawn with its row's own settings, constraint and noise. So wherever the two models
roughly agree, the same token wins in both.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pydecode._engine.drafts import LiveSample
from pydecode._engine.masks import mask_of
from pydecode._engine.request import Request
from pydecode._engine.samples import core_rows
from pydecode._inputs.arrays import Array, as_float32, read_logits
from pydecode._inputs.logits import Logits
from pydecode._rows import core


class DraftRows:
    """Copies of some samples, which draw ahead of them.

    A user's stages and `mask_fn` are left out, as they must see only the steps that are taken.
    """

    def __init__(self, rows: Sequence[LiveSample]) -> None:
        samples = [row.sample for row in rows]
        self._core_rows = core_rows(
            [(_without_user_stages(sample.request), sample.number) for sample in samples],
            [np.array(sample.tokens, np.int64) for sample in samples],
        )
        for place, row in enumerate(rows):
            if row.trail:
                self._core_rows.set_trail(place, row.trail)
        self._cursors = [None if s.cursor is None else s.cursor.fork() for s in samples]
        self.drafts: list[list[int]] = [[] for _ in rows]

    @property
    def has_ended(self) -> bool:
        """Whether any row has drawn its last token."""
        return any(self._core_rows.each_finished())

    def draw(self, logits: Logits) -> Array:
        """Add a token to each draft, and return those. A ValueError says that a row has none."""
        return self._draw(logits, mask_of(self._cursors, None, logits.shape))

    def draw_with_leads(self, logits: Logits, leads: Sequence[float]) -> tuple[Array, list[int]]:
        """Do `draw`, and also count for each token how many of these `leads` it has.

        A token has a lead if it would still win with its logit that much lower.
        """
        mask = mask_of(self._cursors, None, logits.shape)
        values = np.array(as_float32(read_logits(logits.gathered())))
        winners = core.draw(self._core_rows, values, mask, advance=False)
        at_winners = np.arange(len(winners)), winners
        winning_values = values[at_winners]
        counts = np.zeros(len(winners), np.int64)
        for lead in leads:
            values[at_winners] = winning_values - lead
            counts += core.draw(self._core_rows, values, mask, advance=False) == winners
        return self._draw(logits, mask), counts.tolist()

    def _draw(self, logits: Logits, mask: Array | None) -> Array:
        tokens = core.draw(self._core_rows, logits.final(mask), mask, advance=True)
        for place, token in enumerate(tokens.tolist()):
            self.drafts[place].append(token)
            cursor = self._cursors[place]
            if cursor is not None:
                self._cursors[place] = cursor.after(token)
        return tokens


def _without_user_stages(request: Request) -> Request:
    stages = request.config.order or ()
    if not any(map(callable, stages)):
        return request
    order = [stage for stage in stages if not callable(stage)]
    return dataclasses.replace(request, config=request.config.replace(order=order or None))
