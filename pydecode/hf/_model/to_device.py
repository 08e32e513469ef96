"""Sending a call's tables of indices to the model's device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pydecode._inputs.arrays import Array


def to_device(tables: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Return arrays of integers as int64 tensors of their shapes, in one copy for all."""
    joined = torch.from_numpy(np.concatenate(tables, axis=None, dtype=np.int64)).to(device)
    parts = joined.split_with_sizes([table.size for table in tables])
    return [part.view(table.shape) for part, table in zip(parts, tables, strict=True)]
