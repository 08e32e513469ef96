"""Inspect's messages and tools, as the prompt that an engine takes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from inspect_ai.model import (
    ChatMessage,
    ChatMessageAssistant,
    ChatMessageTool,
    ContentReasoning,
    ContentText,
)

from pydecode._inputs.tokenizer import Tokenizer
from pydecode.evaluate._inspect import tools as tool_text
from pydecode.evaluate._inspect.tools import ToolSpecs, ToolUse
from pydecode.hf._text.prompts import Content, EncodedPrompt, PromptEncoder

_Turns = list[dict[str, Any]]

# The keys under which templates look for a message's thinking.
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")
# A model with no template would go on to write the user's next turn.
_TRANSCRIPT_STOP = "\nuser:"


class ChatPrompt(NamedTuple):
    """A conversation as the engine takes it.

    Attributes
    ----------
    content : str, or list of dict
    template_options : dict
        The ``chat_template_kwargs`` that go with it.
    encoded : EncodedPrompt
        The tokens that the model will read.
    stop : list of str
        What ends the model's turn, beside its EOS.
    """

    content: Content
    template_options: dict[str, Any]
    encoded: EncodedPrompt
    stop: list[str]


class ChatWriter:
    """Writes conversations for one chat template: this one, or else the tokenizer's, if any."""

    def __init__(
        self, tokenizer: Tokenizer, eos: Sequence[int], template: str | None, *, use_template: bool
    ) -> None:
        options = {} if template is None else {"chat_template": template}
        self._encoder = PromptEncoder(tokenizer, chat=False, options=options)
        self._has_template = use_template and self._encoder.template.exists
        self.tool_use = ToolUse(self._encoder if self._has_template else None, eos)
        code = self._encoder.template.code if self._has_template else ""
        self._thinking_keys = [key for key in _THINKING_KEYS if re.search(rf"[.'\"]{key}\b", code)]

    def takes_option(self, name: str) -> bool:
        """Say whether the template reads an option."""
        return self._has_template and self._encoder.template._reads(name)

    def write(
        self, messages: Sequence[ChatMessage], tools: ToolSpecs, options: Mapping[str, Any]
    ) -> ChatPrompt:
        """Return the prompt of a conversation, in which the model sees its tools and its calls."""
        turns = self._turns(messages)
        options = dict(options)
        if tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            tool_use = self.tool_use
            if not tool_use.is_native or not (tools or tool_use.shows_calls_without_tools):
                turns = self._with_tools_as_text(turns, tools)
            else:
                options["tools"] = list(tools) or None
                if not tool_use.shows_parallel_calls:
                    turns = _with_one_call_a_turn(turns)
                if tool_use.calls_on_a_channel:
                    turns = [_with_no_reply_beside_calls(turn) for turn in turns]

        if self._has_template:
            encoded = self._encoder.encode(turns, "the conversation", **options)
            return ChatPrompt(turns, options, encoded, stop=[])
        is_lone_question = len(turns) == 1 and turns[0]["role"] == "user"
        text = turns[0]["content"] if is_lone_question else _transcript(turns)
        encoded = self._encoder.encode(text, "the conversation", **options)
        return ChatPrompt(text, {}, encoded, stop=[] if is_lone_question else [_TRANSCRIPT_STOP])

    def _turns(self, messages: Sequence[ChatMessage]) -> _Turns:
        """Return messages in the form that chat templates take."""
        turns: _Turns = []
        call_numbers = itertools.count(1)
        calls_by_id: dict[str | None, dict[str, Any]] = {}  # by Inspect's id
        for message in messages:
            text, thinking = _text_and_thinking(message)
            turn: dict[str, Any] = {"role": message.role, "content": text}
            if thinking:
                turn.update(dict.fromkeys(self._thinking_keys, thinking))
            if isinstance(message, ChatMessageAssistant):
                for call in message.tool_calls or ():
                    spec = tool_text.call_spec(next(call_numbers), call.function, call.arguments)
                    calls_by_id[call.id] = spec
                    turn.setdefault("tool_calls", []).append(spec)
            elif isinstance(message, ChatMessageTool):
                if message.error is not None:
                    turn["content"] = f"Error: {message.error.message}"
                if message.tool_call_id in calls_by_id:
                    spec = calls_by_id[message.tool_call_id]
                    turn.update(tool_call_id=spec["id"], name=spec["function"]["name"])
            turns.append(turn)
        return turns

    def _with_tools_as_text(self, turns: _Turns, tools: ToolSpecs) -> _Turns:
        """Write tools, calls and results into the text of the roles that every template has."""
        plain_turns: _Turns = []
        for role, group in itertools.groupby(turns, key=lambda turn: turn["role"]):
            if role == "tool":
                results = tool_text.results_as_text([turn["content"] for turn in group])
                plain_turns.append({"role": "user", "content": results})
            else:
                plain_turns += map(_with_calls_as_text, group)
        if tools:
            role = "system" if self.tool_use.shows_system else "user"
            after_system = 1 if plain_turns and plain_turns[0]["role"] == "system" else 0
            told = {"role": role, "content": tool_text.instructions(tools)}
            plain_turns.insert(after_system, told)
        # Many templates demand that the roles take turns.
        joined: _Turns = []
        for turn in plain_turns:
            if joined and joined[-1]["role"] == turn["role"] != "assistant":
                joined[-1]["content"] += f"\n\n{turn['content']}"
            else:
                joined.append(turn)
        return joined


def _text_and_thinking(message: ChatMessage) -> tuple[str, str]:
    if isinstance(message.content, str):
        return message.content, ""
    texts, thoughts = [], []
    for part in message.content:
        if isinstance(part, ContentText):
            texts.append(part.text)
        elif isinstance(part, ContentReasoning):
            thoughts.append((part.summary or "") if part.redacted else part.reasoning)
        else:
            raise ValueError(
                f"the pydecode provider reads only text, but a message of the {message.role} has "
                f"content of the type {part.type!r}. Leave it out, or use another provider."
            )
    return "\n".join(texts), "\n".join(filter(None, thoughts))


def _with_calls_as_text(turn: Mapping[str, Any]) -> dict[str, Any]:
    plain_turn = dict(turn)
    calls = [tool_text.call_as_text(call) for call in plain_turn.pop("tool_calls", ())]
    plain_turn["content"] = "\n".join(filter(None, [turn["content"], *calls]))
    return plain_turn


def _with_one_call_a_turn(turns: _Turns) -> _Turns:
    """Give each call after a message's first a message of its own, just before its result."""
    split: _Turns = []
    waiting: dict[str, dict[str, Any]] = {}  # by id
    for turn in turns:
        if turn["role"] != "tool":  # so those that still wait have no result
            split += [_turn_of_call(call) for call in waiting.values()]
            waiting = {call["id"]: call for call in turn.get("tool_calls", ())[1:]}
        elif turn.get("tool_call_id") in waiting:
            split.append(_turn_of_call(waiting.pop(turn["tool_call_id"])))
        is_parallel = len(turn.get("tool_calls", ())) > 1
        split.append({**turn, "tool_calls": turn["tool_calls"][:1]} if is_parallel else turn)
    return split + [_turn_of_call(call) for call in waiting.values()]


def _with_no_reply_beside_calls(turn: dict[str, Any]) -> dict[str, Any]:
    """Join the words beside a call to its thinking, for a template that has one place for both."""
    if "tool_calls" not in turn or "thinking" not in turn or not turn["content"]:
        return turn
    return {**turn, "thinking": f"{turn['thinking']}\n\n{turn['content']}", "content": ""}


def _turn_of_call(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _transcript(turns: _Turns) -> str:
    """Return a conversation as plain text, which ends in the assistant's turn."""
    lines = [f"{turn['role']}: {turn['content']}" for turn in turns]
    if not turns or turns[-1]["role"] != "assistant":
        lines.append("assistant:")
    return "\n".join(lines)
