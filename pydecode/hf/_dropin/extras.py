"""The arguments that transformers lacks, taken out of a call of the stand-in."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from pydecode._inputs.arrays import Array
from pydecode._inputs.call_options import OPTIONS, options_taken_by
from pydecode._inputs.option_kinds import TakenBy
from pydecode._inputs.per_row import flatten, is_scalar, unsigned
from pydecode._inputs.runner_options import INSISTING_RUNNERS, read_runner
from pydecode._inputs.scalars import boolean, plain
from pydecode._inputs.tokenizer import Tokenizer
from pydecode._rows import streams
from pydecode._rows.settings import (
    FIELDS,
    STAGE_FIELDS,
    RowSettings,
    refuse_stage_keywords,
    stage_keyword,
)
from pydecode.config import SamplingConfig
from pydecode.hf._model.route import Route
from pydecode.hf._text.settings import resolve_breakers

STOCK_FIELDS = frozenset(vars(GenerationConfig()))  # type: ignore[no-untyped-call]
# transformers needs these to prepare the call, so they always go to it.
_SPECIAL_IDS = ("eos_token_id", "pad_token_id")
# `Extras` reads these itself. It hands the other declared options on as they are.
_READ_HERE = ("seed", "stream", "config", "penalize_padding", "length_norm", "runner")
_HANDED_ON = tuple(name for name in options_taken_by(TakenBy.STAND_IN) if name not in _READ_HERE)
ARGUMENTS = (*_READ_HERE, *_HANDED_ON)
_ONLY_IN_COMPLETE = ("replacement", "draft")


class PerPrompt(list[Any]):
    """The value of a setting for each prompt."""


def replaced_by(config: object) -> set[str]:
    """Return the settings of a generation config that don't count beside `config`."""
    if config is None:
        return set()
    names = set(STAGE_FIELDS)
    for row_config in config if isinstance(config, list | tuple) else [config]:
        if isinstance(row_config, SamplingConfig):
            names.update(row_config._changed)
    return names


class Extras:
    """What a call asks of pydecode alone. Making one removes that from `kwargs`.

    Arguments in `reserved` have a meaning of the model's own, as Whisper's temperature has. Those
    in `implied` are an entry point's defaults, which a call that is handed back can do without.

    Attributes
    ----------
    keywords : dict
        The settings that transformers is not to see, from the call or a generation config.
    methods : dict
        The declared options that go to `resolve` as they are.
    limits : array or None
        ``max_new_tokens``, if the call has one for each prompt.
    asked : list of str
        What the call asks for that transformers' own loop could not do, for an error to list.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        args: Sequence[object],
        kwargs: dict[str, Any],
        reserved: Collection[str],
        implied: Mapping[str, Any],
    ) -> None:
        free = [name for name in kwargs if name not in reserved]
        for name in _ONLY_IN_COMPLETE:
            if name in free:
                raise ValueError(f"generate() has no {name}. Use pydecode.hf.complete for it.")
        of_model = _beyond_stock(getattr(model, "generation_config", None), reserved)
        passed = _in_passed_generation_config(args, kwargs, reserved, of_model)

        arguments = {name: passed.pop(name) for name in ARGUMENTS if name in passed}
        arguments |= {name: kwargs.pop(name) for name in free if name in ARGUMENTS}
        arguments = {name: value for name, value in arguments.items() if value is not None}
        self._read_arguments({**implied, **arguments})

        self._typed = {name: kwargs.pop(name) for name in free if self._takes(name, kwargs)}
        self.keywords = self._typed | self._inherited(of_model | passed)
        self._may_skip_stages = False
        if "temperature" in reserved:
            self._follow_own_temperatures(kwargs)
        if not STAGE_FIELDS.isdisjoint(self.keywords):
            self._take_stock_stages(kwargs, free)
        self._settings = RowSettings(self.config, self.keywords)
        configs = self._settings.configs(self._settings.count or 1)
        self.limits = _take_limits_per_prompt(kwargs)
        _pass_special_ids(configs, kwargs)

        self.asked = [name for name in arguments if name != "runner"]
        self.asked += [name for name, value in (passed | self._typed).items() if value is not None]
        if self.runner in INSISTING_RUNNERS:
            self.asked.append(f"runner={self.runner!r}")
        if self.limits is not None:
            self.asked.append("max_new_tokens for each prompt")

    def _read_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Check and keep those of `ARGUMENTS` that the call has."""
        self._seed = streams.read_seed(arguments["seed"]) if "seed" in arguments else None
        self._loops_begun = 0
        self.stream = unsigned("stream", arguments["stream"]) if "stream" in arguments else None
        self.penalize_padding = boolean("penalize_padding", arguments.get("penalize_padding", True))
        self.length_norm = arguments.get("length_norm", OPTIONS["length_norm"].off)
        self.config = arguments.get("config")
        self.methods = {name: arguments[name] for name in _HANDED_ON if name in arguments}
        runner = arguments.get("runner")
        # The harness model gives its batches one route.
        self.runner = runner if isinstance(runner, Route) else read_runner(runner)

    def _takes(self, name: str, kwargs: Mapping[str, object]) -> bool:
        """Say whether a keyword is a setting that transformers is not to see."""
        if name not in FIELDS or name in _SPECIAL_IDS:
            return False
        is_per_prompt = FIELDS[name].per_row and not is_scalar(kwargs[name])
        return is_per_prompt or self.config is not None or name not in STOCK_FIELDS

    def _inherited(self, in_generation_configs: Mapping[str, object]) -> dict[str, Any]:
        """Return those of their settings that no keyword and no `config` of the call replaces."""
        replaced = replaced_by(self.config).union(self._typed)
        return {
            name: FIELDS[name].from_json(value)
            for name, value in in_generation_configs.items()
            if name in FIELDS and name not in replaced
        }

    def _follow_own_temperatures(self, kwargs: dict[str, Any]) -> None:
        """Whisper samples in the passes whose temperature is above 0, whatever `do_sample` says."""
        do_sample = kwargs.get("do_sample")
        if do_sample and kwargs.get("temperature") is None and stage_keyword(self.keywords):
            kwargs["temperature"] = 1.0
        if do_sample or any(flatten([kwargs.get("temperature")])):
            self._may_skip_stages = True

    def _take_stock_stages(self, kwargs: dict[str, Any], free: Collection[str]) -> None:
        """Take the two stages that could stay outside the core's, and so lose their turn."""
        if "temperature" in free and kwargs.get("temperature") == 0:
            self.keywords["temperature"] = kwargs.pop("temperature")
        if kwargs.get("top_h") is not None:
            self.keywords["top_h"] = self._typed["top_h"] = kwargs.pop("top_h")

    def refuse_stages(self) -> None:
        """Refuse the stages that are passed by keyword, in a search that runs none."""
        if not self._may_skip_stages:
            refuse_stage_keywords(self._typed, "without sampling")

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The settings for which the model's generation config does not count."""
        names = replaced_by(self.config).union(self.keywords)
        return frozenset(names.difference(_SPECIAL_IDS))

    def settings(self, prompts: int, tokenizer: Tokenizer | None, vocab: int) -> dict[str, Any]:
        """Return the settings that are switched on for some prompt."""
        configs = self._settings.each(prompts)
        if tokenizer is not None and "dry_sequence_breakers" in self.names:
            in_tokens = {
                config: resolve_breakers(config, tokenizer, vocab_size=vocab)
                for config in set(configs)
            }
            configs = [in_tokens[config] for config in configs]
        switched_on = set(self.keywords)
        for config in configs:
            switched_on.update(config._changed)
        settings: dict[str, Any] = {
            name: PerPrompt(getattr(config, name) for config in configs)
            for name in switched_on.difference(_SPECIAL_IDS)
        }
        if "top_k" in settings and self.config is None:
            settings.setdefault("top_k_ties", "keep")  # a keyword means what transformers means
        return settings

    def next_seed(self) -> Array:
        """Return the seed of a sampling loop.

        Some models run several loops in a call, as Whisper does for long audio. Each gets other
        noise.
        """
        seed = streams.read_seed(torch.default_generator) if self._seed is None else self._seed
        self._loops_begun += 1
        return streams.later_seed(seed, self._loops_begun - 1)


def _beyond_stock(generation_config: object, reserved: Collection[str]) -> dict[str, Any]:
    """Return what a generation config holds for pydecode, and transformers would pass over."""
    attributes: Mapping[str, Any] = getattr(generation_config, "__dict__", {})
    return {
        name: attributes[name]
        for name in (*FIELDS, *ARGUMENTS)
        if attributes.get(name) is not None and name not in STOCK_FIELDS and name not in reserved
    }


def _in_passed_generation_config(
    args: Sequence[object],
    kwargs: Mapping[str, object],
    reserved: Collection[str],
    of_model: Mapping[str, object],
) -> dict[str, Any]:
    """Return what the call's generation config holds for pydecode, and the model's does not.

    Pipelines pass a copy of the model's own, whose seed would give every call the same noise.
    """
    positional = next((arg for arg in args if isinstance(arg, GenerationConfig)), None)
    passed = _beyond_stock(kwargs.get("generation_config", positional), reserved)
    return {name: value for name, value in passed.items() if not _same(value, of_model.get(name))}


def _same(first: object, second: object) -> bool:
    return type(first) is type(second) and plain(first) == plain(second)


def _take_limits_per_prompt(kwargs: dict[str, Any]) -> Array | None:
    """Return ``max_new_tokens`` if it is one for each prompt, and give transformers the largest."""
    given = kwargs.get("max_new_tokens")
    if is_scalar(given):
        return None
    limits = unsigned("max_new_tokens", given, 2**31).astype(np.int64)
    if not limits.size or not limits.all():
        raise ValueError(f"each max_new_tokens must be at least 1, got {given}.")
    kwargs["max_new_tokens"] = int(limits.max())
    return limits


def _pass_special_ids(configs: Sequence[SamplingConfig], kwargs: dict[str, Any]) -> None:
    """Give transformers the EOS and pad ids of the configs, unless the call has its own."""
    for name in _SPECIAL_IDS:
        values = {getattr(config, name) for config in configs}
        if name in kwargs or values <= {None}:
            continue
        if len(values) > 1:
            raise ValueError(f"all configs of one call must have the same {name}.")
        value = values.pop()
        kwargs[name] = list(value) if isinstance(value, tuple) else value
