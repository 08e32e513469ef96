"""The norms, inline functions and experts of recent families, through the core's kernels."""

import functools
import gc
import importlib
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional

from pydecode import _core, hf
from pydecode.hf._model import kernels
from pydecode.hf._model.twin import twin_of
from tests.hf.model.stepping import assert_rows_are_as_if_alone, threads
from tests.hf.tiny import VOCAB, tiny_model

DTYPES = ["float32", "bfloat16", "float16"]
# No size is a multiple of a vector, so that torch would take another path for a row's last values.
ODD = {"hidden_size": 44, "intermediate_size": 75, "head_dim": 10, "initializer_range": 0.2}
EXPERTS = {"num_experts": 7, "moe_intermediate_size": 21}
DELTA = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 3,
    "linear_key_head_dim": 9,
    "linear_value_head_dim": 11,
    "head_dim": 24,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": VOCAB,
    "final_logit_softcapping": 3.0,
    "enable_moe_block": True,
    "top_k_experts": 3,
}
LFM2 = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "hidden_size": 40}
FAMILIES = {
    "gemma2": {"final_logit_softcapping": 3.0},
    "gemma3_text": {},
    "gemma4_text": GEMMA4 | EXPERTS,
    "lfm2": LFM2 | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1},
    "mamba2": {"hidden_size": 45, "num_heads": 9, "n_groups": 3, "state_size": 7, "chunk_size": 8},
    "mixtral": {"num_local_experts": 5},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | EXPERTS | {"shared_expert_intermediate_size": 13},
    "qwen3_moe": EXPERTS
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 13},
}
IS_OLD = transformers.__version__.startswith("4.")


def with_noisy_weights(module):
    """Norms start as the identity, and routers as zeros, which would hide most mistakes."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return module


def family_model(model_type, dtype="float32", **changes):
    if model_type not in transformers.CONFIG_MAPPING or (IS_OLD and "gemma" not in model_type):
        pytest.skip("needs a newer transformers")
    model = tiny_model(model_type, **ODD | FAMILIES[model_type] | changes)
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model.set_experts_implementation("batched_mm")  # the default needs rows of whole vectors
    if obstacle := kernels.obstacle(model):
        pytest.skip(obstacle.cause)
    return with_noisy_weights(model).to(getattr(torch, dtype))


def logits_of(model, prompts):
    """Return each prompt's logits, and those after one more token."""
    stepped = hf.Model(model, runner="kernels")
    first = stepped.start(prompts).clone()
    second = stepped.advance(np.full(len(prompts), 7), np.arange(len(prompts)))
    return torch.stack([first, second], dim=1)


def count_calls(monkeypatch, name):
    calls, function = [], getattr(_core, name)
    monkeypatch.setattr(_core, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_prompts_logits_have_the_same_bits_in_any_batch_on_any_threads(model_type, dtype, rng):
    model = family_model(model_type, dtype)
    assert hf.which_runner(model, "kernels").name == "packed"
    prompts = [rng.integers(4, VOCAB, 1 + 7 * n % 45).tolist() for n in range(27)]
    with threads(3):  # the first call has so many tokens that torch shares them out
        expected = logits_of(model, prompts)
    assert expected.isfinite().all()
    with threads(1):
        for rows in ([0], [5], [26], [9, 3, 14, 2, 20]):
            assert torch.equal(logits_of(model, [prompts[row] for row in rows]), expected[rows])


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_kernels_do_all_norms_and_experts_and_give_the_models_logits(model_type):
    model = family_model(model_type)
    left = [
        name
        for name, module in model.named_modules()
        if ("RMSNorm" in type(module).__name__ or name.endswith(".experts"))
        and kernels.kernel_for(module) is None
    ]
    assert left == []
    assert_rows_are_as_if_alone(model, steps=[[0, 0, 2]], runner="kernels")


NORMS = {
    "zero-centred": ("gemma3", "Gemma3RMSNorm", {}),
    "plain": ("gemma4", "Gemma4RMSNorm", {}),
    "with no scale": ("gemma4", "Gemma4RMSNorm", {"with_scale": False}),
    "gated after": ("qwen3_next", "Qwen3NextRMSNormGated", {}),
    "gated before": ("mamba2", "Mamba2RMSNormGated", {"group_size": 15}),
}


def new_norm(name):
    folder, class_name, settings = NORMS[name]
    file = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    if not hasattr(file, class_name):
        pytest.skip("needs a newer transformers")
    torch.manual_seed(0)
    return with_noisy_weights(getattr(file, class_name)(45, eps=0.01, **settings))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NORMS)
@torch.inference_mode()
def test_a_norm_rounds_as_its_module_does(monkeypatch, name, dtype):
    norm = new_norm(name).to(getattr(torch, dtype))
    x, gate = torch.randn(2, 40, 90).to(getattr(torch, dtype))[..., ::2]
    inputs = (x, gate) if name.startswith("gated") else (x,)
    calls = count_calls(monkeypatch, "normalize")
    got, expected = kernels.kernel_for(norm)(*inputs), norm(*inputs)
    assert len(calls) == 1
    torch.testing.assert_close(got, expected)
    if dtype != "float32":  # one more or one less rounding would change a fifth of the values
        assert (got != expected).float().mean() < 0.01


@torch.inference_mode()
def test_a_gate_that_is_broadcast_is_left_to_torch():
    norm, x, gate = new_norm("gated after"), torch.randn(3, 45), torch.randn(45)
    assert torch.equal(kernels.kernel_for(norm)(x, gate), norm(x, gate))


@pytest.mark.parametrize("name", ["zero-centred", "plain"])
@torch.inference_mode()
def test_a_patch_of_a_norms_helper_acts(monkeypatch, name):
    norm, x = new_norm(name), torch.randn(3, 45)
    kernel, stock = kernels.kernel_for(norm), type(norm)._norm
    with monkeypatch.context() as patches:
        patches.setattr(type(norm), "_norm", functools.wraps(stock)(lambda *args: -stock(*args)))
        assert kernels.kernel_for(norm) is None
        assert torch.equal(kernel(x), norm(x))
    norm._norm = torch.neg
    assert kernels.kernel_for(norm) is None


def test_another_kind_of_norm_in_a_llama_is_not_fused_as_its_own():
    model = tiny_model("llama", hidden_size=45 * 4, head_dim=8)
    gemma = importlib.import_module("transformers.models.gemma2.modeling_gemma2")
    model.model.norm = gemma.Gemma2RMSNorm(45 * 4)
    assert not hf.Model(model)._route().arithmetic.fuses
    assert_rows_are_as_if_alone(model, steps=[])


def experts_of(model):
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_core_stands_in_for_each_stock_implementation_of_experts(monkeypatch, implementation):
    model = family_model("qwen3_moe", moe_intermediate_size=20)
    model.set_experts_implementation(implementation)
    calls = count_calls(monkeypatch, "mix_experts")
    assert_rows_are_as_if_alone(model, steps=[])
    assert calls


@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral"])  # whose shares are in float32
@torch.inference_mode()
def test_experts_round_as_transformers_default_does(model_type):
    model = family_model(model_type, "bfloat16")
    block, x = model.model.layers[0].mlp, torch.randn(60, 44).bfloat16()
    _, shares, choices = block.gate(x)
    got = kernels.kernel_for(block.experts)(x, choices, shares)
    assert (got != block.experts(x, choices, shares)).float().mean() < 0.02


def patch_gate(monkeypatch, experts):
    monkeypatch.setattr(type(experts), "_apply_gate", lambda _, both: both.chunk(2, dim=-1)[1])


def patch_implementation(monkeypatch, experts):
    registry = transformers.integrations.moe.ExpertsInterface._global_mapping
    stock = registry["batched_mm"]
    monkeypatch.setitem(registry, "batched_mm", lambda *args: -stock(*args))


def patch_activation(monkeypatch, experts):
    experts.act_fn = torch.nn.Mish()


@pytest.mark.parametrize("patch", [patch_gate, patch_implementation, patch_activation])
@torch.no_grad()
def test_a_patch_of_the_experts_acts_even_in_mid_call(monkeypatch, patch):
    model = family_model("qwen3_moe", num_hidden_layers=1)  # whose keys the patch leaves alone
    ids, stepped = torch.tensor([[5, 6, 7]]), hf.Model(model)
    before = model(ids).logits[:, -1]
    stepped.start([[5, 6]])
    patch(monkeypatch, experts_of(model))
    expected = model(ids).logits[:, -1]
    assert not torch.allclose(before, expected, atol=0.01)
    for logits in (
        stepped.advance(np.array([7]), np.array([0])),
        hf.Model(model).start(ids.tolist()),
    ):
        torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)


def test_experts_are_read_where_they_lie():
    model = family_model("qwen3_moe")
    experts, inputs = experts_of(model), (torch.randn(1, 44), torch.tensor([[2]]), torch.ones(1, 1))
    kernel = kernels.kernel_for(experts)
    before = kernel(*inputs)
    experts.down_proj.data[2] *= 2
    assert torch.equal(kernel(*inputs), 2 * before)


@pytest.mark.parametrize(
    ("owner", "name"), [(functional, "softplus"), (torch.Tensor, "sigmoid"), (torch, "sigmoid")]
)
def test_a_patch_of_an_inline_function_acts(monkeypatch, owner, name):
    model, stock = family_model("qwen3_5_text"), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda x: stock(x) / 2)
    assert_rows_are_as_if_alone(model, steps=[])


def test_no_other_thread_and_no_later_code_sees_the_inline_kernels(monkeypatch):
    model, seen, product = family_model("qwen3_moe"), [], _core.product

    def fail_in_the_router(x, linear, out, threads):
        if out.shape[-1] != EXPERTS["num_experts"]:
            return product(x, linear, out, threads)
        other = threading.Thread(target=lambda: seen.append(kernels.interception()))
        other.start()
        other.join()
        raise MemoryError

    stepped = hf.Model(model)
    stepped.start([[5]])
    monkeypatch.setattr(_core, "product", fail_in_the_router)
    with pytest.raises(MemoryError):
        stepped.start([[5]])
    assert seen == [None]
    assert kernels.interception() is None


def test_a_twin_with_inline_kernels_is_freed_without_a_collection():
    twin = twin_of(family_model("gemma2"), with_kernels=True)
    kernels.install_inline_kernels(twin)
    reference = weakref.ref(twin)
    gc.disable()
    try:
        del twin
        assert reference() is None
    finally:
        gc.enable()
