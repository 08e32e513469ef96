"""The `explain` function: from the arguments of `sample` to one row of the core."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np

from pydecode import _core
from pydecode._explain.results import Comparison, Explanation
from pydecode._explain.trace import trace
from pydecode._explain.vocabulary import Vocabulary
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import read_logits, read_mask
from pydecode._inputs.scalars import integer, show
from pydecode._rows import core, user_stages
from pydecode._rows.core import RowPlan
from pydecode._rows.settings import refuse_stateful
from pydecode._rows.streams import Seed, read_seed
from pydecode.config import SamplingConfig
from pydecode.sampler import Sampler

ConfigOrSampler = SamplingConfig | Sampler | None


@overload
def explain(
    logits: ArrayLike, config: ConfigOrSampler = None, tokenizer: object = None, **options: Any
) -> Explanation: ...
@overload
def explain(
    logits: ArrayLike,
    config: Sequence[ConfigOrSampler] | Mapping[str, ConfigOrSampler],
    tokenizer: object = None,
    **options: Any,
) -> Comparison: ...
def explain(
    logits: ArrayLike,
    config: ConfigOrSampler | Sequence[ConfigOrSampler] | Mapping[str, ConfigOrSampler] = None,
    tokenizer: object = None,
    *,
    top: int = 10,
    tokens: object = None,
    row: int | None = None,
    prompt: ArrayLike | None = None,
    generated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seed: Seed = None,
    stream: int | ArrayLike | None = None,
    step: int | ArrayLike | None = None,
    **settings: Any,
) -> Explanation | Comparison:
    """Show what each edit and stage does to one row of logits.

    Parameters
    ----------
    logits : array, shape [vocab], or [..., vocab] with `row`
    config : SamplingConfig or Sampler, or a list or dict of them, optional
        Several are shown side by side, under a dict's keys as names. A `Sampler` stands for its
        next step, with its history, seed and state; it is not changed.
    tokenizer : optional
        Anything with a ``decode`` method, or a list with each token's text.
    top : int
        How many of the best tokens to list: those of the model, and those of the result.
    tokens : list of int or str, optional
        More tokens to list, by id or by text.
    row : int, optional
        Which row of a batch to explain. The other arguments describe the whole batch.
    prompt, generated, mask, seed, stream, step, **settings
        As for `sample`. With a seed, the result shows the token that `sample` draws.

    Returns
    -------
    Explanation, or a Comparison for several configs
        It prints as text, shows as a table in Jupyter, and has ``plot()``.

    Examples
    --------
    >>> import pydecode
    >>> words = [" cat", " dog", " fox", " the"]
    >>> pydecode.explain([4.0, 3.0, 2.0, 1.0], None, words, top_k=3, top_p=0.8, seed=0)
    stage      tokens  mass kept  model's mass  entropy
    model           4       100%          100%    0.948
    top_k=3         3      96.8%         96.8%    0.832
    top_p=0.8       2      91.0%         88.1%    0.582
    <BLANKLINE>
    token   id  rank  before  after  outcome
    ' cat'   0     1   64.4%  73.1%  drawn
    ' dog'   1     2   23.7%  26.9%
    ' fox'   2     3   8.71%      0  removed by top_p
    ' the'   3     4   3.21%      0  removed by top_k
    """
    array = read_logits(logits)
    masks = read_mask(mask, array.shape)
    row_count = math.prod(array.shape[:-1])
    if row_count == 0 or (row is None and row_count > 1):
        raise ValueError(
            f"explain shows one row, but logits has shape {array.shape}. Pass one row, such as "
            "logits[0, -1], or choose one with row=."
        )
    row = 0 if row is None else integer("row", row, 0, row_count - 1)
    row_position = np.unravel_index(row, array.shape[:-1])
    row_logits = array[row_position]
    row_mask = None if masks is None else masks[row_position]
    top = integer("top", top, 0, _core.MAX_VOCAB)
    vocabulary = Vocabulary(tokenizer, array.shape[-1])
    asked = vocabulary.ids(tokens)
    shared_seed = read_seed(seed)  # once, so that all configs get the same noise

    def explain_config(subject: ConfigOrSampler, name: str | None) -> Explanation:
        if isinstance(subject, Sampler):
            _refuse_for_a_sampler(
                prompt=prompt, generated=generated, seed=seed, stream=stream, step=step
            )
            rows = rows_of_next_step(subject, row_count, row, settings)
        else:
            plan = RowPlan(
                subject,
                settings,
                prompt=prompt,
                generated=generated,
                seed=shared_seed,
                stream=stream,
                step=step,
            )
            rows = plan.rows(row_count)
            _refuse_unknown_state(rows, row)
        core.keep(rows, [row])
        traced = trace(rows, row_logits, row_mask, row)
        seeded = seed is not None or isinstance(subject, Sampler)
        return Explanation(traced, vocabulary, name=name, top=top, asked=asked, seeded=seeded)

    if isinstance(config, ConfigOrSampler):
        return explain_config(config, None)
    return Comparison([explain_config(subject, name) for name, subject in _with_names(config)])


def _with_names(configs: object) -> list[tuple[str | None, ConfigOrSampler]]:
    """Check a dict or a list of configs, and pair each with its key. Those of a list have none."""
    named: list[tuple[str | None, ConfigOrSampler]] = []
    if isinstance(configs, Mapping):
        named = [(str(name), config) for name, config in configs.items()]
    elif isinstance(configs, list | tuple):
        named = [(None, config) for config in configs]
    if not named or not all(isinstance(config, ConfigOrSampler) for _, config in named):
        raise TypeError(
            f"config must be a SamplingConfig, a Sampler, or a list or dict of those, got "
            f"{show(configs)}. Settings go by keyword, as in temperature=0.7, and so can tokenizer."
        )
    return named


def _refuse_for_a_sampler(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"a Sampler has its own {name}. Leave out {name}=, or pass a config.")


def _refuse_unknown_state(rows: _core.Rows, row: int) -> None:
    """Refuse a stage with state, such as mirostat, past the first token: a config lacks that."""
    if len(rows.each_generated()[row]):
        refuse_stateful([rows.each_config()[row]], "a config", "Use a Sampler as config")
        user_stages.refuse_state(rows, "a config")


def rows_of_next_step(
    sampler: Sampler, row_count: int, row: int, settings: Mapping[str, Any]
) -> _core.Rows:
    """Return a copy of a sampler's rows with `settings` changed, if `row` has a next step."""
    sampler = copy.copy(sampler)
    sampler.update(**settings)
    with sampler._rows_for(row_count) as rows:
        if len(rows) != row_count:
            raise ValueError(f"logits has {row_count} rows, but the Sampler has {len(rows)}.")
        if rows.each_finished()[row]:
            raise ValueError(f"row {row} is finished, so it has no next step. Rewind it first.")
        return rows
