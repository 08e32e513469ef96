"""Text and chat messages to token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Content = str | Sequence[Mapping[str, Any]]

# These decide the form of the template's result, which has to be a flat list of ids.
_RESERVED_OPTIONS = ("tokenize", "return_dict", "return_tensors", "padding")


class EncodedPrompt(NamedTuple):
    """A prompt's ids, and whether what follows carries on its text or opens a new one."""

    ids: list[int]
    continues: bool


def as_batch(prompts: Content | Iterable[Content]) -> list[Any]:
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


def uses_chat(tokenizer: Any, chat: bool | None, system: str | None, options: Any) -> bool:
    """Say whether texts become a user's messages: by default, if there is a template."""
    has_template = _has_template(tokenizer, options or {})
    if not has_template and (chat or system is not None or options is not None):
        raise ValueError(
            "this model has no chat template. Leave out chat, system and chat_template_kwargs."
        )
    return has_template if chat is None else chat


def _has_template(tokenizer: Any, options: Mapping[str, Any]) -> bool:
    return bool(options.get("chat_template") or getattr(tokenizer, "chat_template", None))


def as_messages(prompt: Any, chat: bool, system: str | None = None) -> list[Any] | None:
    """Return a prompt as a conversation; None for a text, unless `chat` makes it a message."""
    if isinstance(prompt, str) and not chat:
        return None
    messages = _checked(
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    )
    has_one = system is None or messages[0]["role"] == "system"
    return messages if has_one else [{"role": "system", "content": system}, *messages]


def encode_prompt(
    tokenizer: Any,
    prompt: Any,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    system: str | None = None,
) -> EncodedPrompt:
    """Tokenise a text or a conversation."""
    if (messages := as_messages(prompt, chat, system)) is not None:
        options = chat_options(tokenizer, messages, template_options or {})
        # The template writes every special token itself; this route adds none.
        found = tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True, **options)
        return EncodedPrompt(list(found["input_ids"]), bool(options["continue_final_message"]))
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


def _checked(prompt: Any) -> list[Mapping[str, Any]]:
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


def chat_options(
    tokenizer: Any, messages: list[Mapping[str, Any]], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the keywords of ``apply_chat_template``. A last message by the assistant goes on."""
    if not _has_template(tokenizer, given):
        raise ValueError(
            "this tokenizer has no chat template. Pass plain text, or give a template as "
            "'chat_template' in chat_template_kwargs."
        )
    for name in _RESERVED_OPTIONS:
        if name in given:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}: leave it out.")
    prefilled = messages[-1]["role"] == "assistant" and not given.get("add_generation_prompt")
    continues = given.get("continue_final_message", prefilled)
    return {"continue_final_message": continues, "add_generation_prompt": not continues, **given}
