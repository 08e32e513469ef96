"""The door for models: whatever a user passes is told apart here, and becomes a runner.

A model is a function of whole sequences, an object with `start` and `advance`, or one of pydecode's
own. Past this module nothing asks which.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from pydecode._engine.drafters.draft_model import DraftModel, DraftRunner
from pydecode._engine.drafters.lookup import Lookup
from pydecode._engine.drafters.self_draft import SelfDraft
from pydecode._engine.drafts import Drafter, Drafting, warn_of_no_effect
from pydecode._engine.pace import Pace
from pydecode._engine.request import Prompt, check_ids
from pydecode._engine.runner import Runner
from pydecode._engine.runners.coarse import CoarseBatch
from pydecode._engine.runners.combined import CombinedRunner, Contrast, ContrastedLogits
from pydecode._engine.runners.function import FunctionRunner, ModelFunction
from pydecode._engine.runners.packed import PackedRunner
from pydecode._engine.runners.static import StaticRunner, SteppedModel, static_queue
from pydecode._inputs.arrays import Array, HostBuffer
from pydecode._inputs.logits import Logits, checked_output
from pydecode._inputs.scalars import show

AnyModel: TypeAlias = SteppedModel | ModelFunction
# What a call's `draft` can be: none, one of NAMED_DRAFTS or a model.
Draft: TypeAlias = AnyModel | str | None
LOOKUP = "lookup"
SELF = "self"
NAMED_DRAFTS = (LOOKUP, SELF)


class CacheNeed(NamedTuple):
    """What a packed model's KV cache may take, and what each token takes of that."""

    limit_bytes: float
    token_bytes: int


def shared_budget(needs: Sequence[CacheNeed]) -> int:
    """Return how many tokens fit, in models that all hold the same ones.

    Each model keeps within its own limit, and all together keep within the largest.
    """
    together = max(need.limit_bytes for need in needs) // sum(need.token_bytes for need in needs)
    each = min(need.limit_bytes // need.token_bytes for need in needs)
    return max(int(min(together, each)), 1)


class BuiltInModel:
    """One of pydecode's own models. Users may step it, but a call gets a runner of its own.

    This is no ABC, since that would add attributes to a user's subclass, whose hash runs store.
    """

    # These three are also found through a user's wrapper that passes attributes on.
    _pads_rows = False  # whether its `start` and `advance` pad their rows
    _times_started = 0
    _last_contrast: ContrastedLogits | None = None  # what its last step combined, if anything

    def start(self, prompts: Any, /) -> Any:
        """Return the logits of each prompt's next token."""
        raise NotImplementedError

    def advance(self, tokens: Any, parents: Any, /) -> Any:
        """Continue row ``parents[r]`` with ``tokens[r]``, and return the new rows' logits."""
        raise NotImplementedError

    def _cache_needs(self) -> list[CacheNeed]:
        """Return the need of each packed model in it."""
        raise NotImplementedError

    def _for_one_call(self) -> "BuiltInModel":
        """Return a copy that holds no rows, or itself if a copy could not stand in for it."""
        raise NotImplementedError

    def _open_runner(self, budget: int | None) -> Runner[Any] | None:
        """Return a runner that needs no `start` and `advance`, if the model allows one.

        `budget` is the number of tokens that its KV cache may hold, if others share the memory.
        """
        raise NotImplementedError


class ModelPair(BuiltInModel):
    """A model that is made of two. Settings come from the expert."""

    expert: AnyModel
    amateur: AnyModel

    def _with_models(self, expert: AnyModel, amateur: AnyModel) -> "ModelPair":
        """Return the same combination of two other models."""
        raise NotImplementedError


def steps_of(model: object) -> tuple[object, object]:
    """Return the functions behind a model's `start` and `advance`, which a user may replace."""
    start, advance = getattr(model, "start", None), getattr(model, "advance", None)
    return getattr(start, "__func__", None), getattr(advance, "__func__", None)


def is_stepped(model: object) -> bool:
    """Say whether a model has `start` and `advance`."""
    return hasattr(model, "start") and hasattr(model, "advance")


def check_model(model: object, name: str = "model") -> AnyModel:
    """Return a model, if it is of a kind that can be decoded."""
    if not is_stepped(model):
        if hasattr(model, "generation_config"):
            raise TypeError(f"{name} is a transformers model. Wrap it: pydecode.hf.Model({name}).")
        if not callable(model):
            raise TypeError(
                f"{name} must be a function from token ids to logits, or have the methods start "
                f"and advance, got {type(model).__name__}."
            )
    return cast(AnyModel, model)


def check_draft(draft: object) -> Draft:
    """Return a call's `draft`, if it is None, one of NAMED_DRAFTS or a model."""
    if draft is None:
        return None
    if not isinstance(draft, str):
        return check_model(draft, "draft")
    if draft not in NAMED_DRAFTS:
        raise ValueError(
            f"draft must be {LOOKUP!r}, {SELF!r} or a model, got {show(draft)}. Load a model "
            "first: only run and the commands take a name."
        )
    return draft


class _WholeSequences:
    """Gives a function of whole sequences a `start` and an `advance`."""

    def __init__(self, function: ModelFunction) -> None:
        self._function = function
        self._sequences: list[Array] = []

    def start(self, prompts: list[Array]) -> object:
        self._sequences = prompts
        return self._function([sequence.copy() for sequence in prompts])

    def advance(self, tokens: Array, parents: Array) -> object:
        pairs = zip(parents, tokens, strict=True)
        return self.start([np.append(self._sequences[parent], token) for parent, token in pairs])


class _Stepper:
    """Steps an object with `start` and `advance`, which may be or hold one of pydecode's models."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._times_started: int | None = None
        self._host_buffer = HostBuffer()

    def start(self, prompts: list[Array], **options: object) -> Logits:
        output = self._model.start(prompts, **options)
        self._times_started = getattr(self._model, "_times_started", None)
        return self._as_logits(output, len(prompts))

    def advance(self, tokens: Array, parents: Array) -> Logits:
        if getattr(self._model, "_times_started", None) != self._times_started:
            raise RuntimeError(
                "the model was started again while this generation was open, and has lost its "
                "rows. Give each generation in progress a Model of its own."
            )
        return self._as_logits(self._model.advance(tokens, parents), len(tokens))

    def _as_logits(self, output: object, rows: int) -> Logits:
        """Check an output. Behind a contrast's, keep its two sets of logits, which a mask needs."""
        logits = checked_output(output, rows)
        pair = getattr(self._model, "_last_contrast", None)
        if not isinstance(pair, ContrastedLogits):
            return logits
        combined = logits.on_host(self._host_buffer)
        return ContrastedLogits(pair.expert, pair.amateur, pair.contrast, combined)


def as_stepped(model: AnyModel) -> SteppedModel:
    """Return either kind of model as one that has `start` and `advance`."""
    if is_stepped(model):
        return cast(SteppedModel, model)
    return _WholeSequences(cast(ModelFunction, model))


def stepped_for_one_call(model: AnyModel) -> SteppedModel:
    """Do `as_stepped`, with rows that no other call shares, as far as the model allows."""
    return model._for_one_call() if isinstance(model, BuiltInModel) else as_stepped(model)


def open_runner(
    model: AnyModel, *, for_drafts: bool = False, budget: int | None = None
) -> Runner[Any]:
    """Return what runs a model for the length of one call.

    With `for_drafts`, it is a runner that can read drafts, if the model allows one. `budget` is as
    for `BuiltInModel._open_runner`.
    """
    if isinstance(model, BuiltInModel):
        runner = model._open_runner(budget)
        if runner is not None:
            return runner
    if is_stepped(model):
        stepper = _Stepper(stepped_for_one_call(model))
        return StaticRunner(stepper, pads=getattr(model, "_pads_rows", False))
    if for_drafts:
        return FunctionRunner(cast(ModelFunction, model))
    return StaticRunner(as_stepped(model), pads=False)


def open_contrast(pair: ModelPair, contrast: Contrast, budget: int | None) -> Runner[Any]:
    """Return what runs two models side by side for the length of one call."""
    expert = open_runner(pair.expert, budget=budget)
    amateur = open_runner(pair.amateur, budget=budget)
    if isinstance(expert, PackedRunner) and isinstance(amateur, PackedRunner):
        return CombinedRunner(expert, amateur, contrast, expert.queue)
    # If either runs one batch after another, the pair does.
    queue_order = functools.partial(static_queue, pads=pair._pads_rows)
    return CombinedRunner(expert, amateur, contrast, queue_order)


def open_drafting(
    draft: Draft, runner: Runner[Any], *, is_asked_for: bool = True
) -> Drafting | None:
    """Return what drafts for a runner as long as that lasts, for what `check_draft` gave."""
    if draft is None:
        return None
    drafter: Drafter
    if not isinstance(draft, str):
        drafter = DraftModel(functools.partial(_open_draft_model, draft), *limits_of(draft))
    elif draft == LOOKUP:
        drafter = Lookup()
    elif isinstance(runner, PackedRunner) and runner.model.coarse is not None:
        drafter = SelfDraft(CoarseBatch(runner.reader))
    else:
        warn_of_no_effect(
            f"with this model: {SELF!r} needs the packed runner and its kernels, on a CPU. "
            "pydecode.hf.which_runner says how a model is run"
        )
        return None
    return Drafting(drafter, Pace(), is_asked_for=is_asked_for)


def _open_draft_model(model: AnyModel) -> DraftRunner:
    runner = open_runner(model)
    return DraftRunner(runner, runs_user_code=not isinstance(runner, PackedRunner))


def limits_of(model: object) -> tuple[int | None, int | None]:
    """Return how many ids a model knows and how many tokens it can read, as far as it says."""
    return getattr(model, "vocab_size", None), getattr(model, "context_length", None)


def decoder_prompts_of(model: object, prompts: Sequence[Array]) -> list[list[int]] | None:
    """Return what a model's decoder starts from for each prompt; None for a causal model."""
    if not hasattr(model, "decoder_prompts"):
        return None
    starts: list[list[int]] | None = model.decoder_prompts(prompts)
    return starts


def check_prompt(
    model: object, ids: Array | list[int], name: str = "the prompt", fix: str = ""
) -> None:
    """Refuse ids that a model cannot read."""
    vocab, context = limits_of(model)
    check_ids(ids, name, vocab, context, fix)


def read_prompts(
    model: object, rows: list[Array], decoder_starts: Array | None = None
) -> list[Prompt]:
    """Check a call's ids, and return them with each decoder's first token: given or the model's."""
    for index, ids in enumerate(rows):
        check_prompt(model, ids, f"prompt {index}", " Shorten it.")
    vocab, context = limits_of(model)
    is_given = decoder_starts is not None
    if decoder_starts is not None:
        starts = decoder_starts[:, None].tolist()
    else:
        starts = decoder_prompts_of(model, rows)
    if starts is None:
        return [Prompt(ids, context=context, vocab=vocab) for ids in rows]
    return [
        Prompt(ids, np.array(start, np.int64), context, is_start_given=is_given, vocab=vocab)
        for ids, start in zip(rows, starts, strict=True)
    ]
