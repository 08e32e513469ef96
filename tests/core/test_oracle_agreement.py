"""The package against the float64 oracle, on every instruction set and on 1 and 2 threads."""

from itertools import chain

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from tests import backends, oracle, workloads
from tests.workloads import FULL

ROWS = 8
DRAWS_PER_ROW = 6

# Size: its vocabularies, and how many draws to compare for each shape of logits.
SIZES = {
    "small": ((1, 2, 3, 7, 31, 33, 63, 64, 65, 127, 128, 129, 257), 6000 if FULL else 240),
    "medium": ((511, 1000, 1024, 2049, 4097, 8191), 2400 if FULL else 90),
    "large": ((32_000, 50_257, 65_537, 151_936, 250_002, 262_144), 180 if FULL else 6),
}


def check_processed(actual, row, note):
    """Where only some survivors overflow, the maximum may be subtracted or not."""
    candidates = [row.processed]
    if row.survivors.temperature and np.isfinite(row.over_temperature(shift=False).max()):
        candidates.append(row.over_temperature(shift=False))
    if not any(np.allclose(actual, c, rtol=3e-7, atol=3e-45) for c in candidates):
        assert_allclose(actual, row.processed, rtol=3e-7, atol=3e-45, err_msg=note)


class Batch:
    """Rows with random settings, histories, masks and noise, and the oracle's answer to each."""

    def __init__(self, rng, logits, choose=workloads.settings):
        self.logits = logits
        self.mask = workloads.mask(rng, *logits.shape)
        self.pad = (lambda rows: workloads.padded(rng, rows)) if rng.random() < 0.5 else list
        self.excused = set()
        self.settings, self.configs, self.inputs, self.expected = [], [], [], {}
        for index, row in enumerate(logits):
            pool = workloads.token_pool(rng, row)
            settings = choose(rng, pool)
            inputs = {name: workloads.history(rng, pool) for name in ("prompt", "generated")}
            inputs |= {name: workloads.uint64(rng) for name in ("seed", "stream", "step")}
            self.settings.append(settings)
            self.configs.append(pydecode.SamplingConfig(**settings))
            self.inputs.append(inputs)
            mask = None if self.mask is None else self.mask[index]
            try:
                self.expected[index] = oracle.Row(row, mask=mask, **inputs, **settings)
            except oracle.BadRowError:
                continue

    def arguments(self, rows):
        columns = {name: [self.inputs[r][name] for r in rows] for name in self.inputs[0]}
        return columns | {
            "logits": self.logits[rows],
            "config": [self.configs[r] for r in rows],
            "mask": None if self.mask is None else self.mask[rows],
            "prompt": self.pad(columns["prompt"]),
            "generated": self.pad(columns["generated"]),
        }

    def check_emptied_rows_are_reported(self):
        everyone = list(range(len(self.logits)))
        emptied = [r for r in everyone if r not in self.expected]
        if emptied:
            with pytest.raises(pydecode.LogitsError) as error:
                pydecode.sample(**self.arguments(everyone))
            assert list(error.value.rows) == emptied

    def check(self):
        """Compare tokens, probs and processed logits; return the number of draws."""
        self.check_emptied_rows_are_reported()
        rows = list(self.expected)
        if not rows:
            return 0
        arguments = self.arguments(rows)
        steps = [[step ^ n for step in arguments["step"]] for n in range(DRAWS_PER_ROW)]
        wanted = [[self.expected[r].token_at(s[i]) for s in steps] for i, r in enumerate(rows)]
        repeated = self.arguments(rows * DRAWS_PER_ROW) | {"step": list(chain(*steps))}
        for isa, threads in backends.ALL:
            with backends.use(isa, threads):
                tokens = pydecode.sample(**repeated).reshape(DRAWS_PER_ROW, -1).T.tolist()
                probs, processed = pydecode.probs(**arguments), pydecode.process(**arguments)
            for place, r in enumerate(rows):
                note = f"{isa}, {threads} threads, {self.logits.dtype}{self.logits.shape}, "
                note += f"row {r}: {self.settings[r]}"
                row = self.expected[r]
                try:
                    assert tokens[place] == wanted[place], note
                    if not np.allclose(probs[place], row.probs, rtol=2e-6, atol=1e-37):
                        assert_allclose(probs[place], row.probs, 2e-6, 1e-37, err_msg=note)
                    check_processed(processed[place], row, note)
                except AssertionError:
                    if not row.close:
                        raise
                    # Whichever way the comparison went, the draw has to follow probs.
                    drawn = oracle.draw(probs[place].astype(float), row.seed, row.stream, row.step)
                    assert tokens[place][0] == drawn, note
                    self.excused.add(r)
        return (len(rows) - len(self.excused)) * DRAWS_PER_ROW


def check_batches(make_batch, target, record_property):
    """Compare `target` draws. Few rows may differ by a comparison that can go either way."""
    draws = excused = 0
    while draws < target:
        batch = make_batch()
        draws += batch.check()
        excused += len(batch.excused)
    record_property("draws", draws)
    record_property("excused_rows", excused)
    assert excused <= 2 + 0.03 * draws / DRAWS_PER_ROW


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("shape", workloads.SHAPES)
def test_tokens_probs_and_processed_logits_equal_the_oracles(shape, size, record_property):
    rng = np.random.default_rng(list(f"{shape} {size}".encode()))
    vocabularies, target = SIZES[size]

    def batch():
        vocab, dtype = workloads.pick(rng, *vocabularies), workloads.pick(rng, *workloads.DTYPES)
        return Batch(
            rng, workloads.logits(rng, shape, 3 if size == "large" else ROWS, vocab, dtype)
        )

    check_batches(batch, target, record_property)


ALONE = workloads.STAGES | {
    "dynatemp": lambda rng: {"dynatemp_range": rng.uniform(0.1, 2), "dynatemp_exponent": 1.5}
}


@pytest.mark.parametrize("name", [*ALONE, "dry", "thinking"])
def test_each_stage_or_edit_alone_equals_the_oracle(name, record_property):
    rng = np.random.default_rng(list(name.encode()))

    def choose(rng, pool):
        return ALONE[name](rng) if name in ALONE else getattr(workloads, name)(rng, pool)

    def batch():
        shape, vocab = workloads.pick(rng, *workloads.SHAPES), workloads.pick(rng, 7, 130, 3001)
        return Batch(rng, workloads.logits(rng, shape, 4, vocab), choose)

    check_batches(batch, 4000 if FULL else 140, record_property)


@pytest.mark.models
@pytest.mark.parametrize("dtype", workloads.DTYPES)
def test_tokens_from_a_real_model_equal_the_oracles(real_logits, dtype, record_property):
    logits, _ = real_logits
    rng = np.random.default_rng(list(dtype.__name__.encode()))

    def batch():
        return Batch(rng, rng.choice(logits, size=ROWS).astype(dtype))

    check_batches(batch, 240 if FULL else 30, record_property)


COMMON_SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 50},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.3},
    {"min_p": 0.05},
    {"temperature": 2, "top_p": 0.8, "min_p": 0.01, "order": ["min_p", "top_p", "temperature"]},
]


@pytest.mark.parametrize("settings", COMMON_SETTINGS)
@pytest.mark.parametrize("shape", ["peaked", "flat", "tied"])
def test_many_draws_from_one_row_equal_the_oracles(rng, shape, settings):
    """Enough work for two threads, and enough draws to land on both sides of a cut."""
    (row,) = workloads.logits(rng, shape, 1, 5003)
    draws = 1000 if FULL else 64
    p = oracle.Row(row, **settings).probs
    wanted = [oracle.draw(p, 7, stream, 0) for stream in range(draws)]
    for isa, threads in backends.ALL:
        with backends.use(isa, threads):
            assert pydecode.sample(np.tile(row, (draws, 1)), seed=7, **settings).tolist() == wanted


# One token is found without making the cut, or without reshaping the row.
SHORTCUTS = [
    {"typical_p": 0.9},
    {"typical_p": 0.2, "temperature": 0.8},
    {
        "typical_p": 0.5,
        "temperature": 0.3,
        "top_k": 9000,
        "order": ["top_k", "typical_p", "temperature"],
    },
    {"adaptive_p_target": 0.02},
    {"adaptive_p_target": 0.4, "min_p": 1e-4},
]


@pytest.mark.parametrize("settings", SHORTCUTS)
@pytest.mark.parametrize("shape", ["peaked", "descending", "flat", "tied"])
def test_shortcuts_at_a_large_vocabulary_draw_the_oracles_tokens(shape, settings):
    rng = np.random.default_rng(list(f"{shape} {settings}".encode()))
    vocab, draws = (151_936, 100) if FULL else (32_003, 12)
    (row,) = workloads.logits(rng, shape, 1, vocab, workloads.pick(rng, *workloads.DTYPES))
    p = oracle.Row(row, **settings).probs
    wanted = [oracle.draw(p, 7, stream, 0) for stream in range(draws)]
    for isa, threads in backends.ALL:
        with backends.use(isa, threads):
            sampler = pydecode.Sampler(seed=7, **settings)
            assert sampler.step(np.broadcast_to(row, (draws, vocab))).tolist() == wanted


@pytest.mark.parametrize("nudge", [-1e-10, 1e-10])
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_a_typical_cut_finer_than_float32_falls_where_float64_puts_it(isa, rng, shape, nudge):
    for stream, row in enumerate(workloads.logits(rng, shape, 25, 3001)):
        free = oracle.Row(row, seed=1, stream=stream)
        distance = np.abs(row - free.probs @ row)
        edge = free.probs[distance < distance[free.token]].sum() + 1e-6
        noise = {"seed": 1, "stream": stream, "typical_p": min(1, edge * (1 + nudge))}
        assert pydecode.sample(row, **noise) == oracle.Row(row, **noise).token


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"epsilon_cutoff": 0.3}, [0]),
        ({"epsilon_cutoff": 0.2}, [0, 1, 2, 3]),
        ({"xtc_probability": 1, "xtc_threshold": 0.3}, [0, 1, 2, 3]),
        ({"xtc_probability": 1, "xtc_threshold": 0.2}, [3]),
        ({"mirostat": 2, "mirostat_tau": 0.9}, [0]),
        ({"mirostat": 2, "mirostat_tau": 1.1}, [0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize(("top", "temperature"), [(-3.4e38, 1), (3.4e38, 1), (20, 1e-30)])
def test_a_threshold_holds_when_the_top_dwarfs_the_temperature(
    isa, top, temperature, settings, kept
):
    settings = {"temperature": temperature, **settings}
    assert np.flatnonzero(oracle.Row([top] * 4, **settings).probs).tolist() == kept
    tokens = pydecode.Sampler(seed=0, **settings).step(np.full((100, 4), top))
    assert np.unique(tokens).tolist() == kept


@pytest.mark.parametrize(("nudge", "kept"), [(-1e-10, 8), (1e-10, 4)])
@pytest.mark.parametrize("later", [{}, {"temperature": 3}, {"min_p": 0.1}, {"top_k": 7}])
def test_eta_tells_a_hair_above_its_threshold_from_a_hair_below(isa, nudge, kept, later):
    row = np.repeat([0, -0.25], 4)
    p = np.exp(row) / np.exp(row).sum()
    cutoff = (p[-1] * np.exp(scipy.stats.entropy(p))) ** 2 * (1 + nudge)
    sampler = pydecode.Sampler(seed=0, eta_cutoff=cutoff, order=["eta_cutoff", *later], **later)
    tokens = sampler.step(np.tile(row, (200, 1)))
    assert np.unique(tokens).tolist() == list(range(min(kept, later.get("top_k", 8))))


@pytest.mark.parametrize("nudge", [-1e-10, 1e-10])
@pytest.mark.parametrize("stage", ["top_p", "min_p"])
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_a_cut_finer_than_float32_falls_where_float64_puts_it(isa, rng, shape, stage, nudge):
    """Put the cut a hair to one side of the token that would otherwise win."""
    for stream, row in enumerate(workloads.logits(rng, shape, 25, 3001)):
        free = oracle.Row(row, seed=1, stream=stream, temperature=1.3)
        p, rank = free.survivors.p, list(free.survivors.ids).index(free.token)
        edge = p[:rank].sum() + 1e-6 if stage == "top_p" else p[rank] / p[0] / (1 - 1e-6)
        settings = {"temperature": 1.3, stage: min(1, edge * (1 + nudge))}
        wanted = oracle.Row(row, seed=1, stream=stream, **settings).token
        assert pydecode.sample(row, seed=1, stream=stream, **settings) == wanted


@pytest.mark.parametrize("nudge", [-1e-10, 1e-10])
def test_a_race_closer_than_float32_goes_as_in_float64(isa, rng, nudge):
    """Choose the temperature at which two tokens all but tie."""
    for stream in range(60):
        noise = oracle.noise(700, 1, stream, 0)
        lucky, unlucky = sorted(rng.choice(700, size=2, replace=False), key=lambda t: noise[t])
        row = np.full(700, -np.inf, np.float32)
        row[[lucky, unlucky]] = 3, 4
        temperature = (1 + nudge) / np.log(noise[unlucky] / noise[lucky])
        token = pydecode.sample(row, seed=1, stream=stream, temperature=temperature)
        assert token == (lucky if nudge > 0 else unlucky)


@pytest.mark.parametrize("vocab", [1, 63, 64, 65, 262_144])
@pytest.mark.parametrize("dtype", workloads.DTYPES)
def test_the_first_and_last_tokens_can_win(isa, vocab, dtype):
    logits = np.zeros((2, vocab), dtype)
    logits[0, 0] = logits[1, -1] = 60
    for settings in [{"temperature": 0}, *COMMON_SETTINGS[:3]]:
        assert_array_equal(pydecode.sample(logits, seed=0, **settings), [0, vocab - 1])


@pytest.mark.parametrize("settings", COMMON_SETTINGS)
@pytest.mark.parametrize("counter", ["seed", "stream", "step"])
def test_draws_follow_probs_by_chi_square(rng, counter, settings):
    draws = 400_000 if FULL else 10_000
    row = rng.normal(size=200).astype(np.float32)
    numbers = {"seed": 3, "stream": np.full(draws, 5), "step": 0, counter: np.arange(draws)}
    tokens = pydecode.sample(np.broadcast_to(row, (draws, 200)), **numbers, **settings)
    counts = np.bincount(tokens, minlength=200)
    p = pydecode.probs(row, **settings).astype(np.float64)
    assert counts[p == 0].sum() == 0
    assert scipy.stats.chisquare(counts[p > 0], draws * p[p > 0] / p.sum()).pvalue > 1e-4


@pytest.mark.parametrize("shape", workloads.SHAPES)
def test_a_top_k_of_thousands_equals_the_oracle(shape, record_property):
    rng = np.random.default_rng(list(shape.encode()))

    def choose(rng, pool):
        ranks = {"top_k": int(rng.integers(1025, 6000))}
        earlier = {"min_p": 1e-3, "order": ["min_p", "top_k"]}
        return ranks | workloads.pick(rng, {}, {}, {"top_k_ties": "keep"}, earlier)

    def batch():
        dtype = workloads.pick(rng, *workloads.DTYPES)
        return Batch(rng, workloads.logits(rng, shape, ROWS, 6011, dtype), choose)

    check_batches(batch, 1000 if FULL else 90, record_property)
