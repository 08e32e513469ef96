"""The kinds of setting. A field's kind gives its check, its JSON, its flag and its form in C."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any, NoReturn

import numpy as np

from pydecode import _core
from pydecode._inputs.limits import check_depth
from pydecode._inputs.scalars import boolean, choice, integer, plain, real, show

FLOAT32_MAX = float(np.finfo(np.float32).max)

TokenIds = tuple[int, ...]
CoreFields = dict[str, Any]  # by their names in PD_SETTINGS, of csrc/decode/settings.h


@dataclasses.dataclass(kw_only=True)
class Spec:
    """What is known about one field of a config. Each kind of setting is a subclass.

    A *clean* value is one that `clean` has returned: checked, hashable, and in one form however the
    user wrote it. Its type depends on the kind.
    """

    help: str
    default: Any = None
    stage: str | None = None  # the stage that reads it; None for an edit
    switches: bool = True  # any value but the default switches that stage on
    name: str = ""  # `specs` fills it in

    metavar = "VALUE"
    per_row = False  # a sequence given for it holds one value for each row

    def field(self) -> Any:
        """Return the dataclass field that this describes."""
        return dataclasses.field(default=self.default, metadata={"spec": self})

    def clean(self, value: object) -> Any:
        """Return a value in its one checked, hashable form. None gives the default."""
        return self.default if value is None else self.check(value)

    def check(self, value: object) -> Any:
        """Do the work of `clean` for a value that is not None."""
        raise NotImplementedError

    def from_json(self, value: object) -> Any:
        """Undo what happens to values in files, such as quotes around numbers."""
        return unquote(value)

    def to_json(self, value: Any) -> Any:
        """Return a clean value as strict JSON can hold it."""
        if isinstance(value, tuple):
            return [self.to_json(item) for item in value]
        return value

    def parse(self, text: str) -> Any:
        """Read the value of a command-line flag."""
        if text.lower() in ("none", "null"):
            return self.clean(None)
        return self.clean(self.from_json(text))

    def to_core(self, value: Any) -> CoreFields:
        """Return the fields of the C settings that a clean value fills."""
        return {self.name: value or 0}


def unquote(value: object) -> Any:
    """Read numbers and JSON out of strings, at any depth. Other strings stay."""
    if isinstance(value, list | tuple):
        return [unquote(item) for item in value]
    if not isinstance(value, str):
        return value
    for parse in (int, float, json.loads):
        try:
            parsed = parse(value)
            check_depth("a value", parsed)
        except (ValueError, RecursionError):
            continue
        return parsed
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
    above_low: bool = False  # `low` itself is not allowed

    metavar = "X"
    per_row = True

    def check(self, value: object) -> float:
        number = real(self.name, value)
        reaches_low = number > self.low if self.above_low else number >= self.low
        if reaches_low and number <= self.high:
            return number + 0.0  # -0.0 becomes 0.0
        allowed, hint = self._explain_range(number)
        raise ValueError(f"{self.name} must be {allowed}, got {show(plain(value))}.{hint}")

    def _explain_range(self, number: float) -> tuple[str, str]:
        """Return the words for what is allowed, and any hint, for a number that is out of range."""
        if self.high <= 1:
            allowed = f"between {self.low:g} and {self.high:g}"
            if self.above_low:
                allowed += f", and not {self.low:g}"
            if 2 <= number <= 100:
                return allowed, f" For {number:g}%, pass {number / 100:g}."
            return allowed, ""
        if not math.isfinite(number) or number > self.high or self.low == -FLOAT32_MAX:
            if self.high == FLOAT32_MAX:
                return "a finite number that float32 can hold", ""
            return "a finite number", ""
        if not self.above_low:
            return f"at least {self.low:g}", ""
        if self.switches and self.default:
            return "above 0", f" {self.default:g} switches it off."
        return "above 0", ""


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
    also_off: tuple[int, ...] = ()  # numbers below `low` that stand for the default
    fraction_hint: str = ""  # what to tell a user who passes a number between 0 and 1

    metavar = "N"
    per_row = True

    def check(self, value: object) -> Any:
        if self.fraction_hint and 0 < real(self.name, value) < 1:
            raise ValueError(
                f"{self.name} must be a whole number, got {plain(value)}. {self.fraction_hint}"
            )
        lowest = min((self.low, *self.also_off))
        number = integer(self.name, value, lowest, self.high)
        return self.default if number in self.also_off else number


@dataclasses.dataclass(kw_only=True)
class Choice(Spec):
    """One of a few words. The core sees its index."""

    choices: tuple[str, ...]

    def __post_init__(self) -> None:
        self.metavar = "|".join(self.choices)

    def check(self, value: object) -> str:
        return choice(self.name, value, self.choices)

    def to_core(self, value: str) -> CoreFields:
        return {self.name: self.choices.index(value)}


class Switch(Spec):
    """True or False. It only says whether its stage runs, so the core has no field for it."""

    per_row = True

    def check(self, value: object) -> bool:
        return boolean(self.name, value)

    def from_json(self, value: object) -> Any:
        return unquote(value.lower() if isinstance(value, str) else value)

    def to_core(self, value: object) -> CoreFields:
        return {}


def _as_list(name: str, value: object, expected: str) -> list[object]:
    """Return the items of a list, an array or another iterable. Errors say what is `expected`."""
    value = plain(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        hint = " Encode text with the tokenizer first." if isinstance(value, str) else ""
        raise TypeError(f"{name} must be {expected}, got {show(value)}.{hint}")
    if isinstance(value, Sized) and len(value) > _core.MAX_VOCAB:
        raise ValueError(f"{name} can hold at most {_core.MAX_VOCAB} items, got {len(value)}.")
    return list(value)


def token_ids(name: str, value: object) -> TokenIds:
    """Return one token id, or a list of them, as a tuple."""
    value = plain(value)
    items = [value] if isinstance(value, int | float) else _as_list(name, value, "token ids")
    return tuple(integer(f"a token id in {name}", item, 0, _core.MAX_VOCAB - 1) for item in items)


def token_sequence(name: str, value: object) -> TokenIds:
    """Return the ids of a sequence that is not empty."""
    ids = token_ids(name, value)
    if not ids:
        raise ValueError(f"{name} holds an empty token sequence. Remove it.")
    return ids


def token_sequences(name: str, value: object) -> tuple[TokenIds, ...]:
    """Return a list of token sequences. A flat list could mean one or many, so it is refused."""
    items = [plain(item) for item in _as_list(name, value, "a list of token sequences")]
    if any(isinstance(item, int) for item in items):
        raise TypeError(
            f"{name} must be a list of token sequences, got {show(items)}. Write [[1, 2]] for one "
            "sequence of two tokens, and [[1], [2]] for two single tokens."
        )
    return tuple(token_sequence(name, item) for item in items)


def _split_ids(value: object) -> Any:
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

    def check(self, value: object) -> int | TokenIds | None:
        ids = token_ids(self.name, value)
        if self.bare and len(ids) == 1:
            return ids[0]
        return ids or None

    def from_json(self, value: object) -> Any:
        return _split_ids(value)

    def to_core(self, value: int | TokenIds | None) -> CoreFields:
        return {self.name: as_ids(value)}


def as_ids(value: int | Iterable[int] | None) -> TokenIds:
    """Return the clean value of a token field as a tuple."""
    return (value,) if isinstance(value, int) else tuple(value or ())


class OneToken(Tokens):
    """One token id."""

    metavar = "ID"
    per_row = True

    def check(self, value: object) -> int:
        return integer(self.name, value, 0, _core.MAX_VOCAB - 1)


class Sequences(Spec):
    """Token sequences."""

    metavar = "[[ID,...],...]"

    def check(self, value: object) -> tuple[TokenIds, ...] | None:
        return token_sequences(self.name, value) or None

    def to_core(self, value: tuple[TokenIds, ...] | None) -> CoreFields:
        return {self.name: value or ()}


class Breakers(Spec):
    """Token sequences, single tokens or strings. The core gets the single tokens apart."""

    metavar = '["TEXT"|[ID,...],...]'

    def check(self, value: object) -> tuple[str | TokenIds, ...] | None:
        if isinstance(value, str):
            raise TypeError(f"{self.name} must be a list, such as [{json.dumps(value[:60])}].")
        items = _as_list(self.name, value, "a list of strings or token sequences")
        if any(isinstance(item, str) and not item for item in items):
            raise ValueError(f"{self.name} holds an empty string. Remove it.")
        breakers = tuple(
            item if isinstance(item, str) else token_sequence(self.name, item) for item in items
        )
        return breakers or None

    def from_json(self, value: object) -> Any:
        items = unquote(value) if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            return items
        return [item if isinstance(item, str) else unquote(item) for item in items]  # "1" is text

    def to_core(self, value: tuple[str | TokenIds, ...] | None) -> CoreFields:
        sequences = [breaker for breaker in value or () if not isinstance(breaker, str)]
        return {
            self.name: [ids for ids in sequences if len(ids) > 1],
            "dry_breaker_tokens": sorted(ids[0] for ids in sequences if len(ids) == 1),
        }


class FrozenDict(dict[int | TokenIds, float]):
    """The biases of a config, as a dict that is hashable and cannot change.

    A pickle of ``config.logit_bias`` names this class and its module.
    """

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.items()))

    @functools.cached_property
    def sequences(self) -> list[TokenIds]:
        """The keys as the core takes them. Configs that differ elsewhere share this."""
        return list(map(as_ids, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a config cannot change. Make a new one with config.replace(...).")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse


class Biases(Spec):
    """A number for each of some tokens or token sequences."""

    metavar = '{"ID":X,...}'

    def _pairs(self, value: object) -> list[Sequence[object]]:
        """Return the key and the bias of each entry of a dict, or of a list of pairs."""
        if isinstance(value, Mapping):
            return list(value.items())
        expected = "a dict from token ids to numbers"
        pairs: list[Sequence[object]] = []
        for pair in _as_list(self.name, value, expected):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise TypeError(f"{self.name} must be {expected}, got {show(value)}.")
            pairs.append(pair)
        return pairs

    def check(self, value: object) -> FrozenDict | None:
        biases: dict[TokenIds, float] = {}
        for key, bias in self._pairs(value):
            ids = token_sequence(self.name, _split_ids(key))
            if ids in biases:
                raise ValueError(f"{self.name} holds the key {show(key)} twice. Keep one.")
            biases[ids] = real(f"{self.name}[{show(key)}]", bias)
            if math.isnan(biases[ids]):
                raise ValueError(f"{self.name}[{show(key)}] is NaN. To ban a token, pass -inf.")
        if not biases:
            return None
        # The core adds up one token's biases in this order, which equal dicts then share.
        keys = sorted(biases, key=lambda ids: (ids[-1], len(ids), ids))
        return FrozenDict({ids if len(ids) > 1 else ids[0]: biases[ids] for ids in keys})

    def from_json(self, value: object) -> Any:
        return [(key, unquote(bias)) for key, bias in self._pairs(unquote(value))]

    def to_json(self, value: FrozenDict | None) -> dict[str, float | str] | None:
        if value is None:
            return None
        as_json: dict[str, float | str] = {}
        for key, bias in value.items():
            ids = ",".join(map(str, as_ids(key)))
            as_json[ids] = bias if math.isfinite(bias) else str(bias)  # JSON has no infinity
        return as_json

    def to_core(self, value: FrozenDict | None) -> CoreFields:
        biases = FrozenDict() if value is None else value
        with np.errstate(over="ignore"):
            values = np.array(list(biases.values()), np.float32)
        return {self.name: biases.sequences, "bias_values": values}


@dataclasses.dataclass(kw_only=True)
class Order(Spec):
    """Names of stages, and functions that are stages."""

    stages: tuple[str, ...]

    metavar = "STAGE,..."

    def check(self, value: object) -> tuple[str | Callable[..., Any], ...]:
        if isinstance(value, str | set | frozenset):
            raise TypeError(f"order must be a list of stage names, got {show(value)}.")
        order: list[str | Callable[..., Any]] = [
            item if callable(item) else choice("a stage in order", item, self.stages)
            for item in _as_list(self.name, value, "a list of stage names")
        ]
        for stage in order:
            if not isinstance(stage, Hashable):
                raise TypeError(f"a stage must be hashable. Wrap {show(stage)} in a function.")
            if isinstance(stage, str) and order.count(stage) > 1:
                raise ValueError(f"order lists {stage!r} twice. Each stage runs once.")
        return tuple(order)

    def from_json(self, value: object) -> Any:
        value = unquote(value)
        return value.replace(",", " ").split() if isinstance(value, str) else value

    def to_core(self, value: object) -> CoreFields:
        return {}


@functools.cache
def specs(config_class: type) -> dict[str, Spec]:
    """Return the description of each field of a dataclass, by name."""
    by_name = {}
    for field in dataclasses.fields(config_class):
        spec = field.metadata["spec"]
        spec.name = field.name
        by_name[field.name] = spec
    return by_name
