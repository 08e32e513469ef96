"""Write diverse_beams.json with transformers 4.56, the last series that holds diverse search.

Run from the repository's root: python -m tests.data.make_diverse_beams
"""

import json
from pathlib import Path

import numpy as np
import transformers

from tests.beam import peer
from tests.beam.models import formula
from tests.workloads import pick

VOCAB = 40


def case(salt):
    rng = np.random.default_rng(salt)
    groups = pick(rng, 2, 2, 3, 4)
    beams = groups * pick(rng, 1, 2, 3)
    options = {
        "num_beams": beams,
        "num_beam_groups": groups,
        "num_return_sequences": pick(rng, beams, 2),
        "diversity_penalty": pick(rng, 0.3, 1.0, 5.0),
        "max_new_tokens": pick(rng, 3, 6, 10),
        "length_penalty": pick(rng, -0.5, 0.0, 1.0, 2.0),
        "early_stopping": pick(rng, False, True, "never"),
        "eos_token_id": list(range(2, 2 + pick(rng, 1, 1, 3, 6))),
    }
    options |= pick(rng, {}, {}, {"repetition_penalty": 1.4}, {"no_repeat_ngram_size": 1})
    prompt = rng.integers(10, VOCAB, size=3).tolist()
    model = peer.wrapped(formula(VOCAB, salt, spread=1.0), VOCAB)
    [results] = peer.generate(model, [prompt], **options)
    results = [[tokens, round(score, 6)] for tokens, score in results]
    return {"salt": salt, "prompt": prompt, "options": options, "results": results}


if __name__ == "__main__":
    cases = ",\n".join(json.dumps(case(salt)) for salt in range(60))
    head = f'"transformers": "{transformers.__version__}", "vocab": {VOCAB}'
    Path(__file__).with_name("diverse_beams.json").write_text(
        f'{{{head}, "cases": [\n{cases}\n]}}\n'
    )
