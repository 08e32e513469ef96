"""What beam search returns, and the searches that transformers moved to remote code."""

import math

import pytest
import torch

import pydecode
import pydecode.hf
from tests.hf.dropin.compare import (
    MANY_EOS,
    VERSION,
    WITH_SCORES,
    assert_same,
    batch_sizes,
    ours,
    padded_batch,
    shared_model,
    stock,
)

ENDING = {"num_beams": 4, "num_return_sequences": 3, "eos_token_id": MANY_EOS}


def transitions(model, output):
    return model.compute_transition_scores(output.sequences, output.scores, output.beam_indices)


@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_scores_and_indices_are_the_stock_ones_when_prompts_end_apart(model_type):
    model = shared_model(model_type)
    options = {"early_stopping": True, "repetition_penalty": 1.3, **ENDING, **WITH_SCORES}
    actual, expected = ours(model, **options), stock(model, **options)
    for name in ("sequences", "sequences_scores", "beam_indices"):
        assert_same(actual[name], expected[name])
    assert_same(transitions(model, actual), transitions(model, expected))


@pytest.mark.parametrize(
    "search",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "seed": 0},
        {"do_sample": True, "temperature": 0.7, "renormalize_logits": True, "seed": 0},
        {"do_sample": True, "top_h": 0.9, "seed": 0},
        {"do_sample": True, "top_p": [0.01, 0.5, 0.9], "top_k": [1, 0, 2], "seed": 0},
        {"do_sample": True, "xtc_probability": 0.5, "xtc_threshold": 0.03, "seed": 0},
        {"force_words_ids": [[20, 21]]},
        {"frequency_penalty": 2.0, "remove_invalid_values": True},
    ],
)
def test_transition_scores_add_up_to_the_sequence_scores(model, search):
    output = ours(model, length_penalty=0.0, **ENDING, **search, **WITH_SCORES)
    assert_same(transitions(model, output).sum(dim=1), output.sequences_scores)


def test_beam_sampling_gives_the_stock_scores_for_the_same_draws(model):
    # With as many candidates drawn as the filter leaves, chance decides only their order.
    options = {"do_sample": True, "num_beams": 2, "top_k": 2, "temperature": 0.7, **WITH_SCORES}
    options |= {"eos_token_id": None, "max_new_tokens": 5, "num_return_sequences": 2}
    actual, expected = ours(model, **options), stock(model, **options)
    assert_same(actual.scores, expected.scores)
    if VERSION >= (5, 24):  # before, the order of the draws decided which beams were returned
        assert_same(actual, expected)


def test_a_beam_with_no_token_left_dies(model):
    def dead_end(input_ids, scores):
        return scores.masked_fill(input_ids[:, -1:] % 3 == 0, -math.inf)

    options = {"input_ids": torch.tensor([[5, 7]]), "logits_processor": [dead_end], **WITH_SCORES}
    actual, expected = ours(model, num_beams=4, **options), stock(model, num_beams=4, **options)
    assert_same(actual, expected)
    assert any(scores.isinf().all(dim=1).any() for scores in actual.scores)


def test_a_prompt_that_is_done_leaves_the_batch(model):
    with batch_sizes(model) as sizes:
        ours(model, num_beams=2, max_new_tokens=[2, 5, 3])
    assert sizes == [3, 6, 4, 2, 2]


def test_too_few_results_keep_the_shape_with_a_score_of_minus_infinity(model):
    def two_ways(prompt, ids):
        return [5, 6] if len(ids) == 6 else [2]

    options = {"num_beams": 4, "num_return_sequences": 3, **WITH_SCORES}
    output = ours(model, prefix_allowed_tokens_fn=two_ways, **options)
    assert sorted(output.sequences[:3, 6:].tolist()) == [[1, 1], [5, 2], [6, 2]]
    assert (output.sequences_scores == -math.inf).tolist() == [False, False, True] * 3


@pytest.mark.parametrize(
    "search",
    [
        {"num_beam_groups": 2, "diversity_penalty": 1.5},
        {"force_words_ids": [[20, 21], [[30], [31]]]},
        {"length_norm": "gnmt", "length_penalty": 2.0},
    ],
    ids=["diverse", "constrained", "gnmt"],
)
@pytest.mark.parametrize("full_batch", [{}, {"remove_invalid_values": True}], ids=["live", "slots"])
def test_other_searches_equal_pydecodes_own_loop(model, search, full_batch):
    batch = padded_batch()
    prompts = [ids[mask == 1].tolist() for ids, mask in zip(*batch.values(), strict=True)]
    results = pydecode.generate(
        pydecode.hf.Model(model), prompts, max_new_tokens=8, **ENDING, **search
    )
    expected = [torch.as_tensor(one.tokens) for found in results for one in found]
    padded = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True, padding_value=1)
    assert_same(ours(model, **ENDING, **search, **full_batch)[:, 6:], padded)


def test_naming_the_remote_code_of_a_search_needs_none(model):
    search = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.5}
    remote = {"custom_generate": "transformers-community/group-beam-search"}
    assert_same(ours(model, trust_remote_code=True, **remote, **search), ours(model, **search))


def test_forced_words_need_beams(model):
    with pytest.raises(ValueError, match="num_beams"):
        ours(model, force_words_ids=[[20]])
