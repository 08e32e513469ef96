"""Settings as other libraries spell them, with their defaults and their orders."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydecode._fields import Spec, unquote
from pydecode._scalars import boolean, choice, nearest, show
from pydecode.errors import unknown_setting

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Dialect:
    # Their name for a setting, and ours. Our own names are understood in every dialect.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Sampling keys that pydecode lacks, with the value at which they do nothing.
    lacking: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # Keys that only `finish` reads.
    special: tuple[str, ...] = ()
    # Keys that pass although they look like a misspelt setting.
    unrelated: tuple[str, ...] = ()
    finish: Callable[[Settings], Settings] = dict


def _finish_transformers(given: Settings) -> Settings:
    settings: Settings = {"top_k": 50, "top_k_ties": "keep", **given}
    if not boolean("do_sample", settings.pop("do_sample", False)):
        settings["temperature"] = 0
    # Models' files say -1 for "has none".
    for name in ("pad_token_id", "eos_token_id"):
        if isinstance(settings.get(name), int) and settings[name] < 0:
            del settings[name]
    return settings


_UNRELATED = (
    *("max_length", "max_new_tokens", "max_tokens", "bos_token_id", "sep_token_id"),
    *("length_penalty", "diversity_penalty", "force_words_ids", "top_logprobs"),
)

_DIALECTS = {
    "pydecode": _Dialect(),
    "transformers": _Dialect(
        renamed={"sequence_bias": "logit_bias"},
        lacking={
            "encoder_repetition_penalty": 1,
            "encoder_no_repeat_ngram_size": 0,
            "exponential_decay_length_penalty": None,
            "guidance_scale": 1,
            "penalty_alpha": 0,
            "dola_layers": None,
            "watermarking_config": None,
            "remove_invalid_values": False,
        },
        special=("do_sample",),
        finish=_finish_transformers,
    ),
}


def of_file(path: str | os.PathLike[str], mapping: Mapping[str, Any]) -> str:
    """Tell a model's generation config from pydecode's own JSON."""
    theirs = Path(path).name == "generation_config.json" or any(
        key in mapping for key in ("transformers_version", "_from_model_config", "do_sample")
    )
    return "transformers" if theirs and "format_version" not in mapping else "pydecode"


def translate(mapping: Mapping[str, Any], name: str, specs: Mapping[str, Spec]) -> Settings:
    """Return the keywords of the SamplingConfig that a mapping in some dialect describes."""
    dialect = _DIALECTS[choice("dialect", name, _DIALECTS)]
    settings: Settings = {}
    for key, value in mapping.items():
        ours = dialect.renamed.get(key, key)
        if value is None:
            continue
        if ours in settings:
            raise ValueError(f"{key} and another key both set {ours}. Keep one.")
        if key in dialect.special:
            settings[key] = unquote(value.lower() if isinstance(value, str) else value)
        elif ours in specs:
            settings[ours] = specs[ours].from_json(value)
        else:
            _check_harmless(key, value, name, specs)
    return dialect.finish(settings)


def _check_harmless(key: str, value: Any, name: str, specs: Mapping[str, Spec]) -> None:
    """Refuse a key that is about sampling, yet is no setting in this dialect."""
    dialect = _DIALECTS[name]
    if key in dialect.lacking:
        if unquote(value) != dialect.lacking[key]:
            raise ValueError(
                f"{key}={show(value)} changes how {name} samples, and pydecode has no such "
                "setting. Remove it."
            )
        return
    for other_name, other in _DIALECTS.items():
        if key in (*other.renamed, *other.lacking, *other.special):
            raise ValueError(
                f"{key} belongs to {other_name}, not to {name}. Pass dialect={other_name!r}."
            )
    known = [*specs, *dialect.renamed, *dialect.special]
    if key not in (*_UNRELATED, *dialect.unrelated) and _resembles(key, known):
        raise unknown_setting(key, known)


def _resembles(key: object, known: list[str]) -> bool:
    # Models' files hold many ids of their own, such as image_token_id or no_timestamps_token_id.
    own_id = isinstance(key, str) and key.endswith(("_token_id", "_token_ids", "_token"))
    return nearest(key, known, cutoff=0.95 if own_id else 0.8) is not None
