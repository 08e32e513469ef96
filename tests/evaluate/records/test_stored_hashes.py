"""The hashes by which stored runs know users' code never change.

Release 0.1 gave the fingerprints here. The text of the functions and classes below is in them.
"""

import numpy as np
import pytest

import pydecode
from tests.evaluate import calls_of_0_1, runs
from tests.fresh_process import mostly_torch

pytestmark = mostly_torch
hf = pytest.importorskip("pydecode.hf")

# The hashed code names no NumPy, which counts as a user's if it is installed outside site-packages.
ZEROS = np.zeros((1, 273), np.float32)
MARGINS = np.arange(3.0)


def uniform(rows):
    return ZEROS.repeat(len(rows), axis=0)


class Cooled(hf.Model):
    def advance(self, tokens, parents=None):
        return super().advance(tokens, parents) * 2


class OwnContrast(pydecode.Contrastive):
    pass


class Margin:
    limits = (1.0, 8.0)

    def __init__(self):
        self.table, self.seen = {"margin": MARGINS, "names": {"a", "b"}}, {"calls": 0}

    def __call__(self, ids, values):
        self.seen["calls"] = self.seen["calls"] + 1  # state that is read goes into `rest`
        return values >= values[0] - self.table["margin"][2].clip(*self.limits)


MODELS = {
    "subclass of Model": Cooled,
    "contrast with a function": lambda model: pydecode.Contrastive(model, uniform),
    "subclass of Contrastive": lambda model: OwnContrast(model, calls_of_0_1.parts()[0]),
}


def stored_run(output, **changes):
    calls_of_0_1.run("greedy", output, max_new_tokens=1, **changes)
    return runs.read_run(output)


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("subclass of Model", "fe8c33b425cee079"),
        ("contrast with a function", "fc6403e81cc68621"),
        ("subclass of Contrastive", "de83b8c7ecfcd951"),
    ],
)
def test_a_users_model_keeps_its_fingerprint(out, name, fingerprint):
    assert stored_run(out, wrap=MODELS[name])["model"]["fingerprint"] == fingerprint


def test_a_users_stage_keeps_both_parts_of_its_hash(out):
    run = stored_run(out, config=pydecode.SamplingConfig(order=[Margin()]))
    [stage] = run["configs"]["default"]["order"]
    # Release 0.1 stored no `rest`. This is the one that it was first stored with.
    assert stage == {"function": "Margin", "source": "ff11df49d0f6a51c", "rest": "1c0bb99f33fb26f3"}
