"""Whole generations.

`pydecode.hf.generate` beside the stock `generate()`, in float32, with torch and pydecode both on
all cores. `qwen-like` has random weights: 151,936 tokens, 24 layers, width 256, 69 million
parameters. Prompts are random ids, 16 of them unless the case says otherwise, and `top_p` is 0.9
with `top_k` off. In `spread`, rows stop at lengths spread evenly from 8 to 128. A time is the
median of the turns that fit in a few seconds, so a long case has only one.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, Target, duration, multiple
from benchmarks.timing import medians_of_turns, on_threads

TURN_BUDGET = 12  # A contender that has had this many seconds on a case takes no further turn.
GREEDY_LIMIT = 1.03
TOP_P = {"do_sample": True, "top_p": 0.9, "top_k": 0}
SHORTEST, LONGEST = 8, 128


@dataclass(frozen=True)
class Work:
    name: str
    speed_up: float
    prompts: int
    new_tokens: int
    arguments: dict = field(default_factory=dict)
    prompt_length: int = 16
    spread: bool = False
    beside_greedy: bool = False


WORKS = (
    Work(
        "top_p, batch 32 x 1 token, 8 new", 1.45, 32, 8, TOP_P, prompt_length=1, beside_greedy=True
    ),
    Work(
        "top_p, 4 x 256 tokens, 8 samples, 32 new",
        3,
        4,
        32,
        TOP_P | {"num_return_sequences": 8},
        256,
    ),
    Work("8 x 256 tokens, 4 beams, 32 new", 1.8, 8, 32, {"num_beams": 4}, 256),
    Work("greedy, batch 32, spread", 1.2, 32, LONGEST, spread=True),
    Work("top_p, batch 32, spread", 2.2, 32, LONGEST, TOP_P, spread=True),
    Work("greedy, batch 1, 16 new", 0.98, 1, 16),
)


def distilgpt2():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def qwen_like():
    """Return a model as deep as Qwen2.5-0.5B and with its vocabulary, at 2/7 of its width."""
    import transformers

    transformers.set_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=151_936,
        num_hidden_layers=24,
        hidden_size=256,
        intermediate_size=1408,
        num_attention_heads=4,
        num_key_value_heads=1,
        tie_word_embeddings=True,
    )
    return transformers.Qwen2ForCausalLM(config)


MODELS = {"distilgpt2": distilgpt2, "qwen-like": qwen_like}


def rows(options: Options) -> Iterator[Row]:
    """Time both on each model and kind of work."""
    if "transformers" not in options.peers:
        return
    # One thread's CPU time says nothing about work that is split over several.
    threads = 1 if options.cpu_time else os.cpu_count()
    for name, load in MODELS.items():
        works = [work for work in WORKS if options.wants(f"{name}, {work.name}")]
        model = load().float().eval() if works else None
        for work in works:
            with on_threads(threads):
                seconds = _measure(contenders(model, work), options)
            speed_up = seconds["stock"] / seconds["ours"]
            over_greedy = seconds["ours"] / seconds["greedy"] if work.beside_greedy else None
            yield {
                "case": f"{name}, {work.name}",
                "threads": str(threads),
                "transformers": duration(seconds["stock"]),
                "pydecode": duration(seconds["ours"]),
                "speed-up": multiple(speed_up),
                "target": AtLeast(speed_up, work.speed_up),
                "x our greedy": multiple(over_greedy) if over_greedy else "",
                "limit": Target(over_greedy, GREEDY_LIMIT) if over_greedy else "",
            }


def contenders(model, work: Work) -> dict[str, Callable]:
    """Return calls that generate as many tokens for the same prompts."""
    import torch

    from pydecode import hf

    vocab = model.config.vocab_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab, (work.prompts, work.prompt_length), generator=generator)
    shared = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    # An EOS that never comes fixes the lengths, and costs transformers less than a ban would.
    shared |= {"max_new_tokens": work.new_tokens, "eos_token_id": vocab}
    if work.spread:
        ends = torch.linspace(SHORTEST, LONGEST, work.prompts).round() + work.prompt_length
        ends = ends[torch.randperm(work.prompts, generator=generator)]
        shared["stopping_criteria"] = [lambda input_ids, scores: input_ids.shape[1] >= ends]
    calls = {
        "stock": functools.partial(model.generate, **shared, **work.arguments),
        "ours": functools.partial(hf.generate, model, **shared, **work.arguments),
    }
    if work.beside_greedy:
        calls["greedy"] = functools.partial(hf.generate, model, **shared)
    return calls


def _measure(calls: dict[str, Callable], options: Options) -> dict[str, float]:
    """Do the job of ``timing.measure`` for calls that take too long for its rounds."""
    for call in calls.values():
        short = {name: call.keywords[name][:, :1] for name in ("input_ids", "attention_mask")}
        call(**short, max_new_tokens=2)
    return medians_of_turns(calls, options.rounds, TURN_BUDGET, cpu_time=options.cpu_time)
