"""The parameters of llama.cpp's server, as of build b9222."""

import math
import re
from collections.abc import Mapping
from typing import Any

from pydecode._inputs.fields import Spec, unquote
from pydecode._inputs.scalars import choice, integer, show
from pydecode.dialects._dialect import (
    Dialect,
    Settings,
    Specs,
    off_above_one,
    off_below,
    read_word,
    switched_on,
    with_order,
)

_DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "penalty_window": 64,
    "frequency_scope": "all",
}
_BREAKERS = ("\n", ":", '"', "*")

# The default chain, and adaptive-p. Each sampler has a letter, and settings that switch it on.
_SAMPLERS = {
    "penalties": ("e", ("repetition_penalty", "frequency_penalty", "presence_penalty")),
    "dry": ("d", ("dry_multiplier",)),
    "top_n_sigma": ("s", ("top_n_sigma",)),
    "top_k": ("k", ("top_k",)),
    "typical_p": ("y", ("typical_p",)),
    "top_p": ("p", ("top_p",)),
    "min_p": ("m", ("min_p",)),
    "xtc": ("x", ("xtc_probability",)),
    "temperature": ("t", ("temperature", "dynatemp_range")),
    "adaptive_p": ("a", ("adaptive_p_target",)),
}
_BY_LETTER = {letter: name for name, (letter, _) in _SAMPLERS.items()} | {"i": "infill"}
_ALIASES = {
    **dict.fromkeys(("typ_p", "typ", "typical"), "typical_p"),
    "temp": "temperature",
    "nucleus": "top_p",
}
_WINDOWS = {"penalties": "penalty_window", "dry": "dry_window"}
# The numbers that the server does not look at while a sampler is off.
_TUNING = {
    "dry_multiplier": ("dry_allowed_length",),
    "xtc_probability": ("xtc_threshold",),
    "dynatemp_range": ("dynatemp_exponent",),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "adaptive_p_target": ("adaptive_p_decay",),
}


def _read_chain(value: Any) -> list[str]:
    """Read `samplers`: a list of names, names with semicolons between, or a letter for each."""
    if isinstance(value, str):
        value = re.findall(r"[^;,\s]+", value)
        if len(value) == 1 and value[0] not in _ALIASES and set(value[0]) <= set(_BY_LETTER):
            value = [_BY_LETTER[letter] for letter in value[0]]
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"samplers must be a list of names, got {show(value)}.")
    names = [name.replace("-", "_") for name in value]
    if "infill" in names:
        raise ValueError("samplers lists infill, which pydecode lacks. Remove it.")
    chain = [choice("a name in samplers", _ALIASES.get(name, name), _SAMPLERS) for name in names]
    for name in chain:
        if chain.count(name) > 1:
            raise ValueError(f"samplers lists {name} twice. Each stage runs once.")
    return chain


def _read_biases(value: Any) -> Any:
    """Read pairs, a dict, or the records that the server reports. False bans a token."""
    value = unquote(value)
    if not isinstance(value, Mapping | list):
        return value
    pairs = []
    for item in value.items() if isinstance(value, Mapping) else value:
        pair = item
        if isinstance(item, Mapping) and item.keys() == {"token", "bias"}:
            pair = item["token"], False if item["bias"] is None else item["bias"]
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"logit_bias must hold [token, bias] pairs, got {show(item)}.")
        token, bias = unquote(pair[0]), read_word(pair[1])
        if isinstance(token, str):
            raise ValueError(
                f"logit_bias holds the text {show(token)}. Encode it, and give each of its token "
                "ids that bias."
            )
        pairs.append((token, -math.inf if bias is False else bias))
    return pairs


def _read_temperature(value: Any) -> Any:
    temperature = off_below(0)(value)
    return 0 if temperature is None else temperature


def _read_decay(value: Any) -> Any:
    decay = unquote(value)
    return min(decay, 0.99) if type(decay) in (int, float) and decay <= 1 else decay


def _finish(given: Settings, specs: Specs) -> Settings:
    settings: Settings = _DEFAULTS | given
    chain = _read_chain(settings.pop("samplers", list(_SAMPLERS)))
    running = set(chain)
    for sampler, window in _WINDOWS.items():
        size = integer(_THEIR_NAMES[window], settings.get(window, -1), -1, 2**63 - 1)
        settings[window] = size if size > 0 else None
        if size == 0:
            running.discard(sampler)
    unused: list[str] = []
    if specs["mirostat"].clean(settings.get("mirostat")):
        chain, running = list(_SAMPLERS), {"temperature"}
        unused = ["dynatemp_range", "min_tokens_to_keep"]
    unused += [
        name for key, (_, names) in _SAMPLERS.items() if key not in running for name in names
    ]
    for name in unused:
        specs[name].clean(settings.pop(name, None))  # a wrong value is refused all the same
    for switch, names in _TUNING.items():
        for name in () if specs[switch].clean(settings.get(switch)) else names:
            if type(settings.get(name)) in (int, float) and not _is_valid(
                specs[name], settings[name]
            ):
                del settings[name]

    _check_edits_come_first(chain, settings, specs)
    if settings.get("dry_multiplier"):
        settings.setdefault("dry_sequence_breakers", _BREAKERS)
    stages = [name for name in chain if name not in (*_WINDOWS, "adaptive_p")]
    return with_order(settings, stages, specs)


def _is_valid(spec: Spec, value: float) -> bool:
    try:
        spec.clean(value)
    except ValueError:
        return False
    return True


def _check_edits_come_first(chain: list[str], settings: Settings, specs: Specs) -> None:
    on = {*switched_on(settings, specs)} - {"adaptive_p"}
    for edit in _WINDOWS:
        names = _SAMPLERS[edit][1]
        if any(specs[name].clean(settings.get(name)) != specs[name].default for name in names):
            on.add(edit)
    active = [name for name in chain if name in on]
    edits = [edit for edit in _WINDOWS if edit in on]
    for ours, theirs in zip(edits, active, strict=False):
        if ours != theirs:
            raise ValueError(
                f"samplers runs {ours} after {theirs}, and pydecode always starts with penalties, "
                "then dry. Move them to the front."
            )


_RENAMED = {
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_window",
    "dry_penalty_last_n": "dry_window",
    "min_keep": "min_tokens_to_keep",
    "adaptive_target": "adaptive_p_target",
    "adaptive_decay": "adaptive_p_decay",
    "thinking_budget_tokens": "thinking_budget",
    "reasoning_budget_tokens": "thinking_budget",
}
_THEIR_NAMES = {ours: theirs for theirs, ours in _RENAMED.items()}

LLAMA_CPP = Dialect(
    renamed=_RENAMED,
    special=("samplers",),
    readers={
        **dict.fromkeys(("top_k", "top_n_sigma", "min_p", "dynatemp_range"), off_below(0)),
        **dict.fromkeys(("adaptive_p_target", "thinking_budget", "xtc_probability"), off_below(0)),
        **dict.fromkeys(("top_p", "typical_p"), off_above_one),
        **dict.fromkeys(("min_tokens_to_keep", "dry_base"), off_below(1)),
        "temperature": _read_temperature,
        "adaptive_p_decay": _read_decay,
        "logit_bias": _read_biases,
    },
    no_seed=(-1, 2**32 - 1),
    # What its converter copies from that file into the model's, which the server then reads.
    from_model={
        **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
        **{name: name for name in ("xtc_probability", "xtc_threshold")},
        **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
        "sequence": "samplers",
        "penalty_last_n": "repeat_last_n",
        "penalty_repeat": "repeat_penalty",
    },
    finish=_finish,
)
