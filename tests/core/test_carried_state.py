"""Mirostat and adaptive-p from step to step. test_sampler.py mixes them with every operation."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import LogitsError, Sampler, SamplingConfig
from tests import oracle, workloads
from tests.workloads import FULL, pick

LOGITS = 2 * np.random.default_rng(0).normal(size=(8, 2, 200)).astype(np.float32)

each_stage = pytest.mark.parametrize(
    "settings",
    [
        {"mirostat": 1, "mirostat_tau": 3, "mirostat_eta": 0.7},
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.7},
        {"adaptive_p_target": 0.2, "adaptive_p_decay": 0.3},
    ],
    ids=["mirostat_1", "mirostat_2", "adaptive_p"],
)


def started(settings, steps=4):
    sampler = Sampler(prompt=[[1], [2]], seed=5, **settings)
    for logits in LOGITS[:steps]:
        sampler.step(logits)
    return sampler


def state_of(sampler):
    """Show the state by the distribution that a copy would draw from."""
    logits = np.tile(-1.1 * np.log(np.arange(1, 201)), (len(sampler.generated), 1))
    return copy.deepcopy(sampler).step_with_logprobs(logits, top=1, kind="processed").top_logprobs


@pytest.mark.parametrize("shape", workloads.SHAPES)
def test_tokens_and_distributions_equal_the_oracles_step_by_step(isa, shape, record_property):
    rng = np.random.default_rng(list(shape.encode()))
    steps = excused = 0
    for _ in range(150 if FULL else 5):
        vocab = pick(rng, 1, 2, 65, 130, 1000, 4097, *([50_257] if FULL else []))
        settings = workloads.settings(rng, rng.integers(vocab, size=3), carried=1)
        settings |= dict.fromkeys(["eos_token_id", "min_length", "min_new_tokens"])
        sampler, state, generated = Sampler(seed=1, stream=2, **settings), None, []
        for row in workloads.logits(rng, shape, 6, vocab, pick(rng, *workloads.DTYPES)):
            inputs = {"generated": generated, "state": state, "seed": 1, "stream": 2}
            try:
                wanted = oracle.Row(row, **inputs, **settings)
            except oracle.BadRowError:
                break
            shown = copy.copy(sampler).step_with_logprobs(row, top=vocab, kind="processed")
            best_first = np.sort(wanted.probs)[::-1]
            try:
                assert sampler.step(row) == shown.tokens == wanted.token, settings
                assert_allclose(
                    np.exp(shown.top_logprobs), best_first, 2e-5, 1e-30, err_msg=str(settings)
                )
            except AssertionError:
                if not wanted.close:
                    raise
                excused += 1
                break
            steps += 1
            if wanted.close:
                break  # The state may rest on either answer.
            generated, state = [*generated, wanted.token], wanted.next_state
    record_property("draws", steps)
    record_property("excused_rows", excused)
    assert excused <= 0.1 * steps


@each_stage
def test_only_a_token_that_the_stage_drew_moves_the_state(settings):
    sampler = started(settings)
    before = state_of(sampler)
    sampler.accept([[5, 6], [7]])
    assert_array_equal(state_of(sampler), before)
    sampler.step(LOGITS[5])
    assert (state_of(sampler) != before).any()


@each_stage
def test_a_rewind_restores_the_state_of_that_step(settings):
    sampler = started(settings, 7)
    sampler.accept([3, 4])
    for back, steps in [(1, 7), (3, 4), (4, 0)]:
        sampler = pickle.loads(pickle.dumps(sampler))
        sampler.rewind(back)
        assert_array_equal(state_of(sampler), state_of(started(settings, steps)))


@each_stage
def test_the_state_follows_its_row_and_an_added_row_starts_afresh(settings):
    sampler = started(settings)
    before, fresh = state_of(sampler), state_of(started(settings, 0))
    sampler.select([1, 1, 0])
    sampler.add(prompt=[[9]])
    sampler.update(repetition_scope="generated")
    assert_array_equal(state_of(sampler), [*before[[1, 1, 0]], fresh[0]])


@each_stage
def test_a_step_that_fails_in_one_row_moves_no_rows_state(settings):
    sampler, broken = started(settings), LOGITS[4].copy()
    broken[1, 7] = np.nan
    with pytest.raises(LogitsError):
        sampler.step(broken)
    assert_array_equal(state_of(sampler), state_of(started(settings)))


@each_stage
def test_generate_carries_the_state_as_a_sampler_does(settings):
    def model(sequences):
        return [LOGITS[len(ids) - 1, ids[0] - 1] for ids in sequences]

    results = pydecode.generate(model, [[1], [2]], max_new_tokens=[3, 8], seed=5, **settings)
    first, second = started(settings, 8).generated
    assert [row[0].tokens for row in results] == [first[:3].tolist(), second.tolist()]


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_mean_surprise_at_tau(version):
    logits = -1.1 * np.log(np.arange(1, 2001))
    sampler = Sampler(mirostat=version, mirostat_tau=3, seed=0)
    logprobs = [sampler.step_with_logprobs(logits, kind="processed").logprobs for _ in range(1500)]
    assert -np.mean(logprobs) / np.log(2) == pytest.approx(3, abs=0.05)


STATELESS_CALLS = {
    "sample": lambda **given: pydecode.sample(LOGITS[0], **given),
    "probs": lambda **given: pydecode.probs(LOGITS[0], **given),
    "process": lambda **given: pydecode.process(LOGITS[0], **given),
    "verify_draft": lambda **given: pydecode.verify_draft([[0], [0]], LOGITS[:2], **given),
    "beam_sampling": lambda **given: pydecode.BeamSearch(
        [[1], [2]], num_beams=2, max_new_tokens=2, do_sample=True, **given
    ),
}


@each_stage
@pytest.mark.parametrize("name", STATELESS_CALLS)
def test_what_keeps_no_state_refuses_the_stage_and_points_to_sampler(name, settings):
    config = SamplingConfig(**settings)
    for given in (settings, {"config": config}, {"config": [SamplingConfig(), config]}):
        with pytest.raises(ValueError, match=rf"{next(iter(settings))}.*Sampler"):
            STATELESS_CALLS[name](**given)


def test_two_stages_that_carry_state_are_refused_and_change_nothing():
    sampler = started({"mirostat": 2})
    with pytest.raises(ValueError, match="only one"):
        sampler.update(adaptive_p_target=0.5)
    assert_array_equal(state_of(sampler), state_of(started({"mirostat": 2})))
