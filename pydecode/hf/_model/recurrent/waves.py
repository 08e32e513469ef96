"""How torch runs a recurrence over packed tokens: many segments at once, padded to one length.

A wave is segments that do not wait for each other. A group is those of a wave whose lengths are
within a factor of two. A decoding step is one group, with no padding.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packing import NO_STATE, Segments
from pydecode._inputs.arrays import Array
from pydecode.hf._model.to_device import to_device


class Group(NamedTuple):
    """Segments that run as one batch. Each tensor has a row for each segment."""

    # [segments, length]: places among the packed tokens. A segment is padded with its own last
    # token, so no NaN can come from another.
    tokens: Tensor
    lengths: Tensor
    sources: Tensor
    targets: Tensor
    is_padding: Tensor | None  # [segments, length], or None if there is no padding
    is_fresh: Tensor | None  # whether it starts from zeros, or None if none does

    def without_padding(self, values: Tensor) -> Tensor:
        """Return values of ``[segments, length, heads]``, with zeros for the padding."""
        if self.is_padding is None:
            return values
        return values.masked_fill(self.is_padding[..., None], 0)


# Takes a group, a copy of its states that it may overwrite, and inputs of [segments, length, ...].
# Returns outputs of [segments, length, ...], and the states after each segment's last token.
Advance = Callable[..., tuple[Tensor, Tensor]]


class Waves:
    """The plan of one call of the model, which all its layers share. It takes one copy to send."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        ends = segments.ends.astype(np.int64)
        lengths = np.diff(ends, prepend=0)
        waves = [_by_length(wave, lengths) for wave in _waves(segments)]

        tables: list[Array] = []
        # Where each token's output is, when those of all groups are laid end to end.
        output_places = np.empty(ends[-1], np.int64)
        output_count = 0
        for members in (members for wave in waves for members in wave):
            offsets = np.arange(lengths[members].max())
            tokens = (ends - lengths)[members, None] + offsets
            is_real = tokens < ends[members, None]
            output_places[tokens[is_real]] = output_count + np.flatnonzero(is_real)
            output_count += tokens.size
            tables.append(np.minimum(tokens, ends[members, None] - 1))
            tables += [lengths[members], segments.sources[members], segments.targets[members]]
        tables.append(output_places)
        on_device = iter(to_device(tables, device))

        def next_group(members: list[int]) -> Group:
            tokens = next(on_device)
            group_lengths, sources, targets = next(on_device), next(on_device), next(on_device)
            is_padding = is_fresh = None
            if lengths[members].min() < tokens.shape[1]:
                is_padding = torch.arange(tokens.shape[1], device=device) >= group_lengths[:, None]
            if NO_STATE in segments.sources[members]:
                is_fresh = sources == NO_STATE
                sources = torch.where(is_fresh, targets, sources)  # any row that exists
            return Group(tokens, group_lengths, sources, targets, is_padding, is_fresh)

        self._waves = [[next_group(members) for members in wave] for wave in waves]
        self._output_places = next(on_device)
        is_one_group = len(waves) == 1 and len(waves[0]) == 1
        self._is_rectangle = is_one_group and output_count == len(output_places)

    def run(self, advance: Advance, states: Tensor, *inputs: Tensor) -> Tensor:
        """Advance the pool's `states` over inputs of ``[tokens, ...]``, and return the outputs."""
        outputs = []
        for wave in self._waves:
            # One group may overwrite what another starts from.
            starts = [_starting_states(states, group) for group in wave]
            for group, start in zip(wave, starts, strict=True):
                if self._is_rectangle:
                    padded = [torch.unflatten(values, 0, group.tokens.shape) for values in inputs]
                else:
                    padded = [values[group.tokens] for values in inputs]
                output, end = advance(group, start, *padded)
                states.index_copy_(0, group.targets, end)
                outputs.append(output.flatten(0, 1))
        if self._is_rectangle:
            return outputs[0]
        return torch.cat(outputs).index_select(0, self._output_places)


def _starting_states(states: Tensor, group: Group) -> Tensor:
    start = states.index_select(0, group.sources)
    if group.is_fresh is not None:
        start.masked_fill_(group.is_fresh.view(-1, *[1] * (states.ndim - 1)), 0)
    return start


def _waves(segments: Segments) -> list[list[int]]:
    """Put each segment in the first wave that it can be in. A wave reads before it writes."""
    waves: list[list[int]] = []
    written_in: dict[int, int] = {}  # by state: the last wave that does
    read_in: dict[int, int] = {}
    sources, targets = segments.sources.tolist(), segments.targets.tolist()
    for segment, (source, target) in enumerate(zip(sources, targets, strict=True)):
        after_writes = max(written_in.get(source, -1), written_in.get(target, -1)) + 1
        wave = max(after_writes, read_in.get(target, 0))
        read_in[source] = max(wave, read_in.get(source, 0))
        written_in[target] = wave
        if wave == len(waves):
            waves.append([])
        waves[wave].append(segment)
    return waves


def _by_length(wave: list[int], lengths: Array) -> list[list[int]]:
    groups = collections.defaultdict(list)
    for segment, length in zip(wave, lengths[wave].tolist(), strict=True):
        groups[length.bit_length()].append(segment)
    return list(groups.values())
