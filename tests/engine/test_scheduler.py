"""A scheduler stays open: requests come, go and fail while it runs, and others keep their bits."""

import contextlib
import gc
import itertools
import random
import weakref

import numpy as np
import pytest

import pydecode
from pydecode._engine.resolve import resolve
from pydecode._engine.scheduler import Scheduler
from pydecode._models import open_drafting, open_runner, read_prompts
from tests.beam.models import batched, formula

VOCAB = 61
FORMULA = batched(formula(VOCAB))
SLOT_MIB = 2 * 2 * 2 * 8 * 4 / 2**20  # of the tiny Llama


class Stepped:
    """The formula as a model that holds one batch."""

    def start(self, prompts):
        self.rows = prompts
        return FORMULA(prompts)

    def advance(self, tokens, parents):
        pairs = zip(parents, tokens, strict=True)
        return self.start([np.append(self.rows[parent], token) for parent, token in pairs])


def llama(**options):
    pytest.importorskip("transformers")
    from tests.hf.tiny import tiny_model

    model = tiny_model("llama", max_position_embeddings=128)
    if pydecode.hf.which_runner(model).kernels == "torch":
        pytest.skip("the same bits need the core's kernels")
    return pydecode.hf.Model(model, **options)


def counting(ids, values, row):
    row.state["steps"] = row.state.get("steps", 0) + 1
    assert row.state["steps"] == len(row.generated) + 1
    return values + (ids == row.state["steps"])


def odd_ids_at_odd_lengths(prompts, sequences):
    return np.array([np.arange(VOCAB) % 2 == len(sequence) % 2 for sequence in sequences])


MODELS = {
    "function": lambda: FORMULA,
    "stepped": Stepped,
    "packed": llama,
    "packed in a small cache": lambda: llama(cache_mib=50 * SLOT_MIB),
    "contrastive": lambda: pydecode.Contrastive(llama(cache_mib=90 * SLOT_MIB), Stepped(), alpha=0),
}
CALLS = [
    {"logprobs": "raw"},
    {"logprobs": "both", "top_logprobs": 2, "num_return_sequences": 3, "top_p": 0.9},
    {"logprobs": "raw", "mirostat": 2, "num_return_sequences": 2},
    {"logprobs": "processed", "order": ["temperature", counting]},
    {"logprobs": "raw", "mask_fn": odd_ids_at_odd_lengths},
    {"logprobs": "raw", "guidance_scale": 1.5, "negative_prompt": [7, 8]},
    {"logprobs": "raw", "num_beams": 3, "num_return_sequences": 2, "top_logprobs": 1},
    {"logprobs": "raw", "num_beams": 2, "guidance_scale": 2.0, "stop_fn": lambda _, t: t[-1] == 9},
    {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.0},
    {"replacement": False, "num_return_sequences": 3, "order": [counting]},
]


def requests_for(model, prompts, **call):
    call = {"max_new_tokens": 12, "seed": 0, "eos_token_id": [2, 3]} | call
    return resolve(read_prompts(model, [np.array(prompt) for prompt in prompts]), **call)


class Collector:
    """Steps a scheduler, and keeps each request's results by sample, and its errors."""

    def __init__(self, scheduler):
        self.scheduler, self.by_sample, self.failures, self.events = scheduler, {}, {}, []

    def step(self):
        progress = self.scheduler.step()
        assert progress.failed_step is None, progress.failed_step
        self.events += progress.events
        for outcome in progress.ended:
            if outcome.failure is not None:
                self.failures[outcome.request.index, *outcome.samples] = outcome.failure
            results = dict(zip(outcome.samples, outcome.results(), strict=False))
            self.by_sample.setdefault(outcome.request, {}).update(results)

    def finish(self):
        while not self.scheduler.is_idle:
            self.step()

    def results(self, request):
        return [result for _, result in sorted(self.by_sample[request].items())]


def alone(model, request):
    collector = Collector(Scheduler(open_runner(model)))
    collector.scheduler.submit([request])
    collector.finish()
    return collector.results(request)


@pytest.mark.filterwarnings("ignore:cache_mib")
@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
def test_a_request_joins_a_running_scheduler_and_another_leaves(make_model):
    model, prompts = make_model(), [[5, 6, 7], [5, 6, 8, 9], [10], [5, 6, 7, 11]]
    call = {"logprobs": "raw", "max_new_tokens": 12, "seed": 0, "eos_token_id": None}
    first, cancelled, third, late = requests_for(model, prompts, **call)
    collector = Collector(Scheduler(open_runner(model)))
    collector.scheduler.submit([first, cancelled, third])
    for _ in range(4):
        collector.step()
    collector.scheduler.submit([late])
    collector.step()
    collector.scheduler.cancel([cancelled])
    before_cancel = len(collector.events)
    collector.finish()

    expected = pydecode.generate(model, prompts, **call)
    assert [collector.results(request) for request in (first, third, late)] == [
        expected[0],
        expected[2],
        expected[3],
    ]
    assert cancelled not in collector.by_sample
    assert cancelled in {request for request, _ in collector.events[:before_cancel]}
    assert cancelled not in {request for request, _ in collector.events[before_cancel:]}


def test_a_late_request_shares_the_next_step_of_a_packed_runner():
    model = llama()
    first, late = requests_for(model, [[5, 6], [7]], eos_token_id=None)
    scheduler = Scheduler(open_runner(model))
    scheduler.submit([first])
    scheduler.step()
    scheduler.submit([late])
    assert [request for request, _ in scheduler.step().events] == [first, late]


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.filterwarnings("ignore:cache_mib", "ignore:draft has no effect")
@pytest.mark.parametrize("make_model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(("batch_size", "draft"), [(None, None), (8, "lookup")])
def test_requests_of_any_kinds_come_and_go_at_random(make_model, batch_size, draft):
    model, rng = make_model(), random.Random(batch_size)
    runner = open_runner(model, for_drafts=draft is not None)
    collector = Collector(Scheduler(runner, batch_size, open_drafting(draft, runner)))
    kept, cancelled = [], []
    for call in rng.sample(CALLS, len(CALLS)):
        prompts = [[5, 6, 5, 6, *rng.choices(range(4, 9), k=rng.randint(0, 4))] for _ in range(3)]
        requests = requests_for(model, prompts, **call)
        collector.scheduler.submit(requests)
        kept += requests
        for _ in range(rng.randint(1, 14)):
            collector.step()
        unfinished = [request for request in kept if request not in collector.by_sample]
        if unfinished:
            cancelled.append(unfinished[rng.randrange(min(len(unfinished), 3))])
            kept.remove(cancelled[-1])
            collector.scheduler.cancel([cancelled[-1]])
    collector.finish()

    assert len(cancelled) > 4
    assert not collector.failures
    assert not collector.by_sample.keys() & cancelled
    for request in kept:
        assert collector.results(request) == alone(model, request)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.filterwarnings("ignore:draft has no effect")
def test_cancelled_and_finished_requests_leave_the_cache_empty():
    model = llama(cache_mib=200 * SLOT_MIB)
    runner = open_runner(model)
    collector = Collector(Scheduler(runner, drafting=open_drafting("lookup", runner)))
    for call in CALLS:
        requests = requests_for(model, [[5, 6, 5, 6], [5, 6, 7]], **call)
        collector.scheduler.submit(requests)
        collector.step()
        collector.step()
        collector.scheduler.cancel([requests[0]])
    collector.finish()
    assert runner.make_room(200)
    assert not runner.make_room(201)


def test_a_request_without_room_for_a_token_ends_at_the_next_step_unless_it_is_cancelled():
    empty, cancelled = requests_for(FORMULA, [[5], [6]], max_new_tokens=0)
    collector = Collector(Scheduler(open_runner(FORMULA)))
    collector.scheduler.submit([empty, cancelled])
    collector.scheduler.cancel([cancelled])
    collector.finish()
    assert list(collector.by_sample) == [empty]
    assert [result.tokens for result in collector.results(empty)] == [[]]


@pytest.mark.usefixtures("free_drafts")
class TestARowThatFails:
    """Prompt 1 fails at one step. No other row is read twice, or gets another token."""

    PROMPTS = ([5, 6], [9, 9], [7, 8, 5])

    def decode(self, step, *, logit=None, draft=None, **call):
        read = []

        def model(rows):
            read.extend(tuple(row.tolist()) for row in rows)
            logits = FORMULA(rows)
            if logit is not None:
                logits[[row[:2].tolist() == [9, 9] and len(row) == 2 + step for row in rows], 4] = (
                    logit
                )
            return logits

        requests = requests_for(model, self.PROMPTS, **{"eos_token_id": None} | call)
        runner = open_runner(model, for_drafts=draft is not None)
        collector = Collector(Scheduler(runner, drafting=open_drafting(draft, runner)))
        collector.scheduler.submit(requests)
        collector.finish()
        for request in requests[::2]:
            assert collector.results(request) == alone(FORMULA, request)
        assert not collector.results(requests[1])
        if draft is None:
            assert len(read) == len(set(read))
        return collector.failures

    @pytest.mark.parametrize("step", [0, 5])
    @pytest.mark.parametrize(
        "call",
        [{}, {"num_beams": 3}, {"draft": FORMULA}, {"guidance_scale": 2}],
        ids=["sample", "beams", "drafted", "guided"],
    )
    def test_by_its_stage(self, call, step):
        def stage(ids, values, row):
            if row.prompt.tolist() == [9, 9] and row.step == step:
                raise KeyError("not this one")
            return counting(ids, values, row)

        [failure] = self.decode(step, order=[stage], do_sample=True, **call).values()
        assert isinstance(failure.error, KeyError)
        assert "This is from the stage stage" in failure.message

    @pytest.mark.parametrize("step", [0, 5])
    @pytest.mark.parametrize("call", [{}, {"num_beams": 3}], ids=["sample", "beams"])
    def test_by_its_stop_fn(self, call, step):
        def stop_fn(prompt, tokens):
            return 1 / (prompt != 1 or len(tokens) <= step) < 0

        [failure] = self.decode(step, stop_fn=stop_fn, **call).values()
        assert isinstance(failure.error, ZeroDivisionError)

    @pytest.mark.parametrize("step", [0, 5])
    @pytest.mark.parametrize("call", [{}, {"num_beams": 3}, {"draft": FORMULA}], ids=str)
    def test_by_a_nan_with_the_message_that_it_has_alone(self, call, step):
        [failure] = self.decode(step, logit=np.nan, **call).values()
        assert failure.message.startswith("row 0 has a NaN logit at token 4.")
        assert "belong to prompts [1" in failure.error.__notes__[0]

    def test_by_logprobs_that_are_computed_after_the_draw(self):
        call = {"logprobs": "both", "order": ["temperature", counting], "mirostat": 2}
        call["mask_fn"] = lambda prompts, sequences: np.arange(VOCAB) != 4  # hides it from the draw
        [failure] = self.decode(5, logit=np.nan, **call).values()
        assert failure.message.startswith("row 0 has a NaN logit at token 4")


def test_one_sample_fails_and_the_others_of_its_prompt_go_on():
    [request] = requests_for(FORMULA, [[5]], num_return_sequences=3, eos_token_id=None)
    expected = alone(FORMULA, request)

    def stage(ids, values, row):
        if row.generated.tolist() == expected[1].tokens[:6]:
            raise ValueError("not this one")
        return values

    call = {"num_return_sequences": 3, "eos_token_id": None, "order": [stage]}
    [request] = requests_for(FORMULA, [[5]], **call)
    collector = Collector(Scheduler(open_runner(FORMULA)))
    collector.scheduler.submit([request])
    collector.finish()
    assert list(collector.failures) == [(0, 1)]
    assert collector.results(request) == expected[::2]


def test_a_callback_that_raises_ends_its_own_call_and_no_other():
    told = []

    def on_token(event):
        told.append(event)
        if len(told) == 3:
            raise OSError("the client has gone")

    broken = requests_for(FORMULA, [[5], [6]], on_token=on_token, eos_token_id=None)
    [other] = requests_for(FORMULA, [[7]])
    collector = Collector(Scheduler(open_runner(FORMULA)))
    collector.scheduler.submit([*broken, other])
    collector.finish()
    assert len(told) == 3
    assert [str(failure.error) for failure in collector.failures.values()] == [
        "the client has gone"
    ] * 2
    assert collector.results(other) == alone(FORMULA, other)


def test_a_request_whose_callback_raises_leaves_the_queue_too():
    def on_token(event):
        raise OSError("the client has gone")

    requests = requests_for(FORMULA, [[5]], on_token=on_token, num_return_sequences=3)
    [progress] = Scheduler(open_runner(FORMULA), batch_size=1).run(requests)
    assert [list(outcome.samples) for outcome in progress.ended] == [[0, 1, 2]]


@pytest.mark.parametrize("call", [{}, {"num_beams": 2}], ids=["samples", "beams"])
def test_a_mask_fn_that_raises_ends_its_own_call_and_no_other(call):
    def mask_fn(prompts, sequences):
        return None if len(sequences[0]) < 4 else pydecode.sample([[0.0], [np.nan]])

    model = llama()
    broken = requests_for(model, [[5], [6]], mask_fn=mask_fn, eos_token_id=None, **call)
    [other] = requests_for(model, [[7]], eos_token_id=None, **call)
    collector = Collector(Scheduler(open_runner(model)))
    collector.scheduler.submit([*broken, other])
    collector.finish()
    assert [failure.message[:21] for failure in collector.failures.values()] == [
        "row 1 has a NaN logit"
    ] * 2
    assert collector.results(other) == alone(model, other)


def test_an_interrupt_or_a_call_that_is_closed_leaves_nothing_behind():
    model = llama(cache_mib=200 * SLOT_MIB)
    from tests.hf.work import reads

    def interrupt(calls_so_far):
        raise KeyboardInterrupt

    runner = open_runner(model)
    scheduler = Scheduler(runner, batch_size=1)
    requests = requests_for(model, [[5, 6, 7], [5, 6, 8]], logprobs="raw")
    scheduler.submit(requests)
    with reads(model._architecture.model, interrupt), pytest.raises(KeyboardInterrupt):
        scheduler.step()
    assert scheduler.is_idle

    steps = scheduler.run(requests)
    next(steps)
    steps.close()
    assert scheduler.is_idle
    assert runner.make_room(200)
    ended = [outcome for progress in scheduler.run(requests) for outcome in progress.ended]
    assert [outcome.results() for outcome in ended] == [alone(model, r) for r in requests]


def test_after_an_error_that_names_no_row_those_that_wait_go_on():
    def model(rows):
        if any(row[0] == 9 and len(row) == 3 for row in rows):
            raise RuntimeError("the model has failed")
        return FORMULA(rows)

    requests = requests_for(model, [[9], [8], [7], [6]], eos_token_id=None)
    steps = list(Scheduler(open_runner(model), batch_size=2).run(requests))
    [failed] = [progress.failed_step for progress in steps if progress.failed_step]
    assert [group.request for group in failed.groups] == requests[:2]
    ended = [outcome for progress in steps for outcome in progress.ended]
    assert [outcome.results() for outcome in ended] == [alone(FORMULA, r) for r in requests[2:]]


@pytest.mark.parametrize(
    ("source", "beams"),
    [
        *itertools.product(["model", "logits", "order", "stop_fn", "mask_fn"], [1, 2]),
        ("on_token", 1),
    ],
)
def test_an_error_that_was_caught_holds_none_of_the_models_memory(source, beams):
    outputs = []

    def model(rows):
        logits = np.full((len(rows), VOCAB), np.nan if source == "logits" else 0, np.float32)
        outputs.append(weakref.ref(logits))
        if source == "model":
            raise ValueError("no")
        return logits

    def refuse(*arguments):
        raise ValueError("no")

    options = {}
    if source == "order":
        options = {"order": [refuse], "do_sample": True}
    elif source not in ("model", "logits"):
        options = {source: refuse}
    gc.disable()  # so that what is in a cycle stays
    try:
        with contextlib.suppress(ValueError):
            pydecode.generate(model, [[1], [2]], max_new_tokens=3, num_beams=beams, **options)
            pytest.fail("no error")
        assert [output() is None for output in outputs] == [True]
    finally:
        gc.enable()


def test_an_interrupt_in_a_callback_cancels_all_requests():
    def interrupt(event):
        raise KeyboardInterrupt

    scheduler = Scheduler(open_runner(FORMULA), batch_size=1)
    scheduler.submit(requests_for(FORMULA, [[5], [6]], on_token=interrupt))
    with pytest.raises(KeyboardInterrupt):
        scheduler.step()
    assert scheduler.is_idle


def test_more_beam_searches_than_go_to_the_core_at_once():
    prompts = [[1 + number % 50, number // 50] for number in range(150)]
    call = {"max_new_tokens": 4, "num_beams": 2, "mask_fn": odd_ids_at_odd_lengths}
    together = pydecode.generate(FORMULA, prompts, **call)
    assert together == pydecode.generate(FORMULA, prompts, batch_size=20, **call)
