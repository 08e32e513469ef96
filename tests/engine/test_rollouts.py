"""What a training loop asks of `generate`: both logprobs, the kept tokens and an end to loops."""

import itertools

import numpy as np
import pytest

import pydecode
from tests import oracle, workloads
from tests.beam.models import batched, formula


@pytest.mark.parametrize("logprobs", ["both", "raw", "processed", None])
def test_logprobs_and_kept_tokens_equal_the_oracle(logprobs, rng):
    for case in range(20):
        model = formula(workloads.pick(rng, 5, 64, 200), case)
        settings = {"repetition_penalty": 1.3, "eos_token_id": 0}
        for name in rng.choice(list(workloads.STAGES), 2, replace=False):
            settings |= workloads.STAGES[name](rng)
        options = {"max_new_tokens": 3, "seed": case, **settings}
        asked = {"logprobs": logprobs, "top_logprobs": 2 if logprobs else 0, "kept_tokens": True}
        [[result]] = pydecode.generate(batched(model), [[1]], **asked, **options)
        assert result.tokens == pydecode.generate(batched(model), [[1]], **options)[0][0].tokens
        assert (result.processed_logprobs is None) == (logprobs != "both")
        for n, token in enumerate(result.tokens):
            logits = model([1, *result.tokens[:n]])
            row = oracle.Row(logits, prompt=[1], generated=result.tokens[:n], seed=case, **settings)
            if row.close:
                continue
            assert result.kept_tokens[n].tolist() == sorted(row.survivors.ids)
            raw, processed = oracle.log_softmax(logits), np.log(row.probs[token])
            if logprobs in ("raw", "both"):
                assert result.logprobs[n] == pytest.approx(raw[token], abs=1e-5)
                assert list(result.top_logprobs[n]) == np.argsort(-raw)[:2].tolist()
            if logprobs in ("processed", "both"):
                found = result.processed_logprobs or result.logprobs
                assert found[n] == pytest.approx(processed, abs=1e-5)


def saying(text):
    return lambda rows: np.eye(9)[[text[len(row) - 3] for row in rows]] * 99


def first_loop(tokens, least, most, count):
    """Follow the definition: the text ends with one pattern, so many times."""
    for end in range(1, len(tokens)):
        for size in range(least, most + 1):
            if tokens[:end][-size * count :] == tokens[:end][-size:] * count and end >= size:
                return end
    return len(tokens)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_row_ends_at_its_first_loop(beams):
    reasons = set()
    for text in itertools.product((1, 2), repeat=7):
        least, most, count = [(1, 1, 3), (1, 3, 2), (2, 2, 3), (3, 9, 2)][sum(text) % 4]
        sizes = {"min_pattern_size": least, "max_pattern_size": most, "min_count": count}
        options = {"max_new_tokens": 7, "num_beams": beams, "repetition_detection": sizes}
        [[result]] = pydecode.generate(saying(text), [[1, 1, 1]], **options)
        end = first_loop(text, least, most, count)
        assert result.tokens == list(text[:end])
        assert result.finish_reason == ("repetition" if end < 7 else "length")
        reasons.add(result.finish_reason)
    assert len(reasons) == 2


def test_long_patterns_are_found_at_their_first_loop_after_many_near_misses():
    rng, reasons = np.random.default_rng(0), set()
    for _ in range(60):
        pattern = rng.integers(1, 3, size=rng.integers(1, 20))
        text = np.where(rng.random(120) < 0.04, 3, np.resize(pattern, 120)).tolist()
        least, most, count = rng.integers([1, 12, 2], [12, 50, 5]).tolist()
        sizes = {"min_pattern_size": least, "max_pattern_size": most, "min_count": count}
        options = {"max_new_tokens": 120, "repetition_detection": sizes}
        [[result]] = pydecode.generate(saying(text), [[1, 1, 1]], **options)
        assert result.tokens == text[: first_loop(text, least, most, count)]
        reasons.add(result.finish_reason)
    assert len(reasons) == 2


@pytest.mark.parametrize("search", [{"do_sample": True}, {"num_beam_groups": 3}], ids=str)
def test_each_beam_is_watched_for_its_own_loops(search):
    def loops(prompt, tokens):
        return len(tokens) < 40 and first_loop([*tokens, 0], 4, 15, 2) == len(tokens)

    table = np.random.default_rng(0).normal(size=(40, 3))
    options = {"num_beams": 6, "num_return_sequences": 6, "max_new_tokens": 40, "length_penalty": 3}
    options |= search | ({"seed": 0} if "do_sample" in search else {"diversity_penalty": 0.5})
    sizes = {"min_pattern_size": 4, "max_pattern_size": 15, "min_count": 2}

    def tokens(**ending):
        def model(rows):
            return table[[len(row) - 1 for row in rows]]

        found = pydecode.generate(model, [[0], [1]], **options, **ending)
        return [result.tokens for results in found for result in results]

    assert tokens(repetition_detection=sizes) == tokens(stop_fn=loops) != tokens()


def test_a_loop_gives_way_to_a_stop_and_waits_for_min_new_tokens():
    options = {"max_new_tokens": 9, "repetition_detection": {"max_pattern_size": 1, "min_count": 2}}
    for more, length, reason in [
        ({"stop": [[4, 4]]}, 2, "stop"),
        ({"stop": [[4, 4]], "num_beams": 2}, 2, "stop"),
        ({"min_new_tokens": 5, "eos_token_id": 0}, 5, "repetition"),
    ]:
        [[result]] = pydecode.generate(saying([4] * 9), [[1, 2, 3]], **options, **more)
        assert (len(result.tokens), result.finish_reason) == (length, reason)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"max_pattern_size": 3}, "min_count of at least 2"),
        ({"min_count": 3}, "needs a max_pattern_size"),
        ({"max_pattern_size": 2, "min_pattern_size": 3, "min_count": 2}, "at least 3"),
        ({"max_pattern": 3}, "Did you mean 'max_pattern_size'"),
        (True, "must be a dict"),
    ],
)
def test_bad_sizes_are_refused(sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pydecode.generate(saying([0]), [[1, 2, 3]], max_new_tokens=1, repetition_detection=sizes)


def test_a_generator_gives_the_seed_and_moves_on():
    torch = pytest.importorskip("torch")
    logits = torch.zeros(8, 1000)

    def two_draws(**options):
        return [pydecode.sample(logits, **options).tolist() for _ in range(2)]

    first, second = own = two_draws(generator=torch.Generator().manual_seed(1))
    assert first != second
    assert own == two_draws(seed=torch.Generator().manual_seed(1))
    for generator in (None, torch.default_generator):
        torch.manual_seed(1)
        assert two_draws(generator=generator) == own
    torch.manual_seed(1)
    assert two_draws() != own
    assert two_draws(generator=np.random.default_rng(0)) == two_draws(seed=np.random.default_rng(0))
    with pytest.raises(TypeError, match="only one"):
        two_draws(generator=torch.default_generator, seed=0)
    with pytest.raises(TypeError, match="A number goes in seed"):
        two_draws(generator=0)
