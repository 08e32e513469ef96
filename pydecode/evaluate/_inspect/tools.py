"""How a model is shown tools, and how its calls are read back or forced.

No model's name decides this. The chat template is given a call to write, and the reader that gets
that call back is the model's.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydecode._engine.constraints.grammar import check_grammar
from pydecode._inputs.spelling import decode_verbatim
from pydecode.evaluate._inspect import call_forms
from pydecode.evaluate._inspect.call_forms import Parameters, Reader, ReadReply, Schema, WrittenCall
from pydecode.hf._text.messages import Messages
from pydecode.hf._text.prompts import PromptEncoder
from pydecode.hf._text.tool_calls import function_of
from pydecode.results import Generation

ToolSpecs = Sequence[Mapping[str, Any]]  # as chat templates take them


def tool_spec(name: str, description: str, parameters: Schema) -> dict[str, Any]:
    """Return a tool as chat templates take it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def call_spec(number: int, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call as chat templates take it.

    Its id comes from its place in the chat, so that a prompt holds nothing random. It has the nine
    letters and digits that Mistral's templates demand.
    """
    function = {"name": name, "arguments": arguments}
    return {"id": f"call{number:05d}", "type": "function", "function": function}


_TRIAL_CALL = WrittenCall("look_up", {"word": "tree", "count": 2})
_TRIAL_PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "description": "The word."},
        "count": {"type": "integer", "description": "How many meanings."},
    },
    "required": ["word", "count"],
}
_TRIAL_TOOLS = [tool_spec(_TRIAL_CALL.name, "Look up a word.", _TRIAL_PARAMETERS)]


def _trial_chat(num_calls: int) -> Messages:
    """Return a question, and after it so many calls in one message, with their results."""
    chat: Messages = [{"role": "user", "content": "What is a tree?"}]
    calls = [call_spec(n + 1, _TRIAL_CALL.name, _TRIAL_CALL.arguments) for n in range(num_calls)]
    if calls:
        chat.append({"role": "assistant", "content": "", "tool_calls": calls})
    for call in calls:
        result = {"role": "tool", "content": "A plant.", "name": _TRIAL_CALL.name}
        chat.append({**result, "tool_call_id": call["id"]})
    return chat


class ToolUse:
    """What a chat template does with tools. Each fact is found when it is first needed.

    `encoder` has the template, or is None for a model that takes plain text.
    """

    def __init__(self, encoder: PromptEncoder | None, eos: Sequence[int]) -> None:
        self._encoder = encoder
        self._eos = frozenset(eos)

    @property
    def is_native(self) -> bool:
        """Whether the template shows tools, calls and results, in a form that can be read."""
        return self._tokenizer_reads or self._native_reader is not None

    @property
    def calls_on_a_channel(self) -> bool:
        """Whether a call is a message of its own, after the thinking and with no reply."""
        return self._native_reader is call_forms.read_harmony

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether the template has a place for tools, whatever it does with calls."""
        return self._ids(_trial_chat(0), tools=_TRIAL_TOOLS) is not None

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        """Whether the template takes several calls in one message."""
        return self._ids(_trial_chat(2), tools=_TRIAL_TOOLS) is not None

    @functools.cached_property
    def shows_calls_without_tools(self) -> bool:
        """Whether the template shows earlier calls once no tool is on offer."""
        return self._ids(_trial_chat(1)) is not None

    @functools.cached_property
    def shows_system(self) -> bool:
        """Whether a chat can begin with a system message."""
        chat = [{"role": "system", "content": "Be brief."}, *_trial_chat(0)]
        return self._encoder is None or self._ids(chat) is not None

    def read(self, generation: Generation, prompt: list[int], tools: ToolSpecs) -> ReadReply:
        """Read the calls in a generation whose text has its special tokens."""
        reply = generation.reply or ""
        if self._tokenizer_reads:
            return self._read_by_tokenizer(generation, prompt, tools)
        reader = self._native_reader or call_forms.read_hermes
        if self.calls_on_a_channel:
            return ReadReply(reply, reader(generation.text or "", _parameters(tools)).calls)
        return reader(reply, _parameters(tools))

    def _read_by_tokenizer(
        self, generation: Generation, prompt: list[int], tools: ToolSpecs
    ) -> ReadReply:
        reply = generation.reply or ""
        try:
            text, calls = self._parsed_by_tokenizer(generation.text or "", prompt, tools)
        except Exception as error:  # each of its parsers has errors of its own
            return ReadReply("", [call_forms.malformed(reply or generation.text or "", error)])
        if not calls:
            return ReadReply(reply, [])
        if generation.finish_reason in ("length", "context"):
            # The tokenizer closes an open call, whose last arguments would then be missing.
            cut = call_forms.malformed(reply, "it was cut off by the length limit")
            calls[-1] = cut._replace(name=calls[-1].name)
        return ReadReply(text, calls)

    def grammar(self, tools: ToolSpecs, answer: Schema | None) -> Schema:
        """Return the schema of a reply that is one call as bare JSON, or else is an `answer`."""
        is_bare_already = self._native_reader is call_forms.read_bare_json
        arguments_key = "parameters" if is_bare_already else "arguments"
        # An $id keeps the $refs in each part pointing within that part.
        branches: list[Schema] = [] if answer is None else [{"$id": "answer", **answer}]
        for number, (name, parameters) in enumerate(_parameters(tools).items()):
            arguments = {"$id": f"tool{number}", **_followed_by_a_grammar(parameters)}
            branches.append(
                {
                    "type": "object",
                    "properties": {"name": {"const": name}, arguments_key: arguments},
                    "required": ["name", arguments_key],
                    "additionalProperties": False,
                }
            )
        layout = {key: value for key, value in (answer or {}).items() if key == "x-guidance"}
        return {"anyOf": branches, **layout}

    @functools.cached_property
    def _trial(self) -> tuple[list[int], str] | None:
        """A prompt, and the reply in which the template calls a tool. None if it has none."""
        prompt = self._ids(_trial_chat(0), tools=_TRIAL_TOOLS)
        whole = self._ids(_trial_chat(1), tools=_TRIAL_TOOLS)
        if self._encoder is None or prompt is None or whole is None:
            return None
        start = 0
        while start < min(len(prompt), len(whole)) and prompt[start] == whole[start]:
            start += 1
        # The prompt may end in <think> where the call has <tool_call>, and share a token of it.
        tokenizer = self._encoder.tokenizer
        while 0 < start < len(prompt):
            last = decode_verbatim(tokenizer, [prompt[start - 1]])
            if last.isspace() or last.endswith((">", "]")):
                break
            start -= 1
        end = start
        while end < len(whole) and whole[end] not in self._eos:
            end += 1
        return whole[:start], decode_verbatim(tokenizer, whole[start:end])

    @functools.cached_property
    def _native_reader(self) -> Reader | None:
        if self._trial is None:
            return None
        _, reply = self._trial
        for reader in call_forms.READERS:
            if reader(reply, _parameters(_TRIAL_TOOLS)).calls[:1] == [_TRIAL_CALL]:
                return reader
        return None

    @functools.cached_property
    def _tokenizer_reads(self) -> bool:
        """Whether the tokenizer has a ``response_template`` that fits this chat template."""
        if self._trial is None:
            return False
        prompt, reply = self._trial
        try:
            return self._parsed_by_tokenizer(reply, prompt, _TRIAL_TOOLS).calls[:1] == [_TRIAL_CALL]
        except Exception:  # most have none, and transformers 4 lacks the method
            return False

    def _parsed_by_tokenizer(self, text: str, prompt: list[int], tools: ToolSpecs) -> ReadReply:
        assert self._encoder is not None
        tokenizer: Any = self._encoder.tokenizer
        prefix = decode_verbatim(tokenizer, prompt)
        message = tokenizer.parse_response(text, prefix=prefix, tools=list(tools))
        calls = [call_forms.call_of(function_of(call)) for call in message.get("tool_calls", ())]
        return ReadReply(message.get("content") or "", calls)

    def _ids(self, chat: Messages, **options: object) -> list[int] | None:
        """Return the tokens of a chat, or None if the template refuses or leaves out any of it."""
        if self._encoder is None:
            return None
        try:
            return self._encoder.encode(chat, "a trial chat", **options).ids
        except Exception:  # a template can raise anything
            return None


def read_under_grammar(reply: str, tools: ToolSpecs, *, may_answer: bool) -> ReadReply:
    """Read a reply that `ToolUse.grammar` bound."""
    parameters = _parameters(tools)
    as_call = call_forms.read_bare_json(reply, parameters)
    if as_call.calls and as_call.calls[0].name in parameters:
        return as_call
    if may_answer or not reply:
        return ReadReply(reply, [])
    return ReadReply("", [call_forms.malformed(reply, "it was cut off")])


def instructions(tools: ToolSpecs) -> str:
    """Return what tells a model of its tools, where the template does not.

    Small models copy the example, so it has the names of a real tool and of its parameters.
    """
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    first = tools[0]["function"]
    required = first["parameters"].get("required", ())
    blanks = ", ".join(f'"{name}": <value of {name}>' for name in required)
    return (
        f"You have access to the following tools:\n<tools>\n{functions}\n</tools>\n\n"
        "When a tool can help, reply with only a call in this format:\n"
        f'<tool_call>\n{{"name": "{first["name"]}", "arguments": {{{blanks}}}}}\n</tool_call>'
    )


def call_as_text(call: Mapping[str, Any]) -> str:
    """Return a call in the form that the `instructions` ask for."""
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"


def results_as_text(results: Sequence[str]) -> str:
    """Return the results of a message's calls, as the user passes them on.

    Small models copy any tags around a result, and without the last sentence they call again.
    """
    told = "".join(f"The tool's result is:\n{result}\n\n" for result in results)
    return f"{told}Unless you need more, tell me the answer in words."


def _parameters(tools: ToolSpecs) -> Parameters:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}


def _followed_by_a_grammar(parameters: Schema) -> Schema:
    """Return a tool's schema, or any object if no grammar follows it. Inspect checks each call."""
    try:
        check_grammar({"json_schema": parameters})
    except ValueError:
        return {"type": "object"}
    return parameters
