"""Drafts.

`hf.complete` with and without a draft, on two threads: in float32 and for 128 new tokens a row,
unless a case says otherwise. In `repeating`, the model copies a passage greedily while three common
words are banned, so it has to change some. `other text` is sampled at temperature 1. The cases in
bfloat16 are sampled at 0.7, and `self` makes its 4-bit copy anew in each call. A `useless` draft
model has the shape of the 135M one, and random weights. A time is the median of five turns,
once both models have been probed.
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
SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
NO_LOSS = 0.953  # no draft may make a call more than 5% slower


@dataclass(frozen=True)
class Case:
    name: str
    repeats: bool
    count: int = 1
    speed_up: float | None = None
    model: str = SMALL
    draft: str = "lookup"  # or "self", "useless" or a model's name
    dtype: str = "float32"
    temperature: float = 1.0
    new_tokens: int | None = None


def in_bfloat16(name: str, model: str, draft: str, speed_up: float, **changes: int) -> Case:
    """Return a case of sampled text."""
    settings = {"speed_up": speed_up, "model": model, "draft": draft, "temperature": 0.7}
    return Case(name, repeats=False, dtype="bfloat16", **settings, **changes)


CASES = (
    Case("135M, lookup, repeating", repeats=True, speed_up=2),
    Case("135M, lookup, other text", repeats=False, speed_up=NO_LOSS),
    Case("135M, lookup, repeating, 4 rows", repeats=True, count=4),
    Case("360M, 135M drafts, other text", False, speed_up=NO_LOSS, model=MEDIUM, draft=SMALL),
    in_bfloat16("135M in bfloat16, self, 192 tokens", SMALL, "self", NO_LOSS, new_tokens=192),
    in_bfloat16("360M in bfloat16, self, 192 tokens", MEDIUM, "self", NO_LOSS, new_tokens=192),
    in_bfloat16("360M in bfloat16, self, 4 tokens", MEDIUM, "self", NO_LOSS, new_tokens=4),
    in_bfloat16("360M in bfloat16, self, 4 rows", MEDIUM, "self", NO_LOSS, count=4),
    in_bfloat16("360M in bfloat16, useless model", MEDIUM, "useless", NO_LOSS),
    in_bfloat16("360M in bfloat16, useless, 4 tokens", MEDIUM, "useless", NO_LOSS, new_tokens=4),
    in_bfloat16("360M in bfloat16, useless, 4 rows", MEDIUM, "useless", NO_LOSS, count=4),
    in_bfloat16("1.7B in bfloat16, self, 192 tokens", LARGE, "self", 1.5, new_tokens=192),
)


def rows(options: Options) -> Iterator[Row]:
    """Time each case in turns. Other tokens with the draft are an error."""
    for case in CASES:
        if not options.wants(case.name) or options.cpu_time:
            continue
        with on_threads(THREADS):
            calls, turns = contenders(case, case.new_tokens or NEW_TOKENS), ([], [])
            calls[0](max_new_tokens=2)  # which brings the weights into memory
            for _ in range(min(TURNS, options.rounds)):
                results = []
                for call, seconds in zip(calls, turns, strict=True):
                    start = time.perf_counter()
                    results.append(call())
                    seconds.append(time.perf_counter() - start)
                if results[0] != results[1]:
                    raise RuntimeError("The draft changed a token.")
        plain, drafted = map(statistics.median, turns)
        yield {
            "case": case.name,
            "without": duration(plain),
            "with the draft": duration(drafted),
            "speed-up": multiple(plain / drafted),
            "target": AtLeast(plain / drafted, case.speed_up) if case.speed_up else "",
        }


def contenders(case: Case, new_tokens: int) -> list[Callable[..., Any]]:
    """Return the call without its draft, and with it."""
    draft = _draft(case)
    if not isinstance(draft, str):
        pydecode.hf.which_runner(draft)
    model, tokenizer = engines.loaded(case.model, case.dtype), works.tokenizer(case.model)
    words = works.read("passage.txt").split()
    texts = [words[row * WORDS // 2 :][:WORDS] for row in range(case.count)]
    prompts = [" ".join(text[:20]) for text in texts]
    call = {"temperature": case.temperature, "top_k": 0, "seed": 0}
    if case.repeats:
        prompts = [f"{' '.join(text)}\n\nOnce more:\n\n{' '.join(text[:4])}" for text in texts]
        call = {"do_sample": False, "bad_words_ids": list(map(tokenizer.encode, BANNED))}
    call |= {"max_new_tokens": new_tokens, "eos_token_id": []}
    run = functools.partial(pydecode.hf.complete, model, tokenizer, prompts, **call)
    return [run, functools.partial(run, draft=draft)]


def _draft(case: Case) -> object:
    import torch
    import transformers

    if case.draft in ("lookup", "self"):
        return case.draft
    if case.draft != "useless":
        return engines.loaded(case.draft, case.dtype)
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(SMALL)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype).eval()
