"""What describes a dialect, and a key that pydecode lacks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydecode._inputs.fields import Spec, is_empty, read_word, unquote
from pydecode._inputs.scalars import show

Settings = dict[str, Any]  # keywords of a SamplingConfig
Options = dict[str, Any]  # the other keywords of a call
Specs = Mapping[str, Spec]  # the fields of a SamplingConfig, by name
ValueReader = Callable[[object], object]  # from a value as a library writes it, to pydecode's

USE_A_MASK = "Remove it, and give the call json_schema, regex, choices or a mask_fn."


@dataclasses.dataclass(frozen=True)
class Lacking:
    """A key that asks for what pydecode cannot do."""

    off: object = None  # it does nothing at this value
    fix: str = "Remove it."  # how the error ends
    keeps_best: bool = False  # it never removes the best token, so greedy decoding can ignore it
    also_off: tuple[object, ...] = ()
    only_on: tuple[object, ...] = ()  # if there are any, it does nothing at all other values
    empty_is_off: bool = True  # whether "", [] and {} do nothing
    changes: str = "the sampling"  # what the error says that it changes

    def is_on(self, value: object) -> bool:
        """Say whether a value changes anything."""
        value = read_word(value)
        if self.only_on:
            return value in self.only_on
        if isinstance(value, Mapping):  # clients write out the fields that are not set
            value = {key: item for key, item in value.items() if item is not None}
        if self.empty_is_off and is_empty(value):
            return False
        return value not in (self.off, *self.also_off)

    def refuse_if_on(self, key: str, value: object) -> None:
        """Refuse a value that changes anything."""
        if self.is_on(value):
            raise ValueError(
                f"{key}={show(value)} changes {self.changes}, and pydecode has no such setting. "
                f"{self.fix}"
            )


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A library's keys. Our own names are understood in every dialect."""

    # Their name for a setting, and ours.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Keys that the library can apply when pydecode hands it a call.
    lacking: Mapping[str, Lacking] = dataclasses.field(default_factory=dict)
    # Keys that only `finish` reads.
    special: tuple[str, ...] = ()
    # Settings that have forms of their own in this dialect, and what reads them.
    readers: Mapping[str, ValueReader] = dataclasses.field(default_factory=dict)
    # Seeds that ask for a random one.
    no_seed: tuple[int, ...] = ()
    # The keys of a model's generation config that the library's server fills in, and its names.
    from_model: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The last step of a translation, which adds the library's defaults and order.
    finish: Callable[[Settings, Specs], Settings] = lambda settings, specs: settings


def off_below(limit: float) -> ValueReader:
    """Return a reader for a setting that any number below `limit` switches off."""

    def read(value: object) -> object:
        number = unquote(value)
        is_off = type(number) in (int, float) and number < limit
        return None if is_off else number

    return read


def off_above_one(value: object) -> object:
    """Read a share that any number above 1 switches off.

    From 2 on it looks like a percentage, so it is left for the setting's check to refuse.
    """
    number = unquote(value)
    is_off = type(number) is float and 1 < number < 2
    return None if is_off else number


def is_greedy(settings: Mapping[str, Any]) -> bool:
    """Say whether some settings give the same token whatever the noise."""
    if settings.get("temperature") != 0 or settings.get("dynatemp_range"):
        return False
    if not settings.get("xtc_probability"):
        return True
    # XTC removes the best tokens by chance, unless temperature 0 has already left only one.
    order = settings.get("order")
    if not isinstance(order, Iterable):  # the default order, or a value that the config will refuse
        return True
    before_temperature = itertools.takewhile(lambda stage: stage != "temperature", order)
    return "xtc" not in before_temperature


def stages_switched_on(settings: Settings, specs: Specs) -> list[str]:
    """Return the stages that some settings switch on."""
    stages = []
    for name, spec in specs.items():
        is_on = spec.switches and spec.clean(settings.get(name)) != spec.default
        if is_on and spec.stage is not None and spec.stage not in stages:
            stages.append(spec.stage)
    return stages


def with_order(settings: Settings, order: Iterable[str], specs: Specs) -> Settings:
    """Add a library's order. Stages that it lacks, and that are on, follow its own."""
    stages = list(order)
    for stage in stages_switched_on(settings, specs):
        always_runs_last = stage in ("mirostat", "adaptive_p")
        if stage not in stages and not always_runs_last:
            stages.append(stage)
    return {"order": stages, **settings}
