"""Logits come from the model as it is now, whatever was done to it before a call or within one."""

import contextlib
import copy
import functools
import inspect
import itertools
import threading
import types

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils import parametrizations, parametrize, prune

import pydecode
from pydecode import _core, evaluate, hf
from pydecode.hf._model.snapshot import Snapshot
from tests.evaluate import runs
from tests.hf import changes, tiny
from tests.hf.work import reads

PROMPT = [5, 6, 7]
# By the step of the change, a call that may have a sketch has made it.
STEPS, CHANGED_AT = 16, 9
GREEDY = {"max_new_tokens": STEPS, "temperature": 0}


@functools.cache
def _original(model_type, **sizes):
    model = tiny.tiny_model(model_type, vocab_size=2000, **sizes)
    model.generation_config.eos_token_id = None
    return model


def wide(model_type="llama", **sizes):
    return copy.deepcopy(_original(model_type, **sizes))


def adapted(model_type="llama", **options):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **options)
    model = wide(model_type)
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).eval()


def applied(change, model):
    torch.manual_seed(1)
    with torch.no_grad():
        change(model)


def countdown(change, model):
    """Return a function that changes the model once it has been called `CHANGED_AT` times."""
    calls = itertools.count(1)

    def tick(*_):
        if next(calls) == CHANGED_AT:
            applied(change, model)

    return tick


def by_hand(model, tick=lambda: None, prompt=PROMPT):
    """Decode greedily with the model's own forward and cache."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens, ids, cache = [], prompt, None
    for _ in range(STEPS):
        with torch.no_grad():
            output = model(input_ids=torch.tensor([ids]), use_cache=True, **{name: cache})
        ids, cache = [int(output.logits[0, -1].argmax())], output[name]
        tokens += ids
        tick()
    return tokens


def in_steps(model, tick):
    stepped = hf.Model(model)
    tokens = [int(stepped.start([PROMPT]).argmax())]
    while len(tokens) < STEPS:
        tick()
        tokens.append(int(stepped.advance(tokens[-1:]).argmax()))
    return tokens


def generated(stepped, **options):
    [[result]] = pydecode.generate(stepped, [PROMPT], **GREEDY | options)
    return result.tokens


def in_on_token(model, tick, **options):
    return generated(hf.Model(model), on_token=tick, **options)


def in_a_stream(model, tick, **options):
    tokens = []
    for event in pydecode.stream(hf.Model(model), [PROMPT], **GREEDY, **options):
        tokens.append(event.token)
        tick()
    return tokens


def in_a_stage(model, tick):
    def stage(ids, values):
        tick()
        return values == values.max()

    return generated(hf.Model(model), order=[stage], temperature=1, seed=0)


def in_a_contrast(model, tick):
    return generated(pydecode.Contrastive(model, wide("gpt2"), beta=0), on_token=tick)


def stand_in(model, generate=hf.generate, **options):
    ids = torch.tensor([PROMPT])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": STEPS}
    return generate(model, ids, **options)[0, -STEPS:].tolist()


class Ticking(transformers.generation.BaseStreamer):
    def __init__(self, tick):
        self.tick = tick

    def put(self, value):
        if value.ndim == 1:  # the prompt comes first, and has two axes
            self.tick()

    def end(self):
        pass


def in_a_criterion(model, tick):
    def criterion(ids, scores):
        tick()
        return ids[:, 0] < 0

    return stand_in(model, stopping_criteria=[criterion])


def in_a_processor(model, tick):
    def processor(ids, scores):
        tick()
        return scores

    return stand_in(model, logits_processor=[processor])


def in_allowed_tokens(model, tick):
    def allowed(row, ids):
        tick()
        return list(range(model.config.vocab_size))

    return stand_in(model, prefix_allowed_tokens_fn=allowed)


PLACES = {
    "steps": in_steps,
    "on_token": in_on_token,
    "stream": in_a_stream,
    "stop_fn": lambda model, tick: generated(hf.Model(model), stop_fn=tick),
    "mask_fn": lambda model, tick: generated(hf.Model(model), mask_fn=tick),
    "stage": in_a_stage,
    "contrast": in_a_contrast,
    "streamer": lambda model, tick: stand_in(model, streamer=Ticking(tick)),
    "criterion": in_a_criterion,
    "processor": in_a_processor,
    "allowed tokens": in_allowed_tokens,
}


def assert_counts(change, place, make=wide):
    unchanged = by_hand(reference := make())
    expected = by_hand(reference, countdown(change, reference))
    assert expected != unchanged
    model = make()
    assert place(model, countdown(change, model)) == expected
    assert not any(weight.is_inference() for weight in model.parameters())


class TestAChangeInMidCall:
    @pytest.mark.parametrize("change", changes.TO_TENSORS)
    def test_counts_however_it_is_made(self, change):
        assert_counts(changes.TO_TENSORS[change], in_on_token)

    # The other kind of fused model, layers that call their parts, and a twin on the padded runner.
    @pytest.mark.parametrize("model_type", ["gpt2", "phi", "bloom"])
    @pytest.mark.parametrize("change", ["freed and gathered", "biases and norms"])
    def test_counts_in_each_kind_of_twin(self, change, model_type):
        assert_counts(changes.TO_TENSORS[change], in_on_token, lambda: wide(model_type))

    @pytest.mark.parametrize("place", PLACES)
    def test_that_leaves_no_trace_counts_wherever_it_is_made(self, place):
        assert_counts(changes.TO_TENSORS["one row of the head"], PLACES[place])

    @pytest.mark.parametrize("place", ["steps", "contrast", "streamer", "processor"])
    def test_that_moves_the_weights_counts_wherever_it_is_made(self, place):
        assert_counts(changes.TO_TENSORS["share_memory_"], PLACES[place])

    def test_counts_in_a_buffer(self):
        assert_counts(lambda model: model.model.rotary_emb.inv_freq.data.mul_(3), in_a_stream)

    def test_counts_in_the_config(self):
        assert_counts(lambda model: setattr(model.config, "num_hidden_layers", 1), in_a_stream)

    def test_that_removes_a_layer_leaves_the_others_their_own_keys(self):
        def second_step(runner):
            stepped = hf.Model(model := wide(num_hidden_layers=3), runner=runner)
            stepped.start([PROMPT])
            del model.model.layers[1]
            return stepped.advance([8])

        torch.testing.assert_close(second_step("auto"), second_step("plain"), atol=1e-4, rtol=0)

    def test_counts_in_a_parametrized_norm(self):
        def make():
            model = wide()
            parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Tanh())
            return model

        assert_counts(changes.TO_TENSORS["in place"], in_a_stream, make)

    def test_counts_in_the_class_of_a_module(self):
        def change(model):
            for layer in model.model.layers:
                layer.mlp.act_fn.__class__ = torch.nn.Tanh

        assert_counts(change, in_a_stream)

    @pytest.mark.parametrize("change", ["switched", "disabled"])
    def test_counts_in_an_adapter(self, change):
        def make():
            model = adapted()
            model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
            return model.eval()

        def apply(model):
            if change == "switched":
                model.set_adapter("other")
            else:
                model.base_model.disable_adapter_layers()

        assert_counts(apply, in_a_stream, make)

    def test_counts_if_an_adapter_makes_it_within_a_step(self, monkeypatch):
        layer_class = pytest.importorskip("peft.tuners.lora", exc_type=ImportError).Linear
        unmerge = layer_class.unmerge

        def into_new_memory(layer):
            layer.weight.data = layer.weight.data.clone()
            unmerge(layer)

        def second_step(runner):
            stepped = hf.Model(model := adapted(use_dora=True), runner=runner)
            model.merge_adapter()
            stepped.start([PROMPT])
            model.base_model.disable_adapter_layers()  # so the next forward pass unmerges
            return stepped.advance([8])

        monkeypatch.setattr(layer_class, "unmerge", into_new_memory)
        torch.testing.assert_close(second_step("auto"), second_step("plain"), atol=1e-4, rtol=0)

    def test_of_dtype_keeps_the_rows(self):
        stepped = hf.Model(model := wide())
        stepped.start([PROMPT])
        model.double()
        expected = tiny.uncached_logits(model, PROMPT, [8])
        torch.testing.assert_close(stepped.advance([8])[0], expected, atol=1e-4, rtol=0)

    def test_to_autocast_counts(self):
        stepped = hf.Model(wide())
        stepped.start([PROMPT])
        with torch.autocast("cpu"):
            assert stepped.advance([8]).dtype == torch.bfloat16
        assert stepped.advance([9]).dtype == torch.float32

    @pytest.mark.parametrize("model_type", ["llama", "bloom"])
    def test_that_leaves_a_weight_without_memory_raises(self, model_type):
        stepped = hf.Model(model := wide(model_type, tie_word_embeddings=False))
        stepped.start([PROMPT])
        model.lm_head.weight.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match=r"storage|model was changed"):
            stepped.advance([8])

    @pytest.mark.parametrize("change", ["global hook", "wrapper's hook", "class", "layer"])
    def test_that_cannot_be_packed_is_refused(self, change, monkeypatch):
        stepped = hf.Model(model := adapted())
        stepped.start([PROMPT])
        with contextlib.ExitStack() as hooks:
            if change == "global hook":
                register = torch.nn.modules.module.register_module_forward_hook
                hooks.enter_context(register(lambda *_: None))
            elif change == "wrapper's hook":
                model.register_forward_hook(lambda *_: None)
            elif change == "class":
                monkeypatch.setattr(
                    torch.nn.Embedding, "forward", lambda self, ids: self.weight[ids]
                )
            else:
                layers = model.get_base_model().model.layers
                layers.append(copy.deepcopy(layers[0]))
                model.config.num_hidden_layers += 1
            with pytest.raises(RuntimeError, match=r"model was changed .* pass runner='plain'"):
                stepped.advance([8])

    def test_before_the_prefill_reaches_an_encoder_decoder_model(self):
        def output(generate):
            model = wide("t5")

            class AtThePrompt(Ticking):
                def put(self, value):
                    if value.ndim == 2:
                        applied(changes.TO_TENSORS["assigned data"], model)

            return stand_in(model, generate, streamer=AtThePrompt(None))

        assert output(hf.generate) == output(transformers.GenerationMixin.generate)

    @pytest.mark.parametrize("change", ["in place", "assigned data"])
    def test_reaches_the_whole_of_a_prompt_that_starts_later(self, change):
        model, prompts = wide(), [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 7, 9]]

        def on_token(event):
            if event[0] == 0 and event.finish_reason:
                applied(changes.TO_TENSORS[change], model)

        found = pydecode.generate(
            hf.Model(model), prompts, batch_size=1, on_token=on_token, **GREEDY
        )
        assert [one.tokens for [one] in found[1:]] == [
            by_hand(model, prompt=p) for p in prompts[1:]
        ]

    @pytest.mark.parametrize("change", ["in place", "freed and gathered", "assigned state"])
    def test_reaches_the_logits_that_were_read_ahead(self, free_drafts, change):
        def with_a_draft(model, tick):
            return in_a_stream(model, tick, draft=hf.Model(wide()))

        assert_counts(changes.TO_TENSORS[change], with_a_draft)
        assert free_drafts.accepted

    def test_through_data_reaches_those_logits_once_torch_is_told(self, free_drafts):
        def change(model):
            changes.TO_TENSORS["one row of the head"](model)
            torch.autograd.graph.increment_version(model.lm_head.weight)

        assert_counts(change, lambda model, tick: in_a_stream(model, tick, draft=hf.Model(wide())))
        assert free_drafts.accepted

    @pytest.mark.usefixtures("free_drafts")
    def test_by_a_draft_function_counts(self):
        def output(**options):
            model, calls = wide(), itertools.count()

            def draft(rows):
                if len(rows[0]) > len(PROMPT) + CHANGED_AT and not next(calls):
                    applied(changes.TO_TENSORS["through data"], model)
                return torch.stack([tiny.uncached_logits(model, row.tolist(), []) for row in rows])

            return generated(hf.Model(model), draft=draft, max_new_tokens=40, **options)

        assert output() == output(logprobs="raw") != generated(hf.Model(wide()), max_new_tokens=40)


@pytest.mark.parametrize(("threads", "checks"), [(1, 1), (2, STEPS)])
def test_a_plain_call_checks_the_model_again_only_if_another_thread_could_change_it(
    monkeypatch, threads, checks
):
    calls, differs = [], Snapshot.differs
    monkeypatch.setattr(Snapshot, "differs", lambda self: calls.append(1) or differs(self))
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()] * threads)
    assert generated(hf.Model(wide())) == by_hand(wide())
    assert len(calls) == checks


class Halved(torch.Tensor):
    """A weight that changes the product in which it takes part, as a quantised one does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.detach:
                return result.as_subclass(cls)
            return result / 2 if function is torch.nn.functional.linear else result


def halve(layer):
    layer.weight = torch.nn.Parameter(layer.weight.data.as_subclass(Halved))


def assert_has_its_own_logprobs(model, runner=None):
    long = np.random.default_rng(0).integers(4, 2000, 130).tolist()  # enough to be scored in tiles
    stepped = hf.Model(model, runner=runner)
    [[made]] = pydecode.generate(stepped, [PROMPT], max_new_tokens=4, logprobs="raw", seed=0)
    [scored] = evaluate.score(model, runs.tiny_parts()[1], [PROMPT], [long], runner=runner)
    for found in (made, scored):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([PROMPT + found.tokens])).logits[0]
        logprobs = logits[len(PROMPT) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(len(found.tokens)), found.tokens].tolist()
        assert found.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize(
    "reparametrize",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        torch.nn.utils.weight_norm,
        torch.nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        halve,
    ],
)
def test_a_weight_that_is_computed_gives_the_models_own_logprobs(reparametrize):
    model = wide(max_position_embeddings=256)
    for layer in (model.lm_head, model.model.layers[0].mlp.up_proj):
        reparametrize(layer)
        for weight in layer.parameters():
            weight.data.mul_(-1.5)
    assert_has_its_own_logprobs(model.eval())
    assert_has_its_own_logprobs(model, "plain")


@pytest.mark.parametrize("runner", ["auto", "plain"])
def test_the_weights_can_still_be_freed_after_a_call(runner):
    assert_has_its_own_logprobs(model := wide(max_position_embeddings=256), runner)
    assert all(weight.untyped_storage().resizable() for weight in model.parameters())


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", ["q_proj.weight", "down_proj.weight"]),
        ("llama", ["lm_head.weight"]),
        ("gpt_oss", ["experts.gate_up_proj", "experts.down_proj"]),
    ],
)
def test_an_adapter_on_parameters_counts_even_if_it_was_zero_at_first(model_type, targets):
    model = adapted(model_type, target_modules=[], target_parameters=targets)
    model.config.max_position_embeddings = 256
    weights = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    for std in (0.0, 0.3):
        for weight in weights:
            torch.nn.init.normal_(weight, std=std)
        assert_has_its_own_logprobs(model)
    assert "target_parameters" in hf.which_runner(model).reason


@pytest.mark.parametrize(
    ("model_type", "kernel"),
    [("llama", "product"), ("phi", "attend"), ("llama", "Stack"), ("bloom", "product")],
)
def test_a_fault_in_a_kernel_stops_a_run_and_fails_no_record(
    tmp_path, monkeypatch, model_type, kernel
):
    model, tokenizer = runs.tiny_parts(model_type)
    if (choice := hf.which_runner(model)).kernels == "torch":
        pytest.skip(choice.reason)
    arguments, real = (["one", "two"], model, tmp_path / "out"), getattr(_core, kernel)
    options = {"tokenizer": tokenizer, "max_new_tokens": 9, "min_new_tokens": 9, "progress": False}

    def with_no_threads_later(function):
        def faulty(*given, **keywords):
            return function(*given[:-1], 0 if len(steps) > 4 else given[-1], **keywords)

        return faulty

    def faulty_stack(*parts):
        return types.SimpleNamespace(run=with_no_threads_later(real(*parts).run))

    with monkeypatch.context() as patched, reads(model) as steps:
        faulty = faulty_stack if kernel == "Stack" else with_no_threads_later(real)
        patched.setattr(_core, kernel, faulty)
        with pytest.raises(RuntimeError, match=r"do not fit.* No prompt is the cause"):
            evaluate.run(*arguments, **options)
    summary = evaluate.run(*arguments, **options)
    assert (summary.records, summary.failed) == (2, 0)
