"""What `explain` reports, against the float64 oracle and cases worked by hand."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pydecode
from pydecode import Sampler, SamplingConfig, explain
from tests import oracle, workloads
from tests.oracle import edits, stages
from tests.oracle.row import ranked
from tests.oracle.settings import with_defaults

LOGITS = [4.0, 3.0, 2.0, 1.0, 0.0]
WORDS = [" a", " b", " c", " d", " e"]
# The oracle's edits that explain names otherwise, or shows as two.
NAMES_OF_EDIT = {
    "frequency_and_presence": ("frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "no_repeat_ngram": ("no_repeat_ngram_size",),
    "bad_words": ("bad_words_ids",),
    "suppress": ("suppress_tokens",),
    "begin_suppress": ("begin_suppress_tokens",),
    "minimum_lengths": ("min_new_tokens", "min_length"),
    "forced_bos": ("forced_bos_token_id",),
    "forced_eos": ("forced_eos_token_id",),
}


def oracle_stages(logits, row, prompt, generated, mask, settings):
    """Yield the oracle's survivors after each edit and stage, under explain's names for it."""

    def survivors():
        masked = np.where(oracle.allowed_by(mask, len(x)), x, -np.inf).astype(np.float64)
        return ranked(masked) if np.any(masked > -np.inf) else None

    s, x = with_defaults(settings), logits.copy()
    yield ("mask",), survivors()
    for edit in edits.EDITS:
        edit(x, s, edits.Past(oracle.unpadded(prompt), oracle.unpadded(generated), False))
        yield NAMES_OF_EDIT.get(edit.__name__, (edit.__name__,)), survivors()
    v = survivors()
    v.xtc_fires = row.survivors.xtc_fires
    for name in s.order or stages.STAGES:
        stage, is_on = stages.STAGES[name]
        v = stage(v, s) if is_on(v, s) else v
        yield (name,), v


def test_every_edit_and_stage_agrees_with_the_oracle():
    seen = set()
    for seed in range(6000 if os.environ.get("PYDECODE_TEST_FULL") == "1" else 300):
        rng = np.random.default_rng(seed)
        logits = (3 * rng.normal(size=200)).astype(np.float32)
        pool = workloads.token_pool(rng, logits)
        settings = workloads.settings(rng, pool)
        if 0 < (settings.get("temperature", 1) or 1) < 1e-30:
            continue  # float32 cannot hold the survivors' values, so they show as removed
        past = {
            "prompt": workloads.ids(rng, pool, 1, 9),
            "generated": workloads.ids(rng, pool, 0, 9),
        }
        mask = workloads.pick(rng, None, rng.random(200) < 0.7)
        call = {**past, "mask": mask, "seed": seed, **settings}
        try:
            row = oracle.Row(logits, **call)
        except oracle.BadRowError:
            with pytest.raises(pydecode.LogitsError):
                explain(logits, **call)
            continue
        if row.close:
            continue
        found = explain(logits, **call)
        assert found.drawn == row.token, seed
        np.testing.assert_allclose(found.stages[-1].probs, row.probs, atol=1e-6)
        model = previous = np.exp(oracle.log_softmax(logits))
        unchecked = list(found.stages[1:])
        removed_by = {}
        with np.errstate(over="ignore"):
            expected = list(oracle_stages(logits, row, *past.values(), mask, settings))
        for names, v in expected:
            ids = np.array([], int) if v is None else v.ids
            probs = np.zeros(200) if v is None else v.spread(v.p, 0)
            removed_by = {t: removed_by.get(t, names) for t in set(range(200)) - set(ids)}
            own = [unchecked.pop(0) for name in names if unchecked and unchecked[0].name == name]
            seen |= {stage.name for stage in own}
            for stage in own[-1:]:
                assert np.flatnonzero(stage.survivors).tolist() == sorted(ids), (seed, names)
                np.testing.assert_allclose(stage.probs, probs, atol=1e-6)
                entropy = -sum(p * np.log(p) for p in probs if p)
                facts = len(ids), model[ids].sum(), entropy
                assert (stage.kept, stage.model_mass, stage.entropy) == pytest.approx(
                    facts, abs=1e-5
                )
            if len(own) == 1:
                assert own[0].mass == pytest.approx(previous[ids].sum(), abs=1e-5)
            previous = probs
        assert not unchecked, seed
        for token in found.tokens:
            assert token.removed_by in removed_by.get(token.id, (None,)), seed
    assert seen >= {*stages.STAGES, "mask", "dry_multiplier", "thinking_budget", "logit_bias"}


def test_the_order_changes_what_top_p_sees():
    config = SamplingConfig(temperature=2, top_p=0.8)
    usual, turned = explain(LOGITS, [config, config.replace(order=["top_p", "temperature"])])
    assert [(s.name, s.kept) for s in usual.stages[1:]] == [("temperature", 5), ("top_p", 3)]
    assert [(s.name, s.kept) for s in turned.stages[1:]] == [("top_p", 2), ("temperature", 2)]
    assert turned.token(0)[2:5] == pytest.approx((1, 0.6364, 0.6225), abs=1e-4)


def test_a_forced_token_returns_from_a_ban_that_left_nothing():
    found = explain(LOGITS, prompt=[0], suppress_tokens=range(5), forced_bos_token_id=3, seed=0)
    assert [stage.kept for stage in found.stages] == [5, 0, 1]
    assert [token.removed_by for token in found.tokens[2:4]] == ["suppress_tokens", None]
    assert found.drawn == 3


def test_the_last_step_of_a_sampler_forces_eos():
    sampler = Sampler(generated=[[1]], max_new_tokens=2, forced_eos_token_id=4)
    found = explain(LOGITS, sampler)
    assert (found.drawn, found.token(0).removed_by) == (4, "forced_eos_token_id")


def test_a_users_function_runs_once_and_goes_by_its_name():
    calls = []

    def drop_best(ids, values):
        calls.append(ids.tolist())
        return ids != ids[len(calls) - 1]

    found = explain(LOGITS, top_k=4, min_p=0.2, order=["top_k", drop_best, "min_p"])
    assert calls == [[0, 1, 2, 3]]
    assert [token.removed_by for token in found.tokens] == [
        "drop_best",
        None,
        None,
        "min_p",
        "top_k",
    ]


@pytest.mark.parametrize("settings", [{"mirostat": 1}, {"mirostat": 2}, {"adaptive_p_target": 0.2}])
def test_a_sampler_is_explained_with_its_state_and_left_alone(settings, rng):
    settings = settings | {"mirostat_tau": 2, "mirostat_eta": 1, "top_k": 50}
    sampler, state, generated = Sampler(seed=3, **settings), None, []
    for logits in (2 * rng.normal(size=(8, 100))).astype(np.float32):
        row = oracle.Row(logits, generated=generated, seed=3, state=state, **settings)
        before = pickle.dumps(sampler)
        found = explain(logits, sampler)
        assert pickle.dumps(sampler) == before
        np.testing.assert_allclose(found.stages[-1].probs, row.probs, atol=1e-6)
        assert found.stages[-1].kept == len(row.survivors)
        assert found.drawn == row.token == sampler.step(logits)
        state, generated = row.next_state, [*generated, row.token]


def test_a_row_of_a_batch_draws_what_it_draws_in_the_batch(rng):
    logits = rng.normal(size=(2, 3, 80))
    call = {"seed": 5, "temperature": np.linspace(0.5, 2, 6), "prompt": [[1]] * 6}
    mask = workloads.packed(rng.random((6, 80)) < 0.5).reshape(2, 3, -1)
    expected = pydecode.sample(logits, mask=mask, **call).ravel().tolist()
    assert [explain(logits, row=row, mask=mask, **call).drawn for row in range(6)] == expected
    sampler = Sampler(**call)
    assert [explain(logits, sampler, row=row, mask=mask).drawn for row in range(6)] == expected


def test_configs_side_by_side_share_one_seed_from_a_generator(rng):
    logits, twin = np.zeros(1000), copy.deepcopy(rng)
    drawn = {each.drawn for each in explain(logits, [None] * 3, seed=rng, stream=2, step=7)}
    assert drawn == {pydecode.sample(logits, seed=twin, stream=2, step=7)}


def test_without_a_seed_nothing_is_drawn_and_xtcs_chance_is_noted():
    found = explain(LOGITS, xtc_probability=0.5)
    assert found.drawn is None
    assert "XTC acts by chance" in str(found)
    assert "XTC" not in str(explain(LOGITS, xtc_probability=0.5, seed=0))


def test_listed_tokens_are_the_best_before_and_after_and_those_asked_for():
    found = explain(LOGITS, None, WORDS, top=1, logit_bias={3: 9}, tokens=[" e", 1])
    assert [token.text for token in found.tokens] == [" a", " b", " d", " e"]
    assert found.token(" c").rank == 3


def test_nan_under_the_mask_is_no_error():
    found = explain([np.nan, 1.0, 1.0], mask=[False, True, True])
    assert [token.after for token in found.tokens] == [0.5, 0.5, 0]


def test_a_bfloat16_tensor_is_read_as_sample_reads_it():
    torch = pytest.importorskip("torch")
    logits = torch.tensor([LOGITS], dtype=torch.bfloat16, requires_grad=True)
    assert str(explain(logits, top_p=0.9, seed=1)) == str(explain(LOGITS, top_p=0.9, seed=1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": [LOGITS] * 2}, ValueError, "choose one with row="),
        ({"logits": [LOGITS] * 2, "row": 2}, ValueError, "row must"),
        ({"logits": [[0.0], [np.nan]], "row": 1}, pydecode.LogitsError, "row 1 has a NaN"),
        ({"suppress_tokens": range(5)}, pydecode.LogitsError, "suppress_tokens"),
        ({"config": {"top_p": 0.9}}, TypeError, "Settings go by keyword"),
        ({"config": []}, TypeError, "config must be"),
        ({"tokenizer": "gpt2"}, TypeError, "decode method"),
        ({"top_q": 1}, TypeError, "top_[pkh]"),
        ({"top": -1}, ValueError, "top must"),
        ({"tokens": [5]}, ValueError, "token id in tokens"),
        ({"tokens": " z", "tokenizer": WORDS}, ValueError, "Pass its id"),
        ({"mirostat": 2, "generated": [1]}, ValueError, "Use a Sampler"),
        ({"config": Sampler(), "seed": 0}, ValueError, "has its own seed"),
        ({"config": Sampler(prompt=[[0], [1]])}, ValueError, "the Sampler has 2"),
        ({"config": Sampler(max_new_tokens=0)}, ValueError, "is finished"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        explain(**{"logits": LOGITS} | arguments)


def test_text_and_html_need_no_extra_and_a_plot_names_its_own():
    script = (
        "import sys; sys.modules.update(matplotlib=None, torch=None, transformers=None)\n"
        "import pydecode; found = pydecode.explain([1, 2]); found.to_html(); print(found)\n"
        "found.plot()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert b"73.1%" in result.stdout
    assert b'pip install ".[plot]"' in result.stderr
