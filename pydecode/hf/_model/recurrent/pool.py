"""The packed runner's recurrent states: for each convolution and recurrence, a row for each state.

The engine decides which sequence has which state. The pool owns the memory.
"""

import collections
import math

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packing import Segments
from pydecode.hf._model.mid_call import changed_in_mid_call
from pydecode.hf._model.recurrent.waves import Waves

# Names an operator's call within a forward pass: its module's `layer_idx`, and how many calls have
# had that index so far.
SiteId = tuple[int | None, int]


class StatePool:
    """The states of all layers. State i is row i of each call site's tensor, made at first use.

    `attach` comes before the first call of each twin, and `begin` before every call.
    """

    def __init__(self) -> None:
        self.in_core = False
        self.clear()

    def clear(self) -> None:
        """Give back its memory. It then has room for no state."""
        self.sites: dict[SiteId, Tensor] = {}
        self._is_written = np.zeros(0, bool)  # by state
        self._is_from_earlier_twin = False

    @property
    def capacity(self) -> int:
        """How many states it has room for."""
        return len(self._is_written)

    @property
    def state_bytes(self) -> int:
        """The memory that one state takes, in all layers. It is 0 before the first call."""
        return sum(math.prod(states.shape[1:]) * states.itemsize for states in self.sites.values())

    def attach(self, *, in_core: bool) -> None:
        """Get ready for a new twin, which goes on from the states of any earlier one."""
        self.in_core = in_core
        self._is_from_earlier_twin = bool(self.sites)

    def resize(self, capacity: int) -> None:
        """Grow or shrink to so many states. Those that remain keep their values."""
        if capacity == self.capacity:
            return
        kept = min(capacity, self.capacity)
        self._is_written = np.pad(self._is_written[:kept], (0, capacity - kept))
        for site, states in self.sites.items():  # each old tensor is freed before the next is made
            self.sites[site] = self._moved(states, states.dtype, states.device)

    def _moved(self, states: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Copy only the rows that were written, since on a CPU the others take no memory."""
        moved = torch.empty((self.capacity, *states.shape[1:]), dtype=dtype, device=device)
        edges = np.flatnonzero(np.diff(self._is_written, prepend=False, append=False))
        for first, end in edges.reshape(-1, 2).tolist():
            moved[first:end] = states[first:end]
        return moved

    def copy(self, source: int, target: int) -> None:
        """Overwrite a state with another."""
        self._is_written[target] = True
        for states in self.sites.values():
            states[target] = states[source]

    def begin(self, segments: Segments) -> None:
        """Get ready for a call of the model on these segments."""
        self.segments = segments
        self._is_written[segments.targets] = True
        self._calls_by_layer = collections.Counter[int | None]()
        self._waves: dict[torch.device, Waves] = {}

    def waves(self, device: torch.device) -> Waves:
        """Return the plan by which torch runs this call's segments."""
        if device not in self._waves:
            self._waves[device] = Waves(self.segments, device)
        return self._waves[device]

    def next_states(
        self, layer: int | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return the states of a layer's next call site, as ``[capacity, *shape]``."""
        self._calls_by_layer[layer] += 1
        site = layer, self._calls_by_layer[layer]
        if site not in self.sites:
            if self._is_from_earlier_twin:
                raise changed_in_mid_call("it has a layer that has not read the earlier tokens")
            self.sites[site] = torch.empty((self.capacity, *shape), dtype=dtype, device=device)
        states = self.sites[site]
        if states.shape[1:] != shape:
            raise changed_in_mid_call("a recurrent layer has another shape than its stored state")
        if states.dtype != dtype or states.device != device:
            states = self.sites[site] = self._moved(states, dtype, device)
        return states
