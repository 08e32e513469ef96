"""The markers of a thinking section, from text to tokens."""

from collections.abc import Mapping
from typing import Any

from pydecode._inputs.scalars import show
from pydecode._inputs.spelling import encode_exactly
from pydecode.config import SamplingConfig

MARKERS = ("thinking_start", "thinking_end", "thinking_close")
_USUAL = {"thinking_start": "<think>", "thinking_end": "</think>"}


def with_markers(
    config: SamplingConfig, tokenizer: Any, options: Mapping[str, Any]
) -> SamplingConfig:
    """Add the markers that a call's `options` give as text, or else the tokenizer's usual ones."""
    texts = {name: options[name] for name in MARKERS if options.get(name) is not None}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(f"{name} must be text, got {show(text)}. Ids go in {name}_ids.")
        if options.get(f"{name}_ids") is not None:
            raise TypeError(f"{name} and {name}_ids are one setting: pass only one.")
    if options.get("thinking_budget", config.thinking_budget) is None:
        if texts:
            raise ValueError(f"{next(iter(texts))} has no effect without thinking_budget.")
        return config

    ids = {
        name: options.get(f"{name}_ids", getattr(config, f"{name}_ids"))
        for name in ("thinking_start", "thinking_end")
    }
    for name, usual in _USUAL.items():
        if name in texts:
            ids[name] = encode_exactly(tokenizer, name, texts[name])
        elif ids[name] is None:
            if usual not in tokenizer.get_added_vocab():
                raise ValueError(
                    f"thinking_budget needs {name} or {name}_ids too: this tokenizer has no "
                    f"{usual} token."
                )
            ids[name] = [tokenizer.convert_tokens_to_ids(usual)]
    if (close := texts.get("thinking_close")) is not None:
        # Encoded as a whole, its last words might merge with the end marker.
        end = list(SamplingConfig(thinking_end_ids=ids["thinking_end"]).thinking_end_ids or ())
        end_text = texts.get("thinking_end", tokenizer.decode(end))
        if not close.endswith(end_text):
            raise ValueError(f"thinking_close must end with {end_text!r}, got {show(close)}.")
        words = close.removesuffix(end_text)
        before = encode_exactly(tokenizer, "thinking_close", words) if words else []
        ids["thinking_close"] = before + end
    return config.replace(**{f"{name}_ids": value for name, value in ids.items()})
