"""The length of drafts follows the times and the acceptance, on a simulated clock."""

import statistics

import numpy as np
import pytest

import pydecode

VOCAB = 40
TABLE = np.random.default_rng(0).normal(size=(VOCAB, VOCAB, VOCAB))
SLOWEST = 1.05


def model(rows):
    return TABLE[[len(row) % VOCAB for row in rows], [row[-1] for row in rows]]


def useless(rows):
    """Draw what the model never does."""
    return -50 * model(rows)


def speed_up(simulated, draft, *, rows=1, target=model, **options):
    def call(draft):
        settings = {"max_new_tokens": 200, "temperature": 0.5, "seed": 0} | options
        prompts = [[1, 2, row] for row in range(rows)]
        return lambda: pydecode.generate(target, prompts, draft=draft, **settings)

    plain = simulated.seconds(call(None))
    simulated.drafted.clear()
    return plain / simulated.seconds(call(draft))


@pytest.mark.parametrize("new_tokens", [4, 30, 200])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("token", [0.02, 0.1])
@pytest.mark.parametrize("draft_step", [0.02, 0.3, 1])
def test_a_useless_draft_model_costs_at_most_a_twentieth(
    simulated, draft_step, token, rows, new_tokens
):
    simulated.draft_step, simulated.token = draft_step, token
    assert speed_up(simulated, useless, rows=rows, max_new_tokens=new_tokens) > 1 / SLOWEST
    assert (simulated.draft_steps > 0) == (new_tokens > 4)


@pytest.mark.parametrize("draft", ["lookup", model], ids=["lookup", "model"])
def test_right_guesses_cost_at_most_a_twentieth_where_reading_them_saves_nothing(simulated, draft):
    simulated.step, simulated.token = 0, 1
    assert speed_up(simulated, draft, temperature=0) > 1 / SLOWEST
    assert simulated.accepted


def test_drafts_end_where_the_draws_take_nearly_all_the_time(simulated):
    simulated.draw, simulated.draft_step = 20, 3
    assert speed_up(simulated, model) > 1 / SLOWEST
    assert 0 < simulated.accepted < 50


def test_a_row_that_may_end_at_once_risks_only_the_time_that_it_has_taken(simulated):
    def ends_early(rows):
        return model(rows) + 99 * np.outer([len(row) > 9 for row in rows], np.arange(VOCAB) == 0)

    assert speed_up(simulated, useless, target=ends_early, eos_token_id=0) == pytest.approx(1)
    speed_up(simulated, useless, target=ends_early, eos_token_id=0, min_new_tokens=100)
    assert simulated.draft_steps


def test_a_draft_function_gets_only_whole_rows(simulated):
    def draft(rows):
        assert all(row[:3].tolist() == [1, 2, 0] for row in rows)
        return model(rows)

    assert speed_up(simulated, draft) > 1.5


def test_a_good_draft_model_comes_near_the_best_speed(simulated):
    best = 16 * 1.04 / (1 + 16 * simulated.token + 15 * simulated.draft_step)
    assert speed_up(simulated, model, max_new_tokens=600) > 0.85 * best


def test_drafts_are_shorter_where_they_cost_more(simulated):
    noise = np.random.default_rng(1).normal(size=VOCAB) / 5
    lengths = []
    for simulated.draft_step, simulated.token in [(0.02, 0.02), (0.02, 0.3), (0.5, 0.3)]:
        speed_up(simulated, lambda rows: model(rows) + noise)
        lengths.append(statistics.mean(simulated.drafted))
    assert lengths[0] > 1.5 * lengths[1] > 3 * lengths[2]


def test_drafts_keep_below_a_number_of_tokens_at_which_steps_get_slow(simulated):
    def target(rows):
        simulated.now += 9 * (len(rows) > 6)
        return model(rows)

    speed_up(simulated, model, target=target, max_new_tokens=600)
    assert statistics.mode(simulated.drafted) == 5
    assert sum(count > 5 for count in simulated.drafted) < 0.15 * len(simulated.drafted)


def test_a_draft_model_that_backed_off_comes_back_once_it_is_right(simulated):
    def draft(rows):
        return useless(rows) if len(rows[0]) < 150 else model(rows)

    speed_up(simulated, draft, max_new_tokens=600)
    assert sum(map(bool, simulated.drafted[:140])) < 10
    assert simulated.accepted > 250


def test_one_stall_of_the_machine_does_not_end_the_drafts(simulated):
    stalls = [300]

    def draft(rows):
        if len(rows[0]) > 60 and stalls:
            simulated.now += stalls.pop()
        return model(rows)

    speed_up(simulated, draft, max_new_tokens=300)
    assert not stalls
    assert simulated.accepted > 220
