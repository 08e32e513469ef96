"""What is made from a model, for as long as that does not change: its runner and its KV cache."""

import functools
from collections.abc import Iterator

import torch

from pydecode._engine.runner import Tally
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.scheduler import Scheduler
from pydecode._models import AnyModel, ModelPair, open_drafting, open_runner
from pydecode.hf._model.route import Route
from pydecode.hf._model.scorer import Scorer, scorer_for
from pydecode.hf._model.watch import ModelWatch
from pydecode.hf._open.setup import Setup
from pydecode.hf._text.calls import as_draft, with_runner_options
from pydecode.hf.model import Model


class OpenedModel:
    """A model as it was when this was made, under one setup at a time."""

    def __init__(self, model: object, setup: Setup, tally: Tally) -> None:
        self._model = with_runner_options(model, setup.runner, setup.cache_mib)
        self.runner = open_runner(self._model, for_drafts=setup.draft is not None)
        self.runner.stay_open(tally)
        self._watches = [
            ModelWatch(part._architecture.model)
            for part in _transformers_models(self._model)
            if part._cache_needs()
        ]
        self._schedule_for(setup)

    @property
    def has_cache(self) -> bool:
        """Whether anything that the model computes outlasts its call."""
        return bool(self._watches)

    def has_changed(self) -> bool:
        """Say whether what is in the cache may be out of date. This reads all the weights."""
        return any(watch.has_changed() for watch in self._watches)

    def resume(self, setup: Setup) -> bool:
        """Get ready for calls with this setup, while none runs. If that fails, open another."""
        if not self.has_cache or not setup.shares_cache_with(self.setup) or self.has_changed():
            return False
        if setup != self.setup:
            self._schedule_for(setup)
        return True

    def _schedule_for(self, setup: Setup) -> None:
        draft = as_draft(setup.draft)
        drafting = open_drafting(draft, self.runner, is_asked_for=setup.is_draft_asked_for)
        self.scheduler = Scheduler(
            self.runner, setup.batch_size, drafting, user_code_between_steps=False
        )
        self.setup = setup

    def scorer(self, temperature: float) -> Scorer:
        """Return a scorer, which shares the runner if that is packed."""
        runner = self.runner if isinstance(self.runner, PackedRunner) else None
        return scorer_for(self._route, temperature, runner)

    @functools.cached_property
    def _route(self) -> Route:
        if not isinstance(self._model, Model):
            name = type(self._model).__name__
            raise TypeError(f"score needs a transformers model, got {name}.")
        return self._model._route()


def _transformers_models(model: AnyModel) -> Iterator[Model]:
    if isinstance(model, ModelPair):
        yield from _transformers_models(model.expert)
        yield from _transformers_models(model.amateur)
    elif isinstance(model, Model):
        yield model


def follow_threads(setup: Setup) -> None:
    """Give this thread as many of torch's as the caller has. OpenMP counts them for each thread."""
    if torch.get_num_threads() != setup.threads:
        torch.set_num_threads(setup.threads)
