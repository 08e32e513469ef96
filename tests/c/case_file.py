"""Write random cases, with the oracle's answer to each, in the form that case_reader.c reads.

The file is a series of little-endian 64-bit numbers and of lists: a count, then the items. The
settings follow PD_SETTINGS in the C, so a new one that the oracle has needs no change here unless
it is a choice, or has another form in the C.
"""

import os
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests import oracle, workloads
from tests.oracle.beam import search
from tests.oracle.settings import as_list, with_defaults
from tests.oracle.stages import STAGES

FULL = os.environ.get("PYDECODE_TEST_FULL") == "1"
CASES_PER_ROW = 4
SEARCHES = 2000 if FULL else 100

# Vocabularies, and how many rows of them to make for each shape of logits.
SIZES = [
    ((1, 2, 3, 31, 63, 64, 65, 129, 257), 1500 if FULL else 60),
    ((511, 1000, 1024, 2049, 4097, 8191), 850 if FULL else 30),
    ((32_000, 50_257, 65_537, 151_936, 250_002, 262_144), 30 if FULL else 1),
]

# In the order of the C's enums.
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.float64]
SCOPES = ["all", "generated"]
CHOICES = {"top_k_ties": [None, "keep"], "repetition_scope": SCOPES, "frequency_scope": SCOPES}

SETTINGS_HEADER = Path(__file__).parents[2] / "csrc/decode/settings.h"
FIELDS = re.findall(r"^ +([A-Z]+)\((\w+)\)", SETTINGS_HEADER.read_text(), re.MULTILINE)


def integer(value):
    return struct.pack("<Q", value)


def array(values, dtype):
    return integer(len(values)) + np.asarray(values, dtype).tobytes()


def tokens(ids):
    return array(as_list(ids), np.int32)


def several(items):
    return integer(len(items)) + b"".join(items)


WRITERS = {
    "NUMBER": lambda value: struct.pack("<d", value or 0),
    "SIZE": lambda value: integer(max(value or 0, 0)),
    "TOKENS": tokens,
    "SEQUENCES": lambda sequences: several([tokens(ids) for ids in sequences]),
    "FLOATS": lambda values: array(values, np.float32),
}


def encode_settings(settings):
    s = with_defaults(settings)
    keys = sorted(s.logit_bias, key=lambda key: (as_list(key)[-1], len(as_list(key)) > 1))
    values = vars(s) | {"logit_bias": keys, "bias_values": [s.logit_bias[key] for key in keys]}
    breakers = [as_list(breaker) for breaker in s.dry_sequence_breakers]
    values["dry_sequence_breakers"] = [ids for ids in breakers if len(ids) > 1]
    values["dry_breaker_tokens"] = sorted(ids[0] for ids in breakers if len(ids) == 1)
    close = s.thinking_close_ids or s.thinking_end_ids
    values["thinking_close_ids"] = () if s.thinking_budget is None else close
    values |= {name: choices.index(values[name]) for name, choices in CHOICES.items()}
    fields = b"".join(WRITERS[kind](values[name]) for kind, name in FIELDS)
    # XTC is listed whenever it might fire: the C tosses the coin.
    coin = SimpleNamespace(xtc_fires=s.xtc_probability > 0)
    stages = [name for name in s.order or STAGES if STAGES[name][1](coin, s)]
    stages += ["mirostat"] * bool(s.mirostat) + ["adaptive_p"] * (s.adaptive_p_target is not None)
    return fields + several([array(list(name.encode()), np.uint8) for name in stages])


def encode_mask(mask):
    if mask is None:
        return integer(False) + array([], bool)
    return integer(mask.dtype != bool) + array(mask, mask.dtype)


def random_case(rng, row):
    pool = workloads.token_pool(rng, row)
    settings = workloads.settings(rng, pool, carried=0.25)
    masks = workloads.mask(rng, 1, len(row))
    mask = None if masks is None else masks[0]
    history = {name: workloads.history(rng, pool) for name in ("prompt", "generated")}
    noise = {name: workloads.uint64(rng) for name in ("seed", "stream", "step")}
    try:
        expected = oracle.Row(row, mask=mask, **history, **noise, **settings)
        token, close = expected.token, expected.close
    except oracle.BadRowError:
        token, close = -1, False
    parts = [*map(tokens, history.values()), *map(integer, [*noise.values(), token + 1, close])]
    return b"".join([encode_settings(settings), encode_mask(mask), *parts])


def random_search(rng):
    vocab, pick = workloads.pick(rng, 5, 70, 1000, 2049), workloads.pick
    table = 3 * rng.normal(size=(3 * 8, vocab)).astype(np.float32)
    pool = table.argmax(1).tolist()
    settings = {"eos_token_id": sorted(set(workloads.ids(rng, pool, 0, 1, 2)))}
    settings |= pick(rng, {}, {"no_repeat_ngram_size": 2}, workloads.dry(rng, pool))
    prompt, seed, stream = workloads.ids(rng, pool, 1, 6), *(workloads.uint64(rng) for _ in "ab")
    options = {
        "max_new_tokens": pick(rng, 1, 4, 8),
        "num_beams": pick(rng, 2, 3, 8),
        "do_sample": pick(rng, False, True),
        "length_penalty": rng.uniform(-1, 2),
    }
    if options["do_sample"]:
        minimum = max(2, 1 + len(settings["eos_token_id"]))
        settings |= {"temperature": 2, "top_p": 0.9, "min_tokens_to_keep": minimum}
    results = search(
        lambda sequence: table[3 * (len(sequence) - len(prompt)) + sequence[-1] % 3],
        prompt,
        num_return_sequences=options["num_beams"],
        seed=seed,
        stream=stream,
        **options,
        **settings,
    )
    *sizes, length_penalty = options.values()
    number = WRITERS["NUMBER"]
    return b"".join(
        [
            integer(len(table)) + array(oracle.log_softmax(table).ravel(), np.float32),
            encode_settings(settings) + tokens(prompt) + tokens([]),
            *map(integer, [seed, stream, 0, *sizes]),
            number(length_penalty),
            several([tokens(result.tokens) + number(result.score) for result in results]),
        ]
    )


def rows(rng):
    for vocabularies, count in SIZES:
        for shape in list(workloads.SHAPES) * count:
            vocab, dtype = workloads.pick(rng, *vocabularies), workloads.pick(rng, *DTYPES)
            yield workloads.logits(rng, shape, 1, vocab, dtype)[0]
    if FULL:
        from benchmarks import logits  # It needs the hf extra, and downloads two models.

        for source in ("gpt2", "xlm-roberta"):
            yield from (row.astype(dtype) for row in logits.load(source) for dtype in DTYPES)


def write_cases(path):
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(several([random_search(rng) for _ in range(SEARCHES)]))
        for row in rows(rng):
            file.write(integer(DTYPES.index(row.dtype)) + array(row, row.dtype))
            file.write(several([random_case(rng, row) for _ in range(CASES_PER_ROW)]))
