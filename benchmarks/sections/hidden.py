"""Tokens from hidden states.

Time per call on gpt2's output layer and its own hidden states, as a mean over many calls, since a
few draws need thousands of logits. `torch` is its product alone, in the quickest of three layouts.
Each other time is followed by its multiple of that of `sample(head(hidden))`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import pydecode
from benchmarks import works
from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, beside, duration
from benchmarks.timing import Contender, on_threads

MODEL = "openai-community/gpt2"
SETTINGS = {"top_p 0.9": {"top_p": 0.9}, "greedy": {"temperature": 0}}
CALLS = 24  # in a pass of the short way; the others cost the same on any state
OVER_TORCH, OVER_LOGITS = 4, 2
SHORT, WHOLE = "head(hidden)", "head.logits, then sample"


def rows(options: Options) -> Iterator[Row]:
    """Time each setting on 1, 8 and 32 rows, on one thread and on two."""
    for threads, name, count in itertools.product((1, 2), SETTINGS, (1, 8, 32)):
        case = (
            f"gpt2, {name}, {count} row{'s' * (count > 1)}, {threads} thread{'s' * (threads > 1)}"
        )
        if not options.wants(case) or (threads > 1 and options.cpu_time):
            continue
        seconds = _measure(options, threads, contenders(*_layer(), count, SETTINGS[name]))
        ours, whole = seconds.pop(SHORT), seconds.pop(WHOLE)
        product, stated = min(seconds.values()), name != "greedy" and count <= 8
        yield {
            "case": case,
            SHORT: duration(ours),
            WHOLE: beside(whole, ours),
            "target": AtLeast(whole / ours, OVER_LOGITS) if stated else "",
            "torch": beside(product, ours),
            "target against torch": AtLeast(product / ours, OVER_TORCH) if stated else "",
        }


def _measure(options: Options, threads: int, everyone: dict[str, Contender]) -> dict[str, float]:
    with on_threads(threads):
        return options.measure(everyone, every_round=True)


def contenders(weight: Any, states: Any, count: int, settings: Any) -> dict[str, Contender]:
    """Return the ways from `count` random states to tokens, and torch's to logits."""
    head, rng, turned = pydecode.Head(weight), np.random.default_rng(0), weight.T.contiguous()

    def of(call: Callable[[Any], object], calls: int) -> Contender:
        batches: list[Any] = []

        def prepare() -> None:
            batches[:] = [states[rng.integers(len(states), size=count)] for _ in range(calls)]

        return Contender(lambda: list(map(call, batches)), calls, prepare)

    return {
        SHORT: of(lambda hidden: pydecode.sample(head(hidden), **settings), CALLS),
        WHOLE: of(lambda hidden: pydecode.sample(head.logits(hidden), **settings), 4),
        "torch": of(lambda hidden: hidden @ weight.T, 2),
        "torch, weights first": of(lambda hidden: weight @ hidden.T, 2),
        "torch, weights turned": of(lambda hidden: hidden @ turned, 2),
    }


@functools.lru_cache(maxsize=1)
def _layer() -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = works.read("passage.txt")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().requires_grad_(False)
    return model.lm_head.weight.clone(), model.base_model(ids).last_hidden_state[0, 8:]
