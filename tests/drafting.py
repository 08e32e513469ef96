"""A simulated clock for drafts, so that what they do does not depend on the machine's speed."""

from pydecode import _models
from pydecode._engine.pace import Pace
from pydecode._engine.runners.coarse import CoarseBatch
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._engine.scheduler import Scheduler


class Simulation:
    """Time passes only in the steps of models. It also counts what drafts did."""

    def __init__(self, monkeypatch):
        # What things take.
        self.step = 1.0
        self.token = 0.04  # each one that a step reads
        self.draw = 0.0
        self.draft_step = 0.3
        self.copy = 8.0
        self.granted = 0.0  # to the account of each new drafter

        self.now = 0.0
        self.drafted = []  # the number of drafted tokens in each call of the model
        self.accepted = self.draft_steps = self.copies = 0
        # How many calls of the model, and accepted tokens, came before the last copy.
        self.copied_at = self.accepted_before_copy = 0

        def before(owner, name, action):
            method = getattr(owner, name)

            def simulated(instance, *arguments, **options):
                action(instance, *arguments)
                return method(instance, *arguments, **options)

            monkeypatch.setattr(owner, name, simulated)

        before(Scheduler, "_run", self._run)
        before(FixedBatch, "_step", self._step_draft)
        before(CoarseBatch, "_read", self._step_draft)
        before(CoarseBatch, "make_copy", self._make_copy)
        monkeypatch.setattr(_models, "Pace", self._new_pace)

    def seconds(self, call):
        """Return how long a call takes."""
        started = self.now
        call()
        return self.now - started

    def _new_pace(self):
        pace = Pace(lambda: self.now)
        pace.grant(self.granted)
        return pace

    def _run(self, scheduler, scheduled, drafts, progress):
        rows = sum(len(part.places) for part in scheduled)
        self.now += self.draw * rows
        if scheduled[0].has_logits:
            self.accepted += rows
            return
        self.drafted.append(sum(map(len, drafts)))
        self.now += self.step + self.token * (
            rows + self.drafted[-1] + scheduler._tokens_to_prefill
        )

    def _step_draft(self, *_):
        self.draft_steps += 1
        self.now += self.draft_step

    def _make_copy(self, batch):
        self.copies += 1
        self.copied_at, self.accepted_before_copy = len(self.drafted), self.accepted
        self.now += self.copy
