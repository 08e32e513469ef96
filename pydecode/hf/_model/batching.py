"""How the rows of a model that is not packed share its calls."""

import dataclasses

from pydecode.hf._model.slowdowns import Obstacle


@dataclasses.dataclass(frozen=True)
class Batching:
    """What may be done to a model's rows. A pickled `hf.Model` holds this.

    Attributes
    ----------
    shares_calls
        Rows of equal length may share a call.
    pads
        So may rows of any lengths, padded, in a batch of at most `widest_padded` columns.
    uses_cache
        The cache holds all of a row's state. If not, each step reads the whole rows.
    moves_rows
        Rows may fork, swap and leave in the cache. If not, a row that has left keeps its place
        there, and a fork reads the batch again.
    masks_steps
        Each step takes the attention mask. A state-space model takes it only with whole rows.
    prepares_cache
        The model's `forward` makes no cache, and its ``prepare_inputs_for_generation`` does.
    has_plain_cache
        The cache is known to hold nothing but a key and a value for each token.
    keeps_no_state
        A call leaves nothing in the modules, so a twin with the kernels can stand in.
    shortfall
        Why it gets less than a padded batch with a cache, as users read it. Otherwise empty.
    """

    shares_calls: bool = True
    pads: bool = False
    widest_padded: int | None = None
    uses_cache: bool = False
    moves_rows: bool = False
    masks_steps: bool = True
    prepares_cache: bool = False
    has_plain_cache: bool = False
    keeps_no_state: bool = False
    shortfall: str = ""

    @property
    def runner_name(self) -> str:
        """The name that `RunnerChoice` gives it."""
        if not self.shares_calls:
            return "row-by-row"
        return "padded" if self.pads else "unpadded"

    @property
    def obstacle(self) -> Obstacle:
        """The `shortfall`, with what can be done about it."""
        fix = (
            "pydecode.hf.generate runs transformers' own batch and cache instead, in which a row's "
            "logits may differ from those that it has alone."
        )
        return Obstacle(self.shortfall, fix if self.shortfall else "")

    def may_pad_to(self, width: int) -> bool:
        """Say whether rows may be padded to so many columns."""
        return self.pads and (self.widest_padded is None or width <= self.widest_padded)


# That of the types in `support`, which need no probe.
TESTED_TYPE = Batching(pads=True, uses_cache=True, moves_rows=True, has_plain_cache=True)
