"""A majority vote that drops unconfident samples early, and so spends fewer tokens.

A sample's confidence is the mean logprob of its worst stretch of tokens. A few samples run to their
end, and their median sets the bar. Any later one is dropped as soon as it falls below that.

Set it against a vote of the same samples, none of which is dropped:

    python examples/problems.py test.jsonl.gz --count 24
    pydecode run test.jsonl.gz --model HuggingFaceTB/SmolLM2-135M-Instruct --output votes.jsonl \
        --sweep program=examples/voting.py:confident_vote,examples/voting.py:plain_vote \
        --temperature 0.8 --max-new-tokens 96 --seed 0
    pydecode report votes.jsonl --answer answer --extract number
"""

import asyncio
import collections
import re
import statistics

import numpy as np

SAMPLES = 16
WARM_UP = 4  # of the samples, those that set the bar
WINDOW = 8  # the tokens in a stretch


def confidence(logprobs):
    """Return the lowest mean logprob of any WINDOW tokens in a row, or of all if they are fewer."""
    window = min(WINDOW, len(logprobs))
    return np.lib.stride_tricks.sliding_window_view(logprobs, window).mean(axis=1).min()


def dropping_below(bar):
    """Return a stop_fn that looks at the newest stretch, as the earlier ones have passed."""

    def stop_fn(prompt, tokens, row):
        if len(tokens) >= WINDOW and row.logprobs[-WINDOW:].mean() < bar:
            return "unconfident"
        return None

    return stop_fn


def majority(samples):
    """Return the last number that most samples end on. One that did not finish has no vote."""
    votes = collections.Counter()
    for sample in samples:
        numbers = re.findall(r"-?\d[\d,]*(?:\.\d+)?", sample.reply or "")
        if sample.finish_reason == "eos" and numbers:
            votes[numbers[-1].replace(",", "")] += 1
    return max(votes, key=votes.get, default="")


async def draw(lm, question, count, **settings):
    """Return new samples, which run side by side. Each call of the same prompt is a new draw."""
    return await asyncio.gather(*(lm.complete(question, **settings) for _ in range(count)))


async def confident_vote(row, lm):
    """Answer a row's question by a vote of the samples that stay above the bar."""
    warm_up = await draw(lm, row["question"], WARM_UP)
    bar = statistics.median(confidence(sample.logprobs) for sample in warm_up)
    later = await draw(lm, row["question"], SAMPLES - WARM_UP, stop_fn=dropping_below(bar))
    voters = [sample for sample in warm_up if confidence(sample.logprobs) >= bar] + later
    dropped = sum(sample.finish_reason == "unconfident" for sample in later)
    return {"text": majority(voters), "dropped_early": dropped}


async def plain_vote(row, lm):
    """Answer a row's question by a vote of all samples."""
    return {"text": majority(await draw(lm, row["question"], SAMPLES)), "dropped_early": 0}
