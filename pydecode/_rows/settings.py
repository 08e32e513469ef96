"""From a call's `config` and keywords to each row's settings, as the core reads them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from pydecode import _core
from pydecode._inputs.fields import as_ids, specs
from pydecode._inputs.per_row import check_counts, flatten, is_scalar
from pydecode._inputs.scalars import show
from pydecode._rows.user_stages import for_core
from pydecode.config import LAST_STAGES, STAGES, SamplingConfig, check_names

Configs = SamplingConfig | Sequence[SamplingConfig] | None
# Checked values of some settings, as pairs of name and value, so that they can be a cache's key.
_Changes = tuple[tuple[str, object], ...]
# The same with a value for each row.
_Columns = tuple[tuple[str, tuple[object, ...]], ...]

PLAIN = SamplingConfig()
FIELDS = specs(SamplingConfig)
STAGE_FIELDS = frozenset(name for name, spec in FIELDS.items() if spec.stage)


class RowSettings:
    """A call's `config` and keywords. Either may be one for all rows, or one for each.

    Attributes
    ----------
    columns : dict
        The values of each keyword that was given row by row.
    counts : dict
        How many values each argument holds that was given row by row, `config` included.
    """

    def __init__(self, config: Configs, keywords: Mapping[str, object]) -> None:
        check_names(keywords)
        self.columns = {
            name: flatten(value) for name, value in keywords.items() if _is_per_row(name, value)
        }
        self.counts = {name: len(column) for name, column in self.columns.items()}
        self._changes_for_all: _Changes = tuple(
            (name, FIELDS[name].clean(value))
            for name, value in keywords.items()
            if name not in self.columns
        )
        self._config_for_all = PLAIN
        self._config_per_row: list[SamplingConfig] | None = None
        if isinstance(config, list | tuple):
            self._config_per_row = [PLAIN if item is None else _checked(item) for item in config]
            self.counts["config"] = len(config)
        elif config is not None:
            self._config_for_all = _checked(config)

    @property
    def count(self) -> int | None:
        """The number of rows, if any argument was given row by row."""
        return next(iter(self.counts.values()), None)

    @property
    def shared(self) -> SamplingConfig:
        """The settings without those that differ from row to row."""
        base = _common_part(self._config_per_row) if self._config_per_row else self._config_for_all
        return _replaced(base, self._changes_for_all)

    def each(self, count: int) -> list[SamplingConfig]:
        """Return one config for each row."""
        configs = self.configs(count)
        return configs if self.counts else configs * count

    def configs(self, count: int) -> list[SamplingConfig]:
        """Return one config for each row, or a single one that serves all."""
        check_counts(self.counts, count)
        if not self.counts:
            return [self.shared]
        if self._config_per_row is None:
            bases = (self._config_for_all,) * count
        else:
            bases = tuple(self._config_per_row)
        columns = tuple(
            (name, tuple(map(FIELDS[name].clean, values))) for name, values in self.columns.items()
        )
        return list(_each_replaced(bases, self._changes_for_all, columns))


def _is_per_row(name: str, value: object) -> bool:
    """Say whether a keyword holds a value for each row. For some, a list is a single value."""
    return FIELDS[name].per_row and not is_scalar(value)


def _common_part(configs: Sequence[SamplingConfig]) -> SamplingConfig:
    """Return the settings on which all configs agree, with the others at their defaults."""
    first, *others = dict.fromkeys(configs)
    differing = [
        name
        for name in first._changed
        if any(getattr(other, name) != getattr(first, name) for other in others)
    ]
    return first.replace(**dict.fromkeys(differing, None))


def _checked(config: object) -> SamplingConfig:
    if isinstance(config, SamplingConfig):
        return config
    hint = " Settings go by keyword, as in temperature=0.7."
    if isinstance(config, Mapping):
        hint = " Use SamplingConfig.from_dict(...)."
    raise TypeError(f"config must be a SamplingConfig, or one per row, got {show(config)}.{hint}")


@functools.lru_cache(maxsize=1024)
def _replaced(config: SamplingConfig, changes: _Changes) -> SamplingConfig:
    return config._with(dict(changes)) if changes else config


# A loop repeats its last batches, which may have more rows than the caches for single ones hold.
@functools.lru_cache(maxsize=4)
def _each_replaced(
    bases: tuple[SamplingConfig, ...], changes_for_all: _Changes, columns: _Columns
) -> list[SamplingConfig]:
    configs = []
    for row, base in enumerate(bases):
        changes_for_row = tuple((name, column[row]) for name, column in columns)
        configs.append(_replaced(base, changes_for_all + changes_for_row))
    return configs


@functools.lru_cache(maxsize=4)
def all_compiled(configs: tuple[SamplingConfig, ...]) -> tuple[_core.Settings, ...]:
    """Return a batch's configs as the core reads them."""
    return tuple(map(compiled, configs))


@functools.lru_cache(maxsize=1024)
def compiled(config: SamplingConfig) -> _core.Settings:
    """Return a config as the core reads it."""
    _check_complete(config)
    values = dict(_defaults_in_core())
    for name, value in config._changed.items():
        values |= FIELDS[name].to_core(value)
    if config.pad_token_id is None:
        eos_ids = as_ids(config.eos_token_id)
        values["pad_token_id"] = eos_ids[0] if eos_ids else -1
    if config.thinking_budget is None:
        values["thinking_close_ids"] = ()
    else:
        values["thinking_close_ids"] = config.thinking_close_ids or config.thinking_end_ids
    return _core.Settings(config, values, _stages_to_run(config))


@functools.cache
def _defaults_in_core() -> dict[str, Any]:
    """Return the fields of the C settings for a config that changes nothing."""
    values: dict[str, Any] = {}
    for spec in FIELDS.values():
        values |= spec.to_core(spec.default)
    return values


def _stages_to_run(config: SamplingConfig) -> tuple[object, ...]:
    """Return the names of the stages that are on, and the user's functions, in their order."""
    stages_on = config._stages_on()
    order = config.order or STAGES
    stages: list[object] = []
    for stage in (*order, *LAST_STAGES):
        if callable(stage):
            stages.append(for_core(stage))
        elif stage in stages_on:
            stages.append(stage)
    return tuple(stages)


def _check_complete(config: SamplingConfig) -> None:
    """Refuse what a config may hold while it is being put together, but not when it is used."""
    for name in ("min_new_tokens", "min_length"):
        if getattr(config, name) and config.eos_token_id is None:
            raise ValueError(f"{name} works by banning EOS, so it needs eos_token_id too.")
    has_markers = config.thinking_start_ids and config.thinking_end_ids
    if config.thinking_budget is not None and not has_markers:
        raise ValueError("thinking_budget needs thinking_start_ids and thinking_end_ids too.")
    breakers = config.dry_sequence_breakers or ()
    if config.dry_multiplier and any(isinstance(breaker, str) for breaker in breakers):
        raise ValueError(
            f"dry_sequence_breakers holds strings, {show(breakers)}, and this call has no "
            "tokenizer. Pass token ids, or use pydecode.hf.resolve_breakers(config, tokenizer)."
        )


def refuse_stateful(configs: Iterable[SamplingConfig], where: str, fix: str) -> None:
    """Refuse a stage that learns from step to step, where nothing keeps its state."""
    for config in configs:
        if config.mirostat or config.adaptive_p_target is not None:
            name = "mirostat" if config.mirostat else "adaptive_p_target"
            raise ValueError(
                f"{name} carries state from one token to the next, which {where} cannot keep. "
                f"{fix}, or leave it out."
            )


def refuse_endless(settings: Mapping[str, object], endless: bool) -> None:
    """Refuse `forced_eos_token_id` if the call is `endless`: it has no length limit."""
    if endless and settings.get("forced_eos_token_id") is not None:
        raise ValueError(
            "forced_eos_token_id is forced at the last step, and this call has none. Use "
            "generate(), or a Sampler with max_new_tokens."
        )


def stage_keyword(keywords: Mapping[str, object]) -> str | None:
    """Name a keyword that switches a stage on, and so would be lost without sampling."""
    check_names(keywords)
    for name, value in keywords.items():
        spec = FIELDS[name]
        values = flatten(value) if _is_per_row(name, value) else [value]
        # A temperature of 0 asks for what a call without sampling does anyway.
        harmless = (spec.default, 0) if name == "temperature" else (spec.default,)
        if spec.stage is not None and any(spec.clean(item) not in harmless for item in values):
            return name
    return None


class _BeamVariant(Protocol):
    """The beam options that rule out sampling: those of diverse and of constrained search."""

    @property
    def num_beam_groups(self) -> int: ...

    @property
    def force_words_ids(self) -> object: ...


def refuse_stage_keywords(
    keywords: Mapping[str, object], why: str, beams: _BeamVariant | None = None
) -> None:
    """Refuse a stage that is passed by keyword to a search that runs none."""
    name = stage_keyword(keywords)
    if name is None:
        return
    sampling_would_fail = beams is not None and (
        beams.num_beam_groups > 1 or beams.force_words_ids or FIELDS[name].stage in LAST_STAGES
    )
    fix = "Remove it" if sampling_would_fail else "Remove it, or pass do_sample=True"
    raise ValueError(f"{name}={show(keywords[name])} has no effect {why}. {fix}.")


@functools.lru_cache(maxsize=1024)
def without_stages(config: SamplingConfig, *, greedy: bool) -> SamplingConfig:
    """Return a config's edits alone: for a beam search, or to take the best token after them."""
    switched_off: dict[str, int | None] = dict.fromkeys(STAGE_FIELDS, None)
    if greedy:
        switched_off["temperature"] = 0
    return config.replace(**switched_off)
