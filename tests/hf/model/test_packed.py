"""The packed runner reads each distinct token once, within its budget, and changes no token."""

import copy
import pickle

import numpy as np
import pytest
import torch

import pydecode
from pydecode import evaluate, hf
from pydecode._engine.batch import RunningBatch
from pydecode.hf._model import packed, route
from tests import fresh_process
from tests.evaluate import runs
from tests.hf.dropin.compare import PAD, assert_as_stock, ours, padded_batch
from tests.hf.tiny import VOCAB, tiny_model, uncached_logits
from tests.hf.work import distinct, reads

SLOT_MIB = 2 * 2 * 2 * 8 * 4 / 2**20  # layers, keys and values, heads, their size, float32
SEARCHES = {
    "samples": {"num_return_sequences": 3, "top_p": 0.9, "repetition_penalty": 1.2},
    "state": {"mirostat": 2, "mirostat_tau": 2.0, "frequency_penalty": 0.5, "min_new_tokens": 3},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "drawn beams": {"num_beams": 2, "do_sample": True},
}


@pytest.fixture(scope="module")
def model():
    model = tiny_model("llama", max_position_embeddings=512)
    assert hf.which_runner(model).name == "packed"  # so the probe is over
    return model


def families(count=24):
    """Return shuffled prompts behind three long prefixes, one of them twice, and their limits."""
    random = np.random.default_rng(0)
    prefixes = random.integers(4, VOCAB, (3, 30)).tolist()
    own = (random.integers(4, VOCAB, random.integers(1, 9)).tolist() for _ in range(count - 1))
    prompts = [prefixes[random.integers(3)] + tail for tail in own]
    return [*prompts, prompts[0]], random.integers(1, 30, count).tolist()


def generate(model, *, runner=None, cache_mib=None, **options):
    prompts, limits = families()
    stepped = hf.Model(model, runner=runner, cache_mib=cache_mib)
    options |= {"seed": 1, "eos_token_id": 9, "logprobs": "raw"}
    return pydecode.generate(stepped, prompts, max_new_tokens=limits, **options)


def tokens(results):
    return [[one.tokens for one in own] for own in results]


@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_no_runner_or_batch_size_changes_a_token(model, search):
    expected = tokens(generate(model, runner="plain", **search))
    for runner, size in [
        ("packed", None),
        ("packed", 1),
        ("packed", 7),
        ("torch", 7),
        ("plain", 7),
    ]:
        assert tokens(generate(model, runner=runner, batch_size=size, **search)) == expected


def test_a_row_that_outlasts_all_others_adds_no_step_to_its_own(model):
    prompts, limits = [[token] for token in range(4, 12)], [3] * 7 + [30]
    hf.which_runner(model)  # so the probe is over
    with reads(model) as counts:
        pydecode.generate(hf.Model(model), prompts, max_new_tokens=limits, batch_size=2)
    assert len(counts) == 30


@pytest.mark.filterwarnings("ignore:cache_mib")
@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_a_budget_that_puts_rows_back_changes_nothing(model, search, monkeypatch):
    put_back, real = [], RunningBatch.preempt_youngest
    monkeypatch.setattr(RunningBatch, "preempt_youngest", lambda *a: put_back.append(1) or real(*a))
    monkeypatch.setattr("pydecode._engine.runners.held._HEADROOM", 1)
    expected = generate(model, batch_size=12, **search)
    assert not put_back
    for slots in (1, 60):
        found = generate(model, batch_size=12, cache_mib=slots * SLOT_MIB, **search)
        assert tokens(found) == tokens(expected)
        assert found == expected or hf.which_runner(model).kernels == "torch"
    assert len(put_back) > 3


def test_the_pool_keeps_to_the_budget_and_one_row_past_it_runs_with_a_warning(model, monkeypatch):
    sizes, empty = [], packed.CachePool._new_pool
    monkeypatch.setattr(
        packed.CachePool, "_new_pool", lambda *both: sizes.append(new := empty(*both)) or new
    )
    generate(model, cache_mib=100 * SLOT_MIB, num_return_sequences=2)
    assert max(pool.shape[1] for pool in sizes) == 100
    with pytest.warns(UserWarning, match="holds 20 tokens.* Raise cache_mib") as caught:
        generate(model, cache_mib=20 * SLOT_MIB)
    assert len(caught) == 1


def test_the_default_budget_follows_the_memory_that_the_process_may_use(model, monkeypatch):
    monkeypatch.setattr(route, "usable_memory", lambda: 2**20)
    assert hf.Model(model)._route().budget == 0.25 / SLOT_MIB


def test_a_row_that_ends_is_replaced_at_once(model):
    live = []
    generate(model, batch_size=5, mask_fn=lambda owners, sequences: live.append(set(owners)))
    last_joins = next(
        step for step in range(len(live)) if len(set().union(*live[: step + 1])) == 24
    )
    assert {len(rows) for rows in live[: last_joins + 1]} == {5}


def test_a_stream_in_batches_has_the_tokens_of_generate(model):
    prompts, limits = families()
    found = [[[], []] for _ in prompts]
    options = {"seed": 1, "eos_token_id": 9, "num_return_sequences": 2, "batch_size": 5}
    for event in pydecode.stream(hf.Model(model), prompts, max_new_tokens=limits, **options):
        found[event[0]][event.sample].append(event.token)
    assert found == tokens(generate(model, num_return_sequences=2))


def test_a_long_prompt_is_read_in_pieces(model, monkeypatch):
    monkeypatch.setitem(packed._MOST_TOKENS, "cpu", 16)
    prompt = np.random.default_rng(0).integers(4, VOCAB, 200).tolist()
    with reads(model) as counts:
        logits = hf.Model(model).start([prompt, prompt[:70], [*prompt[:99], 3]])
    assert (max(counts), sum(counts)) == (16, 201)
    expected = [uncached_logits(model, row, []) for row in (prompt, prompt[:70], [*prompt[:99], 3])]
    torch.testing.assert_close(logits, torch.stack(expected), atol=5e-4, rtol=1e-4)


class TestEachDistinctTokenIsReadOnce:
    @pytest.mark.parametrize("batch_size", [None, 1, 5])
    def test_in_generate(self, model, batch_size):
        with reads(model) as counts:
            results = generate(model, batch_size=batch_size, num_return_sequences=3)
        rows = zip(families()[0], results, strict=True)
        assert sum(counts) <= 1.05 * distinct(p + g.tokens[:-1] for p, own in rows for g in own)

    def test_in_a_beam_search(self, model):
        seen = []
        with reads(model) as counts:
            generate(model, batch_size=6, num_beams=3, mask_fn=lambda _, rows: seen.extend(rows))
        assert sum(counts) <= 1.05 * distinct(row.tolist() for row in seen)

    def test_in_a_run_of_several_configs_and_windows(self, tmp_path):
        model, tokenizer = runs.tiny_parts("llama", max_position_embeddings=512)
        hf.which_runner(model)
        prompts = [f"{'xyz'[n % 3] * 150} {n * 7919}" for n in range(80)]
        configs = {"cold": {"temperature": 0.7}, "hot": {"temperature": 1.5}}
        options = {"tokenizer": tokenizer, "batch_size": 2, "max_new_tokens": 4, "seed": 0}
        with reads(model) as counts:
            evaluate.run(prompts, model, tmp_path / "out", configs, **options)
        rows = (one["prompt_tokens"] + one["tokens"][:-1] for one in runs.read(tmp_path / "out"))
        assert sum(counts) <= 1.05 * distinct(rows)

    @pytest.mark.parametrize("batch_size", [1, 16])
    def test_in_scoring(self, model, batch_size):
        prompts = families()[0][:-1]
        choices = [[[5, 6, 7], [5, 6, 8, 9], [10], [11, 12]]] * len(prompts)
        with reads(model) as counts:
            evaluate.score(model, runs.tiny_parts()[1], prompts, choices, batch_size=batch_size)
        assert sum(counts) <= 1.05 * distinct(p + c[:-1] for p in prompts for c in choices[0])

    def test_in_a_patched_model_whose_rows_repeat(self, model):
        batch = {name: rows.repeat_interleave(4, 0) for name, rows in padded_batch().items()}
        with reads(model) as counts, hf.patch(model):
            output = model.generate(**batch, do_sample=True, max_new_tokens=5, eos_token_id=None)
        masks = torch.nn.functional.pad(batch["attention_mask"], (0, 4), value=1).bool()
        rows = [row[mask].tolist() for row, mask in zip(output[:, :-1], masks, strict=True)]
        assert sum(counts) == distinct(rows)


@pytest.mark.filterwarnings("ignore:cache_mib")
def test_a_full_cache_still_shares_prefixes(model):
    def read(prompts, slots, **options):
        with reads(model) as counts:
            stepped = hf.Model(model, cache_mib=slots * SLOT_MIB)
            pydecode.generate(stepped, prompts, max_new_tokens=3, seed=0, **options)
        return sum(counts)

    assert read([[5] * 300], 301, num_return_sequences=40) <= 300 + 40 * 2
    assert read([[5 + n % 2] * 100 + [n] for n in range(60)], 180) <= 200 + 60 * 3


def test_an_empty_prompt_is_named(model):
    with pytest.raises(ValueError, match="prompt 1 is empty"):
        pydecode.generate(hf.Model(model), [[5], [-1]], max_new_tokens=3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("slots", [36, 45])  # some texts do not fit, or all do
def test_scores_within_a_small_budget_are_the_same(model, slots):
    prompts, tokenizer = families()[0], runs.tiny_parts()[1]
    choices = [[[5, 6, 7], [5, 6, 8, 9], [10]]] * len(prompts)
    found = evaluate.score(model, tokenizer, prompts, choices, cache_mib=slots * SLOT_MIB)
    expected = evaluate.score(model, tokenizer, prompts, choices, runner="plain")
    for ours_, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        assert ours_.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_copy_of_a_model_in_mid_generation_goes_on_by_itself(model_type, clone):
    model = tiny_model(model_type)
    stepped = hf.Model(model)
    stepped.start([[5, 6, 7], [8]]).zero_()
    stepped.advance([9, 10, 11], [1, 0, 0]).zero_()
    found = clone(stepped).advance([12, 13], [2, 0])
    torch.testing.assert_close(found, stepped.advance([12, 13], [2, 0]))
    torch.testing.assert_close(found[1], uncached_logits(model, [8], [9, 13]), atol=5e-4, rtol=1e-4)


def test_a_subclass_that_changes_the_logits_is_obeyed(model):
    class Sevens(hf.Model):
        def advance(self, tokens, parents=None):
            logits = super().advance(tokens, parents)
            logits[:, 7] = 1000
            return logits

    [[result]] = pydecode.generate(Sevens(model), [[5]], max_new_tokens=4, batch_size=1)
    assert result.tokens[1:] == [7] * 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"return_dict_in_generate": True}, "takes or returns a cache"),
        ({"use_cache": False}, "which cache to use"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "on the left alone"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "on the left alone"),
        ({"position_ids": torch.tensor([[0, 1, 5, 6]])}, "position_ids of its own"),
    ],
)
def test_a_call_that_cannot_be_packed_runs_as_stock_or_says_why(model, arguments, reason):
    arguments = {"input_ids": torch.tensor([[5, PAD + 5, 7, 8]]), **arguments}
    assert_as_stock(model, **arguments)
    with pytest.raises(ValueError, match=f"{reason}. Leave out runner='packed'"):
        ours(model, runner="packed", **arguments)


MEMORY = """
import re, torch, pydecode, pydecode.hf
from tests.hf.tiny import tiny_model
sizes = {"num_hidden_layers": 8, "num_key_value_heads": 4, "head_dim": 64}
model = pydecode.hf.Model(tiny_model("llama", max_position_embeddings=8192, **sizes))
prompts = [np.random.default_rng(n).integers(4, 61, 20 if n else 7000) for n in range(%d)]
pydecode.generate(model, [[5, 6]], max_new_tokens=2)
def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kib("VmRSS")
pydecode.generate(model, prompts, max_new_tokens=8, seed=0)
print(kib("VmHWM") - before)
"""


@pytest.mark.slow
@fresh_process.linux_only
@fresh_process.needs_plain_malloc
def test_a_long_prompt_among_short_ones_takes_the_memory_that_it_takes_alone():
    alone, together = (int(fresh_process.run(MEMORY % count)[0]) for count in (1, 32))
    held = 7000 * 8 * 2 * 4 * 64 * 4 / 1024
    assert held < alone < 2 * held
    assert together < 1.2 * alone


@pytest.mark.filterwarnings("ignore:cache_mib")
@pytest.mark.parametrize("search", [{}, {"num_beams": 2}], ids=["samples", "beams"])
def test_the_two_models_of_a_contrast_keep_within_one_budget(search, monkeypatch):
    pool_slots, held_tokens = {}, []
    begin = packed.CachePool.begin

    def note_slots(pool, packed_input):
        pool_slots[pool] = max(pool_slots.get(pool, 0), packed_input.slots.max() + 1)
        return begin(pool, packed_input)

    def watch(prompts, sequences):
        held_tokens.append(distinct(sequence.tolist() for sequence in sequences))

    call = {"max_new_tokens": 12, "min_new_tokens": 12, "seed": 0, "logprobs": "raw", **search}
    call["prompts"] = [letter * 6 for letter in "abcdefghijkl"]
    tokenizer = runs.tiny_parts()[1]
    contrast = pydecode.Contrastive(
        runs.tiny_parts("llama")[0], runs.tiny_parts("llama", rms_norm_eps=0.1)[0]
    )
    expected = hf.complete(contrast, tokenizer, **call)
    monkeypatch.setattr(packed.CachePool, "begin", note_slots)
    found = hf.complete(contrast, tokenizer, mask_fn=watch, cache_mib=140 * SLOT_MIB, **call)
    assert tokens(found) == tokens(expected)
    assert 35 < max(held_tokens) <= 70
    assert len(pool_slots) == 2
    assert sum(pool_slots.values()) <= 140
