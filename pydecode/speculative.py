"""Speculative decoding that leaves a seed's tokens as they are."""

import math
from typing import Any

import numpy as np

from pydecode._inputs.arrays import like, read_integers, read_logits, read_mask, untraced
from pydecode._inputs.per_row import is_scalar
from pydecode._rows import core
from pydecode._rows.core import RowPlan
from pydecode._rows.settings import Configs


@untraced
def verify_draft(
    draft_tokens: Any,
    target_logits: Any,
    config: Configs = None,
    *,
    prompt: Any = None,
    generated: Any = None,
    mask: Any = None,
    seed: Any = None,
    stream: Any = None,
    step: Any = None,
    **settings: Any,
) -> tuple[Any, Any]:
    """Keep the drafted tokens that plain sampling would have drawn, and draw one more.

    The output is plain sampling's, token for token, whatever made the draft. A draft that was
    drawn with the same seed, stream and settings is accepted far more often than another.

    Parameters
    ----------
    draft_tokens : integer array, shape [rows, n]
        A shorter draft is a shorter list, or is padded at its end with negative ids.
    target_logits : array, shape [rows, n + 1, vocab]
        The target model's logits before each drafted token, and after the last.
    mask : array, optional
        As for `sample`, with a row for each of those positions.
    config, prompt, generated, seed, stream, step, **settings
        As for `sample`, for the first position. `generated` does not include the draft.

    Returns
    -------
    tokens : int64 array, shape [rows, n + 1]
        Row r has ``counts[r]`` tokens, and then -1. Nothing follows an EOS token.
    counts : int64 array, shape [rows]

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> target = np.eye(4)[[[1, 2, 3]]] * 50  # sure of 1, then 2, then 3
    >>> pydecode.verify_draft([[1, 0]], target, seed=0)
    (array([[ 1,  2, -1]]), array([2]))
    """
    plan = RowPlan(config, settings, prompt, generated, seed, stream, step)
    logits = read_logits(target_logits, "target_logits")
    draft = read_integers("draft_tokens", _padded(draft_tokens))
    if draft.ndim == 0 or logits.shape[:-1] != (*draft.shape[:-1], draft.shape[-1] + 1):
        raise ValueError(
            "draft_tokens must be [rows, n] and target_logits [rows, n + 1, vocab], got "
            f"{list(draft.shape)} and {list(logits.shape)}."
        )
    if draft.size and draft.max() >= logits.shape[-1]:
        raise ValueError(
            f"token id {draft.max()} in draft_tokens is outside the vocabulary of target_logits, "
            f"which has {logits.shape[-1]} tokens."
        )
    masks = read_mask(mask, logits.shape)
    shape = draft.shape[:-1]
    rows = plan.rows(math.prod(shape), stateless="verify_draft")

    tokens = np.full(logits.shape[:-1], -1, np.int64)
    going = np.ones(shape, bool)
    for at in range(logits.shape[-2]):
        rows.set_finished(~going.reshape(-1))
        try:
            allowed = None if masks is None else masks[..., at, :]
            drawn = core.run(rows.draw, logits[..., at, :], allowed, True)
        except ValueError as error:
            error.add_note(f"This is at position {at} of target_logits.")
            raise
        tokens[..., at] = np.where(going, drawn, -1)
        if at < draft.shape[-1]:
            ended = np.array(rows.each_finished(), bool).reshape(shape)
            going &= (drawn == draft[..., at]) & ~ended
    return like(target_logits, tokens), like(target_logits, np.asarray((tokens >= 0).sum(-1)))


def _padded(drafts: Any) -> Any:
    """Pad a list of drafts to the length of its longest. Anything else passes."""
    if not isinstance(drafts, list | tuple) or any(map(is_scalar, drafts)):
        return drafts
    width = max(map(len, drafts), default=0)
    return [row if len(row) == width else [*row, *[-1] * (width - len(row))] for row in drafts]
