"""A `stop_fn` that asks for its row gets the sample's index and logprobs, and names its reason."""

import collections
import enum
import functools
import pickle

import numpy as np
import pytest
from scipy.special import log_softmax

import pydecode
from pydecode._engine.batch import RunningBatch
from pydecode._engine.scheduler import Scheduler
from pydecode._models import open_runner
from tests.engine.test_scheduler import FORMULA, MODELS, Collector, alone, requests_for

PROMPTS = [[5, 6, 7], [5, 6, 8, 9], [10]]
CALL = {"max_new_tokens": 20, "seed": 0, "num_return_sequences": 3, "temperature": 0.7, "top_k": 9}


class Recorder:
    """A `stop_fn` that ends nothing, and keeps what each sample was given at each step."""

    def __init__(self):
        self.steps = collections.defaultdict(list)

    def __call__(self, prompt, tokens, row):
        self.steps[prompt, row.sample].append((tokens, row.logprobs))

    def check(self, results):
        assert len(self.steps) == sum(map(len, results))
        for (prompt, sample), steps in self.steps.items():
            result = results[prompt][sample]
            lengths = range(1, len(result.tokens) + 1)
            expected = [(result.tokens[:n], result.logprobs[:n]) for n in lengths]
            assert [(tokens, logprobs.tolist()) for tokens, logprobs in steps] == expected


def only_result(stop_fn, **options):
    options = {"max_new_tokens": 5, "seed": 0} | options
    [[result]] = pydecode.generate(FORMULA, [[5]], stop_fn=stop_fn, **options)
    return result


def test_the_logprobs_are_the_models_own_in_float64():
    recorder = Recorder()
    result = only_result(recorder, temperature=0.5, max_new_tokens=40)
    logits = FORMULA([np.array([5, *result.tokens[:n]]) for n in range(40)])
    expected = log_softmax(np.asarray(logits, np.float64), axis=1)[range(40), result.tokens]
    _, logprobs = recorder.steps[0, 0][-1]
    np.testing.assert_allclose(logprobs, expected, atol=1e-5)


@pytest.mark.parametrize("logprobs", [None, "raw", "processed", "both"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2},
        {"draft": FORMULA},
        {"kept_tokens": True},
        {"guidance_scale": 2.0, "negative_prompt": [7, 8]},
    ],
    ids="-".join,
)
def test_it_gets_the_logprobs_of_the_results_and_changes_no_result(logprobs, options):
    def generate(**more):
        return pydecode.generate(FORMULA, PROMPTS, **CALL, **options, **more)

    recorder = Recorder()
    assert generate(stop_fn=recorder, logprobs=logprobs) == generate(logprobs=logprobs)
    recorder.check(generate(logprobs=logprobs or "raw"))


@pytest.mark.filterwarnings("ignore:cache_mib")
def test_a_preempted_sample_keeps_its_logprobs(monkeypatch):
    model = MODELS["packed in a small cache"]()
    call = CALL | {"num_return_sequences": 2}
    expected = pydecode.generate(MODELS["packed"](), PROMPTS, logprobs="raw", **call)
    preempted = []
    preempt = RunningBatch.preempt_youngest
    monkeypatch.setattr(
        RunningBatch, "preempt_youngest", lambda batch: preempted.append(1) or preempt(batch)
    )
    recorder = Recorder()
    pydecode.generate(model, PROMPTS, stop_fn=recorder, **call)
    assert preempted
    recorder.check(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_calls_with_and_without_logprobs_share_a_batch(order):
    recorder = Recorder()
    calls = [{}, {"stop_fn": recorder}, {"logprobs": "raw"}][::order]
    requests = [requests_for(FORMULA, [[5]], eos_token_id=None, **call)[0] for call in calls]
    collector = Collector(Scheduler(open_runner(FORMULA)))
    collector.scheduler.submit(requests)
    collector.finish()
    plain, watched, reported = [collector.results(request) for request in requests][::order]
    recorder.check([reported])
    assert watched == plain == alone(FORMULA, requests[1])


def test_a_stream_ends_each_sample_with_its_own_reason_and_no_logprob():
    def stop_fn(prompt, tokens, row):
        return len(tokens) > row.sample and f"sample {row.sample}"

    events = list(pydecode.stream(FORMULA, [[5]], stop_fn=stop_fn, **CALL))
    assert [(event.sample, event.finish_reason) for event in events] == [
        *[(0, "sample 0"), (1, None), (2, None)],
        *[(1, "sample 1"), (2, None)],
        (2, "sample 2"),
    ]
    assert {event.logprob for event in events} == {None}


def test_a_step_copies_no_logprobs_and_none_can_be_changed():
    recorder = Recorder()
    only_result(recorder, max_new_tokens=300)
    arrays = [logprobs for _, logprobs in recorder.steps[0, 0]]
    assert len({array.ctypes.data for array in arrays}) < 10
    with pytest.raises(ValueError, match="read-only"):
        arrays[-1][0] = 0


class Reason(str, enum.Enum):  # noqa: UP042  (whose str() is not its value)
    UNSURE = "unsure"


@pytest.mark.parametrize(
    ("answer", "reason", "length"),
    [
        *[(answer, "length", 5) for answer in (None, False, "", np.False_)],
        *[(answer, "stop", 1) for answer in (True, 1, np.True_, "stop")],
        *[(answer, "unsure", 1) for answer in ("unsure", np.str_("unsure"), Reason.UNSURE)],
    ],
)
def test_what_an_answer_means(answer, reason, length):
    result = only_result(lambda prompt, tokens, row: answer)
    assert (result.finish_reason, len(result.tokens)) == (reason, length)
    assert type(result.finish_reason) is str


def test_a_named_reason_goes_before_the_limit_and_after_an_eos():
    def always(prompt, tokens, row):
        return "mine"

    result = only_result(always, max_new_tokens=1)
    assert result.finish_reason == "mine"
    assert only_result(always, eos_token_id=result.tokens[0]).finish_reason == "eos"


@pytest.mark.parametrize("reason", ["eos", "length", "context", "repetition", "error", "cancelled"])
def test_pydecodes_own_reasons_are_refused(reason):
    with pytest.raises(ValueError, match=f"stop_fn returned '{reason}'.*a name of your own"):
        only_result(lambda prompt, tokens, row: reason)


def test_a_coroutine_is_not_taken_for_true():
    async def never(prompt, tokens, row):
        return False

    with pytest.raises(TypeError, match="not awaited"):
        only_result(never)


def named(row):
    return "mine" if isinstance(row, pydecode.StopRow) else "no row"


def with_limit(limit, prompt, tokens, row):
    return named(row)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


def adding_a_row(function):
    return functools.wraps(function)(lambda prompt, tokens, row: function(prompt, row))


def giving_its_own_row(function):
    return functools.wraps(function)(lambda prompt, tokens: function(prompt, tokens, 7))


class Methods:
    def __call__(self, prompt, tokens, *, row):
        return named(row)

    @passing_on
    def decorated(self, prompt, tokens, row):
        return named(row)


ASKING = {
    "third": lambda prompt, tokens, row: named(row),
    "first": lambda row, prompt, tokens: named(row),
    "keyword-only": lambda prompt, tokens, *, row: named(row),
    "after a default": lambda prompt, tokens, window=8, row=None: named(row),
    "partial": functools.partial(with_limit, 3),
    "partial by keyword": functools.partial(lambda prompt, tokens, k, row: named(row), k=3),
    "object": Methods(),
    "decorated method": Methods().decorated,
    "a wrapper's own": adding_a_row(lambda prompt, anything: named(anything)),
}
NOT_ASKING = {
    "plain": lambda prompt, tokens: "eos",
    "the index": lambda row, tokens: row == 0 and "eos",
    "the tokens": lambda prompt, row: len(row) == 1 and "eos",
    "the index, and a default": lambda row, tokens, k=3: (row, k) == (0, 3) and "eos",
    "another default": lambda prompt, tokens, limit=None: limit is None and "eos",
    "a loop's variable": lambda prompt, tokens, row=7: row == 7 and "eos",
    "partial": functools.partial(lambda prompt, tokens, row: row == 7 and "eos", row=7),
    "a wrapper gives it": giving_its_own_row(lambda prompt, tokens, row: row == 7 and "eos"),
    "any arguments": lambda *row, **keywords: len(row) == 2 and not keywords and "eos",
}


@pytest.mark.parametrize("wrap", [lambda function: function, passing_on], ids=["bare", "wrapped"])
class TestWhoAsks:
    @pytest.mark.parametrize("name", ASKING)
    def test_a_parameter_named_row_asks(self, name, wrap):
        assert only_result(wrap(ASKING[name])).finish_reason == "mine"

    @pytest.mark.parametrize("beams", [1, 2])
    @pytest.mark.parametrize("name", NOT_ASKING)
    def test_any_other_function_gets_two_arguments_and_a_str_is_true(self, name, beams, wrap):
        result = only_result(wrap(NOT_ASKING[name]), num_beams=beams)
        assert (result.finish_reason, len(result.tokens)) == ("stop", 1)


@pytest.mark.parametrize(
    ("search", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"replacement": False, "num_return_sequences": 2}, "replacement=False"),
    ],
)
def test_a_search_refuses_it_before_the_model_runs(search, cause):
    with pytest.raises(ValueError, match=f"is for independent samples: {cause}"):
        pydecode.generate(lambda rows: 1 / 0, [[5]], max_new_tokens=2, stop_fn=Methods(), **search)


def test_a_beam_search_of_your_own_refuses_it():
    with pytest.raises(ValueError, match="is for independent samples"):
        pydecode.BeamSearch([[5]], num_beams=2, max_new_tokens=2, stop_fn=Methods())


def at_two_tokens(prompt, tokens, row=None):
    return len(tokens) == 2 and named(row)


def test_a_search_and_its_pickle_take_a_function_that_can_do_without_its_row():
    assert only_result(at_two_tokens).finish_reason == "mine"
    expected = only_result(at_two_tokens, num_beams=2)
    assert (expected.finish_reason, len(expected.tokens)) == ("stop", 2)
    search = pydecode.BeamSearch([[5]], num_beams=2, max_new_tokens=5, stop_fn=at_two_tokens)
    while not search.done:
        search = pickle.loads(pickle.dumps(search))
        search.step(FORMULA(search.sequences()))
    assert search.results() == [[expected]]


@pytest.mark.parametrize("name", ["stop_fn", "mask_fn", "on_token"])
def test_a_callback_that_would_have_to_be_awaited_is_refused(name):
    async def callback(*_):
        pass

    with pytest.raises(TypeError, match=f"{name} .* is not awaited"):
        pydecode.generate(
            lambda rows: np.zeros((len(rows), 2)), [[0]], max_new_tokens=1, **{name: callback}
        )
