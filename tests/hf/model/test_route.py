"""Which runner a model gets, and that a call leaves the model as it was."""

import concurrent.futures
import copy
import functools
import gc
import json
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import pydecode
from pydecode import _core, cli, evaluate, hf
from pydecode._engine.team import whole_team
from pydecode.hf._model.cache_pool import CachePool
from tests.evaluate import runs
from tests.hf.dropin.compare import assert_as_stock, assert_same, ours, padded_batch, stock
from tests.hf.model.stepping import PROMPTS, assert_rows_are_as_if_alone, threads
from tests.hf.tiny import tiny_model
from tests.hf.work import reads


def hooked():
    model = tiny_model("llama")
    model.model.layers[1].register_forward_hook(lambda *_: None)
    return model


def with_a_forward_of_its_own():
    model = tiny_model("llama")

    class Norm(type(model.model.norm)):
        def forward(self, hidden):
            return super().forward(hidden) * 2

    model.model.norm.__class__ = Norm
    return model


def dynamic_rope():
    return tiny_model("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0})


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (lambda: tiny_model("llama").train(), "packed", "its own logits"),
        (lambda: tiny_model("llama").double(), "packed", "torch does the arithmetic"),
        (lambda: tiny_model("gpt2").train(), "padded", "dropout"),
        (hooked, "padded", "model.layers.1 has a hook"),
        (with_a_forward_of_its_own, "padded", "model.norm is a Norm"),
        (dynamic_rope, "padded", "dynamic RoPE"),
        (lambda: tiny_model("t5"), "padded", "encoder-decoder"),
        (lambda: tiny_model("bloom"), "padded", "position_ids"),
        (lambda: tiny_model("jamba"), "padded", ""),
    ],
)
def test_a_model_is_told_its_runner_and_why(make, name, reason):
    choice = hf.which_runner(model := make())
    assert choice.name == name
    assert reason in choice.reason
    if name != "packed":
        for option in ({"runner": "packed"}, {"cache_mib": 10}):
            with pytest.raises(ValueError, match=f"{reason}.*Leave out {next(iter(option))}"):
                hf.Model(model, **option).start(PROMPTS)


def test_the_plain_runner_can_be_forced_and_has_the_stock_bits(monkeypatch):
    model = tiny_model("llama")
    assert hf.which_runner(model, "torch").name == "packed"
    monkeypatch.setenv("PYDECODE_RUNNER", "plain")
    assert hf.which_runner(model) == hf.which_runner(model, "plain")
    assert hf.which_runner(model, "auto").name == "packed"
    asked = {"return_dict_in_generate": True, "output_logits": True}
    logits = (torch.stack(run(model, **asked).logits) for run in (ours, stock))
    assert torch.equal(*logits)
    monkeypatch.setenv("PYDECODE_RUNNER", "fast")
    with pytest.raises(ValueError, match="PYDECODE_RUNNER must be"):
        ours(model)


@pytest.mark.parametrize(
    "option", [{"runner": "fast"}, {"cache_mib": 0}, {"cache_mib": "1GB"}, {"batch_size": 0}]
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        hf.complete(*runs.tiny_parts(), "a", **option)


def test_a_runs_record_and_the_info_command_name_the_runner(tmp_path, capsys):
    folder = runs.save_tiny_model(tmp_path / "model")
    evaluate.run(["a"], folder, tmp_path / "out", max_new_tokens=2)
    with pytest.warns(UserWarning, match="runner was 'packed' and is now 'padded'"):
        evaluate.run(["a", "b"], folder, tmp_path / "out", max_new_tokens=2, runner="plain")
    stored = json.loads((tmp_path / "out.run.json").read_text())["environments"]
    assert [one["runner"] for one in stored] == ["packed", "padded"]
    model, tokenizer = runs.tiny_parts()
    stepped, options = (
        hf.Model(model, runner="plain"),
        {"tokenizer": tokenizer, "max_new_tokens": 2},
    )
    evaluate.run(["a"], stepped, tmp_path / "own", **options)
    assert '"padded"' in (tmp_path / "own.run.json").read_text()
    assert cli.main(["info", "--json", "--model", str(folder)]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["runner"], facts["kernels"]) == ("packed", stored[0]["kernels"])


def test_the_device_auto_gives_the_same_text(tmp_path, capsys):
    pytest.importorskip("accelerate", exc_type=ImportError)
    command = ["generate", "--model", str(runs.save_tiny_model(tmp_path)), "--prompt", "a"]
    texts = []
    for device in ("cpu", "auto"):
        assert cli.main([*command, "--max-new-tokens", "9", "--device", device]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != "\n"


def snapshot(model):
    def shallow(value):
        return dict(value) if isinstance(value, dict) else value

    modules = [{k: shallow(v) for k, v in vars(one).items()} for one in model.modules()]
    return repr(modules), repr(vars(model.config)), copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    assert snapshot(model)[:2] == before[:2]
    assert all(torch.equal(value, before[2][name]) for name, value in model.state_dict().items())


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5"])
def test_training_between_calls_counts(model_type):
    model, batch = tiny_model(model_type), padded_batch()
    stepped, optimiser = hf.Model(model), torch.optim.SGD(model.parameters(), lr=0.5)
    seen = []
    for _ in range(3):
        before = snapshot(model)
        output = ours(model)
        seen.append(stepped.start(PROMPTS))
        assert_unchanged(model, before)
        assert_same(output, stock(model))
        assert_rows_are_as_if_alone(model)
        model(output, labels=output).loss.backward()  # which an inference tensor would refuse
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert not torch.allclose(seen[0], seen[1], atol=1e-2)
    for weight in model.parameters():  # as sharded training does
        weight.untyped_storage().resize_(weight.untyped_storage().nbytes() + 64)


def test_a_change_to_the_model_changes_its_runner():
    model = tiny_model("llama")
    assert_as_stock(model)
    handle = model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)
    assert_as_stock(model)
    handle.remove()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert_as_stock(model.double())
    assert hf.which_runner(model).name == "packed"


def test_an_adapter_is_packed_and_can_be_switched_off():
    peft = pytest.importorskip("peft", exc_type=ImportError)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), lora).eval()
    assert_rows_are_as_if_alone(model, runner="packed")
    adapted = assert_as_stock(model)
    with model.disable_adapter():
        assert_rows_are_as_if_alone(model, runner="packed")
        assert not torch.equal(assert_as_stock(model), adapted)


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_threads_share_a_model(model_type):
    def call(job):
        generate, seed = job
        return generate(model, **padded_batch(seed=seed), num_beams=1 + seed % 2, max_new_tokens=20)

    model = tiny_model(model_type)
    expected = [call((stock, seed)) for seed in range(6)]
    jobs = [(generate, seed) for seed in range(6) for generate in (ours, ours, stock)]
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for (_, seed), found in zip(jobs, pool.map(call, jobs), strict=True):
            assert_same(found, expected[seed])


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("at_call", [0, 1, 2, 4])  # the first two are the probe's
def test_an_interrupted_call_leaves_nothing_behind(error, at_call):
    def fail(call):
        if call == at_call:
            raise error

    model = tiny_model("llama")
    before, stepped = snapshot(model), hf.Model(model)
    options = {"max_new_tokens": 6, "seed": 0, "batch_size": 2}
    with reads(model, fail), pytest.raises(error):
        pydecode.generate(stepped, PROMPTS, **options)
    assert_unchanged(model, before)
    assert hf.which_runner(model).name == "packed"
    expected = pydecode.generate(hf.Model(model, runner="plain"), PROMPTS, **options)
    assert pydecode.generate(stepped, PROMPTS, **options) == expected


def test_a_prompt_with_nan_fails_alone_in_a_run(tmp_path):
    model, tokenizer = runs.tiny_parts("llama")
    prompts = [f"{n} {'?' if n in (3, 9) else 'a'} b" for n in range(12)]
    options = {"tokenizer": tokenizer, "batch_size": 4, "max_new_tokens": 5}
    options["suppress_tokens"] = [bad := tokenizer.convert_tokens_to_ids("?")]
    evaluate.run(prompts, model, tmp_path / "clean", **options)
    model.get_input_embeddings().weight.data[bad] = torch.nan
    assert evaluate.run(prompts, model, tmp_path / "nan", **options).failed == 2
    clean = runs.tokens(tmp_path / "clean")
    for record in runs.read(tmp_path / "nan"):
        expected = [] if "?" in record["prompt"] else clean[record["id"], "default", 0]
        assert record["tokens"] == expected


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_call_keeps_neither_its_cache_nor_the_model_until_a_collection(model_type):
    model = tiny_model(model_type)
    weight = weakref.ref(model.lm_head.weight)
    gc.collect()
    gc.disable()
    try:
        ours(model, num_beams=2)
        pydecode.generate(hf.Model(model), PROMPTS, max_new_tokens=3)
        del model
        assert weight() is None
        assert not any(type(one) is CachePool for one in gc.get_objects())
    finally:
        gc.enable()


def test_an_attention_of_the_users_own_is_obeyed(monkeypatch):
    def last_eight(module, query, key, value, attention_mask, **options):
        if query.shape[2] == 1 and attention_mask is None:
            key, value = key[:, :, -8:], value[:, :, -8:]
        return usual(module, query, key, value, attention_mask, **options)

    model, call = tiny_model("llama"), {"input_ids": torch.tensor([[5, 6]]), "max_new_tokens": 30}
    before, functions = (
        assert_as_stock(model, **call),
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
    )
    usual = functions["sdpa"]
    monkeypatch.setitem(functions._local_mapping, "sdpa", last_eight)
    assert not torch.equal(assert_as_stock(model, eos_token_id=None, **call), before)
    assert "attention function" in hf.which_runner(model).reason


@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch.nn.Linear, "forward"), (torch.nn.Linear, "__call__"), (torch.nn.functional, "linear")],
)
def test_a_patched_function_is_obeyed(model_type, owner, name, monkeypatch):
    model, usual = tiny_model(model_type), getattr(owner, name)
    before = hf.Model(model).start(PROMPTS)
    monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *a: usual(*a).clamp(min=-0.1)))
    assert not torch.allclose(hf.Model(model).start(PROMPTS), before, atol=0.01)
    assert_rows_are_as_if_alone(model)
    assert_as_stock(model)


@pytest.mark.parametrize(
    ("model_type", "owner", "name"),
    [
        ("llama", torch.nn.functional, "silu"),
        ("llama", torch.nn.functional, "softmax"),
        ("llama", torch, "rsqrt"),
        ("llama", torch.Tensor, "mean"),
        ("gpt2", torch, "tanh"),
        ("gpt2", torch, "addmm"),
    ],
)
def test_a_patch_of_what_the_kernels_replace_is_obeyed(model_type, owner, name, monkeypatch):
    model, usual = tiny_model(model_type, attn_implementation="eager"), getattr(owner, name)
    before = hf.Model(model).start(PROMPTS)
    monkeypatch.setattr(owner, name, functools.wraps(usual)(lambda *a, **k: usual(*a, **k) / 2))
    assert not torch.allclose(hf.Model(model).start(PROMPTS), before, atol=0.01)
    assert_rows_are_as_if_alone(model)


def test_the_function_that_an_activation_keeps_is_obeyed():
    model = tiny_model("gpt2", activation_function="gelu_pytorch_tanh")
    hf.Model(model).start(PROMPTS)
    model.transformer.h[0].mlp.act.act = torch.tanh
    assert_rows_are_as_if_alone(model)


def test_a_modules_setting_that_changes_after_the_probe_is_obeyed():
    model = tiny_model("llama")
    hf.Model(model).start(PROMPTS)
    model.model.layers[0].self_attn.is_causal = False
    with torch.no_grad():
        own = model(torch.tensor([[5, 6, 7, 8]])).logits[:, -1]
    assert torch.allclose(hf.Model(model).start([[5, 6, 7, 8]]), own, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_settings_that_attention_takes_from_its_module_are_obeyed(dtype):
    settings = {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"}
    model = tiny_model("gpt2", initializer_range=0.002, **settings).to(dtype)
    name = hf.which_runner(model).name
    model.load_state_dict(tiny_model("gpt2").state_dict())
    assert hf.which_runner(model).name == name
    model.float()
    assert hf.which_runner(model).name == name
    assert_rows_are_as_if_alone(model)


@pytest.mark.filterwarnings("ignore")
def test_odd_parts_of_a_model_stop_nothing():
    model = tiny_model("llama")
    model.config.class_weights = np.ones(3)
    assert_as_stock(model)
    model.model.norm = torch.jit.trace(model.model.norm, torch.ones(1, 2, 32))
    assert_as_stock(model)


class TestAChangeBetweenTwoSteps:
    @staticmethod
    def run(generate, model, change, by="stopping_criteria", **options):
        def callback(ids, scores):
            if len(steps) == 2:
                change(model)
            steps.append(1)
            return scores if by == "logits_processor" else ids[:, 0] < 0

        steps, model = [], copy.deepcopy(model)
        return generate(model, **{by: [callback]}, **options)

    @staticmethod
    def add_a_hook(model):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: -logits)

    @staticmethod
    def replace_a_weight(model):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))

    @pytest.mark.parametrize("model_type", ["llama", "t5"])
    def test_counts(self, model_type):
        model, change = tiny_model(model_type), self.replace_a_weight
        expected = self.run(stock, model, change)
        assert not torch.equal(expected, stock(model))
        assert_same(self.run(ours, model, change), expected)

    def test_counts_in_an_adapter(self):
        peft = pytest.importorskip("peft", exc_type=ImportError)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        model = peft.get_peft_model(tiny_model("llama"), lora).eval()
        found, expected = (
            self.run(generate, model, lambda one: one.base_model.disable_adapter_layers())
            for generate in (ours, stock)
        )
        assert_same(found, expected)
        assert not torch.equal(expected, stock(model))

    def test_that_the_packed_runner_cannot_follow_is_an_error_whose_fix_works(self):
        model, change = tiny_model("llama"), self.add_a_hook
        with pytest.raises(RuntimeError, match=r"lm_head has a hook.* pass runner='plain'"):
            self.run(ours, model, change)
        assert_same(self.run(ours, model, change, runner="plain"), self.run(stock, model, change))

    @pytest.mark.parametrize("model_type", ["llama", "t5"])
    def test_by_a_processor_may_add_a_hook(self, model_type):
        call = tiny_model(model_type), self.add_a_hook, "logits_processor"
        assert_same(self.run(ours, *call), self.run(stock, *call))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="it reads /proc")
@pytest.mark.parametrize(("ours_", "torchs"), [(2, 3), (4, 2)])
def test_a_call_starts_no_threads_anew_if_the_two_counts_differ(ours_, torchs):
    seen = []
    model = hf.Model(tiny_model("llama", vocab_size=50_000))
    options = {"max_new_tokens": 6, "seed": 0, "num_return_sequences": 8}
    before = pydecode.get_num_threads()
    pydecode.set_num_threads(ours_)
    try:
        with threads(torchs), whole_team():  # or the machine's load would have a say in the teams
            pydecode.generate(model, [[5]], on_token=lambda _: seen.append(thread_ids()), **options)
    finally:
        pydecode.set_num_threads(before)
    second_step, *later = seen[8:]
    assert set().union(*later) <= second_step


@pytest.mark.parametrize(("model_type", "is_whole"), [("llama", False), ("bloom", True)])
def test_only_a_packed_model_decodes_on_teams_that_may_shrink(monkeypatch, model_type, is_whole):
    model = tiny_model(model_type)
    if not hf.which_runner(model).kernels:
        pytest.skip("the kernels do not run here")
    product, seen = _core.product, []

    def noting_product(*arguments):
        keeps_whole_team = _core.keep_whole_team(False)
        _core.keep_whole_team(keeps_whole_team)
        seen.append(keeps_whole_team)
        product(*arguments)

    monkeypatch.setattr(_core, "product", noting_product)
    hf.generate(model, torch.tensor([[5, 6]]), min_new_tokens=4, max_new_tokens=4)
    well_past_the_prefill = seen[len(seen) // 2 :]
    assert set(well_past_the_prefill) == {is_whole}


def test_matrix_units_go_to_torch_unless_the_kernels_are_asked_for(monkeypatch):
    model = tiny_model("llama").bfloat16()
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    expected = pydecode.generate(hf.Model(model), PROMPTS, max_new_tokens=5, logprobs="raw", seed=0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    choice = hf.which_runner(model)
    assert choice.kernels == "torch"
    assert "matrix units" in choice.reason
    assert "runner='kernels'" in choice.reason
    chosen = hf.Model(model, runner="kernels")
    assert hf.which_runner(model, runner="kernels").kernels == _core.current_isa()
    assert pydecode.generate(chosen, PROMPTS, max_new_tokens=5, logprobs="raw", seed=0) == expected


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (hooked, "hook"),
        (lambda: tiny_model("llama").double(), "float64"),
        (lambda: tiny_model("recurrent_gemma"), ""),
    ],
)
def test_asking_for_the_kernels_is_an_error_where_they_cannot_run(make, cause):
    with pytest.raises(ValueError, match=f"kernels cannot be used: .*{cause}.* Leave out runner="):
        pydecode.generate(hf.Model(make(), runner="kernels"), PROMPTS, max_new_tokens=1)


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids="-".join,
)
def test_asking_for_the_kernels_is_an_error_in_a_call_that_would_not_use_them(options):
    with pytest.raises(ValueError, match="runner='kernels'"):
        hf.generate(
            tiny_model("llama"),
            torch.tensor([[5, 6]]),
            runner="kernels",
            max_new_tokens=2,
            **options,
        )


def test_asking_for_the_kernels_is_an_error_where_torch_would_score():
    model, tokenizer = runs.tiny_parts("bloom")
    with pytest.raises(ValueError, match=r"scores text in torch\. Leave out runner='kernels'"):
        evaluate.score(model, tokenizer, "one", " two", runner="kernels")


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}
