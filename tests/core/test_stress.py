"""Interrupts, failed allocations, limits and long runs."""

import textwrap
import threading

import numpy as np
import pytest

import pydecode
from tests.fresh_process import linux_only, needs_plain_malloc, run

CAP = """
import resource, pydecode

def pages(field):
    return int(open("/proc/self/statm").read().split()[field]) * resource.getpagesize()

def cap(size):
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))
"""


def run_capped(code):
    return run(CAP + textwrap.dedent(code), OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


def test_a_sampler_steps_while_another_is_inside_its_step():
    """Only a step that runs outside the GIL can be caught halfway through its rows."""
    values = np.zeros((64, 100_000), np.float32)
    out = np.empty_like(values)
    other, caught = pydecode.Sampler(seed=0), False
    for _ in range(200):
        out[:] = np.nan
        worker = threading.Thread(target=pydecode.log_softmax, args=[values], kwargs={"out": out})
        worker.start()
        while worker.is_alive() and not caught:
            started = not np.isnan(out[0, 0])
            other.step(values[0, :64])
            caught = started and np.isnan(out[-1, -1])
        worker.join()
        if caught:
            break
    assert caught


@pytest.mark.parametrize(
    "call",
    [
        "sampler.step(logits)",
        "pydecode.sample(logits, typical_p=0.5)",
        "pydecode.entropy(logits)",
        "pydecode.head_logprobs(logits[:, :512], logits[:, :512], np.zeros(len(logits), int))",
        "pydecode.generate(lambda rows: logits[:1, :9], [[0]], max_new_tokens=2**23)",
    ],
)
def test_ctrl_c_stops_a_call_that_would_take_minutes(call):
    code = f"""
        import threading, pydecode
        signal.signal(signal.SIGINT, signal.default_int_handler)
        logits = np.broadcast_to(np.zeros(2**22, np.float32), (400_000, 2**22))
        sampler = pydecode.Sampler(stream=np.arange(len(logits)), top_p=0.5)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.alarm(60)
        try:
            {call}
        except KeyboardInterrupt:
            sampler.select([0, len(logits) - 1])
            print("stopped", sum(map(len, sampler.generated)))
    """
    assert run(code) == ["stopped", "0"]


@linux_only
@needs_plain_malloc
@pytest.mark.parametrize(
    "call",
    [
        "sampler.step(wide)",
        "sampler.select([0] * 500)",
        "sampler.accept([np.broadcast_to(np.int64(1), 2**23)])",
        "sampler.add(prompt=[long] * 50)",
        "search.step(wide)",
        "pydecode.probs(wide)",
        "pydecode.BeamSearch([[1]] * 500, num_beams=4096, max_new_tokens=2)",
    ],
)
def test_a_failed_allocation_is_a_memory_error_and_changes_nothing(call):
    code = f"""
        import pickle
        wide, long = np.zeros((1, 2**24), np.float32), np.ones(2**20, np.int64)
        sampler = pydecode.Sampler(prompt=[long], seed=0, repetition_penalty=1.2)
        search = pydecode.BeamSearch([[1]], num_beams=2, max_new_tokens=2)
        before = pickle.dumps((sampler, search))
        cap(pages(0) + 2**25)
        try:
            {call}
        except MemoryError:
            cap(resource.RLIM_INFINITY)
            print(pickle.dumps((sampler, search)) == before)
            print(len(sampler.step(wide[:, :9])), len(search.step(wide[:, :9])[0]))
    """
    assert run_capped(code) == ["True", "1", "2"]


@linux_only
@needs_plain_malloc
def test_input_past_a_limit_is_refused_under_a_2_gb_cap():
    code = """
        cap(2**31)
        endless = lambda value, dtype: np.broadcast_to(np.array(value, dtype), 2**40)
        calls = [
            lambda: pydecode.sample(np.zeros(2**24 + 1, np.float32)),
            lambda: pydecode.sample(endless(0, np.float32)),
            lambda: pydecode.log_softmax(endless(0, np.int8)),
            lambda: pydecode.Sampler(prompt=np.ones(2**24 + 1, np.int32)),
            lambda: pydecode.Sampler(prompt=endless(1, np.int64)),
            lambda: pydecode.Sampler(prompt=[endless(1, np.int32)]),
            lambda: pydecode.Sampler(prompt=range(2**40)),
            lambda: pydecode.Sampler(prompt=np.ones(2**24, np.int32)).step([0.0, 0.0]),
            lambda: pydecode.BeamSearch([[1]], num_beams=4097, max_new_tokens=1),
            lambda: pydecode.BeamSearch([[1]], num_beams=2, max_new_tokens=2**24 + 1),
            lambda: pydecode.generate(len, [[1]], max_new_tokens=1, num_return_sequences=2**23),
            lambda: pydecode.SamplingConfig.load("/dev/zero"),
            lambda: pydecode.SamplingConfig(suppress_tokens=range(2**40)),
        ]
        for call in calls:
            try:
                call()
            except Exception as error:
                print(type(error).__name__)
    """
    assert run_capped(code) == ["ValueError"] * 13


@linux_only
@needs_plain_malloc
@pytest.mark.slow
def test_memory_and_references_stay_flat_over_a_million_steps():
    code = """
        import gc, pickle
        good, mask = np.zeros((2, 8), np.float32), np.ones((2, 8), bool)
        bad = np.full_like(good, np.nan)
        config = pydecode.SamplingConfig(top_p=0.9, repetition_penalty=1.1, mirostat=2)
        model = lambda rows: good[: len(rows)]
        stage = lambda ids, values: 1 / 0
        sampler = pydecode.Sampler(config, prompt=[[1], [2]], seed=0)
        broken = pydecode.Sampler(order=[stage], prompt=[[1], [2]])
        failures = [
            lambda: sampler.step(bad),
            lambda: sampler.step(good, ~mask),
            lambda: sampler.step(good[:1]),
            lambda: sampler.step_with_logprobs(bad, top=2),
            lambda: sampler.rewind(10**6),
            lambda: broken.step(good),
            lambda: pydecode.top_logprobs(bad, 2),
            lambda: pydecode.BeamSearch([[1], [2]], num_beams=2, max_new_tokens=2).step(bad),
        ]

        def rounds(count):
            for _ in range(count):
                for _ in range(499):
                    sampler.step(good)
                sampler.step_with_logprobs(good, mask, top=2)
                sampler.rewind(500)
                sampler.select([0, 1, 1])
                sampler.select([0, 2])
                pickle.loads(pickle.dumps(sampler))
                pydecode.generate(model, [[1]], max_new_tokens=3, num_beams=2)
                for failure in failures:
                    try:
                        failure()
                    except (ValueError, ZeroDivisionError):
                        continue
                    raise AssertionError("it did not fail")
            gc.collect()
            watched = (good, bad, mask, config, stage, good.dtype, np.dtype(np.int64))
            return pages(1), sys.getallocatedblocks(), [sys.getrefcount(x) for x in watched]

        before, after = rounds(300), rounds(2000)
        print(after[0] - before[0], after[1] - before[1], after[2] == before[2])
    """
    resident, objects, same_references = run_capped(code)
    # One leak in each round would be 2,000 objects.
    assert (int(resident) < 2**18, int(objects) < 500, same_references) == (True, True, "True")
