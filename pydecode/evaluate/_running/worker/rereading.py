"""Whether the model would read the prompts of stored records today as it did then."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydecode._engine.constraints.reply_grammar import ReplyGrammar
from pydecode._engine.request import Request
from pydecode._inputs.call_options import laid_over
from pydecode.evaluate._records.schema import PromptId, Record
from pydecode.evaluate._running.tasks import (
    EarlierPrompt,
    EarlierSample,
    OutdatedCause,
    Task,
    hash_tokens,
)
from pydecode.evaluate._running.worker.encoding import EncoderCache, UnreadablePrompt, chat_key
from pydecode.evaluate._running.worker.resolving import TaskResolver


def retokenized_prompts(prompts: Iterable[EarlierPrompt], resolver: TaskResolver) -> list[PromptId]:
    """Return the ids of the prompts that have their old tokens under none of the run's configs."""
    chat_options = _distinct_chat_options(resolver)
    prompt_ids = []
    for earlier in prompts:
        assert earlier.prompt.id is not None  # the ledger gave it one
        if not any(
            _has_old_tokens(earlier, options, resolver.encoders) for options in chat_options
        ):
            prompt_ids.append(earlier.prompt.id)
    return prompt_ids


def _distinct_chat_options(resolver: TaskResolver) -> list[Mapping[str, Any]]:
    """Return a config for each way to encode, also of the configs that the call leaves out."""
    all_options = [config.options for config in resolver.configs.values()]
    run_wide = resolver.spec.run_wide_options()
    all_options += [
        laid_over(run_wide, stored) for stored in resolver.spec.earlier_configs.values()
    ]
    return list({chat_key(options): options for options in all_options}.values())


def _has_old_tokens(
    earlier: EarlierPrompt, options: Mapping[str, Any], encoders: EncoderCache
) -> bool:
    encoded = encoders.encode(earlier.prompt, options)
    if isinstance(encoded, UnreadablePrompt):
        return False
    return hash_tokens(encoded.ids) == earlier.tokens_hash


def outdated_prompts(
    samples: Iterable[EarlierSample], resolver: TaskResolver
) -> dict[PromptId, OutdatedCause]:
    """Return the ids of the prompts that release 0.1 treated otherwise, with the causes."""
    causes = {}
    for sample in samples:
        assert sample.prompt.id is not None  # the ledger gave it one
        cause = _why_outdated(sample, resolver)
        if cause is not None:
            causes[sample.prompt.id] = cause
    return causes


def _why_outdated(sample: EarlierSample, resolver: TaskResolver) -> OutdatedCause | None:
    """Go through a sample's turns with its stored answers, and compare each request with them."""
    prompt = sample.prompt
    for record in sample.turns:
        resolved = resolver.resolve([Task(prompt, record["config"], [record["sample"]])]).resolved
        if not resolved:
            return "tokens"
        request = resolved[0].request
        if request.prompt.whole.tolist() != record["prompt_tokens"]:
            return "tokens"
        if isinstance(request.constraint, ReplyGrammar):
            return "grammar"
        if prompt.later_turns:
            prompt = prompt.answered(_reply_of_tokens(record, request))
    return None


def _reply_of_tokens(record: Record, request: Request) -> str:
    """Return the reply that a record would have today. Release 0.1 stored only the whole text."""
    assert request.prompt.reader is not None  # every request on text has one
    tokens = record["tokens"][:-1] if record["finish_reason"] == "eos" else record["tokens"]
    _, parts = request.prompt.reader.read(tokens, request.thinking)
    return parts.reply or ""
