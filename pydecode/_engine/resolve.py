"""From a call's keywords to its requests. docs/settings.md says where settings come from."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydecode import _core
from pydecode._engine import methods
from pydecode._engine.endings import Endings
from pydecode._engine.request import MaskFn, Prompt, Request
from pydecode._inputs.fields import as_ids, token_sequences
from pydecode._inputs.limits import MAX_SAMPLES
from pydecode._inputs.per_row import unsigned
from pydecode._inputs.scalars import boolean, check_callable, integer, plain, show
from pydecode._rows.beam_options import BEAM_ONLY, BeamOptions
from pydecode._rows.core import LIMIT, SEED, STREAM, RowPlan
from pydecode._rows.settings import (
    FIELDS,
    STAGE_FIELDS,
    Configs,
    Reporting,
    RowSettings,
    compiled,
    refuse_stage_keywords,
    without_stages,
)
from pydecode.config import SamplingConfig
from pydecode.dialects._call import PLACEHOLDER_MAX_LENGTH
from pydecode.dialects._dialect import is_greedy
from pydecode.dialects._libraries import refuse_lacking
from pydecode.errors import unknown_setting
from pydecode.results import StopFn, Token

DEFAULT_MAX_NEW_TOKENS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Defaults:
    """How an entry point fills in what a call leaves out. As it stands, that of `generate`."""

    # A model's generation config. It gives the length limit, and stands in for a missing config.
    stored: Mapping[str, Any] | None = None
    eos: tuple[int, ...] = ()  # these join the ids of each config
    to_tokens: Callable[[SamplingConfig], SamplingConfig] = lambda config: config
    seed: int | None = None  # unlike a call's own, it does not turn sampling on
    as_transformers: bool = False  # nor does any keyword but do_sample
    forgiving: bool = False  # do_sample=True on a greedy config is only a warning

    def own(self, config: Configs) -> Mapping[str, Any]:
        """Return the model's settings, if they count in a call with this config."""
        return self.stored or {} if config is None or self.as_transformers else {}

    def num_beams(self, config: Configs, given: Any) -> int:
        """Return the call's number of beams, or else the model's."""
        beams = (self.own(config).get("num_beams") or 1) if given is None else given
        return integer("num_beams", beams, 1, _core.MAX_BEAMS)

    def samples(self, config: Configs, keywords: Mapping[str, Any]) -> bool:
        """Decide whether a call samples, or takes the best tokens."""
        if keywords.get("do_sample") is not None:
            return boolean("do_sample", keywords["do_sample"])
        asked = keywords.get("num_beams")
        beams = self.num_beams(config, asked) > 1
        own = bool(self.own(config).get("do_sample"))
        if self.as_transformers:
            return own or (config is not None and not beams)
        if config is not None or self.stored is None:
            return not beams
        if beams and (asked is not None or plain(keywords.get("temperature")) == 0):
            return False
        own |= keywords.get("replacement") is False
        return own or any(keywords.get(name) is not None for name in ("seed", *STAGE_FIELDS))

    def max_new_tokens(self, history_length: int) -> int:
        """Return the length limit of a call that gives none."""
        stored = self.stored or {}
        if "max_new_tokens" in stored:
            return int(stored["max_new_tokens"])
        total = int(stored.get("max_length", 0))
        if total != PLACEHOLDER_MAX_LENGTH and total > history_length:
            return total - history_length
        return DEFAULT_MAX_NEW_TOKENS

    def base(self, config: Any, samples: bool, beams: bool) -> Any:
        """Return the config, or the list of them, that a call's keywords are laid over."""
        if self.stored is None:
            return config
        if isinstance(config, list | tuple):
            configs = (SamplingConfig() if item is None else item for item in config)
            return [self.base(item, samples, beams) for item in configs]
        if config is None:
            own = {k: v for k, v in self.stored.items() if not (beams and k in BEAM_ONLY)}
            fix = "Give your settings as a config or a preset, or in Python pass {}=None"
            own.pop("guidance_scale", None)  # it goes to the call
            refuse_lacking(own, "the model's generation config", fix)
            own.setdefault("top_k", 0)  # which transformers would read as 50
            config = SamplingConfig.from_dict(own | {"do_sample": samples}, "transformers")
        if not isinstance(config, SamplingConfig):
            return config  # refused with the keywords
        eos = tuple(dict.fromkeys(as_ids(config.eos_token_id) + self.eos))
        return self.to_tokens(config).replace(eos_token_id=eos or None)


def resolve(
    prompts: Sequence[Prompt],
    config: Configs = None,
    defaults: Defaults = Defaults(),
    /,
    *,
    max_new_tokens: Any = None,
    num_beams: Any = None,
    do_sample: Any = None,
    num_return_sequences: Any = 1,
    seed: Any = None,
    stream: Any = None,
    stop: Any = None,
    stop_fn: StopFn | None = None,
    mask_fn: MaskFn | None = None,
    on_token: Callable[[Token], object] | None = None,
    logprobs: str | None = None,
    top_logprobs: int = 0,
    kept_tokens: bool = False,
    replacement: Any = None,
    **settings: Any,
) -> list[Request]:
    """Check a call, and return a request for each prompt. `generate` describes the keywords."""
    callbacks: Any = {"stop_fn": stop_fn, "mask_fn": mask_fn, "on_token": on_token}
    for name, function in callbacks.items():
        check_callable(name, function)
    count, chosen = len(prompts), _take_methods(settings, defaults.own(config))
    if max_new_tokens is None and defaults.stored is not None:
        max_new_tokens = [defaults.max_new_tokens(len(prompt.history)) for prompt in prompts]
    limits = unsigned("max_new_tokens", max_new_tokens)
    ids, noise = [one.identity for one in prompts], defaults.seed if seed is None else seed
    plan = RowPlan(None, {}, ids, seed=noise, stream=stream, max_new_tokens=limits)
    numbers = plan.numbers(count).tolist()
    stop = () if stop is None else token_sequences("stop", stop)
    wanted = integer("num_return_sequences", num_return_sequences, 1, MAX_SAMPLES)

    replacement = replacement is None or boolean("replacement", replacement)
    if not replacement:
        _check_distinct(settings | {"num_beams": num_beams}, wanted)
        num_beams = 1
    asked = {"do_sample": do_sample, "num_beams": num_beams, "seed": seed}
    samples = defaults.samples(config, settings | asked | {"replacement": replacement})
    width = defaults.num_beams(config, num_beams)
    search = _take_beam_options(settings, defaults.own(config) if width > 1 else None)
    configs = RowSettings(defaults.base(config, samples, width > 1), settings).each(count)
    if not replacement and wanted > 1:
        if not samples or (configs and all(is_greedy(one._changed) for one in configs)):
            raise ValueError(
                "replacement=False needs sampling, as greedy search has only one result. Pass a "
                "temperature above 0, and no do_sample=False."
            )
        width, search = wanted, {"replacement": False}
    reporting = Reporting.checked(logprobs, top_logprobs, kept_tokens, beams=width > 1)
    beams = None
    if width > 1:
        beams = BeamOptions(
            num_beams=width, num_return_sequences=wanted, do_sample=samples, stop=stop, **search
        )
        if on_token is not None:
            raise cannot_stream("on_token", "Leave out on_token", beams)

    if not samples:
        refuse_stage_keywords(settings, "in beam search" if beams else "in greedy search", beams)
        # A model that is greedy by itself has said so in its config, which a run's record holds.
        if beams is None and do_sample is not None:
            configs = [without_stages(one, greedy=True) for one in configs]
    elif do_sample and "temperature" not in settings:
        _refuse_greedy(configs, defaults.forgiving)
    request = functools.partial(Request, samples=range(wanted), beams=beams, reporting=reporting)
    request = functools.partial(request, stop=Endings(stop), **callbacks)
    requests = [
        request(index, prompts[index], configs[index], row[SEED], row[STREAM], row[LIMIT])
        for index, row in enumerate(numbers)
    ]
    requests = methods.with_methods(requests, chosen)
    for one in {request.config for request in requests if request.limit}:
        compiled(one)  # which refuses an incomplete one
    return requests


def cannot_stream(what: str, fix: str, beams: BeamOptions) -> ValueError:
    """Return the error for a call that wants a beam search's tokens as they come."""
    option = "num_beams above 1" if beams.replacement else "replacement=False"
    return ValueError(
        f"{what} does not work with {option}: beam search knows its tokens only at the end. "
        f"{fix}, or pass {'num_beams=1' if beams.replacement else 'replacement=True'}."
    )


def _take_methods(settings: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Move those of `methods.NAMES` over the model's `own` guidance and healing."""
    known = [*FIELDS, *BEAM_ONLY, *methods.NAMES, "replacement", "kept_tokens"]
    for name in (name for name in settings if name not in known):
        raise unknown_setting(name, known)
    taken = {name: settings.pop(name) for name in methods.NAMES if name in settings}
    taken = {name: own.get(name) for name in ("guidance_scale", "token_healing")} | taken
    return {name: value for name, value in taken.items() if value is not None}


def _check_distinct(options: Mapping[str, Any], wanted: int) -> None:
    for name, off in {"num_beams": 1, **BEAM_ONLY}.items():
        if plain(options.get(name)) not in (None, off):
            raise ValueError(
                "replacement=False is a search of its own, with one beam for each of "
                f"num_return_sequences. Leave out {name}."
            )
    integer("num_return_sequences with replacement=False", wanted, 1, _core.MAX_BEAMS)


def _take_beam_options(settings: dict[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    """Move the options of beam search over the model's `own`, which is None with one beam."""
    taken = {name: plain(settings.pop(name)) for name in BEAM_ONLY if name in settings}
    options = {name: value for name, value in taken.items() if value is not None}
    for name, value in options.items():
        if own is None and value != BEAM_ONLY[name]:
            raise ValueError(
                f"{name}={show(value)} is for beam search. Leave it out, or pass num_beams above "
                "1, outside a stream."
            )
    return {name: value for name, value in (own or {}).items() if name in BEAM_ONLY} | options


def _refuse_greedy(configs: Sequence[SamplingConfig], forgiving: bool) -> None:
    if configs and all(is_greedy(config._changed) for config in configs):
        message = (
            "do_sample=True, but config has temperature 0, as a model's generation config does "
            "when its sampling is off. Pass a temperature too."
        )
        if not forgiving:
            raise ValueError(message)
        warnings.warn(message, stacklevel=1)
