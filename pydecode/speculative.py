"""Speculative decoding that leaves a seed's tokens as they are."""

import math
from typing import Any

import numpy as np

from pydecode import _core
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, like, read_integers, read_logits, read_mask, untraced
from pydecode._inputs.per_row import is_scalar
from pydecode._rows import core
from pydecode._rows.core import RowPlan
from pydecode._rows.settings import Configs
from pydecode._rows.streams import Seed


@untraced
def verify_draft(
    draft_tokens: ArrayLike,
    target_logits: ArrayLike,
    config: Configs = None,
    *,
    prompt: ArrayLike | None = None,
    generated: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    seed: Seed = None,
    stream: int | ArrayLike | None = None,
    step: int | ArrayLike | None = None,
    **settings: Any,
) -> tuple[ArrayLike, ArrayLike]:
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
    plan = RowPlan(
        config, settings, prompt=prompt, generated=generated, seed=seed, stream=stream, step=step
    )
    logits = read_logits(target_logits, "target_logits")
    draft = _read_draft(draft_tokens, logits.shape)
    masks = read_mask(mask, logits.shape)
    rows = plan.rows(math.prod(draft.shape[:-1]), stateless="verify_draft")
    tokens = _draw_while_draft_agrees(rows, logits, masks, draft)
    counts = np.asarray((tokens >= 0).sum(axis=-1))
    return like(target_logits, tokens), like(target_logits, counts)


def _read_draft(draft_tokens: object, logits_shape: tuple[int, ...]) -> Array:
    """Return the drafts as one padded array, checked against the shape of the target's logits."""
    draft = read_integers("draft_tokens", _padded(draft_tokens))
    if draft.ndim == 0 or logits_shape[:-1] != (*draft.shape[:-1], draft.shape[-1] + 1):
        raise ValueError(
            "draft_tokens must be [rows, n] and target_logits [rows, n + 1, vocab], got "
            f"{list(draft.shape)} and {list(logits_shape)}."
        )
    vocab = logits_shape[-1]
    if draft.size and draft.max() >= vocab:
        raise ValueError(
            f"token id {draft.max()} in draft_tokens is outside the vocabulary of target_logits, "
            f"which has {vocab} tokens."
        )
    return draft


def _draw_while_draft_agrees(
    rows: _core.Rows, logits: Array, masks: Array | None, draft: Array
) -> Array:
    """Draw position by position. A row stops after EOS, or a token that its draft did not guess."""
    batch_shape = draft.shape[:-1]
    draft_length = draft.shape[-1]
    tokens = np.full(logits.shape[:-1], -1, np.int64)
    is_active = np.ones(batch_shape, bool)
    advance = True  # each token joins its row's history, for the next position
    for position in range(draft_length + 1):
        rows.set_finished(~is_active.reshape(-1))
        mask = None if masks is None else masks[..., position, :]
        try:
            drawn = core.run(rows.draw, logits[..., position, :], mask, advance)
        except ValueError as error:
            error.add_note(f"This is at position {position} of target_logits.")
            raise
        tokens[..., position] = np.where(is_active, drawn, -1)
        if position < draft_length:
            has_ended = np.array(rows.each_finished(), bool).reshape(batch_shape)
            is_active &= (drawn == draft[..., position]) & ~has_ended
    return tokens


def _padded(drafts: object) -> object:
    """Pad a list of drafts to the length of its longest. Anything else passes."""
    if not isinstance(drafts, list | tuple) or any(map(is_scalar, drafts)):
        return drafts
    width = max(map(len, drafts), default=0)
    padded = []
    for draft in drafts:
        padding = [-1] * (width - len(draft))
        padded.append([*draft, *padding] if padding else draft)
    return padded
