"""From a call's keywords to its requests. docs/settings.md says where settings come from."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydecode import _core
from pydecode._engine.endings import Endings
from pydecode._engine.methods import with_methods
from pydecode._engine.request import Prompt, Request
from pydecode._inputs.call_options import BEAM_ONLY, OPTIONS, options_taken_by
from pydecode._inputs.fields import as_ids, token_sequences
from pydecode._inputs.option_kinds import TakenBy
from pydecode._inputs.per_row import unsigned
from pydecode._inputs.scalars import integer, plain, show
from pydecode._rows.beam_options import BeamOptions
from pydecode._rows.core import LIMIT, SEED, STREAM, RowPlan
from pydecode._rows.reporting import Reporting
from pydecode._rows.settings import (
    FIELDS,
    STAGE_FIELDS,
    Configs,
    RowSettings,
    compiled,
    refuse_stage_keywords,
    without_stages,
)
from pydecode._rows.stop_functions import check_for_beams
from pydecode.config import SamplingConfig
from pydecode.dialects._call import PLACEHOLDER_MAX_LENGTH
from pydecode.dialects._dialect import is_greedy
from pydecode.dialects._libraries import refuse_lacking
from pydecode.errors import unknown_setting

DEFAULT_MAX_NEW_TOKENS = 256
_ACCEPTED = options_taken_by(TakenBy.GENERATE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Defaults:
    """How an entry point fills in what a call leaves out. As it stands, that of `generate`.

    Attributes
    ----------
    stored : dict, optional
        A model's generation config. It gives the length limit, and stands in for a missing config.
    eos : tuple of int
        These join the EOS ids of each config.
    to_tokens : function
        Turns the settings of a config that are text into token ids.
    seed : int, optional
        For a call without one. Unlike a call's seed, it does not turn sampling on.
    as_transformers : bool
        No keyword but ``do_sample`` turns sampling on, and `stored` counts beside a config too.
    forgiving : bool
        ``do_sample=True`` on a greedy config is only a warning.
    """

    stored: Mapping[str, Any] | None = None
    eos: tuple[int, ...] = ()
    to_tokens: Callable[[SamplingConfig], SamplingConfig] = lambda config: config
    seed: int | None = None
    as_transformers: bool = False
    forgiving: bool = False

    def model_settings(self, config: Configs) -> Mapping[str, Any]:
        """Return the model's generation config, if it counts in a call with this config."""
        if self.stored is None or (config is not None and not self.as_transformers):
            return {}
        return self.stored

    def num_beams(self, config: Configs, asked: object) -> int:
        """Return the number of beams that a call has asked for, or else the model's."""
        if asked is None:
            asked = self.model_settings(config).get("num_beams") or 1
        num_beams: int = OPTIONS["num_beams"].check(asked)
        return num_beams

    def should_sample(self, config: Configs, keywords: Mapping[str, object]) -> bool:
        """Decide a call's ``do_sample``. Under it, a temperature of 0 still takes the best token.

        A `config` means sampling unless there are beams, since its own settings can make it greedy.
        """
        if keywords.get("do_sample") is not None:
            return bool(OPTIONS["do_sample"].check(keywords["do_sample"]))
        has_beams = self.num_beams(config, keywords.get("num_beams")) > 1
        model_samples = bool(self.model_settings(config).get("do_sample"))
        if self.as_transformers:  # where no other keyword has a say
            return model_samples or (config is not None and not has_beams)
        goes_by_the_model = config is None and self.stored is not None
        if not goes_by_the_model:
            return not has_beams

        if has_beams:
            call_asks_for_them = keywords.get("num_beams") is not None
            # A search that samples has no meaning at a temperature of 0.
            if call_asks_for_them or plain(keywords.get("temperature")) == 0:
                return False
        return model_samples or _implies_sampling(keywords)

    def max_new_tokens(self, prompt_length: int) -> int:
        """Return the length limit of a call that gives none."""
        stored = self.stored or {}
        if "max_new_tokens" in stored:
            return int(stored["max_new_tokens"])
        max_length = int(stored.get("max_length", 0))
        if max_length != PLACEHOLDER_MAX_LENGTH and max_length > prompt_length:
            return max_length - prompt_length
        return DEFAULT_MAX_NEW_TOKENS

    def base_configs(self, config: Configs, *, do_sample: bool, has_beams: bool) -> Configs:
        """Return the config, or the list of them, that a call's settings are laid over."""
        if self.stored is None:
            return config
        if config is None:
            config = _config_of_model(self.stored, do_sample=do_sample, has_beams=has_beams)
        if isinstance(config, SamplingConfig):
            return self._adapted(config)
        if isinstance(config, list | tuple):
            return [self._adapted(SamplingConfig() if item is None else item) for item in config]
        return config  # `RowSettings` refuses it

    def _adapted(self, config: SamplingConfig) -> SamplingConfig:
        """Return a config with the model's EOS ids, and with token ids in place of any text."""
        if not isinstance(config, SamplingConfig):
            return config  # an item of the call's list, which `RowSettings` refuses
        eos = tuple(dict.fromkeys(as_ids(config.eos_token_id) + self.eos))
        return self.to_tokens(config).replace(eos_token_id=eos or None)


def _implies_sampling(keywords: Mapping[str, object]) -> bool:
    """Say whether a call has a keyword that only a draw can use, such as a seed or ``top_p``."""
    if keywords.get("replacement") is False:  # distinct samples
        return True
    return any(keywords.get(name) is not None for name in ("seed", *STAGE_FIELDS))


def _config_of_model(
    generation_config: Mapping[str, Any], *, do_sample: bool, has_beams: bool
) -> SamplingConfig:
    settings = dict(generation_config)
    # These are options of the call, which `resolve` takes from the generation config itself.
    settings.pop("guidance_scale", None)
    if has_beams:
        for name in BEAM_ONLY:
            settings.pop(name, None)
    fix = "Give your settings as a config or a preset, or in Python pass {}=None"
    refuse_lacking(settings, "the model's generation config", fix)
    settings.setdefault("top_k", 0)  # transformers would read a missing one as 50
    return SamplingConfig.from_dict(settings | {"do_sample": do_sample}, "transformers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SearchChoice:
    """The kind of search that a call asks for."""

    do_sample: bool
    is_explicit: bool  # the call has `do_sample` itself
    num_beams: int
    num_return_sequences: int
    replacement: bool
    beam_keywords: Mapping[str, Any]  # of `BEAM_ONLY`: the call's, over the model's

    @property
    def is_distinct(self) -> bool:
        """Whether it draws several samples without replacement, by stochastic beam search."""
        return not self.replacement and self.num_return_sequences > 1

    @property
    def has_beams(self) -> bool:
        """Whether it is a beam search of either kind."""
        return self.num_beams > 1 or self.is_distinct

    def beam_options(self, stop: Sequence[Sequence[int]]) -> BeamOptions | None:
        """Return the checked options of its beam search, if it is one."""
        if not self.has_beams:
            return None
        return BeamOptions(
            num_beams=self.num_return_sequences if self.is_distinct else self.num_beams,
            num_return_sequences=self.num_return_sequences,
            do_sample=self.do_sample,
            replacement=self.replacement,
            stop=stop,
            **({} if self.is_distinct else self.beam_keywords),
        )


def resolve(
    prompts: Sequence[Prompt],
    config: Configs = None,
    defaults: Defaults = Defaults(),
    /,
    **keywords: object,
) -> list[Request]:
    """Check a call, and return a request for each prompt. `generate` describes the keywords.

    Each step takes the options that it uses out of `options`. One that no step takes is checked
    as it is declared, and ends up in `Request.options`.
    """
    settings, options = _settings_and_options(keywords)
    stop_fn = OPTIONS["stop_fn"].check(options.pop("stop_fn", None))
    mask_fn = OPTIONS["mask_fn"].check(options.pop("mask_fn", None))
    on_token = OPTIONS["on_token"].check(options.pop("on_token", None))
    numbers = _take_seeds_and_limits(options, prompts, defaults)
    given_stop = options.pop("stop", None)
    stop = () if given_stop is None else token_sequences("stop", given_stop)

    search = _take_search(options, keywords, config, defaults)
    base = defaults.base_configs(config, do_sample=search.do_sample, has_beams=search.num_beams > 1)
    configs = RowSettings(base, settings).each(len(prompts))
    if search.is_distinct and (not search.do_sample or _are_all_greedy(configs)):
        raise ValueError(
            "replacement=False needs sampling, as greedy search has only one result. Pass a "
            "temperature above 0, and no do_sample=False."
        )
    reporting = Reporting.checked(
        options.pop("logprobs", None),
        options.pop("top_logprobs", 0),
        options.pop("kept_tokens", False),
        beams=search.has_beams,
    )
    beams = search.beam_options(stop)
    if beams is not None:
        check_for_beams(stop_fn, beams)
        if on_token is not None:
            raise cannot_stream("on_token", "Leave out on_token", beams)

    if not search.do_sample:
        refuse_stage_keywords(settings, "in beam search" if beams else "in greedy search", beams)
        # A model that is greedy by itself has said so in its config, which a run's record holds.
        if beams is None and search.is_explicit:
            configs = [without_stages(row_config, greedy=True) for row_config in configs]
    elif search.is_explicit and "temperature" not in settings and _are_all_greedy(configs):
        _object_to_greedy_config(defaults)

    endings = Endings(stop)
    requests = [
        Request(
            index=index,
            prompt=prompts[index],
            config=configs[index],
            seed=row[SEED],
            stream=row[STREAM],
            max_new_tokens=row[LIMIT],
            samples=range(search.num_return_sequences),
            beams=beams,
            reporting=reporting,
            stop=endings,
            stop_fn=stop_fn,
            mask_fn=mask_fn,
            on_token=on_token,
        )
        for index, row in enumerate(numbers)
    ]
    requests = with_methods(requests, options, defaults.model_settings(config))
    for row_config in {request.config for request in requests if request.limit}:
        compiled(row_config)  # which refuses an incomplete one
    return requests


def cannot_stream(what: str, fix: str, beams: BeamOptions) -> ValueError:
    """Return the error for a call that wants a beam search's tokens as they come."""
    if beams.replacement:
        cause, switched_off = "num_beams above 1", "num_beams=1"
    else:
        cause, switched_off = "replacement=False", "replacement=True"
    return ValueError(
        f"{what} does not work with {cause}: beam search knows its tokens only at the end. "
        f"{fix}, or pass {switched_off}."
    )


def _settings_and_options(keywords: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a call's keywords into the fields of `SamplingConfig` and the options of the call."""
    settings, options = {}, {}
    for name, value in keywords.items():
        if name in FIELDS:
            settings[name] = value
        elif name in _ACCEPTED:
            options[name] = value
        elif name in ("max_length", "max_tokens"):
            raise unknown_setting(name, FIELDS)  # which then says what the length limit is called
        else:
            raise unknown_setting(name, [*FIELDS, *_ACCEPTED])
    return settings, options


def _take_seeds_and_limits(
    options: dict[str, Any], prompts: Sequence[Prompt], defaults: Defaults
) -> list[list[int]]:
    """Return a row for each prompt, with its `SEED`, its `STREAM` and its `LIMIT`."""
    max_new_tokens = options.pop("max_new_tokens", None)
    if max_new_tokens is None and defaults.stored is not None:
        max_new_tokens = [defaults.max_new_tokens(len(prompt.history)) for prompt in prompts]
    seed = options.pop("seed", None)
    plan = RowPlan(
        None,
        {},
        [prompt.identity for prompt in prompts],
        seed=defaults.seed if seed is None else seed,
        stream=options.pop("stream", None),
        max_new_tokens=unsigned("max_new_tokens", max_new_tokens),
    )
    numbers: list[list[int]] = plan.numbers(len(prompts)).tolist()
    return numbers


def _take_search(
    options: dict[str, Any], keywords: Mapping[str, object], config: Configs, defaults: Defaults
) -> _SearchChoice:
    """Decide between sampling, greedy search and beam search. `keywords` are all of the call's."""
    num_results = OPTIONS["num_return_sequences"].check(options.pop("num_return_sequences", 1))
    is_explicit = options.pop("do_sample", None) is not None
    asked_beams = options.pop("num_beams", None)
    beam_keywords = {name: plain(options.pop(name, None)) for name in BEAM_ONLY}
    beam_keywords = {name: value for name, value in beam_keywords.items() if value is not None}
    replacement = options.pop("replacement", None)
    replacement = True if replacement is None else OPTIONS["replacement"].check(replacement)
    if not replacement:
        _check_without_replacement({"num_beams": plain(asked_beams), **beam_keywords}, num_results)
        asked_beams = 1  # in place of the model's

    checked = {**keywords, "num_beams": asked_beams, "replacement": replacement}
    do_sample = defaults.should_sample(config, checked)
    num_beams = defaults.num_beams(config, asked_beams)
    if num_beams > 1:
        model_settings = defaults.model_settings(config)
        of_model = {name: model_settings[name] for name in BEAM_ONLY if name in model_settings}
        beam_keywords = of_model | beam_keywords
    else:
        _refuse_beam_keywords(beam_keywords)
    return _SearchChoice(
        do_sample=do_sample,
        is_explicit=is_explicit,
        num_beams=num_beams,
        num_return_sequences=num_results,
        replacement=replacement,
        beam_keywords=beam_keywords,
    )


def _check_without_replacement(beam_keywords: Mapping[str, object], num_results: int) -> None:
    for name, value in beam_keywords.items():
        if OPTIONS[name].is_on(value):
            raise ValueError(
                "replacement=False is a search of its own, with one beam for each of "
                f"num_return_sequences. Leave out {name}."
            )
    integer("num_return_sequences with replacement=False", num_results, 1, _core.MAX_BEAMS)


def _refuse_beam_keywords(beam_keywords: Mapping[str, object]) -> None:
    for name, value in beam_keywords.items():
        if OPTIONS[name].is_on(value):
            raise ValueError(
                f"{name}={show(value)} is for beam search. Leave it out, or pass num_beams above "
                "1, outside a stream."
            )


def _are_all_greedy(configs: Sequence[SamplingConfig]) -> bool:
    return bool(configs) and all(is_greedy(config._changed) for config in configs)


def _object_to_greedy_config(defaults: Defaults) -> None:
    message = (
        "do_sample=True, but config has temperature 0, as a model's generation config does "
        "when its sampling is off. Pass a temperature too."
    )
    if not defaults.forgiving:
        raise ValueError(message)
    warnings.warn(message, stacklevel=1)
