"""What earlier releases stored still opens, and what a seed gave it still gives.

The files in tests/data/stored are never made again. A new format version adds files beside them.
"""

import json
import pickle
import sys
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


@pytest.fixture(autouse=True)
def stage_where_the_pickles_look(monkeypatch):
    """They were written when this file had another place."""
    monkeypatch.setitem(sys.modules, "tests.test_stored_formats", sys.modules[__name__])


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


def test_pickles_are_written_in_the_present_version():
    search = pydecode.BeamSearch([[1]], num_beams=2, max_new_tokens=2)
    for stored in (pydecode.Sampler(prompt=[[1]]), search):
        assert stored.__getstate__()["format_version"] == 2


def test_a_sampler_of_version_2_that_lacks_its_stages_states_is_refused():
    state = pydecode.Sampler(prompt=[[1]]).__getstate__()
    del state["states"]
    with pytest.raises(ValueError, match="damaged: 'states'"):
        object.__new__(pydecode.Sampler).__setstate__(state)


def test_a_pickled_generation_opens_whole():
    generation = pickle.loads((FOLDER / "generation.pickle").read_bytes())
    assert vars(generation) == {
        "tokens": [7, 2],
        "finish_reason": "eos",
        "score": -0.375,
        "logprobs": [-0.5, -0.25],
        "logprob": -0.75,
        "top_logprobs": [{7: -0.5}, {2: -0.25}],
        "text": "ab",
        "processed_logprobs": [-0.125, 0.0],
        "kept_tokens": [[3, 7], [2]],
    }
    assert (generation.thinking, generation.reply) == (None, None)  # these fields came later
    assert "#7" in generation.to_html()


def test_a_pickled_logit_bias_opens_and_stays_frozen():
    bias = pickle.loads((FOLDER / "logit_bias.pickle").read_bytes())
    assert bias == {7: 1.5, (7, 8): -2.0}
    assert type(bias) is type(pydecode.SamplingConfig(logit_bias={7: 1.5}).logit_bias)


def test_a_pickled_patch_still_applies_its_defaults():
    """The file holds a patched model's `generate`. The model itself is transformers' to pickle."""
    transformers = pytest.importorskip("transformers")
    torch = pytest.importorskip("torch")
    sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, eos_token_id=0)
    network = transformers.GPT2LMHeadModel(sizes).eval()
    with (FOLDER / "patched_generate.pickle").open("rb") as file:

        class WithModel(pickle.Unpickler):
            def persistent_load(self, name):
                return network

        vars(network)["generate"] = WithModel(file).load()
    # It was patched with logit_bias={7: 100.0} and max_new_tokens=3.
    assert network.generate(torch.tensor([[1]])).tolist() == [[1, 7, 7, 7]]
    pydecode.hf.unpatch(network)
    assert "generate" not in vars(network)
