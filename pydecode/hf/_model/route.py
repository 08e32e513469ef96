"""Which runner a model gets in a call, and whether the core's kernels do its arithmetic."""

import copy
import dataclasses
import functools

import torch

from pydecode import _core
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.packed import PackedRunner
from pydecode._inputs.resources import usable_memory
from pydecode._inputs.runner_options import MIB, read_cache_mib, read_runner
from pydecode._models import CacheNeed, shared_budget
from pydecode.hf._model import kernels, obstacles, support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.batch_probe import batching_of
from pydecode.hf._model.batching import Batching
from pydecode.hf._model.cache_pool import CachePool
from pydecode.hf._model.forward_wrappers import WrapperAutocast, without_wrappers
from pydecode.hf._model.mid_call import changed_in_mid_call
from pydecode.hf._model.packed import Arithmetic, PackedModel
from pydecode.hf._model.probe import ProbeResult, can_fuse_seq2seq, probe
from pydecode.hf._model.seq2seq import FusedTwin
from pydecode.hf._model.slowdowns import Obstacle, warn_once
from pydecode.hf._model.twin import KernelTwin
from pydecode.hf._model.twin_obstacles import twin_obstacle

# The shares that the KV cache may take by default.
_SHARE_OF_FREE_GPU_MEMORY = 0.7
_SHARE_OF_HOST_MEMORY = 0.25


@dataclasses.dataclass(frozen=True)
class RunnerChoice:
    """How a model is run. docs/runners.md describes the runners.

    Attributes
    ----------
    name : {"packed", "padded", "unpadded", "row-by-row"}
    kernels : str
        The instruction set with which pydecode does the model's products, or ``"torch"``.
    reason : str
        Why it gets these.
    fix : str
        What would give it a faster way. Empty if nothing is known to.
    """

    __module__ = "pydecode.hf"

    name: str
    kernels: str
    reason: str
    fix: str = dataclasses.field(default="", repr=False)


class Route:
    """How a model is run in one call, and what is made from the model for that.

    None of it may outlive the call: the model can be trained or changed after that.

    Attributes
    ----------
    original
        The user's model, as it is.
    is_packed
        Whether it gets the packed runner.
    arithmetic
        How much of its work the core does. If it is not packed, that is the most that it may.
    """

    def __init__(
        self, architecture: Architecture, runner: str | None = None, cache_mib: float | None = None
    ) -> None:
        self.original = architecture
        self._cache_mib = read_cache_mib(cache_mib)
        self._requested_runner = read_runner(runner)
        self._layout = CacheLayout(PoolSizes())  # of its cache, if it gets the packed runner
        self.is_packed = False
        self._why_torch: Obstacle | None = None
        self._slowdown: Obstacle | None = None

        # Both the kernels and packing need a twin.
        no_twin = self._twin_obstacle()
        if no_twin is not None:
            self.refuse_if_kernels_are_needed(no_twin.cause)
            self.refuse_if_packed_is_needed(no_twin.cause)
            self.arithmetic = Arithmetic(in_core=False)
            self._why_this_runner = no_twin.cause
            if self._would_gain_from_a_twin():
                self._slowdown = no_twin
            return

        self._why_torch = self._kernel_obstacle()
        in_core = self._why_torch is None
        verdict = obstacles.packing_obstacle(architecture) or self._probe(in_core)
        self._slowdown = self._why_torch
        if isinstance(verdict, ProbeResult):
            self.is_packed = True
            self._why_this_runner = "packed tokens give its own logits"
            self._layout = verdict.layout
            as_on_a_gpu = architecture.device.type != "cpu" or self._requested_runner == "torch"
            self.arithmetic = Arithmetic(in_core, verdict.can_fuse, saves_launches=as_on_a_gpu)
        else:
            self.refuse_if_packed_is_needed(verdict.cause)
            self._why_this_runner = verdict.cause
            if verdict.fix:
                self._slowdown = verdict
            self.arithmetic = Arithmetic(in_core)
        if self._requested_runner == "kernels" and not self._has_kernels():
            why_not = self._why_torch.cause if self._why_torch else self._why_this_runner
            self.refuse_if_kernels_are_needed(why_not)

    def _would_gain_from_a_twin(self) -> bool:
        has_kernels = kernels.obstacle(self.original.inner) is None
        return has_kernels or obstacles.packing_obstacle(self.original) is None

    def warn_if_slower(self, of_call: Obstacle | None = None) -> None:
        """Say once what slows the model down, or else this call, if the user can change that."""
        if self._requested_runner != "plain":
            has_own_fix = self._slowdown is not None and self._slowdown.fix
            warn_once(self.original.inner, self._slowdown if has_own_fix else of_call)

    @functools.cached_property
    def batching(self) -> Batching:
        """How the rows of a model that is not packed share its calls. This may run a probe."""
        return batching_of(self.original)

    @functools.cached_property
    def choice(self) -> RunnerChoice:
        """The runner and the kernels that the model gets, as users are told."""
        name, reason = "packed", self._why_this_runner
        if not self.is_packed:
            name = self.batching.runner_name
            if self.batching.shortfall:
                reason += f"; {self.batching.shortfall}"
        if self._why_torch is not None:
            reason += f"; torch does the arithmetic, as {self._why_torch.cause}"
        fix = "" if self._slowdown is None else self._slowdown.fix
        if not fix and not self.is_packed:
            fix = self.batching.obstacle.fix
        instruction_set = _core.current_isa() if self._has_kernels() else "torch"
        return RunnerChoice(name, instruction_set, reason, fix)

    def _twin_obstacle(self) -> Obstacle | None:
        if self._requested_runner == "plain":
            return Obstacle("runner='plain' was asked for")
        return twin_obstacle(self.original.model, self.original.inner)

    def _probe(self, in_core: bool) -> Obstacle | ProbeResult:
        with WrapperAutocast(self.original).for_twin(with_kernels=in_core):
            verdict = probe(without_wrappers(self.original), in_core=in_core)
        return Obstacle(verdict) if isinstance(verdict, str) else verdict

    def _kernel_obstacle(self) -> Obstacle | None:
        if self._requested_runner == "torch":
            return Obstacle("runner='torch' was asked for")
        model = self.original.inner
        autocast = WrapperAutocast(self.original)
        obstacle = kernels.obstacle(model) or autocast.kernel_obstacle()
        if obstacle is not None or self._requested_runner == "kernels":
            return obstacle
        dtype = autocast.dtype or model.dtype
        if kernels.has_matrix_units(dtype):
            return Obstacle(
                f"this CPU has matrix units for {dtype} (for the same bits in any batch, "
                "pass runner='kernels')"
            )
        return None

    def _has_kernels(self) -> bool:
        """Say whether the core does its products. A twin would lose what stays in the modules."""
        return self.arithmetic.in_core and (self.is_packed or self.batching.keeps_no_state)

    def refuse_if_packed_is_needed(self, why_not_packed: str) -> None:
        """Raise if the call has an option that only the packed runner can follow."""
        if self._requested_runner == "packed":
            fix = self._how_to_leave_out_runner()
        elif self._cache_mib is not None:
            fix = "Leave out cache_mib"
        else:
            return
        raise ValueError(f"the packed runner cannot be used: {why_not_packed}. {fix}.")

    def refuse_if_kernels_are_needed(self, why_not: str) -> None:
        """Raise if the call has asked for the kernels."""
        if self._requested_runner == "kernels":
            fix = self._how_to_leave_out_runner()
            raise ValueError(f"pydecode's kernels cannot be used: {why_not}. {fix}.")

    def _how_to_leave_out_runner(self) -> str:
        fix = f"Leave out runner={self._requested_runner!r}"
        if read_runner(None) == self._requested_runner:  # it is the default, too
            fix += ", and unset PYDECODE_RUNNER"
        return fix

    def cache_need(self) -> CacheNeed:
        """Return what the KV cache of a packed model may take."""
        return CacheNeed(self._cache_bytes(), self._layout.token_bytes)

    def _cache_bytes(self) -> float:
        if self._cache_mib is not None:
            return self._cache_mib * MIB
        device = self.original.inner.device
        if device.type != "cuda":
            return _SHARE_OF_HOST_MEMORY * usable_memory()
        # What torch's allocator holds and does not use is free to us too.
        idle_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return _SHARE_OF_FREE_GPU_MEMORY * (free_bytes + idle_bytes)

    @functools.cached_property
    def budget(self) -> int:
        """How many tokens the KV cache of a packed model may hold, if it shares with no other."""
        return shared_budget([self.cache_need()])

    def packed_model(self, budget: int) -> PackedModel:
        """Return a new twin of a packed model, with an empty KV cache for so many tokens."""
        self.warn_if_slower()
        # No method of the route, since that reference cycle would keep the KV cache alive.
        choose_again = functools.partial(_choose_again, self.original, self._requested_runner)
        pool = CachePool(budget, self._layout)
        return PackedModel(self.original, pool, self.arithmetic, choose_again)

    def packed_runner(self, budget: int) -> PackedRunner:
        """Return a new runner for a model that is packed."""
        over_budget_warning = None
        if self._cache_mib is not None:
            over_budget_warning = (
                f"cache_mib={self._cache_mib:g} {self._what_fits(budget)}, and the rows that must "
                "run together need more, which they take. Raise cache_mib, or use shorter prompts."
            )
        return PackedRunner(self.packed_model(budget), budget, over_budget_warning)

    def _what_fits(self, budget: int) -> str:
        if not self._layout.is_recurrent:
            return f"holds {budget} tokens"
        return f"must hold a state of {self._layout.entry_bytes.states / MIB:.3g} MiB for each row"

    @functools.cached_property
    def packed_batch(self) -> FixedBatch:
        """The rows of a packed model, for callers that bring their own batches in turn."""
        return FixedBatch(self.packed_runner(self.budget))

    @functools.cached_property
    def accelerated(self) -> Architecture:
        """What to call for a batch that is not packed: a `KernelTwin`, or else the `original`."""
        if not self._has_kernels():
            return self.original
        architecture = copy.copy(self.original)
        unwrapped = without_wrappers(self.original)
        is_fused = self.original.is_encoder_decoder and can_fuse_seq2seq(unwrapped)
        twin_class = FusedTwin if is_fused else KernelTwin
        architecture.model = twin_class(self.original.inner, self.original.model)
        return architecture

    @property
    def accelerated_for_stand_in(self) -> Architecture:
        """`accelerated`, unless that takes a probe, of which transformers' batch has no need."""
        if support.can_pad(self.original.inner) or self._requested_runner == "kernels":
            return self.accelerated
        return self.original


def _choose_again(architecture: Architecture, requested_runner: str) -> Arithmetic:
    """Return the arithmetic of a packed model that changed in mid-call, and must stay packed."""
    route = Route(architecture, "auto" if requested_runner == "packed" else requested_runner)
    if not route.is_packed:
        raise changed_in_mid_call(route.choice.reason)
    return route.arithmetic
