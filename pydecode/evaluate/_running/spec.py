"""What a run asks for, checked as far as that goes without a model."""

import dataclasses
import datetime
import enum
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._inputs.call_options import OPTIONS, laid_over, options_taken_by
from pydecode._inputs.limits import MAX_CONFIGS, check_text
from pydecode._inputs.option_kinds import TakenBy
from pydecode._inputs.runner_options import read_cache_mib, read_runner
from pydecode._inputs.scalars import check_callable, integer, plain, show
from pydecode._rows.reporting import Reporting
from pydecode._rows.settings import FIELDS
from pydecode._rows.streams import read_seed
from pydecode._rows.user_stages import name_of
from pydecode.config import SamplingConfig
from pydecode.contrastive import Contrastive
from pydecode.dialects._libraries import TRANSFORMERS
from pydecode.errors import unknown_setting
from pydecode.evaluate._records import fingerprints, sweeps
from pydecode.evaluate._records.schema import FUNCTION_KEYS, StoredFunction

LOADING = ("revision", "device", "dtype", "trust_remote_code")
CONTRASTIVE = ("amateur", "contrastive_alpha", "contrastive_beta")  # these are for loading too
_ACCEPTED = options_taken_by(TakenBy.RUN)
_OTHER_KEYWORDS = ("config", *FUNCTION_KEYS, *TRANSFORMERS.lacking)  # which no file can give
# The options that `run` has as parameters, at its defaults. Its record holds them once.
_RUN_WIDE_DEFAULTS: Mapping[str, object] = {
    "chat": None,
    "system": None,
    "chat_template_kwargs": {},
    "logprobs": "raw",
    "top_logprobs": 0,
    "kept_tokens": False,
}


class CommandDraft(enum.Enum):
    """The `draft` of a command that is given none. Each worker decides on the self-draft."""

    WHERE_IT_PAYS = enum.auto()


@dataclasses.dataclass
class RunSpec:
    """All that a worker needs. Each of `configs` holds keywords of `pydecode.hf.complete`.

    It may hold a `program` too.
    """

    model: Any  # a name or a folder, or any model that `complete` takes
    tokenizer: Any
    loading: dict[str, Any]  # those of `LOADING` and `CONTRASTIVE` that were given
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
        is_named = isinstance(self.model, str | os.PathLike)
        if self.runner is not None or is_named:
            self.runner = read_runner(self.runner)  # by this process's environment, not a worker's
        self._check_run_wide_options()
        if is_named:
            self.model = os.fspath(self.model)
            if "amateur" in self.loading:
                self.loading["amateur"] = os.fspath(self.loading["amateur"])
        else:
            self._check_loaded_model()
        # The fingerprints of users' stages are made here, since a worker may not have the source.
        self.stages = {stage: fingerprints.of_stage(stage) for stage in self._user_stages()}
        # By identity, as a callable object need not be hashable.
        functions = {id(function): function for function in self._user_functions()}.values()
        self._functions = [(function, fingerprints.of_function(function)) for function in functions]

    def _check_run_wide_options(self) -> None:
        reporting = Reporting.checked(self.logprobs, self.top_logprobs, self.kept_tokens)
        self.top_logprobs = reporting.top
        self.kept_tokens = reporting.kept
        if self.chat is not None:
            self.chat = OPTIONS["chat"].check(self.chat)
        if self.system is not None:
            self.system = OPTIONS["system"].check(self.system)
        check_text("chat_template_kwargs", self.chat_template_kwargs)
        for options in self.configs.values():
            check_chat(laid_over(options, self.run_wide_options()))

    def _check_loaded_model(self) -> None:
        if self.loading:
            raise ValueError(f"{next(iter(self.loading))} has no effect on a loaded model.")
        if self.tokenizer is None:
            raise TypeError("model must be a name, a folder, or a loaded model with tokenizer=...")
        if _is_training(self.model):
            raise ValueError("model is in training mode, whose dropout is random. Call .eval().")

    def _user_stages(self) -> list[Any]:
        """Return each function that is in some config's order, once."""
        stages = []
        for options in self.configs.values():
            order_of_config = getattr(options.get("config"), "order", None)
            order = options.get("order", order_of_config) or ()
            stages += [stage for stage in order if callable(stage)]
        return list(dict.fromkeys(stages))

    def _user_functions(self) -> Iterator[Any]:
        """Yield each config's program and `stop_fn`."""
        for options in self.configs.values():
            yield from (options[key] for key in FUNCTION_KEYS if key in options)

    def stored_function(self, function: Any) -> StoredFunction | str:
        """Return what stands for a program or a `stop_fn`. One of a single call has only a name."""
        for known, stored in self._functions:
            if known is function:
                return stored
        return name_of(function)

    def run_wide_values(self) -> dict[str, Any]:
        """Return the options of the chat template and of reporting, as the run has them."""
        return {name: getattr(self, name) for name in _RUN_WIDE_DEFAULTS}

    def run_wide_options(self) -> dict[str, Any]:
        """Return those of `run_wide_values` that were given. They override each config's."""
        values = self.run_wide_values().items()
        return {name: value for name, value in values if value != _RUN_WIDE_DEFAULTS[name]}


def check_chat(options: Mapping[str, object]) -> None:
    """Refuse a system message that no prompt would get."""
    if options.get("chat") is False and options.get("system") is not None:
        raise ValueError("system has no effect with chat=False. Drop one.")


def _is_training(model: object) -> bool:
    """Say whether a model, or the transformers model inside it, is in training mode."""
    if isinstance(model, Contrastive):
        return _is_training(model.expert) or _is_training(model.amateur)
    architecture = getattr(model, "_architecture", None)  # of a `pydecode.hf.Model`
    return bool(getattr(getattr(architecture, "model", model), "training", False))


def named_configs(
    config: object, keywords: Mapping[str, object], sweep: Any = None
) -> dict[str, dict[str, Any]]:
    """Return each config's name and its keywords, with the call's and a sweep's laid over them."""
    by_name = _by_name(config)
    shared = checked_keywords(keywords)
    grid = list(sweeps.points({} if sweep is None else sweep, shared))
    _check_sweep(sweep or {}, num_configs=len(by_name) * len(grid))
    overrides = {label: shared | checked_keywords(point) for label, point in grid}

    is_unnamed = list(by_name) == [sweeps.DEFAULT_CONFIG]
    named = {}
    for name, config_keywords in _keywords_of_each(by_name):
        for label, override in overrides.items():
            options = laid_over(config_keywords, override)
            _check_together(options, name)
            named[_name_in_sweep(name, label, is_unnamed=is_unnamed)] = options
    return named


def _by_name(config: object) -> Mapping[Any, object]:
    by_name: Mapping[Any, object]
    if isinstance(config, list | tuple):
        by_name = {f"config-{index}": item for index, item in enumerate(config)}
    elif isinstance(config, Mapping):
        by_name = config
    else:
        by_name = {sweeps.DEFAULT_CONFIG: config}
    if not by_name:
        raise ValueError("config is empty. For the model's own settings, pass None.")
    return by_name


def _check_sweep(swept_names: Iterable[str], num_configs: int) -> None:
    if num_configs > MAX_CONFIGS:
        raise ValueError(
            f"a run can have at most {MAX_CONFIGS} configs, and this one has {num_configs}. Give "
            "fewer configs or swept values, or split the run."
        )
    for name in swept_names:
        if name in _ACCEPTED and TakenBy.SWEEP not in _ACCEPTED[name].taken_by:
            raise ValueError(f"{name} cannot be swept. Give several configs, each with its own.")


def _keywords_of_each(by_name: Mapping[Any, object]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each config's name, and the config as checked keywords."""
    for name, item in by_name.items():
        if not isinstance(name, str):
            raise TypeError(f"a config's name must be text, got {show(name)}.")
        if not isinstance(item, SamplingConfig | Mapping | None):
            raise TypeError(
                "config must be a SamplingConfig, or a list or a dict by name of those or of "
                f"dicts of keywords, got {show(item)} for {name!r}."
            )
        yield name, checked_keywords(item if isinstance(item, Mapping) else {"config": item})


def _name_in_sweep(name: str, label: str, *, is_unnamed: bool) -> str:
    """Return a config's name at a point of a sweep. Without a sweep, the label is empty."""
    if not label:
        return name
    if is_unnamed or not name:
        return label
    return f"{name},{label}"


def _check_together(options: Mapping[str, Any], config_name: str) -> None:
    """Refuse a config whose keywords are each valid, and yet cannot run."""
    check_grammar(options)
    if "program" in options:
        check_program_samples(options)
    if "max_length" in options and "max_new_tokens" in options:
        raise ValueError("max_length and max_new_tokens both limit the length. Keep one.")
    base = options.get("config") or SamplingConfig()
    if not isinstance(base, SamplingConfig):
        raise TypeError(f"config must be a SamplingConfig, got {show(base)} for {config_name!r}.")
    base.replace(**{name: value for name, value in options.items() if name in FIELDS})


def check_program_samples(options: Mapping[str, Any]) -> None:
    """Refuse samples that come from one search, since each run of a program is on its own."""
    if options.get("replacement") is False:
        raise ValueError(
            "replacement=False draws a prompt's samples together, but a program runs once for each "
            "sample. Leave it out."
        )
    if options.get("num_beams", 1) > 1 and options.get("num_return_sequences", 1) > 1:
        raise ValueError(
            "with a program, num_return_sequences is how often it runs, and each of its calls gets "
            "only the best beam. Leave that out, or pass num_beams=1 and give the beams to "
            "lm.complete."
        )


def _checked_program(program: Any) -> object:
    check_callable("program", program)
    try:
        inspect.signature(program, follow_wrapped=False).bind("row", "lm")
    except ValueError:  # a function in C has no signature
        pass
    except TypeError as error:
        raise TypeError(
            f"a program is called as f(row, lm), but {name_of(program)} cannot be: {error}. Give "
            "any other arguments with functools.partial."
        ) from None
    return program


def checked_keywords(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Return a config's keywords, each checked by itself. An option that is None is left out."""
    checked: dict[str, Any] = {}
    for name, value in keywords.items():
        if name in FIELDS:
            checked[name] = FIELDS[name].clean(value)
        elif name not in _ACCEPTED and name not in _OTHER_KEYWORDS:
            raise unknown_setting(name, [*FIELDS, *_ACCEPTED, *_OTHER_KEYWORDS])
        elif value is None:
            if name in TRANSFORMERS.lacking:  # here, None switches off what the model has
                checked[name] = None
        elif name == "program":
            checked[name] = _checked_program(value)
        elif name == "stop_fn":
            checked[name] = OPTIONS[name].check(value)
        elif name == "seed":
            checked[name] = _one_seed(value)
        elif name in _ACCEPTED and not _ACCEPTED[name].checked_at_use:
            checked[name] = _ACCEPTED[name].check(value)
        else:
            checked[name] = plain(value)
    return checked


def _one_seed(seed: object) -> int:
    seeds = read_seed(seed)
    if seeds.ndim:
        raise TypeError("seed must be one number. A prompt's own seed goes with the prompt.")
    return int(seeds)
