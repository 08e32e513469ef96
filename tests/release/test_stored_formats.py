"""What earlier releases stored still opens, and what a seed gave it still gives.

The files in tests/data/stored are never made again. A new format version adds files beside them.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import pydecode

FOLDER = Path(__file__).parents[1] / "data/stored"
EXPECTED = {
    name: value
    for path in FOLDER.glob("expected*.json")
    for name, value in json.loads(path.read_text()).items()
}


def logits_after(token):
    """Exact in float32, so the same on every machine."""
    return ((np.arange(1000) + 3 * token) * 37 % 101 / 16).astype(np.float32)


def model(rows):
    return np.array([logits_after(int(row[-1])) for row in rows])


def spaced(ids, values, row):
    """Be the stage that the pickles of version 2 name."""
    row.state["sum"] = row.state.get("sum", 0) + int(ids[0])
    return (ids + row.state["sum"]) % 3 > 0


def test_a_saved_config_opens_whole():
    stored = json.loads((FOLDER / "config_v1.json").read_text())
    values = pydecode.SamplingConfig.load(FOLDER / "config_v1.json").to_dict()
    assert stored.pop("format_version") == 1
    assert {name: values[name] for name in stored} == stored


def test_a_pickled_config_opens_whole():
    config = pickle.loads((FOLDER / "config_v1.pickle").read_bytes())
    assert config == pydecode.SamplingConfig.load(FOLDER / "config_v1.json")


@pytest.mark.parametrize("name", ["sampler_v1", "sampler_v2"])
def test_a_pickled_sampler_goes_on_as_it_would_have(name, isa):
    sampler = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    sampler.rewind(1)
    sampler.select([0, 1, 2, 3, 0])
    sampler.add(prompt=[9], generated=[8])
    for _ in range(6):
        sampler.step(model(sampler.generated))
    assert [row.tolist() for row in sampler.generated] == EXPECTED[name]


@pytest.mark.parametrize("name", ["beam_search_v1", "beam_search_v2"])
def test_a_pickled_beam_search_goes_on_as_it_would_have(name, isa):
    search = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    while not search.done:
        search.step(model(search.sequences()))
    found = [[result.tokens, result.score] for best in search.results() for result in best]
    assert found == [[tokens, pytest.approx(score)] for tokens, score in EXPECTED[name]]


@pytest.mark.parametrize("case", EXPECTED["stream_v1"], ids=lambda case: "-".join(case["options"]))
def test_a_seed_gives_the_pinned_tokens_with_every_sampler(case, isa):
    results = pydecode.generate(model, [[5, 6, 5]], max_new_tokens=12, seed=42, **case["options"])
    assert [result.tokens for result in results[0]] == case["tokens"]


@pytest.mark.parametrize(
    "name", ["_fields.FrozenDict", "hf._architecture.Architecture", "hf._token_bytes.TokenBytes"]
)
def test_pickles_can_name_a_class_that_has_moved(name):
    """The release put these into pickles of a `logit_bias`, an `hf.Model` and an explanation."""
    if name.startswith("hf"):
        pytest.importorskip("transformers")
    module, _, kind = name.rpartition(".")
    assert pickle.loads(f"cpydecode.{module}\n{kind}\n.".encode()).__name__ == kind
