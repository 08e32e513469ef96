"""From a mapping in some dialect to settings. No key that is about sampling is dropped."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.fields import unquote
from pydecode._inputs.limits import MAX_FIELDS, check_depth
from pydecode._inputs.scalars import choice, nearest, show, suggest
from pydecode.dialects._dialect import Dialect, Settings, Specs, is_greedy, read_word
from pydecode.dialects._keys import ACTING, KNOWN, LACKING, OTHER_NAMES
from pydecode.dialects._libraries import OPENAI, TRANSFORMERS, VLLM
from pydecode.dialects._llama_cpp import LLAMA_CPP
from pydecode.dialects._structure import STRUCTURE, structure_of
from pydecode.errors import UnknownSettingError, unknown_setting

DIALECTS = {
    "pydecode": Dialect(),
    "transformers": TRANSFORMERS,
    "openai": OPENAI,
    "vllm": VLLM,
    "llama.cpp": LLAMA_CPP,
}

_OTHER_LIBRARIES = frozenset(
    key for dialect in DIALECTS.values() for key in (*dialect.renamed, *dialect.special)
)
# A model's files describe its parts in objects too, so there only these names are looked into.
_WRAPPERS = (
    *("generation_config", "generation_kwargs", "generate_kwargs", "gen_kwargs", "model_kwargs"),
    *("sampling", "sampling_params", "parameters", "params", "options", "settings"),
)


def is_from_a_model(mapping: Mapping[str, Any]) -> bool:
    """Say whether transformers wrote these settings, which then hold a model's own entries too."""
    return any(key in mapping for key in ("transformers_version", "_from_model_config"))


def with_dialect(
    path: str | os.PathLike[str], mapping: dict[str, Any], dialect: str | None
) -> tuple[dict[str, Any], str]:
    """Return a file's settings and their dialect: the one that is named, or else a guess."""
    if dialect is not None:
        return mapping, dialect
    is_named_so = Path(path).name == "generation_config.json"
    is_theirs = is_named_so or is_from_a_model(mapping) or "do_sample" in mapping
    if not is_theirs or "format_version" in mapping:
        return mapping, "pydecode"
    # Only those who ask for the dialect get the top_k of 50 that transformers fills in.
    has_top_k = "top_k" in dict(entries(mapping))
    return mapping if has_top_k else mapping | {"top_k": 0}, "transformers"


def entries(mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what is not null, with the content of `extra_body`, as OpenAI's client sends it."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"settings must be a dict, got {type(mapping).__name__}.")
    check_depth("a value in the settings", mapping)
    extra = unquote(mapping.get("extra_body")) or {}
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra_body must be a dict, got {show(extra)}.")
    if len(mapping) + len(extra) > MAX_FIELDS:
        raise ValueError(
            f"there can be at most {MAX_FIELDS} keys, got {len(mapping) + len(extra)}."
        )
    outer = [(key, value) for key, value in mapping.items() if key != "extra_body"]
    for key, value in (*outer, *extra.items()):
        if value is not None:
            yield key, value


def translate(mapping: Mapping[str, Any], name: str, specs: Specs) -> Settings:
    """Return the keywords of the SamplingConfig that a mapping in some dialect describes."""
    dialect = DIALECTS[choice("dialect", name, DIALECTS)]
    settings: Settings = {}
    keys: dict[str, str] = {}
    others = []
    for key, value in entries(mapping):
        ours = dialect.renamed.get(key, key)
        if key in dialect.special:
            read = read_word(value)
        elif ours in specs:
            read = dialect.readers.get(ours, specs[ours].from_json)(value)
        else:
            others.append((key, value))
            continue
        if settings.setdefault(ours, read) is not read and settings[ours] != read:
            raise ValueError(f"{keys[ours]} and {key} both set {ours}, and differ. Keep one.")
        keys[ours] = key
    settings = dialect.finish(settings, specs)
    samples = read_word(dict(others).get("n", 1))
    for key, value in others:
        if key == "best_of" and read_word(value) == samples:  # it keeps them all
            continue
        _check_harmless(key, value, name, specs, is_greedy(settings))
    return settings


def refuse_unknown(mapping: Mapping[str, Any], specs: Specs) -> None:
    """Refuse a key that neither pydecode nor another library has, unless a model brought it."""
    if is_from_a_model(mapping):
        return
    for key, _ in entries(mapping):
        if key not in specs and key not in KNOWN and key not in _OTHER_LIBRARIES:
            hint = suggest(key, [*specs, *ACTING])
            raise UnknownSettingError(
                f"there is no setting {show(key)}.{hint} If it is only a note, put it in "
                "'metadata'."
            )


def _check_harmless(key: str, value: Any, name: str, specs: Specs, greedy: bool) -> None:
    """Refuse a key that is about sampling, yet is no setting in this dialect."""
    dialect = DIALECTS[name]
    if key in LACKING:
        if not (greedy and LACKING[key].keeps_best):
            LACKING[key].refuse_if_on(key, value)
        return
    for other_name, other in DIALECTS.items():
        if key in other.renamed and _is_at_default(key, value, other, specs):
            return
        if key in (*other.renamed, *other.special):
            fix = f"Write it as {other.renamed[key]}" if key in other.renamed else "Remove it"
            raise ValueError(
                f"{key} belongs to {other_name}, not to {name}. {fix}. For a whole config of "
                f"that library, pass dialect={other_name!r}."
            )
    if key in STRUCTURE:
        structure_of(key, value)  # it is the call's, unless it asks for a grammar
    if key in KNOWN:
        return
    if (ours := OTHER_NAMES.get(str(key).strip("- ").lower().replace("-", "_"))) is not None:
        raise UnknownSettingError(f"there is no setting {show(key)}. Did you mean {ours!r}?")
    known = (*specs, *dialect.renamed, *dialect.special)
    if _resembles(key, known):
        raise unknown_setting(key, known)
    if dialect is not TRANSFORMERS or key in _WRAPPERS:
        _check_nothing_inside(str(key), unquote(value), specs, depth=4)


def _is_at_default(key: str, value: Any, dialect: Dialect, specs: Specs) -> bool:
    """Say whether another library's name for a setting has a value that switches it off."""
    spec = specs[dialect.renamed[key]]
    read = dialect.readers.get(spec.name, spec.from_json)
    try:
        return bool(spec.clean(read(value)) == spec.default)
    except (TypeError, ValueError):
        return False


@functools.lru_cache(maxsize=MAX_FIELDS)  # the rows of a file have the same keys
def _resembles(key: object, known: tuple[str, ...]) -> bool:
    # Models' files hold many ids of their own, such as image_token_id or no_timestamps_token_id.
    own_id = isinstance(key, str) and key.endswith(("_token_id", "_token_ids", "_token"))
    last = str(key).rpartition(".")[2]  # as in "sampling.top_k"
    return last in known or nearest(key, known, cutoff=0.95 if own_id else 0.8) is not None


def _check_nothing_inside(path: str, value: Any, specs: Specs, depth: int) -> None:
    if not isinstance(value, Mapping) or not depth:
        return
    for key, inner in value.items():
        if inner is not None and (key in specs or key in _OTHER_LIBRARIES or key in OTHER_NAMES):
            raise ValueError(
                f"{path} holds {key}, and settings are read only at the top level. Move it there, "
                f"or pass what {path} holds."
            )
        _check_nothing_inside(f"{path}.{key}", inner, specs, depth - 1)


def with_model_defaults(
    mapping: Mapping[str, Any], dialect: str, model: Any, **hub_options: Any
) -> dict[str, Any]:
    """Return a request with what a server would take from the model, where it is silent.

    Parameters
    ----------
    mapping : dict
    dialect : {"vllm", "llama.cpp"}
    model : str, path or dict
        A Hub name or a folder, as for `SamplingConfig.from_pretrained`, or a generation config.

    Examples
    --------
    >>> import pydecode
    >>> stored = {"do_sample": True, "temperature": 0.6, "top_k": 20}
    >>> pydecode.dialects.with_model_defaults({"temperature": 1.0}, "vllm", stored)
    {'temperature': 1.0, 'top_k': 20}
    """
    servers = [name for name, one in DIALECTS.items() if one.from_model]
    own = DIALECTS[choice("the dialect of a server with a model", dialect, servers)]
    if isinstance(model, str | os.PathLike):
        model = json_files.read_pretrained(model, hub_options)[1]
    stored = dict(entries(model.to_diff_dict() if hasattr(model, "to_diff_dict") else model))
    given = {own.renamed.get(key, key) for key, _ in entries(mapping)}
    left = {k: v for k, v in own.from_model.items() if own.renamed.get(v, v) not in given}
    return {**mapping, **{theirs: stored[key] for key, theirs in left.items() if key in stored}}
