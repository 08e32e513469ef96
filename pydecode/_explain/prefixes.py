"""A config, cut into ever longer prefixes of its edits and stages."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from pydecode._inputs.arrays import Array
from pydecode._inputs.fields import specs
from pydecode.config import LAST_STAGES, STAGES, SamplingConfig

# Fields that only tune edits, and the edits that read them. Each other field without a stage is an
# edit, and the fields are in the order in which the core applies them.
_OPTIONS = {
    "repetition_scope": ("repetition_penalty",),
    "frequency_scope": ("frequency_penalty", "presence_penalty"),
    "penalty_window": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    **dict.fromkeys(
        ("dry_base", "dry_allowed_length", "dry_sequence_breakers", "dry_window"),
        ("dry_multiplier",),
    ),
    **dict.fromkeys(
        ("thinking_start_ids", "thinking_end_ids", "thinking_close_ids"), ("thinking_budget",)
    ),
    "eos_token_id": ("min_new_tokens", "min_length"),
    "pad_token_id": (),
}


class Prefix(NamedTuple):
    """An edit or stage, its own settings, and the config that stops after it."""

    name: str
    settings: dict[str, Any]
    config: SamplingConfig


def prefixes(config: SamplingConfig) -> Iterator[Prefix]:
    """Yield one prefix for each edit and stage that is on. The last acts as `config` does."""
    fields = specs(SamplingConfig)
    changed = config._changed

    def given(names: Iterable[str]) -> dict[str, Any]:
        return {name: changed[name] for name in names if name in changed}

    so_far = given(name for name in fields if fields[name].stage == "all" or name in _OPTIONS)
    so_far.pop("order", None)
    for edit in given(name for name in fields if not fields[name].stage and name not in _OPTIONS):
        own = given([edit, *(name for name, edits in _OPTIONS.items() if edit in edits)])
        so_far |= own
        yield Prefix(edit, own, SamplingConfig(order=(), **so_far))

    on = config._stages_on()
    order: list[Any] = []
    for stage in (*(config.order or STAGES), *LAST_STAGES):
        if callable(stage):
            name, own = getattr(stage, "__name__", type(stage).__name__), {}
            order.append(_once(stage))
        elif stage in on:
            name, own = stage, given(name for name in fields if fields[name].stage == stage)
            order += [stage] * (stage in STAGES)
        else:
            continue
        so_far |= own
        yield Prefix(name, own, SamplingConfig(order=order, **so_far))


def _once(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    """Give every prefix a function's first answer, as it may be random or count its calls."""
    answers: list[Any] = []

    @functools.wraps(function, updated=())
    def stage(ids: Array, values: Array) -> Any:
        if not answers:
            answers.append(function(ids, values))
        return answers[0]

    return stage
