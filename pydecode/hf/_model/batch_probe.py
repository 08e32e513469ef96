"""Finding the fastest way in which a model that is not packed may be batched.

Each way is tried on a few short rows, by the code that would later run it. What shows only in long
rows or large batches is read from the config.
"""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import Module

from pydecode.hf._model import batch_obstacles, support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.batch_trial import TRIAL_WIDTH, Closeness, Trial, uncompiled_and_quiet
from pydecode.hf._model.batching import TESTED_TYPE, Batching
from pydecode.hf._model.probed_state import ProbedState, state_of
from pydecode.hf._model.tensors import is_dense
from pydecode.hf._model.twin import twin_of

_ROW_BY_ROW = Batching(shares_calls=False)


class _State(NamedTuple):
    """A model is probed again when any of this changes."""

    model: ProbedState
    wrapper_class: type
    added_code: list[int]
    weights: list[object]


# For each model and each question, the model's state when it was last probed, and the verdict.
_PROBED = weakref.WeakKeyDictionary[Module, dict[object, tuple[_State, Batching]]]()


def batching_of(architecture: Architecture) -> Batching:
    """Return the fastest way in which a model's rows are known to get their own logits."""
    independence = support.row_independence(architecture.inner)
    if independence < support.RowIndependence.WITHIN_CONTEXT:
        return probed_batching(architecture)
    keeps_no_state = independence is support.RowIndependence.FULL
    return dataclasses.replace(TESTED_TYPE, keeps_no_state=keeps_no_state)


def probed_batching(architecture: Architecture) -> Batching:
    """Do `batching_of`, and take nothing from the model's type."""
    if batch_obstacles.has_block_sparse_encoder(architecture):
        shortfall = "its encoder's blocks follow the padded length"
        return Batching(uses_cache=True, moves_rows=True, shortfall=shortfall)
    try:
        return _remembered(_find_batching_under_hooks, architecture)
    except Exception as error:  # a fault of the model's own recurs when it runs
        return dataclasses.replace(_ROW_BY_ROW, shortfall=f"a probe raises {type(error).__name__}")


def scoring_batching(architecture: Architecture) -> Batching:
    """Do `batching_of` for rows that are read once, whole, and padded on the right."""
    if support.can_pad(architecture.inner):
        return TESTED_TYPE
    if batch_obstacles.has_block_sparse_encoder(architecture):
        return Batching()
    try:
        return _remembered(_find_scoring_batching, architecture)
    except Exception:
        return _ROW_BY_ROW


def _remembered(find: Callable[[Trial], Batching], architecture: Architecture) -> Batching:
    model = architecture.inner
    verdicts = _PROBED.setdefault(model, {})
    if find not in verdicts or verdicts[find][0] != _state(architecture):
        gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
        with (
            torch.no_grad(),
            torch.random.fork_rng(gpus),
            uncompiled_and_quiet(architecture) as quiet,
        ):
            verdict = find(Trial(quiet))
        # After the trial, since a first call may set things up in the modules.
        verdicts[find] = _state(architecture), verdict
    return verdicts[find][1]


def _state(architecture: Architecture) -> _State:
    torch_globals = torch.nn.modules.module
    added_code = [*torch_globals._global_forward_hooks, *torch_globals._global_forward_pre_hooks]
    for module in architecture.model.modules():
        added_code += [*module._forward_hooks, *module._forward_pre_hooks]
        added_code.append(id(vars(module).get("forward")))
    # A weight that is still 0 can hide what padding does, so training outdates a verdict. One
    # value of each weight shows that.
    weights: list[object] = [
        weight.detach()[(-1,) * weight.ndim].item()
        for weight in architecture.inner.parameters()
        if is_dense(weight) and not weight.is_meta and weight.untyped_storage().nbytes()
        if weight.numel()
    ]
    model_state = state_of(architecture.inner, in_core=False)
    if any(map(support.has_hooks, architecture.model.modules())):  # which may count their calls
        scalars = [pair for pair in model_state.scalar_attributes if type(pair[1]) is not int]
        model_state = model_state._replace(scalar_attributes=scalars)
    return _State(model_state, type(architecture.model), added_code, weights)


def _find_batching_under_hooks(trial: Trial) -> Batching:
    """Do `_find_batching`, but do not blame the cache for what the user's hooks do.

    One that steers the newest token, or only the prompt, rightly gives other logits with a cache.
    """
    found = _find_batching(trial)
    modules = list(trial.architecture.model.modules())
    has_own_forward = any("forward" in vars(module) for module in modules)  # which a twin lacks
    if found.uses_cache or has_own_forward or not any(map(support.has_hooks, modules)):
        return found
    unhooked = copy.copy(trial.architecture)
    unhooked.model = twin_of(unhooked.model, with_kernels=False)
    for module in filter(support.has_hooks, unhooked.model.modules()):
        module._forward_hooks.clear()
        module._forward_pre_hooks.clear()
    without_hooks = _find_batching(Trial(unhooked))
    if not without_hooks.uses_cache:
        return found
    # The hooks must still act on a row as they do when it is generated alone.
    trial.expect_rows_stepped_alone(without_hooks)
    with_cache = _find_batching(trial)
    return with_cache if with_cache.uses_cache else found


def _find_batching(trial: Trial) -> Batching:
    architecture = trial.architecture
    no_sharing = batch_obstacles.sharing_obstacle(architecture) or trial.sharing_fault()
    no_padding = _padding_obstacle(trial) or trial.padding_fault()
    cached = trial.way_with_cache()
    found = _ROW_BY_ROW
    for way in _fastest_first(cached, may_share=no_sharing is None):
        padded_forms = [] if no_padding else _padded_forms(architecture, way)
        if best := _first_right([*padded_forms, way], trial.run):
            found = best
            break

    width, cause = batch_obstacles.widest_padded(architecture) or (None, "")
    shortfalls = []
    if not found.shares_calls:
        why = no_sharing or "a batch changes its logits"
        shortfalls.append(f"each row runs alone, as {why}")
    elif not found.pads:
        why = no_padding or "padding changes its logits"
        shortfalls.append(f"only rows of equal length share a call, as {why}")
    elif width is not None:
        shortfalls.append(
            f"past {width} tokens only rows of equal length share a call, because of {cause}"
        )
    if not found.uses_cache:
        why = "it gives no cache" if cached is None else "its cache does not give its own logits"
        shortfalls.append(f"each step reads the whole rows, as {why}")
    return dataclasses.replace(
        found,
        widest_padded=width,
        keeps_no_state=trial.left_no_state() and not batch_obstacles.may_keep_state(architecture),
        shortfall="; ".join(shortfalls),
    )


def _fastest_first(cached: Batching | None, *, may_share: bool) -> list[Batching]:
    """Return the ways to try, but for padding. `cached` uses the model's cache, if it has one."""
    ways = []
    if cached is not None:
        if may_share:
            ways += [dataclasses.replace(cached, moves_rows=True), cached]
        # On all but the shortest rows, a cache saves more than a batch does.
        ways.append(dataclasses.replace(cached, shares_calls=False))
    if may_share:
        ways.append(Batching())
    return ways


def _padded_forms(architecture: Architecture, way: Batching) -> list[Batching]:
    """Return the ways that differ from this one in that they pad."""
    if not way.shares_calls:
        return []
    padded = dataclasses.replace(way, pads=True)
    has_positions = architecture.is_encoder_decoder or "position_ids" in architecture.parameters
    if has_positions or not way.uses_cache:
        return [padded]
    return [padded, dataclasses.replace(padded, masks_steps=False)]


def _first_right(ways: list[Batching], run: Callable[[Batching], Closeness]) -> Batching | None:
    """Return the first way that is right. Nearly right will do if the plainest is no better."""
    nearly_right = None
    for way in ways:
        closeness = run(way)
        if closeness is Closeness.RIGHT:
            return way
        if closeness is Closeness.NEARLY_RIGHT and nearly_right is None:
            nearly_right = way
    return nearly_right


def _padding_obstacle(trial: Trial) -> str | None:
    """Say why rows may not be padded, or only to fewer columns than the trial needs."""
    width, cause = batch_obstacles.widest_padded(trial.architecture) or (TRIAL_WIDTH, "")
    if width < TRIAL_WIDTH:
        return f"{cause} acts past {width} tokens"
    return batch_obstacles.padding_obstacle(trial.architecture)


def _find_scoring_batching(trial: Trial) -> Batching:
    architecture = trial.architecture
    if batch_obstacles.sharing_obstacle(architecture) or trial.sharing_fault():
        return _ROW_BY_ROW
    width, _ = batch_obstacles.widest_padded(architecture) or (None, "")
    ways = [Batching()]
    if width is None or width >= TRIAL_WIDTH:
        ways.insert(0, Batching(pads=True, widest_padded=width))
    return _first_right(ways, lambda way: trial.score(padded=way.pads)) or _ROW_BY_ROW
