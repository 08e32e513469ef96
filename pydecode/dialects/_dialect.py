"""What describes a dialect, and a key that pydecode lacks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydecode._inputs.fields import Spec, unquote
from pydecode._inputs.fields import is_empty as is_empty  # RENAMED
from pydecode._inputs.fields import read_word as read_word  # RENAMED
from pydecode._inputs.scalars import show

Settings = dict[str, Any]  # keywords of a SamplingConfig
Options = dict[str, Any]  # the other keywords of a call
Specs = Mapping[str, Spec]

USE_A_MASK = "Remove it, and give the call json_schema, regex, choices or a mask_fn."


@dataclasses.dataclass(frozen=True)
class Lacking:
    """A key that asks for what pydecode cannot do."""

    off: Any = None  # it does nothing at this value
    fix: str = "Remove it."
    keeps_best: bool = False  # so it does nothing at temperature 0 either
    also_off: tuple[Any, ...] = ()
    only_on: tuple[Any, ...] = ()  # if there are any, it does nothing at all other values
    empty_is_off: bool = True
    changes: str = "the sampling"

    def is_on(self, value: Any) -> bool:
        """Say whether a value changes anything."""
        value = read_word(value)
        if self.only_on:
            return value in self.only_on
        if isinstance(value, Mapping):  # clients write out the fields that are not set
            value = {key: item for key, item in value.items() if item is not None}
        if self.empty_is_off and is_empty(value):
            return False
        return value not in (self.off, *self.also_off)

    def refuse_if_on(self, key: str, value: Any) -> None:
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
    readers: Mapping[str, Callable[[Any], Any]] = dataclasses.field(default_factory=dict)
    # Seeds that ask for a random one.
    no_seed: tuple[int, ...] = ()
    # The keys of a model's generation config that the library's server fills in, and its names.
    from_model: Mapping[str, str] = dataclasses.field(default_factory=dict)
    finish: Callable[[Settings, Specs], Settings] = lambda settings, specs: settings


def off_below(limit: float) -> Callable[[Any], Any]:
    """Return a reader for a setting that any number below `limit` switches off."""

    def read(value: Any) -> Any:
        value = unquote(value)
        return None if type(value) in (int, float) and value < limit else value

    return read


def off_above_one(value: Any) -> Any:
    """Read a share that the library passes over above 1. From 2 on, it looks like a percentage."""
    value = unquote(value)
    return None if type(value) is float and 1 < value < 2 else value


def is_greedy(settings: Mapping[str, Any]) -> bool:
    """Say whether some settings give the same token whatever the noise."""
    earlier = itertools.takewhile(lambda stage: stage != "temperature", settings.get("order") or ())
    by_chance = settings.get("xtc_probability") and "xtc" in earlier
    return settings.get("temperature") == 0 and not (settings.get("dynatemp_range") or by_chance)


def switched_on(settings: Settings, specs: Specs) -> list[str]:
    """Return the stages that some settings switch on."""
    on = (
        spec.stage
        for name, spec in specs.items()
        if spec.switches and spec.clean(settings.get(name)) != spec.default
    )
    return [stage for stage in dict.fromkeys(on) if stage is not None]


def with_order(settings: Settings, order: Iterable[str], specs: Specs) -> Settings:
    """Add a library's order. Stages that it lacks, and that are on, follow its own."""
    last = ("mirostat", "adaptive_p")
    others = (stage for stage in switched_on(settings, specs) if stage not in last)
    return {"order": list(dict.fromkeys([*order, *others])), **settings}
