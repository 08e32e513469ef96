"""A prompt and its continuation to token ids, cut where the continuation begins."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.scoring import ScoredText
from pydecode._inputs.spelling import ANCHOR, decode_verbatim, encode_within_text
from pydecode._inputs.tokenizer import Tokenizer, is_mistral_common
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._text.chat_template import Chat
from pydecode.hf._text.prompts import PromptEncoder

_Encoded = TypeVar("_Encoded")


@dataclasses.dataclass(frozen=True)
class Ids:
    """A prompt or a continuation that comes as token ids, which are used as they are."""

    tokens: list[int]


class TextPair(NamedTuple):
    """What is to be scored, before it is tokenised."""

    prompt: object  # `Ids`, a text, or what is yet to be checked as a conversation
    continuation: str | Ids


class _PromptAlone(NamedTuple):
    """A prompt as it is tokenised with nothing after it."""

    ids: list[int]
    source: Ids | str | Chat  # what a continuation is joined to


def encode_for_causal_model(encoder: PromptEncoder, pairs: Sequence[TextPair]) -> list[ScoredText]:
    """Tokenise each prompt as one text with its continuation, and once alone to find the cut."""
    joiner = _Joiner(encoder)
    texts = []
    for prompt, continuation in _with_prompts_encoded(encoder, joiner.prompt_alone, pairs):
        prompt_ids, continuation_ids = joiner.split_ids(prompt, continuation)
        if not prompt_ids:
            prompt_ids = [_first_token(encoder.tokenizer)]
        texts.append(ScoredText(Prompt(np.array(prompt_ids)), continuation_ids))
    return texts


class _Joiner:
    """Tokenises prompts and continuations for a causal model."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        with_special_tokens = self._tokenizer.encode(ANCHOR)
        self._opening = _opening_tokens(with_special_tokens, encoder.encode_bare(ANCHOR))

    def prompt_alone(self, prompt: object) -> _PromptAlone:
        encoder = self._encoder
        if isinstance(prompt, Ids):
            return _PromptAlone(prompt.tokens, prompt)
        if isinstance(prompt, str) and not (encoder.is_chat(prompt) or encoder.options):
            encoder.check_length("a prompt", prompt)
            return _PromptAlone(self._encode_open_ended(prompt), prompt)
        ids = encoder.encode(prompt, "a prompt").ids
        return _PromptAlone(ids, encoder.conversation(prompt, "a prompt", {}))

    def split_ids(
        self, prompt: _PromptAlone, continuation: str | Ids
    ) -> tuple[list[int], list[int]]:
        """Return the ids of the prompt, and those that hold any of the continuation."""
        source = prompt.source
        if isinstance(continuation, Ids):
            return prompt.ids, list(continuation.tokens)
        if isinstance(source, Ids):
            return prompt.ids, encode_within_text(self._tokenizer, continuation)
        if isinstance(source, str):
            whole = self._encode_open_ended(source + continuation)
        elif is_mistral_common(self._tokenizer) or source.options.get("truncation"):
            # The prompt's ids are not those of the chat's text, so there is no text to join.
            return prompt.ids, self._encoder.encode_bare(continuation)
        else:
            options = source.options.get("tokenizer_kwargs") or {}
            whole = source.text.followed_by(continuation).ids(self._tokenizer, options)
        cut = prompt_length(self._tokenizer, prompt.ids, whole)
        return whole[:cut], whole[cut:]

    def _encode_open_ended(self, text: str) -> list[int]:
        """Return a text's ids with what the tokenizer puts before it, but not after."""
        ids = self._encoder.encode_bare(text)
        is_opened = ids[: len(self._opening)] == self._opening
        return ids if is_opened else self._opening + ids


def prompt_length(tokenizer: Tokenizer, alone: list[int], whole: list[int]) -> int:
    """Count the tokens of the `whole` text that hold nothing of the continuation.

    `alone` holds the ids of the prompt with nothing after it.
    """
    cut = 0
    for token_alone, token_in_whole in zip(alone, whole, strict=False):
        if token_alone != token_in_whole:
            break
        cut += 1
    if cut == len(alone):
        return cut

    # What follows can also split the prompt's end anew: GPT-2 has one token for a blank line at
    # the end of a text, and two before a word.
    prompt = decode_verbatim(tokenizer, alone)
    while cut < len(whole) and decode_verbatim(tokenizer, whole[:cut]) != prompt:
        if not prompt.startswith(decode_verbatim(tokenizer, whole[: cut + 1])):
            break
        cut += 1
    return cut


def _first_token(tokenizer: Tokenizer) -> int:
    """Return what stands in for a prompt that has no token."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise ValueError(
        "no token comes before the continuation, and the tokenizer has no BOS or EOS to put "
        "there. Give a longer prompt."
    )


def encode_for_encoder_decoder(
    encoder: PromptEncoder,
    pairs: Sequence[TextPair],
    architecture: Architecture,
    *,
    start: int | None,
    forced_bos: int | None,
) -> list[ScoredText]:
    """Tokenise each prompt for an encoder, and its continuation as the decoder's text.

    A text follows the decoder's start and its language. Token ids are taken to hold their language
    themselves, unless the call has `forced_bos`.
    """

    def prompt_ids(prompt: object) -> list[int]:
        return prompt.tokens if isinstance(prompt, Ids) else encoder.encode(prompt, "a prompt").ids

    if start is None:
        start = _decoder_start(architecture, encoder.tokenizer)
    if forced_bos is None:
        before_ids = [start]
        before_text = [start, *_language_tokens(architecture, encoder.tokenizer)]
    else:
        before_ids = before_text = [start, forced_bos]

    texts = []
    for ids, continuation in _with_prompts_encoded(encoder, prompt_ids, pairs):
        if isinstance(continuation, Ids):
            history, tokens = before_ids, continuation.tokens
        else:
            history, tokens = before_text, _encode_target(encoder.tokenizer, continuation)
        texts.append(ScoredText(Prompt(np.array(ids, np.int64), np.array(history)), tokens))
    return texts


def _decoder_start(architecture: Architecture, tokenizer: Tokenizer) -> int:
    """Return the decoder's first token. mBART's is the language, with which its labels end."""
    model = architecture.inner
    if model.config.model_type in ("mbart", "plbart"):
        labels = _encode_target(tokenizer, ANCHOR, special_tokens=True)
        ends_with_language = labels[-2:-1] == [tokenizer.eos_token_id]
        model_has_start = model.generation_config.decoder_start_token_id is not None
        if ends_with_language and not (_lacks_language(tokenizer) and model_has_start):
            return labels[-1]
    return architecture.decoder_start()


def _language_tokens(architecture: Architecture, tokenizer: Tokenizer) -> list[int]:
    """Return what comes between the decoder's start and a text: a language, a BOS or nothing."""
    labels = _encode_target(tokenizer, ANCHOR, special_tokens=True)
    opening = _opening_tokens(labels, _encode_target(tokenizer, ANCHOR))
    if not (opening and _lacks_language(tokenizer)):
        return opening
    forced_bos = architecture.inner.generation_config.forced_bos_token_id
    if forced_bos is None:
        raise ValueError(
            "the continuations' language is not known. Set tokenizer.tgt_lang, or pass its "
            "token as forced_bos_token_id."
        )
    return [forced_bos]


def _lacks_language(tokenizer: Tokenizer) -> bool:
    """Say whether it is a multilingual tokenizer that has not been told the target language."""
    return getattr(tokenizer, "tgt_lang", "") is None


def _encode_target(tokenizer: Tokenizer, text: str, *, special_tokens: bool = False) -> list[int]:
    """Return the ids of a decoder's text."""
    if _lacks_language(tokenizer):  # it could not encode a target
        encoding = tokenizer(text=text, add_special_tokens=special_tokens, verbose=False)
    else:
        encoding = tokenizer(text_target=text, add_special_tokens=special_tokens, verbose=False)
    return list(encoding["input_ids"])


def _opening_tokens(with_special_tokens: list[int], bare: list[int]) -> list[int]:
    """Return what a tokenizer puts before a text, such as BOS, given one text's ids both ways."""
    if not bare:
        return []
    return with_special_tokens[: with_special_tokens.index(bare[0])]


def _with_prompts_encoded(
    encoder: PromptEncoder, encode: Callable[[object], _Encoded], pairs: Sequence[TextPair]
) -> Iterator[tuple[_Encoded, str | Ids]]:
    """Yield each encoded prompt with its continuation. A prompt that recurs is encoded once."""
    encoded: dict[str | int, _Encoded] = {}
    for prompt, continuation in pairs:
        if isinstance(continuation, str):
            encoder.check_length("a continuation", continuation)
        key = prompt if isinstance(prompt, str) else id(prompt)
        if key not in encoded:
            encoded[key] = encode(prompt)
        yield encoded[key], continuation
