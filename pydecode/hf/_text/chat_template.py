"""A tokenizer's chat template, which gets all that it is given or refuses it."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import get_json_schema

from pydecode._inputs.limits import leaves
from pydecode._inputs.spelling import is_mistral_common
from pydecode.hf._text.control_tokens import ChatText, ControlTokens
from pydecode.hf._text.delivery import delivered
from pydecode.hf._text.messages import DATA_OPTIONS, Messages, readable

Options = Mapping[str, Any]

# These decide the form of the template's result, which has to be a flat list of ids.
_RESERVED_OPTIONS = ("tokenize", "return_dict", "return_tensors", "padding")
# transformers reads these itself.
_OF_TRANSFORMERS = (
    *("add_generation_prompt", "continue_final_message", "chat_template", "truncation"),
    *("max_length", "tokenizer_kwargs", "sanitize_control_tokens"),
)
_NOW = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_THINKS = re.compile(r"think|thought|<\|channel\|>", re.IGNORECASE)


class Chat(NamedTuple):
    """A conversation as its template takes it, with the template's options.

    Mistral's own tokenizer renders no `text`, so for it that is only what the messages say.
    """

    messages: Messages
    options: Options
    text: ChatText
    marked_text: str | None = (
        None  # its text with marks for the messages', if those are to stay text
    )

    @property
    def continues(self) -> bool:
        """Whether the model carries on the last message."""
        return bool(self.options["continue_final_message"])


class _Words(NamedTuple):
    """The `names` of a template's variables, and the `literals` that it can write."""

    names: frozenset[str]
    literals: str


@functools.lru_cache(maxsize=16)
def _words_of(code: str) -> _Words:
    names, literals, previous = set(), [], ""
    for _, kind, text in jinja2.Environment().lex(code):
        if kind == "name" and previous != ".":
            names.add(text)
        elif kind in ("data", "string"):
            literals.append(text)
        previous = text
    return _Words(frozenset(names), "\0".join(literals))


class ChatTemplate:
    """`source` is the template of the call's `options`, or else the tokenizer's."""

    def __init__(self, tokenizer: Any, options: Options) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._is_mistrals = is_mistral_common(tokenizer)  # which checks a chat, and keeps text text
        self.source = options.get("chat_template") or getattr(tokenizer, "chat_template", None)
        self.exists = bool(self.source) or self._is_mistrals

    @functools.cached_property
    def code(self) -> str:
        """The template's code. A tokenizer may have several by name, of which an option picks."""
        own = getattr(self._tokenizer, "chat_template", None)
        named = own if isinstance(own, Mapping) else {}
        if self.source is named or self.source in named:
            return "\n".join(named.values())
        return str(self.source)

    @functools.cached_property
    def _control_tokens(self) -> ControlTokens:
        options = {**self._options, "add_generation_prompt": True, "continue_final_message": False}
        options.pop("sanitize_control_tokens", None)
        literals = _words_of(self.code).literals
        return ControlTokens(self._tokenizer, literals, lambda chat: self._render(chat, options))

    def applied(self, messages: Messages, own: Options, clock: datetime.datetime | None) -> Chat:
        """Render a conversation that has its `own` options, at the time of `clock` if given."""
        options = self._checked({**self._options, **own})
        keeps_text = options.pop("sanitize_control_tokens", True) is not False
        prefilled = messages[-1]["role"] == "assistant" and not options.get("add_generation_prompt")
        continues = options.get("continue_final_message", prefilled)
        if continues and (messages[-1].get("tool_calls") or "function_call" in messages[-1]):
            raise ValueError(
                "the last message would be continued after its content, without its tool call. Add "
                "the tool's result, or pass add_generation_prompt=True in chat_template_kwargs."
            )
        options = {"add_generation_prompt": not continues, **options}
        if clock is not None and self._reads("strftime_now"):
            name, tools = options.get("chat_template"), options.get("tools")
            options["chat_template"] = _at_time(
                self._tokenizer.get_chat_template(name, tools), clock
            )

        trial = options | {"continue_final_message": False}
        render = functools.partial(self._render, options=trial)
        messages = readable(messages, render)
        options["continue_final_message"] = continues
        if self._is_mistrals:
            said = (leaf for leaf in leaves("a prompt", messages) if isinstance(leaf, str))
            return Chat(messages, options, ChatText(list(said)))
        messages, marked_text = delivered(messages, render)
        self._check_data(messages, trial)
        if not keeps_text:
            return Chat(messages, options, ChatText([self._render(messages, options)]))
        text = self._control_tokens.rendered(messages, options, self._render)
        return Chat(messages, options, text, marked_text)

    def ids(self, chat: Chat) -> list[int]:
        """Tokenise a chat. The template writes every special token itself, and none is added."""
        tokenizer, options = self._tokenizer, chat.options
        if self._is_mistrals:
            encoded = tokenizer.apply_chat_template(chat.messages, **options, return_dict=True)
            return list(encoded["input_ids"])
        ids = chat.text.ids(tokenizer, options.get("tokenizer_kwargs") or {})
        if chat.marked_text is not None:
            self._control_tokens.check_turns(ids, chat.marked_text)
        if options.get("truncation"):
            most = options.get("max_length") or tokenizer.model_max_length
            return ids[-most:] if tokenizer.truncation_side == "left" else ids[:most]
        return ids

    def _render(self, messages: Messages, options: Options) -> str:
        return str(self._tokenizer.apply_chat_template(messages, **options, tokenize=False))

    def _reads(self, option: str) -> bool:
        if self._is_mistrals:
            return option in ("tools", "reasoning_effort")
        return option in _words_of(self.code).names

    def _checked(self, options: dict[str, Any]) -> dict[str, Any]:
        """Return the options that can act, and refuse one that asks for something and cannot."""
        acting = {}
        for name, value in options.items():
            if name in _RESERVED_OPTIONS:
                raise ValueError(f"chat_template_kwargs cannot set {name!r}: leave it out.")
            if name in _OF_TRANSFORMERS or self._reads(name):
                acting[name] = value
            elif not asks_nothing(name, value, thinks=bool(_THINKS.search(self.code))):
                raise ValueError(_no_place_for(name))
        if acting.get("tools") and not self._is_mistrals:
            acting["tools"] = [get_json_schema(t) if callable(t) else t for t in acting["tools"]]
        return acting

    def _check_data(self, messages: Messages, options: Options) -> None:
        """Refuse tools or documents that a template names, but leaves out of this chat."""
        for name in DATA_OPTIONS:
            if not options.get(name):
                continue
            text = self._render(messages, options)
            without = None
            with contextlib.suppress(Exception):  # then the template needs them
                without = self._render(messages, {**options, name: None})
            if text == without:
                raise ValueError(_no_place_for(name))


def asks_nothing(name: str, value: Any, *, thinks: bool) -> bool:
    """Say whether an option is met by a template, or a plain text, that does not read it."""
    switches_off = name in ("enable_thinking", "thinking") and value is False
    return value in (None, []) or (switches_off and not thinks)


def _no_place_for(name: str) -> str:
    return (
        f"this chat template has no place for {name}, so the model would not see that. Leave it "
        "out, use a template that reads it, or if it is a row's data, put it in 'metadata'."
    )


def _at_time(template: str, clock: datetime.datetime) -> str:
    """Write a time into a template, which takes only data and so no other clock."""
    return _NOW.sub(lambda call: json.dumps(clock.strftime(call[2]), ensure_ascii=False), template)
