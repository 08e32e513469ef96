"""A prompt and its continuation to token ids, cut where the continuation begins."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.scoring import ScoredText
from pydecode._inputs.spelling import encode_within_text, is_mistral_common
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._text.chat_template import Chat
from pydecode.hf._text.prompts import PromptEncoder


@dataclasses.dataclass(frozen=True)
class Ids:
    """A prompt or a continuation that comes as token ids, which are used as they are."""

    tokens: list[int]


Pairs = Sequence[tuple[Any, str | Ids]]


def joined(encoder: PromptEncoder, pairs: Pairs) -> Iterator[ScoredText]:
    """Tokenise each prompt as one text with its continuation, and once alone to find the cut."""
    tokenizer = encoder.tokenizer
    lead = _lead(tokenizer.encode("a"), encoder.encode_bare("a"))

    def opened(text: str) -> list[int]:
        """Return a text's ids with what the tokenizer puts before it, but not after."""
        ids = encoder.encode_bare(text)
        return ids if ids[: len(lead)] == lead else lead + ids

    def read(prompt: Any) -> tuple[list[int], str | Chat]:
        if isinstance(prompt, Ids):
            return prompt.tokens, ""
        if not (encoder.is_chat(prompt) or encoder.options):
            encoder.check_length("a prompt", prompt)
            return opened(prompt), prompt
        ids = encoder.encode(prompt, "a prompt").ids
        return ids, encoder.conversation(prompt, "a prompt", {})

    for prompt, (alone, text), continuation in _once(encoder, read, pairs):
        if isinstance(continuation, Ids):
            whole, cut = alone + continuation.tokens, len(alone)
        elif isinstance(prompt, Ids):
            whole, cut = alone + encode_within_text(tokenizer, continuation), len(alone)
        elif isinstance(text, str):
            whole = opened(text + continuation)
            cut = prompt_length(tokenizer, alone, whole)
        elif is_mistral_common(tokenizer) or text.options.get("truncation"):
            # These ids are not those of the chat's text.
            whole, cut = alone + encoder.encode_bare(continuation), len(alone)
        else:
            options = text.options.get("tokenizer_kwargs") or {}
            whole = text.text.followed_by(continuation).ids(tokenizer, options)
            cut = prompt_length(tokenizer, alone, whole)
        yield ScoredText(Prompt(np.array(whole[:cut] or [_first_token(tokenizer)])), whole[cut:])


def apart(
    encoder: PromptEncoder, pairs: Pairs, opening: list[int], own: bool
) -> Iterator[ScoredText]:
    """Tokenise each prompt for an encoder, and its continuation as the decoder's text.

    That follows `opening`. Token ids follow only its first, unless the call chose it as its `own`.
    """

    def read(prompt: Any) -> list[int]:
        return prompt.tokens if isinstance(prompt, Ids) else encoder.encode(prompt, "a prompt").ids

    for _, ids, text in _once(encoder, read, pairs):
        if isinstance(text, Ids):
            start, given = opening if own else opening[:1], text.tokens
        else:
            start, given = opening, _target(encoder.tokenizer, text)
        yield ScoredText(Prompt(np.array(ids, np.int64), np.array(start)), given)


def decoder_opening(
    architecture: Architecture, tokenizer: Any, start: int | None, forced: int | None
) -> list[int]:
    """Return what a decoder reads before a text: its start, and the tokens of the language."""
    model, knows_language = architecture.inner, getattr(tokenizer, "tgt_lang", "") is not None
    wrapped = _target(tokenizer, "a", special=True)
    lead = _lead(wrapped, _target(tokenizer, "a"))
    # mBART's labels end with the language, and its decoder starts from that.
    is_last = model.config.model_type in ("mbart", "plbart") and wrapped[-2:-1] == [
        tokenizer.eos_token_id
    ]
    if start is None:
        is_stored = model.generation_config.decoder_start_token_id is not None
        by_language = is_last and (knows_language or not is_stored)
        start = wrapped[-1] if by_language else architecture.decoder_start()
    if forced is None and lead and not knows_language:
        forced = model.generation_config.forced_bos_token_id
        if forced is None:
            raise ValueError(
                "the continuations' language is not known. Set tokenizer.tgt_lang, or pass its "
                "token as forced_bos_token_id."
            )
    return [start, *(lead if forced is None else [forced])]


def _target(tokenizer: Any, text: str, *, special: bool = False) -> list[int]:
    side = "text" if getattr(tokenizer, "tgt_lang", "") is None else "text_target"
    return list(tokenizer(**{side: text}, add_special_tokens=special, verbose=False).input_ids)


def _once(encoder: PromptEncoder, read: Any, pairs: Pairs) -> Iterator[tuple[Any, Any, str | Ids]]:
    known: dict[str | int, Any] = {}
    for prompt, continuation in pairs:
        if isinstance(continuation, str):
            encoder.check_length("a continuation", continuation)
        key = prompt if isinstance(prompt, str) else id(prompt)
        yield prompt, known.get(key) or known.setdefault(key, read(prompt)), continuation


def _lead(wrapped: list[int], bare: list[int]) -> list[int]:
    """Return the tokens that open a text, such as BOS or a language."""
    return wrapped[: wrapped.index(bare[0])] if bare else []


def prompt_length(tokenizer: Any, alone: list[int], whole: list[int]) -> int:
    """Count the tokens of the joined text that hold nothing of the continuation."""
    pairs = enumerate(zip(alone, whole, strict=False))
    cut = next((place for place, (a, b) in pairs if a != b), min(len(alone), len(whole)))
    if cut == len(alone):
        return cut

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    # What follows can also split the prompt's end anew: GPT-2 has one token for a blank line at
    # the end of a text, and two before a word.
    prompt = decode(alone)
    while (
        cut < len(whole)
        and decode(whole[:cut]) != prompt
        and prompt.startswith(decode(whole[: cut + 1]))
    ):
        cut += 1
    return cut


def _first_token(tokenizer: Any) -> int:
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise ValueError(
        "no token comes before the continuation, and the tokenizer has no BOS or EOS to put "
        "there. Give a longer prompt."
    )
