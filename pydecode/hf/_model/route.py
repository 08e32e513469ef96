"""Which runner a model gets in a call, and whether the core's kernels do its arithmetic."""

import copy
import dataclasses
import functools

import torch

from pydecode import _core
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._engine.runners.packed import PackedRunner
from pydecode._inputs.resources import usable_memory
from pydecode._inputs.runner_options import MIB, read_cache_mib, read_runner
from pydecode._models import CacheNeed, shared_budget
from pydecode.hf._model import kernels, obstacles, support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.packed import Arithmetic, CachePool, PackedModel, cannot_follow
from pydecode.hf._model.probe import Fit, probe
from pydecode.hf._model.twin import Faster

# The shares that a cache may take by default: of a GPU's free memory, or of the process's.
_GPU_SHARE, _HOST_SHARE = 0.7, 0.25


@dataclasses.dataclass(frozen=True)
class RunnerChoice:
    """How a model is run. docs/runners.md describes the runners.

    Attributes
    ----------
    name : {"packed", "padded", "row-by-row"}
    kernels : str
        The instruction set with which pydecode does the model's products, or ``"torch"``.
    reason : str
        Why it gets these.
    """

    __module__ = "pydecode.hf"

    name: str
    kernels: str
    reason: str


class Route:
    """The choice for one call, and what is made from the model for it.

    None of it may outlive the call: the model can be trained or changed after that.
    """

    def __init__(
        self, architecture: Architecture, runner: str | None = None, cache_mib: float | None = None
    ) -> None:
        self.own, self._cache_mib = architecture, read_cache_mib(cache_mib)
        self._asked = asked = read_runner(runner)
        model = architecture.inner
        untouchable = "runner='plain' was asked for" if asked == "plain" else None
        untouchable = untouchable or obstacles.twin_obstacle(architecture.model, model)
        no_kernels = "runner='torch' was asked for" if asked == "torch" else kernels.obstacle(model)
        self._in_core = not (untouchable or no_kernels)
        unpackable = untouchable or obstacles.packing_obstacle(architecture)
        verdict = unpackable or probe(architecture, in_core=self._in_core)
        self._fit = Fit(0, fuses=False)
        if isinstance(verdict, Fit):
            name, reason, self._fit = "packed", "packed tokens give its own logits", verdict
        else:
            self.refuse_if_packed_is_needed(verdict)
            name, reason = "padded" if support.can_pad(model) else "row-by-row", verdict
            self._in_core &= self._keeps_no_state
        if no_kernels and not untouchable and name != "row-by-row":
            reason += f"; torch does the arithmetic, as {no_kernels}"
        self.choice = RunnerChoice(name, _core.current_isa() if self._in_core else "torch", reason)

    @property
    def _keeps_no_state(self) -> bool:
        """Whether a step is known to leave nothing in the modules, where a twin would lose it."""
        return support.freedom_of(self.own.inner) == support.Freedom.FULL

    def refuse_if_packed_is_needed(self, reason: str) -> None:
        """Refuse the options that only the packed runner can follow, which it cannot be here."""
        if self._asked == "packed" or self._cache_mib is not None:
            option = "runner='packed'" if self._asked == "packed" else "cache_mib"
            is_default = self._asked == "packed" == read_runner(None)
            fix = f"Leave out {option}" + ", and unset PYDECODE_RUNNER" * is_default
            raise ValueError(f"the packed runner cannot be used: {reason}. {fix}.")

    @property
    def is_packed(self) -> bool:
        """Whether the model gets the packed runner."""
        return self._fit.slot_bytes > 0

    def packed_model(self, budget: int) -> PackedModel:
        """Return a new twin of a packed model, with an empty KV cache for so many tokens."""
        reconsider = functools.partial(_reconsidered, self.own, self._asked)
        return PackedModel(self.own, CachePool(budget), self.arithmetic, reconsider)

    def packed_runner(self, budget: int) -> PackedRunner:
        """Return a new runner for a model that is packed."""
        warning = None
        if self._cache_mib is not None:
            warning = (
                f"cache_mib={self._cache_mib:g} holds {budget} tokens, and the rows that must run "
                "together need more, which they take. Raise cache_mib, or use shorter prompts."
            )
        return PackedRunner(self.packed_model(budget), budget, warning)

    @functools.cached_property
    def packed_batch(self) -> FixedBatch:
        """The rows of a packed model, for callers that bring their own batches in turn."""
        return FixedBatch(self.packed_runner(self.budget))

    @property
    def arithmetic(self) -> Arithmetic:
        """How much of a packed model's work the core does."""
        return Arithmetic(self._in_core, self._fit.fuses)

    @functools.cached_property
    def budget(self) -> int:
        """How many tokens the packed runner's cache may hold."""
        return shared_budget([self.cache_need()])

    def cache_need(self) -> CacheNeed:
        """Return what the KV cache of a packed model may take."""
        return CacheNeed(self._cache_bytes(), self._fit.slot_bytes)

    def _cache_bytes(self) -> float:
        device = self.own.inner.device
        if self._cache_mib is not None:
            return self._cache_mib * MIB
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return _GPU_SHARE * (torch.cuda.mem_get_info(device)[0] + idle)
        return _HOST_SHARE * usable_memory()

    @functools.cached_property
    def architecture(self) -> Architecture:
        """What the other runners call: the model, or a twin of it that has the kernels."""
        if not (self._in_core and self._keeps_no_state):
            return self.own
        architecture = copy.copy(self.own)
        architecture.model = Faster(self.own.inner, self.own.model)
        return architecture


def _reconsidered(architecture: Architecture, asked: str) -> Arithmetic:
    """Choose again for a packed model that has changed in mid-call, and has to stay packed."""
    route = Route(architecture, "torch" if asked == "torch" else "auto")
    if route.choice.name != "packed":
        raise cannot_follow(route.choice.reason)
    return route.arithmetic
