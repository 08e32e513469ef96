"""From a call's `config` and keywords to what each row does and reports."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydecode import _core
from pydecode._inputs.call_options import KINDS as KINDS
from pydecode._inputs.fields import as_ids, specs
from pydecode._inputs.per_row import check_counts, flatten, is_scalar
from pydecode._inputs.scalars import boolean, choice, integer, show
from pydecode._rows.user_stages import for_core
from pydecode.config import LAST_STAGES, STAGES, SamplingConfig, check_names
from pydecode.results import Generation

Configs = SamplingConfig | Sequence[SamplingConfig] | None

PLAIN = SamplingConfig()
FIELDS = specs(SamplingConfig)
STAGE_FIELDS = frozenset(name for name, spec in FIELDS.items() if spec.stage)
_PLAIN_IN_CORE = {k: v for spec in FIELDS.values() for k, v in spec.to_core(spec.default).items()}


class RowSettings:
    """A call's settings: `shared` by all rows, and what differs between them.

    `counts` says how many values each per-row argument holds.
    """

    def __init__(self, config: Configs, keywords: Mapping[str, Any]) -> None:
        check_names(keywords)
        self.columns = {
            name: flatten(value)
            for name, value in keywords.items()
            if FIELDS[name].per_row and not is_scalar(value)
        }
        self.counts = {name: len(column) for name, column in self.columns.items()}
        scalars = {name: value for name, value in keywords.items() if name not in self.columns}
        self._scalars = tuple((name, FIELDS[name].clean(value)) for name, value in scalars.items())
        self._configs: Sequence[SamplingConfig] | None = None
        self._base = PLAIN
        if isinstance(config, list | tuple):
            self._configs = [PLAIN if item is None else _checked(item) for item in config]
            self.counts["config"] = len(config)
        elif config is not None:
            self._base = _checked(config)

    @property
    def count(self) -> int | None:
        """The number of rows, if any argument was given row by row."""
        return next(iter(self.counts.values()), None)

    @property
    def shared(self) -> SamplingConfig:
        """The settings without those that differ from row to row."""
        base = self._base
        if self._configs:
            first, *others = dict.fromkeys(self._configs)
            differing = [
                name
                for name in first._changed
                if any(getattr(other, name) != getattr(first, name) for other in others)
            ]
            base = first.replace(**dict.fromkeys(differing))
        return _replaced(base, self._scalars)

    def each(self, count: int) -> list[SamplingConfig]:
        """Return one config for each row."""
        configs = self.configs(count)
        return configs if self.counts else configs * count

    def configs(self, count: int) -> list[SamplingConfig]:
        """Return one config for each row, or a single one that serves all."""
        check_counts(self.counts, count)
        if not self.counts:
            return [self.shared]
        bases = (self._base,) * count if self._configs is None else tuple(self._configs)
        columns = tuple((k, tuple(map(FIELDS[k].clean, v))) for k, v in self.columns.items())
        return list(_each_replaced(bases, self._scalars, columns))


def _checked(config: object) -> SamplingConfig:
    if isinstance(config, SamplingConfig):
        return config
    hint = " Settings go by keyword, as in temperature=0.7."
    if isinstance(config, Mapping):
        hint = " Use SamplingConfig.from_dict(...)."
    raise TypeError(f"config must be a SamplingConfig, or one per row, got {show(config)}.{hint}")


@functools.lru_cache(maxsize=1024)
def _replaced(config: SamplingConfig, changes: tuple[tuple[str, Any], ...]) -> SamplingConfig:
    return config._with(dict(changes)) if changes else config


# A loop repeats its last batches, which may have more rows than the caches for single ones hold.
@functools.lru_cache(maxsize=4)
def _each_replaced(
    bases: tuple[SamplingConfig, ...], shared: Any, columns: tuple[tuple[str, Any], ...]
) -> list[SamplingConfig]:
    return [
        _replaced(base, shared + tuple((name, column[row]) for name, column in columns))
        for row, base in enumerate(bases)
    ]


@functools.lru_cache(maxsize=4)
def all_compiled(configs: tuple[SamplingConfig, ...]) -> tuple[_core.Settings, ...]:
    """Return a batch's configs as the core reads them."""
    return tuple(map(compiled, configs))


@functools.lru_cache(maxsize=1024)
def compiled(config: SamplingConfig) -> _core.Settings:
    """Return a config as the core reads it."""
    _check_complete(config)
    values = dict(_PLAIN_IN_CORE)
    for name, value in config._changed.items():
        values |= FIELDS[name].to_core(value)
    if config.pad_token_id is None:
        values["pad_token_id"] = (*as_ids(config.eos_token_id), -1)[0]
    close = config.thinking_close_ids or config.thinking_end_ids
    values["thinking_close_ids"] = () if config.thinking_budget is None else close
    on = config._stages_on()
    order = (
        for_core(stage) if callable(stage) else stage
        for stage in (*(config.order or STAGES), *LAST_STAGES)
        if callable(stage) or stage in on
    )
    return _core.Settings(config, values, tuple(order))


def _check_complete(config: SamplingConfig) -> None:
    """Refuse what a config may hold while it is being put together, but not when it is used."""
    for name in ("min_new_tokens", "min_length"):
        if getattr(config, name) and config.eos_token_id is None:
            raise ValueError(f"{name} works by banning EOS, so it needs eos_token_id too.")
    if config.thinking_budget is not None and not (
        config.thinking_start_ids and config.thinking_end_ids
    ):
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


def refuse_endless(settings: Mapping[str, Any], endless: bool) -> None:
    """Refuse a keyword that could never act."""
    if endless and settings.get("forced_eos_token_id") is not None:
        raise ValueError(
            "forced_eos_token_id is forced at the last step, and this call has none. Use "
            "generate(), or a Sampler with max_new_tokens."
        )


def stage_keyword(keywords: Mapping[str, Any]) -> str | None:
    """Name a keyword that switches a stage on, and so would be lost without sampling."""
    check_names(keywords)
    for name, value in keywords.items():
        spec = FIELDS[name]
        values = flatten(value) if spec.per_row and not is_scalar(value) else [value]
        harmless = (spec.default, 0) if name == "temperature" else (spec.default,)
        if spec.stage is not None and any(spec.clean(item) not in harmless for item in values):
            return name
    return None


def refuse_stage_keywords(keywords: Mapping[str, Any], why: str, beams: Any = None) -> None:
    """Refuse a stage that is passed by keyword to a search that runs none."""
    if (name := stage_keyword(keywords)) is not None:
        is_special = beams and (beams.num_beam_groups > 1 or beams.force_words_ids)
        may_sample = not (is_special or (beams and FIELDS[name].stage in LAST_STAGES))
        fix = "Remove it" + ", or pass do_sample=True" * may_sample
        raise ValueError(f"{name}={show(keywords[name])} has no effect {why}. {fix}.")


@functools.lru_cache(maxsize=1024)
def without_stages(config: SamplingConfig, *, greedy: bool) -> SamplingConfig:
    """Return a config's edits alone: for a beam search, or to take the best token after them."""
    return config.replace(**dict.fromkeys(STAGE_FIELDS) | {"temperature": 0 if greedy else None})


@dataclasses.dataclass
class Reports:
    """What was found out about a sequence, with an item for each step where that was asked for."""

    raw: list[float] = dataclasses.field(default_factory=list)
    processed: list[float] = dataclasses.field(default_factory=list)
    tops: list[dict[int, float]] = dataclasses.field(default_factory=list)
    kept: list[Any] = dataclasses.field(default_factory=list)


class Reporting(NamedTuple):
    """The arguments `logprobs`, `top_logprobs` and `kept_tokens`."""

    kind: str | None
    top: int
    kept: bool = False

    @classmethod
    def checked(
        cls, logprobs: Any, top_logprobs: Any, kept_tokens: Any = False, *, beams: bool = False
    ) -> Self:
        top = integer("top_logprobs", top_logprobs, 0, _core.MAX_VOCAB)
        if logprobs is None and top:
            raise ValueError("top_logprobs needs logprobs='raw' or logprobs='processed'.")
        if beams and top and logprobs == "processed":
            raise ValueError("beam search reports top_logprobs only with logprobs='raw'.")
        if (kept := boolean("kept_tokens", kept_tokens or False)) and beams:
            raise ValueError("kept_tokens is for independent samples, with one beam. Leave it out.")
        return cls(None if logprobs is None else choice("logprobs", logprobs, KINDS), top, kept)

    def logprobs(self, reports: Reports) -> list[float]:
        """Return those that `Generation.logprobs` holds."""
        return reports.processed if self.kind == "processed" else reports.raw

    def generation(self, bare: Generation, reports: Reports) -> Generation:
        """Return a result with what was asked for."""
        logprobs = self.logprobs(reports)
        asked: Any = {"logprobs": logprobs, "logprob": math.fsum(logprobs)} if self.kind else {}
        return dataclasses.replace(
            bare,
            **asked,
            top_logprobs=reports.tops if self.top else None,
            processed_logprobs=reports.processed if self.kind == "both" else None,
            kept_tokens=reports.kept if self.kept else None,
        )
