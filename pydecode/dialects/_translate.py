"""From a mapping in some dialect to settings. No key that is about sampling is dropped."""

import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydecode._inputs.fields import Spec, read_word, unquote
from pydecode._inputs.limits import MAX_FIELDS, check_depth
from pydecode._inputs.pretrained import read_pretrained
from pydecode._inputs.scalars import choice, nearest, show, suggest
from pydecode.dialects._dialect import Dialect, Settings, Specs, is_greedy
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

# The keys that only some dialect reads.
_KEYS_OF_DIALECTS = frozenset(
    key for dialect in DIALECTS.values() for key in (*dialect.renamed, *dialect.special)
)
# Keys under which people nest settings by mistake. In the dialect of transformers only these are
# searched for nested settings, since a model's files describe its parts in objects too.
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
    is_of_transformers = (
        Path(path).name == "generation_config.json"
        or is_from_a_model(mapping)
        or "do_sample" in mapping
    )
    if not is_of_transformers or "format_version" in mapping:
        return mapping, "pydecode"
    # Only those who ask for the dialect get the top_k of 50 that transformers fills in.
    if "top_k" not in dict(entries(mapping)):
        mapping = mapping | {"top_k": 0}
    return mapping, "transformers"


def entries(mapping: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield what is not null, with the content of `extra_body`, as OpenAI's client sends it."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f"settings must be a dict, got {type(mapping).__name__}.")
    check_depth("a value in the settings", mapping)
    extra = unquote(mapping.get("extra_body")) or {}
    if not isinstance(extra, Mapping):
        raise TypeError(f"extra_body must be a dict, got {show(extra)}.")
    key_count = len(mapping) + len(extra)
    if key_count > MAX_FIELDS:
        raise ValueError(f"there can be at most {MAX_FIELDS} keys, got {key_count}.")
    outer = [(key, value) for key, value in mapping.items() if key != "extra_body"]
    for key, value in (*outer, *extra.items()):
        if value is not None:
            yield key, value


def translate(mapping: Mapping[str, Any], dialect_name: str, specs: Specs) -> Settings:
    """Return the keywords of the SamplingConfig that a mapping in some dialect describes."""
    dialect = DIALECTS[choice("dialect", dialect_name, DIALECTS)]
    settings: Settings = {}
    source_keys: dict[str, str] = {}  # for each setting, the key that gave it
    other_entries = []
    for key, value in entries(mapping):
        name = dialect.renamed.get(key, key)
        if key in dialect.special:
            setting = read_word(value)
        elif name in specs:
            setting = _read_setting(value, specs[name], dialect)
        else:
            other_entries.append((key, value))
            continue
        earlier = settings.setdefault(name, setting)
        if earlier is not setting and earlier != setting:
            raise ValueError(
                f"{source_keys[name]} and {key} both set {name}, and differ. Keep one."
            )
        source_keys[name] = key
    settings = dialect.finish(settings, specs)

    samples = read_word(dict(other_entries).get("n", 1))
    for key, value in other_entries:
        keeps_every_sample = key == "best_of" and read_word(value) == samples
        if not keeps_every_sample:
            _check_harmless(key, value, dialect_name, specs, greedy=is_greedy(settings))
    return settings


def _read_setting(value: object, spec: Spec, dialect: Dialect) -> object:
    """Read a setting's value in the dialect's own form, if it has one, or else as JSON."""
    reader = dialect.readers.get(spec.name, spec.from_json)
    return reader(value)


def refuse_unknown(mapping: Mapping[str, Any], specs: Specs) -> None:
    """Refuse a key that neither pydecode nor another library has, unless a model brought it."""
    if is_from_a_model(mapping):
        return
    for key, _ in entries(mapping):
        if key not in specs and key not in KNOWN and key not in _KEYS_OF_DIALECTS:
            hint = suggest(key, [*specs, *ACTING])
            raise UnknownSettingError(
                f"there is no setting {show(key)}.{hint} If it is only a note, put it in "
                "'metadata'."
            )


def _check_harmless(
    key: str, value: object, dialect_name: str, specs: Specs, *, greedy: bool
) -> None:
    """Refuse a key that is about sampling, yet is no setting in this dialect."""
    if key in LACKING:
        cannot_matter = greedy and LACKING[key].keeps_best
        if not cannot_matter:
            LACKING[key].refuse_if_on(key, value)
        return
    if key in _KEYS_OF_DIALECTS:
        _check_key_of_other_dialect(key, value, dialect_name, specs)
        return
    if key in STRUCTURE:
        structure_of(key, value)  # it is the call's, unless it asks for a grammar
    if key in KNOWN:
        return
    dialect = DIALECTS[dialect_name]
    _refuse_misspelt(key, dialect, specs)
    if dialect is not TRANSFORMERS or key in _WRAPPERS:
        _refuse_nested_settings(str(key), unquote(value), specs, depth=4)


def _check_key_of_other_dialect(key: str, value: object, dialect_name: str, specs: Specs) -> None:
    """Refuse another library's key, unless its value switches the setting off."""
    for other_name, other in DIALECTS.items():
        if key in other.renamed:
            if _is_at_default(key, value, other, specs):
                return
            fix = f"Write it as {other.renamed[key]}"
        elif key in other.special:
            fix = "Remove it"
        else:
            continue
        raise ValueError(
            f"{key} belongs to {other_name}, not to {dialect_name}. {fix}. For a whole config of "
            f"that library, pass dialect={other_name!r}."
        )


def _refuse_misspelt(key: object, dialect: Dialect, specs: Specs) -> None:
    """Refuse an unknown key that was most likely meant as a setting."""
    without_dashes = str(key).strip("- ").lower().replace("-", "_")  # it may be written as a flag
    if without_dashes in OTHER_NAMES:
        meant = OTHER_NAMES[without_dashes]
        raise UnknownSettingError(f"there is no setting {show(key)}. Did you mean {meant!r}?")
    known = (*specs, *dialect.renamed, *dialect.special)
    if _resembles(key, known):
        raise unknown_setting(key, known)


def _is_at_default(key: str, value: object, dialect: Dialect, specs: Specs) -> bool:
    """Say whether another library's name for a setting has a value that switches it off."""
    spec = specs[dialect.renamed[key]]
    try:
        return bool(spec.clean(_read_setting(value, spec, dialect)) == spec.default)
    except (TypeError, ValueError):
        return False


@functools.lru_cache(maxsize=MAX_FIELDS)  # the rows of a file have the same keys
def _resembles(key: object, known: tuple[str, ...]) -> bool:
    """Say whether a key is a known name with a prefix, as in "sampling.top_k", or is near one."""
    if str(key).rpartition(".")[2] in known:
        return True
    # Models' files hold many ids of their own, such as image_token_id or no_timestamps_token_id.
    names_a_token = isinstance(key, str) and key.endswith(("_token_id", "_token_ids", "_token"))
    return nearest(key, known, cutoff=0.95 if names_a_token else 0.8) is not None


def _refuse_nested_settings(path: str, value: object, specs: Specs, depth: int) -> None:
    """Refuse a setting inside an object, where it would be ignored."""
    if not isinstance(value, Mapping) or not depth:
        return
    for key, inner in value.items():
        is_setting = key in specs or key in _KEYS_OF_DIALECTS or key in OTHER_NAMES
        if is_setting and inner is not None:
            raise ValueError(
                f"{path} holds {key}, and settings are read only at the top level. Move it there, "
                f"or pass what {path} holds."
            )
        _refuse_nested_settings(f"{path}.{key}", inner, specs, depth - 1)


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
    servers = [name for name in DIALECTS if DIALECTS[name].from_model]
    server = DIALECTS[choice("the dialect of a server with a model", dialect, servers)]
    generation_config = _generation_config_of(model, hub_options)
    requested = {server.renamed.get(key, key) for key, _ in entries(mapping)}
    request = dict(mapping)
    for model_key, server_key in server.from_model.items():
        setting = server.renamed.get(server_key, server_key)
        if model_key in generation_config and setting not in requested:
            request[server_key] = generation_config[model_key]
    return request


def _generation_config_of(model: Any, hub_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what is set in the generation config of a name, a folder, a dict or such an object."""
    if isinstance(model, str | os.PathLike):
        _, model = read_pretrained(model, hub_options)
    elif hasattr(model, "to_diff_dict"):
        model = model.to_diff_dict()
    return dict(entries(model))
