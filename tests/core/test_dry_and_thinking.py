"""DRY and the thinking budget over long runs. The oracle's random cases hold both too."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pydecode
from pydecode import Sampler
from tests import oracle, workloads
from tests.workloads import FULL, pick

THINKING = {"thinking_start_ids": [1], "thinking_end_ids": [2, 3], "temperature": 0}
FAVOURS_ZERO = [5.0, 0, 0, 0, 0]


@pytest.mark.parametrize("edit", [workloads.dry, workloads.thinking])
@pytest.mark.parametrize("seed", range(100 if FULL else 10))
def test_an_edit_keeps_up_through_steps_rewinds_and_updates(edit, seed):
    rng = np.random.default_rng(seed)
    pool = list(range(pick(rng, 2, 3, 5)))
    settings, prompt = edit(rng, pool), workloads.history(rng, pool)
    sampler = Sampler(prompt=[prompt], seed=seed, **settings)
    for _ in range(40):
        generated = sampler.generated[0].tolist()
        logits = rng.normal(size=(1, len(pool)))
        wanted = oracle.Row(logits[0], prompt=prompt, generated=generated, seed=seed, **settings)
        step = sampler.step_with_logprobs(logits, top=len(pool), kind="processed")
        assert step.tokens == wanted.token
        assert np.exp(step.top_logprobs[0]) == pytest.approx(np.sort(wanted.probs)[::-1], abs=1e-6)
        action = pick(rng, None, None, None, "rewind", "repeat", "update")
        if action == "rewind":
            sampler.rewind(rng.integers(len(generated) + 2))
        elif action == "repeat":
            sampler.accept([generated[-pick(rng, 2, 7, 20) :]])
        elif action == "update":
            settings = edit(rng, pool)
            sampler.update(**settings)


@pytest.mark.parametrize("period", [1, 3])
def test_dry_stays_finite_after_100000_repeats(period):
    history = np.arange(99_999) % period
    processed = pydecode.process(np.zeros(4), prompt=history, dry_multiplier=0.8)
    assert_array_equal(processed, [np.finfo(np.float32).min, 0, 0, 0])
    sampler = Sampler(prompt=[history], dry_multiplier=0.8, seed=0)
    for _ in range(3):  # As the only token left, it is still drawn.
        token = len(sampler.generated[0]) % period
        assert sampler.step(np.zeros((1, 4)), mask=[np.arange(4) == token]) == token
    assert sampler.step([[99.0, 0, 0, 0]]) != 0


@pytest.mark.parametrize(
    ("settings", "penalty"),
    [
        ({}, 2),
        ({"dry_allowed_length": 3}, 1),
        ({"dry_allowed_length": 4}, 0),
        ({"dry_sequence_breakers": [[0]]}, 1),
        ({"dry_sequence_breakers": [[0, 1]]}, 0),
        ({"dry_sequence_breakers": [[3]]}, 0),
        ({"dry_window": 6}, 1),
    ],
)
def test_dry_gives_the_penalties_worked_out_by_hand(settings, penalty):
    case = {"prompt": [0, 1, 2, 3, 0, 1, 2], "dry_multiplier": 1, "dry_base": 2, **settings}
    assert_array_equal(pydecode.process(np.zeros(4), **case), [0, 0, 0, -penalty])


def test_breakers_as_text_are_refused_without_a_tokenizer():
    with pytest.raises(ValueError, match="tokenizer"):
        pydecode.sample([0, 1], dry_multiplier=1, dry_sequence_breakers=["\n"])


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ([0, 1], {"thinking_budget": 2}, [0, 0, 2, 3, 0, 0]),
        ([1, 0, 0, 0], {"thinking_budget": 2}, [0, 0, 2, 3, 0, 0]),
        ([1], {"thinking_budget": 0}, [2, 3, 0, 0, 0, 0]),
        ([1], {"thinking_budget": 1, "thinking_close_ids": [4, 4, 2, 3]}, [0, 4, 4, 2, 3, 0]),
        ([1], {"thinking_budget": 1, "suppress_tokens": [2]}, [0, 2, 3, 0, 0, 0]),
        ([1, 2, 3], {"thinking_budget": 0}, [0] * 6),
        ([0], {"thinking_budget": 0}, [0] * 6),
    ],
)
def test_a_spent_budget_forces_the_close_and_nothing_more(prompt, settings, expected):
    def model(sequences):
        return [FAVOURS_ZERO] * len(sequences)

    ((result,),) = pydecode.generate(model, [prompt], max_new_tokens=6, **THINKING, **settings)
    assert result.tokens == expected


def test_a_mask_that_bans_the_close_is_an_error_that_names_the_budget():
    with pytest.raises(pydecode.LogitsError, match="thinking_budget"):
        pydecode.sample(
            FAVOURS_ZERO, prompt=[1], mask=np.arange(5) != 2, thinking_budget=0, **THINKING
        )


def test_a_budget_without_its_markers_is_refused():
    with pytest.raises(ValueError, match="thinking_start_ids"):
        pydecode.sample(FAVOURS_ZERO, thinking_budget=3)
