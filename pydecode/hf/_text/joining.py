"""A prompt and its continuation to token ids, cut where the continuation begins."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pydecode._engine.request import Prompt
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._text.prompts import as_messages, chat_options, encode_prompt


def encode_pairs(
    architecture: Architecture,
    tokenizer: Any,
    pairs: Sequence[tuple[Any, str]],
    chat: bool,
    template_options: Mapping[str, Any],
) -> Iterator[Prompt]:
    """Tokenise each text or conversation once, and the texts that follow it."""

    def bare(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def target(text: str, special: bool = False) -> list[int]:
        return list(
            tokenizer(text_target=text, add_special_tokens=special, verbose=False).input_ids
        )

    def opened(text: str) -> list[int]:
        """Return a text's ids with what the tokenizer puts before it, but not after."""
        ids = bare(text)
        return ids if ids[: len(lead)] == lead else lead + ids

    def read(prompt: Any) -> tuple[list[int], str]:
        messages = as_messages(prompt, chat)
        if messages is None and not (encodes or template_options):
            return opened(prompt), prompt
        ids = encode_prompt(tokenizer, prompt, chat, template_options).ids
        if messages is None or encodes:
            return ids, ""
        options = chat_options(tokenizer, messages, template_options)
        return ids, tokenizer.apply_chat_template(messages, tokenize=False, **options)

    # The tokens that open a text, such as BOS or a language.
    encodes = architecture.is_encoder_decoder
    wrapped, word = (
        (target("a", True), target("a")) if encodes else (tokenizer.encode("a"), bare("a"))
    )
    lead = wrapped[: wrapped.index(word[0])] if word else []
    known: dict[str | int, tuple[list[int], str]] = {}
    for prompt, continuation in pairs:
        key = prompt if isinstance(prompt, str) else id(prompt)
        alone, text = known[key] = known.get(key) or read(prompt)
        if encodes:
            start = np.array([architecture.decoder_start(), *lead])
            yield Prompt(np.array(alone, np.int64), start, given=target(continuation))
            continue
        whole = (opened if isinstance(prompt, str) and not chat else bare)(text + continuation)
        cut = _prompt_length(tokenizer, alone, whole)
        yield Prompt(np.array(whole[:cut] or [_first_token(tokenizer)]), given=whole[cut:])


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
