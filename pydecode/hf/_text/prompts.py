"""Text and chat messages to token ids."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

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


@dataclasses.dataclass
class Encoder:
    """How a call's prompts become ids. With `chat`, a text is a user's message."""

    tokenizer: Any
    chat: bool
    options: Mapping[str, Any] | None  # those of the chat template
    system: str | None = None

    @classmethod
    def as_trained(cls, tokenizer: Any, chat: bool | None, options: Any, system: Any) -> Self:
        """Return an encoder that by default uses the chat template, if there is one."""
        encoder = cls(tokenizer, bool(chat), options, system)
        if not encoder._has_template and (chat or system is not None or options is not None):
            raise ValueError(
                "this model has no chat template. Leave out chat, system and chat_template_kwargs."
            )
        encoder.chat = encoder._has_template if chat is None else chat
        return encoder

    @property
    def _has_template(self) -> bool:
        own = getattr(self.tokenizer, "chat_template", None)
        return bool(own or (self.options or {}).get("chat_template"))

    def is_chat(self, prompt: Any) -> bool:
        """Say whether a prompt goes through the chat template."""
        return bool(self.chat) or not isinstance(prompt, str)

    def encode(self, prompt: Any) -> EncodedPrompt:
        """Tokenise a text or a conversation."""
        if self.is_chat(prompt):
            # The template writes every special token itself; this route adds none.
            encoded, continues = self.apply_template(prompt, tokenize=True, return_dict=True)
            return EncodedPrompt(list(encoded["input_ids"]), continues)
        if self.options:
            raise ValueError(
                "chat_template_kwargs has no effect on plain text. Pass chat messages, or "
                "chat=True."
            )
        ids, bos = self.tokenizer.encode(prompt, verbose=False), self.tokenizer.bos_token_id
        if bos is not None and not ids:
            ids = [bos]
        elif ids[:2] == [bos, bos]:  # the text may be a template's, with its own BOS
            written = self.bare(prompt)
            if written[:1] == [bos] and ids[1 : len(written) + 1] == written:
                ids = ids[1:]
        return EncodedPrompt(ids, continues=bool(prompt))

    def bare(self, text: str) -> list[int]:
        """Tokenise a text, with no special token added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def apply_template(self, prompt: Any, **form: bool) -> tuple[Any, bool]:
        """Return the template's result, and whether it leaves the last message to be continued."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages, given = _checked(messages), self.options or {}
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        if not self._has_template:
            raise ValueError(
                "this tokenizer has no chat template. Pass plain text, or give a template as "
                "'chat_template' in chat_template_kwargs."
            )
        for name in _RESERVED_OPTIONS:
            if name in given:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}: leave it out.")
        prefilled = messages[-1]["role"] == "assistant" and not given.get("add_generation_prompt")
        continues = bool(given.get("continue_final_message", prefilled))
        usual = {"continue_final_message": continues, "add_generation_prompt": not continues}
        return self.tokenizer.apply_chat_template(messages, **{**usual, **given}, **form), continues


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
