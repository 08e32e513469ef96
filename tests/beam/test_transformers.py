"""Beam search returns what transformers returns."""

import functools
from collections import Counter

import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from scipy import stats  # noqa: E402

import pydecode  # noqa: E402
from pydecode.hf import Model  # noqa: E402
from tests.beam import peer  # noqa: E402
from tests.beam.models import admitting, formula, run  # noqa: E402
from tests.hf import tiny  # noqa: E402
from tests.oracle import beam as oracle  # noqa: E402
from tests.workloads import FULL, pick  # noqa: E402

NEAR = 1e-4
ARCHITECTURES = ("gpt2", "llama", "t5", "bart")
SORTS_DRAWN_CANDIDATES = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 24)


@functools.cache
def model_of(architecture):
    model = tiny.tiny_model(architecture)
    model.generation_config.forced_eos_token_id = None
    return model


@pytest.fixture
def always_beam_search(monkeypatch):
    """Keep transformers from decoding one beam greedily, with no score."""
    mode = transformers.generation.GenerationMode.BEAM_SEARCH
    monkeypatch.setattr(transformers.GenerationConfig, "get_generation_mode", lambda *_, **__: mode)


def random_search(rng):
    def ids(count):
        return rng.choice(np.arange(4, tiny.VOCAB), count, replace=False).tolist()

    beams = int(rng.integers(1, 9))
    options = {
        "num_beams": beams,
        "num_return_sequences": pick(rng, beams, int(rng.integers(beams)) + 1),
        "max_new_tokens": int(rng.integers(2, 11)),
        "length_penalty": pick(rng, -1.0, 0.0, 1.0, 2.0, rng.uniform(-1, 2)),
        "early_stopping": pick(rng, False, True, "never"),
        "eos_token_id": ids(rng.integers(1, 11)),
    }
    # transformers' edits count padding as history, so only plain searches are ragged.
    if rng.random() < 0.5:
        return [ids(rng.integers(1, 7)) for _ in range(rng.integers(1, 4))], options
    edits = {
        "repetition_penalty": pick(rng, 0.8, 1.3, 2.0),
        "no_repeat_ngram_size": pick(rng, 1, 2, 3),
        "min_new_tokens": pick(rng, 1, 2),
        "bad_words_ids": [ids(2) for _ in range(30)],
        "suppress_tokens": ids(4),
        "begin_suppress_tokens": ids(4),
        "renormalize_logits": True,
    }
    options |= {name: value for name, value in edits.items() if rng.random() < 0.4}
    if "suppress_tokens" not in options and rng.random() < 0.2:
        options["forced_eos_token_id"] = options["eos_token_id"][0]
    return [ids(4) for _ in range(rng.integers(1, 4))], options


def search_with(model, prompts, options):
    stepper = Model(model)
    search = pydecode.BeamSearch(stepper.decoder_prompts(prompts) or prompts, **options)
    step = search.step(stepper.start([np.array(prompt) for prompt in prompts]))
    while not search.done:
        step = search.step(stepper.advance(*map(np.asarray, step)))
    return search.results()


def gap_at_first_difference(model, prompt, options):
    """How far apart are the sums of the beams on which the definition and transformers differ."""
    start = [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else prompt
    ours, theirs = [], []

    def record(ids, scores):
        theirs.append({tuple(row[len(start) :]) for row in ids.tolist()})
        return scores

    def logits(sequence):
        return tiny.uncached_logits(model, prompt, sequence[len(start) :]).numpy()

    peer.generate(model, [prompt], logits_processor=[record], **options)
    oracle.search(logits, start, trace=ours, **options)
    for (live, candidates), their_live in zip(ours, theirs[1:], strict=False):
        if live and (differing := {tuple(beam.tokens) for beam in live} ^ their_live):
            sums = {tuple(beam.tokens): beam.total for beam in candidates}
            return np.ptp([sums.get(tokens, -np.inf) for tokens in differing])
    return None


@pytest.mark.usefixtures("always_beam_search")
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_searches_equal_transformers(architecture):
    model, counts = model_of(architecture), Counter()
    for seed in range(260 if FULL else 10):
        rng = np.random.default_rng([seed, ARCHITECTURES.index(architecture)])
        prompts, options = random_search(rng)
        both = search_with(model, prompts, options), peer.generate(model, prompts, **options)
        counts["searches"] += 1
        for prompt, ours, theirs in zip(prompts, *both, strict=True):
            tokens, scores = zip(*theirs, strict=True)
            same = [result.tokens for result in ours] == list(tokens)
            counts["equal prompts" if same else "near-ties"] += 1
            gap = None if same else gap_at_first_difference(model, prompt, options)
            if gap is None:  # The same beams throughout: only results that tie may have swapped.
                our_scores = [result.score for result in ours]
                assert our_scores == pytest.approx(scores, abs=NEAR, rel=1e-6), (seed, options)
            else:
                assert gap < NEAR, (seed, options)
    print(architecture, dict(counts))
    assert counts["near-ties"] <= counts["equal prompts"] / 20


def test_a_real_difference_is_not_taken_for_a_near_tie(monkeypatch):
    model, options = model_of("gpt2"), {"num_beams": 4, "max_new_tokens": 8, "eos_token_id": [9]}
    assert gap_at_first_difference(model, [5, 6, 7], options) is None
    monkeypatch.setattr(model.generation_config, "repetition_penalty", 2.0)
    assert gap_at_first_difference(model, [5, 6, 7], options) > NEAR


def test_beam_sampling_equals_transformers_in_distribution():
    """Each release is held to its own rule for admitting candidates, and fails the other's."""
    model, draws = formula(5, spread=0.6), 4000
    options = {"num_beams": 2, "max_new_tokens": 3, "eos_token_id": [4], "do_sample": True}
    options |= {"temperature": 0.8, "top_k": 4}
    torch.manual_seed(0)
    theirs = peer.generate(peer.wrapped(model, 5), [[2]] * draws, **options)
    theirs = Counter(tuple(tokens) for [(tokens, _)] in theirs)

    def p_value(admit_by_sum):
        with admitting(by_sum=admit_by_sum):
            results = run(model, [[2]] * draws, seed=0, **options)
        ours = Counter(tuple(result.tokens) for [result] in results)
        table = np.array([[ours[key], theirs[key]] for key in ours | theirs])
        common = table.sum(1) >= 20
        table = np.vstack([table[common], table[~common].sum(0) + 1])
        return stats.chi2_contingency(table).pvalue

    assert p_value(SORTS_DRAWN_CANDIDATES) > 1e-3
    assert p_value(not SORTS_DRAWN_CANDIDATES) < 1e-6


@pytest.mark.models
@pytest.mark.parametrize(
    ("name", "loader", "texts"),
    [
        (
            "distilbert/distilgpt2",
            "CausalLM",
            ["The weather today is", "He opened the door and saw a"],
        ),
        (
            "google-t5/t5-small",
            "Seq2SeqLM",
            [
                "translate English to German: The house is small.",
                "translate English to French: Hi.",
            ],
        ),
    ],
)
@pytest.mark.slow
def test_real_text_equals_transformers(name, loader, texts):
    model = getattr(transformers, f"AutoModelFor{loader}").from_pretrained(name).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 10}
    options |= {"length_penalty": 0.6, "no_repeat_ngram_size": 2}
    results = pydecode.hf.complete(model, tokenizer, texts, **options)
    for text, ours in zip(texts, results, strict=True):
        [theirs] = peer.generate(model, [tokenizer(text).input_ids], **options)
        assert [r.tokens for r in ours] == [tokens for tokens, _ in theirs]
        assert [r.score for r in ours] == pytest.approx([score for _, score in theirs], abs=NEAR)
