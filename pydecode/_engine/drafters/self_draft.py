"""The model as its own draft: a copy of its weights in 4 bits draws, and the real ones verify."""

import math

from pydecode._engine.drafters.acceptance import AcceptanceRates
from pydecode._engine.drafters.drawing import DraftRows
from pydecode._engine.drafters.lengths import (
    DraftLength,
    best_length,
    lengths_worth_reading,
    pays_to_go_on,
)
from pydecode._engine.drafts import DraftOrder, warn_of_no_effect
from pydecode._engine.pace import Pace
from pydecode._engine.runner import Purpose
from pydecode._engine.runners.coarse import CoarseBatch
from pydecode._engine.runners.packing import CoarseModel
from pydecode.errors import is_out_of_memory

# Quantising moves logits by about a half. So a token that wins by a wide lead is nearly always
# right, and a draft should end at one that barely wins.
_LEADS = (0.5, 1.5)
# Where the estimates start: how often a token is right that has 0, 1 or 2 of the leads. Each counts
# as so many guesses.
_RATES_BY_LEAD = (0.55, 0.85, 0.99)
_PRIOR_WEIGHT = 12
# The copy is made only if it should save this share of a step, as those estimates may be off.
_LEAST_SAVING = 0.15
# A new copy may risk this share of the time that it took to make, or its first drafts would have
# to wait for their allowance.
_STAKE = 0.5
# After so many drafts in a row, the model's sketch is freed. One that is merely tried leaves it.
_DRAFTS_TO_DROP_SKETCH = 4


class SelfDraft:
    """The drafter of ``draft="self"``. It makes the copy only once that should pay back."""

    runs_user_code = False

    def __init__(self, batch: CoarseBatch) -> None:
        self._batch = batch
        self._copy: CoarseModel | None = None  # the one of the last step
        self._model_has_changed = False  # ever, since the first step
        self._lacks_memory = False

    def propose(self, order: DraftOrder, pace: Pace) -> list[list[int]]:
        """Return a guess at each row's next tokens, as far as that should pay."""
        no_drafts: list[list[int]] = [[] for _ in order.rows]
        copy = self._current_copy()
        if copy is None or self._lacks_memory:
            return no_drafts
        self._rates.learn()
        self._rates_by_lead.learn()
        # Since the last step, the user's code may have freed weights that the copy would read. So
        # `is_outdated` comes before it is made or read.
        if not copy.is_made:
            planned = best_length(order, self._rates.rate(0), copy.forecast.step, math.inf)
            if not self._should_pay_back(copy, planned, order):
                return no_drafts
            lengths = [min(planned.tokens, limit) for limit in order.limits]
            if sum(lengths) > order.costs.most_timed:
                return _drafts_for_timing(order, lengths)
            if not copy.is_outdated():
                self._make(pace)
            if not copy.is_made:
                return no_drafts

        costs = order.costs
        draft_step = copy.forecast.step if costs.draft_step is None else costs.draft_step
        length = best_length(order, self._rates.rate(0), draft_step, costs.budget)
        if _saving(length, copy, order) <= 0 or copy.is_outdated():
            self._drafts_in_a_row = 0
            return no_drafts
        self._drafts_in_a_row += 1
        if self._drafts_in_a_row >= _DRAFTS_TO_DROP_SKETCH:
            self._batch.drop_sketch()
        return self._draw(order, draft_step, length.speed_up, pace)

    def free_memory(self) -> None:
        """Free the copy, and make no other."""
        if self._copy is not None and self._copy.is_made:
            self._copy.free()
            self._give_up()

    def _give_up(self) -> None:
        self._lacks_memory = True
        warn_of_no_effect("without the memory for a 4-bit copy of the model")

    def _current_copy(self) -> CoarseModel | None:
        """Return the model's copy. After a change to the model that is a new one, not yet made."""
        copy = self._batch.copy
        if copy is not self._copy:
            if self._copy is not None:
                self._model_has_changed = True
            self._copy = copy  # which frees the old one
            if copy is not None:
                self._start_with(copy)
        return copy

    def _start_with(self, copy: CoarseModel) -> None:
        self._rates = AcceptanceRates([copy.forecast.acceptance], _PRIOR_WEIGHT)
        self._rates_by_lead = AcceptanceRates(_RATES_BY_LEAD, _PRIOR_WEIGHT)
        self._missed_steps = 0.0  # that it would have saved, had it been made
        self._drafts_in_a_row = 0

    def _should_pay_back(self, copy: CoarseModel, length: DraftLength, order: DraftOrder) -> bool:
        """Say whether the steps to come should save more than the copy takes to make.

        Where rows may end at any step, or the model may change again, things are expected to go on
        for as long again as they have.
        """
        saving, making = _saving(length, copy, order), copy.forecast.making
        if saving < _LEAST_SAVING:
            return False
        self._missed_steps += saving
        if not self._model_has_changed and saving * order.sure_steps > making:
            return True
        return self._missed_steps > making and saving * order.most_steps > making

    def _make(self, pace: Pace) -> None:
        started = pace.clock()
        try:
            self._batch.make_copy()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._give_up()
        pace.grant((1 + _STAKE) * (pace.clock() - started))

    def _draw(
        self, order: DraftOrder, draft_step: float, speed_up: float, pace: Pace
    ) -> list[list[int]]:
        """Draw tokens for as long as the drafts are likely enough to be right."""
        started = pace.clock()
        draft_rows = DraftRows(order.rows)
        leads: list[list[int]] = [[] for _ in order.rows]  # of each row's tokens
        chances: list[list[float]] = [[] for _ in order.rows]
        logits = self._batch.start([row.sequence for row in order.rows], max(order.limits))
        steps = 1
        while True:
            try:
                tokens, new_leads = draft_rows.draw_with_leads(logits, _LEADS)
            except ValueError:  # a wrong guess may be a dead end, and a right one fails by itself
                break
            for of_row, lead in zip(leads, new_leads, strict=True):
                of_row.append(lead)
            chances = [self._rates_by_lead.chances(of_row) for of_row in leads]
            if draft_rows.has_ended:
                break
            if not pays_to_go_on(order, chances, self._rates.rate(0), draft_step, speed_up):
                break
            logits = self._batch.advance(tokens)
            steps += 1
        pace.note_draft_steps(pace.clock() - started, order.costs.rows, steps)

        for row, guess, of_row in zip(order.rows, draft_rows.drafts, leads, strict=True):
            self._rates.note_guess(row.sample, guess, [0] * len(guess))
            self._rates_by_lead.note_guess(row.sample, guess, of_row)
        chances = [of_row[:limit] for of_row, limit in zip(chances, order.limits, strict=True)]
        lengths = lengths_worth_reading(chances, order.costs, speed_up)
        return [guess[:length] for guess, length in zip(draft_rows.drafts, lengths, strict=True)]


def _drafts_for_timing(order: DraftOrder, lengths: list[int]) -> list[list[int]]:
    """Return any tokens, to learn what the model takes to read so many before the copy is made."""
    if order.costs.reading[sum(lengths)] > order.costs.budget:
        return [[] for _ in order.rows]
    return [
        row.sample.tokens[-1:] * length for row, length in zip(order.rows, lengths, strict=True)
    ]


def _saving(length: DraftLength, copy: CoarseModel, order: DraftOrder) -> float:
    """Return the share of a step that drafts save, less what a sketch would have saved.

    The steps that were timed had no sketch, unless drafts have backed off. Then this errs on the
    side of leaving them off.
    """
    if order.plain_purpose is Purpose.DRAW:
        return length.saving - copy.forecast.forgone_sketch
    return length.saving
