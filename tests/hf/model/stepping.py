"""Stepping a model through forks and swaps of its rows, and on a chosen number of threads."""

import contextlib

import numpy as np
import torch

from pydecode import hf
from tests.hf.tiny import VOCAB, uncached_logits

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
# Keep, fork, swap within prompts, reorder, drop the longest row, keep, fork from one row.
PARENTS = [[0, 1, 2], [0, 0, 1, 2, 2], [1, 0, 2, 4, 4], [4, 2, 0, 1, 3], [0, 1], [0, 1], [1, 1, 1]]


def assert_rows_are_as_if_alone(model, prompts=PROMPTS, steps=PARENTS, runner=None):
    assert_runners_give_uncached_logits(model, [runner], prompts, steps)


def assert_runners_give_uncached_logits(model, runners, prompts=PROMPTS, steps=PARENTS):
    """Step the runners side by side, so that the uncached logits are computed only once."""

    def check(logits_of_runners):
        expected = torch.stack([uncached_logits(model, *row) for row in rows])
        for logits in logits_of_runners:
            torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)

    random = np.random.default_rng(0)
    stepped = [hf.Model(model, runner=runner) for runner in runners]
    rows = [(prompt, []) for prompt in prompts]
    check([each.start(prompts) for each in stepped])
    for parents in steps:
        tokens = random.integers(4, VOCAB, len(parents))
        rows = [(rows[p][0], [*rows[p][1], int(t)]) for p, t in zip(parents, tokens, strict=True)]
        check([each.advance(tokens, np.array(parents)) for each in stepped])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
