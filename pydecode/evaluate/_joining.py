"""A prompt and its continuation to token ids, cut where the continuation begins."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydecode.evaluate._scorer import Pair
from pydecode.hf._architecture import Architecture
from pydecode.hf._prompts import encode_prompt


def encode_pair(
    architecture: Architecture,
    tokenizer: Any,
    prompt: Any,
    continuation: str,
    *,
    chat: bool,
    template_options: Mapping[str, Any],
) -> Pair:
    """Tokenise a text or a conversation, and the text that follows it."""
    encoded = encode_prompt(tokenizer, prompt, chat=chat, template_options=template_options)
    if architecture.is_encoder_decoder:
        lead, tokens = _target(tokenizer, continuation)
        return Pair((architecture.decoder_start(), *lead), tuple(tokens), tuple(encoded.ids))
    if isinstance(prompt, str) and not chat:
        alone, whole = (_open_ended(tokenizer, text) for text in (prompt, prompt + continuation))
    else:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt),
            tokenize=False,
            **{
                "add_generation_prompt": not encoded.continues,
                "continue_final_message": encoded.continues,
                **template_options,
            },
        )
        alone, whole = encoded.ids, _bare(tokenizer, text + continuation)
    cut = _prompt_length(tokenizer, alone, whole)
    return Pair(tuple(whole[:cut] or [_first_token(tokenizer)]), tuple(whole[cut:]))


def _bare(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _open_ended(tokenizer: Any, text: str) -> list[int]:
    """Return a text's ids with what the tokenizer puts before it, but not after."""
    lead = _lead(tokenizer.encode("a"), _bare(tokenizer, "a"))
    ids = _bare(tokenizer, text)
    return ids if ids[: len(lead)] == lead else lead + ids


def _target(tokenizer: Any, text: str) -> tuple[list[int], list[int]]:
    """Return the tokens that open a decoder's text, such as BOS or a language, and the text's."""

    def encode(text: str, *, special: bool) -> list[int]:
        return list(
            tokenizer(text_target=text, add_special_tokens=special, verbose=False).input_ids
        )

    return _lead(encode("a", special=True), encode("a", special=False)), encode(text, special=False)


def _lead(wrapped: list[int], bare: list[int]) -> list[int]:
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
