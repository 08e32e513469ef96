"""Cases worked out by hand or pinned, which both the oracle and the package must meet."""

import json
from pathlib import Path

import numpy as np

DOWN = [4, 3, 2, 1, 0]

# Logits, settings, and the distribution to four places.
DISTRIBUTIONS = [
    (DOWN, {}, [0.6364, 0.2341, 0.0861, 0.0317, 0.0117]),
    (DOWN, {"temperature": 0.5}, [0.8647, 0.1170, 0.0158, 0.0021, 0.0003]),
    (DOWN, {"temperature": 2}, [0.4287, 0.2600, 0.1577, 0.0956, 0.0580]),
    (DOWN, {"top_k": 2}, [0.7311, 0.2689, 0, 0, 0]),
    (DOWN, {"top_p": 0.9}, [0.6652, 0.2447, 0.0900, 0, 0]),
    (DOWN, {"min_p": 0.1}, [0.6652, 0.2447, 0.0900, 0, 0]),
    (DOWN, {"temperature": 2, "top_p": 0.8}, [0.5065, 0.3072, 0.1863, 0, 0]),
    (
        DOWN,
        {"temperature": 2, "top_p": 0.8, "order": ("top_p", "temperature")},
        [0.6225, 0.3775, 0, 0, 0],
    ),
    (
        np.log([0.4, 0.25, 0.15, 0.1, 0.05, 0.03, 0.02]),
        {"top_p": 0.9},
        [0.4444, 0.2778, 0.1667, 0.1111, 0, 0, 0],
    ),
    ([0, 0, 0, 0], {"top_p": 0.5}, [0.5, 0.5, 0, 0]),
    ([1, 5, 5, 5], {"top_k": 2}, [0, 0.5, 0.5, 0]),
    ([1, 5, 5, 5], {"top_k": 2, "top_k_ties": "keep"}, [0, 0.3333, 0.3333, 0.3333]),
    (np.log([0.5, 0.25, 0.125, 0.125]), {"min_p": 0.25}, [0.5, 0.25, 0.125, 0.125]),
    ([1, 5, 5, 5], {"top_k": 1, "min_tokens_to_keep": 2}, [0, 0.5, 0.5, 0]),
    (
        [1, 0, 0, -1],
        {"top_k": 1, "top_k_ties": "keep", "min_tokens_to_keep": 2},
        [0.5761, 0.2119, 0.2119, 0],
    ),
    (DOWN, {"top_p": 0, "min_tokens_to_keep": 2}, [0.7311, 0.2689, 0, 0, 0]),
    (DOWN, {"temperature": 0, "min_tokens_to_keep": 2}, [1, 0, 0, 0, 0]),
    ([1, np.inf, 3, np.inf], {}, [0, 0.5, 0, 0.5]),
    ([-0.0, 0.0], {"top_k": 1}, [1, 0]),
    (np.log([0.5, 0.2, 0.15, 0.1, 0.05]), {"typical_p": 0.3}, [0, 0.5714, 0.4286, 0, 0]),
    (
        np.log([0.45, 0.3, 0.2, 0.05]),
        {"xtc_probability": 1, "xtc_threshold": 0.15},
        [0, 0, 0.8, 0.2],
    ),
    (DOWN, {"top_n_sigma": 1}, [0.7311, 0.2689, 0, 0, 0]),  # Sigma is the root of 2.
    ([0, 0, 0, 0], {"top_h": 0.6}, [0.5, 0.5, 0, 0]),
    (DOWN, {"epsilon_cutoff": 0.08}, [0.6652, 0.2447, 0.0900, 0, 0]),
    (DOWN, {"eta_cutoff": 0.25}, [0.7311, 0.2689, 0, 0, 0]),  # H is 1: the cut is 0.184.
    (np.log([0.8, 0.2]), {"dynatemp_range": 1}, [0.7231, 0.2769]),  # T is 2 * 0.7219.
]

# The same for the first step of the stages that carry state.
CARRIED_DISTRIBUTIONS = [
    (DOWN, {"mirostat": 2, "mirostat_tau": 1.5}, [0.7311, 0.2689, 0, 0, 0]),
    # s is 2, so the count is the root of 2^2 / (1 - 1 / 4), rounded down.
    (-2 * np.log([1, 2, 3, 4]), {"mirostat": 1, "mirostat_tau": 1}, [0.8, 0.2, 0, 0]),
    (np.log([0.65, 0.35]), {"adaptive_p_target": 0.35}, [0.0067, 0.9933]),  # Values 0 and 5.
]

PENALISED = {"logits": [2, -2, 1, 0], "prompt": [0], "generated": [1, 1, 2]}
OUT = -np.inf

# Settings, and the edited values of PENALISED.
EDITS = [
    ({"repetition_penalty": 2}, [1, -4, 0.5, 0]),
    ({"frequency_penalty": 0.5, "presence_penalty": 0.25}, [2, -3.25, 0.25, 0]),
    ({"repetition_penalty": 2, "repetition_scope": "generated"}, [2, -4, 0.5, 0]),
    ({"presence_penalty": 1, "frequency_scope": "all"}, [1, -3, 0, 0]),
    ({"frequency_penalty": 1, "penalty_window": 2}, [2, -3, 0, 0]),
    ({"logit_bias": {0: 2, (1, 2, 3): 5, (1, 3): 7}, "repetition_penalty": 2}, [2, -4, 0.5, 5]),
    ({"logit_bias": {0: 100}, "suppress_tokens": [0]}, [OUT, -2, 1, 0]),
    ({"no_repeat_ngram_size": 1}, [OUT, OUT, OUT, 0]),
    ({"bad_words_ids": [[0, 1, 1, 2, 3], [1, 0], [1]]}, [2, OUT, 1, OUT]),
    ({"begin_suppress_tokens": [0]}, [2, -2, 1, 0]),
    ({"min_new_tokens": 4, "eos_token_id": [0, 3]}, [OUT, -2, 1, OUT]),
    ({"min_new_tokens": 3, "min_length": 4, "eos_token_id": 3}, [2, -2, 1, 0]),
    ({"min_length": 5, "eos_token_id": 3}, [2, -2, 1, OUT]),
]

GOLDEN_LOGITS = (np.arange(1000) * 37 % 101 / 16).astype(np.float32)
GOLDEN_DRAWS = json.loads((Path(__file__).parent / "data/stream_v1.json").read_text())["draws"]
