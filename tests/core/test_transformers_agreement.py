"""Edits and stages against transformers' own logits processors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from tests import oracle, peers

torch = pytest.importorskip("torch")
hf = pytest.importorskip("transformers.generation.logits_process")

BIAS = {(1,): 0.3, (2, 1): -1.7, (0, 2, 1): 0.1, (3, 40): 2.1}
WORDS = [[5], [1, 2], [0, 3, 1]]
PROMPT_LENGTH = 4

# Our settings, and the processors that should do the same.
PAIRS = [
    ({"logit_bias": BIAS}, lambda: [hf.SequenceBiasLogitsProcessor(dict(BIAS))]),
    ({"repetition_penalty": 1.3}, lambda: [hf.RepetitionPenaltyLogitsProcessor(1.3)]),
    ({"repetition_penalty": 0.7}, lambda: [hf.RepetitionPenaltyLogitsProcessor(0.7)]),
    ({"no_repeat_ngram_size": 1}, lambda: [hf.NoRepeatNGramLogitsProcessor(1)]),
    ({"no_repeat_ngram_size": 3}, lambda: [hf.NoRepeatNGramLogitsProcessor(3)]),
    ({"bad_words_ids": WORDS}, lambda: [hf.NoBadWordsLogitsProcessor(WORDS)]),
    ({"suppress_tokens": [0, 69]}, lambda: [hf.SuppressTokensLogitsProcessor([0, 69])]),
    (
        {"begin_suppress_tokens": [0, 69]},
        lambda: [hf.SuppressTokensAtBeginLogitsProcessor([0, 69], PROMPT_LENGTH)],
    ),
    (
        {"min_length": 7, "eos_token_id": [8, 9]},
        lambda: [hf.MinLengthLogitsProcessor(7, [8, 9])],
    ),
    (
        {"min_new_tokens": 3, "eos_token_id": 8},
        lambda: [hf.MinNewTokensLengthLogitsProcessor(PROMPT_LENGTH, 3, 8)],
    ),
    ({"top_k": 5, "top_k_ties": "keep"}, lambda: [hf.TopKLogitsWarper(5)]),
    ({"top_p": 0.8}, lambda: [hf.TopPLogitsWarper(0.8)]),
    (
        {"min_p": 0.3, "min_tokens_to_keep": 3},
        lambda: [hf.MinPLogitsWarper(0.3, min_tokens_to_keep=3)],
    ),
    (
        {"logit_bias": BIAS, "repetition_penalty": 1.2, "temperature": 0.5, "top_p": 0.9},
        lambda: [
            hf.SequenceBiasLogitsProcessor(dict(BIAS)),
            hf.RepetitionPenaltyLogitsProcessor(1.2),
            hf.TemperatureLogitsWarper(0.5),
            hf.TopPLogitsWarper(0.9),
        ],
    ),
]


def check(logits, history, prompt_length, settings, processors):
    wanted = hf.LogitsProcessorList(processors)(torch.tensor(history), torch.tensor(logits)).numpy()
    prompt, generated = history[:, :prompt_length], history[:, prompt_length:]
    ours = pydecode.process(logits, prompt=prompt, generated=generated, **settings)
    assert_array_equal(ours, wanted)
    for r, row in enumerate(logits):
        defined = oracle.Row(row, prompt=prompt[r], generated=generated[r], **settings)
        assert_array_equal(defined.processed, wanted[r])


@pytest.mark.parametrize(("settings", "processors"), PAIRS)
def test_package_and_oracle_equal_transformers_bit_for_bit(rng, settings, processors):
    for generated in (0, 1, 2, 3, 20):
        logits = 3 * rng.normal(size=(32, 70)).astype(np.float32)
        history = rng.integers(4, size=(32, PROMPT_LENGTH + generated))
        check(logits, history, PROMPT_LENGTH, settings, processors())


# Each setting in transformers' order, with its warper and the range of its values.
WARPERS = {
    "temperature": ("TemperatureLogitsWarper", 0.3, 2),
    "top_h": ("TopHLogitsWarper", 0.1, 0.95),
    "top_k": ("TopKLogitsWarper", 1, 200),
    "top_p": ("TopPLogitsWarper", 0.1, 0.99),
    "min_p": ("MinPLogitsWarper", 1e-3, 0.5),
    "typical_p": ("TypicalLogitsWarper", 0.1, 0.99),
    "epsilon_cutoff": ("EpsilonLogitsWarper", 1e-4, 0.1),
    "eta_cutoff": ("EtaLogitsWarper", 1e-4, 0.1),
}
AVAILABLE = [name for name, (warper, *_) in WARPERS.items() if hasattr(hf, warper)]


@pytest.mark.parametrize("stage", [*AVAILABLE, "several"])
def test_kept_sets_and_probabilities_equal_transformers_on_1000_rows(stage):
    rng = np.random.default_rng(list(stage.encode()))
    for _ in range(50):
        names = [n for n in AVAILABLE if n == stage or (stage == "several" and rng.random() < 0.4)]
        keep = 1 if "top_h" in names else int(rng.choice([1, 1, 4]))  # Its top-h has no minimum.
        settings, processors = {"min_tokens_to_keep": keep}, hf.LogitsProcessorList()
        for name in names:
            warper, low, high = WARPERS[name]
            value = peers.between(rng, low, high)
            settings[name] = value = round(value) if name == "top_k" else value
            minimum = {} if name in ("temperature", "top_h") else {"min_tokens_to_keep": keep}
            processors.append(getattr(hf, warper)(value, **minimum))
        logits = peers.logits(rng, 20, rng.choice([50, 300, 2000]))
        # In float32, its rounding swaps tokens at a cut, and which ones depends on the CPU.
        wanted = processors(None, torch.tensor(logits).double()).softmax(-1).numpy()
        for ours, theirs in zip(pydecode.probs(logits, **settings), wanted, strict=True):
            assert_allclose(ours, theirs, rtol=1e-4, atol=1e-30, err_msg=str(settings))


@pytest.mark.parametrize("length", [1, 2])
def test_forced_bos_equals_transformers(rng, length):
    logits = rng.normal(size=(2, 70)).astype(np.float32)
    processors = [hf.ForcedBOSTokenLogitsProcessor(0)]
    check(logits, np.full((2, length), 3), 1, {"forced_bos_token_id": 0}, processors)


@pytest.mark.models
def test_edits_of_real_logits_equal_transformers(real_logits):
    logits, ids = real_logits
    settings = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    processors = [hf.RepetitionPenaltyLogitsProcessor(1.2), hf.NoRepeatNGramLogitsProcessor(2)]
    for end in range(10, len(ids), 10):
        check(logits[end - 1 : end], np.array([ids[:end]]), 5, settings, processors)
