"""What a run says before it starts: what acts in each config, and where that came from."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pydecode._display.wording import describe
from pydecode._engine.request import Request
from pydecode._explain.trace import prefixes
from pydecode._inputs.call_options import READERS
from pydecode._rows.beam_options import BEAM_ONLY
from pydecode._rows.settings import FIELDS, STAGE_FIELDS
from pydecode.contrastive import Contrastive

_OF_THE_MODEL = "the model's"
# These say how the other settings apply, and are no surprise unless they were asked for.
_QUIET = ("top_k_ties", "eos_token_id")


class Plan(NamedTuple):
    """What acts in a config, and the stages that are `idle` while it is greedy."""

    parts: list[str]
    idle: list[str]


def of_config(
    request: Request,
    stored: Mapping[str, Any],
    options: Mapping[str, Any],
    swept: Collection[str],
    of_model: Mapping[str, Any],
    runner: Any,
) -> Plan:
    """List a config's search, edits and stages in their order, each with its source."""
    config = options.get("config")

    def source(name: str) -> str:
        name = "force_words" if name == "force_words_ids" and "force_words" in options else name
        if name in options:
            return "swept" if name in swept else "given"
        if config is not None and name in FIELDS:
            return "the config's"
        if name == "max_new_tokens" and "max_length" in options:
            return "what max_length leaves"
        if name == "max_new_tokens" and stored[name] is None:
            return f"what {_OF_THE_MODEL} max_length leaves"
        is_read = config is None or name in ("max_new_tokens", "stop")
        if is_read and {"stop": "stop_strings"}.get(name, name) in of_model:
            return _OF_THE_MODEL
        return "the default"

    def said(name: str, value: Any) -> str:
        return f"{describe('', {name: value})} ({source(name)})"

    parts = [said(name, stored[name]) for name in _searches(stored)]
    if isinstance(runner, Contrastive):
        parts.insert(
            0, f"contrastive ({describe('', {'alpha': runner.alpha, 'beta': runner.beta})})"
        )
    if not (request.draws or request.beams):
        causes = [name for name in ("do_sample", "temperature") if name in options]
        causes += [] if config is None else ["temperature"]
        parts.append(f"greedy ({source(causes[0]) if causes else _OF_THE_MODEL})")
    is_chosen = config is not None or not options.keys().isdisjoint(("do_sample", *STAGE_FIELDS))
    if request.draws and "seed" in options and not (is_chosen or of_model.get("do_sample")):
        parts.append("sampling (since a seed is given)")
    idle = []
    for name, settings, _ in prefixes(request.config):
        if not settings:
            parts.append(f"{name} ({source('order')})")
        shown = [
            said(key, settings[key]) for key in settings if key in options or key not in _QUIET
        ]
        if request.draws or not any(FIELDS[key].stage for key in settings):
            parts += shown
        elif name != "temperature" and not request.beams:
            idle += shown
    if request.draws and not request.config._stages_on() and not request.config.order:
        parts.append("the plain softmax")
    parts += [said("stop", stored["stop"])] if stored["stop"] else []
    limit = stored["max_new_tokens"]
    return Plan([*parts, said("max_new_tokens", "..." if limit is None else limit)], idle)


def _searches(stored: Mapping[str, Any]) -> Iterator[str]:
    if stored["num_beams"] > 1:
        yield "num_beams"
        yield from (name for name, off in BEAM_ONLY.items() if stored.get(name) not in (None, off))
    others = (*READERS, "encoder_no_repeat_ngram_size", "system", "chat_template_kwargs")
    yield from (name for name in others if name in stored)


def lines(
    plans: Mapping[str, Plan], own_settings: Mapping[str, int], kept: Collection[str]
) -> Iterator[str]:
    """Yield what to print, given how many prompts have each setting and the configs not run now."""
    may_sample = not own_settings.keys().isdisjoint(("do_sample", "seed", *STAGE_FIELDS))
    for name, (parts, idle) in plans.items():
        also = f"; for a prompt that samples, also {', '.join(idle)}" * bool(idle and may_sample)
        yield f"{name}: {', '.join(parts)}{also}"
    if own_settings:
        counts = ", ".join(f"{name} in {count:,}" for name, count in own_settings.items())
        yield f"Prompts have settings of their own, which override every config's: {counts}."
    if kept:
        yield f"The output also keeps the records of: {'; '.join(kept)}."
