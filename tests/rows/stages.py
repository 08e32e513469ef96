"""A stage that keeps state for each row."""

import numpy as np


def tiring(ids, values, row):
    """Lower each token by how often it has been the best, which the tokens alone don't tell."""
    counts = row.state.setdefault("counts", {})
    counts[int(ids[0])] = counts.get(int(ids[0]), 0) + 1
    row.state.setdefault("steps", []).append(row.step)
    assert row.state["steps"] == list(range(len(row.generated) + 1))
    return values - 3.0 * np.array([counts.get(token, 0) for token in ids.tolist()])
