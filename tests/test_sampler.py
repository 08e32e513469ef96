"""Sampler: each method, alone and in random sequences against a model built on the oracle."""

import contextlib
import copy
import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from pydecode import LogitsError, Sampler, SamplingConfig
from tests import oracle, workloads
from tests.workloads import FULL, pick

LOGITS = np.random.default_rng(0).normal(size=(3, 90)).astype(np.float32)
PROMPTS = [[1, 2], [3], [1, 2]]


def generated(sampler):
    return [row.tolist() for row in sampler.generated]


def favouring(*tokens):
    return np.eye(90)[list(tokens)] * 99


@dataclass
class ModelRow:
    settings: dict
    prompt: list
    seed: int
    stream: int
    generated: list = field(default_factory=list)
    trail: list = field(default_factory=list)  # (tokens generated, stage, its state from then on)

    @property
    def eos(self):
        return self.settings.get("eos_token_id") or []

    @property
    def finished(self):
        return bool(self.generated) and self.generated[-1] in self.eos

    @property
    def carrier(self):
        return "mirostat" if self.settings.get("mirostat") else "adaptive_p"

    def next_row(self, logits, mask):
        if self.finished:
            return None
        inputs = {name: getattr(self, name) for name in ("prompt", "generated", "seed", "stream")}
        states = [state for _, stage, state in self.trail if stage == self.carrier]
        return oracle.Row(logits, mask=mask, state=[None, *states][-1], **inputs, **self.settings)

    def commit(self, row):
        self.accept([row.token])
        if row.next_state is not None:
            self.trail.append((len(self.generated), self.carrier, row.next_state))

    def rewind(self, n):
        del self.generated[len(self.generated) - n :]
        self.trail = [entry for entry in self.trail if entry[0] <= len(self.generated)]

    def accept(self, tokens):
        for token in tokens:
            if not self.finished:
                self.generated.append(token)


class Twins:
    """A Sampler beside a list of ModelRow; each method does one random operation on both."""

    def __init__(self, rng):
        self.rng, self.vocab, self.seed = rng, pick(rng, 12, 70, 300), workloads.uint64(rng)
        self.pool = rng.integers(self.vocab, size=pick(rng, 3, 8)).tolist()
        prompts = [workloads.history(rng, self.pool) for _ in range(3)]
        self.rows = [
            ModelRow(workloads.settings(rng, self.pool, 0.5), prompt, self.seed, stream)
            for prompt, stream in zip(prompts, oracle.default_streams(prompts), strict=True)
        ]
        configs = [SamplingConfig(**row.settings) for row in self.rows]
        self.sampler = Sampler(configs, prompt=prompts, seed=self.seed)
        self.rows_ever_held, self.forks = 3, 0

    def step(self):
        logits = self.rng.normal(size=(len(self.rows), self.vocab))
        logits[:, self.pool] += 4  # Repeats give the penalties and n-grams something to do.
        mask = workloads.mask(self.rng, *logits.shape)
        masks = [None] * len(logits) if mask is None else mask
        try:
            wanted = list(map(ModelRow.next_row, self.rows, logits, masks))
        except oracle.BadRowError:
            with pytest.raises(LogitsError):
                self.sampler.step(logits, mask)
            return
        if any(expected and expected.close for expected in wanted):
            return  # The definition allows two answers, after which the twins would part.
        if self.rng.random() < 0.5:
            tokens = self.sampler.step(logits, mask)
        else:  # The distribution shows a carried state far better than one token does.
            tokens, logprobs, *_ = self.sampler.step_with_logprobs(logits, mask, kind="processed")
            probs = [expected.probs[expected.token] if expected else 1 for expected in wanted]
            assert_allclose(logprobs, np.log(probs), atol=1e-5)
        for row, expected, token in zip(self.rows, wanted, tokens, strict=True):
            assert token == (expected.token if expected else row.eos[0])
            if expected:
                row.commit(expected)

    def accept(self):
        one_each = self.rng.random() < 0.5
        lengths = (1,) if one_each else (0, 1, 4, 40)
        tokens = [
            workloads.ids(self.rng, [t for t in self.pool if t not in row.eos] or [-1], *lengths)
            for row in self.rows
        ]
        ragged = pick(self.rng, tokens, workloads.padded(self.rng, tokens))
        self.sampler.accept(np.ravel(tokens) if one_each else ragged)
        for row, accepted in zip(self.rows, tokens, strict=True):
            row.accept(oracle.unpadded(accepted))

    def rewind(self):
        counts = [int(self.rng.integers(len(row.generated) + 1)) for row in self.rows]
        counts = pick(self.rng, counts, min(counts))
        self.sampler.rewind(counts)
        for row, n in zip(self.rows, np.broadcast_to(counts, len(self.rows)), strict=True):
            row.rewind(n)

    def update(self):
        changes = pick(self.rng, *workloads.EDITS)(self.rng, self.pool) | {"order": None}
        changes |= pick(self.rng, *workloads.STAGES.values())(self.rng)
        off = {"mirostat": None, "adaptive_p_target": None}
        changes |= pick(self.rng, {}, {}, off, workloads.carried_stage(self.rng))
        if "eos_token_id" in changes:
            return
        rows = pick(self.rng, None, [int(self.rng.integers(len(self.rows)))])
        self.sampler.update(rows=rows, **changes)
        for r in rows or range(len(self.rows)):
            self.rows[r].settings |= changes

    def select(self):
        chosen = self.rng.integers(len(self.rows), size=pick(self.rng, 1, 3, 4)).tolist()
        self.sampler.select(chosen)
        self.rows = [copy.deepcopy(self.rows[r]) for r in chosen]
        for place, row in enumerate(self.rows):
            if chosen[place] in chosen[:place]:
                self.forks += 1
                self.rows_ever_held += 1
                row.stream = oracle.fork_stream(row.stream, self.forks)

    def add(self):
        settings = workloads.settings(self.rng, self.pool, 0.5)
        prompt = workloads.history(self.rng, self.pool)
        own = pick(self.rng, None, workloads.uint64(self.rng))
        self.sampler.add(SamplingConfig(**settings), prompt=[prompt], seed=own)
        stream = oracle.added_stream(prompt, self.rows_ever_held, own_seed=own is not None)
        self.rows.append(ModelRow(settings, prompt, self.seed if own is None else own, stream))
        self.rows_ever_held += 1

    def copy(self):
        revive = pick(self.rng, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s)))
        self.sampler = revive(self.sampler)


@pytest.mark.parametrize("seed", range(300 if FULL else 20))
def test_any_sequence_of_operations_equals_the_model(seed):
    rng = np.random.default_rng(seed)
    twins = Twins(rng)
    others = [twins.accept, twins.rewind, twins.update, twins.select, twins.add, twins.copy]
    for _ in range(60):
        pick(rng, twins.step, pick(rng, *others))()
        assert generated(twins.sampler) == [row.generated for row in twins.rows]
        assert twins.sampler.finished.tolist() == [row.finished for row in twins.rows]


@pytest.mark.parametrize("window", [None, 1, 17])
def test_a_long_run_equals_sample_with_the_same_history(isa, rng, window):
    shared = {
        "prompt": PROMPTS,
        "seed": 4,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.05,
        "presence_penalty": 0.2,
        "no_repeat_ngram_size": 3,
        "penalty_window": window,
    }
    sampler, history = Sampler(**shared), np.zeros((3, 0), int)
    for _ in range(300):
        logits = 2 * LOGITS + rng.normal(size=LOGITS.shape)
        tokens = sampler.step(logits)
        assert_array_equal(tokens, pydecode.sample(logits, generated=history, **shared))
        history = np.column_stack([history, tokens])


def test_a_sampler_resumes_from_generated_tokens():
    first = Sampler(prompt=PROMPTS, seed=1, presence_penalty=5)
    for _ in range(5):
        first.step(LOGITS)
    second = Sampler(prompt=PROMPTS, generated=first.generated, seed=1, presence_penalty=5)
    assert_array_equal(second.step(LOGITS), first.step(LOGITS))
    assert generated(second) == generated(first)


def test_without_prompts_the_first_step_fixes_the_rows():
    sampler = Sampler(seed=1)
    assert_array_equal(sampler.step(LOGITS), pydecode.sample(LOGITS, seed=1))
    with pytest.raises(ValueError, match="rows"):
        sampler.step(LOGITS[:2])


def test_a_failed_first_step_fixes_nothing():
    sampler = Sampler(seed=1)
    with pytest.raises(LogitsError):
        sampler.step(np.full((2, 5), np.nan))
    assert_array_equal(sampler.step(LOGITS), pydecode.sample(LOGITS, seed=1))


def test_one_row_works_without_a_batch_axis():
    sampler = Sampler(prompt=[1, 2], seed=1)
    token = sampler.step(LOGITS[0])
    assert (token.shape, token) == ((), oracle.Row(LOGITS[0], prompt=[1, 2], seed=1).token)


def test_a_fresh_seed_is_reported_and_repeats_the_run():
    sampler = Sampler()
    assert_array_equal(sampler.step(LOGITS), Sampler(seed=sampler.seed).step(LOGITS))
    assert sampler.seed != Sampler().seed


def test_seeds_streams_and_settings_may_be_one_per_row():
    per_row = {"seed": [5, 6, 2**64 - 1], "stream": [9, 9, 2**63], "temperature": [0, 1, 5]}
    assert_array_equal(Sampler(**per_row).step(LOGITS), pydecode.sample(LOGITS, **per_row))


@pytest.mark.parametrize(("pad", "filler"), [(None, 7), (0, 0)])
def test_a_finished_row_is_not_read_and_gives_padding(pad, filler):
    sampler = Sampler(eos_token_id=[7, 4], pad_token_id=pad)
    sampler.step(favouring(4, 5))
    logits = favouring(1, 1)
    logits[0] = np.nan
    assert sampler.step(logits).tolist() == [filler, 1]
    for kind in "raw", "processed":
        step = sampler.step_with_logprobs(logits, top=2, kind=kind)
        assert (step.tokens[0], step.logprobs[0]) == (filler, 0)
    assert generated(sampler) == [[4], [5, 1, 1, 1]]
    assert_array_equal(sampler.finished, np.array([True, False]), strict=True)


def test_accepting_eos_finishes_a_row_and_rewinding_reopens_it():
    sampler = Sampler(prompt=[[1], [2]], eos_token_id=7)
    sampler.accept([[3, 7, 5], [3]])
    assert (generated(sampler), sampler.finished.tolist()) == ([[3, 7], [3]], [True, False])
    sampler.rewind(1)
    assert sampler.step(favouring(8, 9)).tolist() == [8, 9]


def test_an_accepted_id_outside_the_logits_fails_the_next_step_until_it_is_rewound():
    sampler = Sampler(prompt=PROMPTS, seed=1)
    sampler.accept([1, 2, 90])
    with pytest.raises(ValueError, match=r"90.*vocabulary"):
        sampler.step(LOGITS)
    sampler.rewind(1)
    assert_array_equal(sampler.step(LOGITS), pydecode.sample(LOGITS, prompt=PROMPTS, seed=1))


def test_max_new_tokens_finishes_rows_and_places_the_forced_eos():
    sampler = Sampler(
        prompt=[[1], [2]],
        max_new_tokens=[1, 3],
        forced_bos_token_id=0,
        forced_eos_token_id=9,
        suppress_tokens=[9],
        pad_token_id=8,
    )
    assert [sampler.step(favouring(5, 5)).tolist() for _ in range(3)] == [[9, 0], [8, 5], [8, 9]]
    assert sampler.finished.all()


@pytest.mark.parametrize("kind", ["raw", "processed"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 4}, {"top_p": 0.8, "repetition_penalty": 0.3}])
def test_logprobs_are_the_models_or_those_drawn_from(isa, kind, settings):
    mask, settings = LOGITS < 1.5, {"temperature": 0.6, **settings}
    sampler = Sampler(prompt=PROMPTS, seed=2, stream=[0, 1, 2], **settings)
    step = sampler.step_with_logprobs(LOGITS, mask, top=3, kind=kind)
    for r, prompt in enumerate(PROMPTS):
        row = oracle.Row(LOGITS[r], prompt=prompt, mask=mask[r], seed=2, stream=r, **settings)
        wanted = oracle.log_softmax(LOGITS[r] if kind == "raw" else row.processed)
        best = np.argsort(-wanted)[:3]
        assert generated(sampler)[r] == [step.tokens[r]] == [row.token]
        assert_allclose(step.logprobs[r], wanted[row.token], atol=3e-6)
        assert_array_equal(step.top_tokens[r], best)
        assert_allclose(step.top_logprobs[r], wanted[best], atol=3e-6)


@pytest.mark.parametrize("shape", ["peaked", "tied"])
def test_no_edit_or_stage_shows_in_raw_logprobs(isa, rng, shape):
    """A row that the settings left as it was is not scanned again, so each change must be seen."""
    for _ in range(300):
        [row] = logits = workloads.logits(rng, shape, 1, rng.integers(2, 700))
        pool = workloads.token_pool(rng, row)
        settings = workloads.settings(rng, pool, carried=0.2)
        sampler = Sampler(
            prompt=[workloads.history(rng, pool)], max_new_tokens=9, seed=0, **settings
        )
        with contextlib.suppress(LogitsError):  # the bans may leave no token
            step = sampler.step_with_logprobs(logits, top=2)
            assert_array_equal(step.logprobs, pydecode.token_logprobs(logits, step.tokens))
            assert_array_equal(step[2:], pydecode.top_logprobs(logits, 2))


def test_a_greedy_token_has_processed_logprob_zero():
    step = Sampler(temperature=0).step_with_logprobs(LOGITS, kind="processed")
    assert_array_equal(step.tokens, LOGITS.argmax(-1))
    assert_array_equal(step.logprobs, 0)


def test_select_takes_streams_for_its_rows():
    sampler = Sampler(prompt=PROMPTS, seed=1)
    sampler.select([1, 1, 0], stream=[7, 8, 9])
    assert_array_equal(sampler.step(LOGITS), pydecode.sample(LOGITS, seed=1, stream=[7, 8, 9]))


def test_a_batch_may_empty_and_fill_again():
    sampler = Sampler(prompt=PROMPTS, seed=1)
    sampler.select([])
    assert sampler.step(LOGITS[:0]).shape == (0,)
    sampler.add(prompt=[[5], [5], [6]], generated=[[], [], [4]])
    streams = [oracle.added_stream([t], held) for t, held in [(5, 3), (5, 4), (6, 5)]]
    wanted = pydecode.sample(LOGITS, seed=1, stream=streams, step=[0, 0, 1])
    assert_array_equal(sampler.step(LOGITS), wanted)


def test_update_before_the_first_step_holds():
    sampler = Sampler(temperature=50)
    sampler.update(temperature=0)
    assert_array_equal(sampler.step(LOGITS), LOGITS.argmax(-1))


def test_update_takes_one_value_for_each_chosen_row():
    sampler = Sampler(prompt=PROMPTS, seed=1)
    sampler.update(temperature=[0, 9], rows=[2, 0])
    wanted = pydecode.sample(LOGITS, prompt=PROMPTS, seed=1, temperature=[9, 1, 0])
    assert_array_equal(sampler.step(LOGITS), wanted)


def test_results_are_not_views_of_the_state():
    sampler = Sampler(temperature=0)
    first = sampler.step(favouring(1, 2))
    remembered = sampler.generated
    sampler.rewind(1)
    sampler.step(favouring(3, 4))
    assert first.tolist() == np.concatenate(remembered).tolist() == [1, 2]
    assert remembered[0].dtype == np.int64


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_copy_goes_on_alike_and_apart(clone, steps):
    sampler = Sampler(presence_penalty=9)
    for _ in range(steps):
        sampler.step(LOGITS)
    twin = clone(sampler)
    assert_array_equal([twin.step(LOGITS), twin.step(LOGITS)][0], sampler.step(LOGITS))
    assert len(twin.generated[0]) == len(sampler.generated[0]) + 1


LAST_ROW_NAN = np.vstack([LOGITS[:2], np.full(90, np.nan)])
LAST_ROW_BANNED = np.arange(270).reshape(3, 90) < 180

FAILURES = {
    "nan": (LogitsError, "row 2", lambda s: s.step(LAST_ROW_NAN)),
    "emptied": (LogitsError, "row 2", lambda s: s.step(LOGITS, LAST_ROW_BANNED)),
    "nan_with_logprobs": (LogitsError, "row 2", lambda s: s.step_with_logprobs(LAST_ROW_NAN)),
    "masked_nan_with_raw_logprobs": (
        LogitsError,
        "NaN",
        lambda s: s.step_with_logprobs(np.where(LOGITS > 0, LOGITS, np.nan), LOGITS > 0),
    ),
    "too_few_rows": (ValueError, "rows", lambda s: s.step(LOGITS[:2])),
    "small_vocabulary": (ValueError, "vocab", lambda s: s.step(LOGITS[:, :2])),
    "mask_shape": (ValueError, "mask", lambda s: s.step(LOGITS, np.ones((3, 89), bool))),
    "kind": (ValueError, "kind", lambda s: s.step_with_logprobs(LOGITS, kind="cooked")),
    "top": (ValueError, "top", lambda s: s.step_with_logprobs(LOGITS, top=-1)),
    "accept_too_few": (ValueError, "tokens", lambda s: s.accept([1, 2])),
    "accept_outside": (ValueError, "vocab", lambda s: s.accept([1, 2, 2**24])),
    "accept_floats": (TypeError, "tokens", lambda s: s.accept([1, 2, 0.5])),
    "rewind_too_far": (ValueError, "rewind|n ", lambda s: s.rewind([1, 1, 3])),
    "rewind_negative": (ValueError, "-1", lambda s: s.rewind(-1)),
    "update_value": (ValueError, "top_p", lambda s: s.update(temperature=0, top_p=[1, 1, 2])),
    "update_row": (ValueError, "rows", lambda s: s.update(temperature=0, rows=[0, 3])),
    "select_row": (ValueError, "rows", lambda s: s.select([0, 0, 3])),
    "select_streams": (ValueError, "stream", lambda s: s.select([0, 0, 1], stream=[1, 2])),
    "add_setting": (ValueError, "top_p", lambda s: s.add(prompt=[[1]], top_p=2)),
    "add_shapes": (ValueError, "generated", lambda s: s.add(prompt=[[1]], generated=[[1], [2]])),
    "add_outside": (ValueError, "vocab", lambda s: s.add(prompt=[[1], [2**24]])),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_call_leaves_the_sampler_as_it_was(failure):
    error, message, call = FAILURES[failure]
    sampler, untouched = (Sampler(prompt=PROMPTS, seed=1, presence_penalty=2) for _ in range(2))
    for each in sampler, untouched, sampler, untouched:
        each.step(LOGITS)
    with pytest.raises(error, match=message):
        call(sampler)
    for each in sampler, untouched:
        each.select([0, 1, 2, 0])  # Forks and added rows show whether the counters moved.
        each.add(prompt=[[4]])
        for _ in range(5):
            each.step(LOGITS[[0, 1, 2, 0, 1]])
    assert generated(sampler) == generated(untouched)
