"""Models whose logits are a formula of the sequence, and ways to run a search on one."""

import functools
from unittest import mock

import numpy as np
import pytest

import pydecode
from pydecode._rows.beam_options import BeamOptions
from tests.oracle.stream import hash_items, mix


def formula(vocab, salt=0, spread=3.0, dtype=np.float32):
    """Return a function from a sequence to logits that no random generator's version changes."""

    @functools.cache
    def logits(sequence):
        start = np.uint64(hash_items([salt, *sequence]))
        unit = (mix(start + np.arange(vocab, dtype=np.uint64)) >> 40) / 2**24
        return (spread * unit / (1.25 - unit)).astype(dtype)

    return lambda sequence: logits(tuple(map(int, sequence)))


def batched(function):
    return lambda sequences: np.stack([function(list(sequence)) for sequence in sequences])


def finish(search, model):
    while not search.done:
        search.step(batched(model)(search.sequences()))
    return search.results()


def run(model, prompts, **options):
    return finish(pydecode.BeamSearch(prompts, **options), model)


def admitting(by_sum):
    """Make new searches admit sampled candidates by their sums, or in the order drawn."""
    init = functools.partialmethod(BeamOptions.__init__, admit_by_sum=by_sum)
    return mock.patch.object(BeamOptions, "__init__", init)


def tokens_of(results):
    return [result.tokens for result in results]


def assert_same(results, expected, within=1e-4):
    assert tokens_of(results) == tokens_of(expected)
    assert [r.finish_reason for r in results] == [r.finish_reason for r in expected]
    scores = [result.score for result in expected]
    assert [r.score for r in results] == pytest.approx(scores, abs=within, rel=1e-6)
