"""Models that accelerate has prepared for mixed precision, and other wrappers around `forward`."""

import functools
import pickle
from unittest import mock

import pytest
import torch

import pydecode
from pydecode import _core, hf
from pydecode._rows.sketch import SketchedLayer
from pydecode.hf._model import weight_sizes
from pydecode.hf._model.packed import CoarseCopy
from tests.hf.dropin.compare import assert_as_stock, ours, padded_batch, stock
from tests.hf.tiny import tiny_model
from tests.hf.trainers import own_accelerate_state, require_kernels, unwrapped_logits

accelerate = pytest.importorskip("accelerate")

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12, 13]]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    require_kernels(monkeypatch)


def prepared(model):
    with own_accelerate_state():
        return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def first_logits(model, runner=None):
    return hf.Model(model, runner=runner).start(PROMPTS).float()


@pytest.mark.parametrize(
    ("make", "runner"),
    [
        (lambda: tiny_model("llama").train(), "packed"),
        (lambda: tiny_model("llama").bfloat16(), "packed"),
        (lambda: tiny_model("gemma2"), "packed"),
        (lambda: with_lora(tiny_model("llama")), "packed"),
        (lambda: with_lora(tiny_model("llama").bfloat16()), "packed"),
        (lambda: tiny_model("bloom"), "padded"),
        (lambda: tiny_model("t5"), "padded"),
    ],
    ids=["fused", "bfloat16", "not fused", "LoRA", "LoRA on bfloat16", "padded", "T5"],
)
def test_with_the_kernels_a_prepared_model_has_the_bits_of_an_unprepared_one(make, runner):
    model = prepared(make())
    choice = hf.which_runner(model)
    assert (choice.name, choice.kernels) == (runner, _core.current_isa())
    assert first_logits(model).equal(first_logits(make()))
    assert ours(model).equal(ours(make()))


@pytest.mark.parametrize(
    "make", [lambda: tiny_model("llama"), lambda: with_lora(tiny_model("llama"))], ids=["", "LoRA"]
)
def test_where_torch_does_the_arithmetic_the_autocast_stays(make):
    model, control = prepared(make()), make()
    assert hf.which_runner(model, "torch").name == "packed"
    logits = first_logits(model, "torch")
    assert not torch.is_autocast_enabled("cpu")
    assert not logits.equal(first_logits(control, "torch"))
    with torch.autocast("cpu", torch.bfloat16):
        assert logits.equal(first_logits(control, "torch"))
    with torch.no_grad():
        own = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in PROMPTS])
    assert (logits - own).norm() < 0.05 * own.norm()


def test_matrix_units_for_the_autocast_go_to_torch_unless_the_kernels_are_asked_for(monkeypatch):
    model = prepared(tiny_model("llama"))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    choice = hf.which_runner(model)
    assert (choice.name, choice.kernels) == ("packed", "torch")
    assert "matrix units for torch.bfloat16" in choice.reason
    assert first_logits(model, "kernels").equal(first_logits(tiny_model("llama")))


def with_float32_head():
    model = tiny_model("llama").bfloat16()
    model.lm_head.float()
    return model


@pytest.mark.parametrize("make", [with_float32_head, lambda: tiny_model("llama").half()])
def test_weights_that_need_the_autocast_keep_it(make):
    model, control = prepared(make()), make()
    choice = hf.which_runner(model)
    assert (choice.name, choice.kernels) == ("packed", "torch")
    assert "need the autocast" in choice.reason
    logits = first_logits(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert logits.equal(first_logits(control))


def test_inputs_that_need_the_autocast_keep_it():
    model = prepared(tiny_model("llama").bfloat16())
    batch = padded_batch()
    embeddings = model.get_input_embeddings()(batch["input_ids"]).detach().float()
    assert_as_stock(model, inputs_embeds=embeddings, attention_mask=batch["attention_mask"])


def counting(model, calls):
    forward = model.forward

    @functools.wraps(forward)  # which also copies what marks the wrappers below it
    def counted(*args, **kwargs):
        calls.append(None)
        return forward(*args, **kwargs)

    model.forward = counted
    return model


@pytest.mark.parametrize("place", ["alone", "inside", "outside"])
def test_a_wrapper_that_changes_no_logit_still_sees_every_call(place):
    model, calls = tiny_model("llama"), []
    model = counting(prepared(model) if place == "outside" else model, calls)
    model = prepared(model) if place == "inside" else model
    assert "replaced forward" in hf.which_runner(model).reason
    ours(model, min_new_tokens=8)
    assert len(calls) == 8


def test_autocast_around_a_part_of_the_model_is_not_left_out():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.forward = torch.autocast("cpu")(mlp.forward)
    assert hf.which_runner(model).name == "padded"


def test_an_autocast_of_the_users_own_is_not_left_out():
    model = tiny_model("llama")
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert hf.Model(model).start(PROMPTS).dtype is torch.bfloat16


def test_the_forward_of_another_model_is_not_left_out():
    model, other = tiny_model("llama"), tiny_model("llama")
    other.lm_head.weight.data.neg_()
    model.forward = other.forward
    assert ours(model).equal(stock(other))


def test_a_model_that_accelerate_has_unwrapped_is_packed_and_pickles():
    model = tiny_model("llama")
    hf.patch(model, runner="packed")
    expected = stock(prepared(model))
    accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    for unwrapped in (model, pickle.loads(pickle.dumps(model))):
        assert stock(unwrapped).equal(expected)


@pytest.mark.parametrize("runner", ["auto", "torch"])
def test_a_call_leaves_the_wrappers_and_torchs_generator_as_they_were(runner):
    model = prepared(tiny_model("llama").train())
    forward, state = model.forward, torch.get_rng_state()
    ours(model, do_sample=True, seed=0, runner=runner)
    assert model.forward is forward
    assert torch.get_rng_state().equal(state)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize(
    ("runner", "options", "copier"),
    [
        ("auto", {}, (SketchedLayer, "__init__")),
        ("auto", {"draft": "self", "logprobs": "raw"}, (CoarseCopy, "make")),
        ("torch", {}, None),
    ],
    ids=["sketch", "self-draft", "autocast"],
)
def test_one_model_object_follows_a_fused_optimizer_from_call_to_call(
    runner, options, copier, monkeypatch
):
    """Neither a sketch, a self-draft nor autocast's copy of the weights may outlive a call."""
    monkeypatch.setattr(weight_sizes, "_STEP_OVERHEAD_BYTES", 0)  # so that a tiny model drafts
    if copier is not None:
        spy = mock.create_autospec(getattr(*copier), side_effect=getattr(*copier))
        monkeypatch.setattr(*copier, spy)
    model = prepared(tiny_model("llama", vocab_size=8192).train())
    stepped = hf.Model(model, runner=runner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    prompt, texts = PROMPTS[0], set()
    for _ in range(3):
        [[result]] = pydecode.generate(
            stepped, [prompt], max_new_tokens=30, temperature=0, **options
        )
        ids = torch.tensor([[*prompt, *result.tokens]])
        logits = unwrapped_logits(model, ids)[0, len(prompt) - 1 : -1]
        shortfall = logits.amax(dim=1) - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        assert shortfall.max() <= (0.3 if runner == "torch" else 1e-4)
        texts.add(tuple(result.tokens))

        optimizer.zero_grad()
        (-model(ids, labels=ids).loss).backward()  # makes this very text unlikely
        optimizer.step()
    assert len(texts) == 3
    assert copier is None or spy.call_count == 3
