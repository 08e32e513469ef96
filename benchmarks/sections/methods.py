"""Guidance, p-less and structured output.

Each beside what it is held to. Guidance combines two batches of logits into a new array, and draws
from that. The masks' row is 200 samples of SmolLM2-135M-Instruct through `evaluate.run`, 32 at a
time, under a JSON schema: all the time spent on grammars, beside the rest of the same run. Reading
the vocabulary, once for a tokenizer, is not timed.
"""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

import pydecode
from benchmarks import logits
from benchmarks.options import Options
from benchmarks.report import Row, Target, duration, multiple
from benchmarks.timing import Contender, on_threads
from pydecode._engine import samples
from pydecode._engine.constraints import grammar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MASKS = "SmolLM2, JSON masks"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["detective", "witness", "suspect"]},
        "motto": {"type": "string"},
    },
    "required": ["name", "age", "role", "motto"],
    "additionalProperties": False,
}


def rows(options: Options) -> Iterator[Row]:
    """Time the two steps on each batch, and then the masks."""
    for source in ("zipf", "flat", "gpt2"):
        for batch in (logits.ROWS, 1):
            for name, (against, limit, build) in STEPS.items():
                if options.wants(case := f"{source}, batch {batch}, {name}"):
                    seconds = options.measure(build(logits.load(source, options.vocab), batch))
                    has_target = options.full_size and source != "gpt2"
                    yield _row(case, against, *seconds.values(), limit if has_target else None)
    if "transformers" in options.peers and options.wants(MASKS):
        threads = 1 if options.cpu_time else os.cpu_count()
        with on_threads(threads):
            yield _row(MASKS, "the rest of the run", *_masks(), 0.1)


def _row(case: str, against: str, ours: float, other: float, limit: float | None) -> Row:
    return {
        "case": case,
        "time": duration(ours),
        "beside": f"{against}, {duration(other)}",
        "ratio": multiple(ours / other),
        "target": Target(ours / other, limit) if limit else "",
    }


def _p_less(values: logits.Logits, batch: int) -> dict[str, Contender]:
    values, sampler = values[:batch], pydecode.Sampler(seed=0, p_less=True)
    return {
        "p_less": Contender(lambda: sampler.step(values)),
        "np.argmax": Contender(lambda: np.argmax(values, axis=-1)),
    }


def _guidance(values: logits.Logits, batch: int) -> dict[str, Contender]:
    own, negative = values[:batch], np.roll(values, 1, axis=0)[:batch]
    sampler = pydecode.Sampler(seed=0)

    def parts() -> None:
        pydecode.log_softmax(negative)
        sampler.step(pydecode.log_softmax(own))

    return {
        "guidance": Contender(lambda: sampler.step(pydecode.guided_logits(own, negative, 1.5))),
        "parts": Contender(parts),
    }


STEPS = {
    "p_less": ("np.argmax", 4, _p_less),
    "guidance": ("two log-softmaxes and a draw", 1, _guidance),
}


def _masks() -> tuple[float, float]:
    import jsonschema
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    call = {"json_schema": SCHEMA, "seed": 0, "max_new_tokens": 64}
    pydecode.hf.complete(model, tokenizer, "Hi", **call | {"max_new_tokens": 2})
    spent = [0.0]

    def timed(owner: object, name: str) -> contextlib.AbstractContextManager[object]:
        function = getattr(owner, name)

        def wrapper(*arguments: object, **keywords: object) -> object:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            spent[0] += time.perf_counter() - start
            return result

        return mock.patch.object(owner, name, wrapper)

    prompts = [f"Invent character {n} of a detective story, as JSON." for n in range(50)]
    call |= {"tokenizer": tokenizer, "num_return_sequences": 4, "progress": False}
    with (
        tempfile.TemporaryDirectory() as folder,
        timed(samples, "mask_of"),
        timed(grammar.GrammarCursor, "after"),
        timed(grammar.Grammar, "start"),
        timed(grammar.Grammar, "__init__"),
    ):
        start = time.perf_counter()
        output = pydecode.evaluate.run(prompts, model, Path(folder, "out"), **call).output
        whole = time.perf_counter() - start
        for record in map(json.loads, output.read_text(encoding="utf-8").splitlines()):
            if record["finish_reason"] != "length":
                jsonschema.validate(json.loads(record["text"]), SCHEMA)
    return spent[0], whole - spent[0]
