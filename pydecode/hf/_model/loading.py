"""Loading a model and its tokenizer by name, for the commands."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from pydecode._inputs import json_files
from pydecode._inputs.tokenizer import Tokenizer, check_tokenizer
from pydecode._models import LOOKUP, NAMED_DRAFTS, SELF

_transformers: Any = transformers  # its loaders have no annotations
# The options of a model that its draft model is loaded with too.
_DRAFT_OPTIONS = ("device", "dtype", "trust_remote_code")
# Models of one family may differ in their added tokens, so this share of the tokens is enough.
_MIN_SHARED_TOKENS = 0.9


def load_pretrained(
    name: str, *, device: str = "cpu", dtype: str = "auto", **hub_options: Any
) -> tuple[PreTrainedModel, Tokenizer]:
    """Load a model or a PEFT adapter. `hub_options` are `revision` and `trust_remote_code`."""
    _check_device(device)
    placement = {"device_map": "auto"} if device == "auto" else {}
    hub_options.setdefault("trust_remote_code", False)  # or transformers would ask
    try:
        config, tokenizer = _load_config_and_tokenizer(name, hub_options)
        model = _auto_class(config).from_pretrained(name, dtype=dtype, **placement, **hub_options)
    except Exception as error:  # the Hub client and each file format have errors of their own
        raise _loading_error(name, error) from error
    if device != "auto":
        model = model.to(device)
    return model, tokenizer


def _auto_class(config: transformers.PretrainedConfig) -> Any:
    if config.is_encoder_decoder:
        return _transformers.AutoModelForSeq2SeqLM
    is_causal = type(config) in _transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal and type(config) in _transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return _transformers.AutoModelForImageTextToText
    return _transformers.AutoModelForCausalLM


def load_draft(draft: object, tokenizer: object, options: Mapping[str, Any]) -> Any:
    """Return a call's `draft`. A name or a folder is loaded, with the `options` of its model."""
    if not isinstance(draft, str | os.PathLike) or draft in NAMED_DRAFTS:
        return draft
    name = os.fspath(draft)
    target_tokenizer = check_tokenizer(tokenizer)
    draft_options = {key: options[key] for key in _DRAFT_OPTIONS if key in options}
    try:
        draft_model, draft_tokenizer = load_pretrained(name, **draft_options)
    except OSError as error:
        raise OSError(f"draft must be {LOOKUP!r}, {SELF!r} or a model, but: {error}") from error
    check_same_tokens("the model", target_tokenizer, f"the draft model {name!r}", draft_tokenizer)
    return draft_model


def check_same_tokens(
    first_name: str, first: Tokenizer, second_name: str, second: Tokenizer
) -> None:
    """Refuse a second model, unless its tokenizer has nearly all the first's tokens and ids."""
    first_ids, second_ids = first.get_vocab(), second.get_vocab()
    shared = first_ids.keys() & second_ids.keys()
    shares_enough = len(shared) > _MIN_SHARED_TOKENS * len(first_ids)
    if not shares_enough or any(first_ids[token] != second_ids[token] for token in shared):
        raise ValueError(f"{second_name} has other tokens than {first_name}. They must agree.")


def _load_config_and_tokenizer(
    name: str, hub_options: dict[str, Any]
) -> tuple[transformers.PretrainedConfig, Tokenizer]:
    """Load both. An adapter gets its base model's, unless it was saved with a tokenizer."""
    load_config = _transformers.AutoConfig.from_pretrained
    load_tokenizer = _transformers.AutoTokenizer.from_pretrained
    revision = hub_options.get("revision")
    base_name = _base_model_name(name, revision)
    if base_name == name:
        return load_config(name, **hub_options), load_tokenizer(name, **hub_options)

    base_options = hub_options | {"revision": None}  # the revision is the adapter's
    config = load_config(base_name, **base_options)
    if _transformers.utils.has_file(name, "tokenizer_config.json", revision):
        return config, load_tokenizer(name, **hub_options)
    return config, load_tokenizer(base_name, **base_options)


def _base_model_name(name: str, revision: str | None) -> str:
    """Return the name of the model that a PEFT adapter is for, or else the name itself."""
    if find_spec("peft") is None:
        return name
    adapter_config = _transformers.utils.find_adapter_config_file(name, revision=revision)
    if not adapter_config or Path(adapter_config).with_name("config.json").exists():
        return name
    return str(json_files.read(adapter_config)["base_model_name_or_path"])


def _loading_error(name: str, cause: Exception) -> OSError:
    """Return an error with the first line of its cause, and a fix where one is known."""
    first_line = str(cause).strip().partition("\n")[0]
    reason = first_line.rstrip(".") or type(cause).__name__
    message = f"cannot load the model {name!r}: {reason}."
    if "trust_remote_code" in str(cause):
        return OSError(f"{message} If you trust its code, pass trust_remote_code=True.")
    states_its_fix = "gated" in reason or "install" in reason
    if isinstance(cause, OSError | ValueError) and not states_its_fix:
        return OSError(f"{message} Give the Hub name or the folder of a text-generating model.")
    return OSError(message)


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
    _transformers.utils.logging.disable_progress_bar()
