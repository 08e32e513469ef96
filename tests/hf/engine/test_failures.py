"""A call that fails or is cancelled harms no other, and nothing hangs."""

import asyncio
import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import pydecode
from pydecode import hf
from tests.hf.dropin.compare import replaced
from tests.hf.engine.parts import (
    SAMPLED,
    SECONDS,
    TOKENIZER,
    at_one_step,
    busy,
    model_of,
    plain,
)
from tests.hf.work import reads

[POISON] = TOKENIZER.encode("$")


def raising(error):
    def callback(*_):
        raise error

    return callback


def refusing_poison():
    """Have the model raise an error that names no row."""
    embed = torch.embedding

    def checked(weight, ids, *rest, **options):
        if (ids == POISON).any():
            raise RuntimeError("poison")
        return embed(weight, ids, *rest, **options)

    return replaced(torch, "embedding", checked)


@pytest.mark.parametrize("kind", [ValueError, StopIteration, SystemExit])
@pytest.mark.parametrize("callback", ["stop_fn", "on_token", "mask_fn"])
def test_a_callback_that_raises_fails_its_own_call(model, engine, callback, kind):
    error = kind()
    bad = functools.partial(engine.complete, ["x", "y"], **SAMPLED, **{callback: raising(error)})
    good = functools.partial(engine.complete, "Hello", **SAMPLED)
    expected = plain(model)("Hello", **SAMPLED)
    assert at_one_step(engine, good, bad, good) == [expected, error, expected]


def test_an_interrupt_that_comes_only_once_is_not_lost(model, engine):
    interrupts = [KeyboardInterrupt(), KeyboardInterrupt()]

    def once(*_):
        if len(interrupts) == 2:
            raise interrupts.pop()

    def stage(ids, values):
        if interrupts:
            raise interrupts.pop()
        return values

    good = functools.partial(engine.complete, "Hello", **SAMPLED)
    found, error = at_one_step(engine, good, lambda: engine.complete("a", on_token=once))
    assert found == plain(model)("Hello", **SAMPLED)
    assert isinstance(error, KeyboardInterrupt)
    found, error = at_one_step(engine, good, lambda: engine.complete("a", order=[stage]))
    assert found == plain(model)("Hello", **SAMPLED)
    assert isinstance(error, KeyboardInterrupt)


def test_calls_that_share_a_callback_do_not_share_its_error(model, engine):
    def mask_fn(prompts, rows):
        if any(POISON in row for row in rows):
            raise ValueError("poison")

    calls = [functools.partial(engine.complete, t, mask_fn=mask_fn, **SAMPLED) for t in "a$"]
    good, bad = at_one_step(engine, *calls)
    assert good == plain(model)("a", **SAMPLED)
    assert isinstance(bad, ValueError)


@pytest.mark.parametrize("kind", ["complete", "score"])
def test_an_error_of_the_model_fails_the_call_that_causes_it(model, engine, kind):
    bad = {"complete": lambda: engine.complete("a$"), "score": lambda: engine.score("a$", "b")}
    good = [functools.partial(engine.complete, text, **SAMPLED) for text in "abcd"]
    with refusing_poison():
        *found, error, score = at_one_step(engine, *good, bad[kind], lambda: engine.score("a", "b"))
    assert found == [plain(model)(text, **SAMPLED) for text in "abcd"]
    assert str(error) == "poison"
    assert score == engine.score("a", "b")


def test_a_stream_and_a_callback_hear_each_token_once_though_their_batch_fails(model, engine):
    told, options = [], SAMPLED | {"logprobs": None}
    # Its fourth token is the poison.
    late = {"logit_bias": {POISON: 100.0}, "max_new_tokens": 9, "min_new_tokens": 9}

    def poison_late(prompts, rows):
        mask = np.ones((len(rows), len(TOKENIZER)), bool)
        mask[:, POISON] = len(rows[0]) > 3
        return mask

    with refusing_poison():
        pieces, [[result]], error = at_one_step(
            engine,
            lambda: list(engine.stream_text("a", **options)),
            lambda: engine.complete("b", on_token=told.append, **options),
            lambda: engine.complete("c", mask_fn=poison_late, **late),
        )
    assert str(error) == "poison"
    assert pieces == list(hf.stream_text(model, TOKENIZER, "a", **options))
    assert [event.token for event in told] == result.tokens
    assert result == plain(model)("b", **options)[0][0]


def test_an_error_reaches_a_stream_and_a_task(engine):
    with pytest.raises(KeyError):
        list(engine.stream_text("a", stop_fn=raising(KeyError())))
    with pytest.raises(KeyError):
        asyncio.run(engine.acomplete("a", stop_fn=raising(KeyError())))


def test_a_callback_cannot_call_its_engine(engine):
    with pytest.raises(RuntimeError, match="a callback cannot call the engine"):
        engine.complete("a", on_token=lambda _: engine.complete("b"))


def test_texts_to_score_may_come_from_the_engine_as_they_are_read(engine):
    def answer(prompt):
        return engine.complete(prompt, **SAMPLED)[0][0].text

    with ThreadPoolExecutor(1) as pool:
        lazily = (pool.submit(answer, prompt).result(SECONDS) for prompt in "ab")
        assert engine.score(["a", "b"], lazily) == engine.score(["a", "b"], map(answer, "ab"))


@pytest.mark.parametrize("has_started", [False, True])
def test_ctrl_c_while_its_thread_starts_leaves_it_one(model, engine, has_started):
    start, late = threading.Thread.start, []

    def interrupted(thread):
        late.append(thread)
        raise KeyboardInterrupt

    with replaced(threading.Thread, "start", interrupted), pytest.raises(KeyboardInterrupt):
        engine.complete("a")
    with busy(engine):
        if has_started:
            start(late[0])
            late[0].join(SECONDS)
            assert not late[0].is_alive()
        assert engine.complete("Hello", **SAMPLED) == plain(model)("Hello", **SAMPLED)


def test_closing_fails_the_calls_in_flight_and_later_ones(engine):
    with busy(engine) as other:
        closing = threading.Thread(target=engine.close)
        closing.start()
        assert "closed" in str(other.exception(SECONDS))
    closing.join()
    with pytest.raises(RuntimeError, match="closed"):
        engine.complete("a")
    engine.close()


def test_ctrl_c_cancels_its_call_in_the_middle_of_a_long_prefill(model, engine):
    prompts = [chr(ord("a") + n) * 400 for n in range(20)]

    def interrupt(calls_so_far):
        if calls_so_far == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert was_raised.wait(SECONDS)

    was_raised = threading.Event()
    with reads(model, interrupt) as counts:
        with pytest.raises(KeyboardInterrupt):
            engine.complete(prompts, **SAMPLED)
        was_raised.set()
        found = engine.complete("Hello", **SAMPLED)
    assert sum(counts) < 1500
    assert found == plain(model)("Hello", **SAMPLED)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_use_an_engine_that_is_busy(model, engine):
    expected = plain(model)("Hello", **SAMPLED)
    with busy(engine), engine._shared.preparing:
        stream = engine.stream_text("a", max_new_tokens=300, min_new_tokens=300)
        next(stream)
        if (child := os.fork()) == 0:
            try:
                signal.alarm(SECONDS)
                with pytest.raises(RuntimeError, match="forked child"):
                    list(stream)
                os._exit(0 if engine.complete("Hello", **SAMPLED) == expected else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert engine.complete("Hello", **SAMPLED) == expected


def test_an_engine_that_nobody_closes_lets_go_of_its_thread_and_its_model():
    model = model_of()
    engine = hf.Engine(model, TOKENIZER)
    engine.complete("a", max_new_tokens=2)
    thread, reference = engine._shared._thread, weakref.ref(model)
    del engine, model
    if thread is not None:
        thread.join(SECONDS)
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_python_exits_cleanly_while_an_engine_works():
    script = """
from tests.hf.engine.parts import TOKENIZER, hf, model_of
engine = hf.Engine(model_of(), TOKENIZER)
streams = [engine.stream_text(text, max_new_tokens=500, min_new_tokens=500) for text in "abc"]
print([len(next(stream)) > 0 for stream in streams])
"""
    root = Path(pydecode.__file__).parents[1]
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=root, capture_output=True, timeout=120, check=False)
    assert (result.returncode, result.stdout) == (0, b"[True, True, True]\n"), result.stderr


def crowd(engine, numbers):
    """Make calls from 100 threads, a third of which are cancelled or fail. Return the others'."""

    async def cancelled(prompt, number):
        task = asyncio.create_task(engine.acomplete(prompt, max_new_tokens=200))
        await asyncio.sleep(number % 5 / 100)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    def call(number):
        prompt = f"{number % 7} shares its start, and then {number}"
        if number % 9 == 0:
            asyncio.run(cancelled(prompt, number))
        elif number % 9 == 1:
            list(itertools.islice(engine.stream_text(prompt, max_new_tokens=50), 1))
        elif number % 9 == 2:
            with pytest.raises(KeyError):
                engine.complete(prompt, on_token=raising(KeyError()))
        elif number % 9 == 3:
            engine.score(prompt, " end")
        else:
            return prompt, engine.complete(prompt, **SAMPLED | {"max_new_tokens": 3})[0]
        return None

    with ThreadPoolExecutor(100) as pool:
        return dict(filter(None, pool.map(call, numbers, timeout=10 * SECONDS)))


def test_a_thousand_calls_from_a_hundred_threads_all_end(model):
    with hf.Engine(model, TOKENIZER, cache_mib=0.1) as engine:
        found = crowd(engine, range(1000))
        assert engine._shared._dispatcher._opened.runner.tree.extent <= 0.1 * 2**20 / 256
    assert len(found) == 555
    assert list(found.values()) == plain(model)(list(found), **SAMPLED | {"max_new_tokens": 3})


@pytest.mark.slow
def test_memory_stays_level_over_ten_thousand_calls(model):
    psutil = pytest.importorskip("psutil")
    objects, resident = [], []
    with hf.Engine(model, TOKENIZER, cache_mib=0.1) as engine:
        for first in range(0, 10_000, 1000):
            crowd(engine, range(first, first + 1000))
            gc.collect()
            objects.append(sys.getallocatedblocks())
            resident.append(psutil.Process().memory_info().rss)
    assert objects[-1] - objects[1] < 2000  # a quarter of a block for each call
    assert resident[-1] - resident[1] < 20 * 2**20
