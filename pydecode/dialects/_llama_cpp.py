"""The parameters of llama.cpp's server, as of build b9222."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from pydecode._inputs.fields import Spec, read_word, unquote
from pydecode._inputs.scalars import choice, integer, show
from pydecode.dialects._dialect import (
    Dialect,
    Settings,
    Specs,
    off_above_one,
    off_below,
    stages_switched_on,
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
_DEFAULT_DRY_BREAKERS = ("\n", ":", '"', "*")


class _ChainSampler(NamedTuple):
    """One of the samplers that the parameter `samplers` chains."""

    letter: str  # its name in the short form, such as "kpt"
    switches: tuple[str, ...]  # the settings that switch it on


# The default chain, and adaptive-p.
_SAMPLERS = {
    "penalties": _ChainSampler(
        "e", ("repetition_penalty", "frequency_penalty", "presence_penalty")
    ),
    "dry": _ChainSampler("d", ("dry_multiplier",)),
    "top_n_sigma": _ChainSampler("s", ("top_n_sigma",)),
    "top_k": _ChainSampler("k", ("top_k",)),
    "typical_p": _ChainSampler("y", ("typical_p",)),
    "top_p": _ChainSampler("p", ("top_p",)),
    "min_p": _ChainSampler("m", ("min_p",)),
    "xtc": _ChainSampler("x", ("xtc_probability",)),
    "temperature": _ChainSampler("t", ("temperature", "dynatemp_range")),
    "adaptive_p": _ChainSampler("a", ("adaptive_p_target",)),
}
_BY_LETTER = {sampler.letter: name for name, sampler in _SAMPLERS.items()} | {"i": "infill"}
_ALIASES = {
    **dict.fromkeys(("typ_p", "typ", "typical"), "typical_p"),
    "temp": "temperature",
    "nucleus": "top_p",
}
# The samplers that are edits in pydecode, and how far back each looks.
_WINDOWS = {"penalties": "penalty_window", "dry": "dry_window"}
# For a setting that switches a sampler on, those that the server ignores while it is off.
_TUNING = {
    "dry_multiplier": ("dry_allowed_length",),
    "xtc_probability": ("xtc_threshold",),
    "dynatemp_range": ("dynatemp_exponent",),
    "mirostat": ("mirostat_tau", "mirostat_eta"),
    "adaptive_p_target": ("adaptive_p_decay",),
}


def _split_chain(text: str) -> list[str]:
    """Return the names in "top_k;top_p", or in its short form "kp"."""
    words = re.findall(r"[^;,\s]+", text)
    if len(words) == 1 and words[0] not in _ALIASES and set(words[0]) <= set(_BY_LETTER):
        return [_BY_LETTER[letter] for letter in words[0]]
    return words


def _read_chain(value: object) -> list[str]:
    """Read `samplers`: a list of names, names with semicolons between, or a letter for each."""
    if isinstance(value, str):
        value = _split_chain(value)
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


def _read_biases(value: object) -> object:
    """Read `logit_bias`: a dict, or a list of pairs or of the records that the server reports."""
    biases = unquote(value)
    if isinstance(biases, Mapping):
        return [_read_bias(pair) for pair in biases.items()]
    if isinstance(biases, list):
        return [_read_bias(entry) for entry in biases]
    return biases  # for the setting's own check to refuse


def _read_bias(entry: object) -> tuple[object, object]:
    """Return the token and the bias of one entry. False bans the token, as does a record's null."""
    if isinstance(entry, Mapping) and entry.keys() == {"token", "bias"}:
        token = entry["token"]
        bias = False if entry["bias"] is None else entry["bias"]
    elif isinstance(entry, list | tuple) and len(entry) == 2:
        token, bias = entry
    else:
        raise TypeError(f"logit_bias must hold [token, bias] pairs, got {show(entry)}.")
    token = unquote(token)
    bias = read_word(bias)
    if isinstance(token, str):
        raise ValueError(
            f"logit_bias holds the text {show(token)}. Encode it, and give each of its token "
            "ids that bias."
        )
    return token, -math.inf if bias is False else bias


def _read_temperature(value: object) -> object:
    """Read a temperature. Below 0 it is greedy too."""
    temperature = off_below(0)(value)
    return 0 if temperature is None else temperature


def _read_decay(value: object) -> object:
    """Read the decay of adaptive-p, which the server caps at 0.99."""
    decay = unquote(value)
    return min(decay, 0.99) if type(decay) in (int, float) and decay <= 1 else decay


def _finish(requested: Settings, specs: Specs) -> Settings:
    """Add the server's defaults and order, and drop the settings that it would not use."""
    settings: Settings = _DEFAULTS | requested
    chain = _read_chain(settings.pop("samplers", list(_SAMPLERS)))
    running = set(chain)
    for sampler, window in _WINDOWS.items():
        # -1 stands for the whole history, and 0 switches the sampler off.
        size = integer(_THEIR_NAMES[window], settings.get(window, -1), -1, 2**63 - 1)
        settings[window] = size if size > 0 else None
        if size == 0:
            running.discard(sampler)
    if specs["mirostat"].clean(settings.get("mirostat")):
        # With mirostat the server ignores the chain, and runs only a fixed temperature before it.
        chain = list(_SAMPLERS)
        running = {"temperature"}
        _drop(settings, ("dynatemp_range", "min_tokens_to_keep"), specs)
    for name, chained in _SAMPLERS.items():
        if name not in running:
            _drop(settings, chained.switches, specs)
    _drop_unread_tuning(settings, specs)

    _check_edits_come_first(chain, settings, specs)
    if settings.get("dry_multiplier"):
        settings.setdefault("dry_sequence_breakers", _DEFAULT_DRY_BREAKERS)
    stages = [name for name in chain if name not in _WINDOWS and name != "adaptive_p"]
    return with_order(settings, stages, specs)


def _drop(settings: Settings, names: tuple[str, ...], specs: Specs) -> None:
    """Remove settings that have no effect. A wrong value is refused all the same."""
    for name in names:
        specs[name].clean(settings.pop(name, None))


def _drop_unread_tuning(settings: Settings, specs: Specs) -> None:
    """Remove the numbers that are out of range, but only tune a sampler that is off."""
    for switch, names in _TUNING.items():
        if specs[switch].clean(settings.get(switch)):
            continue
        for name in names:
            is_number = type(settings.get(name)) in (int, float)
            if is_number and not _is_valid(specs[name], settings[name]):
                del settings[name]


def _is_valid(spec: Spec, value: float) -> bool:
    try:
        spec.clean(value)
    except ValueError:
        return False
    return True


def _check_edits_come_first(chain: list[str], settings: Settings, specs: Specs) -> None:
    """Refuse a chain whose samplers, of those that are on, do not start with penalties and DRY."""
    stages_on = set(stages_switched_on(settings, specs)) - {"adaptive_p"}
    edits_on = [edit for edit in _WINDOWS if _is_on(_SAMPLERS[edit], settings, specs)]
    chain_on = [name for name in chain if name in stages_on or name in edits_on]
    for expected, actual in zip(edits_on, chain_on, strict=False):
        if actual != expected:
            raise ValueError(
                f"samplers runs {expected} after {actual}, and pydecode always starts with "
                "penalties, then dry. Move them to the front."
            )


def _is_on(sampler: _ChainSampler, settings: Settings, specs: Specs) -> bool:
    return any(
        specs[name].clean(settings.get(name)) != specs[name].default for name in sampler.switches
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
    # What its converter copies from a generation config into the GGUF file, for the server to read.
    from_model={
        "temperature": "temperature",
        "top_k": "top_k",
        "top_p": "top_p",
        "min_p": "min_p",
        "xtc_probability": "xtc_probability",
        "xtc_threshold": "xtc_threshold",
        "mirostat": "mirostat",
        "mirostat_tau": "mirostat_tau",
        "mirostat_eta": "mirostat_eta",
        "sequence": "samplers",
        "penalty_last_n": "repeat_last_n",
        "penalty_repeat": "repeat_penalty",
    },
    finish=_finish,
)
