"""Beam search equals its definition, and exhaustive search where that is possible."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import pydecode
from tests import backends, workloads
from tests.beam.models import admitting, assert_same, batched, formula, run
from tests.oracle import beam as oracle
from tests.oracle import log_softmax
from tests.workloads import FULL, pick


def random_options(rng, pool, do_sample):
    beams = int(rng.integers(2, 9))
    options = {
        "num_beams": beams,
        "num_return_sequences": beams,
        "max_new_tokens": pick(rng, 1, 3, 6, 12),
        "length_penalty": pick(rng, 0, 1, rng.uniform(-1, 2)),
        "length_norm": pick(rng, "power", "gnmt"),
        "early_stopping": pick(rng, False, True, "never"),
        "renormalize_logits": pick(rng, False, False, True),
        "eos_token_id": workloads.ids(rng, pool, 0, 1, 1, 3) or None,
        "stop": [workloads.ids(rng, pool, 1, 2, 2, 3) for _ in range(pick(rng, 0, 0, 3))],
        "forced_eos_token_id": pick(rng, None, None, None, pool[0]),
    }
    for edit in workloads.EDITS:
        if rng.random() < 0.2:
            options |= edit(rng, pool)
    if options["eos_token_id"]:
        options["eos_token_id"] = sorted(set(options["eos_token_id"]))
    if do_sample:
        options |= {"do_sample": True, "seed": workloads.uint64(rng)}
        stages = {"temperature": rng.uniform(0.3, 2), "top_k": pick(rng, 1, 5, 70)}
        stages |= {"top_p": rng.random(), "min_p": rng.random() / 3}
        options |= {name: value for name, value in stages.items() if rng.random() < 0.4}
    return options


def check_random_search(rng, vocab, do_sample, by_sum=False):
    pool = rng.choice(vocab, min(vocab, 6), replace=False).tolist()
    base, favoured = formula(vocab, int(rng.integers(2**32))), np.zeros(vocab, np.float32)
    favoured[pool] = pick(rng, 0, 5, 12)
    options = random_options(rng, pool, do_sample)
    share = pick(rng, 1, 1, 0.9, 0.4)

    def model(sequence):
        return base(sequence) + favoured

    def allowed(sequence):
        return np.random.default_rng(list(sequence)).random(vocab) < share

    def mask_fn(_, sequences):
        mask = batched(allowed)(sequences)
        return workloads.packed(mask) if len(sequences) % 2 else mask

    prompts = [rng.choice(pool, length).tolist() for length in (1, 5)]
    with admitting(by_sum):
        results = pydecode.generate(
            batched(model), prompts, mask_fn=mask_fn, logprobs="processed", **options
        )
    for prompt, ours in zip(prompts, results, strict=True):
        expected = oracle.search(model, prompt, mask_fn=allowed, admit_by_sum=by_sum, **options)
        assert_same(ours, expected)
        for result, definition in zip(ours, expected, strict=True):
            assert result.logprobs == pytest.approx(definition.values, abs=1e-4, rel=1e-6)


@pytest.mark.parametrize("mode", ["plain", "sampled", "sampled_by_sum"])
def test_random_searches_equal_the_oracle(isa, mode):
    for seed in range(300 if FULL else 25):
        rng = np.random.default_rng([seed, len(mode), len(isa)])
        vocab = pick(rng, 3, 20, 64, 65, 700)
        with backends.use(threads=1 + seed % 2):
            check_random_search(rng, vocab, mode != "plain", mode == "sampled_by_sum")


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_a_large_vocabulary_equals_the_oracle_on_every_backend(dtype, do_sample):
    model = formula(151_936 if dtype is np.float32 else 30_001, dtype=dtype)
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 3}
    options |= {"repetition_penalty": 1.2} | ({"do_sample": True, "seed": 1} if do_sample else {})
    prompts = [[5, 6], [7]]
    expected = [oracle.search(model, prompt, **options) for prompt in prompts]
    for isa in backends.ISAS:
        with backends.use(isa, 1):
            results = run(model, prompts, **options)
        with backends.use(isa, 2):
            assert run(model, prompts, **options) == results
        for ours, theirs in zip(results, expected, strict=True):
            assert_same(ours, theirs)


def test_the_most_beams_equal_the_oracle():
    model = formula(20)
    options = {"num_beams": 4096, "num_return_sequences": 4096, "max_new_tokens": 4}
    [ours] = run(model, [[1]], eos_token_id=0, **options)
    expected = oracle.search(model, [1], eos_token_id=0, **options)
    assert len(ours) == 4096
    # So many scores lie close enough for neighbours to swap.
    scores = {tuple(result.tokens): result.score for result in expected}
    assert {tuple(r.tokens): r.score for r in ours} == pytest.approx(scores, abs=1e-5)
    assert all(a.score >= b.score for a, b in itertools.pairwise(ours))


@pytest.mark.parametrize("length_penalty", [-1, 0, 0.6, 2])
@pytest.mark.parametrize("eos", [None, 3])
def test_enough_beams_equal_exhaustive_search(length_penalty, eos):
    model, scores = formula(4), {}
    for whole in itertools.product(range(4), repeat=4):
        tokens = whole[: whole.index(eos) + 1] if eos in whole else whole
        total = sum(log_softmax(model([2, *tokens[:i]]))[t] for i, t in enumerate(tokens))
        scores[tokens] = total / len(tokens) ** length_penalty
    options = {"num_beams": 256, "num_return_sequences": 256, "max_new_tokens": 4}
    [results] = run(model, [[2]], length_penalty=length_penalty, eos_token_id=eos, **options)
    assert [tuple(r.tokens) for r in results] == sorted(scores, key=scores.get, reverse=True)
    assert {tuple(r.tokens): r.score for r in results} == pytest.approx(scores, abs=1e-5, rel=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_sequence_breakers": [[4]]},
        {"thinking_budget": 3, "thinking_start_ids": [1], "thinking_end_ids": [2, 3]},
        {"do_sample": True, "typical_p": 0.7},
        {"do_sample": True, "top_n_sigma": 1.0, "temperature": 1.5},
        {"do_sample": True, "top_h": 0.6},
        {"do_sample": True, "epsilon_cutoff": 0.1, "eta_cutoff": 0.2},
        {"do_sample": True, "dynatemp_range": 0.5},
    ],
    ids=lambda settings: next(name for name in settings if name != "do_sample"),
)
def test_rarer_edits_and_stages_work_on_each_beam(settings):
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 14, **settings}
    for seed in range(10):
        model = formula(7, seed, spread=1.0)
        [results] = run(model, [[1]], seed=seed, **options)
        assert_same(results, oracle.search(model, [1], seed=seed, **options))
