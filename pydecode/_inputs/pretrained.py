"""Finding a model's generation config: in a file, in a folder or on the Hugging Face Hub."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydecode._inputs import json_files
from pydecode._inputs.json_files import FilePath


def read_pretrained(model: FilePath, hub_options: Mapping[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Return a model's generation settings, and their file. Older models have only config.json."""
    if Path(model).is_file():
        return Path(model), json_files.read(model)
    for name in ("generation_config.json", "config.json"):
        path = Path(model, name) if Path(model).is_dir() else _download(model, name, hub_options)
        if path is not None and path.is_file():
            return path, json_files.read(path)
    raise FileNotFoundError(f"{os.fspath(model)} has no generation_config.json or config.json.")


def _download(model: FilePath, name: str, hub_options: Mapping[str, Any]) -> Path | None:
    """Return the path of a file from a model's repository on the Hub, or None if it has none."""
    if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise FileNotFoundError(f"there is no folder {os.fspath(model)}.")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise ImportError(
            f"{model} is not a folder, and reading from the Hugging Face Hub needs "
            "`pip install huggingface_hub`."
        ) from None
    try:
        return Path(hf_hub_download(model, name, **hub_options))
    except errors.LocalEntryNotFoundError:
        raise  # offline: the file may well exist
    except errors.EntryNotFoundError:
        return None
