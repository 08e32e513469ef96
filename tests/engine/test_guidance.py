"""Guidance and contrastive decoding, on models that are a formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from tests import backends, oracle, workloads
from tests.beam.models import assert_same, batched, formula
from tests.oracle.beam import search

MODEL, AMATEUR = formula(70), formula(70, salt=1)


@pytest.mark.parametrize("shape", ["peaked", "flat", "tied", "mostly_banned", "signed_zeros"])
def test_guided_logits_equal_the_oracle_with_the_same_bits_on_every_instruction_set(shape, rng):
    for vocab, dtype in zip((1, 65, 2049, 50_257), workloads.DTYPES, strict=True):
        both = [workloads.logits(rng, shape, 6, vocab, dtype) for _ in range(2)]
        scales = [-1, 0, 0.5, 1, 1.5, 7]
        found = []
        for isa in backends.ISAS:
            with backends.use(isa):
                found.append(pydecode.guided_logits(*both, scales))
            assert_array_equal(found[0], found[-1])
        exact = [oracle.guided(*row) for row in zip(*both, scales, strict=True)]
        assert_allclose(found[0], exact, rtol=2e-6, atol=4e-5)


@pytest.mark.parametrize(
    ("logits", "negative", "scale", "message"),
    [
        ([0, np.nan], [0, 0], 2, "NaN"),
        ([0, 0], [0, np.inf], 2, r"\+inf"),
        ([0, 0], [-np.inf] * 2, 2, "no token left"),
        ([0, 0], [0, 0, 0], 2, "shape of logits"),
        ([0, 0], [0, 0], np.nan, "finite"),
        ([0, 0], [0, 0], [1, 2], "given for 2 rows"),
    ],
)
def test_guided_logits_refuse_bad_input(logits, negative, scale, message):
    with pytest.raises(ValueError, match=message):
        pydecode.guided_logits(logits, negative, scale)


def guided_model(prompt, negative, scale):
    if scale == 1:
        return MODEL
    return lambda row: oracle.guided(MODEL(row), MODEL([*negative, *row[len(prompt) :]]), scale)


@pytest.mark.parametrize("negatives", [None, [[9, 8], [7], [6, 5, 4]]])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_guided_samples_equal_the_oracle_and_raw_logprobs_are_the_models_own(negatives, batch_size):
    prompts, scales, settings = [[1, 2], [3], [4, 5]], [1.5, 1, 3], {"repetition_penalty": 1.4}
    options = {"max_new_tokens": 6, "num_return_sequences": 2, "seed": 0, "eos_token_id": 0}
    options |= {"logprobs": "raw", "top_logprobs": 2, "batch_size": batch_size, **settings}
    found = pydecode.generate(
        batched(MODEL), prompts, guidance_scale=scales, negative_prompt=negatives, **options
    )
    for place, prompt in enumerate(prompts):
        model = guided_model(prompt, negatives[place] if negatives else prompt[-1:], scales[place])
        for sample, result in enumerate(found[place]):
            stream = oracle.sample_stream(oracle.hash_items(prompt), sample)
            for n, token in enumerate(result.tokens):
                history = {"prompt": prompt, "generated": result.tokens[:n]}
                row = prompt + result.tokens[:n]
                assert token == oracle.Row(model(row), stream=stream, **history, **settings).token
                own = oracle.log_softmax(MODEL(row))
                assert result.logprobs[n] == pytest.approx(own[token], abs=1e-5)
                assert list(result.top_logprobs[n]) == np.argsort(-own)[:2].tolist()


def test_guided_beams_equal_the_oracle():
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "eos_token_id": 0}
    guidance = {"guidance_scale": 2, "negative_prompt": [7, 7], "logprobs": "raw"}
    prompts = [[1, 2], [3]]
    found = pydecode.generate(batched(MODEL), prompts, **guidance, **options)
    for prompt, results in zip(prompts, found, strict=True):
        assert_same(results, search(guided_model(prompt, [7, 7], 2), prompt, **options))
        for tokens, logprobs in ((result.tokens, result.logprobs) for result in results):
            own = [oracle.log_softmax(MODEL(prompt + tokens[:n]))[t] for n, t in enumerate(tokens)]
            assert logprobs == pytest.approx(own, abs=1e-5)


def test_a_negative_prompt_counts_against_the_context_and_is_checked():
    model = batched(MODEL)
    model.context_length, model.vocab_size = 5, 70

    def generate(**options):
        return pydecode.generate(model, [[1]], max_new_tokens=9, **options)[0][0]

    result = generate(guidance_scale=2, negative_prompt=[1, 2, 3])
    assert (len(result.tokens), result.finish_reason) == (2, "context")
    for negative, message in [([1] * 6, "context holds 5"), ([70], "vocabulary"), ([], "is empty")]:
        with pytest.raises(ValueError, match=message):
            generate(guidance_scale=2, negative_prompt=negative)
    with pytest.raises(ValueError, match="no effect without guidance_scale"):
        generate(negative_prompt=[1])


@pytest.mark.parametrize(("alpha", "beta"), [(0.1, 0.5), (0, 2), (1, 0.5), (0.3, 0)])
def test_a_contrastive_model_equals_the_oracle(alpha, beta, isa):
    model = pydecode.Contrastive(batched(MODEL), batched(AMATEUR), alpha, beta)

    def exact(row):
        return oracle.guided(MODEL(row), AMATEUR(row), 1 + beta, alpha)

    assert_allclose(
        model.start([np.array([1]), np.array([2])]), [exact([1]), exact([2])], atol=2e-5
    )
    assert_allclose(model.advance([5, 6], [1, 1]), [exact([2, 5]), exact([2, 6])], atol=2e-5)
    for options in ({"num_beams": 3}, {"seed": 0, "num_return_sequences": 3}):
        found, expected = (
            pydecode.generate(one, [[1], [2, 3]], max_new_tokens=5, **options)
            for one in (model, batched(exact))
        )
        assert [r.tokens for rs in found for r in rs] == [r.tokens for rs in expected for r in rs]


def test_a_token_at_exactly_alpha_is_kept():
    model = pydecode.Contrastive(
        lambda _: np.log([[0.8, 0.08, 0.0799]]), lambda _: np.zeros((1, 3))
    )
    assert np.isfinite(model.start([[0]])).tolist() == [[True, True, False]]


def test_a_contrastive_model_refuses_what_cannot_work():
    expert = batched(MODEL)
    for options, message in [({"alpha": 10}, "between 0 and 1"), ({"beta": -1}, "at least 0")]:
        with pytest.raises(ValueError, match=message):
            pydecode.Contrastive(expert, expert, **options)
    with pytest.raises(ValueError, match="70 logits and the amateur 9"):
        pydecode.generate(
            pydecode.Contrastive(expert, batched(formula(9))), [[0]], max_new_tokens=1
        )


@pytest.mark.parametrize("search", [{"seed": 0, "num_return_sequences": 3}, {"num_beams": 3}])
def test_under_a_mask_a_contrast_counts_from_the_best_token_that_is_allowed(search):
    allowed = np.arange(70) % 9 == 4

    def exact(row):
        return oracle.guided(np.where(allowed, MODEL(row), -np.inf), AMATEUR(row), 1.5, 0.6)

    model = pydecode.Contrastive(batched(MODEL), batched(AMATEUR), alpha=0.6)
    found, expected = (
        pydecode.generate(
            one, [[1], [2, 3]], max_new_tokens=5, mask_fn=lambda *_: allowed, **search
        )
        for one in (model, batched(exact))
    )
    assert [r.tokens for rs in found for r in rs] == [r.tokens for rs in expected for r in rs]


def test_guidance_refuses_a_contrast_that_bans_tokens():
    def guided(alpha):
        model = pydecode.Contrastive(batched(MODEL), batched(AMATEUR), alpha, beta=0)
        return pydecode.generate(model, [[1, 2]], **options)[0][0].tokens

    options = {"max_new_tokens": 5, "guidance_scale": 2, "temperature": 0}
    assert guided(0) == pydecode.generate(batched(MODEL), [[1, 2]], **options)[0][0].tokens
    with pytest.raises(ValueError, match="set its alpha to 0"):
        guided(0.1)
