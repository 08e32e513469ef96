"""What a run's record says about the model and the software."""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file

from pydecode._inputs.digests import digest
from pydecode._inputs.spelling import TokenBytes
from pydecode._rows.user_stages import name_of
from pydecode._version import __version__
from pydecode.contrastive import Contrastive
from pydecode.evaluate._records import fingerprints
from pydecode.evaluate._records.hashing.weights import hash_sample_of_weights
from pydecode.hf import Model, _internals
from pydecode.hf._model import identity
from pydecode.hf._text.calls import with_runner_options
from pydecode.hf._text.generation_config import named_settings
from pydecode.hf.model import _is_plain

_LIBRARIES = ("numpy", "torch", "transformers", "tokenizers")
# Each of these shows some settings of a tokenizer.
_TRIAL_TEXTS = {
    "empty_text": "",
    "letters": "The CAT's hat isn't McDonald's, (or) \"so\" they'll say!",
    "spaces": "  a  b\tc\n\nd \r\n    e ",
    "digits": "1234567 3.14 1,000 x2",
    "unicode": "\u00e9 e\u0301 \ufb01 \uff21 \u00df \u4e2d\u6587 \U0001f600 \u00a0\u200b",
}
_TOKENS_TRIED = 2**13


def describe_loaded(model: Any) -> dict[str, Any]:
    """Describe a model that came loaded. A worker's copy may lack its hooks' source files."""
    runner = with_runner_options(model, None, None)
    if not _is_own(runner):
        return describe_runner(runner, None, {})
    inside: list[Any] = []
    source, rest = fingerprints.of_code(model, inside)
    return {
        "name": name_of(model),
        "revision": None,
        "dtype": None,
        "fingerprint": source,
        "rest": rest,
        "parts": {str(place): _contents(part) for place, part in enumerate(inside)},
    }


def _is_own(model: Any) -> bool:
    """Say whether a model has code of the user's, which only its hash can describe."""
    if type(model) is Contrastive:
        return _is_own(model.expert) or _is_own(model.amateur)
    return not _is_plain(model)


def describe_runner(runner: Any, name: str | None, loading: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a `Model`, or a `Contrastive` of two, that was loaded in this way or came loaded."""
    if not isinstance(runner, Contrastive):
        return _describe_model(runner._architecture.model, name, loading.get("revision"))
    return describe_runner(runner.expert, name, loading) | {
        "amateur": describe_runner(runner.amateur, loading.get("amateur"), {}),
        "contrastive_alpha": runner.alpha,
        "contrastive_beta": runner.beta,
    }


def _describe_model(model: Any, name: str | None, revision: str | None) -> dict[str, Any]:
    """Return the model's name, its commit on the Hub if it has one, and what it is made of."""
    # Newer releases of transformers do not keep the commit, but the cache's folder is named by it.
    if (commit := _internals.commit(model)) is None and name and not Path(name).is_dir():
        file = "adapter_config.json" if hasattr(model, "peft_config") else "config.json"
        commit = Path(str(cached_file(name, file, revision=revision))).parent.name
    return {
        "name": name or model.name_or_path or type(model).__name__,
        "revision": commit,
        "dtype": str(model.dtype).removeprefix("torch."),
        "fingerprint": hash_sample_of_weights(model),
        **_contents(model),
        "generation_config": identity.flat(named_settings(model)),
    }


def _contents(model: Any) -> dict[str, Any]:
    """Return all that decides a transformers model's logits."""
    return {
        **(identity.active_adapters(model) if hasattr(model, "peft_config") else {}),
        "autocast": identity.autocast_dtype(model),
        "weights": identity.hash_weights(model),
        **fingerprints.of_modules(model),
        "built_by": identity.built_by(model),
    }


def describe_vocabulary(tokenizer: Any) -> str:
    """Return a hash of the tokenizer's tokens and their ids."""
    tokens = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Return hashes of what a tokenizer does. Its settings differ with the way of loading it."""
    token_bytes, size = TokenBytes(tokenizer), len(tokenizer)
    special = sorted(token_bytes.special)
    spread = range(0, size, size // _TOKENS_TRIED + 1)
    plain = [token for token in spread if token not in token_bytes.special]
    texts = _TRIAL_TEXTS | {
        "words": tokenizer.decode(plain, clean_up_tokenization_spaces=False),
        "special_tokens": " a ".join(map(str, tokenizer.convert_ids_to_tokens(special))),
    }
    encoded = {name: tokenizer.encode(text, verbose=False) for name, text in texts.items()}
    versions = (f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES[2:])
    return {
        "special_ids": digest(special),
        "decoding": digest(texts["words"]),
        **{f"encoding_of_{name}": digest(ids) for name, ids in encoded.items()},
        "built_by": ", ".join(versions),
    }


def describe_environment(lead: Model | None) -> dict[str, Any]:
    """Return what can change the model's rounding without being a setting."""
    device, runner, kernels, attention = None, "own", None, None
    if lead is not None:
        place, choice = lead._architecture.model.device, lead._route().choice
        device = torch.cuda.get_device_name(place) if place.type == "cuda" else place.type
        runner, kernels = choice.name, choice.kernels
        attention = _internals.attention(lead._architecture.inner)
    return {
        "pydecode": __version__,
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": device,
        "runner": runner,
        "kernels": kernels,
        "attention": attention,
    }
