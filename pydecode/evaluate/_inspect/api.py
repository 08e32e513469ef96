"""The provider as Inspect sees it."""

import asyncio
from typing import Any

from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    ModelAPI,
    ModelCall,
    ModelInfo,
    ModelOutput,
    set_model_info,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from pydecode._imports import needs_extra
from pydecode._inputs.spelling import encode_bare

with needs_extra("inspect", "pydecode's provider for Inspect", "torch", "transformers"):
    from pydecode.evaluate._inspect.loading import ModelArgs
    from pydecode.evaluate._inspect.responder import Responder

DEFAULT_MAX_TOKENS = 2048  # as with Inspect's own provider for transformers
# The engine holds back the calls that its KV cache has no room for, so these need not be few.
DEFAULT_MAX_CONNECTIONS = 64
# Inspect makes a provider with this key only to learn its model's name.
_LOOKUP_KEY = "__model_info_lookup__"


class PydecodeAPI(ModelAPI):
    """A transformers model in this process, whose calls share one batch and one KV cache."""

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        **model_args: Any,
    ) -> None:
        super().__init__(model_name, base_url, api_key, ["HF_TOKEN"], config or GenerateConfig())
        self._responder: Responder | None = None
        self._batch_size: int | None = None
        if api_key == _LOOKUP_KEY:
            return
        args = ModelArgs.read(model_name, self.api_key, model_args)
        self._batch_size = args.engine.get("batch_size")
        self._responder = Responder(model_name, args)
        if base_url is not None:
            self._responder.warn("base_url has no effect, as the model runs in this process.")
        context = self._responder.text_model.context
        if context is not None:
            set_model_info(self.input_tokens_name(), ModelInfo(context_length=context))

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> tuple[ModelOutput, ModelCall]:
        """Return the model's next message. Cancelling the call frees its rows."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(
                "the pydecode provider runs only on asyncio. Unset INSPECT_ASYNC_BACKEND."
            ) from None
        return await self._loaded().respond(input, tools, tool_choice, config)

    async def tokenize(self, text: str) -> list[int]:
        """Return the ids of a text, with no special token added."""
        return encode_bare(self._loaded().text_model.tokenizer, text)

    async def count_text_tokens(self, text: str) -> int:
        """Count with the model's own tokenizer. Inspect would download another, and estimate."""
        return len(await self.tokenize(text))

    def input_tokens_name(self) -> str:
        """Return the name under which Inspect finds the context length, as compaction needs.

        It is not the model's own name, under which a user may have registered other facts.
        """
        return f"{self.model_name} as pydecode loaded it"

    def max_tokens_for_config(self, config: GenerateConfig) -> int:
        """Return the default length limit, which leaves room for a reply after the thinking."""
        stored = self._loaded().text_model.defaults.stored or {}
        limit = int(stored.get("max_new_tokens", DEFAULT_MAX_TOKENS))
        return limit + (config.reasoning_tokens or 0)

    def max_connections(self) -> int:
        """Return how many calls may be under way, where Inspect does not adapt that itself."""
        return max(self._batch_size or 0, DEFAULT_MAX_CONNECTIONS)

    def connection_key(self) -> str:
        """Give each model its own limit on connections."""
        return self.model_name

    def collapse_user_messages(self) -> bool:
        """Have them joined, as many chat templates demand that the roles take turns."""
        return True

    def collapse_system_messages(self) -> bool:
        """Have them joined, as many chat templates take only one."""
        return True

    def close(self) -> None:
        """End the model's calls, and let go of its weights and its KV cache."""
        responder, self._responder = self._responder, None
        if responder is not None:
            responder.close()

    async def aclose(self) -> None:
        """Do `close`, while other tasks go on."""
        await asyncio.to_thread(self.close)

    def _loaded(self) -> Responder:
        if self._responder is None:
            raise RuntimeError(f"pydecode/{self.model_name} is closed. Call get_model again.")
        return self._responder
