"""Inspect's models, on a model and a tokenizer that a test has made."""

import asyncio
from unittest import mock

import pytest

pytest.importorskip("inspect_ai")
pytest.importorskip("transformers")

from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.tool import ToolInfo, ToolParams

from pydecode.evaluate import inspect_provider  # noqa: F401  (it registers the provider)
from pydecode.evaluate._inspect import loading
from tests.hf.chats import Reciter, tokenizer_with

ADD = ToolInfo(
    name="add",
    description="Add two numbers.",
    parameters=ToolParams(
        properties={"x": {"type": "integer"}, "note": {"type": "string"}}, required=["x"]
    ),
)
CLOCK = ToolInfo(name="clock", description="Tell the time.")


def provider_of(model, tokenizer, **model_args):
    with mock.patch.object(loading, "load_named_model", return_value=(model, tokenizer)):
        return get_model("pydecode/made", memoize=False, **model_args)


def generate(provider, messages="Hi", tools=(), tool_choice=None, **config):
    return asyncio.run(provider.generate(messages, tools, tool_choice, GenerateConfig(**config)))


class Scripted:
    """A provider whose model says `script`, if it may."""

    def __init__(self, script, tokenizer=None, **model_args):
        self.tokenizer = tokenizer_with() if tokenizer is None else tokenizer
        self.model = Reciter(self.tokenizer, script)
        self.provider = provider_of(self.model, self.tokenizer, **model_args)

    def __call__(self, *arguments, **config):
        return generate(self.provider, *arguments, **{"max_tokens": 400, **config})

    @property
    def prompt(self):
        """The text of the last prompt that the model read."""
        return self.tokenizer.decode(self.model.prompts[-1])


def calls_of(output):
    calls = output.message.tool_calls or []
    assert [call.parse_error for call in calls] == [None] * len(calls)
    return [(call.function, call.arguments) for call in calls]
