"""A tokenizer's chat template, which gets all that it is given or refuses it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import get_json_schema

from pydecode._inputs.limits import leaves
from pydecode._inputs.tokenizer import Tokenizer, is_mistral_common
from pydecode.hf._text.control_tokens import ChatText, ControlTokens
from pydecode.hf._text.delivery import deliver
from pydecode.hf._text.messages import DATA_OPTIONS, Message, Messages, join_unread_parts

TemplateOptions = Mapping[str, Any]  # the keywords of `apply_chat_template`

# These decide the form of the template's result, which has to be a flat list of ids.
_RESERVED_OPTIONS = ("tokenize", "return_dict", "return_tensors", "padding")
# transformers reads these itself, whatever the template.
_TRANSFORMERS_OPTIONS = (
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
    "sanitize_control_tokens",
)
_MISTRAL_OPTIONS = ("tools", "reasoning_effort")
_STRFTIME_NOW_CALL = re.compile(
    r"""\bstrftime_now\(\s*(?P<quote>["'])(?P<format>[^"'\\]*)(?P=quote)\s*\)"""
)
_SPEAKS_OF_THINKING = re.compile(r"think|thought|<\|channel\|>", re.IGNORECASE)


class Chat(NamedTuple):
    """A rendered conversation.

    Attributes
    ----------
    messages, options
        What the template was given.
    text : ChatText
        What it made of them. mistral-common renders no text, so for it this is what the messages
        say.
    placeholder_text : str or None
        What it makes of placeholders for the messages' texts, if those are to stay text.
    """

    messages: Messages
    options: TemplateOptions
    text: ChatText
    placeholder_text: str | None = None

    @property
    def continues(self) -> bool:
        """Whether the model carries on the last message."""
        return bool(self.options["continue_final_message"])


class _TemplateLexemes(NamedTuple):
    """The `names` of a template's variables, and all the `literals` that it can write."""

    names: frozenset[str]
    literals: str


@functools.lru_cache(maxsize=16)
def _lex(code: str) -> _TemplateLexemes:
    names = set()
    literals = []
    previous = ""
    for _line, kind, text in jinja2.Environment().lex(code):
        is_attribute = previous == "."
        if kind == "name" and not is_attribute:
            names.add(text)
        elif kind in ("data", "string"):
            literals.append(text)
        previous = text
    return _TemplateLexemes(frozenset(names), "\0".join(literals))


class ChatTemplate:
    """The template in a call's `options`, or else the tokenizer's. There may be neither.

    mistral-common has Python in place of a template. That checks a chat, and keeps its text from
    becoming control tokens, by itself.
    """

    def __init__(self, tokenizer: Tokenizer, options: TemplateOptions) -> None:
        self._tokenizer = tokenizer
        self._call_options = options
        self._is_mistral_common = is_mistral_common(tokenizer)
        # Jinja code, a dict of several templates by name, or one of those names.
        self._source = options.get("chat_template") or getattr(tokenizer, "chat_template", None)
        self.exists = bool(self._source) or self._is_mistral_common

    @functools.cached_property
    def code(self) -> str:
        """The template's code. If the tokenizer has several to pick from, that of them all."""
        templates = getattr(self._tokenizer, "chat_template", None)
        if isinstance(templates, Mapping):
            code_of_all = "\n".join(templates.values())
            if self._source is templates or self._source in templates:
                return code_of_all
        return str(self._source)

    def apply(
        self, messages: Messages, prompt_options: TemplateOptions, clock: datetime.datetime | None
    ) -> Chat:
        """Render a conversation that has options of its own, at the time of `clock` if given."""
        options = self._options_that_act({**self._call_options, **prompt_options})
        sanitizes = options.pop("sanitize_control_tokens", True) is not False
        continues = _continues_last_message(messages[-1], options)
        options.setdefault("add_generation_prompt", not continues)
        options["continue_final_message"] = continues
        if clock is not None and self._reads("strftime_now"):
            name = options.get("chat_template")
            code = self._tokenizer.get_chat_template(name, options.get("tools"))
            options["chat_template"] = _with_time(code, clock)

        # What the template leaves out is judged on the whole chat, with its last message uncut.
        trial_options = options | {"continue_final_message": False}
        render_trial = functools.partial(self._render, options=trial_options)
        messages = join_unread_parts(messages, render_trial)
        if self._is_mistral_common:
            texts = [leaf for leaf in leaves("a prompt", messages) if isinstance(leaf, str)]
            return Chat(messages, options, ChatText(texts))
        messages, placeholder_text = deliver(messages, render_trial)
        self._check_data_is_shown(messages, trial_options)

        if not sanitizes:
            return Chat(messages, options, ChatText([self._render(messages, options)]))
        text = self._control_tokens.render_with_breaks(messages, options, self._render)
        return Chat(messages, options, text, placeholder_text)

    def ids(self, chat: Chat) -> list[int]:
        """Tokenise a chat. The template writes every special token itself, and none is added."""
        tokenizer = self._tokenizer
        options = chat.options
        if self._is_mistral_common:
            encoded = tokenizer.apply_chat_template(chat.messages, **options, return_dict=True)
            return list(encoded["input_ids"])
        ids = chat.text.ids(tokenizer, options.get("tokenizer_kwargs") or {})
        if chat.placeholder_text is not None:
            self._control_tokens.check_no_new_turns(ids, chat.placeholder_text)
        if not options.get("truncation"):
            return ids
        max_length = options.get("max_length") or tokenizer.model_max_length
        return ids[-max_length:] if tokenizer.truncation_side == "left" else ids[:max_length]

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        options = dict(self._call_options)
        options.update(add_generation_prompt=True, continue_final_message=False)
        options.pop("sanitize_control_tokens", None)
        render = functools.partial(self._render, options=options)
        return ControlTokens(self._tokenizer, _lex(self.code).literals, render)

    def _render(self, messages: Messages, options: TemplateOptions) -> str:
        return str(self._tokenizer.apply_chat_template(messages, **options, tokenize=False))

    def _reads(self, name: str) -> bool:
        """Say whether the template uses a variable or a function of this name."""
        if self._is_mistral_common:
            return name in _MISTRAL_OPTIONS
        return name in _lex(self.code).names

    def _options_that_act(self, options: TemplateOptions) -> dict[str, Any]:
        """Return the options that can act, and refuse one that asks for something and cannot."""
        acting = {}
        for name, value in options.items():
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}: leave it out.")
            if name in _TRANSFORMERS_OPTIONS or self._reads(name):
                acting[name] = value
                continue
            may_think = _SPEAKS_OF_THINKING.search(self.code) is not None
            if not asks_nothing(name, value, may_think=may_think):
                raise _no_place_for(name)
        if acting.get("tools") and not self._is_mistral_common:
            # As data, the text in a function's docstring can be searched for control tokens.
            acting["tools"] = [
                get_json_schema(tool) if callable(tool) else tool for tool in acting["tools"]
            ]
        return acting

    def _check_data_is_shown(self, messages: Messages, options: TemplateOptions) -> None:
        """Refuse tools or documents that a template names, but leaves out of this chat."""
        names = [name for name in DATA_OPTIONS if options.get(name)]
        if not names:
            return
        text = self._render(messages, options)
        for name in names:
            try:
                text_without = self._render(messages, {**options, name: None})
            except Exception:  # then the template needs them
                continue
            if text_without == text:
                raise _no_place_for(name)


def asks_nothing(name: str, value: object, *, may_think: bool) -> bool:
    """Say whether an option is met by a template, or a plain text, that does not read it."""
    if value in (None, []):
        return True
    switches_thinking_off = name in ("enable_thinking", "thinking") and value is False
    return switches_thinking_off and not may_think


def _continues_last_message(last: Message, options: TemplateOptions) -> bool | str:
    """Say whether the model carries on the last message: by default, if it is the assistant's.

    transformers 5 also takes the name of the field to carry on.
    """
    by_default = last["role"] == "assistant" and not options.get("add_generation_prompt")
    continues: bool | str = options.get("continue_final_message", by_default)
    if continues and (last.get("tool_calls") or "function_call" in last):
        raise ValueError(
            "the last message would be continued after its content, without its tool call. Add "
            "the tool's result, or pass add_generation_prompt=True in chat_template_kwargs."
        )
    return continues


def _no_place_for(name: str) -> ValueError:
    return ValueError(
        f"this chat template has no place for {name}, so the model would not see that. Leave it "
        "out, use a template that reads it, or if it is a row's data, put it in 'metadata'."
    )


def _with_time(code: str, clock: datetime.datetime) -> str:
    """Write a time into a template, which takes only data and so no other clock."""

    def string_literal(call: re.Match[str]) -> str:
        return json.dumps(clock.strftime(call["format"]), ensure_ascii=False)

    return _STRFTIME_NOW_CALL.sub(string_literal, code)
