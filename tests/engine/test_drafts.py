"""Drafts save calls of the model, and change nothing else."""

import numpy as np
import pytest

import pydecode
from tests import workloads

pytestmark = pytest.mark.usefixtures("free_drafts")

VOCAB = 12
TABLE = np.random.default_rng(0).normal(size=(VOCAB, VOCAB, VOCAB)) * 3


class Counted:
    """A model of the last two tokens, which keeps the rows of each call."""

    def __init__(self, table=TABLE):
        self.table, self.calls = table, []

    def __call__(self, rows):
        self.calls.append([row.tolist() for row in rows])
        return np.array([self.table[row[-2] if len(row) > 1 else 0, row[-1]] for row in rows])


class Stepped:
    def start(self, prompts):
        self.rows = prompts
        return Counted()(prompts)

    def advance(self, tokens, parents):
        return self.start(
            [np.append(self.rows[p], t) for p, t in zip(parents, tokens, strict=True)]
        )


def similar():
    return Counted(TABLE + np.random.default_rng(1).normal(size=TABLE.shape) / 2)


DRAFTS = {"lookup": lambda: "lookup", "similar": similar, "stepped": Stepped}


def count_steps(ids, values, row):
    row.state["steps"] = row.state.get("steps", 0) + 1
    assert row.state["steps"] == len(row.generated) + 1
    return values + (ids == row.state["steps"] % VOCAB)


def by_length(owners, sequences):
    pairs = zip(owners, sequences, strict=True)
    return np.array([np.arange(VOCAB) != (owner + len(row)) % VOCAB for owner, row in pairs])


OPTIONS = [
    {"temperature": 0},
    {"temperature": 0.5, "repetition_penalty": 1.1, "frequency_penalty": 0.05},
    {"temperature": 0.4, "eos_token_id": 5, "min_new_tokens": 9, "forced_eos_token_id": 5},
    {"temperature": 0.4, "stop": [[3, 7], [1, 1, 2]], "num_return_sequences": 2},
    {"temperature": 0.3, "stop_fn": lambda index, tokens: sum(tokens) > 90 + 20 * index},
    {"temperature": 0.3, "mask_fn": by_length},
    {"temperature": 0.5, "mirostat": 2, "mirostat_tau": 1.0, "num_return_sequences": 2},
    {"temperature": 0.3, "order": ["temperature", count_steps]},
    {"top_p": 0.6, "logprobs": "both", "top_logprobs": 2, "kept_tokens": True, "pad_token_id": 99},
    {"temperature": 0, "logprobs": "raw", "batch_size": 2},
    {"temperature": 0, "repetition_detection": {"max_pattern_size": 9, "min_count": 3}},
]


@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
@pytest.mark.parametrize("draft", DRAFTS)
def test_a_seed_gives_the_same_results_in_fewer_calls(draft, options):
    plain, drafted = Counted(), Counted()
    for seed, prompts in enumerate([[[1, 2]], [[4], [4], [9, 3, 1]], [[6, 0], [2]]] * 2):
        call = {"max_new_tokens": [50, 7, 33][: len(prompts)], "seed": seed} | options
        expected = pydecode.generate(plain, prompts, **call)
        assert pydecode.generate(drafted, prompts, draft=DRAFTS[draft](), **call) == expected
    assert len(drafted.calls) < len(plain.calls)


@pytest.mark.filterwarnings("ignore:draft has no effect where")  # a wrong guess may be a dead end
@pytest.mark.parametrize("draft", DRAFTS)
def test_any_settings_give_the_same_results(draft, rng):
    compared = 0
    for seed in range(60):
        pool = workloads.token_pool(rng, TABLE[0, 0])
        call = workloads.settings(rng, pool, carried=0.2) | {"max_new_tokens": 25, "seed": seed}
        prompts = [rng.integers(VOCAB, size=3) for _ in range(rng.integers(1, 4))]
        try:
            expected = pydecode.generate(Counted(), prompts, **call)
        except pydecode.LogitsError:
            with pytest.raises(pydecode.LogitsError):
                pydecode.generate(Counted(), prompts, draft=DRAFTS[draft](), **call)
        else:
            assert pydecode.generate(Counted(), prompts, draft=DRAFTS[draft](), **call) == expected
            compared += 1
    assert compared > 40


def test_a_stream_has_each_rows_events_in_their_order():
    def events(**draft):
        found = pydecode.stream(Counted(), [[1], [2]], max_new_tokens=40, temperature=0, **draft)
        return sorted(found, key=lambda event: event.prompt)

    assert events(draft="lookup") == events()


def test_a_text_that_repeats_takes_few_calls_and_no_row_past_its_limit():
    model = Counted()
    pydecode.generate(model, [[1, 2]], max_new_tokens=200, temperature=0, draft="lookup")
    assert len(model.calls) < 50
    assert max(len(row) for rows in model.calls for row in rows) == 201


def test_a_draft_model_has_the_targets_noise():
    model = Counted()
    pydecode.generate(model, [[1]], max_new_tokens=200, temperature=4, seed=0, draft=Counted())
    assert len(model.calls) < 40


@pytest.mark.parametrize("draft", ["lookup", Counted(-TABLE)], ids=["lookup", "model"])
def test_drafts_back_off_when_few_are_accepted(simulated, draft):
    simulated.token, simulated.draft_step = 0.1, 0.25
    model = Counted(np.zeros((60, 60, 60)) if draft == "lookup" else TABLE)
    pydecode.generate(model, [[1]], max_new_tokens=400, seed=0, draft=draft)
    assert sum(map(len, model.calls)) < 1.2 * 400
    assert draft == "lookup" or len(draft.calls) < 0.2 * 400


def test_a_function_gets_no_more_rows_than_the_batch_size():
    model = Counted()
    pydecode.generate(model, [[1]], max_new_tokens=90, temperature=0, batch_size=3, draft="lookup")
    assert max(map(len, model.calls)) == 3


@pytest.mark.parametrize("limit", [{"context_length": 8}, {"vocab_size": 8}], ids=str)
def test_a_draft_function_reads_only_what_it_can(limit):
    draft, call = Counted(), {"max_new_tokens": 30, "seed": 0}
    call["mask_fn"] = lambda _, rows: np.arange(VOCAB) < (8 if len(rows[0]) < 7 else VOCAB)
    vars(draft).update(limit)
    expected = pydecode.generate(Counted(), [[1]], **call)
    with pytest.warns(UserWarning, match=r"its model's (context of )?8 tokens"):
        assert pydecode.generate(Counted(), [[1]], draft=draft, **call) == expected
    measure = len if "context_length" in limit else lambda row: max(row) + 1
    assert max(measure(row) for rows in draft.calls for row in rows) <= 8


def test_an_empty_prompt_and_a_decoder_run_without_drafts():
    def model(rows):
        return TABLE[0, [sum(row) % VOCAB for row in rows]]

    for prompt in ([], [4, 5]):
        expected = pydecode.generate(model, [prompt], max_new_tokens=9, seed=0)
        with pytest.warns(UserWarning, match="an encoder or an empty prompt"):
            found = pydecode.generate(model, [prompt], max_new_tokens=9, seed=0, draft="lookup")
        assert found == expected
        model.decoder_prompts = lambda prompts: [[3]] * len(prompts)


def test_a_full_batch_gets_no_drafts():
    model, draft = Counted(), Counted()
    pydecode.generate(model, [[n] for n in range(12)], max_new_tokens=30, seed=0, draft=draft)
    assert not draft.calls
    assert list(map(len, model.calls)) == [12] * 30


@pytest.mark.parametrize(
    ("draft", "warnings"),
    [
        (lambda rows: np.full((len(rows), VOCAB), np.nan), 1),
        (lambda rows: np.tile(np.arange(VOCAB + 5.0) * 9, (len(rows), 1)), 0),
        (lambda rows: np.zeros((len(rows), 3)), 1),
    ],
    ids=["nan", "more tokens", "fewer tokens"],
)
def test_a_useless_draft_model_does_no_harm(recwarn, draft, warnings):
    call = {"max_new_tokens": 20, "seed": 0, "repetition_penalty": 1.2}
    expected = pydecode.generate(Counted(), [[7]], **call)
    assert pydecode.generate(Counted(), [[7]], draft=draft, **call) == expected
    assert ["give no token" in str(one.message) for one in recwarn] == [True] * warnings


@pytest.mark.parametrize("draft", DRAFTS)
def test_two_streams_may_share_a_function_that_reuses_its_array(draft):
    buffer = np.empty((16, VOCAB), np.float32)

    def model(rows):
        buffer[: len(rows)] = Counted()(rows)
        return buffer[: len(rows)]

    def events(**draft):
        call = {"max_new_tokens": 40, "temperature": 0} | draft
        return list(zip(*(pydecode.stream(model, [[n]], **call) for n in (1, 5)), strict=True))

    assert events(draft=DRAFTS[draft]()) == events()


def test_a_nan_is_an_error_only_where_it_is_reached():
    def model(rows):
        logits = np.eye(4)[[(row[-1] + (len(row) != 9)) % 3 for row in rows]] * 50
        logits[[len(row) > 9 and row[9] != row[8] for row in rows]] = np.nan
        logits[[len(row) == 14 for row in rows]] = np.nan
        return logits

    tokens = []
    with pytest.raises(pydecode.LogitsError, match="NaN"):
        tokens.extend(
            e.token for e in pydecode.stream(model, [[0]], max_new_tokens=20, draft="lookup")
        )
    assert tokens == [1, 2, 0, 1, 2, 0, 1, 2, 2, 0, 1, 2, 0]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Counted(), {"num_beams": 2}, "beam search"),
        (Counted(), {"guidance_scale": [1, 2], "seed": 0}, "guidance"),
        (Stepped(), {"seed": 0}, "neither a function nor"),
    ],
)
def test_where_drafts_cannot_be_read_a_warning_says_so(model, options, message):
    expected = pydecode.generate(model, [[1], [2]], max_new_tokens=9, **options)
    with pytest.warns(UserWarning, match=message):
        found = pydecode.generate(model, [[1], [2]], max_new_tokens=9, draft="lookup", **options)
    assert found == expected


@pytest.mark.parametrize(
    ("draft", "error", "message"),
    [
        ("ngram", ValueError, "draft must be 'lookup', 'self' or a model"),
        (True, TypeError, "draft must be"),
        (lambda rows: np.zeros(VOCAB), ValueError, "from the draft model"),
    ],
)
def test_a_bad_draft_is_named(draft, error, message):
    with pytest.raises(error, match=message):
        pydecode.generate(Counted(), [[1]], max_new_tokens=9, draft=draft)
