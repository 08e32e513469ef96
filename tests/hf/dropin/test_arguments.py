"""The arguments of generate() itself: processors, criteria, embeddings, caches and streamers."""

import copy
import os
import random

import pytest
import torch
import transformers

from pydecode import LogitsError
from tests.hf.dropin.compare import (
    CACHE,
    MANY_EOS,
    WITH_SCORES,
    RowLimits,
    assert_as_stock,
    assert_same,
    assert_scores_as_stock,
    batch_sizes,
    ours,
    padded_batch,
    shared_model,
    stock,
)
from tests.hf.tiny import VOCAB, tiny_model

BEAMS = pytest.mark.parametrize("beams", [1, 3])
RANDOM_CALLS = 1000 if os.environ.get("PYDECODE_TEST_FULL") else 40


class Counting(transformers.LogitsProcessor):
    """Has state, depends on the row's place, writes in place, and commutes with nothing."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        scores[:, self.calls :: 5] += 1 + torch.arange(len(scores))[:, None] / 4
        return scores


class Inverted(transformers.TopKLogitsWarper):
    def __call__(self, input_ids, scores):
        return super().__call__(input_ids, -scores)


class EndsOnOddPair(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return (input_ids[:, -2:] % 2).all(dim=1).bool()


class Collector(transformers.generation.BaseStreamer):
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value.tolist())

    def end(self):
        self.events.append("end")


def follows_on(prompt, ids):
    return [(int(ids[-1]) + prompt + step) % VOCAB for step in range(1, 8)]


@BEAMS
def test_a_processor_runs_in_its_place_on_the_full_batch(model, beams):
    arguments = {"logits_processor": [Counting()], "repetition_penalty": 1.5, "num_beams": beams}
    assert_as_stock(model, **arguments, **WITH_SCORES)
    assert_as_stock(model, **arguments, eos_token_id=MANY_EOS)


@pytest.mark.parametrize(
    "processors",
    [
        [Counting()],
        [Inverted(9)],
        [transformers.TopPLogitsWarper(0.7)],
        [transformers.MinPLogitsWarper(0.2)],
        [transformers.MinPLogitsWarper(0.2, filter_value=-5.0)],
        [transformers.MinPLogitsWarper(0.9, min_tokens_to_keep=6)],
        [transformers.TemperatureLogitsWarper(2.0), transformers.NoRepeatNGramLogitsProcessor(1)],
        [transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=6)],
        [transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=4)],
        [transformers.SequenceBiasLogitsProcessor({(1,): 3.0, (46,): -3.0})],
        [transformers.MinLengthLogitsProcessor(9, [4, 5])],
        [transformers.ForcedEOSTokenLogitsProcessor(9, [4, 5])],
    ],
    ids=lambda processors: type(processors[0]).__name__,
)
def test_the_users_processors_give_the_stock_scores(model, processors):
    arguments = {"logits_processor": processors, "repetition_penalty": 1.2}
    assert_scores_as_stock(model, temperature=0.6, top_p=0.9, **arguments)
    assert_as_stock(model, **arguments, **WITH_SCORES)


@BEAMS
def test_prefix_allowed_tokens_fn_constrains_each_prompt(model, beams):
    options = {"num_beams": beams, "eos_token_id": MANY_EOS, "max_new_tokens": 12}
    assert_as_stock(model, prefix_allowed_tokens_fn=follows_on, **options)


@BEAMS
@pytest.mark.parametrize("eos", [MANY_EOS, None], ids=["padded", "rows go on"])
def test_stopping_criteria_end_rows_as_in_transformers(model, beams, eos):
    assert_as_stock(model, stopping_criteria=[EndsOnOddPair()], num_beams=beams, eos_token_id=eos)


def test_a_processor_may_ban_every_token_of_a_row_that_has_ended(model):
    def nothing_after_the_first(input_ids, scores):
        scores[0, 3 if input_ids.shape[1] == 6 else 0 :] = -torch.inf
        return scores

    options = {"logits_processor": [nothing_after_the_first], "eos_token_id": [0, 1, 2]}
    assert_as_stock(model, **options, **WITH_SCORES)
    assert_scores_as_stock(model, **options)


def test_criteria_see_every_prompts_candidates_in_their_places(model):
    limits = RowLimits([2] * 4 + [6] * 4 + [4] * 4, start=6)
    assert_as_stock(model, stopping_criteria=[limits], num_beams=2)


@BEAMS
@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")
@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_inputs_embeds_stand_in_for_ids(model_type, beams):
    model, batch = shared_model(model_type), padded_batch()
    embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    options = {"num_beams": beams, "eos_token_id": MANY_EOS, "repetition_penalty": 1.5}
    assert_as_stock(model, inputs_embeds=embeds, **batch, **options)


@BEAMS
def test_encoder_outputs_and_a_decoder_prompt_are_taken(beams):
    model, batch, prompt = shared_model("bart"), padded_batch(), padded_batch((3, 3, 2), seed=1)
    with torch.no_grad():
        encoded = model.get_encoder()(**batch)
    assert_as_stock(
        model,
        encoder_outputs=encoded,
        attention_mask=batch["attention_mask"],
        decoder_input_ids=prompt["input_ids"],
        decoder_attention_mask=prompt["attention_mask"],
        num_beams=beams,
        eos_token_id=MANY_EOS,
    )


@BEAMS
def test_an_encoder_decoder_returns_every_field(beams):
    fields = ("attentions", "hidden_states", "logits")
    model = shared_model("bart", attn_implementation="eager")
    asked = {f"output_{name}": True for name in fields}
    assert_as_stock(model, num_beams=beams, **asked, **WITH_SCORES)


def test_a_returned_cache_goes_on_in_the_next_call(model):
    first = ours(model, eos_token_id=MANY_EOS, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, torch.full((3, 2), 9)], dim=1)
    mask = torch.nn.functional.pad(padded_batch()["attention_mask"], (0, ids.shape[1] - 6), value=1)
    arguments = {"input_ids": ids, "attention_mask": mask, "eos_token_id": MANY_EOS}
    mine, theirs = first[CACHE], copy.deepcopy(first[CACHE])
    assert_same(
        ours(model, **arguments, **{CACHE: mine}), stock(model, **arguments, **{CACHE: theirs})
    )
    assert_same(mine, theirs)


def test_a_static_cache_that_is_passed_in_keeps_its_rows(model):
    cache = transformers.StaticCache(model.config, max_cache_len=20)
    assert_as_stock(model, eos_token_id=MANY_EOS, **{CACHE: cache})


def test_finished_rows_leave_and_samples_share_their_prefill(model):
    options = {"do_sample": True, "num_return_sequences": 4, "eos_token_id": MANY_EOS, "seed": 0}
    with batch_sizes(model) as sizes:
        output = ours(model, **options)
    with batch_sizes(model) as full_sizes:
        assert_same(output, ours(model, use_cache=False, **options))
    assert sizes[0] == 3
    assert sizes[-1] < 12
    assert set(full_sizes) == {12}


def test_a_model_in_training_mode_keeps_the_full_batch():
    model = tiny_model("gpt2").train()
    with batch_sizes(model) as sizes:
        ours(model, num_beams=2)
    assert set(sizes) == {6}


def test_a_hook_on_the_model_sees_the_full_batch():
    model, sizes = tiny_model("llama"), []
    model.model.norm.register_forward_hook(lambda _, args, output: sizes.append(len(output)))
    ours(model, do_sample=True, num_return_sequences=2, eos_token_id=MANY_EOS, seed=0)
    assert set(sizes) == {6}


def test_a_streamer_gets_what_it_gets_from_transformers(model):
    mine, theirs = Collector(), Collector()
    ours(model, streamer=mine, eos_token_id=MANY_EOS)
    stock(model, streamer=theirs, eos_token_id=MANY_EOS)
    assert mine.events == theirs.events


@pytest.mark.parametrize(
    "mistake", [{"no_such_argument": 1}, {"top_n_sigma": -1}, {"suppress_tokens": range(VOCAB)}]
)
def test_a_streamer_is_ended_once_when_generation_raises(model, mistake):
    streamer = Collector()
    with pytest.raises(ValueError, match=next(iter(mistake))):
        ours(model, streamer=streamer, **mistake)
    assert streamer.events.count("end") == 1


def test_a_nan_is_an_error_that_names_the_row_of_the_full_batch():
    model = tiny_model("llama")
    head = model.lm_head.forward

    def poisoned(hidden):
        logits = head(hidden)
        logits[-1, :, 5] = torch.nan if len(hidden) < 3 else 0
        return logits

    model.lm_head.forward = poisoned
    with pytest.raises(LogitsError, match="row 2 has a NaN") as caught:
        ours(model, max_new_tokens=[1, 5, 5])
    assert caught.value.rows == [2]


@BEAMS
def test_the_output_goes_into_a_training_step(beams):
    model = tiny_model("llama")
    output = ours(model, num_beams=beams)
    model(output, labels=output).loss.backward()
    assert model.lm_head.weight.grad.abs().sum() > 0


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("seed", range(RANDOM_CALLS))
def test_a_random_mix_of_arguments_gives_the_stock_result(seed):
    choices = {
        "repetition_penalty": [0.7, 1.6],
        "no_repeat_ngram_size": [1, 2, 3],
        "min_length": [3, 8],
        "min_new_tokens": [2, 5],
        "forced_bos_token_id": [0, 9],
        "forced_eos_token_id": [2],
        "suppress_tokens": [list(range(10, 30))],
        "begin_suppress_tokens": [list(range(30, 55))],
        "bad_words_ids": [[[2], [9, 36], [1, 46]], [[3, t] for t in range(20, 50)]],
        "sequence_bias": [[[[1], 4.0], [[9, 9], 3.0]]],
        "renormalize_logits": [True],
        "stopping_criteria": [[EndsOnOddPair()]],
        "prefix_allowed_tokens_fn": [lambda prompt, ids: [0, 2, *range(5 + prompt, VOCAB)]],
        "pad_token_id": [0, 2],
        "eos_token_id": [MANY_EOS, [2, 9, 36]],
    }
    draw = random.Random(seed)
    model = shared_model(draw.choice(["llama", "gpt2", "gemma2", "bart", "t5"]))
    arguments = {name: draw.choice(v) for name, v in choices.items() if draw.random() < 0.3}
    arguments |= padded_batch([draw.randint(1, 5) for _ in range(draw.randint(1, 3))], seed)
    arguments["max_new_tokens"] = draw.choice([1, 2, 7, 7])
    if "min_new_tokens" in arguments:
        arguments.pop("min_length", None)
    mode = draw.choice(["greedy", "sample", "beams"])
    if mode == "sample":
        assert_scores_as_stock(model, temperature=0.8, top_p=0.95, **arguments)
        return
    if mode == "beams":
        arguments["num_beams"] = draw.randint(2, 4)
        arguments["length_penalty"] = draw.choice([-0.5, 1.0, 2.0])
        arguments["early_stopping"] = draw.choice([True, False, "never"])
    assert_as_stock(model, **arguments)
