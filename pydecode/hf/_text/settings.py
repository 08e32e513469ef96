"""The settings that can be given as text: DRY's breakers, thinking markers and forced words."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.limits import check_text
from pydecode._inputs.scalars import integer, show
from pydecode._inputs.spelling import ANCHOR, encode_bare, encode_exactly, token_texts
from pydecode._inputs.tokenizer import Tokenizer, TokenizerCache, check_tokenizer
from pydecode.config import SamplingConfig

# The options that give a thinking marker as text. A config holds each as NAME_ids.
MARKERS = ("thinking_start", "thinking_end", "thinking_close")

_TokenSequences = list[tuple[int, ...]]
# The breakers that each string has become, since a run resolves its configs again and again.
_RESOLVED_BREAKERS = TokenizerCache[dict[str, _TokenSequences]](lambda _tokenizer: {})


def resolve_breakers(
    config: SamplingConfig, tokenizer: object, *, vocab_size: int | None = None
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
    tokenizer = check_tokenizer(tokenizer)
    id_limit = 2**31 if vocab_size is None else integer("vocab_size", vocab_size, 1, 2**31)
    breakers = config.dry_sequence_breakers or ()
    strings = [breaker for breaker in breakers if isinstance(breaker, str)]
    if not strings:
        return config
    sequences = [breaker for breaker in breakers if not isinstance(breaker, str)]
    resolved = _RESOLVED_BREAKERS.get(tokenizer)
    for string in strings:
        if string not in resolved:
            resolved[string] = _breaker_sequences(string, tokenizer)
        sequences += [ids for ids in resolved[string] if max(ids) < id_limit]
    return config.replace(dry_sequence_breakers=list(dict.fromkeys(sequences)))


def _breaker_sequences(string: str, tokenizer: Tokenizer) -> _TokenSequences:
    """Return the tokens whose text holds a string, or else the sequences that spell it."""
    tokens = [token for token, text in token_texts(tokenizer).items() if string in text]
    if tokens:
        return [(token,) for token in tokens]
    # A word's first token is another one after a space.
    spellings = [string] if string[0].isspace() else [string, f" {string}"]
    return [tuple(encode_exactly(tokenizer, "dry_sequence_breakers", text)) for text in spellings]


def with_markers(
    config: SamplingConfig, tokenizer: Tokenizer, options: Mapping[str, Any]
) -> SamplingConfig:
    """Add the thinking markers that a call's `options` give as text, or else the tokenizer's."""
    texts = _marker_texts(options)
    if options.get("thinking_budget", config.thinking_budget) is None:
        if "thinking_close" in texts:
            raise ValueError("thinking_close has no effect without thinking_budget.")
        if not texts:
            return config

    ids: dict[str, Any] = {}  # those of the options are checked when the config takes them
    default_ids = None
    for name in ("thinking_start", "thinking_end"):
        if name in texts:
            ids[name] = encode_exactly(tokenizer, name, texts[name])
        else:
            ids[name] = options.get(f"{name}_ids", getattr(config, f"{name}_ids"))
        if ids[name] is None:
            if default_ids is None:
                asked_by = next(iter(texts), "thinking_budget")
                default_ids = _default_marker_ids(tokenizer, missing=name, asked_by=asked_by)
            ids[name] = default_ids[name]
    if "thinking_close" in texts:
        end_ids = SamplingConfig(thinking_end_ids=ids["thinking_end"]).thinking_end_ids or ()
        ids["thinking_close"] = _encode_close(tokenizer, texts, list(end_ids))
    return config.replace(**{f"{name}_ids": value for name, value in ids.items()})


def _marker_texts(options: Mapping[str, object]) -> dict[str, str]:
    """Return those of `MARKERS` that a call gives."""
    texts = {}
    for name in MARKERS:
        text = options.get(name)
        if text is None:
            continue
        if not isinstance(text, str):
            raise TypeError(f"{name} must be text, got {show(text)}. Ids go in {name}_ids.")
        if options.get(f"{name}_ids") is not None:
            raise TypeError(f"{name} and {name}_ids are one setting: pass only one.")
        texts[name] = text
    return texts


def _default_marker_ids(tokenizer: Tokenizer, missing: str, asked_by: str) -> dict[str, list[int]]:
    """Return the ids of the tokenizer's markers, for a call that does not give one of its own."""
    tokens = ThinkingTokens(tokenizer)
    if not tokens.markers:
        raise ValueError(
            f"{asked_by} needs {missing} or {missing}_ids too: this tokenizer has no <think> "
            "token, nor another family's."
        )
    markers = tokens.markers[0]
    return {"thinking_start": tokens.ids(markers.start), "thinking_end": tokens.ids(markers.end)}


def _encode_close(tokenizer: Tokenizer, texts: Mapping[str, str], end_ids: list[int]) -> list[int]:
    """Return the ids of thinking_close. Encoded as a whole, it might not end with `end_ids`."""
    close = texts["thinking_close"]
    end_text = texts.get("thinking_end", tokenizer.decode(end_ids))
    if not close.endswith(end_text):
        raise ValueError(f"thinking_close must end with {end_text!r}, got {show(close)}.")
    words = close.removesuffix(end_text)
    if not words:
        return end_ids
    return encode_exactly(tokenizer, "thinking_close", words) + end_ids


def encode_words(tokenizer: Tokenizer, words: object) -> list[list[list[int]]]:
    """Return the ids of each forced word's alternatives, spelt as they are after a space."""
    return [
        [_encode_word(tokenizer, text) for text in _one_or_several(alternatives)]
        for alternatives in _one_or_several(words)
    ]


def _one_or_several(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _encode_word(tokenizer: Tokenizer, text: object) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"force_words must hold strings, got {text!r}. Ids go in force_words_ids.")
    check_text("force_words", text)
    word = text.strip()
    # Tokenizers differ in what they make of a space at the start, but not of one between words.
    anchor_length = len(encode_bare(tokenizer, ANCHOR))
    ids = encode_bare(tokenizer, f"{ANCHOR} {word}")[anchor_length:]
    if not word or not ids or tokenizer.unk_token_id in ids:
        raise ValueError(
            f"force_words holds {text!r}, which is no word that the tokenizer can spell."
        )
    return ids
