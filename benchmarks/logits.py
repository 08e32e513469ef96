"""The logits that are timed, and token histories to go with them."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Tokens = NDArray[np.int64]

ROWS = 32
VOCAB = 151_936
ZIPF_EXPONENT = 1.1
SOURCES = ("gpt2", "xlm-roberta", "zipf", "flat")


@functools.cache
def load(source: str, vocab: int = VOCAB) -> Logits:
    """Return ``ROWS`` rows from one of ``SOURCES``. A real model keeps its own vocabulary size."""
    rng = np.random.default_rng(0)
    match source:
        case "gpt2":
            return _cached("openai-community/gpt2", _next_token_logits)
        case "xlm-roberta":
            return _cached("FacebookAI/xlm-roberta-base", _masked_logits)
        case "zipf":
            ranked = (-ZIPF_EXPONENT * np.log(np.arange(1, vocab + 1))).astype(np.float32)
            return np.stack([rng.permutation(ranked) for _ in range(ROWS)])
        case "flat":
            return rng.standard_normal((ROWS, vocab), dtype=np.float32)
    raise ValueError(f"source must be one of {', '.join(SOURCES)}, got {source!r}.")


def draw_history(logits: Logits, length: int) -> Tokens:
    """Draw ``length`` tokens from each row's own softmax, so penalties hit its likeliest tokens."""
    rng = np.random.default_rng(1)
    weights = (np.exp(row - row.max(), dtype=np.float64) for row in logits)
    return np.stack([rng.choice(len(row), size=length, p=row / row.sum()) for row in weights])


def cache_folder() -> Path:
    """Return the folder for what is computed once and kept between runs."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "pydecode" / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _cached(model: str, compute: Callable[[str, str], Logits]) -> Logits:
    text = Path(__file__).with_name("passage.txt").read_text(encoding="utf-8")
    key = hashlib.sha256(f"{model} {ROWS} {text}".encode()).hexdigest()[:12]
    path = cache_folder() / f"{Path(model).name}-{key}.npy"
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}.npy")
        np.save(unfinished, compute(model, text))
        unfinished.replace(path)
    return np.load(path)


def _places(length: int) -> Tokens:
    """Spread ``ROWS`` places over a text, clear of its start and of any closing special token."""
    return np.linspace(8, length - 2, ROWS).astype(np.int64)


def _next_token_logits(model: str, text: str) -> Logits:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(model).float().requires_grad_(False)
    return network(ids).logits[0, _places(ids.shape[1])].numpy()


def _masked_logits(model: str, text: str) -> Logits:
    from transformers import AutoModelForMaskedLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text, return_tensors="pt").input_ids
    places = _places(ids.shape[1])
    ids[0, places] = tokenizer.mask_token_id
    network = AutoModelForMaskedLM.from_pretrained(model).float().requires_grad_(False)
    return network(ids).logits[0, places].numpy()
