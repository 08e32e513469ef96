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
_WITHOUT_A_CONFIG = {"top_k_ties": "cut"}


def named_settings(model: Any) -> dict[str, Any]:
    """Return what any model says about its decoding, without the defaults of transformers."""
    config = getattr(model, "generation_config", None) or _WITHOUT_A_CONFIG
    if isinstance(config, Mapping):
        settings = dict(config)
    else:
        settings = config.to_diff_dict()
        may_hide_top_k = _FILLED_IN_TOP_K is not None and "top_k" not in settings
        if may_hide_top_k and _top_k_in_file(model) == _FILLED_IN_TOP_K:
            settings["top_k"] = config.top_k
    return {name: value for name, value in settings.items() if value is not None}


def _top_k_in_file(model: transformers.PreTrainedModel) -> object:
    """Return the top_k in the file that the generation config was read from, or None."""
    name_or_path = getattr(model, "name_or_path", None)
    if not name_or_path:
        return None
    revision = _internals.hub_commit(model)
    for file_name in ("generation_config.json", "config.json"):
        try:
            path = cached_file(name_or_path, file_name, revision=revision, local_files_only=True)
        except (OSError, ValueError):
            continue
        if path is not None:
            return json_files.read(path).get("top_k")
    return None
