"""generate and stream, on toy models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pydecode
from pydecode import SamplingConfig
from tests import oracle

VOCAB = 12
TABLE = 1.5 * np.random.default_rng(0).normal(size=(101, VOCAB))
PROMPTS = [[1, 2, 3], [4], [1, 2, 3], [5, 6]]


def toy(sequences):
    """Give logits that depend on every token of a sequence and on its place."""
    return TABLE[[sum(i * (t + 1) for i, t in enumerate(ids, 1)) % 101 for ids in sequences]]


def counter(sequences):
    return 99 * np.eye(VOCAB)[[(ids[-1] + 1) % VOCAB for ids in sequences]]


class Stateful:
    """The toy model behind start and advance, with a record of each call's batch size."""

    def __init__(self):
        self.sequences, self.batch_sizes = [], []

    def start(self, prompts):
        return self.run([list(prompt) for prompt in prompts])

    def advance(self, tokens, parents):
        return self.run([[*self.sequences[p], t] for t, p in zip(tokens, parents, strict=True)])

    def run(self, sequences):
        self.sequences = sequences
        self.batch_sizes.append(len(sequences))
        return toy(sequences)


def rollout(prompt, limit, **arguments):
    """Run one sequence alone through the oracle."""
    tokens = []
    while len(tokens) < limit and arguments.get("eos_token_id", -1) not in tokens:
        (logits,) = toy([prompt + tokens])
        last = len(tokens) == limit - 1
        row = oracle.Row(logits, prompt=prompt, generated=tokens, last_step=last, **arguments)
        tokens.append(row.token)
    return tokens


def tokens_of(results):
    return [[sample.tokens for sample in samples] for samples in results]


def endings(results):
    return [(sample.tokens, sample.finish_reason) for (sample,) in results]


@pytest.mark.parametrize("make_model", [lambda: toy, Stateful])
@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": 0, "top_p": 0.9, "repetition_penalty": 1.5},
        {"eos_token_id": 7, "min_new_tokens": 4, "no_repeat_ngram_size": 2},
        {"eos_token_id": 0, "forced_bos_token_id": 3, "forced_eos_token_id": 0},
    ],
)
def test_each_sample_is_the_oracles_for_its_prompt_alone(make_model, samples, settings):
    limits = [9, 15, 12, 1]
    results = pydecode.generate(
        make_model(),
        PROMPTS,
        max_new_tokens=limits,
        num_return_sequences=samples,
        seed=3,
        **settings,
    )
    assert tokens_of(results) == [
        [
            rollout(prompt, limit, seed=3, stream=oracle.sample_stream(stream, j), **settings)
            for j in range(samples)
        ]
        for prompt, limit, stream in zip(
            PROMPTS, limits, oracle.default_streams(PROMPTS), strict=True
        )
    ]


@pytest.mark.parametrize("streams", [None, [2**64 - 1, 0, 5, 5]])
def test_seeds_streams_configs_and_settings_may_be_one_per_prompt(streams):
    seeds, top_k, temperature = [1, 2, 1, 2**64 - 1], [2, 0, 5, 3], [1, 0.5, 2, 3]
    results = pydecode.generate(
        toy,
        PROMPTS,
        [SamplingConfig(top_k=k) for k in top_k],
        max_new_tokens=8,
        num_return_sequences=2,
        seed=seeds,
        stream=streams,
        temperature=temperature,
    )
    streams = streams or oracle.default_streams(PROMPTS, own_seeds=True)
    for i, samples in enumerate(tokens_of(results)):
        own = {"seed": seeds[i], "top_k": top_k[i], "temperature": temperature[i]}
        numbered = [oracle.sample_stream(streams[i], j) for j in range(2)]
        assert samples == [rollout(PROMPTS[i], 8, stream=s, **own) for s in numbered]


def test_prompts_may_be_a_padded_array():
    padded = np.array([[-1, -1, 4], [5, 6, -1]])
    results = pydecode.generate(toy, padded, max_new_tokens=6, seed=1)
    assert tokens_of(results) == [[rollout(prompt, 6, seed=1)] for prompt in ([4], [5, 6])]


def test_do_sample_false_is_greedy():
    results = pydecode.generate(toy, PROMPTS, max_new_tokens=8, do_sample=False)
    assert tokens_of(results) == [[rollout(prompt, 8, temperature=0)] for prompt in PROMPTS]


def test_a_prompt_runs_once_for_all_its_samples_and_finished_rows_leave():
    model = Stateful()
    pydecode.generate(model, [[1], [2]], max_new_tokens=[2, 4], num_return_sequences=3)
    assert model.batch_sizes == [2, 6, 3, 3]


def test_each_row_ends_for_its_own_reason():
    results = pydecode.generate(
        counter, [[0], [3], [6], [7]], max_new_tokens=3, eos_token_id=[2, 10], stop=[[4, 5], [6, 7]]
    )
    assert endings(results) == [
        ([1, 2], "eos"),
        ([4, 5], "stop"),
        ([7, 8, 9], "length"),  # A stop sequence does not reach back into the prompt.
        ([8, 9, 10], "eos"),
    ]
    assert type(results[0][0].tokens[0]) is int


def test_a_row_that_fills_the_context_ends_alone():
    model = Stateful()
    model.context_length = 4
    prompts = [[1, 2, 3], [4], [1, 2, 3, 4]]
    assert endings(pydecode.generate(model, prompts, max_new_tokens=2, seed=1)) == [
        (rollout([1, 2, 3], 1, seed=1), "context"),
        (rollout([4], 2, seed=1), "length"),
        ([], "context"),
    ]
    with pytest.raises(ValueError, match="context"):
        pydecode.generate(model, [[1] * 5], max_new_tokens=2)


def test_nothing_to_generate_gives_empty_results():
    assert pydecode.generate(toy, [], max_new_tokens=3) == []
    results = pydecode.generate(counter, [[1], [2]], max_new_tokens=[0, 1])
    assert endings(results) == [([], "length"), ([3], "length")]


def test_mask_fn_sees_the_live_rows_and_limits_them():
    calls = []

    def mask_fn(prompt_indices, sequences):
        calls.append((list(prompt_indices), [list(ids) for ids in sequences]))
        return np.eye(VOCAB, dtype=bool)[np.asarray(prompt_indices) + 8]

    results = pydecode.generate(
        toy, [[1], [2]], max_new_tokens=[1, 2], num_return_sequences=2, mask_fn=mask_fn
    )
    assert tokens_of(results) == [[[8], [8]], [[9, 9], [9, 9]]]
    assert calls == [([0, 0, 1, 1], [[1], [1], [2], [2]]), ([1, 1], [[2, 9], [2, 9]])]


@pytest.mark.parametrize("kind", ["raw", "processed"])
def test_logprobs_are_given_per_token_with_their_sum(kind):
    settings = {"temperature": 0.7, "top_k": 5, "eos_token_id": 0}
    results = pydecode.generate(
        toy, PROMPTS, max_new_tokens=6, seed=1, logprobs=kind, top_logprobs=2, **settings
    )
    for prompt, (result,) in zip(PROMPTS, results, strict=True):
        logits = toy([prompt + result.tokens[:n] for n in range(len(result.tokens))])
        if kind == "processed":
            logits = [oracle.Row(row, **settings).processed for row in logits]
        table = oracle.log_softmax(logits)
        wanted = table[np.arange(len(table)), result.tokens]
        assert_allclose(result.logprobs, wanted, atol=3e-6)
        assert result.logprob == pytest.approx(wanted.sum(), abs=2e-5)
        for top, row in zip(result.top_logprobs, table, strict=True):
            assert dict(top) == pytest.approx({t: row[t] for t in np.argsort(-row)[:2]}, abs=3e-6)


def test_stream_and_on_token_give_the_events_of_generate():
    call = {"max_new_tokens": 7, "num_return_sequences": 2, "seed": 1, "eos_token_id": 0}
    heard = []
    results = pydecode.generate(toy, PROMPTS, logprobs="raw", on_token=heard.append, **call)
    assert list(pydecode.stream(toy, PROMPTS, logprobs="raw", **call)) == heard
    for i, j in np.ndindex(4, 2):
        result, events = results[i][j], [e for e in heard if (e.prompt, e.sample) == (i, j)]
        assert [e.token for e in events] == result.tokens
        assert [e.logprob for e in events] == list(result.logprobs)
        reasons = [e.finish_reason for e in events]
        assert reasons == [None] * (len(events) - 1) + [result.finish_reason]


def test_stream_runs_the_model_no_further_than_it_is_read():
    model = Stateful()
    events = pydecode.stream(model, [[1]], max_new_tokens=100)
    next(events), next(events)
    assert model.batch_sizes == [1, 1]


def test_a_torch_model_gives_plain_tokens():
    torch = pytest.importorskip("torch")
    results = pydecode.generate(
        lambda rows: torch.tensor(toy(rows), requires_grad=True),
        PROMPTS[:2],
        max_new_tokens=5,
        num_return_sequences=2,
        seed=1,
        logprobs="raw",
    )
    assert [samples[0].tokens for samples in results] == [
        rollout(p, 5, seed=1) for p in PROMPTS[:2]
    ]
    assert type(results[0][0].tokens[0]) is int


def test_a_model_that_overwrites_its_input_changes_nothing():
    def careless(sequences):
        logits = toy(sequences)
        for ids in sequences:
            if ids.flags.writeable:
                ids[:] = 0
        return logits

    results = pydecode.generate(careless, [[1, 2]], max_new_tokens=6, seed=1)
    assert tokens_of(results) == [[rollout([1, 2], 6, seed=1)]]


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "model", "distilgpt2"),
        (TypeError, "prompts", ["some text"]),
        (ValueError, "max_new_tokens", -1),
        (ValueError, "max_new_tokens", [1, 2]),
        (ValueError, "num_return_sequences", 0),
        (ValueError, "num_beams", 0),
        (ValueError, "stop", [[]]),
        (TypeError, "stop", ["END"]),
        (ValueError, "logprobs", "cooked"),
        (ValueError, "top_logprobs", -1),
        (ValueError, "seed", [1, 2]),
        (TypeError, "mask_fn", 3),
        (TypeError, "on_token", 3),
    ],
)
def test_a_bad_argument_is_named_before_the_model_runs(error, name, value):
    model = Stateful()
    with pytest.raises(error, match=name):
        pydecode.generate(
            **({"model": model, "prompts": PROMPTS, "max_new_tokens": 3, name: value})
        )
    assert model.batch_sizes == []


def test_stream_refuses_bad_arguments_at_the_call():
    with pytest.raises(ValueError, match="top_p"):
        pydecode.stream(toy, PROMPTS, max_new_tokens=3, top_p=2)


@pytest.mark.parametrize("shape", [(3, VOCAB), (5, VOCAB), (4, 2, VOCAB)])
@pytest.mark.parametrize("samples", [1, 2])
def test_a_model_that_returns_another_shape_is_refused(shape, samples):
    with pytest.raises(ValueError, match=r"model|logits"):
        pydecode.generate(
            lambda _: np.zeros(shape), PROMPTS, max_new_tokens=1, num_return_sequences=samples
        )
