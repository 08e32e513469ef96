"""A contrast acts alike as it is, subclassed or wrapped, and whichever runners its models have."""

import numpy as np
import pytest

import pydecode

TABLE = 3 * np.random.default_rng(0).normal(size=(50, 50)).astype(np.float32)


def expert(rows):
    return np.stack([TABLE[row[-1]] for row in rows])


def amateur(rows):
    return np.stack([TABLE[(row[-1] + 1) % 50] for row in rows])


class OwnSteps(pydecode.Contrastive):
    def advance(self, tokens, parents):
        return super().advance(tokens, parents)


class Wrapper:
    def __init__(self, *models):
        self.inner = pydecode.Contrastive(*models)

    def __getattr__(self, name):
        return getattr(self.inner, name)


def tokens(model, **options):
    results = pydecode.generate(model, [[1, 3], [2, 4]], max_new_tokens=6, seed=0, **options)
    return [[result.tokens for result in of_prompt] for of_prompt in results]


def first_five(prompts, sequences):
    return np.tile(np.arange(50) < 5, (len(prompts), 1))


@pytest.mark.parametrize("form", [OwnSteps, Wrapper])
@pytest.mark.parametrize("search", [{"num_return_sequences": 2}, {"num_beams": 2}])
def test_alpha_counts_from_the_best_allowed_token(form, search):
    expected = tokens(pydecode.Contrastive(expert, amateur), mask_fn=first_five, **search)
    assert tokens(form(expert, amateur), mask_fn=first_five, **search) == expected


@pytest.mark.parametrize("form", [OwnSteps, Wrapper])
def test_guidance_is_refused(form):
    with pytest.raises(ValueError, match="contrastive decoding bans most"):
        tokens(form(expert, amateur), guidance_scale=2)


def test_what_a_subclass_makes_of_the_logits_is_drawn_from():
    class OnlySeven(pydecode.Contrastive):
        def advance(self, tokens, parents):
            logits = super().advance(tokens, parents)
            return np.where(np.arange(50) == 7, np.zeros_like(logits), -np.inf)

    assert [row[1:] for [row] in tokens(OnlySeven(expert, amateur))] == [[7] * 5] * 2


def test_two_streams_of_a_subclass_have_rows_of_their_own():
    model = OwnSteps(expert, amateur)

    def stream(prompt):
        return (event.token for event in pydecode.stream(model, [prompt], max_new_tokens=5, seed=0))

    in_turns = list(zip(stream([1]), stream([7]), strict=True))
    assert in_turns == list(zip(list(stream([1])), list(stream([7])), strict=True))


def test_an_amateur_beside_a_packed_expert_reads_a_prompt_once_for_all_its_samples():
    pytest.importorskip("transformers")
    from tests.hf.tiny import tiny_model

    llama = tiny_model("llama")
    batches = []

    def counting_amateur(rows):
        batches.append(len(rows))
        return np.zeros((len(rows), llama.config.vocab_size), np.float32)

    tokens(pydecode.Contrastive(llama, counting_amateur), num_return_sequences=8)
    assert batches[:2] == [2, 16]
