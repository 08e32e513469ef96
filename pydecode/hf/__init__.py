"""Decoding with transformers models. This package needs the ``hf`` extra."""

from pydecode._imports import needs_extra

with needs_extra("hf", "pydecode.hf", "torch", "transformers"):
    from pydecode.hf._dropin.entry import generate, patch, unpatch
    from pydecode.hf._dropin.processor import LogitsProcessor
    from pydecode.hf._model.route import RunnerChoice
    from pydecode.hf._model.threads import fit_torch_to_quota
    from pydecode.hf._text.settings import resolve_breakers
    from pydecode.hf.engine import Engine
    from pydecode.hf.model import Model, which_runner
    from pydecode.hf.text import complete, stream_text

__all__ = [
    "Engine",
    "LogitsProcessor",
    "Model",
    "RunnerChoice",
    "complete",
    "generate",
    "patch",
    "resolve_breakers",
    "stream_text",
    "unpatch",
    "which_runner",
]
fit_torch_to_quota()
