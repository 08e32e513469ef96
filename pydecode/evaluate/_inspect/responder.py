"""A loaded model that answers Inspect's calls."""

import asyncio
import logging
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    Logprobs,
    ModelCall,
    ModelOutput,
    ModelUsage,
)
from inspect_ai.tool import ToolChoice, ToolFunction, ToolInfo

from pydecode._engine.thinking_tokens import ThinkingTokens
from pydecode._inputs.call_options import OPTIONS, one_grammar
from pydecode.evaluate._inspect import settings
from pydecode.evaluate._inspect.call_forms import ReadReply
from pydecode.evaluate._inspect.chats import ChatPrompt, ChatWriter
from pydecode.evaluate._inspect.loading import ModelArgs
from pydecode.evaluate._inspect.noise import CallStreams, current_epoch
from pydecode.evaluate._inspect.outputs import OutputWriter, best_generations
from pydecode.evaluate._inspect.tools import ToolSpecs, ToolUse, read_under_grammar, tool_spec
from pydecode.hf import Engine
from pydecode.hf._text.calls import TextModel
from pydecode.results import Generation

# Inspect shows a logger's warnings in its display, and keeps them in the sample's transcript.
_LOGGER = logging.getLogger("pydecode")


class Responder:
    """A model on an engine of its own, which all the samples' calls share.

    Attributes
    ----------
    text_model : TextModel
        What is known of the model and its tokenizer. Only the engine runs it.
    """

    def __init__(self, model_name: str, args: ModelArgs) -> None:
        model, tokenizer, draft = args.load()
        self.text_model = TextModel(model, tokenizer)
        self._engine = Engine(model, tokenizer, draft=draft, **args.engine)
        self._model_name = model_name
        self._args = args
        self._outputs = OutputWriter(model_name, tokenizer)
        self._streams = CallStreams()
        self._writers: dict[str | None, ChatWriter] = {}  # by the template that a call names
        self._has_thinking_markers = bool(ThinkingTokens(tokenizer).markers)
        self._warnings: set[str] = set()

    def close(self) -> None:
        """End the engine's calls, and free its KV cache."""
        self._engine.close()

    def warn(self, message: str) -> None:
        """Give a warning, unless this model has given it before."""
        if message not in self._warnings:
            self._warnings.add(message)
            _LOGGER.warning("pydecode/%s: %s", self._model_name, message)

    async def respond(
        self,
        messages: list[ChatMessage],
        tool_infos: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> tuple[ModelOutput, ModelCall]:
        """Return the model's next message, and a record of what the engine was asked."""
        keywords = settings.call_keywords(config, self._args.settings, self.warn)
        template_options = keywords.pop("chat_template_kwargs")
        writer = self._writer(template_options.get("chat_template"))
        if config.reasoning_effort is not None:
            effort = settings.effort_options(
                config.reasoning_effort, writer.takes_option, self.warn
            )
            of_extra_body = (config.extra_body or {}).get("chat_template_kwargs") or {}
            template_options = template_options | effort | of_extra_body
        tools = _tools_on_offer(tool_infos, tool_choice)
        prompt = writer.write(messages, tools, template_options)
        if tools:
            keywords |= self._tool_keywords(keywords, writer.tool_use, tools, tool_choice)
        keywords |= self._prompt_keywords(keywords, prompt)
        keywords |= self._thinking_keywords(keywords, config)
        self._warn_of_equal_draws(keywords)

        ids = prompt.encoded.ids
        request = {"messages": prompt.content, **keywords}
        context = self.text_model.context
        if context is not None and len(ids) > context:
            return self._too_long(len(ids), context), ModelCall.create(request, response={})
        [generations] = await self._engine.acomplete([prompt.content], **keywords)

        choices = []
        for generation in best_generations(generations, settings.num_choices(config)):
            if not tools:
                reply = ReadReply(generation.reply or "", [])
            elif "json_schema" in keywords:
                may_answer = tool_choice == "auto"
                reply = read_under_grammar(generation.reply or "", tools, may_answer=may_answer)
            else:
                reply = writer.tool_use.read(generation, ids, tools)
            if config.parallel_tool_calls is False:
                reply = reply._replace(calls=reply.calls[:1])
            choice = self._outputs.choice(generation, reply)
            if settings.reports_logprobs(config):
                choice.logprobs = self._logprobs(prompt, generation)
            choices.append(choice)
        if config.prompt_logprobs:
            prompt_logprobs = await self.score_prompt(ids)
            for choice in choices:
                choice.prompt_logprobs = prompt_logprobs

        usage = self._outputs.usage(len(ids), generations)
        output = ModelOutput(model=self._model_name, choices=choices, usage=usage)
        response = [
            {"text": result.text, "tokens": result.tokens, "finish_reason": result.finish_reason}
            for result in generations
        ]
        return output, ModelCall.create(request, {"generations": response})

    def _writer(self, template: str | None) -> ChatWriter:
        if template not in self._writers:
            self._writers[template] = ChatWriter(
                self.text_model.tokenizer,
                self.text_model.defaults.eos,
                template,
                use_template=self._args.use_chat_template,
            )
        return self._writers[template]

    def _tool_keywords(
        self, keywords: dict[str, Any], tool_use: ToolUse, tools: ToolSpecs, choice: ToolChoice
    ) -> dict[str, Any]:
        """Return the keywords that let a reply's calls be read, or that force one."""
        if tool_use.shows_tools and not tool_use.is_native:
            self.warn(
                "this model's own form of tool calls cannot be read, so it is asked for JSON "
                "within <tool_call>. A response_template on its tokenizer would describe its own."
            )
        grammar = one_grammar(keywords)
        if grammar is None and choice == "auto":
            return {"skip_special_tokens": False}  # some forms mark a call with them
        if grammar not in (None, "json_schema"):
            raise ValueError(
                f"{grammar} leaves no room for a tool call. Leave it out, or pass "
                "tool_choice='none'."
            )
        answer = None
        if choice == "auto":
            answer = OPTIONS["json_schema"].check(keywords["json_schema"])
        return {"json_schema": tool_use.grammar(tools, answer)}

    def _prompt_keywords(self, keywords: dict[str, Any], prompt: ChatPrompt) -> dict[str, Any]:
        """Return the keywords that follow from the prompt."""
        of_prompt: dict[str, Any] = {}
        if prompt.template_options:
            of_prompt["chat_template_kwargs"] = prompt.template_options
        if prompt.stop:
            of_prompt["stop"] = [*self.text_model.stops(keywords.get("stop")), *prompt.stop]
        if "seed" in keywords:
            of_prompt["stream"] = self._streams.next(prompt.encoded.ids)
        return of_prompt

    def _thinking_keywords(
        self, keywords: dict[str, Any], config: GenerateConfig
    ) -> dict[str, Any]:
        if config.reasoning_tokens is None or "thinking_budget" in (config.extra_body or {}):
            return {}
        names_markers = "thinking_end" in keywords or "thinking_end_ids" in keywords
        if self._has_thinking_markers or names_markers:
            return {"thinking_budget": config.reasoning_tokens}
        self.warn(
            "reasoning_tokens has no effect, as the tokenizer has no thinking markers. If the "
            "model thinks, give thinking_start and thinking_end as model args."
        )
        return {}

    def _warn_of_equal_draws(self, keywords: dict[str, Any]) -> None:
        is_left_to_the_model = keywords.keys().isdisjoint(("do_sample", "num_beams"))
        has_several_draws = current_epoch() > 1 or keywords["num_return_sequences"] > 1
        if not has_several_draws or not is_left_to_the_model:
            return
        if not self.text_model.defaults.should_sample(None, keywords):
            self.warn(
                "this model's generation config does not sample, so all epochs and choices have "
                "the same text. Pass a temperature."
            )

    def _too_long(self, length: int, context: int) -> ModelOutput:
        message = f"The prompt has {length} tokens, but the model's context holds {context}."
        output = ModelOutput.from_content(self._model_name, "", "model_length", error=message)
        output.usage = ModelUsage()
        output.input_context_tokens = length
        return output

    def _logprobs(self, prompt: ChatPrompt, generation: Generation) -> Logprobs:
        continues = prompt.encoded.continues and not self._is_encoder_decoder()
        before = prompt.encoded.ids if continues else []
        logprobs = generation.logprobs or []
        return self._outputs.logprobs(before, generation.tokens, logprobs, generation.top_logprobs)

    async def score_prompt(self, ids: list[int]) -> Logprobs:
        """Return the logprob of each of the prompt's tokens but the first, which has none."""
        if self._is_encoder_decoder():
            raise ValueError("an encoder-decoder model has no prompt_logprobs. Leave them out.")
        if len(ids) < 2:
            return Logprobs(content=[])
        [score] = await asyncio.to_thread(self._engine.score, [ids[:1]], [ids[1:]])
        return self._outputs.logprobs(ids[:1], score.tokens, score.logprobs)

    def _is_encoder_decoder(self) -> bool:
        lead = self.text_model.lead
        return lead is not None and lead._architecture.is_encoder_decoder


def _tools_on_offer(tools: list[ToolInfo], choice: ToolChoice) -> ToolSpecs:
    if choice == "none":
        return []
    if isinstance(choice, ToolFunction):
        tools = [tool for tool in tools if tool.name == choice.name]
    return [
        tool_spec(
            tool.name, tool.description, tool.parameters.model_dump(mode="json", exclude_none=True)
        )
        for tool in tools
    ]
