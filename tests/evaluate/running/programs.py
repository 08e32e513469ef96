"""What the tests of programs share."""

import itertools

import numpy as np

from pydecode import evaluate
from tests.evaluate import runs
from tests.hf import chats

TOKENIZER = chats.tokenizer_with()
_LOGITS = np.random.default_rng(0).normal(size=(97, len(TOKENIZER))).astype(np.float32)
_LOGITS[:, [not TOKENIZER.decode([token]).isalnum() for token in range(len(TOKENIZER))]] = -30
_OUTPUTS = itertools.count()


def quick_model(sequences):
    """Write letters and digits that depend on the whole sequence, and on no other."""
    return _LOGITS[[int(sequence.sum()) % len(_LOGITS) for sequence in sequences]]


def run(rows, output, program, *, model=quick_model, config=None, **options):
    defaults = {"tokenizer": TOKENIZER, "seed": 3, "max_new_tokens": 4, "progress": False}
    return evaluate.run(rows, model, output, config, program=program, **defaults | options)


def in_order(output):
    return sorted(runs.read(output), key=lambda r: (r["index"], r["config"], r["sample"]))


def records(folder, rows, program, **options):
    """Return the records of a new run, in the order of its rows."""
    output = folder / f"{next(_OUTPUTS)}.jsonl"
    run(rows, output, program, **options)
    return in_order(output)


def prompts_of(record):
    return [TOKENIZER.decode(ids) for ids in evaluate.call_prompts(record)]


def chat(*contents, system=None):
    """Return what the model reads for a conversation of the user and the assistant."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for role, content in zip(itertools.cycle(["user", "assistant"]), contents):
        messages.append({"role": role, "content": content})
    return TOKENIZER.decode(chats.stock_ids(TOKENIZER, messages))
