"""An output layer with its sketch, and logits that are computed only as far as a draw needs."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.arrays import Array, Pending, as_float32, read_logits, read_mask
from pydecode.errors import own_fault

# So many tokens give the mean row and the columns' scales. Any values give true bounds.
_SAMPLED_TOKENS = 512
# The typical state is the mean over so many calls, and is renewed at least this often.
_CALLS_REMEMBERED, _CALLS_BETWEEN = 32, 256
_SANE = 1e8
# In whole products: what the short way may lose before it pauses, and what each pause makes good.
_MOST_DEBT, _REPAID = 3, 0.1


def _padded(values: Array) -> Array:
    """Return float32 values with zeros up to a whole block."""
    return np.concatenate([values, np.zeros(-len(values) % 64)], dtype=np.float32)


class SketchedLayer:
    """A weight ``[vocab, width]`` and a bias, contiguous and of one dtype, which do not change.

    The first `patience` draws compute whole rows, so that a short call never makes the sketch. No
    state here changes a token, so threads may share it.
    """

    def __init__(
        self, weight: Array, bias: Array | None, threads: Callable[[], int], patience: int = 0
    ) -> None:
        self.weight, self.bias, self._threads = weight, bias, threads
        self._recent = collections.deque[Array](maxlen=_CALLS_REMEMBERED)
        self._calls, self._renewal, self._debt = 0, patience, 0.0
        self._typical: tuple[Array, Array] | None = None  # a state, and its logits
        self.logits_computed = 0

    def logits(self, hidden: Array) -> Array:
        """Return all logits of contiguous states, in their dtype."""
        out = np.empty((*hidden.shape[:-1], len(self.weight)), hidden.dtype)
        if out.size:
            try:
                _core.product(hidden, self.weight, self.bias, False, out, self._threads())
            except ValueError as error:
                raise own_fault(error) from error
        self.logits_computed += out.size
        return out

    @functools.cached_property
    def _sketch(self) -> tuple[tuple[Any, ...], Array]:
        sample = as_float32(self.weight[:: len(self.weight) // _SAMPLED_TOKENS + 1])
        sample = np.where(np.abs(sample) < _SANE, sample, 0)
        spread = sample.std(axis=0)
        spread = np.maximum(spread, max(spread.mean() / 8, 1 / _SANE))
        layer = self.weight, self.bias, _padded(sample.mean(axis=0)), _padded(1 / spread)
        return layer, _core.sketch(layer, self._threads())

    def _watch(self, hidden: Array) -> None:
        """Follow the states. The nearer they are to the typical one, the tighter their bounds."""
        self._recent.append(hidden[:16].copy())
        if self._calls >= self._renewal:
            self._renewal = min(8 * self._calls + 8, self._calls + _CALLS_BETWEEN)
            states = np.concatenate(list(map(as_float32, self._recent.copy())))
            sane = states[(np.abs(states) < _SANE).all(axis=1)]
            mean = sane.sum(axis=0) / max(len(sane), 1)
            self._typical = mean, _padded(self.logits(mean))
        self._calls += 1

    def draw(
        self, rows: _core.Rows, logits: "HeadLogits", mask: Any, advance: bool
    ) -> Array | None:
        """Return the rows' tokens; or None with nothing changed, if they need all their logits."""
        vocab, width = self.weight.shape
        hidden = logits.states.reshape(-1, width)
        if not (len(hidden) and width <= _core.MAX_SKETCH_WIDTH and rows.bounds_may_do(vocab)):
            return None
        with np.errstate(all="ignore"):
            self._watch(hidden)
            if self._typical is None or self._debt > _MOST_DEBT:
                self._debt = max(self._debt - _REPAID, 0)
                return None
            head = *self._sketch, *self._typical, hidden, self._threads()
        shaped = np.ndarray(logits.shape, np.float32, bytes(4), strides=[0] * len(logits.shape))
        mask = read_mask(mask, logits.shape)
        tokens, count, cost = rows.draw_sketched(shaped, mask, advance, head)
        self.logits_computed += count
        self._debt = max(self._debt + cost - (tokens is not None), 0)
        return tokens


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HeadLogits(Pending):
    """Stands for the logits of some hidden states. `wrap` gives an array the caller's type."""

    layer: SketchedLayer
    states: Array
    wrap: Callable[[Array], Any]
    source: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.states.shape[:-1], len(self.layer.weight)

    @functools.cached_property
    def _whole(self) -> Any:
        return self.wrap(self.layer.logits(self.states))

    def computed(self) -> Any:
        return self._whole

    @property
    def is_computed(self) -> bool:
        """Whether the logits exist. The caller may then have edited them."""
        return "_whole" in vars(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """Pick rows. Any other index gets logits."""
        is_of_rows = isinstance(rows, slice) or (
            isinstance(rows, list | np.ndarray) and np.ndim(rows) == 1
        )
        if not is_of_rows or self.states.ndim < 2 or self.is_computed:
            return self.computed()[rows]
        return dataclasses.replace(self, states=self.states[rows].copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(as_float32(read_logits(self)), dtype)

    def __repr__(self) -> str:
        return f"<logits of shape {list(self.shape)}, which a Head computes as they are needed>"
