"""Models that are neither packed nor of a tested type share calls as far as that is right."""

import copy
import functools
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers

import pydecode
from pydecode import evaluate, hf
from tests.evaluate import runs
from tests.hf.dropin.compare import assert_as_stock, ours, stock, tiny_tokenizer
from tests.hf.every_type import TYPES, tiny_model_of_type
from tests.hf.model.stepping import PARENTS, PROMPTS, assert_rows_are_as_if_alone
from tests.hf.tiny import VOCAB, record_calls, tiny_model, uncached_logits

# PROMPTS have 7, 1 and 3 tokens.
ONE_CACHED_BATCH = [(3, 7)] + [(len(parents), 1) for parents in PARENTS]
TWO_LENGTHS = [[5, 6, 7], [8], [9, 10, 11], [12]]


class Remote(transformers.LlamaForCausalLM):
    """A Llama of no tested type."""


def remote(**settings):
    return Remote(tiny_model("llama", **settings).config).eval()


def calls_after_the_probe(model, prompts=PROMPTS, steps=PARENTS):
    """Check the logits at each step, and return the shape of each call."""
    calls = record_calls(model)
    hf.Model(model).start([[5]])
    calls.clear()
    assert_rows_are_as_if_alone(model, prompts, steps)
    return calls


def first_calls(model, prompts=TWO_LENGTHS):
    """Return the shapes in which a model reads prompts, in whatever precision it has."""
    calls = record_calls(model)
    hf.Model(model).start([[5]])
    calls.clear()
    hf.Model(model).start(prompts)
    return calls


def on_each_call(model, change):
    """Let `change` edit the logits, given the call's arguments."""

    def hook(module, args, kwargs, output):
        change(output.logits, {"input_ids": args[0], **kwargs} if args else kwargs)

    model.register_forward_hook(hook, with_kwargs=True)
    return model


@pytest.mark.parametrize("model_type", ["mamba", "falcon_mamba", "jamba", "minimax", "mpt"])
def test_rows_of_any_lengths_share_one_cached_batch_if_padding_is_safe(model_type):
    assert calls_after_the_probe(tiny_model(model_type)) == ONE_CACHED_BATCH


def test_remote_code_and_an_unlisted_encoder_decoder_model_are_padded():
    assert calls_after_the_probe(remote()) == ONE_CACHED_BATCH
    assert calls_after_the_probe(tiny_model("blenderbot")) == [(3, 1), *ONE_CACHED_BATCH[1:]]


@pytest.mark.parametrize("model_type", ["roberta", "bart"])
def test_rows_of_equal_length_share_a_call_if_padding_would_shift_their_positions(model_type):
    model = tiny_model_of_type(model_type)
    calls = calls_after_the_probe(model, TWO_LENGTHS, [[3, 2, 1, 0, 0], [0, 2], [1]])
    assert calls == [(2, 3), (2, 1), (3, 1), (2, 1), (2, 1), (1, 1)]


def test_a_model_with_no_cache_reads_whole_rows_as_a_batch():
    calls = calls_after_the_probe(tiny_model("openai-gpt"), steps=PARENTS[:2])
    assert calls == [(3, 7), (3, 8), (5, 9)]


def test_a_model_with_state_in_its_modules_reads_whole_rows_as_a_batch():
    model = tiny_model("recurrent_gemma")
    assert calls_after_the_probe(model, [[5, 6], [7, 8]], [[0, 1, 1], [2]]) == [
        (2, 2),
        (3, 3),
        (1, 4),
    ]
    pairs = [[5, 6], [7, 8], [9] * 40], [[10], [11], [12]]
    scores = evaluate.score(model, tiny_tokenizer(), *pairs, batch_size=2)
    for prompt, [token], score in zip(*pairs, scores, strict=True):
        expected = uncached_logits(model, prompt, []).log_softmax(-1)[token]
        assert score.logprobs == pytest.approx([expected.item()], abs=1e-4)


def test_rows_that_cannot_move_in_the_cache_ride_along_and_forks_are_read_again():
    def add_first_token(logits, inputs):
        cache = inputs.get("cache", inputs.get("past_key_values"))
        first_tokens = inputs["input_ids"][:, 0].tolist() if cache is None else cache.first_tokens
        logits[range(len(logits)), :, first_tokens] += 1

    def keep_first_tokens(module, args, kwargs, output):
        for cache in output.values():
            if isinstance(cache, transformers.Cache) and not hasattr(cache, "first_tokens"):
                cache.first_tokens = kwargs["input_ids"][:, 0].tolist()  # which nothing reorders

    model = on_each_call(remote(), add_first_token)
    model.register_forward_hook(keep_first_tokens, with_kwargs=True)
    prompts = [[5, 6], [7, 8], [9, 10]]
    steps = [[2, 0], [1], [0, 0], [1, 0]]
    assert calls_after_the_probe(model, prompts, steps) == [(3, 2), (3, 1), (3, 1), (2, 5), (2, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_affect_each_other_run_alone_and_keep_their_caches(dtype):
    def mix(logits, inputs):
        logits += (logits.mean(dim=0) - logits) / 40  # less than bfloat16 may round by

    model = on_each_call(remote().to(dtype), mix)
    assert first_calls(model) == [(1, 3), (1, 1), (1, 3), (1, 1)]
    if dtype is torch.float32:
        assert calls_after_the_probe(model)[3:] == [(1, 1)] * sum(map(len, PARENTS))


def test_in_half_precision_a_leak_from_the_padding_that_rounding_would_hide_is_found():
    def leak(logits, inputs):
        logits += inputs["input_ids"].sum(dim=1)[:, None, None] / 20_000

    assert first_calls(remote().bfloat16()) == [(4, 3)]
    assert first_calls(on_each_call(remote().bfloat16(), leak)) == [(2, 3), (2, 1)]


@pytest.mark.parametrize("model_type", ["blenderbot-small", "git", "pegasus"])
def test_in_half_precision_positions_that_padding_shifts_are_found(model_type):
    model = tiny_model_of_type(model_type)
    for name, weight in model.named_parameters():
        if "position" in name:
            weight.data /= 30  # so that they move the logits less than rounding does
    assert hf.which_runner(model.bfloat16()).name == "unpadded"


@pytest.mark.parametrize("steers", ["the newest token", "the prompt"])
def test_a_hook_that_steers_acts_as_under_generate(steers):
    def steer(module, args, output):
        if steers == "the newest token":
            output[:, -1] += direction
        elif output.shape[1] > 1:
            output += direction

    model = tiny_model("mamba", initializer_range=0.3)
    direction = torch.randn(32) * 3
    model.backbone.layers[0].mixer.register_forward_hook(steer)
    prompts = [list(range(5, 25)), list(range(30, 10, -1))]
    found = pydecode.generate(hf.Model(model), prompts, max_new_tokens=8, do_sample=False)
    expected = model.generate(torch.tensor(prompts), max_new_tokens=8, eos_token_id=None)
    assert [one.tokens for [one] in found] == expected[:, 20:].tolist()


def test_a_hook_that_counts_on_its_module_does_not_repeat_the_probe():
    model = tiny_model("mamba")
    model.calls = 0
    model.register_forward_hook(lambda module, *_: setattr(module, "calls", module.calls + 1))
    hf.which_runner(model)
    model.calls = 0
    pydecode.generate(hf.Model(model), [[5, 6]] * 8, max_new_tokens=2, batch_size=2, seed=0)
    assert model.calls <= 8


@pytest.mark.parametrize("is_training", [False, True])
def test_a_forward_of_the_users_is_probed_with_or_without_dropout(is_training):
    model = tiny_model("mpt")
    model.transformer.drop = torch.nn.Dropout(0.1)
    forward = model.forward
    model.forward = functools.wraps(forward)(lambda attention_mask=None, **rest: forward(**rest))
    assert hf.which_runner(model.train(is_training)).name == "unpadded"


def test_a_model_that_rounds_badly_in_half_precision_keeps_its_batch_and_its_cache():
    def round_badly(logits, inputs):
        if len(logits) > 1:  # by an eighth of their spread
            logits += (logits - logits.mean(dim=-1, keepdim=True)) / 8

    model = on_each_call(remote(initializer_range=0.02).bfloat16(), round_badly)
    assert first_calls(model) == [(4, 3)]


def test_an_autocast_within_forward_is_not_taken_for_a_fault():
    class Mixed(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **options):
            with torch.autocast("cpu", torch.bfloat16):
                output = super().forward(input_ids, attention_mask, position_ids, **options)
            output.logits = output.logits.float()
            return output

    model = tiny_model("llama", attn_implementation="eager")
    model.__class__ = Mixed
    assert first_calls(model) == [(4, 3)]


def test_experts_with_a_capacity_get_one_row_at_a_time():
    assert first_calls(remote(expert_capacity_factor=1.25)) == [(1, 3), (1, 1), (1, 3), (1, 1)]


def test_training_a_bias_that_was_zero_ends_the_padding_that_it_spoils():
    model = tiny_model("mamba", use_bias=True)
    biases = [layer.mixer.in_proj.bias for layer in model.backbone.layers]
    for bias in biases:
        bias.data.zero_()
    assert calls_after_the_probe(model, TWO_LENGTHS, []) == [(4, 3)]
    for bias in biases:
        bias.data.fill_(0.5)
    assert_rows_are_as_if_alone(model, TWO_LENGTHS, [])


def test_a_hook_that_comes_after_the_probe_is_probed_too():
    model = remote()
    assert_rows_are_as_if_alone(model, steps=[])
    on_each_call(model, lambda logits, inputs: logits.add_(logits.mean(dim=0)))
    assert_rows_are_as_if_alone(model, steps=[])


def test_longrope_is_padded_until_a_row_passes_its_switch():
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_scaling=rope, original_max_position_embeddings=12)
    prompts = [[5] * 11, [6, 7], list(range(8, 22)), [9, 8]]
    calls = calls_after_the_probe(model, prompts, [[0, 1, 2, 3]] * 12)
    assert calls[:7] == [(3, 11), (1, 14), (3, 1), (1, 1), (1, 13), (2, 4), (1, 1)]


@pytest.mark.parametrize(
    ("model_type", "setting"),
    [
        ("llama4_text", "attention_chunk_size"),
        ("llama4_text", "floor_scale"),
        ("doge", "keep_window_size"),
    ],
)
def test_rows_are_padded_only_up_to_the_length_at_which_columns_begin_to_count(model_type, setting):
    sizes = {setting: 13, "intermediate_size_mlp": 48, "no_rope_layer_interval": 2}
    model = tiny_model(model_type, **sizes, attn_implementation="eager")
    calls = calls_after_the_probe(model, [list(range(5, 16)), [20, 21, 22]], [[0, 1]] * 12)
    assert calls[:4] == [(2, 11), (2, 1), (1, 13), (1, 5)]


@pytest.mark.skipif("deepseek_v4" not in TYPES, reason="it needs a newer transformers")
def test_a_compressed_cache_is_never_padded():
    model = tiny_model_of_type("deepseek_v4")
    model.config.index_topk = 512
    assert first_calls(model) == [(2, 3), (2, 1)]


def test_the_probe_leaves_bigbirds_encoder_sparse():
    model = tiny_model("bigbird_pegasus", max_position_embeddings=64, block_size=2)
    prompts = [list(range(5, 45)), list(range(6, 46)), list(range(5, 35))]
    assert_rows_are_as_if_alone(model, prompts, PARENTS[:3])
    evaluate.score(model, tiny_tokenizer(), prompts, [[5]] * 3)
    assert model.get_encoder().attention_type == "block_sparse"


def test_the_probe_runs_once_and_draws_none_of_the_users_random_numbers():
    model = remote()
    on_each_call(model, lambda logits, inputs: torch.rand(1))
    calls = record_calls(model)
    draws = []
    for _ in range(2):
        calls.clear()
        torch.manual_seed(0)
        hf.Model(model).start(PROMPTS)
        draws.append(torch.rand(1))
    assert calls == [(3, 7)]
    assert draws[0] == draws[1]


def test_a_model_with_dropout_is_batched_and_stays_in_training_mode():
    model = remote(attention_dropout=0.5).train()
    assert first_calls(model) == [(4, 3)]
    assert all(module.training for module in model.modules())


def test_a_compiled_model_is_not_compiled_for_the_probes_shapes():
    class Compiled(torch.nn.Module):
        """What torch.compile returns, as far as pydecode looks."""

        def __init__(self, model):
            super().__init__()
            self._orig_mod = model

        def forward(self, **inputs):
            return self._orig_mod(**inputs)

    compiled = Compiled(tiny_model("mamba"))
    calls = record_calls(compiled)
    hf.Model(compiled).start(PROMPTS)
    assert calls == [(3, 7)]


def test_a_lack_of_memory_in_the_probe_is_not_remembered():
    errors = [torch.OutOfMemoryError()]

    def fail_once(logits, inputs):
        if len(logits) > 1 and errors:
            raise errors.pop()

    model = on_each_call(remote(), fail_once)
    assert_rows_are_as_if_alone(model, steps=[])
    assert not errors
    assert first_calls(model) == [(4, 3)]


@pytest.mark.parametrize("search", [{"num_beams": 3}, {"num_return_sequences": 3, "seed": 0}])
@pytest.mark.parametrize("model_type", ["jamba", "roberta"])
def test_beams_and_samples_in_a_batch_are_those_of_each_prompt_alone(model_type, search):
    model = hf.Model(tiny_model_of_type(model_type), runner="plain")

    def tokens(**options):
        limits = [5, 2, 3, 4]
        results = pydecode.generate(model, TWO_LENGTHS, max_new_tokens=limits, **search, **options)
        return [[result.tokens for result in of_prompt] for of_prompt in results]

    assert tokens() == tokens(batch_size=3)


@pytest.mark.parametrize(("model_type", "call_count"), [("mamba", 1), ("prophetnet", 2)])
def test_scoring_pads_if_that_changes_no_logit(model_type, call_count):
    model = tiny_model_of_type(model_type)
    calls = record_calls(model)
    evaluate.score(model, tiny_tokenizer(), [[5]], [[6]])
    calls.clear()
    scores = evaluate.score(model, tiny_tokenizer(), TWO_LENGTHS, [[20]] * 4)
    assert len(calls) == call_count
    for prompt, score in zip(TWO_LENGTHS, scores, strict=True):
        expected = uncached_logits(model, prompt, []).log_softmax(-1)[20]
        assert score.logprobs == pytest.approx([expected.item()], abs=1e-4)


@pytest.mark.parametrize("model_type", ["mamba", "roberta"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_goes_on_by_itself(model_type, clone):
    stepped = hf.Model(tiny_model_of_type(model_type))
    stepped.start(TWO_LENGTHS)
    copied = clone(stepped)
    logits = stepped.advance([4, 5, 6], [3, 0, 0])
    assert logits.shape == (3, VOCAB)
    torch.testing.assert_close(copied.advance([4, 5, 6], [3, 0, 0]), logits)


def test_an_old_pickle_with_a_batch_for_each_row_goes_on():
    """It was made after start([[5, 6, 7], [8]]) and advance([9, 10, 11], [1, 0, 0])."""
    model = tiny_model("openai-gpt")

    class WithModel(pickle.Unpickler):
        def persistent_load(self, name):
            return model

    with (Path(__file__).parents[2] / "data/stored/model_row_by_row.pickle").open("rb") as file:
        logits = WithModel(file).load().advance([12, 13, 14], [2, 0, 0])
    rows = ([5, 6, 7], [11, 12]), ([8], [9, 13]), ([8], [9, 14])
    torch.testing.assert_close(logits, torch.stack([uncached_logits(model, *row) for row in rows]))


def test_a_run_that_began_row_by_row_resumes(tmp_path):
    model, tokenizer = runs.tiny_parts("mamba")
    prompts, options = ["a", "bcd", "ef"], {"tokenizer": tokenizer, "max_new_tokens": 4, "seed": 0}
    output = tmp_path / "out.jsonl"
    evaluate.run(prompts, model, output, **options)
    expected = runs.tokens(output)
    runs.write_jsonl(output, runs.read(output)[:1])
    record = runs.read_run(output)
    record["environments"][0] |= {"runner": "row-by-row", "kernels": "torch"}
    runs.run_path(output).write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="may round differently now: .*runner"):
        evaluate.run(prompts, model, output, **options)
    assert runs.tokens(output) == expected


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (remote, "padded", "past 2048 tokens only rows of equal length share a call"),
        (lambda: tiny_model("openai-gpt"), "padded", "reads the whole rows, as it gives no cache"),
        (lambda: tiny_model_of_type("bart"), "unpadded", "as padding changes its logits"),
        (lambda: remote(capacity=4), "row-by-row", "its capacity may let rows compete"),
    ],
)
def test_the_choice_says_why_a_model_is_batched_no_better(make, name, reason):
    choice = hf.which_runner(make(), "plain")
    assert choice.name == name
    assert reason in choice.reason


def test_a_model_gets_the_kernels_unless_it_leaves_state_in_its_modules():
    mamba = tiny_model("mamba")
    assert hf.which_runner(mamba).kernels == hf.which_runner(tiny_model("llama")).kernels
    with torch.profiler.profile() as profile:
        hf.Model(mamba).start(PROMPTS)
    products = [event for event in profile.events() if event.name == "aten::linear"]
    assert bool(products) == (hf.which_runner(mamba).kernels == "torch")
    assert hf.which_runner(tiny_model("recurrent_gemma")).kernels == "torch"


def test_the_stand_in_needs_no_probe():
    model = tiny_model("mamba")
    calls = record_calls(model)
    assert_as_stock(model, max_new_tokens=3, min_new_tokens=3)
    assert len(calls) == 2 * 3


def test_the_stand_in_takes_the_kernels_if_it_is_asked_to():
    model = tiny_model("mamba")
    if hf.which_runner(model).kernels == "torch":
        pytest.skip("the kernels do not run here")
    expected = stock(model)
    with torch.profiler.profile() as profile:
        assert torch.equal(ours(model, runner="kernels"), expected)
    assert "aten::linear" not in {event.name for event in profile.events()}
