"""A task of Inspect, with a tool.

`inspect_ai.eval` of 32 sums in words, under Inspect's own `hf` provider and under pydecode's, on
SmolLM2-135M-Instruct in float32. The model calls a tool, reads its result and answers, greedily.
Both get one chat template that shows the tool and a worked example, and 32 connections. Each turn
has a newly loaded model, so no KV cache outlasts it, and loading is not timed. `hf` also waits for
its batches to fill and polls for results, so its time within `generate()` is given too.
"""

import importlib.util
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.options import Options
from benchmarks.report import AtLeast, Row, duration, multiple
from benchmarks.timing import on_threads

CASE = "SmolLM2-135M, 32 samples with a tool"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 32
SPEED_UP = 2.0
TURNS = 3
QUESTIONS = (
    "I had {} coins and got {} more. How many do I have?",
    "I had {} books on my shelves, and this year I got {} more. How many books do I have?",
    "We had {} sheep and got {} more. How many do we have?",
    "Last year I had {} apples in my cellar. After the summer I got {} more. How many do I have?",
)


class Turn(NamedTuple):
    """One evaluation: its times, and the work that it did."""

    seconds: float
    seconds_in_generate: float  # of transformers
    prompt_tokens: int
    new_tokens: int
    tool_calls: int
    answers: dict[int, str]  # by the sample's id

    def work(self) -> str:
        return f"{self.prompt_tokens:,} in, {self.new_tokens:,} out, {self.tool_calls} tool calls"


def rows(options: Options) -> Iterator[Row]:
    """Time the two in rotation. The work is on other threads, so `--cpu-time` cannot count it."""
    if "transformers" not in options.peers or options.cpu_time or not options.wants(CASE):
        return
    if not all(map(importlib.util.find_spec, ("inspect_ai", "accelerate"))):
        print('The inspect table needs: pip install ".[inspect]" accelerate', file=sys.stderr)
        return
    turns = {"hf": [], "pydecode": []}
    with on_threads(os.cpu_count()):
        for _ in range(min(options.rounds, TURNS)):
            for provider, taken in turns.items():
                taken.append(evaluate(provider))
                print(f"{provider}: {taken[-1].seconds:.2f} s", file=sys.stderr, flush=True)
    theirs, ours = (statistics.median_low(taken) for taken in turns.values())
    same = sum(ours.answers[sample] == answer for sample, answer in theirs.answers.items())
    speed_up = theirs.seconds / ours.seconds
    yield {
        "case": CASE,
        "threads": str(os.cpu_count()),
        "hf": f"{duration(theirs.seconds)} ({duration(theirs.seconds_in_generate)} in generate)",
        "its tokens": theirs.work(),
        "pydecode": duration(ours.seconds),
        "our tokens": ours.work(),
        "same answers": f"{same} of {SAMPLES}",
        "speed-up": multiple(speed_up),
        "target": AtLeast(speed_up, SPEED_UP),
    }


def evaluate(provider: str, dtype: str = "float32", connections: int | None = SAMPLES) -> Turn:
    """Load the model under a provider, and time the task on it."""
    import inspect_ai
    from inspect_ai.model import GenerateConfig, get_model

    from pydecode.evaluate import inspect_provider  # noqa: F401  (it may not be installed)

    template = (Path(__file__).parents[1] / "tool_chat.jinja").read_text(encoding="utf-8")
    model_args = {"device": "cpu", "dtype": dtype, "do_sample": False, "chat_template": template}
    config = GenerateConfig(max_tokens=64, max_connections=connections)
    with (
        get_model(f"{provider}/{MODEL}", config=config, **model_args) as model,
        tempfile.TemporaryDirectory() as folder,
    ):
        batch_seconds = _time_generate(model.api.model) if provider == "hf" else []
        options = {"log_dir": folder, "display": "none", "ctl_server": False}
        start = time.perf_counter()
        [log] = inspect_ai.eval(make_task(), model, max_connections=connections, **options)
        seconds = time.perf_counter() - start
        if log.status != "success":
            raise OSError(f"the task failed under {provider}: {log.error}")
        [usage] = log.stats.model_usage.values()
        messages = [message for sample in log.samples for message in sample.messages]
        return Turn(
            seconds,
            seconds_in_generate=sum(batch_seconds),
            prompt_tokens=usage.input_tokens,
            new_tokens=usage.output_tokens,
            tool_calls=sum(message.role == "tool" for message in messages),
            answers={sample.id: sample.output.completion for sample in log.samples},
        )


def make_task():
    """Return sums in words, which the model may give to a tool."""
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.scorer import includes
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef

    async def add(x: int, y: int) -> int:
        return x + y

    parameters = {"x": "The first number.", "y": "The second number."}
    tool = ToolDef(add, name="add", description="Add two numbers.", parameters=parameters)
    rng = random.Random(0)
    samples = []
    for index in range(SAMPLES):
        x, y = rng.randrange(10, 1000), rng.randrange(10, 1000)
        samples.append(Sample(QUESTIONS[index % len(QUESTIONS)].format(x, y), target=str(x + y)))
    return Task(samples, solver=[use_tools(tool), generate()], scorer=includes(), message_limit=6)


def _time_generate(model) -> list[float]:
    """Return a list that gets the seconds of each of a model's calls of `generate`."""
    seconds = []

    def timed(*arguments, **options):
        start = time.perf_counter()
        result = type(model).generate(model, *arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    model.generate = timed
    return seconds
