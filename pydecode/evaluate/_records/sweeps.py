"""A grid of configs, each named by its values."""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from pydecode._inputs.limits import MAX_CONFIGS, check_depth
from pydecode._inputs.scalars import plain, show
from pydecode._rows.beam_options import BEAM_ONLY
from pydecode._rows.settings import STAGE_FIELDS
from pydecode._rows.user_stages import name_of
from pydecode.dialects._dialect import is_greedy
from pydecode.evaluate._records import changes as _changes

DEFAULT_CONFIG = "default"
_LABEL = re.compile(r"(?:^|,)(\w+)=")
_JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*+"')
_SEARCH = ("do_sample", "num_beams", "replacement", "seed")
_THINKING_IDS = ("thinking_start_ids", "thinking_end_ids", "thinking_close_ids")
# The stored settings that follow from a keyword of another name.
_FOLLOWING = {
    **dict.fromkeys(_SEARCH, ("do_sample", *STAGE_FIELDS, *BEAM_ONLY)),
    **dict.fromkeys(("thinking_budget", "thinking_start", "thinking_end"), _THINKING_IDS),
    "thinking_close": _THINKING_IDS,
    "force_words": ("force_words_ids",),
    "guidance_scale": ("negative_prompt",),
}


def points(sweep: Any, fixed: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each combination's name and keywords. The last keyword changes fastest."""
    if not isinstance(sweep, Mapping):
        example = '{"temperature": [0.7, 1.5]}'
        raise TypeError(f"sweep must be a dict of lists, like {example}, got {show(sweep)}.")
    axes: list[dict[str, Any]] = []
    for name, given in sweep.items():
        if name in fixed:
            raise ValueError(f"{name} is swept, and also has one value for all. Keep one.")
        if name == "config":
            raise ValueError("config cannot be swept. Give several, as a dict by name.")
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise TypeError(f"the sweep of {name} must be a list of values, got {show(given)}.")
        values = list(map(plain, itertools.islice(given, MAX_CONFIGS + 1)))
        if math.prod(len(axis) for axis in axes) * len(values) > MAX_CONFIGS:
            raise ValueError(f"a sweep can make at most {MAX_CONFIGS} configs. Give fewer values.")
        check_depth(f"the sweep of {name}", values)
        axes.append({f"{name}={_spelt(value)}": value for value in values})
        if not values or len(axes[-1]) < len(values):
            fault = "a value twice" if values else "no values"
            naming = " A function goes by its __name__." if values and name == "order" else ""
            raise ValueError(f"the sweep of {name} has {fault}. Give each one once.{naming}")
    for labels in itertools.product(*axes):
        chosen = (axis[label] for axis, label in zip(axes, labels, strict=True))
        yield ",".join(labels), dict(zip(sweep, chosen, strict=True))


def _spelt(value: Any) -> str:
    """Give equal values one spelling, so that a later call finds its configs again."""
    if isinstance(value, float):
        return repr(value + 0.0).removesuffix(".0")
    if isinstance(value, str) and value.isidentifier():
        return value
    return json.dumps(_as_json(value), ensure_ascii=False, separators=(",", ":"), default=name_of)


def _as_json(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, Mapping):  # the keys of a logit_bias may be sequences of ids
        return {_as_key(key): _as_json(item) for key, item in value.items()}
    return value


def _as_key(key: Any) -> str:
    return ",".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _parts(name: str) -> tuple[str, dict[str, str]]:
    """Split a config's name into its own part, and the spelling of each swept value."""
    without_texts = _JSON_TEXT.sub(lambda text: "_" * len(text[0]), name)
    labels = list(_LABEL.finditer(without_texts))
    starts = [*(label.start() for label in labels), len(name)]
    values = {
        label[1]: name[label.end() : end] for label, end in zip(labels, starts[1:], strict=True)
    }
    return name[: starts[0]] or DEFAULT_CONFIG, values


def _point(name: str) -> tuple[str, frozenset[tuple[str, str]]]:
    base, values = _parts(name)
    return base, frozenset(values.items())


def _family(name: str) -> tuple[str, frozenset[str]]:
    """Return what the names of one config's sweep have in common."""
    base, values = _parts(name)
    return base, frozenset(values)


def known_as(names: Iterable[str], earlier: Collection[str]) -> dict[str, str]:
    """Return the name that each config has in a run that was swept in another order."""
    names = list(names)
    by_point = {_point(name): name for name in earlier if name not in names}
    return {name: name if name in earlier else by_point.pop(_point(name), name) for name in names}


def respelt(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, str]:
    """Return the earlier name of each config whose swept values are only written in another way.

    Both hold stored configs. A larger number of samples makes no other config, unless it is swept.
    """

    def key(name: str, config: Mapping[str, Any]) -> tuple[Any, ...]:
        is_swept = "num_return_sequences" in _parts(name)[1]
        settings = config if is_swept else {**config, "num_return_sequences": None}
        values = {key: _changes.canonical(key, value) for key, value in settings.items()}
        return _family(name), json.dumps(sorted(values.items()))

    left_out = {key(name, config): name for name, config in old.items() if name not in new}
    earlier_names = {}
    for name in (name for name in new if name not in old):
        if (earlier := left_out.pop(key(name, new[name]), None)) is not None:
            earlier_names[name] = earlier
    return earlier_names


def siblings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a config that joins a sweep, and an earlier one of it that the call leaves out."""
    left_out = {_family(name): name for name in old if name not in new}
    for name in (name for name in new if name not in old):
        if (other := left_out.pop(_family(name), None)) is not None:
            yield name, other


def hidden_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Warn of a config that joins a sweep, and differs from the others in more than its name."""
    for name, other in siblings(old, new):
        values, other_values = _parts(name)[1], _parts(other)[1]
        named = set(values)
        for keyword in (key for key in values if values[key] != other_values[key]):
            if keyword != "seed" or "null" in (values[keyword], other_values[keyword]):
                named.update(_FOLLOWING.get(keyword, ()))
        if is_greedy(old[other]) and is_greedy(new[name]):
            named.update(STAGE_FIELDS)
        keys = (old[other].keys() | new[name].keys()) - named
        if unlike := sorted(key for key in keys if _changes.in_setting(key, old[other], new[name])):
            yield f"{name} differs from the earlier {other} in {', '.join(unlike)} too."
