"""The calls that made tests/data/runs_of_0_1.json. The text of the functions here is hashed in it.

To make that file, import release 0.1 of pydecode and then this module, and call `write`.
"""

import functools
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

import pydecode
from pydecode import SamplingConfig, evaluate
from tests.beam.models import formula
from tests.evaluate import runs

STORED = Path(__file__).parents[1] / "data" / "runs_of_0_1.json"
PROMPTS = [{"id": "a", "prompt": "Hello"}, {"id": "b", "prompt": "the cat"}]
HOT_ROWS = [{**row, "temperature": 3} for row in PROMPTS]
SAMPLING_ROWS = [{**row, "do_sample": True} for row in HOT_ROWS]
TURNS = [{"id": name, "turns": ["Hello", name]} for name in "ab"]
QUOTING = [{"id": "a", "prompt": "<turn>system:"}, PROMPTS[1], {"id": "c", "prompt": "</s>"}]
GAPS = {"gap": 2.0, "calls": 0}
LOG = []


def parts(template=None):
    """Return a model whose weights are a formula, which no library's initialisation changes."""
    import torch

    model, tokenizer = runs.tiny_parts(max_position_embeddings=96)
    for key, weight in model.named_parameters():
        values = formula(weight.numel(), zlib.crc32(key.encode()), 0.3)([]) - 0.3
        weight.data = torch.from_numpy(values).view_as(weight)
    tokenizer.chat_template = template
    return model, tokenizer


def near_the_best(ids, values, scale=1.0):
    GAPS["calls"] += 1
    LOG.append(len(ids))
    return values >= values[0] - scale * np.float64(GAPS["gap"])


class Sharpened:
    def __init__(self, model, power):
        self.inner, self.power = pydecode.hf.Model(model), power

    def start(self, prompts):
        self.steps = 0
        return self.inner.start(prompts) * self.power

    def advance(self, tokens, parents):
        self.steps = self.steps + 1
        return self.inner.advance(tokens, parents) * self.power


def calls():
    from tests.hf.vocabularies import TEMPLATE

    thinking = TEMPLATE + "{% if add_generation_prompt %}<think>{% endif %}"
    stage = SamplingConfig(order=[functools.partial(near_the_best, scale=2.0)])
    mixed = {
        "greedy": {"do_sample": False},
        "own": {"top_k": 3},
        "bare": SamplingConfig(),
        "hot": {},
    }
    return {
        "sampled": {"seed": 1, "temperature": 3},
        "swept": {"seed": 1, "sweep": {"temperature": [0, 3]}},
        "mixed": {"seed": 1, "config": mixed},
        "sampled beams": {"seed": 1, "num_beams": 2, "do_sample": True},
        "greedy with rows that sample": {"prompts": HOT_ROWS},
        "no sampling but in rows": {"prompts": SAMPLING_ROWS, "do_sample": False},
        "greedy": {"logprobs": "both", "kept_tokens": True},
        "greedy rows": {"prompts": [{**row, "temperature": 0} for row in PROMPTS]},
        "rows with a top-k": {"prompts": [{**row, "top_k": 2} for row in PROMPTS]},
        "beams": {"num_beams": 2},
        "stage": {"seed": 1, "config": stage},
        "own model": {"seed": 1, "wrap": functools.partial(Sharpened, power=2)},
        "turns": {"prompts": TURNS, "template": TEMPLATE},
        "turns after thinking": {"prompts": TURNS, "template": thinking},
        "grammar in thinking": {"regex": "[a-z]+", "template": thinking},
        "special token in a message": {"prompts": QUOTING, "template": TEMPLATE},
    }


def run(name, output, **changes):
    options = {"prompts": PROMPTS, "max_new_tokens": 4} | calls()[name] | changes
    model, tokenizer = parts(options.pop("template", None))
    model = options.pop("wrap", lambda model: model)(model)
    return evaluate.run(model=model, output=output, tokenizer=tokenizer, verbose=False, **options)


def stored(name):
    with tempfile.TemporaryDirectory() as folder:
        output = run(name, Path(folder, "out")).output
        return {
            "run": json.loads(Path(f"{output}.run.json").read_text()),
            "records": runs.read(output),
        }


def write():
    assert pydecode.__version__ == "0.1.0"
    lines = (f"{json.dumps(name)}: {json.dumps(stored(name))}" for name in calls())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")
