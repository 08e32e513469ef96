"""One step with no state: a token, or the distribution that it comes from."""

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, like, pending_or_array, untraced
from pydecode._inputs.per_row import UINT64_MAX
from pydecode._rows import core, streams
from pydecode._rows.settings import Configs, all_compiled
from pydecode._rows.streams import Seed
from pydecode.config import SamplingConfig
from pydecode.errors import explain_rows

_SCALAR_TYPES = frozenset([int, float, bool, type(None)])
_MOST_CACHED_ROWS = 1024  # so that the cache of row templates stays small


def sample(
    logits: ArrayLike,
    config: Configs = None,
    *,
    prompt: ArrayLike | None = None,
    generated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seed: Seed = None,
    stream: int | ArrayLike | None = None,
    step: int | ArrayLike | None = None,
    generator: object = streams.NO_GENERATOR,
    **settings: Any,
) -> ArrayLike:
    """Draw one token for each row of logits.

    One seed, stream and step always give one noise, so a loop must not call
    ``sample(logits, seed=0)``: every step would have the same luck. Use a `Sampler`, or pass a
    `generator`.

    Parameters
    ----------
    logits : array, shape [..., vocab]
        From NumPy, torch, JAX or any DLPack source, or a list. It is never changed. A `Head` gives
        a stand-in, of which few values are computed.
    config : SamplingConfig, or one per row, optional
    prompt, generated : token ids per row, optional
        The history that the penalties see: lists of any lengths, or an array padded with negative
        ids. With 1-D logits, a flat list.
    mask : array, optional
        Booleans ``[..., vocab]``, where True allows, or a packed int32 bitmask.
    seed : int, one per row, or a NumPy or torch generator, optional
        By default, fresh entropy.
    stream : int, or one per row, optional
        Which sequence a row is. By default it comes from the prompt, and differs between rows.
    step : int, or one per row, optional
        By default, the number of generated tokens.
    generator : torch.Generator or numpy.random.Generator, optional
        Gives the seed, and moves on. As in torch, an explicit None with a tensor of logits means
        torch's global generator, which ``torch.manual_seed`` sets.
    **settings
        Fields of `SamplingConfig`, which override `config`. A number may be one per row.

    Returns
    -------
    int64 array, shape ``logits.shape[:-1]``
        A tensor on the same device if `logits` is one, else from NumPy.

    Raises
    ------
    LogitsError
        If a row holds NaN or has no token left.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.sample([[4.0, 3.0, 2.0], [0.0, 1.0, 9.0]], temperature=0.7, top_p=0.5, seed=0)
    array([0, 2])
    """
    seed = streams.seed_or_generator(seed, generator, logits)
    # The fast path: no history or mask, and one seed and one set of settings for all rows.
    if (
        prompt is generated is mask is stream is step is None
        and (seed is None or (type(seed) is int and 0 <= seed <= UINT64_MAX))
        and (config is None or (type(config) is SamplingConfig and config.order is None))
        and _SCALAR_TYPES.issuperset(map(type, settings.values()))
    ):
        return _sample_from_template(logits, config, settings, seed)
    return _single_step(
        "tokens",
        logits,
        config,
        settings,
        prompt=prompt,
        generated=generated,
        mask=mask,
        seed=seed,
        stream=stream,
        step=step,
    )


def probs(
    logits: ArrayLike,
    config: Configs = None,
    *,
    prompt: ArrayLike | None = None,
    generated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seed: Seed = None,
    stream: int | ArrayLike | None = None,
    step: int | ArrayLike | None = None,
    generator: object = streams.NO_GENERATOR,
    **settings: Any,
) -> ArrayLike:
    """Return the float32 distribution that `sample` draws from, given the same arguments.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.probs([4.0, 3.0, 2.0], top_k=2).round(4)
    array([0.7311, 0.2689, 0.    ], dtype=float32)
    """
    seed = streams.seed_or_generator(seed, generator, logits)
    return _single_step(
        "probs",
        logits,
        config,
        settings,
        prompt=prompt,
        generated=generated,
        mask=mask,
        seed=seed,
        stream=stream,
        step=step,
    )


def process(
    logits: ArrayLike,
    config: Configs = None,
    *,
    prompt: ArrayLike | None = None,
    generated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seed: Seed = None,
    stream: int | ArrayLike | None = None,
    step: int | ArrayLike | None = None,
    generator: object = streams.NO_GENERATOR,
    **settings: Any,
) -> ArrayLike:
    """Return the edited logits over the temperature, in float32, with -inf where removed.

    The arguments are those of `sample`, and the softmax of the result is `probs`. The row's maximum
    is subtracted first where dividing it would overflow, and at temperature 0.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.process([4.0, 3.0, 2.0], temperature=2, top_k=2)
    array([ 2. ,  1.5, -inf], dtype=float32)
    """
    seed = streams.seed_or_generator(seed, generator, logits)
    return _single_step(
        "logits",
        logits,
        config,
        settings,
        prompt=prompt,
        generated=generated,
        mask=mask,
        seed=seed,
        stream=stream,
        step=step,
    )


class _RowTemplate(NamedTuple):
    """All that the core needs to make rows without history, but for their seed."""

    settings: list[_core.Settings]  # one, which serves all rows
    numbers: Array  # the table of `core.numbers_of`, flattened


@functools.lru_cache(maxsize=64, typed=True)
def _row_template(count: int, config: Configs, /, **settings: Any) -> _RowTemplate:
    rows = core.RowPlan(config, settings, seed=0).rows(count, stateless="a single step")
    first_config = tuple(rows.each_config()[:1])
    return _RowTemplate(list(all_compiled(first_config)), core.numbers_of(rows).reshape(-1))


@untraced
def _sample_from_template(
    logits: ArrayLike, config: Configs, settings: dict[str, Any], seed: int | None
) -> ArrayLike:
    """Do `sample` by its fast path, where the settings are checked once for many calls."""
    array = pending_or_array(logits)
    count = math.prod(array.shape[:-1])
    if count > _MOST_CACHED_ROWS:
        return _single_step("tokens", logits, config, settings, seed=seed)
    template = _row_template(count, config, **settings)
    numbers = template.numbers.copy()
    numbers[core.SEED :: 4] = streams.fresh_seed() if seed is None else seed  # each row has 4
    rows = _core.Rows()
    rows.extend(template.settings, (), (), numbers)
    if array is logits and type(array) is np.ndarray:  # nothing to convert, on the way in or out
        try:
            return rows.draw(array, None, False)  # no mask, and the rows do not advance
        except _core.RowError as error:
            raise explain_rows(error, rows.each_config()) from None
    return like(logits, core.draw(rows, array, None, advance=False))


@untraced
def _single_step(
    output: Literal["tokens", "probs", "logits"],
    logits: ArrayLike,
    config: Configs,
    settings: dict[str, Any],
    *,
    mask: ArrayLike | None = None,
    **row_arguments: object,
) -> ArrayLike:
    """Make rows that last for one call, and run them. `row_arguments` go to `RowPlan`."""
    plan = core.RowPlan(config, settings, **row_arguments)
    array = pending_or_array(logits)
    rows = plan.rows(math.prod(array.shape[:-1]), stateless="a single step")
    if output == "tokens":
        return like(logits, core.draw(rows, array, mask, advance=False))
    as_probs = output == "probs"
    return like(logits, core.run(rows.write, array, mask, as_probs))
