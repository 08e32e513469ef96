"""Conversations.

SmolLM2-135M-Instruct in bfloat16, on all cores. A conversation has five turns, and each reply at
most 48 sampled tokens. The same calls are made one by one through `pydecode.hf.complete`, and
through a new `Engine` from a thread for each conversation. A time is the median of five turns, or
of those that fit in 60 seconds. "Read" is the tokens that the engine's model read, over the
distinct ones of all prompts and replies.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pydecode
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.timing import medians_of_turns, on_threads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"max_new_tokens": 48, "temperature": 0.7, "seed": 0, "logprobs": "raw"}
TURNS = 5
TURN_BUDGET = 60  # A contender that has had this many seconds on a case takes no further turn.
FOLLOW_UPS = (
    "Why is that? Explain it in simpler words.",
    "Give me an example from everyday life.",
    "What do people often get wrong about this?",
    "Sum it all up in one sentence.",
)
# The number of conversations, and the speed-up that they should have.
CASES = {"8 conversations": (8, 2.5), "1 conversation": (1, 1.0)}


def rows(options: Options) -> Iterator[Row]:
    """Time both, and check that they say the same. CPU time would miss the engine's thread."""
    cases = [name for name in CASES if options.wants(name)]
    if "transformers" not in options.peers or options.cpu_time or not cases:
        return
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pydecode.hf.complete(model, tokenizer, "Hello", max_new_tokens=2)  # the probe
    for name in cases:
        with on_threads(os.cpu_count()):
            yield {"case": name} | _measure(model, tokenizer, *CASES[name], options)


def _measure(model, tokenizer, count: int, target: float, options: Options) -> Row:
    lines = (Path(__file__).parents[1] / "questions.txt").read_text(encoding="utf-8").splitlines()
    questions = [line.partition("|")[0] for line in lines[:count]]
    said, tokens_read = {}, []

    def one_by_one() -> None:
        complete = functools.partial(pydecode.hf.complete, model, tokenizer)
        said["one by one"] = [converse(complete, question) for question in questions]

    def in_an_engine() -> None:
        with contextlib.ExitStack() as stack:
            engine = stack.enter_context(pydecode.hf.Engine(model, tokenizer))
            pool = stack.enter_context(ThreadPoolExecutor(count))
            said["engine"] = list(pool.map(functools.partial(converse, engine.complete), questions))
        tokens_read.append(engine.tokens_read)

    calls = {"one by one": one_by_one, "engine": in_an_engine}
    seconds = medians_of_turns(calls, min(TURNS, options.rounds), TURN_BUDGET, cpu_time=False)
    speed_up = seconds["one by one"] / seconds["engine"]
    return {
        "one by one": duration(seconds["one by one"]),
        "engine": duration(seconds["engine"]),
        "speed-up": multiple(speed_up),
        "target": AtLeast(speed_up, target),
        "read": f"{max(tokens_read) / _distinct_tokens(tokenizer, said['engine']):.3f}",
        "same bits": "yes" if said["engine"] == said["one by one"] else "NO",
    }


def converse(complete, question: str) -> list[tuple[list[dict], pydecode.Generation]]:
    """Return each turn's messages and reply."""
    turns, messages = [], []
    for text in (question, *FOLLOW_UPS):
        messages = [*messages, {"role": "user", "content": text}]
        [[reply]] = complete(messages, **SETTINGS)
        turns.append((messages, reply))
        messages = [*messages, {"role": "assistant", "content": reply.text}]
    return turns


def _distinct_tokens(tokenizer, conversations) -> int:
    """Count the prefixes that a model must read. A reply's last token is not among them."""
    prefixes = set()
    for turns in conversations:
        for messages, reply in turns:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True
            )
            row = (*prompt["input_ids"], *reply.tokens[:-1])
            prefixes.update(row[:end] for end in range(1, len(row) + 1))
    return len(prefixes)
