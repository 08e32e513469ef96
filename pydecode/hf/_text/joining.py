"""A prompt and its continuation to token ids, cut where the continuation begins."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt
from pydecode.hf._text.prompts import Encoder


@dataclasses.dataclass(frozen=True)
class Ids:
    """A prompt or a continuation that comes as token ids, which are used as they are."""

    tokens: list[int]


Pairs = Sequence[tuple[Any, str | Ids]]


def joined(encoder: Encoder, pairs: Pairs) -> Iterator[Prompt]:
    """Tokenise each prompt as one text with its continuation, and once alone to find the cut."""
    tokenizer = encoder.tokenizer
    lead = _lead(tokenizer.encode("a"), encoder.bare("a"))

    def opened(text: str) -> list[int]:
        """Return a text's ids with what the tokenizer puts before it, but not after."""
        ids = encoder.bare(text)
        return ids if ids[: len(lead)] == lead else lead + ids

    def read(prompt: Any) -> tuple[list[int], str]:
        if isinstance(prompt, Ids):
            return prompt.tokens, ""
        if not (encoder.is_chat(prompt) or encoder.options):
            return opened(prompt), prompt
        return encoder.encode(prompt).ids, encoder.apply_template(prompt, tokenize=False)[0]

    for prompt, (alone, text), continuation in _once(read, pairs):
        if isinstance(continuation, Ids):
            whole, cut = alone + continuation.tokens, len(alone)
        elif isinstance(prompt, Ids):
            whole, cut = alone + encoder.bare(continuation), len(alone)
        else:
            whole = (encoder.bare if encoder.is_chat(prompt) else opened)(text + continuation)
            cut = _prompt_length(tokenizer, alone, whole)
        yield Prompt(np.array(whole[:cut] or [_first_token(tokenizer)]), given=whole[cut:])


def apart(encoder: Encoder, pairs: Pairs, start: int) -> Iterator[Prompt]:
    """Tokenise each prompt for an encoder, and its continuation as the decoder's text."""

    def target(text: str, special: bool = False) -> Any:
        options = {"text_target": text, "add_special_tokens": special, "verbose": False}
        return encoder.tokenizer(**options).input_ids

    def read(prompt: Any) -> list[int]:
        return prompt.tokens if isinstance(prompt, Ids) else encoder.encode(prompt).ids

    opening = np.array([start, *_lead(target("a", special=True), target("a"))])
    for _, ids, text in _once(read, pairs):
        if isinstance(text, Ids):
            yield Prompt(np.array(ids, np.int64), opening[:1], given=text.tokens)
        else:
            yield Prompt(np.array(ids, np.int64), opening, given=target(text))


def _once(read: Any, pairs: Pairs) -> Iterator[tuple[Any, Any, str | Ids]]:
    known: dict[str | int, Any] = {}
    for prompt, continuation in pairs:
        key = prompt if isinstance(prompt, str) else id(prompt)
        yield prompt, known.get(key) or known.setdefault(key, read(prompt)), continuation


def _lead(wrapped: list[int], bare: list[int]) -> list[int]:
    """Return the tokens that open a text, such as BOS or a language."""
    return wrapped[: wrapped.index(bare[0])] if bare else []


def _prompt_length(tokenizer: Any, alone: list[int], whole: list[int]) -> int:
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
