"""A quick hash of a torch model's weights."""

import hashlib
from typing import Any

_VALUES_PER_TENSOR = 256


def hash_sample_of_weights(model: Any) -> str:
    """Hash a sample of values from all over each tensor."""
    hashed = hashlib.sha256()
    for parameter in model.parameters():
        if not parameter.is_meta:
            values = parameter.detach().reshape(-1)
            stride = (len(values) // _VALUES_PER_TENSOR) | 1  # odd, so as to visit many columns
            hashed.update(values[::stride].cpu().float().numpy().tobytes())
    return hashed.hexdigest()[:16]
