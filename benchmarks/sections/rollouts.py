"""GRPO rollouts.

The rollouts of one step of TRL's `GRPOTrainer` on SmolLM2-135M, with and without
`pydecode.hf.patch`, on all cores. The trainer has its defaults, but for what the case names: 8
samples of one prompt, float32 weights, bfloat16 autocast and gradient checkpointing. A sample has
at most 32 tokens. A time is the median of five turns, or of those that fit in 20 seconds, and
includes all that the trainer and pydecode set up in each round.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.timing import medians_of_turns, on_threads

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32
TURNS = 5
TURN_BUDGET = 20  # A contender that has had this many seconds on a case takes no further turn.
SPEED_UP = 2
# Beginnings that the model goes on with, so that both contenders make about as many tokens.
PROMPTS = [
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years, and",
    "To find the area of a triangle whose sides are 5, 12 and 13, we first",
    "There are three reasons why the Roman roads lasted so long. The first is that",
    "def median(values):\n    # Sort the values, and take the one in the middle.\n",
]


@dataclass(frozen=True)
class Case:
    """What differs from the trainer's defaults."""

    name: str
    arguments: dict = field(default_factory=dict)
    has_lora: bool = False


CASES = (
    Case("GRPO, defaults"),
    Case("GRPO, bf16=False", {"bf16": False}),
    Case("GRPO, bf16=False, 4 prompts", {"bf16": False, "per_device_train_batch_size": 32}),
    Case("GRPO, LoRA", has_lora=True),
)


class _MeasuredError(Exception):
    """Ends the training before its first loss, which takes far longer than the rollouts."""


def rows(options: Options) -> Iterator[Row]:
    """Time both in the same step of the same trainer."""
    if "transformers" not in options.peers or not all(
        map(importlib.util.find_spec, ("trl", "peft"))
    ):
        return
    # One thread's CPU time says nothing about work that is split over several.
    threads = 1 if options.cpu_time else os.cpu_count()
    for case in CASES:
        if not options.wants(case.name):
            continue
        # The trainer prints, and the table goes to stdout.
        with on_threads(threads), contextlib.redirect_stdout(sys.stderr):
            seconds = _measure(case, options)
        speed_up = seconds["stock"] / seconds["ours"]
        yield {
            "case": case.name,
            "threads": str(threads),
            "unpatched": duration(seconds["stock"]),
            "patched": duration(seconds["ours"]),
            "speed-up": multiple(speed_up),
            "target": AtLeast(speed_up, SPEED_UP),
        }


def _measure(case: Case, options: Options) -> dict[str, float]:
    """Start a training, and time its first step's rollouts again and again."""
    from accelerate.state import AcceleratorState
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    seconds = {}

    class TimedTrainer(GRPOTrainer):
        def _generate(self, prompts):
            generate = super()._generate
            seconds.update(_take_turns(lambda: generate(prompts), self.model, options))
            raise _MeasuredError

    def reward(completions, **_):
        return [0.0] * len(completions)

    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            use_cpu=True,
            max_completion_length=NEW_TOKENS,
            disable_tqdm=True,
            **case.arguments,
        )
        prompts = Dataset.from_dict({"prompt": PROMPTS})
        adapter = LoraConfig(task_type="CAUSAL_LM") if case.has_lora else None
        try:
            with contextlib.suppress(_MeasuredError):
                TimedTrainer(MODEL, reward, arguments, prompts, peft_config=adapter).train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)  # it holds the precision
    return seconds


def _take_turns(roll_out: Callable[[], object], model, options: Options) -> dict[str, float]:
    from pydecode import hf

    def roll_out_patched() -> None:
        with hf.patch(model):
            roll_out()

    calls = {"stock": roll_out, "ours": roll_out_patched}
    return medians_of_turns(
        calls, min(TURNS, options.rounds), TURN_BUDGET, cpu_time=options.cpu_time
    )
