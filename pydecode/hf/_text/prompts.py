"""Text and chat messages to token ids."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydecode._inputs.limits import check_text
from pydecode.hf._text.chat_template import Chat, ChatTemplate, asks_nothing
from pydecode.hf._text.messages import checked

Content = str | Sequence[Mapping[str, Any]]

# A plain text is continued as it is, whatever these say.
_OF_TURNS = ("add_generation_prompt", "continue_final_message")
# Cutting a text changes fewer of its tokens than this.
_SLACK = 256


class EncodedPrompt(NamedTuple):
    """A prompt's ids, and whether what follows carries on its text or opens a new one."""

    ids: list[int]
    continues: bool
    encode_negative: Callable[[Any], "EncodedPrompt"]  # encodes a negative prompt in the same way
    template: str | None = None  # the code of the chat template that wrote it

    @property
    def alike(self) -> Callable[[Any], "EncodedPrompt"]:  # RENAMED
        """The same as `encode_negative`."""
        return self.encode_negative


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
class PromptEncoder:
    """How a call's prompts become ids. With `chat`, a text is a user's message."""

    tokenizer: Any
    chat: bool
    options: Mapping[str, Any] | None  # those of the chat template
    system: str | None = None
    context: int | None = None  # the most tokens that the model reads
    clock: datetime.datetime | None = None  # the time that a template is told, if not the real one

    @classmethod
    def as_trained(
        cls, tokenizer: Any, chat: bool | None, options: Any, system: Any, context: int | None
    ) -> Self:
        """Return an encoder that by default uses the chat template, if there is one."""
        encoder = cls(tokenizer, bool(chat), options, system, context)
        if not encoder.template.exists and (chat or system is not None or options is not None):
            raise ValueError(
                "this model has no chat template. Leave out chat, system and chat_template_kwargs."
            )
        encoder.chat = encoder.template.exists if chat is None else chat
        return encoder

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """The chat template, which may not exist."""
        return ChatTemplate(self.tokenizer, self.options or {})

    def is_chat(self, prompt: Any) -> bool:
        """Say whether a prompt goes through the chat template."""
        return bool(self.chat) or not isinstance(prompt, str)

    def encode(self, prompt: Any, name: str = "the prompt", **own: Any) -> EncodedPrompt:
        """Tokenise a text or a conversation. `own` holds its own options for the template."""

        def alike(other: Any) -> EncodedPrompt:
            if isinstance(other, str) and self.is_chat(prompt):
                other = [{"role": "user", "content": other}]
            return self.encode(other, "negative_prompt", **own)

        if self.is_chat(prompt):
            chat = self.conversation(prompt, name, own)
            return EncodedPrompt(self.template.ids(chat), chat.continues, alike, self.template.code)
        if self.options:
            raise ValueError(
                "chat_template_kwargs has no effect on plain text. Pass chat messages, or "
                "chat=True."
            )
        for option, value in own.items():
            if option not in _OF_TURNS and not asks_nothing(option, value, thinks=False):
                raise ValueError(
                    f"the model would not see this prompt's {option}, as it takes no chat "
                    "template. Send it as a chat, or if that is data, put it in 'metadata'."
                )
        self.check_length(name, prompt)
        ids, bos = self.tokenizer.encode(prompt, verbose=False), self.tokenizer.bos_token_id
        if bos is not None and not ids:
            ids = [bos]
        elif ids[:2] == [bos, bos]:  # the text may be a template's, with its own BOS
            written = self.encode_bare(prompt)
            if written[:1] == [bos] and ids[1 : len(written) + 1] == written:
                ids = ids[1:]
        return EncodedPrompt(ids, bool(prompt), alike)

    def encode_bare(self, text: str) -> list[int]:
        """Tokenise a text, with no special token added."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @property
    def _surely_short(self) -> float:
        return float("inf") if self.context is None else 16 * (self.context + _SLACK)

    def check_length(self, name: str, text: str) -> None:
        """Refuse a text that is unreadable, or whose start is enough to show it far too long."""
        check_text(name, text)
        size = self._surely_short
        while self.context is not None and len(text) > size:
            if len(self.encode_bare(text[: int(size) // 2])) > self.context + _SLACK:
                raise ValueError(
                    f"{name} has {len(text)} characters, which is far more than the model's "
                    f"context of {self.context} tokens holds. Shorten it."
                )
            size *= 2

    def conversation(self, prompt: Any, name: str, own: Mapping[str, Any]) -> Chat:
        """Put a prompt through the chat template, with its `own` options for that."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = checked(messages)
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        if not self.template.exists:
            raise ValueError(
                "this tokenizer has no chat template. Give plain text, without chat or system, or "
                "give a template as 'chat_template' in chat_template_kwargs."
            )
        is_long = check_text(name, [messages, self.options, own]) > self._surely_short
        chat = self.template.applied(messages, own, self.clock)
        if is_long and not chat.options.get("truncation"):
            self.check_length(name, "".join(chat.text.pieces))
        return chat

    bare = encode_bare  # RENAMED
    check = check_length  # RENAMED


Encoder = PromptEncoder  # RENAMED
