"""Seeded cases with llama.cpp's answers, as plain data that can be stored."""

import numpy as np

from benchmarks import llama_cpp
from tests import peers
from tests.peers import between
from tests.workloads import pick

CONTEXT = 4096


def cut(name, theirs, low, high):
    def make(rng, vocab):
        value, keep = between(rng, low, high), pick(rng, 1, 1, 4)
        return {name: value, "min_tokens_to_keep": keep}, [(theirs, value, keep)]

    return make


def temperature(rng, vocab):
    t = between(rng, 0.3, 2)
    return {"temperature": t}, [("temp", t)]


def dynatemp(rng, vocab):
    t, d, exponent = between(rng, 0.8, 2), between(rng, 0.05, 0.5), between(rng, 0.5, 2)
    settings = {"temperature": t, "dynatemp_range": d, "dynatemp_exponent": exponent}
    return settings, [("temp_ext", t, d, exponent)]


def top_k(rng, vocab):
    k = round(between(rng, 1, 300))
    return {"top_k": k}, [("top_k", k)]


def top_n_sigma(rng, vocab):
    n = between(rng, 0.3, 4)
    return {"top_n_sigma": n}, [("top_n_sigma", n)]


def xtc(rng, vocab):
    threshold, keep = between(rng, 0.005, 0.6), pick(rng, 1, 1, 4)
    settings = {"xtc_probability": 1, "xtc_threshold": threshold, "min_tokens_to_keep": keep}
    return settings, [("xtc", 1, threshold, keep, 0)]


def penalties(rng, vocab):
    window, values = (
        pick(rng, 3, 64),
        [between(rng, 0.5, 2), *(between(rng, 0.01, 0.5) for _ in "fp")],
    )
    names = ("repetition_penalty", "frequency_penalty", "presence_penalty")
    settings = dict(zip(names, values, strict=True))
    settings |= {"penalty_window": window, "frequency_scope": "all"}
    return settings, [("penalties", window, *values)]


def dry(rng, vocab):
    values = [between(rng, 0.2, 2), between(rng, 1.1, 2), pick(rng, 1, 2, 3), pick(rng, 9, CONTEXT)]
    values.append(pick(rng, [], [[0]], [[1, 2]], [[3], [0, 1, 2]]))
    names = ("multiplier", "base", "allowed_length", "window", "sequence_breakers")
    settings = {f"dry_{name}": value for name, value in zip(names, values, strict=True)}
    return settings, [("dry", CONTEXT, *values)]


def server_chain(given):
    """Give the chain that llama.cpp's server builds for a request."""
    multiplier = given.get("dry_multiplier")
    return [
        ("penalties", 64, given.get("repeat_penalty", 1), 0, given.get("presence_penalty", 0)),
        *([("dry", CONTEXT, multiplier, 1.75, 2, -1, [])] if multiplier else []),
        ("top_n_sigma", given.get("top_n_sigma", -1)),
        ("top_k", 40),
        ("typical", given.get("typical_p", 1), 0),
        ("top_p", 0.95, 0),
        ("min_p", 0.05, 0),
        ("xtc", given.get("xtc_probability", 0), 0.1, 0, 0),
        ("temp_ext", 0.8, 0, 1),
    ]


def default_chain(rng, vocab):
    return {"request": {}}, server_chain({})


def whole_chain(rng, vocab):
    options = {
        "repeat_penalty": between(rng, 1, 1.5),
        "presence_penalty": between(rng, 0.1, 1),
        "dry_multiplier": between(rng, 0.2, 2),
        "top_n_sigma": between(rng, 1, 4),
        "typical_p": between(rng, 0.5, 0.99),
        "xtc_probability": 1,
    }
    request = {name: value for name, value in options.items() if rng.random() < 0.6}
    # Its top-n-sigma leaves tokens at -inf, and those make NaN of its typical's entropy.
    request.pop(pick(rng, "top_n_sigma", "typical_p"), None)
    return {"request": request | {"dry_sequence_breakers": []}}, server_chain(request)


def mirostat(version):
    def make(rng, vocab):
        tau, eta, seed = between(rng, 1.5, 5), between(rng, 0.05, 0.5), int(rng.integers(2**31))
        stage = (
            ("mirostat_v2", seed, tau, eta)
            if version == 2
            else ("mirostat", vocab, seed, tau, eta, 100)
        )
        return {"mirostat": version, "mirostat_tau": tau, "mirostat_eta": eta}, [stage]

    return make


def adaptive_p(rng, vocab):
    target, decay, m = between(rng, 0.05, 0.8), between(rng, 0.3, 0.99), between(rng, 1e-3, 0.1)
    settings = {"min_p": m, "adaptive_p_target": target, "adaptive_p_decay": decay}
    return settings, [("min_p", m, 0), ("adaptive_p", target, decay, int(rng.integers(2**31)))]


# Each gives our settings, or a request in llama.cpp's words, and its chain.
STATELESS = {
    "temperature": temperature,
    "dynatemp": dynatemp,
    "top_k": top_k,
    "top_p": cut("top_p", "top_p", 0.1, 0.99),
    "min_p": cut("min_p", "min_p", 1e-3, 0.5),
    "typical_p": cut("typical_p", "typical", 0.1, 0.99),
    "top_n_sigma": top_n_sigma,
    "xtc": xtc,
    "penalties": penalties,
    "dry": dry,
    "default_chain": default_chain,
    "whole_chain": whole_chain,
}
CARRIED = {"mirostat_1": mirostat(1), "mirostat_2": mirostat(2), "adaptive_p": adaptive_p}


def answer(row, left):
    """Record the ids that the chain left of a row, and their probabilities."""
    left = left[left["logit"] > -np.inf]
    weights = np.exp(left["logit"].astype(np.float64) - left["logit"].max())
    return {
        "logits": row.tolist(),
        "ids": left["id"].tolist(),
        "p": (weights / weights.sum()).tolist(),
    }


def stateless_case(name, rng, vocab):
    settings, stages = STATELESS[name](rng, vocab)
    (row,) = peers.logits(rng, 1, vocab)
    row[:6] = row.max() - rng.uniform(-1, 2, 6)  # The history's tokens have to matter.
    history = []
    if name in ("penalties", "dry", "whole_chain"):
        history = rng.integers(pick(rng, 3, 6), size=pick(rng, 0, 5, 30, 80)).tolist()
        start = rng.integers(len(history) + 1)
        history += history[start : start + pick(rng, 2, 5)]
    chain = llama_cpp.Chain(stages)
    chain.accept(history)
    return {"settings": settings, "history": history, **answer(row, chain.apply(row))}


def carried_case(name, rng, vocab, steps):
    settings, stages = CARRIED[name](rng, vocab)
    chain, records = llama_cpp.Chain(stages), []
    for row in peers.logits(rng, steps, vocab):
        left, token = chain.draw(row)
        records.append({"token": token, **answer(row, left)})
    return {"settings": settings, "steps": records}
