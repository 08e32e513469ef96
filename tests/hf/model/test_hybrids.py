"""Models whose tokens also meet in convolutions, recurrences, or keys that layers share."""

import numpy as np
import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from pydecode._engine.batch import RunningBatch
from pydecode.hf._model import packed, probe, weight_sizes
from pydecode.hf._model.cache_pool import CachePool
from pydecode.hf._model.kernels import LinearKernel, inline, own_mode
from pydecode.hf._model.loading import load_pretrained
from tests.evaluate import runs
from tests.hf.dropin.compare import VERSION, assert_same, ours, padded_batch, stock
from tests.hf.every_type import tiny_config
from tests.hf.model.stepping import assert_runners_give_uncached_logits
from tests.hf.model.test_packed import families
from tests.hf.model.test_same_bits import assert_same_bits
from tests.hf.tiny import VOCAB, tiny_model
from tests.hf.work import distinct, reads

pytestmark = pytest.mark.skipif(VERSION < (5, 27), reason="older releases lack these models")
HYBRIDS = ["qwen3_5_text", "gemma4_text", "lfm2", "mamba2"]
RECURRENT = ["qwen3_5_text", "lfm2"]


def packed_model(model_type, **settings):
    model = tiny_model(model_type, max_position_embeddings=512, **settings)
    with torch.no_grad():  # a state that lasts, so that a wrong one shows
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.fill_(-3)
    assert hf.which_runner(model, "packed").name == "packed"
    return model


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request):
    return packed_model(request.param)


def generate(model, cache_mib=None, runner=None, **options):
    prompts, limits = families(12)
    options |= {"seed": 1, "eos_token_id": 9, "logprobs": "raw"}
    stepped = hf.Model(model, runner=runner, cache_mib=cache_mib)
    return pydecode.generate(stepped, prompts, max_new_tokens=limits, **options)


def needs_kernels(model):
    if (choice := hf.which_runner(model)).kernels == "torch":
        pytest.skip(choice.reason)


def mib_for(model, rows, length):
    layout = hf.Model(model)._route()._layout
    return layout.bytes_of((rows * length, rows * length, rows)) / 2**20


def test_rows_have_their_own_logits_past_windows_and_chunks(model, monkeypatch):
    monkeypatch.setitem(packed._MOST_TOKENS, "cpu", 90)
    long = np.random.default_rng(0).integers(4, VOCAB, 150).tolist()
    assert_runners_give_uncached_logits(model, [None, "torch"], [long, [12], [*long[:70], 5, 6]])


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_the_stand_in_gives_the_stock_tokens(model, search):
    assert_same(ours(model, runner="packed", **search), stock(model, **search))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", HYBRIDS[:3])
def test_the_same_bits_in_any_batch(model_type, dtype, tmp_path):
    model, tokenizer = runs.tiny_parts(model_type, max_position_embeddings=512)
    assert_same_bits(model.to(getattr(torch, dtype)), tokenizer, tmp_path, 6)


@pytest.mark.filterwarnings("ignore:cache_mib")
@pytest.mark.parametrize("search", [{"num_return_sequences": 2}, {"num_beams": 2}])
@pytest.mark.parametrize("model_type", HYBRIDS[:3])
def test_the_same_bits_after_going_back_to_the_queue(model_type, search, monkeypatch):
    # With so small a state, the rows' keys soon outgrow the room that a further row would take.
    small_state = {"linear_key_head_dim": 2, "linear_value_head_dim": 2}
    model = packed_model(model_type, **(small_state if model_type == "qwen3_5_text" else {}))
    needs_kernels(model)
    expected = generate(model, **search)
    put_back, real = [], RunningBatch.preempt_youngest
    monkeypatch.setattr(RunningBatch, "preempt_youngest", lambda *a: put_back.append(1) or real(*a))
    monkeypatch.setattr("pydecode._engine.runners.held._HEADROOM", 0)
    for rows, length in ((7, 12), (10, 8)):
        assert generate(model, mib_for(model, rows, length), **search) == expected
    assert put_back


@pytest.mark.parametrize("draft", ["lookup", "self", "model"])
def test_drafts_change_no_token(model, draft, free_drafts, monkeypatch):
    needs_kernels(model)
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    call = {"prompts": [[5, 6, 7] * 8, [8, 9] * 4], "max_new_tokens": 60, "temperature": 0.5}
    call |= {"seed": 0, "logit_bias": {5: 4.0, 6: 4.0}, "logprobs": "raw"}
    expected = pydecode.generate(hf.Model(model), **call)
    other = hf.Model(packed_model(model.config.model_type, initializer_range=0.1))
    found = pydecode.generate(hf.Model(model), draft=other if draft == "model" else draft, **call)
    assert found == expected
    assert 0 < free_drafts.accepted < sum(free_drafts.drafted)  # so some were wrong


def test_an_exact_copy_goes_on_from_the_right_state(model, free_drafts, monkeypatch):
    needs_kernels(model)
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)
    monkeypatch.setattr(LinearKernel, "coarse", lambda kernel: kernel)
    pydecode.generate(hf.Model(model), [[5, 6, 7]], max_new_tokens=60, draft="self", seed=0)
    drafted = sum(free_drafts.drafted[free_drafts.copied_at :])
    assert free_drafts.accepted - free_drafts.accepted_before_copy == drafted > 30


@pytest.mark.parametrize("batch_size", [None, 1, 5])
def test_each_distinct_token_is_read_once(model, batch_size):
    with reads(model) as counts:
        results = generate(model, batch_size=batch_size, num_return_sequences=2)
    rows = zip(families(12)[0], results, strict=True)
    assert sum(counts) <= 1.05 * distinct(p + g.tokens[:-1] for p, own in rows for g in own)


@pytest.mark.parametrize(("runner", "cache_mib"), [(None, None), ("torch", None), (None, 1e-4)])
def test_scores_are_the_models_own(model, runner, cache_mib):
    prompts, tokenizer = families(8)[0][:-1], runs.tiny_parts()[1]
    choices = [[[5, 6, 7], [5, 6, 8, 9], [10]]] * len(prompts)
    options = {"batch_size": 2, "runner": runner, "cache_mib": cache_mib}
    hf.which_runner(model, runner)  # so the probe is over
    with reads(model) as counts:
        found = evaluate.score(model, tokenizer, prompts, choices, **options)
    assert cache_mib or sum(counts) <= 1.05 * distinct(
        p + c[:-1] for p in prompts for c in choices[0]
    )
    for prompt, scores in zip(prompts, found, strict=True):
        for choice, score in zip(choices[0], scores, strict=True):
            logits = model(torch.tensor([prompt + choice])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1)[range(len(choice)), choice]
            assert score.logprobs == pytest.approx(expected.tolist(), abs=5e-4)


@pytest.fixture
def held_bytes(monkeypatch):
    """Give a list that gets the size of all pools, after each time that they grow."""
    sizes, begin = [], CachePool.begin

    def watched(pool, packed_input):
        begin(pool, packed_input)
        tensors = [*pool.states.sites.values()]
        tensors += [one for pools in pool.layers.values() for one in (pools.keys, pools.values)]
        sizes.append(sum(tensor.nbytes for tensor in tensors))

    monkeypatch.setattr(CachePool, "begin", watched)
    return sizes


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("runner", [None, "torch"])
def test_all_pools_together_keep_within_cache_mib(model, runner, held_bytes):
    """Many short rows need states, and then a few long ones need the same memory for keys."""
    cache_mib = mib_for(model, rows=8, length=40)
    prompts = [[4, token] for token in range(4, 44)] + [[token] * 200 for token in (50, 51)]
    stepped = hf.Model(model, runner=runner, cache_mib=cache_mib)
    pydecode.generate(stepped, prompts, max_new_tokens=10, seed=0)
    assert 0.5 < max(held_bytes) / (cache_mib * 2**20) <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_gaps_that_a_long_row_leaves_count_too(model, draft, held_bytes, free_drafts):
    """The short rows' slots lie past the long one's, so that pool cannot shrink when it ends."""
    cache_mib = mib_for(model, rows=5, length=90)
    prompts = [[4] * 380, *([token] * 6 for token in range(5, 17))]
    call = {"max_new_tokens": [3] + [20] * 12, "seed": 0, "logit_bias": {5: 9.0}}
    pydecode.generate(hf.Model(model, cache_mib=cache_mib), prompts, draft=draft, **call)
    assert max(held_bytes) <= cache_mib * 2**20


@pytest.mark.parametrize("model_type", RECURRENT)
def test_a_budget_below_one_state_warns_of_the_state(model_type):
    with pytest.warns(UserWarning, match=r"must hold a state of .* MiB for each row"):
        generate(packed_model(model_type), cache_mib=1e-4)


@pytest.mark.parametrize("runner", [None, "torch"])
@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])  # the first is fused
def test_a_window_frees_the_keys_that_it_cannot_see(model_type, runner, held_bytes, monkeypatch):
    monkeypatch.setitem(packed._MOST_TOKENS, "cpu", 16)
    model = tiny_model(model_type, max_position_embeddings=4096)
    long = np.random.default_rng(0).integers(4, VOCAB, 1500).tolist()
    stepped = hf.Model(model, runner=runner)
    stepped.start([long])
    found = stepped.advance([7])[0]
    pools = stepped._batch._batch._runner.model.pool.layers.values()
    assert min(layer.keys.shape[1] for layer in pools) < 300
    expected = model(torch.tensor([[*long, 7]])).logits[0, -1]
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)


def test_a_window_that_widens_in_mid_call_is_refused():
    model = packed_model("mistral")
    stepped = hf.Model(model)
    stepped.start([list(range(4, 30))])
    model.config.sliding_window = 20
    with pytest.raises(RuntimeError, match="takes in keys that have been freed"):
        stepped.advance([5])


def test_layers_that_share_keys_hold_none_and_read_only_the_wanted_tokens():
    model = packed_model("gemma4_text")
    unshared = packed_model("gemma4_text", num_kv_shared_layers=0)
    shared_bytes, unshared_bytes = (mib_for(one, rows=1, length=1) for one in (model, unshared))
    assert 2 * shared_bytes == unshared_bytes

    widths, last_weight = [], model.model.layers[-1].mlp.up_proj.weight

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is last_weight:
                widths.append(args[0].shape[1])
            return function(*args, **(kwargs or {}))

    with Watch():
        hf.Model(model, runner="packed").start([list(range(4, 30)), [5, 6, 7]])
    assert widths[-1] == 2


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4", "gemma4_unified", "lfm2_vl"])
def test_the_text_side_of_a_multimodal_checkpoint_is_packed(model_type, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(tiny_config(model_type)).eval()
    assert_runners_give_uncached_logits(model, ["packed"])
    inputs = padded_batch()
    if model_type != "lfm2_vl":  # as their processors give it
        inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_same(ours(model, runner="packed", **inputs), stock(model, **inputs))

    for part in (model, runs.tiny_parts()[1]):
        part.save_pretrained(tmp_path)
    assert hf.which_runner(load_pretrained(str(tmp_path))[0]).name == "packed"


@pytest.mark.parametrize("mishap", ["loses the mode", "brings it back late"])
def test_an_interrupt_among_torchs_function_modes_harms_no_later_call(mishap, monkeypatch):
    model = packed_model("lfm2")
    needs_kernels(model)
    expected = hf.Model(model).start([[5, 6, 7]])

    def interrupted(mode, turn_on=own_mode.turn_on):
        turn_on(mode)
        if mishap == "loses the mode":
            mode.__exit__(None, None, None)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(own_mode, "turn_on", interrupted)
        with pytest.raises(KeyboardInterrupt):
            hf.Model(model).start([[5, 6, 7]])
    assert not torch.overrides.has_torch_function((expected,))
    if mishap == "brings it back late":
        inline._MODE.__enter__()
    assert hf.which_runner(model).kernels != "torch"
    assert hf.Model(model).start([[5, 6, 7]]).equal(expected)


@pytest.mark.parametrize("runner", [None, "torch"])
@pytest.mark.parametrize("model_type", [*HYBRIDS, "granitemoehybrid"])  # the last has no positions
def test_rounding_in_half_precision_does_not_fail_the_probe(model_type, runner):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type), dtype="bfloat16")
    assert hf.which_runner(model.eval(), runner).name == "packed"


@pytest.mark.parametrize(
    ("offset", "error", "is_packed"), [(0, 0.2, False), (10, 0.2, True), (40, 0.7, False)]
)
def test_the_probe_allows_for_a_model_that_magnifies_rounding(
    offset, error, is_packed, monkeypatch
):
    """A layer norm takes the embeddings' offset away, and leaves the rounding that it caused."""

    def rounded_otherwise(*arguments, stock_logits=probe._stock_logits):
        logits = stock_logits(*arguments)
        return logits + error * logits.std() * torch.randn_like(logits)

    model = tiny_model("gpt_neox")
    model.get_input_embeddings().weight.data += offset
    monkeypatch.setattr(probe, "_stock_logits", rounded_otherwise)
    assert (hf.which_runner(model.bfloat16()).name == "packed") == is_packed
