"""Drafts from another model, which has a runner and a KV cache of its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pydecode._engine.drafters.acceptance import AcceptanceRates
from pydecode._engine.drafters.drawing import DraftRows
from pydecode._engine.drafters.lengths import best_length
from pydecode._engine.drafts import FROM_DRAFT, DraftOrder, LiveSample, warn_of_no_effect
from pydecode._engine.pace import Pace
from pydecode._engine.runner import Purpose, Runner
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._engine.runners.read_ahead import MOST_TOKENS_WITH_DRAFTS
from pydecode._engine.samples import Sample

# Where the estimate starts of how often it draws the model's token. That counts as so many guesses.
_RATE = 0.7
_PRIOR_WEIGHT = 3
# Its step is timed only once the budget is this large, in steps of the model.
_BUDGET_FOR_TIMING = 0.75


class DraftRunner(NamedTuple):
    """What runs a draft model."""

    runner: Runner[Any]
    runs_user_code: bool


class DraftModel:
    """The drafter of a model. That is opened only when it is first needed, which takes time too."""

    def __init__(
        self, open_runner: Callable[[], DraftRunner], vocab: int | None, context: int | None
    ) -> None:
        self.runs_user_code = False
        self._open_runner = open_runner
        self._batch: FixedBatch | None = None
        self._vocab = vocab or np.inf
        self._context = context or np.inf
        self._rates = AcceptanceRates([_RATE], _PRIOR_WEIGHT)
        # The length that each sample had when it was last read.
        self._read_lengths: dict[Sample, int] = {}
        self._has_warned = False

    def propose(self, order: DraftOrder, pace: Pace) -> list[list[int]]:
        """Return a guess at each row's next tokens, as far as that should pay."""
        self._rates.learn()
        drafts: list[list[int]] = [[] for _ in order.rows]
        costs = order.costs
        if costs.draft_step is None:
            if costs.budget >= _BUDGET_FOR_TIMING:
                self._time_a_step(order, pace)
            return drafts

        # It must first read what it has missed, such as the prompts. It is taken to be as much
        # quicker than the model there as in a step.
        unread = sum(self._unread_tokens(row.sample) for row in order.rows)
        prefills = unread > MOST_TOKENS_WITH_DRAFTS
        prefill_cost = unread * costs.prefill * costs.draft_step if prefills else 0.0
        budget = costs.budget - prefill_cost
        length = best_length(order, self._rates.rate(0), costs.draft_step, budget)
        if length.saving * order.most_steps <= prefill_cost or not length.tokens:
            return drafts
        places = [
            place
            for place, row in enumerate(order.rows)
            if self._can_read(row.sample, min(length.tokens, order.limits[place]))
        ]
        if not places:
            return drafts

        started = pace.clock()
        guesses, steps = self._draw([order.rows[place] for place in places], length.tokens)
        if not prefills:
            pace.note_draft_steps(pace.clock() - started, costs.rows, steps)
        for place, guess in zip(places, guesses, strict=True):
            drafts[place] = guess[: order.limits[place]]
            self._rates.note_guess(order.rows[place].sample, drafts[place], [0] * len(guess))
        return drafts

    def free_memory(self) -> None:
        """Close the runner, with its KV cache. The next draft opens another."""
        self._batch = None
        self._read_lengths = {}

    def _time_a_step(self, order: DraftOrder, pace: Pace) -> None:
        """Learn its speed, before the target is made to read any of its guesses."""
        samples = [row.sample for row in order.rows if self._can_read(row.sample, more_tokens=0)]
        if not samples:
            return
        batch = self._opened_batch()
        sequences = [sample.sequence() for sample in samples]
        # One token is enough for that, but the user's code may count on getting whole rows.
        if not self.runs_user_code:
            sequences = [sequence[:1] for sequence in sequences]
        started = pace.clock()
        with _blamed_on_draft():
            batch.start(sequences)
        pace.note_draft_steps(pace.clock() - started, order.costs.rows, steps=1)
        self._read_lengths = dict(zip(samples, map(len, sequences), strict=True))

    def _opened_batch(self) -> FixedBatch:
        if self._batch is None:
            with _blamed_on_draft():
                opened = self._open_runner()
            self.runs_user_code = opened.runs_user_code
            self._batch = FixedBatch(opened.runner)
            self._batch.purpose = Purpose.GUESS
        return self._batch

    def _unread_tokens(self, sample: Sample) -> int:
        length = len(sample.request.prompt.history) + len(sample.tokens)
        return max(length - self._read_lengths.get(sample, 0), 0)

    def _can_read(self, sample: Sample, more_tokens: int) -> bool:
        sequence = sample.sequence()
        if sequence.max() >= self._vocab:
            self._warn(f"on a row with a token past its model's {self._vocab} tokens")
            return False
        if len(sequence) + more_tokens > self._context:
            self._warn(f"on a row that outgrows its model's context of {self._context} tokens")
            return False
        return True

    def _draw(self, rows: list[LiveSample], length: int) -> tuple[list[list[int]], int]:
        """Return up to `length` tokens that it draws after each row, and its number of steps."""
        batch = self._opened_batch()
        sequences = [row.sample.sequence() for row in rows]
        draft_rows = DraftRows(rows)
        with _blamed_on_draft():
            logits = batch.move_to(sequences)
        steps = 1
        while True:
            try:
                tokens = draft_rows.draw(logits)
            except ValueError as error:  # the settings may suit the target's logits alone
                self._warn(f"where its model's logits give no token ({str(error).rstrip('.')})")
                break
            if steps == length or draft_rows.has_ended or tokens.max() >= self._vocab:
                break
            with _blamed_on_draft():
                logits = batch.advance(tokens, np.arange(len(tokens)), after_user_code=False)
            steps += 1
        self._read_lengths = {
            row.sample: len(sequence) + steps - 1
            for row, sequence in zip(rows, sequences, strict=True)
        }
        return draft_rows.drafts, steps

    def _warn(self, where: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_of_no_effect(where)


@contextlib.contextmanager
def _blamed_on_draft() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(FROM_DRAFT)
        raise
