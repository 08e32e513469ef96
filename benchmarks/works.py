"""The whole runs that engines are timed on, and their prompts."""

import dataclasses
import functools
import itertools
import math
import random
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ROWS = 32  # The most that any engine runs at once.
SHOTS = 5
SPECIAL_IDS = 4  # Random prompts leave out the ids below this.
# A ragged row's number of new tokens is log-normal.
MEDIAN, SIGMA, FEWEST = 24, 0.8, 4

# Each prompt's new tokens, or each choice's log-likelihood.
Answers = list[list[int]] | list[float]
Run = Callable[[], Answers]


@dataclass(frozen=True, kw_only=True)
class Work:
    """One job. For a smaller or another one, see `dataclasses.replace`."""

    # "ragged": each row has its own limit, of at most `new_tokens`. "batch": all have that limit.
    # "translation": rows end at EOS. "choices": `count` questions are scored.
    kind: Literal["ragged", "batch", "translation", "choices"]
    count: int
    lengths: tuple[int, int] = (16, 48)  # of the shortest and the longest prompt, less the prefix
    prefix: int = 0
    new_tokens: int = 128
    beams: int = 1
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    dtype: str = "float32"
    threads: int = 2

    def warm_up(self) -> "Work":
        """Return a short job that takes the same route through an engine."""
        count = 1 if self.kind == "choices" else min(self.count, 2)
        return dataclasses.replace(self, count=count, lengths=(16, 16), new_tokens=FEWEST)


RAGGED = Work(kind="ragged", count=64)
FEW_SHOT = dataclasses.replace(RAGGED, prefix=256)
BEAMS = Work(kind="batch", count=8, lengths=(64, 64), new_tokens=24, beams=4)
TRANSLATION = Work(kind="translation", count=16, beams=4, model="google-t5/t5-small")
ONE_ROW = Work(kind="batch", count=1, lengths=(24, 24), new_tokens=48)
SMALL_ROW = dataclasses.replace(ONE_ROW, new_tokens=128, model="distilbert/distilgpt2")
CHOICES = Work(kind="choices", count=16)
BFLOAT16 = dataclasses.replace(RAGGED, dtype="bfloat16")
LARGER = dataclasses.replace(RAGGED, count=32, model="HuggingFaceTB/SmolLM2-360M-Instruct")
LONG = Work(kind="batch", count=2, lengths=(2000, 2000), new_tokens=8)

RAGGED_360M = dataclasses.replace(BFLOAT16, model=LARGER.model)
ONE_ROW_360M = dataclasses.replace(ONE_ROW, model=LARGER.model, dtype="bfloat16")
PROMPT_360M = dataclasses.replace(ONE_ROW_360M, lengths=(2000, 2000), new_tokens=4)
PROMPT_1_7B = dataclasses.replace(
    PROMPT_360M, lengths=(512, 512), model="HuggingFaceTB/SmolLM2-1.7B-Instruct"
)


@functools.cache
def tokenizer(model: str):
    """Return a model's tokenizer, set to pad on the side that its `generate()` needs."""
    import transformers

    seq2seq = transformers.AutoConfig.from_pretrained(model).is_encoder_decoder
    side = "right" if seq2seq else "left"
    loaded = transformers.AutoTokenizer.from_pretrained(model, padding_side=side)
    loaded.pad_token = loaded.pad_token or loaded.eos_token  # GPT-2 has none
    return loaded


def prompts(work: Work) -> list[list[int]]:
    """Return each prompt's ids, with the common prefix.

    Each starts at another word of the passage, so that beyond the prefix they share only a first
    word or two by chance.
    """
    encoder, passage = tokenizer(work.model), read("passage.txt")
    if work.kind == "translation":
        sentences = re.split(r'(?<=\.)\s+|(?<=\.")\s+', passage.strip())[: work.count]
        return [encoder.encode(f"translate English to German: {text}") for text in sentences]
    words = passage.split()

    def piece(start: int, length: int) -> list[int]:
        taken = itertools.islice(itertools.cycle(words), start, start + length)
        return encoder.encode("".join(f" {word}" for word in taken))[:length]

    prefix = piece(0, work.prefix)
    return [prefix + piece(start, length) for start, length in _starts_and_lengths(work)]


def random_prompts(work: Work, vocab: int) -> list[list[int]]:
    """Return random ids, as many in each prompt as `prompts` gives. This needs no tokenizer."""
    rng = random.Random(2)
    ids = range(SPECIAL_IDS, vocab)
    prefix = rng.choices(ids, k=work.prefix)
    return [prefix + rng.choices(ids, k=length) for _, length in _starts_and_lengths(work)]


def _starts_and_lengths(work: Work) -> list[tuple[int, int]]:
    """Return each prompt's first word in the passage, and its length without the prefix."""
    rng = random.Random(0)
    starts = rng.sample(range(1, len(read("passage.txt").split())), work.count)
    return [(start, rng.randint(*work.lengths)) for start in starts]


def limits(work: Work) -> list[int]:
    """Return each row's most new tokens. Ragged ones are evenly spaced quantiles, shuffled."""
    if work.kind != "ragged":
        return [work.new_tokens] * work.count
    logs = statistics.NormalDist(math.log(MEDIAN), SIGMA)
    lengths = [round(math.exp(logs.inv_cdf((i + 0.5) / work.count))) for i in range(work.count)]
    random.Random(1).shuffle(lengths)
    return [min(max(length, FEWEST), work.new_tokens) for length in lengths]


def longest_first(limits: list[int]) -> list[int]:
    """Return the rows in the order that leaves the fewest to run on alone at the end."""
    return sorted(range(len(limits)), key=lambda row: -limits[row])


def choices(work: Work) -> list[tuple[str, str]]:
    """Return a context and a continuation for each choice of each question."""
    # A line is a question, its answer, and three wrong ones.
    lines = [line.split("|") for line in read("questions.txt").splitlines()]
    examples = "".join(f"Question: {line[0]}\nAnswer: {line[1]}\n\n" for line in lines[:SHOTS])
    return [
        (f"{examples}Question: {question}\nAnswer:", f" {answer}")
        for question, *answers in lines[SHOTS : SHOTS + work.count]
        for answer in answers
    ]


def read(name: str) -> str:
    """Return one of the texts in this folder."""
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
