"""The contract of a packed model, which reads the tokens of many sequences as one row."""

from typing import NamedTuple, Protocol

from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.tree import Slots
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import ModelOutput

# In place of a state, before a sequence's first token: all zeros.
NO_STATE = -1


class Segments(NamedTuple):
    """How a call's tokens carry a recurrent state. A segment is consecutive tokens of a sequence.

    Segment s ends before token ``ends[s]``. It starts from the pool's state ``sources[s]``, and
    leaves its own in ``targets[s]``, which may be the same. Segments act as if in turn: one may
    start from what an earlier one left, or overwrite what an earlier one started from.
    """

    ends: Array
    sources: Array
    targets: Array


class PackedInput(NamedTuple):
    """The tokens of one call of the model.

    Token t stands at ``positions[t]`` in its sequence, and position p of that sequence is in the KV
    cache's slot ``slots[starts[t] + p]``. The tokens at the places in `wanted` need logits.
    """

    tokens: Array
    positions: Array
    starts: Array
    slots: Slots
    wanted: Array
    # What layers with a sliding window take in place of `slots`. None if they have those too.
    window_slots: Slots | None = None
    segments: Segments | None = None  # if the model is recurrent
    # How many entries at the start of each pool are in use, if known. The rest may be given back.
    in_use: PoolSizes | None = None

    @property
    def own_slots(self) -> Slots:
        """The slot of each token."""
        slots: Slots = self.slots[self.starts + self.positions]
        return slots


class CoarseForecast(NamedTuple):
    """What to expect of a model's coarse copy. Costs are in steps of the model itself."""

    acceptance: float  # how often it draws the model's token
    making: float
    step: float
    forgone_sketch: float  # what a sketch of the output layer saves a step without drafts


class CoarseModel(Protocol):
    """A model's linear layers in 4 bits, around its other weights and its pool of slots."""

    @property
    def forecast(self) -> CoarseForecast:
        """What to expect of it, before anything is measured."""

    @property
    def is_made(self) -> bool:
        """Whether it can read."""

    def is_outdated(self) -> bool:
        """Say whether the user's model has changed, so that neither `make` nor `read` may run."""

    def make(self) -> None:
        """Quantise the weights."""

    def free(self) -> None:
        """Undo `make`."""

    def read(self, packed: PackedInput, /) -> ModelOutput:
        """Write the tokens' slots, and return the wanted logits."""


class PooledModel(Protocol):
    """A model that reads packed tokens, and keeps what it needs of them in pools."""

    layout: CacheLayout
    most_tokens: int  # in one call
    most_wanted: int  # rows of logits from one call

    @property
    def coarse(self) -> CoarseModel | None:
        """Its coarse copy, if it can have one. `refresh` may put a new one in its place."""

    def read(self, packed: PackedInput, /) -> ModelOutput:
        """Write the tokens' slots, and return the wanted logits."""

    def copy_state(self, source: int, target: int, /) -> None:
        """Overwrite a recurrent state with another."""

    def clear(self) -> None:
        """Forget all slots."""

    def join(self, logits: list[ModelOutput], /) -> ModelOutput:
        """Return the rows of several results as one."""

    def defer(self, *, on: bool) -> None:
        """Say whether results may be pending, as only tokens will be drawn from them."""

    def drop_sketch(self) -> None:
        """Forget the copy of the output layer that pending logits use. It may be out of date."""

    def refresh(self) -> bool:
        """Catch up with the user's model, and say whether that has changed.

        This must come before `read`, if any code of the user's has run since the last time.
        """
