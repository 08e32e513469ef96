"""Mamba 2's selective scan over packed tokens.

A state S is ``[heads, state_dim, head_dim]``, in float32. For each token and head::

    dt = clamp(softplus(raw_step + dt_bias), *time_step_limit)
    S = S * exp(-exp(A_log) * dt) + outer(B, dt * x)
    out = C @ S + D * x
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pydecode import _core
from pydecode._engine.runners.packing import Segments
from pydecode.hf._model.recurrent.arrays import as_floats, as_vectors, fit_the_core
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.waves import Group
from pydecode.hf._model.tensors import as_array, as_tensor

_SMALLEST_CHUNK = 16  # tokens: what a GPU's kernel can multiply


class ScanInputs(NamedTuple):
    """What the tokens bring. The consecutive heads of a group share its B and C."""

    values: Tensor  # x: [tokens, heads, head_dim]
    keys: Tensor  # B: [tokens, groups, state_dim]
    queries: Tensor  # C: the same
    steps: Tensor  # [tokens, heads]


class ScanSettings(NamedTuple):
    """What a layer brings. Each tensor is ``[heads]``."""

    log_rates: Tensor  # A_log
    step_biases: Tensor  # dt_bias
    skips: Tensor  # D
    step_limits: tuple[float, float]
    chunk_size: int


def scan(
    pool: StatePool,
    layer: int | None,
    inputs: ScanInputs,
    settings: ScanSettings,
    *,
    chunked: Callable[..., tuple[Tensor, Tensor]],
) -> Tensor:
    """Return ``[tokens, heads, head_dim]``, in float32.

    `chunked` is the model's own function for a batch of long sequences.
    """
    _, heads, head_dim = inputs.values.shape
    shape = heads, inputs.keys.shape[2], head_dim
    states = pool.next_states(layer, shape, torch.float32, inputs.values.device)
    if pool.in_core and fit_the_core(inputs.queries, inputs.keys, inputs.values):
        return _scan_in_core(pool.segments, states, inputs, settings)

    rates = -settings.log_rates.float().exp()
    steps = functional.softplus(inputs.steps + settings.step_biases.to(inputs.steps.dtype))
    inputs = inputs._replace(steps=steps.clamp(*settings.step_limits))

    def advance(group: Group, start: Tensor, *padded: Tensor) -> tuple[Tensor, Tensor]:
        batch = ScanInputs(*padded)
        length = group.tokens.shape[1]
        if length == 1:
            return _step(start, batch, rates, settings.skips), start
        # A chunk costs the square of its size, however little of it is filled.
        chunk_size = max(1 << (length - 1).bit_length(), _SMALLEST_CHUNK)
        out, end = chunked(
            batch.values,
            group.without_padding(batch.steps),
            rates,
            batch.keys,
            batch.queries,
            chunk_size=min(chunk_size, settings.chunk_size),
            D=settings.skips,
            initial_states=start.transpose(2, 3).contiguous(),
            return_final_states=True,
        )
        return out.float(), end.transpose(2, 3).float()

    return pool.waves(states.device).run(advance, states, *inputs)


def _scan_in_core(
    segments: Segments, states: Tensor, inputs: ScanInputs, settings: ScanSettings
) -> Tensor:
    rule = (
        as_floats(inputs.steps),
        as_floats(settings.step_biases),
        as_floats(settings.log_rates),
        as_floats(settings.skips),
        *settings.step_limits,
    )
    out = np.empty(inputs.values.shape, np.float32)
    _core.selective_scan(
        as_vectors(inputs.queries),
        as_vectors(inputs.keys),
        as_vectors(inputs.values),
        rule,
        as_array(states),
        segments,
        out,
        torch.get_num_threads(),
    )
    return as_tensor(out)


def _step(states: Tensor, batch: ScanInputs, rates: Tensor, skips: Tensor) -> Tensor:
    """Advance states in place by one token each. The inputs are ``[segments, 1, ...]``."""
    segments, _, state_dim, head_dim = states.shape
    groups = batch.keys.shape[2]
    values, steps = batch.values.float(), batch.steps.float()

    matrices = states.view(segments, groups, -1, state_dim, head_dim)
    matrices.mul_((steps * rates).exp().reshape(segments, groups, -1, 1, 1))
    keys = batch.keys.reshape(segments, groups, 1, state_dim, 1)
    matrices.addcmul_(keys, (values * steps[..., None]).reshape(segments, groups, -1, 1, head_dim))
    out = batch.queries.float().reshape(segments, groups, 1, 1, state_dim) @ matrices
    return torch.addcmul(out.reshape(values.shape).float(), values, skips[:, None])
