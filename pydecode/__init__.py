"""Turn a language model's logits into tokens: exactly, and fast."""

import importlib
from types import ModuleType

from pydecode import _imports, dialects  # noqa: F401  (the first explains a missing build)
from pydecode._explain import Comparison, Explanation, explain
from pydecode._rows.user_stages import Row
from pydecode._version import __version__
from pydecode.beam import BeamSearch
from pydecode.config import SamplingConfig
from pydecode.contrastive import Contrastive
from pydecode.errors import LogitsError, SlowRunnerWarning
from pydecode.head import Head, head_logprobs
from pydecode.logprobs import (
    entropy,
    guided_logits,
    log_softmax,
    logsumexp,
    token_logprobs,
    top_logprobs,
)
from pydecode.loop import generate, stream
from pydecode.results import Generation, Step, StopRow, Token
from pydecode.runtime import get_num_threads, info, set_num_threads
from pydecode.sampler import Sampler
from pydecode.sampling import probs, process, sample
from pydecode.speculative import verify_draft

__all__ = [
    "BeamSearch",
    "Comparison",
    "Contrastive",
    "Explanation",
    "Generation",
    "Head",
    "LogitsError",
    "Row",
    "Sampler",
    "SamplingConfig",
    "SlowRunnerWarning",
    "Step",
    "StopRow",
    "Token",
    "__version__",
    "dialects",
    "entropy",
    "explain",
    "generate",
    "get_num_threads",
    "guided_logits",
    "head_logprobs",
    "info",
    "log_softmax",
    "logsumexp",
    "probs",
    "process",
    "sample",
    "set_num_threads",
    "stream",
    "token_logprobs",
    "top_logprobs",
    "verify_draft",
]


def __getattr__(name: str) -> ModuleType:
    """Import the subpackages that need extras on first use."""
    if name in ("evaluate", "hf"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
