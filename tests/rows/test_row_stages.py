"""A function in `order` that has a parameter named `row`."""

import copy
import functools
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import pydecode
from pydecode import Sampler
from tests import oracle
from tests.beam.models import assert_same, batched, finish, formula
from tests.rows.stages import tiring

MODEL = formula(40)


def expected_logits(sequence, prompt_length):
    """Return what `tiring` gives, with no state."""
    best = [MODEL(sequence[:n]).argmax() for n in range(prompt_length, len(sequence) + 1)]
    return (MODEL(sequence) - 3.0 * np.bincount(best, minlength=40)).astype(np.float32)


def step(sampler, prompts):
    rows = zip(prompts, sampler.generated, strict=True)
    return sampler.step(np.stack([MODEL([*prompt, *tokens]) for prompt, tokens in rows]))


def test_a_stage_sees_its_own_row():
    seen = []

    def look(ids, values, row):
        seen.append((row.prompt.tolist(), row.generated.tolist(), row.step))
        return values

    history = {"prompt": [[-1, 5], [6, 7]], "generated": [[], [1, 2]]}
    pydecode.sample(np.zeros((2, 9)), order=[look], **history)
    pydecode.probs(np.zeros(9), order=[look], step=40)
    assert seen == [([5], [], 0), ([6, 7], [1, 2], 2), ([], [], 40)]


@pytest.mark.parametrize("batch_size", [1, 32])
def test_a_stage_with_state_equals_the_oracle_at_any_batch_size(batch_size):
    prompts = [[n, n + 1][: 1 + n % 2] for n in range(16)]
    options = {"max_new_tokens": 9, "num_return_sequences": 2, "eos_token_id": 0, "seed": 5}
    found = pydecode.generate(
        batched(MODEL), prompts, order=[tiring], batch_size=batch_size, **options
    )
    for prompt, results in zip(prompts, found, strict=True):
        for sample, result in enumerate(results):
            stream = oracle.sample_stream(oracle.hash_items(prompt), sample)
            for n, token in enumerate(result.tokens):
                logits = expected_logits(prompt + result.tokens[:n], len(prompt))
                assert token == oracle.Row(logits, seed=5, stream=stream, step=n).token


def test_state_follows_forks_rewinds_copies_and_pickles():
    prompts, sampler = [[1], [2]], Sampler(prompt=[[1], [2]], seed=0, order=[tiring])
    for _ in range(4):
        step(sampler, prompts)
    sampler.select([1, 0, 1])
    sampler.add(prompt=[[3]])
    prompts = [[2], [1], [2], [3]]
    for _ in range(3):
        step(sampler, prompts)
    sampler.rewind([5, 0, 2, 3])
    for twin in (copy.copy(sampler), pickle.loads(pickle.dumps(sampler)), sampler):
        twin.rewind([1, 1, 1, 0])
        for _ in range(3):
            rows = [[*p, *tokens] for p, tokens in zip(prompts, twin.generated, strict=True)]
            found = twin.step_with_logprobs(np.stack(list(map(MODEL, rows))), kind="processed")
            exact = oracle.log_softmax([expected_logits(row, 1) for row in rows])
            assert found.logprobs == pytest.approx(exact[range(4), found.tokens], abs=1e-5)


def test_a_failed_step_and_an_explanation_leave_the_state_as_it_was():
    sampler = Sampler(prompt=[[1], [2]], seed=0, order=[tiring])
    step(sampler, [[1], [2]])
    before = pickle.dumps(sampler)
    with pytest.raises(pydecode.LogitsError):
        sampler.step(np.stack([MODEL([1]), np.full(40, np.nan)]))
    logits = np.stack([MODEL([1]), MODEL([2])])
    explanation = pydecode.explain(logits, sampler, row=1)
    assert pickle.dumps(sampler) == before
    assert explanation.stages[-1].name == "tiring"
    assert sampler.step(logits)[1] == explanation.drawn


@pytest.mark.parametrize("replacement", [True, False])
def test_each_beam_has_the_state_of_its_own_path(replacement):
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 6, "do_sample": True}
    options |= {"seed": 2, "replacement": replacement, "renormalize_logits": replacement}
    search = pydecode.BeamSearch([[1], [2]], order=[tiring], **options)
    for _ in range(3):
        with pytest.raises(pydecode.LogitsError):
            search.step(np.vstack([batched(MODEL)(search.sequences())[:-1], np.full(40, np.nan)]))
        search.step(batched(MODEL)(search.sequences()))
    found = finish(pickle.loads(pickle.dumps(search)), MODEL)
    plain = pydecode.BeamSearch([[1], [2]], **options)
    for pair in zip(found, finish(plain, lambda row: expected_logits(row, 1)), strict=True):
        assert_same(*pair)


def test_two_stages_share_one_dict():
    def count(ids, values, row):
        row.state["calls"] = row.state.get("calls", 0) + 1
        return ids == row.state["calls"] if row.state["calls"] % 2 == 0 else values

    sampler = Sampler(order=[count, count])
    assert [sampler.step(np.zeros(9)) for _ in range(3)] == [2, 4, 6]


def test_a_call_that_keeps_nothing_refuses_state():
    for call in (
        pydecode.sample,
        pydecode.probs,
        functools.partial(pydecode.explain, generated=[1]),
    ):
        with pytest.raises(ValueError, match=r"row\.state lasts .* Use a Sampler"):
            call(MODEL([0]), order=[tiring])
    assert pydecode.explain(MODEL([0]), order=[tiring]).stages[-1].kept == 40


def test_state_that_cannot_be_copied_is_named():
    def locking(ids, values, row):
        row.state["lock"] = threading.Lock()
        return values

    sampler = Sampler(order=[locking])
    sampler.step(np.zeros(3))
    with pytest.raises(TypeError, match="Keep only data"):
        sampler.step(np.zeros(3))


def test_generate_keeps_only_the_latest_state_and_frees_that():
    class Mark:
        pass

    marks, alive = [], []

    def marking(ids, values, row):
        row.state["mark"] = Mark()
        marks.append(weakref.ref(row.state["mark"]))
        alive.append(sum(mark() is not None for mark in marks))
        return values

    pydecode.generate(batched(MODEL), [[1]], max_new_tokens=20, order=[marking])
    gc.collect()
    assert max(alive) == 2
    assert not any(mark() for mark in marks)


class Callable:
    def __call__(self, ids, values, row):
        return ids == row.step


@pytest.mark.parametrize(
    ("stage", "token"),
    [
        (lambda ids, values, *, row: ids == row.step, 3),
        (lambda ids, values, row=None: ids == row.step, 3),
        (lambda ids, values, row, /: ids == row.step, 3),
        (lambda row, ids, values: ids == row.step, 3),
        (lambda ids, values, extra=1, row=None: ids == row.step + extra, 4),
        (functools.partial(lambda a, ids, values, row: ids == row.step + a, 2), 5),
        (Callable(), 3),
        # These have a `row` that means something else.
        (lambda ids, values, row=6: ids == row, 6),
        (functools.partial(lambda ids, values, row: ids == row, row=7), 7),
        (lambda ids, row: (ids == 1) & (row == 0), 1),
    ],
)
def test_which_parameters_ask_for_the_row(stage, token):
    assert pydecode.sample(np.zeros(9), step=3, order=[stage]) == token
    assert pydecode.explain(np.zeros(9), step=3, order=[stage], seed=0).drawn == token
