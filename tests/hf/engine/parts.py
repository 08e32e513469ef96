"""A tiny chat model, and ways to hold an engine at a known point."""

import contextlib
import functools
import string
import threading

import pytest

from pydecode import hf
from pydecode.hf._open.calls import DecodingCall
from tests.hf import chats
from tests.hf.text.models import random_model

TOKENIZER = chats.tokenizer_with()
# Only letters are drawn, so that a reply is tokenised as it was drawn.
BANNED = sorted(set(range(len(TOKENIZER))) - set(TOKENIZER.encode(string.ascii_lowercase)))
SAMPLED = {"max_new_tokens": 12, "seed": 1, "logprobs": "raw", "suppress_tokens": BANNED}
SECONDS = 60  # that a test waits for anything before it fails


def model_of(model_type="llama"):
    return random_model(TOKENIZER, model_type)


def needs_same_bits(model):
    if (choice := hf.which_runner(model)).kernels == "torch":
        pytest.skip(choice.reason)


def plain(model):
    """Return `complete` as an engine has it, with nothing kept."""
    return functools.partial(hf.complete, model, TOKENIZER)


@contextlib.contextmanager
def busy(engine):
    """Keep a row running in an engine, one token for each step of any other call."""
    started = threading.Event()
    call = engine._completion("Wait", None, {"max_new_tokens": 500, "min_new_tokens": 500})
    dispatcher = engine._shared._dispatcher

    def pace(_):
        started.set()
        while len(dispatcher.running) == 1 and not dispatcher._queued and not call.future.done():
            if not engine._shared._inbox.empty() or engine._shared._interruptions.is_closed:
                return
            threading.Event().wait(0.001)

    call = DecodingCall(call.setup, call.requests, listener=pace)
    engine._shared.submit([call])
    assert started.wait(SECONDS)
    try:
        yield call.future
    finally:
        call.future.cancel()


def at_one_step(engine, *calls):
    """Make calls from threads, so that they join the same step. Return each result or error."""
    results = [None] * len(calls)

    def make(place):
        try:
            results[place] = calls[place]()
        except BaseException as error:
            results[place] = error

    threads = [threading.Thread(target=make, args=[place]) for place in range(len(calls))]

    def let_all_queue(_):
        for thread in threads:
            count = engine._shared._inbox.qsize()
            thread.start()
            while engine._shared._inbox.qsize() == count and thread.is_alive():
                threading.Event().wait(0.001)

    engine.complete("Go", max_new_tokens=1, on_token=let_all_queue)
    for thread in threads:
        thread.join(SECONDS)
        assert not thread.is_alive()
    return results
