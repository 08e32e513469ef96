"""An output layer with its sketch, and logits that are computed only as far as a draw needs.

The sketch is the layer's weight quantised to bytes. It gives an upper bound on every logit, so that
a draw computes exactly only those that could win. csrc/model/sketch.h states the bound.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, Pending, as_float32, read_logits, read_mask
from pydecode.errors import kernel_error

# The mean row and the columns' scales are estimated from so many tokens. A poor estimate makes the
# bounds looser, but never wrong.
_SAMPLED_TOKENS = 512
# The typical hidden state is the mean over the first rows of the latest calls.
_CALLS_REMEMBERED = 32
_ROWS_REMEMBERED = 16  # of each call
_MOST_CALLS_BETWEEN_RENEWALS = 256
# Larger values, and NaN, are left out of those estimates.
_LARGEST_SANE_VALUE = 1e8
# Where the bounds rule out too little, a draw by the sketch costs more than computing all logits.
# That loss adds up as a debt, in units of one whole product. Above the limit the sketch is not
# used, and each such call repays a little, so that it is tried again now and then.
_DEBT_LIMIT = 3
_REPAID_PER_CALL = 0.1


class _LayerArrays(NamedTuple):
    """An output layer as the core sketches it."""

    weight: Array
    bias: Array | None
    mean_row: Array
    column_scales: Array


class _TypicalState(NamedTuple):
    """A hidden state that is subtracted from the others before they are quantised."""

    hidden: Array
    logits: Array


def _padded(values: Array) -> Array:
    """Return float32 values with zeros up to a multiple of the core's block of 64."""
    return np.concatenate([values, np.zeros(-len(values) % 64)], dtype=np.float32)


class SketchedLayer:
    """A weight ``[vocab, width]`` and a bias, contiguous and of one dtype, which do not change.

    The first `patience` draws compute whole rows, so that a short call never makes the sketch. No
    state here changes a token, so threads may share it.
    """

    def __init__(
        self, weight: Array, bias: Array | None, threads: Callable[[], int], patience: int = 0
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.logits_computed = 0
        self._threads = threads
        self._recent_states = collections.deque[Array](maxlen=_CALLS_REMEMBERED)
        self._typical: _TypicalState | None = None
        self._calls = 0
        self._next_renewal = patience  # the call at which the typical state is computed anew
        self._debt = 0.0

    def logits(self, hidden: Array) -> Array:
        """Return all logits of contiguous states, in their dtype."""
        out = np.empty((*hidden.shape[:-1], len(self.weight)), hidden.dtype)
        if out.size:
            try:
                transposed = False
                linear = _core.Linear(self.weight, self.bias, transposed)
                _core.product(hidden, linear, out, self._threads())
            except ValueError as error:
                raise kernel_error(error) from error
        self.logits_computed += out.size
        return out

    @functools.cached_property
    def _sketch(self) -> tuple[_LayerArrays, Array]:
        """The layer with its estimates, and the bytes that the core makes of them."""
        stride = len(self.weight) // _SAMPLED_TOKENS + 1
        sample = as_float32(self.weight[::stride])
        sample = np.where(np.abs(sample) < _LARGEST_SANE_VALUE, sample, 0)
        spread = sample.std(axis=0)
        least_spread = max(spread.mean() / 8, 1 / _LARGEST_SANE_VALUE)
        spread = np.maximum(spread, least_spread)
        layer = _LayerArrays(
            self.weight,
            self.bias,
            mean_row=_padded(sample.mean(axis=0)),
            column_scales=_padded(1 / spread),
        )
        return layer, _core.sketch(layer, self._threads())

    def _track_typical_state(self, hidden: Array) -> None:
        """Follow the states. The nearer they are to the typical one, the tighter their bounds."""
        self._recent_states.append(hidden[:_ROWS_REMEMBERED].copy())
        if self._calls >= self._next_renewal:
            # A renewal costs a whole product, so they grow rarer: at call 0, 8, 72, and so on.
            self._next_renewal = min(
                8 * self._calls + 8, self._calls + _MOST_CALLS_BETWEEN_RENEWALS
            )
            recent = self._recent_states.copy()  # another thread may append meanwhile
            states = np.concatenate([as_float32(batch) for batch in recent])
            sane = states[(np.abs(states) < _LARGEST_SANE_VALUE).all(axis=1)]
            mean = sane.sum(axis=0) / max(len(sane), 1)
            self._typical = _TypicalState(mean, _padded(self.logits(mean)))
        self._calls += 1

    def draw(
        self, rows: _core.Rows, logits: "HeadLogits", mask: ArrayLike | None, advance: bool
    ) -> Array | None:
        """Return the rows' tokens; or None with nothing changed, if they need all their logits."""
        vocab, width = self.weight.shape
        hidden = logits.states.reshape(-1, width)
        if not len(hidden) or width > _core.MAX_SKETCH_WIDTH or not rows.bounds_may_do(vocab):
            return None
        with np.errstate(all="ignore"):
            self._track_typical_state(hidden)
            typical = self._typical
            if typical is None or self._debt > _DEBT_LIMIT:
                self._debt = max(self._debt - _REPAID_PER_CALL, 0)
                return None
            layer, sketch = self._sketch
        head = (layer, sketch, typical.hidden, typical.logits, hidden, self._threads())
        # The core reads only the shape of this array, which takes no memory.
        shape = logits.shape
        shape_only = np.ndarray(shape, np.float32, bytes(4), strides=[0] * len(shape))
        tokens, computed, cost = rows.draw_sketched(
            shape_only, read_mask(mask, shape), advance, head
        )
        self.logits_computed += computed
        products_saved = 0 if tokens is None else 1
        self._debt = max(self._debt + cost - products_saved, 0)
        return tokens


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class HeadLogits(Pending):
    """Stands for the logits of some hidden states, until they are needed."""

    layer: SketchedLayer
    states: Array  # contiguous, [..., width]
    wrap: Callable[[Array], ArrayLike]  # turns a result into the caller's kind of array
    source: ArrayLike | None = None  # the hidden states as the caller passed them

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.states.shape[:-1], len(self.layer.weight)

    @functools.cached_property
    def _all_logits(self) -> ArrayLike:
        return self.wrap(self.layer.logits(self.states))

    def computed(self) -> ArrayLike:
        return self._all_logits

    @property
    def is_computed(self) -> bool:
        """Whether the logits exist. The caller may then have edited them."""
        return "_all_logits" in vars(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> ArrayLike:
        """Pick rows, which stay pending. Any other index gets computed logits."""
        picks_rows = isinstance(index, slice) or (
            isinstance(index, list | np.ndarray) and np.ndim(index) == 1
        )
        if picks_rows and self.states.ndim >= 2 and not self.is_computed:
            return dataclasses.replace(self, states=self.states[index].copy())
        return self.computed()[index]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(as_float32(read_logits(self)), dtype)

    def __repr__(self) -> str:
        return f"<logits of shape {list(self.shape)}, which a Head computes as they are needed>"
