"""The kinds of setting. A field's kind gives its check, its JSON, its flag and its form in C."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sized
from typing import Any, NoReturn

import numpy as np

from pydecode import _core
from pydecode._inputs.limits import check_depth
from pydecode._inputs.scalars import boolean, choice, integer, plain, real, show

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclasses.dataclass(kw_only=True)
class Spec:
    """What is known about one field of a config."""

    help: str
    default: Any = None
    stage: str | None = None  # the stage that reads it; None for an edit
    switches: bool = True  # any value but the default switches that stage on
    name: str = ""

    metavar = "VALUE"
    per_row = False  # a sequence given for it holds one value for each row

    def field(self) -> Any:
        """Return the dataclass field that this describes."""
        return dataclasses.field(default=self.default, metadata={"spec": self})

    def clean(self, value: Any) -> Any:
        """Return a value in its one checked, hashable form. None gives the default."""
        return self.default if value is None else self.check(value)

    def check(self, value: Any) -> Any:
        """Do the work of `clean` for a value that is not None."""
        raise NotImplementedError

    def from_json(self, value: Any) -> Any:
        """Undo what happens to values in files, such as quotes around numbers."""
        return unquote(value)

    def to_json(self, value: Any) -> Any:
        """Return a clean value as strict JSON can hold it."""
        return [self.to_json(item) for item in value] if isinstance(value, tuple) else value

    def parse(self, text: str) -> Any:
        """Read the value of a command-line flag."""
        return self.clean(None if text.lower() in ("none", "null") else self.from_json(text))

    def to_core(self, value: Any) -> dict[str, Any]:
        """Return the fields of the C settings that a clean value fills."""
        return {self.name: value or 0}


def unquote(value: Any) -> Any:
    """Read numbers and JSON out of strings, at any depth. Other strings stay."""
    if isinstance(value, list | tuple):
        return [unquote(item) for item in value]
    if not isinstance(value, str):
        return value
    for read in (int, float, json.loads):
        try:
            check_depth("a value", found := read(value))
        except (ValueError, RecursionError):
            continue
        return found
    return value


def read_word(value: object) -> Any:
    """Do `unquote`, and also read "True" and "False" in any case."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return unquote(value.lower())
    return unquote(value)


def is_empty(value: object) -> bool:
    """Say whether a value is a text, a list or an object with nothing in it."""
    return isinstance(value, str | list | Mapping) and not value


@dataclasses.dataclass(kw_only=True)
class Number(Spec):
    """A finite real number in a range."""

    low: float = -FLOAT32_MAX
    high: float = FLOAT32_MAX
    above_low: bool = False

    metavar = "X"
    per_row = True

    def check(self, value: Any) -> float:
        number = real(self.name, value)
        if self.low <= number <= self.high and not (self.above_low and number <= self.low):
            return number + 0.0
        hint = ""
        if self.high <= 1:
            allowed = f"between {self.low:g} and {self.high:g}"
            allowed += f", and not {self.low:g}" if self.above_low else ""
            hint = f" For {number:g}%, pass {number / 100:g}." if 2 <= number <= 100 else ""
        elif not math.isfinite(number) or number > self.high or self.low == -FLOAT32_MAX:
            allowed = "a finite number" + " that float32 can hold" * (self.high == FLOAT32_MAX)
        elif self.above_low:
            allowed = "above 0"
            hint = f" {self.default:g} switches it off." if self.switches and self.default else ""
        else:
            allowed = f"at least {self.low:g}"
        raise ValueError(f"{self.name} must be {allowed}, got {show(plain(value))}.{hint}")


@dataclasses.dataclass(kw_only=True)
class Share(Number):
    """A number from 0 to 1."""

    low: float = 0
    high: float = 1


@dataclasses.dataclass(kw_only=True)
class Count(Spec):
    """A whole number in a range."""

    low: int = 0
    high: int = 2**63 - 1
    also_off: tuple[int, ...] = ()
    fraction_hint: str = ""

    metavar = "N"
    per_row = True

    def check(self, value: Any) -> Any:
        if self.fraction_hint and 0 < real(self.name, value) < 1:
            raise ValueError(
                f"{self.name} must be a whole number, got {plain(value)}. {self.fraction_hint}"
            )
        number = integer(self.name, value, min((self.low, *self.also_off)), self.high)
        return self.default if number in self.also_off else number


@dataclasses.dataclass(kw_only=True)
class Choice(Spec):
    """One of a few words. The core sees its index."""

    choices: tuple[str, ...]

    def __post_init__(self) -> None:
        self.metavar = "|".join(self.choices)

    def check(self, value: Any) -> str:
        return choice(self.name, value, self.choices)

    def to_core(self, value: str) -> dict[str, Any]:
        return {self.name: self.choices.index(value)}


class Switch(Spec):
    """True or False. It only says whether its stage runs, so the core has no field for it."""

    per_row = True

    def check(self, value: Any) -> bool:
        return boolean(self.name, value)

    def from_json(self, value: Any) -> Any:
        return unquote(value.lower() if isinstance(value, str) else value)

    def to_core(self, value: Any) -> dict[str, Any]:
        return {}


def _listed(name: str, value: Any, what: str) -> list[Any]:
    value = plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        hint = " Encode text with the tokenizer first." if isinstance(value, str) else ""
        raise TypeError(f"{name} must be {what}, got {show(value)}.{hint}")
    if isinstance(value, Sized) and len(value) > _core.MAX_VOCAB:
        raise ValueError(f"{name} can hold at most {_core.MAX_VOCAB} items, got {len(value)}.")
    return list(value)


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    """Return one token id, or a list of them, as a tuple."""
    value = plain(value)
    items = [value] if isinstance(value, int | float) else _listed(name, value, "token ids")
    return tuple(integer(f"a token id in {name}", item, 0, _core.MAX_VOCAB - 1) for item in items)


def token_sequence(name: str, value: Any) -> tuple[int, ...]:
    """Return the ids of a sequence that is not empty."""
    ids = token_ids(name, value)
    if not ids:
        raise ValueError(f"{name} holds an empty token sequence. Remove it.")
    return ids


def token_sequences(name: str, value: Any) -> tuple[tuple[int, ...], ...]:
    """Return a list of token sequences. A flat list could mean one or many, so it is refused."""
    items = [plain(item) for item in _listed(name, value, "a list of token sequences")]
    if any(isinstance(item, int) for item in items):
        raise TypeError(
            f"{name} must be a list of token sequences, got {show(items)}. Write [[1, 2]] for one "
            "sequence of two tokens, and [[1], [2]] for two single tokens."
        )
    return tuple(token_sequence(name, item) for item in items)


def _split_ids(value: Any) -> Any:
    """Read "1,2", "1 2" or "(1, 2)" as a list."""
    value = unquote(value)
    if isinstance(value, str) and re.fullmatch(r"[\d\s,()]*\d[\d\s,()]*", value):
        return unquote(re.findall(r"\d+", value))
    return value


@dataclasses.dataclass(kw_only=True)
class Tokens(Spec):
    """Token ids. With `bare`, a single one is kept as a plain integer."""

    bare: bool = False

    metavar = "ID,..."

    def check(self, value: Any) -> Any:
        ids = token_ids(self.name, value)
        return ids[0] if self.bare and len(ids) == 1 else ids or None

    def from_json(self, value: Any) -> Any:
        return _split_ids(value)

    def to_core(self, value: Any) -> dict[str, Any]:
        return {self.name: as_ids(value)}


def as_ids(value: int | Iterable[int] | None) -> tuple[int, ...]:
    """Return the clean value of a token field as a tuple."""
    return (value,) if isinstance(value, int) else tuple(value or ())


class OneToken(Tokens):
    """One token id."""

    metavar = "ID"
    per_row = True

    def check(self, value: Any) -> int:
        return integer(self.name, value, 0, _core.MAX_VOCAB - 1)


class Sequences(Spec):
    """Token sequences."""

    metavar = "[[ID,...],...]"

    def check(self, value: Any) -> Any:
        return token_sequences(self.name, value) or None

    def to_core(self, value: Any) -> dict[str, Any]:
        return {self.name: value or ()}


class Breakers(Spec):
    """Token sequences, single tokens or strings. The core gets the single tokens apart."""

    metavar = '["TEXT"|[ID,...],...]'

    def check(self, value: Any) -> Any:
        if isinstance(value, str):
            raise TypeError(f"{self.name} must be a list, such as [{json.dumps(value[:60])}].")
        items = _listed(self.name, value, "a list of strings or token sequences")
        if any(isinstance(item, str) and not item for item in items):
            raise ValueError(f"{self.name} holds an empty string. Remove it.")
        clean = (i if isinstance(i, str) else token_sequence(self.name, i) for i in items)
        return tuple(clean) or None

    def from_json(self, value: Any) -> Any:
        items = unquote(value) if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            return items
        return [item if isinstance(item, str) else unquote(item) for item in items]  # "1" is text

    def to_core(self, value: Any) -> dict[str, Any]:
        sequences = [item for item in value or () if not isinstance(item, str)]
        return {
            self.name: [item for item in sequences if len(item) > 1],
            "dry_breaker_tokens": sorted(item[0] for item in sequences if len(item) == 1),
        }


class FrozenDict(dict[Any, float]):
    """A dict that can be a field of a hashable config."""

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.items()))

    @functools.cached_property
    def sequences(self) -> list[tuple[int, ...]]:
        """The keys as the core takes them. Configs that differ elsewhere share this."""
        return list(map(as_ids, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a config cannot change. Make a new one with config.replace(...).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class Biases(Spec):
    """A number for each of some tokens or token sequences."""

    metavar = '{"ID":X,...}'

    def _pairs(self, value: Any) -> list[Any]:
        what = "a dict from token ids to numbers"
        pairs = value.items() if isinstance(value, Mapping) else _listed(self.name, value, what)
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise TypeError(f"{self.name} must be {what}, got {show(value)}.")
        return list(pairs)

    def check(self, value: Any) -> FrozenDict | None:
        biases: dict[tuple[int, ...], float] = {}
        for key, bias in self._pairs(value):
            ids = token_sequence(self.name, _split_ids(key))
            if ids in biases:
                raise ValueError(f"{self.name} holds the key {show(key)} twice. Keep one.")
            biases[ids] = real(f"{self.name}[{show(key)}]", bias)
            if math.isnan(biases[ids]):
                raise ValueError(f"{self.name}[{show(key)}] is NaN. To ban a token, pass -inf.")
        # The core adds up one token's biases in this order, which equal dicts then share.
        keys = sorted(biases, key=lambda ids: (ids[-1], len(ids), ids))
        return FrozenDict({ids if len(ids) > 1 else ids[0]: biases[ids] for ids in keys}) or None

    def from_json(self, value: Any) -> Any:
        return [(key, unquote(bias)) for key, bias in self._pairs(unquote(value))]

    def to_json(self, value: Any) -> Any:
        return value and {
            ",".join(map(str, as_ids(key))): bias if math.isfinite(bias) else str(bias)
            for key, bias in value.items()
        }

    def to_core(self, value: Any) -> dict[str, Any]:
        biases = value or FrozenDict()
        with np.errstate(over="ignore"):
            values = np.array(list(biases.values()), np.float32)
        return {self.name: biases.sequences, "bias_values": values}


@dataclasses.dataclass(kw_only=True)
class Order(Spec):
    """Names of stages, and functions that are stages."""

    stages: tuple[str, ...]

    metavar = "STAGE,..."

    def check(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, str | set | frozenset):
            raise TypeError(f"order must be a list of stage names, got {show(value)}.")
        items = _listed(self.name, value, "a list of stage names")
        order = tuple(
            item if callable(item) else choice("a stage in order", item, self.stages)
            for item in items
        )
        for stage in order:
            if not isinstance(stage, Hashable):
                raise TypeError(f"a stage must be hashable. Wrap {show(stage)} in a function.")
            if isinstance(stage, str) and order.count(stage) > 1:
                raise ValueError(f"order lists {stage!r} twice. Each stage runs once.")
        return order

    def from_json(self, value: Any) -> Any:
        value = unquote(value)
        return value.replace(",", " ").split() if isinstance(value, str) else value

    def to_core(self, value: Any) -> dict[str, Any]:
        return {}


@functools.cache
def specs(config_class: Any) -> dict[str, Spec]:
    """Return the description of each field, by name."""
    found = {field.name: field.metadata["spec"] for field in dataclasses.fields(config_class)}
    for name, spec in found.items():
        spec.name = name
    return found
