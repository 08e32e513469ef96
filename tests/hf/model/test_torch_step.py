"""The packed runner's step in torch, which is what a GPU runs: its launches, copies and memory."""

import collections
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pydecode import hf
from pydecode._engine.runners.fixed_batch import FixedBatch
from pydecode.hf._model import agreement
from pydecode.hf._model.torch_attention import choice, padded
from tests.hf.dropin.compare import VERSION
from tests.hf.model.stepping import assert_runners_give_uncached_logits
from tests.hf.tiny import PECULIAR, VOCAB, tiny_model

LENGTHS = [1, 3, 7, 15, 30, 60, 120, 250, 400, 600, 900, 1500]
# In older releases, the operations of gpt-oss follow the number of experts that its tokens choose.
NEW = ["qwen3_5_text", "gemma4_text", "lfm2", "gpt_oss"] if VERSION >= (5, 27) else []
STEPPED = ["llama", "qwen3", "gpt2", "mistral", "gemma3_text", *NEW]


class Operations(TorchDispatchMode):
    """Notes torch's operations, each with its arguments and its result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True  # transformers asks whether the mask is full
        with self:  # in inference mode, a composite operation arrives whole
            result = function.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, result))
        return result

    def launches(self):
        return [call for call in self.calls if not call[0].is_view]

    def tensors(self):
        return [result for _, _, result in self.calls if isinstance(result, torch.Tensor)]


def deeper(model_type, times):
    """Return a tiny model with its pattern of layers so many times."""
    usual = PECULIAR.get(model_type, {})
    settings = {"num_hidden_layers": usual.get("num_hidden_layers", 2) * times}
    for name in ("layer_types", "num_kv_shared_layers"):
        if name in usual:
            settings[name] = usual[name] * times
    return tiny_model(model_type, max_position_embeddings=2048, **settings)


def prompts():
    return [np.random.default_rng(n).integers(4, VOCAB, n) for n in LENGTHS]


def our_step(model):
    stepped = hf.Model(model, runner="torch")
    stepped.start(prompts())
    stepped.advance([5] * 12)
    with Operations() as operations:
        stepped.advance([6] * 12)
    return operations


@torch.no_grad()
def stock_step(model):
    mask = torch.tensor([[0] * (40 - n) + [1] * n for n in range(5, 41, 3)])
    output = model(mask[:, :-1] * 5, attention_mask=mask[:, :-1], use_cache=True)
    name = "cache" if "cache" in output else "past_key_values"
    inputs = {name: output[name], "position_ids": mask.sum(1, keepdim=True) - 1}
    with Operations() as operations:
        model(mask[:, -1:] * 6, attention_mask=mask, **inputs)
    return operations


@pytest.mark.parametrize("model_type", STEPPED)
def test_a_layer_makes_about_stocks_operations_and_one_call_of_attention(model_type):
    shallow, deep = deeper(model_type, 1), deeper(model_type, 2)
    per_pattern = {}
    for step in (our_step, stock_step):
        few, many = (
            collections.Counter(call[0] for call in step(model).launches())
            for model in (shallow, deep)
        )
        per_pattern[step] = many - few
    ours, stock = per_pattern[our_step], per_pattern[stock_step]
    assert 0 < ours.total() <= 1.25 * stock.total(), ours - stock

    layer_types = getattr(shallow.config, "layer_types", None) or ["attention"] * 2
    attending = sum(kind not in ("conv", "linear_attention") for kind in layer_types)
    if model_type == "gpt_oss":  # its sinks need the scores themselves, and its router a softmax
        assert ours[torch.ops.aten._softmax.default] == 2 * attending
    else:
        assert sum(n for op, n in ours.items() if "scaled_dot_product" in str(op)) == attending


@pytest.mark.skipif(VERSION < (5, 27), reason="older releases' RoPE does not run on meta")
@pytest.mark.parametrize("model_type", [name for name in STEPPED if name != "gpt_oss"])
def test_a_step_makes_at_most_three_copies_to_the_device(model_type):
    """The meta device stands in for a GPU."""
    model = deeper(model_type, 2)
    route = hf.Model(model, runner="torch")._route()
    model.to("meta")
    batch = FixedBatch(route.packed_runner(route.budget))
    batch._runner.model.refresh = lambda: False
    with Operations():
        batch.start(prompts())
    with Operations() as operations:
        batch.advance(np.full(12, 5), np.arange(12))

    def reads_the_host(arguments):
        leaves = torch.utils._pytree.tree_leaves(arguments)
        return any(isinstance(one, torch.Tensor) and one.is_cpu and one.ndim for one in leaves)

    copies = [
        function
        for function, arguments, result in operations.calls
        if getattr(result, "is_meta", False) and reads_the_host(arguments)
    ]
    assert 2 <= len(copies) <= 3, copies


def test_short_rows_are_not_padded_to_a_far_longer_one(monkeypatch):
    monkeypatch.setattr(padded, "_FREE_PADDING", 500)
    model = deeper("llama", 1)
    gathered = [one.shape[1] for one in our_step(model).tensors() if one.shape[::2] == (2, 8)]
    assert 1500 < max(gathered) < 2 * sum(LENGTHS) + 500
    assert_runners_give_uncached_logits(model, ["torch"], [[5] * 900, [6], [7] * 40], [[0, 1, 2]])


def test_a_cpu_that_gets_torch_unasked_pads_little():
    stepped = hf.Model(deeper("llama", 1).double())
    with pytest.warns(UserWarning, match="float64"):
        stepped.start(prompts())
    with Operations() as operations:
        stepped.advance([6] * 12)
    gathered = [
        call[1][2] for call in operations.calls if call[0] is torch.ops.aten.index_select.out
    ]
    assert (
        sum(LENGTHS) < sum(map(len, gathered)) / 4 < 2.5 * sum(LENGTHS)
    )  # in 2 layers, twice each


def test_a_prefix_is_gathered_for_a_few_of_its_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(padded, "MOST_GATHERED", 1000)
    model = deeper("llama", 1)
    stepped = hf.Model(model, runner="torch")
    stepped.start([[5] * 300])
    with Operations() as operations:
        stepped.advance(range(4, 44), [0] * 40)
    assert (
        900 < max(one.shape[1] for one in operations.tensors() if one.shape[::2] == (2, 8)) < 1000
    )
    assert_runners_give_uncached_logits(model, ["torch"], [[5] * 300], [[0] * 7])


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "llama"])
def test_caps_and_sinks_score_a_prompt_a_few_queries_at_a_time(model_type, monkeypatch):
    model = tiny_model(model_type, max_position_embeddings=512, attn_implementation="eager")
    prompt = np.random.default_rng(0).integers(4, VOCAB, 400).tolist()
    hf.which_runner(model, "torch")
    monkeypatch.setattr(padded, "_MOST_SCORES", 2**15)
    with Operations() as operations:
        hf.Model(model, runner="torch").start([prompt])
    assert max(one.numel() for one in operations.tensors()) == 400 * 400  # the mask of all heads
    assert_runners_give_uncached_logits(model, ["torch"], [prompt], [[0]])


def flash(queries, keys, values, query_bounds, key_bounds, most_queries, most_keys, **options):
    """Do what torch documents for its `varlen_attn`, where the last query sees the last key."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    left, right = options["window_size"]
    outputs = []
    for q, k, v in zip(
        queries.split(query_bounds.diff().tolist()),
        *(one.split(key_bounds.diff().tolist()) for one in (keys, values)),
        strict=True,
    ):
        visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(flash.shift(q, k) + right)
        if left >= 0:
            visible = visible.triu(flash.shift(q, k) - left)
        out = torch.nn.functional.scaled_dot_product_attention(
            *(one.transpose(0, 1) for one in (q, k, v)),
            visible,
            scale=options["scale"],
            enable_gqa=options["enable_gqa"],
        )
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("aligns_the_ends", [True, False])
def test_variable_length_attention_is_used_where_it_proves_right(aligns_the_ends, monkeypatch):
    module = types.SimpleNamespace(varlen_attn=flash)
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", module)
    monkeypatch.setattr(choice, "_has_varlen_attention", choice._has_varlen_attention.__wrapped__)
    flash.shift = lambda q, k: (len(k) - len(q)) * aligns_the_ends
    plans = []
    monkeypatch.setattr(choice.TorchAttention, "__init__", noting(plans))
    assert_runners_give_uncached_logits(tiny_model("gemma3_text"), ["torch"])
    used = {type(plan).__name__ for of_call in plans for plan in of_call.values()}
    assert used == {"VarlenPlan" if aligns_the_ends else "PaddedPlan"}


def noting(plans, start=choice.TorchAttention.__init__):
    def noted(attention, packed, **options):
        start(attention, packed, **options)
        plans.append(attention._plans)

    return noted


def test_the_probe_needs_no_float64():
    with Operations() as operations:
        assert hf.which_runner(tiny_model("llama"), "torch").name == "packed"
    assert torch.float64 not in {one.dtype for one in operations.tensors()}


def test_the_probe_allows_for_tf32(monkeypatch):
    def in_tf32(values):
        return (values.view(torch.int32) & -(2**13)).view(torch.float32)

    def logits(rounded):
        torch.manual_seed(0)
        states = torch.randn(5, 64)
        for _ in range(8):
            states = rounded(states) @ rounded(torch.randn(64, 64) / 8)
        return states

    exact, rough = logits(lambda values: values), logits(in_tf32)
    assert not agreement.agree_up_to_rounding(rough, exact, torch.float32)
    epsilon = agreement._epsilon
    monkeypatch.setattr(
        agreement, "_epsilon", lambda dtype, _: epsilon(dtype, torch.device("cuda"))
    )
    assert agreement.agree_up_to_rounding(rough, exact, torch.float32)
    assert not agreement.agree_up_to_rounding(rough.roll(1, 0), exact, torch.float32)
