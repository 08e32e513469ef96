"""Against llama.cpp: a stored sample of its outputs, and 1,000 rows a stage if it is installed."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest

import pydecode
from benchmarks import llama_cpp
from pydecode import SamplingConfig
from tests import peers
from tests.llama_cases import CARRIED, STATELESS, carried_case, stateless_case

STORED = json.loads((Path(__file__).parents[1] / "data/llama_cpp.json").read_text())
FORKS = 64

needs_llama_cpp = pytest.mark.skipif(not llama_cpp.locate(), reason="llama.cpp is not installed")


def spread(ids, p, vocab):
    row = np.zeros(vocab)
    row[ids] = p
    return row


def check_stateless(case, tally):
    settings, logits = case["settings"], np.array(case["logits"], np.float32)
    if "request" in settings:
        config = SamplingConfig.from_dict(settings["request"], dialect="llama.cpp")
    else:
        config = SamplingConfig(**settings)
    ours = pydecode.probs(logits, config, prompt=case["history"])
    tally.compare(ours, spread(case["ids"], case["p"], len(logits)), (config, case["history"]))


def after_drawing(sampler, logits, token):
    """Only a token that it drew moves a sampler's state, so find a stream that draws this one."""
    for first in range(0, 10**6, FORKS):
        forks = copy.deepcopy(sampler)
        forks.select([0] * FORKS, stream=range(first, first + FORKS))
        (lucky,) = np.nonzero(forks.step(np.broadcast_to(logits, (FORKS, len(logits)))) == token)
        if len(lucky):
            forks.select(lucky[:1])
            return forks
    raise AssertionError(f"no stream draws token {token}")


def overflows_its_mirostat_1(logits, mu):
    """Whether the estimate of k is too large for an int, so that llama.cpp keeps one token."""
    best = np.sort(logits.astype(np.float64))[::-1][:100]
    steps = np.diff(np.log(np.arange(1, len(best) + 1)))
    s = -steps @ np.diff(best) / (steps @ steps)
    return np.log2((s - 1) * 2**mu / (1 - len(logits) ** (1 - s))) / s >= 31


def check_carried(case, tally):
    """Follow llama.cpp's tokens. Return False if a known difference parted the two states."""
    config = SamplingConfig(**case["settings"])
    sampler, mu = pydecode.Sampler(config, prompt=[[]], seed=0), 2 * config.mirostat_tau
    for step in case["steps"]:
        logits = np.array(step["logits"], np.float32)
        vocab = len(logits)
        theirs = spread(step["ids"], step["p"], vocab)
        shown = copy.deepcopy(sampler).step_with_logprobs(logits[None], top=vocab, kind="processed")
        kept = shown.top_logprobs > -np.inf
        ours = spread(shown.top_tokens[kept], np.exp(shown.top_logprobs[kept]), vocab)
        if config.mirostat == 1 and overflows_its_mirostat_1(logits, mu) and len(step["ids"]) == 1:
            assert kept.all()
            return False
        tally.compare(ours, theirs, config)
        sampler = after_drawing(sampler, logits, step["token"])
        mu += config.mirostat_eta * (np.log2(theirs[step["token"]]) + config.mirostat_tau)
    return True


@pytest.mark.parametrize("name", [*STATELESS, *CARRIED])
def test_stored_outputs_of_llama_cpp_are_ours(name, record_property):
    tally = peers.Tally()
    for case in STORED[name]:
        (check_carried if name in CARRIED else check_stateless)(case, tally)
    tally.finish(record_property)


@needs_llama_cpp
@pytest.mark.parametrize("name", STATELESS)
def test_kept_sets_and_probabilities_equal_llama_cpps_on_1000_rows(name, record_property):
    rng, tally = np.random.default_rng(list(name.encode())), peers.Tally()
    for _ in range(1000):
        check_stateless(stateless_case(name, rng, rng.choice([50, 300, 2000])), tally)
    tally.finish(record_property)


@needs_llama_cpp
@pytest.mark.parametrize("name", CARRIED)
def test_carried_stages_follow_llama_cpp_for_1000_steps_on_its_tokens(name, record_property):
    rng, tally = np.random.default_rng(list(name.encode())), peers.Tally()
    parted = 0
    while tally.rows < 1000:
        parted += not check_carried(carried_case(name, rng, int(rng.choice([50, 300])), 50), tally)
    record_property("parted", parted)
    tally.finish(record_property)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("logits", "typical_p", "ours", "theirs"),
    [
        ([0, 0, 0, 0], 0.5, 4, 3),  # It drops ties, and stops only past the mass.
        ([*np.log([0.5, 0.2, 0.15, 0.1, 0.05]), -np.inf], 0.3, 2, 1),  # Its entropy is NaN.
    ],
)
def test_typical_differs_from_llama_cpps_as_documented(logits, typical_p, ours, theirs):
    row = np.array(logits, np.float32)
    assert np.count_nonzero(pydecode.probs(row, typical_p=typical_p)) == ours
    assert len(llama_cpp.Chain([("typical", typical_p, 0)]).apply(row)) == theirs


@needs_llama_cpp
def test_only_llama_cpps_dynamic_temperature_counts_banned_tokens():
    row, padded = np.array([1, 0], np.float32), np.array([1, 0, -np.inf, -np.inf], np.float32)
    chain = llama_cpp.Chain([("temp_ext", 1, 1, 1)])
    assert chain.apply(padded)["logit"][0] == pytest.approx(2 * chain.apply(row)["logit"][0])
    assert pydecode.process(padded, dynatemp_range=1)[:2] == pytest.approx(
        chain.apply(row)["logit"]
    )
