"""What a run says before it starts: what acts in each config, and where that came from."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pydecode._display.wording import describe
from pydecode._engine.request import Request
from pydecode._explain.trace import prefixes
from pydecode._inputs.call_options import BEAM_ONLY, METHODS
from pydecode._rows.settings import FIELDS, STAGE_FIELDS
from pydecode.contrastive import Contrastive
from pydecode.evaluate._records.changes import may_turn_sampling_on
from pydecode.evaluate._records.schema import StoredConfig

_FROM_THE_MODEL = "the model's"
# These say how the other settings apply, and are no surprise unless they were asked for.
_SHOWN_ONLY_IF_GIVEN = ("top_k_ties", "eos_token_id")
_SHOWN_IF_STORED = (*METHODS, "encoder_no_repeat_ngram_size", "system", "chat_template_kwargs")


class Plan(NamedTuple):
    """What acts in a config, in order, and the stages that are idle while it is greedy."""

    acting: list[str]
    idle: list[str]


@dataclasses.dataclass(frozen=True)
class SettingSources:
    """The places that a config's settings may come from."""

    options: Mapping[str, Any]  # the config's keywords, with any `SamplingConfig` under "config"
    swept: Collection[str]
    generation_config: Mapping[str, Any]  # the model's own settings

    @property
    def has_config(self) -> bool:
        """Whether there is a `SamplingConfig`, which takes the place of the model's settings."""
        return self.options.get("config") is not None

    def source_of(self, name: str) -> str:
        """Say where a setting came from."""
        if name == "force_words_ids" and "force_words" in self.options:
            name = "force_words"
        if name in self.options:
            return "swept" if name in self.swept else "given"
        if self.has_config and name in FIELDS:
            return "the config's"
        may_be_the_models = not self.has_config or name in ("max_new_tokens", "stop")
        name_in_transformers = "stop_strings" if name == "stop" else name
        if may_be_the_models and name_in_transformers in self.generation_config:
            return _FROM_THE_MODEL
        return "the default"

    def with_source(self, name: str, value: object) -> str:
        """Return a setting as it is announced, like ``top_p=0.9 (given)``."""
        return f"{_assignment(name, value)} ({self.source_of(name)})"


def of_config(
    request: Request, stored: StoredConfig, sources: SettingSources, model: object
) -> Plan:
    """List a config's search, edits and stages in their order, each with its source."""
    acting = []
    if "program" in stored:
        acting.append(_function("program", stored, sources))
    if isinstance(model, Contrastive):
        acting.append(f"contrastive ({describe('', {'alpha': model.alpha, 'beta': model.beta})})")
    acting += [sources.with_source(name, stored[name]) for name in _search_options(stored)]
    if not request.draws and not request.beams:
        acting.append(f"greedy ({_why_greedy(sources)})")
    if request.draws and _only_a_seed_turns_sampling_on(sources):
        acting.append("sampling (since a seed is given)")
    steps = _edits_and_stages(request, sources)
    acting += steps.acting
    if request.draws and not request.config._stages_on() and not request.config.order:
        acting.append("the plain softmax")
    if stored["stop"]:
        acting.append(sources.with_source("stop", stored["stop"]))
    if "stop_fn" in stored:
        acting.append(_function("stop_fn", stored, sources))
    acting.append(_length_limit(stored["max_new_tokens"], sources))
    return Plan(acting, steps.idle)


def _function(key: str, stored: StoredConfig, sources: SettingSources) -> str:
    return f"{key}={stored[key]['function']} ({sources.source_of(key)})"


def _search_options(stored: StoredConfig) -> list[str]:
    """Name the options of beam search that are on, and then the other options of the call."""
    names = []
    if stored["num_beams"] > 1:
        names.append("num_beams")
        names += [name for name, off in BEAM_ONLY.items() if stored.get(name) not in (None, off)]
    return names + [name for name in _SHOWN_IF_STORED if name in stored]


def _why_greedy(sources: SettingSources) -> str:
    if "do_sample" in sources.options:
        return sources.source_of("do_sample")
    if "temperature" in sources.options or sources.has_config:
        return sources.source_of("temperature")
    return _FROM_THE_MODEL


def _only_a_seed_turns_sampling_on(sources: SettingSources) -> bool:
    options = sources.options
    is_asked_for = sources.has_config or any(
        name in options for name in ("do_sample", *STAGE_FIELDS)
    )
    return "seed" in options and not is_asked_for and not sources.generation_config.get("do_sample")


def _edits_and_stages(request: Request, sources: SettingSources) -> Plan:
    """List what a config does to the logits. Edits always act, and stages only in a draw."""
    steps = Plan(acting=[], idle=[])
    for step_name, settings, _ in prefixes(request.config):
        if not settings:  # a user's function
            steps.acting.append(f"{step_name} ({sources.source_of('order')})")
        shown = [
            sources.with_source(name, value)
            for name, value in settings.items()
            if name in sources.options or name not in _SHOWN_ONLY_IF_GIVEN
        ]
        is_stage = any(FIELDS[name].stage for name in settings)
        if request.draws or not is_stage:
            steps.acting.extend(shown)
        elif step_name != "temperature" and not request.beams:
            steps.idle.extend(shown)
    return steps


def _length_limit(max_new_tokens: int | None, sources: SettingSources) -> str:
    """Announce the limit. It is None where it depends on the length of each prompt."""
    name = "max_new_tokens"
    if name not in sources.options and "max_length" in sources.options:
        source = "what max_length leaves"
    elif name not in sources.options and max_new_tokens is None:
        source = f"what {_FROM_THE_MODEL} max_length leaves"
    else:
        source = sources.source_of(name)
    return f"{_assignment(name, '...' if max_new_tokens is None else max_new_tokens)} ({source})"


def _assignment(name: str, value: object) -> str:
    return describe("", {name: value})


def announcement(
    plans: Mapping[str, Plan], row_settings: Mapping[str, int], left_out: Collection[str]
) -> Iterator[str]:
    """Yield the lines to print.

    `row_settings` counts the prompts that give each setting, and `left_out` names the stored
    configs that the call does not run.
    """
    for name, plan in plans.items():
        line = f"{name}: {', '.join(plan.acting)}"
        if plan.idle and may_turn_sampling_on(row_settings):
            line += f"; for a prompt that samples, also {', '.join(plan.idle)}"
        yield line
    if row_settings:
        counts = ", ".join(f"{name} in {count:,}" for name, count in row_settings.items())
        yield f"Prompts have settings of their own, which override every config's: {counts}."
    if left_out:
        yield f"The output also keeps the records of: {'; '.join(left_out)}."
