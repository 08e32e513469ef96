"""Text and chat messages to token ids."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Prompt = str | Sequence[Mapping[str, Any]]

# These decide the form of the template's result, which has to be a flat list of ids.
_RESERVED_OPTIONS = ("tokenize", "return_dict", "return_tensors", "padding")


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's ids, and whether what follows carries on its text or opens a new one."""

    ids: list[int]
    continues: bool


def as_batch(prompts: Prompt | Iterable[Prompt]) -> list[Any]:
    """Return a list of prompts, given one or several."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(
            "prompts must be text, a list of chat messages, or a list of those, "
            f"got {type(prompts).__name__}."
        )
    items = list(prompts)
    return [items] if items and isinstance(items[0], Mapping) else items


def encode_prompt(
    tokenizer: Any, prompt: Any, *, chat: bool, template_options: Mapping[str, Any]
) -> EncodedPrompt:
    """Tokenise a text or a conversation. With `chat`, a text is a user's message."""
    if not isinstance(prompt, str):
        return _encode_chat(tokenizer, _checked_messages(prompt), template_options)
    if chat:
        return _encode_chat(tokenizer, [{"role": "user", "content": prompt}], template_options)
    if template_options:
        raise ValueError(
            "chat_template_kwargs has no effect on plain text. Pass chat messages, or chat=True."
        )
    ids: list[int] = tokenizer.encode(prompt, verbose=False)
    bos = tokenizer.bos_token_id
    if bos is not None and not ids:
        ids = [bos]
    elif ids[:2] == [bos, bos]:  # the text may be a template's, with its own BOS
        written = tokenizer.encode(prompt, add_special_tokens=False, verbose=False)
        if written[:1] == [bos] and ids[1 : len(written) + 1] == written:
            ids = ids[1:]
    return EncodedPrompt(ids, continues=bool(prompt))


def _checked_messages(prompt: Any) -> list[Mapping[str, Any]]:
    if not isinstance(prompt, Sequence) or not all(isinstance(item, Mapping) for item in prompt):
        raise TypeError(
            f"a prompt must be text or a list of chat messages, got {prompt!r:.60}. "
            "For token ids, use pydecode.generate."
        )
    if not prompt:
        raise ValueError("a conversation needs at least one message.")
    for message in prompt:
        if "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise ValueError(f"a chat message needs 'role' and 'content', got {message!r:.60}.")
    return list(prompt)


def _encode_chat(
    tokenizer: Any, messages: list[Mapping[str, Any]], given: Mapping[str, Any]
) -> EncodedPrompt:
    if not (given.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        raise ValueError(
            "this tokenizer has no chat template. Pass plain text, or give a template as "
            "'chat_template' in chat_template_kwargs."
        )
    for name in _RESERVED_OPTIONS:
        if name in given:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}: leave it out.")
    options = dict(given)
    prefilled = messages[-1]["role"] == "assistant" and not given.get("add_generation_prompt")
    continues = bool(options.setdefault("continue_final_message", prefilled))
    options.setdefault("add_generation_prompt", not continues)
    # The template writes every special token itself; this route adds none.
    encoded = tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, **options)
    return EncodedPrompt(list(encoded["input_ids"]), continues)


def encode_words(tokenizer: Any, words: Any) -> list[list[list[int]]]:
    """Return the ids of each forced word's alternatives, spelt as they are after a space."""
    if not isinstance(words, list | tuple):
        words = [words]
    return [
        [
            _encode_word(tokenizer, text)
            for text in (word if isinstance(word, list | tuple) else [word])
        ]
        for word in words
    ]


def _encode_word(tokenizer: Any, text: Any) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"force_words must hold strings, got {text!r}. Ids go in force_words_ids.")
    # Tokenizers differ in what they make of a space at the start, but not of one between words.
    lead = len(tokenizer.encode("a", add_special_tokens=False))
    ids: list[int] = tokenizer.encode(f"a {text.strip()}", add_special_tokens=False)[lead:]
    if not text.strip() or not ids or tokenizer.unk_token_id in ids:
        raise ValueError(
            f"force_words holds {text!r}, which is no word that the tokenizer can spell."
        )
    return ids


def encode_exactly(tokenizer: Any, name: str, text: str) -> list[int]:
    """Return the ids of a text in the middle of another, with no space put before it."""

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(encode("a") + ids, clean_up_tokenization_spaces=False))

    spellings = [encode(lead + text)[len(encode(lead)) :] for lead in ("", "\n", "a")]
    ids = next((ids for ids in spellings if decode(ids) == decode([]) + text), spellings[0])
    if not ids or (tokenizer.unk_token_id in ids and tokenizer.unk_token not in text):
        raise ValueError(f"{name} holds {text!r}, which this tokenizer cannot spell.")
    return ids
