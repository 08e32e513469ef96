"""Copies of models in the peers' own formats, kept in the benchmarks' cache folder."""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import logits


def cached(model: str, label: str, version: str, convert: Callable[[Path], object]) -> Path:
    """Return the path of a model's copy. On first use, ``convert(path)`` writes it."""
    key = hashlib.sha256(f"{model} {version}".encode()).hexdigest()[:12]
    path = logits.cache_folder() / f"{Path(model).name}-{label}-{key}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            unfinished = Path(folder, "model")
            convert(unfinished)
            unfinished.replace(path)
    return path


def model_folder(model: str) -> str:
    """Return a folder with a model's weights and tokenizer, which are downloaded if need be."""
    if Path(model).is_dir():
        return model
    import huggingface_hub

    return huggingface_hub.snapshot_download(
        model, allow_patterns=["*.json", "*.safetensors", "merges.txt"], ignore_patterns="*/*"
    )


def run_converter(*command: str | Path) -> None:
    """Run a program, and show what it wrote only if it fails."""
    process = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if process.returncode:
        raise OSError(f"{' '.join(map(str, command))} failed:\n{process.stdout}")
