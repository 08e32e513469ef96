"""The settings that can be given as text: DRY's breakers, thinking markers and forced words."""

import weakref
from collections.abc import Mapping
from typing import Any

from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.limits import check_text
from pydecode._inputs.scalars import integer, show
from pydecode._inputs.spelling import check_tokenizer, encode_exactly, token_texts
from pydecode.config import SamplingConfig

Sequences = list[tuple[int, ...]]


def _holding(string: str, tokenizer: Any) -> Sequences:
    """Return the tokens whose text holds a string, or else the sequences that spell it."""
    found: Sequences = [
        (token,) for token, text in token_texts(tokenizer).items() if string in text
    ]
    if found:
        return found
    # A word's first token is another one after a space.
    spellings = [string] if string[0].isspace() else [string, f" {string}"]
    return [tuple(encode_exactly(tokenizer, "dry_sequence_breakers", text)) for text in spellings]


# By the tokenizer's size and the string, since a run resolves its configs again and again.
_BREAKERS: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Sequences]] = (
    weakref.WeakKeyDictionary()
)


def resolve_breakers(
    config: SamplingConfig, tokenizer: Any, *, vocab_size: int | None = None
) -> SamplingConfig:
    r"""Return a config in which the strings of ``dry_sequence_breakers`` have become tokens.

    A string becomes every token whose text contains it. One that no token contains becomes its
    token sequence, as spelt alone and after a space. `complete`, `stream_text` and the command
    do this by themselves.

    Parameters
    ----------
    config : SamplingConfig
    tokenizer : transformers.PreTrainedTokenizerBase
        Its vocabulary is decoded on the first call, and kept for as long as the tokenizer lives.
    vocab_size : int, optional
        The number of logits, for a tokenizer that has more tokens: those are left out.

    Examples
    --------
    >>> import pydecode
    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    >>> config = pydecode.SamplingConfig(dry_multiplier=0.8, dry_sequence_breakers=["\n"])
    >>> config = pydecode.hf.resolve_breakers(config, tokenizer)
    >>> [tokenizer.decode(ids) for ids in config.dry_sequence_breakers]
    ['\n', '\n\n', '\n\xa0']
    """
    if not isinstance(config, SamplingConfig):
        raise TypeError(f"config must be a SamplingConfig, got {show(config)}.")
    check_tokenizer(tokenizer)
    limit = 2**31 if vocab_size is None else integer("vocab_size", vocab_size, 1, 2**31)
    given = config.dry_sequence_breakers or ()
    strings = [breaker for breaker in given if isinstance(breaker, str)]
    if not strings:
        return config
    known, size = _BREAKERS.setdefault(tokenizer, {}), len(tokenizer)
    breakers = [breaker for breaker in given if not isinstance(breaker, str)]
    for string in strings:
        if (size, string) not in known:
            known[size, string] = _holding(string, tokenizer)
        breakers += [ids for ids in known[size, string] if max(ids) < limit]
    return config.replace(dry_sequence_breakers=list(dict.fromkeys(breakers)))


MARKERS = ("thinking_start", "thinking_end", "thinking_close")


def with_markers(
    config: SamplingConfig, tokenizer: Any, options: Mapping[str, Any]
) -> SamplingConfig:
    """Add the markers that a call's `options` give as text, or else the tokenizer's own."""
    texts = {name: options[name] for name in MARKERS if options.get(name) is not None}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(f"{name} must be text, got {show(text)}. Ids go in {name}_ids.")
        if options.get(f"{name}_ids") is not None:
            raise TypeError(f"{name} and {name}_ids are one setting: pass only one.")
    if options.get("thinking_budget", config.thinking_budget) is None:
        if "thinking_close" in texts:
            raise ValueError("thinking_close has no effect without thinking_budget.")
        if not texts:
            return config

    ids = {}
    for name, side in {"thinking_start": "start", "thinking_end": "end"}.items():
        ids[name] = options.get(f"{name}_ids", getattr(config, f"{name}_ids"))
        if name in texts:
            ids[name] = encode_exactly(tokenizer, name, texts[name])
        elif ids[name] is None:
            tokens = ThinkingTokens(tokenizer)
            if not tokens.markers:
                raise ValueError(
                    f"{next(iter(texts), 'thinking_budget')} needs {name} or {name}_ids too: this "
                    "tokenizer has no <think> token, nor another family's."
                )
            ids[name] = tokens.ids(getattr(tokens.markers[0], side))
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


def encode_words(tokenizer: Any, words: Any) -> list[list[list[int]]]:
    """Return the ids of each forced word's alternatives, spelt as they are after a space."""
    listed = (_listed(word) for word in _listed(words))
    return [[_encode_word(tokenizer, text) for text in word] for word in listed]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _encode_word(tokenizer: Any, text: Any) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"force_words must hold strings, got {text!r}. Ids go in force_words_ids.")
    check_text("force_words", text)
    # Tokenizers differ in what they make of a space at the start, but not of one between words.
    lead = len(tokenizer.encode("a", add_special_tokens=False))
    ids: list[int] = tokenizer.encode(f"a {text.strip()}", add_special_tokens=False)[lead:]
    if not text.strip() or not ids or tokenizer.unk_token_id in ids:
        raise ValueError(
            f"force_words holds {text!r}, which is no word that the tokenizer can spell."
        )
    return ids
