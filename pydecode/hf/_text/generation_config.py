"""The settings that a model's generation config names."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers.utils.hub import cached_file

from pydecode._inputs import json_files
from pydecode.hf import _internals

# transformers 4 fills in 50, and so cannot tell that from a 50 that the model names.
_FILLED_IN_TOP_K: int | None = transformers.GenerationConfig().top_k  # type: ignore[no-untyped-call]
# A model that has no generation config gets pydecode's own defaults.
_NO_SETTINGS = {"top_k_ties": "cut"}


def named_settings(model: Any) -> dict[str, Any]:
    """Return what a model says about its decoding, without the defaults of transformers."""
    config = getattr(model, "generation_config", None) or _NO_SETTINGS
    if isinstance(config, Mapping):
        settings = dict(config)
    else:
        settings = config.to_diff_dict()
        if "top_k" not in settings and _FILLED_IN_TOP_K and _file_names_top_k(model):
            settings["top_k"] = config.top_k
    return {name: value for name, value in settings.items() if value is not None}


def _file_names_top_k(model: Any) -> bool:
    """Look in the file that the generation config was read from, which is on this machine."""
    if not (name := getattr(model, "name_or_path", None)):
        return False
    revision = _internals.commit(model)
    for file in ("generation_config.json", "config.json"):
        try:
            path = cached_file(name, file, revision=revision, local_files_only=True)
        except (OSError, ValueError):
            continue
        if path is not None:
            return bool(json_files.read(path).get("top_k") == _FILLED_IN_TOP_K)
    return False
