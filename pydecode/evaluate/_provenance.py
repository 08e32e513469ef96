"""What a run's record says about the model and the software."""

import hashlib
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from pydecode._version import __version__
from pydecode.hf import RunnerChoice, _internals

_LIBRARIES = ("numpy", "torch", "transformers", "tokenizers")
_VALUES_PER_TENSOR = 256


def describe_model(model: Any, name: str | None, revision: str | None) -> dict[str, Any]:
    """Return the model's name, its commit on the Hub if it has one, and its dtype."""
    # Newer releases of transformers do not keep the commit, but the cache's folder is named by it.
    if (commit := _internals.commit(model)) is None and name and not Path(name).is_dir():
        file = "adapter_config.json" if hasattr(model, "peft_config") else "config.json"
        commit = Path(str(cached_file(name, file, revision=revision))).parent.name
    return {
        "name": name or model.name_or_path or type(model).__name__,
        "revision": commit,
        "dtype": str(model.dtype).removeprefix("torch."),
        "fingerprint": _fingerprint(model),
        **({"adapters": _active_adapters(model)} if hasattr(model, "peft_config") else {}),
    }


def _active_adapters(model: Any) -> list[str]:
    layers = (one for one in model.modules() if getattr(one, "disable_adapters", None) is False)
    return sorted({name for layer in layers for name in layer.active_adapters})


def _fingerprint(model: Any) -> str:
    """Hash values from all over each tensor. A folder has no revision to say that it changed."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if not parameter.is_meta:
            values = parameter.detach().reshape(-1)
            picked = values[:: len(values) // _VALUES_PER_TENSOR | 1]
            digest.update(picked.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]


def describe_vocabulary(tokenizer: Any) -> str:
    """Return a hash of the tokenizer's tokens and their ids."""
    tokens = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def describe_environment(model: Any, runner: RunnerChoice) -> dict[str, Any]:
    """Return what can change the model's rounding without being a setting."""
    on_gpu = model.device.type == "cuda"
    return {
        "pydecode": __version__,
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": torch.cuda.get_device_name(model.device) if on_gpu else model.device.type,
        "runner": runner.name,
        "kernels": runner.kernels,
    }
