"""Comparing distributions with those of a library that works in float32."""

import numpy as np
from numpy.testing import assert_allclose


def between(rng, low, high):
    """Pick a setting, evenly on a log scale, that float32 holds exactly."""
    return float(np.float32(np.exp(rng.uniform(np.log(low), np.log(high)))))


def logits(rng, rows, vocab):
    """Rows from Zipf-shaped to Gaussian, in which no probability underflows float32."""
    zipf = -rng.uniform(0, 2, (rows, 1)) * np.log(np.arange(1, vocab + 1))
    noise = rng.uniform(0.3, 1.5, (rows, 1)) * rng.normal(size=(rows, vocab))
    return rng.permuted(zipf + noise, axis=1).astype(np.float32)


class Tally:
    """Counts the rows on which the peer's rounding moved a cut past one token."""

    def __init__(self):
        self.rows = self.moved = 0

    def compare(self, ours, theirs, note, rtol=1e-4):
        self.rows += 1
        differing = np.count_nonzero((ours > 1e-30) != (theirs > 1e-30))
        assert differing <= 1, f"row {self.rows}: {note}"
        self.moved += differing
        if differing:
            both = (ours > 0) & (theirs > 0)
            ours, theirs = (p[both] / p[both].sum() for p in (ours, theirs))
        if not np.allclose(ours, theirs, rtol, 1e-30):
            assert_allclose(ours, theirs, rtol, 1e-30, err_msg=f"row {self.rows}: {note}")

    def finish(self, record_property):
        record_property("rows", self.rows)
        record_property("moved", self.moved)
        assert self.rows > 0
        assert self.moved <= self.rows // 100
