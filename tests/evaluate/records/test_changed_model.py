"""A resume names whatever has changed in the model, and passes over how it was loaded."""

import contextlib
import functools
import json
import shutil
import types

import numpy as np
import pytest

import pydecode
from pydecode import evaluate
from tests.evaluate import runs
from tests.fresh_process import mostly_torch

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

from tests.hf import vocabularies  # noqa: E402

pytestmark = [mostly_torch, pytest.mark.filterwarnings("ignore:the model may round differently")]
TOKENIZER = vocabularies.byte_level()


def llama(**sizes):
    return runs.tiny_parts("llama", **sizes)[0]


@pytest.fixture
def run(out):
    def call(model, count=2, **options):
        options = {"tokenizer": TOKENIZER, "max_new_tokens": 2, "verbose": False} | options
        return evaluate.run(list("abcdef"[:count]), model, out, **options)

    return call


@pytest.fixture
def refused(run, out):
    def call(model, cause, **options):
        before = out.read_bytes(), runs.run_path(out).read_bytes()
        with pytest.raises(ValueError, match=cause):
            run(model, 6, **options)
        assert (out.read_bytes(), runs.run_path(out).read_bytes()) == before

    return call


def edit_json(path, edit):
    data = json.loads(path.read_text())
    edit(data)
    path.write_text(json.dumps(data))


@pytest.mark.parametrize(
    ("key", "value"),
    [("rope_theta", 50.0), ("sliding_window", 2), ("rms_norm_eps", 0.1), ("hidden_act", "relu")],
)
def test_an_edit_of_config_json_is_refused_by_its_key(run, refused, tmp_path, key, value):
    def edit(config):
        nested = config.get("rope_parameters") or {}
        (nested if key in nested else config)[key] = value

    folder = runs.save_tiny_model(tmp_path / "model", model_type="mistral")
    run(folder)
    edit_json(folder / "config.json", edit)
    refused(folder, rf"model\.config\.[\w.]*{key} was .* and is now '?{value}")


def test_the_way_of_loading_and_the_place_of_a_model_do_not_count(run, out, tmp_path):
    folder = runs.save_tiny_model(tmp_path / "model", model_type="llama")
    run(llama(), 1)
    assert run(folder, 2).written == 1
    moved = shutil.move(folder, tmp_path / "moved")
    edit_json(
        moved / "config.json", lambda c: c.update(transformers_version="4.0", use_cache=False)
    )
    eager = transformers.AutoModelForCausalLM.from_pretrained(moved, attn_implementation="eager")
    with pytest.warns(UserWarning, match="attention was 'sdpa' and is now 'eager'"):
        assert run(eager, 3).written == 1
    assert runs.read_run(out)["model"]["name"] == str(moved)


def test_only_keys_that_both_versions_of_a_library_have_are_compared(run, refused, out):
    def as_of_another_version(stored):
        stored["model"]["built_by"] = "transformers 4.0"
        stored["model"]["config"] |= {"dropped_since": 1, "head_dim": None}
        stored["model"]["derived"] = {"class": "Other"}

    run(llama())
    edit_json(runs.run_path(out), as_of_another_version)
    refused(llama(rms_norm_eps=0.1), r"config\.rms_norm_eps was")
    assert run(llama(), 3).written == 1


def mlp(model, layer=0):
    return model.model.layers[layer].mlp


def steer(model, strength):
    vector = strength * torch.ones(model.config.hidden_size)
    mlp(model).register_forward_hook(lambda module, inputs, out: out + vector.to(model.device))


def steer_before(model, strength):
    def scaled(module, inputs, by):
        return inputs[0] * by

    mlp(model).register_forward_pre_hook(functools.partial(scaled, by=strength))


class Steering:
    def __init__(self, strength):
        self.vector, self.seen = torch.tensor(float(strength), dtype=torch.float64), []

    def __call__(self, module, inputs, output):
        self.vector = self.vector.to(output.dtype)
        self.seen.append(output)
        return output + self.vector


def steer_by_an_attribute(model, strength):
    mlp(model)._vector = torch.tensor(strength)
    mlp(model).register_forward_hook(lambda module, inputs, output: output + module._vector)


def steer_a_chosen_layer(model, strength):
    chosen = mlp(model, strength // 3)
    for layer in (0, 1):
        mlp(model, layer).register_forward_hook(lambda module, _, out: out * (module is chosen))


def replace_forward(model, strength):
    original = mlp(model).forward
    mlp(model).forward = functools.wraps(original)(lambda hidden: original(hidden) * strength)


def bind_forward(model, strength):
    forward = lambda self, hidden: hidden * strength  # noqa: E731
    mlp(model).forward = types.MethodType(forward, mlp(model))


class Scaled(torch.nn.Module):
    def __init__(self, inner, by):
        super().__init__()
        self.inner, self.by = inner, by

    def forward(self, hidden):
        return self.inner(hidden) * self.by


def wrap_a_module(model, strength):
    model.model.layers[0].mlp = Scaled(mlp(model), strength)


def hook_by_accelerate(model, strength):
    hooks = pytest.importorskip("accelerate.hooks")

    class Scaling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * strength

    hooks.add_hook_to_module(mlp(model), Scaling())


def set_weight(model, value):
    mlp(model).up_proj.weight.data[0, 1] = value


class Steerer:
    def start(self, model, strength):
        self.strength = strength
        self.handle = mlp(model).register_forward_hook(self.hook)

    def hook(self, module, inputs, output):
        return output + self.strength


def steer_until_removed(model, strength):
    def hook(module, inputs, output):
        if output.shape[1] > 99:
            handle.remove()
        return output + strength

    handle = mlp(model).register_forward_hook(hook)


def steer_by(holder_of):
    def edit(model, strength):
        holder_of(model)._cached_strength = strength
        mlp(model).register_forward_hook(lambda *call: call[2] + holder_of(model)._cached_strength)

    return edit


def steer_and_log(model, strength):
    def hook(module, inputs, output):
        module.calls += 1
        module.norms.append(output.norm().item())
        module.last = output
        return output + strength

    mlp(model).calls, mlp(model).norms = 0, []
    mlp(model).register_forward_hook(hook)


class Shifted(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.register_buffer("cached_mean", torch.tensor(by))

    def forward(self, hidden):
        return hidden + self.cached_mean


def forward_of(choose):
    return lambda model, strength: setattr(mlp(model), "forward", choose(model, strength))


def leaky(slope):
    return functools.partial(torch.nn.functional.leaky_relu, negative_slope=slope)


def activate_by_a_partial(model, strength):
    del mlp(model).act_fn
    mlp(model).act_fn = leaky(strength)


def weight_as_a_tensor(model, strength):
    weight = mlp(model).up_proj.weight.data
    del mlp(model).up_proj.weight
    mlp(model).up_proj.weight = weight * strength


EDITS = {
    "hook that holds its handle": (lambda m, x: Steerer().start(m, x), "forward hook"),
    "handle in a closure": (steer_until_removed, "forward hook"),
    "hook that reads the model": (steer_by(lambda m: m), "forward hook"),
    "hook that reads another layer": (steer_by(lambda m: mlp(m, 1)), "forward hook"),
    "hook that reads the config": (steer_by(lambda m: m.config), "forward hook"),
    "hook that logs on its module": (steer_and_log, "forward hook"),
    "own cached buffer": (lambda m, x: setattr(mlp(m), "act_fn", Shifted(x)), "class Shifted"),
    "builtin as forward": (
        forward_of(lambda m, x: torch.zeros_like if x == 2 else torch.ones_like),
        "replaced forward",
    ),
    "forward of another layer": (
        forward_of(lambda m, x: mlp(m, 1).forward if x == 2 else m.model.norm.forward),
        "replaced forward",
    ),
    "forward of a new module": (forward_of(lambda m, x: torch.nn.ELU(x).forward), "replaced forw"),
    "partial as forward": (forward_of(lambda m, x: leaky(x)), "replaced forward"),
    "partial as activation": (activate_by_a_partial, r"mlp\.act_fn was"),
    "tensor as attribute": (weight_as_a_tensor, r"up_proj\.weight was"),
    "NumPy scalar": (
        lambda m, x: setattr(m.model.norm, "variance_epsilon", np.float32(x)),
        "variance_epsilon",
    ),
    "hook": (steer, r"forward hook of model\.layers\.0\.mlp"),
    "pre-hook": (steer_before, r"forward pre-hook of model\.layers\.0\.mlp"),
    "hook with state": (lambda m, x: mlp(m).register_forward_hook(Steering(x)), "forward hook"),
    "hook that reads its module": (steer_by_an_attribute, "forward hook"),
    "hook that names a module": (steer_a_chosen_layer, "forward hook"),
    "accelerate's kind of hook": (hook_by_accelerate, "accelerate hook of model"),
    "wrapped forward": (replace_forward, r"replaced forward of model\.layers\.0\.mlp"),
    "bound forward": (bind_forward, "replaced forward"),
    "own module": (wrap_a_module, "class Scaled"),
    "torch's module": (lambda m, x: setattr(mlp(m), "act_fn", torch.nn.ELU(x)), r"act_fn\.alpha"),
    "attribute": (lambda m, x: setattr(m.model.norm, "variance_epsilon", x), "variance_epsilon"),
    "config": (lambda m, x: setattr(m.config, "max_position_embeddings", 9 * x), "max_position"),
    "buffer": (lambda m, x: m.model.rotary_emb.inv_freq.mul_(x), r"rotary_emb\.inv_freq was"),
    "one weight": (set_weight, r"model\.weights was"),
}


def edited(edit, strength):
    edit(model := llama(), strength)
    return model.eval()


@pytest.mark.parametrize(("edit", "cause"), EDITS.values(), ids=EDITS)
def test_an_edit_in_memory_resumes_only_with_the_same_edit(run, refused, out, edit, cause):
    run(model := edited(edit, 2), 1)
    assert run(model, 2).written == run(edited(edit, 2), 3).written == 1
    refused(edited(edit, 3), cause)
    refused(llama(), cause)
    out.unlink()
    run(llama())
    refused(model, cause)


@contextlib.contextmanager
def global_hook(strength):
    def scaled(module, inputs, output):
        return output * strength if isinstance(module, torch.nn.Linear) else None

    with torch.nn.modules.module.register_module_forward_hook(scaled):
        yield


@contextlib.contextmanager
def patched_class(strength):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(mlp(llama())), "forward", lambda self, hidden: hidden * strength)
        yield


@contextlib.contextmanager
def patched_function(strength):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "transformers.models.llama.modeling_llama.rotate_half", lambda x: x * strength
        )
        yield


def scaled_function(owner, name):
    @contextlib.contextmanager
    def patched(strength):
        usual = getattr(owner, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, lambda *given: usual(*given) * strength)
            yield

    return patched


@contextlib.contextmanager
def patched_cache(strength):
    usual = transformers.DynamicCache.update

    def update(cache, keys, *others, **options):
        return usual(cache, keys * strength, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.DynamicCache, "update", update)
        yield


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (scaled_function(torch.nn.functional, "silu"), "replaced silu in functional"),
        (scaled_function(torch, "rsqrt"), r"replaced torch\.rsqrt"),
        (patched_cache, r"replaced DynamicCache\.update"),
        (global_hook, "global forward hook"),
        (patched_class, r"replaced LlamaMLP\.forward"),
        (patched_function, "replaced rotate_half in modeling_llama"),
    ],
)
def test_a_patch_outside_the_model_counts_for_one_in_a_folder(run, refused, tmp_path, patch, cause):
    folder = runs.save_tiny_model(tmp_path / "model", model_type="llama")
    with patch(2):
        assert run(folder, 1).written == run(folder, 2).written == 1
    with patch(3):
        refused(folder, f"{cause} has changed")
    refused(folder, f"{cause} is gone")


def test_the_libraries_own_hooks_do_not_count(run):
    accelerate = pytest.importorskip("accelerate")
    run(model := llama(), 1)
    pydecode.hf.patch(model, top_k=2)
    model.enable_input_require_grads()
    model.generate(torch.tensor([[5]]), max_new_tokens=1)
    model(torch.tensor([[5]]), output_hidden_states=True)
    assert run(model, 2).written == 1
    assert run(accelerate.cpu_offload(llama(), "cpu"), 3).written == 1
    assert run(torch.compile(llama(), disable=True), 4).written == 1
    mlp(model).forward = mlp(model).forward
    model.lm_head.forward = torch.compile(model.lm_head.forward, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert run(model, 5).written == 1


def test_autocast_and_dropout_in_one_layer_count(run, refused):
    run(model := runs.tiny_parts()[0])
    with torch.autocast("cpu", torch.bfloat16):
        refused(model, r"model\.autocast was None and is now 'bfloat16'")
    model.transformer.drop.train()
    refused(model, r"transformer\.drop\.training was None and is now True")


def test_a_layer_in_training_mode_counts_if_its_attention_has_dropout(run, refused):
    run(model := llama(attention_dropout=0.5), 1)
    mlp(model).train()
    assert run(model, 2).written == 1
    model.model.layers[0].train()
    refused(model, r"self_attn\.training was None and is now True")


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_learned_prompt_counts_as_the_active_adapter(run, refused):
    peft = pytest.importorskip("peft")
    config = functools.partial(peft.PromptTuningConfig, task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(llama(), config())
    model.add_adapter("other", config())
    run(model.eval(), 1)
    with model.disable_adapter():
        refused(model, r"model\.learned_prompt was 'default' and is now None")
    assert run(model, 2).written == 1
    model.set_adapter("other")
    refused(model, r"model\.learned_prompt was 'default' and is now 'other'")


def test_frequencies_that_follow_the_longest_row_do_not_count(run):
    model = llama(rope_scaling={"rope_type": "dynamic", "factor": 2.0}, rope_theta=100.0)
    run(model, 1)
    model(torch.ones((1, 99), dtype=torch.long))
    assert run(model, 2).written == 1


def test_an_adapters_config_and_scaling_count(run, refused, out, tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(**options):
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
        return peft.get_peft_model(llama(), config).eval()

    run(model := adapted(), 1)
    model.save_pretrained(tmp_path / "adapter")
    assert run(peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter").eval(), 2).written == 1
    refused(adapted(lora_alpha=1), r"adapter_config\.default\.lora_alpha was 8 and is now 1")
    with model.disable_adapter():
        refused(model, r"model\.adapters was \['default'\] and is now \[\]")
    model.base_model.model.model.layers[1].self_attn.q_proj.set_scale("default", 0.5)
    refused(model, r"q_proj\.scaling was")
    for layer in model.base_model.model.model.layers:
        layer.self_attn.q_proj.set_scale("default", torch.tensor(1.0))
    out.unlink()
    run(model)
    layer.self_attn.q_proj.set_scale("default", torch.tensor(2.0))
    refused(model, r"q_proj\.scaling was")


class Averaged:
    def __init__(self, *models):
        self.models = [pydecode.hf.Model(model) for model in models]

    def start(self, prompts):
        return sum(model.start(prompts) for model in self.models)

    def advance(self, tokens, parents):
        return sum(model.advance(tokens, parents) for model in self.models)


@pytest.mark.parametrize(
    ("join", "part"), [(pydecode.Contrastive, "amateur"), (Averaged, "parts.1")]
)
def test_each_model_inside_another_counts(run, refused, join, part):
    run(join(llama(), llama()), 1)
    assert run(join(llama(), llama()), 2).written == 1
    refused(join(llama(), llama(rms_norm_eps=0.1)), rf"model\.{part}\.config\.rms_norm_eps was")
    refused(join(llama(), edited(steer, 2)), rf"hook of model\.layers\.0\.mlp in model\.{part} is")
    refused(join(llama(), edited(set_weight, 2)), rf"model\.{part}\.weights was")


REMOTE = """
from transformers import LlamaForCausalLM
from .scale import SCALE


class Scaled(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = output.logits * SCALE
        return output
"""


def test_a_models_own_code_counts_with_what_it_imports(run, refused, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    folder = runs.save_tiny_model(tmp_path / "remote", model_type="llama")
    auto_map = {"AutoModelForCausalLM": "scaled.Scaled"}
    edit_json(folder / "config.json", lambda config: config.update(auto_map=auto_map))
    (folder / "scaled.py").write_text(REMOTE)
    (folder / "scale.py").write_text("SCALE = 2")
    options = {"trust_remote_code": True}
    assert run(folder, 1, **options).written == run(folder, 2, **options).written == 1
    refused(folder, "the remote code is gone")
    (folder / "scale.py").write_text("SCALE = 30")
    refused(folder, "the remote code has changed", **options)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("normalizer", tokenizers.normalizers.Lowercase(), "encoding of letters"),
        ("normalizer", tokenizers.normalizers.NFKC(), "encoding of unicode"),
        ("decoder", tokenizers.decoders.Fuse(), "decoding"),
    ],
)
def test_a_tokenizers_setting_counts_before_any_prompt_shows_it(run, refused, part, value, cause):
    run(model := llama())
    other = vocabularies.byte_level()
    setattr(other.backend_tokenizer, part, value)
    refused(model, f"the tokenizer differs in its .*{cause}", tokenizer=other)


def test_a_generation_config_counts_where_it_acts(run, refused):
    model = llama()
    model.generation_config.update(max_length=5, do_sample=True, temperature=2.0)
    options = {"max_new_tokens": None, "temperature": 0.5}
    run(model, 1, **options)
    model.generation_config.temperature = 3.0
    assert run(model, 2, **options).written == 1
    model.generation_config.max_length = 6
    refused(model, r"generation_config\.max_length was 5 and is now 6", **options)
