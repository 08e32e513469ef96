"""A patched model in TRL's own GRPOTrainer, with that trainer's defaults."""

import copy
import types

import pytest
import torch
import transformers

from pydecode import _core, hf
from pydecode.hf._model import probe
from tests.hf.dropin.compare import ours, stock, tiny_tokenizer
from tests.hf.tiny import tiny_model
from tests.hf.trainers import own_accelerate_state, require_kernels, unwrapped_logits

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
datasets = pytest.importorskip("datasets", exc_type=ImportError)  # as beside an old transformers
try:
    GRPOTrainer = trl.GRPOTrainer
except RuntimeError:  # which is how TRL reports a failed import
    pytest.skip("TRL does not import with this transformers", allow_module_level=True)

STEPS = 3
PROMPTS = ["abc", "Hello"]


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    require_kernels(monkeypatch)


def train(model, folder, *, watch=lambda prompts, completions: None, adapter=None, **arguments):
    """Train for a few large steps. `watch` gets each round's token ids, before its update."""
    tokenizer = tiny_tokenizer()

    def reward(prompts, completion_ids, **_):
        watch(tokenizer(prompts).input_ids, completion_ids)
        return [float(sum(ids)) for ids in completion_ids]

    prompts = datasets.Dataset.from_dict({"prompt": PROMPTS})
    arguments = {"max_steps": STEPS, "save_strategy": "no", "learning_rate": 0.1} | arguments
    with own_accelerate_state():
        config = trl.GRPOConfig(str(folder), use_cpu=True, max_completion_length=24, **arguments)
        assert (config.num_generations, config.gradient_checkpointing) == (8, True)
        assert config.bf16 == arguments.get("bf16", True)
        assert "fused" in config.optim  # whose writes torch does not count
        trainer = GRPOTrainer(
            model, reward, config, prompts, prompts, processing_class=tokenizer, peft_config=adapter
        )
        trainer.train()
    return trainer


def worst_rank(model, prompts, completions):
    """Return how many tokens were likelier than one that was drawn, at most, in float32."""
    ranks = []
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = unwrapped_logits(model, [prompt + completion])[0, len(prompt) - 1 : -1]
        drawn = logits.gather(1, torch.tensor(completion)[:, None])
        ranks += (logits > drawn + 1e-4).sum(dim=1).tolist()
    return max(ranks)


@pytest.mark.parametrize(
    "options",
    [{}, {"bf16": False}, {"adapter": peft.LoraConfig(task_type="CAUSAL_LM")}],
    ids=["defaults", "float32", "LoRA"],
)
def test_each_round_is_packed_and_reads_the_new_weights(options, tmp_path):
    model = tiny_model("llama")
    hf.patch(model, runner="packed")  # which makes any other runner an error
    rounds = []

    def watch(prompts, completions):
        assert worst_rank(model, prompts, completions) == 1  # as top_k is 2
        if rounds:  # the update is large enough to tell the old weights from the new
            assert worst_rank(model, *rounds[-1]) > 1
        assert len(set(map(tuple, completions))) > 1
        rounds.append((prompts, completions))

    trainer = train(model, tmp_path, watch=watch, top_k=2, **options)
    assert len(rounds) == STEPS
    choice = hf.which_runner(trainer.model)
    assert (choice.name, choice.kernels) == ("packed", _core.current_isa())


def test_the_same_rollouts_train_the_same_weights_and_save_them(tmp_path):
    model, control = tiny_model("llama"), tiny_model("llama")
    # With a seed it draws none from torch's generator, by which the trainer shuffles its batch.
    hf.patch(model, runner="packed", seed=0)
    patched_generate, rollouts = model.generate, []

    def recording_generate(**arguments):
        rollouts.append(patched_generate(**arguments))
        return rollouts[-1]

    def watch(prompts, completions):
        assert all(module.training for module in model.modules())
        assert all(layer.gradient_checkpointing for layer in model.model.layers)
        assert not torch.is_autocast_enabled("cpu")
        assert not rollouts[-1].is_inference()

    model.generate = recording_generate
    train(model, tmp_path, watch=watch, save_strategy="steps", save_steps=STEPS)
    control.generate = lambda **arguments: rollouts.pop(0)
    train(control, tmp_path / "control")

    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"checkpoint-{STEPS}")
    for trained in (model, saved):
        torch.testing.assert_close(trained.state_dict(), control.state_dict(), rtol=0, atol=0)
    assert not model.lm_head.weight.equal(tiny_model("llama").lm_head.weight)


def test_evaluation_is_packed_too_and_only_a_change_of_mode_repeats_the_probe(
    tmp_path, monkeypatch
):
    model = tiny_model("llama")
    hf.patch(model, runner="packed")
    run_probe, events = probe._run_probe, []

    def noting_probe(*arguments):
        events.append("probe")
        return run_probe(*arguments)

    def watch(prompts, completions):
        events.append("train" if model.training else "eval")

    monkeypatch.setattr(probe, "_run_probe", noting_probe)
    train(model, tmp_path, watch=watch, eval_strategy="steps", eval_steps=STEPS)
    assert events == ["probe", *["train"] * STEPS, "probe", "eval", "eval"]


def test_a_wrapper_of_the_users_under_those_of_the_trainer_acts_in_the_rollouts(tmp_path):
    model = tiny_model("llama")
    forward, rounds = model.forward, []

    def late_bias(**inputs):
        output = forward(**inputs)
        if inputs["position_ids"].max() >= 8:  # longer than any probe
            output.logits[..., 7] += 1e4
        return output

    model.forward = late_bias
    hf.patch(model)
    train(model, tmp_path, watch=lambda _, completions: rounds.append(completions), max_steps=1)
    assert {token for completion in rounds[0] for token in completion[8:]} == {7}


def with_fused_loss():
    model = tiny_model("llama")
    trl.trainer.utils.add_fused_lm_head(model)
    return model


def test_a_copy_whose_wrapper_still_calls_the_original_is_called_as_it_is():
    clone = copy.deepcopy(with_fused_loss())
    clone.lm_head.weight.data.neg_()  # which its forward never reads
    assert hf.which_runner(clone).name == "padded"
    assert ours(clone).equal(stock(clone))


@pytest.mark.parametrize(
    ("body", "runner"),
    [
        ("return original_forward(**inputs)", "packed"),
        ("return original_forward(**inputs, logits_to_keep=1)", "padded"),
        ("output = original_forward(**inputs); output.logits /= 2; return output", "padded"),
    ],
    ids=["hands on", "adds an input", "scales the logits"],
)
def test_the_wrapper_of_another_release_is_left_out_only_if_it_hands_calls_on(body, runner):
    source = f"""
def wrap(original_forward):
    def _fused_forward(self, **inputs):
        {body}
    return _fused_forward
"""
    release = {"__name__": "trl.trainer.utils"}
    exec(source, release)
    model = tiny_model("llama")
    wrapper = release["wrap"](model.forward)
    wrapper.__wrapped__ = type(model).forward  # for its signature
    model.forward = types.MethodType(wrapper, model)
    assert hf.which_runner(model).name == runner
