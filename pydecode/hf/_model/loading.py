"""Loading a model and its tokenizer by name, for the commands."""

from typing import Any

import torch
import transformers


def load(
    name: str,
    *,
    revision: str | None = None,
    device: str = "cpu",
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """Return the model and tokenizer of a Hub name or a folder."""
    _check_device(device)
    library: Any = transformers
    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = library.AutoConfig.from_pretrained(name, **source)
        tokenizer = library.AutoTokenizer.from_pretrained(name, **source)
        loader = (
            library.AutoModelForSeq2SeqLM
            if config.is_encoder_decoder
            else library.AutoModelForCausalLM
        )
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
    library: Any = transformers
    library.utils.logging.disable_progress_bar()


def _check_device(device: str) -> None:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the device {device!r} is not available: {reason}") from error
