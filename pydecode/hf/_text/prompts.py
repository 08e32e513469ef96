"""Text and chat messages to token ids."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydecode._inputs.limits import check_text
from pydecode._inputs.tokenizer import Tokenizer
from pydecode.hf._text.chat_template import Chat, ChatTemplate, TemplateOptions, asks_nothing
from pydecode.hf._text.messages import Message, check_messages

Content = str | Sequence[Message] | Sequence[int]  # a prompt as users give it

# A plain text is continued as it is, whatever these say.
_TURN_OPTIONS = ("add_generation_prompt", "continue_final_message")
# Cutting a text changes fewer of its tokens than this.
_CUT_MARGIN = 256
# A text with more characters than this for each token of the context is likely to be too long.
_CHARACTERS_PER_TOKEN = 16


class EncodedPrompt(NamedTuple):
    """A prompt in tokens.

    Attributes
    ----------
    ids : list of int
    continues : bool
        What follows carries on its text, and opens no new one.
    encode_negative : callable
        Encodes a negative prompt in the way that this one was.
    template : str or None
        The code of the chat template that wrote it.
    """

    ids: list[int]
    continues: bool
    encode_negative: Callable[[object], "EncodedPrompt"]
    template: str | None = None


def as_batch(prompts: Content | Iterable[Content]) -> list[Any]:
    """Return a list of prompts, given one or several. Each is checked when it is encoded."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable):
        raise TypeError(
            "prompts must be text, a list of chat messages, or a list of those, "
            f"got {type(prompts).__name__}."
        )
    items = list(prompts)
    is_one_conversation = bool(items) and isinstance(items[0], Mapping)
    return [items] if is_one_conversation else items


@dataclasses.dataclass
class PromptEncoder:
    """How a call's prompts become ids."""

    tokenizer: Tokenizer
    chat: bool  # a text is a user's message
    options: TemplateOptions | None  # the call's chat_template_kwargs
    system: str | None = None  # the system message of a conversation that has none
    context: int | None = None  # the most tokens that the model reads
    clock: datetime.datetime | None = None  # the time that a template is told, if not the real one

    @classmethod
    def as_trained(
        cls,
        tokenizer: Tokenizer,
        chat: bool | None,
        options: TemplateOptions | None,
        system: str | None,
        context: int | None,
    ) -> Self:
        """Return an encoder that by default uses the chat template, if there is one."""
        encoder = cls(tokenizer, bool(chat), options, system, context)
        needs_template = chat or system is not None or options is not None
        if needs_template and not encoder.template.exists:
            raise ValueError(
                "this model has no chat template. Leave out chat, system and chat_template_kwargs."
            )
        encoder.chat = encoder.template.exists if chat is None else chat
        return encoder

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """The chat template, which may not exist."""
        return ChatTemplate(self.tokenizer, self.options or {})

    def is_chat(self, prompt: object) -> bool:
        """Say whether a prompt goes through the chat template."""
        return bool(self.chat) or not isinstance(prompt, str)

    def encode(
        self, prompt: object, name: str = "the prompt", **prompt_options: object
    ) -> EncodedPrompt:
        """Tokenise a text or a conversation, which may have options of its own for the template.

        `name` is what an error calls it.
        """

        def encode_negative(negative: object) -> EncodedPrompt:
            if self.is_chat(prompt):
                negative = _as_messages(negative)
            return self.encode(negative, "negative_prompt", **prompt_options)

        if isinstance(prompt, str) and not self.chat:
            self._refuse_template_options(prompt_options)
            self.check_length(name, prompt)
            ids = self._encode_plain_text(prompt)
            return EncodedPrompt(ids, continues=prompt != "", encode_negative=encode_negative)
        chat = self.conversation(prompt, name, prompt_options)
        ids = self.template.ids(chat)
        return EncodedPrompt(ids, chat.continues, encode_negative, self.template.code)

    def conversation(self, prompt: object, name: str, prompt_options: TemplateOptions) -> Chat:
        """Put a prompt through the chat template, with the call's options and its own."""
        messages = check_messages(_as_messages(prompt))
        if self.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        if not self.template.exists:
            raise ValueError(
                "this tokenizer has no chat template. Give plain text, without chat or system, or "
                "give a template as 'chat_template' in chat_template_kwargs."
            )
        characters = check_text(name, [messages, self.options, prompt_options])
        chat = self.template.apply(messages, prompt_options, self.clock)
        is_long = self.context is not None and characters > _long_text(self.context)
        if is_long and not chat.options.get("truncation"):
            self.check_length(name, "".join(chat.text.pieces))
        return chat

    def encode_bare(self, text: str) -> list[int]:
        """Tokenise a text, with no special token added and no warning about its length."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def check_length(self, name: str, text: str) -> None:
        """Refuse a text that is unreadable, or whose start is enough to show it far too long.

        Tokenising all of a huge text would take long, so prefixes of doubling length are tried.
        """
        check_text(name, text)
        if self.context is None:
            return
        prefix_length = _long_text(self.context) // 2
        while 2 * prefix_length < len(text):
            if len(self.encode_bare(text[:prefix_length])) > self.context + _CUT_MARGIN:
                raise ValueError(
                    f"{name} has {len(text)} characters, which is far more than the model's "
                    f"context of {self.context} tokens holds. Shorten it."
                )
            prefix_length *= 2

    def _refuse_template_options(self, prompt_options: TemplateOptions) -> None:
        """Refuse the options that would be lost on a plain text."""
        if self.options:
            raise ValueError(
                "chat_template_kwargs has no effect on plain text. Pass chat messages, or "
                "chat=True."
            )
        for name, value in prompt_options.items():
            if name not in _TURN_OPTIONS and not asks_nothing(name, value, may_think=False):
                raise ValueError(
                    f"the model would not see this prompt's {name}, as it takes no chat "
                    "template. Send it as a chat, or if that is data, put it in 'metadata'."
                )

    def _encode_plain_text(self, text: str) -> list[int]:
        """Tokenise a text with the tokenizer's special tokens, but with no second BOS."""
        ids = self.tokenizer.encode(text, verbose=False)
        bos = self.tokenizer.bos_token_id
        if bos is None:
            return ids
        if not ids:
            return [bos]
        if ids[:2] == [bos, bos]:  # the text may be a template's, with its own BOS
            bare_ids = self.encode_bare(text)
            if bare_ids[:1] == [bos] and ids[1 : len(bare_ids) + 1] == bare_ids:
                return ids[1:]
        return ids


def _as_messages(prompt: object) -> object:
    """Return a text as a user's message, and anything else as it is."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _long_text(context: int) -> int:
    """Return the number of characters from which a text's length is checked before it is read."""
    return _CHARACTERS_PER_TOKEN * (context + _CUT_MARGIN)
