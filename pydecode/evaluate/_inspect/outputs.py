"""An engine's generations, as Inspect's choices."""

import uuid
from collections.abc import Sequence

from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    Content,
    ContentReasoning,
    ContentText,
    Logprob,
    Logprobs,
    ModelUsage,
    StopReason,
    TopLogprob,
)
from inspect_ai.tool import ToolCall

from pydecode._inputs.spelling import TokenBytes, encode_bare
from pydecode._inputs.tokenizer import Tokenizer
from pydecode.evaluate._inspect.call_forms import ReadReply
from pydecode.results import Generation

# Any other finish reason is "stop".
_CUT_SHORT: dict[str, StopReason] = {
    "length": "max_tokens",
    "context": "model_length",
    "repetition": "max_tokens",
}


def best_generations(generations: list[Generation], count: int) -> list[Generation]:
    """Return all, or if they are too many, those with the highest logprob for each token."""
    if len(generations) <= count:
        return generations

    def mean_logprob(generation: Generation) -> float:
        return (generation.logprob or 0.0) / max(len(generation.tokens), 1)

    return sorted(generations, key=mean_logprob, reverse=True)[:count]


class OutputWriter:
    """Writes the parts of an output, with a tokenizer's text for each token."""

    def __init__(self, model_name: str, tokenizer: Tokenizer) -> None:
        self._model_name = model_name
        self._tokenizer = tokenizer
        self._token_bytes = TokenBytes(tokenizer)

    def choice(self, generation: Generation, reply: ReadReply) -> ChatCompletionChoice:
        """Return the choice of a generation, whose reply has been read for tool calls."""
        text = self._without_special_tokens(reply.text, generation)
        content: str | list[Content] = text
        if generation.thinking:
            thinking = self._without_special_tokens(generation.thinking, generation)
            content = [ContentReasoning(reasoning=thinking), ContentText(text=text)]
        calls = [
            ToolCall(f"call_{uuid.uuid4().hex}", call.name, call.arguments, call.error)
            for call in reply.calls
        ]
        message = ChatMessageAssistant(
            content=content, tool_calls=calls or None, model=self._model_name, source="generate"
        )
        ended: StopReason = "tool_calls" if calls else "stop"
        stop_reason = _CUT_SHORT.get(generation.finish_reason, ended)
        return ChatCompletionChoice(message=message, stop_reason=stop_reason)

    def logprobs(
        self,
        before: Sequence[int],
        tokens: Sequence[int],
        logprobs: Sequence[float],
        tops: Sequence[dict[int, float]] | None = None,
    ) -> Logprobs:
        """Return the logprobs of some tokens, which carry on the text of the tokens `before`."""
        # A token's text can depend on the last token before it that is not special.
        previous = self._token_bytes.last_plain(before, len(before))
        content = []
        for step, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            entry = Logprob(**self._spelt(token, logprob, previous).model_dump())
            if tops is not None:
                entry.top_logprobs = [self._spelt(*top, previous) for top in tops[step].items()]
            content.append(entry)
            if token not in self._token_bytes.special:
                previous = token
        return Logprobs(content=content)

    def usage(self, prompt_length: int, generations: Sequence[Generation]) -> ModelUsage:
        """Count the tokens of a call.

        All of the prompt counts. What the KV cache had of it depends on timing, and must not
        decide when a sample reaches its token limit.
        """
        output_tokens = sum(len(generation.tokens) for generation in generations)
        thinking_lengths = [
            min(len(encode_bare(self._tokenizer, generation.thinking)), len(generation.tokens))
            for generation in generations
            if generation.thinking
        ]
        return ModelUsage(
            input_tokens=prompt_length,
            output_tokens=output_tokens,
            total_tokens=prompt_length + output_tokens,
            reasoning_tokens=sum(thinking_lengths) if thinking_lengths else None,
        )

    def _spelt(self, token: int, logprob: float, previous: int | None) -> TopLogprob:
        piece = self._token_bytes.at([token], 0, previous)
        return TopLogprob(token=piece.decode(errors="replace"), logprob=logprob, bytes=list(piece))

    def _without_special_tokens(self, text: str, generation: Generation) -> str:
        for token in sorted(self._token_bytes.special.intersection(generation.tokens)):
            text = text.replace(self._token_bytes.within_text(token).decode(), "")
        return text
