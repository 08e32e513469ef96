"""DRY's sequence breakers, from strings to tokens."""

import weakref
from typing import Any

from pydecode._inputs.scalars import integer, show
from pydecode._inputs.spelling import check_tokenizer, encode_exactly
from pydecode.config import SamplingConfig

Sequences = list[tuple[int, ...]]


class _TokenTexts:
    """The text of each token, and the strings that were looked up in it."""

    def __init__(self, tokenizer: Any) -> None:
        # Tokenizers trim the start of a text, so a token is decoded behind a plain word.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        ids = sorted(tokenizer.get_vocab().values())
        rows = [anchor, *([*anchor, token] for token in ids)]
        lead, *texts = tokenizer.batch_decode(rows, clean_up_tokenization_spaces=False)
        self.size = len(tokenizer)
        self._texts = {token: text[len(lead) :] for token, text in zip(ids, texts, strict=True)}
        self._found: dict[str, Sequences] = {}

    def find(self, string: str, tokenizer: Any) -> Sequences:
        if string not in self._found:
            found: Sequences = [(token,) for token, text in self._texts.items() if string in text]
            self._found[string] = found or [
                # A word's first token is another one after a space.
                tuple(encode_exactly(tokenizer, "dry_sequence_breakers", text))
                for text in ([string] if string[0].isspace() else [string, f" {string}"])
            ]
        return self._found[string]


_VOCABULARIES: weakref.WeakKeyDictionary[Any, _TokenTexts] = weakref.WeakKeyDictionary()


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
    vocabulary = _VOCABULARIES.get(tokenizer)
    if vocabulary is None or vocabulary.size != len(tokenizer):
        vocabulary = _VOCABULARIES[tokenizer] = _TokenTexts(tokenizer)
    breakers = [breaker for breaker in given if not isinstance(breaker, str)]
    for string in strings:
        breakers += [ids for ids in vocabulary.find(string, tokenizer) if max(ids) < limit]
    return config.replace(dry_sequence_breakers=list(dict.fromkeys(breakers)))
