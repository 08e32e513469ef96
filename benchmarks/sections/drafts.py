"""Drafts.

`hf.complete` with and without a draft, for 128 new tokens a row, in float32 on two threads. In
`repeating`, the model copies a passage greedily while three common words are banned, so it has to
change some. `other text` is sampled at temperature 1. A time is the median of five turns.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pydecode
from benchmarks import engines, works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.timing import on_threads

TURNS, THREADS, NEW_TOKENS, WORDS = 5, 2, 128, 110
BANNED = (" and", " had", " was")


@dataclass(frozen=True)
class Case:
    name: str
    repeats: bool
    count: int = 1
    speed_up: float | None = None
    model: str = works.ONE_ROW.model
    draft: str = "lookup"


CASES = (
    Case("135M, lookup, repeating", repeats=True, speed_up=2),
    Case("135M, lookup, other text", repeats=False, speed_up=0.95),
    Case("135M, lookup, repeating, 4 rows", repeats=True, count=4),
    Case(
        "360M, 135M drafts, other text", False, model=works.LARGER.model, draft=works.ONE_ROW.model
    ),
)


def rows(options: Options) -> Iterator[Row]:
    """Time each case in turns. Other tokens with the draft are an error."""
    for case in CASES:
        if not options.wants(case.name) or options.cpu_time:
            continue
        with on_threads(THREADS):
            calls, turns = contenders(case, NEW_TOKENS), ([], [])
            if calls[0]() != calls[1]():
                raise RuntimeError("The draft changed a token.")
            for _ in range(min(TURNS, options.rounds)):
                for call, seconds in zip(calls, turns, strict=True):
                    start = time.perf_counter()
                    call()
                    seconds.append(time.perf_counter() - start)
        plain, drafted = map(statistics.median, turns)
        yield {
            "case": case.name,
            "without": duration(plain),
            "with the draft": duration(drafted),
            "speed-up": multiple(plain / drafted),
            "target": AtLeast(plain / drafted, case.speed_up) if case.speed_up else "",
        }


def contenders(case: Case, new_tokens: int) -> list[Callable[[], Any]]:
    """Return the call without its draft, and with it."""
    draft = case.draft if case.draft == "lookup" else engines.loaded(case.draft, "float32")
    model, tokenizer = engines.loaded(case.model, "float32"), works.tokenizer(case.model)
    words = works.read("passage.txt").split()
    texts = [words[row * WORDS // 2 :][:WORDS] for row in range(case.count)]
    prompts = [" ".join(text[:20]) for text in texts]
    call = {"temperature": 1.0, "top_k": 0, "seed": 0}
    if case.repeats:
        prompts = [f"{' '.join(text)}\n\nOnce more:\n\n{' '.join(text[:4])}" for text in texts]
        call = {"do_sample": False, "bad_words_ids": list(map(tokenizer.encode, BANNED))}
    call |= {"max_new_tokens": new_tokens, "eos_token_id": []}
    run = functools.partial(pydecode.hf.complete, model, tokenizer, prompts, **call)
    return [run, functools.partial(run, draft=draft)]
