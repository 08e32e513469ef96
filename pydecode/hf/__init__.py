"""Decoding with transformers models. This package needs the ``hf`` extra."""

try:
    from pydecode.hf._breakers import resolve as resolve_breakers
    from pydecode.hf._dropin.entry import generate, patch, unpatch
    from pydecode.hf._dropin.processor import LogitsProcessor
    from pydecode.hf.model import Model
    from pydecode.hf.text import complete, stream_text
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ModuleNotFoundError(
        f"pydecode.hf needs {error.name}, which is not installed. "
        'In a clone of pydecode, run: pip install ".[hf]"',
        name=error.name,
    ) from None

__all__ = [
    "LogitsProcessor",
    "Model",
    "complete",
    "generate",
    "patch",
    "resolve_breakers",
    "stream_text",
    "unpatch",
]
