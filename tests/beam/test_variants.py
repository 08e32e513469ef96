"""Diverse and constrained search."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.beam.models import formula, run, tokens_of
from tests.oracle import log_softmax
from tests.workloads import FULL, pick

STORED = json.loads((Path(__file__).parents[1] / "data" / "diverse_beams.json").read_text())


@pytest.mark.parametrize("case", STORED["cases"], ids=lambda case: str(case["salt"]))
def test_diverse_search_equals_transformers_4(case):
    model = formula(STORED["vocab"], case["salt"], spread=1.0)
    [results] = run(model, [case["prompt"]], pad_token_id=1, **case["options"])
    tokens, scores = zip(*case["results"], strict=True)
    # transformers 4 writes the first EOS id, whichever one ended the sequence.
    eos = case["options"]["eos_token_id"]
    ours = [[eos[0] if token in eos else token for token in row] for row in tokens_of(results)]
    assert ours == list(tokens)
    assert [result.score for result in results] == pytest.approx(scores, abs=1e-4)


def holds(tokens, phrase):
    return any(tokens[i : i + len(phrase)] == phrase for i in range(len(tokens)))


def test_every_result_holds_the_words_and_one_is_found_when_they_fit_end_to_end():
    for seed in range(3000 if FULL else 300):
        rng = np.random.default_rng(seed)
        vocab, beams = pick(rng, 4, 8, 100), pick(rng, 1, 2, 4, 8)
        words = [
            [rng.integers(1, vocab, pick(rng, 1, 2, 4)).tolist() for _ in range(pick(rng, 1, 1, 3))]
            for _ in range(pick(rng, 1, 2, 3))
        ]
        limit = sum(min(map(len, word)) for word in words) + pick(rng, 0, 1, 6)
        model, prompt = formula(vocab, seed), words[0][0]  # Words in the prompt do not count.
        options = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": limit}
        [results] = run(model, [prompt], force_words_ids=words, eos_token_id=0, **options)
        assert len(set(map(tuple, tokens_of(results)))) == len(results) > 0, seed
        for result in results:
            tokens = result.tokens
            assert all(any(holds(tokens, phrase) for phrase in word) for word in words), seed
            sums = [log_softmax(model(prompt + tokens[:i]))[t] for i, t in enumerate(tokens)]
            assert result.score == pytest.approx(np.mean(sums), abs=1e-5)


@pytest.mark.parametrize("words", [[[1, 1, 2]], [[1, 2], [2, 3]], [[[1, 2], [3]], [0]]])
def test_enough_beams_find_every_sequence_that_holds_the_words(words):
    options = {"num_beams": 256, "num_return_sequences": 256, "max_new_tokens": 4}
    [everything] = run(formula(4), [[0]], **options)
    choices = [word if isinstance(word[0], list) else [word] for word in words]
    expected = [r for r in everything if all(any(holds(r.tokens, p) for p in c) for c in choices)]
    assert run(formula(4), [[0]], force_words_ids=words, **options) == [expected]


@pytest.mark.parametrize("words", [[[1, 2, 3, 4]], [[1, 2], [3, 4]]])
def test_words_that_cannot_fit_are_refused_at_once(words):
    with pytest.raises(ValueError, match="needs at least 4 tokens"):
        run(formula(8), [[0]], num_beams=4, max_new_tokens=3, force_words_ids=words)


@pytest.mark.parametrize(
    "options",
    [{"force_words_ids": [[1, 1], [2, 2]]}, {"force_words_ids": [[1]], "suppress_tokens": [1]}],
)
def test_a_search_that_finds_no_place_for_the_words_says_so(options):
    with pytest.warns(RuntimeWarning, match="no sequence that holds"):
        assert run(formula(8), [[0]], num_beams=4, max_new_tokens=3, **options) == [[]]
