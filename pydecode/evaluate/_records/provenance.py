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
from pydecode._inputs.spelling import TokenBytes, decode_verbatim
from pydecode._inputs.tokenizer import Tokenizer
from pydecode._models import AnyModel
from pydecode._rows.user_stages import name_of
from pydecode._version import __version__
from pydecode.contrastive import Contrastive
from pydecode.evaluate._records import fingerprints
from pydecode.evaluate._records.hashing.weights import hash_sample_of_weights
from pydecode.evaluate._records.schema import Environment, StoredModel
from pydecode.hf import Model, _internals
from pydecode.hf._model import identity
from pydecode.hf._text.calls import with_runner_options
from pydecode.hf._text.generation_config import named_settings
from pydecode.hf.model import _is_plain

_TOKENIZER_LIBRARIES = ("transformers", "tokenizers")
# Each of these shows some settings of a tokenizer.
_TRIAL_TEXTS = {
    "empty_text": "",
    "letters": "The CAT's hat isn't McDonald's, (or) \"so\" they'll say!",
    "spaces": "  a  b\tc\n\nd \r\n    e ",
    "digits": "1234567 3.14 1,000 x2",
    "unicode": "\u00e9 e\u0301 \ufb01 \uff21 \u00df \u4e2d\u6587 \U0001f600 \u00a0\u200b",
}
_TOKENS_TRIED = 2**13


def describe_loaded(model: Any) -> StoredModel:
    """Describe a model that came loaded. A worker's copy may lack its hooks' source files."""
    checked_model = with_runner_options(model, runner=None, cache_mib=None)
    if not _has_users_code(checked_model):
        return describe_model(checked_model, name=None, loading={})
    models_inside: list[torch.nn.Module] = []
    fingerprint = fingerprints.of_code(model, models_inside)
    return {
        "name": name_of(model),
        "revision": None,
        "dtype": None,
        "fingerprint": fingerprint.source,
        "rest": fingerprint.rest,
        "parts": {str(number): _contents(part) for number, part in enumerate(models_inside)},
    }


def _has_users_code(model: object) -> bool:
    """Say whether a model has code of the user's, which only its hash can describe."""
    if type(model) is Contrastive:
        return _has_users_code(model.expert) or _has_users_code(model.amateur)
    return not _is_plain(model)


def describe_model(model: AnyModel, name: str | None, loading: Mapping[str, Any]) -> StoredModel:
    """Describe a model or a contrast of two, with the `name` and options that loaded it, if any."""
    if not isinstance(model, Contrastive):
        assert isinstance(model, Model)
        return _describe_transformers_model(
            model._architecture.model, name, loading.get("revision")
        )
    return describe_model(model.expert, name, loading) | {
        "amateur": describe_model(model.amateur, loading.get("amateur"), loading={}),
        "contrastive_alpha": model.alpha,
        "contrastive_beta": model.beta,
    }


def _describe_transformers_model(model: Any, name: str | None, revision: str | None) -> StoredModel:
    """Return the model's name, its commit on the Hub if it has one, and what it is made of."""
    return {
        "name": name or model.name_or_path or type(model).__name__,
        "revision": _hub_commit(model, name, revision),
        "dtype": str(model.dtype).removeprefix("torch."),
        "fingerprint": hash_sample_of_weights(model),
        **_contents(model),
        "generation_config": identity.flat_settings(named_settings(model)),
    }


def _hub_commit(model: Any, name: str | None, revision: str | None) -> str | None:
    commit: str | None = _internals.hub_commit(model)
    if commit is not None or not name or Path(name).is_dir():
        return commit
    # Newer releases of transformers do not keep the commit, but the cache's folder is named by it.
    file = "adapter_config.json" if hasattr(model, "peft_config") else "config.json"
    return Path(str(cached_file(name, file, revision=revision))).parent.name


def _contents(model: Any) -> StoredModel:
    """Return all that decides a transformers model's logits."""
    adapters = identity.active_adapters(model) if hasattr(model, "peft_config") else {}
    return {
        **adapters,
        "autocast": identity.autocast_name(model),
        "weights": identity.hash_weights(model),
        **fingerprints.of_modules(model),
        "built_by": identity.built_by(model),
    }


def describe_vocabulary(tokenizer: Tokenizer) -> str:
    """Return a hash of the tokenizer's tokens and their ids."""
    tokens = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    return hashlib.sha256(tokens.encode()).hexdigest()[:16]


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, str]:
    """Return hashes of what a tokenizer does. Its settings differ with the way of loading it."""
    special = TokenBytes(tokenizer).special
    special_ids = sorted(special)
    sampled_ids = range(0, len(tokenizer), len(tokenizer) // _TOKENS_TRIED + 1)
    words = decode_verbatim(tokenizer, [token for token in sampled_ids if token not in special])
    special_tokens = " a ".join(map(str, tokenizer.convert_ids_to_tokens(special_ids)))
    texts = _TRIAL_TEXTS | {"words": words, "special_tokens": special_tokens}
    hashes = {"special_ids": digest(special_ids), "decoding": digest(words)}
    for name, text in texts.items():
        hashes[f"encoding_of_{name}"] = digest(tokenizer.encode(text, verbose=False))
    versions = [f"{name} {importlib.metadata.version(name)}" for name in _TOKENIZER_LIBRARIES]
    return hashes | {"built_by": ", ".join(versions)}


def describe_environment(model: Model | None) -> Environment:
    """Describe the libraries, the machine, and how the run's transformers model runs, if any."""
    environment: Environment = {
        "pydecode": __version__,
        "numpy": importlib.metadata.version("numpy"),
        "torch": importlib.metadata.version("torch"),
        "transformers": importlib.metadata.version("transformers"),
        "tokenizers": importlib.metadata.version("tokenizers"),
        "python": platform.python_version(),
        "machine": platform.machine(),
        "device": None,
        "runner": "own",
        "kernels": None,
        "attention": None,
    }
    if model is not None:
        device = model._architecture.model.device
        is_gpu = device.type == "cuda"
        choice = model._route().choice
        environment["device"] = torch.cuda.get_device_name(device) if is_gpu else device.type
        environment["runner"] = choice.name
        environment["kernels"] = choice.kernels
        environment["attention"] = _internals.attention_name(model._architecture.inner)
    return environment
