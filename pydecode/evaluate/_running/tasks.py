"""What a run's driver asks of the workers that hold its model, and what they answer."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

from pydecode.evaluate._prompts.items import RunPrompt
from pydecode.evaluate._records.schema import (
    Environment,
    PromptId,
    Record,
    RunSettings,
    StoredConfig,
)
from pydecode.evaluate._running.plan import Plan

# What release 0.1 treated otherwise: tool calls, a grammar's hold on thinking, or a turn's tokens.
OutdatedCause = Literal["calls", "grammar", "tokens"]


class Task(NamedTuple):
    """A prompt under one config, and the samples of it that have no record yet."""

    prompt: RunPrompt
    config: str
    samples: Sequence[int]


def is_one_search(task: Task, config: StoredConfig) -> bool:
    """Say whether one search gives all of a task's samples, so that they cannot run apart."""
    settings = config | task.prompt.options
    return settings["num_beams"] > 1 or settings.get("replacement") is False


class RunDescription(NamedTuple):
    """What a worker knows once it has loaded the model and tried each config."""

    settings: RunSettings
    environment: Environment
    plans: dict[str, Plan]  # by config
    draft_notice: str | None  # says that the worker has turned a draft on by itself


class EarlierPrompt(NamedTuple):
    """A prompt that has records, and the `hash_tokens` of what the model read for them."""

    prompt: RunPrompt
    tokens_hash: bytes


class EarlierSample(NamedTuple):
    """A prompt, and the stored records of one of its samples: one for each turn."""

    prompt: RunPrompt
    turns: list[Record]


def hash_tokens(ids: Sequence[int]) -> bytes:
    """Return a short hash of a prompt's token ids."""
    return hashlib.sha256(str(ids).encode()).digest()[:8]


class Workers(Protocol):
    """One `Worker` in this process, or a pool of them on Ray. They write no file."""

    def describe(self) -> RunDescription:
        """Return what goes into the run's record, and what the run announces."""

    def retokenized(self, prompts: list[EarlierPrompt]) -> list[PromptId]:
        """Return the ids of the prompts for which the model would now read other tokens."""

    def outdated(self, samples: list[EarlierSample]) -> dict[PromptId, OutdatedCause]:
        """Return the ids of the prompts that release 0.1 treated otherwise, with the causes."""

    def run(self, windows: Iterable[list[Task]]) -> Iterator[list[Record]]:
        """Yield the records of all tasks as they end. A prompt that cannot run fails alone."""
