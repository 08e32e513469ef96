"""Loading a model and its tokenizer by name, for the commands."""

from importlib.util import find_spec
from typing import Any

import torch
import transformers

_library: Any = transformers


def load(name: str, *, device: str = "cpu", dtype: str = "auto", **source: Any) -> tuple[Any, Any]:
    """Return the model and tokenizer of a Hub name or a folder. `source` says which."""
    _check_device(device)
    spread = {"device_map": "auto"} if device == "auto" else {}
    source.setdefault("trust_remote_code", False)  # or transformers would ask
    try:
        config = _library.AutoConfig.from_pretrained(name, **source)
        tokenizer = _library.AutoTokenizer.from_pretrained(name, **source)
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = getattr(_library, f"AutoModelFor{kind}")
        model = loader.from_pretrained(name, dtype=dtype, **spread, **source)
    except Exception as error:  # the Hub client and each file format have errors of their own
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise OSError(
            f"cannot load the model {name!r}: {reason}. Give the Hub name or the folder of a "
            "text-generating model."
        ) from error
    return model if spread else model.to(device), tokenizer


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
