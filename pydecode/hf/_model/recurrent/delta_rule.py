"""The gated delta rule over packed tokens, as in Qwen 3.5's linear attention.

A state S is ``[heads, key_dim, value_dim]``, in float32. For each token and head::

    S *= exp(log_decay)
    S += outer(key, beta * (value - key @ S))
    out = query @ S / sqrt(key_dim)
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode import _core
from pydecode._engine.runners.packing import Segments
from pydecode.hf._model.recurrent.arrays import as_floats, as_vectors, fit_the_core
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.waves import Group
from pydecode.hf._model.tensors import as_array, as_tensor

_NORM_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    """What the tokens bring. Consecutive heads may share a query and a key."""

    queries: Tensor  # [tokens, key_heads, key_dim]
    keys: Tensor  # the same
    values: Tensor  # [tokens, heads, value_dim]
    log_decays: Tensor  # [tokens, heads]
    betas: Tensor  # the same


def delta_rule(
    pool: StatePool,
    layer: int | None,
    inputs: DeltaInputs,
    *,
    normalizes: bool,
    chunked: Callable[..., tuple[Tensor, Tensor]],
) -> Tensor:
    """Return ``[tokens, heads, value_dim]``. `normalizes` gives queries and keys a length of 1.

    `chunked` is the model's own function for a batch of long sequences.
    """
    _, heads, value_dim = inputs.values.shape
    shape = heads, inputs.keys.shape[2], value_dim
    states = pool.next_states(layer, shape, torch.float32, inputs.values.device)
    if pool.in_core and fit_the_core(inputs.queries, inputs.keys, inputs.values):
        return _run_in_core(pool.segments, states, inputs, normalizes)

    def advance(group: Group, start: Tensor, *padded: Tensor) -> tuple[Tensor, Tensor]:
        batch = DeltaInputs(*padded)
        if group.tokens.shape[1] == 1:
            return _step(start, batch, normalizes), start
        return chunked(
            batch.queries,
            batch.keys,
            batch.values,
            g=group.without_padding(batch.log_decays),
            beta=group.without_padding(batch.betas),
            initial_state=start,
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalizes,
        )

    return pool.waves(states.device).run(advance, states, *inputs)


def _run_in_core(
    segments: Segments, states: Tensor, inputs: DeltaInputs, normalizes: bool
) -> Tensor:
    values = as_vectors(inputs.values)
    out = np.empty(values.shape, values.dtype)
    _core.delta_rule(
        as_vectors(inputs.queries),
        as_vectors(inputs.keys),
        values,
        (as_floats(inputs.log_decays), as_floats(inputs.betas), normalizes),
        as_array(states),
        segments,
        out,
        torch.get_num_threads(),
    )
    return as_tensor(out)


def _step(states: Tensor, batch: DeltaInputs, normalizes: bool) -> Tensor:
    """Advance states in place by one token each. The inputs are ``[segments, 1, ...]``."""
    _, heads, key_dim, value_dim = states.shape
    vectors = torch.stack((batch.queries, batch.keys)).float()
    if normalizes:
        vectors = vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + _NORM_EPSILON)
    if vectors.shape[3] != heads:
        vectors = vectors.repeat_interleave(heads // vectors.shape[3], dim=3)
    queries, keys = vectors.reshape(2, -1, 1, key_dim)

    matrices = states.view(-1, key_dim, value_dim)
    matrices.mul_(batch.log_decays.float().exp().reshape(-1, 1, 1))
    errors = batch.values.reshape(-1, 1, value_dim) - torch.bmm(keys, matrices)
    matrices.addcmul_(keys.transpose(1, 2), errors * batch.betas.reshape(-1, 1, 1))
    out: Tensor = torch.bmm(queries, matrices) * key_dim**-0.5
    return out.view(batch.values.shape).to(batch.queries.dtype)
