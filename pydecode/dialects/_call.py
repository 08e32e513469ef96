"""The keys of a request that belong to the call, and not to a config."""

from collections.abc import Mapping
from typing import Any

from pydecode._inputs.fields import unquote
from pydecode._inputs.scalars import choice, integer, show
from pydecode.dialects._translate import DIALECTS, entries

_ARGUMENTS = {
    "seed": "seed",
    **dict.fromkeys(("max_new_tokens", "max_tokens", "n_predict"), "max_new_tokens"),
    **dict.fromkeys(("max_completion_tokens", "max_output_tokens"), "max_new_tokens"),
    **dict.fromkeys(("num_return_sequences", "n", "n_cmpl"), "num_return_sequences"),
    **dict.fromkeys(("stop", "stop_strings"), "stop"),
}


def call_arguments(mapping: Mapping[str, Any], dialect: str = "pydecode") -> dict[str, Any]:
    """Return a request's seed, length limit, stop strings and number of samples.

    A config holds none of these. They come back as the keywords ``seed``, ``max_new_tokens``,
    ``stop`` and ``num_return_sequences`` of `pydecode.hf.complete`. One that the request does not
    give, or switches off, is left out.

    Parameters
    ----------
    mapping, dialect
        As for `SamplingConfig.from_dict`.

    Examples
    --------
    >>> import pydecode
    >>> request = {"temperature": 0.7, "seed": -1, "n_predict": 20, "stop": ["END"]}
    >>> pydecode.dialects.call_arguments(request, dialect="llama.cpp")
    {'max_new_tokens': 20, 'stop': ['END']}
    """
    no_seed = DIALECTS[choice("dialect", dialect, DIALECTS)].no_seed
    arguments: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in entries(mapping):
        if (name := _ARGUMENTS.get(key)) is None:
            continue
        read: Any
        if name == "stop":
            read = _strings(key, value) or None
        elif name == "seed":
            seed = integer(key, unquote(value), -(2**63), 2**64 - 1)
            read = None if seed in no_seed else seed % 2**64
        elif name == "max_new_tokens" and dialect == "llama.cpp" and unquote(value) == -1:
            read = None
        else:
            read = integer(key, unquote(value), 1, 2**63 - 1)
        if read is not None and arguments.setdefault(name, read) != read:
            raise ValueError(f"{keys[name]} and {key} both set {name}, and differ. Keep one.")
        keys[name] = key
    return arguments


def _strings(key: str, value: Any) -> list[str]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
        raise TypeError(f"{key} must be a string or a list of strings, got {show(value)}.")
    return [string for string in strings if string]
