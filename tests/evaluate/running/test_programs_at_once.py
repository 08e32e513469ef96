"""Many programs at once: their records do not depend on timing, and a stop loses few of them."""

import asyncio
import concurrent.futures
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest

from tests.evaluate import runs
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch
pytest.importorskip("transformers")

from pydecode._engine.runners.packed import PackedRunner  # noqa: E402
from tests.evaluate.running.programs import (  # noqa: E402
    TOKENIZER,
    chat,
    in_order,
    prompts_of,
    quick_model,
    records,
    run,
)
from tests.hf import tiny  # noqa: E402

ROWS = [{"id": n, "question": f"What is {n}?"} for n in range(6)] + [
    {"text": "one passage", "question": question} for question in ("Who?", "When?")
]


def delay():
    return random.random() * 0.004


def tool_loop(row, lm):
    messages = [{"role": "user", "content": row["question"]}]
    for _ in range(2):
        draft = lm.complete(messages).text
        time.sleep(delay())
        messages += [{"role": "assistant", "content": draft}, {"role": "user", "content": "More"}]
    return {"text": lm.complete(messages).text, "again": lm.complete(messages).text}


async def branches(row, lm):
    async def branch(number):
        await asyncio.sleep(delay())
        idea = await lm.complete(f"Idea {number}: {row['question']}")
        await asyncio.to_thread(time.sleep, delay())
        return (await lm.complete(f"Check {idea.text}", seed=number)).text

    aside = asyncio.create_task(branch(9))
    votes = await asyncio.gather(*(lm.complete(row["question"]) for _ in range(2)))
    await asyncio.sleep(delay())
    checks = await asyncio.gather(*map(branch, range(2)), aside)
    return await lm.complete(" ".join([*checks, *(vote.text for vote in votes)]))


def threads(row, lm):
    def branch(number):
        time.sleep(delay())
        return lm.complete(f"Idea {number}: {row['question']}").text

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        ideas = pool.map(branch, range(3))
        time.sleep(delay())
        return lm.complete(row["question"]).text + "".join(ideas)


PROGRAMS = {"sweep": {"program": [tool_loop, branches, threads]}, "num_return_sequences": 2}


def by_question(made):
    """Rows of one prompt and no id are numbered in their order, as any row's index is."""
    return {
        (record["metadata"]["question"], record["config"], record["sample"]): record
        | {"index": None, "id": None}
        for record in made
    }


def test_records_are_the_same_at_any_batch_size_in_any_order_with_any_delays(tmp_path):
    model = tiny.tiny_model("llama", vocab_size=len(TOKENIZER), max_position_embeddings=256)
    options = {"model": model, "runner": "kernels", "max_new_tokens": 3, **PROGRAMS}
    one_by_one = records(tmp_path, ROWS[4:], None, batch_size=1, **options)
    together = records(tmp_path, ROWS[:3:-1], None, batch_size=32, **options)
    assert [record["error"] for record in together] == [None] * 24
    assert by_question(together) == by_question(one_by_one)


def test_the_calls_of_a_task_stand_where_it_was_started(tmp_path):
    async def program(row, lm):
        async def branch(prompt, seconds):
            await asyncio.sleep(seconds)
            await lm.complete(prompt)

        await asyncio.gather(lm.complete("z"), lm.complete("y"))
        await asyncio.gather(branch("long", 0), branch("b", 0.01), branch("a", 0.02))
        return await asyncio.wait_for(lm.complete("0"), 60)

    [record] = records(tmp_path, [{}], program)
    assert prompts_of(record) == [chat(prompt) for prompt in ("z", "y", "a", "b", "long", "0")]


def test_a_call_that_is_under_way_when_its_program_fails_is_finished(tmp_path):
    async def program(row, lm):
        await asyncio.gather(lm.complete("Hi", max_new_tokens=30), lm.complete([]))

    [record] = records(tmp_path, [{}], program)
    assert "a conversation needs at least one message" in record["error"]
    assert [len(call["tokens"]) for call in record["calls"]] == [30]


# Batching


class Counting:
    """The quick model, which notes how many rows each batch starts with."""

    def __init__(self):
        self.batches = []

    def start(self, prompts):
        self.batches.append(len(prompts))
        self.sequences = list(prompts)
        return quick_model(self.sequences)

    def advance(self, tokens, parents):
        self.sequences = [self.sequences[parent] for parent in parents]
        return quick_model(self.sequences)


def test_the_turns_of_a_model_that_takes_no_rows_midway_fill_its_batches(out, monkeypatch):
    monkeypatch.setattr("pydecode.evaluate._running.worker.programs.pool._SECONDS_TO_CALL", 60)
    model = Counting()
    run(
        [{"turns": [f"Row {n}", "a", "b"]} for n in range(16)], out, None, model=model, batch_size=4
    )
    assert model.batches[1:] == [4] * 12  # after the trial of the config


@pytest.mark.parametrize("is_async", [False, True])
def test_others_start_while_tools_wait_but_only_so_many(out, is_async):
    all_have_come = threading.Barrier(16, timeout=60)
    started, ended, in_flight = [], [], []

    def tool():
        started.append(1)
        in_flight.append(len(started) - len(ended))
        all_have_come.wait()
        ended.append(1)
        return ""

    def program(row, lm):
        return asyncio.to_thread(tool) if is_async else tool()

    assert run([{"id": n} for n in range(48)], out, program, batch_size=2).failed == 0
    assert max(in_flight) == 16


def test_a_slow_program_holds_up_no_later_window(out):
    last_has_run = threading.Event()

    def program(row, lm):
        if row["k"] == 199:
            last_has_run.set()
        return str(row["k"] > 100 or last_has_run.wait(60))

    run([{"k": k} for k in range(100, 200)], out, program, batch_size=1)
    assert {record["text"] for record in runs.read(out)} == {"True"}


def test_single_turns_and_conversations_never_hold_two_caches(out, monkeypatch):
    runners, others_alive = weakref.WeakSet(), []
    step = PackedRunner.step

    def counting_step(runner, *arguments):
        runners.add(runner)
        others_alive.append(len(runners) - 1)
        return step(runner, *arguments)

    monkeypatch.setattr(PackedRunner, "step", counting_step)
    model = tiny.tiny_model("llama", vocab_size=len(TOKENIZER), max_position_embeddings=256)
    config = {"plain": {}, "program": {"program": lambda row, lm: lm.complete("Hi")}}
    rows = [*map(str, range(33)), {"turns": ["a", "b"]}]
    gc.disable()
    try:
        summary = run(rows, out, None, model=model, config=config, batch_size=1, max_new_tokens=1)
    finally:
        gc.enable()
    assert (summary.records, summary.failed) == (69, 0)
    assert set(others_alive) == {0}


# Stopping


def in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    return child


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_run_of_turns_that_is_killed_loses_only_a_few_batches(out):
    class Mortal(Counting):
        def start(self, prompts):
            if sum(self.batches) >= 100:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().start(prompts)

    rows = [{"id": n, "turns": [f"Question {n}", "Why?"]} for n in range(120)]
    child = in_a_child(lambda: run(rows, out, None, model=Mortal(), batch_size=4))
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert 100 - 4 * 4 <= len(runs.read(out)) <= 100


def test_a_stopped_run_ends_programs_that_retry_for_ever(out):
    ended = threading.Semaphore(0)
    is_retrying = threading.Event()

    def program(row, lm):
        if row["id"] == 1:
            is_retrying.wait(60)
            raise KeyboardInterrupt
        try:
            while True:
                is_retrying.set()
                try:
                    lm.complete("Hi", max_new_tokens=10**6)
                except Exception:
                    continue
        finally:
            ended.release()

    with pytest.raises(KeyboardInterrupt):
        run(ROWS[:2], out, program)
    assert ended.acquire(timeout=60)
    assert runs.read(out) == []


def stalling(row, lm):
    return asyncio.to_thread(stall, row) if row["id"] == 0 else tool_loop(row, lm) | stall(row)


def stall(row):
    """Sleep in the tools of two rows, while a file in the working folder says so."""
    if row["id"] < 2 and Path("stall").exists():
        time.sleep(600)
    return {"text": ""}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_a_run_whose_tools_sleep_and_the_resume_equals_a_whole_run(
    tmp_path, out, signal_number, status
):
    def stalled_run():
        os.chdir(tmp_path)
        Path("stall").touch()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            run(ROWS[:6], out, stalling, batch_size=2)
        except KeyboardInterrupt:
            sys.exit(130)

    child = in_a_child(stalled_run)
    try:
        while not out.exists() or out.read_bytes().count(b"\n") < 4:
            assert child.is_alive()
            time.sleep(0.01)
        os.kill(child.pid, signal_number)
        child.join(60)
        assert child.exitcode == status
    finally:
        child.kill()
    assert run(ROWS[:6], out, stalling).written == 2
    assert in_order(out) == records(tmp_path, ROWS[:6], stalling)
