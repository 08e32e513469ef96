"""Loading a model and its tokenizer by name, for the commands."""

from typing import Any

import torch
import transformers

_library: Any = transformers


def load(name: str, *, device: str = "cpu", dtype: str = "auto", **source: Any) -> tuple[Any, Any]:
    """Return the model and tokenizer of a Hub name or a folder. `source` says which."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the device {device!r} is not available: {reason}") from error
    source.setdefault("trust_remote_code", False)  # or transformers would ask
    try:
        config = _library.AutoConfig.from_pretrained(name, **source)
        tokenizer = _library.AutoTokenizer.from_pretrained(name, **source)
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
        loader = getattr(_library, f"AutoModelFor{kind}")
        model = loader.from_pretrained(name, dtype=dtype, **source)
    except Exception as error:  # the Hub client and each file format have errors of their own
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise OSError(
            f"cannot load the model {name!r}: {reason}. Give the Hub name or the folder of a "
            "text-generating model."
        ) from error
    return model.to(device), tokenizer


def silence_progress_bars() -> None:
    """Stop transformers and the Hub client from drawing progress bars."""
    _library.utils.logging.disable_progress_bar()
