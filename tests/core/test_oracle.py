"""The oracle itself, against numbers that come from elsewhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests import cases, oracle


@pytest.mark.parametrize(
    ("logits", "settings", "expected"), cases.DISTRIBUTIONS + cases.CARRIED_DISTRIBUTIONS
)
def test_distributions_are_those_worked_out_by_hand(logits, settings, expected):
    assert_allclose(oracle.Row(logits, **settings).probs, expected, atol=5.1e-5)


@pytest.mark.parametrize(("settings", "expected"), cases.EDITS)
def test_edits_are_those_worked_out_by_hand(settings, expected):
    assert_array_equal(oracle.Row(**cases.PENALISED, **settings).processed, expected)


def test_philox_gives_its_published_vectors():
    ones = 2**32 - 1
    assert oracle.philox((0, 0), (0,) * 4) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert oracle.philox((ones,) * 2, (ones,) * 4) == (
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    )


def test_noise_is_the_pinned_noise():
    assert_allclose(oracle.noise(3, 42, 0, 0), [0.59980669, 0.96595103, 0.25580778], atol=5e-9)


@pytest.mark.parametrize("case", cases.GOLDEN_DRAWS)
def test_draws_are_the_pinned_draws(case):
    p = oracle.Row(cases.GOLDEN_LOGITS, **case["settings"]).probs
    tokens = [oracle.draw(p, case["seed"], a, b) for a in case["streams"] for b in case["steps"]]
    assert tokens == case["tokens"]


def test_hashes_are_the_pinned_hashes():
    assert oracle.hash_items([0]) == 0xE220A8397B1DCDAF
    assert oracle.hash_items([464, 3797]) == 0xE930FFC23C26FEC7
    assert oracle.id_stream("q7") == 0x1F9CD53C24728CBA


def test_default_streams_give_the_pinned_draws():
    first, second = oracle.default_streams([[464, 3797], [-1, 464, 3797]])
    p = oracle.Row(cases.GOLDEN_LOGITS).probs
    streams = [first, second, oracle.sample_stream(first, 1)]
    assert [oracle.draw(p, 42, stream, 0) for stream in streams] == [40, 106, 898]


@pytest.mark.parametrize(
    ("settings", "penalty"),
    [
        ({}, 2),  # 0 1 2 came before, followed by 3: one more than the allowed length.
        ({"dry_sequence_breakers": [[0]]}, 1),
        ({"dry_sequence_breakers": [[0, 1]]}, 0),
        ({"dry_sequence_breakers": [[3]]}, 0),
        ({"dry_window": 6}, 1),
    ],
)
def test_dry_penalises_the_token_that_would_extend_a_repeat(settings, penalty):
    history = [0, 1, 2, 3, 0, 1, 2]
    row = oracle.Row(np.zeros(4), prompt=history, dry_multiplier=1, dry_base=2, **settings)
    assert_array_equal(row.edited, [0, 0, 0, -penalty])


def test_dry_stays_finite_on_a_long_run():
    assert np.isfinite(oracle.Row([0, 0], prompt=[0] * 300, dry_multiplier=1).edited).all()


@pytest.mark.parametrize(
    ("generated", "survivors"),
    [
        ([0], [0, 1, 2, 3, 4]),
        ([0, 0], [4]),
        ([0, 0, 4], [2]),
        ([0, 0, 4, 2], [3]),
        ([0, 0, 4, 2, 3], [0, 1, 2, 3, 4]),
        ([0, 0, 4, 2, 3, 0, 1], [4]),
    ],
)
def test_a_spent_thinking_budget_forces_the_close(generated, survivors):
    row = oracle.Row(
        np.zeros(5),
        prompt=[1, 0, 0, 0],
        generated=generated,
        thinking_budget=2,
        thinking_start_ids=[1],
        thinking_end_ids=[2, 3],
        thinking_close_ids=[4, 2, 3],
    )
    assert np.flatnonzero(row.probs).tolist() == survivors


def test_last_stages_update_their_state_from_the_drawn_token():
    assert oracle.Row([0, 0, 0, 0], mirostat=2).next_state == pytest.approx(10 - 0.1 * (2 - 5))
    assert oracle.Row([0, 0], adaptive_p_target=0.3).next_state == pytest.approx(0.27 + 0.05)


@pytest.mark.parametrize(
    ("logits", "settings", "close"),
    [
        ([0, 0, 0, 0], {"epsilon_cutoff": 0.25}, True),
        ([0, 0, 0, 0], {"epsilon_cutoff": 0.25 + 1e-11}, False),
        ([0, 0, 0, 0], {"top_h": 0.5}, True),
        ([0, 0, 0, 0], {"typical_p": 0.5}, False),
        ([1, 0], {"top_n_sigma": 2}, True),
        ([1e-30, 0, -1e-30], {"typical_p": 0.5}, True),
        ([1e-30, 0, -3e-30], {"typical_p": 0.5, "min_p": 1}, False),
    ],
)
def test_only_a_comparison_that_may_go_either_way_is_marked_close(logits, settings, close):
    assert oracle.Row(logits, **settings).close == close
