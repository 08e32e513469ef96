"""Loading a model and its tokenizer by name, for the commands."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers

from pydecode._engine.drafters import LOOKUP
from pydecode._inputs import json_files
from pydecode._inputs.spelling import check_tokenizer
from pydecode.contrastive import Contrastive

_library: Any = transformers


def load(
    name: str,
    *,
    amateur: str | None = None,
    amateur_revision: str | None = None,
    contrastive_alpha: float | None = None,
    contrastive_beta: float | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return the model and tokenizer of a Hub name or a folder, contrasted with any `amateur`."""
    given = {"alpha": contrastive_alpha, "beta": contrastive_beta}
    numbers = {key: value for key, value in given.items() if value is not None}
    if amateur is None:
        for key in numbers:
            raise ValueError(f"contrastive_{key} has no effect without amateur.")
        return _load(name, **options)
    model, tokenizer = _load(name, **options)
    options["revision"] = amateur_revision
    other = _beside(f"the amateur {amateur!r}", repr(name), tokenizer, *_load(amateur, **options))
    return Contrastive(model, other, **numbers), tokenizer


def load_draft(draft: Any, tokenizer: Any, options: Mapping[str, Any]) -> Any:
    """Return a call's `draft`, loaded like its model if it is a name or a folder."""
    if not isinstance(draft, str | os.PathLike) or draft == LOOKUP:
        return draft
    name, tokenizer = os.fspath(draft), check_tokenizer(tokenizer)
    shared = {
        key: options[key] for key in ("device", "dtype", "trust_remote_code") if key in options
    }
    try:
        loaded = _load(name, **shared)
    except OSError as error:
        raise OSError(f"draft must be {LOOKUP!r} or a model, but: {error}") from error
    return _beside(f"the draft model {name!r}", "the model", tokenizer, *loaded)


def _beside(name: str, first: str, tokenizer: Any, model: Any, own: Any) -> Any:
    """Return a second model, if its own tokenizer agrees with the first one's."""
    if not _agree(tokenizer.get_vocab(), own.get_vocab()):
        raise ValueError(f"{name} has other tokens than {first}. They must agree.")
    return model


def _agree(one: dict[str, int], other: dict[str, int]) -> bool:
    """Models of one family may differ in their added tokens."""
    shared = one.keys() & other.keys()
    return len(shared) > 0.9 * len(one) and all(one[token] == other[token] for token in shared)


def _load(name: str, *, device: str = "cpu", dtype: str = "auto", **source: Any) -> tuple[Any, Any]:
    _check_device(device)
    spread = {"device_map": "auto"} if device == "auto" else {}
    source.setdefault("trust_remote_code", False)  # or transformers would ask
    try:
        base = _base_of(name, source.get("revision"))
        own = source if base == name else source | {"revision": None}
        config = _library.AutoConfig.from_pretrained(base, **own)
        if base != name and _library.utils.has_file(
            name, "tokenizer_config.json", source.get("revision")
        ):
            base, own = name, source
        tokenizer = _library.AutoTokenizer.from_pretrained(base, **own)
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = getattr(_library, f"AutoModelFor{kind}")
        model = loader.from_pretrained(name, dtype=dtype, **spread, **source)
    except Exception as error:  # the Hub client and each file format have errors of their own
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        fix = " Give the Hub name or the folder of a text-generating model."
        if "trust_remote_code" in str(error):
            fix = " If you trust its code, pass trust_remote_code=True."
        elif (
            not isinstance(error, OSError | ValueError) or "gated" in reason or "install" in reason
        ):
            fix = ""
        raise OSError(f"cannot load the model {name!r}: {reason}.{fix}") from error
    return model if spread else model.to(device), tokenizer


def _base_of(name: str, revision: str | None) -> str:
    """Return the model that a PEFT adapter is for, or else the model itself."""
    adapter = find_spec("peft") and _library.utils.find_adapter_config_file(name, revision=revision)
    if not adapter or Path(adapter).with_name("config.json").exists():
        return name
    return str(json_files.read(adapter)["base_model_name_or_path"])


def _check_device(device: str) -> None:
    if device == "auto":
        if find_spec("accelerate") is None:
            raise ValueError("the device 'auto' needs accelerate. Run: pip install accelerate")
        return
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the device {device!r} is not available: {reason}") from error


def silence_progress_bars() -> None:
    """Stop transformers and the Hub client from drawing progress bars."""
    _library.utils.logging.disable_progress_bar()
