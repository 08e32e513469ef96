"""After any change of the model, an engine gives what a new one gives."""

import pytest
import torch

from pydecode import hf
from tests.hf import changes, tiny
from tests.hf.engine.parts import SAMPLED, SECONDS, TOKENIZER, busy, model_of, needs_same_bits
from tests.hf.model.test_changing_models import adapted, applied, wide

PROMPT = "The start of a text, which is in the cache"
pytestmark = pytest.mark.filterwarnings("ignore::pydecode.SlowRunnerWarning")


def results(engine):
    """Make a call that reports, one that may have a sketch, a stream and a score."""
    return (
        engine.complete(PROMPT, **SAMPLED),
        engine.complete(PROMPT, max_new_tokens=20)[0][0].tokens,
        list(engine.stream_text(PROMPT, max_new_tokens=5)),
        engine.score(PROMPT, " and its end"),
    )


def assert_follows(model, change):
    needs_same_bits(model)
    with hf.Engine(model, TOKENIZER) as engine:
        before = results(engine)
        applied(change, model)
        after = results(engine)
    with hf.Engine(model, TOKENIZER) as new:
        assert after == results(new) != before


def fused_step(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()


def one_embedding(model):
    model.get_input_embeddings().weight.data[TOKENIZER.encode("w")[0]] += 1


def swap_two_embeddings(model):
    table, [first, second] = model.get_input_embeddings().weight.data, TOKENIZER.encode("wh")
    table[[first, second]] = table[[second, first]]


def negate_a_column(model):
    model.model.layers[0].self_attn.k_proj.weight.detach().numpy()[:, 1] *= -1


def add_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 3)


OTHER_CHANGES = {
    "fused optimizer": fused_step,
    "one embedding": one_embedding,
    "two embeddings swapped": swap_two_embeddings,
    "a column negated in NumPy": negate_a_column,
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    "a hook": add_a_hook,
    "the dtype": lambda model: model.to(torch.bfloat16),
    "the generation config": lambda model: setattr(
        model.generation_config, "repetition_penalty", 5.0
    ),
}
ALL_CHANGES = changes.TO_TENSORS | OTHER_CHANGES


@pytest.mark.parametrize("change", ALL_CHANGES.values(), ids=ALL_CHANGES)
def test_a_change_between_calls(change):
    assert_follows(wide(max_position_embeddings=512), change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("change", [fused_step, one_embedding])
def test_a_change_on_a_gpu(change):
    model = model_of().cuda()
    with hf.Engine(model, TOKENIZER) as engine:
        [before] = engine.score(PROMPT, " and its end")
        applied(change, model)
        [after] = engine.score(PROMPT, " and its end")
    with hf.Engine(model, TOKENIZER) as new:
        assert after == new.score(PROMPT, " and its end")[0] != before


def test_a_change_of_a_list_in_the_config():
    def change(model):
        model.config.layer_types[0] = "full_attention"

    assert_follows(model_of("gemma3_text"), change)


def rescale(model):
    for module in model.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(3)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.disable_adapter_layers(),
        rescale,
    ],
    ids=["switched", "disabled", "scaled"],
)
def test_a_change_of_the_adapter(change, monkeypatch):
    monkeypatch.setitem(tiny.SIZES, "max_position_embeddings", 512)
    model = adapted("qwen3", target_modules=["k_proj", "v_proj"])
    model.add_adapter("other", model.peft_config["default"])
    assert_follows(model.eval(), change)


@pytest.mark.parametrize("change", [fused_step, add_a_hook])
@pytest.mark.parametrize("kind", ["complete", "stream", "score"])
def test_a_change_while_another_call_runs(change, kind):
    def call(engine):
        if kind == "stream":
            return list(engine.stream_text(PROMPT, max_new_tokens=12))
        return (
            engine.score(PROMPT, " end") if kind == "score" else engine.complete(PROMPT, **SAMPLED)
        )

    model = model_of()
    needs_same_bits(model)
    with hf.Engine(model, TOKENIZER) as engine:
        before = call(engine)
        with busy(engine):
            applied(change, model)
            after = call(engine)
    with hf.Engine(model, TOKENIZER) as new:
        assert after == call(new) != before


def test_a_change_in_mid_call_that_is_undone_after_it():
    model = model_of()
    needs_same_bits(model)
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    original = weight.clone()
    with hf.Engine(model, TOKENIZER) as engine:
        [[reply]] = engine.complete(PROMPT, on_token=lambda _: weight.add_(0.1), **SAMPLED)
        weight.copy_(original)
        after = engine.score(PROMPT + reply.text, " end")
    with hf.Engine(model, TOKENIZER) as new:
        assert after == new.score(PROMPT + reply.text, " end")


def test_a_change_during_a_call_that_is_cancelled():
    model = model_of()
    weight = model.model.layers[0].self_attn.v_proj.weight.data
    original = weight.clone()
    with hf.Engine(model, TOKENIZER) as engine:
        with busy(engine):
            weight.add_(0.1)
        assert engine._shared._has_no_thread.wait(SECONDS)
        weight.copy_(original)
        engine.complete("Wait on", max_new_tokens=1)
    assert engine.tokens_reused == 0


def test_a_forward_and_backward_pass_cost_no_cache():
    model = model_of()
    with hf.Engine(model, TOKENIZER) as engine:
        engine.complete(PROMPT, max_new_tokens=1)
        model.train()(torch.tensor([[5, 6]])).logits.sum().backward()
        model.eval()
        engine.complete(PROMPT + "!", max_new_tokens=1)
    assert engine.tokens_reused == len(PROMPT)
