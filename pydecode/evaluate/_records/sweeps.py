"""A sweep: a grid of configs, each named by its values."""

import functools
import itertools
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydecode._inputs.limits import MAX_CONFIGS, check_depth
from pydecode._inputs.scalars import plain, show
from pydecode._rows.user_stages import Function, name_of
from pydecode.evaluate._records.schema import FUNCTION_KEYS

DEFAULT_CONFIG = "default"
_MAX_WORD_CHARACTERS = 16


def points(sweep: object, fixed: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each combination's name and keywords. The last keyword changes fastest.

    `fixed` names the keywords that the call gives one value, which cannot be swept too.
    """
    if not isinstance(sweep, Mapping):
        example = '{"temperature": [0.7, 1.5]}'
        raise TypeError(f"sweep must be a dict of lists, like {example}, got {show(sweep)}.")
    axes: list[dict[str, object]] = []
    for keyword, unchecked in sweep.items():
        if keyword in fixed:
            raise ValueError(f"{keyword} is swept, and also has one value for all. Keep one.")
        values = _read_values(keyword, unchecked)
        if math.prod(len(axis) for axis in axes) * len(values) > MAX_CONFIGS:
            raise ValueError(f"a sweep can make at most {MAX_CONFIGS} configs. Give fewer values.")
        axes.append(_by_label(keyword, values))
    for labels in itertools.product(*axes):
        point = (axis[label] for axis, label in zip(axes, labels, strict=True))
        yield ",".join(labels), dict(zip(sweep, point, strict=True))


def _read_values(keyword: str, values: object) -> list[object]:
    """Return the values of one swept keyword. Of an endless iterable, take just too many."""
    if keyword == "config":
        raise ValueError("config cannot be swept. Give several, as a dict by name.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"the sweep of {keyword} must be a list of values, got {show(values)}.")
    return [plain(value) for value in itertools.islice(values, MAX_CONFIGS + 1)]


def _by_label(keyword: str, values: list[object]) -> dict[str, object]:
    """Return one axis of the grid: each value under its label, like ``temperature=0.7``."""
    check_depth(f"the sweep of {keyword}", values)
    if not values:
        raise ValueError(f"the sweep of {keyword} has no values. Give each one once.")
    axis = {f"{keyword}={_spelling(value)}": value for value in values}
    if len(axis) < len(values):
        holds_functions = keyword in ("order", *FUNCTION_KEYS)
        hint = " A function goes by its __name__." if holds_functions else ""
        raise ValueError(f"the sweep of {keyword} has a value twice. Give each one once.{hint}")
    return axis


def function_label(function: Function) -> str:
    """Return a function's name. That of a partial has its plain arguments, like ``vote(k=3)``."""
    name = name_of(function)
    if not isinstance(function, functools.partial) or hasattr(function, "__name__"):
        return name
    arguments = [("", value) for value in function.args]
    arguments += [(f"{key}=", value) for key, value in sorted(function.keywords.items())]
    shown = [f"{key}{plain(value)!r}" for key, value in arguments if _is_short(plain(value))]
    return f"{name}({','.join(shown)})" if shown else name


def _is_short(value: object) -> bool:
    """Say whether a value is a number or a word. A longer text would swamp a config's name."""
    if isinstance(value, str):
        return len(value) <= _MAX_WORD_CHARACTERS
    return isinstance(value, int | float | None)


def _spelling(value: object) -> str:
    """Give equal values one spelling, so that a later call finds its configs again."""
    if callable(value):
        value = function_label(value)
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")  # the sum turns -0.0 into 0.0
    if isinstance(value, str) and value.isidentifier():
        return value
    return json.dumps(_as_json(value), ensure_ascii=False, separators=(",", ":"), default=name_of)


def _as_json(value: object) -> object:
    value = plain(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Mapping):
        return {_as_json_key(key): _as_json(item) for key, item in value.items()}
    return value


def _as_json_key(key: object) -> str:
    """Spell a key, which in a ``logit_bias`` may be a sequence of ids."""
    return ",".join(map(str, key)) if isinstance(key, tuple) else str(key)
