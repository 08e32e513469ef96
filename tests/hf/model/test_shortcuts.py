"""Drafts, the sketch of the output layer and fused layers leave a model's tokens as they are."""

import numpy as np
import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from pydecode._engine.request import Prompt
from pydecode._engine.resolve import resolve
from pydecode._engine.scheduler import Scheduler
from pydecode._models import open_runner
from pydecode._rows.sketch import SketchedLayer
from pydecode.hf._model import fused, obstacles, probe, stack
from tests.evaluate import runs
from tests.hf import tiny, vocabularies
from tests.hf.work import reads

pytestmark = pytest.mark.usefixtures("free_drafts")

PROMPTS = [[5, 6, 7, 5, 6], [9], [5, 6, 8]]
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"hidden_act": "gelu"},
    "mistral": {"sliding_window": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


def with_kernels(model):
    if (choice := hf.which_runner(model, "packed")).kernels == "torch":
        pytest.skip(choice.reason)
    return model


def wide(model_type="llama", dtype=torch.float32, **changes):
    sizes = {"vocab_size": 2000, "max_position_embeddings": 128}
    return with_kernels(tiny.tiny_model(model_type, **sizes | changes).to(dtype))


def tokens(model, prompts=PROMPTS, **options):
    found = pydecode.generate(hf.Model(model), prompts, **{"max_new_tokens": 40} | options)
    return [[one.tokens for one in results] for results in found]


@pytest.fixture
def sketched(monkeypatch):
    """Give a list that says, for each draw from a stand-in, whether the sketch was enough."""
    outcomes, draw = [], SketchedLayer.draw

    def watched(*arguments):
        outcomes.append((found := draw(*arguments)) is not None)
        return found

    monkeypatch.setattr(SketchedLayer, "draw", watched)
    return outcomes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"batch_size": 2, "num_return_sequences": 3}], ids=str)
def test_the_runner_draws_through_a_sketch_and_gets_the_same_tokens(sketched, dtype, options):
    model, call = wide(dtype=dtype), {"seed": 0, "top_k": 9, "repetition_penalty": 1.2} | options
    expected = tokens(model, logprobs="raw", **call)
    assert not sketched
    assert tokens(model, **call) == expected
    assert sum(sketched) > 20


@pytest.mark.parametrize(
    ("model_type", "is_sketched"), [("llama", True), ("gpt2", True), ("gemma2", False)]
)
def test_the_stand_in_gives_the_tokens_of_transformers(sketched, model_type, is_sketched):
    model, ids = wide(model_type), torch.tensor([[5, 6, 7], [9, 8, 7]])
    call = {"max_new_tokens": 30, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert torch.equal(hf.generate(model, ids, **call), model.generate(ids, **call))
    assert any(sketched) == is_sketched


@pytest.mark.parametrize(
    "options", [{"max_new_tokens": 8}, {"mask_fn": lambda *rows: None}, {"on_token": id}]
)
def test_a_short_call_or_one_with_a_callback_makes_no_sketch(sketched, options):
    tokens(wide(), temperature=0, **options)
    assert not sketched


@pytest.mark.parametrize("later", [{"num_beams": 2}, {"remove_invalid_values": True}], ids=str)
def test_a_route_that_drew_through_a_sketch_gives_real_logits_to_its_next_call(later):
    model, ids = wide(), torch.tensor([[5, 6, 7]])
    call = {"max_new_tokens": 20, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    route = hf.Model(model)._route()  # as the harness model shares one
    hf.generate(model, ids, runner=route, **call)
    found = hf.generate(model, ids, runner=route, **call, **later)
    assert torch.equal(found, model.generate(ids, **call, **later))


def test_a_runner_that_is_kept_makes_a_new_sketch_for_its_next_requests(sketched):
    model = wide()
    runner = open_runner(hf.Model(model))  # as a run keeps one
    call = {"max_new_tokens": 20, "temperature": 0}

    def generate(prompt):
        scheduler = Scheduler(runner, user_code_between_steps=False)
        *_, last = scheduler.run(resolve([Prompt(np.array(prompt))], **call))
        return last.ended[0].results()

    generate([5])
    model.lm_head.weight.data[77] = 40 * torch.randn(model.lm_head.in_features)
    [found] = generate([6])
    assert any(sketched)
    assert 77 in found.tokens
    assert [[found.tokens]] == tokens(model, [[6]], logprobs="raw", **call)


def fused_model(model_type, dtype=torch.float32):
    if model_type == "gpt2" and transformers.__version__.startswith("4."):
        pytest.skip("GPT-2's attention has other attributes there")
    model = wide(model_type, dtype, **FUSED[model_type])
    for weight in model.parameters():  # norms and biases start at 1 and 0
        weight.data += torch.randn_like(weight) / 10
    assert hf.Model(model)._route().packed_model(1).fused
    return model


@pytest.mark.parametrize("model_type", [name for name in FUSED if name != "gpt2"])
def test_in_float32_fused_layers_give_the_bits_of_the_models_own(monkeypatch, model_type):
    model, call = fused_model(model_type), {"seed": 0, "logprobs": "raw"}
    found = pydecode.generate(hf.Model(model), PROMPTS, max_new_tokens=9, **call)
    monkeypatch.setattr(fused, "_FAMILIES", {})
    assert not hf.Model(model)._route().packed_model(1).fused
    assert pydecode.generate(hf.Model(model), PROMPTS, max_new_tokens=9, **call) == found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", FUSED)
def test_fused_layers_are_as_close_to_float64_as_the_models_own(model_type, dtype):
    model = fused_model(model_type, dtype)
    ids = torch.randint(2000, (8, 40), generator=torch.Generator().manual_seed(0))
    ours = hf.Model(model).start([row[:end] for row in ids for end in range(1, 41)])
    with torch.no_grad():
        stock = model(ids).logits.flatten(0, 1)
        exact = model.double()(ids).logits.flatten(0, 1)
    # In float32, the two differ only in the order of their sums.
    allowance = 1.5 if dtype is torch.float32 else 1
    assert (ours - exact).norm() < allowance * (stock - exact).norm()


def test_a_layer_whose_attributes_differ_is_packed_but_not_fused(monkeypatch):
    model = wide()
    monkeypatch.setattr(  # as if a later release had renamed one
        fused, "activation_of", lambda module: module.renamed
    )
    probe._PROBED.clear()
    assert hf.which_runner(model).name == "packed"
    assert not hf.Model(model)._route().packed_model(1).fused


def test_a_model_whose_cache_has_its_windows_in_other_layers_is_not_fused(monkeypatch):
    model = wide("qwen2", **FUSED["qwen2"] | {"sliding_window": 50})  # wider than the probe
    assert hf.Model(model)._route().packed_model(1).fused
    windows = obstacles.layer_windows(model)
    monkeypatch.setattr(obstacles, "layer_windows", lambda model: windows[::-1])
    probe._PROBED.clear()
    assert hf.which_runner(model).name == "packed"
    assert not hf.Model(model)._route().packed_model(1).fused


def test_another_module_in_the_place_of_a_dropout_is_not_left_out():
    model = fused_model("gpt2")
    model.transformer.drop = torch.nn.Hardtanh(-50, 50).eval()
    assert not hf.Model(model)._route().packed_model(1).fused


def test_a_layer_whose_code_differs_is_not_fused(monkeypatch):
    code, model = transformers.models.llama.modeling_llama, wide()
    with monkeypatch.context() as patched:
        patched.setattr(code, "rotate_half", lambda x: x.flip(-1))
        assert not hf.Model(model)._route().packed_model(1).fused
        patched.setattr(stack, "is_stock_code", lambda function: True)  # as in a later release
        probe._PROBED.clear()
        assert not hf.Model(model)._route().packed_model(1).fused


@pytest.mark.filterwarnings("ignore:draft has no effect on a row with a token past")
@pytest.mark.parametrize("draft", ["lookup", "itself", "another"])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"seed": 1, "top_k": 2, "presence_penalty": 0.1, "logprobs": "raw"}],
    ids=["greedy", "sampled"],
)
def test_drafts_change_no_bit(draft, options):
    model, other = wide(), tiny.tiny_model("gpt2", vocab_size=1500)
    draft = {"lookup": draft, "itself": hf.Model(model), "another": hf.Model(other)}[draft]
    for runner in (hf.Model(model), hf.Model(model, cache_mib=0.05)):
        call = {"max_new_tokens": 60} | options
        expected = pydecode.generate(runner, PROMPTS, **call)
        assert pydecode.generate(runner, PROMPTS, draft=draft, **call) == expected


def test_a_draft_model_does_not_read_a_prompt_that_takes_longer_than_it_may_risk(simulated):
    simulated.granted, simulated.token, simulated.draft_step = 0, 0.1, 0.3
    model, draft = (wide(max_position_embeddings=600) for _ in range(2))
    hf.which_runner(draft)  # for the probe
    for new_tokens, longest_read in [(20, 1), (400, 100)]:
        with reads(draft) as drafted:
            tokens(model, [[5] * 100], max_new_tokens=new_tokens, seed=0, draft=hf.Model(draft))
        assert longest_read <= max(drafted) < 2 * longest_read


def test_neither_model_reads_an_accepted_token_twice():
    model, draft = wide(), wide()
    tokens(draft, max_new_tokens=1), tokens(model, max_new_tokens=1)  # for the probes
    with reads(model) as own, reads(draft) as drafted:
        tokens(model, PROMPTS[:1], max_new_tokens=100, seed=0, draft=hf.Model(draft))
    assert len(own) < 25
    assert sum(drafted) <= sum(own) == 5 + 99


@pytest.mark.models
def test_text_with_penalties_and_stop_strings_is_the_same_in_fewer_steps(tmp_path):
    name = "distilbert/distilgpt2"
    model = with_kernels(transformers.AutoModelForCausalLM.from_pretrained(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = "".join(f"Row {n} of the table is long and green.\n" for n in range(1, 5))
    call = {"max_new_tokens": 60, "stop": "w 8 of", "seed": 0, "temperature": 0.4}
    call |= {"repetition_penalty": 1.02}
    [[expected]] = hf.complete(model, tokenizer, prompt, **call)
    assert expected.finish_reason == "stop"
    with reads(model) as steps:
        assert hf.complete(model, tokenizer, prompt, draft="lookup", **call) == [[expected]]
    assert len(steps) < len(expected.tokens) / 2
    pieces = hf.stream_text(model, tokenizer, prompt, draft=model, **call)
    assert "".join(pieces) == expected.text


def test_a_run_has_the_same_records_and_resumes_with_another_draft(tmp_path):
    tokenizer = vocabularies.byte_level()
    model = wide(vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "draft")
    prompts = ["one two one", {"prompt": "a", "settings": {"regex": "(ab)+"}}, "three"]
    call = {"tokenizer": tokenizer, "max_new_tokens": 30, "seed": 0, "top_k": 2, "progress": False}

    def records(name, items, **draft):
        evaluate.run(items, model, tmp_path / name, **call, **draft)
        return sorted(runs.read(tmp_path / name), key=lambda record: record["index"])

    with reads(model) as plain:
        expected = records("plain", prompts)
    records("drafted", prompts[:1], draft="lookup")
    with reads(model) as steps:
        assert records("drafted", prompts, draft=tmp_path / "draft") == expected
    assert len(steps) < len(plain) / 2


@pytest.mark.parametrize("error", [ValueError, MemoryError])
def test_a_draft_model_that_fails_stops_a_run_and_fails_no_record(tmp_path, error):
    def draft(rows):
        raise error("too long")

    tokenizer = vocabularies.byte_level()
    arguments = ["one", "two"], wide(vocab_size=len(tokenizer)), tmp_path / "out"
    call = {"tokenizer": tokenizer, "max_new_tokens": 9, "progress": False}
    with pytest.raises(error, match="from the draft model"):
        evaluate.run(*arguments, draft=draft, **call)
    summary = evaluate.run(*arguments, **call)
    assert (summary.records, summary.failed) == (2, 0)


def test_a_guess_that_the_target_refuses_fails_no_record(tmp_path):
    tokenizer = vocabularies.byte_level()
    banned = tokenizer.convert_tokens_to_ids("b")

    def model(rows):
        if any(banned in row[6:] for row in rows):
            raise ValueError("illegal move")
        return torch.zeros(len(rows), len(tokenizer))

    call = {"regex": "a+", "min_new_tokens": 12, "max_new_tokens": 12, "num_return_sequences": 2}
    call |= {"tokenizer": tokenizer, "draft": "lookup", "progress": False}
    evaluate.run(["aaaab", "b" * 9], model, tmp_path / "out", **call)
    found = sorted(runs.read(tmp_path / "out"), key=lambda record: record["index"])
    outcomes = [record.get("error") or record["text"] for record in found]
    assert outcomes == ["a" * 12] * 2 + ["illegal move"] * 2


def test_a_tokenizers_name_is_refused_before_a_draft_is_loaded(tmp_path):
    with pytest.raises(TypeError, match="tokenizer"):
        evaluate.run(["a"], wide(), tmp_path / "out", tokenizer="a/name", draft=tmp_path)


def test_the_stand_in_says_where_drafts_are():
    with pytest.raises(ValueError, match=r"no draft\. Use pydecode\.hf\.complete"):
        hf.generate(wide(), torch.tensor([[5]]), draft="lookup")
