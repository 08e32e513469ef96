"""A run's prompts as token ids, under the chat options of each config and of each row."""

import datetime
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydecode._inputs.call_options import CHAT, laid_over
from pydecode._models import check_prompt
from pydecode.evaluate._prompts.items import RunPrompt
from pydecode.evaluate._running.spec import check_chat
from pydecode.hf._text.calls import TextModel
from pydecode.hf._text.prompts import EncodedPrompt, PromptEncoder

_ENCODERS_KEPT = 64  # each row may have options of its own for the chat template


class UnreadablePrompt(NamedTuple):
    """Why the model cannot read a prompt: it is too long, or the chat template refuses it."""

    reason: str


class EncoderCache:
    """A `PromptEncoder` for each set of chat options. Their templates are told the time `clock`."""

    def __init__(self, text_model: TextModel, clock: datetime.datetime | None) -> None:
        self._text_model = text_model
        self._clock = clock
        self._encoders: dict[tuple[str, bool], PromptEncoder] = {}

    def encode(
        self, prompt: RunPrompt, config_options: Mapping[str, Any]
    ) -> EncodedPrompt | UnreadablePrompt:
        """Return a prompt's ids under a config's options and its own."""
        try:
            options = laid_over(config_options, prompt.options)
            encoder = self.encoder_for(options, is_raw=prompt.is_raw)
            encoded = encoder.encode(prompt.content, **prompt.template_kwargs)
            check_prompt(self._text_model.model, encoded.ids)
        except Exception as error:  # a chat template can raise anything
            return UnreadablePrompt(str(error) or type(error).__name__)
        return encoded

    def encoder_for(self, options: Mapping[str, Any], *, is_raw: bool = False) -> PromptEncoder:
        """Return the encoder of these options, or refuse what the tokenizer cannot do.

        That of raw prompts uses the chat template only if the options ask for it.
        """
        key = (chat_key(options), is_raw)
        if key not in self._encoders:
            if len(self._encoders) == _ENCODERS_KEPT:
                self._encoders.clear()
            self._encoders[key] = self._new_encoder(options, is_raw=is_raw)
        return self._encoders[key]

    def _new_encoder(self, options: Mapping[str, Any], *, is_raw: bool) -> PromptEncoder:
        check_chat(options)
        chat = options.get("chat")
        system = options.get("system")
        template_kwargs = options.get("chat_template_kwargs") or None
        if is_raw and not (chat or system or template_kwargs):
            chat = False
        encoder = PromptEncoder.as_trained(
            self._text_model.tokenizer, chat, template_kwargs, system, self._text_model.context
        )
        encoder.clock = self._clock
        encoder.system = system or None  # stored runs have taken an empty system message for none
        return encoder


def chat_key(options: Mapping[str, object]) -> str:
    """Return what is equal for the options under which any prompt has the same ids."""
    return repr([options.get(name) for name in CHAT])
