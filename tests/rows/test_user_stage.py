"""A Python function in `order`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import LogitsError, Sampler
from tests import backends, workloads
from tests.beam.models import batched, formula
from tests.core.test_oracle_agreement import Batch, check_batches
from tests.oracle.beam import search
from tests.workloads import FULL, pick

ROW = np.array([1, 3, -np.inf, 3, 2, 0], np.float32)


def drop_the_best(ids, values):
    return np.arange(len(ids)) >= (len(ids) > 1)


def keep_like_the_best(ids, values):
    return ids % 3 == ids[0] % 3


def reshape(ids, values):
    return np.where(ids % 5 == (ids[0] + 1) % 5, -np.inf, np.clip(values, -4, 4) / 2 + ids % 3)


FUNCTIONS = (drop_the_best, keep_like_the_best, reshape)


@pytest.mark.parametrize("shape", workloads.SHAPES)
def test_functions_anywhere_in_the_order_equal_the_oracle(shape, record_property):
    rng = np.random.default_rng(list(shape.encode()))

    def choose(rng, pool):
        order = rng.permutation(list(workloads.STAGES)).tolist()
        for _ in range(pick(rng, 1, 2)):
            order.insert(rng.integers(len(order) + 1), pick(rng, *FUNCTIONS))
        return workloads.settings(rng, pool) | {"order": order}

    def batch():
        return Batch(rng, workloads.logits(rng, shape, 6, pick(rng, 1, 7, 130, 1000)), choose)

    check_batches(batch, 2000 if FULL else 70, record_property)


def test_a_function_gets_the_survivors_best_first_over_the_temperature():
    calls = []

    def look(ids, values):
        calls.append((ids, values))
        return values

    settings = {"temperature": 0.5, "top_k": 4, "order": [look, "temperature", "top_k", look]}
    assert_array_equal(pydecode.process(ROW, **settings), [2, 6, -np.inf, 6, 4, -np.inf])
    pydecode.sample(-ROW[:2])  # What the function kept is its own, and no scratch memory.
    assert [(ids.tolist(), values.tolist()) for ids, values in calls] == [
        ([1, 3, 4, 0, 5], [3, 3, 2, 1, 0]),
        ([1, 3, 4, 0], [6, 6, 4, 2]),
    ]


def test_a_function_may_return_a_list_or_change_the_values_in_place():
    def in_place(ids, values):
        values[ids != 4] = -np.inf
        return values

    assert pydecode.sample(ROW, order=[in_place]) == 4
    assert pydecode.sample(ROW, order=[lambda ids, values: [t == 5 for t in ids]]) == 5


def test_infinite_results_are_equally_likely():
    order = [lambda ids, values: np.where(ids >= 4, np.inf, values)]
    assert_array_equal(pydecode.probs(ROW, order=order), [0, 0, 0, 0, 0.5, 0.5])


def fail(ids, values):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (fail, KeyError, "mine"),
        (lambda ids, values: None, TypeError, "booleans"),
        (lambda ids, values: ids[:2], TypeError, "np.isin"),
        (lambda ids, values: "all", TypeError, "stage"),
        (lambda ids, values: True, ValueError, "each of its 5 tokens"),
        (lambda ids, values: values[1:], ValueError, "each of its 5 tokens"),
        (lambda ids, values: values * np.nan, ValueError, "NaN for token 1"),
        (lambda ids, values: ids < 0, LogitsError, "row 1 .*order"),
        (lambda ids, values: values - np.inf, LogitsError, "row 1 .*order"),
        (lambda ids, values: ids.sort(), ValueError, "read-only"),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_function_that_fails_says_why_and_changes_no_row(function, error, message, threads):
    sampler, logits = Sampler(prompt=[[0], [1]], seed=0), np.stack([ROW, ROW])
    sampler.update(rows=[1], order=[function])
    with backends.use(threads=threads), pytest.raises(error, match=message):
        sampler.step(logits)
    sampler.update(order=None)
    assert_array_equal(sampler.step(logits), pydecode.sample(logits, prompt=[[0], [1]], seed=0))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_function_may_itself_call_pydecode(rng, threads):
    def nested(ids, values):
        pydecode.sample(np.zeros((2, 70_000)), top_p=0.5, order=["top_p", drop_the_best])
        return pydecode.probs(values, top_k=7) > 0

    logits = rng.normal(size=(16, 20_000)).astype(np.float32)
    with backends.use(threads=threads):
        tokens = pydecode.sample(logits, seed=0, order=[nested])
    assert_array_equal(tokens, pydecode.sample(logits, seed=0, top_k=7))


@pytest.mark.parametrize(
    "meddle",
    [
        lambda sampler: sampler.step([ROW]),
        lambda sampler: sampler.accept([1]),
        lambda sampler: sampler.select([0, 0]),
        lambda sampler: sampler.update(order=None),
        lambda sampler: sampler.add(prompt=[[1]]),
        lambda sampler: sampler.rewind(0),
    ],
)
def test_a_function_cannot_change_the_sampler_that_is_running_it(meddle):
    def meddling(ids, values):
        meddle(sampler)
        return values

    sampler = Sampler(prompt=[[0]], order=[meddling])
    with pytest.raises(RuntimeError):
        sampler.step([ROW])
    assert [row.tolist() for row in sampler.generated] == [[]]


def test_a_sampler_with_a_function_can_be_pickled():
    sampler = pickle.loads(
        pickle.dumps(Sampler(temperature=0, order=[drop_the_best, "temperature"]))
    )
    assert sampler.step(ROW) == 3


@pytest.mark.parametrize("function", FUNCTIONS)
def test_beam_sampling_runs_a_function_as_the_oracle_does(function):
    model = formula(90, 1)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "do_sample": True}
    options |= {"seed": 2, "temperature": 1.5, "top_k": 20}
    options["order"] = ["temperature", function, "top_k"]
    (ours,) = pydecode.generate(batched(model), [[1]], **options)
    wanted = search(model, [1], **options)
    assert [result.tokens for result in ours] == [result.tokens for result in wanted]
    assert_allclose([r.score for r in ours], [r.score for r in wanted], atol=1e-4)


def test_an_exception_in_beam_sampling_reaches_the_caller():
    beams = pydecode.BeamSearch([[1]], num_beams=2, max_new_tokens=2, do_sample=True, order=[fail])
    with pytest.raises(KeyError, match="mine"):
        beams.step([ROW])
    assert [list(row) for row in beams.sequences()] == [[1]]
