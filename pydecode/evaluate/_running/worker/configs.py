"""A run's configs on a loaded model. Each is tried once, so that a bad one stops the run early."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydecode._engine.drafts import can_draft
from pydecode._engine.request import Request
from pydecode._engine.runner import Runner
from pydecode._engine.scheduler import Scheduler
from pydecode._engine.total_length import without_max_length
from pydecode._inputs.call_options import CHAT
from pydecode.errors import LogitsError
from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._running import plan
from pydecode.evaluate._running.spec import RunSpec, check_program_samples
from pydecode.evaluate._running.stored_config import stored_config
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.prompts import EncodedPrompt


class TriedConfig(NamedTuple):
    """A config as the call gave it, as the run's record holds it, and as the run announces it."""

    options: Mapping[str, Any]  # keywords of `pydecode.hf.complete`, the run-wide ones too
    stored: StoredConfig
    plan: plan.Plan
    can_draft: bool


def try_config(
    options: Mapping[str, Any], text_model: TextModel, runner: Runner[Any], spec: RunSpec
) -> TriedConfig:
    """Resolve a config for a trial prompt and decode one step, which raises if no prompt could."""
    [request] = make_requests(text_model, [trial_prompt(text_model)], options)
    _decode_one_step(request, runner)
    stored = stored_config(request, options, text_model, spec)
    if "program" in options:
        check_program_samples(stored)  # the beams may be the model's own
    if _limit_depends_on_the_prompt(options, text_model):
        stored["max_new_tokens"] = None  # each record's settings have its own
    sources = plan.SettingSources(options, spec.swept, text_model.defaults.stored or {})
    config_plan = plan.of_config(request, stored, sources, text_model.model)
    return TriedConfig(options, stored, config_plan, can_draft(request))


def trial_prompt(text_model: TextModel) -> EncodedPrompt:
    """Return a prompt that any model can read."""
    return text_model.encoder(False, None).encode("a")


def make_requests(
    text_model: TextModel, prompts: Sequence[EncodedPrompt], options: Mapping[str, Any]
) -> list[Request]:
    """Resolve some prompts. With `max_length`, their limits are still to be cut to size."""
    keywords = {name: value for name, value in options.items() if name not in CHAT}
    keywords.pop("program", None)
    keywords.setdefault("logprobs", "raw")
    return text_model.requests(prompts, **without_max_length(keywords))


def _decode_one_step(request: Request, runner: Runner[Any]) -> None:
    """Leave out what may fail on this prompt alone: the user's code, and errors in the logits."""
    order = request.config.order
    if order:
        order = tuple(stage for stage in order if not callable(stage))
    config = request.config.replace(order=order)
    trial = dataclasses.replace(request, samples=[0], config=config, stop_fn=None)
    steps = Scheduler(runner).run([trial])
    with contextlib.closing(steps), contextlib.suppress(LogitsError):
        next(steps).raise_any_error()


def _limit_depends_on_the_prompt(options: Mapping[str, Any], text_model: TextModel) -> bool:
    """Say whether new tokens are limited by a total length: the call's, or else the model's."""
    if "max_new_tokens" in options:
        return False
    limit_for_length = text_model.defaults.max_new_tokens
    return "max_length" in options or limit_for_length(0) != limit_for_length(1)
