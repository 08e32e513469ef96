"""What a run asks for, checked as far as that goes without a model."""

import dataclasses
import datetime
import os
from collections.abc import Mapping
from typing import Any

from pydecode import _core
from pydecode._engine.constraints.grammar import check_grammar
from pydecode._inputs.call_options import READERS, TEXT_READERS, laid_over
from pydecode._inputs.limits import MAX_CONFIGS, MAX_SAMPLES, check_text
from pydecode._inputs.runner_options import read_cache_mib, read_runner
from pydecode._inputs.scalars import boolean, integer, plain, show
from pydecode._rows.beam_options import BEAM_ONLY
from pydecode._rows.settings import FIELDS, Reporting
from pydecode._rows.streams import read_seed
from pydecode.config import SamplingConfig
from pydecode.contrastive import Contrastive
from pydecode.dialects._libraries import TRANSFORMERS
from pydecode.errors import unknown_setting
from pydecode.evaluate._records import fingerprints as _fingerprints
from pydecode.evaluate._records import sweeps as _sweeps

LOADING = ("revision", "device", "dtype", "trust_remote_code")
CONTRASTIVE = ("amateur", "contrastive_alpha", "contrastive_beta")  # these are for loading too
_COUNTS = {
    "max_new_tokens": 2**31,
    "max_length": 2**31,
    "num_return_sequences": MAX_SAMPLES,
    "num_beams": _core.MAX_BEAMS,
}
_OPTIONS = (
    *("config", "seed", "stop", "do_sample", "force_words", *_COUNTS, *BEAM_ONLY),
    *("thinking_start", "thinking_end", "thinking_close"),
    *("stop_after", "skip_special_tokens", "decoder_start_token_id", *TRANSFORMERS.lacking),
    *READERS,
    *TEXT_READERS,
)


@dataclasses.dataclass
class RunSpec:
    """All that a worker needs. Each of `configs` holds keywords of `pydecode.hf.complete`."""

    model: Any
    tokenizer: Any
    loading: dict[str, Any]
    configs: dict[str, dict[str, Any]]
    chat: bool | None
    system: str | None
    chat_template_kwargs: dict[str, Any]
    logprobs: str
    top_logprobs: int
    kept_tokens: bool
    batch_size: int
    runner: str | None
    cache_mib: float | None
    draft: Any
    swept: tuple[str, ...] = ()
    template: str | None = None
    clock: datetime.datetime | None = None
    default_top_k: int | None = None  # for a model that names none, in a run that 0.1 began
    # The configs of the records that the output has, as the run's record holds them.
    earlier_configs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.batch_size = integer("batch_size", self.batch_size, 1, 2**20)
        self.cache_mib = read_cache_mib(self.cache_mib)
        if self.runner is not None or isinstance(self.model, str | os.PathLike):
            self.runner = read_runner(self.runner)  # in this process, and not in a worker's
        reporting = Reporting.checked(self.logprobs, self.top_logprobs, self.kept_tokens)
        self.top_logprobs, self.kept_tokens = reporting.top, reporting.kept
        if self.chat is not None:
            self.chat = boolean("chat", self.chat)
        if not isinstance(self.system, str | None):
            raise TypeError(f"system must be text, got {show(self.system)}.")
        check_text("system", self.system)
        check_text("chat_template_kwargs", self.chat_template_kwargs)
        for options in self.configs.values():
            check_chat(laid_over(options, self.own_options()))
        if isinstance(self.model, str | os.PathLike):
            self.model = os.fspath(self.model)
            if "amateur" in self.loading:
                self.loading["amateur"] = os.fspath(self.loading["amateur"])
        elif self.loading:
            raise ValueError(f"{next(iter(self.loading))} has no effect on a loaded model.")
        elif self.tokenizer is None:
            raise TypeError("model must be a name, a folder, or a loaded model with tokenizer=...")
        elif any(getattr(part, "training", False) for part in _parts(self.model)):
            raise ValueError("model is in training mode, whose dropout is random. Call .eval().")
        # Here, since a worker may not have the source files.
        orders = (_order_of(options) for options in self.configs.values())
        self.stages = {
            stage: _fingerprints.of_stage(stage)
            for stage in dict.fromkeys(s for order in orders for s in order if callable(s))
        }

    def own_options(self) -> dict[str, Any]:
        """Return those of `TEXT_READERS` that the run was given. They override each config's."""
        unset = {"chat_template_kwargs": {}, "logprobs": "raw", "top_logprobs": 0}
        unset |= {"kept_tokens": False, "chat": None, "system": None}
        given = {name: getattr(self, name) for name in TEXT_READERS}
        return {name: value for name, value in given.items() if value != unset[name]}


def check_chat(options: Mapping[str, Any]) -> None:
    """Refuse a system message that no prompt would get."""
    if options.get("chat") is False and options.get("system") is not None:
        raise ValueError("system has no effect with chat=False. Drop one.")


def _parts(model: Any) -> list[Any]:
    if isinstance(model, Contrastive):
        return [*_parts(model.expert), *_parts(model.amateur)]
    return [getattr(getattr(model, "_architecture", None), "model", model)]


def _order_of(options: Mapping[str, Any]) -> Any:
    return options.get("order", getattr(options.get("config"), "order", None)) or ()


def named_configs(
    config: Any, keywords: Mapping[str, Any], sweep: Any = None
) -> dict[str, dict[str, Any]]:
    """Return each config's name and its keywords, with the call's own and a sweep's over them."""
    if isinstance(config, list | tuple):
        config = {f"config-{index}": item for index, item in enumerate(config)}
    elif not isinstance(config, Mapping):
        config = {_sweeps.DEFAULT_CONFIG: config}
    if not config:
        raise ValueError("config is empty. For the model's own settings, pass None.")
    shared = _checked(keywords)
    grid = list(_sweeps.points({} if sweep is None else sweep, shared))
    if len(config) * len(grid) > MAX_CONFIGS:
        raise ValueError(
            f"a run can have at most {MAX_CONFIGS} configs, and this one has "
            f"{len(config) * len(grid)}. Give fewer configs or swept values, or split the run."
        )
    for name in {*TEXT_READERS, "max_length"}.intersection(sweep or ()):
        raise ValueError(f"{name} cannot be swept. Give several configs, each with its own.")
    points = {label: shared | _checked(point) for label, point in grid}
    named = {}
    for name, item in config.items():
        if not isinstance(name, str):
            raise TypeError(f"a config's name must be text, got {show(name)}.")
        if not isinstance(item, SamplingConfig | Mapping | None):
            raise TypeError(
                "config must be a SamplingConfig, or a list or a dict by name of those or of "
                f"dicts of keywords, got {show(item)} for {name!r}."
            )
        own = _checked(item if isinstance(item, Mapping) else {"config": item})
        for label, point in points.items():
            is_lone = label and list(config) == [_sweeps.DEFAULT_CONFIG]
            full = label if is_lone else ",".join(filter(None, [name, label]))
            named[full] = options = laid_over(own, point)
            check_grammar(options)
            if {"max_length", "max_new_tokens"} <= options.keys():
                raise ValueError("max_length and max_new_tokens both limit the length. Keep one.")
            base = options.get("config") or SamplingConfig()
            if not isinstance(base, SamplingConfig):
                raise TypeError(f"config must be a SamplingConfig, got {show(base)} for {name!r}.")
            base.replace(**{key: value for key, value in options.items() if key in FIELDS})
    return named


def _checked(keywords: Mapping[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in FIELDS:
            options[name] = FIELDS[name].clean(value)
        elif name not in _OPTIONS:
            raise unknown_setting(name, [*FIELDS, *_OPTIONS])
        elif value is None and name not in TRANSFORMERS.lacking:
            continue
        elif name in READERS and value is not None:
            options[name] = READERS[name](value)
        elif name in TEXT_READERS:
            options[name] = TEXT_READERS[name](value)
        elif name in _COUNTS:
            options[name] = integer(name, value, 1, _COUNTS[name])
        elif name == "seed":
            if (seeds := read_seed(value)).ndim:
                raise TypeError(
                    "seed must be one number. A prompt's own seed goes with the prompt."
                )
            options[name] = int(seeds)
        elif name == "decoder_start_token_id":
            options[name] = integer(name, value, 0, 2**31)
        elif name in ("do_sample", "skip_special_tokens"):
            options[name] = boolean(name, value)
        else:
            options[name] = plain(value)
    return options
