"""Making the core's rows, running them on logits, and wording their failures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pydecode import _core
from pydecode._inputs.arrays import read_logits, read_mask
from pydecode._inputs.per_row import UINT64_MAX, check_counts, token_rows, unsigned
from pydecode._rows.settings import compiled
from pydecode.config import SamplingConfig
from pydecode.errors import explain_rows

# The columns of the numbers that the core keeps for each row.
SEED, STREAM, FIRST_STEP, LIMIT = range(4)
NO_LIMIT = UINT64_MAX


def new_rows(
    configs: Sequence[SamplingConfig],
    prompts: Sequence[ArrayLike],
    generated: Sequence[ArrayLike],
    numbers: ArrayLike,
    after: _core.Rows | None = None,
) -> _core.Rows:
    """Return a row for each line of `numbers`, alone or added `after` others.

    A single config serves all, and an empty list of tokens stands for empty rows.
    """
    rows = _core.Rows() if after is None else after
    table = np.asarray(numbers, np.uint64).reshape(-1)
    rows.extend([compiled(config) for config in configs], prompts, generated, table)
    return rows


def restored_rows(state: Mapping[str, Any], generated: Any = None) -> _core.Rows:
    """Return the rows of a pickled state, which may be damaged."""
    configs = state["configs"]
    if not all(isinstance(config, SamplingConfig) for config in configs):
        raise TypeError("it holds a config that is no SamplingConfig")
    prompts = token_rows("prompts", state["prompts"])
    check_counts({"prompts": len(prompts), "numbers": len(state["numbers"])}, len(configs))
    numbers = unsigned("numbers", state["numbers"]).reshape(4 * len(configs))
    return new_rows(configs, prompts, token_rows("generated", generated), numbers)


def numbers_of(rows: _core.Rows) -> Any:
    """Return the table of the rows' numbers."""
    return np.array(rows.each_numbers(), np.uint64).reshape(-1, 4)


def keep(rows: _core.Rows, places: ArrayLike) -> None:
    """Leave only the rows at these places, each with its stream."""
    sources = np.asarray(places, np.uint64)
    rows.select(sources, numbers_of(rows)[sources, STREAM])


def draw(rows: _core.Rows, logits: Any, mask: Any, *how: Any, names: Sequence[int] = ()) -> Any:
    """Return what the core's `draw` does. Errors call the rows by `names`, if there are any."""
    return _run(rows.draw, rows, logits, mask, how, names)


def write(rows: _core.Rows, logits: Any, mask: Any, as_probs: bool) -> Any:
    """Return each row's distribution, or its processed logits."""
    return _run(rows.write, rows, logits, mask, (as_probs,), ())


def _run(
    method: Callable[..., Any],
    rows: _core.Rows,
    logits: Any,
    mask: Any,
    how: tuple[Any, ...],
    names: Sequence[int],
) -> Any:
    array = read_logits(logits)
    try:
        return method(array, read_mask(mask, array.shape), *how)
    except _core.RowError as error:
        raise explain_rows(error, rows.each_config(), mask is not None, names) from None
