"""A model as the scheduler sees it: a runner."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pydecode._engine.request import Prompt
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.runners.tree import PackedInput
from pydecode._inputs.arrays import (
    Array,
    Pending,
    Picked,
    as_float32,
    copied,
    is_tensor,
    picked,
    read_logits,
)


class Runner(Protocol):
    """A model that keeps its own state, such as a KV cache.

    It may also have `vocab_size`, `context_length` and `decoder_prompts`. One that scores given
    tokens has `score` instead of these methods.
    """

    def start(self, prompts: list[Array], /) -> Any:
        """Return the logits of each prompt's next token."""

    def advance(self, tokens: Array, parents: Array, /) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""


class _WholeSequences:
    """Steps a function of whole sequences."""

    def __init__(self, function: Callable[[list[Array]], Any]) -> None:
        self._function = function
        self._sequences: list[Array] = []

    def start(self, prompts: list[Array]) -> Any:
        self._sequences = prompts
        return self._function([row.copy() for row in prompts])

    def advance(self, tokens: Array, parents: Array) -> Any:
        pairs = zip(parents, tokens, strict=True)
        return self.start([np.append(self._sequences[parent], token) for parent, token in pairs])

    def packed(self) -> PackedRunner:
        """Return a runner of the same function that can read drafts."""
        runner = PackedRunner(_PooledFunction(self._function), sys.maxsize)
        runner.reads_whole_rows = True
        return runner


class _PooledFunction:
    """A function of whole sequences, as a model whose pool holds the tokens themselves."""

    most_tokens = most_wanted = 2**62

    def __init__(self, function: Callable[[list[Array]], Any]) -> None:
        self._function = function
        self.clear()

    def clear(self) -> None:
        """Forget all slots."""
        self._pool = np.empty(0, np.int64)

    def read(self, piece: PackedInput, /) -> Any:
        """Write the tokens' slots, and return the wanted logits."""
        if (needed := int(piece.slots.max()) + 1) > len(self._pool):
            self._pool = np.resize(self._pool, 2 * needed)
        self._pool[piece.slots[piece.starts + piece.positions]] = piece.tokens
        ends = zip(piece.starts[piece.wanted], piece.positions[piece.wanted] + 1, strict=True)
        rows = [self._pool[piece.slots[start : start + length]] for start, length in ends]
        # Drafts' logits are kept for later steps, and the function may use its array again.
        return copied(picked(check_logits(self._function(rows), len(rows)), np.arange(len(rows))))

    def join(self, logits: list[Any], /) -> Any:
        """Return the rows of several results as one."""
        return np.concatenate([as_float32(read_logits(part)) for part in logits])

    def defer(self, *, on: bool) -> None:
        """Do nothing: a function computes all its logits."""

    def drop_sketch(self) -> None:
        """Do nothing: a function has no sketch."""

    def refresh(self) -> bool:
        """Say that nothing has changed: a function's logits depend on its rows alone."""
        return False


def is_stepped(model: Any) -> bool:
    """Say whether a model has `start` and `advance`."""
    return hasattr(model, "start") and hasattr(model, "advance")


def as_runner(model: Any, name: str = "model") -> Runner:
    """Return either kind of model as one that has `start` and `advance`."""
    if is_stepped(model):
        return model  # type: ignore[no-any-return]
    if hasattr(model, "generation_config"):
        raise TypeError(f"{name} is a transformers model. Wrap it: pydecode.hf.Model({name}).")
    if not callable(model):
        raise TypeError(
            f"{name} must be a function from token ids to logits, or have the methods start and "
            f"advance, got {type(model).__name__}."
        )
    return _WholeSequences(model)


def opened(runner: Any) -> Any:
    """Return what runs a model for the length of one call: it may have a runner for each."""
    offer = getattr(type(runner), "_for_one_call", None)
    return offer(runner) if offer else runner


def for_drafts(runner: Any) -> PackedRunner | None:
    """Return an opened runner as one that reads several tokens of a row at once, if it can."""
    runner = runner.packed() if isinstance(runner, _WholeSequences) else runner
    return runner if isinstance(runner, PackedRunner) else None


def check_logits(logits: Any, rows: int) -> Any:
    """Return a model's output, if it has one row of logits for each live row."""
    if not (is_tensor(logits) or isinstance(logits, Picked | Pending)):
        logits = read_logits(logits, "the model's output")
    shape = tuple(logits.shape)
    if len(shape) == 3 and shape[:2] == (rows, 1):  # only the last position was computed
        return logits[:, 0]
    if len(shape) != 2 or shape[0] != rows:
        hint = " Return the last position alone: logits[:, -1]." if len(shape) == 3 else ""
        raise ValueError(
            f"the model must return logits of shape [{rows}, vocab], got {list(shape)}.{hint}"
        )
    return logits


def check_prompt(model: Any, ids: Any, name: str = "the prompt", fix: str = "") -> None:
    """Refuse ids that a model cannot read."""
    check_ids(ids, name, *_limits(model), fix)


def _limits(model: Any) -> tuple[int | None, int | None]:
    return getattr(model, "vocab_size", None), getattr(model, "context_length", None)


def check_ids(ids: Any, name: str, vocab: int | None, context: int | None, fix: str) -> None:
    """Refuse ids that are past either limit."""
    if vocab is not None and (top := np.max(ids, initial=-1)) >= vocab:
        raise ValueError(
            f"token id {top} in {name} is outside the model's vocabulary of {vocab}. Check that "
            "the tokenizer belongs to this model."
        )
    if context is not None and len(ids) > context:
        raise ValueError(
            f"{name} has {len(ids)} tokens, but the model's context holds {context}.{fix}"
        )


def refuse_empty(name: str, ids: Any) -> None:
    """Refuse a prompt that gives a model nothing to read."""
    if not len(ids):
        raise ValueError(f"{name} is empty. The model needs a token to start from, like BOS.")


def read_prompts(model: Any, rows: list[Array], starts: Array | None = None) -> list[Prompt]:
    """Check a call's ids, and return them with each decoder's first token: given or the model's."""
    for index, ids in enumerate(rows):
        check_prompt(model, ids, f"prompt {index}", " Shorten it.")
    vocab, context = _limits(model)
    if starts is not None:
        pairs = zip(rows, starts.astype(np.int64)[:, None], strict=True)
        return [Prompt(ids, start, context, own_start=True, vocab=vocab) for ids, start in pairs]
    decoder = model.decoder_prompts(rows) if hasattr(model, "decoder_prompts") else None
    own = [None] * len(rows) if decoder is None else [np.array(s, np.int64) for s in decoder]
    return [Prompt(ids, start, context, vocab=vocab) for ids, start in zip(rows, own, strict=True)]
