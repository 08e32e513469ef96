"""Encoder-decoder models whose stacks run in the core give what transformers does."""

import copy
import pickle
import random

import pytest
import torch
import transformers

from pydecode import hf
from pydecode.hf._model import probe, seq2seq, seq2seq_stacks
from tests.hf import changes
from tests.hf.dropin.compare import MANY_EOS, PAD, VERSION, WITH_SCORES, assert_as_stock
from tests.hf.model.stepping import PROMPTS, assert_rows_are_as_if_alone, threads
from tests.hf.tiny import VOCAB, tiny_model

# So few buckets that these short rows reach past the last of them.
BUCKETS = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
FORMS = {
    "t5": ("t5", BUCKETS),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {}),
    "bart": ("bart", {"scale_embedding": True}),
    "marian": ("marian", {"scale_embedding": True, "activation_function": "swish"}),
    "mbart": ("mbart", {}),
    "pegasus": ("pegasus", {"scale_embedding": True}),
    "m2m_100": ("m2m_100", {}),
}


def fusable(form="t5", dtype=torch.float32):
    model_type, settings = FORMS[form]
    model = tiny_model(model_type, **settings)
    for tensor in (*model.parameters(), getattr(model, "final_logits_bias", torch.empty(0))):
        tensor.data += torch.randn_like(tensor) / 10  # norms and biases start at 1 and 0
    if (choice := hf.which_runner(model.to(dtype))).kernels == "torch":
        pytest.skip(choice.reason)
    if VERSION < (5,) and not is_fused(model):
        pytest.skip("this release of transformers has other code for it")
    return model


def is_fused(model):
    twin = hf.Model(model)._route().accelerated.model
    return isinstance(twin, seq2seq.FusedTwin) and twin.fused is not None


def right_padded(lengths=(30, 3, 17)):
    ids = torch.randint(4, VOCAB, (len(lengths), max(lengths)), generator=torch.manual_seed(0))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids.masked_fill(~mask, PAD), "attention_mask": mask.long()}


@pytest.fixture
def passes(monkeypatch):
    """Give the numbers of tokens that the fused encoder and decoder read, pass by pass."""
    counts, run = {"encoder": [], "decoder": []}, seq2seq_stacks.Seq2SeqStack.run

    def counted(stack, embeddings, *arguments, **keywords):
        counts["decoder" if stack.cross_projections else "encoder"].append(len(embeddings))
        return run(stack, embeddings, *arguments, **keywords)

    def start_counting(model):
        assert is_fused(model)  # and the probe is over
        monkeypatch.setattr(seq2seq_stacks.Seq2SeqStack, "run", counted)
        return counts

    return start_counting


@pytest.mark.parametrize("form", FORMS)
def test_rows_that_fork_swap_and_leave_get_the_uncached_logits(form, passes):
    counts = passes(model := fusable(form))
    assert_rows_are_as_if_alone(model)
    assert counts == {"encoder": [11], "decoder": [3, 3, 5, 5, 5, 2, 2, 3]}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_the_stand_in_gives_the_tokens_of_transformers(form, beams, passes):
    counts = passes(model := fusable(form))
    assert_as_stock(model, **right_padded(), num_beams=beams, max_new_tokens=20, min_new_tokens=15)
    assert counts["encoder"] == [50]  # no padding
    assert counts["decoder"][:2] == [3, 3 * beams]  # one prefill for each prompt


def test_rows_that_have_ended_are_not_read(passes):
    counts = passes(model := fusable("bart"))
    inputs = right_padded(range(1, 9))
    assert_as_stock(model, **inputs, eos_token_id=MANY_EOS, no_repeat_ngram_size=1)
    assert counts["decoder"][-1] < counts["decoder"][0]


def test_the_slots_of_beams_that_die_out_are_used_again():
    stepped = hf.Model(fusable())
    stepped.start(PROMPTS[:1])
    for _ in range(20):
        stepped.advance([4, 5, 6, 7], parents=[0, 0, 0, 0])
    assert stepped._batch._rows._slots.max() + 1 == 20 + 4


def encoded(model):
    inputs = right_padded()
    with torch.no_grad():
        outputs = model.get_encoder()(**inputs)
    return {"encoder_outputs": outputs, "attention_mask": inputs["attention_mask"]}


STARTS = torch.tensor([[3, 7, 8], [3, 9, 9], [3, 5, 4]])
HOLES = torch.tensor([[1, 0, 1], [0, 1, 1], [1, 1, 1]])
# The arguments of a call, and which stacks it runs in the core.
CALLS = {
    "no mask": (lambda model: {"input_ids": STARTS}, "encoder decoder"),
    "holes": (lambda model: {"input_ids": STARTS, "attention_mask": HOLES}, "decoder"),
    "encoder outputs": (encoded, "decoder"),
    "embeddings": (lambda model: {"inputs_embeds": torch.randn(2, 5, 32)}, ""),
    "decoder prompt": (
        lambda model: right_padded() | {"decoder_input_ids": STARTS},
        "encoder decoder",
    ),
    "padded decoder prompt": (
        lambda model: (
            right_padded() | {"decoder_input_ids": STARTS, "decoder_attention_mask": HOLES}
        ),
        "encoder",
    ),
    "python processor": (
        lambda model: right_padded() | {"encoder_no_repeat_ngram_size": 1},
        "encoder decoder",
    ),
    "no cache": (lambda model: right_padded() | {"use_cache": False}, "encoder"),
    "returned cache": (lambda model: right_padded() | WITH_SCORES, ""),
}


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("form", ["t5", "bart"])
@pytest.mark.parametrize("call", CALLS)
def test_each_kind_of_call_is_as_in_transformers(call, form, beams, passes):
    counts = passes(model := fusable(form))
    arguments, fused_stacks = CALLS[call]
    assert_as_stock(model, **arguments(model), num_beams=beams)
    assert [stack for stack in counts if counts[stack]] == fused_stacks.split()


@pytest.mark.parametrize("form", ["t5", "bart"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(form, monkeypatch):
    model, rng = fusable(form, torch.bfloat16), random.Random(0)
    prompts = [rng.choices(range(4, VOCAB), k=rng.randint(1, 40)) for _ in range(20)]

    def second_step(some):
        stepped = hf.Model(model)
        stepped.start(some)
        return stepped.advance([7] * len(some))

    with threads(2):
        together = second_step(prompts)
    with threads(1):
        assert torch.equal(torch.cat([second_step([one]) for one in prompts[:4]]), together[:4])
    monkeypatch.setattr(seq2seq, "_ENCODER_TOKENS", 30)
    assert torch.equal(second_step(prompts), together)


@pytest.mark.parametrize("form", FORMS)
def test_bfloat16_is_as_close_to_float64_as_the_models_own(form):
    model = fusable(form, torch.bfloat16)
    assert is_fused(model)
    ids = right_padded([12] * 64)["input_ids"]
    stepped = hf.Model(model)
    stepped.start(ids)
    ours = stepped.advance([7] * len(ids))
    inputs = {"input_ids": ids, "decoder_input_ids": torch.tensor([[3, 7]] * len(ids))}
    with torch.no_grad():
        stock = model(**inputs).logits[:, -1]
        exact = model.double()(**inputs).logits[:, -1]
    assert (ours - exact).norm() < (stock - exact).norm()


def negate_the_position_bias(model):
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name or "embed_positions" in name:
            weight.data.neg_()


CHANGES = {
    "position bias": negate_the_position_bias,
    "hook": lambda model: model.lm_head.register_forward_hook(lambda _, args, logits: -logits),
    **{name: changes.TO_TENSORS[name] for name in ("through data", "freed and gathered")},
}


@pytest.mark.parametrize("form", ["t5", "bart"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_call_counts_and_the_rows_keep_their_cache(change, form):
    def later_steps(runner):
        stepped = hf.Model(model := fusable(form), runner=runner)
        stepped.start(PROMPTS)
        stepped.advance([4, 5, 6, 7], parents=[2, 0, 0, 1])
        torch.manual_seed(1)
        with torch.no_grad():
            CHANGES[change](model)
        return stepped.advance([8, 9, 10], [3, 1, 2]), stepped.advance([11, 12], [2, 0])

    torch.testing.assert_close(later_steps("auto"), later_steps("plain"), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_live_rows_goes_on_by_itself(clone):
    stepped = hf.Model(fusable())
    stepped.start(PROMPTS)
    stepped.advance([4, 5], parents=[2, 0])
    from_copy = clone(stepped).advance([6, 7])
    torch.testing.assert_close(from_copy, stepped.advance([6, 7]), atol=5e-4, rtol=1e-4)


def test_a_pruned_decoder_keeps_the_cache_of_transformers():
    fusable("bart")
    model = tiny_model("bart", decoder_layers=3)
    del model.model.decoder.layers[1]
    assert not is_fused(model)
    assert_as_stock(model, **right_padded(), num_beams=2)


def test_a_decoder_mask_of_another_shape_is_left_to_transformers(passes):
    counts = passes(model := fusable("marian"))
    inputs = {"decoder_input_ids": STARTS, "decoder_attention_mask": torch.ones(3, 1, dtype=int)}
    assert_as_stock(model, **right_padded(), **inputs)
    assert not counts["decoder"]


def attend_nearby(model, monkeypatch):
    """Give the encoder alone a window, which is wider than the probe."""
    if VERSION < (5,):
        pytest.skip("T5 does not use the AttentionInterface there")
    attend = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]

    def nearby(module, query, key, *others, position_bias, **options):
        is_far = (torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])).abs() > 5
        bias = position_bias.masked_fill(is_far, -1e9)
        return attend(module, query, key, *others, position_bias=bias, **options)

    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "nearby", nearby)
    monkeypatch.setitem(masks, "nearby", masks["sdpa"])
    model.encoder.set_attn_implementation("nearby")


def bias_in_blocks(model, monkeypatch):
    attention = model.encoder.block[0].layer[0].SelfAttention
    compute = attention.compute_bias

    def in_blocks(queries, keys, **options):
        is_apart = torch.arange(queries)[:, None] // 8 != torch.arange(keys) // 8
        return compute(queries, keys, **options).masked_fill(is_apart, -1e9)

    attention.compute_bias = in_blocks


def clip_in_place_of_a_dropout(model, monkeypatch):
    model.encoder.dropout = torch.nn.Hardtanh(-50, 50).eval()


@pytest.mark.parametrize("change", [attend_nearby, bias_in_blocks, clip_in_place_of_a_dropout])
def test_a_change_that_the_probe_cannot_see_leaves_the_model_unfused(change, monkeypatch):
    model = fusable()
    assert is_fused(model)
    change(model, monkeypatch)
    assert not is_fused(model)
    assert_as_stock(model, **right_padded(), num_beams=2)


def test_float16_is_left_to_the_layers_that_clamp_it():
    assert not is_fused(fusable("t5", torch.float16))


def test_a_model_that_computes_something_else_is_not_fused(monkeypatch):
    model = fusable("bart")
    assert is_fused(model)
    model.model.decoder.layers[0].self_attn.is_causal = False
    assert not is_fused(model)

    wrong_family = ("Bart", seq2seq_stacks._SEQ2SEQ_FAMILIES["marian"][1])
    monkeypatch.setitem(seq2seq_stacks._SEQ2SEQ_FAMILIES, "bart", wrong_family)
    probe._PROBED_SEQ2SEQ.clear()
    assert not is_fused(fusable("bart"))


def test_a_patched_mask_is_followed(monkeypatch):
    model = fusable()
    assert is_fused(model)
    code = transformers.models.t5.modeling_t5
    monkeypatch.setattr(code, "create_bidirectional_mask", lambda **arguments: None)
    assert_as_stock(model, **right_padded(), num_beams=2)
