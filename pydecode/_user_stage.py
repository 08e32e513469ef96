"""A Python function as a stage."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pydecode._arrays import Array, to_numpy


def checked_stage(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Array]:
    """Wrap a user's stage so that the core gets booleans or values, one for each survivor."""
    name = f"the stage {getattr(function, '__name__', function)}"

    def stage(ids: Array, values: Array) -> Array:
        ids.flags.writeable = False  # the result is matched to them by position
        returned = function(ids, values)
        result = to_numpy(f"the result of {name}", returned)
        if result.dtype.kind not in "bf":
            what = "None" if returned is None else f"{type(returned).__name__} of {result.dtype}"
            raise TypeError(
                f"{name} must return booleans (True keeps a token) or new float values (-inf "
                f"removes one), got {what}. To keep some ids, return np.isin(ids, those)."
            )
        if result.shape != ids.shape:
            raise ValueError(
                f"{name} must return one result for each of its {len(ids)} tokens, in the same "
                f"order, got shape {result.shape}."
            )
        if np.isnan(result).any():
            raise ValueError(f"{name} returned NaN for token {ids[np.isnan(result)][0]}.")
        return result if result.dtype.kind == "b" else result.astype(np.float64, copy=False)

    return stage
